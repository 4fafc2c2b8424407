//! Versions, errors and logging.

use crate::boundary::{Code, Out, exports, guard, last_error, lend, twins};
use crate::handles::Comm;
use ferrule_transport::thread_state;
use std::ffi::{CString, c_char, c_int};

thread_state!(fn with_last_message: CString);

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
            let message = failure.or_else(last_error).map(|error| error.to_string());
            text = with_last_message(|kept| lend(kept, &message.unwrap_or_default()));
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
