//! Operations in the background.

use crate::harness::{Transport, assert_fails, assert_works, config, in_time, ranks};
use ferrule::{Communicator, ErrorKind, Op, Operation, Pending};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

#[test]
fn they_end_with_no_help_from_their_caller() {
    in_time(|| {
        let ranks = Communicator::all(2, &config()).unwrap();
        let first = ranks[0].start_all_reduce(vec![1u32; 300_000], Op::Sum).unwrap();
        assert!(!first.is_done());
        let second = ranks[1].start_all_reduce(vec![2u32; 300_000], Op::Sum).unwrap();
        while !(first.is_done() && second.is_done()) {
            thread::sleep(Duration::from_millis(1));
        }
        let second = thread::spawn(|| second.wait()).join().unwrap();
        assert!([first.wait().unwrap(), second.unwrap()] == [[3; 300_000]; 2]);
    });
}

#[test]
fn they_run_in_order_with_blocking_calls_whichever_is_awaited_first() {
    for transport in Transport::ALL {
        ranks(
            3,
            |rank| transport.config(rank),
            |world| {
                let start = |n: usize| {
                    world.start_all_reduce(vec![n as u64; 1 + 5000 * n], Op::Sum).unwrap()
                };
                let mut all: Vec<_> = (0..8).map(|n| (n, start(n))).collect();
                if world.rank() == 0 {
                    assert_works(&world);
                    assert!(all.iter().all(|(_, pending)| pending.is_done()));
                }
                all.rotate_left(3 * world.rank() as usize);
                for (n, pending) in all {
                    assert!(pending.wait().unwrap() == vec![3 * n as u64; 1 + 5000 * n]);
                }
                if world.rank() != 0 {
                    assert_works(&world);
                }
            },
        );
    }
}

#[test]
fn a_leaked_one_still_runs_and_never_frees_its_buffers() {
    let owners = Arc::new(());
    ranks(
        2,
        |_| config(),
        |world| {
            let buffers = (vec![world.rank() + 1; 100_000], owners.clone());
            let pending = Pending::start(buffers, |(data, _), group| {
                group.add(&world, Operation::all_reduce_in_place(data, Op::Sum))
            });
            match world.rank() {
                0 => std::mem::forget(pending),
                _ => assert!(pending.unwrap().wait().unwrap().0 == [3; 100_000]),
            }
        },
    );
    assert_eq!(Arc::strong_count(&owners), 2);
}

#[test]
fn dropping_one_waits_before_it_frees_its_buffers() {
    /// Its drop sees the data as the operation has left them.
    struct Witness(Vec<u8>, Arc<std::sync::OnceLock<Vec<u8>>>);
    impl Drop for Witness {
        fn drop(&mut self) {
            self.1.get_or_init(|| self.0.clone());
        }
    }
    let seen = Arc::new(std::sync::OnceLock::new());
    ranks(
        2,
        |_| config(),
        |world| {
            if world.rank() == 1 {
                thread::sleep(Duration::from_millis(50));
                return world.run(Operation::send(b"late", 0)).unwrap();
            }
            let pending = Pending::start(Witness(vec![0; 4], seen.clone()), |witness, group| {
                group.add(&world, Operation::receive(&mut witness.0, 1))
            });
            drop(pending.unwrap());
        },
    );
    assert_eq!(seen.get().unwrap(), b"late");
}

#[test]
fn a_refused_one_starts_nothing_and_frees_its_buffers() {
    let owners = Arc::new(());
    ranks(
        2,
        |_| config(),
        |world| {
            let pending = Pending::start(([0u8; 4], owners.clone()), |(data, _), group| {
                group.add(&world, Operation::all_reduce_in_place(data, Op::Max))?;
                group.add(&world, Operation::send(b"x", 7))
            });
            assert_fails(pending, ErrorKind::InvalidArgument, &["peer 7"]);
            assert_works(&world);
        },
    );
    assert_eq!(Arc::strong_count(&owners), 1);
}

#[test]
fn abort_ends_one_whose_peer_never_comes() {
    in_time(|| {
        let ranks = Communicator::all(2, &config()).unwrap();
        let pending = ranks[0].start_all_reduce(vec![1.0f32; 100_000], Op::Sum).unwrap();
        ranks[0].abort();
        assert!(pending.is_done());
        assert_fails(pending.wait(), ErrorKind::InvalidUsage, &["aborted"]);
    });
}
