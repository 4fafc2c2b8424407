//! What can go wrong below the executors.

use ferrule_base::ErrorKind;
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::{fmt, io};

/// The result of a transport call.
pub type Result<T> = std::result::Result<T, Error>;

/// A failure, in a form that can be kept, repeated and told to other ranks.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{}", .0.1)]
pub struct Error(Box<(u8, String)>);

impl Error {
    /// An error of `kind` that reads as `message`.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self(Box::new((kind as u8, message.to_string())))
    }

    /// The operating system refused to `action`. Names the limit, where one is the cause.
    #[cold]
    pub fn system(action: impl fmt::Display, cause: impl Into<io::Error>) -> Self {
        let cause = cause.into();
        let remedy = match cause.raw_os_error() {
            Some(libc::EMFILE | libc::ETOOMANYREFS) => "; raise `ulimit -n`",
            Some(libc::ENFILE) => "; raise the fs.file-max sysctl",
            Some(libc::ENOMEM) => "; check `ulimit -v`, the cgroup's limit and vm.max_map_count",
            Some(libc::EFBIG) => "; raise `ulimit -f`",
            _ => "",
        };
        Self::new(ErrorKind::System, format_args!("cannot {action}: {cause}{remedy}"))
    }

    /// The class of the failure.
    pub fn kind(&self) -> ErrorKind {
        ErrorKind::from_number(self.0.0).unwrap_or(ErrorKind::Remote)
    }

    /// The same error, after some words on where it happened.
    #[cold]
    pub fn context(&self, place: impl fmt::Display) -> Self {
        Self::new(self.kind(), format_args!("{place}: {self}"))
    }
}

/// A limit that the driver has met is the system's fault, and is named.
impl From<ferrule_cuda::Error> for Error {
    #[cold]
    fn from(error: ferrule_cuda::Error) -> Self {
        const OUT_OF_MEMORY: i32 = 2;
        // The driver needs descriptors too, but blames a lack of them on memory or on nothing.
        // Several are tried, since the failed call has closed those that it did get.
        let spare: io::Result<Vec<_>> = (0..8).map(|_| File::open("/dev/null")).collect();
        let limit = match error {
            _ if spare.is_err_and(|cause| cause.raw_os_error() == Some(libc::EMFILE)) => {
                "the process is out of descriptors; raise `ulimit -n`"
            }
            ferrule_cuda::Error::Call { code: OUT_OF_MEMORY, call, .. } => match call {
                "cuMemHostAlloc" | "cuMemHostRegister" => {
                    "no more host memory can be pinned; check `ulimit -v` and the cgroup's limit"
                }
                "cuMemAddressReserve" => "the process is out of address space; raise `ulimit -v`",
                _ => {
                    "the GPU's memory is full; free some, or lower NCCL_BUFFSIZE or NCCL_MAX_NCHANNELS"
                }
            },
            _ => return Self::new(ErrorKind::Cuda, error),
        };
        Self::new(ErrorKind::System, format_args!("{error}: {limit}"))
    }
}
