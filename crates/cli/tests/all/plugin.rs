use super::*;
use ferrule_testbed::{Cluster, Layout};
use serde_json::Value;

/// Cargo has built it as a dev-dependency, which puts it beside this program.
fn socket_plugin() -> String {
    let path = std::env::current_exe().unwrap().with_file_name("libnccl_net_socket.so");
    path.display().to_string()
}

/// The example C plugin with the fault that `FAULT` names, as `faulty.so` in the folder returned.
fn faulty_plugin(test: &str) -> PathBuf {
    let folder = folder(test);
    compile("faulty.c", &folder.join("faulty.so"), &[]);
    folder
}

#[track_caller]
fn assert_all_passed(run: &Value, sizes: usize) {
    let checks = run["checks"].as_array().unwrap();
    assert_eq!(checks.last().unwrap()["check"], "killed peer", "{run}");
    assert!(checks.len() == 15 && checks.iter().all(|it| it["outcome"] == "passed"), "{run}");
    let speeds = run["speeds"].as_array().unwrap();
    let is_measured =
        |row: &Value| ["latency_us", "bandwidth"].map(|it| row[it].as_f64() > Some(0.0));
    assert!(speeds.len() == sizes && speeds.iter().flat_map(is_measured).all(|it| it), "{run}");
}

#[test]
fn tcp_passes_through_both_faces() {
    let report = run(ferrule("plugin check --max-bytes 2K --json").arg(socket_plugin())).json();
    let runs = report["runs"].as_array().unwrap();
    let abis: Vec<_> = runs.iter().map(|run| &run["abi"]).collect();
    assert_eq!(abis, ["ferruleNetPlugin_v1", "ncclNetPlugin_v12"]);
    assert_eq!((&report["passed"], &runs[1]["device"]), (&true.into(), &"lo".into()));
    runs.iter().for_each(|run| assert_all_passed(run, 2));
}

#[test]
fn a_shipped_plugin_is_found_by_its_name() {
    let prefix = folder("shipped plugin");
    let (program, plugin) = (prefix.join("bin/ferrule"), prefix.join("lib/libnccl-net-socket.so"));
    for (built, place) in [(env!("CARGO_BIN_EXE_ferrule"), &program), (&socket_plugin(), &plugin)] {
        fs::create_dir(place.parent().unwrap()).and_then(|()| fs::hard_link(built, place)).unwrap();
    }
    let mut command = Command::new(program);
    command.args("plugin check libnccl-net-socket.so --only properties --json".split(' '));
    let report = run(command.env_clear().env("NCCL_SOCKET_IFNAME", "lo").stdout(Stdio::piped()));
    assert_eq!(report.json()["runs"][0]["checks"][0]["outcome"], "passed");
}

#[test]
fn a_simulated_nic_passes_on_gpu_memory() {
    for memory in ["gpu", "dma-buf"] {
        let line =
            format!("plugin check libnccl-net-sim.so --memory {memory} --max-bytes 2K --json");
        let report = run(&mut bench::on_gpus(&line)).json();
        assert_eq!(report["memory"], memory);
        report["runs"].as_array().unwrap().iter().for_each(|run| assert_all_passed(run, 2));
    }
}

#[test]
fn planted_faults_are_caught_and_named() {
    let folder = faulty_plugin("planted faults");
    let check = |fault: &str, arguments: &str| {
        let mut command = ferrule(&format!("plugin check faulty.so --max-bytes 2M {arguments}"));
        run(command.current_dir(&folder).env("FAULT", fault))
    };
    let sound = check("none", "--skip speed").text();
    assert!(sound.starts_with("ExampleC through ncclNetPlugin_v12: unix"), "{sound}");
    assert_eq!(sound.matches(" ok\n").count(), 15, "{sound}");
    for (fault, name, words) in [
        ("flipped bit", "sizes", "is wrong at byte 5000"),
        ("flipped bit", "speed", "is wrong at byte 5000"),
        ("crash", "empty messages", "SIGSEGV"),
        ("sigpipe", "close in flight", "SIGPIPE"),
        ("half a message", "killed peer", "message 2, of 2097152 bytes into a receive of"),
    ] {
        let ended = check(fault, &format!("--only {}", name.replace(' ', "-")));
        assert!(ended.status == Some(1) && ended.stdout.contains(words), "{fault}: {ended:?}");
        assert_eq!(ended.stderr, format!("ferrule: the plugin failed: {name}\n"));
    }
}

#[test]
fn bad_input_is_named() {
    let socket = socket_plugin();
    for (arguments, words) in [
        ("./absent.so".into(), "network plugin ./absent.so: cannot open"),
        ("libm.so.6".into(), "it is no network plugin"),
        (format!("{socket} --abi v5"), "expected ferrule, v6 to v12, or all"),
        (format!("{socket} --device 3"), "Socket has no device 3: it found 1"),
        (format!("{socket} --only odrer"), "expected one of properties, listening"),
        (format!("{socket} --only order --skip order"), "nothing to run"),
        (format!("{socket} --max-bytes 5"), "1K or more"),
        (format!("{socket} --listen 127.0.0.1"), "cannot listen at 127.0.0.1"),
    ] {
        let ended = run(&mut ferrule(&format!("plugin check {arguments}")));
        assert!(ended.status == Some(2) && ended.stderr.contains(words), "{ended:?}");
    }
    let mut command = ferrule(&format!("plugin check {socket} --memory gpu"));
    let ended = run(command.envs(ferrule_cuda_sim::environment().unwrap()));
    assert!(ended.status == Some(2) && ended.stderr.contains("only host memory"), "{ended:?}");
}

fn on_two_hosts(cluster: &Cluster, arguments: [&str; 2]) -> [Ended; 2] {
    let start = |(host, flag): (usize, &str)| {
        let mut command = cluster.host(host).command(env!("CARGO_BIN_EXE_ferrule"));
        command.args(["plugin", "check", &socket_plugin(), flag]);
        command.arg(format!("{}:7000", cluster.host(0).address())).args(arguments[host].split(' '));
        command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    };
    [(0, "--listen"), (1, "--connect")].map(start).map(finish)
}

#[test]
fn two_hosts_check_together_and_must_agree() {
    let Some(cluster) = Layout::hosts(2).nics(2).start_or_skip() else { return };
    for ended in on_two_hosts(&cluster, ["--abi ferrule --device 1 --max-bytes 300K --json"; 2]) {
        let run = &ended.json()["runs"][0];
        assert_eq!(run["device"], "eth1");
        assert_all_passed(run, 3);
    }
    for ended in on_two_hosts(&cluster, ["--only order", "--only tags"]) {
        assert!(
            ended.status == Some(2) && ended.stderr.contains("differ in the checks"),
            "{ended:?}"
        );
    }
    // The data's path is dead, though the hosts can talk.
    cluster.host(1).nic(1).cut().unwrap();
    for ended in on_two_hosts(&cluster, ["--abi v8 --device 1 --only order --timeout 0.5"; 2]) {
        assert!(ended.status == Some(1) && ended.stdout.contains("FAILED"), "{ended:?}");
    }
}

/// Runs `command` with all its traffic on the faulty plugin in `folder`, in slices of 8 KiB.
fn over_faulty(folder: &Path, fault: &str, command: &mut Command) -> Ended {
    command.env("NCCL_NET_PLUGIN", folder.join("faulty.so")).env("NCCL_NET", "ExampleC");
    command.env("NCCL_SHM_DISABLE", "1").env("NCCL_P2P_DISABLE", "1");
    run(command.env("NCCL_BUFFSIZE", "65536").env("FAULT", fault))
}

#[track_caller]
fn assert_exact_despite(ended: Ended, words: &str) {
    assert!(ended.stderr.contains(words) || ended.stdout.contains(words), "{ended:?}");
    assert!(ended.text().contains("# Out of bounds values : 0 OK"));
}

#[test]
fn collectives_stay_exact_over_a_plugin_whose_connections_keep_breaking() {
    let folder = faulty_plugin("flaky");
    let on_hosts = ferrule("bench -g 3 --collective all -b 8 -e 200K -f 160 -n 1 -w 0 -c 2");
    for mut command in [on_hosts, bench::on_gpus("bench -b 200K -e 200K -n 1 -w 0 -c 3")] {
        assert_exact_despite(over_faulty(&folder, "flaky", &mut command), "resumed on unix");
    }
    let ended = over_faulty(&folder, "dead", &mut ferrule("bench -g 2 -e 8"));
    assert_eq!(ended.status, Some(1), "{ended:?}");
    for words in ["no device of ExampleC gets through", "the card is on fire"] {
        assert!(ended.stderr.contains(words), "{ended:?}");
    }
}

#[test]
fn a_plugin_may_raise_sigpipe_on_an_acknowledgement_or_set_the_protocol() {
    let folder = faulty_plugin("habits");
    for (fault, words) in [("signals", "raising SIGPIPE"), ("sets protocol", "NCCL_PROTO=simple")] {
        let mut command = ferrule("bench -g 2 --collective broadcast -b 40K -e 40K -n 1 -w 0");
        assert_exact_despite(over_faulty(&folder, fault, command.env("NCCL_DEBUG", "INFO")), words);
    }
}

#[test]
fn a_profiler_plugin_is_refused_by_name() {
    let ended = run(ferrule("bench -g 2 -e 8").env("NCCL_PROFILER_PLUGIN", "inspector"));
    assert_exact_despite(ended, "Skipping profiler plugin inspector");
}
