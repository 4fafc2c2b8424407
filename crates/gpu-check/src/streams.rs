//! Checks of when calls run.

use crate::calls::compare;
use crate::crew::{Crew, driver};
use crate::model::Case;
use crate::results::Exchange;
use anyhow::{Context, Result, ensure};
use ferrule_base::Collective;
use ferrule_cuda::{Event, Graph, StreamHandle};

pub(crate) const COUNT: usize = 2001;

pub(crate) fn words(value: u32) -> Vec<u8> {
    value.to_le_bytes().repeat(COUNT)
}

/// Chains of work that come out right only if each link waits for the one before.
pub(crate) fn order(crew: &Crew) -> Result<()> {
    let driver = driver()?;
    let current = driver.device(driver.device_count()? - 1)?.primary_context()?;
    current.make_current()?;

    // The caller's own work before and after, with nothing waited for in between.
    for kit in crew.kits.iter() {
        kit.input.fill(0, 4 * COUNT, 1, &kit.stream)?;
    }
    for _ in 0..3 {
        crew.submit(|kit| vec![kit.all_reduce(&kit.input, &kit.output, COUNT)])?;
        crew.kits
            .iter()
            .try_for_each(|kit| kit.input.copy_from(&kit.output, 4 * COUNT, &kit.stream))?;
    }
    let mut value = 0x0101_0101u32.wrapping_mul(crew.size.pow(3));
    crew.wait()?;
    crew.kits
        .iter()
        .try_for_each(|kit| compare(kit, &kit.input, 0, &words(value)))
        .context("on one stream")?;

    // A communicator's calls keep their order across streams: 0, 1 and 2 are CUDA's default ones.
    let streams = if crew.size > 1 { &[None, Some(0), Some(1), Some(2)][..] } else { &[] };
    for &stream in streams {
        crew.submit(|kit| {
            let mut request = kit.all_reduce(&kit.input, &kit.input, COUNT);
            request.stream.handle = stream.unwrap_or(kit.other_stream.handle().raw());
            vec![request]
        })?;
        value = value.wrapping_mul(crew.size);
    }
    crew.submit(|kit| vec![kit.all_reduce(&kit.input, &kit.output, COUNT)])?;
    crew.wait()?;
    let expected = words(value.wrapping_mul(crew.size));
    crew.kits
        .iter()
        .try_for_each(|kit| compare(kit, &kit.output, 0, &expected))
        .context("across streams")?;

    // A group on two streams comes after the work on both, and before the later work on both.
    for kit in crew.kits.iter() {
        kit.input.fill(0, 4 * COUNT, 2, &kit.other_stream)?;
    }
    crew.submit(|kit| {
        let mut second = kit.all_reduce(&kit.input, &kit.output, COUNT);
        second.stream.handle = kit.other_stream.handle().raw();
        vec![kit.all_reduce(&kit.scalar, &kit.scalar, 1), second]
    })?;
    for kit in crew.kits.iter() {
        kit.input.copy_from(&kit.output, 4 * COUNT, &kit.other_stream)?;
        kit.other_stream.synchronize()?;
        compare(kit, &kit.input, 0, &words(0x0202_0202 * crew.size)).context("on two streams")?;
    }
    ensure!(driver.current_context()? == current, "the caller's context has changed");
    Ok(())
}

/// Captures what `calls` makes, on all of the crew's streams, into one graph for each context.
pub(crate) fn capture(
    crew: &Crew,
    calls: impl FnOnce() -> Result<()>,
) -> Result<Vec<(Graph, StreamHandle)>> {
    let mut teams = Vec::new();
    for kit in crew.kits.iter() {
        if !teams
            .iter()
            .any(|(leader, _, _): &(&crate::crew::Kit, _, _)| leader.context == kit.context)
        {
            let others = crew.kits.iter().filter(|other| other.context == kit.context).skip(1);
            let others: Vec<_> = others.map(|other| other.stream.handle()).collect();
            teams.push((kit, others, Event::new(&kit.context)?));
        }
    }
    for (leader, others, event) in &teams {
        Graph::begin(&leader.stream)?;
        event.record(leader.stream.handle())?;
        others.iter().try_for_each(|&other| event.hold(other))?;
    }
    calls()?;
    let mut graphs = Vec::new();
    for (leader, others, event) in &teams {
        for &other in others {
            event.record(other)?;
            event.hold(leader.stream.handle())?;
        }
        graphs.push((Graph::end(&leader.stream)?, leader.stream.handle()));
    }
    Ok(graphs)
}

pub(crate) fn replay(graphs: &[(Graph, StreamHandle)]) -> Result<()> {
    // SAFETY: the graphs use the crew's buffers and communicator, which outlive them.
    Ok(graphs.iter().try_for_each(|(graph, stream)| unsafe { graph.launch(*stream) })?)
}

pub(crate) fn graphs(crew: &Crew) -> Result<()> {
    // A new communicator, so that its first call of all is a captured one.
    let crew = &crew.with(&[])?;
    let case = Case::new(Collective::AllReduce, crew.bytes / 8 - 1, 0);
    let reduction = capture(crew, || {
        crew.submit(|kit| vec![kit.all_reduce(&kit.scalar, &kit.scalar, 1)])?;
        crew.submit(|kit| vec![case.request(kit, crew.size)])
    })?;
    let exchange = Exchange { messages: 20, seed: 0 };
    let capture_exchange = || capture(crew, || crew.submit(|kit| exchange.requests(crew, kit)));
    drop(capture_exchange()?);
    let exchanges = capture_exchange()?;

    for seed in 1..4 {
        let case = Case { seed, ..case };
        let inputs = case.prepare(crew)?;
        replay(&reduction)?;
        case.verify(crew, &inputs).context("a replayed all-reduce")?;

        let exchange = Exchange { seed, ..exchange };
        exchange.prepare(crew)?;
        replay(&exchanges)?;
        exchange.verify(crew).context("replayed sends and receives")?;

        // Work lists of other launches must not take the place of the graph's.
        let plain = Exchange { messages: 19, seed };
        plain.prepare(crew)?;
        crew.submit(|kit| plain.requests(crew, kit))?;
        plain.verify(crew).context("sends and receives between replays")?;
    }

    // A call on another stream waits for a replay.
    if crew.size > 1 {
        let sum = capture(crew, || {
            crew.submit(|kit| vec![kit.all_reduce(&kit.input, &kit.output, COUNT)])
        })?;
        crew.kits.iter().try_for_each(|kit| kit.input.write(0, &words(1), &kit.stream))?;
        replay(&sum)?;
        crew.submit(|kit| {
            let mut request = kit.all_reduce(&kit.output, &kit.output, COUNT);
            request.stream.handle = kit.other_stream.handle().raw();
            vec![request]
        })?;
        for kit in crew.kits.iter() {
            kit.other_stream.synchronize()?;
            compare(kit, &kit.output, 0, &words(crew.size.pow(2)))
                .context("a call after a replay")?;
        }
    }
    crew.destroy();
    Ok(())
}
