//! Errors: a kind for programs and a message for people.

use std::fmt::Display;
use std::io;

/// The result of every call in the contract.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, as far as a host can act on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The peer closed, reset or refused the connection, or stopped answering.
    Closed,
    /// The operating system or the device failed, or a limit was reached.
    System,
    /// The caller passed something invalid: a device, a handle, a request.
    InvalidArgument,
    /// A setting has a bad value, or asks for something that is not there.
    InvalidUsage,
    /// A message was larger than the receive that it matched.
    Truncated,
    /// A fault in the back end itself, such as a panic.
    Internal,
}

/// A failure, with its cause in words.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: Box<str>,
}

impl Error {
    /// An error whose message names the cause and, where there is one, the remedy.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into().into() }
    }

    /// An error from the operating system, met while `doing` something such as
    /// `"sending to 10.0.0.2:4000"`. A lost peer gets [`ErrorKind::Closed`].
    #[cold]
    pub fn io(doing: impl Display, error: &io::Error) -> Self {
        use io::ErrorKind::*;
        let kind = match error.kind() {
            BrokenPipe | ConnectionAborted | ConnectionRefused | ConnectionReset | NotConnected
            | TimedOut | UnexpectedEof => ErrorKind::Closed,
            _ => ErrorKind::System,
        };
        let remedy = match error.raw_os_error() {
            Some(libc::EMFILE) => "; raise the limit on open files (ulimit -n)",
            Some(libc::ENFILE) => "; raise the system's limit on open files (fs.file-max)",
            _ => "",
        };
        Self::new(kind, format!("{doing}: {error}{remedy}"))
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The cause in words.
    pub fn message(&self) -> &str {
        &self.message
    }

    /// The same error with `context` before its message.
    #[cold]
    pub fn context(self, context: impl Display) -> Self {
        Self::new(self.kind, format!("{context}: {}", self.message))
    }
}
