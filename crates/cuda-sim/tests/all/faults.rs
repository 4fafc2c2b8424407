//! Each test plants a fault and sees it caught.

use crate::harness::*;
use std::ffi::{CString, c_void};
use std::sync::atomic::Ordering::SeqCst;

/// Runs 64 threads, with `a` pointing at 63 words.
fn faults(body: &str, result: CUresult, report: &str) {
    case().reports(report).reports("kernel k on device 0, block 0").run(|| {
        assert_eq!(kernel(body).run([1, 64], &[upload(&[0; 63])]), result);
        assert_eq!(unsafe { cuMemAlloc_v2(&mut 0, 8) }, result, "the error sticks");
    });
}

#[test]
fn overruns_are_caught_in_every_space() {
    let overrun = |body, report| faults(body, CUDA_ERROR_ILLEGAL_ADDRESS, report);
    overrun("mad.wide.u32 d0, t, 8, a; st.u64 [d0], 0;", "PTX line 9: thread 63 writes 8 bytes");
    overrun("ld.v2.u64 {d0, d1}, [a+496];", "overrun of the 504 bytes");
    overrun("ld.u8 r0, [a+-1];", "underrun of the 504 bytes");
    overrun(".shared .u32 s[4]; st.shared.u32 [s+16], 0;", "16 bytes of shared memory");
    overrun(".local .u32 l[4]; ld.local.u32 r0, [l+16];", "16 bytes of local memory");
    overrun("ld.param.u64 d0, [pc+8];", "24 bytes of parameters");
    overrun(".shared .u32 s; cvta.shared.u64 d0, s; ld.global.u32 r0, [d0];", "Global state space");
    overrun("ld.u32 r0, [b];", "neither device memory");
}

#[test]
fn misalignment_is_caught() {
    faults("ld.v4.u32 {r0, r1, r2, r3}, [a+8];", CUDA_ERROR_MISALIGNED_ADDRESS, "misaligned");
    faults("mad.wide.u32 d0, t, 2, a; st.u32 [d0], 0;", CUDA_ERROR_MISALIGNED_ADDRESS, "thread 1 ");
}

#[test]
fn traps_and_misused_barriers_are_caught() {
    faults("trap;", CUDA_ERROR_LAUNCH_FAILED, "trap");
    faults("shr.u32 r0, t, 5; bar.sync r0;", CUDA_ERROR_LAUNCH_FAILED, "waits at a barrier");
    faults("bar.sync 1, 48;", CUDA_ERROR_ILLEGAL_INSTRUCTION, "not whole warps");
    faults("bar.warp.sync 0xffff;", CUDA_ERROR_ILLEGAL_INSTRUCTION, "lacks lane 16");
}

#[test]
fn freed_and_pageable_memory_are_out_of_reach() {
    case().reports("freed or unmapped").run(|| {
        let word = upload(&[0]);
        cu!(cuMemFree_v2(word));
        assert_eq!(kernel(ADD).run([1, 1], &[word]), CUDA_ERROR_ILLEGAL_ADDRESS);
    });
    case().reports("nor pinned host memory").run(|| {
        let (mut word, add) = (0u64, kernel(ADD));
        let address = &raw mut word;
        cu!(cuMemHostRegister_v2(address.cast(), 8, CU_MEMHOSTREGISTER_DEVICEMAP));
        assert_eq!(add.run([1, 1], &[address as u64, 5]), CUDA_SUCCESS);
        assert_eq!(unsafe { *address }, 5);
        cu!(cuMemHostUnregister(address.cast()));
        assert_eq!(add.run([1, 1], &[address as u64, 5]), CUDA_ERROR_ILLEGAL_ADDRESS);
    });
    case().reports("cuMemsetD8Async: overrun").run(|| {
        cu!(cuMemsetD8Async(upload(&[0]), 0, 9, stream()) => CUDA_ERROR_INVALID_VALUE);
    });
}

#[test]
fn fresh_memory_is_not_zero() {
    case().run(|| assert_ne!(download(get!(|out| cuMemAlloc_v2(out, 8)), 1), [0]));
}

#[test]
fn host_access_to_device_memory_is_caught() {
    case().reports("host access to device memory").dies_of(libc::SIGSEGV).run(|| {
        unsafe { libc::setrlimit(libc::RLIMIT_CORE, &libc::rlimit { rlim_cur: 0, rlim_max: 0 }) };
        unsafe { (upload(&[0]) as *const u64).read_volatile() };
    });
}

#[test]
fn peer_access_must_be_enabled_in_each_direction() {
    case().reports("peer access to device 1 was never enabled").run(|| {
        let (first, on_first, add_on_first) = (use_device(0), upload(&[0]), kernel(ADD));
        let (_, on_second) = (use_device(1), upload(&[0]));
        cu!(cuCtxEnablePeerAccess(first, 0));
        assert_eq!(kernel(ADD).run([1, 1], &[on_first, 1]), CUDA_SUCCESS);
        use_device(0);
        assert_eq!(add_on_first.run([1, 1], &[on_second, 1]), CUDA_ERROR_ILLEGAL_ADDRESS);
    });
}

fn impatient() -> Case {
    case().with("FERRULE_SIM_PATIENCE", 0.05)
}

#[test]
fn deadlock_from_implicit_synchronisation_is_caught() {
    type Call = fn(CUdeviceptr) -> CUresult;
    let calls: [(&str, Call); 5] = [
        ("cuMemFree_v2", |word| unsafe { cuMemFree_v2(word) }),
        ("cuMemAlloc_v2", |_| unsafe { cuMemAlloc_v2(&mut 0, 8) }),
        ("cuMemHostAlloc", |_| unsafe { cuMemHostAlloc(&mut null_mut(), 8, 0) }),
        ("cuMemsetD8_v2", |word| unsafe { cuMemsetD8_v2(word, 1, 1) }),
        ("cuModuleLoadData", |_| unsafe {
            cuModuleLoadData(&mut null_mut(), ptx(70, "", "").as_ptr().cast())
        }),
    ];
    for (name, call) in calls {
        impatient().reports(&format!("deadlock from implicit synchronisation: {name}")).run(|| {
            let word = upload(&[0]);
            kernel(SPIN).launch([1, 32], stream(), &[word]);
            assert_eq!(call(word), CUDA_ERROR_LAUNCH_TIMEOUT);
        });
    }
}

#[test]
fn spinning_alone_is_no_fault() {
    impatient().run(|| {
        let (flag, address) = pinned_word();
        kernel(SPIN).launch([4, 64], null_mut(), &[address]);
        std::thread::sleep(std::time::Duration::from_millis(200));
        flag.store(1, SeqCst);
        cu!(cuCtxSynchronize());
    });
}

#[test]
fn more_co_resident_blocks_than_multiprocessors_are_caught() {
    let meet =
        "red.add.u64 [a], 1; wait: ld.volatile.u64 d0, [a]; setp.lt.u64 p0, d0, b; @p0 bra wait;";
    impatient().with("FERRULE_SIM_SMS", 4).reports("more co-resident blocks than SMs").run(|| {
        assert_eq!(kernel(meet).run([4, 1], &[upload(&[0]), 4]), CUDA_SUCCESS);
        assert_eq!(kernel(meet).run([100, 1], &[upload(&[0]), 0]), CUDA_SUCCESS);
        assert_eq!(kernel(meet).run([5, 1], &[upload(&[0]), 5]), CUDA_ERROR_LAUNCH_TIMEOUT);
    });
}

#[test]
fn deadlock_from_sharing_a_hardware_queue_is_caught() {
    let scenario = || {
        let (spin, add, words, first) = (kernel(SPIN), kernel(ADD), upload(&[0, 0]), stream());
        spin.launch([1, 1], first, &[words]);
        add.launch([1, 1], first, &[words + 8, 1]);
        add.launch([1, 1], stream(), &[words, 1]);
        unsafe { cuCtxSynchronize() }
    };
    case().run(|| assert_eq!(scenario(), CUDA_SUCCESS));
    let crowded = impatient().with("CUDA_DEVICE_MAX_CONNECTIONS", 1).reports("hardware queues");
    crowded.run(|| assert_eq!(scenario(), CUDA_ERROR_LAUNCH_TIMEOUT));
}

#[test]
fn ptx_that_is_not_understood_is_refused_with_its_line() {
    let refused = |text: CString, report, result| {
        let load = || unsafe { cuModuleLoadData(&mut null_mut(), text.as_ptr().cast()) };
        case()
            .with("FERRULE_SIM_DRIVER_VERSION", 12020)
            .reports(report)
            .run(|| assert_eq!(load(), result));
    };
    let invalid = |body, report| refused(ptx(70, "", body), report, CUDA_ERROR_INVALID_PTX);
    invalid("frobnicate.b32 r0;", "line 9: frobnicate.b32: unknown opcode");
    invalid("add.twice.u32 r0, 1, 2;", "unknown modifier .twice");
    invalid("add.u32 r0, r9, 2;", "unknown name r9");
    invalid(".shared .b8 s[49153];", "49153 bytes of shared memory, over 49152");
    invalid(".local .b8 l[4000000000];", "bytes of local memory");
    invalid("add.u32 r0 1;", "line 9: expected `,`, not 1");
    refused(ptx(100, "", ""), "cannot run on sm_90", CUDA_ERROR_NO_BINARY_FOR_GPU);
    let newer = c".version 8.3\n.target sm_70".to_owned();
    refused(newer, "cannot read PTX 8.3", CUDA_ERROR_UNSUPPORTED_PTX_VERSION);
    refused(ptx(70, ".func f() { call f; }", ""), "recursion", CUDA_ERROR_NOT_SUPPORTED);
}

#[test]
fn damaged_ptx_never_crashes_the_driver() {
    case().reports("cuModuleLoadData").run(|| {
        let functions =
            ".global .u32 g[2] = {1, 2}; .func (.param .b32 y) f(.param .b32 x) { ret; }";
        let body = format!(
            ".shared .align 8 .b8 s[8]; {SPIN} {ADD} {{ .param .b32 i; call (i), f, (i); }}"
        );
        let (sound, mut random) =
            (ptx(70, functions, &body).into_bytes(), fastrand::Rng::with_seed(1));
        for _ in 0..3000 {
            let mut text = sound.clone();
            let (at, other) = (random.usize(..text.len() - 8), random.usize(..text.len()));
            text.splice(at..at + random.usize(..8), [sound[other]]);
            let text = CString::new(text).unwrap();
            let mut module = null_mut();
            if unsafe { cuModuleLoadData(&mut module, text.as_ptr().cast()) } == CUDA_SUCCESS {
                cu!(cuModuleUnload(module));
            }
        }
    });
}

#[test]
fn misuse_of_the_interface_is_named() {
    case().reports("cuTexRefCreate, as of CUDA 12000, is not simulated").run(|| {
        cu!(cuGetProcAddress_v2(c"cuTexRefCreate".as_ptr(), &mut null_mut(), 12000, 0, null_mut())
            => CUDA_ERROR_NOT_FOUND);
    });
    case().reports("is not a live stream").reports("not the current context's").run(|| {
        let (add, gone) = (kernel(ADD), stream());
        cu!(cuStreamDestroy_v2(gone));
        assert_eq!(add.try_launch([1, 1], gone, &[]), CUDA_ERROR_INVALID_HANDLE);
        use_device(1);
        assert_eq!(add.try_launch([1, 1], null_mut(), &[]), CUDA_ERROR_INVALID_HANDLE);
    });
    case().reports("called from a host function").run(|| {
        extern "C" fn call_back_in(_: *mut c_void) {
            cu!(cuDeviceGetCount(&mut 0) => CUDA_ERROR_NOT_PERMITTED);
        }
        cu!(cuLaunchHostFunc(null_mut(), Some(call_back_in), null_mut()));
        cu!(cuCtxSynchronize());
    });
    case().reports("forked after cuInit").run(|| unsafe {
        let (child, mut status) = (libc::fork(), 0);
        if child == 0 {
            libc::_exit(cuInit(0) as i32);
        }
        libc::waitpid(child, &mut status, 0);
        assert_eq!(libc::WEXITSTATUS(status), CUDA_ERROR_NOT_INITIALIZED as i32);
    });
}

#[test]
fn failures_can_be_injected() {
    case().with("FERRULE_SIM_FAIL", "cuMemAlloc:2").reports("FERRULE_SIM_FAIL").run(|| {
        cu!(cuMemAlloc_v2(&mut 0, 8) => CUDA_ERROR_OUT_OF_MEMORY);
    });
    case().with("FERRULE_SIM_BROKEN_P2P", 1).run(|| {
        let (first, word, _) = (use_device(0), upload(&[1]), use_device(1));
        cu!(cuCtxEnablePeerAccess(first, 0));
        assert_eq!(kernel(ADD).run([1, 1], &[word, 1]), CUDA_SUCCESS);
        assert_eq!(download(word, 1), [1]);
    });
}
