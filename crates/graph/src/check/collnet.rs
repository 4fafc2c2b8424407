//! A CollNet, as the checker sees it: one more rank, which has no buffers.

use ferrule_base::Rank;
use ferrule_base::step::{Lane, Operand, Place, Schedule, Step};

/// If any of `schedules` uses a CollNet: all of them, and after them one for the network, which
/// they then name by its index. It answers each slice of the first head with the reduction of all
/// heads' slices, so heads that send other slices than the first are caught as any peers would be.
pub(super) fn stand_in(schedules: &[Schedule]) -> Option<Vec<Schedule>> {
    let is_head = |rank: &Rank| schedules[rank.index()].peers.contains(&Rank::COLLNET);
    let heads: Vec<Rank> = (0..schedules.len() as u32).map(Rank).filter(is_head).collect();
    let first = &schedules[heads.first()?.index()];
    let is_network = |sink: &Operand| {
        sink.place == Place::Peer && first.peers[sink.index as usize] == Rank::COLLNET
    };
    let count = heads.len() as u32;
    let sends = first.steps.iter().filter(|step| first.operands_of(step).1.iter().any(is_network));
    let answer = |send: &Step| {
        let (pre, post, lend) = Default::default();
        Step { first_operand: 0, sources: count, sinks: count, pre, post, lend, ..*send }
    };
    let steps: Vec<Step> = sends.map(answer).collect();
    let network = Schedule {
        lanes: vec![Lane { first_step: 0, steps: steps.len() as u32 }],
        steps,
        operands: (0..count)
            .chain(0..count)
            .map(|index| Operand { index, place: Place::Peer })
            .collect(),
        order: first.order.clone(),
        peers: heads,
        ..Schedule::default()
    };
    let mut all = schedules.to_vec();
    for peer in all.iter_mut().flat_map(|one| &mut one.peers).filter(|p| **p == Rank::COLLNET) {
        *peer = Rank(schedules.len() as u32);
    }
    all.push(network);
    Some(all)
}
