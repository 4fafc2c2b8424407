//! Communicators made from others: split, shrink and grow.

use crate::harness::{Transport, assert_fails, assert_works, config, ranks, threads};
use ferrule::{Communicator, ErrorKind, Operation};

/// Each member's `name`, in rank order.
fn names(members: &Communicator, name: u32) -> Vec<u32> {
    let mut all = vec![0; members.size() as usize];
    members.run(Operation::all_gather(&[name], &mut all)).unwrap();
    assert_eq!(all[members.rank() as usize], name);
    all
}

#[test]
fn split_groups_by_colour_and_orders_by_key_then_rank() {
    for transport in Transport::ALL {
        let found = ranks(
            6,
            |rank| transport.config(rank),
            |world| {
                let rank = world.rank();
                let (colour, key) = [
                    (Some(7), 5),
                    (Some(0), 0),
                    (Some(7), -1),
                    (None, 0),
                    (Some(0), 0),
                    (Some(7), 5),
                ][rank as usize];
                let child = world.split(colour, key).unwrap();
                assert_works(&world);
                drop(world);
                let grandchild = child?.split(Some(1), 0).unwrap()?;
                Some(names(&grandchild, rank))
            },
        );
        let (seven, zero) = (Some(vec![2, 0, 5]), Some(vec![1, 4]));
        assert_eq!(found, [seven.clone(), zero.clone(), seven.clone(), None, zero, seven]);
    }
}

#[test]
fn repeated_splits_do_not_mix() {
    ranks(
        3,
        |_| config(),
        |world| {
            let rank = world.rank();
            let split =
                |turn: u32| world.split(Some(0), ((rank + turn) % 3) as i32).unwrap().unwrap();
            let children = [0, 1, 2].map(split);
            assert_eq!(
                children.map(|child| names(&child, rank)),
                [[0, 1, 2], [2, 0, 1], [1, 2, 0]]
            );
        },
    );
}

#[test]
fn survivors_shrink_away_from_a_rank_that_has_gone() {
    for (transport, gone) in Transport::ALL.into_iter().zip(0..) {
        ranks(
            4,
            |rank| transport.config(rank),
            |world| {
                if world.rank() == gone {
                    return world.abort();
                }
                assert_fails(world.barrier(), ErrorKind::Remote, &[]);
                world.revoke();
                let survivors = world.shrink(&[gone]).unwrap();
                let expected = Vec::from_iter((0..4).filter(|&rank| rank != gone));
                assert_eq!(names(&survivors, world.rank()), expected);
            },
        );
    }
}

#[test]
fn grow_keeps_the_present_ranks_and_adds_new_ones() {
    for transport in Transport::ALL {
        let present = ranks(2, |rank| transport.config(rank), |world| world);
        let id = present[1].grow_id().unwrap();
        threads(0..5, |rank| {
            let world = present.get(rank as usize);
            let grown = match world {
                Some(world) => world.grow(5),
                None => Communicator::with_config(&id, rank, 5, &transport.config(rank)),
            };
            assert_eq!(names(&grown.unwrap(), rank), [0, 1, 2, 3, 4]);
            world.inspect(|world| assert_works(world));
        });
    }
}

#[test]
fn a_bad_shrink_or_grow_leaves_the_communicator_usable() {
    ranks(
        2,
        |_| config(),
        |world| {
            assert_fails(
                world.shrink(&[2]),
                ErrorKind::InvalidArgument,
                &["rank 2", "out of range"],
            );
            assert_fails(world.shrink(&[world.rank()]), ErrorKind::InvalidArgument, &["must not"]);
            assert_fails(world.grow(2), ErrorKind::InvalidArgument, &["more than the present 2"]);
            assert_works(&world);
            assert_works(&world.split(Some(0), 0).unwrap().unwrap());
        },
    );
}
