//! Turns a program's choices into legal calls on each rank's arena.

use super::number::{Reduction, mix, sample, store};
use super::{Program, Step};
use ferrule::raw::{Collective, Kind, Request, Scalar};

pub(crate) struct Script {
    /// Each communicator's members, as ranks of the first.
    pub communicators: Vec<Vec<usize>>,
    /// Each rank's memory at the start. All have one length.
    pub arenas: Vec<Vec<u8>>,
    pub groups: Vec<Vec<Call>>,
}

/// One call, as all its ranks make it.
pub(crate) struct Call {
    pub(super) step: Step,
    pub(super) communicator: usize,
    pub(super) count: usize,
    /// The root or the sender.
    pub(super) root: usize,
    pub(super) receiver: usize,
    pub(super) reduction: Reduction,
    /// By rank in the communicator.
    pub(super) places: Vec<Places>,
}

/// Offsets in one rank's arena.
#[derive(Clone, Copy, Debug)]
pub(super) struct Places {
    pub input: usize,
    pub output: usize,
    scalar: usize,
}

/// A buffer that every rank has.
struct Region {
    starts: Vec<usize>,
    bytes: usize,
    /// The last group to use it, and the communicator if that was for a collective. Within a group,
    /// only one communicator's collectives keep their order.
    user: (usize, Option<usize>),
    /// It holds a result that the model must see in order to know it.
    is_kept: bool,
}

struct Writer {
    script: Script,
    regions: Vec<Region>,
    random: u64,
    deterministic: bool,
    any_address: bool,
}

impl Script {
    /// With `any_address`, a misaligned buffer need not even be aligned for its type.
    pub(crate) fn new(program: &Program, any_address: bool) -> Self {
        let ranks = program.hosts.len();
        let mut communicators = vec![Vec::from_iter(0..ranks)];
        for &(seed, left_out) in &program.subsets {
            let mut members = communicators[0].clone();
            members.sort_by_key(|&rank| mix(u64::from(seed) << 32 | rank as u64));
            members.truncate(ranks - left_out % ranks);
            communicators.push(members);
        }
        let mut writer = Writer {
            script: Self { communicators, arenas: vec![vec![0; 64]; ranks], groups: Vec::new() },
            regions: Vec::new(),
            random: program.seed,
            deterministic: program.settings.contains(&("FERRULE_DETERMINISTIC", "1")),
            any_address,
        };
        for steps in &program.groups {
            let calls = steps.iter().map(|step| writer.call(step)).collect();
            writer.script.groups.push(calls);
        }
        writer.script
    }

    /// What `rank`, whose arena is at `arena`, submits for `group`, and to which communicators.
    pub(crate) fn requests(
        &self,
        group: &[Call],
        rank: usize,
        arena: usize,
    ) -> Vec<(usize, Request)> {
        let mut requests = Vec::new();
        for call in group {
            let members = &self.communicators[call.communicator];
            let Some(own) = members.iter().position(|&member| member == rank) else { continue };
            let (step, Places { input, output, scalar }) = (&call.step, call.places[own]);
            let mut add = |kind, peer: usize| {
                let (input, output) = ((arena + input) as *const u8, (arena + output) as *mut u8);
                let mut request = Request::new(kind, input, output, call.count, step.data);
                (request.peer, request.operator.kind) = (peer as i64, step.op);
                request.operator.scalar = match step.scalar_in_memory {
                    true => Scalar::At(arena + scalar),
                    false => Scalar::Bits(call.reduction.scalars[own]),
                };
                requests.push((call.communicator, request));
            };
            if step.collective != Collective::SendRecv {
                add(Kind::Collective(step.collective), call.root);
                continue;
            }
            if own == call.receiver {
                add(Kind::Receive, call.root);
            }
            if own == call.root {
                add(Kind::Send, call.receiver);
            }
        }
        requests
    }
}

impl Writer {
    fn call(&mut self, step: &Step) -> Call {
        let Step { collective, data, op, .. } = *step;
        let communicator = step.communicator % self.script.communicators.len();
        let members = self.script.communicators[communicator].clone();
        let (size, is_collective) = (members.len(), collective != Collective::SendRecv);
        let user = (self.script.groups.len(), is_collective.then_some(communicator));
        let in_place = step.in_place && is_collective;
        let blocks = |is_per_rank| if is_per_rank { size } else { 1 };
        let (inputs, outputs) =
            (blocks(collective.input_is_per_rank()), blocks(collective.output_is_per_rank()));
        let (inputs, outputs) = if in_place { (inputs.max(outputs), 0) } else { (inputs, outputs) };

        let input = self.earlier(step.reuse.0, user, |_, region| !(in_place && region.is_kept));
        let is_free = |index, region: &Region| !in_place && !region.is_kept && Some(index) != input;
        let output = self.earlier(step.reuse.1, user, is_free);
        let mut count = step.bytes.div_ceil(data.size() * inputs.max(outputs));
        for (region, blocks) in [(input, inputs), (output, outputs)] {
            // Aligning its start for this type may cost an element.
            let room = region.map(|region| (self.regions[region].bytes / data.size()).max(1) - 1);
            count = room.map_or(count, |room| count.min(room / blocks));
        }
        let block = count * data.size();
        let input = input.unwrap_or_else(|| self.region(step, inputs * block, true));
        let output = match output {
            _ if in_place => input,
            output => output.unwrap_or_else(|| self.region(step, outputs * block, false)),
        };

        let scalar = self.grow(64);
        let scalars = Vec::from_iter(members.iter().map(|&rank| {
            self.random = mix(self.random);
            let bits = sample(data, ferrule::raw::OpKind::Prod, step.rough, self.random);
            store(data, bits, &mut self.script.arenas[rank][scalar..]);
            bits & u64::MAX >> (64 - 8 * data.size())
        }));
        let reduction = Reduction { data, op, scalars, deterministic: self.deterministic };
        (self.regions[input].user, self.regions[output].user) = (user, user);
        self.regions[output].is_kept = collective.reduces() && reduction.may_vary();

        let unit = if self.any_address && step.misaligned { 1 } else { data.size() };
        let start =
            |region: usize, rank: usize| self.regions[region].starts[rank].next_multiple_of(unit);
        let places = members.iter().enumerate().map(|(own, &rank)| {
            let (input, output) = (start(input, rank), start(output, rank));
            let own_block = if in_place { own * block } else { 0 };
            match (collective.input_is_per_rank(), collective.output_is_per_rank()) {
                (false, true) => Places { input: input + own_block, output, scalar },
                (true, false) => Places { input, output: output + own_block, scalar },
                _ => Places { input, output, scalar },
            }
        });
        let (root, receiver, places) = (step.peers.0 % size, step.peers.1 % size, places.collect());
        Call { step: step.clone(), communicator, count, root, receiver, reduction, places }
    }

    /// One of the latest regions that `user` may touch and that `suits`.
    fn earlier(
        &self,
        back: Option<usize>,
        user: (usize, Option<usize>),
        suits: impl Fn(usize, &Region) -> bool,
    ) -> Option<usize> {
        let is_ordered = |last: (_, _)| last.0 < user.0 || last == user && user.1.is_some();
        let regions = self.regions.iter().enumerate().rev();
        let mut free =
            regions.filter(|&(index, region)| is_ordered(region.user) && suits(index, region));
        free.nth(back?).map(|(index, _)| index)
    }

    fn region(&mut self, step: &Step, bytes: usize, is_input: bool) -> usize {
        let (base, data) = (self.grow(bytes + 64), step.data);
        let starts = self.script.arenas.iter_mut().map(|arena| {
            self.random = mix(self.random);
            let start = base + if step.misaligned { self.random as usize % 32 } else { 0 };
            let start = start.next_multiple_of(if self.any_address { 1 } else { data.size() });
            if is_input {
                // A prime number of elements, repeated: no slice matches in another's place.
                let mut period = vec![0; bytes.min(509 * data.size())];
                for element in period.chunks_mut(data.size()) {
                    self.random = mix(self.random);
                    let number = || sample(data, step.op, step.rough, self.random);
                    store(
                        data,
                        if step.collective.reduces() { number() } else { self.random },
                        element,
                    );
                }
                for part in arena[start..][..bytes].chunks_mut(period.len().max(1)) {
                    part.copy_from_slice(&period[..part.len()]);
                }
            }
            start
        });
        let starts = starts.collect();
        self.regions.push(Region { starts, bytes, user: (0, None), is_kept: false });
        self.regions.len() - 1
    }

    /// Adds poison to every arena, and says where it starts.
    fn grow(&mut self, bytes: usize) -> usize {
        let start = self.script.arenas[0].len();
        for (rank, arena) in self.script.arenas.iter_mut().enumerate() {
            arena.extend_from_slice(&vec![0xa5 ^ rank as u8; bytes.next_multiple_of(64)]);
        }
        start
    }
}
