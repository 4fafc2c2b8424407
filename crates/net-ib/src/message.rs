//! What travels by RDMA.
//!
//! ```text
//! sender                                          receiver
//!   ring of offers  <- write, immediate: count --   irecv: up to 8 targets
//!   isend           -- write, immediate: Notice ->  the target with the send's tag
//! ```
//!
//! Both are noticed by their completions, never by watching memory, so no order is assumed among
//! the bytes of a write. Offers are in the hosts' own byte order.

/// Receives in flight on a connection.
pub(crate) const MAX_REQUESTS: usize = 32;
/// Buffers in one receive.
pub(crate) const MAX_GROUP: usize = 8;
/// Messages in flight on a connection.
pub(crate) const MAX_MESSAGES: usize = MAX_REQUESTS * MAX_GROUP;
pub(crate) const MAX_MESSAGE_BYTES: usize = 1 << 30;

/// A fabric may scatter only plain writes over its paths. Above this size it is worth a second
/// request to make most of a message one. The size is NCCL's.
const SCATTER_ABOVE: usize = 8192;
/// The body of a message is a multiple of this, the least MTU, so that its tail is one packet.
const BODY_UNIT: usize = 256;

/// A buffer that a receiver offers.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Target {
    pub(crate) address: u64,
    pub(crate) room: u64,
    pub(crate) key: u32,
    pub(crate) tag: i32,
}

pub(crate) type Offer = [Target; MAX_GROUP];

/// The immediate of a message. The completion itself gives the length of the write that bore it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Notice {
    /// The receive's place in the ring.
    pub(crate) slot: usize,
    /// The target's place in its offer.
    pub(crate) target: usize,
    /// Bytes that went ahead in a plain write.
    pub(crate) body: usize,
}

impl Notice {
    pub(crate) fn new(slot: usize, target: usize, bytes: usize, adaptive_routing: bool) -> Self {
        let is_split = adaptive_routing && bytes > SCATTER_ABOVE;
        Self { slot, target, body: if is_split { (bytes - 1) / BODY_UNIT * BODY_UNIT } else { 0 } }
    }

    pub(crate) fn encode(self) -> u32 {
        (self.body / BODY_UNIT * MAX_MESSAGES + self.slot * MAX_GROUP + self.target) as u32
    }

    pub(crate) fn decode(immediate: u32) -> Self {
        let number = immediate as usize;
        Self {
            slot: number / MAX_GROUP % MAX_REQUESTS,
            target: number % MAX_GROUP,
            body: number / MAX_MESSAGES * BODY_UNIT,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_notice_holds_any_place_and_size() {
        for (slot, target) in [(0, 0), (1, 7), (31, 0), (31, 7)] {
            for bytes in [0, 1, 8192, 8193, 8448, MAX_MESSAGE_BYTES - 1, MAX_MESSAGE_BYTES] {
                let notice = Notice::new(slot, target, bytes, true);
                assert_eq!(Notice::decode(notice.encode()), notice);
                assert_eq!(notice.body > 0, bytes > 8192);
                assert!(notice.body == 0 || (1..=256).contains(&(bytes - notice.body)));
                assert_eq!(Notice::new(slot, target, bytes, false).body, 0);
            }
        }
    }
}
