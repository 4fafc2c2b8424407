//! The one error type that callers see.

use ferrule_base::{ErrorKind, log};
use ferrule_transport::Mailbox;
use std::fmt;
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
    printed: AtomicBool,
}

impl Error {
    /// An error of `kind` that reads as `message`.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self(Arc::new(Details { kind, message: message.to_string(), printed: false.into() }))
    }

    /// The class of the failure.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Writes the error to the log, unless it or a clone of it has been already.
    pub fn print_once(&self) {
        if !self.0.printed.swap(true, Ordering::Relaxed) {
            log::error(format_args!("{self}"));
        }
    }

    /// Makes a rank's first failure known: prints it, tells the other ranks if it has any, and with
    /// `exits`, ends the process.
    pub(crate) fn raise(&self, mailbox: Option<&Mailbox>, exits: bool) {
        self.print_once();
        // What went wrong on one rank's own machine is a remote error to the others.
        let kind = match self.kind() {
            shared @ (ErrorKind::InvalidUsage | ErrorKind::Timeout) => shared,
            _ => ErrorKind::Remote,
        };
        if let Some(mailbox) = mailbox {
            mailbox.announce_failure(ferrule_transport::Error::new(kind, self));
        }
        if exits {
            // SAFETY: it runs no handlers, which might wait for this thread or for a held kernel.
            unsafe { libc::_exit(self.kind() as i32) };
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
    pub(crate) fn argument(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::InvalidArgument, message)
    }

    #[cold]
    pub(crate) fn usage(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::InvalidUsage, message)
    }

    /// The same error, after some words on where it happened.
    #[cold]
    pub(crate) fn context(&self, place: impl fmt::Display) -> Self {
        Self::new(self.kind(), format_args!("{place}: {self}"))
    }
}

impl From<ferrule_transport::Error> for Error {
    #[cold]
    fn from(error: ferrule_transport::Error) -> Self {
        Self::new(error.kind(), error)
    }
}

impl From<ferrule_cuda::Error> for Error {
    #[cold]
    fn from(error: ferrule_cuda::Error) -> Self {
        Self::new(ErrorKind::Cuda, error)
    }
}
