//! Reading NCCL's topology XML: full dumps, and the skeletons that clouds ship.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    MAX_DEVICES, MAX_NUMA_NODES, too_many_devices, too_many_numa_nodes,
    xml::{Element, Fault, hex},
};
use crate::{
    Arch, BusId, C2c, Cpu, CpuModel, Gpu, Machine, NvPeer, Pci, PciIds, PcieLink, Port,
    machine::class,
};

pub(super) fn read(system: &Element) -> Result<Machine, Fault> {
    if let Some(version) = system.number::<u32>("version")?.filter(|&version| version != 1) {
        return Err(system.fault(format!("version {version} of the format is unknown; 1 is read")));
    }
    let mut reader = Reader::default();
    let mut machine = Machine { name: system.get("name").map(Into::into), ..Machine::default() };
    misplaced(system, &["pci", "gpu", "nic", "net"])?;
    for element in system.all("cpu") {
        let cpu = reader.cpu(element)?;
        let key = |cpu: &Cpu| (cpu.host_hash, cpu.numa_id);
        match machine.cpus.iter_mut().find(|known| key(known) == key(&cpu)) {
            Some(known) => {
                known.devices.extend(cpu.devices);
                known.ports.extend(cpu.ports);
            }
            None => machine.cpus.push(cpu),
        }
        if machine.cpus.len() > MAX_NUMA_NODES {
            return Err(too_many_numa_nodes(element.line));
        }
    }
    if machine.cpus.is_empty() {
        return Err(system.fault("<system> holds no <cpu>"));
    }
    add_notes(&mut machine);
    Ok(machine)
}

fn add_notes(machine: &mut Machine) {
    let unranked = machine.gpus().filter(|(.., gpu)| gpu.rank.is_none()).count();
    let vague = machine.devices().filter(|(_, pci)| pci.link.speed.is_none()).count();
    let slow = machine.ports().filter(|port| port.speed.is_none()).count();
    if machine.gpus().next().is_none() {
        machine.note(
            "the file lists no <gpu>: it is a skeleton, which NCCL_TOPO_FILE lays over probing",
        );
    }
    if unranked > 0 {
        machine.note(format!("GPUs left out for having no rank: {unranked}"));
    }
    if vague > 0 {
        machine.note(format!("PCIe links with no speed, assumed to be generation 3: {vague}"));
    }
    if slow > 0 {
        machine.note(format!("ports with no speed, assumed to run at 10 Gb/s: {slow}"));
    }
    if machine.cpus.len() > 1 && machine.cpus.iter().any(|cpu| cpu.model.interconnect().is_none()) {
        machine.note("the CPU model is unknown; links between CPUs are assumed not to limit");
    }
}

/// What has been seen so far; all but `ranks` by host.
#[derive(Default)]
struct Reader {
    host: Option<u64>,
    /// The line of each rank.
    ranks: BTreeMap<u32, usize>,
    /// The line of each GPU card.
    cards: BTreeMap<(Option<u64>, BusId), usize>,
    devs: BTreeSet<(Option<u64>, u32)>,
    gpus: usize,
}

impl Reader {
    fn cpu(&mut self, element: &Element) -> Result<Cpu, Fault> {
        let arch = |text: &str| match text.to_ascii_lowercase().as_str() {
            "x86_64" | "amd64" => Some(Arch::X86),
            "arm64" | "aarch64" => Some(Arch::Arm),
            "ppc64" | "ppc64le" => Some(Arch::Power),
            _ => None,
        };
        let model = CpuModel {
            arch: element.get("arch").and_then(|text| arch(text.trim())),
            vendor: element.get("vendor").map(Into::into),
            family: integer(element, "familyid")?,
            model: integer(element, "modelid")?,
        };
        let numa_id = element.number("numaid")?.ok_or_else(|| element.lacks("numaid"))?;
        let mut cpu = Cpu::new(numa_id, model);
        cpu.affinity = element.get("affinity").map(Into::into);
        cpu.host_hash = element.hex("host_hash")?;
        self.host = cpu.host_hash;
        misplaced(element, &["cpu", "gpu", "net"])?;
        (cpu.devices, cpu.ports) = self.below(element)?;
        Ok(cpu)
    }

    /// The devices and ports in an element, read in file order since a port's first entry wins.
    fn below(&mut self, element: &Element) -> Result<(Vec<Pci>, Vec<Port>), Fault> {
        let (mut devices, mut ports) = (Vec::<Pci>::new(), Vec::new());
        for child in &element.children {
            if child.name == "nic" {
                for net in child.all("net") {
                    ports.extend(port(net)?.filter(|port| self.devs.insert((self.host, port.dev))));
                }
            } else if child.name == "pci" {
                let pci = self.pci(child)?;
                let same_card =
                    |known: &&mut Pci| known.bus_id == pci.bus_id && !pci.ports.is_empty();
                match devices.iter_mut().find(same_card) {
                    Some(known) if pci.gpus.is_empty() => known.ports.extend(pci.ports),
                    _ => devices.push(pci),
                }
            }
        }
        Ok((devices, ports))
    }

    fn pci(&mut self, element: &Element) -> Result<Pci, Fault> {
        let bus_id = address(element, "busid")?;
        let link = PcieLink {
            speed: element.get("link_speed").and_then(PcieLink::parse_speed),
            width: element.number::<u8>("link_width")?.filter(|&width| width > 0).map(u32::from),
        };
        let mut pci = Pci::new(bus_id, pci_class(element, "class")?, link);
        if let Some(vendor) = element.hex("vendor")? {
            pci.ids = Some(PciIds {
                vendor,
                device: element.hex("device")?.unwrap_or(0),
                subsystem_vendor: element.hex("subsystem_vendor")?.unwrap_or(0),
                subsystem_device: element.hex("subsystem_device")?.unwrap_or(0),
            });
        }
        misplaced(element, &["cpu", "net", "nvlink", "c2c"])?;
        (pci.children, pci.ports) = self.below(element)?;
        for link in element.all("pcilink") {
            pci.peers.push(address(link, "target")?);
        }
        for gpu in element.all("gpu") {
            pci.gpus.push(self.gpu(gpu)?);
        }
        if !pci.gpus.is_empty()
            && let Some(line) = self.cards.insert((self.host, bus_id), element.line)
        {
            return Err(element.fault(format!("a GPU at {bus_id} is already on line {line}")));
        }
        Ok(pci)
    }

    fn gpu(&mut self, element: &Element) -> Result<Gpu, Fault> {
        self.gpus += 1;
        if self.gpus > MAX_DEVICES {
            return Err(too_many_devices(element.line));
        }
        let rank = integer(element, "rank")?;
        // A skeleton's GPU has no rank, and may leave the rest to probing.
        let needed = |name| match integer(element, name)? {
            None if rank.is_some() => Err(element.lacks(name)),
            value => Ok(value.unwrap_or(0)),
        };
        let mut gpu = Gpu::new(needed("dev")?, needed("sm")?);
        gpu.rank = rank;
        gpu.gdr = integer(element, "gdr")?.is_none_or(|gdr| gdr != 0);
        gpu.partition = match integer(element, "mlopart")? {
            Some(2..) => return Err(element.fault("mlopart is not -1, 0 or 1")),
            half => half.map(|half| half as u8),
        };
        if let Some(rank) = rank
            && let Some(line) = self.ranks.insert(rank, element.line)
        {
            return Err(element.fault(format!("rank {rank} is already on line {line}")));
        }
        misplaced(element, &["cpu", "pci", "gpu", "nic"])?;
        for link in element.all("nvlink") {
            let peer = match pci_class(link, "tclass")?.ok_or_else(|| link.lacks("tclass"))? {
                class::NVLINK_CPU => NvPeer::Cpu,
                class if class::is_gpu(class) => NvPeer::Gpu(address(link, "target")?),
                _ => NvPeer::Switch,
            };
            let count = link.number::<u16>("count")?.ok_or_else(|| link.lacks("count"))?;
            gpu.add_nvlinks(peer, count.into());
            if gpu.nvlinks.len() > MAX_DEVICES {
                return Err(too_many_devices(link.line));
            }
        }
        for link in element.all("c2c") {
            let needed = |name| link.number::<u32>(name)?.ok_or_else(|| link.lacks(name));
            let count = needed("count")?.saturating_add(gpu.c2c.map_or(0, |c2c| c2c.count));
            gpu.c2c = Some(C2c { megabytes_per_second: needed("bw")?, count });
        }
        Ok(gpu)
    }
}

fn port(element: &Element) -> Result<Option<Port>, Fault> {
    let Some(dev) = integer(element, "dev")? else { return Ok(None) };
    let flag = |name| Ok::<_, Fault>(integer(element, name)?.map(|value| value != 0));
    let name = element.get("name").unwrap_or_default();
    let mut port = Port::new(dev, name, integer(element, "speed")?.unwrap_or(0));
    let latency = |text: &str| text.parse().ok().filter(|us| (0.0..1e9).contains(us));
    port.latency = element.value("latency", "a time in microseconds", latency)?.unwrap_or(0.0);
    port.number = integer(element, "port")?.unwrap_or(0);
    port.guid = element.hex("guid")?;
    port.gdr = flag("gdr")?.unwrap_or(false);
    port.collnet = flag("coll")?.unwrap_or(false);
    port.max_connections = integer(element, "maxconn")?.unwrap_or(port.max_connections);
    port.rail = integer(element, "rail")?;
    port.plane = integer(element, "plane")?;
    Ok(flag("net")?.unwrap_or(true).then_some(port))
}

/// A whole number in decimal or `0x` form. NCCL writes -1 for unknown.
fn integer(element: &Element, name: &str) -> Result<Option<u32>, Fault> {
    let parse = |text: &str| match text.parse::<i64>() {
        Ok(..0) => Some(None),
        Ok(number) => u32::try_from(number).ok().map(Some),
        Err(_) if text.starts_with("0x") => u32::try_from(hex(text)?).ok().map(Some),
        Err(_) => None,
    };
    Ok(element.value(name, "a valid whole number", parse)?.flatten())
}

/// Classes match by prefix, so a short one such as `0x03` is filled up from the right.
fn pci_class(element: &Element, name: &str) -> Result<Option<u32>, Fault> {
    element.value(name, "a PCI class such as 0x030200", |text| {
        let digits = text.strip_prefix("0x").or(text.strip_prefix("0X")).unwrap_or(text);
        u32::from_str_radix(&format!("{digits:0<6}"), 16).ok().filter(|&class| class < 1 << 24)
    })
}

fn address(element: &Element, name: &str) -> Result<BusId, Fault> {
    let value = element.value(name, "a PCI address such as 0000:3b:00.0", |text| text.parse().ok());
    value?.ok_or_else(|| element.lacks(name))
}

/// Unknown elements are skipped, but a known one in the wrong place would lose a device silently.
fn misplaced(parent: &Element, names: &[&str]) -> Result<(), Fault> {
    match parent.children.iter().find(|child| names.contains(&child.name.as_str())) {
        Some(child) => {
            Err(child
                .fault(format!("<{}> cannot be directly inside <{}>", child.name, parent.name)))
        }
        None => Ok(()),
    }
}
