//! The output of `nvidia-smi topo -m`. It gives distances and NVLink counts but no tree and no
//! rates, so this builds the simplest machine that would print the same matrix.

mod table;

pub(super) use table::recognises;
use table::{Cell, Row};

use super::{Fault, MAX_NUMA_NODES, too_many_numa_nodes};
use crate::{
    BusId, Cpu, CpuModel, Gpu, Machine, NvPeer, PathKind, Pci, PcieLink, Port, Rules, Topology,
};

/// The most NVLinks that any GPU has.
const MOST_NVLINKS: u32 = 18;

pub(super) fn read(text: &str) -> Result<Machine, Fault> {
    let rows = table::read(text)?;
    let wiring = Wiring::of(&rows);
    let era = Era::of(&rows, &wiring);
    let machine = build(&rows, &wiring, &era)?;
    // Rates that are only guessed must not be what sends a host's own traffic over the network.
    let topology = Topology::new(&machine, &Rules::default());
    let gpus = 0..topology.gpus().len();
    if gpus.clone().any(|a| gpus.clone().any(|b| topology.gpu_to_gpu(a, b).kind == PathKind::Net)) {
        return build(&rows, &wiring, &Era { xeon: 143, port: 100_000, ..era });
    }
    Ok(machine)
}

fn build(rows: &[Row], wiring: &Wiring, era: &Era) -> Result<Machine, Fault> {
    let link = PcieLink::new(era.pcie, 16);
    let card = |index: usize| {
        let row = &rows[index];
        let Some(number) = row.gpu else {
            let dev = rows[..index].iter().filter(|row| row.gpu.is_none()).count() as u32;
            return Pci::nic(
                address(0, index),
                link,
                Port::new(dev, &row.label, era.port).with_gdr(),
            );
        };
        let mut gpu = Gpu::new(number, era.sm);
        for (peer, count) in nvlinks(rows, index) {
            if wiring.switched[index] {
                gpu.add_nvlinks(NvPeer::Switch, count);
                break;
            }
            gpu.add_nvlinks(NvPeer::Gpu(address(0, peer)), count);
        }
        Pci::gpu(address(0, index), link, gpu)
    };
    let switch = |level, members: &[usize], children: Vec<Pci>| Pci {
        children,
        ..Pci::switch(address(level, members[0]), link)
    };

    let mut machine = Machine::default();
    let nodes = numa_nodes(rows);
    if nodes.len() > MAX_NUMA_NODES {
        return Err(too_many_numa_nodes(rows[nodes[MAX_NUMA_NODES][0]].line));
    }
    for (members, numa_id) in nodes.iter().zip(numa_ids(rows, &nodes)) {
        let mut cpu = Cpu::new(numa_id, CpuModel::intel(era.xeon));
        for tree in clusters(rows, members, Cell::Pxb) {
            let inner =
                |near: &Vec<usize>| switch(1, near, near.iter().map(|&at| card(at)).collect());
            cpu.devices.push(match &clusters(rows, &tree, Cell::Pix)[..] {
                _ if tree.len() == 1 => card(tree[0]),
                [only] => inner(only),
                several => switch(2, &tree, several.iter().map(inner).collect()),
            });
        }
        machine.cpus.push(cpu);
    }
    add_notes(&mut machine, era, link);
    Ok(machine)
}

fn add_notes(machine: &mut Machine, era: &Era, link: PcieLink) {
    machine.note(format!(
        "nvidia-smi gives no rates or bus ids: assumed sm {} GPUs and PCIe {} x16 ({} GB/s)",
        era.sm,
        era.pcie,
        link.bandwidth()
    ));
    let nvlinks = || machine.gpus().flat_map(|(.., gpu)| &gpu.nvlinks);
    if nvlinks().next().is_some() {
        let switched = nvlinks().any(|link| link.peer == NvPeer::Switch);
        let wiring = if switched { "through an NVSwitch" } else { "wired GPU to GPU" };
        let rate = Gpu::new(0, era.sm).nvlink_bandwidth();
        machine.note(format!("assumed {rate} GB/s an NVLink, {wiring}"));
        machine.note("NVLink cells hide PCIe distances: a shared PCIe switch may be missing");
    }
    if let Some(rate) = CpuModel::intel(era.xeon).interconnect().filter(|_| machine.cpus.len() > 1)
    {
        machine.note(format!("assumed Intel CPUs with {rate} GB/s between NUMA nodes"));
    }
    if machine.ports().next().is_some() {
        machine.note(format!("assumed {} Gb/s ports with GPUDirect RDMA", era.port / 1000));
    }
}

fn address(level: u32, index: usize) -> BusId {
    BusId::new(level << 8 | (index as u32 + 1) >> 8, (index + 1) as u8, 0, 0)
}

/// A GPU's NVLink peers, with the count of links to each.
fn nvlinks(rows: &[Row], index: usize) -> impl Iterator<Item = (usize, u32)> {
    rows[index].cells.iter().enumerate().filter_map(|(peer, cell)| match cell {
        Cell::NvLinks(count) if rows[peer].gpu.is_some() => Some((peer, u32::from(*count))),
        _ => None,
    })
}

/// Through an NVSwitch, every peer shows all of a GPU's links, which adds up to more than it has.
struct Wiring {
    switched: Vec<bool>,
    most_links: u32,
}

impl Wiring {
    fn of(rows: &[Row]) -> Self {
        let mut wiring = Self { switched: vec![], most_links: 0 };
        for index in 0..rows.len() {
            let counts: Vec<u32> = nvlinks(rows, index).map(|(_, count)| count).collect();
            let (total, widest) = (counts.iter().sum(), counts.iter().copied().max().unwrap_or(0));
            let switched = counts.len() > 1 && total > MOST_NVLINKS;
            wiring.switched.push(switched);
            wiring.most_links = wiring.most_links.max(if switched { widest } else { total });
        }
        wiring
    }
}

/// The hardware that usually goes with a number of NVLinks.
struct Era {
    sm: u32,
    pcie: u32,
    xeon: u32,
    /// Mb/s.
    port: u32,
}

impl Era {
    fn of(rows: &[Row], wiring: &Wiring) -> Self {
        let bridged_pairs = (0..rows.len()).all(|index| nvlinks(rows, index).count() <= 1);
        let (sm, pcie, xeon, port) = match wiring.most_links {
            0 => (80, 4, 106, 100_000),
            4 if bridged_pairs => (86, 4, 106, 100_000),
            1..=6 => (70, 3, 85, 100_000),
            7..=12 => (80, 4, 106, 200_000),
            _ => (90, 5, 143, 400_000),
        };
        Self { sm, pcie, xeon, port }
    }
}

/// Splits `members` into the sets that cells up to `farthest` hold together.
fn clusters(rows: &[Row], members: &[usize], farthest: Cell) -> Vec<Vec<usize>> {
    let mut left = members.to_vec();
    let mut clusters = Vec::new();
    while !left.is_empty() {
        let mut cluster = vec![left.remove(0)];
        let mut next = 0;
        while let Some(&at) = cluster.get(next) {
            let near = |other: &mut usize| (Cell::Pix..=farthest).contains(&rows[at].cells[*other]);
            cluster.extend(left.extract_if(.., near));
            next += 1;
        }
        cluster.sort_unstable();
        clusters.push(cluster);
    }
    clusters
}

/// Devices that PCIe joins are on one node. Where NVLink hides the distance, so are GPUs with the
/// same affinity; but SYS in the matrix always wins.
fn numa_nodes(rows: &[Row]) -> Vec<Vec<usize>> {
    let affinity = |set: &[usize]| {
        let row = set.iter().map(|&at| &rows[at]).find(|row| row.gpu.is_some());
        row.map(|row| (row.cores.clone(), row.numa_id))
    };
    let mut nodes: Vec<Vec<usize>> = Vec::new();
    for cluster in clusters(rows, &Vec::from_iter(0..rows.len()), Cell::Phb) {
        let apart = |&a: &usize| cluster.iter().any(|&b| rows[a].cells[b] == Cell::Sys);
        let same = |node: &&mut Vec<usize>| {
            affinity(node) == affinity(&cluster) && !node.iter().any(apart)
        };
        match nodes.iter_mut().find(same) {
            Some(node) => node.extend(cluster),
            None => nodes.push(cluster),
        }
    }
    nodes
}

/// The matrix's own NUMA numbers if they tell the nodes apart, and otherwise 0, 1, 2…
fn numa_ids(rows: &[Row], nodes: &[Vec<usize>]) -> Vec<i32> {
    let given = nodes.iter().filter_map(|node| node.iter().find_map(|&at| rows[at].numa_id));
    let given: Vec<i32> = given.collect();
    let distinct = std::collections::BTreeSet::from_iter(&given).len();
    if distinct == nodes.len() { given } else { (0..nodes.len() as i32).collect() }
}
