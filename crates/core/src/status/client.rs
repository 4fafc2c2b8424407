//! Asking running jobs: first each process here for its own ranks, then one process of each
//! communicator for the ranks that are missing, which it asks over the job's control plane.

use super::socket::{Address, Query, Reply};
use super::{Joiner, Report, Silent};
use crate::{Error, Result};
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind};
use std::thread;

/// What [`ask`] has found.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Jobs {
    /// Every communicator that has a rank in a process that answered.
    pub communicators: Vec<Ranks>,
    /// Ranks of those processes whose init has not ended.
    pub joining: Vec<Joiner>,
    /// The processes that did not answer.
    pub unanswered: Vec<Unanswered>,
}

/// A process of this host that gave no answer.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Unanswered {
    /// Its id.
    pub pid: u32,
    /// Why, in words.
    pub reason: String,
}

/// All ranks of a communicator, on whichever host.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Ranks {
    /// The communicator's id, as in the log.
    pub id: String,
    /// The number of ranks.
    pub size: u32,
    /// Those that hold others up: some rank waits for each, and it waits for none.
    pub lagging: Vec<u32>,
    /// Those that reported, in order.
    pub ranks: Vec<Report>,
    /// Those that did not.
    pub silent: Vec<Silent>,
}

/// Asks the processes `pids`, or with none, all of this user's in this network namespace. Each
/// report has up to `calls` of its rank's latest calls. A frozen rank delays it by some seconds.
pub fn ask(pids: &[u32], calls: u32) -> Result<Jobs> {
    let mut addresses = Address::all()
        .map_err(|cause| ferrule_transport::Error::system("read /proc/net/unix", cause))?;
    addresses.retain(|address| pids.is_empty() || pids.contains(&address.pid));
    if let Some(pid) = pids.iter().find(|&&pid| addresses.iter().all(|found| found.pid != pid)) {
        return Err(Error::argument(format_args!(
            "process {pid} has no communicator, is another user's, or is in another container"
        )));
    }

    let mut jobs = Jobs::default();
    let mut communicators = BTreeMap::<String, (&Address, Vec<Report>)>::new();
    let own = addresses.iter().map(|address| (address, Query { calls, peers: None }));
    for (address, reply) in addresses.iter().zip(ask_each(own.collect())) {
        let reply = jobs.accept(address, reply);
        jobs.joining.extend(reply.joiners);
        for report in reply.reports {
            let id = report.communicator.clone();
            communicators.entry(id).or_insert((address, Vec::new())).1.push(report);
        }
    }

    let others = communicators.iter().map(|(id, (address, reports))| {
        let known: BTreeSet<_> = reports.iter().map(|report| report.rank).collect();
        let missing = (0..reports[0].size).filter(|rank| !known.contains(rank)).collect();
        (*address, Query { calls, peers: Some((id.clone(), missing)) })
    });
    let replies = ask_each(others.collect());
    for ((id, (address, mut ranks)), reply) in communicators.into_iter().zip(replies) {
        let Reply { reports, silent, .. } = jobs.accept(address, reply);
        ranks.extend(reports);
        ranks.sort_by_key(|report| report.rank);
        let (size, lagging) = (ranks[0].size, lagging(&ranks));
        jobs.communicators.push(Ranks { id, size, lagging, ranks, silent });
    }
    Ok(jobs)
}

impl Jobs {
    /// The reply, or an empty one after noting why there is none.
    fn accept(&mut self, address: &Address, reply: io::Result<Reply>) -> Reply {
        reply.unwrap_or_else(|cause| {
            let reason = match cause.kind() {
                ErrorKind::WouldBlock => "it is frozen, or starved of CPU".into(),
                ErrorKind::ConnectionRefused
                | ErrorKind::ConnectionReset
                | ErrorKind::BrokenPipe
                | ErrorKind::UnexpectedEof => "it has just ended".into(),
                _ => cause.to_string(),
            };
            if self.unanswered.iter().all(|known| known.pid != address.pid) {
                self.unanswered.push(Unanswered { pid: address.pid, reason });
            }
            Reply::default()
        })
    }
}

/// Asks many at once, so that the frozen do not add up.
fn ask_each(queries: Vec<(&Address, Query)>) -> Vec<io::Result<Reply>> {
    let ask_some = |some: &[(&Address, Query)]| {
        thread::scope(|scope| {
            let start = |(address, query): &'_ (&Address, Query)| (*address).ask(query);
            let asking = some
                .iter()
                .map(|each| thread::Builder::new().spawn_scoped(scope, move || start(each)));
            let asking: Vec<_> = asking.collect();
            let join = |thread: thread::ScopedJoinHandle<'_, _>| {
                thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            };
            asking.into_iter().map(|thread| join(thread?)).collect::<Vec<_>>()
        })
    };
    queries.chunks(64).flat_map(ask_some).collect()
}

fn lagging(reports: &[Report]) -> Vec<u32> {
    let waiting = reports.iter().filter(|report| !report.waits.is_empty());
    let awaited = waiting.clone().flat_map(|report| &report.waits).map(|wait| wait.peer);
    let waiting: BTreeSet<_> = waiting.map(|report| report.rank).collect();
    awaited.collect::<BTreeSet<_>>().difference(&waiting).copied().collect()
}
