//! Checks a finished plan against its machine. It shares no arithmetic with the search, so that a
//! mistake there cannot hide itself here.

use std::collections::BTreeMap;

use ferrule_topo::{Arch, DeviceKind, Link, LinkKind, PathKind, Topology};

use super::{Channels, Ends, Hop, HostPlan, MAX_CHANNELS, NodeChannel, Pattern, PlanError};

/// Checks that each channel visits each GPU of its node once, by paths that exist, and that no link
/// is asked for more than it has when all of the host's channels of one pattern run together.
pub fn validate(topology: &Topology, plan: &HostPlan) -> Result<(), PlanError> {
    check(topology, plan).map_err(PlanError::Invalid)
}

fn check(topology: &Topology, plan: &HostPlan) -> Result<(), String> {
    let ranks = |group: &Vec<usize>| group.iter().map(|&gpu| topology.gpus()[gpu].rank).collect();
    let groups: Vec<Vec<u32>> = topology.groups().iter().map(ranks).collect();
    if groups.len() != plan.nodes.len() {
        return Err(format!(
            "it has {} nodes where the host has {}",
            plan.nodes.len(),
            groups.len()
        ));
    }
    for pattern in Pattern::ALL {
        let (name, mut loads) = (pattern.name(), vec![0.0; topology.links().len()]);
        for (node, group) in plan.nodes.iter().zip(&groups) {
            let Channels { list, width } = node.channels(pattern);
            if list.is_empty() && pattern == Pattern::CollNet {
                continue;
            }
            if list.is_empty() || list.len() > MAX_CHANNELS || !width.is_finite() || *width <= 0.0 {
                return Err(format!("there are {} {name} channels of {width} GB/s", list.len()));
            }
            let networked = groups.len() > 1 || node.rings.list[0].ports.is_some();
            for (index, channel) in list.iter().enumerate() {
                check_channel(topology, pattern, channel, group, networked)
                    .map_err(|cause| format!("{name} {index} {cause}"))?;
                add_loads(topology, pattern, channel, *width, &mut loads);
            }
        }
        if let Some((link, load)) = busiest(topology, &loads)
            && load > link.bandwidth * (1.0 + 1e-6)
        {
            let (from, to) = (&topology.device(link.from).label, &topology.device(link.to).label);
            let (kind, has) = (link.kind, link.bandwidth);
            return Err(format!(
                "{name}s put {load:.2} GB/s on the {kind} link from {from} to {to}, which has {has}"
            ));
        }
    }
    Ok(())
}

pub(super) fn check_channel(
    topology: &Topology,
    pattern: Pattern,
    channel: &NodeChannel,
    group: &[u32],
    networked: bool,
) -> Result<(), String> {
    let mut visited = channel.order.clone();
    visited.sort_unstable();
    if visited != group {
        return Err(format!("visits {:?}, not each of {group:?} once", channel.order));
    }
    let hops = channel.hops(topology, pattern);
    let at_ports = hops.iter().filter(|hop| !matches!(hop.ends, Ends::Gpus(..))).count();
    match channel.ports {
        None if networked => return Err("has no network port, though there are other nodes".into()),
        None => {}
        Some(_) if at_ports < 2 => return Err("uses a port that the machine does not have".into()),
        Some(ports) => {
            let port =
                |dev| topology.nets().iter().map(|net| &net.port).find(|port| port.dev == dev);
            let planes = [ports.entry, ports.exit].map(|dev| port(dev)?.plane);
            if matches!(planes, [Some(entry), Some(exit)] if entry != exit) {
                return Err("enters and leaves on different planes".into());
            }
            if pattern != Pattern::Ring && ports.entry != ports.exit {
                return Err("is a chain with two ports".into());
            }
            if pattern == Pattern::CollNet && !port(ports.entry).is_some_and(|port| port.collnet) {
                return Err("uses a port without CollNet".into());
            }
        }
    }
    match hops.iter().find(|hop| hop.path.bandwidth == 0.0) {
        Some(hop) => Err(format!("needs a path that does not exist: {:?}", hop.ends)),
        None => Ok(()),
    }
}

/// The widest that these channels can all be.
pub(super) fn widest(
    topology: &Topology,
    pattern: Pattern,
    channels: &[NodeChannel],
) -> Option<f64> {
    let mut loads = vec![0.0; topology.links().len()];
    channels.iter().for_each(|channel| add_loads(topology, pattern, channel, 1.0, &mut loads));
    busiest(topology, &loads).map(|(link, load)| link.bandwidth / load)
}

/// The fullest link and its load. A port that is listed twice carries the load of both entries.
fn busiest<'a>(topology: &'a Topology, loads: &[f64]) -> Option<(&'a Link, f64)> {
    let mut loaded: Vec<(&Link, f64)> =
        topology.links().iter().zip(loads.iter().copied()).collect();
    let mut physical = BTreeMap::new();
    for net in topology.nets().iter().filter(|net| net.port.guid.is_some()) {
        let identity = (topology.device(net.device).host, net.port.guid, net.port.number);
        for &(link, load) in
            loaded.iter().filter(|(link, _)| [link.from, link.to].contains(&net.device))
        {
            physical.entry((identity, link.to == net.device)).or_insert((link, 0.0)).1 += load;
        }
    }
    loaded.extend(physical.into_values());
    let fullness = |&(link, load): &(&Link, f64)| load / link.bandwidth;
    loaded
        .into_iter()
        .filter(|&(_, load)| load > 0.0)
        .max_by(|a, b| fullness(a).total_cmp(&fullness(b)))
}

fn add_loads(
    topology: &Topology,
    pattern: Pattern,
    channel: &NodeChannel,
    width: f64,
    loads: &mut [f64],
) {
    let cpu = |link: &Link| match &topology.device(link.to).kind {
        DeviceKind::Cpu(model) => Some(model),
        _ => None,
    };
    for Hop { ends, path } in channel.hops(topology, pattern) {
        let at_port = !matches!(ends, Ends::Gpus(..));
        let rate = if at_port && pattern == Pattern::Tree { 2.0 * width } else { width };
        let inbound = matches!(ends, Ends::Entry(..));
        let through_intel = !inbound
            && path.kind == PathKind::Phb
            && path.links.iter().filter_map(|&id| cpu(topology.link(id))).any(|cpu| cpu.is_intel());
        for &id in &path.links {
            let link = topology.link(id);
            loads[id.0] +=
                if through_intel && link.kind == LinkKind::Pcie { 1.2 * rate } else { rate };
            let Some(reverse) = link.reverse else { continue };
            if link.kind == LinkKind::NvLink
                && cpu(link).is_some_and(|cpu| cpu.arch == Some(Arch::Power))
            {
                loads[reverse.0] += rate;
            }
            if inbound && matches!(topology.device(link.to).kind, DeviceKind::Gpu { sm } if sm < 80)
            {
                loads[reverse.0] += rate / 8.0;
            }
        }
    }
}
