//! The receiving end of a lane. It keeps a receive posted in every free slot of its ring.

use super::{Lane, Note, Open, failure};
use crate::gpu::sizes::NET_SLOTS;
use crate::net::net_error;
use crate::{Error, Result};
use ferrule_net::{Listener, Receiver, Request};
use std::collections::VecDeque;
use std::time::Instant;

enum Stage {
    /// With no connection. A peer that has finished may have closed it, so another is made only
    /// once it is wanted.
    Closed,
    Listening(Box<dyn Listener>),
    Open(Open<dyn Receiver>),
    Off,
}

pub(in crate::gpu) struct Inlet {
    stage: Stage,
    lane: Lane,
    /// Invitations so far.
    invitations: u32,
    /// Whether the outlet has been told to go ahead, after which the lane cannot be given up.
    is_committed: bool,
    /// The slices that the outlet had delivered when the present connection broke at its end.
    broken_at: Option<u64>,
    /// Since when, and for which slice, it has waited on the present connection.
    waiting: Option<(Instant, u64)>,
    /// The receives of the slices from number `received` on, but for one that is being flushed.
    posted: VecDeque<Request>,
    flush: Option<Request>,
    /// Slices that kernels can see.
    received: u64,
    /// Slices whose slots are free again; then for each that a kernel has, its number in the FIFO.
    freed: u64,
    handed: VecDeque<u64>,
}

impl Inlet {
    pub(in crate::gpu) fn new(lane: Lane) -> Self {
        Self {
            stage: Stage::Closed,
            lane,
            invitations: 0,
            is_committed: false,
            broken_at: None,
            waiting: None,
            posted: VecDeque::new(),
            flush: None,
            received: 0,
            freed: 0,
            handed: VecDeque::new(),
        }
    }

    /// The address of the next slice, if it has come. It becomes number `position` in the FIFO.
    pub(in crate::gpu) fn take(&mut self, position: u64) -> Option<u64> {
        let next = self.freed + self.handed.len() as u64;
        (next < self.received).then(|| {
            self.handed.push_back(position);
            self.lane.ring.address(next)
        })
    }

    /// `credit` is the FIFO's, and `is_awaited` says that a slice has been announced.
    pub(in crate::gpu) fn poll(
        &mut self,
        credit: u64,
        is_awaited: bool,
        now: Instant,
    ) -> Result<()> {
        while self.handed.front().is_some_and(|position| *position < credit) {
            self.handed.pop_front();
            self.freed += 1;
        }
        match self.lane.receive(now)? {
            Some(Note::Broken { attempt, sent }) if attempt == self.lane.attempt => {
                self.broken_at = Some(sent);
                self.lane.note_peers_failure();
            }
            Some(Note::Off) => self.stage = Stage::Off,
            _ => {}
        }
        let is_owed = is_awaited && self.freed + self.handed.len() as u64 == self.received;
        let is_wanted = self.invitations == 0 || is_owed || self.broken_at.is_some();
        let outcome = match self.stage {
            Stage::Closed if is_wanted => self.invite(),
            Stage::Listening(_) if self.broken_at.is_some() => self.invite(),
            Stage::Open(_) if self.broken_at.is_some_and(|sent| self.received >= sent) => {
                self.invite()
            }
            Stage::Listening(_) => self.accept(),
            Stage::Open(_) => self.pump().map_err(net_error).and_then(|()| self.mind(is_owed, now)),
            Stage::Closed | Stage::Off => Ok(()),
        };
        outcome.or_else(|why| self.fail(why))
    }

    fn invite(&mut self) -> Result<()> {
        (self.stage, self.flush, self.waiting) = (Stage::Closed, None, None);
        self.posted.clear();
        self.lane.attempt = self.invitations;
        self.invitations += 1;
        let (net, device) = self.lane.device()?;
        let (handle, listener) = net.listen(device).map_err(net_error)?;
        let (attempt, received) = (self.lane.attempt, self.received);
        self.lane.send(&Note::Invitation { attempt, handle: handle.0.into(), received });
        (self.stage, self.broken_at) = (Stage::Listening(listener), None);
        Ok(())
    }

    fn accept(&mut self) -> Result<()> {
        let Stage::Listening(listener) = &mut self.stage else { return Ok(()) };
        let Some(mut connection) = listener.accept().map_err(net_error)? else { return Ok(()) };
        let region = self.lane.register(&mut *connection)?;
        self.stage = Stage::Open(Open { connection, region, in_flight: 0 });
        self.is_committed = true;
        self.lane.send(&Note::Ready { attempt: self.lane.attempt });
        self.lane.announce()
    }

    fn pump(&mut self) -> ferrule_net::Result<()> {
        let (Stage::Open(open), ring) = (&mut self.stage, &self.lane.ring) else { return Ok(()) };
        loop {
            if let Some(request) = self.flush {
                if open.connection.test(request)?.is_none() {
                    break;
                }
                self.flush = None;
            } else {
                let Some(&request) = self.posted.front() else { break };
                let Some(bytes) = open.connection.test(request)? else { break };
                self.posted.pop_front();
                // What a NIC has written to a GPU may be unseen there until it has read it back.
                if ring.is_on_device() && bytes > 0 {
                    let buffer =
                        ring.slot(self.received, bytes.min(ring.slot_bytes()), open.region);
                    // SAFETY: the slot is in the region.
                    self.flush = unsafe { open.connection.iflush(buffer) }?;
                }
            }
            if self.flush.is_none() {
                (self.received, open.in_flight) = (self.received + 1, open.in_flight - 1);
                self.lane.trouble = None;
            }
        }
        let mut next = self.received + open.in_flight as u64;
        while next - self.freed < u64::from(NET_SLOTS) {
            let buffer = ring.slot(next, ring.slot_bytes(), open.region);
            // SAFETY: the kernel has given the slot back.
            let Some(request) = (unsafe { open.connection.irecv(buffer) })? else { break };
            self.posted.push_back(request);
            (next, open.in_flight) = (next + 1, open.in_flight + 1);
        }
        Ok(())
    }

    /// A slice's header and its data are sent together, so if only the header comes, the path is dead.
    fn mind(&mut self, is_owed: bool, now: Instant) -> Result<()> {
        let same = self.waiting.filter(|(_, slice)| *slice == self.received);
        self.waiting = is_owed.then(|| same.unwrap_or((now, self.received)));
        let limit = self.lane.fabric.network.timeout();
        match self.waiting {
            Some((since, _)) if now - since > limit => {
                Err(failure(format_args!("nothing got through for {} s", limit.as_secs_f32())))
            }
            _ => Ok(()),
        }
    }

    fn fail(&mut self, why: Error) -> Result<()> {
        if !self.is_committed {
            self.stage = Stage::Off;
            self.lane.turn_off(&why);
            return Ok(());
        }
        self.stage = Stage::Closed;
        self.lane.note_failure(why)
    }
}
