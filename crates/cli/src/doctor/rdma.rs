//! RDMA ports and their GIDs.

use super::report::{Area, Host, Notes, some_of, tally};
use super::system::System;
use ferrule_base::settings::parse_integer;
use ferrule_net_ib::{Fabric, Gid, GidKind, HcaList, Port};

pub(super) fn examine(system: &System, host: &mut Host) {
    let list = system.variables.get("NCCL_IB_HCA");
    let wanted = list.and_then(HcaList::parse).unwrap_or_default();
    let is_wanted = |port: &&Port| wanted.admits(&port.adapter, port.number);
    let (active, inactive): (Vec<_>, Vec<_>) =
        system.ports.iter().filter(is_wanted).partition(|port| port.is_active());
    let kinds = tally("of", active.iter().map(|port| kind(port)));
    host.fact("active RDMA ports", &kinds);
    let firmware = active.iter().map(|port| &port.firmware).filter(|version| !version.is_empty());
    host.fact("RDMA firmware", tally("with", firmware));

    let notes = &mut host.on(Area::Rdma);
    if system.ports.is_empty() {
        return notes.ok("no RDMA adapter");
    }
    if system.is_set("NCCL_IB_DISABLE") {
        return notes
            .note("NCCL_IB_DISABLE leaves this host's RDMA ports unused", "unset it to use them");
    }
    if active.is_empty() && inactive.is_empty() {
        let all: Vec<_> = system.ports.iter().map(Port::to_string).collect();
        let summary =
            format!("NCCL_IB_HCA={} leaves none of {}", list.unwrap_or(""), some_of(&all));
        return notes.warning(summary, "correct it, or unset it");
    }
    for port in inactive {
        let summary = format!("{port} is {} ({})", port.state, port.physical_state);
        let remedy = match &*port.physical_state {
            "LinkUp" if port.fabric == Fabric::InfiniBand => {
                "start a subnet manager, such as opensm"
            }
            "Disabled" => "bring its interface up, or enable the port (`ibportstate`)",
            _ => "check its cable and the switch's port",
        };
        // Machines have spare ports, but a list that picks one means it.
        let is_needed = active.is_empty() || list.is_some_and(|list| !list.starts_with('^'));
        match is_needed || port.physical_state == "LinkUp" {
            true => notes.warning(summary, remedy),
            false => notes.note(summary, format!("if it should be in use, {remedy}")),
        }
    }
    if active.is_empty() {
        return;
    }
    let index = system.variables.get("NCCL_IB_GID_INDEX").and_then(parse_integer);
    for port in &active {
        addresses(port, index.filter(|&index| index >= 0), notes);
    }
    if active.iter().any(|port| kind(port) != kind(active[0])) {
        notes.warning(
            format!("the active ports differ: {kinds}"),
            "name the ports of the job's fabric in NCCL_IB_HCA; if one of those is slow, check its cable",
        );
    }
    if system.list("dev/infiniband").iter().all(|(name, _)| !name.starts_with("uverbs")) {
        notes.warning(
            "/dev/infiniband has no uverbs device, so no program can use the ports",
            "load ib_uverbs; start a container with `--device /dev/infiniband`",
        );
    }
    if system.gpus().count() > 0 && !ferrule_net_ib::has_peer_memory(&system.path("sys")) {
        notes.note(
            "nvidia-peermem is not loaded, so GPUDirect RDMA depends on dma-buf",
            "use NVIDIA's open kernel modules on Linux 5.12 or later, or `modprobe nvidia-peermem`",
        );
    }
}

fn kind(port: &Port) -> String {
    let fabric = match port.fabric {
        Fabric::InfiniBand => "InfiniBand",
        Fabric::Roce => "RoCE",
        Fabric::Other => "another fabric",
    };
    format!("{fabric} at {} Gb/s", f64::from(port.speed_mbps) / 1000.0)
}

fn addresses(port: &Port, index: Option<i64>, notes: &mut Notes) {
    let summary = format!("{port} is active: {}", kind(port));
    if port.fabric != Fabric::Roce {
        return notes.ok(summary);
    }
    let is_routable = |gid: &&Gid| gid.kind == GidKind::RoceV2 && !gid.is_link_local();
    let routable: Vec<_> = port.gids.iter().filter(is_routable).map(Gid::to_string).collect();
    if routable.is_empty() {
        notes.warning(
            format!("{port} has no RoCE v2 GID with a routable address"),
            "give its interface an IP address; a container needs the host's network, or a macvlan or \
             virtual function of its own",
        );
    } else {
        notes.ok(format!("{summary}, with {}", some_of(&routable)));
    }
    let Some(index) = index else { return };
    let problem = match port.gids.iter().find(|gid| i64::from(gid.index) == index) {
        None => "is empty".into(),
        Some(gid) if !is_routable(&gid) => format!("is {gid}, which crosses no router"),
        Some(_) => return,
    };
    let remedy = "unset it: a GID is then chosen and proved for each peer";
    notes.warning(format!("NCCL_IB_GID_INDEX={index} on {port} {problem}"), remedy);
}
