//! Builds the C cases of `tests/c`, and runs them over ranks, transports and algorithms.

use crate::harness::{self, DEADLINE_SECONDS, dist, named, nvidia, run, test, tool};
use anyhow::{Result, anyhow, ensure};
use libtest_mimic::Trial;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use std::sync::{Mutex, OnceLock};
use std::{fmt, fs};

/// Who runs each rank.
#[derive(Clone, Copy)]
enum Launch {
    Processes,
    Threads,
    OneThread,
}

#[derive(Clone, Copy, PartialEq)]
enum Transport {
    Shm,
    Tcp,
    /// Two pretended hosts: shared memory within each, TCP between them.
    Mixed,
}

use Launch::*;
use Transport::*;

/// One run of a C case.
#[derive(Clone)]
pub(crate) struct Run {
    case: String,
    ranks: u32,
    launch: Launch,
    transport: Transport,
    settings: Vec<(&'static str, &'static str)>,
}

impl Run {
    pub(crate) fn new(case: &str, ranks: u32) -> Self {
        Self { case: case.into(), ranks, launch: Processes, transport: Shm, settings: Vec::new() }
    }

    fn with(mut self, name: &'static str, value: &'static str) -> Self {
        self.settings.push((name, value));
        self
    }

    /// This run on each transport; a mix takes three ranks.
    fn on_each_transport(self) -> impl Iterator<Item = Self> {
        let transports = [Shm, Tcp, Mixed].into_iter().take(self.ranks as usize);
        transports.map(move |transport| Self { transport, ..self.clone() })
    }

    fn launch_word(&self) -> &'static str {
        ["processes", "threads", "one-thread"][self.launch as usize]
    }

    /// Runs `program` on the library in `lib`, and returns all that it printed.
    fn execute(&self, program: &Path, lib: &Path, seconds: u32) -> Result<String> {
        let mut command = harness::client(seconds, program, lib);
        command.args([&self.case, &self.ranks.to_string()]).arg(self.launch_word());
        command.arg(if self.transport == Mixed { "2" } else { "1" });
        // malloc counts what its per-thread caches hold as in use, which would hide a small leak.
        command.env("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0");
        if self.transport == Tcp {
            command.env("NCCL_SHM_DISABLE", "1");
        }
        run(command.envs(self.settings.iter().copied()))
    }

    pub(crate) fn output(&self) -> Result<String> {
        self.execute(program()?, &dist("lib")?, DEADLINE_SECONDS)
    }

    fn test(self) -> Trial {
        test(&self.to_string(), move || self.output().map(drop))
    }

    /// Also sees in the log that data went the intended way, and no other.
    fn test_with_proof_of_transport(self) -> Trial {
        test(&self.to_string(), move || {
            let log = self.clone().with("NCCL_DEBUG", "INFO").output()?;
            let used = (log.contains("via SHM"), log.contains("via NET/Socket"));
            let intended = (self.ranks > 1 && self.transport != Tcp, self.transport != Shm);
            ensure!(used == intended, "(SHM, TCP) were used {used:?}, not {intended:?}:\n{log}");
            Ok(())
        })
    }

    /// Also sees in the log that every all-reduce was planned with `words`.
    fn test_with_proof_of_method(self, words: String) -> Trial {
        test(&self.to_string(), move || self.check_method(&words))
    }

    fn check_method(self, words: &str) -> Result<()> {
        let log = self.with("NCCL_DEBUG", "INFO").with("NCCL_DEBUG_SUBSYS", "TUNING").output()?;
        let plans: Vec<_> = log.lines().filter(|line| line.contains("AllReduce(")).collect();
        let obeyed = !plans.is_empty() && plans.iter().all(|plan| plan.contains(words));
        ensure!(obeyed, "not all were planned with{words}:\n{log}");
        Ok(())
    }

    /// These take gigabytes, so they take turns.
    fn large_test(self) -> Trial {
        static TURN: Mutex<()> = Mutex::new(());
        test(&self.to_string(), move || {
            let _turn = TURN.lock();
            self.execute(program()?, &dist("lib")?, 5 * DEADLINE_SECONDS).map(drop)
        })
    }
}

impl fmt::Display for Run {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let transport = ["shm", "tcp", "mixed"][self.transport as usize];
        write!(f, "c::{}::{}_{}_{transport}", self.case, self.ranks, self.launch_word())?;
        self.settings.iter().try_for_each(|(_, value)| write!(f, "_{value}"))
    }
}

pub(crate) fn tests() -> Vec<Trial> {
    let listed = match listed_cases() {
        Ok(listed) => listed,
        Err(error) => return vec![test("c::all", || Err(error))],
    };
    let others = named!("c":
        cases_built_with_nvidias_header_run_on_our_library,
        the_socket_plugin_is_loaded_from_beside_the_library,
        a_lone_library_still_has_tcp,
        the_shipped_aggregator_reduces_every_type_and_operator,
        a_collnet_that_cannot_be_used_is_explained_once,
        without_a_driver_ranks_are_host_ranks,
    );
    [listed, all_reduce_matrix(), forced_methods(), small_matrices(), others]
        .into_iter()
        .flatten()
        .collect()
}

/// The cases that state their own number of ranks.
fn listed_cases() -> Result<Vec<Trial>> {
    let list = run(harness::client(DEADLINE_SECONDS, program()?, &dist("lib")?).arg("--list"))?;
    let mut tests = Vec::new();
    for line in list.lines().rev() {
        let words: Vec<_> = line.split(' ').collect();
        let run = Run::new(words[0], words[1].parse()?);
        match words[2..] {
            _ if run.ranks == 0 => {}
            ["each-transport"] => tests.extend(run.on_each_transport().map(Run::test)),
            ["slow"] => tests.push(run.large_test().with_ignored_flag(true)),
            [] => tests.push(run.test()),
            _ => return Err(anyhow!("unknown options in: {line}")),
        }
    }
    Ok(tests)
}

fn all_reduce_matrix() -> Vec<Trial> {
    let mut tests = Vec::new();
    for ranks in [1, 2, 3, 5, 8] {
        for launch in [Processes, Threads, OneThread] {
            for run in (Run { launch, ..Run::new("all_reduce_sweep", ranks) }).on_each_transport() {
                let large = Run { case: "all_reduce_256_mib".into(), ..run.clone() };
                let always = matches!(
                    (ranks, launch, run.transport),
                    (2, Processes, Shm | Tcp) | (3, Threads, Mixed) | (2, OneThread, Shm)
                );
                tests.push(run.test_with_proof_of_transport());
                tests.push(large.large_test().with_ignored_flag(!always));
            }
        }
    }
    tests
}

fn forced_methods() -> Vec<Trial> {
    // Only GPUs have LL128; host ranks must run on without it.
    let mut tests = vec![Run::new("all_reduce_sweep", 3).with("NCCL_PROTO", "LL128").test()];
    for algorithm in ["Ring", "Tree", "PAT", "OneShot", "TwoShot", "Hierarchical"] {
        let forced = |case, ranks, transport| {
            Run { transport, ..Run::new(case, ranks) }.with("NCCL_ALGO", algorithm)
        };
        for protocol in ["LL", "Simple"] {
            let runs = [
                forced("all_reduce_sweep", 2, Shm),
                forced("all_reduce_sweep", 5, Mixed),
                forced("every_collective_and_root", 3, Mixed),
            ];
            // PAT has no all-reduce, which is then left to the automatic choice.
            let words = match algorithm {
                "PAT" => format!(" proto {protocol} "),
                _ => format!(" Algo {algorithm} proto {protocol} "),
            };
            let runs = runs.map(|run| run.with("NCCL_PROTO", protocol));
            tests.extend(runs.map(|run| run.test_with_proof_of_method(words.clone())));
        }
        let runs = [
            forced("every_collective_and_root", 8, Shm),
            forced("pre_mul_sum_with_both_kinds_of_scalar", 4, Mixed),
            forced("all_ranks_get_the_same_bits_from_an_inexact_sum", 5, Shm),
            forced("every_collective_on_mapped_and_registered_buffers", 3, Shm),
        ];
        tests.extend(runs.map(Run::test));
    }
    tests
}

fn small_matrices() -> Vec<Trial> {
    let mut runs = vec![Run::new("pre_mul_sum_with_both_kinds_of_scalar", 1)];
    for case in ["every_collective_and_root", "every_collective_on_mapped_and_registered_buffers"] {
        runs.extend([1, 2, 5].into_iter().flat_map(|n| Run::new(case, n).on_each_transport()));
        runs.extend([Threads, OneThread].map(|launch| Run { launch, ..Run::new(case, 3) }));
    }
    runs.into_iter().map(Run::test).collect()
}

fn cases_built_with_nvidias_header_run_on_our_library() -> Result<()> {
    // Ours comes last, and so gives only the headers that NVIDIA lacks.
    let headers = [nvidia("nccl/include")?, nvidia("cu13/include")?, dist("include")?];
    let program = compile("with-nvidias-header", &headers)?;
    for run in [
        Run::new("versions_and_error_strings", 1),
        Run::new("every_collective_and_root", 3),
        Run::new("every_type_and_operator", 4),
        Run::new("config_forms_take_no_config_or_any_hints", 3),
        Run::new("non_blocking_calls_return_before_the_peer_arrives", 2),
        Run::new("a_simulated_group_is_estimated_and_not_run", 2),
    ] {
        run.execute(&program, &dist("lib")?, DEADLINE_SECONDS)?;
    }
    Ok(())
}

const PLUGIN: &str = "libnccl-net-socket.so";

/// The log of a sweep over TCP, with the dynamic loader's account of the libraries that it starts.
fn sweep_over_tcp(lib: &Path) -> Result<String> {
    let run = Run { transport: Tcp, ..Run::new("all_reduce_sweep", 2) };
    let run = run.with("NCCL_DEBUG", "INFO").with("LD_DEBUG", "files");
    let log = run.execute(program()?, lib, DEADLINE_SECONDS)?;
    ensure!(log.contains("via NET/Socket"), "TCP was not used:\n{log}");
    Ok(log)
}

fn the_socket_plugin_is_loaded_from_beside_the_library() -> Result<()> {
    let log = sweep_over_tcp(&dist("lib")?)?;
    let plugin = dist("lib")?.join(PLUGIN).display().to_string();
    ensure!(log.contains(&format!("calling init: {plugin}")), "{plugin} was not loaded:\n{log}");
    let is_named = log.lines().any(|line| line.contains("INFO") && line.contains(&plugin));
    ensure!(is_named, "the log does not name {plugin}:\n{log}");
    Ok(())
}

fn a_lone_library_still_has_tcp() -> Result<()> {
    let folder = harness::scratch("lone")?;
    fs::copy(dist("lib/libnccl.so.2")?, folder.join("libnccl.so.2"))?;
    let log = sweep_over_tcp(&folder)?;
    let mut started = log.lines().filter(|line| line.contains("calling init:"));
    ensure!(!started.any(|line| line.contains(PLUGIN)), "a plugin was found after all:\n{log}");
    Ok(())
}

/// `ferrule aggregator` on loopback, until this is dropped.
struct Aggregator(Child);

impl Aggregator {
    /// Also gives a run of `case` that asks for it.
    fn start(case: &str) -> Result<(Self, Run)> {
        let mut command = harness::client(DEADLINE_SECONDS, dist("bin/ferrule")?, &dist("lib")?);
        command.args(["aggregator", "--listen", "127.0.0.1:0"]).env("FERRULE_SECRET", "sesame");
        let mut server = Self(command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?);
        let mut line = String::new();
        BufReader::new(server.0.stdout.as_mut().expect("it is piped")).read_line(&mut line)?;
        let address = line.leak().trim().trim_start_matches("listening at ");
        let run = Run { transport: Mixed, ..Run::new(case, 4) }.with("NCCL_ALGO", "CollNet");
        let run = run.with("FERRULE_AGGREGATOR_SECRET", "sesame");
        Ok((server, run.with("FERRULE_AGGREGATORS", address)))
    }
}

impl Drop for Aggregator {
    fn drop(&mut self) {
        // Not `Child::kill`: `timeout` passes only a signal that it can catch on to the program.
        let _ = tool("sh").args(["-c", &format!("kill {}", self.0.id())]).status();
        let _ = self.0.wait();
    }
}

fn the_shipped_aggregator_reduces_every_type_and_operator() -> Result<()> {
    for case in ["every_type_and_operator", "pre_mul_sum_with_both_kinds_of_scalar"] {
        let (_server, run) = Aggregator::start(case)?;
        run.check_method(" Algo CollNet")?;
    }
    Ok(())
}

fn a_collnet_that_cannot_be_used_is_explained_once() -> Result<()> {
    let (server, run) = Aggregator::start("all_ranks_get_the_same_bits_from_an_inexact_sum")?;
    let explains = |run: Run, reason: &str| {
        let log = run.output()?;
        let warnings: Vec<_> = log.lines().filter(|line| line.contains("CollNet was")).collect();
        ensure!(matches!(warnings[..], [only] if only.contains(reason)), "not {reason:?}:\n{log}");
        Ok(())
    };
    explains(Run { transport: Shm, ..run.clone() }, "all ranks are on one host")?;
    for (name, value, reason) in [
        ("NCCL_COLLNET_NODE_THRESHOLD", "3", "the job has 2 hosts"),
        ("NCCL_COLLNET_ENABLE", "0", "NCCL_COLLNET_ENABLE is 0"),
        ("FERRULE_DETERMINISTIC", "1", "FERRULE_DETERMINISTIC=1 needs"),
        ("FERRULE_AGGREGATORS", "", "no plugin offers a CollNet"),
        ("FERRULE_AGGREGATOR_SECRET", "", "aggregators require a secret"),
        ("FERRULE_AGGREGATOR_SECRET", "barley", "the secrets differ"),
    ] {
        explains(run.clone().with(name, value), reason)?;
    }
    drop(server);
    explains(run, "Connection refused")
}

fn without_a_driver_ranks_are_host_ranks() -> Result<()> {
    // The second setting hides the GPUs of a machine that has some.
    let run = Run::new("a_host_rank_describes_itself", 3).with("FERRULE_DEVICE", "");
    run.with("CUDA_VISIBLE_DEVICES", "").output().map(drop)
}

/// The cases, built with our own headers.
pub(crate) fn program() -> Result<&'static Path> {
    static PROGRAM: OnceLock<Result<PathBuf, String>> = OnceLock::new();
    let headers = [dist("include")?];
    let built = PROGRAM.get_or_init(|| compile("cases", &headers).map_err(|e| format!("{e:#}")));
    built.as_deref().map_err(|error| anyhow!("{error}"))
}

/// Builds `tests/c` unless the program is newer than all that goes into it.
fn compile(name: &str, headers: &[PathBuf]) -> Result<PathBuf> {
    let files_in = |folder: PathBuf| -> Result<Vec<PathBuf>> {
        fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect()
    };
    let sources = files_in(harness::root().join("tests/c"))?;
    let program = harness::scratch("c")?.join(name);
    let changed = |path: &PathBuf| path.metadata().and_then(|file| file.modified()).ok();
    let inputs = [sources.clone(), files_in(dist("include")?)?, vec![std::env::current_exe()?]];
    if changed(&program) > inputs.iter().flatten().filter_map(changed).max() {
        return Ok(program);
    }

    let draft = program.with_extension(std::process::id().to_string());
    let mut cc = tool("cc");
    cc.args([
        "-std=gnu11",
        "-O1",
        "-g",
        "-pthread",
        "-Wall",
        "-Werror=implicit-function-declaration",
    ]);
    cc.arg(concat!("-DFERRULE_VERSION=\"", env!("CARGO_PKG_VERSION"), "\""));
    for folder in headers {
        cc.arg("-I").arg(folder);
    }
    cc.args(sources.iter().filter(|path| path.extension().is_some_and(|end| end == "c")));
    run(cc.arg("-o").arg(&draft).arg("-L").arg(dist("lib")?).args(["-lnccl", "-lm"]))?;
    fs::rename(draft, &program)?;
    Ok(program)
}
