//! Start-up under launchers, on several hosts and in containers, with `ferrule bench` as the job.

use crate::{Ended, eventually, ferrule, finish, folder, run};
use ferrule_testbed::{Cluster, Host, Layout};
use serde_json::Value;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::{Child, Command, Stdio};

const FERRULE: &str = env!("CARGO_BIN_EXE_ferrule");
const BENCH: &str = "bench -b 1K -e 1K -n 1 -w 0 --json";

/// A shell script in `host`, with `$FERRULE`, and with no settings of the user's.
pub(crate) fn script(host: &Host, script: &str) -> Command {
    let mut command = host.command("sh");
    command.args(["-ec", script]).env_clear().env("HOME", "/nonexistent");
    command
        .env("PATH", std::env::var("PATH").unwrap() + ":/usr/sbin:/sbin")
        .env("FERRULE", FERRULE);
    command.env("FERRULE_DEVICE", "host").env("NCCL_DEBUG", "INFO");
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// Starts `ferrule ARGUMENTS` as torchrun would. `before` holds settings, or a command to run it in.
pub(crate) fn start(
    host: &Host,
    (rank, size): (usize, usize),
    before: &str,
    arguments: &str,
) -> Child {
    let mut command = script(host, &format!("exec env {before} \"$FERRULE\" {arguments}"));
    command.env("RANK", rank.to_string()).env("WORLD_SIZE", size.to_string());
    command.env("MASTER_ADDR", "10.77.0.1").env("MASTER_PORT", "29500").spawn().unwrap()
}

/// A rank on each host.
pub(crate) fn everywhere(cluster: &Cluster, before: &str, arguments: &str) -> Vec<Ended> {
    let hosts = cluster.hosts().iter().enumerate();
    finish_all(
        hosts.map(|(rank, host)| start(host, (rank, cluster.hosts().len()), before, arguments)),
    )
}

pub(crate) fn finish_all(children: impl IntoIterator<Item = Child>) -> Vec<Ended> {
    let waits =
        Vec::from_iter(children.into_iter().map(|child| std::thread::spawn(|| finish(child))));
    waits.into_iter().map(|wait| wait.join().unwrap()).collect()
}

/// The report and the log of a job that has succeeded, of which only the first process printed.
#[track_caller]
pub(crate) fn success(mut ended: Vec<Ended>) -> (Value, String) {
    let log: String = ended.iter().map(|each| each.stderr.as_str()).collect();
    assert!(ended.iter().all(|each| each.status == Some(0)), "{log}");
    assert!(ended[1..].iter().all(|each| each.stdout.is_empty()), "{ended:?}");
    (ended.remove(0).json(), log)
}

#[test]
fn container_bridges_and_differing_interface_names_need_no_setting() {
    let Some(cluster) = Layout::hosts(3).start_or_skip() else { return };
    for (host, (number, name)) in
        cluster.hosts().iter().zip((1..).zip(["veth7", "enp3s0", "br-uplink"]))
    {
        // One bridge has the same address everywhere; one leads nowhere.
        let script = format!(
            "ip link set eth0 down
             ip link set eth0 name {name}
             ip link add docker0 up type veth peer name inner0
             ip link add br-1a2b up type veth peer name inner1
             ip address add 172.17.0.1/16 dev docker0
             ip address add 172.18.0.{number}/16 dev br-1a2b
             for link in inner0 inner1 {name}; do ip link set $link up; done"
        );
        host.shell(&script).unwrap();
        assert!(eventually(|| !host
            .shell("ip -brief link | grep -v '^ifb'")
            .unwrap()
            .contains("NO-CARRIER")));
    }
    let (report, log) = success(everywhere(&cluster, "", BENCH));
    assert!(report["hosts"] == 3 && report["wrong"] == 0, "{report}");
    assert!(log.contains("172.18.0.2:") && log.contains("10.77.0.2:"), "{log}");
}

#[test]
fn comm_id_takes_ipv4_ipv6_or_a_name_and_rank_0_may_be_late() {
    let Some(cluster) = Layout::hosts(2).start_or_skip() else { return };
    let ipv6 = [0, 1].map(|host| cluster.host(host).nic(0).add_ipv6().unwrap());
    // As on Debian, the name stands for loopback on the host itself.
    for (host, address) in cluster.hosts().iter().zip(["127.0.1.1", "10.77.0.1"]) {
        host.shell(&format!(
            "echo {address} head > /dev/shm/hosts; mount --bind /dev/shm/hosts /etc/hosts"
        ))
        .unwrap();
    }
    for (place, more) in [
        ("10.77.0.1", ""),
        (&*format!("[{}]", ipv6[0]), "NCCL_SOCKET_FAMILY=AF_INET6"),
        ("head", ""),
    ] {
        let settings = format!("MASTER_ADDR= NCCL_COMM_ID={place}:7000 FERRULE_SECRET=s {more}");
        let before = cluster.host(0).shell("cat /proc/net/snmp | grep ^Tcp").unwrap();
        let early = start(cluster.host(1), (1, 2), &settings, BENCH);
        assert!(eventually(
            || cluster.host(0).shell("cat /proc/net/snmp | grep ^Tcp").unwrap() != before
        ));
        let (report, _) =
            success(finish_all([start(cluster.host(0), (0, 2), &settings, BENCH), early]));
        assert_eq!(report["ranks"][1]["host"], "host1");
    }
}

#[test]
fn a_wrong_secret_is_turned_away_and_every_port_is_in_the_range() {
    let Some(cluster) = Layout::hosts(2).start_or_skip() else { return };
    let rank = |rank, secret: &str| {
        let settings = format!("FERRULE_PORT_RANGE=7000-7009 FERRULE_SECRET={secret}");
        start(cluster.host(rank), (rank, 2), &settings, BENCH)
    };
    let root = rank(0, "sesame");
    let impostor = finish(rank(1, "barley"));
    assert!(
        impostor.status == Some(1) && impostor.stderr.contains("FERRULE_SECRET"),
        "{impostor:?}"
    );
    let listening = cluster.host(0).shell("ss -Hltn").unwrap();
    assert!(
        listening.lines().count() == 2 && listening.matches("10.77.0.1:700").count() == 2,
        "{listening}"
    );
    let (_, log) = success(finish_all([root, rank(1, "sesame")]));
    assert!(log.contains("listening on 10.77.0.2:700") && !log.contains("sesame"), "{log}");
}

#[test]
fn init_that_cannot_finish_lists_the_ranks_that_never_came() {
    let Some(cluster) = Layout::hosts(2).start_or_skip() else { return };
    let come = Vec::from_iter((0..20).filter(|rank| !matches!(rank, 3 | 14..)));
    let log = folder("never-came").join("log");
    let settings = format!("FERRULE_STALL_WARNING=0.2 sh -c 'exec \"$@\" 2>>{}' sh", log.display());
    let mut ranks = Vec::from_iter(
        come.iter()
            .map(|&rank| start(cluster.host(rank % 2), (rank, 20), &settings, "bench --json")),
    );
    let said = || fs::read_to_string(&log).unwrap_or_default();
    assert!(eventually(|| said().contains("ranks 3, 14-19 to join")), "{}", said());
    // Rank 0 is the root. Beyond what a leaf has, it keeps its children and the port it is found at.
    let held = |rank: &Child| fs::read_dir(format!("/proc/{}/fd", rank.id())).unwrap().count();
    assert!(eventually(|| ranks.iter().all(|other| held(&ranks[0]) <= held(other) + 8)));

    let mut victim = ranks.remove(5);
    victim.kill().unwrap();
    victim.wait().unwrap();
    assert!(finish_all(ranks).iter().all(|rank| rank.status == Some(1)));
    let words = format!("rank 6 (host host0, pid {}) was lost", victim.id());
    let said = said();
    let told = said.lines().filter(|line| line.starts_with("ferrule:") && line.contains(&words));
    assert_eq!(
        told.filter(|line| line.contains("3, 14-19 had not come")).count(),
        come.len() - 1,
        "{said}"
    );
}

#[test]
fn containers_of_one_host_use_shared_memory_wherever_it_can_be_proved() {
    let Some(cluster) = Layout::hosts(2).start_or_skip() else { return };
    let (near, far, shared) = (cluster.host(0), cluster.host(1), folder("sockets"));
    let inside =
        |flags: &str, setup: &str| format!("unshare {flags} sh -ec '{setup}; exec \"$@\"' sh");
    let own_folder = format!(
        "FERRULE_SOCKET_DIR=/dev/shm/s {}",
        inside(
            "--mount",
            &format!("mkdir -p /dev/shm/s; mount --bind {} /dev/shm/s", shared.display())
        )
    );
    let one_name = inside("--uts", "hostname twin");
    // Another host's network, with one host name and one /dev/shm.
    let one_shm = inside(
        "--uts --mount",
        &format!("hostname twin; mount --bind {} /dev/shm", shared.display()),
    );
    for (case, second, before, transport) in [
        (
            "a small /dev/shm",
            near,
            inside("--mount", "mount -t tmpfs -o size=64k shm /dev/shm"),
            "SHM",
        ),
        ("no /dev/shm", near, inside("--mount", "mount -t tmpfs dev /dev; touch /dev/null"), "SHM"),
        ("own IPC and PIDs", near, inside("--ipc --pid --fork --mount-proc", ":"), "SHM"),
        ("own networks", far, one_shm, "SHM"),
        ("own networks and names", far, own_folder, "SHM"),
        ("nothing in common but the name", far, one_name.clone(), "NET"),
    ] {
        let ranks = [near, second].into_iter().zip(0..).map(|(host, rank)| {
            start(host, (rank, 2), &before, "bench -b 1M -e 1M -n 1 -w 0 --json")
        });
        let (report, log) = success(finish_all(ranks));
        assert!(report["hosts"] == 1 && log.contains(&format!("via {transport}")), "{case}: {log}");
        assert_eq!(log.contains("will use the network"), transport == "NET", "{case}: {log}");
    }
    // Only a crash may leave a socket, and the next one to be made clears it away.
    assert!(
        fs::read_dir(&shared).unwrap().count() == 0,
        "{:?}",
        Vec::from_iter(fs::read_dir(&shared).unwrap())
    );

    far.hide_the_shared_kernel().unwrap();
    let (report, log) = success(everywhere(&cluster, &one_name, BENCH));
    assert!(report["hosts"] == 2 && !log.contains("will use the network"), "{log}");
}

/// As the testbed does: says why it skips, and fails in CI.
fn has_open_mpi() -> bool {
    let version = Command::new("mpirun").arg("--version").output();
    let is_there =
        version.is_ok_and(|version| String::from_utf8_lossy(&version.stdout).contains("Open"));
    assert!(is_there || std::env::var_os("CI").is_none_or(|ci| ci.is_empty()), "needs Open MPI");
    if !is_there {
        std::io::Write::write_all(&mut std::io::stderr(), b"skipped: needs Open MPI's mpirun\n")
            .unwrap();
    }
    is_there
}

#[test]
fn mpirun_starts_it_on_one_host_and_on_two() {
    let Some(cluster) = Layout::hosts(2).start_or_skip().filter(|_| has_open_mpi()) else { return };
    let mpirun = |arguments: &str| {
        let line = format!("mpirun --allow-run-as-root --oversubscribe --bind-to none {arguments}");
        run(script(cluster.host(0), &line).env("HOME", folder("mpirun")).env_remove("NCCL_DEBUG"))
    };
    let report = mpirun(&format!("-n 3 $FERRULE {BENCH}")).json();
    assert!(
        report["hosts"] == 1 && report["ranks"][2]["rank"] == 2 && report["wrong"] == 0,
        "{report}"
    );

    let ssh = folder("ssh").join("to-host1");
    fs::write(
        &ssh,
        format!("#!/bin/sh\nshift\nexec '{}' sh -c \"$*\"\n", cluster.host(1).prefix().join("' '")),
    )
    .unwrap();
    fs::set_permissions(&ssh, fs::Permissions::from_mode(0o755)).unwrap();
    let hosts = format!("--mca plm_rsh_agent {} --host 10.77.0.1,10.77.0.2 -n 2", ssh.display());
    let lost = mpirun(&format!("{hosts} $FERRULE {BENCH}"));
    assert!(lost.status == Some(2) && lost.stderr.contains("NCCL_COMM_ID=HOST:PORT"), "{lost:?}");
    let report =
        mpirun(&format!("{hosts} -x NCCL_COMM_ID=10.77.0.1:7000 $FERRULE {BENCH} -g 2")).json();
    assert_eq!(
        [0, 1, 2, 3].map(|rank| &report["ranks"][rank]["host"]),
        ["host0", "host0", "host1", "host1"]
    );
}

#[test]
fn pairs_names_the_throttled_host() {
    let Some(cluster) = Layout::hosts(4).start_or_skip() else { return };
    // So slow that a busy machine cannot make another host slower.
    cluster.host(2).nic(0).set_rate(Some(8)).unwrap();
    let ended = everywhere(&cluster, "NCCL_DEBUG=", "bench --pairs -e 256K -n 1 --json");
    assert!(ended[0].status == Some(1) && ended[0].stderr.contains("ferrule: slow: "), "{ended:?}");
    let report: Value = serde_json::from_str(&ended[0].stdout).unwrap();
    let slow = &report["hosts"][2];
    assert!(
        slow["name"] == "host2" && slow["slow"] == true && ended[0].stderr.contains("host2"),
        "{report}"
    );
    assert_eq!(report["links"].as_array().unwrap().len(), 12);
    // The shaper lets a burst of half the size through.
    assert!(["sends", "receives"].iter().all(|way| slow[way].as_f64() < Some(0.0025)), "{report}");

    let alone = run(&mut ferrule("bench --pairs -e 1K"));
    assert!(alone.status == Some(2) && alone.stderr.contains("two or more"), "{alone:?}");
}

#[test]
fn the_bound_between_hosts_is_the_nics_speed() {
    let Some(cluster) = Layout::hosts(3).nics(2).start_or_skip() else { return };
    let (report, _) = success(everywhere(&cluster, "FERRULE_NET_SPEED=1000", BENCH));
    let (bound, busbw) =
        (&report["bounds"][0], report["results"][0]["out_of_place"]["busbw"].as_f64().unwrap());
    let figure = |name| bound[name].as_f64().unwrap();
    assert!(bound["limit"] == "network" && (figure("busbw") - 0.25).abs() < 1e-9, "{bound}");
    assert!((figure("share") - busbw / 0.25).abs() < 1e-9, "{bound}");
}

/// The NIC that fails carries the control plane too. It is slowed, so that the job is still running.
fn outlives_its_first_nic(settings: &str) {
    let Some(cluster) = Layout::hosts(2).nics(2).start_or_skip() else { return };
    let nic = cluster.host(1).nic(0);
    nic.set_rate(Some(2)).unwrap();
    let settings = format!("{settings} FERRULE_NET_TIMEOUT=2 NCCL_BUFFSIZE=65536");
    let arguments = "bench -b 256K -e 256K -n 1 -w 0 -c 4 --json";
    let ranks = [0, 1].map(|rank| start(cluster.host(rank), (rank, 2), &settings, arguments));
    let is_under_way = eventually(|| nic.traffic().unwrap().1 > 100_000);
    nic.cut().unwrap();
    let (report, log) = success(finish_all(ranks));
    assert!(is_under_way && report["wrong"] == 0, "{report}");
    let is_news = |line: &&str| line.contains("WARN") && line.contains("resumed on");
    // The command has a link of its own beside its rank's, so two processes may warn, once each.
    let mut warned = std::collections::HashSet::new();
    for warning in log.lines().filter(is_news) {
        let is_first = warned.insert(warning.split(':').nth(1));
        assert!(is_first && warning.ends_with("resumed on eth1"), "{log}");
    }
    assert!(!warned.is_empty(), "{log}");
}

/// No packet says that the host has gone. Its link is slowed, so that the job is still running.
fn names_a_host_that_is_cut_off(settings: &str) {
    let Some(cluster) = Layout::hosts(3).start_or_skip() else { return };
    let nic = cluster.host(2).nic(0);
    nic.set_rate(Some(2)).unwrap();
    let settings = format!("{settings} FERRULE_PEER_TIMEOUT=8 NCCL_BUFFSIZE=65536");
    let arguments = "bench -b 256K -e 256K -n 1000 -w 0";
    let ranks = [0, 1, 2].map(|rank| start(cluster.host(rank), (rank, 3), &settings, arguments));
    let is_under_way = eventually(|| nic.traffic().unwrap().1 > 100_000);
    cluster.host(2).cut_off().unwrap();
    let ended = finish_all(ranks);
    assert!(is_under_way && ended.iter().all(|each| each.status == Some(1)), "{ended:?}");
    for survivor in &ended[..2] {
        let is_named = |line: &str| line.contains("host host2") && line.contains("cut off");
        assert!(survivor.stderr.lines().any(is_named), "{}", survivor.stderr);
    }
}

fn on_a_gpu() -> String {
    let [(name, folder)] = &ferrule_cuda_sim::environment().unwrap()[..] else { unreachable!() };
    format!("'{name}={}' FERRULE_DEVICE=cuda FERRULE_SIM_GPUS=1", folder.display())
}

#[test]
fn host_ranks_name_a_host_that_is_cut_off() {
    names_a_host_that_is_cut_off("");
}

#[test]
fn gpu_ranks_name_a_host_that_is_cut_off() {
    names_a_host_that_is_cut_off(&on_a_gpu());
}

#[test]
fn host_ranks_outlive_their_first_nic() {
    outlives_its_first_nic("");
}

#[test]
fn gpu_ranks_outlive_their_first_nic() {
    outlives_its_first_nic(&on_a_gpu());
}
