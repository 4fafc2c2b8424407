//! Each test runs `ferrule-gpu-check`, which has its own deadline.

use std::process::{Command, Output};

/// Few channels with small slots, so that small calls still take several rounds.
const SMALL: &str = "NCCL_MAX_NCHANNELS=2 NCCL_BUFFSIZE=8192";

/// Runs `NAME=value … ARGUMENTS…` on four GPUs, unless it says otherwise.
fn run(line: &str) -> (Output, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ferrule-gpu-check"));
    command.envs(ferrule_cuda_sim::environment().expect("the simulator is built"));
    command.envs([("FERRULE_SIM_GPUS", "4"), ("NCCL_SOCKET_IFNAME", "lo")]);
    // A busy machine must not pass for a deadlock.
    command.env("FERRULE_SIM_PATIENCE", "60");
    for word in line.split_whitespace() {
        match word.split_once('=') {
            Some((name, value)) => command.env(name, value),
            None => command.arg(word),
        };
    }
    if !line.contains("--bytes") {
        command.args(["--bytes", "20480"]);
    }
    let output = command.output().expect("the checker starts");
    let text = String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat()).into_owned();
    (output, text)
}

#[track_caller]
fn passes(line: &str) -> String {
    let (output, text) = run(line);
    assert!(output.status.success() && text.lines().all(is_no_report), "{line}\n{text}");
    text
}

#[track_caller]
fn fails(line: &str, words: &str) {
    let (output, text) = run(line);
    assert!(output.status.code() == Some(1) && text.contains(words), "{line}\n{text}");
}

/// Passes, with every connection made in one of `ways`, and each of those used.
#[track_caller]
fn passes_by(line: &str, ways: &[&str]) -> String {
    let text = passes(&format!("NCCL_DEBUG=INFO {SMALL} {line}"));
    let used = text.lines().filter_map(|line| Some(line.split_once("[gpu] via ")?.1));
    let used: std::collections::BTreeSet<_> = used.collect();
    assert_eq!(used, ways.iter().copied().collect(), "{line}");
    text
}

#[test]
fn one_thread_drives_all_ranks() {
    passes_by("--ranks 4 all-reduce transfers streams graphs", &["P2P/direct pointer"]);
}

#[test]
fn each_thread_drives_a_rank() {
    passes_by(
        "--ranks 3 --mode threads all-reduce transfers streams graphs",
        &["P2P/direct pointer"],
    );
}

#[test]
fn each_process_drives_a_rank() {
    passes_by("--ranks 2 --mode processes all-reduce transfers streams graphs", &["P2P/CUMEM"]);
    passes_by("--ranks 4 --mode processes --hide-gpus all-reduce", &["P2P/CUMEM"]);
}

#[test]
fn default_sizes_give_the_right_result() {
    passes("--ranks 2 --bytes 262144 all-reduce transfers");
}

#[test]
fn a_lone_rank_works_and_holds_no_device_memory() {
    passes("--ranks 1 all-reduce types transfers streams graphs memory");
}

#[test]
fn every_collective_is_right_by_every_algorithm_and_protocol() {
    passes(&format!("{SMALL} --ranks 4 methods"));
}

#[test]
fn every_type_and_operator_gives_the_hosts_bits() {
    passes(&format!("{SMALL} --ranks 3 types"));
}

#[test]
fn older_gpus_give_the_same_bits() {
    for machine in ["dgx1", "dgx-a100"] {
        passes(&format!("{SMALL} FERRULE_SIM_TOPOLOGY={machine} --ranks 2 types"));
    }
}

#[test]
fn results_survive_weak_memory() {
    passes(&format!("{SMALL} FERRULE_SIM_WEAK=1 --ranks 3 --mode threads methods transfers"));
    passes(&format!("{SMALL} FERRULE_SIM_WEAK=2 FERRULE_SIM_GPUS=2 --ranks 3 all-reduce graphs"));
}

#[test]
fn ranks_share_a_gpu() {
    let one_gpu = format!("{SMALL} FERRULE_SIM_GPUS=1");
    passes(&format!("{one_gpu} --ranks 3 methods transfers streams"));
    passes(&format!(
        "{one_gpu} CUDA_DEVICE_MAX_CONNECTIONS=32 --ranks 2 --mode threads all-reduce transfers graphs abort"
    ));
    passes("FERRULE_SIM_GPUS=1 FERRULE_SIM_SMS=8 --ranks 4 transfers");
    fails("FERRULE_SIM_GPUS=1 FERRULE_SIM_SMS=8 --ranks 5 transfers", "5 ranks share a GPU");
}

#[test]
fn ranks_of_one_context_read_each_others_buffers_in_place() {
    let stored = |gpus| {
        let machine = format!("FERRULE_SIM_COUNTERS=1 FERRULE_SIM_GPUS={gpus}");
        let text =
            passes(&format!("{SMALL} {machine} NCCL_ALGO=TwoShot NCCL_PROTO=Simple all-reduce"));
        let count = |name| -> Option<u64> {
            let after = text.split_once(name)?.1;
            after.split(|c: char| !c.is_ascii_digit()).find(|word| !word.is_empty())?.parse().ok()
        };
        count("device.store.bytes").expect("counters are printed")
            + count("peer.store.bytes").unwrap_or(0)
    };
    // Through FIFOs a rank stores its result, and as much again for its peer.
    let (lent, copied) = (stored(1), stored(2));
    assert!(lent * 3 < copied * 2, "{lent} bytes stored against {copied}");
}

#[test]
fn legacy_ipc_stands_in_for_mappable_memory() {
    for cause in ["FERRULE_SIM_VMM=0", "NCCL_CUMEM_ENABLE=0", "FERRULE_SIM_FAIL=cuMemCreate:801"] {
        passes_by(&format!("{cause} --mode processes transfers"), &["P2P/IPC"]);
    }
    passes_by("FERRULE_SIM_VMM=0 transfers", &["P2P/direct pointer"]);
}

#[test]
fn host_memory_stands_in_for_p2p() {
    let text =
        passes_by("NCCL_P2P_DISABLE=1 --ranks 3 --mode processes all-reduce transfers", &["SHM"]);
    assert!(!text.contains("WARN"), "{text}");
}

#[test]
fn p2p_that_fails_its_proof_is_explained_and_avoided() {
    let text = passes_by("FERRULE_SIM_BROKEN_P2P=1 all-reduce", &["SHM"]);
    assert!(text.contains("ACS") && text.contains("IOMMU"), "{text}");
}

#[test]
fn a_proxy_reaches_other_hosts() {
    let line = "--ranks 4 --mode processes --hosts 2 all-reduce transfers graphs";
    passes_by(line, &["P2P/CUMEM", "NET/Socket/0"]);
    passes_by("NCCL_P2P_DISABLE=1 NCCL_SHM_DISABLE=1 methods abort", &["NET/Socket/0"]);
}

#[test]
fn a_cube_mesh_and_a_pcie_machine_work() {
    for machine in ["dgx1", "pcie"] {
        passes(&format!(
            "{SMALL} FERRULE_SIM_TOPOLOGY={machine} FERRULE_SIM_GPUS=8 --ranks 8 all-reduce transfers"
        ));
    }
}

#[test]
fn eight_ranks_hold_under_32_mib_each_and_give_it_back() {
    passes("FERRULE_SIM_GPUS=8 --ranks 8 --mode processes memory");
}

#[test]
fn faults_are_reported_and_abort_frees_the_streams() {
    passes(&format!("{SMALL} --ranks 3 --mode processes abort mismatch absence"));
}

#[test]
fn a_driver_that_fails_is_an_error_that_names_the_call() {
    fails("FERRULE_SIM_FAIL=cuInit:803 all-reduce", "cuInit failed with");
    fails(
        "FERRULE_SIM_FAIL=cuModuleLoadData:218 all-reduce",
        "cuModuleLoadData failed with CUDA_ERROR_INVALID_PTX",
    );
    fails("FERRULE_SIM_DRIVER_VERSION=12000 all-reduce", "CUDA 12.0, which is too old");
    fails(
        "FERRULE_CUDA_DRIVER=/nowhere/libcuda.so all-reduce",
        "cannot load the CUDA driver: /nowhere",
    );
    fails("CUDA_VISIBLE_DEVICES= all-reduce", "there is no NVIDIA driver or GPU");
}

#[test]
#[ignore = "slow"]
fn every_method_survives_weak_memory_on_every_layout() {
    let layouts = ["dgx-h100", "dgx1", "pcie"]
        .map(|machine| format!("FERRULE_SIM_TOPOLOGY={machine} --mode threads"));
    for (seed, layout) in
        layouts.into_iter().chain(["--mode processes --hosts 2".into()]).enumerate()
    {
        passes(&format!(
            "{SMALL} FERRULE_SIM_WEAK={seed} FERRULE_SIM_GPUS=8 {layout} --ranks 7 --limit 600 methods types transfers graphs"
        ));
    }
}

fn is_no_report(line: &str) -> bool {
    !line.contains("cuda-sim[")
        || line.contains("as FERRULE_SIM_FAIL asks")
        || line.contains("]: kernels=")
}
