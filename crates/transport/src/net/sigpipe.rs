//! Some plugins, FastSocket among them, raise SIGPIPE when they send to a peer that has closed.
//! An acknowledgement may go to a peer that has finished and left, and must not end this process.

use std::{mem, ptr};

/// Runs `work`, and discards a SIGPIPE that it raises. This costs three system calls.
pub(super) fn without_sigpipe<T>(work: impl FnOnce() -> T) -> T {
    // SAFETY: all zeros is an empty set, and the calls write only these sets.
    let (pipe, before) = unsafe {
        let (mut pipe, mut before) = (mem::zeroed(), mem::zeroed());
        libc::sigaddset(&mut pipe, libc::SIGPIPE);
        libc::pthread_sigmask(libc::SIG_BLOCK, &pipe, &mut before);
        (pipe, before)
    };
    let result = work();
    // SAFETY: the sets are initialised. A thread that blocks the signal itself keeps what is pending.
    unsafe {
        if libc::sigismember(&before, libc::SIGPIPE) == 0 {
            libc::sigtimedwait(&pipe, ptr::null_mut(), &mem::zeroed());
            libc::pthread_sigmask(libc::SIG_UNBLOCK, &pipe, ptr::null_mut());
        }
    }
    result
}
