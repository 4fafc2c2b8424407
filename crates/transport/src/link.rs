//! A link: the two connections between two ranks on one channel, whatever carries them.

use crate::Result;
use crate::collnet::CollNetLink;
use crate::connect::Connecting;
use crate::net::{NetLink, RESUMES};
use crate::shm::ShmLink;
use ferrule_base::{Fingerprint, Protocol};
use std::ptr::NonNull;
use std::time::Duration;

/// Slices of full size that may be on their way in each direction of a link.
pub const SLOTS: u64 = 8;

/// A slice that has arrived. Its memory is valid until [`Link::release`].
#[derive(Clone, Copy, Debug)]
pub struct Slice {
    /// Its first byte.
    pub data: *const u8,
    /// Its length.
    pub bytes: usize,
    /// The call that the sender was in.
    pub fingerprint: Fingerprint,
}

/// A FIFO of slices in each direction, driven by the thread that uses it. No method waits.
///
/// To send: [`reserve`](Self::reserve), then either fill the [`slot`](Self::slot) and
/// [`publish`](Self::publish), or [`lend`](Self::lend). To receive: [`has_slice`](Self::has_slice),
/// [`take`](Self::take), [`release`](Self::release). Between turns: [`flush`](Self::flush). Once a
/// link is dropped, no peer or NIC touches what it lent.
pub struct Link(pub(crate) Kind);

/// With a tag of its own, so that finding shared memory takes one comparison.
#[repr(u8)]
#[expect(clippy::large_enum_variant, reason = "a small call would wait for one more pointer")]
pub(crate) enum Kind {
    Shm(ShmLink),
    Net(NetLink),
    CollNet(Box<CollNetLink>),
    Connecting(Box<Connecting>),
}

/// Calls a method of a connected link; `$otherwise` stands for one that is not yet.
macro_rules! dispatch {
    ($self:ident.$method:ident($($argument:expr),*)) => {
        dispatch!($self.$method($($argument),*), unreachable!("the link is not connected"))
    };
    ($self:ident.$method:ident($($argument:expr),*), $otherwise:expr) => {
        match &mut $self.0 {
            Kind::Shm(link) => link.$method($($argument),*),
            other => out_of_line(move || match other {
                Kind::Net(link) => link.$method($($argument),*),
                Kind::CollNet(link) => link.$method($($argument),*),
                Kind::Shm(_) | Kind::Connecting(_) => $otherwise,
            }),
        }
    };
}

/// Keeps links that take microseconds out of the way of the one that counts instructions.
#[cold]
#[inline(never)]
fn out_of_line<T>(work: impl FnOnce() -> T) -> T {
    work()
}

impl Link {
    /// Whether there is room for a slice of `bytes`, which is at most a slot.
    #[inline(always)]
    pub fn reserve(&mut self, bytes: usize) -> Result<bool> {
        dispatch!(self.reserve(bytes), Ok(false))
    }

    /// Where to write the reserved slice. It may be just where a slice that is taken lies, and no
    /// other may be taken before it is published.
    #[inline(always)]
    pub fn slot(&mut self, bytes: usize, protocol: Protocol) -> *mut u8 {
        dispatch!(self.slot(bytes, protocol))
    }

    /// Sends what was written to the slot, which was asked for with the same arguments.
    #[inline(always)]
    pub fn publish(&mut self, fingerprint: Fingerprint, bytes: usize, protocol: Protocol) {
        dispatch!(self.publish(fingerprint, bytes, protocol))
    }

    /// Whether this memory can go without a copy, and is large enough for that to pay.
    #[inline]
    pub fn can_lend(&mut self, data: *const u8, bytes: usize) -> bool {
        dispatch!(self.can_lend(data, bytes), false)
    }

    /// Whether a copy would go into memory that is in this core's cache already. That beats lending
    /// memory which this rank is going to write, and would first have to fetch back.
    #[inline]
    pub fn has_warm_slot(&self) -> bool {
        matches!(&self.0, Kind::Shm(link) if link.has_spare())
    }

    /// Whether a copy would go into memory that the peer's core read last.
    #[inline]
    pub fn has_cold_slot(&self) -> bool {
        matches!(&self.0, Kind::Shm(link) if !link.has_spare())
    }

    /// Whether the last slice before a flush is copied in the end, even if it is lent: it may have to
    /// be sent again, and an acknowledgement would take longer.
    #[inline]
    pub fn copies_last_loan(&self) -> bool {
        RESUMES && self.is_network()
    }

    /// Sends the reserved slice from where it lies. It `is_last` if none follows before the flush.
    ///
    /// # Safety
    /// [`Self::can_lend`] has just agreed. The memory stays readable until [`Self::flush`] says
    /// that all is settled or the link is dropped, and unchanged until the peer has released it.
    #[inline]
    pub unsafe fn lend(&mut self, call: Fingerprint, data: *const u8, bytes: usize, is_last: bool) {
        dispatch!(self.lend(call, data, bytes, is_last))
    }

    /// The loan that the link is going to copy, if that had better be done now, over the slice of
    /// `bytes` that is taken, while each part of it is in the cache.
    ///
    /// # Safety
    /// If there is one, the caller makes that copy before it releases the slice.
    #[inline]
    pub unsafe fn refill(&mut self, bytes: usize) -> Option<NonNull<u8>> {
        if let Kind::Net(link) = &mut self.0 { link.refill(bytes) } else { None }
    }

    /// Whether the next slice has arrived. The arguments say what is expected, and are only a hint.
    #[inline(always)]
    pub fn has_slice(&mut self, bytes: usize, protocol: Protocol) -> Result<bool> {
        dispatch!(self.has_slice(bytes, protocol), Ok(false))
    }

    /// Asks for the next slice to arrive at `to`, if it is `bytes` of this call. A network may then
    /// spare the user a copy; [`Self::take`] tells where the slice is.
    ///
    /// # Safety
    /// The memory is writable, and otherwise unused, until a slice is taken or the link is dropped.
    #[inline]
    pub unsafe fn wish(&mut self, fingerprint: Fingerprint, to: *mut u8, bytes: usize) {
        if let Kind::Net(link) = &mut self.0 {
            link.wish(fingerprint, to, bytes);
        }
    }

    /// The slice that has arrived. Release it promptly, or drop the link: a peer that aborts may
    /// be waiting to get its memory back.
    #[inline(always)]
    pub fn take(&mut self) -> Result<Slice> {
        dispatch!(self.take())
    }

    /// Frees the slice that was taken. An error means that what was read cannot be trusted.
    #[inline(always)]
    pub fn release(&mut self) -> Result<()> {
        dispatch!(self.release())
    }

    /// Moves set-up and held-back slices along. Says whether all is settled: all that was sent will
    /// arrive with no more help from this rank, and all that was lent is back.
    #[inline]
    pub fn flush(&mut self) -> Result<bool> {
        match &mut self.0 {
            Kind::Shm(link) => Ok(link.is_settled()),
            Kind::Net(link) => link.flush(),
            Kind::CollNet(link) => link.flush(),
            Kind::Connecting(connecting) => {
                if let Some(connected) = connecting.poll()? {
                    self.0 = connected;
                }
                Ok(false)
            }
        }
    }

    /// As [`Self::flush`], in the middle of a call. It does not look for loans, since that takes in
    /// slices before their turn, while the peer may be waiting for ours.
    #[inline]
    pub fn push(&mut self) -> Result<()> {
        match &mut self.0 {
            Kind::Net(link) => link.push(),
            _ => self.flush().map(drop),
        }
    }

    /// Gives up a slice that was taken and will not be released. A rank that drops several links does
    /// this to all of them first: each drop may wait for a peer that is doing the same.
    pub fn abandon(&mut self) {
        if let Kind::Shm(link) = &mut self.0 {
            link.abandon();
        }
    }

    /// Whether it goes through shared memory, where copies are settled as soon as they are published.
    #[inline]
    pub fn is_shared_memory(&self) -> bool {
        matches!(self.0, Kind::Shm(_))
    }

    /// Whether it reaches a rank through a network plugin.
    #[inline]
    pub fn is_network(&self) -> bool {
        matches!(self.0, Kind::Net(_))
    }

    /// Whether its far end is a network that reduces, and no rank.
    pub fn is_collnet(&self) -> bool {
        matches!(self.0, Kind::CollNet(_))
    }

    /// How long a peer's last slices may still be on their way after it is known to have gone.
    pub fn lag(&self) -> Duration {
        match &self.0 {
            Kind::Shm(_) => Duration::ZERO,
            Kind::Net(link) => link.lag(),
            Kind::Connecting(_) => Duration::from_millis(500),
            Kind::CollNet(_) => Duration::from_secs(2),
        }
    }
}
