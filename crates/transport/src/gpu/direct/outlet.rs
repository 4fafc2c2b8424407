//! The sending end of a lane.

use super::{Lane, Note, Open, failure};
use crate::net::net_error;
use crate::{Error, Result};
use ferrule_kernels::cuda::{Header, LEAST_DIRECT};
use ferrule_net::{Connector, Handle, Request, Sender};
use std::collections::VecDeque;
use std::time::Instant;

enum Stage {
    Uninvited,
    Connecting(Box<dyn Connector>, Instant),
    Open(Open<dyn Sender>),
    Off,
}

struct Slice {
    /// Its number in the FIFO, and so its slot.
    position: u64,
    bytes: usize,
    request: Option<Request>,
}

pub(in crate::gpu) struct Outlet {
    stage: Stage,
    lane: Lane,
    /// Whether the inlet is ready on the present connection.
    is_awaited: bool,
    /// Whether the lane has ever been up. From then on slices may be in its ring, so it cannot be
    /// given up.
    is_committed: bool,
    /// Whether the present connection has been logged.
    is_announced: bool,
    /// Oldest first. Their slots are kept until they are delivered.
    pending: VecDeque<Slice>,
    delivered: u64,
}

impl Outlet {
    pub(in crate::gpu) fn new(lane: Lane) -> Self {
        Self {
            stage: Stage::Uninvited,
            lane,
            is_awaited: false,
            is_committed: false,
            is_announced: false,
            pending: VecDeque::new(),
            delivered: 0,
        }
    }

    /// The device memory that kernels should write large slices to, or 0.
    pub(in crate::gpu) fn slots(&self) -> u64 {
        let ring = &self.lane.ring;
        if self.is_committed && ring.is_on_device() { ring.address(0) } else { 0 }
    }

    /// Whether this slice is in the lane's ring, and worth sending from there.
    pub(in crate::gpu) fn takes(&self, header: &Header) -> bool {
        match self.lane.ring.is_on_device() {
            true => header.place != 0,
            false => self.is_committed && header.length >= LEAST_DIRECT,
        }
    }

    pub(in crate::gpu) fn push(&mut self, position: u64, bytes: usize) {
        self.pending.push_back(Slice { position, bytes, request: None });
    }

    /// The first slice whose slot is still needed.
    pub(in crate::gpu) fn oldest(&self) -> Option<u64> {
        self.pending.front().map(|slice| slice.position)
    }

    /// Says whether anything moved.
    pub(in crate::gpu) fn poll(&mut self, now: Instant) -> Result<bool> {
        let before = self.delivered;
        let outcome = match self.lane.receive(now)? {
            Some(Note::Invitation { attempt, handle, received }) => {
                self.rewind(received)?;
                (self.lane.attempt, self.is_awaited, self.is_announced) = (attempt, false, false);
                self.connect(handle, now)
            }
            Some(Note::Ready { attempt }) => {
                self.is_awaited |= attempt == self.lane.attempt;
                Ok(())
            }
            Some(_) => {
                self.stage = Stage::Off;
                Ok(())
            }
            None => self.advance(now),
        };
        outcome.or_else(|why| self.fail(why)).map(|()| self.delivered != before)
    }

    /// Closes the connection, and goes back to the first slice that the inlet lacks.
    fn rewind(&mut self, received: u64) -> Result<()> {
        if matches!(self.stage, Stage::Open(_)) {
            self.lane.note_peers_failure();
        }
        self.stage = Stage::Uninvited;
        let ahead = received.checked_sub(self.delivered);
        let Some(ahead) = ahead.filter(|ahead| *ahead <= self.pending.len() as u64) else {
            return Err(failure(
                "the network lost GPUDirect data that it had reported as delivered",
            ));
        };
        self.pending.drain(..ahead as usize);
        self.pending.iter_mut().for_each(|slice| slice.request = None);
        self.delivered = received;
        Ok(())
    }

    fn connect(&mut self, handle: Vec<u8>, now: Instant) -> Result<()> {
        let handle =
            Handle(handle.try_into().map_err(|_| failure("the peer's handle is damaged"))?);
        let (net, device) = self.lane.device()?;
        self.stage = Stage::Connecting(net.connect(device, &handle).map_err(net_error)?, now);
        Ok(())
    }

    fn advance(&mut self, now: Instant) -> Result<()> {
        match &mut self.stage {
            Stage::Connecting(connector, since) => match connector.poll().map_err(net_error)? {
                Some(mut connection) => {
                    let region = self.lane.register(&mut *connection)?;
                    self.stage = Stage::Open(Open { connection, region, in_flight: 0 });
                }
                // The inlet was listening before this began, so the path is dead.
                None if now - *since > self.lane.fabric.network.timeout() => {
                    return Err(failure("connecting timed out"));
                }
                None => {}
            },
            Stage::Open(_) if self.is_awaited => {
                if !std::mem::replace(&mut self.is_announced, true) {
                    self.lane.announce()?;
                }
                self.is_committed = true;
                self.pump().map_err(net_error)?;
            }
            _ => {}
        }
        Ok(())
    }

    fn pump(&mut self) -> ferrule_net::Result<()> {
        let Stage::Open(open) = &mut self.stage else { return Ok(()) };
        while let Some(slice) = self.pending.get_mut(open.in_flight) {
            let buffer = self.lane.ring.slot(slice.position, slice.bytes, open.region);
            // SAFETY: the kernel leaves the slot alone until it is credited.
            slice.request = unsafe { open.connection.isend(buffer) }?;
            if slice.request.is_none() {
                break;
            }
            open.in_flight += 1;
        }
        while let Some(request) = self.pending.front().and_then(|slice| slice.request)
            && open.connection.test(request)?.is_some()
        {
            self.pending.pop_front();
            (open.in_flight, self.delivered) = (open.in_flight - 1, self.delivered + 1);
            self.lane.trouble = None;
        }
        Ok(())
    }

    fn fail(&mut self, why: Error) -> Result<()> {
        if !self.is_committed {
            self.stage = Stage::Off;
            self.lane.turn_off(&why);
            return Ok(());
        }
        self.stage = Stage::Uninvited;
        self.lane.send(&Note::Broken { attempt: self.lane.attempt, sent: self.delivered });
        self.lane.note_failure(why)
    }
}
