//! Explains the segmentation fault of a host thread that touches a device address.

use std::ffi::{c_int, c_void};
use std::io::Write;
use std::ops::Range;
use std::sync::OnceLock;
use std::{mem, ptr};

static GUARDED: OnceLock<(Range<u64>, libc::sigaction)> = OnceLock::new();

pub(super) fn install(addresses: Range<u64>) {
    // SAFETY: all zeros is a valid `sigaction`, and the handler has the shape that its flags say.
    unsafe {
        let (mut ours, mut previous): (libc::sigaction, libc::sigaction) = mem::zeroed();
        libc::sigaction(libc::SIGSEGV, ptr::null(), &mut previous);
        if GUARDED.set((addresses, previous)).is_ok() {
            ours.sa_sigaction = on_fault as *const () as usize;
            ours.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
            libc::sigaction(libc::SIGSEGV, &ours, ptr::null_mut());
        }
    }
}

/// Then steps aside, so that the fault reaches whoever would have had it.
extern "C" fn on_fault(signal: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    let Some((addresses, previous)) = GUARDED.get() else { return };
    // SAFETY: the kernel passes a valid `siginfo_t`, and these calls are safe in a handler.
    unsafe {
        let address = (*info).si_addr() as u64;
        if addresses.contains(&address) {
            let (mut line, pid) = ([0; 128], libc::getpid());
            let mut rest = &mut line[..];
            let _ = writeln!(rest, "cuda-sim[{pid}]: host access to device memory at {address:#x}");
            let length = 128 - rest.len();
            libc::write(libc::STDERR_FILENO, line.as_ptr().cast(), length);
        }
        libc::sigaction(signal, previous, ptr::null_mut());
        // A signal that was sent, unlike a fault, does not come again by itself.
        if (*info).si_code <= 0 {
            libc::raise(signal);
        }
    }
}
