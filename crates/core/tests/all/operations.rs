//! The safe calls over slices.

use crate::harness::{Transport, assert_fails, assert_works, config, in_time, ranks};
use ferrule::ErrorKind::{InvalidArgument, InvalidUsage};
use ferrule::{Buffer, Communicator, Group, Op, Operation};

#[test]
fn every_collective_puts_each_block_in_its_place() {
    ranks(
        3,
        |_| config(),
        |world| {
            let rank = world.rank();
            let run = |operation: Operation<'_>| world.run(operation).unwrap();
            let (own, is_root) = (2 * rank as usize..2 * rank as usize + 2, rank == 1);
            let input: [u32; 6] = std::array::from_fn(|index| 10 * rank + index as u32);
            let (sums, roots) = ([30, 33, 36, 39, 42, 45], [10, 11, 12, 13, 14, 15]);
            let (mut whole, mut block) = ([0; 6], [0; 2]);
            let in_place = |operation: fn(&mut [u32]) -> Operation<'_>| {
                let mut data = input;
                run(operation(&mut data));
                data
            };

            run(Operation::all_reduce(&input, &mut whole, Op::Sum));
            assert_eq!(
                [whole, in_place(|data| Operation::all_reduce_in_place(data, Op::Sum))],
                [sums; 2]
            );

            run(Operation::broadcast(if is_root { &input } else { &[] }, &mut whole, 1));
            assert_eq!(
                [whole, in_place(|data| Operation::broadcast_in_place(data, 1))],
                [roots; 2]
            );

            run(Operation::reduce(&input, if is_root { &mut whole } else { &mut [] }, Op::Sum, 1));
            let data = in_place(|data| Operation::reduce_in_place(data, Op::Sum, 1));
            assert_eq!([whole, data], if is_root { [sums; 2] } else { [roots, input] });

            let gathered = [0, 1, 12, 13, 24, 25];
            run(Operation::all_gather(&input[own.clone()], &mut whole));
            assert_eq!(
                [whole, in_place(|data| Operation::all_gather_in_place(data))],
                [gathered; 2]
            );

            run(Operation::reduce_scatter(&input, &mut block, Op::Sum));
            let data = in_place(|data| Operation::reduce_scatter_in_place(data, Op::Sum));
            assert_eq!([&block, &data[own.clone()]], [&sums[own.clone()]; 2]);

            let swapped = [0, 1, 10, 11, 20, 21].map(|first| first + 2 * rank);
            run(Operation::all_to_all(&input, &mut whole));
            assert_eq!(
                [whole, in_place(|data| Operation::all_to_all_in_place(data))],
                [swapped; 2]
            );

            let mut data = input;
            run(Operation::gather(
                &input[own.clone()],
                if is_root { &mut whole } else { &mut [] },
                1,
            ));
            run(Operation::gather_in_place(
                if is_root { &mut data } else { &mut data[own.clone()] },
                1,
            ));
            assert_eq!([whole, data], if is_root { [gathered; 2] } else { [swapped, input] });

            let mut data = input;
            run(Operation::scatter(if is_root { &input } else { &[] }, &mut block, 1));
            run(Operation::scatter_in_place(
                if is_root { &mut data } else { &mut data[own.clone()] },
                1,
            ));
            assert_eq!([&block, &data[own.clone()]], [&roots[own]; 2]);
        },
    );
}

#[test]
fn a_group_passes_large_messages_round_a_ring() {
    for transport in Transport::ALL {
        ranks(
            3,
            |rank| transport.config(rank),
            |world| {
                let (next, previous) = ((world.rank() + 1) % 3, (world.rank() + 2) % 3);
                let (sent, mut received) = (vec![world.rank() as u8; 5 << 20], vec![9u8; 5 << 20]);
                let mut group = Group::new();
                group.add(&world, Operation::send(&sent, next)).unwrap();
                group.add(&world, Operation::receive(&mut received, previous)).unwrap();
                group.run().unwrap();
                assert!(received == vec![previous as u8; 5 << 20], "{transport:?}");
            },
        );
    }
}

#[test]
fn a_bad_argument_is_named_and_leaves_the_communicator_usable() {
    ranks(
        2,
        |_| config(),
        |world| {
            let refused = |operation: Operation<'_>, words| {
                assert_fails(world.run(operation), InvalidArgument, words)
            };
            let (input, mut output) = ([1u8; 6], [0u8; 6]);
            refused(
                Operation::all_reduce(&input, &mut output[..5], Op::Sum),
                &["output's length is 5"],
            );
            refused(Operation::all_reduce(&[], &mut output, Op::Sum), &["output's length is 6"]);
            refused(Operation::all_gather(&input, &mut output), &["AllGather", "2 x 6"]);
            refused(Operation::all_gather_in_place(&mut output[..5]), &["length is 5"]);
            refused(
                Operation::reduce_scatter(&input[..5], &mut output[..2], Op::Max),
                &["input's length is 5"],
            );
            refused(
                Operation::reduce_scatter_in_place(&mut output[..1], Op::Max),
                &["length is 1"],
            );
            refused(Operation::all_to_all_in_place(&mut output[..3]), &["length is 3"]);
            refused(Operation::gather(&input, &mut [], world.rank()), &["output's length is 0"]);
            refused(Operation::broadcast(&[], &mut output, world.rank()), &["length"]);
            refused(Operation::broadcast_in_place(&mut output, 2), &["root 2 is out of range"]);
            refused(Operation::send(&input, u32::MAX), &["peer 4294967295 is out of range"]);
            assert_fails(
                world.run(Operation::send(&input, world.rank())),
                InvalidUsage,
                &["itself"],
            );
            assert_eq!(output, [0; 6]);
            assert_works(&world);
        },
    );
}

#[test]
fn a_group_outlives_a_refused_operation_and_does_nothing_unless_it_is_run() {
    in_time(|| {
        let ranks = Communicator::all(2, &config()).unwrap();
        let (mut first, mut second) = ([1i64; 3], [2i64; 3]);
        let mut group = Group::new();
        group.add(&ranks[0], Operation::all_reduce_in_place(&mut first, Op::Prod)).unwrap();
        drop(group);

        let mut group = Group::new();
        group.add(&ranks[0], Operation::all_reduce_in_place(&mut first, Op::Sum)).unwrap();
        assert_fails(group.add(&ranks[0], Operation::send(b"x", 2)), InvalidArgument, &["peer"]);
        group.add(&ranks[1], Operation::all_reduce_in_place(&mut second, Op::Sum)).unwrap();
        group.run().unwrap();
        assert_eq!([first, second], [[3; 3]; 2]);
    });
}

#[test]
fn buffers_start_zeroed_and_may_be_replaced_between_calls() {
    assert!(Buffer::<f64>::zeroed(0).unwrap().is_empty());
    assert_fails(Buffer::<f64>::zeroed(usize::MAX / 4), InvalidArgument, &["too long"]);
    for transport in Transport::ALL {
        ranks(
            3,
            |rank| transport.config(rank),
            |world| {
                // A new buffer often gets the address of the last, which a peer may still have mapped.
                for round in 1..4 {
                    let mut data = Buffer::<u64>::zeroed(100_003).unwrap();
                    assert!(*data == vec![0; data.len()]);
                    data.fill(round << (8 * world.rank()));
                    world.all_reduce_in_place(&mut data[1..], Op::Sum).unwrap();
                    assert!(data[1..] == vec![round * 0x01_0101; 100_002], "{transport:?}");
                    assert_eq!(data[0], round << (8 * world.rank()));
                }
            },
        );
    }
}

/// Between two ranks, each round's last receive runs along with the next round's send, and slices
/// that flow one way are now and then streamed.
#[test]
fn long_calls_between_two_ranks_are_right_in_every_round() {
    const COUNT: usize = (3 << 20) + 6;
    let copying = |rank| Transport::Copying.config(rank);
    ranks(2, copying, |world| {
        let of = |rank: u32| Vec::from_iter((0..COUNT as u32).map(|index| 2 * index + rank));
        let (rank, inputs) = (world.rank() as usize, [of(0), of(1)]);
        let sums = Vec::from_iter((0..COUNT as u32).map(|index| 4 * index + 1));
        let own = rank * COUNT / 2..(rank + 1) * COUNT / 2;
        let swapped = [&inputs[0][own.clone()], &inputs[1][own]].concat();
        let (input, mut output) = (&inputs[rank], vec![0; COUNT]);

        world.all_reduce(input, &mut output, Op::Sum).unwrap();
        assert!(output == sums);
        world.run(Operation::all_to_all(input, &mut output)).unwrap();
        assert!(output == swapped);
        world.run(Operation::broadcast(input, &mut output, 1)).unwrap();
        assert!(output == inputs[1]);

        let in_place = |operation: fn(&mut [u32]) -> Operation<'_>| {
            let mut data = input.clone();
            world.run(operation(&mut data)).unwrap();
            data
        };
        assert!(in_place(|data| Operation::all_reduce_in_place(data, Op::Sum)) == sums);
        assert!(in_place(|data| Operation::all_to_all_in_place(data)) == swapped);
        assert!(in_place(|data| Operation::broadcast_in_place(data, 0)) == inputs[0]);
    });
}
