//! The one error type that callers see.

use ferrule_base::{ErrorKind, log};
use std::fmt;
use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

/// The result of any call.
pub type Result<T> = std::result::Result<T, Error>;

/// A failure: its class, and a message that names the cause.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{}", .0.message)]
pub struct Error(Arc<Details>);

#[derive(Debug)]
struct Details {
    kind: ErrorKind,
    message: String,
    origin: &'static Location<'static>,
    printed: AtomicBool,
}

impl Error {
    /// An error of `kind` that reads as `message`.
    #[cold]
    #[track_caller]
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self::from_origin(Location::caller(), kind, message.to_string())
    }

    fn from_origin(origin: &'static Location<'static>, kind: ErrorKind, message: String) -> Self {
        Self(Arc::new(Details { kind, message, origin, printed: false.into() }))
    }

    /// The class of the failure.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Writes the error to the log, unless it or a clone of it has been already.
    pub fn print_once(&self) {
        if !self.0.printed.swap(true, Ordering::Relaxed) {
            log::error_from(self.0.origin, format_args!("{self}"));
        }
    }

    /// The error that stands for a caught panic.
    #[cold]
    pub fn from_panic(payload: &(dyn std::any::Any + Send)) -> Self {
        let owned = payload.downcast_ref::<String>().map(String::as_str);
        let words = owned.or_else(|| payload.downcast_ref().copied()).unwrap_or("no message");
        Self::new(ErrorKind::Internal, format_args!("a bug in Ferrule, please report it: {words}"))
    }

    #[cold]
    #[track_caller]
    pub(crate) fn argument(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::InvalidArgument, message)
    }

    #[cold]
    #[track_caller]
    pub(crate) fn usage(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::InvalidUsage, message)
    }

    /// The same error, after some words on where it happened.
    #[cold]
    pub(crate) fn context(&self, place: impl fmt::Display) -> Self {
        Self::from_origin(self.0.origin, self.kind(), format!("{place}: {self}"))
    }
}

impl From<ferrule_transport::Error> for Error {
    #[cold]
    #[track_caller]
    fn from(error: ferrule_transport::Error) -> Self {
        Self::new(error.kind(), error)
    }
}

impl From<ferrule_cuda::Error> for Error {
    #[cold]
    #[track_caller]
    fn from(error: ferrule_cuda::Error) -> Self {
        Self::from(ferrule_transport::Error::from(error))
    }
}
