//! Giving each pair of ranks on a host their inboxes: by P2P where that can be proved, else by SHM.
//!
//! Each way takes three exchanges between all ranks of the host. They offer their inboxes; they map
//! what they were offered and have a kernel write a token there; they look for the token and tell
//! their verdict. A rank sends its last verdict after its last call that could wait for a kernel,
//! so once it has all the others', it may launch kernels that spin.

use super::inbox::{self, Inbox, Offer};
use super::proxy::Proxy;
use super::sizes::PROOF_BYTES;
use super::{Connections, DevicePool, HostPool, Neighbour, Sizes};
use crate::process::Descriptor;
use crate::{Error, Fabric, Letter, Result, Tag};
use ferrule_base::{ErrorKind, Protocol, Rank, warn};
use ferrule_cuda::{Buffer, Context, Function, Stream};
use ferrule_kernels::cuda::{Proof, Reach};
use std::collections::HashMap;
use std::sync::Arc;

const TAG: Tag = Tag::Gpu(0);
const P2P_ADVICE: &str = "If the GPUs should reach each other, the usual causes are PCIe ACS and \
    the IOMMU: disable ACS on the switches above them, or boot with iommu=pt. NCCL_P2P_DISABLE=1 \
    skips the attempt";

/// What a rank may try. Its peers must be told the same of it as it is of them.
pub struct Policy {
    /// The peers with which to try P2P.
    pub p2p: Vec<Rank>,
    /// The peers with which to try SHM, where there is no P2P.
    pub shm: Vec<Rank>,
    /// Whether P2P connections may carry LL128.
    pub ll128: bool,
    /// Whether to share device memory by descriptor rather than by legacy handle.
    pub mappable: bool,
    /// For each channel, modulo their number, the network device. Not empty.
    pub devices: Vec<usize>,
    /// Random, and the same on all ranks.
    pub salt: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Way {
    P2p,
    Shm,
}

#[derive(Clone, Copy)]
enum Awaiting {
    Offers,
    Tokens,
    Verdicts,
}

/// One peer, during the attempt at one way.
struct Attempt {
    peer: Rank,
    letter: Option<Letter>,
    ours: Option<Inbox>,
    theirs: Option<Inbox>,
    /// The first thing that went wrong, on either side.
    fault: Option<Error>,
}

/// A rank that is connecting to the others on its host.
pub struct Meeting {
    connections: Option<Connections>,
    context: Context,
    prove: Function,
    stream: Stream,
    policy: Policy,
    arena: Option<Arc<Buffer>>,
    attempts: Vec<Attempt>,
    way: Way,
    awaiting: Awaiting,
}

impl Meeting {
    /// Allocates all that the rank will need and makes its first offers. `prove` is the kernel
    /// [`PROVE`](ferrule_kernels::cuda::PROVE), loaded in `context`.
    pub fn new(
        fabric: &Fabric,
        context: &Context,
        prove: Function,
        sizes: Sizes,
        policy: Policy,
    ) -> Result<Self> {
        let mailbox = &fabric.mailbox;
        let peers =
            (0..mailbox.members().len() as u32).map(Rank).filter(|peer| *peer != mailbox.rank());
        let (local, remote): (Vec<_>, Vec<_>) = peers.partition(|peer| mailbox.shares_host(*peer));
        let is_near = |peer: &&Rank| policy.p2p.contains(peer) || policy.shm.contains(peer);
        let stranded = local.len() - local.iter().filter(is_near).count();
        let networked = (remote.len() + stranded) * (sizes.channels as usize + 1);

        let stream = Stream::new(context)?;
        let arena = match policy.p2p.len() * sizes.inbox_bytes() {
            0 => None,
            bytes => Some(inbox::arena(context, bytes, policy.mappable, &stream)?),
        };
        let mut device_pool = DevicePool::new(context)?;
        if mailbox.members().len() > 1 {
            device_pool.reserve(sizes.channels as usize * sizes.scratch_bytes())?;
        }
        let proxy = Proxy::new(mailbox.clone(), sizes.fifo.slot_bytes);
        let connections = Connections {
            fabric: Fabric { slot_bytes: sizes.fifo.slot_bytes as usize, ..fabric.clone() },
            sizes,
            neighbours: HashMap::new(),
            links: HashMap::new(),
            devices: policy.devices.clone(),
            arena_bytes: arena.as_ref().map_or(0, |arena| arena.bytes()),
            rejected: Vec::new(),
            device_pool,
            host_pool: HostPool::new(context, proxy.reserve(networked))?,
            proxy,
        };
        let attempt = |peer| Attempt { peer, letter: None, ours: None, theirs: None, fault: None };
        let mut meeting = Self {
            connections: Some(connections),
            context: *context,
            prove,
            stream,
            policy,
            arena,
            attempts: local.into_iter().map(attempt).collect(),
            way: Way::P2p,
            awaiting: Awaiting::Offers,
        };
        meeting.offer();
        Ok(meeting)
    }

    /// Moves on without waiting. Gives the connections once.
    pub fn poll(&mut self) -> Result<Option<Connections>> {
        let Some(mailbox) = self.connections.as_ref().map(|all| all.fabric.mailbox.clone()) else {
            return Ok(None);
        };
        loop {
            for attempt in self.attempts.iter_mut().filter(|attempt| attempt.letter.is_none()) {
                attempt.letter = mailbox.try_receive(attempt.peer, TAG)?;
            }
            if self.attempts.iter().any(|attempt| attempt.letter.is_none()) {
                return Ok(None);
            }
            self.awaiting = match self.awaiting {
                Awaiting::Offers => self.write_tokens().map(|()| Awaiting::Tokens)?,
                Awaiting::Tokens => self.check_tokens().map(|()| Awaiting::Verdicts)?,
                Awaiting::Verdicts => {
                    self.conclude()?;
                    if self.way == Way::Shm {
                        return Ok(self.connections.take());
                    }
                    self.way = Way::Shm;
                    self.offer();
                    Awaiting::Offers
                }
            };
        }
    }

    fn offer(&mut self) {
        let Connections { fabric, sizes, neighbours, .. } = held(&mut self.connections);
        for attempt in &mut self.attempts {
            let (peer, bytes) = (attempt.peer, sizes.inbox_bytes());
            let made = match (self.way, &self.arena) {
                (Way::P2p, Some(arena)) => {
                    let place = self.policy.p2p.iter().position(|other| *other == peer);
                    let near = fabric.mailbox.shares_process(peer);
                    place.map(|place| Inbox::in_arena(arena, place * bytes, near))
                }
                (Way::Shm, _)
                    if self.policy.shm.contains(&peer) && !neighbours.contains_key(&peer) =>
                {
                    Some(Inbox::on_host(&self.context, bytes))
                }
                _ => None,
            };
            let (offer, descriptors): (Option<Offer>, Vec<Descriptor>) = match attempt.note(made) {
                Some((inbox, offer, descriptors)) => {
                    attempt.ours = Some(inbox);
                    (Some(offer), descriptors)
                }
                None => (None, Vec::new()),
            };
            fabric.mailbox.send_value(peer, TAG, &offer, descriptors);
        }
    }

    fn write_tokens(&mut self) -> Result<()> {
        let Connections { fabric, sizes, .. } = held(&mut self.connections);
        let token = token(self.policy.salt, fabric.mailbox.rank());
        for attempt in &mut self.attempts {
            let letter = attempt.take_letter();
            let offer = letter.value::<Option<Offer>>()?.filter(|_| attempt.ours.is_some());
            let accept = |offer| {
                Inbox::accept(&self.context, offer, &letter.descriptors, sizes.inbox_bytes())
            };
            attempt.theirs = attempt.note(offer.map(accept));
            if let Some(inbox) = &attempt.theirs {
                let (proof, threads) =
                    (Proof { address: inbox.address(), token }, PROOF_BYTES / 16);
                // SAFETY: it writes the start of an inbox, which is set aside for that.
                unsafe { self.prove.launch(1, threads as u32, self.stream.handle(), &proof) }?;
            }
        }
        self.stream.synchronize()?;
        for attempt in &self.attempts {
            fabric.mailbox.send_value(attempt.peer, TAG, &attempt.theirs.is_some(), Vec::new());
        }
        Ok(())
    }

    fn check_tokens(&mut self) -> Result<()> {
        let mailbox = &held(&mut self.connections).fabric.mailbox;
        for attempt in &mut self.attempts {
            let written: bool = attempt.take_letter().value()?;
            if let Some(inbox) = attempt.ours.as_ref().filter(|_| written) {
                let mut found = [0; PROOF_BYTES];
                inbox.read(&mut found, &self.stream)?;
                let expected = (token(self.policy.salt, attempt.peer)..).flat_map(u64::to_le_bytes);
                if !found.into_iter().eq(expected.take(PROOF_BYTES)) {
                    let words =
                        format_args!("what rank {}'s GPU wrote did not arrive", attempt.peer);
                    attempt.fault.get_or_insert(Error::new(ErrorKind::System, words));
                }
            }
            let verdict = (attempt.theirs.is_some(), &attempt.fault);
            mailbox.send_value(attempt.peer, TAG, &verdict, Vec::new());
        }
        Ok(())
    }

    fn conclude(&mut self) -> Result<()> {
        let connections = held(&mut self.connections);
        let rank = connections.fabric.mailbox.rank();
        for attempt in &mut self.attempts {
            let (mapped, their_fault): (bool, Option<Error>) = attempt.take_letter().value()?;
            let (peer, fault) = (attempt.peer, attempt.fault.take().or(their_fault));
            match (attempt.ours.take(), attempt.theirs.take()) {
                (Some(ours), Some(theirs)) if mapped && fault.is_none() => {
                    let ll128 = self.policy.ll128 && self.way == Way::P2p;
                    let protocols = !(u8::from(!ll128) << Protocol::LowLatency128 as u8);
                    let reach =
                        if theirs.belongs_to(&self.context) { Reach::CONTEXT } else { Reach::NONE };
                    connections
                        .neighbours
                        .insert(peer, Neighbour { ours, theirs, protocols, reach });
                }
                (ours, theirs) => connections.rejected.extend(ours.into_iter().chain(theirs)),
            }
            match fault.filter(|_| rank < peer) {
                Some(why) if self.way == Way::P2p => {
                    warn!(
                        "ranks {rank} and {peer} cannot use P2P and will go through host memory: {why}. {P2P_ADVICE}"
                    );
                }
                Some(why) => {
                    warn!("ranks {rank} and {peer} share a host but will use the network: {why}")
                }
                None => {}
            }
        }
        Ok(())
    }
}

impl Attempt {
    /// A failure here only rules one way out.
    fn note<T>(&mut self, tried: Option<Result<T>>) -> Option<T> {
        tried?.map_err(|fault| self.fault.get_or_insert(fault)).ok()
    }

    fn take_letter(&mut self) -> Letter {
        self.letter.take().expect("every peer's letter has come")
    }
}

fn held(connections: &mut Option<Connections>) -> &mut Connections {
    connections.as_mut().expect("the meeting is not over")
}

/// The first word that `writer` writes. Counting up from it cannot overflow.
fn token(salt: u64, writer: Rank) -> u64 {
    (salt ^ u64::from(writer.0) << 16) >> 1 | 1
}
