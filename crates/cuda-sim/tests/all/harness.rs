//! Runs each case in a process of its own, since the simulator's settings and faults are per process.

pub(crate) use cudarc::driver::sys::cudaError_enum::*;
pub(crate) use cudarc::driver::sys::*;
use std::cell::Cell;
use std::ffi::{CString, c_void};
use std::os::unix::process::ExitStatusExt;
use std::process::Command;
pub(crate) use std::ptr::null_mut;
use std::sync::atomic::AtomicU64;
use std::{env, thread};

/// Makes a call, which must succeed or give the named result.
macro_rules! cu {
    ($call:expr) => {
        cu!($call => CUDA_SUCCESS)
    };
    ($call:expr => $result:ident) => {
        assert_eq!(unsafe { $call }, $result, "{}", stringify!($call))
    };
}

/// Makes a call, and gives what it wrote through the named pointer.
macro_rules! get {
    (|$out:ident| $call:expr) => {{
        let mut value = std::mem::MaybeUninit::zeroed();
        let $out = value.as_mut_ptr();
        cu!($call);
        unsafe { value.assume_init() }
    }};
}

const CASE: &str = "FERRULE_SIM_TEST_CASE";

#[derive(Default)]
pub(crate) struct Case {
    settings: Vec<(String, String)>,
    reports: Vec<String>,
    signal: Option<i32>,
}

pub(crate) fn case() -> Case {
    Case::default()
}

/// This test again, in another process.
pub(crate) fn this_test() -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args([
        thread::current().name().unwrap(),
        "--exact",
        "--nocapture",
        "--include-ignored",
    ]);
    command
}

impl Case {
    pub(crate) fn with(mut self, name: &str, value: impl ToString) -> Case {
        self.settings.push((name.to_owned(), value.to_string()));
        self
    }

    /// Unless some report is expected, the simulator must print nothing.
    pub(crate) fn reports(mut self, text: &str) -> Case {
        self.reports.push(text.to_owned());
        self
    }

    pub(crate) fn dies_of(self, signal: i32) -> Case {
        Case { signal: Some(signal), ..self }
    }

    /// Runs `body` with the primary context of device 0 current.
    pub(crate) fn run(self, body: impl FnOnce()) {
        self.run_uninitialised(|| {
            cu!(cuInit(0));
            use_device(0);
            body();
        });
    }

    pub(crate) fn run_uninitialised(self, body: impl FnOnce()) {
        thread_local!(static CASES: Cell<u32> = const { Cell::new(0) });
        let number = CASES.replace(CASES.get() + 1).to_string();
        if let Ok(wanted) = env::var(CASE) {
            if wanted == number {
                unsafe { libc::alarm(60) };
                body();
                println!("{CASE} passed");
                std::process::exit(0);
            }
            return;
        }
        let mut command = this_test();
        let is_simulated = env::var_os("FERRULE_SIM_HARDWARE").is_none();
        if is_simulated {
            for (name, _) in env::vars_os() {
                let is_setting = |prefix| name.to_string_lossy().starts_with(prefix);
                if is_setting("FERRULE_SIM_") || is_setting("CUDA_") {
                    command.env_remove(name);
                }
            }
            command.envs(ferrule_cuda_sim::environment().unwrap());
        }
        let output = command.envs(self.settings).env(CASE, &number).output().unwrap();
        let (status, errors) = (output.status, String::from_utf8_lossy(&output.stderr));
        let passed = String::from_utf8_lossy(&output.stdout).contains(&format!("{CASE} passed"));
        let ended_well = status.signal() == self.signal && (passed || self.signal.is_some());
        assert!(ended_well, "case {number} ended with {status}:\n{errors}");
        for report in self.reports.iter().filter(|_| is_simulated) {
            assert!(errors.contains(report), "case {number} did not report {report:?}:\n{errors}");
        }
        assert!(!self.reports.is_empty() || !errors.contains("cuda-sim["), "{errors}");
    }
}

pub(crate) fn use_device(device: i32) -> CUcontext {
    let context = get!(|out| cuDevicePrimaryCtxRetain(out, device));
    cu!(cuCtxSetCurrent(context));
    context
}

/// One that does not take turns with the legacy stream.
pub(crate) fn stream() -> CUstream {
    get!(|out| cuStreamCreate(out, CUstream_flags::CU_STREAM_NON_BLOCKING as u32))
}

pub(crate) fn event() -> CUevent {
    get!(|out| cuEventCreate(out, 0))
}

/// Device memory holding these words.
pub(crate) fn upload(words: &[u64]) -> CUdeviceptr {
    let address = get!(|out| cuMemAlloc_v2(out, size_of_val(words)));
    cu!(cuMemcpyHtoD_v2(address, words.as_ptr().cast(), size_of_val(words)));
    cu!(cuCtxSynchronize());
    address
}

pub(crate) fn download(address: CUdeviceptr, count: usize) -> Vec<u64> {
    let mut words = vec![0; count];
    cu!(cuMemcpyDtoH_v2(words.as_mut_ptr().cast(), address, 8 * count));
    words
}

/// A zeroed word of pinned memory, and its device address.
pub(crate) fn pinned_word() -> (&'static AtomicU64, CUdeviceptr) {
    let flags = CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP;
    let host = get!(|out| cuMemHostAlloc(out, 8, flags));
    unsafe { host.cast::<u64>().write(0) };
    let address = get!(|out| cuMemHostGetDevicePointer_v2(out, host, 0));
    (unsafe { AtomicU64::from_ptr(host.cast()) }, address)
}

pub(crate) fn counter(name: &str) -> u64 {
    let (name, mut value) = (CString::new(name).unwrap(), 0);
    unsafe {
        let library = libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_NOW);
        let read: extern "C" fn(*const libc::c_char, &mut u64) -> u32 =
            std::mem::transmute(libc::dlsym(library, c"ferruleSimCounter".as_ptr()));
        assert_eq!(read(name.as_ptr(), &mut value), 0);
    }
    value
}

/// A module whose kernel `k` runs `body`. That finds its arguments in `a`, `b` and `c`, its thread
/// in `t` and its block in `n`, and may use `h0`…, `r0`…, `d0`… and `p0`… of 16, 32, 64 and 1 bits.
pub(crate) fn ptx(target: u32, declarations: &str, body: &str) -> CString {
    let text = format!(
        ".version 8.2\n.target sm_{target}\n.address_size 64\n{declarations}
        .visible .entry k(.param .u64 pa, .param .u64 pb, .param .u64 pc) {{
            .reg .b64 a, b, c, d<8>; .reg .b32 t, n, r<8>; .reg .b16 h<8>; .reg .pred p<8>;
            ld.param.u64 a, [pa]; ld.param.u64 b, [pb]; ld.param.u64 c, [pc];
            mov.u32 t, %tid.x; mov.u32 n, %ctaid.x;
            {body}
        }}"
    );
    CString::new(text).unwrap()
}

/// Spins until the word at `a` is not zero.
pub(crate) const SPIN: &str =
    "spin: ld.acquire.sys.u64 d0, [a]; setp.eq.u64 p0, d0, 0; @p0 bra spin;";
/// Adds `b` to the word at `a`.
pub(crate) const ADD: &str = "ld.u64 d0, [a]; add.u64 d0, d0, b; st.u64 [a], d0;";

#[derive(Clone, Copy)]
pub(crate) struct Kernel(pub CUfunction);

pub(crate) fn kernel(body: &str) -> Kernel {
    Kernel::load(&ptx(70, "", body))
}

impl Kernel {
    pub(crate) fn load(text: &CString) -> Kernel {
        let module = get!(|out| cuModuleLoadData(out, text.as_ptr().cast()));
        Kernel(get!(|out| cuModuleGetFunction(out, module, c"k".as_ptr())))
    }

    pub(crate) fn try_launch(
        self,
        [blocks, threads]: [u32; 2],
        on: CUstream,
        arguments: &[u64],
    ) -> CUresult {
        let mut each =
            [0, 1, 2].map(|i| (&raw const *arguments.get(i).unwrap_or(&0)) as *mut c_void);
        let each = each.as_mut_ptr();
        unsafe { cuLaunchKernel(self.0, blocks, 1, 1, threads, 1, 1, 0, on, each, null_mut()) }
    }

    pub(crate) fn launch(self, shape: [u32; 2], on: CUstream, arguments: &[u64]) {
        assert_eq!(self.try_launch(shape, on, arguments), CUDA_SUCCESS);
    }

    /// Launches, and gives the result of waiting.
    pub(crate) fn run(self, shape: [u32; 2], arguments: &[u64]) -> CUresult {
        self.launch(shape, null_mut(), arguments);
        unsafe { cuCtxSynchronize() }
    }
}
