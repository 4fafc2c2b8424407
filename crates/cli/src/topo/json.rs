//! The machine as JSON. The matrices grow with the square of the devices, so they are streamed.

use std::io::{self, Write};

use ferrule_topo::{DeviceKind, P2p, Path};
use serde::{Serialize, Serializer};

use super::source::Study;

#[derive(Serialize)]
struct Report<'a> {
    name: Option<&'a str>,
    devices: Vec<Device<'a>>,
    links: Vec<Link>,
    gpus: Vec<Gpu>,
    nets: Vec<Net<'a>>,
    gpu_to_gpu: Matrix<'a>,
    gpu_to_net: Matrix<'a>,
    net_to_gpu: Matrix<'a>,
    notes: &'a [String],
}

#[derive(Serialize)]
struct Device<'a> {
    kind: &'static str,
    label: &'a str,
    busid: Option<String>,
    /// An index into `devices`, as a link's ends are.
    parent: Option<usize>,
}

#[derive(Serialize)]
struct Link {
    source: usize,
    target: usize,
    kind: String,
    bandwidth: f64,
}

#[derive(Serialize)]
struct Gpu {
    rank: u32,
    busid: String,
    dev: u32,
    sm: u32,
}

#[derive(Serialize)]
struct Net<'a> {
    dev: u32,
    name: &'a str,
    bandwidth: f64,
    gdr: bool,
}

#[derive(Serialize)]
struct Cell {
    kind: &'static str,
    bandwidth: f64,
    latency_us: f64,
    hops: usize,
    /// Whether data goes straight to or from GPU memory, by P2P or GPUDirect RDMA.
    direct: bool,
}

/// The numbers of rows and columns, and each cell's path and whether it is direct.
struct Matrix<'a>(usize, usize, &'a dyn Fn(usize, usize) -> (Path, bool));

impl Serialize for Matrix<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self(rows, columns, path) = *self;
        let cell = |(path, direct): (Path, bool)| Cell {
            kind: path.kind.name(),
            bandwidth: path.bandwidth,
            latency_us: path.latency,
            hops: path.hops(),
            direct,
        };
        let row = |row| Vec::from_iter((0..columns).map(|column| cell(path(row, column))));
        serializer.collect_seq((0..rows).map(row))
    }
}

pub(super) fn write(
    Study { machine, topology, .. }: &Study,
    out: &mut dyn Write,
) -> io::Result<()> {
    let (gpus, nets) = (topology.gpus(), topology.nets());
    let report = Report {
        name: machine.name.as_deref(),
        devices: Vec::from_iter(topology.devices().iter().map(|device| Device {
            kind: match device.kind {
                DeviceKind::Cpu(_) => "cpu",
                DeviceKind::Switch => "switch",
                DeviceKind::Gpu { .. } => "gpu",
                DeviceKind::Nic => "nic",
                DeviceKind::Port => "port",
                DeviceKind::NvSwitch => "nvswitch",
                _ => "junction",
            },
            label: &device.label,
            busid: device.bus_id.map(|bus_id| bus_id.to_string()),
            parent: device.parent.map(|parent| parent.0),
        })),
        links: Vec::from_iter(topology.links().iter().map(|link| Link {
            source: link.from.0,
            target: link.to.0,
            kind: link.kind.to_string(),
            bandwidth: link.bandwidth,
        })),
        gpus: Vec::from_iter(gpus.iter().map(|entry| Gpu {
            rank: entry.rank,
            busid: entry.bus_id.to_string(),
            dev: entry.gpu.dev,
            sm: entry.gpu.sm,
        })),
        nets: Vec::from_iter(nets.iter().map(|net| Net {
            dev: net.port.dev,
            name: &net.port.name,
            bandwidth: net.port.bandwidth(),
            gdr: net.port.gdr,
        })),
        gpu_to_gpu: Matrix(gpus.len(), gpus.len(), &|a, b| {
            (topology.gpu_to_gpu(a, b), topology.p2p(a, b) == P2p::Allowed)
        }),
        gpu_to_net: Matrix(gpus.len(), nets.len(), &|gpu, net| {
            (topology.gpu_to_net(gpu, net), topology.gdr(gpu, net).send)
        }),
        net_to_gpu: Matrix(nets.len(), gpus.len(), &|net, gpu| {
            (topology.net_to_gpu(net, gpu), topology.gdr(gpu, net).receive)
        }),
        notes: &machine.notes,
    };
    serde_json::to_writer(&mut *out, &report)?;
    writeln!(out)
}
