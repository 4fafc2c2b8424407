//! The description of a machine: a tree shaped like NCCL's XML.

mod edit;
mod models;
mod overlay;
mod parts;

pub use parts::{Arch, C2c, Clique, CpuModel, Gpu, NvLink, NvPeer, PciIds, PcieLink, Port};
pub(crate) use parts::{class, sm_of_device};

use crate::BusId;

/// A machine's CPUs and all that hangs on them. Build one by chaining:
///
/// ```
/// use ferrule_topo::*;
///
/// let link = PcieLink::new(4, 16);
/// let at = |bus| BusId::new(0, bus, 0, 0);
/// let switch = Pci::switch(at(1), link)
///     .with(Pci::gpu(at(2), link, Gpu::new(0, 80)))
///     .with(Pci::nic(at(3), link, Port::new(0, "mlx5_0", 200_000).with_gdr()));
/// let machine = Machine::default().with(Cpu::new(0, CpuModel::amd()).with(switch));
///
/// let path = Topology::new(&machine, &Rules::default()).gpu_to_net(0, 0);
/// assert_eq!((path.kind, path.bandwidth), (PathKind::Pix, 24.0));
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Machine {
    /// What the machine is called, if anything.
    pub name: Option<String>,
    /// The NUMA nodes.
    pub cpus: Vec<Cpu>,
    /// What was missing from the source, and what was assumed in its place.
    pub notes: Vec<String>,
}

/// A NUMA node.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Cpu {
    /// The node's number; -1 where the system does not know.
    pub numa_id: i32,
    /// Groups CPUs into hosts, where a file holds a multi-node NVLink domain.
    pub host_hash: Option<u64>,
    /// The processor, which sets the rate between NUMA nodes.
    pub model: CpuModel,
    /// The node's cores, as a hex mask in comma groups, highest first.
    pub affinity: Option<String>,
    /// The switches and cards directly under it.
    pub devices: Vec<Pci>,
    /// Network ports with no known place on the PCI tree.
    pub ports: Vec<Port>,
}

/// A PCI switch or card. One switch stands for an upstream port with its downstream ports.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Pci {
    /// Its address.
    pub bus_id: BusId,
    /// The 24-bit PCI class.
    pub class: Option<u32>,
    /// Who made it.
    pub ids: Option<PciIds>,
    /// The link to its parent.
    pub link: PcieLink,
    /// What hangs under a switch.
    pub children: Vec<Pci>,
    /// The switches that this one is cabled to directly.
    pub peers: Vec<BusId>,
    /// A GPU card's entry: one for each rank on it, or for each partition.
    pub gpus: Vec<Gpu>,
    /// A network card's ports.
    pub ports: Vec<Port>,
}

impl Machine {
    /// Adds a NUMA node.
    pub fn with(mut self, cpu: Cpu) -> Self {
        self.cpus.push(cpu);
        self
    }

    /// Every switch and card with its NUMA node, parents first.
    pub fn devices(&self) -> impl Iterator<Item = (&Cpu, &Pci)> {
        self.cpus.iter().flat_map(|cpu| {
            let mut stack: Vec<&Pci> = cpu.devices.iter().rev().collect();
            std::iter::from_fn(move || {
                let pci = stack.pop()?;
                stack.extend(pci.children.iter().rev());
                Some((cpu, pci))
            })
        })
    }

    /// Every GPU with its NUMA node and card, in the tree's order.
    pub fn gpus(&self) -> impl Iterator<Item = (&Cpu, &Pci, &Gpu)> {
        self.devices().flat_map(|(cpu, pci)| pci.gpus.iter().map(move |gpu| (cpu, pci, gpu)))
    }

    /// Every network port.
    pub fn ports(&self) -> impl Iterator<Item = &Port> {
        let on_cards = self.devices().flat_map(|(_, pci)| &pci.ports);
        on_cards.chain(self.cpus.iter().flat_map(|cpu| &cpu.ports))
    }

    pub(crate) fn for_each_device(&mut self, mut visit: impl FnMut(&mut Pci)) {
        let mut stack: Vec<&mut Pci> =
            self.cpus.iter_mut().flat_map(|cpu| &mut cpu.devices).rev().collect();
        while let Some(pci) = stack.pop() {
            visit(pci);
            stack.extend(pci.children.iter_mut().rev());
        }
    }

    pub(crate) fn device_mut(&mut self, bus_id: BusId) -> Option<&mut Pci> {
        let mut stack: Vec<&mut Pci> =
            self.cpus.iter_mut().flat_map(|cpu| &mut cpu.devices).collect();
        while let Some(pci) = stack.pop() {
            if pci.bus_id == bus_id {
                return Some(pci);
            }
            stack.extend(&mut pci.children);
        }
        None
    }

    /// The NUMA node of that number, made by `make` if there is none yet.
    pub(crate) fn cpu_or_insert(&mut self, numa_id: i32, make: impl FnOnce() -> Cpu) -> &mut Cpu {
        find_or_push(&mut self.cpus, |cpu| cpu.numa_id == numa_id, make)
    }

    pub(crate) fn note(&mut self, note: impl Into<String>) {
        let note = note.into();
        if !self.notes.contains(&note) {
            self.notes.push(note);
        }
    }
}

impl Cpu {
    /// A NUMA node with nothing under it.
    pub fn new(numa_id: i32, model: CpuModel) -> Self {
        Self { numa_id, host_hash: None, model, affinity: None, devices: vec![], ports: vec![] }
    }

    /// Hangs a switch or card under it.
    pub fn with(mut self, device: Pci) -> Self {
        self.devices.push(device);
        self
    }

    /// Adds a card given with every bridge above it, topmost first, as sysfs and hwloc list them.
    /// Counting up from the card, bridges alternate between a port and the switch that owns it.
    pub(crate) fn insert(&mut self, mut chain: Vec<Pci>) {
        let mut kept = Vec::new();
        while let Some(mut device) = chain.pop() {
            if let Some(port) = chain.pop() {
                device.link = device.link.narrower(port.link);
            }
            kept.push(device);
        }
        kept.reverse();
        graft(&mut self.devices, kept);
    }
}

/// Follows `branch` down from `level`, adding the parts that are not there yet.
fn graft(mut level: &mut Vec<Pci>, branch: Vec<Pci>) {
    for mut device in branch {
        let (bus_id, ports) = (device.bus_id, std::mem::take(&mut device.ports));
        let placed = find_or_push(level, |known| known.bus_id == bus_id, || device);
        placed.ports.extend(ports);
        level = &mut placed.children;
    }
}

fn find_or_push<T>(
    list: &mut Vec<T>,
    wanted: impl FnMut(&T) -> bool,
    make: impl FnOnce() -> T,
) -> &mut T {
    let index = list.iter().position(wanted).unwrap_or_else(|| {
        list.push(make());
        list.len() - 1
    });
    &mut list[index]
}

impl Pci {
    pub(crate) fn new(bus_id: BusId, class: Option<u32>, link: PcieLink) -> Self {
        let (children, peers, gpus, ports) = Default::default();
        Self { bus_id, class, ids: None, link, children, peers, gpus, ports }
    }

    /// A switch with nothing under it.
    pub fn switch(bus_id: BusId, link: PcieLink) -> Self {
        Self::new(bus_id, Some(class::SWITCH), link)
    }

    /// A GPU card.
    pub fn gpu(bus_id: BusId, link: PcieLink, gpu: Gpu) -> Self {
        Self { gpus: vec![gpu], ..Self::new(bus_id, Some(class::GPU), link) }
    }

    /// A network card with one port.
    pub fn nic(bus_id: BusId, link: PcieLink, port: Port) -> Self {
        Self { ports: vec![port], ..Self::new(bus_id, Some(class::NIC), link) }
    }

    /// Hangs a switch or card under this switch.
    pub fn with(mut self, child: Pci) -> Self {
        self.children.push(child);
        self
    }
}
