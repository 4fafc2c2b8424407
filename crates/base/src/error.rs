//! The classes of failure.

/// The class of a failure, numbered as `ncclResult_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u8)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A CUDA call failed.
    Cuda = 1,
    /// The operating system or a network back end refused something.
    System = 2,
    /// A bug in Ferrule.
    Internal = 3,
    /// An argument is wrong. The communicator stays usable.
    InvalidArgument = 4,
    /// Calls or settings are wrong as a whole, or ask for what Ferrule cannot do.
    InvalidUsage = 5,
    /// Another rank failed or is gone.
    Remote = 6,
    /// `NCCL_TIMEOUT` passed without progress.
    Timeout = 8,
}

impl ErrorKind {
    /// The kind with this number.
    pub fn from_number(number: u8) -> Option<Self> {
        use ErrorKind::*;
        [Cuda, System, Internal, InvalidArgument, InvalidUsage, Remote, Timeout]
            .into_iter()
            .find(|&kind| kind as u8 == number)
    }
}
