//! Answering `ferrule status`. Each caller gets a thread, so that none can hold the watchdog up.

use super::{Note, RankState, ranks};
use crate::status::Silent;
use crate::status::socket::{Listener, PEER_WAIT, Query, Reply};
use ferrule_base::Rank;
use ferrule_transport::process::{self, lock};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// More callers than this wait their turn.
const MOST_CALLERS: usize = 64;

pub(super) struct Server {
    /// `None` while the process has no descriptor to spare, which is no reason to fail a job.
    listener: Option<Listener>,
    /// Each caller's thread holds a clone.
    callers: Arc<()>,
}

impl Server {
    pub(super) fn new() -> Self {
        Self { listener: Listener::bind().ok(), callers: Arc::default() }
    }

    pub(super) fn poll(&mut self) {
        let Some(listener) = &self.listener else { return self.listener = Listener::bind().ok() };
        let room = (MOST_CALLERS + 1).saturating_sub(Arc::strong_count(&self.callers));
        for stream in (0..room).map_while(|_| listener.accept()) {
            let caller = self.callers.clone();
            // With no thread to be had, the caller is hung up on.
            let _ = process::spawn("ferrule-status", move || {
                stream.serve(answer);
                drop(caller);
            });
        }
    }
}

fn answer(Query { calls, peers }: Query) -> Reply {
    let ranks = ranks();
    let Some((id, peers)) = peers else {
        let joiners = ranks.iter().filter_map(|rank| rank.joiner()).collect();
        let reports = ranks.iter().filter_map(|rank| rank.report(calls).ok()).collect();
        return Reply { reports, joiners, silent: Vec::new() };
    };
    let mut members = ranks.iter().filter(|rank| !rank.is_given_up());
    let is_asked = |rank: &&Arc<RankState>| {
        rank.joined().is_some_and(|(member, _)| format!("{:#x}", member.id) == id)
    };
    members.find(is_asked).and_then(|rank| ask_peers(rank, peers, calls)).unwrap_or_default()
}

fn ask_peers(rank: &RankState, peers: Vec<u32>, calls: u32) -> Option<Reply> {
    let ((member, _), start) = (rank.joined()?, Instant::now());
    let mut awaited: Vec<_> =
        peers.into_iter().filter(|&peer| peer < member.size).map(Rank).collect();
    awaited.iter().for_each(|&peer| Note::Question(calls).send(member, peer));
    let mut reply = Reply::default();
    while !awaited.is_empty() {
        std::thread::sleep(Duration::from_millis(20));
        let (ward, is_over) = (lock(&rank.ward), start.elapsed() >= PEER_WAIT);
        awaited.retain(|&peer| {
            if let Some((_, report)) = ward.answers.get(&peer).filter(|(came, _)| *came >= start) {
                reply.reports.push(report.clone());
                return false;
            }
            let gone = member.mailbox.absence(peer).map(|why| why.to_string());
            let is_silent = is_over || gone.is_some();
            if is_silent {
                reply.silent.push(Silent { rank: peer.0, process: member.process_of(peer), gone });
            }
            !is_silent
        });
    }
    reply.silent.sort_by_key(|silent| silent.rank);
    Some(reply)
}
