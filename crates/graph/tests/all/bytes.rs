//! Schedules and geometry together, run on real buffers by a plain executor that takes lanes in a
//! random order, over several rounds and channels. It shares nothing with the checker.

use crate::{Random, methods, schedules};
use ferrule_base::step::{Geometry, MIN_SLOTS, Place, Schedule};
use ferrule_base::{Algorithm, Channel, Collective, Protocol, Rank, Signature};
use ferrule_graph::{Choice, copy_schedule, geometry, send_schedule};
use std::collections::{HashMap, VecDeque};

fn choice(channels: u32, slice_bytes: u64) -> Choice {
    let (algorithm, protocol) = (Algorithm::Ring, Protocol::Simple);
    Choice { algorithm, protocol, channels, slice_bytes, microseconds: 0.0 }
}

/// Steps that show if they are applied twice or not at all, or by the wrong rank.
fn pre(rank: usize, byte: u8) -> u8 {
    byte.wrapping_mul(2 * rank as u8 + 3)
}

fn post(byte: u8) -> u8 {
    byte.rotate_left(1)
}

enum Slice {
    Copied(Vec<Vec<u8>>),
    /// Where it lies in the sender's memory.
    Lent(std::ops::Range<usize>),
}

/// A rank's memory, with where its input and its output start.
struct Buffers {
    memory: Vec<u8>,
    input: usize,
    output: usize,
}

struct Cursor<'a> {
    rank: usize,
    channel: usize,
    schedule: &'a Schedule,
    geometry: Geometry,
    /// Round, step and repetition.
    left: VecDeque<(u64, u32, u32)>,
}

struct World {
    ranks: Vec<Buffers>,
    /// By channel, sender and receiver.
    fifos: HashMap<(usize, usize, usize), VecDeque<Slice>>,
    /// By channel, rank and chunk.
    scratch: HashMap<(usize, usize, u32), Vec<u8>>,
    scales: bool,
}

impl World {
    /// Runs the lane's next step, unless it has to wait.
    fn try_step(&mut self, cursor: &mut Cursor, may_lend: bool) -> bool {
        let Cursor { rank, channel, schedule, geometry, .. } = *cursor;
        let (round, step, repetition) = cursor.left[0];
        let step = &schedule.steps[step as usize];
        let (sources, sinks) = schedule.operands_of(step);
        let [from, to] = [sources, sinks].map(|operands| {
            let peers = operands.iter().filter(|operand| operand.place == Place::Peer);
            Vec::from_iter(peers.map(|peer| schedule.peers[peer.index as usize].index()))
        });
        let depth = |key| self.fifos.get(&key).map_or(0, VecDeque::len);
        if from.iter().any(|peer| depth((channel, *peer, rank)) == 0)
            || to.iter().any(|peer| depth((channel, rank, *peer)) == MIN_SLOTS as usize)
        {
            return false;
        }

        let (mut pieces, mut lent) = (Vec::new(), None);
        for (piece, &block) in (0..).zip(schedule.blocks_of(step, repetition)) {
            let (offset, length) = geometry.chunk(block, round);
            let range = |start: usize, stride: u64| {
                let start = start + (u64::from(block) * stride + offset) as usize;
                if length == 0 { 0..0 } else { start..start + length as usize }
            };
            let input = range(self.ranks[rank].input, geometry.input_stride);
            let output = range(self.ranks[rank].output, geometry.output_stride);
            let chunk = |first: u32| (channel, rank, first + repetition * step.span + piece);
            let scaled = step.pre && self.scales;

            let mut sum = vec![0u8; length as usize];
            for source in sources {
                let own = &self.ranks[rank].memory;
                let bytes = match source.place {
                    Place::Input => &own[input.clone()],
                    Place::Output => &own[output.clone()],
                    Place::Scratch => &self.scratch[&chunk(source.index)],
                    Place::Peer => {
                        let peer = schedule.peers[source.index as usize].index();
                        match &self.fifos[&(channel, peer, rank)][0] {
                            Slice::Copied(pieces) => &pieces[piece as usize],
                            Slice::Lent(range) => &self.ranks[peer].memory[range.clone()],
                        }
                    }
                };
                assert_eq!(bytes.len(), sum.len(), "the ends disagree on a length");
                let scaled = scaled && source.place == Place::Input;
                for (sum, &byte) in sum.iter_mut().zip(bytes) {
                    *sum = sum.wrapping_add(if scaled { pre(rank, byte) } else { byte });
                }
            }
            if step.post {
                sum.iter_mut().for_each(|byte| *byte = post(*byte));
            }
            lent = match sources[0].place {
                Place::Input => (!scaled).then_some(input),
                _ => Some(output.clone()),
            };
            for sink in sinks {
                if sink.place == Place::Output {
                    self.ranks[rank].memory[output.clone()].copy_from_slice(&sum);
                    lent = Some(output.clone());
                } else if sink.place == Place::Scratch {
                    self.scratch.insert(chunk(sink.index), sum.clone());
                }
            }
            pieces.push(sum);
        }

        for peer in from {
            self.fifos.entry((channel, peer, rank)).or_default().pop_front();
        }
        for peer in to {
            let lent = lent.clone().filter(|_| step.lend && may_lend);
            let slice = lent.map_or_else(|| Slice::Copied(pieces.clone()), Slice::Lent);
            self.fifos.entry((channel, rank, peer)).or_default().push_back(slice);
        }
        cursor.left.pop_front();
        true
    }
}

/// Runs a call of random size, in place or not, given each channel's schedules.
pub(crate) fn run_and_compare(
    collective: Collective,
    root: Rank,
    channels: &[Vec<Schedule>],
    random: &mut Random,
) {
    use Collective::*;
    let (ranks, bytes) = (channels[0].len(), random.pick(&[3, 40, 300, 1500]));
    let (bytes, scales) = (random.below(bytes) as usize, random.below(2) == 0);
    let length = |per_rank| if per_rank { ranks * bytes } else { bytes };
    let input_length = length(collective.input_is_per_rank());
    let output_length = length(collective.output_is_per_rank());
    let in_place = collective != AllToAll && random.below(2) == 0;
    let buffers = (0..ranks).map(|rank| {
        let (input, output) = match collective {
            _ if !in_place => (0, input_length),
            AllGather | Gather => (rank * bytes, 0),
            ReduceScatter | Scatter => (0, rank * bytes),
            _ => (0, 0),
        };
        let memory = (0..input_length + output_length + 16).map(|_| random.below(256) as u8);
        Buffers { memory: memory.collect(), input, output }
    });
    let (fifos, scratch) = Default::default();
    let mut world = World { ranks: buffers.collect(), fifos, scratch, scales };

    let input = |rank: usize, at: usize| world.ranks[rank].memory[world.ranks[rank].input + at];
    let reduced = |at: usize| {
        let each = |rank| if scales { pre(rank, input(rank, at)) } else { input(rank, at) };
        post((0..ranks).map(each).fold(0, u8::wrapping_add))
    };
    let mut expected = Vec::from_iter(world.ranks.iter().map(|rank| rank.memory.clone()));
    for (rank, memory) in expected.iter_mut().enumerate() {
        if rank == root.index() || !matches!(collective, Reduce | Gather) {
            for at in 0..output_length {
                memory[world.ranks[rank].output + at] = match collective {
                    AllReduce | Reduce => reduced(at),
                    ReduceScatter => reduced(rank * bytes + at),
                    AllGather | Gather => input(at / bytes, at % bytes),
                    AllToAll => input(at / bytes, rank * bytes + at % bytes),
                    Scatter => input(root.index(), rank * bytes + at),
                    Broadcast | SendRecv => input(root.index(), at),
                    other => unreachable!("{other} is not handled here"),
                };
            }
        }
    }

    let signature = Signature::new(collective, bytes as u64, root, None);
    let slice_bytes = 16 * u64::from(channels[0][0].max_span + random.below(12));
    let choice = choice(channels.len() as u32, slice_bytes);
    let mut cursors = Vec::new();
    for (channel, schedules) in channels.iter().enumerate() {
        for (rank, schedule) in schedules.iter().enumerate() {
            let geometry = geometry(&signature, schedule, &choice, Channel(channel as u32));
            for lane in &schedule.lanes {
                let mut left = VecDeque::new();
                for round in 0..geometry.rounds {
                    for (index, step) in (lane.first_step..).zip(schedule.steps_of(*lane)) {
                        left.extend((0..step.repeat).map(|repetition| (round, index, repetition)));
                    }
                }
                cursors.push(Cursor { rank, channel, schedule, geometry, left });
            }
        }
    }
    while !cursors.is_empty() {
        let (first, may_lend) = (random.below(cursors.len() as u32), random.below(4) > 0);
        cursors.rotate_left(first as usize);
        assert!(cursors.iter_mut().any(|cursor| world.try_step(cursor, may_lend)), "deadlock");
        cursors.retain(|cursor| !cursor.left.is_empty());
    }
    assert!(world.fifos.values().all(VecDeque::is_empty));
    for (buffers, expected) in world.ranks.iter().zip(expected) {
        assert!(buffers.memory == expected, "{signature}, in place: {in_place}, {channels:?}");
    }
}

#[test]
fn every_algorithm_moves_the_right_bytes_and_no_others() {
    let mut random = Random(3);
    for _ in 0..150 {
        let ranks = 1 + random.below(11);
        let layout = random.layout(ranks);
        for method in methods() {
            let root = random.below(ranks);
            let of = |channel| schedules(&layout, method, root, channel);
            let channels = Vec::from_iter((0..=random.below(4)).map(of));
            run_and_compare(method.0, Rank(root), &channels, &mut random);
        }
    }
    run_and_compare(Collective::SendRecv, Rank(0), &[vec![copy_schedule()]], &mut random);
}

#[test]
fn chunks_cover_every_byte_once_in_aligned_and_balanced_rounds() {
    let mut random = Random(4);
    for case in 0..20_000 {
        let collective = random.pick(&[Collective::AllReduce, Collective::AllGather]);
        let (blocks, channels, max_span) =
            (1 + random.below(9), 1 + random.below(5), 1 + random.below(4));
        let scale = 1u64 << random.below(32);
        let bytes = if case < 3000 { case } else { scale * 64 + u64::from(random.below(999)) };
        let slice_bytes = 16 * u64::from(max_span) + bytes / u64::from(1 + random.below(20));
        let schedule = Schedule { blocks, max_span, ..Schedule::default() };
        let signature = Signature::new(collective, bytes, Rank(0), None);
        let of = |c| geometry(&signature, &schedule, &choice(channels, slice_bytes), Channel(c));

        let mut covered = 0;
        for block in 0..blocks {
            for geometry in (0..channels).map(of) {
                let Geometry { start, end, chunk, rounds, .. } = geometry;
                assert!(chunk % 16 == 0 && chunk > 0 && chunk * u64::from(max_span) <= slice_bytes);
                assert!(chunk < 1024 || chunk % 64 == 0, "{geometry:?}");
                assert!(
                    rounds * chunk - (end - start) <= rounds * 64,
                    "{geometry:?} is unbalanced"
                );
                assert!(rounds == 1 || (rounds - 1) * chunk < end - start, "{geometry:?} idles");
                let chunks = (0..rounds).map(|round| geometry.chunk(block, round));
                for (offset, length) in chunks.filter(|(_, length)| *length > 0) {
                    assert_eq!(u64::from(block) * geometry.block + offset, covered);
                    assert_eq!(if collective.reduces() { covered } else { offset } % 16, 0);
                    covered += length;
                }
            }
        }
        assert_eq!(covered, if collective.reduces() { bytes } else { bytes * u64::from(blocks) });
    }
}

#[test]
fn a_send_takes_all_its_bytes_on_its_own_channel() {
    let send = Signature::new(Collective::SendRecv, 1000, Rank(0), None);
    let cut = geometry(&send, &send_schedule(Rank(1)), &choice(1, 512), Channel::POINT_TO_POINT);
    assert_eq!((cut.rounds, cut.chunk(0, 0), cut.chunk(0, 1)), (2, (0, 512), (512, 488)));
}
