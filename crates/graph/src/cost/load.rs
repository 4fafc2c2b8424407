//! What each algorithm asks of the ranks and the links, whatever their speed.

use super::Machine;
use ferrule_base::{Algorithm, Collective};

/// Amounts of data are in units of the call's bytes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Load {
    /// The longest chain of slices that wait for one another in a round.
    pub(super) hops: f32,
    /// Those of them that go between hosts.
    pub(super) far_hops: f32,
    /// Those of them that only the first round waits for, where rounds are not `pipelined`.
    pub(super) leading_hops: f32,
    /// Whether a round starts before the last has ended.
    pub(super) pipelined: bool,
    /// What a round's fullest slice would hold, if there were only one round and one channel.
    pub(super) sliced: f32,
    /// The most blocks in a slice.
    pub(super) span: u32,
    /// The most sources, or sinks, in a step.
    pub(super) width: u32,
    /// The slices that the busiest rank sends, or receives, in a round of a channel.
    pub(super) slices: f32,
    /// What it sends, or receives.
    pub(super) moved: f32,
    /// The share of both that goes between hosts.
    pub(super) far_share: f32,
    /// What an average rank does, as a share of what the busiest does.
    pub(super) mean_share: f32,
    /// What it reads and writes in its own memory.
    pub(super) local: f32,
    /// The same for an average rank.
    pub(super) mean_local: f32,
    /// What the busiest host sends, or receives.
    pub(super) crossing: f32,
}

impl Load {
    /// The algorithm must exist.
    pub(super) fn of(
        machine: &Machine,
        collective: Collective,
        algorithm: Algorithm,
        channels: u32,
    ) -> Self {
        let n = machine.ranks as f32;
        let hosts = machine.hosts as f32;
        let far = f32::from(machine.hosts > 1);
        let per_rank = collective.input_is_per_rank() || collective.output_is_per_rank();
        let local = if per_rank { n + 1.0 } else { 2.0 };
        let single = Self {
            hops: 1.0,
            far_hops: far,
            leading_hops: 0.0,
            pipelined: true,
            sliced: 1.0,
            span: 1,
            width: 2,
            slices: 1.0,
            moved: 1.0,
            far_share: far,
            mean_share: 1.0,
            local,
            mean_local: if collective.is_rooted() { 1.0 + (local - 1.0) / n } else { local },
            crossing: far,
        };
        match algorithm {
            _ if machine.ranks == 1 => Self { hops: 0.0, slices: 0.0, moved: 0.0, ..single },
            _ if collective == Collective::SendRecv => single,
            Algorithm::Ring => ring(single, collective, n, hosts),
            Algorithm::Tree => tree(single, collective, machine, channels > 1),
            Algorithm::Pat => pat(single, machine),
            Algorithm::OneShot | Algorithm::TwoShot => {
                direct(single, collective, algorithm, machine)
            }
            Algorithm::Hierarchical => hierarchical(single, collective, machine, channels),
            Algorithm::CollNetChain => collnet(single, machine, channels, false),
            Algorithm::CollNetDirect => collnet(single, machine, channels, true),
        }
    }
}

fn ring(single: Load, collective: Collective, n: f32, hosts: f32) -> Load {
    if collective.is_rooted() {
        return Load { hops: n - 1.0, far_hops: hosts - 1.0, ..single };
    }
    let (laps, sliced) =
        if collective == Collective::AllReduce { (2.0, 1.0 / n) } else { (1.0, 1.0) };
    let hops = laps * (n - 1.0);
    Load {
        hops,
        far_hops: single.far_hops * laps * hosts.min(n - 1.0),
        pipelined: false,
        sliced,
        slices: hops,
        moved: hops * sliced,
        // A rank that shares its host has at most one of its two neighbours outside it.
        far_share: if hosts < n { single.far_share / 2.0 } else { single.far_share },
        crossing: single.crossing * hops * sliced,
        ..single
    }
}

fn tree(single: Load, collective: Collective, machine: &Machine, paired: bool) -> Load {
    let Machine { ranks, hosts, .. } = *machine;
    let groups = if hosts == 1 && !machine.planned_trees { ranks } else { hosts };
    let (height, chain) = (groups.ilog2() as f32, (ranks.div_ceil(groups) - 1) as f32);
    // The neighbours of the busiest group, on average over the trees in use.
    let neighbours = (groups - 1).min(3) as f32;
    let neighbours = if paired { (neighbours + 1.0) / 2.0 } else { neighbours };
    let (between, far_hops, chains) = match collective {
        Collective::AllReduce => (neighbours, 2.0 * height, 2.0),
        // The root is anywhere, and may have no parent to spare it a child.
        _ => ((neighbours - 0.5).max(1.0), (2.0 * height).min(groups as f32 - 1.0), 1.5),
    };
    // The first rank of a chain has one neighbour in it, and those after it have two.
    let moved = if groups == 1 { chain.clamp(1.0, 2.0) } else { between + chain.min(1.0) };
    let mean = if collective == Collective::AllReduce { 2.0 } else { 1.0 };
    Load {
        hops: far_hops + chains * chain,
        far_hops: single.far_hops * far_hops,
        width: ranks.min(4),
        slices: moved,
        moved,
        far_share: single.far_share * between / moved,
        mean_share: (mean / moved).min(1.0),
        crossing: single.crossing * between,
        ..single
    }
}

fn pat(single: Load, machine: &Machine) -> Load {
    let n = machine.ranks as f32;
    let hops = machine.ranks.next_power_of_two().ilog2() as f32;
    let span = machine.ranks / 2;
    Load {
        hops,
        far_hops: single.far_hops * hops,
        pipelined: false,
        sliced: span as f32,
        span,
        slices: hops,
        moved: n - 1.0,
        // What is passed on is first written down, then read again.
        local: single.local + n - 2.0,
        mean_local: single.local + n - 2.0,
        crossing: single.crossing * (n - 1.0) * n / machine.hosts as f32,
        ..single
    }
}

fn direct(single: Load, collective: Collective, algorithm: Algorithm, machine: &Machine) -> Load {
    use Collective::{AllReduce, AllToAll, Broadcast, Gather, Reduce, Scatter};
    let n = machine.ranks as f32;
    let neighbours = n / machine.hosts as f32;
    let far_share = (n - neighbours) / (n - 1.0);
    let (hops, slices, sliced) = match (algorithm, collective) {
        (Algorithm::TwoShot, Broadcast) => (2.0, n - 1.0, 1.0 / (n - 1.0)),
        (Algorithm::TwoShot, _) => (2.0, 2.0 * (n - 1.0), 1.0 / n),
        _ => (1.0, n - 1.0, 1.0),
    };
    let moved = slices * sliced;
    let read_twice = f32::from((algorithm, collective) == (Algorithm::OneShot, AllReduce));
    let only_the_root_is_busy = algorithm == Algorithm::OneShot && collective.is_rooted();
    Load {
        hops,
        far_hops: single.far_hops * hops,
        pipelined: only_the_root_is_busy,
        sliced,
        width: if matches!(collective, AllToAll | Gather | Scatter) { 1 } else { machine.ranks },
        slices,
        moved,
        far_share,
        mean_share: match collective {
            _ if only_the_root_is_busy => 1.0 / (n - 1.0),
            Reduce => n / (2.0 * (n - 1.0)),
            _ => 1.0,
        },
        local: single.local + read_twice,
        mean_local: single.mean_local + read_twice,
        crossing: moved * far_share * if only_the_root_is_busy { 1.0 } else { neighbours },
        ..single
    }
}

/// What one rank sends, or receives, in its host and outside it.
#[derive(Clone, Copy)]
struct Traffic {
    near: f32,
    far: f32,
}

/// `load` with the traffic of a host whose ranks take turns, from channel to channel, to be its
/// head. Each of the others sends `member`.
fn headed(load: Load, machine: &Machine, channels: u32, head: Traffic, member: f32) -> Load {
    let local = machine.fullest_host as f32;
    let turn = 1.0 / channels.min(machine.fullest_host) as f32;
    let far = turn * head.far;
    let moved =
        (far + turn * head.near + (1.0 - turn) * member).max(member * (local - 1.0).min(1.0));
    let mean = (head.far + head.near + member * (local - 1.0)) / local;
    Load { moved, far_share: far / moved, mean_share: (mean / moved).min(1.0), ..load }
}

fn hierarchical(single: Load, collective: Collective, machine: &Machine, channels: u32) -> Load {
    let (hosts, local) = (machine.hosts as f32, machine.fullest_host as f32);
    let (n, below) = (machine.ranks as f32, (local - 1.0).min(1.0));
    // A chain's last rank has one neighbour, and those above it have two.
    let neighbours = (local - 1.0).min(2.0);
    let (laps, sliced, span, far, near, member) = match collective {
        Collective::AllReduce => {
            (2.0, 1.0 / hosts, 1, 2.0 * (hosts - 1.0) / hosts, 1.0, neighbours)
        }
        _ => (1.0, local, machine.fullest_host, n - (n / hosts).floor(), n, n),
    };
    let (far_hops, leading_hops) = (laps * (hosts - 1.0), 2.0 * (local - 1.0));
    let load = Load {
        hops: far_hops + leading_hops,
        far_hops,
        leading_hops,
        pipelined: false,
        sliced,
        span,
        width: 3,
        crossing: far,
        ..single
    };
    let load = headed(load, machine, channels, Traffic { near: near * below, far }, member);
    Load { slices: load.moved / sliced, ..load }
}

fn collnet(single: Load, machine: &Machine, channels: u32, is_direct: bool) -> Load {
    let others = machine.fullest_host as f32 - 1.0;
    let (depth, near, member, width) = match is_direct {
        true => (others.min(1.0), others, 1.0, machine.fullest_host),
        false => (others, others.min(1.0), others.min(2.0), 2),
    };
    let load = Load { hops: 2.0 + 2.0 * depth, far_hops: 2.0, width, crossing: 1.0, ..single };
    let load = headed(load, machine, channels, Traffic { near, far: 1.0 }, member);
    Load { slices: load.moved, ..load }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Layout, check, exists, schedule};
    use ferrule_base::{Channel, Rank};

    #[test]
    fn loads_are_those_of_the_schedules() {
        let collectives = Collective::ALL.into_iter().filter(|one| *one != Collective::SendRecv);
        let methods =
            collectives.flat_map(|collective| Algorithm::ALL.map(|one| (collective, one)));
        for (collective, algorithm) in methods.filter(|method| exists(method.0, method.1)) {
            for ranks in [3, 8, 13] {
                let layout = Layout::new(&vec![0; ranks as usize]);
                let of = |rank| schedule(&layout, collective, algorithm, Rank(0), Channel(0), rank);
                let all = Vec::from_iter((0..ranks).map(Rank).map(of));
                let proof = check(collective, Rank(0), &all).unwrap();
                let load = Load::of(&Machine::host(ranks, 1), collective, algorithm, 1);
                let case = format!("{algorithm} {collective} on {ranks}: {load:?} {proof:?}");

                let steps = all.iter().flat_map(|one| &one.steps);
                let width = steps.map(|step| step.sources.max(step.sinks)).max().unwrap();
                assert!(width <= load.width && all[0].max_span == load.span, "{case}");
                // How far a tree reaches from a root depends on the root, which a load leaves out.
                if algorithm == Algorithm::Tree {
                    assert!(proof.hops as f32 <= load.hops, "{case}");
                    continue;
                }
                // A load of these is an average over the ranks that take turns to be heads.
                if algorithm >= Algorithm::Hierarchical {
                    assert_eq!(proof.hops as f32, load.hops, "{case}");
                    continue;
                }
                let chunks = proof.most_sent.max(proof.most_received) as f32;
                let moved = chunks * load.sliced / load.span as f32;
                assert!(
                    proof.hops as f32 == load.hops && (moved - load.moved).abs() < 1e-4,
                    "{case}"
                );
            }
        }
    }
}
