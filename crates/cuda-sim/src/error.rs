//! The driver's result codes, and the errors that carry them.

use std::ffi::CStr;
use std::fmt;
use std::io::{self, Write};

/// A `CUresult` other than success.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Code(pub u32);

macro_rules! codes {
    ($($name:ident = $value:literal $text:literal,)*) => {
        #[allow(dead_code, reason = "some codes are only ever named, or injected by number")]
        impl Code {
            $(pub(crate) const $name: Code = Code($value);)*
        }

        /// What `cuGetErrorName` and `cuGetErrorString` say of a result.
        pub(crate) fn describe(result: u32) -> Option<(&'static CStr, &'static CStr)> {
            let (name, text) = match result {
                0 => ("CUDA_SUCCESS\0", c"no error"),
                $($value => (concat!("CUDA_ERROR_", stringify!($name), "\0"), $text),)*
                _ => return None,
            };
            Some((CStr::from_bytes_with_nul(name.as_bytes()).ok()?, text))
        }
    };
}

codes! {
    INVALID_VALUE = 1 c"invalid argument",
    OUT_OF_MEMORY = 2 c"out of memory",
    NOT_INITIALIZED = 3 c"initialization error",
    DEINITIALIZED = 4 c"driver shutting down",
    STUB_LIBRARY = 34 c"the driver is a stub library",
    DEVICE_UNAVAILABLE = 46 c"the device is busy or unavailable",
    NO_DEVICE = 100 c"no CUDA-capable device is detected",
    INVALID_DEVICE = 101 c"invalid device ordinal",
    INVALID_IMAGE = 200 c"device kernel image is invalid",
    INVALID_CONTEXT = 201 c"invalid device context",
    MAP_FAILED = 205 c"mapping of buffer object failed",
    NO_BINARY_FOR_GPU = 209 c"no kernel image is available for the device",
    ECC_UNCORRECTABLE = 214 c"uncorrectable ECC error",
    PEER_ACCESS_UNSUPPORTED = 217 c"peer access is not supported between these two devices",
    INVALID_PTX = 218 c"a PTX JIT compilation failed",
    UNSUPPORTED_PTX_VERSION = 222 c"the PTX is newer than the driver",
    OPERATING_SYSTEM = 304 c"an operating system call failed",
    INVALID_HANDLE = 400 c"invalid resource handle",
    ILLEGAL_STATE = 401 c"the operation cannot be performed in the present state",
    NOT_FOUND = 500 c"named symbol not found",
    NOT_READY = 600 c"device not ready",
    ILLEGAL_ADDRESS = 700 c"an illegal memory access was encountered",
    LAUNCH_OUT_OF_RESOURCES = 701 c"too many resources requested for launch",
    LAUNCH_TIMEOUT = 702 c"the launch timed out and was terminated",
    PEER_ACCESS_ALREADY_ENABLED = 704 c"peer access is already enabled",
    PEER_ACCESS_NOT_ENABLED = 705 c"peer access has not been enabled",
    CONTEXT_IS_DESTROYED = 709 c"context is destroyed",
    ASSERT = 710 c"device-side assert triggered",
    HOST_MEMORY_ALREADY_REGISTERED = 712 c"the memory range is already registered",
    HOST_MEMORY_NOT_REGISTERED = 713 c"the memory range is not registered",
    ILLEGAL_INSTRUCTION = 715 c"an illegal instruction was encountered",
    MISALIGNED_ADDRESS = 716 c"misaligned address",
    INVALID_ADDRESS_SPACE = 717 c"operation not supported on this address space",
    INVALID_PC = 718 c"invalid program counter",
    LAUNCH_FAILED = 719 c"unspecified launch failure",
    COOPERATIVE_LAUNCH_TOO_LARGE = 720 c"too many blocks in cooperative launch",
    NOT_PERMITTED = 800 c"operation not permitted",
    NOT_SUPPORTED = 801 c"operation not supported",
    SYSTEM_NOT_READY = 802 c"system not yet initialized",
    SYSTEM_DRIVER_MISMATCH = 803 c"the display driver and the CUDA driver do not match",
    STREAM_CAPTURE_UNSUPPORTED = 900 c"operation not permitted when stream is capturing",
    STREAM_CAPTURE_INVALIDATED = 901 c"operation failed due to a previous error during capture",
    STREAM_CAPTURE_MERGE = 902 c"operation would merge two capture sequences",
    STREAM_CAPTURE_UNMATCHED = 903 c"capture was not ended in the stream that began it",
    STREAM_CAPTURE_UNJOINED = 904 c"capturing stream has unjoined work",
    STREAM_CAPTURE_ISOLATION = 905 c"dependency created on uncaptured work in another stream",
    STREAM_CAPTURE_IMPLICIT = 906 c"the legacy stream would depend on a capturing stream",
    CAPTURED_EVENT = 907 c"operation not permitted on an event recorded during capture",
    STREAM_CAPTURE_WRONG_THREAD = 908 c"capture was ended from another thread",
    UNKNOWN = 999 c"unknown error",
}

impl Code {
    /// An error that is printed with its cause.
    #[cold]
    pub(crate) fn because(self, cause: impl fmt::Display) -> Error {
        Error { code: self, cause: Some(cause.to_string()) }
    }

    /// An answer that correct programs get too, or an error that was printed already.
    pub(crate) fn quietly(self) -> Error {
        Error { code: self, cause: None }
    }
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match describe(self.0) {
            Some((name, _)) => f.write_str(&name.to_string_lossy()),
            None => write!(f, "error {}", self.0),
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Error {
    pub code: Code,
    pub cause: Option<String>,
}

pub(crate) type Result<T = (), E = Error> = std::result::Result<T, E>;

impl Error {
    /// Says where it happened.
    pub(crate) fn within(self, place: impl fmt::Display) -> Error {
        Error { cause: self.cause.map(|cause| format!("{place}: {cause}")), ..self }
    }

    pub(crate) fn print(&self) {
        if let Some(cause) = &self.cause {
            say(format_args!("{cause} ({})", self.code));
        }
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Code::OPERATING_SYSTEM.because(error)
    }
}

/// Prints a line in one write, so that the lines of several ranks do not mix.
pub(crate) fn say(message: impl fmt::Display) {
    let line = format!("cuda-sim[{}]: {message}\n", std::process::id());
    let _ = io::stderr().write_all(line.as_bytes());
}

/// Returns the named code, with a formatted cause.
macro_rules! bail {
    ($code:ident, $($cause:tt)+) => {
        return Err($crate::error::Code::$code.because(format_args!($($cause)+)))
    };
}

macro_rules! ensure {
    ($condition:expr, $($error:tt)+) => {
        if !$condition {
            $crate::error::bail!($($error)+);
        }
    };
}

pub(crate) use {bail, ensure};
