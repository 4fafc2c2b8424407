//! The GPUs that are simulated, and the links between them.

use crate::error::{Code, Result, ensure};
use crate::settings::Settings;
use ferrule_topo::{self as topo, NvPeer, PcieLink};
use std::path::Path;

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct BusId {
    pub domain: u32,
    pub bus: u32,
    pub device: u32,
}

impl From<topo::BusId> for BusId {
    fn from(id: topo::BusId) -> BusId {
        let text = id.to_string();
        let mut fields = text.split([':', '.']).map(|field| u32::from_str_radix(field, 16));
        let [domain, bus, device] =
            [(); 3].map(|()| fields.next().and_then(Result::ok).unwrap_or(0));
        BusId { domain, bus, device }
    }
}

pub(crate) struct Gpu {
    pub sm: u32,
    pub bus_id: BusId,
    pub numa_id: i32,
    pub pcie: PcieLink,
    pub links: topo::Gpu,
    /// Its processor does not pass P2P traffic between NUMA nodes.
    is_confined: bool,
}

pub(crate) struct Machine {
    pub gpus: Vec<Gpu>,
    pub ports: Vec<topo::Port>,
}

fn read_topology(file: &Path) -> Result<topo::Machine> {
    let built_in = file.to_str().filter(|_| !file.exists()).and_then(topo::Machine::built_in);
    built_in
        .map_or_else(|| topo::Machine::read(file), Ok)
        .map_err(|e| Code::INVALID_VALUE.because(e))
}

/// H100s around one NVSwitch.
fn switched(gpus: usize) -> topo::Machine {
    let cpu = (0..gpus as u8).fold(topo::Cpu::new(0, topo::CpuModel::amd()), |cpu, index| {
        let gpu = topo::Gpu::new(index.into(), 90).with_nvlinks(NvPeer::Switch, 18);
        cpu.with(topo::Pci::gpu(topo::BusId::new(0, 0xa0 + index, 0, 0), PcieLink::new(5, 16), gpu))
    });
    topo::Machine::default().with(cpu)
}

impl Machine {
    pub(crate) fn new(settings: &Settings) -> Result<Machine> {
        let described = match &settings.topology {
            Some(file) => read_topology(file).map_err(|e| e.within("FERRULE_SIM_TOPOLOGY"))?,
            None => switched(settings.gpus.unwrap_or(2)),
        };
        // A card is listed once for each rank on it.
        let cards =
            described.devices().filter_map(|(cpu, pci)| Some((cpu, pci, pci.gpus.first()?)));
        let mut gpus = Vec::from_iter(cards.map(|(cpu, pci, gpu)| Gpu {
            sm: gpu.sm,
            bus_id: pci.bus_id.into(),
            numa_id: cpu.numa_id,
            pcie: pci.link,
            links: gpu.clone(),
            is_confined: cpu.model.is_intel(),
        }));
        gpus.sort_by_key(|gpu| gpu.links.dev);
        let (found, wanted) = (gpus.len(), settings.gpus.unwrap_or(gpus.len()));
        ensure!(
            wanted <= found,
            INVALID_VALUE,
            "{wanted} GPUs are asked for, and the topology has {found}"
        );
        ensure!(
            wanted <= 64,
            INVALID_VALUE,
            "{wanted} GPUs are more than the 64 that can be simulated"
        );
        gpus.truncate(wanted);
        let mut ports = Vec::from_iter(described.ports().cloned());
        ports.sort_by_key(|port| port.dev);
        Ok(Machine { gpus, ports })
    }

    pub(crate) fn has_nvlink(&self, from: usize, to: usize) -> bool {
        let (from, to) = (&self.gpus[from], &self.gpus[to]);
        from.nvlinks().any(|peer| match peer {
            NvPeer::Gpu(id) => to.bus_id == id.into(),
            NvPeer::Switch => to.nvlinks().any(|peer| peer == NvPeer::Switch),
            _ => false,
        })
    }

    pub(crate) fn can_access_peer(&self, from: usize, to: usize) -> bool {
        let (a, b) = (&self.gpus[from], &self.gpus[to]);
        let is_refused = a.links.p2p_refused.iter().any(|&id| b.bus_id == id.into());
        let over_pcie = a.sm == b.sm && (a.numa_id == b.numa_id || !a.is_confined);
        from != to && !is_refused && (over_pcie || self.has_nvlink(from, to))
    }

    /// The GPUs that `CUDA_VISIBLE_DEVICES` names, up to its first bad entry.
    pub(crate) fn visible(&self, list: Option<&str>) -> Result<Vec<usize>> {
        let all = 0..self.gpus.len();
        let Some(list) = list else { return Ok(all.collect()) };
        let find = |entry: &str| {
            if !entry.starts_with("GPU-") {
                return entry.parse().ok().filter(|index| all.contains(index));
            }
            let mut matches = all.clone().filter(|&i| self.gpus[i].uuid_text().starts_with(entry));
            matches.next().filter(|_| matches.next().is_none())
        };
        let visible: Vec<usize> = list.split(',').map(str::trim).map_while(find).collect();
        let is_distinct = (1..visible.len()).all(|i| !visible[..i].contains(&visible[i]));
        ensure!(is_distinct, INVALID_DEVICE, "CUDA_VISIBLE_DEVICES={list} names a GPU twice");
        Ok(visible)
    }
}

impl Gpu {
    /// The far end of each link.
    pub(crate) fn nvlinks(&self) -> impl Iterator<Item = NvPeer> {
        self.links
            .nvlinks
            .iter()
            .flat_map(|link| std::iter::repeat_n(link.peer, link.count as usize))
    }

    pub(crate) fn name(&self) -> String {
        format!("Simulated sm_{} GPU", self.sm)
    }

    pub(crate) fn multiprocessors(&self) -> usize {
        match self.sm {
            ..80 => 80,
            80..90 => 108,
            90..100 => 132,
            _ => 148,
        }
    }

    /// The most shared memory that a block can opt in to.
    pub(crate) fn shared_bytes(&self) -> usize {
        1024 * match self.sm {
            ..80 => 96,
            80 => 163,
            81..90 => 99,
            _ => 227,
        }
    }

    pub(crate) fn uuid(&self) -> [u8; 16] {
        let (BusId { domain, bus, device }, mut uuid) = (self.bus_id, *b"....ferrule-sim.");
        uuid[..4].copy_from_slice(&(bus << 24 | device << 16 | (domain & 0xffff)).to_be_bytes());
        uuid
    }

    pub(crate) fn uuid_text(&self) -> String {
        let hex = format!("{:032x}", u128::from_be_bytes(self.uuid()));
        ["GPU", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-")
    }
}

impl std::fmt::Display for BusId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:04X}:{:02X}:{:02X}.0", self.domain, self.bus, self.device)
    }
}
