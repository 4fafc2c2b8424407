//! Looking at the running machine. Probing never fails: what cannot be seen becomes a note.

mod host_cpu;
#[cfg(feature = "nvml")]
#[allow(unsafe_code)]
mod nvml;
mod sysfs;

use std::path::{Path, PathBuf};

pub use host_cpu::HostCpu;

use crate::{
    BusId, Gpu, Machine, Pci, PciIds, PcieLink, Port,
    machine::{class, sm_of_device},
};
use sysfs::Sysfs;

/// Finds this machine's CPUs, PCI tree, GPUs and network ports.
///
/// ```
/// let machine = ferrule_topo::Probe::new().run();
/// assert!(!machine.cpus.is_empty());
/// machine.notes.iter().for_each(|note| eprintln!("{note}"));
/// ```
#[derive(Clone, Debug)]
pub struct Probe {
    root: PathBuf,
    nvml: Option<PathBuf>,
    ports: Option<Vec<(Port, Option<BusId>)>>,
}

/// A GPU, as the driver or sysfs reports it.
struct FoundGpu {
    bus_id: BusId,
    gpu: Gpu,
    link: PcieLink,
    numa_id: Option<i32>,
}

impl Default for Probe {
    fn default() -> Self {
        Self::new()
    }
}

impl Probe {
    /// A probe of the real `/sys` and `/proc`, and of the driver if the `nvml` feature is on.
    pub fn new() -> Self {
        Self { root: "/".into(), nvml: Some("libnvidia-ml.so.1".into()), ports: None }
    }

    /// Looks for `sys` and `proc` in this folder.
    pub fn root(self, root: impl Into<PathBuf>) -> Self {
        Self { root: root.into(), ..self }
    }

    /// Loads NVML from this library, or with `None` not at all.
    pub fn nvml(self, library: Option<&Path>) -> Self {
        Self { nvml: library.map(Into::into), ..self }
    }

    /// Uses these ports, each with its card's address, and looks for no others. Without this the
    /// ports are the active RDMA ports, or else the physical interfaces that are up, or else any.
    pub fn ports(self, ports: impl IntoIterator<Item = (Port, Option<BusId>)>) -> Self {
        Self { ports: Some(ports.into_iter().collect()), ..self }
    }

    /// The address of the card behind a sysfs path, such as a network plugin's `pciPath`.
    pub fn bus_id_of(path: &Path) -> Option<BusId> {
        let path = path.canonicalize().unwrap_or_else(|_| path.into());
        sysfs::addresses(&path).last().map(|&(bus_id, _)| bus_id)
    }

    /// Probes. GPUs get ranks in the driver's order.
    pub fn run(&self) -> Machine {
        let sysfs = Sysfs::new(&self.root);
        let mut machine = Machine::default();
        for numa_id in sysfs.numa_ids() {
            machine.cpus.push(sysfs.cpu(numa_id));
        }
        if machine.cpus.is_empty() {
            machine.cpus.push(sysfs.cpu(0));
            machine.note("sysfs shows no NUMA nodes; assumed one");
        }

        for FoundGpu { bus_id, gpu, link, numa_id } in self.gpus(&sysfs, &mut machine) {
            let card = Pci::gpu(bus_id, link, gpu);
            place(&sysfs, &mut machine, bus_id, card, numa_id);
        }
        let ports = self.ports.clone().unwrap_or_else(|| sysfs.ports());
        if ports.is_empty() {
            machine.note("no network port was found");
        }
        for (port, bus_id) in ports {
            if port.speed.is_none() {
                machine.note(format!("{} reports no speed; assumed 10 Gb/s", port.name));
            }
            match bus_id {
                Some(bus_id) => {
                    let card = Pci::nic(bus_id.card(), PcieLink::default(), port);
                    place(&sysfs, &mut machine, bus_id, card, None);
                }
                None => machine.cpus[0].ports.push(port),
            }
        }

        if machine.devices().any(|(_, pci)| pci.link.speed.is_none()) {
            machine.note("some PCIe links report no speed; assumed generation 3 (12 GB/s at x16)");
        }
        let flat = machine.devices().all(|(_, pci)| pci.children.is_empty());
        if flat && machine.gpus().count() > 1 && sysfs.is_virtual_machine() {
            machine.note(
                "this virtual machine shows a flat PCI tree; the provider's NCCL_TOPO_FILE gives \
                 the real one",
            );
        }
        machine
    }

    fn gpus(&self, sysfs: &Sysfs, machine: &mut Machine) -> Vec<FoundGpu> {
        let why = match self.nvml.as_deref().map(ask_driver) {
            Some(Ok(gpus)) if !gpus.is_empty() => return gpus,
            Some(Ok(_)) => {
                machine.note("the NVIDIA driver reports no GPU");
                return vec![];
            }
            Some(Err(why)) => why,
            None => "NVML was not asked".into(),
        };
        let is_gpu = |pci: &Pci| {
            pci.class.is_some_and(class::is_gpu)
                && pci.ids.is_some_and(|ids| ids.vendor == PciIds::NVIDIA)
        };
        let found = (0..).zip(sysfs.cards().filter(is_gpu)).map(|(dev, pci)| {
            let sm = pci.ids.and_then(|ids| sm_of_device(ids.device)).unwrap_or(0);
            let (gpu, link) = (Gpu::new(dev, sm), PcieLink::default());
            FoundGpu { bus_id: pci.bus_id, gpu, link, numa_id: None }
        });
        let found: Vec<FoundGpu> = found.collect();
        machine.note(match found.len() {
            0 => format!("no NVIDIA GPU was found: sysfs shows none, and {why}"),
            _ => format!("NVLinks and P2P support are unknown: {why}"),
        });
        found
    }
}

#[cfg(feature = "nvml")]
use nvml::gpus as ask_driver;

#[cfg(not(feature = "nvml"))]
fn ask_driver(_library: &Path) -> Result<Vec<FoundGpu>, String> {
    Err("this build lacks the nvml feature".into())
}

/// Hangs `card` where sysfs shows the device at `bus_id`, or else directly under a CPU.
fn place(sysfs: &Sysfs, machine: &mut Machine, bus_id: BusId, mut card: Pci, numa_id: Option<i32>) {
    let mut chain = sysfs.chain(bus_id);
    match chain.pop() {
        Some(seen) => {
            (card.class, card.ids) = (seen.class.or(card.class), seen.ids);
            card.link = card.link.or(seen.link);
        }
        None => machine.note("sysfs hides some cards; assumed to hang directly under a CPU"),
    }
    chain.push(card);
    let numa_id = sysfs.numa_of(bus_id).or(numa_id).unwrap_or_else(|| {
        if machine.cpus.len() > 1 {
            machine.note("some cards report no NUMA node; assumed the first");
        }
        machine.cpus[0].numa_id
    });
    machine.cpu_or_insert(numa_id, || sysfs.cpu(numa_id)).insert(chain);
}
