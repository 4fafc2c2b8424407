//! How near a call came to the least time that the hardware allows it.

use super::Session;
use super::case::{self, Case};
use super::wire::Order;
use anyhow::Result;
use ferrule_base::Collective::*;
use serde::Serialize;
use std::fmt;

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
enum Limit {
    Network,
    GpuLinks,
    Memory,
}

#[derive(Serialize)]
pub(super) struct Share {
    pub collective: &'static str,
    size: usize,
    limit: Limit,
    /// The bus bandwidth at the bound, in GB/s.
    busbw: f64,
    share: f64,
}

/// The share that `case` reached by taking `seconds`. `None` where nothing bounds it.
pub(super) fn share(session: &mut Session, case: Case, seconds: f64) -> Result<Option<Share>> {
    let (ranks, hosts) = (session.ranks.len() as u32, session.hosts());
    let size = case.size(ranks);
    let bus_gigabytes = size as f64 * case.bus_factor(ranks) / 1e9;
    let (limit, least) = if hosts.len() > 1 {
        let time = |host: &Vec<u32>| {
            let megabits = session.joined[host[0] as usize].network_megabits;
            crossing(case, host, hosts.len(), ranks) * size as f64 * 8.0 / (megabits as f64 * 1e6)
        };
        (Limit::Network, hosts.iter().map(time).fold(0.0, f64::max))
    } else if let Some(rings) = session.joined[0].ring_bandwidth {
        if rings >= ferrule_topo::Path::UNLIMITED {
            // The ranks share one GPU.
            return Ok(None);
        }
        (Limit::GpuLinks, bus_gigabytes / rings)
    } else {
        // Reading its input and writing its output is as much work as copying half of the two.
        let blocks =
            |rank| (case.input_blocks(rank, ranks) + case.output_blocks(rank, ranks)) as usize;
        let times: Vec<f64> =
            session.crew.ask(|rank| Order::Copy(blocks(rank) * case.block_bytes() / 2))?;
        (Limit::Memory, times.iter().sum::<f64>() / f64::from(ranks))
    };
    let (collective, busbw) = (case::collective_name(case.collective), bus_gigabytes / least);
    Ok((ranks > 1 && busbw.is_normal()).then(|| Share {
        collective,
        size,
        limit,
        busbw,
        share: least / seconds,
    }))
}

/// How many times the call's size must enter or leave a host that has the ranks `here`.
fn crossing(case: Case, here: &[u32], hosts: usize, ranks: u32) -> f64 {
    let (local, has_root) = (here.len() as f64, here.contains(&case.root));
    let own = local / f64::from(ranks);
    match case.collective {
        AllReduce => 2.0 * (hosts - 1) as f64 / hosts as f64,
        AllGather | ReduceScatter => 1.0 - own,
        AllToAll => local * (1.0 - own),
        Gather | Scatter if has_root => 1.0 - own,
        Gather | Scatter => own,
        Broadcast | Reduce => 1.0,
        SendRecv => {
            here.iter().filter(|&rank| !here.contains(&((rank + 1) % ranks))).count() as f64
        }
        other => unreachable!("{other} is not handled here"),
    }
}

impl fmt::Display for Share {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { collective, size, limit, busbw, share } = self;
        let cause = match limit {
            Limit::Network => "the NICs' stated speed",
            Limit::GpuLinks => "the planned rings",
            Limit::Memory => "a plain copy",
        };
        let (percent, size) = (share * 100.0, super::output::size(*size));
        write!(f, "{percent:.0}% for {collective} at {size}, of {busbw:.3} GB/s busbw from {cause}")
    }
}
