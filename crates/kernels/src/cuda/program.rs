//! Binding a schedule to its connections, as the words that a kernel walks.

use super::FifoShape;
use super::layout::{Lane, Link, MAX_OPERANDS, NO_PRE, Operand, Program, Step, Words};
use ferrule_base::Rank;
use ferrule_base::step::{self, Place, Schedule};
use std::collections::HashMap;
use std::collections::hash_map::Entry;

/// Which way slices go, seen from this rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Direction {
    /// From the peer.
    Receive,
    /// To the peer.
    Send,
}

/// What a program needs besides its connections.
#[derive(Clone, Copy, Debug)]
pub struct Surroundings {
    /// The rank's [`Status`](super::Status).
    pub status: u64,
    /// The count of calls made on this channel or connection, which numbers their fingerprints.
    pub calls: u64,
    /// The channel's scratch: two slots.
    pub scratch: u64,
    /// Random, and the same on all ranks.
    pub salt: u64,
    /// The sizes of a slot. Each link has its own number of them.
    pub shape: FifoShape,
}

/// The program that runs `schedule`. `connect` is asked once for each connection that it uses.
///
/// # Panics
///
/// If a step has more than [`MAX_OPERANDS`].
pub fn assemble<E>(
    schedule: &Schedule,
    surroundings: &Surroundings,
    mut connect: impl FnMut(Rank, Direction) -> Result<Link, E>,
) -> Result<Vec<u64>, E> {
    let (mut links, mut steps, mut operands) = (Vec::new(), Vec::new(), Vec::new());
    let mut numbers = HashMap::new();
    for step in &schedule.steps {
        let (sources, sinks) = schedule.operands_of(step);
        lower(step, sources, sinks, (operands.len() / Operand::WORDS) as u32).append_to(&mut steps);
        for (side, direction) in [(sources, Direction::Receive), (sinks, Direction::Send)] {
            for &step::Operand { mut index, place } in side {
                if place == Place::Peer {
                    let (peer, fresh) = (schedule.peers[index as usize], numbers.len() as u32);
                    index = match numbers.entry((peer, direction)) {
                        Entry::Occupied(number) => *number.get(),
                        Entry::Vacant(number) => {
                            Link { peer: peer.0, ..connect(peer, direction)? }
                                .append_to(&mut links);
                            *number.insert(fresh)
                        }
                    };
                }
                Operand { index, place: place as u8, padding: [0; 3] }.append_to(&mut operands);
            }
        }
    }
    let mut lanes = Vec::new();
    for &step::Lane { first_step, steps } in &schedule.lanes {
        let (step, end_step) = (first_step, first_step + steps);
        Lane { round: 0, step, repetition: 0, first_step, end_step }.append_to(&mut lanes);
    }
    let pair = |pair: &[u32]| pair.iter().rev().fold(0, |word, half| word << 32 | u64::from(*half));
    let order: Vec<u64> = schedule.order.chunks(2).map(pair).collect();

    let lanes_at = Program::WORDS + links.len();
    let steps_at = lanes_at + lanes.len();
    let operands_at = steps_at + steps.len();
    let Surroundings { status, calls, scratch, salt, shape } = *surroundings;
    let mut head = Vec::new();
    Program {
        status,
        calls,
        scratch,
        salt,
        slot_bytes: shape.slot_bytes,
        ll_slot_bytes: shape.ll_slot_bytes,
        links: numbers.len() as u32,
        lanes: schedule.lanes.len() as u32,
        lanes_at: lanes_at as u32,
        steps_at: steps_at as u32,
        operands_at: operands_at as u32,
        order_at: (operands_at + operands.len()) as u32,
    }
    .append_to(&mut head);
    Ok([head, links, lanes, steps, operands, order].concat())
}

fn lower(
    step: &step::Step,
    sources: &[step::Operand],
    sinks: &[step::Operand],
    first_operand: u32,
) -> Step {
    assert!(step.sources + step.sinks <= MAX_OPERANDS, "a thread looks after each operand");
    let input = sources.iter().position(|source| source.place == Place::Input);
    let kept = sinks.iter().any(|sink| sink.place == Place::Output);
    let lent = if kept { Place::Output } else { sources[0].place };
    Step {
        first_operand,
        first_block: step.first_block,
        span: step.span,
        repeat: step.repeat,
        sources: step.sources as u8,
        sinks: step.sinks as u8,
        pre: input.filter(|_| step.pre).map_or(NO_PRE, |input| input as u8),
        post: step.post.into(),
        lends: step.lend.into(),
        lent: lent as u8,
        padding: [0; 2],
    }
}
