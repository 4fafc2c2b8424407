//! Tuner plugins, seen through the log of `ferrule bench`.

use super::*;

/// A folder with the test tuner of each of these versions, as `libnccl-tuner-vN.so`.
fn tuners(test: &str, versions: &[u32]) -> PathBuf {
    let folder = folder(test);
    for version in versions {
        let library = folder.join(format!("libnccl-tuner-v{version}.so"));
        compile("tuner.c", &library, &[&format!("-DV={version}")]);
    }
    folder
}

fn tuned(mut command: Command, folder: &Path, version: u32, tune: &str) -> Command {
    command.env("NCCL_TUNER_PLUGIN", format!("./libnccl-tuner-v{version}.so")).env("TUNE", tune);
    command.env("NCCL_DEBUG", "INFO").env("NCCL_DEBUG_SUBSYS", "INIT,TUNING").current_dir(folder);
    command
}

/// The log of a run whose results were right.
#[track_caller]
fn log(command: &mut Command) -> String {
    let ended = run(command);
    assert!(ended.status == Some(0) && ended.stdout.contains(": 0 OK"), "{ended:?}");
    ended.stdout + &ended.stderr
}

const SWEEP: &str = "bench -g 3 -b 64 -e 64K -f 1024 -n 1 -w 0";
const TREE_ON_TWO_CHANNELS: &str = "0 2 0 2";

#[test]
fn each_version_overrules_the_model_on_all_ranks() {
    let folder = tuners("each tuner", &[3, 4, 5, 6]);
    for version in 3..=6 {
        let log = log(&mut tuned(ferrule(SWEEP), &folder, version, TREE_ON_TWO_CHANNELS));
        for words in [
            &format!("Using tuner Test (v{version})"),
            "tuning 3 ranks on 1 host",
            "asked about function 4, 65536 bytes",
            "Algo Tree proto Simple channels 2",
            // It left the small call alone.
            "(16 x float32, sum): Algo OneShot",
            "tuner finalized",
        ] {
            assert_eq!(log.matches(words).count(), 3, "v{version}, {words}: {log}");
        }
    }
}

#[test]
fn gpu_ranks_follow_a_tuner_too() {
    let command = bench::on_gpus("bench --collective all_gather -b 8K -e 8K -n 1 -w 0");
    let log = log(&mut tuned(command, &tuners("gpu tuner", &[4]), 4, "6 0 0 2"));
    for words in ["asked about function 2, 8192 bytes", "Algo PAT proto LL channels 2"] {
        assert_eq!(log.matches(words).count(), 2, "{words}: {log}");
    }
}

#[test]
fn settings_come_before_a_tuner_and_what_cannot_run_is_not_taken() {
    let folder = tuners("limited tuner", &[5]);
    let mut command = tuned(ferrule(SWEEP), &folder, 5, "0 2 0 9");
    let forced = log(command.env("NCCL_ALGO", "Ring").env("NCCL_MAX_NCHANNELS", "3"));
    assert!(!forced.contains("Algo Tree") && forced.contains("channels 3"), "{forced}");
    // NVLS, then a ring with LL128.
    for tune in ["4 2 0 0", "1 1 0 0"] {
        let log = log(&mut tuned(ferrule(SWEEP), &folder, 5, tune));
        assert!(!log.contains("Algo Ring") && !log.contains("Algo Tree"), "{log}");
    }
}

#[test]
fn a_tuner_is_found_by_its_short_name_or_in_the_network_plugin() {
    let folder = tuners("found tuner", &[4]);
    for (name, value, is_used) in [
        ("NCCL_TUNER_PLUGIN", "v4", true),
        ("NCCL_NET_PLUGIN", "libnccl-tuner-v4.so", true),
        ("NCCL_TUNER_PLUGIN", "none", false),
    ] {
        let mut command = tuned(ferrule(SWEEP), &folder, 4, TREE_ON_TWO_CHANNELS);
        command.env_remove("NCCL_TUNER_PLUGIN").env("LD_LIBRARY_PATH", &folder);
        let log = log(command.env("NCCL_NET_PLUGIN", "libnccl-tuner-v4.so").env(name, value));
        assert_eq!(log.contains("Algo Tree"), is_used, "{name}={value}: {log}");
    }
}

#[test]
fn a_tuner_that_fails_is_named() {
    let folder = tuners("failing tuner", &[2, 6]);
    for (version, tune, words) in [
        (2, "", "exports ncclTunerPlugin_v2, not ncclTunerPlugin_v3 to _v6"),
        (9, "", "libnccl-tuner-v9.so of NCCL_TUNER_PLUGIN: no such library"),
        (6, "asking fails", "the tuner Test's getCollInfo returned ncclSystemError"),
    ] {
        let log = log(&mut tuned(ferrule(SWEEP), &folder, version, tune));
        let warnings = log.lines().filter(|line| line.contains("WARN") && line.contains(words));
        assert_eq!(warnings.count(), 3, "{words}: {log}");
    }
    for (tune, words) in
        [("init fails", "no table for this cluster"), ("at odds", "ranks disagree")]
    {
        let ended = run(&mut tuned(ferrule(SWEEP), &folder, 6, tune));
        assert!(ended.status != Some(0) && ended.stderr.contains(words), "{ended:?}");
    }
}
