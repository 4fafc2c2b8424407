//! Seeing inside a job: dumps, `ferrule status`, the log and the trace.

use super::job::{Fabric, Job, ask_each, code, eventually, holds};
use crate::harness::{Missing, dist, run, tool};
use anyhow::{Context, Result, ensure};
use ferrule_testbed::Layout;
use regex_lite::Regex;
use serde_json::{Value, json};
use std::fs;
use std::os::unix::process::CommandExt;

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

pub(super) fn a_dump_has_the_last_256_calls(fabric: Fabric) -> Result<()> {
    let job = Job::start(fabric, 2, &[("FERRULE_DUMP_SIGNAL", "sigusr1")])?;
    let rank = &job.ranks[0];
    rank.must(&format!("catch {}", libc::SIGUSR1))?;
    job.init()?;
    // The repeats take the host's short way.
    for count in (1..=250).chain([251; 20]) {
        job.all(&format!("allreduce {count}"))?;
    }
    rank.tell("recv 5 1")?;
    let before = eventually(|| {
        let before = rank.log().len();
        rank.signal(libc::SIGUSR1);
        eventually(|| holds(&rank.log()[before..], &["dump on", "as call 250 to 269: "]))?;
        let words = ["sends and receives: ", "s of waiting for rank 1 in SendRecv(20 bytes)"];
        holds(&rank.log()[before..], &words).map(|()| before)
    })?;
    // The file may have been read while the dump was being written.
    let dump = eventually(|| {
        let dump = rank.log().split_off(before);
        holds(&dump, &["Recv(20 bytes, from rank 1) as call 0"]).map(|()| dump)
    })?;
    holds(
        &dump,
        &[
            "FERRULE_DUMP_SIGNAL: rank 0 of 2",
            "channel 0 with rank 1: ",
            "270 collectives so far; the last 256 calls",
            "AllReduce(16 x int32, sum) as call 15: sendbuff 0x",
            "AllReduce(251 x int32, sum) as call 250 to 269: ",
        ],
    )?;
    ensure!(!dump.contains("(15 x int32"), "{dump}");
    job.ranks[1].must("send 5 0")?;
    rank.answer()?.ok()?;
    ensure!(rank.must("signals")? != "0", "the application's own handler was not called");

    job.ranks[1].must("dump")?;
    holds(&job.ranks[1].log(), &["dump on request: rank 1 of 2", "Send(20 bytes, to rank 0)"])?;
    job.all("destroy")?;
    rank.ask("dump")?.is(4, &["destroyed"])
}

pub(super) fn status_shows_who_lags_and_the_traffic(fabric: Fabric) -> Result<()> {
    let job = Job::new(fabric, 3, &[("NCCL_ALGO", "Ring"), ("NCCL_DEBUG", "INFO")])?;
    job.all("allgather 30000")?;
    ask_each(job.ranks.iter().zip(["send 1000 2", "status", "recv 1000 0"]))?;
    job.all_but(1).iter().try_for_each(|rank| rank.tell("allreduce 9"))?;
    // The other processes are not named, so they are asked as those on other hosts are.
    let status = eventually(|| {
        let status = job.ranks[0].status()?["communicators"][0].take();
        let states: Vec<_> =
            list(&status["ranks"]).map(|rank| rank["state"] == "waiting").collect();
        ensure!(
            states == [true, false, true]
                && status["ranks"][2]["waits"][0]["seconds"].as_f64() > Some(0.2),
            "{status}"
        );
        Ok(status)
    })?;
    let ranks = &status["ranks"];
    ensure!(status["lagging"] == json!([1]) && status["silent"] == json!([]), "{status}");
    ensure!(
        list(ranks).map(|rank| &rank["collectives"]).eq(&[json!(2), json!(1), json!(2)]),
        "{status}"
    );
    ensure!(ranks[2]["waits"][0]["call"] == "AllReduce(9 x int32, sum) as call 1", "{status}");
    ensure!(ranks[2]["process"]["pid"] == job.ranks[2].pid(), "{status}");
    let total = |rank: usize, field: &str, is_transfer: bool| -> f64 {
        let chosen = list(&ranks[rank]["connections"])
            .filter(|each| each["channel"].is_null() == is_transfer);
        chosen.filter_map(|each| each[field].as_f64()).sum()
    };
    let collective = [total(1, "bytes_sent", false), total(1, "bytes_received", false)];
    let transfer = [total(0, "bytes_sent", true), total(2, "bytes_received", true)];
    ensure!(collective == [240_000.0; 2] && transfer == [4000.0; 2], "{status}");
    ensure!(total(2, "stalled_seconds", false) >= 0.2, "{status}");
    let memory = &ranks[0]["memory"];
    ensure!(
        memory["resident_bytes"] != 0 && (memory["gpu_bytes"] != 0) == fabric.is_gpu(),
        "{memory}"
    );

    let text = run(&mut job.ranks[2].status_command(&[])?)?;
    let lags = format!("R{} lags by 1 collective", &job.name(fabric, 1)?[1..]);
    holds(
        &text,
        &[&lags, "AllReduce(9 x int32, sum) as call 1: ", "AllGather(120000 bytes) as call 0"],
    )?;
    job.ranks[1].must("allreduce 9")?;
    job.all_but(1).iter().try_for_each(|rank| rank.answer()?.ok().map(drop))?;

    // This fabric is what it claims to be.
    let way =
        if fabric == Fabric::HostP2p { "shm" } else { &fabric.name()[fabric.name().len() - 3..] };
    holds(&job.ranks[0].log(), &[&format!("via {}", way.to_uppercase())])
}

pub(super) fn status_shows_an_init_and_a_frozen_rank(fabric: Fabric) -> Result<()> {
    let job = Job::start(fabric, 2, &[])?;
    let ([rank, peer], invitations) = ([&job.ranks[0], &job.ranks[1]], job.invitations(0)?);
    let refusal = rank.status_command(&[])?.output()?;
    ensure!(refusal.status.code() == Some(2), "{refusal:?}");
    holds(&String::from_utf8(refusal.stderr)?, &["has no communicator"])?;

    rank.tell(&invitations[0])?;
    ensure!(rank.await_joining()?["waits_for"] == "rank 1 to join");
    holds(&run(&mut rank.status_command(&[])?)?, &["is in init, and waits for rank 1 to join"])?;
    peer.must(&invitations[1])?;
    rank.answer()?.ok()?;

    peer.freeze()?;
    let text = run(&mut rank.status_command(&["--pid", &peer.pid().to_string()])?)?;
    let frozen = format!("R{} does not answer", &job.name(fabric, 1)?[1..]);
    holds(
        &text,
        &[&frozen, "silent", &format!("pid {} did not answer: it is frozen", peer.pid())],
    )?;
    let json = run(&mut peer.status_command(&["--json"])?)?;
    ensure!(serde_json::from_str::<Value>(&json)?["unanswered"][0]["pid"] == peer.pid(), "{json}");
    peer.signal(libc::SIGKILL);
    eventually(|| holds(&run(&mut rank.status_command(&[])?)?, &["gone"]))
}

pub(super) fn status_finds_a_job_by_itself_and_reaches_other_hosts(fabric: Fabric) -> Result<()> {
    let cluster = Layout::hosts(2).start().map_err(|_| Missing("needs network namespaces"))?;
    let ferrule = dist("bin/ferrule")?;
    let status = || run(cluster.host(0).command("timeout").arg("120").arg(&ferrule).arg("status"));
    holds(&status()?, &["None of your processes"])?;

    let hosts = [0, 0, 1].map(|host| cluster.host(host));
    let launchers = hosts.map(|host| move |program| host.command(program));
    let job = Job::launch(fabric, launchers, &[("NCCL_SOCKET_IFNAME", "eth0")])?;
    job.init()?;
    job.all("work 5")?;
    job.all_but(2).iter().try_for_each(|rank| rank.tell("allreduce 9"))?;
    let lags = format!("Rank 2 (host host1, pid {}) lags by 1 collective", job.ranks[2].pid());
    eventually(|| holds(&status()?, &["3 ranks", &lags]))
}

pub(super) fn status_is_for_the_same_user_only(fabric: Fabric) -> Result<()> {
    // SAFETY: it only reads this process's user.
    if unsafe { libc::geteuid() } != 0 {
        return Err(Missing("needs root, to act as another user").into());
    }
    let job = Job::new(fabric, 1, &[])?;
    let prefix = format!("@ferrule-status-0-{}-", job.ranks[0].pid());
    let table = String::from_utf8_lossy(&fs::read("/proc/net/unix")?).into_owned();
    let name =
        table.split_whitespace().find(|word| word.starts_with(&prefix)).context("no socket")?;
    // A whole query, sent by a program that does not check who listens. It gives the reply's length.
    let client = r#"use Socket; $SIG{PIPE} = "IGNORE"; socket(S, AF_UNIX, SOCK_STREAM, 0);
        connect(S, pack_sockaddr_un("\0" . shift)) or die $!; syswrite(S, "\1\0\0"); shutdown(S, 1);
        print 0 + sysread(S, $reply, 4096)"#;
    let reply_length =
        |user| run(tool("perl").args(["-e", client, &name[1..]]).current_dir("/").uid(user));
    ensure!(reply_length(0)?.parse::<u32>()? > 20, "the job's own user got no report");
    ensure!(reply_length(65534)? == "0", "another user got a reply");
    job.all("work 1")
}

pub(super) fn the_log_has_nccls_format_and_each_call(fabric: Fabric) -> Result<()> {
    let log_of = |level, subsystems| {
        let file = ("NCCL_DEBUG_FILE", "{}/%h.%p.txt");
        let job =
            Job::new(fabric, 2, &[("NCCL_DEBUG", level), ("NCCL_DEBUG_SUBSYS", subsystems), file])?;
        (0..17).try_for_each(|_| job.all("allreduce 9 max"))?;
        ask_each(job.ranks.iter().zip(["send 3 1", "recv 3 0"]))?;
        job.ranks[1].ask("send 3 7")?.is(4, &[])?;
        let host = fs::read_to_string("/proc/sys/kernel/hostname")?;
        let (host, pid) = (host.trim().split('.').next().unwrap_or_default(), job.ranks[1].pid());
        let log = fs::read_to_string(job.folder.join(format!("{host}.{pid}.txt")))?;
        let (host, device) = (regex_lite::escape(host), u8::from(fabric.is_gpu()));
        let form =
            Regex::new(&format!(r"^{host}:{pid}:\d+ \[\d\] (NCCL INFO|\S+:\d+ NCCL WARN) \S"))?;
        ensure!(log.lines().all(|line| form.is_match(line)), "{log}");
        holds(
            &log,
            &[&format!("[{device}] call.rs:"), "NCCL WARN Send: peer 7", "NCCL version 2.32"],
        )?;
        ensure!(
            job.ranks[1].log().lines().count() == 1,
            "only the error belongs on standard error"
        );
        Ok(log)
    };
    let call = Regex::new(concat!(
        r"AllReduce: opCount 10 sendbuff 0x\w+ recvbuff 0x\w+ count 9 datatype 2 op 2 root 0 ",
        r"comm 0x\w+ \[nranks=2\] stream 0x\w+ Algo \w+ proto \w+"
    ))?;
    for (level, subsystems, shows) in [
        ("VERSION", "", (false, false)),
        ("WARN", "ALL", (false, false)),
        ("INFO", "", (true, false)),
        ("INFO", "COLL", (false, true)),
        ("TRACE", "", (true, true)),
        ("TRACE", "^COLL", (true, false)),
    ] {
        let log = log_of(level, subsystems).with_context(|| format!("at {level}"))?;
        let has_calls = call.is_match(&log) && log.contains("Recv: opCount 0 ");
        ensure!(
            (log.contains("Init COMPLETE"), has_calls) == shows,
            "at {level} {subsystems}: {log}"
        );
    }
    Ok(())
}

pub(super) fn processes_share_one_trace(fabric: Fabric) -> Result<()> {
    let job =
        Job::start(fabric, 2, &[("FERRULE_TRACE", "{}/trace.json"), ("NCCL_HOSTID", r#"a"b\c"#)])?;
    let path = job.folder.join("trace.json");
    fs::write(&path, "an earlier run's trace".repeat(1000))?;
    job.init()?;
    (0..20).try_for_each(|_| job.all("allreduce 9"))?;
    // A GPU's wait shows for a moment after its end, and would pass for the next.
    let await_calm = || {
        eventually(|| {
            let status = job.ranks[0].status()?;
            let mut ranks = list(&status["communicators"][0]["ranks"]);
            ensure!(ranks.all(|rank| list(&rank["waits"]).count() == 0), "{status}");
            Ok(())
        })
    };
    await_calm()?;
    job.ranks[0].tell("& recv 3 1")?;
    job.ranks[0].await_stall()?;
    job.ranks[1].must("send 3 0")?;
    job.ranks[0].answer_aside()?.ok()?;
    await_calm()?;
    // This wait never ends well.
    job.ranks[1].tell("& allreduce 2")?;
    job.ranks[1].await_stall()?;
    job.ranks[0].ask("allreduce 1")?;
    job.ranks[1].answer_aside()?;
    job.ranks.iter().try_for_each(|rank| rank.ask("await-error").map(drop))?;
    job.all("abort")?;

    let trace: Value = serde_json::from_str(&fs::read_to_string(path)?)?;
    let named = |name: &'static str| list(&trace).filter(move |event| event["name"] == name);
    let processes: Vec<_> = named("process_name").flat_map(|event| event["pid"].as_u64()).collect();
    ensure!(processes.len() == 2 && named("thread_name").count() == 6, "{trace}");
    // Each numbers its rows on from there, three for each communicator.
    ensure!(processes[0].abs_diff(processes[1]) > 3000, "{trace}");
    for (number, rank) in job.ranks.iter().enumerate() {
        let name = format!(r#"rank {number} (host a"b\c, pid {})"#, rank.pid());
        ensure!(
            named("process_name").any(|event| event["args"]["name"] == name),
            "{name}: {trace}"
        );
    }
    let sums: Vec<_> = named("AllReduce").filter(|event| event["args"]["bytes"] == 36).collect();
    ensure!(
        sums.len() == 40
            && sums.iter().all(|sum| sum["ph"] == "X" && sum["dur"].as_f64() > Some(0.0)),
        "{trace}"
    );
    let own: Vec<_> = sums.iter().filter(|sum| sum["pid"] == sums[0]["pid"]).collect();
    ensure!(own.iter().zip(0..).all(|(sum, number)| sum["args"]["number"] == number), "{trace}");
    ensure!(own.is_sorted_by(|a, b| a["ts"].as_f64() < b["ts"].as_f64()), "{trace}");
    ensure!(named("Send").count() == 1 && named("Recv").count() == 1, "{trace}");
    for (name, call) in [("waiting for rank 1", "SendRecv"), ("waiting for rank 0", "(2 x")] {
        ensure!(named(name).any(|wait| wait["args"]["call"].to_string().contains(call)), "{trace}");
    }
    // Perfetto drops a span that straddles the end of another in its row.
    let nanoseconds = |time: &Value| (time.as_f64().unwrap_or(0.0) * 1e3).round();
    let spans = Vec::from_iter(list(&trace).filter(|event| event["ph"] == "X").map(|span| {
        let start = nanoseconds(&span["ts"]);
        (&span["tid"], start, start + nanoseconds(&span["dur"]))
    }));
    for (row, start, end) in &spans {
        let straddles =
            |it: &(_, _, _)| it.0 == *row && *start < it.1 && it.1 < *end && *end < it.2;
        ensure!(!spans.iter().any(straddles), "{trace}");
    }
    let failure = named("failure").next().context("no failure is marked")?;
    holds(failure["args"]["error"].as_str().unwrap_or_default(), &["disagree", r#"host a"b\c"#])
}

pub(super) fn bad_settings_for_looking_inside_are_refused(fabric: Fabric) -> Result<()> {
    let job = Job::start(fabric, 2, &[])?;
    let init = format!("init {} 0 1", job.ranks[0].must("id")?);
    let rank = &job.ranks[1];
    for signal in ["KILL", "SIGSEGV", "15", "0", "RTMIN+99", "soon"] {
        rank.must(&format!("setenv FERRULE_DUMP_SIGNAL {signal}"))?;
        rank.ask(&init)?.is(code::USAGE, &[&format!("FERRULE_DUMP_SIGNAL={signal}"), "USR1"])?;
    }
    rank.must("setenv FERRULE_DUMP_SIGNAL RTMIN+2")?;
    rank.must("setenv FERRULE_TRACE /nonexistent/trace.json")?;
    rank.ask(&init)?
        .is(code::SYSTEM, &["FERRULE_TRACE=/nonexistent/trace.json", "No such file"])?;
    rank.must("setenv FERRULE_TRACE")?;
    rank.settle().map(drop)
}
