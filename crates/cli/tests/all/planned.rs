//! Communicators on simulated GPUs follow the plan, and the files and settings that bear on it.

use crate::{Ended, ferrule, folder, run};
use std::fs;

/// A checked ring all-reduce on the first four GPUs of a simulated DGX-1.
fn all_reduce(settings: &[(&str, &str)]) -> Ended {
    let mut command = ferrule("bench -g 4 -b 4K -e 4K -n 1 -w 0");
    command.envs(ferrule_cuda_sim::environment().unwrap()).env_remove("FERRULE_DEVICE");
    command.envs([("FERRULE_SIM_TOPOLOGY", "dgx1"), ("FERRULE_SIM_GPUS", "4")]);
    run(command
        .envs([("NCCL_DEBUG", "INFO"), ("NCCL_ALGO", "Ring")])
        .envs(settings.iter().copied()))
}

/// The orders in lines such as `Channel 00/08 : 0 1 3 2`.
fn rings(log: &str) -> Vec<Vec<u64>> {
    let lines = log.lines().filter(|line| line.contains("INFO Channel") && !line.contains("via"));
    let order = |line: &str| {
        line.split(" : ").nth(1)?.split(' ').map(|rank| rank.parse().ok()).collect::<Option<_>>()
    };
    lines.map(|line| order(line).expect(line)).collect()
}

/// The way in the line for channel 0's hop from one rank to another.
fn way(log: &str, from: u64, to: u64) -> &str {
    let is_hop = |line: &&str| {
        line.contains(&format!("Channel 00/0 : {from}[")) && line.contains(&format!("-> {to}["))
    };
    log.lines().find(is_hop).and_then(|line| line.split(" via ").nth(1)).expect(log)
}

#[test]
fn the_rings_are_those_that_plan_gives_for_the_dumped_machine() {
    let dump = folder("dumped").join("topo.xml");
    let log = all_reduce(&[("NCCL_TOPO_DUMP_FILE", dump.to_str().unwrap())]).text();
    let plan = run(ferrule("plan --no-relay --json").arg(&dump)).json();
    let planned = plan["rings"].as_array().unwrap().iter();
    let planned: Vec<Vec<u64>> =
        planned.map(|ring| serde_json::from_value(ring["order"].clone()).unwrap()).collect();
    assert!(planned.iter().any(|order| *order != planned[0]), "{plan}");
    assert_eq!(rings(&log), planned);
    assert!(way(&log, planned[0][0], planned[0][1]).starts_with("P2P/"), "{log}");
    assert!(log.contains("INFO Trees [0] "), "{log}");
}

#[test]
fn a_dumped_graph_can_be_edited_and_read_back() {
    let file = folder("graph-at-init").join("graph.xml");
    let path = file.to_str().unwrap();
    let first = rings(&all_reduce(&[("NCCL_GRAPH_DUMP_FILE", path)]).text());
    let swap = |text: String| {
        text.replace("<gpu dev=\"0x1\"", "\0")
            .replace("<gpu dev=\"0x2\"", "<gpu dev=\"0x1\"")
            .replace('\0', "<gpu dev=\"0x2\"")
    };
    fs::write(&file, swap(fs::read_to_string(&file).unwrap())).unwrap();

    let log = all_reduce(&[("NCCL_GRAPH_FILE", path)]).text();
    let swapped: Vec<u64> = first[0].iter().map(|&rank| [0, 2, 1, 3][rank as usize]).collect();
    assert_eq!(rings(&log)[0], swapped);
    assert!(way(&log, swapped[0], swapped[1]).starts_with("P2P/"), "{log}");
}

#[test]
fn the_p2p_level_chooses_the_transport() {
    let log = all_reduce(&[("NCCL_P2P_LEVEL", "LOC")]).text();
    let ring = &rings(&log)[0];
    assert!(way(&log, ring[0], ring[1]).starts_with("SHM"), "{log}");
}

#[test]
fn a_broken_file_fails_init_with_its_name_and_line() {
    let file = folder("broken-at-init").join("broken.xml");
    fs::write(&file, "<system version=\"1\">\n<cpu numaid=>\n").unwrap();
    for setting in ["NCCL_TOPO_FILE", "NCCL_GRAPH_FILE"] {
        let ended = all_reduce(&[(setting, file.to_str().unwrap())]);
        assert_ne!(ended.status, Some(0));
        assert!(
            ended.stderr.contains(setting) && ended.stderr.contains("broken.xml: line 2"),
            "{ended:?}"
        );
    }
}
