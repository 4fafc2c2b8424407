//! Each test runs `ferrule-gpu-check`, which has its own deadline.

use crate::harness::*;
use std::process::Command;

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
fn groups_of_several_kernels_do_not_deadlock() {
    passes(&format!("{SMALL} NCCL_MIN_NCHANNELS=2 --ranks 2 long-groups"));
}

#[test]
fn each_block_runs_just_the_calls_that_reach_it() {
    passes("NCCL_MAX_NCHANNELS=5 NCCL_BUFFSIZE=8192 --ranks 3 uneven-groups");
}

#[test]
fn small_sums_take_the_express_kernel_and_give_the_hosts_bits() {
    for (ranks, walks) in [(2, false), (5, false), (8, false), (9, true)] {
        let machine = "FERRULE_SIM_COUNTERS=1 FERRULE_SIM_WEAK=1 NCCL_MAX_NCHANNELS=3";
        let text = passes(&format!("{machine} --ranks {ranks} express"));
        let ran = |kernel| counted(&text, |name| name.strip_prefix("kernels.") == Some(kernel)) > 0;
        assert_eq!([ran("ferrule_walk"), ran("ferrule_express")], [walks, !walks], "{ranks} ranks");
    }
}

#[test]
fn every_protocol_stores_whole_lines_and_a_launch_makes_few_driver_calls() {
    let text = passes("NCCL_MAX_NCHANNELS=2 --mode processes --bytes 524288 counts");
    // Each KiB is stored once in the output, as 8 lines, and once on the wire.
    for (protocol, wire) in [("Simple ", 8.0), ("LL128 ", 8.0 / 7.0 * 8.0), ("LL ", 16.0)] {
        let row = text.lines().find_map(|line| line.strip_prefix(protocol)).expect(protocol);
        let row = Vec::from_iter(row.split_whitespace().map(|word| word.parse::<f64>().unwrap()));
        assert!((1.0..1.1).contains(&(row[2] / (8.0 + wire))) && row[4] <= 7.0, "{text}");
    }
}

#[test]
fn the_express_kernel_and_the_general_one_work_together() {
    let machine = "FERRULE_SIM_COUNTERS=1 FERRULE_SIM_WEAK=2 NCCL_MAX_NCHANNELS=2";
    let text = passes(&format!("{machine} --ranks 3 --mode threads unlike-groups"));
    let ran = |kernel| counted(&text, |name| name.strip_prefix("kernels.") == Some(kernel));
    assert_eq!([ran("ferrule_walk"), ran("ferrule_express")], [1, 20]);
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
fn long_chunks_are_swept_in_tiles_with_the_same_results() {
    // A slot is more than a pack for each thread, and ends within a tile.
    let machine = "FERRULE_SIM_WEAK=3 NCCL_MAX_NCHANNELS=1 NCCL_BUFFSIZE=26624";
    passes(&format!("{machine} --ranks 3 --bytes 98304 methods types"));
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
    // Each rank's two blocks serve its channels and its transfers alike.
    passes("FERRULE_SIM_GPUS=1 FERRULE_SIM_SMS=8 NCCL_MIN_NCHANNELS=2 --ranks 4 transfers");
    fails("FERRULE_SIM_GPUS=1 FERRULE_SIM_SMS=8 --ranks 5 transfers", "5 ranks share a GPU");
}

#[test]
fn ranks_of_one_context_read_each_others_buffers_in_place() {
    let stored = |gpus| {
        let machine = format!("FERRULE_SIM_COUNTERS=1 FERRULE_SIM_GPUS={gpus}");
        let text =
            passes(&format!("{SMALL} {machine} NCCL_ALGO=TwoShot NCCL_PROTO=Simple all-reduce"));
        counted(&text, |name| ["device.store.bytes", "peer.store.bytes"].contains(&name))
    };
    // Through FIFOs a rank stores its result, and as much again for its peer.
    let (lent, copied) = (stored(1), stored(2));
    assert!(lent * 3 < copied * 2, "{lent} bytes stored against {copied}");
}

#[test]
fn registered_buffers_are_read_in_place() {
    for (way, ranks) in [
        ("--mode processes --mappable --hide-gpus", 3),
        ("--mode processes NCCL_LEGACY_CUDA_REGISTER=1", 2),
        ("--mode threads --mappable FERRULE_SIM_WEAK=3", 3),
        ("--mode one-thread", 2),
    ] {
        let line = format!("--ranks {ranks} --readers {} registered", ranks - 1);
        let text = passes(&format!("{SMALL} FERRULE_SIM_COUNTERS=1 {way} {line}"));
        // Through FIFOs, nothing at all is loaded from a peer.
        assert!(counted(&text, |name| name == "peer.load.bytes") > 500_000, "{way}\n{text}");
    }
}

#[test]
fn registered_buffers_that_peers_cannot_read_go_through_the_fifos() {
    for (way, words) in [
        ("--mode processes", "only with NCCL_LEGACY_CUDA_REGISTER=1"),
        ("--mappable FERRULE_SIM_FAIL=cuMemImportFromShareableHandle:2", "cannot be read in place"),
        ("NCCL_LOCAL_REGISTER=0", ""),
        ("FERRULE_SIM_TOPOLOGY=pcie", ""),
    ] {
        let logs = "FERRULE_SIM_COUNTERS=1 NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=REG";
        let text = passes(&format!("{SMALL} {logs} {way} registered"));
        assert_eq!(counted(&text, |name| name == "peer.load.bytes"), 0, "{way}");
        assert!(text.contains(words), "{way}\n{text}");
    }
}

#[test]
fn a_profiler_sees_each_launch_as_a_range() {
    let text = passes(&format!("{SMALL} NVTX_INJECTION64_PATH=libsim-profiler.so streams"));
    for range in ["ncclAllReduce(2001 x uint32, sum)", "ncclGroupEnd(4 calls)"] {
        assert!(text.contains(&format!("range NCCL: {range}\n")), "{text}");
    }
    passes(&format!("{SMALL} NVTX_INJECTION64_PATH=/nowhere/libprofiler.so streams"));
}

#[test]
fn a_cubin_beside_the_library_is_tried_before_the_ptx() {
    let root = folder("cubins");
    let [bin, kernels] = ["bin", "lib/ferrule"].map(|name| root.join(name));
    [&bin, &kernels].into_iter().for_each(|folder| std::fs::create_dir_all(folder).unwrap());
    std::fs::hard_link(CHECKER, bin.join("check")).unwrap();
    let cubin = kernels.join(ferrule_kernels::cuda::cubin_name(90).unwrap());
    let header = [&b"\x7fELF"[..], &[0; 60]].concat();
    let cut_short = [&header[..40], &[0xff; 24]].concat();
    // The simulator runs no machine code, so it refuses one as an old driver would.
    for (image, words) in [(header, "CUDA_ERROR_NO_BINARY_FOR_GPU"), (cut_short, "it is damaged")] {
        std::fs::write(&cubin, image).unwrap();
        let line = format!("{SMALL} NCCL_DEBUG=INFO streams");
        let text = passes_with(Command::new(bin.join("check")), &line);
        let told = text.lines().find(|line| line.contains("kernels from PTX, not"));
        assert!(told.is_some_and(|line| line.contains(words)), "{text}");
    }
}

#[test]
fn hardware_that_could_reduce_in_its_switches_is_told_what_is_used() {
    for (machine, is_told) in [("dgx-h100", true), ("dgx-a100", false)] {
        let text =
            passes(&format!("{SMALL} NCCL_DEBUG=INFO FERRULE_SIM_TOPOLOGY={machine} streams"));
        assert_eq!(text.matches("NVLS is not supported").count(), usize::from(is_told), "{text}");
    }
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
fn memory_is_not_freed_while_a_peer_has_it_open_by_legacy_handle() {
    // The simulator reports such a free.
    passes(&format!("{SMALL} NCCL_CUMEM_ENABLE=0 --ranks 3 --mode processes memory abort"));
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
    fails("FERRULE_SIM_MEMORY_MIB=16 all-reduce", "MiB of GPU 0, which has 15 MiB free");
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
