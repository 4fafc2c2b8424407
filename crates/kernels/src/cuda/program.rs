//! Binding a schedule to its connections, as the words that a kernel walks.

use super::layout::*;
use super::{FifoShape, fan};
use ferrule_base::Rank;
use ferrule_base::step::{self, Place, Schedule};
use std::collections::HashMap;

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
    let mut tables = Tables::default();
    for &lane in &schedule.lanes {
        let first_step = tables.steps.len() as u32;
        fan::groups(schedule, schedule.steps_of(lane))
            .for_each(|group| tables.add(schedule, group));
        let end_step = tables.steps.len() as u32;
        tables.lanes.push(Lane { first_step, end_step, ..Lane::default() });
    }
    let Tables { lanes, links, steps, operands, blocks, .. } = tables;
    let links_at = size_of::<Program>() + size_of_val(&lanes[..]);
    let steps_at = links_at + links.len() * size_of::<Link>();
    let operands_at = steps_at + size_of_val(&steps[..]);
    let blocks_at = operands_at + size_of_val(&operands[..]);

    let Surroundings { status, calls, scratch, salt, shape } = *surroundings;
    let mut words = Vec::new();
    Program {
        status,
        calls,
        scratch,
        salt,
        slot_bytes: shape.slot_bytes,
        ll_slot_bytes: shape.ll_slot_bytes,
        links: links.len() as u32,
        lanes: lanes.len() as u32,
    }
    .append_to(&mut words);
    for lane in lanes {
        let [first_step, end_step] =
            [lane.first_step, lane.end_step].map(|step| offset::<Step>(steps_at, step));
        Lane { first_step, end_step, ..lane }.append_to(&mut words);
    }
    for (peer, direction) in links {
        let credited = if direction == Direction::Receive { RECEIVES } else { 0 };
        Link { peer: peer.0, credited, ..connect(peer, direction)? }.append_to(&mut words);
    }
    for step in steps {
        let operands = offset::<Operand>(operands_at, step.operands);
        Step { operands, blocks: offset::<u32>(blocks_at, step.blocks), ..step }
            .append_to(&mut words);
    }
    for mut operand in operands {
        if operand.place == Place::Peer as u8 {
            operand.index = offset::<Link>(links_at, operand.index);
        }
        operand.append_to(&mut words);
    }
    let pair = |pair: &[u32]| pair.iter().rev().fold(0, |word, half| word << 32 | u64::from(*half));
    words.extend(blocks.chunks(2).map(pair));
    Ok(words)
}

fn offset<T>(table: usize, index: u32) -> u32 {
    (table + index as usize * size_of::<T>()) as u32
}

/// A program's tables, which name each other's entries by index until they are laid out.
#[derive(Default)]
struct Tables {
    lanes: Vec<Lane>,
    links: Vec<(Rank, Direction)>,
    link_numbers: HashMap<(Rank, Direction), u32>,
    steps: Vec<Step>,
    operands: Vec<Operand>,
    blocks: Vec<u32>,
}

impl Tables {
    /// Adds one step, or a fan of them.
    fn add(&mut self, schedule: &Schedule, group: &[step::Step]) {
        let (first, fan) = (&group[0], group.len() as u32);
        let width = first.sources + first.sinks;
        assert!(fan * width <= MAX_OPERANDS, "a thread looks after each operand");
        let input = schedule.operands_of(first).0.iter().position(|it| it.place == Place::Input);
        self.steps.push(Step {
            operands: self.operands.len() as u32,
            blocks: self.blocks.len() as u32,
            numbers: first.repeat * first.span,
            span: first.span,
            inverse: (1u32 << 31).div_ceil(fan),
            count: (fan * width) as u8,
            sources: first.sources as u8,
            width: width as u8,
            fan: fan as u8,
            pre: input.filter(|_| first.pre).map_or(NO_PRE, |input| input as u8),
            post: first.post.into(),
            padding: [0; 6],
        });
        for (copy, step) in (0..).zip(group) {
            self.blocks.extend((0..step.repeat).flat_map(|turn| schedule.blocks_of(step, turn)));
            self.add_operands(schedule, step, copy);
        }
    }

    fn add_operands(&mut self, schedule: &Schedule, step: &step::Step, copy: u8) {
        let (sources, sinks) = schedule.operands_of(step);
        let is_kept = sinks.iter().any(|sink| sink.place == Place::Output);
        let lent =
            if is_kept || sources[0].place != Place::Input { Place::Output } else { Place::Input };
        let takes_input = matches!(sources, [only] if only.place == Place::Input);
        let mark = |mark, holds| if holds { mark } else { 0 };
        for (side, direction) in [(sources, Direction::Receive), (sinks, Direction::Send)] {
            for &step::Operand { mut index, place } in side {
                let marks = match (direction, place) {
                    (Direction::Receive, _) => 0,
                    (_, Place::Peer) => {
                        SINK | mark(LENDS, step.lend) | mark(SCALED, step.pre && !is_kept)
                    }
                    (_, Place::Output) if takes_input => {
                        SINK | COPIES_INPUT | mark(SCALED, step.pre || step.post)
                    }
                    _ => SINK,
                };
                if place == Place::Peer {
                    index = self.link((schedule.peers[index as usize], direction));
                }
                let buffer =
                    if matches!(place, Place::Input | Place::Output) { place } else { lent };
                let (place, buffer) = (place as u8, buffer as u8);
                self.operands.push(Operand { index, place, buffer, copy, marks });
            }
        }
    }

    fn link(&mut self, connection: (Rank, Direction)) -> u32 {
        *self.link_numbers.entry(connection).or_insert_with(|| {
            self.links.push(connection);
            self.links.len() as u32 - 1
        })
    }
}
