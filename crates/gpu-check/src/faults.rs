//! Checks of how communicators fail and end.

use crate::crew::{Crew, Kit, until};
use crate::streams::capture;
use anyhow::{Context, Result, ensure};
use ferrule::raw::{Handle, Kind, Request, Tuning};
use ferrule_base::{Collective, DataType, ErrorKind};
use std::time::Duration;

pub(crate) fn memory(crew: &Crew) -> Result<()> {
    let limit = if crew.size == 1 { 0 } else { 32 << 20 };
    let mut free = Vec::new();
    for _ in 0..4 {
        let round = crew.with(&[])?;
        round.submit(|kit| vec![kit.all_reduce(&kit.input, &kit.output, crew.bytes / 4)])?;
        round.wait()?;
        for handle in &round.handles {
            let bytes = handle.properties()?.gpu_bytes;
            ensure!(bytes <= limit, "a communicator holds {bytes} bytes of a GPU");
        }
        free.push(crew.kits[0].context.memory()?.0);
        crew.barrier()?;
        round.destroy();
        crew.barrier()?;
    }
    let held = crew.handles[0].properties()?.gpu_bytes as usize;
    ensure!(free[3] + held >= free[0], "free device memory keeps falling: {free:?}");
    Ok(())
}

/// A sum that all ranks but the last make.
fn without_the_last(crew: &Crew) -> impl Fn(&Kit) -> Vec<Request> {
    |kit| {
        Vec::from_iter(
            (kit.rank + 1 < crew.size).then(|| kit.all_reduce(&kit.input, &kit.output, 1000)),
        )
    }
}

/// Says whether the calls were launched. A slow rank may hear of the others' failure first, and
/// then has that as its communicator's error all the same.
pub(crate) fn attempt(crew: &Crew, requests: impl Fn(&Kit) -> Vec<Request>) -> bool {
    crew.submit(requests).is_ok()
}

pub(crate) fn is_held(kit: &Kit) -> Result<()> {
    std::thread::sleep(Duration::from_millis(100));
    ensure!(!kit.stream.is_idle()?, "rank {}'s stream went on without the result", kit.rank);
    Ok(())
}

/// Aborts `broken`, after which the GPUs must be fit for `sound`.
pub(crate) fn recover(broken: &Crew, sound: &Crew) -> Result<()> {
    broken.abort();
    sound.wait().context("an abort must free the stream")?;
    sound.barrier()
}

pub(crate) fn fails(handle: &Handle, kind: ErrorKind, words: &[&str]) -> Result<()> {
    until("the communicator reports an error", || Ok(handle.status().is_err()))?;
    let error = handle.status().err().context("the error has gone")?;
    let text = error.to_string();
    ensure!(error.kind() == kind, "expected {kind:?}, not {:?}: {text}", error.kind());
    ensure!(words.iter().all(|word| text.contains(word)), "expected {words:?} in: {text}");
    Ok(())
}

pub(crate) fn abort(crew: &Crew) -> Result<()> {
    for protocol in ["LL", "Simple"] {
        let stuck = crew.with(&[("NCCL_PROTO", protocol)])?;
        // More than one, so that abort also meets a kernel that has not begun.
        let launched = (0..2).all(|_| attempt(&stuck, without_the_last(crew)));
        if launched && crew.kits[0].rank == 0 {
            is_held(&crew.kits[0])?;
        } else {
            // Lets rank 0 be the first to give up.
            std::thread::sleep(Duration::from_millis(200));
        }
        recover(&stuck, crew)?;
    }
    Ok(())
}

pub(crate) fn mismatch(crew: &Crew) -> Result<()> {
    let confused = crew.with(&[])?;
    let count = |kit: &Kit| if kit.rank == 1 { 101 } else { 100 };
    let launched =
        attempt(&confused, |kit| vec![kit.all_reduce(&kit.input, &kit.output, count(kit))]);
    let words = ["AllReduce(100 x uint32, sum)", "AllReduce(101 x uint32, sum)", "rank 1"];
    confused
        .handles
        .iter()
        .try_for_each(|handle| fails(handle, ErrorKind::InvalidUsage, &words))?;
    if launched {
        crew.kits.iter().try_for_each(is_held)?;
    }
    recover(&confused, crew)?;

    // The same call, cut differently.
    let confused = crew.with(&[])?;
    let ways = ["Ring", "TwoShot"];
    let tuning = |way| Tuning::default().algorithms(Collective::AllReduce, way);
    let tunings = [tuning(ways[0])?, tuning(ways[1])?];
    attempt(&confused, |kit| {
        let mut request = kit.all_reduce(&kit.input, &kit.output, 100);
        request.tuning = tunings[usize::from(kit.rank == 1)];
        vec![request]
    });
    confused.handles.iter().try_for_each(|handle| fails(handle, ErrorKind::InvalidUsage, &ways))?;
    recover(&confused, crew)?;

    // Each waits for the other to send first, so no slice ever shows the difference.
    let confused = crew.with(&[])?;
    let broadcast = |kit: &Kit, root: bool| {
        let (kind, output) = (Kind::Collective(Collective::Broadcast), kit.output.address());
        let mut request = kit.request(kind, output, output, 8, DataType::Uint8);
        request.peer = root.into();
        request
    };
    attempt(&confused, |kit| vec![broadcast(kit, kit.rank == 0)]);
    let words = ["Broadcast(8 bytes, root 0)", "Broadcast(8 bytes, root 1)"];
    confused
        .handles
        .iter()
        .try_for_each(|handle| fails(handle, ErrorKind::InvalidUsage, &words))?;
    recover(&confused, crew)?;

    // Each only sends, and in a graph, whose replays the host does not see.
    let confused = crew.with(&[])?;
    let _graphs = capture(&confused, || {
        attempt(&confused, |kit| vec![broadcast(kit, kit.rank == 1)]);
        Ok(())
    })?;
    confused
        .handles
        .iter()
        .try_for_each(|handle| fails(handle, ErrorKind::InvalidUsage, &words))?;
    recover(&confused, crew)
}

pub(crate) fn absence(crew: &Crew) -> Result<()> {
    let last = crew.size - 1;
    let name = format!("rank {last}");

    let deserted = crew.with(&[])?;
    attempt(&deserted, without_the_last(crew));
    deserted.members().filter(|(kit, _)| kit.rank == last).for_each(|(_, handle)| handle.abort());
    for (_, handle) in deserted.members().filter(|(kit, _)| kit.rank != last) {
        fails(handle, ErrorKind::Remote, &[&name])?;
    }
    recover(&deserted, crew)?;

    let late = crew.with(&[("NCCL_TIMEOUT", "3"), ("NCCL_ALGO", "OneShot")])?;
    attempt(&late, without_the_last(crew));
    let words = ["NCCL_TIMEOUT", &format!("waiting for {name}"), "AllReduce"];
    late.handles.iter().try_for_each(|handle| fails(handle, ErrorKind::Timeout, &words))?;
    recover(&late, crew)
}
