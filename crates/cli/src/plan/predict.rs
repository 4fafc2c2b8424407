//! What the cost model would choose for a job of equal hosts.

use anyhow::ensure;
use ferrule_base::{Collective, DataType, OpKind, Rank, Signature, settings::Settings};
use ferrule_graph::{
    Choice, CostModel,
    plan::{HostPlan, Job, join},
};
use ferrule_topo::Topology;

/// The most ranks that are laid out for a prediction.
const MOST_RANKS: u64 = 1 << 20;

pub(super) struct Prediction {
    /// The size as nccl-tests count it: the larger of a rank's two buffers.
    pub(super) bytes: u64,
    pub(super) choice: Choice,
    pub(super) bus_bandwidth: f64,
}

pub(super) fn job(topology: &Topology, plan: &HostPlan, hosts: u32) -> anyhow::Result<Job> {
    let gpus = topology.gpus().len();
    let total = gpus as u64 * u64::from(hosts);
    ensure!(total <= MOST_RANKS, "--nodes {hosts} makes {total} ranks; the limit is {MOST_RANKS}");
    // A file's ranks may have gaps; a job's have none.
    let mut plan = plan.clone();
    for node in &mut plan.nodes {
        let channels = [&mut node.rings, &mut node.trees, &mut node.collnet];
        for rank in channels
            .into_iter()
            .flat_map(|set| &mut set.list)
            .flat_map(|channel| &mut channel.order)
        {
            *rank = topology.gpu_of_rank(*rank).unwrap_or(gpus) as u32;
        }
    }
    let ranks: Vec<Rank> = (0..total as u32).map(Rank).collect();
    Ok(join(&ranks.chunks(gpus).map(|ranks| (&plan, ranks)).collect::<Vec<_>>())?)
}

/// Calls on float32 from 1 KiB to 16 GiB, each eight times the last.
pub(super) fn by_size(job: &Job, settings: &Settings, collective: Collective) -> Vec<Prediction> {
    let mut machine = job.machine();
    machine.allowed = settings.allowed();
    let (ranks, model) = (u64::from(machine.ranks), CostModel::new(machine));
    let blocks =
        if collective.input_is_per_rank() || collective.output_is_per_rank() { ranks } else { 1 };
    let others = (ranks - 1) as f64 / ranks as f64;
    let bus_factor = match collective {
        Collective::AllReduce => 2.0 * others,
        _ if blocks > 1 => others,
        _ => 1.0,
    };
    let predict = |size: u64| {
        let each = size / blocks / 4 * 4;
        let sum = Some((DataType::Float32, OpKind::Sum));
        let choice =
            (each > 0).then(|| model.choose(&Signature::new(collective, each, Rank(0), sum)))?;
        let bytes = each * blocks;
        let bus_bandwidth = bytes as f64 * bus_factor / f64::from(choice.microseconds) / 1e3;
        Some(Prediction { bytes, choice, bus_bandwidth })
    };
    (10..=34).step_by(3).map(|shift| 1 << shift).filter_map(predict).collect()
}
