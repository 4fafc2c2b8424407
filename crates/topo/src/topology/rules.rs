//! Which of the wiring's paths may be used: the P2P, GPUDirect RDMA, PXN and port-choice rules.

use super::{DeviceId, DeviceKind, Path, PathKind, Topology};

/// The settings that bear on paths. The defaults are NCCL's.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Rules {
    /// `NCCL_P2P_LEVEL`: the worst path on which GPUs touch each other's memory. Unset it is PXB,
    /// or SYS for at most two GPUs on AMD. `NCCL_P2P_DISABLE=1` is LOC.
    pub p2p_level: Option<PathKind>,
    /// `NCCL_NET_GDR_LEVEL`: the worst path on which a port touches GPU memory. Unset it is P2C.
    pub gdr_level: Option<PathKind>,
    /// Whether a GPU may send through another GPU's port; off with `NCCL_PXN_DISABLE=1`.
    pub pxn: bool,
    /// Whether a GPU may forward between two NVLinks.
    pub nvb: bool,
    /// Whether GPUs of one host use the network where that is faster.
    pub net_inside_host: bool,
}

impl Default for Rules {
    fn default() -> Self {
        Self { p2p_level: None, gdr_level: None, pxn: true, nvb: true, net_inside_host: true }
    }
}

/// Whether one GPU may read and write another's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum P2p {
    /// It may. On an NVB path that is through the relay.
    Allowed,
    /// The path is worse than the level allows.
    TooFar,
    /// The driver refuses.
    Refused,
    /// The driver refuses although NVLink joins the two, which points to a hardware fault.
    Faulty,
}

/// Whether a port may use GPUDirect RDMA on a GPU's memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Gdr {
    /// For what the GPU sends.
    pub send: bool,
    /// For what the GPU receives.
    pub receive: bool,
}

/// A path after the rules, without its links.
#[derive(Clone, Copy, Debug)]
struct Reach {
    kind: PathKind,
    bandwidth: f64,
    via: Via,
}

#[derive(Clone, Copy, Debug)]
enum Via {
    Wiring,
    /// Through the memory of the CPU next to this GPU.
    CpuOf(u32),
    /// Through this GPU.
    Relay(u32),
}

/// The three matrices, each by source and then destination.
#[derive(Clone, Debug, Default)]
pub(super) struct Ruled {
    /// Each GPU's closest CPU.
    cpus: Vec<DeviceId>,
    default_p2p_level: Option<PathKind>,
    /// Whether each GPU is one from which a port may read.
    readable: Vec<bool>,
    gpu_to_gpu: Vec<Vec<Reach>>,
    gpu_to_net: Vec<Vec<Reach>>,
    net_to_gpu: Vec<Vec<Reach>>,
}

impl Topology {
    /// The path that traffic takes from one GPU to another.
    pub fn gpu_to_gpu(&self, from: usize, to: usize) -> Path {
        self.expand(self.gpus[from].device, self.gpus[to].device, self.ruled.gpu_to_gpu[from][to])
    }

    /// The path that traffic takes from a GPU to a port. On a PXN path, `relay` owns the port.
    pub fn gpu_to_net(&self, gpu: usize, net: usize) -> Path {
        self.expand(self.gpus[gpu].device, self.nets[net].device, self.ruled.gpu_to_net[gpu][net])
    }

    /// The path that traffic takes from a port to a GPU.
    pub fn net_to_gpu(&self, net: usize, gpu: usize) -> Path {
        self.expand(self.nets[net].device, self.gpus[gpu].device, self.ruled.net_to_gpu[net][gpu])
    }

    /// Whether GPU `from` may read and write the memory of GPU `to`.
    pub fn p2p(&self, from: usize, to: usize) -> P2p {
        self.ruled.p2p(self, from, to)
    }

    /// Whether a port may touch a GPU's memory. On a PXN path the relay's distance counts.
    pub fn gdr(&self, gpu: usize, net: usize) -> Gdr {
        self.ruled.gdr(self, gpu, net)
    }

    /// The port that a GPU should use for a channel, so that GPUs spread over their closest ports.
    pub fn net_for(&self, gpu: usize, channel: usize) -> Option<usize> {
        let nets = self.ruled.nets_of(self, gpu);
        nets.get(channel.checked_rem(nets.len())?).copied()
    }

    /// The CPU closest to a GPU.
    pub fn cpu_of(&self, gpu: usize) -> DeviceId {
        self.ruled.cpus[gpu]
    }

    /// The sets of GPUs that work together without the network, in order of their lowest rank.
    /// There is one, unless the network is faster than some of the host's own links. Going by
    /// address, each GPU joins the first set in which it reaches a member without the network.
    pub fn groups(&self) -> Vec<Vec<usize>> {
        let mut by_address = Vec::from_iter(0..self.gpus.len());
        by_address.sort_by_key(|&gpu| self.gpus[gpu].device);
        let mut groups: Vec<Vec<usize>> = Vec::new();
        for gpu in by_address {
            let near = |&other: &usize| self.ruled.gpu_to_gpu[gpu][other].kind < PathKind::Net;
            match groups.iter_mut().find(|group| group.iter().any(near)) {
                Some(group) => group.push(gpu),
                None => groups.push(vec![gpu]),
            }
        }
        groups.iter_mut().for_each(|group| group.sort_unstable());
        groups.sort_unstable();
        groups
    }

    fn expand(&self, from: DeviceId, to: DeviceId, reach: Reach) -> Path {
        let stop = match reach.via {
            Via::Wiring => to,
            Via::CpuOf(gpu) => self.ruled.cpus[gpu as usize],
            Via::Relay(gpu) => self.gpus[gpu as usize].device,
        };
        let links = self.tree(stop).links(from).chain(self.tree(to).links(stop));
        let links = links.filter(|_| reach.bandwidth > 0.0).collect();
        Path::new(self, reach.kind, reach.bandwidth, links)
    }

    fn wiring(&self, from: DeviceId, to: DeviceId) -> Reach {
        let (kind, bandwidth) = self.tree(to).reach(from);
        Reach { kind, bandwidth, via: Via::Wiring }
    }
}

pub(super) fn apply(topology: &Topology) -> Ruled {
    let gpus: Vec<DeviceId> = topology.gpus.iter().map(|gpu| gpu.device).collect();
    let nets: Vec<DeviceId> = topology.nets.iter().map(|net| net.device).collect();
    let matrix = |sources: &[DeviceId], ends: &[DeviceId]| -> Vec<Vec<Reach>> {
        let row = |&from| ends.iter().map(|&to| topology.wiring(from, to)).collect();
        sources.iter().map(row).collect()
    };
    let amd = topology
        .devices
        .first()
        .is_some_and(|first| matches!(&first.kind, DeviceKind::Cpu(model) if model.is_amd()));
    let devices = || (0..topology.devices.len()).map(DeviceId);
    let pair = devices().filter(|&id| topology.is_gpu(id)).count() <= 2;
    let cpus: Vec<DeviceId> = devices().filter(|&id| topology.is_cpu(id)).collect();
    let closest_cpu = |&gpu: &DeviceId| {
        let closest = closest(cpus.iter().map(|&cpu| topology.wiring(gpu, cpu)));
        let closest = closest.into_iter().map(|index| cpus[index]);
        closest.min_by_key(|&cpu| topology.tree(cpu).links(gpu).count()).unwrap_or(gpu)
    };
    let mut ruled = Ruled {
        cpus: gpus.iter().map(closest_cpu).collect(),
        default_p2p_level: (amd && pair).then_some(PathKind::Sys),
        readable: vec![],
        gpu_to_gpu: matrix(&gpus, &gpus),
        gpu_to_net: matrix(&gpus, &nets),
        net_to_gpu: matrix(&nets, &gpus),
    };
    ruled.rule_between_gpus(topology);
    ruled.rule_p2c(topology);
    (0..nets.len()).for_each(|net| ruled.rule_port(topology, net));
    ruled
}

impl Ruled {
    fn rule_between_gpus(&mut self, topology: &Topology) {
        let near_port = |row: &Vec<Reach>| {
            let near = row.iter().filter(|reach| reach.kind <= PathKind::Pxb);
            near.map(|reach| reach.bandwidth).fold(0.0, f64::max)
        };
        let network: Vec<f64> = self.gpu_to_net.iter().map(near_port).collect();
        for (from, source) in topology.gpus.iter().enumerate() {
            for (to, target) in topology.gpus.iter().enumerate() {
                let mut reach = self.gpu_to_gpu[from][to];
                if self.p2p(topology, from, to) != P2p::Allowed {
                    reach = self.through_cpu(topology, source.device, to, target.device);
                }
                let faster = network[from].min(network[to]) > reach.bandwidth;
                if reach.kind == PathKind::Dis || faster && topology.rules.net_inside_host {
                    reach.kind = PathKind::Net;
                }
                self.gpu_to_gpu[from][to] = reach;
            }
            // Before Ampere, reads by a port disturb other PCIe traffic of the same GPU.
            let row = &self.gpu_to_gpu[from];
            let quiet = row.len() == 1 || row.iter().any(|reach| reach.kind == PathKind::Nvl);
            self.readable.push(source.gpu.sm >= 80 || quiet);
        }
    }

    fn rule_p2c(&mut self, topology: &Topology) {
        for (gpu, entry) in topology.gpus.iter().enumerate() {
            let to_cpu = |from| topology.wiring(from, self.cpus[gpu]).kind;
            for net in closest(self.gpu_to_net[gpu].iter().copied()) {
                if joined(to_cpu(entry.device), to_cpu(topology.nets[net].device)) == PathKind::P2c
                {
                    for reach in [&mut self.gpu_to_net[gpu][net], &mut self.net_to_gpu[net][gpu]] {
                        reach.kind = reach.kind.min(PathKind::P2c);
                    }
                }
            }
        }
    }

    /// Sends through the port's owner where that is better, and through the CPU without GDR.
    fn rule_port(&mut self, topology: &Topology, net: usize) {
        let port = topology.nets[net].device;
        let mut relay = self.relay_for(topology, net);
        for (gpu, entry) in topology.gpus.iter().enumerate() {
            if let Some(owner) = relay.filter(|&owner| owner != gpu) {
                let (own, onward) = (self.gpu_to_net[gpu][net], self.gpu_to_net[owner][net]);
                let host = |device| topology.device(device).host;
                if self.gpu_to_gpu[owner][gpu].kind <= PathKind::Nvl
                    && host(entry.device) == host(port)
                    && (onward.bandwidth > own.bandwidth || own.kind >= PathKind::Phb)
                {
                    self.gpu_to_net[gpu][net] = Reach {
                        kind: PathKind::Pxn,
                        bandwidth: self.gpu_to_gpu[gpu][owner].bandwidth.min(onward.bandwidth),
                        via: Via::Relay(owner as u32),
                    };
                }
            }
            if self.gpu_to_net[gpu][net].kind < PathKind::Phb
                && !self.gdr(topology, gpu, net).receive
            {
                self.gpu_to_net[gpu][net] = self.through_cpu(topology, entry.device, gpu, port);
                self.net_to_gpu[net][gpu] = self.through_cpu(topology, port, gpu, entry.device);
                relay = self.relay_for(topology, net);
            }
        }
    }

    /// The port's owner, if other GPUs may send through it.
    fn relay_for(&self, topology: &Topology, net: usize) -> Option<usize> {
        let fit = |gpu: usize| {
            self.gpu_to_net[gpu][net].kind <= PathKind::P2c && self.gdr(topology, gpu, net).send
        };
        if !topology.rules.pxn || !topology.nets[net].port.gdr {
            return None;
        }
        let near = closest(self.net_to_gpu[net].iter().copied());
        if !near.iter().any(|&gpu| fit(gpu)) {
            return None;
        }
        let channel = |gpu| self.nets_of(topology, gpu).iter().position(|&picked| picked == net);
        let owner = near.into_iter().filter_map(|gpu| Some((channel(gpu)?, gpu))).min();
        owner.map(|(_, gpu)| gpu).filter(|&gpu| fit(gpu))
    }

    /// The ports that a GPU takes in turn, channel by channel.
    fn nets_of(&self, topology: &Topology, gpu: usize) -> Vec<usize> {
        let nets = closest(self.gpu_to_net[gpu].iter().copied());
        let Some(&first) = nets.first() else { return nets };
        let sharers = closest(self.net_to_gpu[first].iter().copied()).len().max(1);
        let mut start = topology.gpus[gpu].gpu.dev as usize % sharers;
        if nets.len().is_power_of_two() {
            start = start.reverse_bits().checked_shr(usize::BITS - nets.len().ilog2()).unwrap_or(0);
        }
        (0..nets.len().div_ceil(sharers)).map(|turn| nets[(start + turn) % nets.len()]).collect()
    }

    fn p2p(&self, topology: &Topology, from: usize, to: usize) -> P2p {
        let (source, target) = (&topology.gpus[from], &topology.gpus[to]);
        let kind = topology.wiring(source.device, target.device).kind;
        if kind > topology.rules.p2p_level.or(self.default_p2p_level).unwrap_or(PathKind::Pxb) {
            return P2p::TooFar;
        }
        let refuses = |a: &super::RankedGpu, b: &super::RankedGpu| {
            a.bus_id != b.bus_id && a.gpu.p2p_refused.contains(&b.bus_id)
        };
        let relay =
            (kind == PathKind::Nvb).then(|| topology.path(source.device, target.device).relay);
        let relay =
            relay.flatten().and_then(|id| topology.gpus.iter().find(|gpu| gpu.device == id));
        let refused = match relay {
            Some(relay) => refuses(source, relay) || refuses(relay, target),
            None => refuses(source, target),
        };
        match refused {
            false => P2p::Allowed,
            true if kind <= PathKind::Nvb => P2p::Faulty,
            true => P2p::Refused,
        }
    }

    fn gdr(&self, topology: &Topology, gpu: usize, net: usize) -> Gdr {
        let entry = &topology.gpus[gpu].gpu;
        let distance = match self.gpu_to_net[gpu][net] {
            Reach { via: Via::Relay(owner), .. } => self.gpu_to_net[owner as usize][net].kind,
            reach => reach.kind,
        };
        let receive = entry.gdr
            && entry.partition.is_none()
            && topology.nets[net].port.gdr
            && distance <= topology.rules.gdr_level.unwrap_or(PathKind::P2c);
        Gdr { send: receive && self.readable[gpu], receive }
    }

    fn through_cpu(&self, topology: &Topology, from: DeviceId, gpu: usize, to: DeviceId) -> Reach {
        let (up, down) =
            (topology.wiring(from, self.cpus[gpu]), topology.wiring(self.cpus[gpu], to));
        Reach {
            kind: joined(up.kind, down.kind),
            bandwidth: up.bandwidth.min(down.bandwidth),
            via: Via::CpuOf(gpu as u32),
        }
    }
}

/// The kind of two legs that meet at a CPU.
fn joined(a: PathKind, b: PathKind) -> PathKind {
    match (a.min(b), a.max(b)) {
        (PathKind::C2c, PathKind::Phb) => PathKind::P2c,
        (_, worse) => worse,
    }
}

/// The indexes of the paths with the most bandwidth and, among those, the best kind.
fn closest(paths: impl Iterator<Item = Reach>) -> Vec<usize> {
    let (mut best, mut found) = ((0.0, PathKind::Dis), Vec::new());
    for (index, reach) in paths.enumerate().filter(|(_, reach)| reach.kind != PathKind::Dis) {
        if (-reach.bandwidth, reach.kind) < best {
            best = (-reach.bandwidth, reach.kind);
            found.clear();
        }
        if (-reach.bandwidth, reach.kind) == best {
            found.push(index);
        }
    }
    found
}
