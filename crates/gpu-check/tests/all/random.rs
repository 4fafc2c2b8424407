//! The random programs that host ranks run, on simulated GPUs. `PROPTEST_CASES` and
//! `PROPTEST_RNG_SEED` try others.

use crate::harness::is_simulated;
use crate::program::{Program, Script, programs};
use anyhow::Result;
use ferrule::raw::{self, Handle};
use ferrule::{Config, Device};
use ferrule_cuda::{Buffer, Driver, Stream};
use proptest::prelude::*;
use proptest::test_runner::{self, RngSeed, TestRunner};
use std::{env, thread};

/// A rank's communicators, where it is a member, and what it has on its GPU.
struct Rank {
    number: usize,
    handles: Vec<Option<Handle>>,
    arena: Buffer,
    stream: Stream,
}

fn join(program: &Program, members: &[usize], ranks: &[Rank]) -> Result<Vec<Handle>> {
    let (id, size) = (Config::default().unique_id()?, members.len() as i64);
    let handles = members.iter().zip(0..).map(|(&member, rank)| {
        let config = Config::default()
            .device(Device::Cuda(ranks[member].arena.context().device().ordinal()))
            // Zeroing FIFOs of the usual size would take most of the time.
            .default_setting("NCCL_BUFFSIZE", "32768")
            .setting("NCCL_HOSTID", &program.hosts[member].to_string());
        let config =
            program.settings.iter().fold(config, |all, (name, value)| all.setting(name, value));
        Handle::join(&[id], rank, size, &config)
    });
    let handles = handles.collect::<Result<Vec<_>, _>>()?;
    Handle::finish_init(&handles)?;
    Ok(handles)
}

/// Makes all of `ranks`' calls on this thread. Then they leave, whether or not their peers are done.
fn drive(script: &Script, ranks: &[Rank]) -> Result<()> {
    for group in &script.groups {
        raw::group_start();
        for rank in ranks {
            for (which, mut request) in
                script.requests(group, rank.number, rank.arena.address() as usize)
            {
                request.stream.handle = rank.stream.handle().raw();
                // SAFETY: the script stays within the arenas. An error comes again from the end.
                let _ = unsafe { rank.handles[which].as_ref().unwrap().submit(&request) };
            }
        }
        raw::group_end()?;
    }
    let handles = || ranks.iter().flat_map(|rank| rank.handles.iter().flatten());
    while !ranks
        .iter()
        .try_fold(true, |idle, rank| rank.stream.is_idle().map(|this| idle && this))?
    {
        handles().try_for_each(|handle| handle.status().map(drop))?;
        thread::sleep(std::time::Duration::from_millis(1));
    }
    handles().for_each(Handle::destroy);
    Ok(())
}

fn run(
    program: &Program,
    script: &Script,
    one_thread: bool,
    registering: u8,
) -> Result<Vec<Vec<u8>>> {
    let (driver, mut ranks) = (Driver::load(None)?.expect("the simulator has GPUs"), Vec::new());
    for (number, bytes) in script.arenas.iter().enumerate() {
        let context = driver.device(number as u32 % driver.device_count()?)?.primary_context()?;
        let (arena, stream) = (Buffer::new(&context, bytes.len())?, Stream::new(&context)?);
        arena.write(0, bytes, &stream)?;
        ranks.push(Rank { number, handles: vec![None; script.communicators.len()], arena, stream });
    }
    for (which, members) in script.communicators.iter().enumerate() {
        for (handle, &member) in join(program, members, &ranks)?.into_iter().zip(members) {
            // Peers map it while the first calls run.
            if registering >> member & 1 == 1 {
                let arena = &ranks[member].arena;
                handle.register(arena.address() as usize, arena.bytes())?;
            }
            ranks[member].handles[which] = Some(handle);
        }
    }
    let outcome = thread::scope(|scope| {
        let shares = ranks.chunks(if one_thread { ranks.len() } else { 1 });
        let threads = Vec::from_iter(shares.map(|ranks| scope.spawn(|| drive(script, ranks))));
        threads.into_iter().try_for_each(|thread| thread.join().expect("no rank panics"))
    });
    ranks.iter().flat_map(|rank| rank.handles.iter().flatten()).for_each(Handle::abort);
    outcome?;
    let read = |rank: &Rank| {
        let mut bytes = vec![0; script.arenas[rank.number].len()];
        Ok(rank.arena.read(0, &mut bytes, &rank.stream).map(|()| bytes)?)
    };
    ranks.iter().map(read).collect()
}

/// Runs the calling test again in a process that has the simulator, set up by `machine`.
fn agree_with_the_model(seed: u64, machine: &[(&str, &str)]) {
    if !is_simulated(machine) {
        return;
    }
    let config = test_runner::Config {
        cases: 12,
        rng_seed: RngSeed::Fixed(seed),
        failure_persistence: None,
        max_shrink_time: 30_000,
        ..Default::default()
    };
    // Ranks that share a GPU are sure to run together only when one thread drives them.
    let shared = env::var("FERRULE_SIM_GPUS").is_ok_and(|gpus| gpus != "6");
    let cases = (programs(6, 2, 40_000), any::<[bool; 2]>(), any::<u8>());
    let mut runner = TestRunner::new(test_runner::contextualize_config(config));
    let outcome = runner.run(&cases, |(program, [any_address, one_thread], registering)| {
        let script = Script::new(&program, any_address);
        let arenas = run(&program, &script, one_thread || shared, registering);
        let arenas = arenas.map_err(|error| TestCaseError::fail(error.to_string()))?;
        script.check(&arenas).map_err(TestCaseError::fail)
    });
    outcome.unwrap_or_else(|failure| panic!("{failure}"));
}

#[test]
fn programs_agree_with_the_model_on_an_nvswitch_with_weak_memory() {
    agree_with_the_model(1, &[("FERRULE_SIM_WEAK", "1")]);
}

#[test]
fn programs_agree_with_the_model_on_a_cube_mesh_with_weak_memory() {
    agree_with_the_model(2, &[("FERRULE_SIM_TOPOLOGY", "dgx1"), ("FERRULE_SIM_WEAK", "4")]);
}

#[test]
fn programs_agree_with_the_model_on_pcie_with_weak_memory() {
    agree_with_the_model(3, &[("FERRULE_SIM_TOPOLOGY", "pcie"), ("FERRULE_SIM_WEAK", "2")]);
}

#[test]
fn programs_agree_with_the_model_over_gpudirect_with_weak_memory() {
    let nics = [("NCCL_NET_PLUGIN", "sim"), ("NCCL_NET_GDR_LEVEL", "SYS")];
    agree_with_the_model(5, &[nics[0], nics[1], ("FERRULE_SIM_WEAK", "3")]);
}

#[test]
fn programs_agree_with_the_model_on_shared_gpus() {
    agree_with_the_model(4, &[("FERRULE_SIM_GPUS", "2")]);
}
