//! Cutting a call's bytes into blocks, channels and chunks.

use crate::Choice;
use ferrule_base::step::{Geometry, Schedule};
use ferrule_base::{Channel, Collective, Signature};

/// What every cut is a multiple of: the widest load of a GPU thread, and so of every element.
pub(crate) const VECTOR: u64 = 16;
const CACHE_LINE: u64 = 64;

/// Where `channel`'s chunks lie in the buffers of a call. Every rank gets the same answer.
///
/// A send or a receive is never split between channels, so it ignores `channel`.
///
/// # Panics
///
/// If a slice cannot hold 16 bytes of each block that `schedule` packs into it. The cost model
/// never makes such a choice.
#[inline]
pub fn geometry(
    signature: &Signature,
    schedule: &Schedule,
    choice: &Choice,
    channel: Channel,
) -> Geometry {
    let Signature { collective, bytes, .. } = *signature;
    let (input_is_per_rank, output_is_per_rank) =
        (collective.input_is_per_rank(), collective.output_is_per_rank());
    let (block, total, input_stride, output_stride) = if input_is_per_rank || output_is_per_rank {
        let stride = |is_per_rank| if is_per_rank { bytes } else { 0 };
        let total = bytes * u64::from(schedule.blocks);
        (bytes, total, stride(input_is_per_rank), stride(output_is_per_rank))
    } else {
        let block = share(bytes, schedule.blocks.into());
        (block, bytes, block, block)
    };

    let (channel, channels) = match collective {
        Collective::SendRecv => (0, 1),
        _ => (u64::from(channel.0), u64::from(choice.channels)),
    };
    let range = share(block, channels);
    let start = block.min(channel * range);
    let end = block.min(start + range);

    let room = choice.slice_bytes / u64::from(schedule.max_span);
    assert!(room >= VECTOR, "{} blocks do not fit in a slice of {choice:?}", schedule.max_span);
    let largest = room - room % alignment(room);
    // Equal chunks, so that no last round pays a round's latency for a sliver.
    let rounds = (end - start).div_ceil(largest).max(1);
    let chunk = share(end - start, rounds).clamp(VECTOR, largest);
    Geometry { block, total, input_stride, output_stride, start, end, chunk, rounds }
}

/// The aligned length of each of `parts` parts that together cover `bytes`.
#[inline]
fn share(bytes: u64, parts: u64) -> u64 {
    let least = if parts == 1 { bytes } else { bytes.div_ceil(parts) };
    let mask = alignment(least) - 1;
    (least + mask) & !mask
}

/// Whole cache lines, unless rounding to them would unbalance the parts.
#[inline]
fn alignment(bytes: u64) -> u64 {
    if bytes >= 8 * CACHE_LINE { CACHE_LINE } else { VECTOR }
}
