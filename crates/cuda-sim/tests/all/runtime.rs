//! The stand-in libcudart, called as the code that nvcc generates calls it.

use crate::harness::*;
use std::ffi::CString;

#[repr(C)]
struct Dim3([u32; 3]);

/// Calls a function of the runtime, whose argument types are those given.
macro_rules! runtime {
    ($name:ident($($argument:expr => $type:ty),*)) => {
        runtime!($name($($argument => $type),*) -> u32)
    };
    ($name:ident($($argument:expr => $type:ty),*) -> $result:ty) => {{
        let name = CString::new(stringify!($name)).unwrap();
        let library = unsafe { libc::dlopen(c"libcudart.so.13".as_ptr(), libc::RTLD_NOW) };
        let function: Option<extern "C" fn($($type),*) -> $result> =
            unsafe { std::mem::transmute(libc::dlsym(library, name.as_ptr())) };
        function.unwrap()($($argument),*)
    }};
}

const PTX: u16 = 1;
const CUBIN: u16 = 2;
/// Stands for the address of the kernel's stub on the host.
const STUB: usize = 0x1000;

/// Registers kernel `k` in a fat binary of these kinds, targets and bodies.
fn register(entries: &[(u16, u32, &str)]) {
    let mut contents = Vec::new();
    for &(kind, target, body) in entries {
        let (text, mut header) = (ptx(target, "", body).into_bytes_with_nul(), [0; 64]);
        header[..2].copy_from_slice(&kind.to_le_bytes());
        header[4] = 64;
        header[8..16].copy_from_slice(&text.len().to_le_bytes());
        header[28..32].copy_from_slice(&target.to_le_bytes());
        contents.extend(header.into_iter().chain(text));
    }
    let header = [0x0010_0001_ba55_ed50, contents.len()].map(usize::to_le_bytes);
    let binary = [header.as_flattened(), &contents].concat().leak();
    let wrapper = vec![0x1_4662_43b1, binary.as_ptr() as usize, 0].leak().as_ptr();
    let handle = runtime!(__cudaRegisterFatBinary(wrapper => *const usize) -> usize);
    let name = c"k".as_ptr().cast();
    runtime!(__cudaRegisterFunction(handle => usize, STUB => usize, name => *const u8, name => *const u8) -> ());
}

fn launch(word: u64) -> u32 {
    let each = [&raw const word; 3];
    runtime!(cudaLaunchKernel(STUB => usize, Dim3([3, 1, 1]) => Dim3, Dim3([5, 2, 1]) => Dim3,
        each.as_ptr() => *const *const u64, 0 => usize, 0 => usize))
}

#[test]
fn a_registered_kernel_runs_on_each_device_from_the_newest_ptx_that_fits() {
    case().run_uninitialised(|| {
        register(&[(PTX, 70, "trap;"), (PTX, 90, "red.add.u64 [a], 1;"), (PTX, 100, "trap;")]);
        for device in [1, 0] {
            let (mut word, mut count) = (0, 0u64);
            assert_eq!(runtime!(cudaSetDevice(device => i32)), 0);
            assert_eq!(get!(|out| cuCtxGetDevice(out)), device);
            assert_eq!(runtime!(cudaMalloc(&raw mut word => *mut u64, 8 => usize)), 0);
            assert_eq!(runtime!(cudaMemset(word => u64, 0 => i32, 8 => usize)), 0);
            assert_eq!(launch(word), 0);
            assert_eq!(
                runtime!(cudaMemcpy(&raw mut count => *mut u64, word => u64, 8 => usize, 2 => u32)),
                0
            );
            assert_eq!(count, 30);
        }
    });
}

#[test]
fn a_program_without_ptx_is_told_how_to_build() {
    case().reports("no uncompressed PTX for sm_90: build with").run_uninitialised(|| {
        register(&[(CUBIN, 90, "")]);
        assert_eq!(launch(0), CUDA_ERROR_NO_BINARY_FOR_GPU as u32);
        assert_eq!(runtime!(cudaGetLastError()), CUDA_ERROR_NO_BINARY_FOR_GPU as u32);
        assert_eq!(runtime!(cudaGetLastError()), 0);
    });
}
