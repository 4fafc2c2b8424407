//! What a communicator takes from its machine: memory, and CPU time while it is idle.

use crate::harness::{Transport, alone, ranks};
use ferrule::{Communicator, Group, Op, Operation};
use std::sync::Barrier;
use std::time::Duration;
use std::{fs, thread};

const RANKS: u32 = 8;
const MIB: usize = 1 << 20;

/// This process's bytes of private and of shared memory, with each page counted once.
fn resident() -> [usize; 2] {
    let totals = fs::read_to_string("/proc/self/smaps_rollup").unwrap();
    ["Pss_Anon:", "Pss_Shmem:"].map(|name| {
        let kibibytes = totals.split_once(name).unwrap().1.split_whitespace().next().unwrap();
        kibibytes.parse::<usize>().unwrap() << 10
    })
}

/// Collectives, and sends between all pairs, each of a whole buffer.
fn exercise(world: &Communicator, data: &mut [u8]) {
    world.all_reduce_in_place(data, Op::Max).unwrap();
    world.run(Operation::all_gather_in_place(data)).unwrap();
    world.run(Operation::reduce_scatter_in_place(data, Op::Max)).unwrap();
    world.run(Operation::all_to_all_in_place(data)).unwrap();
    for root in 0..RANKS {
        let length = data.len() / if root == world.rank() { 1 } else { RANKS as usize };
        world.run(Operation::scatter_in_place(&mut data[..length], root)).unwrap();
    }
    let (sent, received) = data.split_at_mut(data.len() / 2);
    for distance in 1..RANKS {
        let [to, from] = [distance, RANKS - distance].map(|step| (world.rank() + step) % RANKS);
        let mut group = Group::new();
        group.add(world, Operation::send(sent, to)).unwrap();
        group.add(world, Operation::receive(received, from)).unwrap();
        group.run().unwrap();
    }
}

#[test]
fn staging_stays_under_32_mib_a_rank_and_does_not_grow_with_the_message() {
    alone(|| {
        let all = Barrier::new(RANKS as usize);
        let per_rank = || {
            all.wait();
            let bytes = resident().map(|bytes| bytes / RANKS as usize);
            all.wait();
            bytes
        };
        let copying = |rank| Transport::Copying.config(rank);
        ranks(RANKS, copying, |world| {
            let mut data = vec![1u8; 40 * MIB];
            let [own, _] = per_rank();
            // Long enough to go through every body of every FIFO.
            let [short, long] = [10 * MIB, 40 * MIB].map(|bytes| {
                exercise(&world, &mut data[..bytes]);
                let [private, shared] = per_rank();
                assert!(shared > MIB, "nothing is counted");
                private.saturating_sub(own) + shared
            });
            assert!(long < 32 * MIB && long < short + MIB, "{short} bytes, then {long}");
        });
    });
}

fn process_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: there is room for the time.
    assert_eq!(unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) }, 0);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

#[test]
fn idle_ranks_leave_no_thread_polling() {
    const IDLE: Duration = Duration::from_secs(1);
    alone(|| {
        let mixed = |rank| Transport::Mixed.config(rank);
        let _worlds = ranks(4, mixed, |world| {
            // This starts the progress thread too.
            world.start_all_reduce(vec![1u8; MIB], Op::Max).unwrap().wait().unwrap();
            world
        });
        let before = process_time();
        thread::sleep(IDLE);
        let used = process_time() - before;
        assert!(used < IDLE / 20, "{used:?} of CPU time in {IDLE:?}");
    });
}
