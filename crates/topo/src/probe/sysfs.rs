//! What Linux shows in `/sys` and `/proc`. Any file may be missing.

use std::{
    fs,
    io::Read,
    path::{Path, PathBuf},
};

use crate::{Arch, BusId, Cpu, CpuModel, Pci, PciIds, PcieLink, Port, xml::hex};

pub(super) struct Sysfs {
    root: PathBuf,
    /// The start of `/proc/cpuinfo`; the whole is slow to produce on a large machine.
    cpuinfo: String,
}

pub(super) fn read(path: impl AsRef<Path>) -> Option<String> {
    fs::read_to_string(path).ok().map(|text| text.trim().to_owned())
}

/// The names in a folder, with `mlx5_2` before `mlx5_10`.
pub(super) fn names(folder: impl AsRef<Path>) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<String> = entries.filter_map(|e| e.file_name().into_string().ok()).collect();
    names.sort_by_cached_key(|name| {
        let stem = name.trim_end_matches(|c: char| c.is_ascii_digit());
        (stem.to_owned(), name.len(), name.clone())
    });
    names
}

/// The value of the first `key: value` line with this key.
pub(super) fn field<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    let mut pairs = text.lines().filter_map(|line| line.split_once(':'));
    pairs.find(|(name, _)| name.trim() == key).map(|(_, value)| value.trim())
}

/// The PCI devices along a path under `/sys/devices`, topmost first, each with its folder.
pub(super) fn addresses(path: &Path) -> Vec<(BusId, &Path)> {
    let address = |folder: &Path| folder.file_name()?.to_str()?.parse().ok();
    let found = path.ancestors().map(|folder| address(folder).map(|bus_id| (bus_id, folder)));
    let mut found: Vec<_> = found.skip_while(Option::is_none).map_while(|found| found).collect();
    found.reverse();
    found
}

impl Sysfs {
    pub(super) fn new(root: &Path) -> Self {
        let mut start = Vec::new();
        if let Ok(file) = fs::File::open(root.join("proc/cpuinfo")) {
            _ = file.take(4096).read_to_end(&mut start);
        }
        Self { root: root.into(), cpuinfo: String::from_utf8_lossy(&start).into_owned() }
    }

    pub(super) fn is_virtual_machine(&self) -> bool {
        field(&self.cpuinfo, "flags").is_some_and(|flags| flags.contains("hypervisor"))
    }

    /// The NUMA nodes that have cores. Those of memory alone, a GPU's for one, are not CPUs.
    pub(super) fn numa_ids(&self) -> Vec<i32> {
        let names = names(self.root.join("sys/devices/system/node"));
        let ids = names.iter().filter_map(|name| name.strip_prefix("node")?.parse().ok());
        let has_cores = |mask: String| mask.contains(|c| c != '0' && c != ',');
        ids.filter(|&id| self.affinity(id).is_none_or(has_cores)).collect()
    }

    fn affinity(&self, numa_id: i32) -> Option<String> {
        read(self.root.join(format!("sys/devices/system/node/node{numa_id}/cpumap")))
    }

    pub(super) fn cpu(&self, numa_id: i32) -> Cpu {
        let field = |key| field(&self.cpuinfo, key);
        let number = |key| field(key)?.parse::<u32>().ok();
        let model = match field("vendor_id") {
            Some(vendor) => CpuModel {
                vendor: Some(vendor.into()),
                // NCCL's dumps count the extended family sixteen-fold.
                family: number("cpu family")
                    .map(|f| f.min(15) + f.saturating_sub(15).min(255) * 16),
                model: number("model"),
                ..CpuModel::new(Arch::X86)
            },
            None if field("CPU implementer").is_some() => CpuModel::new(Arch::Arm),
            None if field("cpu").is_some_and(|cpu| cpu.starts_with("POWER")) => {
                CpuModel::new(Arch::Power)
            }
            None => CpuModel::default(),
        };
        Cpu { affinity: self.affinity(numa_id), ..Cpu::new(numa_id, model) }
    }

    fn folder(&self, bus_id: BusId) -> PathBuf {
        self.root.join(format!("sys/bus/pci/devices/{bus_id}"))
    }

    /// Every PCI device, in order of address, without its link.
    pub(super) fn cards(&self) -> impl Iterator<Item = Pci> {
        let names = names(self.root.join("sys/bus/pci/devices"));
        let mut ids: Vec<BusId> = names.iter().filter_map(|name| name.parse().ok()).collect();
        ids.sort_unstable();
        ids.into_iter().map(|bus_id| identify(bus_id, &self.folder(bus_id)))
    }

    /// A device after every bridge above it; nothing if it is not shown.
    pub(super) fn chain(&self, bus_id: BusId) -> Vec<Pci> {
        let Ok(path) = self.folder(bus_id).canonicalize() else { return vec![] };
        let device = |(bus_id, folder): (BusId, &Path)| {
            let speed = read(folder.join("max_link_speed"));
            let width = read(folder.join("max_link_width")).and_then(|text| text.parse().ok());
            let link = PcieLink {
                speed: speed.and_then(|text| PcieLink::parse_speed(&text)),
                // A device without a link of its own reads as 0 or 255.
                width: width.filter(|width| (1..=32).contains(width)),
            };
            Pci { link, ..identify(bus_id, folder) }
        };
        addresses(&path).into_iter().map(device).collect()
    }

    pub(super) fn numa_of(&self, bus_id: BusId) -> Option<i32> {
        read(self.folder(bus_id).join("numa_node"))?.parse().ok().filter(|&id| id >= 0)
    }

    pub(super) fn ports(&self) -> Vec<(Port, Option<BusId>)> {
        let mut ports = self.rdma_ports();
        for physical in [true, false] {
            if ports.is_empty() {
                ports = self.interfaces(physical);
            }
        }
        (0..).zip(&mut ports).for_each(|(dev, (port, _))| port.dev = dev);
        ports
    }

    fn rdma_ports(&self) -> Vec<(Port, Option<BusId>)> {
        let class = self.root.join("sys/class/infiniband");
        let mut ports = Vec::new();
        for name in names(&class) {
            let adapter = class.join(&name);
            let card = card_of(&adapter);
            for number in names(adapter.join("ports")) {
                let read = |file| read(adapter.join("ports").join(&number).join(file));
                if !read("state").is_some_and(|state| state.contains("ACTIVE")) {
                    continue;
                }
                let gigabits = read("rate").and_then(|rate| rate.split(' ').next()?.parse().ok());
                let mut port = Port::new(0, &name, (gigabits.unwrap_or(0.0) * 1e3f64) as u32);
                port.number = number.parse().unwrap_or(0);
                port.gdr = card.is_some();
                let guid = self::read(adapter.join("node_guid"));
                port.guid = guid.and_then(|guid| hex(&guid.replace(':', ""))).filter(|&id| id != 0);
                ports.push((port, card));
            }
        }
        ports
    }

    fn interfaces(&self, physical: bool) -> Vec<(Port, Option<BusId>)> {
        let class = self.root.join("sys/class/net");
        let interface = |name: String| {
            let folder = class.join(&name);
            let up = read(folder.join("operstate")).is_some_and(|s| s == "up" || s == "unknown");
            let wanted = up && name != "lo" && folder.join("device").exists() == physical;
            let speed = || read(folder.join("speed"))?.parse().ok();
            wanted.then(|| (Port::new(0, name, speed().unwrap_or(0)), card_of(&folder)))
        };
        names(&class).into_iter().filter_map(interface).collect()
    }
}

fn card_of(class_entry: &Path) -> Option<BusId> {
    let path = class_entry.join("device").canonicalize().ok()?;
    addresses(&path).last().map(|&(bus_id, _)| bus_id)
}

fn identify(bus_id: BusId, folder: &Path) -> Pci {
    let number = |file| hex(&read(folder.join(file))?);
    let id = |file| number(file).unwrap_or(0) as u16;
    let ids = number("vendor").map(|vendor| PciIds {
        vendor: vendor as u16,
        device: id("device"),
        subsystem_vendor: id("subsystem_vendor"),
        subsystem_device: id("subsystem_device"),
    });
    Pci { ids, ..Pci::new(bus_id, number("class").map(|class| class as u32), PcieLink::default()) }
}
