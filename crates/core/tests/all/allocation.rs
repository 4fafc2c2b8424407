//! After its first time, a small call allocates nothing.

use crate::counting::allocations;
use crate::harness::{Transport, config, in_time, ranks};
use ferrule::raw::{self, Collective, Kind, Request};
use ferrule::{Communicator, DataType, Op, Operation};
use std::time::{Duration, Instant};

#[test]
fn a_repeated_call_allocates_nothing() {
    for transport in Transport::ALL {
        ranks(
            2,
            |rank| transport.config(2 * rank),
            |world| {
                let mut data = [1u32; 256];
                let mut calls = || {
                    world.all_reduce_in_place(&mut data, Op::Max).unwrap();
                    world.run(Operation::all_gather_in_place(&mut data[..64])).unwrap();
                };
                assert!(allocations(|| (0..100).for_each(|_| calls())) > 0, "nothing is counted");
                let mut quick_rounds = 0u32;
                while quick_rounds < 200 {
                    let start = Instant::now();
                    let count = allocations(&mut calls);
                    // A wait of milliseconds brings in the watchdog, which may allocate.
                    if start.elapsed() < Duration::from_millis(2) {
                        assert_eq!(count, 0, "{transport:?}");
                        quick_rounds += 1;
                    }
                    world
                        .all_reduce_in_place(std::slice::from_mut(&mut quick_rounds), Op::Max)
                        .unwrap();
                }
            },
        );
    }
}

#[test]
fn a_repeated_group_allocates_nothing() {
    let handles = |ranks: &[Communicator]| Vec::from_iter(ranks.iter().map(Communicator::as_raw));
    in_time(|| {
        let ranks = Communicator::all(3, &config()).unwrap();
        let (handles, mut data) = (handles(&ranks), [[[0u8; 64]; 3]; 3]);
        let mut group = || {
            raw::group_start();
            for ((handle, buffers), rank) in handles.iter().zip(&mut data).zip(0..) {
                let kinds = [Kind::Collective(Collective::AllReduce), Kind::Send, Kind::Receive];
                for ((kind, buffer), shift) in kinds.into_iter().zip(buffers).zip(0..) {
                    let at = buffer.as_mut_ptr();
                    let mut request = Request::new(kind, at, at, 64, DataType::Uint8);
                    request.peer = (rank + shift) % 3;
                    // SAFETY: the buffers are left alone until the group has ended.
                    unsafe { handle.submit(&request) }.unwrap();
                }
            }
            raw::group_end().unwrap();
        };
        assert!(allocations(|| (0..3).for_each(|_| group())) > 0, "nothing is counted");
        assert_eq!(allocations(|| (0..200).for_each(|_| group())), 0);
    });
}
