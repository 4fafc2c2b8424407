//! The plain values that cross the contract.

use std::os::fd::RawFd;
use std::path::PathBuf;
use std::{fmt, io};

use crate::{Error, Result};

/// What a device is and can do. Start from [`Properties::new`] and set what differs.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Properties {
    /// A name for logs, such as `eth0` or `mlx5_0`.
    pub name: String,
    /// The device's folder under `/sys/devices`, which places it in the topology.
    pub pci_path: Option<PathBuf>,
    /// Identifies the chip: devices that share one share its bandwidth.
    pub guid: u64,
    /// The port's number on that chip.
    pub port: u32,
    /// Speed in Mb/s.
    pub speed_mbps: u32,
    /// One-way latency in microseconds, or 0 if unknown.
    pub latency_us: f32,
    /// Whether it takes [`MemoryKind::Gpu`].
    pub gpu_memory: bool,
    /// Whether it takes [`MemoryKind::DmaBuf`].
    pub dmabuf: bool,
    /// Whether registration pins or maps anything. If not, any host memory may be sent and
    /// received unregistered, with [`Region::NONE`].
    pub registration_pins: bool,
    /// Whether a region is good for all the device's connections, not just the one that made it.
    pub registration_is_global: bool,
    /// Whether receives into GPU memory need a flush even where the topology says otherwise.
    pub force_flush: bool,
    /// The most requests that may be in flight on one connection.
    pub max_requests: usize,
    /// The most buffers in one [`irecv_group`](crate::Receiver::irecv_group).
    pub max_group: usize,
    /// The largest message, in bytes.
    pub max_message: usize,
    /// The most connections.
    pub max_connections: usize,
}

impl Properties {
    /// A 10 Gb/s device for host memory that pins nothing, and takes 32 requests of up to 1 GiB.
    pub fn new(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            pci_path: None,
            guid: 0,
            port: 0,
            speed_mbps: 10_000,
            latency_us: 0.0,
            gpu_memory: false,
            dmabuf: false,
            registration_pins: false,
            registration_is_global: false,
            force_flush: false,
            max_requests: 32,
            max_group: 1,
            max_message: 1 << 30,
            max_connections: 65_536,
        }
    }
}

/// All that a sender needs to reach a listener. Only the back end understands it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Handle(pub [u8; Handle::SIZE]);

impl Handle {
    /// Its size in bytes, which is NCCL's.
    pub const SIZE: usize = 128;
}

impl Default for Handle {
    fn default() -> Self {
        Self([0; Self::SIZE])
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // It holds a token, which does not belong in a log.
        f.write_str("Handle(..)")
    }
}

/// The secret in a [`Handle`] by which a listener tells its peer from strangers.
#[derive(Clone, Copy)]
pub struct Token(pub [u8; Token::SIZE]);

impl Token {
    /// Its size in bytes.
    pub const SIZE: usize = 16;

    /// A token from the kernel's random source.
    pub fn random() -> Result<Self> {
        let mut bytes = [0; Self::SIZE];
        // SAFETY: the pointer and length are those of `bytes`.
        while unsafe { libc::getrandom(bytes.as_mut_ptr().cast(), Self::SIZE, 0) } < 0 {
            let error = io::Error::last_os_error();
            if error.kind() != io::ErrorKind::Interrupted {
                return Err(Error::io("drawing a random token", &error));
            }
        }
        Ok(Self(bytes))
    }

    /// Whether `bytes` is this token. The time taken does not show where they differ.
    pub fn matches(&self, bytes: &[u8]) -> bool {
        let difference = self.0.iter().zip(bytes).fold(0, |all, (a, b)| all | (a ^ b));
        bytes.len() == Self::SIZE && std::hint::black_box(difference) == 0
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Token(..)")
    }
}

/// Where memory lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MemoryKind {
    /// Ordinary memory.
    Host,
    /// GPU memory, known by its address.
    Gpu,
    /// GPU memory that is also exported as a dma-buf.
    DmaBuf {
        /// The dma-buf, borrowed for the length of the call.
        fd: RawFd,
        /// Where the memory starts within it.
        offset: u64,
    },
}

/// Memory to register.
#[derive(Clone, Copy, Debug)]
pub struct Memory {
    /// Its first byte.
    pub ptr: *mut u8,
    /// Its length in bytes.
    pub len: usize,
    /// Where it lives.
    pub kind: MemoryKind,
}

impl Memory {
    /// Ordinary memory.
    pub fn host(ptr: *const u8, len: usize) -> Self {
        Self { ptr: ptr.cast_mut(), len, kind: MemoryKind::Host }
    }
}

/// A registration. The back end chooses the number: an index, a key or an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Region(pub u64);

impl Region {
    /// Goes with unregistered memory, on devices whose registration pins nothing.
    pub const NONE: Self = Self(0);
}

/// A send, receive or flush in flight. The back end chooses the number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Request(pub u64);

/// The memory of one message.
#[derive(Clone, Copy, Debug)]
pub struct Buffer {
    /// Its first byte. A send only reads through it, and it may be anything when `len` is 0.
    pub ptr: *mut u8,
    /// Its length in bytes.
    pub len: usize,
    /// The registration that covers it.
    pub region: Region,
    /// Chooses a buffer within a grouped receive. A send and its receive have the same tag.
    pub tag: i32,
}

// SAFETY: a buffer is only an address and a length; the calls that use the memory are unsafe.
unsafe impl Send for Buffer {}

impl Buffer {
    /// A buffer with tag 0.
    pub const fn new(ptr: *const u8, len: usize, region: Region) -> Self {
        Self { ptr: ptr.cast_mut(), len, region, tag: 0 }
    }
}
