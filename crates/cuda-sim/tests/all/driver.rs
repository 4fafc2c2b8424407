//! What the driver promises.

use crate::harness::*;
use std::ffi::{CStr, c_void};
use std::sync::atomic::Ordering::SeqCst;

#[test]
fn nothing_works_before_init_but_names_and_versions() {
    case().run_uninitialised(|| {
        cu!(cuDeviceGetCount(&mut 0) => CUDA_ERROR_NOT_INITIALIZED);
        assert!(get!(|out| cuDriverGetVersion(out)) >= 12020);
        for code in [CUDA_ERROR_ILLEGAL_ADDRESS, CUDA_ERROR_NOT_READY, CUDA_ERROR_CAPTURED_EVENT] {
            let name = unsafe { CStr::from_ptr(get!(|out| cuGetErrorName(code, out))) };
            assert_eq!(name.to_str().unwrap(), format!("{code:?}"));
        }
    });
}

#[test]
fn symbols_are_found_by_version() {
    case().run(|| {
        let find = |name: &CStr, version, flags| {
            get!(|out| cuGetProcAddress_v2(name.as_ptr(), out, version, flags, null_mut()))
        };
        assert_ne!(
            find(c"cuStreamGetCaptureInfo", 10010, 0),
            find(c"cuStreamGetCaptureInfo", 12000, 0)
        );
        assert_ne!(find(c"cuLaunchKernel", 12000, 1), find(c"cuLaunchKernel", 12000, 2));
        let count: extern "C" fn(&mut i32) -> CUresult =
            unsafe { std::mem::transmute(find(c"cuDeviceGetCount", 12000, 0)) };
        let mut devices = 0;
        assert!(count(&mut devices) == CUDA_SUCCESS && devices > 0);
    });
}

#[test]
fn each_thread_has_its_own_stack_of_contexts() {
    case().run(|| {
        let primary = get!(|out| cuCtxGetCurrent(out));
        let other = get!(|out| cuCtxCreate_v2(out, 0, 0));
        std::thread::spawn(|| assert!(get!(|out| cuCtxGetCurrent(out)).is_null())).join().unwrap();
        assert_eq!(get!(|out| cuCtxPopCurrent_v2(out)), other);
        assert_eq!(get!(|out| cuCtxGetCurrent(out)), primary);
    });
}

#[test]
fn a_launch_returns_at_once_and_events_order_streams() {
    case().run(|| {
        let (spin, add, (flag, flag_address)) = (kernel(SPIN), kernel(ADD), pinned_word());
        let (first, second, passed, sum) = (stream(), stream(), event(), upload(&[1]));
        spin.launch([2, 64], first, &[flag_address]);
        cu!(cuEventRecord(passed, first));
        cu!(cuStreamWaitEvent(second, passed, 0));
        add.launch([1, 1], second, &[sum, 2]);
        cu!(cuStreamQuery(second) => CUDA_ERROR_NOT_READY);
        cu!(cuEventQuery(passed) => CUDA_ERROR_NOT_READY);
        assert_eq!(download(sum, 1), [1]);
        flag.store(1, SeqCst);
        cu!(cuStreamSynchronize(second));
        assert_eq!(download(sum, 1), [3]);
    });
}

#[test]
fn the_legacy_stream_takes_turns_with_blocking_streams_only() {
    case().run(|| {
        let (spin, add, (flag, flag_address)) = (kernel(SPIN), kernel(ADD), pinned_word());
        let (per_thread, free, sums) = (2 as CUstream, stream(), upload(&[0, 0]));
        spin.launch([1, 1], null_mut(), &[flag_address]);
        add.launch([1, 1], per_thread, &[sums, 1]);
        add.launch([1, 1], free, &[sums + 8, 1]);
        cu!(cuStreamSynchronize(free));
        cu!(cuStreamQuery(per_thread) => CUDA_ERROR_NOT_READY);
        flag.store(1, SeqCst);
        assert_eq!(download(sums, 2), [1, 1]);
    });
}

#[test]
fn copies_memsets_and_host_functions_run_in_order() {
    case().run(|| {
        unsafe extern "C" fn double(word: *mut c_void) {
            unsafe { *word.cast::<u64>() *= 2 };
        }
        let (on, words, (host, _)) = (stream(), upload(&[0; 3]), pinned_word());
        let mut pageable = 21u64;
        cu!(cuMemsetD16Async(words, 0x1234, 12, on));
        cu!(cuMemcpyHtoDAsync_v2(words, (&raw const pageable).cast(), 8, on));
        *std::hint::black_box(&mut pageable) = 0;
        cu!(cuMemcpyDtoHAsync_v2(host.as_ptr().cast(), words, 8, on));
        cu!(cuLaunchHostFunc(on, Some(double), host.as_ptr().cast()));
        cu!(cuMemcpyAsync(words + 8, host.as_ptr() as u64, 8, on));
        cu!(cuStreamSynchronize(on));
        assert_eq!(download(words, 3), [21, 42, 0x1234_1234_1234_1234]);
    });
}

#[test]
fn an_address_tells_what_it_is() {
    case().run(|| {
        use CUpointer_attribute::*;
        let (device, (_, pinned)) = (upload(&[0; 100]), pinned_word());
        let kind = |address| -> CUmemorytype {
            get!(|out| cuPointerGetAttribute(out as *mut c_void, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address))
        };
        assert_eq!(kind(device + 9), CUmemorytype::CU_MEMORYTYPE_DEVICE);
        assert_eq!(kind(pinned), CUmemorytype::CU_MEMORYTYPE_HOST);
        let (mut start, mut bytes) = (0, 0);
        cu!(cuMemGetAddressRange_v2(&mut start, &mut bytes, device + 799));
        assert_eq!((start, bytes), (device, 800));
        let pageable = &raw mut start;
        cu!(cuPointerGetAttribute(pageable.cast(), CU_POINTER_ATTRIBUTE_MEMORY_TYPE, pageable as u64)
            => CUDA_ERROR_INVALID_VALUE);
    });
}

#[test]
fn a_graph_replays_the_arguments_that_it_captured() {
    case().run(|| {
        let (add, sums) = (kernel(ADD), upload(&[0, 0]));
        let (origin, side, fork, join) = (stream(), stream(), event(), event());
        cu!(cuStreamBeginCapture_v2(origin, CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL));
        add.launch([1, 1], origin, &[sums, 1]);
        cu!(cuEventRecord(fork, origin));
        cu!(cuStreamWaitEvent(side, fork, 0));
        cu!(cuMemcpyDtoDAsync_v2(sums + 8, sums, 8, side));
        cu!(cuEventRecord(join, side));
        cu!(cuStreamWaitEvent(origin, join, 0));
        add.launch([1, 1], origin, &[sums, 10]);
        let graph = get!(|out| cuStreamEndCapture(origin, out));
        assert_eq!(download(sums, 2), [0, 0]);
        let executable = get!(|out| cuGraphInstantiateWithFlags(out, graph, 0));
        cu!(cuGraphDestroy(graph));
        for on in [origin, side, origin] {
            cu!(cuGraphLaunch(executable, on));
        }
        cu!(cuCtxSynchronize());
        assert_eq!(download(sums, 2), [33, 23]);
    });
}
