//! Memory shared between processes, whose kernels wait for each other.

use crate::harness::*;
use std::env;
use std::process::Stdio;

const HANDLE: &str = "FERRULE_SIM_TEST_HANDLE";
const GRANULE: usize = 2 << 20;

/// Counts to 100 in turns with the other side: `b` is 0 for one and 1 for the other.
const RALLY: &str = "wait: ld.acquire.sys.u64 d0, [a]; setp.ne.u64 p0, d0, b; @p0 bra wait;
    add.u64 d0, d0, 1; st.release.sys.u64 [a], d0; add.u64 b, b, 2; setp.lt.u64 p0, b, 100; @p0 bra wait;";

/// The other process sees only GPU 1, as its device 0.
fn rally_with_another_process(word: CUdeviceptr, handle: String) {
    cu!(cuMemsetD8_v2(word, 0, 8));
    cu!(cuCtxSynchronize());
    kernel(RALLY).launch([1, 1], null_mut(), &[word, 0]);
    assert!(
        this_test()
            .env(HANDLE, handle)
            .env("CUDA_VISIBLE_DEVICES", "1")
            .status()
            .unwrap()
            .success()
    );
    assert_eq!(download(word, 1), [100]);
}

const LAZY: u32 = CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;

fn text_of(handle: CUipcMemHandle) -> String {
    handle.reserved.map(|byte| byte.to_string()).join(" ")
}

fn open(text: &str) -> CUdeviceptr {
    let bytes: Vec<_> = text.split(' ').map(|byte| byte.parse().unwrap()).collect();
    let handle = CUipcMemHandle { reserved: bytes.try_into().unwrap() };
    get!(|out| cuIpcOpenMemHandle_v2(out, handle, LAZY))
}

#[test]
fn a_legacy_handle_opens_in_another_process_only() {
    case().reports("works only in another process").run(|| {
        if let Ok(text) = env::var(HANDLE) {
            let word = open(&text);
            assert_eq!(kernel(RALLY).run([1, 1], &[word, 1]), CUDA_SUCCESS);
            return cu!(cuIpcCloseMemHandle(word));
        }
        let word = upload(&[0]);
        let handle = get!(|out| cuIpcGetMemHandle(out, word));
        cu!(cuIpcOpenMemHandle_v2(&mut 0, handle, LAZY) => CUDA_ERROR_INVALID_CONTEXT);
        rally_with_another_process(word, text_of(handle));
    });
}

#[test]
fn memory_that_another_process_has_open_must_not_be_freed() {
    case().reports("another process still has").run(|| {
        if let Ok(text) = env::var(HANDLE) {
            let word = open(&text);
            assert_eq!(kernel(ADD).run([1, 1], &[word, 1]), CUDA_SUCCESS);
            std::io::stdin().read_line(&mut String::new()).unwrap();
            return cu!(cuIpcCloseMemHandle(word));
        }
        let word = upload(&[0]);
        let handle = text_of(get!(|out| cuIpcGetMemHandle(out, word)));
        let mut other = this_test().env(HANDLE, handle).stdin(Stdio::piped()).spawn().unwrap();
        while download(word, 1) == [0] {
            assert!(other.try_wait().unwrap().is_none());
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        cu!(cuMemFree_v2(word) => CUDA_ERROR_ILLEGAL_STATE);
        assert!(other.wait().unwrap().success());
        cu!(cuMemFree_v2(word));
    });
}

const DESCRIPTOR: CUmemAllocationHandleType =
    CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

fn location(id: i32) -> CUmemLocation {
    CUmemLocation { type_: CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, id }
}

fn properties() -> CUmemAllocationProp {
    let type_ = CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
    CUmemAllocationProp {
        type_,
        requestedHandleTypes: DESCRIPTOR,
        location: location(0),
        win32HandleMetaData: null_mut(),
        allocFlags: unsafe { std::mem::zeroed() },
    }
}

/// Maps and releases the allocation, which device 0 alone may then use.
fn map(allocation: CUmemGenericAllocationHandle) -> CUdeviceptr {
    let address = get!(|out| cuMemAddressReserve(out, GRANULE, 0, 0, 0));
    cu!(cuMemMap(address, GRANULE, 0, allocation, 0));
    cu!(cuMemRelease(allocation));
    let flags = CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    cu!(cuMemSetAccess(address, GRANULE, &CUmemAccessDesc { location: location(0), flags }, 1));
    address
}

#[test]
fn virtual_memory_travels_as_a_descriptor() {
    case().with("FERRULE_SIM_WEAK", 1).run(|| {
        if let Ok(descriptor) = env::var(HANDLE) {
            let descriptor = descriptor.parse::<usize>().unwrap() as *mut _;
            let word = map(get!(|out| cuMemImportFromShareableHandle(out, descriptor, DESCRIPTOR)));
            assert_eq!(kernel(RALLY).run([1, 1], &[word, 1]), CUDA_SUCCESS);
            cu!(cuMemUnmap(word, GRANULE));
            return cu!(cuMemAddressFree(word, GRANULE));
        }
        let (allocation, mut descriptor) =
            (get!(|out| cuMemCreate(out, GRANULE, &properties(), 0)), 0);
        cu!(cuMemExportToShareableHandle((&raw mut descriptor).cast(), allocation, DESCRIPTOR, 0));
        // A duplicate is inherited.
        rally_with_another_process(map(allocation), unsafe { libc::dup(descriptor) }.to_string());
    });
}

#[test]
fn virtual_memory_needs_whole_granules_and_access() {
    case().reports("multiple of the granularity").reports("cuMemSetAccess never allowed").run(
        || {
            cu!(cuMemCreate(&mut 0, 4096, &properties(), 0) => CUDA_ERROR_INVALID_VALUE);
            let word = map(get!(|out| cuMemCreate(out, GRANULE, &properties(), 0)));
            let (first, _) = (use_device(0), use_device(1));
            cu!(cuCtxEnablePeerAccess(first, 0));
            assert_eq!(kernel(ADD).run([1, 1], &[word]), CUDA_ERROR_ILLEGAL_ADDRESS);
        },
    );
}
