//! `ferrule status`: what the ranks of running jobs are doing.

use crate::env::printable;
use anyhow::Result;
use ferrule::status::{self, Connection, Jobs, Joiner, Ranks, Report, Silent, Unanswered};
use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};

/// The most connections shown without `--all`.
const MOST_CONNECTIONS: usize = 16;

/// Ask your running jobs what each rank is doing, and who holds the others up
///
/// It finds your own processes on this host, and through them the ranks on other hosts. In a
/// container, run it inside.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  ferrule status\n  ferrule status --pid 4242 --all")]
pub(crate) struct Args {
    /// Only the communicators of this process; may be repeated
    #[arg(short, long, value_name = "PID")]
    pid: Vec<u32>,
    /// Also show each rank's channels and its last 256 calls
    #[arg(short, long)]
    all: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let jobs = status::ask(&args.pid, if args.all { u32::MAX } else { 1 })?;
    let out = &mut io::stdout().lock();
    if args.json {
        return Ok(writeln!(out, "{}", serde_json::to_string_pretty(&jobs)?)?);
    }
    let text = paragraphs(&jobs, args.all).join("\n\n");
    Ok(text.lines().try_for_each(|line| writeln!(out, "{}", printable(line)))?)
}

fn paragraphs(jobs: &Jobs, all: bool) -> Vec<String> {
    let mut paragraphs = Vec::new();
    for communicator in &jobs.communicators {
        let Ranks { id, size, ranks, .. } = communicator;
        paragraphs.push(format!("comm {id}, {size} ranks\n{}", verdict(communicator).join("\n")));
        paragraphs.push(rank_table(communicator));
        paragraphs.extend(connection_table(ranks, all));
        paragraphs.extend(ranks.iter().filter(|_| all).map(Report::to_string));
    }
    let joining = jobs.joining.iter().map(|Joiner { rank, process, waits_for, .. }| {
        format!("rank {rank} ({process}) is in init, and waits for {waits_for}")
    });
    let unanswered = jobs
        .unanswered
        .iter()
        .map(|Unanswered { pid, reason, .. }| format!("pid {pid} did not answer: {reason}"));
    let rest: Vec<_> = joining.chain(unanswered).collect();
    if !rest.is_empty() {
        paragraphs.push(rest.join("\n"));
    }
    if paragraphs.is_empty() {
        paragraphs.push("None of your processes here has a communicator.".into());
    }
    paragraphs
}

/// What is wrong, if anything, in a few lines.
fn verdict(Ranks { ranks, silent, lagging, .. }: &Ranks) -> Vec<String> {
    if let Some(error) = ranks.iter().find_map(|report| report.error.as_ref()) {
        return vec![format!("It has failed: {error}")];
    }
    let most = ranks.iter().map(|report| report.collectives).max().unwrap_or(0);
    let late = ranks.iter().filter(|report| lagging.contains(&report.rank)).map(|report| {
        let behind = match most - report.collectives {
            0 => String::new(),
            1 => " by 1 collective".into(),
            count => format!(" by {count} collectives"),
        };
        let elsewhere = report.waits_elsewhere.as_ref().map(|wait| format!(": its process {wait}"));
        format!(
            "Rank {} ({}) lags{behind}{}",
            report.rank,
            report.process,
            elsewhere.unwrap_or_default()
        )
    });
    let mute =
        silent.iter().filter(|rank| rank.gone.is_none()).map(|Silent { rank, process, .. }| {
            format!("Rank {rank} ({process}) does not answer: it is frozen, or cut off")
        });
    let mut lines: Vec<_> = late.chain(mute).collect();
    if lines.is_empty() {
        let is_stuck =
            ranks.iter().flat_map(|report| &report.waits).any(|wait| wait.seconds >= 1.0);
        lines.push(match is_stuck {
            true => "No rank lags: ranks wait for each other, or for the network".into(),
            false => "No rank lags".into(),
        });
    }
    lines
}

fn rank_table(Ranks { ranks, silent, .. }: &Ranks) -> String {
    let mut rows = BTreeMap::new();
    for report in ranks {
        let Report { rank, process, memory, .. } = report;
        let stalled: f64 = by_peer(report).values().map(|totals| totals.2).fold(0.0, f64::max);
        rows.insert(
            *rank,
            vec![
                rank.to_string(),
                process.host.clone(),
                process.pid.to_string(),
                report.gpu.map_or("host".into(), |gpu| format!("GPU {gpu}")),
                report.state.to_string(),
                report.collectives.to_string(),
                format!("{stalled:.1} s"),
                bytes(memory.resident_bytes),
                report.gpu.map_or("-".into(), |_| bytes(memory.gpu_bytes)),
                activity(report),
            ],
        );
    }
    for Silent { rank, process, gone, .. } in silent {
        let state = if gone.is_some() { "gone" } else { "silent" };
        let known = [&rank.to_string(), &process.host, &process.pid.to_string(), "-", state];
        rows.insert(*rank, known.map(String::from).into());
    }
    let head = "rank|host|pid|device|state|collectives|stalled|resident|on GPU|call";
    table(head, rows.into_values())
}

/// The call that the rank waits in and for whom, or else its latest.
fn activity(report: &Report) -> String {
    let Some(first) = report.waits.first() else {
        return report.calls.last().map_or("-".into(), ToString::to_string);
    };
    let peers: BTreeSet<_> = report.waits.iter().map(|wait| wait.peer).collect();
    let named: Vec<_> = peers.iter().take(4).map(u32::to_string).collect();
    let (plural, more) =
        (if peers.len() > 1 { "s" } else { "" }, if peers.len() > 4 { ", ..." } else { "" });
    format!("{}: {:.1} s for rank{plural} {}{more}", first.call, first.seconds, named.join(", "))
}

/// Bytes sent, bytes received and seconds stalled. Channels stall side by side, so those do not add.
fn by_peer(report: &Report) -> BTreeMap<u32, (u64, u64, f64)> {
    let mut peers = BTreeMap::<_, (u64, u64, f64)>::new();
    for &Connection { peer, bytes_sent, bytes_received, stalled_seconds, .. } in &report.connections
    {
        let totals = peers.entry(peer).or_default();
        *totals = (totals.0 + bytes_sent, totals.1 + bytes_received, totals.2.max(stalled_seconds));
    }
    peers
}

/// Each pair of ranks over all its channels, the most stalled first.
fn connection_table(ranks: &[Report], all: bool) -> Option<String> {
    let pairs =
        ranks.iter().flat_map(|report| by_peer(report).into_iter().map(|pair| (report.rank, pair)));
    let mut pairs: Vec<_> = pairs.collect();
    pairs.sort_by(|(_, (_, a)), (_, (_, b))| b.2.total_cmp(&a.2));
    let shown = if all { pairs.len() } else { pairs.len().min(MOST_CONNECTIONS) };
    let rows = pairs[..shown].iter().map(|&(rank, (peer, (sent, received, stalled)))| {
        vec![
            rank.to_string(),
            peer.to_string(),
            bytes(sent),
            bytes(received),
            format!("{stalled:.3} s"),
        ]
    });
    let text = table("rank|peer|sent|received|stalled", rows);
    match pairs.len() - shown {
        0 => (shown > 0).then_some(text),
        more => Some(format!("{text}\n  and {more} more: see --all")),
    }
}

fn table(head: &str, rows: impl Iterator<Item = Vec<String>>) -> String {
    let head = head.split('|').map(String::from).collect();
    let rows: Vec<Vec<_>> = std::iter::once(head).chain(rows).collect();
    let width = |column| {
        rows.iter()
            .filter_map(|row| row.get(column))
            .map(|cell: &String| cell.chars().count())
            .max()
    };
    let widths: Vec<_> = (0..).map_while(|column: usize| width(column)).collect();
    let line = |row: &Vec<String>| {
        let cells = row.iter().zip(&widths).map(|(cell, &width)| format!("  {cell:width$}"));
        cells.collect::<String>().trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

fn bytes(count: u64) -> String {
    match count.max(1).ilog2() / 10 {
        0 => format!("{count} B"),
        power => {
            let unit = ["KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][power as usize - 1];
            format!("{:.1} {unit}", count as f64 / (1u64 << (10 * power)) as f64)
        }
    }
}
