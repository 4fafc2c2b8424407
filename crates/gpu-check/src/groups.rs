//! Checks of groups whose calls do not all fit one mould, or one kernel.

use crate::calls::compare;
use crate::crew::{Crew, Kit};
use crate::streams::{COUNT, words};
use anyhow::{Context, Result};
use ferrule::DataType;
use ferrule::raw::{Kind, Request, Tuning};
use ferrule_base::Collective;

/// Sums of float32, one after another in the buffers.
struct Sums {
    calls: usize,
    count: usize,
}

impl Sums {
    /// Whole numbers, so that every order of summing is exact.
    fn image(&self, factor: u32) -> Vec<u8> {
        let values =
            (0..self.calls * self.count).map(|index| (index as u32 % 8191 * factor) as f32);
        values.flat_map(f32::to_le_bytes).collect()
    }

    fn prepare(&self, crew: &Crew) -> Result<()> {
        for kit in crew.kits.iter() {
            kit.output.fill(0, crew.bytes, 0xff, &kit.stream)?;
            kit.input.write(0, &self.image(kit.rank + 1), &kit.stream)?;
        }
        Ok(())
    }

    fn request(&self, kit: &Kit, call: usize, tuning: Tuning) -> Request {
        let [from, to] =
            [&kit.input, &kit.output].map(|it| it.address() + (4 * call * self.count) as u64);
        let kind = Kind::Collective(Collective::AllReduce);
        let mut request = kit.request(kind, from, to, self.count, DataType::Float32);
        request.tuning = tuning;
        request
    }

    fn verify(&self, crew: &Crew) -> Result<()> {
        crew.wait()?;
        let image = self.image((1..=crew.size).sum());
        crew.kits.iter().try_for_each(|kit| compare(kit, &kit.output, 0, &image))
    }
}

/// A rank's blocks share one queue, of which each must run just the calls that reach it.
pub(crate) fn uneven(crew: &Crew) -> Result<()> {
    for widths in [&[1, 64, 2, 1, 3][..], &[3, 1, 1, 4, 2], &[2, 1], &[1, 2]] {
        let sums = Sums { calls: widths.len(), count: crew.bytes / 4 / widths.len() };
        let tuning =
            |call: usize| Tuning::default().channels(Some(widths[call]), Some(widths[call]));
        sums.prepare(crew)?;
        crew.submit(|kit| {
            (0..sums.calls).map(|call| sums.request(kit, call, tuning(call))).collect()
        })?;
        sums.verify(crew).with_context(|| format!("a group on {widths:?} channels"))?;
    }
    Ok(())
}

/// Ranks that group the same calls differently. No two may share a kernel.
pub(crate) fn unlike(crew: &Crew) -> Result<()> {
    // Rank 0's group takes the general kernel, and the others' single calls the express one. There
    // are more of them than a FIFO has slots.
    let sums = Sums { calls: 10, count: 333 };
    let tuning = Tuning::default().algorithms(Collective::AllReduce, "OneShot_LL")?;
    sums.prepare(crew)?;
    for turn in 0..sums.calls {
        crew.submit(|kit| {
            let is_due = |call: &usize| turn == if kit.rank == 0 { 0 } else { *call };
            (0..sums.calls).filter(is_due).map(|call| sums.request(kit, call, tuning)).collect()
        })?;
    }
    sums.verify(crew)
}

/// Groups that take several kernels. Each rank needs a GPU of its own.
pub(crate) fn long(crew: &Crew) -> Result<()> {
    for kit in crew.kits.iter() {
        kit.input.fill(0, 4 * COUNT, 1, &kit.stream)?;
    }
    // Their work lists outgrow the pinned memory that is at hand.
    crew.submit(|kit| {
        let element = |at| {
            let (from, to) = (kit.input.address() + at, kit.output.address() + at);
            kit.request(Kind::Collective(Collective::AllReduce), from, to, 1, DataType::Uint32)
        };
        (0..4 * COUNT as u64).step_by(4).map(element).collect()
    })?;
    crew.wait()?;
    let sum = 0x0101_0101u32.wrapping_mul(crew.size);
    crew.kits.iter().try_for_each(|kit| compare(kit, &kit.output, 0, &words(sum)))?;

    // Rank 0 groups two dependent calls and a receive, which the others make one by one.
    let reduce = |kit: &Kit| kit.all_reduce(&kit.output, &kit.output, COUNT);
    let transfer = |kit: &Kit| {
        let (kind, peer) = *[(Kind::Receive, 1), (Kind::Send, 0)].get(kit.rank as usize)?;
        let (from, to) = (kit.output.address(), kit.input.address());
        let mut request = kit.request(kind, from, to, COUNT, DataType::Uint32);
        request.peer = peer;
        Some(request)
    };
    crew.submit(|kit| Vec::from_iter(transfer(kit)))?;
    crew.wait()?;
    for turn in 0..3 {
        crew.submit(|kit| {
            let calls = [reduce(kit), reduce(kit)].into_iter().chain(transfer(kit));
            let is_due = |index| turn == if kit.rank == 0 { 0 } else { index };
            calls.zip(0..).filter(|&(_, index)| is_due(index)).map(|(call, _)| call).collect()
        })?;
    }
    crew.wait()?;
    let expected = words(sum.wrapping_mul(crew.size.pow(2)));
    let mut receivers = crew.kits.iter().filter(|kit| kit.rank == 0);
    receivers.try_for_each(|kit| compare(kit, &kit.input, 0, &expected))
}
