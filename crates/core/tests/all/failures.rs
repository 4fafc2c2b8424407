//! Ranks that disagree, leave, stall or are stopped: each ends in an error that says why.

use crate::harness::{
    Transport, assert_fails, assert_works, config, in_time, join, ranks, threads,
};
use ferrule::ErrorKind::{InvalidUsage, Remote, Timeout};
use ferrule::raw::{self, Collective, Kind, Request};
use ferrule::{Communicator, DataType, Op, Operation, Result};
use std::thread;
use std::time::{Duration, Instant};

#[test]
fn ranks_that_force_different_methods_fail_at_init() {
    for (name, most, last) in [
        ("NCCL_ALGO", "Ring", "Tree"),
        ("NCCL_ALGO", "", "allreduce:Tree"),
        ("NCCL_PROTO", "LL", "Simple"),
        ("FERRULE_DETERMINISTIC", "0", "1"),
    ] {
        for outcome in join(3, |rank| config().setting(name, if rank < 2 { most } else { last })) {
            assert_fails(outcome, InvalidUsage, &[&format!("{name}={last}"), "rank 2"]);
        }
    }
    let spellings = ["Direct", "twoshot, oneshot"];
    ranks(
        2,
        |rank| config().setting("NCCL_ALGO", spellings[rank as usize]),
        |world| assert_works(&world),
    );
}

#[test]
fn differing_limits_take_the_minimum() {
    // The cost model's estimate shows which limit holds.
    let estimates = |name: &str, values: [&str; 2]| {
        let config = |rank: u32| {
            config().setting("NCCL_MIN_NCHANNELS", "8").setting(name, values[rank as usize])
        };
        ranks(2, config, |world| {
            let mut data = vec![1u32; 100_000];
            let (kind, at) = (Kind::Collective(Collective::AllReduce), data.as_mut_ptr().cast());
            raw::group_start();
            // SAFETY: the call is only priced.
            unsafe {
                world.as_raw().submit(&Request::new(kind, at, at, data.len(), DataType::Uint32))
            }
            .unwrap();
            let estimate = raw::group_simulate_end().unwrap();
            world.all_reduce_in_place(&mut data, Op::Sum).unwrap();
            assert!(data == [2; 100_000]);
            estimate
        })
    };
    for (name, low, high) in [
        ("NCCL_BUFFSIZE", "8192", "1048576"),
        ("NCCL_MIN_NCHANNELS", "2", "8"),
        ("NCCL_MAX_NCHANNELS", "2", "8"),
        ("NCCL_MAX_CTAS", "2", "8"),
    ] {
        let least = estimates(name, [low, low]);
        assert_eq!(estimates(name, [high, low]), least, "{name}");
        assert_eq!(estimates(name, [low, high]), least, "{name}");
        assert_ne!(estimates(name, [high, high]), least, "{name}");
    }
}

#[test]
fn a_mismatch_shows_both_calls() {
    fn sum<const COUNT: usize>(world: &Communicator) -> Result<()> {
        world.all_reduce_in_place(&mut vec![0f32; COUNT], Op::Sum)
    }
    type Other = fn(&Communicator) -> Result<()>;
    let others: [(Other, &str); 5] = [
        (sum::<101>, "AllReduce(101 x float32, sum)"),
        (sum::<1_000_000>, "AllReduce(1000000 x float32, sum)"),
        (
            |world| world.all_reduce_in_place(&mut [0i32; 100], Op::Sum),
            "AllReduce(100 x int32, sum)",
        ),
        (
            |world| world.all_reduce_in_place(&mut [0f32; 100], Op::Max),
            "AllReduce(100 x float32, max)",
        ),
        (|world| world.run(Operation::all_gather_in_place(&mut [0u8; 60])), "AllGather("),
    ];
    for (transport, size) in Transport::ALL.into_iter().zip([2, 3, 2, 4]) {
        for (other, words) in others {
            ranks(
                size,
                |rank| transport.config(rank),
                |world| {
                    let outcome =
                        if world.rank() == 1 { other(&world) } else { sum::<100>(&world) };
                    let words = ["AllReduce(100 x float32, sum)", words, "rank 1"];
                    assert_fails(outcome, InvalidUsage, &words);
                    assert_fails(world.barrier(), InvalidUsage, &words);
                },
            );
        }
    }
}

#[test]
fn senders_that_disagree_are_found_however_many_calls_follow() {
    type Flood = fn(&Communicator) -> Result<()>;
    // Neither uses a connection on which a stray slice lies.
    let transfer: Flood = |world| match world.rank() {
        0 => world.run(Operation::send(&[0u8], 1)),
        1 => world.run(Operation::receive(&mut [0u8], 0)),
        _ => Ok(()),
    };
    let scatter: Flood = |world| world.run(Operation::scatter(&[0u8; 3], &mut [0], 0));
    let floods = [(transfer, &["root 0) as call", "root 2) as call"][..]), (scatter, &["root"])];
    for (flood, words) in floods {
        ranks(
            3,
            |_| config().setting("NCCL_ALGO", "Ring"),
            |world| {
                let quarrel = || {
                    world.barrier()?;
                    world.run(Operation::broadcast_in_place(&mut [0u8], world.rank() / 2 * 2))?;
                    (0..600).try_for_each(|_| flood(&world))?;
                    loop {
                        world.status()?;
                        thread::sleep(Duration::from_millis(1));
                    }
                };
                assert_fails::<()>(quarrel(), InvalidUsage, words);
            },
        );
    }
}

#[test]
fn a_receive_of_another_length_shows_both() {
    for transport in Transport::ALL {
        ranks(
            2,
            |rank| transport.config(rank),
            |world| {
                let mut data = [0u8; 20];
                let outcome = match world.rank() {
                    0 => world.run(Operation::send(&[1u8; 20], 1)).and_then(|()| world.barrier()),
                    _ => world.run(Operation::receive(&mut data[..10], 0)),
                };
                assert_fails(outcome, InvalidUsage, &["20 bytes", "10 bytes"]);
                assert_eq!(data[10..], [0; 10]);
            },
        );
    }
}

#[test]
fn a_peer_that_leaves_is_named() {
    for transport in Transport::ALL {
        for is_connected in [false, true] {
            ranks(
                3,
                |rank| transport.config(rank),
                |world| {
                    if is_connected {
                        assert_works(&world);
                    }
                    // Rank 1 waits for rank 0 alone, and must still learn the cause.
                    let outcome = match world.rank() {
                        0 => world
                            .run(Operation::receive(&mut [0u8], 1))
                            .and_then(|()| world.barrier()),
                        1 => world
                            .run(Operation::send(&[0u8], 0))
                            .and_then(|()| world.run(Operation::receive(&mut [0u8], 0))),
                        _ => return,
                    };
                    assert_fails(outcome, Remote, &["rank 2"]);
                    assert_fails(world.status(), Remote, &["rank 2"]);
                },
            );
        }
    }
}

#[test]
fn a_sender_may_leave_before_its_message_is_received() {
    for transport in Transport::ALL {
        ranks(
            2,
            |rank| transport.config(2 * rank),
            |world| {
                if world.rank() == 0 {
                    return world.run(Operation::send(b"goodbye", 1)).unwrap();
                }
                let mut data = [0u8; 7];
                thread::sleep(Duration::from_millis(100));
                world.run(Operation::receive(&mut data, 0)).unwrap();
                assert_eq!(&data, b"goodbye");
            },
        );
    }
}

#[test]
fn a_timeout_names_the_awaited_rank_and_the_call() {
    in_time(|| {
        // Init has the same limit, and on a busy machine it may be what times out.
        let limits = (0..).map(|doublings| Duration::from_millis(250 << doublings));
        let joined = |limit: Duration| {
            let config = config().setting("NCCL_TIMEOUT", &limit.as_secs_f32().to_string());
            Some((Communicator::all(2, &config).ok()?, limit))
        };
        let (ranks, limit) = limits.take(8).find_map(joined).unwrap();
        let (start, words) =
            (Instant::now(), ["NCCL_TIMEOUT", "for rank 1", "AllReduce(3 x int64, min)"]);
        assert_fails(ranks[0].all_reduce_in_place(&mut [0i64; 3], Op::Min), Timeout, &words);
        assert!(start.elapsed() >= limit);
        while ranks[1].status().is_ok() {
            thread::sleep(Duration::from_millis(1));
        }
        assert_fails(ranks[1].barrier(), Timeout, &words);
    });
}

#[test]
fn init_times_out_when_ranks_never_come() {
    in_time(|| {
        let config = config().setting("NCCL_TIMEOUT", "1");
        let outcome = Communicator::with_config(&config.unique_id().unwrap(), 0, 2, &config);
        assert_fails(outcome, Timeout, &["NCCL_TIMEOUT", "rank 1"]);
    });
}

#[test]
fn revoke_and_abort_end_a_wait_on_another_thread() {
    let stops =
        [(Communicator::revoke as fn(&Communicator), "revoked"), (Communicator::abort, "aborted")];
    for transport in Transport::ALL {
        for (stop, word) in stops {
            let both = ranks(
                2,
                |rank| transport.config(2 * rank),
                |world| world.barrier().map(|()| world).unwrap(),
            );
            threads([true, false], |waits| {
                if waits {
                    let outcome = both[0].all_reduce_in_place(&mut vec![0u8; 4 << 20], Op::Sum);
                    return assert_fails(outcome, InvalidUsage, &[word]);
                }
                thread::sleep(Duration::from_millis(20));
                stop(&both[0]);
            });
            assert_fails(both[0].barrier(), InvalidUsage, &[word]);
            let outcome = in_time(|| both[1].run(Operation::receive(&mut [0u8], 0)));
            assert_fails(outcome, Remote, &["rank 0"]);
        }
    }
}

#[test]
fn revoked_ranks_can_split_and_aborted_ones_cannot() {
    ranks(
        3,
        |_| config(),
        |world| {
            world.revoke();
            let child = world.split(Some(0), 0).unwrap().unwrap();
            world.abort();
            assert_fails(world.split(Some(0), 0), InvalidUsage, &["aborted"]);
            assert_works(&child);
        },
    );
}
