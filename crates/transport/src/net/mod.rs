//! Links through a network plugin.

mod frame;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod incoming;
mod mender;
mod network;
mod outgoing;
mod pool;
mod retry;
mod session;
mod sigpipe;
mod silence;

pub use network::{Network, plugin_folder};
pub(crate) use network::{host, listen_for_control, net_error};
pub(crate) use session::{Route, is_first_warning};

use crate::process::{Generation, lock};
use crate::{Result, SLOTS, Slice};
use ferrule_base::{Fingerprint, Protocol};
use ferrule_kernels::host::copy_bytes;
use ferrule_net::{Buffer, Region};
use session::Session;
use std::mem;
use std::ptr::{self, NonNull};
use std::time::{Duration, Instant};

/// False only in the build that measures what numbers and acknowledgements cost.
pub(crate) const RESUMES: bool = option_env!("FERRULE_MEASURE_WITHOUT_FAILOVER").is_none();

/// Below this a copy is cheaper than a second message and the wait for its acknowledgement.
const LEAST_LOAN: usize = 128 << 10;

/// Slices are numbered, and acknowledged once they are released. An acknowledgement frees the
/// sender's copy and its slot, and rides on other traffic where it can. Until then a slice can be
/// sent again, so a connection that fails is replaced, and the link's user sees only a wait.
pub(crate) struct NetLink {
    session: mender::Shared,
    generation: Generation,
    /// Whether the plugin can send from any memory.
    lends: bool,
    spare: Spare,
}

/// The buffer of the slice that is taken. What must be kept for sending again is best written there:
/// its lines are in the cache, so that costs next to nothing, where a copy elsewhere costs a tenth.
#[derive(Clone, Copy, PartialEq)]
enum Spare {
    None,
    Free,
    /// It is the slot of the next slice, at this address.
    Slot(usize),
    /// The user is copying the brief loan into it.
    Refilling,
}

impl NetLink {
    /// Starts to connect. Slices may be sent at once, and go when they can.
    pub(crate) fn new(route: Route, slot_bytes: usize) -> Result<Self> {
        let lends = route.net.devices().iter().all(|device| !device.registration_pins);
        let session = mender::adopt(Session::new(route, slot_bytes, Instant::now()))?;
        Ok(Self { session, generation: Generation::current(), lends, spare: Spare::None })
    }

    /// See [`Link::lag`](crate::Link::lag). A back end that copies through the kernel may still be
    /// retransmitting, and reports the stream's end by itself.
    pub(crate) fn lag(&self) -> Duration {
        Duration::from_millis(if self.lends { 2000 } else { 500 })
    }

    #[inline(always)]
    fn with<T>(&mut self, work: impl FnOnce(&mut Session) -> T) -> T {
        work(lock(&self.session).as_mut().expect("only dropping the link ends its session"))
    }

    pub(crate) fn reserve(&mut self, bytes: usize) -> Result<bool> {
        self.with(|session| {
            let oldest = (session.outgoing.sent() + 1).saturating_sub(SLOTS);
            Ok(is_acknowledged(session, oldest)? && {
                session.outgoing.make_room(bytes, session.incoming.acknowledged())?;
                true
            })
        })
    }

    pub(crate) fn slot(&mut self, bytes: usize, _: Protocol) -> *mut u8 {
        if self.spare == Spare::Free && self.goes_apart(bytes) {
            let slot = self.with(|it| it.incoming.keep_spare(it.outgoing.sent() + 1));
            self.spare = Spare::Slot(slot.expose_provenance());
        }
        match self.spare {
            Spare::Slot(slot) => ptr::with_exposed_provenance_mut(slot),
            _ => self.with(|session| session.outgoing.slot()),
        }
    }

    pub(crate) fn publish(&mut self, fingerprint: Fingerprint, bytes: usize, _: Protocol) {
        let (spare, goes_apart) =
            (mem::replace(&mut self.spare, Spare::None), self.goes_apart(bytes));
        self.with(|Session { outgoing, incoming, .. }| match spare {
            Spare::Slot(slot) => {
                let data = Buffer::new(ptr::with_exposed_provenance(slot), bytes, Region::NONE);
                outgoing.send_kept(fingerprint, data, incoming.acknowledge());
            }
            _ if goes_apart => outgoing.publish_apart(fingerprint, bytes, incoming.acknowledge()),
            _ => outgoing.publish(fingerprint, bytes, incoming.acknowledge()),
        });
    }

    /// Whether such a slice is a message of its own, and so can lie in users' memory at either end.
    fn goes_apart(&self, bytes: usize) -> bool {
        self.lends && bytes >= LEAST_LOAN
    }

    pub(crate) fn can_lend(&mut self, _: *const u8, bytes: usize) -> bool {
        self.goes_apart(bytes)
    }

    pub(crate) fn lend(&mut self, call: Fingerprint, data: *const u8, bytes: usize, is_last: bool) {
        let data = Buffer::new(data, bytes, Region::NONE);
        self.with(|Session { outgoing, incoming, .. }| {
            // Other loans come back on later slices, or meanwhile. A copy is quicker than the
            // message that the last one would need.
            match RESUMES && is_last && outgoing.brief_loan(incoming.acknowledged()).is_none() {
                true => outgoing.lend_briefly(call, data, incoming.acknowledge()),
                false => outgoing.lend(call, data, incoming.acknowledge()),
            }
        });
    }

    /// See [`Link::refill`](crate::Link::refill).
    pub(crate) fn refill(&mut self, bytes: usize) -> Option<NonNull<u8>> {
        if self.spare != Spare::Free {
            return None;
        }
        let (loan, _) = self.with(|it| it.outgoing.brief_loan(it.incoming.acknowledged()))?;
        NonNull::new(loan.ptr)
            .filter(|_| loan.len == bytes)
            .inspect(|_| self.spare = Spare::Refilling)
    }

    pub(crate) fn has_slice(&mut self, _: usize, _: Protocol) -> Result<bool> {
        self.with(|session| match session.outgoing.is_gathering() {
            // What we hold back may be what the peer waits for: let it go before any system call.
            true => Ok(session.incoming.has_slice()),
            false => receive_until(session, |session| session.incoming.has_slice()),
        })
    }

    pub(crate) fn wish(&mut self, fingerprint: Fingerprint, to: *mut u8, bytes: usize) {
        if self.goes_apart(bytes) {
            let to = Buffer::new(to, bytes, Region::NONE);
            self.with(|session| session.incoming.wish(fingerprint, to));
        }
    }

    pub(crate) fn take(&mut self) -> Result<Slice> {
        let (slice, has_spare) = self.with(|it| (it.incoming.slice(), it.incoming.has_spare()));
        self.spare = if has_spare && self.lends { Spare::Free } else { Spare::None };
        Ok(slice)
    }

    pub(crate) fn release(&mut self) -> Result<()> {
        let is_refilled = self.spare == Spare::Refilling;
        self.with(|Session { outgoing, incoming, .. }| {
            if is_refilled && let Some((_, until)) = outgoing.brief_loan(incoming.acknowledged()) {
                outgoing.replace_brief_loan(incoming.keep_spare(until));
            }
            incoming.release();
        });
        if !matches!(self.spare, Spare::Slot(_)) {
            self.spare = Spare::None;
        }
        Ok(())
    }

    pub(crate) fn push(&mut self) -> Result<()> {
        self.with(|session| push(session).and_then(|()| is_sent(session)).map(drop))
    }

    pub(crate) fn flush(&mut self) -> Result<bool> {
        self.with(|session| {
            push(session)?;
            let has_loans_back = is_acknowledged(session, session.outgoing.lent())?;
            let is_sent = is_sent(session)?;
            if is_sent {
                copy_brief_loan(session)?;
            }
            Ok(is_sent && has_loans_back)
        })
    }
}

impl Drop for NetLink {
    fn drop(&mut self) {
        // In a forked child the session may be locked for good, and the mender keeps it from closing.
        if !self.generation.is_inherited() {
            mender::dismiss(&self.session);
        }
    }
}

/// Sends what is held back, with any acknowledgement that the peer may be waiting for.
#[inline(always)]
fn push(Session { outgoing, incoming, .. }: &mut Session) -> Result<()> {
    if RESUMES && incoming.owes_acknowledgement() {
        let is_awaited = incoming.owes_loan();
        outgoing.make_room(0, incoming.acknowledged())?;
        outgoing.acknowledge(incoming.acknowledge(), is_awaited);
    }
    outgoing.flush();
    Ok(())
}

/// It is done this late so that the slice is on its way meanwhile.
#[inline(always)]
fn copy_brief_loan(Session { outgoing, incoming, .. }: &mut Session) -> Result<()> {
    if let Some((loan, until)) = outgoing.brief_loan(incoming.acknowledged()) {
        let copy = incoming.keep_any(until)?;
        // SAFETY: the loan is readable until a flush has settled it, and a buffer holds any slice.
        unsafe { copy_bytes(loan.ptr, copy, loan.len) };
        outgoing.replace_brief_loan(copy);
    }
    Ok(())
}

#[inline(always)]
fn is_sent(session: &mut Session) -> Result<bool> {
    match session.is_healthy() {
        true => Ok(session.outgoing.is_delivered()),
        false => is_sent_despite_trouble(session),
    }
}

fn is_acknowledged(session: &mut Session, slices: u64) -> Result<bool> {
    if !RESUMES && session.is_healthy() {
        session.incoming.hear(session.outgoing.delivered());
        return Ok(session.incoming.acknowledged() >= slices);
    }
    receive_until(session, |session| session.incoming.acknowledged() >= slices)
}

/// Takes in messages until `is_enough`, which it says, or there are no more.
#[inline(always)]
fn receive_until(session: &mut Session, is_enough: impl Fn(&Session) -> bool) -> Result<bool> {
    while !is_enough(session) {
        if session.incoming.poll(session.outgoing.sent()) {
            continue;
        }
        return if session.is_healthy() {
            Ok(false)
        } else {
            receive_in_trouble(session, &is_enough)
        };
    }
    Ok(true)
}

#[cold]
fn receive_in_trouble(session: &mut Session, is_enough: &dyn Fn(&Session) -> bool) -> Result<bool> {
    session.mend(Instant::now());
    let is_enough = is_enough(session);
    let is_stranded = !is_enough && !session.may_receive();
    session.lost.as_ref().filter(|_| is_stranded).cloned().map_or(Ok(is_enough), Err)
}

/// A rank may leave once its links are settled, so none is while it may have to send again.
#[cold]
fn is_sent_despite_trouble(session: &mut Session) -> Result<bool> {
    session.mend(Instant::now());
    let Session { outgoing, incoming, lost, .. } = &*session;
    // A peer that never connected cannot have done its part.
    let was_met = session.has_worked() || session.may_receive();
    match lost {
        None => Ok(outgoing.is_delivered() && incoming.acknowledged() == outgoing.sent()),
        // A peer that has gone needs no acknowledgement, and gives none.
        Some(_)
            if was_met && outgoing.delivered().max(incoming.acknowledged()) == outgoing.sent() =>
        {
            Ok(true)
        }
        Some(why) => Err(why.clone()),
    }
}
