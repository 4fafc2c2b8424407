//! The rules of capture, and the lives of a graph's objects.

use crate::harness::*;
use CUstreamCaptureMode::*;
use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

/// Does something during capture that must fail with `result`, and spoil the capture.
fn spoils(report: &str, result: CUresult, misuse: fn(CUstream) -> CUresult) {
    case().reports(report).run(|| {
        let captured = get!(|out| cuStreamCreate(out, 0));
        cu!(cuStreamBeginCapture_v2(captured, CU_STREAM_CAPTURE_MODE_GLOBAL));
        assert_eq!(misuse(captured), result);
        cu!(cuStreamEndCapture(captured, &mut null_mut()) => CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    });
}

#[test]
fn illegal_calls_during_capture_are_caught() {
    let illegal = CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    spoils("cuMemAlloc_v2: illegal during", illegal, |_| unsafe { cuMemAlloc_v2(&mut 0, 8) });
    spoils("cuStreamSynchronize: illegal during", illegal, |on| unsafe { cuStreamSynchronize(on) });
    spoils("cuCtxSynchronize: illegal during", illegal, |_| unsafe { cuCtxSynchronize() });
    spoils("cuEventQuery: illegal during", illegal, |_| {
        let event = event() as usize;
        std::thread::spawn(move || unsafe { cuEventQuery(event as CUevent) }).join().unwrap()
    });
    spoils("cuGraphInstantiateWithFlags: illegal during", illegal, |_| {
        let other = get!(|out| cuStreamCreate(out, 1));
        cu!(cuStreamBeginCapture_v2(other, CU_STREAM_CAPTURE_MODE_RELAXED));
        let graph = get!(|out| cuStreamEndCapture(other, out));
        unsafe { cuGraphInstantiateWithFlags(&mut null_mut(), graph, 0) }
    });
    spoils("legacy stream is used", CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, |_| unsafe {
        cuEventRecord(event(), null_mut())
    });
    spoils("waits for uncaptured work", CUDA_ERROR_STREAM_CAPTURE_ISOLATION, |captured| {
        let outside = event();
        cu!(cuEventRecord(outside, stream()));
        unsafe { cuStreamWaitEvent(captured, outside, 0) }
    });
    spoils("recorded during capture", CUDA_ERROR_CAPTURED_EVENT, |captured| {
        let inside = event();
        cu!(cuEventRecord(inside, captured));
        unsafe { cuEventSynchronize(inside) }
    });
}

#[test]
fn a_thread_in_relaxed_mode_may_allocate() {
    case().run(|| {
        let (captured, mut mode) = (stream(), CU_STREAM_CAPTURE_MODE_RELAXED);
        cu!(cuStreamBeginCapture_v2(captured, CU_STREAM_CAPTURE_MODE_GLOBAL));
        cu!(cuThreadExchangeStreamCaptureMode(&mut mode));
        assert_eq!(mode, CU_STREAM_CAPTURE_MODE_GLOBAL);
        cu!(cuMemAlloc_v2(&mut 0, 8));
        cu!(cuStreamEndCapture(captured, &mut null_mut()));
    });
}

#[test]
fn a_stream_that_is_not_joined_back_is_caught() {
    case().reports("not joined back").run(|| {
        let (origin, side, fork, word) = (stream(), stream(), event(), upload(&[0]));
        cu!(cuStreamBeginCapture_v2(origin, CU_STREAM_CAPTURE_MODE_GLOBAL));
        cu!(cuEventRecord(fork, origin));
        cu!(cuStreamWaitEvent(side, fork, 0));
        cu!(cuMemsetD8Async(word, 1, 8, side));
        cu!(cuStreamEndCapture(origin, &mut null_mut()) => CUDA_ERROR_STREAM_CAPTURE_UNJOINED);
    });
}

#[test]
fn a_user_object_and_an_external_event_follow_the_last_replay() {
    static DESTROYED: AtomicBool = AtomicBool::new(false);
    extern "C" fn destroy(_: *mut c_void) {
        DESTROYED.store(true, SeqCst);
    }
    extern "C" fn nothing(_: *mut c_void) {}
    case().run(|| {
        let (spin, (flag, flag_address), on, done) =
            (kernel(SPIN), pinned_word(), stream(), event());
        cu!(cuStreamBeginCapture_v2(on, CU_STREAM_CAPTURE_MODE_GLOBAL));
        spin.launch([1, 1], on, &[flag_address]);
        cu!(cuEventRecordWithFlags(
            done,
            on,
            CUevent_record_flags::CU_EVENT_RECORD_EXTERNAL as u32
        ));
        let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let graph = get!(|out| cuStreamGetCaptureInfo_v2(
            on,
            &mut status,
            null_mut(),
            out,
            null_mut(),
            null_mut()
        ));
        let object = get!(|out| cuUserObjectCreate(out, null_mut(), Some(destroy), 1, 1));
        cu!(cuGraphRetainUserObject(graph, object, 1, 1));
        assert_eq!(get!(|out| cuStreamEndCapture(on, out)), graph);
        let executable = get!(|out| cuGraphInstantiateWithFlags(out, graph, 0));
        cu!(cuGraphLaunch(executable, on));
        cu!(cuGraphDestroy(graph));
        cu!(cuGraphExecDestroy(executable));
        // Destructors share a thread with host functions, so this waits for any that is due.
        let drain = || {
            let other = stream();
            cu!(cuLaunchHostFunc(other, Some(nothing), null_mut()));
            cu!(cuStreamSynchronize(other));
        };
        drain();
        assert!(!DESTROYED.load(SeqCst));
        cu!(cuEventQuery(done) => CUDA_ERROR_NOT_READY);
        flag.store(1, SeqCst);
        cu!(cuStreamSynchronize(on));
        drain();
        assert!(DESTROYED.load(SeqCst));
        cu!(cuEventQuery(done));
    });
}
