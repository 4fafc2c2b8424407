//! hwloc's XML (`lstopo --of xml`), versions 1 to 3.

use std::collections::BTreeMap;

use super::{
    MAX_NUMA_NODES, too_many_numa_nodes,
    xml::{Element, Fault, hex},
};
use crate::{
    Arch, BusId, Cpu, CpuModel, Gpu, Machine, NvPeer, Pci, PciIds, PcieLink, Port,
    machine::{class, sm_of_device},
};

pub(super) fn read(root: &Element) -> Result<Machine, Fault> {
    if root.all("object").next().is_none() {
        return Err(root.fault("<topology> holds no <object>"));
    }
    let flags = root.get("version").is_some_and(|version| version.trim() >= "3");
    let mut walk = Walk { flags, ..Walk::default() };
    walk.visit(root, 0, &mut Vec::new())?;
    walk.cards.sort_by_key(|card| card.pci().bus_id);

    let mut machine = Machine::default();
    let model = cpu_model(&walk.info);
    let rdma = walk.cards.iter().any(|card| !card.rdma.is_empty());
    let named = walk.cards.iter().any(|card| !card.interfaces.is_empty());
    let (mut gpus, mut ports) = (0, 0);
    for &numa_id in &walk.numa_ids {
        machine.cpu_or_insert(numa_id, || Cpu::new(numa_id, model.clone()));
    }
    for Card { numa_id, mut chain, rdma: adapters, interfaces, line } in walk.cards {
        let link = chain.iter().rev().take(2).fold(PcieLink::default(), |a, b| a.narrower(b.link));
        let Some(pci) = chain.last_mut() else { continue };
        let (class, ids) = (pci.class.unwrap_or(0), pci.ids.unwrap_or_default());
        if class::is_gpu(class) && ids.vendor == PciIds::NVIDIA {
            let sm = sm_of_device(ids.device).unwrap_or_else(|| {
                machine.note(format!("GPU model {:#06x} is unknown; assumed sm 90", ids.device));
                90
            });
            pci.gpus.push(Gpu::new(gpus, sm));
            gpus += 1;
        } else {
            // A job uses RDMA if there is any. An export may also leave the names out.
            let names = match () {
                () if rdma => adapters,
                () if named || !class::is_nic(class) => interfaces,
                () => vec![pci.bus_id.to_string()],
            };
            let speed = assumed_port_speed(link, rdma);
            for name in names {
                pci.ports.push(Port { gdr: rdma, ..Port::new(ports, name, speed) });
                ports += 1;
                let gdr = if rdma { "with" } else { "without" };
                machine.note(format!(
                    "hwloc gives no port rates: assumed {} Gb/s {gdr} GPUDirect RDMA",
                    speed / 1000
                ));
            }
            if pci.ports.is_empty() {
                continue;
            }
            pci.bus_id = pci.bus_id.card();
        }
        machine.cpu_or_insert(numa_id, || Cpu::new(numa_id, model.clone())).insert(chain);
        if machine.cpus.len() > MAX_NUMA_NODES {
            return Err(too_many_numa_nodes(line));
        }
    }
    machine.cpu_or_insert(walk.numa_ids.first().copied().unwrap_or(0), || Cpu::new(0, model));

    let is_nvlink = |matrix: &&Element| matrix.get("name") == Some("NVLinkBandwidth");
    match root.children.iter().find(is_nvlink) {
        Some(matrix) => add_nvlinks(&mut machine, matrix, &walk.ends)?,
        None => assume_nvlinks(&mut machine, walk.ends.values().any(|&end| end == NvPeer::Switch)),
    }
    if machine.devices().any(|(_, pci)| pci.link.speed.is_none()) {
        machine.note("some PCIe links have no speed; assumed generation 3 x16 (12 GB/s)");
    }
    if machine.cpus.len() > 1 && machine.cpus[0].model.interconnect().is_none() {
        machine.cpus.iter_mut().for_each(|cpu| cpu.model = CpuModel::intel(85));
        machine.note("the CPU model is not given; assumed Intel with 10 GB/s between NUMA nodes");
    }
    Ok(machine)
}

#[derive(Default)]
struct Walk<'a> {
    /// Whether `osdev_type` is a set of flags, as from version 3 on.
    flags: bool,
    cards: Vec<Card>,
    numa_ids: Vec<i32>,
    /// The first value of each `<info>`.
    info: BTreeMap<&'a str, &'a str>,
    /// What each object is as an end of an NVLink, by `gp_index`.
    ends: BTreeMap<&'a str, NvPeer>,
}

struct Card {
    numa_id: i32,
    /// The bridges above it, and then the card.
    chain: Vec<Pci>,
    rdma: Vec<String>,
    interfaces: Vec<String>,
    line: usize,
}

impl Card {
    fn pci(&self) -> &Pci {
        &self.chain[self.chain.len() - 1]
    }
}

impl<'a> Walk<'a> {
    fn visit(&mut self, object: &'a Element, numa: i32, above: &mut Vec<Pci>) -> Result<(), Fault> {
        for info in object.all("info") {
            let (name, value) = (info.get("name").unwrap_or(""), info.get("value").unwrap_or(""));
            self.info.entry(name).or_insert(value);
        }
        let numa_id = object.get("nodeset").and_then(lowest_bit).unwrap_or(numa);
        let (index, depth) = (object.get("gp_index").unwrap_or(""), above.len());
        match object.get("type") {
            Some("NUMANode") if !self.numa_ids.contains(&numa_id) => {
                self.numa_ids.push(numa_id);
                if self.numa_ids.len() > MAX_NUMA_NODES {
                    return Err(too_many_numa_nodes(object.line));
                }
            }
            Some("Package") => _ = self.ends.insert(index, NvPeer::Cpu),
            Some("Bridge") if object.get("pci_busid").is_some() => above.push(pci(object)?),
            Some("PCIDev") => {
                let pci = pci(object)?;
                let nvidia = pci.ids.is_some_and(|ids| ids.vendor == PciIds::NVIDIA);
                let switch = nvidia && pci.class == Some(class::NVSWITCH)
                    || object.get("subtype") == Some("NVSwitch");
                let end = if switch { NvPeer::Switch } else { NvPeer::Gpu(pci.bus_id) };
                let chain = above.iter().cloned().chain([pci]).collect();
                let (rdma, interfaces) = (vec![], vec![]);
                let mut card = Card { numa_id, chain, rdma, interfaces, line: object.line };
                self.ends.insert(index, end);
                // A card has a few ports at most; the bound keeps a file's ports near its devices.
                for device in object.all("object").take(16) {
                    self.ends.insert(device.get("gp_index").unwrap_or(""), end);
                    self.add_os_device(&mut card, device)?;
                }
                self.cards.push(card);
            }
            _ => {}
        }
        for child in object.all("object") {
            self.visit(child, numa_id, above)?;
        }
        above.truncate(depth);
        Ok(())
    }

    fn add_os_device(&self, card: &mut Card, device: &Element) -> Result<(), Fault> {
        let kind = device.number::<u32>("osdev_type")?.unwrap_or(0);
        let (rdma, network) =
            if self.flags { (kind & 32 != 0, kind & 16 != 0) } else { (kind == 3, kind == 2) };
        let state = device.all("info").find(|info| info.get("name") == Some("Port1State"));
        let active = state.is_none_or(|state| state.get("value") == Some("4"));
        let name = device.get("name").unwrap_or_default().to_owned();
        if rdma && active {
            card.rdma.push(name);
        } else if network && !rdma {
            card.interfaces.push(name);
        }
        Ok(())
    }
}

/// The lowest member of a set written as 32-bit words, highest first, where zero may be empty.
fn lowest_bit(set: &str) -> Option<i32> {
    (0..1 << 16).zip(set.rsplit(',')).find_map(|(index, word)| {
        hex(word).filter(|&word| word != 0).map(|word| index * 32 + word.trailing_zeros() as i32)
    })
}

fn pci(object: &Element) -> Result<Pci, Fault> {
    let bus_id = object.value("pci_busid", "a PCI address", |text| text.parse::<BusId>().ok())?;
    let rate = object.number::<f64>("pci_link_speed")?.unwrap_or(0.0);
    let mut pci = Pci::new(bus_id.ok_or_else(|| object.lacks("pci_busid"))?, None, link(rate));
    let numbers = |text: &str| {
        let words = text.split([' ', '[', ']', ':']).filter(|word| !word.is_empty());
        let numbers: Option<Vec<u16>> =
            words.take(5).map(|word| hex(word)?.try_into().ok()).collect();
        <[u16; 5]>::try_from(numbers?).ok()
    };
    if let Some([class, vendor, device, subsystem_vendor, subsystem_device]) =
        object.value("pci_type", "of the form 0302 [10de:20b0] [10de:134f] a1", numbers)?
    {
        pci.class = Some(u32::from(class) << 8);
        pci.ids = Some(PciIds { vendor, device, subsystem_vendor, subsystem_device });
    }
    Ok(pci)
}

/// The widest link that has this raw rate in GB/s.
fn link(rate: f64) -> PcieLink {
    let links =
        [16, 8, 4, 2, 1].map(|lanes| [1, 2, 3, 4, 5, 6].map(|era| PcieLink::new(era, lanes)));
    let error = |link: &PcieLink| {
        let (speed, lanes) = (link.speed.unwrap_or(0.0), f64::from(link.width.unwrap_or(0)));
        let payload = if speed < 8.0 { 8.0 / 10.0 } else { 128.0 / 130.0 };
        (speed * payload * lanes / 8.0 / rate - 1.0).abs()
    };
    let near = links.into_iter().flatten().filter(|link| error(link) < 0.1);
    near.min_by(|a, b| error(a).total_cmp(&error(b))).unwrap_or_default()
}

/// Mb/s: the usual port for an RDMA card on such a link.
fn assumed_port_speed(link: PcieLink, rdma: bool) -> u32 {
    match link.bandwidth() {
        _ if !rdma => 10_000,
        48.0.. => 400_000,
        24.0.. => 200_000,
        _ => 100_000,
    }
}

fn cpu_model(info: &BTreeMap<&str, &str>) -> CpuModel {
    let number = |name| info.get(name)?.parse().ok();
    match info.get("Architecture").copied().unwrap_or_default() {
        "aarch64" | "arm64" => CpuModel::new(Arch::Arm),
        "ppc64" | "ppc64le" => CpuModel::new(Arch::Power),
        _ => CpuModel {
            vendor: info.get("CPUVendor").map(|&vendor| vendor.into()),
            family: number("CPUFamilyNumber"),
            model: number("CPUModelNumber"),
            ..CpuModel::new(Arch::X86)
        },
    }
}

/// The matrix holds raw MB/s between GPUs, NVSwitches and CPUs.
fn add_nvlinks(
    machine: &mut Machine,
    matrix: &Element,
    ends: &BTreeMap<&str, NvPeer>,
) -> Result<(), Fault> {
    let words = |name| matrix.all(name).flat_map(|part| part.text.split_whitespace());
    let end = |word: &str| ends.get(word.rsplit(':').next()?).copied();
    let objects: Vec<Option<NvPeer>> = words("indexes").map(end).collect();
    let rates: Result<Vec<u32>, _> = words("u64values").map(str::parse).collect();
    let rates = rates.ok().filter(|rates| rates.len() == objects.len().pow(2) && !rates.is_empty());
    let rates = rates.ok_or_else(|| matrix.fault("NVLinkBandwidth is not a square of numbers"))?;
    for (&from, row) in objects.iter().zip(rates.chunks(objects.len())) {
        let Some(NvPeer::Gpu(bus_id)) = from else { continue };
        let Some(gpu) = machine.device_mut(bus_id).and_then(|pci| pci.gpus.first_mut()) else {
            continue;
        };
        for (&peer, &rate) in objects.iter().zip(row).filter(|&(&peer, _)| peer != from) {
            peer.into_iter().for_each(|peer| gpu.add_nvlinks(peer, nvlink_count(gpu.sm, rate)));
        }
    }
    Ok(())
}

/// How many links make up a raw rate in MB/s.
fn nvlink_count(sm: u32, rate: u32) -> u32 {
    let one_link = match sm {
        ..70 => 20_000,
        70..100 => 25_000,
        100.. => 50_000,
    };
    // Where the rate came from the driver and not from hwloc's table, it is the signalling rate.
    let signalling = if sm == 86 { 14_062.5 } else { f64::from(one_link) * 1.0625 };
    if rate.is_multiple_of(one_link) {
        rate / one_link
    } else {
        (f64::from(rate) / signalling).round() as u32
    }
}

fn assume_nvlinks(machine: &mut Machine, switches: bool) {
    if switches {
        machine.for_each_device(|pci| {
            for gpu in &mut pci.gpus {
                let count = [(90, 18), (80, 12)].into_iter().find(|&(sm, _)| gpu.sm >= sm);
                gpu.add_nvlinks(NvPeer::Switch, count.map_or(6, |(_, count)| count));
            }
        });
        machine.note("the file lists NVSwitches but no NVLinks; assumed every link up and to them");
    } else if machine.gpus().count() > 1 {
        machine.note("the file lists no NVLinks (lstopo needs NVML to see them); assumed none");
    }
}
