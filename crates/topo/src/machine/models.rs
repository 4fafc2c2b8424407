//! Well-known machines. Wiring and rates follow the vendor's diagrams; bus ids are invented.

use super::{Cpu, CpuModel, Gpu, Machine, NvPeer, Pci, PcieLink, Port};
use crate::BusId;

/// The hybrid cube mesh: two GPUs, and the NVLinks between them.
#[rustfmt::skip]
const CUBE_MESH: [(u32, u32, u32); 16] = [
    (0, 1, 1), (0, 2, 1), (0, 3, 2), (1, 2, 2), (1, 3, 1), (2, 3, 2),
    (4, 5, 1), (4, 6, 1), (4, 7, 2), (5, 6, 2), (5, 7, 1), (6, 7, 2),
    (0, 4, 2), (1, 5, 2), (2, 6, 1), (3, 7, 1),
];

impl Machine {
    /// The names that [`Machine::built_in`] knows.
    pub const BUILT_IN: &[&str] = &["dgx1", "dgx-a100", "dgx-h100", "pcie"];

    /// The built-in model of that name.
    pub fn built_in(name: &str) -> Option<Self> {
        match name.to_ascii_lowercase().replace(['-', '_', ' '], "").as_str() {
            "dgx1" => Some(Self::dgx1()),
            "dgxa100" => Some(Self::dgx_a100()),
            "dgxh100" => Some(Self::dgx_h100()),
            "pcie" => Some(Self::pcie_host()),
            _ => None,
        }
    }

    /// A DGX-1: 8 V100s in a hybrid cube mesh, and a 100 Gb/s port for each pair.
    pub fn dgx1() -> Self {
        let wire = |index| {
            let mut gpu = Gpu::new(index, 70);
            for (a, b, count) in CUBE_MESH {
                if a == index || b == index {
                    gpu.add_nvlinks(NvPeer::Gpu(gpu_address(a + b - index)), count);
                }
            }
            gpu
        };
        let plan = Board { generation: 3, switches: 4, ports: 4, port_speed: 100_000 };
        plan.build("DGX-1", CpuModel::intel(79), wire)
    }

    /// A DGX A100: 8 GPUs with 12 NVLinks each into NVSwitches, and 8 ports of 200 Gb/s.
    pub fn dgx_a100() -> Self {
        let wire = |index| Gpu::new(index, 80).with_nvlinks(NvPeer::Switch, 12);
        let plan = Board { generation: 4, switches: 4, ports: 8, port_speed: 200_000 };
        plan.build("DGX A100", CpuModel::amd(), wire)
    }

    /// A DGX H100: 8 GPUs with 18 NVLinks each into NVSwitches, and 8 ports of 400 Gb/s.
    pub fn dgx_h100() -> Self {
        let wire = |index| Gpu::new(index, 90).with_nvlinks(NvPeer::Switch, 18);
        let plan = Board { generation: 5, switches: 8, ports: 8, port_speed: 400_000 };
        plan.build("DGX H100", CpuModel::intel(143), wire)
    }

    /// Two sockets without NVLink, each with a PCIe 4 switch, 4 GPUs and a 100 Gb/s port.
    pub fn pcie_host() -> Self {
        let plan = Board { generation: 4, switches: 2, ports: 2, port_speed: 100_000 };
        plan.build("Two-socket PCIe host", CpuModel::intel(143), |index| Gpu::new(index, 89))
    }
}

/// Two sockets and eight GPUs, with switches and ports dealt out evenly.
struct Board {
    generation: u32,
    switches: u32,
    ports: u32,
    port_speed: u32,
}

impl Board {
    fn build(&self, name: &str, model: CpuModel, wire: impl Fn(u32) -> Gpu) -> Machine {
        let link = PcieLink::new(self.generation, 16);
        let mut cpus = vec![Cpu::new(0, model.clone()), Cpu::new(1, model)];
        for index in 0..self.switches {
            let share = |total| index * total / self.switches..(index + 1) * total / self.switches;
            let mut switch = Pci::switch(address(share(8).start, 0), link);
            for gpu in share(8) {
                switch = switch.with(Pci::gpu(gpu_address(gpu), link, wire(gpu)));
            }
            for dev in share(self.ports) {
                let port = Port::new(dev, format!("mlx5_{dev}"), self.port_speed).with_gdr();
                switch = switch.with(Pci::nic(address(dev * 8 / self.ports, 8), link, port));
            }
            cpus[usize::from(index >= self.switches / 2)].devices.push(switch);
        }
        Machine { name: Some(name.into()), cpus, notes: vec![] }
    }
}

fn gpu_address(gpu: u32) -> BusId {
    address(gpu, 1)
}

fn address(gpu: u32, offset: u8) -> BusId {
    BusId::new(0, 0x10 * (gpu as u8 + 1) + offset, 0, 0)
}
