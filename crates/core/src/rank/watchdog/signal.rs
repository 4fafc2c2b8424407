//! `FERRULE_DUMP_SIGNAL`. The handler only sets a flag for the watchdog, then calls the handler
//! that the application had, so that one signal can also make Python print its stacks.

use crate::Result;
use libc::{c_int, c_void, siginfo_t};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{io, mem, ptr};

static HAS_COME: AtomicBool = AtomicBool::new(false);
/// For each signal that we catch, what the application had asked for.
static DISPLACED: [OnceLock<libc::sigaction>; 65] = [const { OnceLock::new() }; _];

/// Whether a signal has come since this was last asked.
pub(super) fn has_come() -> bool {
    HAS_COME.swap(false, Ordering::Relaxed)
}

/// Catches `signal` from now on. A handler that the application installs later takes its place.
pub(super) fn catch(signal: c_int) -> Result<()> {
    // SAFETY: all zeros is an action with no flags and an empty mask.
    let [mut ours, mut theirs]: [libc::sigaction; 2] = unsafe { mem::zeroed() };
    ours.sa_sigaction = handle as *const () as usize;
    ours.sa_flags = libc::SA_SIGINFO | libc::SA_RESTART | libc::SA_ONSTACK;
    // SAFETY: the first only reads the action. The handler stays loaded, and is safe at any time.
    let failed = unsafe {
        libc::sigaction(signal, ptr::null(), &mut theirs) != 0
            || DISPLACED[signal as usize].set(theirs).is_ok()
                && libc::sigaction(signal, &ours, ptr::null_mut()) != 0
    };
    if failed {
        let action = format_args!("catch FERRULE_DUMP_SIGNAL={signal}");
        return Err(ferrule_transport::Error::system(action, io::Error::last_os_error()).into());
    }
    Ok(())
}

extern "C" fn handle(signal: c_int, info: *mut siginfo_t, context: *mut c_void) {
    HAS_COME.store(true, Ordering::Relaxed);
    let Some(theirs) = DISPLACED[signal as usize].get() else { return };
    type WithInfo = extern "C" fn(c_int, *mut siginfo_t, *mut c_void);
    match theirs.sa_sigaction {
        libc::SIG_DFL | libc::SIG_IGN => {}
        handler if theirs.sa_flags & libc::SA_SIGINFO != 0 => {
            // SAFETY: the flag says which kind of function it is.
            unsafe { mem::transmute::<usize, WithInfo>(handler)(signal, info, context) }
        }
        // SAFETY: as above.
        handler => unsafe { mem::transmute::<usize, extern "C" fn(c_int)>(handler)(signal) },
    }
}
