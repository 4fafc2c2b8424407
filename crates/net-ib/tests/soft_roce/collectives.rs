//! The C cases of `tests/c` on `libnccl.so.2`, which finds the plugin beside it.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::machine::{Undo, assert_says, bytes_sent, dist, program, shell, succeed};
use crate::rig::{IMPATIENT, PLUGIN};

const ONE_RAIL: [(&str, &str); 2] = [("EVEN_HCA", "rxe0"), ("ODD_HCA", "rxe1")];
const TWO_RAILS: [(&str, &str); 2] = [("EVEN_HCA", "rxe0,rxe2"), ("ODD_HCA", "rxe1,rxe3")];

/// Each rank is a process on a pretended host of its own.
fn case(name: &str, ranks: u32) -> Command {
    let mut command = program(Path::new(env!("CARGO_TARGET_TMPDIR")).join("outside/c/cases"));
    command.args([name, &ranks.to_string(), "processes", &ranks.to_string()]);
    command.env("NCCL_DEBUG", "INFO");
    command
}

#[test]
fn every_collective_runs_over_verbs_and_crosses_the_link() {
    let before = bytes_sent("veth0");
    let log = succeed(case("every_collective_between_two_kinds_of_adapter", 4).envs(ONE_RAIL));
    assert_says(&log, &["Using network IB", "dist/lib/libnccl-net-ib.so", "via NET/IB"]);
    assert!(!log.contains("via NET/Socket") && !log.contains("WARN"), "{log}");
    assert!(bytes_sent("veth0") - before > 1 << 20);
}

#[test]
fn sends_and_receives_run_over_verbs() {
    for (name, ranks) in [
        ("many_sends_to_one_peer_arrive_in_order", 2),
        ("a_rank_that_only_sends_holds_nobody_up", 2),
    ] {
        assert_says(succeed(case(name, ranks).envs(ONE_RAIL)), &["via NET/IB"]);
    }
}

#[test]
fn with_no_verbs_library_no_device_or_ib_turned_off_tcp_is_used_and_the_log_says_why() {
    let falls_back = |(name, value): (&str, &str), why: &str| {
        let log = succeed(case("a_rank_that_only_sends_holds_nobody_up", 2).env(name, value));
        assert_says(&log, &[why, "via NET/Socket"]);
        assert!(!log.contains("WARN"), "{log}");
    };
    falls_back(("NCCL_IB_DISABLE", "1"), "NCCL_IB_DISABLE turns IB off");

    // A copy of the plugin that asks for a library which no system has.
    let mut plugin = fs::read(dist(PLUGIN)).unwrap();
    let name = plugin.windows(15).position(|name| name == b"libibverbs.so.1").unwrap();
    plugin[name + 14] = b'9';
    fs::write("/run/libnccl-net-ib.so", plugin).unwrap();
    fs::copy(dist("lib/libnccl.so.2"), "/run/libnccl.so.2").unwrap();
    falls_back(("LD_LIBRARY_PATH", "/run"), "libibverbs.so.9: cannot open");

    let _show = Undo("umount /sys/class/infiniband");
    shell("mount -t tmpfs tmpfs /sys/class/infiniband");
    falls_back(("NCCL_IB_DISABLE", "0"), "this host has no RDMA device");
}

#[test]
fn when_the_only_link_goes_down_every_rank_gets_an_error_that_says_so() {
    let _mend = Undo("ip link set veth0 up");
    let mut run = case("a_fault_fails_every_rank", 2);
    run.envs(ONE_RAIL).envs(IMPATIENT).env("FERRULE_NET_TIMEOUT", "3");
    let log = succeed(run.env("FAULT", "ip link set veth0 down"));
    assert_says(log, &["port rxe0:1 went down", "is down"]);
}

#[test]
fn when_one_of_two_links_goes_down_collectives_resume_on_the_other() {
    let (_mend, before) = (Undo("ip link set veth0 up"), bytes_sent("veth2"));
    let mut run = case("collectives_outlive_a_fault", 3);
    let log = succeed(run.envs(TWO_RAILS).envs(IMPATIENT).env("FAULT", "ip link set veth0 down"));
    assert_says(log, &["port rxe0:1 went down", "failed on rxe0", "resumed on rxe2"]);
    assert!(bytes_sent("veth2") - before > 1 << 20);
}
