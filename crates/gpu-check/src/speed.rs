//! All-reduce's speed, beside the most that one GPU's memory allows.

use crate::crew::Crew;
use crate::model::Case;
use crate::registered::register;
use crate::streams::{capture, replay};
use anyhow::Result;
use ferrule_base::Collective;
use ferrule_cuda::Event;

/// The median, over five runs after a first, of the seconds that `work` keeps rank 0's stream busy.
fn time(crew: &Crew, work: impl Fn() -> Result<()>) -> Result<f64> {
    let kit = &crew.kits[0];
    let (start, end) = (Event::timed(&kit.context)?, Event::timed(&kit.context)?);
    let mut times = Vec::new();
    for _ in 0..6 {
        start.record(kit.stream.handle())?;
        work()?;
        end.record(kit.stream.handle())?;
        crew.wait()?;
        times.push(end.since(&start)?);
    }
    times[1..].sort();
    Ok(times[3].as_secs_f64())
}

pub(crate) fn all_reduce(crew: &Crew, readers: usize) -> Result<()> {
    // Ordering replays against other calls would put two event nodes around each kernel.
    let crew = &crew.with(&[("NCCL_GRAPH_MIXING_SUPPORT", "0")])?;
    let kit = &crew.kits[0];
    let _registered = register(crew, readers, |kit| vec![&kit.input, &kit.output])?;

    // Timed on the case's random data, and checked afterwards.
    let large = Case::new(Collective::AllReduce, crew.bytes / 4, 1);
    let inputs = large.prepare(crew)?;
    let reduction = time(crew, || crew.submit(|kit| vec![large.request(kit, crew.size)]))?;
    large.verify(crew, &inputs)?;
    let copy = time(crew, || Ok(kit.output.copy_from(&kit.input, crew.bytes, &kit.stream)?))?;

    let (small, calls) = (Case::new(Collective::AllReduce, 256, 2), 20);
    let inputs = small.prepare(crew)?;
    let run =
        || (0..calls).try_for_each(|_| crew.submit(|kit| vec![small.request(kit, crew.size)]));
    let graphs = capture(crew, run)?;
    let latency = time(crew, || replay(&graphs))? / f64::from(calls);
    small.verify(crew, &inputs)?;

    if kit.rank == 0 {
        // Each rank reads its input and writes its output, as one copy does.
        let sharing = crew.size.div_ceil(kit.context.device().driver().device_count()?);
        let rate = |seconds: f64| crew.bytes as f64 / seconds / 1e9;
        let (found, limit) = (rate(reduction), rate(copy) / f64::from(sharing));
        println!(
            "speed: {} ranks, {found:.1} GB/s at {} KiB ({:.0}% of the copy limit, {limit:.1}); {:.1} us at 1 KiB in a graph without mixing; {} MiB held",
            crew.size,
            crew.bytes >> 10,
            100.0 * found / limit,
            latency * 1e6,
            crew.handles[0].properties()?.gpu_bytes >> 20,
        );
    }
    crew.destroy();
    Ok(())
}
