//! What a call has sent may be lost after the call has ended, and its buffers are reused.

use crate::harness::{Transport, alone, assert_works, ranks};
use ferrule::{Communicator, Op, Operation};
use ferrule_testbed::reset_connections;
use rustix::thread::{CpuSet, sched_getcpu, sched_setaffinity};
use std::net::Ipv4Addr;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

fn value(call: u32, rank: u32, element: usize) -> u32 {
    (call << 20) + 7 * rank + element as u32
}

/// Runs call number `call` on `count` elements. The first rank to add it to those that have `ended`
/// takes away what the others have not yet read, and gives the number of connections that it reset.
fn call_and_reset(world: &Communicator, call: u32, count: usize, ended: &AtomicU32) -> usize {
    let (size, root) = (world.size(), call % world.size());
    let mut input = Vec::from_iter((0..count).map(|at| value(call, world.rank(), at)));
    let mut output = vec![0; count * size as usize];
    let operation = match call % 4 {
        0 => Operation::all_reduce(&input, &mut output[..count], Op::Sum),
        1 => Operation::all_reduce_in_place(&mut input, Op::Sum),
        2 => Operation::all_gather(&input, &mut output),
        _ => Operation::broadcast_in_place(&mut input, root),
    };
    world.run(operation).unwrap();
    let is_first = ended.fetch_max(call + 1, Relaxed) == call;
    let resets = if is_first { reset_connections(Ipv4Addr::is_loopback) } else { 0 };
    let result = [&output[..count], &input, &output, &input][call as usize % 4].to_vec();
    [&mut input, &mut output].into_iter().for_each(|buffer| buffer.fill(u32::MAX));
    let expected = |at| match call % 4 {
        0 | 1 => (0..size).map(|rank| value(call, rank, at)).sum(),
        2 => value(call, (at / count) as u32, at % count),
        _ => value(call, root, at),
    };
    let wrong = result.iter().enumerate().position(|(at, &got)| got != expected(at));
    assert_eq!(wrong, None, "call {call} of {count} elements");
    resets
}

#[test]
fn results_stay_exact_when_connections_are_reset_as_each_call_ends() {
    alone(|| {
        // On one core, the others do not read while the first is on its way to the reset.
        let mut core = CpuSet::new();
        core.set(sched_getcpu());
        sched_setaffinity(None, &core).unwrap();
        for (size, algorithm) in [(2, "OneShot"), (2, "TwoShot"), (3, "Ring")] {
            let choice = format!("allreduce:{algorithm}");
            let config = |rank| Transport::Tcp.config(rank).setting("NCCL_ALGO", &choice);
            let ended = AtomicU32::new(0);
            let resets = ranks(size, config, |world| {
                let counts = [40_000, 100_000, 300_000].into_iter().flat_map(|count| [count; 8]);
                let resets =
                    (0..).zip(counts).map(|(call, n)| call_and_reset(&world, call, n, &ended));
                let resets = resets.sum::<usize>();
                // A rank that has left cannot send again.
                assert_works(&world);
                resets
            });
            assert!(resets.iter().sum::<usize>() > 24, "{resets:?}");
        }
    });
}
