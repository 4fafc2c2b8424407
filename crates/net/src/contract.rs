//! The traits that a back end implements and a host calls.
//!
//! No method blocks, and none on the data path allocates. A back end need not have a thread, so
//! nothing is promised to move unless the host keeps polling: both ends of a connection being
//! made, and the oldest request of every connection that has one.

use crate::{Buffer, Error, ErrorKind, Handle, Host, Memory, Properties, Region, Request, Result};

/// A back end that can be started by a host. This is what [`export_plugin!`](crate::export_plugin)
/// takes.
pub trait Plugin: Net + Sized + 'static {
    /// The name that `NCCL_NET` picks it by. [`Net::name`] returns the same.
    const NAME: &'static std::ffi::CStr;

    /// Finds the devices. It may be called again in the same process, and in a forked child.
    ///
    /// A plugin has its own statics, so it logs and reads settings through `host`.
    fn init(host: Host) -> Result<Self>;
}

/// A started back end: its devices, and the way to connections.
///
/// A connection is one-way. The receiver listens and ships the [`Handle`] by other means; the
/// sender connects to it. What these methods return may outlive the `Net`.
pub trait Net: Send + Sync {
    /// The name that `NCCL_NET` picks it by, such as `Socket` or `IB`.
    fn name(&self) -> &str;

    /// The devices. An index into this list is a `device` below.
    fn devices(&self) -> &[Properties];

    /// Starts to wait for one sender. The handle holds a random [`Token`](crate::Token), and only
    /// a sender that proves it is accepted.
    fn listen(&self, device: usize) -> Result<(Handle, Box<dyn Listener>)>;

    /// Starts to connect to the listener that `handle` came from.
    fn connect(&self, device: usize, handle: &Handle) -> Result<Box<dyn Connector>>;
}

/// The receiving end of a connection being made. Dropping it leaves the [`Receiver`] working.
pub trait Listener: Send {
    /// The connection, or `None` for "call again". Not called again after it has given one.
    fn accept(&mut self) -> Result<Option<Box<dyn Receiver>>>;
}

/// The sending end of a connection being made. Dropping it leaves the [`Sender`] working.
pub trait Connector: Send {
    /// The connection, or `None` for "call again". Not called again after it has given one.
    /// It may wait for the peer to call [`Listener::accept`].
    fn poll(&mut self) -> Result<Option<Box<dyn Sender>>>;
}

/// What both ends of a connection can do.
///
/// Dropping an end closes it, with or without requests in flight; after that their buffers are
/// not touched. After an error from a request, the only use of a connection is to deregister and
/// drop it.
pub trait Connection: Send {
    /// Prepares memory for use in this connection's requests. It may be slow.
    ///
    /// Unless the device's [`registration_pins`](Properties::registration_pins), host memory needs
    /// no registration and goes with [`Region::NONE`]. The default suits such devices.
    ///
    /// # Safety
    /// The memory stays mapped until it is deregistered or the connection is dropped.
    unsafe fn register(&mut self, memory: Memory) -> Result<Region> {
        if memory.kind == crate::MemoryKind::Host {
            return Ok(Region::NONE);
        }
        Err(Error::new(ErrorKind::InvalidArgument, "this network takes only host memory"))
    }

    /// Ends a registration, which no request in flight may be using.
    fn deregister(&mut self, region: Region) -> Result<()> {
        let _ = region;
        Ok(())
    }

    /// Makes progress, and gives the bytes sent or received once `request` is done.
    ///
    /// Requests are tested in the order they were posted, and never after they were reported done.
    /// A send is done when its buffer may be reused; it then arrives even if the sender closes.
    fn test(&mut self, request: Request) -> Result<Option<usize>>;
}

/// The sending end of a connection.
pub trait Sender: Connection {
    /// Posts a message, which may be empty. `None` means "not now": test older requests and try
    /// again. That may last until the peer has posted the matching receive.
    ///
    /// # Safety
    /// `buffer` lies within its region, and stays readable and unchanged until the request is done
    /// or the sender is dropped.
    unsafe fn isend(&mut self, buffer: Buffer) -> Result<Option<Request>>;
}

/// The receiving end of a connection.
pub trait Receiver: Connection {
    /// Posts a buffer for the next message: matching is first in, first out. `None` means
    /// "not now".
    ///
    /// The buffer may be larger than the message, and the rest of it is left alone. If it is
    /// smaller, the connection fails with [`ErrorKind::Truncated`].
    ///
    /// # Safety
    /// `buffer` lies within its region, and stays writable and otherwise unused until the request
    /// is done or the receiver is dropped.
    unsafe fn irecv(&mut self, buffer: Buffer) -> Result<Option<Request>>;

    /// Makes received data visible to the GPU. It is called after a non-empty receive into GPU
    /// memory is done. `None` means that there is nothing to wait for; a request may be tested
    /// ahead of older receives.
    ///
    /// # Safety
    /// `buffer` lies within its region.
    unsafe fn iflush(&mut self, buffer: Buffer) -> Result<Option<Request>> {
        let _ = buffer;
        Ok(None)
    }

    /// Posts one request for the next `buffers.len()` messages, each of which lands in the buffer
    /// with its [`tag`](Buffer::tag). Only devices whose [`max_group`](Properties::max_group) is
    /// above 1 implement this and [`test_group`](Self::test_group).
    ///
    /// # Safety
    /// As [`irecv`](Self::irecv), for every buffer.
    unsafe fn irecv_group(&mut self, buffers: &[Buffer]) -> Result<Option<Request>> {
        let &[buffer] = buffers else {
            let message = format!("this network groups no receives, but got {}", buffers.len());
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        };
        // SAFETY: the caller makes the same promise.
        unsafe { self.irecv(buffer) }
    }

    /// [`test`](Connection::test) for a group: once it is done, `sizes` holds the bytes received
    /// into each of its buffers.
    fn test_group(&mut self, request: Request, sizes: &mut [usize]) -> Result<bool> {
        let size = self.test(request)?;
        if let (Some(size), Some(first)) = (size, sizes.first_mut()) {
            *first = size;
        }
        Ok(size.is_some())
    }
}
