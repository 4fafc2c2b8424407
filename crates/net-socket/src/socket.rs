//! A non-blocking socket that a forked child does not keep.
//!
//! A child that held a copy would hide its parent's death from the peer. So every descriptor is
//! listed, and a fork handler closes the child's copies, which the parent does not notice. The
//! child's `Socket`s then belong to an earlier generation, and never touch their numbers again.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::{self, ManuallyDrop, MaybeUninit};
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, RawFd};
use std::slice;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

// Not libc's wrappers: they are cancellation points, which costs two atomic operations a call.
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags};

type Descriptors = MutexGuard<'static, BTreeSet<RawFd>>;

/// Locked while a descriptor is opened or closed, and across `fork`.
static OPEN: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());
/// How many forks lie behind this process.
static GENERATION: AtomicU32 = AtomicU32::new(0);

thread_local! {
    static HELD_FOR_FORK: Cell<Option<ManuallyDrop<Descriptors>>> = const { Cell::new(None) };
}

fn lock() -> Descriptors {
    OPEN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Threads may race to do this, since the handlers bear running twice. A `Once` would be stuck
/// forever in a child forked while it ran.
fn watch_for_forks() {
    static WATCHING: AtomicBool = AtomicBool::new(false);
    if !WATCHING.load(Relaxed) {
        // SAFETY: the handlers touch only this module's statics.
        let code =
            unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
        WATCHING.fetch_or(code == 0, Relaxed);
    }
}

extern "C" fn before_fork() {
    HELD_FOR_FORK.set(HELD_FOR_FORK.take().or_else(|| Some(ManuallyDrop::new(lock()))));
}

extern "C" fn in_parent() {
    drop(HELD_FOR_FORK.take().map(ManuallyDrop::into_inner));
}

extern "C" fn in_child() {
    let Some(mut open) = HELD_FOR_FORK.take().map(ManuallyDrop::into_inner) else { return };
    GENERATION.fetch_add(1, Relaxed);
    // Forgotten, because a fork handler had better not call the allocator.
    for &fd in ManuallyDrop::new(mem::take(&mut *open)).iter() {
        // SAFETY: the socket that owns it is now of an earlier generation.
        unsafe { libc::close(fd) };
    }
}

/// A socket that is closed in a forked child.
pub struct Socket {
    inner: ManuallyDrop<socket2::Socket>,
    generation: u32,
}

impl Socket {
    /// Takes the socket that `open` makes, with no fork in between.
    pub fn open<E>(open: impl FnOnce() -> Result<socket2::Socket, E>) -> Result<Self, E> {
        watch_for_forks();
        let mut descriptors = lock();
        let inner = ManuallyDrop::new(open()?);
        descriptors.insert(inner.as_raw_fd());
        Ok(Self { inner, generation: GENERATION.load(Relaxed) })
    }

    /// Whether this was opened before a fork that made this process.
    pub(crate) fn is_inherited(&self) -> bool {
        self.generation != GENERATION.load(Relaxed)
    }

    /// The socket, unless it is inherited.
    #[inline]
    pub fn get(&self) -> io::Result<&socket2::Socket> {
        if self.is_inherited() {
            return Err(io::Error::other("the connection belongs to the parent of this fork"));
        }
        Ok(&self.inner)
    }

    /// Sets the options of a socket that carries messages to or from `peer`.
    pub(crate) fn tune(&self, peer: SocketAddr) -> io::Result<()> {
        let socket = self.get()?;
        if peer.ip().is_loopback() {
            // Nothing is congested here, and BBR's pacing would only add timers.
            let _ = socket.set_tcp_congestion(b"reno");
        }
        socket.set_tcp_nodelay(true)
    }

    /// Has the kernel acknowledge small messages in pairs. On a socket that never answers, it would
    /// send a packet for each, which costs a quarter as much as the message. It forgets this
    /// whenever the socket falls idle.
    pub(crate) fn delay_acknowledgements(&self) {
        let _ = self.get().and_then(|socket| socket.set_tcp_quickack(false));
    }

    /// For a socket that is only ever read without waiting, which a low-water mark does not bind. It
    /// stops the kernel from looking for sleepers to wake, and opens the window, which would be
    /// announced anew after each small message. Setting the buffer's size would stop its growth.
    pub(crate) fn expect_polling(&self) {
        let Ok(socket) = self.get() else { return };
        let mark: libc::c_int = 1 << 20;
        let (value, len) = ((&raw const mark).cast(), size_of_val(&mark) as libc::socklen_t);
        // SAFETY: the option is an `int`.
        unsafe {
            libc::setsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_RCVLOWAT, value, len)
        };
    }

    /// Sends what fits of `parts`: 0 bytes if nothing does.
    ///
    /// # Safety
    /// Each part is readable.
    #[inline]
    pub unsafe fn send(&self, parts: &[libc::iovec]) -> io::Result<usize> {
        let (socket, flags) = (self.get()?, SendFlags::NOSIGNAL);
        let sent = retry(|| match parts {
            // This form spares the kernel copying in a header.
            [it] => {
                // SAFETY: the caller's promise.
                let bytes = unsafe { slice::from_raw_parts(it.iov_base.cast(), it.iov_len) };
                rustix::net::send(socket, bytes, flags)
            }
            _ => {
                // SAFETY: the caller's promise, and an `IoSlice` is an `iovec`.
                let parts = unsafe { &*(&raw const *parts as *const [IoSlice<'_>]) };
                rustix::net::sendmsg(socket, parts, &mut Default::default(), flags)
            }
        });
        Ok(sent?.unwrap_or(0))
    }

    /// Receives what has come into `parts`, which have room: 0 bytes if nothing has. The stream's
    /// end is an error.
    ///
    /// # Safety
    /// Each part is writable.
    #[inline]
    pub unsafe fn receive<const N: usize>(&self, parts: &[libc::iovec; N]) -> io::Result<usize> {
        let (socket, flags) = (self.get()?, RecvFlags::empty());
        received(|| match &parts[..] {
            [it] => {
                let start = it.iov_base.cast::<MaybeUninit<u8>>();
                // SAFETY: the caller's promise.
                let room = unsafe { slice::from_raw_parts_mut(start, it.iov_len) };
                Ok(rustix::net::recv(socket, room, flags)?.1)
            }
            _ => {
                // SAFETY: the caller's promise, and an `IoSliceMut` is an `iovec`.
                let mut parts: [IoSliceMut<'_>; N] = unsafe { mem::transmute_copy(parts) };
                Ok(rustix::net::recvmsg(socket, &mut parts, &mut Default::default(), flags)?.bytes)
            }
        })
    }

    /// As [`Self::read`], but the bytes stay in the socket.
    #[inline]
    pub(crate) fn peek(&self, bytes: &mut [u8]) -> io::Result<usize> {
        let socket = self.get()?;
        received(|| Ok(rustix::net::recv(socket, &mut *bytes, RecvFlags::PEEK)?.1))
    }

    pub(crate) fn write(&self, bytes: &[u8]) -> io::Result<usize> {
        // SAFETY: the part is `bytes`.
        unsafe { self.send(&[part(bytes.as_ptr(), bytes.len())]) }
    }

    /// [`Self::receive`] into one slice.
    #[inline]
    pub fn read(&self, bytes: &mut [u8]) -> io::Result<usize> {
        // SAFETY: the part is `bytes`.
        unsafe { self.receive(&[part(bytes.as_mut_ptr(), bytes.len())]) }
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        if !self.is_inherited() {
            let mut descriptors = lock();
            descriptors.remove(&self.inner.as_raw_fd());
            // SAFETY: `inner` is not used again.
            unsafe { ManuallyDrop::drop(&mut self.inner) };
        }
    }
}

/// Memory for [`Socket::send`] or [`Socket::receive`].
pub fn part(start: *const u8, len: usize) -> libc::iovec {
    libc::iovec { iov_base: start.cast_mut().cast(), iov_len: len }
}

/// The bytes that a `call` that reads has given.
#[inline(always)]
fn received(call: impl FnMut() -> Result<usize, Errno>) -> io::Result<usize> {
    match retry(call)? {
        Some(0) => Err(io::Error::new(io::ErrorKind::UnexpectedEof, "closed by the peer")),
        count => Ok(count.unwrap_or(0)),
    }
}

/// Repeats an interrupted call. `None` means that it would have blocked.
#[inline(always)]
fn retry(mut call: impl FnMut() -> Result<usize, Errno>) -> io::Result<Option<usize>> {
    loop {
        match call() {
            Ok(count) => return Ok(Some(count)),
            Err(Errno::AGAIN) => return Ok(None),
            Err(Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
    }
}
