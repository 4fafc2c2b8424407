//! Choosing GPUs, and breaking things to see what follows.

use super::{Cpu, CpuModel, Gpu, Machine, NvPeer, Pci, PcieLink};
use crate::{BusId, Error};

impl Machine {
    /// Puts rank `i` on the GPU at `gpus[i]`, and drops all other GPUs. Ranks may share a GPU.
    /// A GPU that the machine does not list is added under its first CPU, with a note.
    pub fn assign_ranks(&mut self, gpus: &[BusId]) {
        for &bus_id in gpus {
            if self.gpus().any(|(_, pci, _)| pci.bus_id == bus_id) {
                continue;
            }
            let dev = self.gpus().map(|(.., gpu)| gpu.dev.saturating_add(1)).max().unwrap_or(0);
            let gpu = Gpu::new(dev, 0);
            self.note(format!("GPU {bus_id} was not found by probing; its links are assumed"));
            if let Some(slot) = self.device_mut(bus_id) {
                slot.gpus.push(gpu);
                continue;
            }
            let first = self.cpus.first().map_or(0, |cpu| cpu.numa_id);
            let cpu = self.cpu_or_insert(first, || Cpu::new(first, CpuModel::default()));
            cpu.devices.push(Pci::gpu(bus_id, PcieLink::default(), gpu));
        }
        // In a file of several hosts an address comes up once on each; the first takes the ranks.
        let mut waiting: Vec<(u32, BusId)> = (0..).zip(gpus.iter().copied()).collect();
        self.for_each_device(|pci| {
            let entries = std::mem::take(&mut pci.gpus);
            if entries.is_empty() {
                return;
            }
            let ranks = waiting.extract_if(.., |(_, bus_id)| *bus_id == pci.bus_id);
            let entries = ranks.zip(entries.iter().cycle());
            pci.gpus =
                entries.map(|((rank, _), gpu)| Gpu { rank: Some(rank), ..gpu.clone() }).collect();
        });
        self.prune();
    }

    /// Drops all GPUs but those with these ranks, which stay as they are.
    pub fn keep_gpus(&mut self, ranks: &[u32]) -> Result<(), Error> {
        for &rank in ranks {
            self.locate(rank)?;
        }
        self.for_each_device(|pci| {
            pci.gpus.retain(|gpu| gpu.rank.is_some_and(|rank| ranks.contains(&rank)));
        });
        self.prune();
        Ok(())
    }

    /// Takes out one NVLink between the GPUs of two ranks, in both directions.
    pub fn fail_nvlink(&mut self, a: u32, b: u32) -> Result<(), Error> {
        let ((host_a, at_a), (host_b, at_b)) = (self.locate(a)?, self.locate(b)?);
        let near = host_a == host_b && at_a != at_b;
        if near && self.take_nvlink(a, NvPeer::Gpu(at_b)) | self.take_nvlink(b, NvPeer::Gpu(at_a)) {
            return Ok(());
        }
        let switched = self.gpus().any(|(.., gpu)| {
            gpu.rank == Some(a) && gpu.nvlinks.iter().any(|link| link.peer == NvPeer::Switch)
        });
        let hint = if switched { format!("; GPU {a}'s lead to an NVSwitch") } else { "".into() };
        Err(Error::Invalid(format!("there is no NVLink left between GPUs {a} and {b}{hint}")))
    }

    /// Takes out one NVLink between a rank's GPU and the NVSwitches.
    pub fn fail_switch_link(&mut self, rank: u32) -> Result<(), Error> {
        self.locate(rank)?;
        if self.take_nvlink(rank, NvPeer::Switch) {
            return Ok(());
        }
        Err(Error::Invalid(format!("there is no NVLink left between GPU {rank} and an NVSwitch")))
    }

    /// Takes out the network port with this `dev`.
    pub fn fail_port(&mut self, dev: u32) -> Result<(), Error> {
        if self.ports().all(|port| port.dev != dev) {
            let known = list(self.ports().map(|port| port.dev));
            return Err(Error::Invalid(format!("there is no port {dev}; the ports are: {known}")));
        }
        self.cpus.iter_mut().for_each(|cpu| cpu.ports.retain(|port| port.dev != dev));
        self.for_each_device(|pci| pci.ports.retain(|port| port.dev != dev));
        Ok(())
    }

    /// Narrows the PCIe link above a switch or card to `lanes`.
    pub fn narrow_pcie(&mut self, bus_id: BusId, lanes: u32) -> Result<(), Error> {
        let Some(pci) = self.device_mut(bus_id) else {
            return Err(Error::Invalid(format!("there is no PCI device at {bus_id}")));
        };
        let width = pci.link.width.unwrap_or(16);
        if !(1..=width).contains(&lanes) {
            let cause = format!("{bus_id} has {width} lanes and cannot be narrowed to {lanes}");
            return Err(Error::Invalid(cause));
        }
        pci.link.width = Some(lanes);
        Ok(())
    }

    fn locate(&self, rank: u32) -> Result<(Option<u64>, BusId), Error> {
        let found = self.gpus().find(|(.., gpu)| gpu.rank == Some(rank));
        found.map(|(cpu, pci, _)| (cpu.host_hash, pci.bus_id)).ok_or_else(|| {
            let known = list(self.gpus().filter_map(|(.., gpu)| gpu.rank));
            Error::Invalid(format!("there is no GPU {rank}; the GPUs are: {known}"))
        })
    }

    /// Every entry of a card lists the card's links, so all of them lose it.
    fn take_nvlink(&mut self, rank: u32, peer: NvPeer) -> bool {
        let mut taken = false;
        self.for_each_device(|pci| {
            if pci.gpus.iter().all(|gpu| gpu.rank != Some(rank)) {
                return;
            }
            for gpu in &mut pci.gpus {
                let mut links = gpu.nvlinks.iter_mut();
                if let Some(link) = links.find(|link| link.peer == peer && link.count > 0) {
                    link.count -= 1;
                    taken = true;
                }
                gpu.nvlinks.retain(|link| link.count > 0);
            }
        });
        taken
    }

    /// Drops the branches that hold no GPU and no port.
    pub(super) fn prune(&mut self) {
        fn prune(level: &mut Vec<Pci>) {
            level.retain_mut(|pci| {
                prune(&mut pci.children);
                !(pci.children.is_empty() && pci.gpus.is_empty() && pci.ports.is_empty())
            });
        }
        self.cpus.iter_mut().for_each(|cpu| prune(&mut cpu.devices));
        let used = |cpu: &Cpu| !(cpu.devices.is_empty() && cpu.ports.is_empty());
        if self.cpus.iter().any(used) {
            self.cpus.retain(used);
        }
    }
}

fn list(numbers: impl Iterator<Item = u32>) -> String {
    let numbers: std::collections::BTreeSet<u32> = numbers.collect();
    let words: Vec<String> = numbers.iter().map(u32::to_string).collect();
    if words.is_empty() { "none".into() } else { words.join(", ") }
}
