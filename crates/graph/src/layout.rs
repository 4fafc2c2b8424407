//! Where each rank stands in each channel's ring and tree.
//!
//! A tree joins *groups*: the hosts, or the ranks themselves where there is only one host. A
//! group's ranks hang below its first one as a chain, in ring order unless chains were planned.
//! Groups get the labels 1 to `n`, and form the binary search tree in which a label's height is
//! its number of trailing zeros:
//!
//! ```text
//!          4               Odd labels are leaves. Odd channels add one to each label, wrapping
//!      2       6           round, so a group that forwards data in one tree is a leaf in the
//!    1   3   5   7         other: the two make a double binary tree.
//! ```

use ferrule_base::{Channel, Rank};

/// The rings and trees of a communicator. Channel `c` uses ring `c` modulo their number.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    /// Each rank's group.
    groups: Vec<u32>,
    /// Where each group starts in each of `chains`, and where the last one ends.
    starts: Vec<u32>,
    rings: Vec<Order>,
    /// For each tree, the ranks of each group in turn.
    chains: Vec<Order>,
    /// The same for each CollNet channel; if there are none, those use `chains`.
    collnet_chains: Vec<Order>,
    /// Whether a tree joins single ranks and not hosts.
    tree_of_ranks: bool,
}

/// All ranks in some order, with the way back from a rank to its position.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Order {
    ranks: Vec<Rank>,
    positions: Vec<u32>,
}

impl Order {
    fn new(ranks: Vec<Rank>, size: usize) -> Self {
        let mut positions = vec![u32::MAX; size];
        for (position, rank) in (0..).zip(&ranks).filter(|(_, rank)| rank.index() < size) {
            positions[rank.index()] = position;
        }
        let complete = ranks.len() == size && !positions.contains(&u32::MAX);
        assert!(complete, "a ring must hold each of the {size} ranks once");
        Self { ranks, positions }
    }
}

/// A rank's neighbours in a tree.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TreeNode {
    /// `None` for the root.
    pub parent: Option<Rank>,
    /// At most three, but for one more at the root of [`Layout::tree_from`].
    pub children: Vec<Rank>,
}

impl Layout {
    /// One ring that keeps each host's ranks together. `hosts` holds, for each rank, any number
    /// that stands for its host.
    ///
    /// # Panics
    ///
    /// If there are no ranks.
    pub fn new(hosts: &[u32]) -> Self {
        Self::with_rings(hosts, Vec::new())
    }

    /// As [`Self::new`], but with `turns` rings that each start one rank further into every host.
    /// Channels then cross between hosts at different ranks, which share the network's work.
    pub fn taking_turns(hosts: &[u32], turns: u32) -> Self {
        let first = Self::new(hosts);
        let turned = |turn: usize| {
            let chains = (0..first.hosts()).map(|host| first.chain(Channel(0), host));
            let ranks = chains.flat_map(|chain| chain.iter().cycle().skip(turn).take(chain.len()));
            ranks.copied().collect()
        };
        Self::with_rings(hosts, (0..turns as usize).map(turned).collect())
    }

    /// Planned rings, or the ring of [`Self::new`] if there are none.
    ///
    /// # Panics
    ///
    /// If there are no ranks, or a ring does not hold each rank exactly once.
    pub fn with_rings(hosts: &[u32], mut rings: Vec<Vec<Rank>>) -> Self {
        assert!(!hosts.is_empty(), "a communicator has at least one rank");
        let mut by_host: Vec<Rank> = (0..hosts.len() as u32).map(Rank).collect();
        by_host.sort_by_key(|rank| hosts[rank.index()]);
        let same_host = |a: &Rank, b: &Rank| hosts[a.index()] == hosts[b.index()];
        let one_host = hosts.iter().all(|host| *host == hosts[0]);

        let (mut groups, mut starts) = (vec![0; hosts.len()], vec![0]);
        for (group, ranks) in (0..).zip(by_host.chunk_by(same_host)) {
            ranks.iter().for_each(|rank| groups[rank.index()] = group);
            starts.push(starts[group as usize] + ranks.len() as u32);
        }
        if rings.is_empty() {
            rings.push(by_host);
        }
        let rings = rings.into_iter().map(|ring| {
            let order = Order::new(ring, hosts.len());
            let mut chains = order.ranks.clone();
            if !one_host {
                // A ring may begin in the middle of a host; its chain must not.
                let last = chains[chains.len() - 1];
                let wrapped = chains.iter().take_while(|rank| same_host(rank, &last)).count();
                chains.rotate_left(wrapped);
                chains.sort_by_key(|rank| groups[rank.index()]);
            }
            (order, Order::new(chains, hosts.len()))
        });
        let (rings, chains) = rings.unzip();
        Self { rings, chains, collnet_chains: Vec::new(), groups, starts, tree_of_ranks: one_host }
    }

    /// The same rings with planned trees: in channel `c`, each host's ranks form a chain in the
    /// order of `chains[c]`, modulo their number. That holds on a lone host too, where a branching
    /// tree would leave the planned links. With no chains, nothing changes.
    ///
    /// # Panics
    ///
    /// If one of `chains` does not hold each rank exactly once.
    pub fn with_trees(self, chains: Vec<Vec<Rank>>) -> Self {
        if chains.is_empty() {
            return self;
        }
        Self { chains: self.by_group(chains), tree_of_ranks: false, ..self }
    }

    /// The same with planned CollNet chains, given as to [`Self::with_trees`].
    pub fn with_collnet(self, chains: Vec<Vec<Rank>>) -> Self {
        Self { collnet_chains: self.by_group(chains), ..self }
    }

    fn by_group(&self, chains: Vec<Vec<Rank>>) -> Vec<Order> {
        let sorted = |mut chain: Vec<Rank>| {
            chain.sort_by_key(|rank| self.groups.get(rank.index()));
            Order::new(chain, self.groups.len())
        };
        chains.into_iter().map(sorted).collect()
    }

    /// The number of ranks.
    pub fn ranks(&self) -> u32 {
        self.groups.len() as u32
    }

    /// The number of hosts.
    pub fn hosts(&self) -> u32 {
        self.starts.len() as u32 - 1
    }

    /// `rank`'s host, below [`Self::hosts`].
    pub fn host_of(&self, rank: Rank) -> u32 {
        self.groups[rank.index()]
    }

    /// The most ranks on one host.
    pub fn fullest_host(&self) -> u32 {
        self.starts.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap_or(0)
    }

    /// The ranks of `host` in `channel`'s chain. The first, its *head*, talks to other hosts.
    pub fn chain(&self, channel: Channel, host: u32) -> &[Rank] {
        self.part(&self.chains, channel, host)
    }

    /// The same for a CollNet.
    pub fn collnet_chain(&self, channel: Channel, host: u32) -> &[Rank] {
        let planned = !self.collnet_chains.is_empty();
        self.part(if planned { &self.collnet_chains } else { &self.chains }, channel, host)
    }

    fn part<'a>(&self, orders: &'a [Order], channel: Channel, host: u32) -> &'a [Rank] {
        let [start, end] = [host, host + 1].map(|host| self.starts[host as usize] as usize);
        &orders[channel.index() % orders.len()].ranks[start..end]
    }

    /// The ranks of `channel`'s ring, in the order that data flows.
    pub fn ring(&self, channel: Channel) -> &[Rank] {
        &self.ring_of(channel).ranks
    }

    /// The ranks before and after `rank` in `channel`'s ring.
    pub fn ring_neighbours(&self, channel: Channel, rank: Rank) -> (Rank, Rank) {
        (self.along_ring(channel, rank, self.ranks() - 1), self.along_ring(channel, rank, 1))
    }

    /// The rank `distance` places after `rank`.
    pub(crate) fn along_ring(&self, channel: Channel, rank: Rank, distance: u32) -> Rank {
        let order = self.ring_of(channel);
        order.ranks[((order.positions[rank.index()] + distance) % self.ranks()) as usize]
    }

    /// `rank`'s neighbours in `channel`'s tree.
    pub fn tree(&self, channel: Channel, rank: Rank) -> TreeNode {
        let chains = &self.chains[channel.index() % self.chains.len()];
        let position = chains.positions[rank.index()];
        let (count, group) = match self.tree_of_ranks {
            true => (self.ranks(), position),
            false => (self.hosts(), self.groups[rank.index()]),
        };
        let start =
            |group: u32| if self.tree_of_ranks { group } else { self.starts[group as usize] };
        let at = |position: u32| chains.ranks[position as usize];

        let below = (position + 1 < start(group + 1)).then(|| at(position + 1));
        let mut children = Vec::from_iter(below);
        if position > start(group) {
            return TreeNode { parent: Some(at(position - 1)), children };
        }
        let shift = channel.0 % 2;
        let label = (group + shift) % count + 1;
        let head = |label: u32| at(start((label - 1 + count - shift) % count));
        children.extend(child_labels(label, count).map(head));
        TreeNode { parent: parent_label(label, count).map(head), children }
    }

    /// `rank`'s neighbours when the same tree is picked up by `root`. It has no new edges, so
    /// another root needs no new connections.
    pub fn tree_from(&self, channel: Channel, root: Rank, rank: Rank) -> TreeNode {
        let mut node = self.tree(channel, rank);
        let (mut below, mut above) = (None, Some(root));
        while let Some(ancestor) = above {
            if ancestor == rank {
                node.children.retain(|child| Some(*child) != below);
                node.children.extend(std::mem::replace(&mut node.parent, below));
                break;
            }
            (below, above) = (above, self.tree(channel, ancestor).parent);
        }
        node
    }

    fn ring_of(&self, channel: Channel) -> &Order {
        &self.rings[channel.index() % self.rings.len()]
    }
}

/// The nearest ancestor that is among the labels 1 to `count`.
fn parent_label(label: u32, count: u32) -> Option<u32> {
    let heights = label.trailing_zeros() + 1..=count.ilog2();
    heights.map(|height| (label >> height | 1) << height).find(|ancestor| *ancestor <= count)
}

/// The left child, and the highest node of the right subtree that is among the labels.
fn child_labels(label: u32, count: u32) -> impl Iterator<Item = u32> {
    let mut steps = (0..label.trailing_zeros()).rev().map(|height| 1 << height);
    let left = steps.clone().next().map(|step| label - step);
    left.into_iter().chain(steps.find(|step| label + step <= count).map(|step| label + step))
}
