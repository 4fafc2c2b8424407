//! How many channels a communicator has and how large its FIFOs are. Every rank works this out from
//! the same agreed values.

use ferrule_base::Channel;
use ferrule_kernels::cuda::FifoShape;

/// Device memory for one rank's FIFOs and scratch, unless `NCCL_BUFFSIZE` is set. With the pool
/// and the driver's rounding, a communicator stays under 32 MiB.
const BUDGET: u64 = 27 << 20;
/// What slots are a multiple of: a warp's worth of LL128 lines.
const UNIT: u64 = 512;
const LARGEST_SLOT: u64 = 512 << 10;
const LEAST_SLOT: u64 = 16 << 10;
const LARGEST_LL_SLOT: u64 = 64 << 10;

/// What the sizes follow from.
#[derive(Clone, Copy, Debug)]
pub struct Demand {
    /// Channels that collectives could use.
    pub channels: u32,
    /// Ranks on the fullest host.
    pub local_ranks: u32,
    /// Blocks that each rank can have running at once, at least 2.
    pub blocks: u32,
    /// Whether some NIC reaches into a GPU.
    pub direct: bool,
    /// `NCCL_BUFFSIZE`.
    pub buffer_bytes: Option<u64>,
}

/// The sizes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sizes {
    /// Channels for collectives, each run by one block.
    pub channels: u32,
    /// Further channels, over which a large send is spread.
    pub stripes: u32,
    /// Blocks that share a group's sends and receives.
    pub transfer_blocks: u32,
    /// The first of those. They are the last channels' too where the GPU has no others to spare.
    pub first_transfer_block: u32,
    /// A FIFO between ranks of one host. One to a network has slots of the same size.
    pub fifo: FifoShape,
    /// How many directions of network connections can have their slots in a rank's device memory.
    pub rings: u32,
}

impl Sizes {
    /// The sizes for `demand`.
    pub fn new(demand: Demand) -> Self {
        let transfer_blocks = (demand.blocks / 3).clamp(1, 16);
        let channels = demand.channels.min(demand.blocks).clamp(1, Channel::LIMIT);
        let first_transfer_block = channels.min(demand.blocks - transfer_blocks);
        let peers = demand.local_ranks - 1;
        let stripes = (32 / peers.max(1)).clamp(1, 8).min(transfer_blocks).min(channels);

        // Each channel's scratch counts as one more FIFO.
        let fifos = u64::from(peers) * u64::from(channels + stripes) + u64::from(channels);
        // A ring has up to twice the slots of a FIFO, and there is at least one for each channel.
        let for_nics = if demand.direct { 2 * u64::from(channels) } else { 0 };
        let bytes = demand.buffer_bytes.unwrap_or(BUDGET / (fifos + for_nics) - UNIT);
        let slots = if bytes >= 1 << 20 { 4 } else { 2 };
        let share = bytes / slots;
        let ll_slot = (share / 8).clamp(UNIT, LARGEST_LL_SLOT) / UNIT * UNIT;
        let slot = match demand.buffer_bytes {
            Some(_) => share,
            None => share.saturating_sub(ll_slot).clamp(LEAST_SLOT, LARGEST_SLOT),
        };
        let (slot_bytes, ll_slot_bytes) = ((slot / UNIT * UNIT) as u32, ll_slot as u32);
        let fifo = FifoShape { slots: slots as u32, slot_bytes, ll_slot_bytes };
        let sizes =
            Self { channels, stripes, transfer_blocks, first_transfer_block, fifo, rings: 0 };

        // Rings get what is left, up to enough for a ring's and a tree's connections.
        let taken =
            peers as usize * sizes.inbox_bytes() + channels as usize * sizes.scratch_bytes();
        let left = (BUDGET as usize).saturating_sub(taken) / sizes.ring_bytes();
        let rings = if demand.direct { (left as u32).clamp(channels, 8 * channels) } else { 0 };
        Self { rings, ..sizes }
    }

    /// Bytes of the slots of one direction of a network connection.
    pub(super) fn ring_bytes(&self) -> usize {
        NET_SLOTS as usize * self.fifo.slot_bytes as usize
    }

    /// The channel that carries stripe number `stripe` of sends.
    pub fn stripe(&self, stripe: u32) -> u32 {
        self.channels + stripe
    }

    /// Bytes of one channel's scratch.
    pub fn scratch_bytes(&self) -> usize {
        2 * self.fifo.slot_bytes as usize
    }

    /// Bytes of an *inbox*: all that one peer writes to in a rank's memory. After the place for its
    /// proof, each channel has the credit for slices sent to that peer, then the FIFO from it.
    pub(super) fn inbox_bytes(&self) -> usize {
        self.credit_offset(self.channels + self.stripes)
    }

    pub(super) fn credit_offset(&self, channel: u32) -> usize {
        PROOF_BYTES + channel as usize * (CREDIT_BYTES + self.fifo.bytes())
    }

    pub(super) fn fifo_offset(&self, channel: u32) -> usize {
        self.credit_offset(channel) + CREDIT_BYTES
    }
}

pub(super) const NET_SLOTS: u32 = 4;
pub(super) const PROOF_BYTES: usize = 512;
pub(super) const CREDIT_BYTES: usize = 256;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn default_fifos_fit_the_budget_and_blocks_fit_the_gpu() {
        for (local_ranks, direct) in (1..=16).flat_map(|ranks| [(ranks, false), (ranks, true)]) {
            for (channels, blocks) in [(2, 2), (2, 80), (16, 16), (16, 132), (32, 132)] {
                let sizes = Sizes::new(Demand {
                    channels,
                    local_ranks,
                    blocks,
                    direct,
                    buffer_bytes: None,
                });
                let inboxes = (local_ranks as usize - 1) * sizes.inbox_bytes();
                let rings = sizes.rings as usize * sizes.ring_bytes();
                let bytes = inboxes + rings + sizes.channels as usize * sizes.scratch_bytes();
                assert!(bytes as u64 <= BUDGET + 16 * UNIT, "{sizes:?} takes {bytes}");
                let last = sizes.first_transfer_block + sizes.transfer_blocks;
                assert!(last.max(sizes.channels) <= blocks, "{sizes:?}");
            }
        }
    }
}
