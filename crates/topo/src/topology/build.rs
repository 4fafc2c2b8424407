//! From the description to the graph. Everything is visited in sorted order, so that the order of
//! a file's elements leaves no trace.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    Device, DeviceId, DeviceKind, Link, LinkId, LinkKind, NetPort, RankedGpu, Rules, Topology,
    UNLIMITED,
};
use crate::{BusId, Cpu, Gpu, Machine, NvPeer, Pci, Port, machine::class};

/// GB/s between the two partitions of a GPU.
const BETWEEN_PARTITIONS: f64 = 2618.0;

pub(super) fn graph(machine: &Machine, rules: &Rules) -> Topology {
    let mut builder = Builder::default();
    for (host, cpus) in hosts(machine).iter().enumerate() {
        builder.host = host;
        builder.add_host(cpus);
    }
    builder.finish(rules)
}

/// The CPUs of each host, the host with the lowest rank first.
fn hosts(machine: &Machine) -> Vec<Vec<&Cpu>> {
    let mut hosts: BTreeMap<u64, (u32, Vec<&Cpu>)> = BTreeMap::new();
    for cpu in &machine.cpus {
        hosts.entry(cpu.host_hash.unwrap_or(0)).or_insert((u32::MAX, vec![])).1.push(cpu);
    }
    for (cpu, _, gpu) in machine.gpus() {
        let lower = |host: &mut (u32, _)| host.0 = host.0.min(gpu.rank.unwrap_or(u32::MAX));
        hosts.entry(cpu.host_hash.unwrap_or(0)).and_modify(lower);
    }
    let mut hosts: Vec<_> = hosts.into_values().collect();
    hosts.sort_by_key(|&(lowest_rank, _)| lowest_rank);
    hosts.iter_mut().for_each(|(_, cpus)| cpus.sort_by_key(|cpu| cpu.numa_id));
    hosts.into_iter().map(|(_, cpus)| cpus).collect()
}

#[derive(Default)]
struct Builder<'a> {
    devices: Vec<Device>,
    /// Bandwidth and latency, by sender, receiver and kind.
    links: BTreeMap<(DeviceId, DeviceId, LinkKind), (f64, f64)>,
    gpus: Vec<RankedGpu>,
    nets: Vec<NetPort>,
    nvswitch: Option<DeviceId>,
    // The rest is of the host being added.
    host: usize,
    cards: BTreeMap<BusId, Card<'a>>,
    switches: BTreeMap<BusId, (DeviceId, &'a [BusId])>,
    devs: BTreeSet<u32>,
}

/// A GPU card: its CPU, and a vertex for each partition.
struct Card<'a> {
    cpu: DeviceId,
    parts: Vec<(DeviceId, &'a Gpu)>,
}

impl<'a> Builder<'a> {
    fn add_host(&mut self, cpus: &[&'a Cpu]) {
        let mut added: Vec<(DeviceId, f64)> = Vec::new();
        for cpu in cpus {
            let kind = DeviceKind::Cpu(cpu.model.clone());
            let id = self.add(kind, format!("CPU {}", cpu.numa_id), None, None);
            let rate = cpu.model.interconnect().unwrap_or(UNLIMITED);
            for &(other, other_rate) in &added {
                self.connect(id, other, LinkKind::Interconnect, rate);
                self.connect(other, id, LinkKind::Interconnect, other_rate);
            }
            added.push((id, rate));
            self.add_level(cpu.devices.iter().collect(), id, id);
            self.add_nic(&cpu.ports, None, id, UNLIMITED);
        }

        let switches = std::mem::take(&mut self.switches);
        for &(id, peers) in switches.values() {
            for &(peer, _) in peers.iter().filter_map(|peer| switches.get(peer)) {
                if peer != id && !self.links.contains_key(&(id, peer, LinkKind::Local)) {
                    self.join(id, peer, LinkKind::Local, UNLIMITED);
                }
            }
        }
        let cards = std::mem::take(&mut self.cards);
        for (&bus_id, card) in &cards {
            self.add_nvlinks(bus_id, card, &cards);
            self.add_c2c(card);
        }
        self.devs.clear();
    }

    fn add_level(&mut self, mut level: Vec<&'a Pci>, parent: DeviceId, cpu: DeviceId) {
        level.sort_by_key(|pci| pci.bus_id);
        for pci in level {
            if !pci.gpus.is_empty() {
                self.add_gpus(pci, parent, cpu);
            }
            self.add_nic(&pci.ports, Some(pci.bus_id), parent, pci.link.bandwidth());
            let card = pci.class.is_some_and(|class| class::is_gpu(class) || class::is_nic(class));
            if pci.children.is_empty() && (card || pci.peers.is_empty()) {
                continue;
            }
            let label = format!("PCI {}", pci.bus_id);
            let id = self.add(DeviceKind::Switch, label, Some(pci.bus_id), Some(parent));
            self.join(id, parent, LinkKind::Pcie, pci.link.bandwidth());
            self.switches.insert(pci.bus_id, (id, &pci.peers));
            let mut below = Vec::new();
            for child in &pci.children {
                match pci.ids.zip(child.ids) {
                    Some((outer, inner)) if outer.absorbs(inner) => below.extend(&child.children),
                    _ => below.push(child),
                }
            }
            self.add_level(below, id, cpu);
        }
    }

    fn add_gpus(&mut self, pci: &'a Pci, parent: DeviceId, cpu: DeviceId) {
        let mut ranked: Vec<(u32, &Gpu)> =
            pci.gpus.iter().filter_map(|gpu| Some((gpu.rank?, gpu))).collect();
        ranked.sort_by_key(|&(rank, gpu)| (gpu.partition, rank));
        let mut parts: Vec<(DeviceId, &Gpu)> = Vec::new();
        for sharers in ranked.chunk_by(|a, b| a.1.partition == b.1.partition) {
            let ranks: Vec<String> = sharers.iter().map(|(rank, _)| rank.to_string()).collect();
            let (first, label) = (sharers[0].1, format!("GPU {}", ranks.join(",")));
            let kind = DeviceKind::Gpu { sm: first.sm };
            let device = self.add(kind, label, Some(pci.bus_id), Some(parent));
            self.join(device, parent, LinkKind::Pcie, pci.link.bandwidth());
            for &(sibling, _) in &parts {
                self.join(device, sibling, LinkKind::Local, BETWEEN_PARTITIONS);
            }
            parts.push((device, first));
            for &(rank, gpu) in sharers {
                let mut gpu = gpu.clone();
                gpu.nvlinks.sort_by_key(|link| link.peer);
                self.gpus.push(RankedGpu { rank, bus_id: pci.bus_id, device, gpu });
            }
        }
        self.cards.insert(pci.bus_id, Card { cpu, parts });
    }

    fn add_nic(&mut self, ports: &[Port], bus_id: Option<BusId>, parent: DeviceId, rate: f64) {
        let mut ports: Vec<&Port> =
            ports.iter().filter(|port| self.devs.insert(port.dev)).collect();
        if ports.is_empty() {
            return;
        }
        ports.sort_by_key(|port| port.dev);
        let label = bus_id.map_or("NIC".into(), |bus_id| format!("NIC {bus_id}"));
        let nic = self.add(DeviceKind::Nic, label, bus_id, Some(parent));
        self.join(nic, parent, LinkKind::Pcie, rate);
        for port in ports {
            let device = self.add(DeviceKind::Port, format!("NET {}", port.dev), None, Some(nic));
            for (from, to) in [(nic, device), (device, nic)] {
                self.links.insert((from, to, LinkKind::Network), (port.bandwidth(), port.latency));
            }
            self.nets.push(NetPort { device, port: port.clone() });
        }
    }

    fn add_nvlinks(&mut self, bus_id: BusId, card: &Card, cards: &BTreeMap<BusId, Card>) {
        for &(id, gpu) in &card.parts {
            for link in gpu.nvlinks.iter().filter(|link| link.count > 0) {
                // In thousandths, so that 18 links of 20.6 make 370.8 and not a hair more.
                let rate = (gpu.nvlink_bandwidth() * 1e3).round() * f64::from(link.count) / 1e3;
                let share = rate / card.parts.len() as f64;
                match link.peer {
                    NvPeer::Gpu(target) if target == bus_id => {}
                    NvPeer::Gpu(target) => {
                        let peers = cards.get(&target).map_or(&[][..], |card| &card.parts);
                        for &(peer, _) in peers {
                            self.connect(id, peer, LinkKind::NvLink, share / peers.len() as f64);
                        }
                    }
                    NvPeer::Cpu => self.join(id, card.cpu, LinkKind::NvLink, share),
                    NvPeer::Switch => {
                        let switch = self.nvswitch.unwrap_or_else(|| {
                            self.add(DeviceKind::NvSwitch, "NVSwitch".into(), None, None)
                        });
                        self.nvswitch = Some(switch);
                        self.join(id, switch, LinkKind::NvLink, share);
                    }
                }
            }
        }
    }

    fn add_c2c(&mut self, card: &Card) {
        let Some(c2c) = card.parts.iter().find_map(|(_, gpu)| gpu.c2c) else { return };
        let rate = f64::from(c2c.megabytes_per_second) * f64::from(c2c.count) / 1e3;
        if rate == 0.0 {
            return;
        }
        let mut end = card.cpu;
        if card.parts.len() > 1 {
            end = self.add(DeviceKind::Junction, "C2C".into(), None, None);
            self.join(end, card.cpu, LinkKind::C2c, rate);
        }
        card.parts.iter().for_each(|&(id, _)| self.join(id, end, LinkKind::C2c, rate));
    }

    fn add(
        &mut self,
        kind: DeviceKind,
        label: String,
        bus_id: Option<BusId>,
        parent: Option<DeviceId>,
    ) -> DeviceId {
        self.devices.push(Device { kind, label, bus_id, parent, host: self.host });
        DeviceId(self.devices.len() - 1)
    }

    fn connect(&mut self, from: DeviceId, to: DeviceId, kind: LinkKind, bandwidth: f64) {
        let latency = match kind {
            LinkKind::Local | LinkKind::Network => 0.0,
            LinkKind::C2c | LinkKind::Pcie => 0.25,
            LinkKind::NvLink | LinkKind::Interconnect => 0.5,
        };
        self.links.entry((from, to, kind)).or_insert((0.0, latency)).0 += bandwidth;
    }

    fn join(&mut self, a: DeviceId, b: DeviceId, kind: LinkKind, bandwidth: f64) {
        self.connect(a, b, kind, bandwidth);
        self.connect(b, a, kind, bandwidth);
    }

    fn finish(mut self, rules: &Rules) -> Topology {
        let keys: Vec<_> = self.links.keys().copied().collect();
        let link = |(&(from, to, kind), &(bandwidth, latency))| {
            let reverse = keys.binary_search(&(to, from, kind)).ok().map(LinkId);
            Link { from, to, kind, bandwidth, latency, reverse }
        };
        let links: Vec<Link> = self.links.iter().map(link).collect();
        let mut incoming = vec![Vec::new(); self.devices.len()];
        links.iter().enumerate().for_each(|(id, link)| incoming[link.to.0].push(LinkId(id)));
        for ids in &mut incoming {
            ids.sort_by(|a, b| links[b.0].bandwidth.total_cmp(&links[a.0].bandwidth));
        }
        self.gpus.sort_by_key(|gpu| gpu.rank);
        self.nets.sort_by_key(|net| (self.devices[net.device.0].host, net.port.dev));
        Topology {
            trees: vec![Default::default(); self.devices.len()],
            devices: self.devices,
            links,
            incoming,
            gpus: self.gpus,
            nets: self.nets,
            rules: rules.clone(),
            ruled: Default::default(),
        }
    }
}
