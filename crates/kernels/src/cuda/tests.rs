use super::layout::*;
use super::*;
use ferrule_base::step::{Geometry, Place};
use ferrule_base::{DataType, Fingerprint, OpKind, Protocol};
use std::collections::BTreeMap;
use std::mem::offset_of;

/// Notes each structure's size and its fields' offsets, under the kernel's names for them.
macro_rules! layouts {
    ($notes:ident: $($Type:ident { $($field:ident $(as $name:literal)?),* })*) => {$(
        $notes.insert(stringify!($Type).to_owned(), size_of::<$Type>());
        $(
            let name = [stringify!($field) $(, $name)?].into_iter().next_back().unwrap();
            $notes.insert(format!("{}.{name}", stringify!($Type)), offset_of!($Type, $field));
        )*
    )*};
}

#[test]
fn the_layouts_are_those_that_the_ptx_was_compiled_with() {
    let constants = [
        ("MAX_THREADS", MAX_THREADS),
        ("MAX_OPERANDS", MAX_OPERANDS),
        ("MAX_QUEUES", MAX_QUEUES),
        ("MAX_BLOCKS", MAX_BLOCKS),
        ("EXPRESS_RANKS", EXPRESS_RANKS),
        ("HEADER_AREA", HEADER_AREA),
        ("REACH_CONTEXT", Reach::CONTEXT.0.into()),
        ("REACH_NIC", Reach::NIC.0.into()),
        ("LEAST_DIRECT", LEAST_DIRECT),
        ("SINK", SINK.into()),
        ("LENDS", LENDS.into()),
        ("SCALED", SCALED.into()),
        ("COPIES_INPUT", COPIES_INPUT.into()),
        ("NO_PRE", NO_PRE.into()),
        ("SEQUENCE_SHIFT", Fingerprint::SEQUENCE_SHIFT),
        ("PEER", Place::Peer as u32),
        ("LL", Protocol::LowLatency as u32),
        ("SIMPLE", Protocol::Simple as u32),
        ("MAX", OpKind::Max as u32),
        ("POST", work::POST.into()),
        ("F16", DataType::Float16 as u32),
        ("BF16", DataType::Bfloat16 as u32),
        ("E5M2", DataType::Float8E5M2 as u32),
    ];
    let mut ours = BTreeMap::from(constants.map(|(name, value)| (name.to_owned(), value as usize)));
    ours.insert("Task.call".into(), offset_of!(Task, fingerprint.call));
    layouts! { ours:
        Geometry { block, total, input_stride, output_stride, start, end, chunk, rounds }
        Task {
            geometry, input, output, fingerprint as "bytes", scalar, original, cache, program_words,
            next, data as "type", op, scaling, protocol, loans, lends, channels, later_channels, express
        }
        Link {
            fifo, credit, counter, position, credited, lent, peer, slots, protocols, drains, reach,
            shift, place
        }
        Lane { offset, step, number, first_step, end_step, piece }
        Step { operands, blocks, numbers, span, inverse, count, sources, width, fan, pre, post }
        Operand { index, place, buffer, copy, marks }
        Program { status, calls, scratch, salt, slot_bytes, ll_slot_bytes, links, lanes }
        Report { mismatch, ours, theirs, waits }
        Status { abort, reports }
        Launch { spilled, words }
        Proof { address, token }
    }
    for (target, ptx) in PTX {
        let notes = ptx.lines().filter_map(|line| line.trim().strip_prefix("// layout "));
        let notes = notes.map(|note| note.split_once(' ').unwrap());
        let theirs = notes.map(|(name, value)| (name.to_owned(), value.parse().unwrap()));
        assert_eq!(ours, theirs.collect(), "compute_{target}");
        assert!(ptx.contains(&format!("ferrule_walk_param_0[{}]", size_of::<Launch>())));
    }
    assert!(size_of::<Launch>() <= 4096);
}

#[test]
fn structures_that_are_sent_as_words_have_no_hidden_padding() {
    assert_eq!(size_of::<Task>(), size_of::<Geometry>() + 9 * 8 + 2 * 4 + 8);
    assert_eq!(size_of::<Link>(), 9 * 8 + 4 + 4);
    assert_eq!(size_of::<Lane>(), 8 + 6 * 4);
    assert_eq!(size_of::<Step>(), 5 * 4 + 12);
    assert_eq!(size_of::<Operand>(), 4 + 4);
    assert_eq!(size_of::<Program>(), 4 * 8 + 4 * 4);
}

#[test]
fn each_gpu_gets_the_newest_ptx_that_it_can_run() {
    let target = |capability| {
        let lines = ptx(capability)?.to_str().unwrap().lines();
        lines.filter_map(|line| line.strip_prefix(".target ")).next()
    };
    let expected = [None, Some("sm_70"), Some("sm_80"), Some("sm_90"), Some("sm_90")];
    assert_eq!([61, 75, 89, 90, 120].map(target), expected);
}

#[test]
fn only_independent_copies_at_the_ends_of_a_lane_become_fans() {
    use ferrule_base::{Algorithm::*, Channel, Collective::*, Rank};
    let sizes = |collective, algorithm, ranks: usize| {
        let layout = ferrule_graph::Layout::new(&vec![0; ranks]);
        let schedule =
            ferrule_graph::schedule(&layout, collective, algorithm, Rank(0), Channel(0), Rank(1));
        let lanes = schedule.lanes.iter().map(|&lane| schedule.steps_of(lane));
        Vec::from_iter(lanes.flat_map(|steps| fan::groups(&schedule, steps)).map(<[_]>::len))
    };
    assert_eq!(sizes(AllReduce, TwoShot, 8), [7, 1, 7]);
    // In place, all blocks must have left before any arrives.
    assert_eq!(sizes(AllToAll, OneShot, 8), [8, 7]);
    assert_eq!(sizes(AllToAll, OneShot, 100), [64, 36, 64, 35]);
    assert!(sizes(AllReduce, Ring, 8).iter().all(|&size| size == 1));
}

#[test]
fn a_lists_length_does_not_grow_with_its_channels() {
    let mut list = WorkList::default();
    (0..8).for_each(|rank| list.push_collective(rank, 16, Task::default()));
    assert_eq!(list.finish(), Some(128));
    assert_eq!(list.words().len(), 128 + 8 * Task::WORDS);
    assert!(list.inline().is_some());
}

#[test]
fn a_block_with_too_many_queues_is_refused() {
    let mut list = WorkList::default();
    (0..MAX_QUEUES).for_each(|queue| list.push_stripe(0, 1, queue, Task::default()));
    list.push_collective(0, 1, Task::default());
    assert_eq!(list.finish(), Some(2));
    list.push_collective(0, 2, Task::default());
    assert_eq!(list.finish(), None);
}
