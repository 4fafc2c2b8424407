//! `ferrule topo`: what is in a machine, and the paths between its devices.

pub(crate) mod dot;
pub(crate) mod output;
pub(crate) mod source;
pub(crate) mod svg;
mod text;

use ferrule_topo::{Machine, P2p, Path, Topology};
use serde_json::{Value, json};

use output::Output;
use source::Source;

/// Show a machine's PCI tree, NVLinks and the paths between GPUs and network ports
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  ferrule topo\n  nvidia-smi topo -m | ferrule topo -\n  \
                        ferrule topo dgx1 --fail-link 0-1 --svg dgx1.svg")]
pub(crate) struct Args {
    #[command(flatten)]
    source: Source,
    #[command(flatten)]
    output: Output,
    /// Print the machine as NCCL's topology XML
    #[arg(long, conflicts_with = "json")]
    xml: bool,
}

pub(crate) fn run(mut args: Args) -> anyhow::Result<()> {
    args.output.check(&mut args.source, args.xml)?;
    let study = args.source.study()?;
    let report = || match () {
        () if args.xml => study.machine.to_xml(),
        () if args.output.json => format!("{}\n", json(&study.machine, &study.topology)),
        () => text::report(&study),
    };
    if args.xml {
        study.machine.notes.iter().for_each(|note| eprintln!("ferrule: {}", printable(note)));
    }
    args.output.emit(&study, None, report)
}

fn json(machine: &Machine, topology: &Topology) -> Value {
    let (gpus, nets) = (topology.gpus().len(), topology.nets().len());
    let path = |path: Path| {
        json!({
            "kind": path.kind.name(),
            "bandwidth": path.bandwidth,
            "latency_us": path.latency,
            "hops": path.hops(),
        })
    };
    let matrix = |rows: usize, columns: usize, cell: &dyn Fn(usize, usize) -> Value| -> Value {
        (0..rows)
            .map(|row| Value::from_iter((0..columns).map(|column| cell(row, column))))
            .collect()
    };
    let with = |mut cell: Value, key: &str, flag: bool| {
        cell[key] = flag.into();
        cell
    };
    json!({
        "name": machine.name,
        "gpus": Value::from_iter(topology.gpus().iter().map(|gpu| json!({
            "rank": gpu.rank,
            "busid": gpu.bus_id.to_string(),
            "dev": gpu.gpu.dev,
            "sm": gpu.gpu.sm,
        }))),
        "nets": Value::from_iter(topology.nets().iter().map(|net| json!({
            "dev": net.port.dev,
            "name": net.port.name,
            "bandwidth": net.port.bandwidth(),
            "gdr": net.port.gdr,
        }))),
        "gpu_to_gpu": matrix(gpus, gpus, &|a, b| {
            with(path(topology.gpu_to_gpu(a, b)), "p2p", topology.p2p(a, b) == P2p::Allowed)
        }),
        "gpu_to_net": matrix(gpus, nets, &|gpu, net| {
            with(path(topology.gpu_to_net(gpu, net)), "gdr", topology.gdr(gpu, net).send)
        }),
        "net_to_gpu": matrix(nets, gpus, &|net, gpu| {
            with(path(topology.net_to_gpu(net, gpu)), "gdr", topology.gdr(gpu, net).receive)
        }),
        "notes": machine.notes,
    })
}

/// GB/s with no more digits than mean something.
pub(crate) fn rate(bandwidth: f64) -> String {
    let places = if bandwidth < 1.0 { 3 } else { 2 };
    format!("{bandwidth:.places$}").trim_end_matches('0').trim_end_matches('.').into()
}

/// Text from a file, made unable to steer a terminal.
pub(crate) fn printable(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { char::REPLACEMENT_CHARACTER } else { c }).collect()
}

/// `1 GPU`, `2 GPUs`.
pub(crate) fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
