//! The plan, for a terminal.

use ferrule_graph::plan::{Bound, Channels, Ends, NodeChannel, Pattern};
use ferrule_topo::{DeviceId, Link, LinkKind, Path, PathKind, Topology};

use super::{Change, Outcome};
use crate::topo::{counted, printable, rate, source::Study};

/// The most changed paths that are listed.
const CHANGES_SHOWN: usize = 12;

pub(super) fn report(Study { title, topology, machine, .. }: &Study, outcome: &Outcome) -> String {
    let (gpus, nodes) = (topology.gpus().len(), &outcome.plan.nodes);
    let mut lines = vec![format!(
        "{title}: {} of {}, searched in {:.1} ms",
        counted(outcome.hosts as usize, "node"),
        counted(gpus, "GPU"),
        outcome.search_ms
    )];
    if nodes.len() > 1 {
        lines.push(format!(
            "The network is faster than some of this host's own links, so it works as {} groups. \
             Together their rings carry {} GB/s.",
            nodes.len(),
            rate(outcome.job_bandwidth)
        ));
    }
    for (index, node) in nodes.iter().enumerate() {
        for (pattern, name) in Pattern::ALL.into_iter().zip(["Rings", "Trees", "CollNet chains"]) {
            let name =
                if nodes.len() > 1 { format!("{name} of group {index}") } else { name.into() };
            list_channels(topology, node.channels(pattern), pattern, &name, &mut lines);
        }
    }

    let relayed = |(channels, pattern): (&Channels, Pattern)| {
        let mut hops = channels.list.iter().flat_map(|channel| channel.hops(topology, pattern));
        hops.any(|hop| hop.path.kind == ferrule_topo::PathKind::Nvb)
    };
    if nodes.iter().flat_map(|node| Pattern::ALL.map(|one| (node.channels(one), one))).any(relayed)
    {
        lines.push(String::new());
        lines.push("Some hops are relayed by a GPU, which Ferrule's communicators do not do; see --no-relay.".into());
    }

    let reached = nodes[0].rings.bandwidth();
    lines.push(String::new());
    lines.extend(describe_bound(topology, &outcome.bound, reached).lines().map(String::from));
    if let Some(healthy) = outcome.healthy_bandwidth {
        let (before, after) = (rate(healthy), rate(reached));
        lines.push(match before == after {
            true => format!("The faults leave the rings at {after} GB/s."),
            false => format!("The faults take the rings from {before} to {after} GB/s."),
        });
        list_changes(topology, &outcome.changes, &mut lines);
    }

    lines
        .extend([String::new(), format!("{}, as the cost model predicts it:", outcome.collective)]);
    lines.push("      size  algorithm     protocol  channels        time   bus GB/s".into());
    for row in &outcome.predictions {
        let (size, time) = (size(row.bytes), time(row.choice.microseconds));
        let (algorithm, protocol) = (row.choice.algorithm.name(), row.choice.protocol.name());
        let (channels, bus) = (row.choice.channels, row.bus_bandwidth);
        lines.push(format!(
            "{size:>10}  {algorithm:<12}  {protocol:<8}  {channels:>8}  {time:>10}  {bus:>9.2}"
        ));
    }
    lines.extend(machine.notes.first().map(|_| String::new()));
    lines.extend(machine.notes.iter().map(|note| format!("Note: {note}")));
    lines.iter().map(|line| printable(line) + "\n").collect()
}

fn list_channels(
    topology: &Topology,
    channels: &Channels,
    pattern: Pattern,
    name: &str,
    lines: &mut Vec<String>,
) {
    let Channels { list, width } = channels;
    if list.is_empty() {
        return;
    }
    let total = rate(channels.bandwidth());
    lines.extend([
        String::new(),
        format!("{name}: {} × {} = {total} GB/s", list.len(), rate(*width)),
    ]);
    for (index, channel) in list.iter().enumerate() {
        if !list[..index].contains(channel) {
            let count = list.iter().filter(|&other| other == channel).count();
            let times = if count > 1 { format!("×{count}") } else { String::new() };
            lines.push(format!(
                "{index:>4} {times:<4} {}",
                describe_channel(topology, channel, pattern)
            ));
        }
    }
}

/// As `0 → 3 -NVB→ 4 → 0`: a hop names its path unless that is NVLink.
fn describe_channel(topology: &Topology, channel: &NodeChannel, pattern: Pattern) -> String {
    let mut text = match channel.ports {
        Some(ports) => format!("NET {}", ports.entry),
        None => channel.order[0].to_string(),
    };
    let one_way = channel.order.len() - usize::from(channel.ports.is_none());
    let hops = channel.hops(topology, pattern).into_iter();
    let (tail, head) = if pattern == Pattern::Ring { ("-", "→") } else { ("←", "→") };
    for hop in hops.take(if pattern == Pattern::Ring { usize::MAX } else { one_way }) {
        let to = match hop.ends {
            Ends::Gpus(_, rank) | Ends::Entry(_, rank) => rank.to_string(),
            Ends::Exit(_, dev) => format!("NET {dev}"),
        };
        text += &match hop.path.kind {
            kind if kind > PathKind::Nvl => format!(" {tail}{kind}{head} {to}"),
            _ if pattern == Pattern::Ring => format!(" → {to}"),
            _ => format!(" ↔ {to}"),
        };
    }
    text
}

fn describe_bound(topology: &Topology, bound: &Bound, reached: f64) -> String {
    let links: Vec<&Link> = bound.links.iter().map(|&id| topology.link(id)).collect();
    let Some(first) = links.first() else { return "Bound: none, since no link is used.".into() };
    let label = |id: DeviceId| &topology.device(id).label;
    let alike = links.iter().all(|link| link.kind == first.kind);
    let kind = if alike { format!("{} ", first.kind) } else { String::new() };
    let noun = |plural| match first.kind {
        LinkKind::NvLink if alike => "NVLinks".into(),
        _ => format!("{kind}link{plural}"),
    };
    let cause = match links.len() {
        1 => format!("the {} from {} to {}", noun(""), label(first.from), label(first.to)),
        _ if links.iter().all(|link| link.from == first.from) => {
            format!("the {} out of {}", noun("s"), label(first.from))
        }
        _ if links.iter().all(|link| link.to == first.to) => {
            format!("the {} into {}", noun("s"), label(first.to))
        }
        _ => {
            let link = |link: &&Link| {
                format!(
                    "\n  {} → {}  {} {}",
                    label(link.from),
                    label(link.to),
                    link.kind,
                    rate(link.bandwidth)
                )
            };
            format!("these links:{}", links.iter().map(link).collect::<String>())
        }
    };
    let share = (reached / bound.bandwidth * 100.0 + 1e-6).floor();
    format!(
        "Bound: {} GB/s, of which the rings reach {share}%. It is set by {cause}",
        rate(bound.bandwidth)
    )
}

fn list_changes(topology: &Topology, changes: &[Change], lines: &mut Vec<String>) {
    let brief = |path: &Path| format!("{} {}", path.kind, rate(path.bandwidth));
    let mirrored = |a: &Change, b: &Change| {
        (&a.from, &a.to, brief(&a.before), brief(&a.after))
            == (&b.to, &b.from, brief(&b.before), brief(&b.after))
    };
    let mut left: Vec<&Change> = changes.iter().collect();
    // A fall to another kind of path matters most.
    left.sort_by_key(|change| (change.before.kind == change.after.kind, change.before.kind));
    for _ in 0..CHANGES_SHOWN {
        if left.is_empty() {
            return;
        }
        let change = left.remove(0);
        let mirror =
            left.iter().position(|other| mirrored(change, other)).map(|at| left.remove(at));
        let arrow = if mirror.is_some() { "↔" } else { "→" };
        let relay = change
            .after
            .relay
            .map_or(String::new(), |id| format!(" through {}", topology.device(id).label));
        let (before, after) = (brief(&change.before), brief(&change.after));
        lines.push(format!(
            "  {} {arrow} {}: {before} becomes {after}{relay}",
            change.from, change.to
        ));
    }
    if !left.is_empty() {
        lines.push(format!("  and {}; --json lists all", counted(left.len(), "more path")));
    }
}

fn size(bytes: u64) -> String {
    let unit = (bytes.max(1).ilog2() / 10).min(3);
    format!(
        "{} {}",
        rate(bytes as f64 / (1u64 << (10 * unit)) as f64),
        ["B", "KiB", "MiB", "GiB"][unit as usize]
    )
}

fn time(microseconds: f32) -> String {
    match microseconds {
        1e6.. => format!("{:.2} s", microseconds / 1e6),
        1e3.. => format!("{:.2} ms", microseconds / 1e3),
        _ => format!("{microseconds:.1} µs"),
    }
}
