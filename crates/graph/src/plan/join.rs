//! Joining the hosts' channels into the job's.

use ferrule_base::{Channel, Rank};

use super::{Channels, HostPlan, MAX_CHANNELS, NodeChannel, NodePlan, Pattern, PlanError, Ports};
use crate::{Layout, Link, LinkKind, Machine};

/// The channels of all ranks.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Job {
    /// Each rank's node. Nodes are numbered in the order that their hosts were given.
    pub nodes: Vec<u32>,
    /// The rings.
    pub rings: JobChannels,
    /// The chains that hang under each node's part in the trees.
    pub trees: JobChannels,
    /// The CollNet chains; none unless every node has some.
    pub collnet: JobChannels,
    inside: Link,
    all_pairs: bool,
}

/// A job's channels of one pattern.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct JobChannels {
    /// For each channel, all ranks: node after node, each in its own order.
    pub orders: Vec<Vec<Rank>>,
    /// For each channel, each node's ports.
    pub ports: Vec<Vec<Option<Ports>>>,
    /// GB/s of each channel, on the node where it is narrowest.
    pub width: f64,
}

impl JobChannels {
    /// GB/s of all channels together.
    pub fn bandwidth(&self) -> f64 {
        self.width * self.orders.len() as f64
    }

    /// The number of channels after which the same ones come again.
    fn period(&self) -> u32 {
        let count = self.orders.len();
        let repeats = |&period: &usize| {
            count.is_multiple_of(period)
                && self.ports[period..] == self.ports[..count - period]
                && self.orders[period..] == self.orders[..count - period]
        };
        (1..count).find(repeats).unwrap_or(count) as u32
    }
}

impl Job {
    /// The rings and trees, for making schedules.
    pub fn layout(&self) -> Layout {
        Layout::with_rings(&self.nodes, self.rings.orders.clone())
            .with_trees(self.trees.orders.clone())
            .with_collnet(self.collnet.orders.clone())
    }

    /// The ports by which a channel enters and leaves a rank's node. As in a [`Layout`], channels
    /// past the last planned one start over.
    pub fn ports(&self, pattern: Pattern, channel: Channel, rank: Rank) -> Option<Ports> {
        let ports = &[&self.rings, &self.trees, &self.collnet][pattern as usize].ports;
        ports[channel.index().checked_rem(ports.len())?][self.nodes[rank.index()] as usize]
    }

    /// The job as the cost model sees it, with the planned bandwidths.
    pub fn machine(&self) -> Machine {
        let nodes = self.nodes.iter().max().map_or(1, |last| last + 1);
        let machine = Machine::gpu(self.nodes.len() as u32, nodes);
        let between = Link { bandwidth: self.rings.bandwidth() as f32, ..machine.between };
        let mut sizes = vec![0; nodes as usize];
        self.nodes.iter().for_each(|&node| sizes[node as usize] += 1);
        Machine {
            fullest_host: sizes.into_iter().max().unwrap_or(1),
            inside: self.inside,
            between,
            all_pairs: self.all_pairs,
            planned_trees: true,
            ring_period: self.rings.period(),
            tree_period: self.trees.period(),
            ..machine
        }
    }
}

/// Joins hosts in the order given. Each comes with the job's rank for each of its topology's
/// ranks: entry `i` for the GPU that has rank `i` there.
///
/// Hosts may differ in GPUs, ports and channels. Where it can, a ring enters a node by the port of
/// the same number as the one that it left the node before by, and so stays on its rail.
pub fn join(hosts: &[(&HostPlan, &[Rank])]) -> Result<Job, PlanError> {
    let nodes: Vec<(&NodePlan, &[Rank])> = hosts
        .iter()
        .flat_map(|&(host, ranks)| host.nodes.iter().map(move |node| (node, ranks)))
        .collect();
    let of_rank = nodes_of_ranks(&nodes).map_err(PlanError::Invalid)?;
    let p2p = nodes.iter().all(|(node, _)| node.p2p);
    let bandwidth = nodes.iter().map(|(node, _)| node.inside_bandwidth).fold(f64::MAX, f64::min);
    let (kind, like) =
        if p2p { (LinkKind::P2p, Link::NVLINK) } else { (LinkKind::Shm, Link::PCIE) };
    Ok(Job {
        nodes: of_rank,
        rings: join_pattern(&nodes, Pattern::Ring),
        trees: join_pattern(&nodes, Pattern::Tree),
        collnet: join_pattern(&nodes, Pattern::CollNet),
        inside: Link { kind, latency: like.latency, bandwidth: bandwidth as f32 },
        all_pairs: nodes.iter().all(|(node, _)| node.all_pairs),
    })
}

/// Plans come from other processes, so this also checks all that joining relies on.
fn nodes_of_ranks(nodes: &[(&NodePlan, &[Rank])]) -> Result<Vec<u32>, String> {
    let size = |node: &NodePlan| node.rings.list.first().map_or(0, |ring| ring.order.len());
    let mut of_rank = vec![u32::MAX; nodes.iter().map(|(node, _)| size(node)).sum()];
    if nodes.is_empty()
        || nodes.iter().any(|(node, _)| size(node) == 0 || node.trees.list.is_empty())
    {
        return Err("a job needs at least one node, and each node a ring and a tree".into());
    }
    // The last channel that each rank was seen in, counting over all nodes and patterns.
    let (mut seen, mut serial) = (vec![0; of_rank.len()], 0u64);
    for (index, &(node, ranks)) in (0..).zip(nodes) {
        let channels = Pattern::ALL.into_iter().flat_map(|pattern| &node.channels(pattern).list);
        for (position, channel) in channels.enumerate() {
            serial += 1;
            let mut visit = |&local: &u32| {
                let rank = ranks.get(local as usize)?.index();
                let owner = of_rank.get_mut(rank)?;
                if position == 0 && *owner == u32::MAX {
                    *owner = index;
                }
                (*owner == index && std::mem::replace(&mut seen[rank], serial) != serial)
                    .then_some(())
            };
            if channel.order.len() != size(node)
                || !channel.order.iter().all(|local| visit(local).is_some())
            {
                return Err(format!(
                    "a channel of node {index} does not hold each of its ranks once"
                ));
            }
        }
    }
    Ok(of_rank)
}

fn join_pattern(nodes: &[(&NodePlan, &[Rank])], pattern: Pattern) -> JobChannels {
    let offers: Vec<&Channels> = nodes.iter().map(|(node, _)| node.channels(pattern)).collect();
    if offers.iter().any(|offer| offer.list.is_empty()) {
        return JobChannels::default();
    }
    let (count, width) = common_count(&offers, pattern == Pattern::Tree && nodes.len() > 1);
    let mut job = JobChannels { orders: vec![vec![]; count], ports: vec![vec![]; count], width };
    for (offer, (_, ranks)) in offers.iter().zip(nodes) {
        let mut spare: Vec<&NodeChannel> = offer.list.iter().cycle().take(count).collect();
        let mut same_rail = |ports: &Vec<Option<Ports>>| {
            let left_by =
                ports.last().copied().flatten().filter(|_| pattern == Pattern::Ring)?.exit;
            let enters =
                |channel: &&NodeChannel| channel.ports.is_some_and(|ports| ports.entry == left_by);
            Some(spare.remove(spare.iter().position(enters)?))
        };
        let chosen: Vec<Option<&NodeChannel>> = job.ports.iter().map(&mut same_rail).collect();
        let mut spare = spare.into_iter();
        let chosen = chosen.into_iter().filter_map(|chosen| chosen.or_else(|| spare.next()));
        for (index, channel) in chosen.enumerate() {
            job.orders[index].extend(channel.order.iter().map(|&local| ranks[local as usize]));
            job.ports[index].push(channel.ports);
        }
    }
    job
}

/// The number of channels that carries the most, and their width. A node with fewer of its own
/// uses them again, and those that it uses most often set its width.
fn common_count(offers: &[&Channels], even: bool) -> (usize, f64) {
    let width = |count: usize| {
        let share = |offer: &&Channels| offer.width / count.div_ceil(offer.list.len()) as f64;
        offers.iter().map(share).fold(f64::MAX, f64::min)
    };
    let most = offers.iter().map(|offer| offer.list.len()).max().unwrap_or(1).min(MAX_CHANNELS);
    let counts =
        (most..=MAX_CHANNELS).chain((1..most).rev()).filter(|count| !even || count % 2 == 0);
    let total = |(count, width): (usize, f64)| count as f64 * width;
    let better = |best, next| if total(next) > total(best) * (1.0 + 1e-6) { next } else { best };
    counts.map(|count| (count, width(count))).reduce(better).unwrap_or((most, width(most)))
}
