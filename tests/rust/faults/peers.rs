//! Peers that disagree, die, leave, freeze or dawdle.

use super::job::{Answer, Fabric, Job, ask_all, ask_each, code, eventually, holds, must_all};
use anyhow::{Context, Result, ensure};
use serde_json::json;
use std::time::Duration;

pub(super) fn ranks_that_disagree_are_all_told_both_calls(fabric: Fabric) -> Result<()> {
    let sum = ("allreduce 100", "AllReduce(100 x int32, sum)");
    let broadcast = ("broadcast 8 0", "Broadcast(32 bytes, root 0)");
    // What most ranks call, and what rank 1 calls.
    let quarrels = [
        (sum, ("allreduce 101", "AllReduce(101 x int32, sum)")),
        (sum, ("allreduce 100 float", "AllReduce(100 x float32, sum)")),
        (sum, ("allreduce 100 max", "AllReduce(100 x int32, max)")),
        (sum, ("allgather 100", "AllGather(400 bytes)")),
        // Another algorithm, protocol and number of channels.
        (sum, ("allreduce 300000", "AllReduce(300000 x int32, sum)")),
        // Rank 1 only sends, and its call may well end.
        (sum, ("broadcast 8 1", "Broadcast(32 bytes, root 1)")),
        // Every call may end, and no rank read a slice that shows it.
        (broadcast, ("broadcast 8 1", "Broadcast(32 bytes, root 1)")),
        (
            ("reduce 8 1", "Reduce(8 x int32, sum, root 1)"),
            ("reduce 8 0", "Reduce(8 x int32, sum, root 0)"),
        ),
    ];
    let job = Job::start(fabric, 3, &[])?;
    let all_are_told = |commands: [&str; 3], words: &[&str]| {
        job.init()?;
        job.all("work 5")?;
        for (rank, answer) in job.ranks.iter().zip(ask_each(job.ranks.iter().zip(commands))?) {
            let answer = if answer.code == 0 { rank.ask("await-error")? } else { answer };
            answer.is(code::USAGE, words).with_context(|| format!("in {commands:?}"))?;
        }
        job.all("abort").and_then(|()| job.all("drain"))
    };
    for ((most, their_words), (odd, its_words)) in quarrels {
        all_are_told([most, odd, most], &[their_words, its_words, "as call 5", "rank 1"])?;
    }
    let words = ["40 bytes", "36 bytes", "rank 0", "rank 1"];
    all_are_told(["send 10 1", "recv 9 0", "status"], &words)
}

pub(super) fn senders_that_disagree_and_leave_at_once_are_found_out(fabric: Fabric) -> Result<()> {
    let job = Job::new(fabric, 2, &[])?;
    job.all("work 5")?;
    for (number, rank) in job.ranks.iter().enumerate() {
        rank.tell(&format!("broadcast 8 {number}\ndestroy"))?;
        rank.answer().and_then(|_| rank.answer())?;
    }
    holds(&job.ranks[1].log(), &["root 0) as call 5", "root 1) as call 5"])
}

pub(super) fn survivors_name_the_dead_and_carry_on(fabric: Fabric) -> Result<()> {
    // In a ring of four, one survivor is no neighbour of the dead. Rank 0 has made the id.
    for (dead, moment) in
        [(2, "in init"), (0, "before any call"), (1, "in mid-call"), (3, "at the end")]
    {
        let job = Job::start(fabric, 4, &[("NCCL_ALGO", "Ring")])?;
        let (victim, survivors) = (&job.ranks[dead], job.all_but(dead));
        let kill = || victim.signal(libc::SIGKILL);
        let name = job.name(fabric, dead)?;
        let answers = if moment == "in init" {
            let invitations = job.invitations(0)?;
            for rank in [0, 1, dead] {
                job.ranks[rank].tell(&invitations[rank])?;
                job.ranks[rank].await_joining()?;
            }
            kill();
            vec![job.ranks[0].answer()?, job.ranks[1].answer()?, job.ranks[3].ask(&invitations[3])?]
        } else {
            job.init()?;
            if moment != "before any call" {
                job.all("work 5")?;
            }
            if moment == "in mid-call" {
                job.ranks.iter().try_for_each(|rank| rank.tell("work 1000000000"))?;
                std::thread::sleep(Duration::from_millis(50));
                kill();
                survivors.iter().map(|rank| rank.answer()).collect::<Result<_>>()?
            } else if moment == "at the end" {
                kill();
                must_all(survivors, "destroy")?;
                continue;
            } else {
                kill();
                ask_all(survivors.clone(), "allreduce 5000")?
            }
        };
        answers.iter().try_for_each(|answer| answer.is(code::REMOTE, &[&name])).context(moment)?;
        if moment != "in init" {
            for command in [&format!("shrink {dead}"), "work 5", "destroy"] {
                must_all(survivors.clone(), command).context(moment)?;
            }
        }
    }
    Ok(())
}

pub(super) fn a_kernel_reports_every_kind_of_wait(fabric: Fabric) -> Result<()> {
    // An inner rank of a tree waits for a child and for its parent, in two lanes.
    let job = Job::new(fabric, 4, &[("NCCL_ALGO", "Tree"), ("NCCL_MAX_NCHANNELS", "1")])?;
    job.all_but(3).iter().try_for_each(|rank| rank.tell("allreduce 1"))?;
    eventually(|| {
        let status = job.ranks[0].status()?;
        ensure!(status["communicators"][0]["lagging"] == json!([3]), "{status}");
        Ok(())
    })?;

    // Under LL the header goes ahead of the data, and a sender spends most of its time between.
    let protocol = if fabric == Fabric::GpuP2p { "LL128" } else { "LL" };
    for _ in 0..4 {
        let job = Job::new(fabric, 2, &[("NCCL_PROTO", protocol), ("NCCL_MAX_NCHANNELS", "1")])?;
        let calls = ["broadcast 200000 1"; 20].join("\n");
        // It waits for the first of them.
        job.all(&calls)?;
        std::thread::sleep(Duration::from_millis(20));
        job.ranks[1].signal(libc::SIGKILL);
        job.ranks[0].tell("work 5")?;
        let failed = |answer: &Result<Answer>| !matches!(answer, Ok(Answer { code: 0, .. }));
        let failure = std::iter::repeat_with(|| job.ranks[0].answer()).find(failed);
        failure.expect("it is endless")?.is(code::REMOTE, &[&job.name(fabric, 1)?])?;
    }
    Ok(())
}

pub(super) fn a_rank_that_has_done_its_part_may_exit(fabric: Fabric) -> Result<()> {
    let mut job = Job::new(fabric, 3, &[])?;
    job.all("broadcast 100 0")?;
    ask_each(job.ranks.iter().zip(["send 100 1", "recv 100 0"]))?;

    // Rank 0 is long gone when the others take what it has sent.
    job.ranks[0].must("broadcast 100 0")?;
    job.ranks[0].must("send 100 1")?;
    job.ranks[0].tell("exit")?;
    job.ranks[0].exit_status()?;
    std::thread::sleep(Duration::from_secs(1));
    must_all(&job.ranks[1..], "broadcast 100 0")?;
    job.ranks[1].must("recv 100 0")?;

    // Rank 2 goes the moment that its call ends.
    job.ranks[2].tell("send 100000 1\nexit")?;
    job.ranks[1].must("recv 100000 2")?;
    job.ranks[2].exit_status()?;
    job.ranks[1].must("status")?;
    job.ranks[1].must("destroy")?;
    job.ranks.iter().try_for_each(|rank| {
        ensure!(!rank.log().contains("WARN"), "{}", rank.log());
        Ok(())
    })
}

pub(super) fn a_time_out_blames_the_late_or_frozen_rank(fabric: Fabric) -> Result<()> {
    // In a ring, most ranks wait for one that is not to blame.
    let job = Job::new(fabric, 4, &[("NCCL_ALGO", "Ring")])?;
    job.all("work 1")?;
    // Init has the same limit, so is not left to do the slow first time under it.
    job.all("setenv NCCL_TIMEOUT 2")?;
    let late = "rank 2 is late: its last was AllReduce(7 x int32, sum) as call 0";
    for (is_frozen, excuse) in [(false, late), (true, "rank 2 does not answer")] {
        job.all("abort")?;
        job.init()?;
        job.all("allreduce 7")?;
        if is_frozen {
            job.ranks[2].freeze()?;
        }
        let blame =
            format!("waiting for {} in AllReduce(9 x int32, sum) as call 1", job.name(fabric, 2)?);
        let words = ["NCCL_TIMEOUT", &blame, excuse];
        for (rank, answer) in
            job.all_but(2).into_iter().zip(ask_all(job.all_but(2), "allreduce 9")?)
        {
            answer.is(code::TIMEOUT, &words)?;
            ensure!(
                rank.must("is-held")? == u8::from(fabric.is_gpu()).to_string(),
                "its stream ran on"
            );
        }
        job.ranks[2].signal(libc::SIGCONT);
        job.ranks[2].ask("await-error")?.is(code::TIMEOUT, &words)?;
    }
    holds(&job.ranks[3].log(), &["dump on a time-out: rank 3 of 4", "of waiting for rank 2"])?;
    holds(&job.ranks[2].log(), &["dump on a time-out: rank 2 of 4", "1 collectives so far"])
}

pub(super) fn a_slow_rank_gets_ever_fewer_warnings_and_no_error(fabric: Fabric) -> Result<()> {
    let job = Job::new(fabric, 2, &[("FERRULE_STALL_WARNING", "0.5"), ("NCCL_TIMEOUT", "1000")])?;
    let (waiter, slow) = (job.name(fabric, 0)?, job.name(fabric, 1)?);
    job.ranks[0].tell("allreduce 9")?;
    let pattern = regex_lite::Regex::new(r"has waited (\d+) s for rank 1 .* in AllReduce")?;
    let seconds = eventually(|| {
        let log = job.ranks[0].log();
        let seconds: Vec<u32> =
            pattern.captures_iter(&log).flat_map(|each| each[1].parse()).collect();
        ensure!(seconds.last() >= Some(&4), "{log}");
        Ok(seconds)
    })?;
    // At 0.5, 1, 2 and 4 s; at even intervals there would be eight.
    ensure!((2..=4).contains(&seconds.len()), "warnings came after {seconds:?} s");
    holds(&job.ranks[0].log(), &[&waiter, &slow, "rank 1 is late: it has made no call"])?;
    job.ranks[1].must("allreduce 9")?;
    job.ranks[0].answer()?.ok()?;
    job.all("work 5")
}

pub(super) fn abort_needs_no_peer_and_leaves_nothing(fabric: Fabric) -> Result<()> {
    let job = Job::start(fabric, 2, &[])?;
    let [rank, peer] = [&job.ranks[0], &job.ranks[1]];
    let before = rank.settle()?;
    for is_connected in [false, true] {
        job.init()?;
        if is_connected {
            job.all("work 5")?;
        }
        peer.freeze()?;
        rank.tell("& allreduce 200000")?;
        rank.await_stall()?;
        rank.must("abort")?;
        ensure!(rank.answer_aside()?.code != 0, "the aborted call succeeded");
        rank.must("drain")?;
        rank.holds_only(&before)?;
        peer.signal(libc::SIGCONT);
        // The first may have all that it needs.
        peer.ask("allreduce 200000")?;
        peer.ask("allreduce 200000")?.is(code::REMOTE, &[&job.name(fabric, 0)?])?;
        peer.must("abort")?;
    }
    Ok(())
}

pub(super) fn revoke_and_abort_end_a_split_or_an_init(fabric: Fabric) -> Result<()> {
    let job = Job::start(fabric, 2, &[])?;
    let rank = &job.ranks[1];
    let before = rank.settle()?;
    job.init()?;
    // The second split starts on a communicator that has been revoked already.
    for (stop, word) in [("revoke", "revoked"), ("revoke", "revoked"), ("abort", "aborted")] {
        rank.tell("& split")?;
        eventually(|| rank.status()?["joining"].get(0).map(drop).context("no split has begun"))?;
        rank.must(stop)?;
        rank.answer_aside()?.is(code::USAGE, &[word])?;
    }
    rank.ask(&format!("start-{}", job.invitations(0)?[1]))?.is(code::IN_PROGRESS, &[])?;
    rank.await_joining()?;
    job.ranks[0].freeze()?;
    rank.must("abort")?;
    rank.holds_only(&before)
}
