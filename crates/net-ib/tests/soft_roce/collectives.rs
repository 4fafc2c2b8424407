//! The C cases of `tests/c` on `libnccl.so.2`, which finds the plugin beside it.

use std::path::Path;
use std::process::Command;

use crate::machine::{Undo, assert_says, bytes_sent, program, succeed};
use crate::rig::IMPATIENT;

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
fn with_ib_turned_off_tcp_is_used_and_the_log_says_why() {
    let log =
        succeed(case("a_rank_that_only_sends_holds_nobody_up", 2).env("NCCL_IB_DISABLE", "1"));
    assert_says(log, &["NCCL_IB_DISABLE turns IB off", "via NET/Socket"]);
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
