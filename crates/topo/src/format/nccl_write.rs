//! Writing NCCL's topology XML, in the narrow dialect that NCCL's own parser accepts: no prolog,
//! no tabs, each tag on one line, and values of at most 255 bytes.

use std::fmt::Display;

use super::xml::escape;
use crate::{Arch, Cpu, Gpu, Machine, NvPeer, Pci, Port, machine::class};

const MAX_VALUE_BYTES: usize = 250;

impl Machine {
    /// The machine as NCCL's topology XML, for `NCCL_TOPO_DUMP_FILE` and `NCCL_TOPO_FILE`.
    /// The format has no place for notes, cliques or the driver's P2P refusals.
    pub fn to_xml(&self) -> String {
        let mut text = String::new();
        let system = Tag::new("system").set("version", 1).set_some("name", self.name.as_ref());
        system.holding(self.cpus.iter().map(cpu)).write(0, &mut text);
        text
    }
}

fn cpu(cpu: &Cpu) -> Tag {
    let arch = cpu.model.arch.map(|arch| match arch {
        Arch::X86 => "x86_64",
        Arch::Arm => "arm64",
        Arch::Power => "ppc64",
    });
    Tag::new("cpu")
        .set_some("host_hash", cpu.host_hash.map(|hash| format!("{hash:#x}")))
        .set("numaid", cpu.numa_id)
        .set_some("affinity", cpu.affinity.as_ref().filter(|mask| mask.len() <= MAX_VALUE_BYTES))
        .set_some("arch", arch)
        .set_some("vendor", cpu.model.vendor.as_ref())
        .set_some("familyid", cpu.model.family)
        .set_some("modelid", cpu.model.model)
        .holding(cpu.devices.iter().map(pci))
        .holding(nic(&cpu.ports))
}

fn pci(pci: &Pci) -> Tag {
    let implied = match pci {
        Pci { gpus, .. } if !gpus.is_empty() => Some(class::GPU),
        Pci { ports, .. } if !ports.is_empty() => Some(class::NIC),
        Pci { children, .. } if children.iter().any(in_use) => Some(class::SWITCH),
        _ => None,
    };
    let class = pci.class.or(implied).map(|class| format!("{class:#08x}"));
    let mut tag = Tag::new("pci").set("busid", pci.bus_id).set_some("class", class);
    if let Some(ids) = pci.ids {
        tag = tag
            .set("vendor", format!("{:#06x}", ids.vendor))
            .set("device", format!("{:#06x}", ids.device))
            .set("subsystem_vendor", format!("{:#06x}", ids.subsystem_vendor))
            .set("subsystem_device", format!("{:#06x}", ids.subsystem_device));
    }
    // NCCL needs both on a device in use; in a skeleton it would keep the blanks and not probe.
    let speed = pci.link.speed.map(|speed| format!("{speed:?} GT/s PCIe"));
    tag.set_some("link_speed", speed.or(implied.map(|_| String::new())))
        .set_some("link_width", pci.link.width.or(implied.map(|_| 0)))
        .holding(pci.gpus.iter().map(gpu))
        .holding(nic(&pci.ports))
        .holding(pci.children.iter().map(self::pci))
        .holding(pci.peers.iter().map(|peer| Tag::new("pcilink").set("target", peer)))
}

fn in_use(pci: &Pci) -> bool {
    !pci.gpus.is_empty() || !pci.ports.is_empty() || pci.children.iter().any(in_use)
}

fn gpu(gpu: &Gpu) -> Tag {
    let nvlinks = gpu.nvlinks.iter().map(|link| {
        let (target, class) = match link.peer {
            NvPeer::Gpu(bus_id) => (bus_id.to_string(), class::GPU),
            NvPeer::Switch => ("fffffff:ff:ff.0".into(), class::NVSWITCH),
            NvPeer::Cpu => ("fffffff:ff:ff.1".into(), class::NVLINK_CPU),
        };
        let tag = Tag::new("nvlink").set("target", target).set("count", link.count);
        tag.set("tclass", format!("{class:#08x}"))
    });
    let c2c = (gpu.c2c)
        .map(|c2c| Tag::new("c2c").set("bw", c2c.megabytes_per_second).set("count", c2c.count));
    Tag::new("gpu")
        .set("dev", gpu.dev)
        .set("sm", gpu.sm)
        .set_some("rank", gpu.rank)
        .set("gdr", u8::from(gpu.gdr))
        .set_some("mlopart", gpu.partition)
        .holding(nvlinks)
        .holding(c2c)
}

fn nic(ports: &[Port]) -> Option<Tag> {
    let net = |port: &Port| {
        Tag::new("net")
            .set("name", &port.name)
            .set("dev", port.dev)
            .set_some("speed", port.speed)
            .set("port", port.number)
            .set("latency", port.latency)
            .set_some("guid", port.guid.map(|guid| format!("{guid:#x}")))
            .set("maxconn", port.max_connections)
            .set("gdr", u8::from(port.gdr))
            .set_some("coll", port.collnet.then_some(1))
            .set_some("rail", port.rail)
            .set_some("plane", port.plane)
    };
    (!ports.is_empty()).then(|| Tag::new("nic").holding(ports.iter().map(net)))
}

struct Tag {
    name: &'static str,
    attributes: String,
    children: Vec<Tag>,
}

impl Tag {
    fn new(name: &'static str) -> Self {
        Self { name, attributes: String::new(), children: vec![] }
    }

    fn set(mut self, key: &str, value: impl Display) -> Self {
        let mut text = String::new();
        for c in value.to_string().chars() {
            let piece = escape(c.encode_utf8(&mut [0; 4]));
            if text.len() + piece.len() > MAX_VALUE_BYTES {
                break;
            }
            text += &piece;
        }
        self.attributes += &format!(" {key}=\"{text}\"");
        self
    }

    fn set_some(self, key: &str, value: Option<impl Display>) -> Self {
        value.into_iter().fold(self, |tag, value| tag.set(key, value))
    }

    fn holding(mut self, children: impl IntoIterator<Item = Tag>) -> Self {
        self.children.extend(children);
        self
    }

    fn write(&self, depth: usize, out: &mut String) {
        let (indent, name, attributes) = ("  ".repeat(depth), self.name, &self.attributes);
        if self.children.is_empty() {
            return out.push_str(&format!("{indent}<{name}{attributes}/>\n"));
        }
        out.push_str(&format!("{indent}<{name}{attributes}>\n"));
        self.children.iter().for_each(|child| child.write(depth + 1, out));
        out.push_str(&format!("{indent}</{name}>\n"));
    }
}
