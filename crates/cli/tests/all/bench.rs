//! `ferrule bench`.

use crate::{eventually, ferrule, finish, folder, on_a_terminal, run};
use serde_json::Value;
use std::collections::HashSet;
use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command};

fn rows(report: &Value) -> &[Value] {
    report["results"].as_array().unwrap()
}

#[test]
fn every_collective_type_and_operator_is_right() {
    let arguments = "bench --ranks 3 --collective all -d all -o all -r 1 -b 500 -e 500 -n 1 -w 0";
    let report = run(ferrule(arguments).arg("--json")).json();
    let call = |row: &Value| format!("{} {} {}", row["collective"], row["type"], row["redop"]);
    assert_eq!(rows(&report).iter().map(call).collect::<HashSet<_>>().len(), (3 * 6 + 6) * 12);
    for row in rows(&report) {
        assert_eq!(row["out_of_place"]["wrong"], 0, "{row}");
        assert!(row["in_place"]["wrong"] == 0 || row["collective"] == "sendrecv", "{row}");
    }
}

#[test]
fn large_buffers_are_right_in_each_kind_of_memory_and_over_tcp() {
    for (flags, shm_disable) in
        [("-g 2", "0"), ("-g 3 --mem-alloc", "0"), ("-g 2", "1"), ("-g 1", "0")]
    {
        let arguments = format!("bench --collective all -b 0 -e 7M -i 7M -n 1 -w 0 -c 2 {flags}");
        let table = run(ferrule(&arguments).env("NCCL_SHM_DISABLE", shm_disable)).text();
        assert!(table.contains("# Out of bounds values : 0 OK"), "{table}");
    }
}

#[test]
fn sizes_counts_and_bus_bandwidths_are_those_of_nccl_tests() {
    let mut command = ferrule("bench -g 4 --collective all -b 1000 -e 1K -n 2 --json");
    let report = run(command.env("NCCL_DEBUG", "INFO")).json();
    assert_eq!(rows(&report).len(), 9);
    for row in rows(&report) {
        let (size, count, factor) = match row["collective"].as_str().unwrap() {
            "all_reduce" => (1000, 250, 1.5),
            "broadcast" | "reduce" | "sendrecv" => (1000, 250, 1.0),
            _ => (960, 60, 0.75),
        };
        assert_eq!((&row["size"], &row["count"]), (&size.into(), &count.into()), "{row}");
        let figure = |name| row["in_place"][name].as_f64().unwrap();
        assert!((figure("algbw") * figure("time_us") * 1e3 / f64::from(size) - 1.0).abs() < 1e-9);
        assert!((figure("busbw") / figure("algbw") - factor).abs() < 1e-9, "{row}");
    }
}

#[test]
fn the_table_has_the_columns_of_nccl_tests() {
    let arguments =
        "bench -g 2 --collective Reduce -d float16 -o max -r all -b 1k -e 16K -f 4 -c 0";
    let table = run(&mut ferrule(arguments)).text();
    let lines: Vec<Vec<_>> = table.lines().map(|line| line.split_whitespace().collect()).collect();
    let head = "# size count type redop root time algbw busbw #wrong time algbw busbw #wrong";
    assert!(lines.iter().any(|line| line.join(" ") == head), "{table}");
    let rows: Vec<_> = lines.iter().filter(|line| line[0] != "#").collect();
    assert_eq!(rows.len(), 6, "{table}");
    assert_eq!(rows[5][..5], ["16384", "8192", "half", "max", "1"]);
    assert!(rows.iter().all(|row| row.len() == 13 && row[8] == "N/A"), "{table}");
    assert!(table.contains("# Avg bus bandwidth") && !table.contains("OK"), "{table}");
}

/// The command, on two simulated GPUs.
pub(crate) fn on_gpus(arguments: &str) -> Command {
    let mut command = ferrule(arguments);
    command.envs(ferrule_cuda_sim::environment().unwrap());
    command.env("FERRULE_SIM_GPUS", "2").env_remove("FERRULE_DEVICE");
    command
}

#[test]
fn there_is_a_rank_for_each_gpu_and_its_memory_is_printed() {
    let table = run(&mut on_gpus("bench --collective all -b 1K -e 1K -n 1 -w 0")).text();
    for words in ["ranks: 2 (cuda)", " device 1 [", ": 0 OK", "# GPU memory held"] {
        assert!(table.contains(words), "{table}");
    }
}

#[test]
fn ranks_may_share_a_gpu() {
    let arguments = "bench -g 3 --mem-alloc -d bfloat16 -o avg,mulsum -b 9K -e 9K -n 1 -w 0 --json";
    let report = run(&mut on_gpus(arguments)).json();
    assert_eq!([0, 1, 2].map(|rank| &report["ranks"][rank]["gpu"]["device"]), [0, 0, 1]);
    assert!(report["wrong"] == 0 && report["gpu_bytes"].as_u64() > Some(0), "{report}");
    assert!(rows(&report)[0]["in_place"]["time_us"].as_f64() > Some(0.0), "{report}");
}

#[test]
fn rings_bound_ranks_only_where_they_cross_a_link() {
    let bounds = |gpus| {
        let mut command = on_gpus("bench -g 2 -b 1K -e 1K -n 1 -w 0 --json");
        run(command.env("FERRULE_SIM_GPUS", gpus)).json()["bounds"].clone()
    };
    assert_eq!(bounds("2")[0]["limit"], "gpu_links");
    assert_eq!(bounds("1"), serde_json::json!([]));
}

#[test]
fn a_network_that_flips_a_bit_fails_the_run() {
    let plugin = folder("damaging").join("libnccl-net-damaging.so");
    let mut cc = Command::new(std::env::var("CC").unwrap_or("cc".into()));
    cc.current_dir(env!("CARGO_MANIFEST_DIR")).args(["-shared", "-fPIC", "tests/c/damaging.c"]);
    assert!(cc.args(["-I../../plugins/example-c", "-o"]).arg(&plugin).status().unwrap().success());

    let mut command = ferrule("bench -g 2 -b 8 -e 8K -f 1024 -n 1");
    let ended = run(command.env("NCCL_NET_PLUGIN", plugin).env("NCCL_SHM_DISABLE", "1"));
    assert_eq!(ended.status, Some(1), "{ended:?}");
    assert!(ended.stdout.contains("FAILED") && ended.stderr.contains("wrong"), "{ended:?}");
    let rows = ended.stdout.lines().filter(|line| !line.starts_with('#'));
    assert_eq!(Vec::from_iter(rows.map(|row| row.ends_with(" 0"))), [true, false], "{ended:?}");
}

#[test]
fn bad_input_is_named_and_exits_with_2() {
    for (input, cause) in [
        ("-b 12Q", "number of bytes"),
        ("-e 99999999G", "that much memory"),
        ("-b 900000G", "lower --maxbytes"),
        ("-b 2M -e 1M", "--minbytes (2097152) is above"),
        ("-i 0", "--stepbytes"),
        ("-i 1", "--stepbytes"),
        ("-f 0", "--stepfactor"),
        ("-n 0", "--iters"),
        ("--ranks 0", "--ranks"),
        ("-d float,complex", "'complex' is not one of int8"),
        ("-o xor", "mulsum"),
        ("--collective scan", "all_reduce"),
        ("--ranks 2 -r 2", "--root 2 is out of range"),
        ("NCCL_ALGO=Fastest", "NCCL_ALGO=Fastest"),
        ("FERRULE_CUDA_DRIVER=/nonexistent.so", "/nonexistent.so"),
    ] {
        let ended = match input.split_once('=') {
            Some((name, value)) => {
                run(ferrule("bench").env_remove("FERRULE_DEVICE").env(name, value))
            }
            None => run(&mut ferrule(&format!("bench {input}"))),
        };
        assert!(ended.status == Some(2) && ended.stderr.contains(cause), "{input}: {ended:?}");
    }
}

/// A run that would take hours, and its ranks' process ids.
fn endless() -> (Child, Vec<i32>) {
    let mut child =
        ferrule("bench -g 3 -b 1M -e 1M -n 100000000").env("NCCL_TIMEOUT", "100").spawn().unwrap();
    let lines = BufReader::new(child.stdout.as_mut().unwrap()).lines().map(Result::unwrap);
    let pids =
        lines.filter_map(|line| line.split_once("Pid")?.1.split_whitespace().next()?.parse().ok());
    let pids = pids.take(3).collect();
    (child, pids)
}

fn has_ended(pid: &i32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).map_or(true, |stat| stat.contains(") Z "))
}

#[test]
fn a_killed_rank_is_named_and_ends_the_run() {
    let (child, pids) = endless();
    // SAFETY: the call takes only numbers, and the process is our grandchild.
    assert_eq!(unsafe { libc::kill(pids[1], libc::SIGKILL) }, 0);
    let ended = finish(child);
    let words = format!("ferrule: rank 1 (pid {}) died: signal: 9", pids[1]);
    assert!(ended.status == Some(1) && ended.stderr.contains(&words), "{ended:?}");
    assert!(pids.iter().all(has_ended));
}

#[test]
fn ranks_show_no_id_and_die_with_the_launcher() {
    let (mut child, pids) = endless();
    let arguments = fs::read_to_string(format!("/proc/{}/cmdline", pids[2]));
    child.kill().unwrap();
    child.wait().unwrap();
    assert!(arguments.unwrap().ends_with("ferrule\0bench\0--as-rank\0"));
    assert!(eventually(|| pids.iter().all(has_ended)));
}

#[test]
fn the_sweep_is_plotted_and_a_file_that_cannot_be_written_is_named_first() {
    let file = folder("chart").join("sweep.svg");
    let arguments = "bench -g 2 --collective all_reduce,broadcast -b 0 -e 64K -f 16 -n 1 --svg";
    let table = run(ferrule(arguments).arg(&file)).text();
    assert_eq!(table.matches("busbw from a plain copy").count(), 2, "{table}");
    let chart = fs::read_to_string(&file).unwrap();
    for words in [">all_reduce, float, sum<", ">broadcast, float, root 0<", ">64K<", "2 host ranks"]
    {
        assert!(chart.contains(words) && !chart.contains("NaN"), "{chart}");
    }
    let ended = run(ferrule(arguments).arg(file.join("inside.svg")));
    assert!(
        ended.status == Some(2) && ended.stdout.is_empty() && ended.stderr.contains("inside.svg"),
        "{ended:?}"
    );
}

#[test]
fn progress_shows_on_a_terminal_only_and_is_erased() {
    let arguments = "bench -g 2 -b 1K -e 2K -n 1 --json";
    let shown = on_a_terminal(&mut ferrule(arguments));
    assert!(shown.contains("2/2 all_reduce 2K\r\x1b[Kend"), "{shown:?}");
    assert_eq!(run(&mut ferrule(arguments)).stderr, "");
}

#[test]
fn start_up_is_timed_for_more_ranks_than_the_root_has_children() {
    let report = run(&mut ferrule("bench --startup -g 20 -n 1 --json")).json();
    let row = &report["startup"][0];
    let figure = |name| row[name].as_f64().unwrap();
    assert!(row["ranks"] == 20 && figure("split_ms") > 0.0, "{report}");
    assert!((figure("split_share") * figure("init_ms") / figure("split_ms") - 1.0).abs() < 1e-9);
}
