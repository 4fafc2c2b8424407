//! `--pairs`: times the links between hosts, and names the slow ones.
//!
//! The hosts play a round robin, so all are busy at once and none has two partners. Between two
//! hosts, the first rank of one talks to the first of the other, the second to the second, and so on.

use super::crew::Team;
use super::output::{self, Output};
use super::placement::Placement;
use super::wire::{Errand, Order};
use super::{Args, Failed, Session, median};
use anyhow::{Result, ensure};
use serde::Serialize;
use std::io::{self, Write};

/// Less than this share of the median is slow.
const SLOW: f64 = 0.7;
/// Enough partners to judge a host by. A whole round robin of a thousand hosts would take long.
const ROUND_LIMIT: usize = 31;
/// What the slowest pair's transfers last, unless `-n` is given.
const SECONDS: f64 = 0.1;
const EXCHANGES: u32 = 100;
/// The most hosts whose every link is printed.
const TABLE_LIMIT: usize = 16;

/// One direction. Hosts are counted in order of their first ranks.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
struct Link {
    from: usize,
    to: usize,
    /// GB/s.
    bandwidth: f64,
    latency_us: f64,
}

/// A host, by its best links: one slow partner does not make it look slow.
#[derive(Serialize)]
struct Host {
    name: String,
    ranks: Vec<u32>,
    sends: f64,
    receives: f64,
    slow: bool,
}

#[derive(Serialize)]
struct Findings {
    size: usize,
    median: f64,
    hosts: Vec<Host>,
    links: Vec<Link>,
    /// Those that no slow host accounts for.
    slow_links: Vec<Link>,
}

pub(super) fn run(args: &Args, team: &Team, mut output: Output) -> Result<()> {
    let (placement, size) = (Placement::new(team, args.ranks)?, args.pair_size());
    let mut session = Session::start(args, team, &placement, size)?;
    let hosts = session.hosts();
    ensure!(
        hosts.len() > 1,
        "--pairs times the links between hosts: start it on two or more, with mpirun, srun or torchrun"
    );

    let (mut links, rounds) = (Vec::new(), (hosts.len().next_multiple_of(2) - 1).min(ROUND_LIMIT));
    for round in 0..rounds {
        output.progress(round, rounds, "pairs of hosts");
        let pairs = pairing(hosts.len(), round);
        let mut time = |pairs: &[(usize, usize)], bytes, answers, calls| -> Result<Vec<f64>> {
            let mut errands =
                vec![Errand { to: None, from: None, bytes, calls }; placement.size as usize];
            for (&sender, &receiver) in
                pairs.iter().flat_map(|&(from, to)| hosts[from].iter().zip(&hosts[to]))
            {
                let sending = &mut errands[sender as usize];
                (sending.to, sending.from) = (Some(receiver), Some(receiver).filter(|_| answers));
                let receiving = &mut errands[receiver as usize];
                (receiving.from, receiving.to) = (Some(sender), Some(sender).filter(|_| answers));
            }
            let seconds: Vec<f64> = session.crew.ask(|rank| Order::Pass(errands[rank as usize]))?;
            let slowest = |&(from, to): &(usize, usize)| {
                hosts[from]
                    .iter()
                    .chain(&hosts[to])
                    .map(|&rank| seconds[rank as usize])
                    .fold(0.0, f64::max)
            };
            Ok(pairs.iter().map(|pair| slowest(pair) / f64::from(calls)).collect())
        };
        let latencies = time(&pairs, 8, true, EXCHANGES)?;
        for pairs in [pairs.clone(), pairs.iter().map(|&(from, to)| (to, from)).collect()] {
            let first = time(&pairs, size, false, 1)?;
            let calls =
                (SECONDS / first.iter().copied().fold(0.0, f64::max)).clamp(1.0, 1000.0) as u32;
            let second = time(&pairs, size, false, args.calls.unwrap_or(calls))?;
            let third = time(&pairs, size, false, args.calls.unwrap_or(calls))?;
            // Other work only ever slows a link, so its better time is the truer.
            for (place, &(from, to)) in pairs.iter().enumerate() {
                let bytes = size * hosts[from].len().min(hosts[to].len());
                let bandwidth = bytes as f64 / second[place].min(third[place]) / 1e9;
                links.push(Link { from, to, bandwidth, latency_us: latencies[place] * 1e6 });
            }
        }
    }
    let name = |ranks: Vec<u32>| (session.ranks[ranks[0] as usize].host.clone(), ranks);
    let findings = judge(hosts.into_iter().map(name).collect(), links, size);
    session.crew.finish()?;
    findings.print(&mut output)?;
    output.json(&findings)?;
    let slow = findings.hosts.iter().filter(|host| host.slow).map(|host| host.name.clone());
    let slow =
        Vec::from_iter(slow.chain(findings.slow_links.iter().map(|link| findings.name(link))));
    ensure!(slow.is_empty() || team.number() > 0, Failed(format!("slow: {}", slow.join(", "))));
    Ok(())
}

/// One round of a round robin. With an odd number of hosts, one rests.
fn pairing(hosts: usize, round: usize) -> Vec<(usize, usize)> {
    let circle = hosts.next_multiple_of(2) - 1;
    let across =
        (1..=circle / 2).map(|step| ((round + step) % circle, (round + circle - step) % circle));
    across.chain((circle < hosts).then_some((round, circle))).collect()
}

fn judge(hosts: Vec<(String, Vec<u32>)>, mut links: Vec<Link>, size: usize) -> Findings {
    links.sort_by_key(|link| (link.from, link.to));
    let mut best = vec![(0.0_f64, 0.0_f64); hosts.len()];
    for link in &links {
        best[link.from].0 = best[link.from].0.max(link.bandwidth);
        best[link.to].1 = best[link.to].1.max(link.bandwidth);
    }
    let median = median(best.iter().flat_map(|&(sends, receives)| [sends, receives]));
    // Of two hosts, either could be the cause.
    let is_slow = |bandwidth: f64| bandwidth < SLOW * median && best.len() > 2;
    let is_unexplained = |link: &&Link| {
        link.bandwidth < SLOW * median && !is_slow(best[link.from].0) && !is_slow(best[link.to].1)
    };
    let slow_links = links.iter().filter(is_unexplained).copied().collect();
    let host = |((name, ranks), &(sends, receives))| Host {
        name,
        ranks,
        sends,
        receives,
        slow: is_slow(f64::min(sends, receives)),
    };
    Findings {
        size,
        median,
        hosts: hosts.into_iter().zip(&best).map(host).collect(),
        links,
        slow_links,
    }
}

impl Findings {
    fn name(&self, link: &Link) -> String {
        format!("the link from {} to {}", self.hosts[link.from].name, self.hosts[link.to].name)
    }

    fn print(&self, out: &mut Output) -> io::Result<()> {
        let (count, width) =
            (self.hosts.len(), self.hosts.iter().map(|host| host.name.len()).fold(4, usize::max));
        writeln!(
            out,
            "# Ferrule {}  hosts: {count}  size: {}\n#",
            ferrule::VERSION,
            output::size(self.size)
        )?;
        if count <= TABLE_LIMIT {
            writeln!(
                out,
                "# {:width$} {:width$} {:>9} {:>12}",
                "from", "to", "GB/s", "latency (us)"
            )?;
            for &Link { from, to, bandwidth, latency_us } in &self.links {
                let (from, to) = (&self.hosts[from].name, &self.hosts[to].name);
                writeln!(out, "  {from:width$} {to:width$} {bandwidth:9.3} {latency_us:12.1}")?;
            }
            writeln!(out, "#")?;
        }
        writeln!(out, "# {:width$} {:>9} {:>9}  (GB/s, at best)", "host", "sends", "receives")?;
        for Host { name, sends, receives, .. } in &self.hosts {
            writeln!(out, "  {name:width$} {sends:9.3} {receives:9.3}")?;
        }
        writeln!(out, "#")?;
        let percent = |bandwidth: f64| 100.0 * bandwidth / self.median;
        for Host { name, sends, receives, .. } in self.hosts.iter().filter(|host| host.slow) {
            let (sends, receives) = (percent(*sends), percent(*receives));
            writeln!(
                out,
                "# SLOW: {name} sends at {sends:.0}% and receives at {receives:.0}% of the median"
            )?;
        }
        for link in &self.slow_links {
            writeln!(
                out,
                "# SLOW: {} runs at {:.0}% of the median",
                self.name(link),
                percent(link.bandwidth)
            )?;
        }
        writeln!(
            out,
            "# Median: {:.3} GB/s; less than {:.0}% of it counts as slow",
            self.median,
            SLOW * 100.0
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_round_robin_has_each_pair_once_and_no_host_twice_in_a_round() {
        for hosts in 2..12_usize {
            let mut met = std::collections::BTreeSet::new();
            for round in 0..hosts.next_multiple_of(2) - 1 {
                let mut busy = vec![false; hosts];
                for (a, b) in pairing(hosts, round) {
                    assert!(met.insert((a.min(b), a.max(b))));
                    assert!(
                        !std::mem::replace(&mut busy[a], true)
                            && !std::mem::replace(&mut busy[b], true)
                    );
                }
            }
            assert_eq!(met.len(), hosts * (hosts - 1) / 2);
        }
    }

    #[test]
    fn a_slow_host_is_told_from_its_partners_and_from_a_slow_link() {
        let blamed = |hosts: usize, is_slow: fn(usize, usize) -> bool| {
            let pairs = (0..hosts).flat_map(|from| (0..hosts).map(move |to| (from, to)));
            let link = |(from, to)| Link {
                from,
                to,
                bandwidth: if is_slow(from, to) { 0.5 } else { 1.0 },
                latency_us: 1.0,
            };
            let found = judge(
                vec![Default::default(); hosts],
                pairs.filter(|(a, b)| a != b).map(link).collect(),
                1,
            );
            let slow = Vec::from_iter((0..hosts).filter(|&host| found.hosts[host].slow));
            (slow, Vec::from_iter(found.slow_links.iter().map(|link| (link.from, link.to))))
        };
        assert_eq!(blamed(3, |from, to| from == 1 || to == 1), (vec![1], vec![]));
        assert_eq!(
            blamed(5, |from, to| from == 4 || (from, to) == (0, 2)),
            (vec![4], vec![(0, 2)])
        );
        assert_eq!(blamed(2, |from, _| from == 0), (vec![], vec![(0, 1)]));
        assert_eq!(blamed(4, |_, _| false), (vec![], vec![]));
    }
}
