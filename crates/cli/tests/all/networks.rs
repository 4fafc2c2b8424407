//! What crosses each NIC of a cluster, and `ferrule aggregator`.

use crate::launched::{everywhere, finish_all, script, start, success};
use crate::{eventually, ferrule, finish, run};
use ferrule_testbed::{Host, Layout};
use std::io::{BufRead, BufReader};
use std::process::Child;

const BENCH: &str = "bench -g 2 -b 4M -e 4M -n 1 -w 0 --json";

/// The MiB that each of the host's NICs has received.
fn received(host: &Host) -> Vec<f64> {
    host.nics().map(|nic| nic.traffic().unwrap().1 as f64 / f64::from(1 << 20)).collect()
}

#[test]
fn a_large_all_reduce_takes_all_nics_alike_unless_they_may_not_cross() {
    let Some(cluster) = Layout::hosts(2).nics(2).start_or_skip() else { return };
    let mut before = vec![0.0; 2];
    let mut shares = |settings: [&str; 2]| {
        let rank = |rank: usize| start(cluster.host(rank), (rank, 2), settings[rank], BENCH);
        success(finish_all([0, 1].map(rank)));
        let now = received(cluster.host(0));
        let [first, second] = [0, 1].map(|nic| now[nic] - before[nic]);
        before = now;
        assert!(first + second > 4.0, "{settings:?}: {first} and {second} MiB");
        second / (first + second)
    };
    for algorithm in ["Auto", "Ring", "Tree"].map(|name| format!("NCCL_ALGO={name}")) {
        let share = shares([&algorithm; 2]);
        assert!((0.45..0.55).contains(&share), "{algorithm}: {share}");
    }
    assert!(shares(["", "NCCL_SOCKET_IFNAME=eth0"]) > 0.45);
    assert!(shares(["NCCL_CROSS_NIC=0", "NCCL_SOCKET_IFNAME=eth0"]) < 0.01);
}

/// An aggregator in `host`, and the settings that lead to it.
fn aggregator(host: &Host) -> (Child, String) {
    let line = "FERRULE_AGGREGATOR_SECRET=sesame exec \"$FERRULE\" aggregator";
    let mut server = script(host, line).spawn().unwrap();
    let printed = BufReader::new(server.stdout.take().unwrap()).lines().next();
    assert_eq!(printed.unwrap().unwrap(), "listening at 0.0.0.0:7471");
    let plugin = std::env::current_exe().unwrap().with_file_name("libnccl_net_sharp.so");
    let (plugin, address) = (plugin.display(), host.address());
    let settings = "NCCL_ALGO=CollNet FERRULE_AGGREGATOR_SECRET=sesame";
    (server, format!("{settings} NCCL_NET_PLUGIN={plugin} FERRULE_AGGREGATORS={address}"))
}

#[test]
fn a_host_takes_in_less_from_a_ring_of_hosts_and_least_from_an_aggregator() {
    let Some(cluster) = Layout::hosts(3).start_or_skip() else { return };
    let (mut server, collnet) = aggregator(cluster.host(2));
    let mut before = 0.0;
    let [collnet, hierarchical, ring] =
        [&collnet, "NCCL_ALGO=Hierarchical", "NCCL_ALGO=Ring"].map(|settings| {
            success(everywhere(&cluster, settings, BENCH));
            let now = received(cluster.host(0))[0];
            now - std::mem::replace(&mut before, now)
        });
    for (ratio, stated) in [(hierarchical / collnet, 4.0 / 3.0), (ring / collnet, 5.0 / 3.0)] {
        assert!((ratio - stated).abs() < 0.1, "{collnet}, {hierarchical} and {ring} MiB");
    }
    server.kill().unwrap();
    assert!(finish(server).stderr.contains("has its 3 members"));
}

#[test]
fn an_aggregator_outlives_a_killed_client_and_is_named_when_it_dies() {
    let Some(cluster) = Layout::hosts(3).start_or_skip() else { return };
    let (mut server, settings) = aggregator(cluster.host(2));
    let pair = |arguments| [0, 1].map(|it| start(cluster.host(it), (it, 2), &settings, arguments));
    let busy_pair = || {
        let before = received(cluster.host(2))[0];
        let ranks = pair("bench -g 1 -b 1M -e 1M -n 1000000");
        assert!(eventually(|| received(cluster.host(2))[0] > before + 8.0));
        ranks
    };
    let [survivor, mut victim] = busy_pair();
    victim.kill().unwrap();
    assert_eq!(finish_all([survivor, victim])[0].status, Some(1));
    success(finish_all(pair(BENCH)));

    let ranks = busy_pair();
    server.kill().unwrap();
    for ended in finish_all(ranks) {
        let is_named = ended.stderr.contains("the CollNet failed: aggregator 10.77.0.3");
        assert!(ended.status == Some(1) && is_named, "{ended:?}");
    }
    finish(server);
}

#[test]
fn an_aggregator_refuses_to_start_without_a_secret_or_an_address() {
    let ended = run(&mut ferrule("aggregator --listen 127.0.0.1:0"));
    assert!(ended.status == Some(2) && ended.stderr.contains("AGGREGATOR_SECRET"), "{ended:?}");
    let ended = run(ferrule("aggregator --listen 127.0.0.1:port").env("FERRULE_SECRET", "s"));
    assert!(ended.status == Some(2) && ended.stderr.contains("HOST:PORT"), "{ended:?}");
}
