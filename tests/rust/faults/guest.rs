//! The library as a guest in a process that forks, takes signals and runs short of things.

use super::job::{Answer, Fabric, Job, ask_all, ask_each, code, holds};
use anyhow::{Context, Result, ensure};
use std::process::Command;

pub(super) fn forks_and_signals_disturb_nothing(fabric: Fabric) -> Result<()> {
    let job = Job::start(fabric, 3, &[])?;
    job.all("interrupt-every 1000")?;
    job.init()?;
    for command in ["work 10", "fork", "work 5", "fork-in-group", "work 5"] {
        job.all(command)?;
    }
    job.all("status")?;
    ensure!(job.ranks[0].must("signals")? != "0", "no signal came");
    job.all("destroy")
}

/// Has rank 1 run short by `squeeze`, with more and more to spare, until it gets by. Each time
/// before that it must fail, naming `limit`; and once it has joined, so must its peer.
fn squeeze(
    fabric: Fabric,
    squeeze: &str,
    spares: impl Iterator<Item = u32> + Clone,
    limit: &str,
) -> Result<()> {
    let mut failures = 0;
    for has_joined in [false, true] {
        let gets_by = |spare| {
            let job = Job::start(fabric, 2, &[])?;
            let [peer, rank] = [&job.ranks[0], &job.ranks[1]];
            let squeeze = format!("{squeeze} {spare}");
            if has_joined {
                job.init()?;
                rank.must(&squeeze)?;
            } else {
                let invitations = job.invitations(0)?;
                rank.must(&squeeze)?;
                peer.tell(&invitations[0])?;
                let answer = rank.ask(&invitations[1])?;
                if answer.code != 0 {
                    return answer.is(code::SYSTEM, &[limit]).map(|()| false);
                }
                peer.answer()?.ok()?;
            }
            let answers = ask_all(&job.ranks, "work 5")?;
            if let [Answer { code: 0, .. }, Answer { code: 0, .. }] = answers[..] {
                return Ok(true);
            }
            answers[1].is(code::SYSTEM, &[limit])?;
            answers[0].is(code::REMOTE, &[&job.name(fabric, 1)?])?;
            job.all("abort").map(|()| false)
        };
        let mut spares = spares.clone();
        loop {
            let spare = spares.next().context("it never got by")?;
            if gets_by(spare)
                .with_context(|| format!("with {spare} to spare; joined: {has_joined}"))?
            {
                break;
            }
            failures += 1;
        }
    }
    ensure!(failures > 0, "it never ran short");
    Ok(())
}

pub(super) fn running_out_of_descriptors_names_the_limit(fabric: Fabric) -> Result<()> {
    squeeze(fabric, "hog-descriptors", 0..64, "ulimit -n")
}

pub(super) fn running_out_of_memory_names_the_limit(fabric: Fabric) -> Result<()> {
    squeeze(fabric, "limit-memory", (10..20).map(|power| 1 << power), "ulimit -v")
}

pub(super) fn running_out_of_gpu_memory_names_the_limit(fabric: Fabric) -> Result<()> {
    // A puppet's own buffers take 8 MiB.
    for (shortage, limit) in [
        (("FERRULE_SIM_MEMORY_MIB", "8"), "the GPU's memory is full"),
        (("FERRULE_SIM_FAIL", "cuMemHostAlloc:2"), "no more host memory can be pinned"),
    ] {
        let launcher = |rank| {
            move |program| {
                let mut command = Command::new(program);
                command.envs((rank == 1).then_some(shortage));
                command
            }
        };
        let job = Job::launch(fabric, [0, 1].map(launcher), &[])?;
        let mut answers = ask_each(job.ranks.iter().zip(job.invitations(0)?))?;
        answers[1].is(code::SYSTEM, &[limit])?;
        if answers[0].code == 0 {
            answers[0] = job.ranks[0].ask("work 1")?;
        }
        answers[0].is(code::REMOTE, &["rank 1"])?;
    }
    Ok(())
}

pub(super) fn exit_on_error_ends_even_an_idle_rank(fabric: Fabric) -> Result<()> {
    let mut job = Job::new(fabric, 3, &[("FERRULE_EXIT_ON_ERROR", "1")])?;
    job.all("work 5")?;
    job.ranks[0].tell("send 10 1")?;
    job.ranks[1].tell("recv 9 0")?;
    for rank in &mut job.ranks {
        ensure!(rank.exit_status()? == Some(code::USAGE), "{}", rank.log());
        holds(&rank.log(), &["NCCL WARN", "40 bytes", "36 bytes"])?;
    }
    Ok(())
}
