//! Links through a network plugin.

mod frame;
mod incoming;
mod network;
mod outgoing;
mod pool;

pub use network::Network;
pub(crate) use network::{listen_for_control, net_error};

use crate::{Result, SLOTS, Slice};
use ferrule_base::{Fingerprint, Protocol};
use ferrule_net::{Properties, Receiver, Sender};
use incoming::Incoming;
use outgoing::Outgoing;

/// Below this a copy is cheaper than a second message and the wait for its acknowledgement.
const LEAST_LOAN: usize = 128 << 10;

/// Slices are numbered, and acknowledged once they are released. An acknowledgement frees the
/// sender's copy and its slot, and rides on other traffic where it can.
pub(crate) struct NetLink {
    outgoing: Outgoing,
    incoming: Incoming,
    /// Whether the plugin can send from any memory.
    lends: bool,
}

impl NetLink {
    pub(crate) fn new(
        sender: Box<dyn Sender>,
        receiver: Box<dyn Receiver>,
        device: &Properties,
        slot_bytes: usize,
    ) -> Self {
        Self {
            outgoing: Outgoing::new(sender, device, slot_bytes),
            incoming: Incoming::new(receiver, device, slot_bytes),
            lends: !device.registration_pins,
        }
    }

    pub(crate) fn reserve(&mut self, bytes: usize) -> Result<bool> {
        Ok(self.is_acknowledged((self.outgoing.sent() + 1).saturating_sub(SLOTS))? && {
            self.outgoing.make_room(bytes, self.incoming.acknowledged())?;
            true
        })
    }

    pub(crate) fn slot(&mut self, _: usize, _: Protocol) -> *mut u8 {
        self.outgoing.slot()
    }

    pub(crate) fn publish(&mut self, fingerprint: Fingerprint, bytes: usize, _: Protocol) {
        self.outgoing.publish(fingerprint, bytes, self.incoming.acknowledge());
    }

    pub(crate) fn can_lend(&mut self, _: *const u8, bytes: usize) -> bool {
        self.lends && bytes >= LEAST_LOAN
    }

    pub(crate) fn lend(&mut self, fingerprint: Fingerprint, data: *const u8, bytes: usize) {
        self.outgoing.lend(fingerprint, data, bytes, self.incoming.acknowledge());
    }

    pub(crate) fn has_slice(&mut self, _: usize, _: Protocol) -> Result<bool> {
        // What we hold back may be what the peer waits for: let it go before making a system call.
        while !self.incoming.has_slice() && !self.outgoing.is_gathering() && self.incoming.poll()? {
        }
        Ok(self.incoming.has_slice())
    }

    pub(crate) fn take(&mut self) -> Result<Slice> {
        Ok(self.incoming.slice())
    }

    pub(crate) fn release(&mut self) -> Result<()> {
        self.incoming.release();
        Ok(())
    }

    pub(crate) fn flush(&mut self) -> Result<bool> {
        if self.incoming.owes_acknowledgement() {
            self.outgoing.make_room(0, self.incoming.acknowledged())?;
            self.outgoing.acknowledge(self.incoming.acknowledge());
        }
        let is_sent = self.outgoing.flush()?;
        Ok(self.is_acknowledged(self.outgoing.lent())? && is_sent)
    }

    fn is_acknowledged(&mut self, slices: u64) -> Result<bool> {
        while self.incoming.acknowledged() < slices && self.incoming.poll()? {}
        Ok(self.incoming.acknowledged() >= slices)
    }
}
