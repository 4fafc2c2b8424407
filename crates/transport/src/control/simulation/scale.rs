//! Large jobs: what start-up costs, and whom it names when it cannot finish.

use super::network::{HOP, Network};
use super::{Seat, open_desk};
use crate::control::Time;
use crate::control::meeting::{FAN_OUT, Invitation, roster};
use crate::control::wire::{Endpoint, Member};

const RANKS_A_HOST: usize = 8;
/// About the card of a host rank that may run on 16 cores.
const CARD: [u8; 80] = [0; 80];

/// A process for each rank, with two addresses. Rank 0's makes the id.
fn cluster(size: u32) -> (Network, Invitation) {
    let mut network = Network::new(0);
    (0..size as usize).for_each(|rank| network.spawn(rank / RANKS_A_HOST, &[0, 1]));
    let desk = open_desk(&mut network, 0);
    (network, desk)
}

/// The one-way trips until all have the roster, and that roster.
fn finish(network: &mut Network, seats: &[Seat]) -> (u128, Vec<Member>) {
    let (start, mut end, mut is_done) = (network.now, network.now, vec![false; seats.len()]);
    while let Some(rank) = network.step(Time::MAX) {
        if !is_done[rank] && seats[rank].outcome().is_some() {
            (is_done[rank], end) = (true, network.now);
        }
    }
    let roster = seats[0].outcome().unwrap().unwrap();
    // Each rank has been handed the very bytes that the root made.
    assert!(
        seats.iter().all(|seat| std::sync::Arc::ptr_eq(&seat.outcome().unwrap().unwrap(), &roster))
    );
    let members = roster::read_all(&roster, seats.len() as u32).unwrap();
    assert!(members.iter().map(|member| member.pid).eq(0..seats.len() as u32));
    ((end - start).as_nanos() / HOP.as_nanos(), members)
}

/// With `--nocapture`, prints the figures that the manual gives.
#[test]
fn start_up_takes_few_rounds_and_few_sockets_at_any_size() {
    for size in [1024, 16384] {
        let ((mut network, desk), depth) =
            (cluster(size), u128::from(size.ilog(FAN_OUT as u32) + 1));
        let attend =
            |rank| Seat::attend(&mut network, rank as usize, desk.clone(), (rank, size), &CARD);
        let seats: Vec<_> = (0..size).map(attend).collect();
        let (trips, members) = finish(&mut network, &seats);

        let processes = &network.processes;
        let kept = processes.iter().map(|process| process.sockets.len()).max().unwrap();
        let sent = Vec::from_iter(processes.iter().map(|process| process.bytes_sent));
        let received = seats[0].outcome().unwrap().unwrap().len();
        let held = |member: &Member| {
            let addresses = size_of_val(&member.endpoint.addresses[..]);
            size_of::<Member>()
                + size_of::<(usize, usize, Endpoint)>()
                + addresses
                + member.host_name.len()
                + member.card.len()
        };
        println!(
            "{size} ranks: {trips} one-way trips; a rank receives a roster of {received} B and keeps {} B; \
             it sends {} B on average and at most {} B, and the root {} B; at most {kept} sockets are kept",
            members.iter().map(held).sum::<usize>(),
            sent.iter().sum::<usize>() / sent.len(),
            sent[1..].iter().max().unwrap(),
            sent[0],
        );
        assert!(trips <= 13 + depth, "{trips}");
        assert!(
            kept <= FAN_OUT + 1
                && processes[1..].iter().all(|each| each.most_sockets <= FAN_OUT + 2)
        );
        assert!(sent[1..].iter().all(|&bytes| bytes < (FAN_OUT + 1) * received));
    }
}

#[test]
fn a_split_uses_the_connections_of_init() {
    let (size, (mut network, desk)) = (1024, cluster(1024));
    let attend =
        |rank| Seat::attend(&mut network, rank as usize, desk.clone(), (rank, size), &CARD);
    let mut seats: Vec<_> = (0..size).rev().map(attend).collect();
    seats.reverse();
    let (_, members) = finish(&mut network, &seats);
    let sockets = |network: &Network| {
        Vec::from_iter(network.processes.iter().map(|each| each.sockets.clone()))
    };
    let before = sockets(&network);

    let attend = |rank| {
        Seat::attend(
            &mut network,
            rank as usize,
            Invitation::reunion(&members, rank, &[], 1),
            (rank, size),
            &CARD,
        )
    };
    let seats: Vec<_> = (0..size).map(attend).collect();
    assert_eq!(finish(&mut network, &seats).0, 8, "four rows up, and four down");
    assert!(sockets(&network) == before);
}

#[test]
fn every_rank_knows_who_has_not_come_and_the_root_keeps_few_sockets_meanwhile() {
    let (size, (mut network, desk)) = (300, cluster(300));
    let (late, prompt): (Vec<u32>, Vec<_>) =
        (0..size).partition(|rank| matches!(rank, 0 | 17 | 200..208));
    let attend = |network: &mut Network, ranks: &[u32], invitation: &dyn Fn(u32) -> Invitation| {
        let attend =
            |&rank| Seat::attend(network, rank as usize, invitation(rank), (rank, size), &[]);
        let seats: Vec<_> = ranks.iter().map(attend).collect();
        while network.step(Time::MAX).is_some() {}
        seats
    };
    let seats = attend(&mut network, &prompt, &|_| desk.clone());
    assert!(seats.iter().all(|seat| seat.absent() == "ranks 0, 17, 200-207"));
    assert_eq!(network.processes[0].sockets.len(), FAN_OUT);
    attend(&mut network, &late, &|_| desk.clone());

    let members = roster::read_all(&seats[0].outcome().unwrap().unwrap(), size).unwrap();
    let prompt = Vec::from_iter((0..size).filter(|rank| !matches!(rank, 17 | 290)));
    let seats = attend(&mut network, &prompt, &|rank| Invitation::reunion(&members, rank, &[], 1));
    // The late rank 17 has children, who know only of it.
    assert_eq!(seats[0].absent(), "ranks 17, 290");
    assert!(seats.iter().all(|seat| ["ranks 17, 290", "rank 17"].contains(&&*seat.absent())));
}

#[test]
fn a_conflict_fails_those_seated_and_those_who_come_later() {
    for (place, cause) in
        [((5, 40), "joined twice"), ((30, 41), "disagree"), ((40, 40), "out of range")]
    {
        let (mut network, desk) = cluster(32);
        let mut seats = Vec::new();
        for (process, place) in (0..30).map(|rank| (rank, 40)).chain([place, (31, 40)]).enumerate()
        {
            seats.push(Seat::attend(&mut network, process, desk.clone(), place, &[]));
            while network.step(Time::MAX).is_some() {}
        }
        for seat in seats {
            let words = seat.outcome().unwrap().unwrap_err().to_string();
            assert!(words.contains(cause) && words.contains("pid 30"), "{words}");
        }
    }
}
