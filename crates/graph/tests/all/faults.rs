//! The checker objects to each kind of fault that is planted in a sound schedule.

use crate::{Random, methods, one_host, schedules};
use Algorithm::*;
use Collective::*;
use FaultKind::*;
use ferrule_base::step::{Lane, Operand, Place, Schedule, Step};
use ferrule_base::{Algorithm, Collective, Rank};
use ferrule_graph::{Fault, FaultKind, check};

const OUTPUT: Operand = Operand { index: 0, place: Place::Output };

/// What the checker says of `ranks` schedules, rooted at 0, after `plant` has been at them.
#[track_caller]
fn objection(
    method: (Collective, Algorithm),
    ranks: u32,
    plant: impl FnOnce(&mut [Schedule]),
) -> Fault {
    let mut all = schedules(&one_host(ranks), method, 0, 0);
    plant(&mut all);
    check(method.0, Rank(0), &all).expect_err("the fault went unnoticed")
}

fn operand(schedule: &mut Schedule, step: usize, number: u32) -> &mut Operand {
    &mut schedule.operands[(schedule.steps[step].first_operand + number) as usize]
}

/// Inserts a step into a schedule of one lane.
fn insert(schedule: &mut Schedule, at: usize, step: Step) {
    schedule.steps.insert(at, step);
    schedule.lanes[0].steps += 1;
}

/// Gives a schedule of one lane a second one, from step `at` on.
fn split(schedule: &mut Schedule, at: u32) {
    let rest = Lane { first_step: at, steps: schedule.steps.len() as u32 - at };
    schedule.lanes = vec![Lane { first_step: 0, steps: at }, rest];
}

/// A step like step `model`, but for its one source and one sink.
fn copy_step(schedule: &mut Schedule, model: usize, source: Operand, sink: Operand) -> Step {
    let first_operand = schedule.operands.len() as u32;
    schedule.operands.extend([source, sink]);
    let flags = Step { pre: false, post: false, lend: false, ..schedule.steps[model] };
    Step { first_operand, sources: 1, sinks: 1, ..flags }
}

#[test]
fn an_input_left_out() {
    let fault = objection((Reduce, Ring), 3, |all| {
        let step = &mut all[2].steps[0];
        (step.sources, step.pre) = (1, false);
        *operand(&mut all[2], 0, 1) = *operand(&mut all[2], 0, 2);
    });
    assert_eq!(fault.kind, WrongInputs { block: 0 });
}

#[test]
fn an_input_added_twice() {
    let fault = objection((Reduce, Ring), 2, |all| {
        let again = Step { sources: 2, ..copy_step(&mut all[0], 0, OUTPUT, OUTPUT) };
        all[0].operands.push(OUTPUT);
        insert(&mut all[0], 1, again);
    });
    assert_eq!(fault.kind, WrongInputs { block: 0 });
}

#[test]
fn an_output_never_written_or_from_the_wrong_rank() {
    let fault = objection((Gather, OneShot), 3, |all| {
        all[0].steps.remove(0);
        all[0].lanes[0].steps -= 1;
    });
    assert_eq!(fault.kind, WrongInputs { block: 0 });
    let fault = objection((AllToAll, OneShot), 3, |all| all[1].order.swap(0, 1));
    assert_eq!(fault.kind, WrongInputs { block: 1 });
}

#[test]
fn ranks_that_add_in_different_orders() {
    let fault = objection((AllReduce, OneShot), 3, |all| {
        let first = all[2].steps[1].first_operand as usize;
        all[2].operands.swap(first, first + 2);
    });
    assert_eq!((fault.rank, fault.kind), (Rank(2), Order { block: 0 }));
}

#[test]
fn a_missing_pre_step() {
    let fault = objection((ReduceScatter, Pat), 5, |all| all[1].steps[1].pre = false);
    assert_eq!(fault.kind, Pre { block: 3 });
}

#[test]
fn a_missing_or_an_early_post_step() {
    let fault = objection((Reduce, Ring), 3, |all| all[0].steps[0].post = false);
    assert_eq!(fault.kind, Post { block: 0 });
    let fault = objection((Reduce, Ring), 3, |all| all[2].steps[0].post = true);
    assert_eq!(fault.kind, Post { block: 0 });
}

#[test]
fn an_input_read_after_the_result_replaced_it() {
    let fault = objection((AllReduce, OneShot), 2, |all| all[1].steps.swap(0, 1));
    assert_eq!((fault.rank, fault.kind), (Rank(1), InPlace { block: 0 }));
}

#[test]
fn an_input_that_only_some_interleavings_read_too_late() {
    // Whichever lane the checker happens to run first.
    for swapped in [false, true] {
        let fault = objection((AllReduce, OneShot), 2, |all| {
            all[1].steps.swap(0, usize::from(swapped));
            split(&mut all[1], 1);
        });
        assert_eq!((fault.rank, fault.kind), (Rank(1), InPlace { block: 0 }));
    }
}

#[test]
fn lanes_that_race_on_the_output() {
    let fault = objection((Broadcast, OneShot), 2, |all| {
        let again = all[0].steps[1];
        insert(&mut all[0], 2, again);
        split(&mut all[0], 2);
    });
    assert_eq!(fault.kind, Race { block: 0 });
}

#[test]
fn a_loan_that_may_be_overwritten() {
    // For one of the two lenders, the checker's own run has the borrower finish in time.
    for lender in 0..2 {
        let fault = objection((AllReduce, OneShot), 2, |all| all[lender].steps[0].lend = true);
        assert_eq!((fault.rank.index(), fault.kind), (lender, Lend { block: 0 }));
    }
}

#[test]
fn ranks_that_all_wait_before_they_send() {
    let fault =
        objection((AllGather, Ring), 2, |all| all.iter_mut().for_each(|s| s.steps.swap(0, 1)));
    assert_eq!(fault.to_string(), "rank 0, step 0: it waits for rank 1 for ever");
}

#[test]
fn ranks_that_all_send_more_than_a_fifo_holds() {
    let repeat = |times: usize| {
        let mut all = schedules(&one_host(2), (AllGather, OneShot), 0, 0);
        for schedule in &mut all {
            let (send, receive) = (schedule.steps[0], schedule.steps[2]);
            for _ in 1..times {
                insert(schedule, 2, receive);
            }
            for _ in 1..times {
                insert(schedule, 0, send);
            }
        }
        check(AllGather, Rank(0), &all).map_err(|fault| fault.kind).map(drop)
    };
    assert_eq!((repeat(2), repeat(3)), (Ok(()), Err(Deadlock { peer: Rank(1) })));
}

#[test]
fn a_slice_that_would_be_left_for_the_next_round() {
    let fault = objection((Broadcast, OneShot), 2, |all| {
        let again = all[0].steps[0];
        insert(&mut all[0], 0, again);
    });
    assert_eq!(fault.kind, Unreceived { peer: Rank(1) });
}

#[test]
fn ends_that_disagree_on_a_block_or_a_span() {
    let fault = objection((AllGather, Ring), 4, |all| all[2].order.swap(1, 2));
    assert_eq!((fault.rank, fault.kind), (Rank(2), BlockMismatch { peer: Rank(1) }));
    let fault = objection((AllGather, Pat), 4, |all| all[0].steps[3].span = 1);
    assert_eq!((fault.rank, fault.kind), (Rank(0), BlockMismatch { peer: Rank(2) }));
}

#[test]
fn scratch_or_output_read_before_it_is_written() {
    let fault = objection((ReduceScatter, Pat), 4, |all| all[0].steps.swap(1, 2));
    assert_eq!(fault.kind, Unwritten { block: 1 });
    let fault = objection((AllGather, Pat), 4, |all| all[0].steps.swap(1, 2));
    assert_eq!(fault.kind, Unwritten { block: 1 });
}

#[test]
fn a_connection_or_scratch_shared_by_lanes() {
    assert_eq!(objection((AllGather, Ring), 3, |all| split(&mut all[1], 1)).kind, SharedByLanes);
    assert_eq!(objection((ReduceScatter, Pat), 4, |all| split(&mut all[1], 2)).kind, SharedByLanes);
}

#[test]
fn a_buffer_that_the_rank_does_not_have() {
    let fault = objection((Reduce, Ring), 3, |all| *operand(&mut all[2], 0, 2) = OUTPUT);
    assert_eq!(fault.kind, NoSuchBlock { block: 0 });
    let fault = objection((AllGather, Ring), 3, |all| all[0].order[0] = 1);
    assert_eq!(fault.kind, NoSuchBlock { block: 1 });
    let fault = objection((AllReduce, Ring), 3, |all| all[0].order[0] = 3);
    assert_eq!(fault.kind, NoSuchBlock { block: 3 });
}

#[test]
fn tables_that_an_executor_could_not_trust() {
    type Plant = fn(&mut Schedule);
    let plants: [(&str, Plant); 18] = [
        ("no blocks", |s| s.blocks = 0),
        ("one block for each rank", |s| s.blocks = 5),
        ("unlike rank 0", |s| s.max_span = 3),
        ("too much scratch", |s| s.scratch = 5),
        ("peer twice", |s| s.peers[0] = s.peers[1]),
        ("no other rank", |s| s.peers[0] = Rank(1)),
        ("no steps", |s| s.lanes[0].steps = 0),
        ("follow one another", |s| s.lanes[0].first_step = 1),
        ("exactly its steps", |s| s.lanes[0].steps += 1),
        ("does nothing", |s| s.steps[0].repeat = 0),
        ("span is wider", |s| s.steps[0].span = 3),
        ("lacks operands", |s| s.steps[3].sinks = u32::MAX),
        ("lacks blocks", |s| s.steps[3].first_block = u32::MAX),
        ("out of range", |s| s.scratch = 1),
        ("writes to the input", |s| operand(s, 3, 2).place = Place::Input),
        ("one input to apply to", |s| s.steps[2].pre = true),
        ("nothing to lend", |s| s.steps[2].lend = true),
        ("connection twice", |s| *operand(s, 3, 1) = *operand(s, 3, 0)),
    ];
    for (words, plant) in plants {
        let fault = objection((ReduceScatter, Pat), 4, |all| plant(&mut all[1]));
        assert!(fault.rank == Rank(1) && fault.to_string().contains(words), "{words}: {fault}");
    }
    let fault = objection((AllGather, Ring), 2, |all| all[0].steps[0].pre = true);
    assert!(fault.to_string().contains("no operator"), "{fault}");
    let fault = objection((ReduceScatter, Pat), 8, |all| operand(&mut all[0], 3, 2).index = 1);
    assert!(fault.to_string().contains("overlap in part"), "{fault}");
    assert!(check(Broadcast, Rank(0), &[]).is_err());
}

#[test]
fn whatever_damage_the_checker_accepts_still_gives_the_right_bytes() {
    let (mut random, methods) = (Random(2), Vec::from_iter(methods()));
    let (mut accepted, mut refused) = (0, 0);
    for _ in 0..20_000 {
        let (method, ranks) = (random.pick(&methods), 2 + random.below(4));
        let sound = schedules(&one_host(ranks), method, 0, 0);
        let mut all = sound.clone();
        for _ in 0..=random.below(2) {
            let victim = random.below(ranks) as usize;
            damage(&mut all[victim], &mut random);
        }
        if check(method.0, Rank(0), &all).is_err() {
            refused += 1;
        } else if all != sound {
            accepted += 1;
            crate::bytes::run_and_compare(method.0, Rank(0), &[all], &mut random);
        }
    }
    assert!(accepted > 500 && refused > 5000, "{accepted} accepted, {refused} refused");
}

fn damage(schedule: &mut Schedule, random: &mut Random) {
    let mut any = |len: usize| random.below(len as u32) as usize;
    let (steps, operands) = (schedule.steps.len(), schedule.operands.len());
    let step = any(steps);
    match any(9) {
        0 => schedule.steps.swap(step, any(steps)),
        1 => schedule.operands.swap(any(operands), any(operands)),
        2 => schedule.operands[any(operands)].index = any(4) as u32,
        3 => schedule.operands[any(operands)].place = [Place::Input, Place::Output][any(2)],
        4 => {
            let entry = any(schedule.order.len());
            schedule.order[entry] = any(4) as u32;
        }
        5 => schedule.steps[step].lend ^= true,
        6 => schedule.steps[step].pre ^= true,
        7 => schedule.steps[step].post ^= true,
        _ => split(schedule, step as u32),
    }
}
