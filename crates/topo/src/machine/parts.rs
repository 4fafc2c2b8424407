//! The leaves of the description, and the rate of each kind of link.

use crate::BusId;

/// PCI classes.
pub(crate) mod class {
    pub(crate) const SWITCH: u32 = 0x060400;
    pub(crate) const GPU: u32 = 0x030200;
    pub(crate) const NIC: u32 = 0x020000;
    pub(crate) const NVSWITCH: u32 = 0x068000;
    pub(crate) const NVLINK_CPU: u32 = 0x068001;

    pub(crate) fn is_gpu(class: u32) -> bool {
        class >> 16 == 3
    }

    pub(crate) fn is_nic(class: u32) -> bool {
        class >> 16 == 2
    }
}

/// A processor's instruction set.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Arch {
    /// x86-64.
    X86,
    /// 64-bit Arm.
    Arm,
    /// IBM POWER.
    Power,
}

/// What is known of a processor.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct CpuModel {
    /// The instruction set.
    pub arch: Option<Arch>,
    /// On x86, the CPUID vendor, such as `GenuineIntel`.
    pub vendor: Option<String>,
    /// On x86, the family.
    pub family: Option<u32>,
    /// On x86, the model.
    pub model: Option<u32>,
}

impl CpuModel {
    /// A processor of which only the instruction set is known.
    pub fn new(arch: Arch) -> Self {
        Self { arch: Some(arch), ..Self::default() }
    }

    /// A Xeon of family 6, by its model number.
    pub fn intel(model: u32) -> Self {
        let vendor = Some("GenuineIntel".into());
        Self { vendor, family: Some(6), model: Some(model), ..Self::new(Arch::X86) }
    }

    /// An AMD processor.
    pub fn amd() -> Self {
        Self { vendor: Some("AuthenticAMD".into()), ..Self::new(Arch::X86) }
    }

    /// Whether Intel made it.
    pub fn is_intel(&self) -> bool {
        self.x86_vendor() == Some("GenuineIntel")
    }

    pub(crate) fn is_amd(&self) -> bool {
        self.x86_vendor() == Some("AuthenticAMD")
    }

    fn x86_vendor(&self) -> Option<&str> {
        let x86 = matches!(self.arch, None | Some(Arch::X86));
        self.vendor.as_deref().map(str::trim).filter(|_| x86)
    }

    /// GB/s to each other NUMA node, where the processor is one that we know.
    pub fn interconnect(&self) -> Option<f64> {
        let id = (self.family.unwrap_or(0), self.model.unwrap_or(0));
        Some(match (self.arch, self.x86_vendor(), id) {
            (Some(Arch::Power), ..) => 32.0,
            (Some(Arch::Arm), ..) => 6.0,
            (_, Some("AuthenticAMD"), _) => 16.0,
            (_, Some("GenuineIntel"), (6, 207..)) => 40.0,
            (_, Some("GenuineIntel"), (6, 143..)) => 22.0,
            (_, Some("GenuineIntel"), (6, 85..)) => 10.0,
            (_, Some("CentaurHauls" | "Shanghai"), (7, 91)) => 9.0,
            (_, Some("GenuineIntel" | "CentaurHauls" | "Shanghai"), _) => 6.0,
            _ => return None,
        })
    }
}

/// The four numbers that identify a PCI product.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PciIds {
    /// The chip's maker.
    pub vendor: u16,
    /// The chip.
    pub device: u16,
    /// The board's maker.
    pub subsystem_vendor: u16,
    /// The board.
    pub subsystem_device: u16,
}

impl PciIds {
    pub(crate) const NVIDIA: u16 = 0x10de;

    /// Broadcom's large switches show themselves as two levels, but are one crossbar.
    pub(crate) fn absorbs(self, child: PciIds) -> bool {
        let kind = |ids: PciIds| {
            let broadcom = ids.vendor == 0x1000 && ids.subsystem_vendor == 0x1000;
            broadcom.then_some((ids.device, ids.subsystem_device >> 12))
        };
        matches!(
            (kind(self), kind(child)),
            (Some((0xc010, 0xa)), Some((0xc010, 0xa))) | (Some((0xc030, 0)), Some((0xc030, 1)))
        )
    }
}

/// A PCIe link. What is unknown counts as generation 3 and 16 lanes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct PcieLink {
    /// GT/s on each lane.
    pub speed: Option<f64>,
    /// The number of lanes.
    pub width: Option<u32>,
}

impl PcieLink {
    /// A link of that PCIe generation with that many lanes.
    pub fn new(generation: u32, lanes: u32) -> Self {
        let speed = match generation {
            0 => None,
            1 | 2 => Some(2.5 * f64::from(generation)),
            _ => Some(f64::from(1u32 << generation.min(16))),
        };
        Self { speed, width: (lanes > 0).then_some(lanes) }
    }

    /// Usable GB/s.
    pub fn bandwidth(self) -> f64 {
        let speed = self.speed.unwrap_or(8.0);
        // Generations 1 and 2 spend two bits in ten on encoding.
        let lane = if speed < 8.0 { speed * 3.0 / 40.0 } else { speed * 3.0 / 32.0 };
        lane * f64::from(self.width.unwrap_or(16))
    }

    /// The number at the start of a text such as `16.0 GT/s PCIe`.
    pub(crate) fn parse_speed(text: &str) -> Option<f64> {
        let text = text.trim_start();
        let end = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
        text[..end].parse().ok().filter(|speed| (1.0..=1024.0).contains(speed))
    }

    /// What two ends agree on.
    pub(crate) fn narrower(self, other: Self) -> Self {
        Self {
            speed: self.speed.into_iter().chain(other.speed).reduce(f64::min),
            width: self.width.into_iter().chain(other.width).min(),
        }
    }

    /// This link, with what it does not know taken from `other`.
    pub(crate) fn or(self, other: Self) -> Self {
        Self { speed: self.speed.or(other.speed), width: self.width.or(other.width) }
    }
}

/// A GPU, as one rank sees it.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Gpu {
    /// Its index in NVML and `nvidia-smi`.
    pub dev: u32,
    /// The compute capability, 90 for 9.0; 0 where unknown.
    pub sm: u32,
    /// The rank that uses it. A GPU without one is left out of a [`Topology`](crate::Topology).
    pub rank: Option<u32>,
    /// Whether network cards may read and write its memory.
    pub gdr: bool,
    /// Which half it is, on a GPU split by memory locality (`mlopart`).
    pub partition: Option<u8>,
    /// The NVLinks that leave it. A peer GPU's own entry gives the way back.
    pub nvlinks: Vec<NvLink>,
    /// The chip-to-chip link to its CPU.
    pub c2c: Option<C2c>,
    /// The GPUs that the driver will not let it read and write.
    pub p2p_refused: Vec<BusId>,
    /// The multi-node NVLink domain that it is in.
    pub clique: Option<Clique>,
}

impl Gpu {
    /// GPU number `dev`, used by the rank of the same number, with GPUDirect RDMA.
    pub fn new(dev: u32, sm: u32) -> Self {
        let (partition, nvlinks, c2c, p2p_refused, clique) = Default::default();
        Self { dev, sm, rank: Some(dev), gdr: true, partition, nvlinks, c2c, p2p_refused, clique }
    }

    /// Adds `count` NVLinks toward `peer`.
    pub fn with_nvlinks(mut self, peer: NvPeer, count: u32) -> Self {
        self.add_nvlinks(peer, count);
        self
    }

    pub(crate) fn add_nvlinks(&mut self, peer: NvPeer, count: u32) {
        match self.nvlinks.iter_mut().find(|link| link.peer == peer) {
            Some(link) => link.count = link.count.saturating_add(count),
            None if count > 0 => self.nvlinks.push(NvLink { peer, count }),
            None => {}
        }
    }

    /// Usable GB/s of one NVLink of this GPU's generation.
    pub fn nvlink_bandwidth(&self) -> f64 {
        match self.sm {
            60..=69 => 18.0,
            86 => 12.0,
            90..=99 => 20.6,
            100.. => 40.1,
            _ => 20.0,
        }
    }
}

/// The compute capability of an NVIDIA chip, from the range that its PCI device id is in.
pub(crate) fn sm_of_device(device: u16) -> Option<u32> {
    Some(match device {
        0x15f0..=0x15ff => 60,
        0x1b00..=0x1d7f => 61,
        0x1d80..=0x1dff => 70,
        0x1e00..=0x1fff | 0x2180..=0x21ff => 75,
        0x2080..=0x20ff => 80,
        0x2200..=0x22ff | 0x2400..=0x25ff => 86,
        0x2300..=0x23ff => 90,
        0x2680..=0x28ff => 89,
        0x2900..=0x29ff => 100,
        0x2b80..=0x2fff => 120,
        0x3180..=0x31ff => 103,
        _ => return None,
    })
}

/// Some NVLinks with one far end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NvLink {
    /// The far end.
    pub peer: NvPeer,
    /// How many links.
    pub count: u32,
}

/// The far end of an NVLink.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum NvPeer {
    /// Another GPU.
    Gpu(BusId),
    /// The NVSwitches, which count as one.
    Switch,
    /// The GPU's own CPU.
    Cpu,
}

/// The chip-to-chip links between a GPU and its CPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct C2c {
    /// The rate of each.
    pub megabytes_per_second: u32,
    /// How many.
    pub count: u32,
}

/// A multi-node NVLink domain. GPUs with equal cliques reach each other, whatever their host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Clique {
    /// The fabric's UUID.
    pub cluster: u128,
    /// The partition of that fabric.
    pub id: u32,
}

/// A network port.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Port {
    /// Its index in the network back end.
    pub dev: u32,
    /// Its name, such as `mlx5_0`.
    pub name: String,
    /// Mb/s. Unknown counts as 10,000.
    pub speed: Option<u32>,
    /// Its number on its card.
    pub number: u32,
    /// The card's identity. Entries with equal `guid` and `number` are one physical port.
    pub guid: Option<u64>,
    /// Microseconds that the network adds.
    pub latency: f64,
    /// Whether it can read and write GPU memory.
    pub gdr: bool,
    /// Whether the network behind it can reduce (CollNet).
    pub collnet: bool,
    /// How many channels it can carry.
    pub max_connections: u32,
    /// The ports of one rail share a leaf switch.
    pub rail: Option<u32>,
    /// Ports on different planes cannot reach each other.
    pub plane: Option<u32>,
}

impl Port {
    /// Port `dev` at `speed` Mb/s (0 for unknown), without GPUDirect RDMA.
    pub fn new(dev: u32, name: impl Into<String>, speed: u32) -> Self {
        Self {
            dev,
            name: name.into(),
            speed: (speed > 0).then_some(speed),
            number: 0,
            guid: None,
            latency: 0.0,
            gdr: false,
            collnet: false,
            max_connections: 64,
            rail: None,
            plane: None,
        }
    }

    /// The same port with GPUDirect RDMA.
    pub fn with_gdr(self) -> Self {
        Self { gdr: true, ..self }
    }

    /// GB/s.
    pub fn bandwidth(&self) -> f64 {
        f64::from(self.speed.filter(|&speed| speed > 0).unwrap_or(10_000)) / 8000.0
    }
}
