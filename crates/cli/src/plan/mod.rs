//! `ferrule plan`: the channels for a machine, what limits them, and what calls would take.

mod predict;
mod text;

use std::time::Instant;

use anyhow::{Context, anyhow};
use ferrule_base::Collective;
use ferrule_graph::plan::{self, Bound, Channels, HostPlan, Options, Pattern, PlanError};
use ferrule_topo::{Path, Topology};
use serde_json::{Value, json};

use crate::topo::{
    output::Output,
    source::{Source, Study},
};
use predict::Prediction;

/// Plan rings and trees for a machine, and predict the time of a collective by size
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  ferrule plan dgx-h100 --nodes 128\n  \
                        ferrule plan topo.xml --gpus 0-3 --fail-link 0-1 --svg rings.svg")]
pub(crate) struct Args {
    #[command(flatten)]
    source: Source,
    /// The number of such machines in the job
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    nodes: u32,
    /// The collective to predict
    #[arg(long, value_name = "NAME", default_value = "AllReduce", value_parser = collective)]
    collective: Collective,
    #[command(flatten)]
    output: Output,
    /// Print the channels as a graph file, for NCCL_GRAPH_FILE
    #[arg(long, conflicts_with = "json")]
    xml: bool,
}

fn collective(name: &str) -> Result<Collective, String> {
    let names = Collective::ALL.map(Collective::name).join(", ");
    Collective::from_name(&name.replace(['_', '-'], "")).ok_or(format!("use one of {names}"))
}

/// All that is reported.
struct Outcome {
    hosts: u32,
    collective: Collective,
    plan: HostPlan,
    bound: Bound,
    search_ms: f64,
    /// GB/s of the rings once joined: what the slowest node allows.
    job_bandwidth: f64,
    predictions: Vec<Prediction>,
    /// GB/s of the rings without the faults, if any were asked for.
    healthy_bandwidth: Option<f64>,
    changes: Vec<Change>,
}

/// A path that the faults made different.
struct Change {
    from: String,
    to: String,
    before: Path,
    after: Path,
}

pub(crate) fn run(mut args: Args) -> anyhow::Result<()> {
    args.output.check(&mut args.source, args.xml)?;
    let study = args.source.study()?;
    let outcome = outcome(&study, args.nodes, args.collective)?;
    args.output.emit(&study, Some(&outcome.plan), |out| match () {
        () if args.xml => write!(out, "{}", outcome.plan.to_graph_xml(&study.topology)),
        () if args.output.json => writeln!(out, "{}", json(&study, &outcome)),
        () => write!(out, "{}", text::report(&study, &outcome)),
    })
}

fn outcome(study: &Study, hosts: u32, collective: Collective) -> anyhow::Result<Outcome> {
    let (topology, options) = (&study.topology, Options::for_hosts(hosts as usize));
    let start = Instant::now();
    let mut plan = plan::plan(topology, &options).map_err(|error| explain(study, error))?;
    let search_ms = start.elapsed().as_secs_f64() * 1e3;
    if let Some(file) = &study.settings.graph_file {
        plan = plan
            .with_graph_xml(topology, file, &read_graph_file(file)?)
            .context("NCCL_GRAPH_FILE")?;
    }
    plan::validate(topology, &plan)?;

    let job = predict::job(topology, &plan, hosts)?;
    let healthy =
        study.healthy.as_ref().map(|healthy| plan::plan(healthy, &options)).transpose()?;
    Ok(Outcome {
        hosts,
        collective,
        bound: plan::bound(topology, &options)?,
        search_ms,
        job_bandwidth: job.rings.bandwidth(),
        predictions: predict::by_size(&job, &study.settings, collective),
        healthy_bandwidth: healthy.map(|healthy| healthy.nodes[0].rings.bandwidth()),
        changes: study
            .healthy
            .as_ref()
            .map_or(vec![], |healthy| changes(healthy, topology, hosts > 1)),
        plan,
    })
}

fn read_graph_file(file: &str) -> anyhow::Result<Vec<u8>> {
    use std::io::Read;
    let (mut bytes, most) = (Vec::new(), ferrule_topo::MAX_FILE_BYTES as u64 + 1);
    let read = std::fs::File::open(file).and_then(|file| file.take(most).read_to_end(&mut bytes));
    read.with_context(|| format!("NCCL_GRAPH_FILE: cannot read {file}"))?;
    Ok(bytes)
}

fn explain(study: &Study, error: PlanError) -> anyhow::Error {
    let title = crate::topo::printable(&study.title);
    match error {
        PlanError::NoGpu => anyhow!(
            "{title}: there is no GPU to plan for ({}); give a topology file, or try `ferrule plan dgx1`",
            study.machine.notes.first().map_or("none is listed", String::as_str)
        ),
        error => anyhow!("{title}: {error}"),
    }
}

fn changes(healthy: &Topology, damaged: &Topology, networked: bool) -> Vec<Change> {
    let gpu = |index: usize| format!("GPU {}", damaged.gpus()[index].rank);
    let mut changes = Vec::new();
    let mut compare = |from, to, before: Path, after: Path| {
        if (before.kind, before.bandwidth) != (after.kind, after.bandwidth) {
            changes.push(Change { from, to, before, after });
        }
    };
    for a in 0..damaged.gpus().len() {
        for b in 0..damaged.gpus().len() {
            compare(gpu(a), gpu(b), healthy.gpu_to_gpu(a, b), damaged.gpu_to_gpu(a, b));
        }
        for (net, now) in damaged.nets().iter().enumerate().filter(|_| networked) {
            let name = |topology: &Topology, net: &ferrule_topo::NetPort| {
                (topology.device(net.device).host, net.port.dev)
            };
            if let Some(old) =
                healthy.nets().iter().position(|old| name(healthy, old) == name(damaged, now))
            {
                let port = format!("NET {}", now.port.dev);
                compare(gpu(a), port, healthy.gpu_to_net(a, old), damaged.gpu_to_net(a, net));
            }
        }
    }
    changes
}

fn json(Study { topology, machine, .. }: &Study, outcome: &Outcome) -> Value {
    // Sums of thirds and sevenths should read 100, not 99.99999999999999.
    let tidy = |sum: f64| (sum * 1e9).round() / 1e9;
    let channels = |channels: &Channels, pattern| -> Value {
        let channel = |channel: &plan::NodeChannel| {
            let kinds = channel.hops(topology, pattern).into_iter().map(|hop| hop.path.kind.name());
            json!({
                "order": channel.order,
                "bandwidth": channels.width,
                "nets": channel.ports.map(|ports| [ports.entry, ports.exit]),
                "paths": Value::from_iter(kinds),
            })
        };
        channels.list.iter().map(channel).collect()
    };
    let path = |path: &Path| json!({"kind": path.kind.name(), "bandwidth": path.bandwidth});
    let node = &outcome.plan.nodes[0];
    json!({
        "nodes": outcome.hosts,
        "rings": channels(&node.rings, Pattern::Ring),
        "ring_bandwidth": tidy(node.rings.bandwidth()),
        "trees": channels(&node.trees, Pattern::Tree),
        "tree_bandwidth": tidy(node.trees.bandwidth()),
        "collnet": channels(&node.collnet, Pattern::CollNet),
        "collnet_bandwidth": tidy(node.collnet.bandwidth()),
        "bound": tidy(outcome.bound.bandwidth),
        "bound_links": Value::from_iter(outcome.bound.links.iter().map(|&id| topology.link(id)).map(|link| json!({
            "from": topology.device(link.from).label,
            "to": topology.device(link.to).label,
            "kind": link.kind.to_string(),
            "bandwidth": link.bandwidth,
        }))),
        "search_ms": outcome.search_ms,
        "groups": Value::from_iter(topology.groups().iter().map(|group| {
            Value::from_iter(group.iter().map(|&gpu| topology.gpus()[gpu].rank))
        })),
        "job_ring_bandwidth": tidy(outcome.job_bandwidth),
        "healthy_ring_bandwidth": outcome.healthy_bandwidth.map(tidy),
        "changed_paths": Value::from_iter(outcome.changes.iter().map(|change| json!({
            "from": change.from,
            "to": change.to,
            "before": path(&change.before),
            "after": path(&change.after),
        }))),
        "collective": outcome.collective.name(),
        "predictions": Value::from_iter(outcome.predictions.iter().map(|row| json!({
            "bytes": row.bytes,
            "algorithm": row.choice.algorithm.name(),
            "protocol": row.choice.protocol.name(),
            "channels": row.choice.channels,
            "time_us": row.choice.microseconds,
            "bus_bandwidth": row.bus_bandwidth,
        }))),
        "notes": machine.notes,
    })
}
