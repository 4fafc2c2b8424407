//! Giving each pair of ranks on a host their inboxes: by P2P where that can be proved, else by SHM.
//!
//! Each way takes three exchanges between all ranks of the host. They offer their inboxes; they map
//! what they were offered and have a kernel write a token there; they look for the token and tell
//! their verdict. A rank sends its last verdict after its last call that could wait for a kernel,
//! so once it has all the others', it may launch kernels that spin.

use super::direct::Rings;
use super::inbox::{Inbox, Offer};
use super::loans::Partner;
use super::proxy::Proxy;
use super::sizes::PROOF_BYTES;
use super::slabs::Block;
use super::{Connections, DevicePool, Fence, HostPool, Loans, Neighbour, Place, Routes, Sizes};
use crate::{Error, Fabric, Letter, Result, Tag};
use ferrule_base::{ErrorKind, Protocol, Rank, warn};
use ferrule_cuda::{Context, Function, Stream};
use ferrule_kernels::cuda::{Proof, Reach};
use std::ops::Range;
use std::sync::Arc;

const TAG: Tag = Tag::Gpu(0);
/// What memory that a NIC registers is aligned to.
const PAGE: usize = 4096;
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
    /// The peers that may map and read this rank's registered buffers, if P2P is proved.
    pub readers: Vec<Rank>,
    /// Whether that includes memory that other processes can open only by legacy handle.
    pub legacy_loans: bool,
    /// The peers that send through this rank's GPU, each with the rings that it needs for that.
    pub clients: Vec<(Rank, u32)>,
    /// Whether to hand NICs device memory as a dma-buf, where they take it.
    pub dma_buf: bool,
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
    /// Where in their slabs the two sides have set rings aside for each other: ours, then theirs.
    rings: [Range<usize>; 2],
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
    /// The inboxes of the peers in `policy.p2p`, then the rings.
    block: Option<Arc<Block>>,
    fence: Option<Fence>,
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
        routes: Box<dyn Routes>,
        fence: Fence,
    ) -> Result<Self> {
        let mailbox = &fabric.mailbox;
        let peers =
            (0..mailbox.members().len() as u32).map(Rank).filter(|peer| *peer != mailbox.rank());
        let (local, remote): (Vec<_>, Vec<_>) = peers.partition(|peer| mailbox.shares_host(*peer));
        let is_near = |peer: &&Rank| policy.p2p.contains(peer) || policy.shm.contains(peer);
        let stranded = local.len() - local.iter().filter(is_near).count();
        let networked = (remote.len() + stranded) * (sizes.channels as usize + 1);

        let stream = Stream::new(context)?;
        let inboxes = (policy.p2p.len() * sizes.inbox_bytes()).next_multiple_of(PAGE);
        let shared = inboxes + sizes.rings as usize * sizes.ring_bytes();
        let scratch = sizes.channels as usize * sizes.scratch_bytes();
        let mut device_pool = DevicePool::new(context, policy.mappable)?;
        let block = (mailbox.members().len() > 1).then(|| device_pool.reserve(shared, scratch));
        let block = block.transpose()?;

        // Those who send through this GPU share up to half of its rings.
        let start = block.as_ref().map_or(0, |block| block.range.start);
        let mut rings = start + inboxes..start + shared;
        let share = (sizes.rings / 2 / policy.clients.len().max(1) as u32).max(1);
        let attempt = |peer| {
            let client = policy.clients.iter().find(|(client, _)| *client == peer);
            let wanted = client.map_or(0, |(_, count)| share.min(*count)) as usize;
            let ours = rings.end - rings.len().min(wanted * sizes.ring_bytes())..rings.end;
            rings.end = ours.start;
            Attempt {
                peer,
                letter: None,
                ours: None,
                theirs: None,
                rings: [ours, 0..0],
                fault: None,
            }
        };
        let attempts = local.into_iter().map(attempt).collect();
        let slot_bytes = sizes.fifo.slot_bytes as usize;
        let own = |block: &Arc<Block>| Rings::new(&block.buffer, rings, slot_bytes, policy.dma_buf);

        let proxy = Proxy::new(mailbox.clone(), context, sizes.fifo.slot_bytes);
        let pinned = proxy.reserve(networked) + Loans::table_bytes(policy.readers.len());
        let connections = Connections {
            fabric: Fabric { slot_bytes, ..fabric.clone() },
            sizes,
            neighbours: Default::default(),
            links: Default::default(),
            routes,
            routed: Default::default(),
            rings: Vec::from_iter(block.as_ref().map(own).map(|rings| (Place::Gpu, rings))),
            has_warned: Arc::default(),
            loans: None,
            rejected: Vec::new(),
            device_pool,
            host_pool: HostPool::new(context, pinned)?,
            proxy,
        };
        let mut meeting = Self {
            connections: Some(connections),
            context: *context,
            prove,
            stream,
            policy,
            block,
            fence: Some(fence),
            attempts,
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
                    self.open_short_cuts()?;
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
            let made = match (self.way, &self.block) {
                (Way::P2p, Some(block)) => {
                    let place = self.policy.p2p.iter().position(|other| *other == peer);
                    let near = fabric.mailbox.shares_process(peer);
                    place.map(|place| Inbox::in_block(block, place * bytes, near))
                }
                (Way::Shm, _)
                    if self.policy.shm.contains(&peer) && !neighbours.contains_key(&peer) =>
                {
                    Some(Inbox::on_host(&self.context, bytes))
                }
                _ => None,
            };
            let (offer, descriptors) = match attempt.note(made) {
                Some((inbox, offer, descriptors)) => {
                    attempt.ours = Some(inbox);
                    (Some(offer), descriptors)
                }
                None => (None, Vec::new()),
            };
            fabric.mailbox.send_value(peer, TAG, &(offer, &attempt.rings[0]), descriptors);
        }
    }

    fn write_tokens(&mut self) -> Result<()> {
        let Connections { fabric, sizes, .. } = held(&mut self.connections);
        let token = token(self.policy.salt, fabric.mailbox.rank());
        for attempt in &mut self.attempts {
            let letter = attempt.take_letter();
            let (offer, rings): (Option<Offer>, _) = letter.value()?;
            let accept = |offer| {
                Inbox::accept(&self.context, offer, letter.descriptors, sizes.inbox_bytes())
            };
            attempt.theirs = attempt.note(offer.filter(|_| attempt.ours.is_some()).map(accept));
            attempt.rings[1] = rings;
            if let Some(inbox) = &attempt.theirs {
                let (proof, threads) =
                    (Proof { address: inbox.address(), token }, PROOF_BYTES / 16);
                // SAFETY: it writes the start of an inbox, which is set aside for that.
                unsafe { self.prove.launch(1, threads as u32, self.stream.handle(), &proof) }?;
            }
        }
        self.stream.synchronize()?;
        for attempt in &self.attempts {
            let mapped = attempt.theirs.as_ref().map(Inbox::is_unleased);
            fabric.mailbox.send_value(attempt.peer, TAG, &mapped, Vec::new());
        }
        Ok(())
    }

    fn check_tokens(&mut self) -> Result<()> {
        let mailbox = &held(&mut self.connections).fabric.mailbox;
        for attempt in &mut self.attempts {
            let is_unleased: Option<bool> = attempt.take_letter().value()?;
            if let (Some(true), Some(block)) = (is_unleased, &self.block) {
                block.lose_track();
            }
            if let (Some(_), Some(inbox)) = (is_unleased, &attempt.ours) {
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
                    let reach = if theirs.owner() == Some(self.context) {
                        Reach::CONTEXT
                    } else {
                        Reach::NONE
                    };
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

    /// Sets up loans and PXN with the neighbours so far, which are those that P2P reaches.
    fn open_short_cuts(&mut self) -> Result<()> {
        let Connections { fabric, neighbours, rings, loans, host_pool, .. } =
            held(&mut self.connections);
        let (policy, mut partners) = (&self.policy, Vec::new());
        for Attempt { peer, rings: [_, theirs], .. } in &self.attempts {
            let Some(neighbour) = neighbours.get_mut(peer) else { continue };
            let context = neighbour.theirs.owner();
            // No NIC registers memory that was opened by legacy handle.
            if let Some(slab) = neighbour.theirs.slab()
                && (slab.is_mappable() || context.is_some())
            {
                let relayed = Rings::new(slab, theirs.clone(), fabric.slot_bytes, policy.dma_buf);
                rings.push((Place::Relay(*peer), relayed));
            }
            if let Some(reach) = Reach::mapped(partners.len())
                && neighbour.reach == Reach::NONE
                && policy.readers.contains(peer)
            {
                neighbour.reach = reach;
                partners.push(Partner { rank: *peer, context });
            }
        }
        if let Some(fence) = self.fence.take().filter(|_| !partners.is_empty()) {
            let table = host_pool.take(Loans::table_bytes(partners.len()))?;
            let (mailbox, legacy) = (&fabric.mailbox, policy.legacy_loans);
            *loans = Some(Loans::start(&self.context, mailbox, partners, table, legacy, fence)?);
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
