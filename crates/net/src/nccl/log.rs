//! The logger handed to C plugins. It takes no context, so one host serves the process.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int, c_ulong};
use std::sync::atomic::{AtomicPtr, Ordering};
use std::time::{Duration, Instant};

use super::table::{LOG_ABORT, LOG_TRACE, LOG_WARN, Logger};
use crate::export::contain;
use crate::{Host, Level};

unsafe extern "C" {
    fn ferrule_net_set_sink(sink: unsafe extern "C" fn(c_int, *const c_char));
    fn ferrule_net_log(_: c_int, _: c_ulong, _: *const c_char, _: c_int, _: *const c_char, ...);
}

/// Null or leaked: a plugin's thread may log at any time, and a lock would not survive `fork`.
static HOST: AtomicPtr<Host> = AtomicPtr::new(std::ptr::null_mut());

thread_local! {
    static LAST_WARNING: Cell<Option<(Instant, String)>> = const { Cell::new(None) };
}

/// Sends what C plugins log to `host` from now on.
pub(super) fn logger(host: &Host) -> Logger {
    HOST.store(Box::into_raw(Box::new(host.clone())), Ordering::Release);
    // SAFETY: it only stores the pointer.
    unsafe { ferrule_net_set_sink(sink) };
    ferrule_net_log
}

/// What a plugin has just warned of on this thread. A C call returns only a code; this is its cause.
pub(super) fn take_warning() -> Option<String> {
    let (when, line) = LAST_WARNING.try_with(Cell::take).ok()??;
    (when.elapsed() < Duration::from_secs(1)).then_some(line)
}

unsafe extern "C" fn sink(level: c_int, line: *const c_char) {
    // SAFETY: the shim passes a C string, and `HOST` is null or lives forever.
    let (line, host) = unsafe { (CStr::from_ptr(line), HOST.load(Ordering::Acquire).as_ref()) };
    let level = match level {
        LOG_WARN | LOG_ABORT => Level::Warn,
        LOG_TRACE => Level::Trace,
        _ => Level::Info,
    };
    let _ = contain(|| {
        let line = line.to_string_lossy().trim().to_owned();
        host.inspect(|host| host.log(level, &line));
        if level == Level::Warn {
            let _ = LAST_WARNING.try_with(|last| last.set(Some((Instant::now(), line))));
        }
        Ok(())
    });
}
