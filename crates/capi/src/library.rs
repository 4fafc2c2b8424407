//! Versions, errors and logging.

use crate::boundary::{Code, Out, c_string, exports, guard, last_error, twins};
use crate::handles::Comm;
use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int};

thread_local! {
    static LAST_MESSAGE: RefCell<CString> = RefCell::default();
}

exports! {
    fn ncclGetVersion(version: Out<c_int>) {
        version.check("version").map(|place| place.set(ferrule::NCCL_VERSION_CODE))
    }
}

twins! {
    fn ncclGetErrorString(code: Code) -> *const c_char {
        // Programs look for NCCL's first words.
        let text = match code {
            0 => c"no error",
            1 => c"unhandled cuda error (ncclGetLastError has the cause)",
            2 => c"unhandled system error (ncclGetLastError has the cause)",
            3 => c"internal error (please report it to Ferrule's developers)",
            4 => c"invalid argument (ncclGetLastError has the cause)",
            5 => c"invalid usage (ncclGetLastError has the cause)",
            6 => c"remote process exited or there was a network error",
            7 => c"NCCL operation in progress",
            8 => c"timeout (ncclGetLastError says who was waited for)",
            _ => c"unknown result code",
        };
        text.as_ptr()
    }

    fn ncclGetLastError(comm: Comm) -> *const c_char {
        let mut text = c"".as_ptr();
        guard(|| {
            let failure = comm.with(|handle| Ok(handle.status().err())).ok().flatten();
            let message = c_string(&failure.or_else(last_error).map(|error| error.to_string()).unwrap_or_default());
            // An unchanged message stays where it is, for callers that hold on to it.
            let _ = LAST_MESSAGE.try_with(|kept| {
                if *kept.borrow() != message {
                    kept.replace(message);
                }
                text = kept.borrow().as_ptr();
            });
            Ok(())
        });
        text
    }

    fn ncclResetDebugInit() -> () {
        reload_logging();
    }
}

#[unsafe(no_mangle)]
extern "C" fn ncclResetDebugInitInternal() {
    reload_logging();
}

fn reload_logging() {
    guard(|| ferrule::raw::load_settings().map(drop));
}

#[unsafe(no_mangle)]
extern "C" fn ferruleGetVersionString() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
