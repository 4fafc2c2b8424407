//! The few CUDA driver calls that Ferrule uses, loaded at run time. Nothing here panics when the
//! driver or one of its functions is missing, every error names its call, and the calling thread's
//! current context is left as it was. This crate knows nothing of ranks or collectives.
//!
//! Allocating, mapping, loading a module and dropping any of those may wait for the context's
//! running kernels. Whoever launches kernels that spin must choose when to do them.
//!
//! ```
//! use ferrule_cuda::{Buffer, Driver, Stream};
//!
//! // `None`: this machine has no driver or no GPU.
//! if let Some(driver) = Driver::load(None)? {
//!     let context = driver.device(0)?.primary_context()?;
//!     let (buffer, stream) = (Buffer::new(&context, 4)?, Stream::new(&context)?);
//!     let mut back = [0; 4];
//!     buffer.write(0, &[1, 2, 3, 4], &stream)?;
//!     buffer.read(0, &mut back, &stream)?;
//!     assert_eq!(back, [1, 2, 3, 4]);
//! }
//! # Ok::<(), ferrule_cuda::Error>(())
//! ```

mod context;
mod driver;
mod extent;
mod graph;
mod memory;
mod module;
mod nvtx;
mod pinned;
mod stream;
mod sys;

pub use context::Context;
pub use driver::{Device, Driver, Properties};
pub use extent::Extent;
pub use graph::{Capture, Graph};
pub use memory::{Buffer, Export};
pub use module::{Function, Module};
pub use nvtx::{Profiler, Range};
pub use pinned::Pinned;
pub use stream::{Event, Stream, StreamHandle};

/// Why a use of the driver failed.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The driver's library is there, or was asked for by name, but cannot be loaded.
    #[error("cannot load the CUDA driver: {0}")]
    Load(String),
    /// The driver cannot run our kernels. Holds the CUDA version that it supports.
    #[error(
        "the NVIDIA driver supports CUDA {}.{}, which is too old: install driver 535 (CUDA 12.2) \
         or later", .0 / 1000, .0 % 1000 / 10
    )]
    TooOld(i32),
    /// The driver lacks a function.
    #[error("the CUDA driver has no {0}")]
    Missing(&'static str),
    /// A function returned an error.
    #[error("{call} failed with {name} ({code})")]
    Call {
        /// The function.
        call: &'static str,
        /// Its `CUresult`.
        code: i32,
        /// The driver's name for that result.
        name: String,
    },
    /// A copy would leave its buffer.
    #[error("{length} bytes at offset {offset} do not fit in a device buffer of {size}")]
    OutOfRange {
        /// Where the copy starts.
        offset: usize,
        /// Its length.
        length: usize,
        /// The buffer's length.
        size: usize,
    },
}

/// The result of a use of the driver.
pub type Result<T> = std::result::Result<T, Error>;

/// Turns the result `code` into `Ok(false)`, and success into `Ok(true)`.
fn unless(code: i32, result: Result<()>) -> Result<bool> {
    match result {
        Err(Error::Call { code: found, .. }) if found == code => Ok(false),
        other => other.map(|()| true),
    }
}
