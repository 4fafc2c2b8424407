//! The plugin in `dist/` over real verbs. `cargo xtask rdma` runs these one at a time, as root, in a
//! virtual machine whose rails join `rxe0` to `rxe1` and `rxe2` to `rxe3`.

mod collectives;
mod faults;
mod machine;
mod memory;
mod rig;
mod settings;

use machine::{dist, program, succeed};

#[test]
fn the_conformance_checks_pass_through_both_faces() {
    let mut check = program(dist("bin/ferrule"));
    check.args(["plugin", "check"]).arg(dist(rig::PLUGIN));
    check.args("--abi ferrule,v12 --peer-device 1 --max-bytes 256K --timeout 120".split(' '));
    let report = succeed(check.args(["--skip", "speed"]));
    assert!(report.contains("ferruleNetPlugin_v1") && report.contains("ncclNetPlugin_v12"));
    // RDMA alone would not tell of a lost peer, which the checks only note.
    assert!(!report.contains("ok, but"), "{report}");
}

#[test]
fn the_conformance_checks_pass_over_several_queue_pairs_with_adaptive_routing() {
    let mut check = program(dist("bin/ferrule"));
    check.env("NCCL_IB_QPS_PER_CONNECTION", "3").env("NCCL_IB_ADAPTIVE_ROUTING", "1");
    check.args(["plugin", "check"]).arg(dist(rig::PLUGIN));
    check.args("--abi v6 --peer-device 1 --max-bytes 256K --timeout 120 --skip speed".split(' '));
    succeed(&mut check);
}

#[test]
fn the_doctor_sees_the_ports_their_gids_and_the_plugin() {
    // It would warn of the kernel's own limit on open files.
    let mut doctor = program("prlimit");
    let report = succeed(doctor.arg("--nofile=65536").arg(dist("bin/ferrule")).arg("doctor"));
    let gid = "with GID 1 = 192.0.2.2 (RoCE v2 on veth1)";
    machine::assert_says(report, &["the network is IB", "rxe1:1 is active", gid, "0 warnings"]);
}
