//! Random programs agree with the model. `PROPTEST_CASES` and `PROPTEST_RNG_SEED` try others.

use crate::harness::{config, in_time, threads};
use crate::program::{Program, Script, programs};
use ferrule::raw::{self, Handle};
use ferrule::{Buffer, Result};
use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use std::ops::DerefMut;

/// A rank's communicators, where it is a member, and its arena's address.
struct Rank {
    number: usize,
    handles: Vec<Option<Handle>>,
    arena: usize,
}

fn join(program: &Program, members: &[usize]) -> Result<Vec<Handle>> {
    let (id, size) = (config().unique_id()?, members.len() as i64);
    let handles = members.iter().zip(0..).map(|(&member, rank)| {
        let config = config().setting("NCCL_HOSTID", &program.hosts[member].to_string());
        let config =
            program.settings.iter().fold(config, |all, (name, value)| all.setting(name, value));
        Handle::join(&[id], rank, size, &config)
    });
    let handles = handles.collect::<Result<Vec<_>>>()?;
    Handle::finish_init(&handles).map(|_| handles)
}

/// Makes all of `ranks`' calls on this thread. Then they leave, whether or not their peers are done.
fn drive(script: &Script, ranks: &[Rank]) -> Result<()> {
    let outcome = script.groups.iter().try_for_each(|group| {
        let calls = Vec::from_iter(ranks.iter().flat_map(|rank| {
            let requests = script.requests(group, rank.number, rank.arena).into_iter();
            requests.map(|(which, request)| (rank.handles[which].as_ref().unwrap(), request))
        }));
        // SAFETY: the script stays within the arenas, which are left alone until all ranks are done.
        let submit = |(handle, request): &(&Handle, _)| unsafe { handle.submit(request) }.map(drop);
        if let [only] = &calls[..] {
            return submit(only);
        }
        raw::group_start();
        let added = calls.iter().try_for_each(submit);
        raw::group_end().and(added)
    });
    ranks.iter().flat_map(|rank| rank.handles.iter().flatten()).for_each(Handle::destroy);
    outcome
}

/// Runs the script, and gives the arenas. Ranks in the mask `shared` keep theirs in a [`Buffer`].
fn run(program: &Program, script: &Script, one_thread: bool, shared: u8) -> Result<Vec<Vec<u8>>> {
    let (mut arenas, mut ranks) = (Vec::<Box<dyn DerefMut<Target = [u8]>>>::new(), Vec::new());
    for (number, bytes) in script.arenas.iter().enumerate() {
        arenas.push(match shared >> number & 1 {
            0 => Box::new(vec![0; bytes.len()]),
            _ => Box::new(Buffer::zeroed(bytes.len())?),
        });
        arenas[number].copy_from_slice(bytes);
        let arena = arenas[number].as_mut_ptr().expose_provenance();
        ranks.push(Rank { number, handles: vec![None; script.communicators.len()], arena });
    }
    for (which, members) in script.communicators.iter().enumerate() {
        for (handle, &member) in join(program, members)?.into_iter().zip(members) {
            ranks[member].handles[which] = Some(handle);
        }
    }
    let shares = ranks.chunks(if one_thread { ranks.len() } else { 1 });
    threads(shares, |ranks| drive(script, ranks)).into_iter().collect::<Result<()>>()?;
    Ok(arenas.iter().map(|arena| arena.to_vec()).collect())
}

fn runner(cases: u32, seed: u64) -> TestRunner {
    let ours = Config {
        cases,
        rng_seed: RngSeed::Fixed(seed),
        failure_persistence: None,
        max_shrink_iters: 2000,
        max_shrink_time: 30_000,
        ..Config::default()
    };
    TestRunner::new(proptest::test_runner::contextualize_config(ours))
}

fn agree_with_the_model(one_thread: bool) {
    let cases = (programs(8, 3, 600_000), any::<bool>(), any::<u8>());
    let outcome = runner(300, one_thread.into()).run(&cases, |(program, any_address, shared)| {
        let script = Script::new(&program, any_address);
        let arenas = in_time(|| run(&program, &script, one_thread, shared))?;
        script.check(&arenas).map_err(TestCaseError::fail)
    });
    outcome.unwrap_or_else(|failure| panic!("{failure}"));
}

#[test]
fn programs_on_a_thread_for_each_rank_agree_with_the_model() {
    agree_with_the_model(false);
}

#[test]
fn programs_on_one_thread_agree_with_the_model() {
    agree_with_the_model(true);
}

#[test]
fn the_model_objects_to_lost_and_stray_writes() {
    let mut runner = TestRunner::deterministic();
    for _ in 0..20 {
        let program = programs(4, 1, 2000).new_tree(&mut runner).unwrap().current();
        let script = Script::new(&program, false);
        let mut arenas = in_time(|| run(&program, &script, true, 0)).unwrap();
        script.check(&arenas).unwrap();
        for (rank, before) in script.arenas.iter().enumerate() {
            let after = std::mem::replace(&mut arenas[rank], before.clone());
            assert_eq!(script.check(&arenas).is_ok(), after == *before, "{program:?}");
            arenas[rank] = after;
        }
        *arenas[0].last_mut().unwrap() ^= 1;
        assert!(script.check(&arenas).unwrap_err().contains("which no call writes"));
    }
}
