//! Where a communicator's GPUs are, and the channels through them.
//!
//! Each host's lowest rank probes and plans that host. The ranks then meet a second time to trade
//! those plans, so that all join the same ones into the same rings and trees.

use super::Terms;
use super::round::Round;
use crate::cuda::{Atlas, Wiring};
use crate::{Error, Result};
use ferrule_base::settings::Settings;
use ferrule_base::{Channel, ErrorKind, Rank, info, warn};
use ferrule_graph::plan::{HostPlan, Job, Options, Pattern, PlanCache, join};
use ferrule_graph::{self as graph, Layout};
use ferrule_topo::{BusId, Machine, P2p, PathKind, Port, Probe, Rules, Topology};
use ferrule_transport::process::{PerProcess, lock};
use serde::{Deserialize, Serialize};
use std::fmt::Display;
use std::io::Read;
use std::sync::Mutex;

/// What this process has probed, by the ports that it was given, and what it has planned.
static KNOWN: PerProcess<Mutex<Known>> = PerProcess::new();

type Ports = Vec<(Port, Option<BusId>)>;

#[derive(Default)]
struct Known {
    machines: Vec<(Ports, Machine)>,
    plans: PlanCache,
}

/// What a host's lowest rank tells all ranks.
#[derive(Serialize, Deserialize)]
struct Report {
    plan: Vec<u8>,
    /// For each pair of the host's ranks, whether they may use P2P.
    p2p: Vec<Vec<bool>>,
    all_nvlink: bool,
    wiring: Wiring,
}

type Card = Option<ferrule_transport::Result<Report>>;

/// A rank that waits for the other hosts' plans.
pub(super) struct Surveying(Round<Card>);

/// The plan of all hosts, the same on every rank.
pub(crate) struct Survey {
    job: Job,
    reports: Vec<Report>,
    /// Each rank's host, and its place among that host's ranks.
    seats: Vec<(usize, usize)>,
}

impl Surveying {
    pub(super) fn new(terms: &Terms, settings: &Settings) -> Result<Self> {
        let neighbours = &terms.ranks_by_host()[terms.hosts[terms.rank.index()] as usize];
        let card: Card = (neighbours[0] == terms.rank).then(|| {
            let place = terms.fabric.mailbox.describe(terms.rank);
            report(terms, neighbours, settings).map_err(|error| {
                ferrule_transport::Error::new(error.kind(), format_args!("on {place}: {error}"))
            })
        });
        Round::new(terms, "plans", &card, settings).map(Self)
    }

    pub(super) fn awaited(&self) -> String {
        self.0.awaited()
    }

    pub(super) fn poll(&self, terms: &Terms) -> Result<Option<Survey>> {
        let Some(mut roster) = self.0.poll()? else { return Ok(None) };
        let hosts = terms.ranks_by_host();
        let mut seats = vec![(0, 0); roster.len()];
        let (mut reports, mut plans) = (Vec::new(), Vec::new());
        for (host, ranks) in hosts.iter().enumerate() {
            let card = roster[ranks[0].index()].take();
            let report =
                card.ok_or_else(|| Error::new(ErrorKind::Internal, "a host sent no plan"))??;
            plans.push(HostPlan::from_bytes(&report.plan).map_err(Error::usage)?);
            reports.push(report);
            ranks.iter().enumerate().for_each(|(seat, rank)| seats[rank.index()] = (host, seat));
        }
        let parts: Vec<_> =
            plans.iter().zip(&hosts).map(|(plan, ranks)| (plan, &ranks[..])).collect();
        let survey = Survey { job: join(&parts).map_err(Error::usage)?, reports, seats };
        terms.log_channels(&survey.layout(), survey.job.rings.orders.len() as u32);
        Ok(Some(survey))
    }
}

impl Survey {
    /// The planned rings and trees.
    pub(crate) fn layout(&self) -> Layout {
        self.job.layout()
    }

    /// The cost model's machine, with the planned bandwidths.
    pub(crate) fn machine(&self) -> graph::Machine {
        self.job.machine()
    }

    /// Whether the two talk over the network: on different hosts, or where that is faster.
    pub(crate) fn uses_network(&self, a: Rank, b: Rank) -> bool {
        self.job.nodes[a.index()] != self.job.nodes[b.index()]
    }

    /// Whether the path between the two, and the driver, allow P2P both ways.
    pub(crate) fn p2p_allowed(&self, a: Rank, b: Rank) -> bool {
        let ((host, from), (_, to)) = (self.seats[a.index()], self.seats[b.index()]);
        !self.uses_network(a, b)
            && self.reports[host].p2p[from][to]
            && self.reports[host].p2p[to][from]
    }

    /// For each CollNet channel, the port of `rank`'s node. Where a node has none planned, the
    /// channels are the trees', as in the layout.
    pub(super) fn collnet_devices(&self, rank: Rank) -> Vec<usize> {
        let (pattern, channels) = match self.job.collnet.orders.len() {
            0 => (Pattern::Tree, self.job.trees.orders.len()),
            planned => (Pattern::CollNet, planned),
        };
        let port = |channel| self.job.ports(pattern, Channel(channel), rank);
        (0..channels as u32).map(|it| port(it).map_or(0, |ports| ports.entry as usize)).collect()
    }

    /// Whether NVLink joins every two GPUs of each host.
    pub(crate) fn all_nvlink(&self) -> bool {
        self.reports.iter().all(|report| report.all_nvlink)
    }

    /// What a GPU rank routes its connections by.
    pub(crate) fn atlas(&self, terms: &Terms) -> Atlas {
        let wirings = self.reports.iter().map(|report| report.wiring.clone());
        Atlas::new(&self.job, wirings.zip(terms.ranks_by_host()).collect())
    }
}

/// Probes and plans the host of `ranks`.
fn report(terms: &Terms, ranks: &[Rank], settings: &Settings) -> Result<Report> {
    let bus_id = |rank: &Rank| {
        terms.bus_ids[rank.index()].parse().map_err(|cause| setting_error("a GPU's bus id", cause))
    };
    let bus_ids = ranks.iter().map(bus_id).collect::<Result<Vec<BusId>>>()?;
    let mut machine = describe_host(terms, settings)?;
    machine.assign_ranks(&bus_ids);
    machine.notes.iter().for_each(|note| info!(Init, "Topology: {note}"));
    dump(terms, "NCCL_TOPO_DUMP_FILE", &settings.topology_dump_file, || machine.to_xml());

    let topology = Topology::new(&machine, &rules(terms, settings));
    let mut options = Options::for_hosts(terms.host_count() as usize);
    options.cross_nic = settings.cross_nic;
    let mut plan = lock(KNOWN.get()).plans.plan(&topology, &options).map_err(Error::usage)?;
    if let Some(path) = &settings.graph_file {
        // One byte past the limit is enough for the reader to refuse it.
        let (mut bytes, limit) = (Vec::new(), ferrule_topo::MAX_FILE_BYTES as u64 + 1);
        let read =
            std::fs::File::open(path).and_then(|file| file.take(limit).read_to_end(&mut bytes));
        read.map_err(|cause| {
            setting_error("NCCL_GRAPH_FILE", format_args!("cannot read {path}: {cause}"))
        })?;
        let given = plan.with_graph_xml(&topology, path, &bytes);
        plan = given.map_err(|cause| setting_error("NCCL_GRAPH_FILE", cause))?.into();
    }
    dump(terms, "NCCL_GRAPH_DUMP_FILE", &settings.graph_dump_file, || plan.to_graph_xml(&topology));

    let (mut p2p, mut all_nvlink) = (vec![Vec::new(); ranks.len()], true);
    for (from, to) in (0..ranks.len()).flat_map(|from| (0..ranks.len()).map(move |to| (from, to))) {
        let (verdict, path) = (topology.p2p(from, to), topology.gpu_to_gpu(from, to));
        if verdict == P2p::Faulty {
            return Err(Error::new(
                ErrorKind::Cuda,
                format_args!(
                    "NVLink joins GPUs {} and {}, but the driver refuses P2P between them, which points to \
                 a hardware fault; NCCL_P2P_DISABLE=1 works round it",
                    bus_ids[from], bus_ids[to]
                ),
            ));
        }
        p2p[from].push(verdict == P2p::Allowed);
        all_nvlink &= path.kind <= PathKind::Nvl;
    }
    Ok(Report { plan: plan.to_bytes(), p2p, all_nvlink, wiring: Wiring::new(&machine, &topology) })
}

/// Host ranks need no plan, but their user may still ask what the machine looks like.
pub(super) fn dump_host(terms: &Terms, settings: &Settings) -> Result<()> {
    if terms.rank == Rank(0) && settings.topology_dump_file.is_some() {
        let machine = describe_host(terms, settings)?;
        dump(terms, "NCCL_TOPO_DUMP_FILE", &settings.topology_dump_file, || machine.to_xml());
    }
    Ok(())
}

/// What probing finds, under `NCCL_TOPO_FILE`.
fn describe_host(terms: &Terms, settings: &Settings) -> Result<Machine> {
    let devices = if terms.host_count() > 1 { terms.fabric.network.get()?.devices() } else { &[] };
    let ports: Ports = (0..)
        .zip(devices)
        .map(|(dev, device)| {
            let speed = settings.net_speed.map(|speed| speed.try_into().unwrap_or(u32::MAX));
            let mut port = Port::new(dev, &device.name, speed.unwrap_or(device.speed_mbps));
            port.collnet = terms.collnet_threshold.is_some();
            (port.gdr, port.guid, port.number) =
                (device.gpu_memory, Some(device.guid), device.port);
            port.latency = device.latency_us.into();
            (port, device.pci_path.as_deref().and_then(Probe::bus_id_of))
        })
        .collect();

    let machines = &mut lock(KNOWN.get()).machines;
    let known = machines.iter().position(|(seen, _)| *seen == ports).unwrap_or_else(|| {
        machines.push((ports.clone(), Probe::new().ports(ports).run()));
        machines.len() - 1
    });
    let probed = &machines[known].1;
    let Some(path) = &settings.topology_file else { return Ok(probed.clone()) };
    Ok(probed
        .overlaid(&Machine::read(path).map_err(|cause| setting_error("NCCL_TOPO_FILE", cause))?))
}

fn rules(terms: &Terms, settings: &Settings) -> Rules {
    let level = |text: &Option<String>| PathKind::from_level(text.as_deref()?).ok();
    let mut rules = Rules::default();
    rules.p2p_level =
        if terms.fabric.direct_reads { level(&settings.p2p_level) } else { Some(PathKind::Loc) };
    rules.gdr_level = level(&settings.gdr_level);
    // No P2P connection relays through a third GPU, so no plan may count on one.
    (rules.pxn, rules.nvb) = (!settings.pxn_disable, false);
    rules
}

/// Writes a file from rank 0. A job is not stopped for want of a dump.
fn dump(terms: &Terms, setting: &str, path: &Option<String>, text: impl FnOnce() -> String) {
    if let Some(path) = path.as_ref().filter(|_| terms.rank == Rank(0))
        && let Err(cause) = std::fs::write(path, text())
    {
        warn!("{setting}: cannot write {path}: {cause}");
    }
}

fn setting_error(source: &str, cause: impl Display) -> Error {
    Error::usage(format_args!("{source}: {cause}"))
}
