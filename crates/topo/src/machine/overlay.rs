//! Laying a file over what was probed.

use super::{Cpu, CpuModel, Gpu, Machine, Pci, Port, graft};

impl Machine {
    /// This probed machine, rearranged as `file` says; what `NCCL_TOPO_FILE` does.
    ///
    /// The file fixes the tree and wins wherever it gives a value. Probing decides which GPUs and
    /// ports exist, numbers them, and fills the gaps. A device that the file does not list keeps
    /// its probed place, and branches left empty are dropped.
    pub fn overlaid(&self, file: &Machine) -> Machine {
        let mut result = file.clone();
        // The file's own notes tell of gaps, which are about to be filled.
        result.notes = self.notes.clone();
        result.for_each_device(|pci| {
            pci.ports.clear();
            let probed = self.devices().find(|(_, probed)| probed.bus_id == pci.bus_id);
            match probed {
                Some((_, probed)) => fill(pci, probed),
                None => pci.gpus.clear(),
            }
        });
        for cpu in &mut result.cpus {
            let same = self.cpus.iter().find(|probed| probed.numa_id == cpu.numa_id);
            let model = same.or(self.cpus.first()).map(|cpu| cpu.model.clone()).unwrap_or_default();
            cpu.model = CpuModel {
                arch: cpu.model.arch.or(model.arch),
                vendor: cpu.model.vendor.take().or(model.vendor),
                family: cpu.model.family.or(model.family),
                model: cpu.model.model.or(model.model),
            };
            cpu.affinity = cpu.affinity.take().or_else(|| same?.affinity.clone());
            cpu.host_hash = None;
            cpu.ports.clear();
        }

        for cpu in &self.cpus {
            for port in &cpu.ports {
                if !result.place_named_port(file, port) {
                    result.twin_of(cpu).ports.push(as_in_file(file, port));
                }
            }
            for device in &cpu.devices {
                result.place(file, cpu, &mut Vec::new(), device);
            }
        }
        result.prune();

        let unlisted = self.gpus().map(|(_, pci, _)| pci.bus_id);
        let unlisted = unlisted.filter(|&id| file.devices().all(|(_, pci)| pci.bus_id != id));
        let unlisted: Vec<String> = unlisted.map(|id| id.to_string()).collect();
        if !unlisted.is_empty() {
            let unlisted = unlisted.join(", ");
            result.note(format!("the topology file does not list these GPUs: {unlisted}"));
        }
        result
    }

    /// Places the cards in and under `device`; `above` holds the probed switches over it.
    fn place(&mut self, file: &Machine, cpu: &Cpu, above: &mut Vec<Pci>, device: &Pci) {
        let ports = device.ports.iter().filter(|port| !self.place_named_port(file, port));
        let ports: Vec<Port> = ports.map(|port| as_in_file(file, port)).collect();
        above.push(Pci { children: vec![], ports, ..device.clone() });
        if device.children.is_empty() {
            // Graft the branch on at its deepest part that already has a place.
            let known = above.iter().rposition(|pci| self.device_mut(pci.bus_id).is_some());
            match known.and_then(|at| Some((at, self.device_mut(above[at].bus_id)?))) {
                Some((at, pci)) => {
                    pci.ports.extend(above[at].ports.iter().cloned());
                    graft(&mut pci.children, above[at + 1..].to_vec());
                }
                None => graft(&mut self.twin_of(cpu).devices, above.clone()),
            }
        }
        device.children.iter().for_each(|child| self.place(file, cpu, above, child));
        above.pop();
    }

    /// Puts a port on the card where the file has a port of its name, if it has.
    fn place_named_port(&mut self, file: &Machine, port: &Port) -> bool {
        let named = |known: &Port| !port.name.is_empty() && known.name == port.name;
        let card = file.devices().find(|(_, pci)| pci.ports.iter().any(named));
        let card = card.and_then(|(_, pci)| self.device_mut(pci.bus_id));
        card.map(|card| card.ports.push(as_in_file(file, port))).is_some()
    }

    fn twin_of(&mut self, cpu: &Cpu) -> &mut Cpu {
        // An unknown NUMA node is no reason to invent a socket beside the file's.
        let first = self.cpus.first().map(|first| first.numa_id);
        let numa_id = first.filter(|_| cpu.numa_id < 0).unwrap_or(cpu.numa_id);
        self.cpu_or_insert(numa_id, || Cpu { devices: vec![], ports: vec![], ..cpu.clone() })
    }
}

fn fill(pci: &mut Pci, probed: &Pci) {
    pci.class = pci.class.or(probed.class);
    pci.ids = pci.ids.or(probed.ids);
    pci.link = pci.link.or(probed.link);
    let listed = pci.gpus.first().cloned();
    let merge = |probed: &Gpu| match &listed {
        None => probed.clone(),
        Some(listed) => Gpu {
            sm: if listed.sm == 0 { probed.sm } else { listed.sm },
            gdr: listed.gdr,
            nvlinks: if listed.nvlinks.is_empty() { probed } else { listed }.nvlinks.clone(),
            c2c: listed.c2c.or(probed.c2c),
            ..probed.clone()
        },
    };
    pci.gpus = probed.gpus.iter().map(merge).collect();
}

/// A probed port, with the values that the file gives for a port of its name.
fn as_in_file(file: &Machine, port: &Port) -> Port {
    match file.ports().find(|known| !port.name.is_empty() && known.name == port.name) {
        // A file can forbid what the card can do, but cannot grant what it cannot.
        Some(known) => Port {
            dev: port.dev,
            speed: known.speed.or(port.speed),
            gdr: known.gdr && port.gdr,
            collnet: port.collnet,
            ..known.clone()
        },
        None => port.clone(),
    }
}
