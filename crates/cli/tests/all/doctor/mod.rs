//! `ferrule doctor`, on made-up servers and simulated GPUs.

mod server;

use super::*;
use ferrule_testbed::{Cluster, Layout};
use serde_json::Value;
use server::{Server, config, limits, windows};

/// On two simulated GPUs, and over TCP by choice.
fn doctor(server: &Server, arguments: &str) -> Command {
    let mut command = ferrule(&format!("doctor {arguments} --root"));
    command.arg(&server.0).envs(ferrule_cuda_sim::environment().unwrap());
    command.env("NCCL_NET", "Socket");
    command
}

fn on_host(cluster: &Cluster, host: usize, server: &Server, arguments: &str) -> Command {
    let mut command = cluster.host(host).command(env!("CARGO_BIN_EXE_ferrule"));
    command.arg("doctor").args(arguments.split(' ')).arg("--root").arg(&server.0).env_clear();
    command.envs(ferrule_cuda_sim::environment().unwrap()).env("NCCL_NET", "Socket");
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// What is not ok, as `severity area: summary -> remedy`, but for what any test's own setting brings.
fn complaints(ended: &Ended) -> Vec<String> {
    let report: Value = serde_json::from_str(&ended.stdout).unwrap_or_else(|_| panic!("{ended:?}"));
    let findings =
        report["findings"].as_array().unwrap().iter().filter(|it| it["severity"] != "ok");
    let mut lines: Vec<_> = findings
        .map(|finding| {
            let [severity, area, summary, remedy] =
                ["severity", "area", "summary", "remedy"].map(|key| finding[key].as_str().unwrap());
            format!("{severity} {area}: {summary} -> {remedy}")
        })
        .collect();
    let has_error = lines.iter().any(|line| line.starts_with("error"));
    assert_eq!(ended.status, Some(has_error.into()), "{ended:?}");
    lines.retain(|line| !line.contains("on lo, which") && !line.contains(" library: a program"));
    lines
}

/// Each of `expected` is one complaint, with `*` for any text, and there are no others.
#[track_caller]
fn assert_finds(command: &mut Command, expected: &[&str]) {
    assert_match(&complaints(&run(command)), expected);
}

#[track_caller]
fn assert_match(found: &[String], expected: &[&str]) {
    let matches = |(line, pattern): (&String, &&str)| {
        pattern.split('*').try_fold(&**line, |rest, part| Some(rest.split_once(part)?.1)).is_some()
    };
    let holds = found.len() == expected.len() && found.iter().zip(expected).all(matches);
    assert!(holds, "found {found:#?}, not {expected:#?}");
}

type Change = fn(&Server) -> &Server;

/// Each change is made to a healthy server of its own.
fn assert_each(name: &str, cases: &[(Change, &[&str])]) {
    for (change, expected) in cases {
        assert_finds(&mut doctor(change(&Server::new(name)), "--json"), expected);
    }
}

#[test]
fn a_healthy_server_has_no_complaint_and_every_area_is_heard_from() {
    let server = Server::new("healthy");
    assert_finds(&mut doctor(&server, "--json"), &[]);
    let text = run(&mut doctor(&server, "")).text();
    for area in
        "driver p2p pcie limits container interfaces rdma plugins settings library".split(' ')
    {
        assert!(text.lines().any(|line| line.split_whitespace().nth(1) == Some(area)), "{text}");
    }
    for words in ["version 550.54.15", "ACS is off", "of 5 links", "GID 3 = 10.1.0.5", "0 errors"] {
        assert!(text.contains(words), "{text}");
    }
}

#[test]
fn a_terminal_shows_what_is_being_loaded() {
    let shown = on_a_terminal(&mut doctor(&Server::new("terminal"), "--json"));
    assert!(shown.contains("1/3 loading the driver") && shown.contains("\x1b[Kend"), "{shown:?}");
}

#[test]
fn what_keeps_gpus_from_their_peers_is_found() {
    assert_each(
        "p2p",
        &[
            (
                |it| it.set("SLOT0/config", config(0x1D)),
                &["warning p2p: ACS*0000:02:00.0 ->*setpci -s 0000:02:00.0"],
            ),
            // Traffic that has come that far is on its way to the CPU anyway.
            (|it| it.set("ROOT_PORT/config", config(0x1D)), &[]),
            (
                |it| {
                    it.set("SLOT0/config", config(0x1D))
                        .set("proc/cpuinfo", "flags\t: fpu hypervisor")
                },
                &["note p2p: ACS*ATS"],
            ),
            (|it| it.set("SLOT0/config", [0; 64]), &["note p2p: whether ACS*as root"]),
            (
                |it| it.set("GPU1/iommu_group/type", "DMA-FQ"),
                &["warning p2p: the IOMMU*0000:04:00.0*iommu=pt"],
            ),
            (
                |it| it.set("GPU0/resource", windows(0xb000_0000, 0x14_220c)),
                &["warning p2p:*below 4 GiB*Above 4G"],
            ),
            (
                |it| it.set("GPU0/resource", windows(0, 0x2014_220c)),
                &["error p2p: no address*0000:03:00.0*Above 4G"],
            ),
        ],
    );
}

#[test]
fn slow_links_are_found_and_told_from_slow_slots() {
    assert_each(
        "pcie",
        &[
            (
                |it| it.set("GPU1/current_link_width", "8"),
                &["warning pcie: GPU 0000:04:00.0 runs at x8*x16*reseat"],
            ),
            (
                |it| it.set("NIC0/current_link_speed", "8.0 GT/s PCIe"),
                &["warning pcie: mlx5_0*8 GT/s*32 GT/s"],
            ),
            (
                |it| it.set("SWITCH/current_link_width", "4"),
                &["warning pcie: the switch 0000:01:00.0*x4"],
            ),
            (
                |it| it.set("SLOT0/max_link_speed", "16.0 GT/s PCIe"),
                &["note pcie: GPU 0000:03:00.0*its slot only 16 GT/s"],
            ),
            (
                |it| it.set("GPU0/current_link_width", "255").set("GPU0/max_link_speed", "Unknown"),
                &[],
            ),
        ],
    );
}

#[test]
fn limits_and_containers_are_examined() {
    assert_each(
        "limits",
        &[
            (
                |it| it.set("proc/self/limits", limits("8388608", "4096")),
                &["warning limits:*8 MiB*ulimit -l", "warning limits:*4096 open files"],
            ),
            (
                |it| {
                    it.set("proc/self/limits", limits("65536", "65536"))
                        .remove("sys/class/infiniband")
                },
                &[],
            ),
            (
                |it| it.set("sys/fs/cgroup/job/cpu.max", "250000 100000"),
                &["warning container:*2.5 cores' time on 16 cores"],
            ),
            (
                |it| {
                    it.set("sys/fs/cgroup/memory.max", "1073741824")
                        .set("sys/fs/cgroup/job/step/pids.max", "100")
                },
                &["warning container: memory*1 GiB", "warning container:*limited to 100"],
            ),
            (
                |it| {
                    it.set("proc/self/cgroup", "4:memory:/docker/1\n2:cpu,cpuacct:/docker/1");
                    it.set("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712");
                    it.set("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "100000");
                    it.set("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000")
                },
                &["warning container:*1.0 cores' time"],
            ),
            (
                |it| it.set("proc/self/mounts", "shm /dev/shm tmpfs rw,size=65536k,inode64 0 0"),
                &["note container: /dev/shm holds 64 MiB"],
            ),
        ],
    );
}

#[test]
fn rdma_ports_and_gids_are_examined() {
    assert_each(
        "rdma",
        &[
            (
                |it| it.set("PORT1/state", "1: DOWN").set("PORT1/phys_state", "2: Polling"),
                &["note rdma: mlx5_1:1 is DOWN*cable"],
            ),
            (
                |it| it.set("PORT1/state", "2: INIT").set("PORT1/link_layer", "InfiniBand"),
                &["warning rdma: mlx5_1:1 is INIT*subnet manager"],
            ),
            (
                |it| it.remove("PORT0/gids/3"),
                &["warning rdma: mlx5_0:1 has no RoCE v2 GID*IP address"],
            ),
            (
                |it| it.set("PORT0/rate", "25 Gb/sec (1X EDR)"),
                &["warning rdma:*1 of RoCE at 25 Gb/s*NCCL_IB_HCA"],
            ),
            (|it| it.remove("dev/infiniband"), &["warning rdma:*--device /dev/infiniband"]),
            (|it| it.remove("sys/module"), &["note rdma: nvidia-peermem"]),
        ],
    );
    let server = Server::new("rdma");
    for (name, value, expected) in [
        ("NCCL_IB_GID_INDEX", "3", &[][..]),
        ("NCCL_IB_GID_INDEX", "1", &["=1 on mlx5_0:1 is GID 1 = fe80::*no router", "on mlx5_1:1"]),
        ("NCCL_IB_GID_INDEX", "7", &["warning rdma:*=7 on mlx5_0:1 is empty", "on mlx5_1:1"]),
        (
            "NCCL_IB_HCA",
            "mlx4",
            &["warning rdma: NCCL_IB_HCA=mlx4 leaves none of mlx5_0:1, mlx5_1:1"],
        ),
        ("NCCL_NET", "", &["warning plugins: RDMA ports are active, but TCP*libnccl-net-ib.so"]),
    ] {
        assert_finds(doctor(&server, "--json").env(name, value), expected);
    }
}

#[test]
fn a_driver_that_is_missing_old_or_not_ready_is_found() {
    assert_each(
        "driver",
        &[
            (
                |it| it.remove("GPU0/driver"),
                &["warning driver: GPU 0000:03:00.0 has no kernel driver"],
            ),
            (
                |it| it.remove("GPU0/driver").link("GPU0/driver", "nouveau"),
                &["error driver:*nouveau*blacklist"],
            ),
        ],
    );
    let server = Server::new("driver");
    for (name, value, expected) in [
        ("FERRULE_SIM_FAIL", "cuInit:802", "error driver: cuInit*nvidia-fabricmanager"),
        ("FERRULE_SIM_FAIL", "cuInit:803", "error driver: cuInit*kernel module's version"),
        ("FERRULE_SIM_FAIL", "cuInit:100", "warning driver:*2 GPUs, but CUDA finds none"),
        ("FERRULE_SIM_DRIVER_VERSION", "11080", "error driver:*CUDA 11.8*upgrade"),
        ("FERRULE_SIM_GPUS", "1", "note driver: CUDA sees 1 of the 2 GPUs"),
        ("FERRULE_CUDA_DRIVER", "/nonexistent/libcuda.so", "error driver: cannot load*nonexistent"),
    ] {
        let mut found = complaints(&run(doctor(&server, "--json").env(name, value)));
        found.retain(|line| !line.contains("no effect on Ferrule"));
        assert_match(&found, &[expected]);
    }
    let mut hybrid_cube = doctor(&server, "--json");
    hybrid_cube.env("FERRULE_SIM_TOPOLOGY", "dgx1");
    assert_finds(&mut hybrid_cube, &["note p2p:*no peer access between GPUs 0-5", "no effect"]);
}

#[test]
fn settings_interfaces_and_plugins_are_examined_and_secrets_kept() {
    let server = Server::new("settings");
    for (name, value, expected) in [
        ("NCCL_IB_HAC", "mlx5", &["warning settings: NCCL_IB_HAC*write NCCL_IB_HCA"][..]),
        ("FERRULE_SECRT", "hunter2", &["warning settings: FERRULE_SECRT"]),
        ("NCCL_IB_RETRY_CNT", "13", &["warning settings:*default is used -> give it 0 to 7"]),
        ("NCCL_ALGO", "Rnig", &["error settings: NCCL_ALGO*init fails"]),
        ("NCCL_P2P_DISABLE", "1", &["note settings: NCCL_P2P_DISABLE*unset it"]),
        ("NCCL_NET_PLUGIN", "nosuch", &["warning plugins:*nosuch*no such library"]),
        ("NCCL_TUNER_PLUGIN", "nosuch", &["warning plugins:*nosuch"]),
        ("NCCL_NET", "IB", &["error plugins: NCCL_NET=IB matches no usable network"]),
        ("NCCL_SOCKET_IFNAME", "=nosuch", &["error interfaces:*these are up:*lo", "error plugins"]),
    ] {
        let ended = run(doctor(&server, "--json").env(name, value));
        assert_match(&complaints(&ended), expected);
        assert!(!ended.stdout.contains("hunter2"));
    }
}

#[test]
fn a_slow_first_interface_and_a_bridge_to_nowhere_are_found() {
    let Some(cluster) = Layout::hosts(1).nics(2).start_or_skip() else { return };
    let server = Server::new("interfaces");
    server.set("sys/class/net/eth0/speed", "1000").set("sys/class/net/eth1/speed", "100000");
    let examine = || complaints(&run(&mut on_host(&cluster, 0, &server, "--json")));
    let slow = "note interfaces: eth0 comes first at 1000 Mb/s*NCCL_SOCKET_IFNAME==eth1";
    assert_match(&examine(), &[slow]);
    server.set("sys/class/net/eth0/bridge/stp_state", "0").set("sys/class/net/eth0/brif/veth1", "");
    assert_match(&examine(), &["warning interfaces:*on eth0, a bridge with no NIC", slow]);
    server.set("sys/class/net/veth1/lower_eth9", "");
    assert_match(&examine(), &[slow]);
}

/// Builds C source in the server's folder.
fn compile(server: &Server, name: &str, source: &str, flags: &str) -> PathBuf {
    server.set("source.c", source);
    let mut cc = Command::new(std::env::var("CC").unwrap_or("cc".into()));
    cc.current_dir(&server.0).args(["source.c", "-o", name]).args(flags.split(' '));
    assert!(cc.status().unwrap().success());
    server.0.join(name)
}

#[test]
fn a_plugin_that_crashes_or_hangs_is_a_finding() {
    let server = Server::new("plugins");
    for (call, timeout, expected) in [
        (
            "__builtin_trap()",
            120,
            "error plugins: starting the network plugins ended the process with signal",
        ),
        ("pause()", 1, "error plugins: starting the network plugins did not end within 1 s"),
    ] {
        let source =
            format!("int pause(void); __attribute__((constructor)) void f(void) {{ {call}; }}");
        let plugin = compile(&server, "libbad.so", &source, "-shared -fPIC");
        let mut command = doctor(&server, &format!("--json --timeout {timeout}"));
        let mut found = complaints(&run(command.env("NCCL_NET_PLUGIN", plugin)));
        // On a busy machine, the other workers may miss so short a deadline too.
        found.retain(|line| line.contains(" plugins: "));
        assert_match(&found, &[expected]);
    }
}

#[test]
fn the_libnccl_that_a_program_would_load_is_named() {
    let server = Server::new("library");
    let theirs = "int ncclGetVersion(int* code) { *code = 22105; return 0; }";
    let ours = format!("{theirs} const char* ferruleGetVersionString(void) {{ return \"9.9\"; }}");
    let shared = "-shared -fPIC -Wl,-soname,libnccl.so.2";
    server.set("theirs/.keep", "").set("ours/.keep", "");
    compile(&server, "theirs/libnccl.so.2", theirs, shared);
    let ours = compile(&server, "ours/libnccl.so.2", &ours, shared);
    let main =
        "int ncclGetVersion(int*); int main(void) { int code; return ncclGetVersion(&code); }";
    // This kind of path comes before LD_LIBRARY_PATH, as in PyTorch's wheels.
    let linked = "theirs/libnccl.so.2 -Wl,--disable-new-dtags,-rpath,$ORIGIN/theirs";
    let program = compile(&server, "train", main, linked);
    let examine = |program: &Path| {
        let mut command = doctor(&server, "--json");
        command.arg("--program").arg(program).env("PATH", "/usr/bin:/bin");
        command
    };

    let not_ours =
        "warning library:*train loads*theirs/libnccl.so.2: NCCL 2.21.5, not Ferrule*ferrule run";
    assert_finds(&mut examine(&program), &[not_ours]);
    let preloaded = run(examine(&program).env("LD_PRELOAD", ours));
    assert_match(&complaints(&preloaded), &[]);
    assert!(preloaded.stdout.contains("ours/libnccl.so.2: Ferrule 9.9"), "{preloaded:?}");
    assert_finds(&mut examine("sh".as_ref()), &["note library:*sh is not linked to libnccl.so.2"]);

    // A Python is asked where its PyTorch is.
    let torch = compile(&server, "libtorch_cuda.so", main, &format!("-shared -fPIC {linked}"));
    let source =
        format!("int printf(const char*, ...); int main(void) {{ printf(\"%s\", {torch:?}); }}");
    let python = compile(&server, "python3", &source, "-O0");
    assert_finds(&mut examine(&python), &["warning library: PyTorch of*python3 loads*NCCL 2.21.5"]);
}

#[test]
fn bad_input_is_named() {
    for (arguments, cause) in [
        ("--root /nonexistent", "has no folder sys"),
        ("--program nosuch", "no file nosuch"),
        ("--timeout 0", "--timeout"),
    ] {
        let ended = run(&mut ferrule(&format!("doctor {arguments}")));
        assert!(ended.status == Some(2) && ended.stderr.contains(cause), "{ended:?}");
    }
}

/// Runs the first ranks of a job of `size` as torchrun would, each on its server's own host.
fn launch(ranks: &[(usize, &Server)], size: usize, arguments: &str) -> Option<Vec<Ended>> {
    let cluster = Layout::hosts(3).start_or_skip()?;
    let start = |(rank, &(host, server)): (usize, &(usize, &Server))| {
        let mut command = on_host(&cluster, host, server, arguments);
        command.env("RANK", rank.to_string()).env("WORLD_SIZE", size.to_string());
        command
            .env("MASTER_ADDR", cluster.host(0).address().to_string())
            .env("MASTER_PORT", "29500");
        // One value, however it is spelt.
        command.env("NCCL_PROTO", if rank == 0 { "Simple" } else { "SIMPLE" });
        command.spawn().unwrap()
    };
    let children: Vec<_> = ranks.iter().enumerate().map(start).collect();
    Some(children.into_iter().map(finish).collect())
}

#[test]
fn under_a_launcher_rank_0_reports_how_the_hosts_differ() {
    let [a, b, odd] = ["node-a", "node-b", "node-odd"].map(Server::new);
    odd.set(
        "proc/driver/nvidia/version",
        "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  535.1.2",
    );
    odd.set("sys/class/infiniband/mlx5_1/fw_ver", "28.35.1012").set("GPU0/current_link_width", "8");
    let Some(ended) = launch(&[(0, &a), (1, &b), (2, &odd), (2, &odd)], 4, "--json") else {
        return;
    };
    assert_match(
        &complaints(&ended[0]),
        &[
            "warning pcie: GPU 0000:03:00.0 runs at x8",
            "warning hosts:*GPU link widths: 1 at x16, 1 at x8 on node-odd; 2 at x16 on node-a, node-b",
            "warning hosts:*NVIDIA driver: 535.1.2 on node-odd; 550.54.15 on node-a, node-b",
            "warning hosts:*RDMA firmware: 1 with 28.35.1012, 1 with 28.39.1002 on node-odd;",
        ],
    );
    let report: Value = serde_json::from_str(&ended[0].stdout).unwrap();
    let slow = report["findings"].as_array().unwrap().iter().find(|it| it["severity"] == "warning");
    assert_eq!(slow.unwrap()["hosts"], serde_json::json!(["node-odd"]));
    assert_eq!(report["hosts"].as_array().unwrap().len(), 3);
    assert!(ended[1..].iter().all(|it| it.status == Some(0) && it.stdout.is_empty()), "{ended:?}");

    let alike = launch(&[(0, &a), (1, &b)], 2, "--timeout 120").unwrap().remove(0).text();
    assert!(alike.contains("2 hosts alike in") && alike.contains("RDMA firmware"), "{alike}");
}

#[test]
fn a_host_that_never_comes_leaves_the_others_their_own_reports() {
    let server = Server::new("lonely");
    server.set("GPU0/current_link_width", "8");
    let Some(ended) = launch(&[(0, &server)], 2, "--json --timeout 1") else { return };
    let mut found = complaints(&ended[0]);
    found.retain(|line| !line.contains("did not end within"));
    assert_match(&found, &["warning pcie", "error hosts: lonely could not compare itself*rank 1"]);
}
