//! Under a launcher: bringing every host's findings to rank 0, and comparing the hosts.

use super::Args;
use super::report::{Area, Finding, Host, Report, some_of};
use super::settings::AGREED;
use super::system::System;
use crate::topo::counted;
use anyhow::Result;
use ferrule::{Communicator, Config, Launch, Operation};
use std::collections::{BTreeMap, BTreeSet};

/// The fact that names the network back end.
pub(super) const NETWORK: &str = "network";

/// The report, or `None` on a rank that leaves it to rank 0.
pub(super) fn gather(
    system: &System,
    args: &Args,
    examine: impl FnOnce() -> Host,
) -> Result<Option<Report>> {
    if Launch::detect()?.is_none_or(|launch| launch.size == 1) {
        return Ok(Some(Report::new(vec![examine()], Vec::new())));
    }
    // Over TCP, and with no setting that we may be about to find fault with.
    let mut config =
        Config::host().setting("NCCL_NET", "Socket").setting("NCCL_NET_PLUGIN", "none");
    config = AGREED.iter().fold(config, |config, name| config.setting(name, ""));
    // Each of another host's three workers may take its time.
    let config = config.setting("NCCL_TIMEOUT", &(4 * u64::from(args.timeout)).to_string());
    let (mut own, mut examine) = (None, Some(examine));
    let gathered = Communicator::from_env_with(&config).and_then(|communicator| {
        // The first rank on each host speaks for it.
        let name = system.variables.get("NCCL_HOSTID").map_or(system.host_name(), String::from);
        let names = exchange(&communicator, name.as_bytes())?;
        let speaker = names.iter().position(|other| other == name.as_bytes());
        own = examine.take_if(|_| speaker == Some(communicator.rank() as usize)).map(|it| it());
        own.iter_mut().for_each(|host| host.name.clone_from(&name));
        let all = exchange(&communicator, &serde_json::to_vec(&own).expect("it is plain data"))?;
        Ok((communicator.rank() == 0).then_some(all))
    });
    match gathered {
        Ok(None) => Ok(None),
        Ok(Some(all)) => {
            let hosts = all.iter().map(|bytes| serde_json::from_slice::<Option<Host>>(bytes));
            let hosts = hosts.filter_map(Result::transpose).collect::<Result<Vec<_>, _>>()?;
            let differences = compare(&hosts);
            Ok(Some(Report::new(hosts, differences)))
        }
        Err(error) => {
            let mut host = own.or_else(|| examine.map(|it| it())).unwrap_or_default();
            host.on(Area::Hosts).error(
                format!("{} could not compare itself with the other hosts: {error}", system.host_name()),
                "see that every rank starts, that NCCL_SOCKET_IFNAME picks a network that the hosts \
                 share, and that no firewall is between them (FERRULE_PORT_RANGE)",
            );
            Ok(Some(Report::new(vec![host], Vec::new())))
        }
    }
}

/// Every rank's bytes.
fn exchange(communicator: &Communicator, own: &[u8]) -> ferrule::Result<Vec<Vec<u8>>> {
    let mut lengths = vec![0; communicator.size() as usize];
    communicator.run(Operation::all_gather(&[own.len() as u64], &mut lengths))?;
    let room = lengths.iter().copied().max().unwrap_or(0).max(1) as usize;
    let (mut padded, mut all) = (own.to_vec(), vec![0; room * lengths.len()]);
    padded.resize(room, 0);
    communicator.run(Operation::all_gather(&padded, &mut all))?;
    Ok(all.chunks(room).zip(lengths).map(|(bytes, len)| bytes[..len as usize].into()).collect())
}

fn compare(hosts: &[Host]) -> Vec<Finding> {
    let mut job = Host::default();
    let notes = &mut job.on(Area::Hosts);
    let facts: BTreeSet<_> =
        hosts.iter().flat_map(|host| host.facts.keys()).map(|it| &**it).collect();
    for &fact in &facts {
        let mut by_value = BTreeMap::<_, Vec<_>>::new();
        for host in hosts {
            by_value
                .entry(host.facts.get(fact).map_or("none", |it| it))
                .or_default()
                .push(&host.name);
        }
        // The odd ones first.
        let mut groups = Vec::from_iter(by_value);
        groups.sort_by_key(|(_, hosts)| hosts.len());
        let each = groups.iter().map(|(value, hosts)| format!("{value} on {}", some_of(hosts)));
        let summary =
            format!("the hosts differ in {fact}: {}", each.collect::<Vec<_>>().join("; "));
        match fact {
            _ if groups.len() == 1 => {}
            NETWORK => {
                notes.error(summary, "all ranks need the same: mend the odd hosts, or set NCCL_NET")
            }
            _ if AGREED.contains(&fact) => notes.error(summary, "give all ranks the same value"),
            _ if fact.ends_with("link widths") => {
                notes.warning(
                    summary,
                    "the slowest host sets the job's pace: reseat its cards, or leave it out",
                );
            }
            _ => notes
                .warning(summary, "bring the odd hosts into line, or leave them out of the job"),
        }
    }
    let facts = Vec::from_iter(facts).join(", ");
    notes.else_ok(format!("{} alike in {facts}", counted(hosts.len(), "host")));
    job.findings
}
