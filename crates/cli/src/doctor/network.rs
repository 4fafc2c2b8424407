//! The interfaces and the network back end that a job would choose.

use super::report::{Area, Host};
use super::system::System;
use ferrule_net::Level;
use ferrule_net::tuner::TunerPlugin;
use std::sync::mpsc;

pub(super) fn examine_interfaces(system: &System, host: &mut Host) {
    let chosen = match ferrule_net_socket::interfaces(&system.plugin_host(|_, _| {})) {
        Ok(chosen) => chosen,
        Err(error) => {
            let remedy =
                "bring an interface up, or correct NCCL_SOCKET_IFNAME and NCCL_SOCKET_FAMILY";
            return host.on(Area::Interfaces).error(error, remedy);
        }
    };
    let attribute = |name: &str, file| system.read(format!("sys/class/net/{name}/{file}"));
    let speed = |name: &str| attribute(name, "speed")?.parse::<u32>().ok();
    let (name, address) = (&chosen[0].name, chosen[0].address.ip());
    host.fact("MTU", attribute(name, "mtu").unwrap_or_default());
    host.fact("address family", if address.is_ipv4() { "IPv4" } else { "IPv6" });

    let notes = &mut host.on(Area::Interfaces);
    let first = format!("ranks meet at {address} on {name}");
    let remedy =
        "for a job on several hosts, name an interface that they share in NCCL_SOCKET_IFNAME";
    let is_bridge = system.path(format!("sys/class/net/{name}/bridge")).exists();
    // Bonds and VLANs have links to what lies below them.
    let leads_out = |(port, _): &(String, _)| {
        let entries = system.list(&format!("sys/class/net/{port}"));
        entries.iter().any(|(entry, _)| entry == "device" || entry.starts_with("lower_"))
    };
    if address.is_loopback() {
        notes.note(format!("{first}, which no other host can reach"), remedy);
    } else if is_bridge && !system.list(&format!("sys/class/net/{name}/brif")).iter().any(leads_out)
    {
        notes.warning(format!("{first}, a bridge with no NIC on it"), remedy);
    } else {
        notes.ok(first);
    }
    let fastest = chosen.iter().filter_map(|it| Some((speed(&it.name)?, &it.name))).max();
    if let Some(((most, other), own)) = fastest.zip(speed(name)).filter(|(it, own)| it.0 > *own) {
        notes.note(
            format!("{name} comes first at {own} Mb/s, though {other} has {most}"),
            format!("if all hosts are on {other}'s network, set NCCL_SOCKET_IFNAME=={other}"),
        );
    }
}

pub(super) fn examine_plugins(system: &System, host: &mut Host) {
    let (log, logged) = mpsc::channel();
    let plugin_host =
        system.plugin_host(move |level, line| drop(log.send((level, line.to_owned()))));
    let folder = crate::library_folder();
    let selected = ferrule_net::select(&plugin_host, folder.as_deref(), ferrule_net_socket::init);
    if let Some(tuner) = TunerPlugin::find(&plugin_host, folder.as_deref()) {
        host.fact("tuner", tuner.identity());
        host.on(Area::Plugins).ok(format!("the tuner is {}", tuner.identity()));
    }
    let (warnings, rest): (Vec<_>, Vec<_>) = logged.try_iter().partition(|it| it.0 == Level::Warn);
    for (_, warning) in warnings {
        let remedy =
            "correct the setting that it names; `ferrule plugin check PATH` tries one plugin";
        host.on(Area::Plugins).warning(warning, remedy);
    }
    let selected = match selected {
        Ok(selected) => selected,
        Err(error) => {
            let remedy =
                "mend what it names, or unset NCCL_NET to take the best network that works";
            return host.on(Area::Plugins).error(error, remedy);
        }
    };
    let network = selected.net.name();
    host.fact(super::hosts::NETWORK, network);
    let devices: Vec<_> = selected.net.devices().iter().map(|device| &*device.name).collect();
    let from = selected.library.map_or("built in".into(), |path| path.display().to_string());
    let notes = &mut host.on(Area::Plugins);
    notes.ok(format!("the network is {network} ({from}), on {}", devices.join(", ")));

    let is_chosen = system.is_set("NCCL_IB_DISABLE") || system.variables.get("NCCL_NET").is_some();
    if network == "Socket" && !is_chosen && system.ports.iter().any(|port| port.is_active()) {
        let skipped =
            rest.iter().filter_map(|(_, line)| line.strip_prefix("Skipping network plugin "));
        let why = match skipped.collect::<Vec<_>>().join("; ") {
            why if why.is_empty() => "no plugin for them was found".into(),
            why => why,
        };
        notes.warning(
            format!("RDMA ports are active, but TCP would be used: {why}"),
            "put libnccl-net-ib.so beside libnccl.so.2, and install libibverbs and its drivers \
             (ibverbs-providers); for EFA, use aws-ofi-nccl",
        );
    }
}
