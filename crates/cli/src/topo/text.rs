//! The tree and the path matrices, for a terminal.

use ferrule_topo::{Arch, Cpu, Gpu, Machine, NvPeer, P2p, Path, Pci, Port, Topology};

use super::{counted, printable, rate, source::Study};

/// The most columns of a matrix that stand side by side.
const COLUMNS: usize = 8;

pub(super) fn report(Study { title, machine, topology, .. }: &Study) -> String {
    let (gpus, nets) = (topology.gpus(), topology.nets());
    let mut lines = vec![
        format!("{title}: {}, {}", counted(gpus.len(), "GPU"), counted(nets.len(), "network port")),
        String::new(),
    ];
    let mut cpus: Vec<&Cpu> = machine.cpus.iter().collect();
    cpus.sort_by_key(|cpu| (cpu.host_hash, cpu.numa_id));
    for cpu in cpus {
        lines.push(describe_cpu(cpu, machine.cpus.len() > 1));
        write_branches(&branches(machine, &cpu.devices, &cpu.ports), "", &mut lines);
    }

    let gpu_labels: Vec<String> = gpus.iter().map(|gpu| format!("GPU {}", gpu.rank)).collect();
    let net_labels: Vec<String> = nets.iter().map(|net| format!("NET {}", net.port.dev)).collect();
    let mut kinds = std::collections::BTreeSet::new();
    let mut matrix = |title: &str,
                      columns: &[String],
                      path: &dyn Fn(usize, usize) -> Option<Path>| {
        for (block, labels) in columns.chunks(COLUMNS).enumerate().filter(|_| !gpus.is_empty()) {
            lines.extend([String::new(), row(title, labels.iter().cloned())]);
            for (gpu, label) in gpu_labels.iter().enumerate() {
                let cells =
                    (0..labels.len()).map(|column| match path(gpu, block * COLUMNS + column) {
                        Some(path) => {
                            kinds.insert(path.kind);
                            format!("{} {}", path.kind, rate(path.bandwidth))
                        }
                        None => "-".into(),
                    });
                lines.push(row(label, cells));
            }
        }
    };
    if gpus.len() > 1 {
        matrix("GB/s to", &gpu_labels, &|a, b| (a != b).then(|| topology.gpu_to_gpu(a, b)));
    }
    matrix("GB/s to", &net_labels, &|gpu, net| Some(topology.gpu_to_net(gpu, net)));
    if !kinds.is_empty() {
        lines.push(String::new());
        lines.extend(kinds.into_iter().map(|kind| format!("{kind}  {}", kind.meaning())));
    }

    let notes: Vec<String> = machine.notes.iter().cloned().chain(driver_notes(topology)).collect();
    lines.extend(notes.first().map(|_| String::new()));
    lines.extend(notes.iter().map(|note| format!("Note: {note}")));
    lines.iter().map(|line| printable(line.trim_end()) + "\n").collect()
}

fn row(label: &str, cells: impl Iterator<Item = String>) -> String {
    cells.fold(format!("{label:<8}"), |row, cell| format!("{row} {cell:<10}"))
}

fn driver_notes(topology: &Topology) -> impl Iterator<Item = String> {
    let count = topology.gpus().len();
    let verdicts = [
        (P2p::Refused, "the driver refuses P2P between GPUs"),
        (P2p::Faulty, "NVLink may be faulty: the driver refuses P2P between GPUs"),
    ];
    verdicts.into_iter().filter_map(move |(verdict, text)| {
        let pairs = (0..count).flat_map(|a| (a + 1..count).map(move |b| (a, b)));
        let pairs =
            pairs.filter(|&(a, b)| [topology.p2p(a, b), topology.p2p(b, a)].contains(&verdict));
        let rank = |gpu: usize| topology.gpus()[gpu].rank;
        let pairs: Vec<String> = pairs.map(|(a, b)| format!("{}-{}", rank(a), rank(b))).collect();
        (!pairs.is_empty()).then(|| format!("{text} {}", pairs.join(", ")))
    })
}

struct Branch(String, Vec<Branch>);

fn write_branches(branches: &[Branch], indent: &str, lines: &mut Vec<String>) {
    for (index, Branch(label, below)) in branches.iter().enumerate() {
        let (twig, stem) =
            if index + 1 == branches.len() { ("└─ ", "   ") } else { ("├─ ", "│  ") };
        lines.push(format!("{indent}{twig}{label}"));
        write_branches(below, &format!("{indent}{stem}"), lines);
    }
}

fn branches(machine: &Machine, devices: &[Pci], ports: &[Port]) -> Vec<Branch> {
    let (mut devices, mut ports) = (Vec::from_iter(devices), Vec::from_iter(ports));
    devices.sort_by_key(|pci| pci.bus_id);
    ports.sort_by_key(|port| port.dev);
    let device = |pci: &Pci| {
        let lanes = pci.link.width.map_or(String::new(), |width| format!(" x{width}"));
        let place = format!("{}  PCIe{lanes} {} GB/s", pci.bus_id, rate(pci.link.bandwidth()));
        let label = match (pci.gpus.first(), pci.class.map(|class| class >> 16)) {
            (Some(gpu), _) => format!("GPU {}  {place}{}", ranks(pci), describe_gpu(machine, gpu)),
            _ if !pci.children.is_empty() => format!("switch  {place}"),
            _ if !pci.ports.is_empty() => format!("NIC  {place}"),
            (_, Some(3)) => format!("slot for a GPU  {place}"),
            (_, Some(2)) => format!("slot for a NIC  {place}"),
            _ => format!("device  {place}"),
        };
        Branch(label, branches(machine, &pci.children, &pci.ports))
    };
    let port = |port: &Port| {
        let flags = [(port.gdr, ", GPUDirect"), (port.collnet, ", CollNet")];
        let flags: String =
            flags.into_iter().filter(|&(set, _)| set).map(|(_, text)| text).collect();
        let speed = rate(port.bandwidth() * 8.0);
        Branch(format!("NET {}  {}  {speed} Gb/s{flags}", port.dev, port.name), vec![])
    };
    devices.into_iter().map(device).chain(ports.into_iter().map(port)).collect()
}

fn ranks(pci: &Pci) -> String {
    let rank = |gpu: &Gpu| gpu.rank.map_or("(no rank)".into(), |rank| rank.to_string());
    pci.gpus.iter().map(rank).collect::<Vec<_>>().join(",")
}

fn describe_gpu(machine: &Machine, gpu: &Gpu) -> String {
    let mut peers = Vec::new();
    for link in &gpu.nvlinks {
        let peer = match link.peer {
            NvPeer::Switch => Some((0, "NVSwitch".into())),
            NvPeer::Cpu => Some((0, "CPU".into())),
            NvPeer::Gpu(bus_id) => (machine.gpus())
                .find(|(_, pci, other)| pci.bus_id == bus_id && other.rank != gpu.rank)
                .map(|(_, pci, other)| (other.rank.unwrap_or(0), format!("GPU {}", ranks(pci)))),
            _ => None,
        };
        let times = if link.count > 1 { format!(" ×{}", link.count) } else { String::new() };
        peers.extend(peer.map(|(order, name)| (order, name + &times)));
    }
    peers.sort();
    let mut text = format!("  sm {}", gpu.sm);
    if !peers.is_empty() {
        let peers: Vec<String> = peers.into_iter().map(|(_, name)| name).collect();
        text += &format!("  NVLink: {}", peers.join(", "));
    }
    if let Some(c2c) = gpu.c2c {
        let bandwidth = f64::from(c2c.megabytes_per_second) * f64::from(c2c.count) / 1e3;
        text += &format!("  C2C {} GB/s", rate(bandwidth));
    }
    if let Some(clique) = gpu.clique {
        text += &format!("  clique {:x}.{}", clique.cluster, clique.id);
    }
    text
}

fn describe_cpu(cpu: &Cpu, others: bool) -> String {
    let maker = match (cpu.model.vendor.as_deref(), cpu.model.arch) {
        (Some("GenuineIntel"), _) => "Intel",
        (Some("AuthenticAMD"), _) => "AMD",
        (_, Some(Arch::Arm)) => "Arm",
        (_, Some(Arch::Power)) => "POWER",
        (vendor, _) => vendor.unwrap_or("unknown"),
    };
    let mut text = format!("CPU {}  {maker}", cpu.numa_id);
    if let Some(model) = cpu.model.model {
        text += &format!(" model {model}");
    }
    if let Some(bandwidth) = cpu.model.interconnect().filter(|_| others) {
        text += &format!("  {bandwidth} GB/s to each other CPU");
    }
    text
}
