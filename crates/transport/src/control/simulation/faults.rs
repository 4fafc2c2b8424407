//! Seeded schedules of faults. Each rank inits, perhaps splits, and passes letters round the ring.
//!
//! Faults that leave everyone alive and reachable must fail nobody and lose no letter. After one
//! that does not, nobody may hang, and every error must name the victim in time.

use super::network::{HOP, Network, PEER_TIMEOUT};
use super::{Seat, open_desk};
use crate::Error;
use crate::control::Time;
use crate::control::meeting::{Invitation, roster};
use crate::control::plane::Command;
use crate::control::wire::{Frame, Member, Message, Tag};
use ferrule_base::Rank;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, TryRecvError};

const LETTERS: u8 = 3;
const TAG: Tag = Tag::Link(0);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    Reset,
    CutNic(usize),
    Freeze(usize),
    Thaw(usize),
    Kill(usize),
    /// The process lives on.
    Abort(usize),
    CutOff(usize),
}

enum Stage {
    Late(Time),
    Joining,
    /// It has the roster, and waits for the others to have it before it splits.
    Joined,
    Splitting,
    /// It has received so many letters.
    Working(u8),
    /// It waits for its letters to reach the kernel.
    Exiting(Receiver<()>),
    Done,
    Failed(Error, Time),
    Gone,
}

struct Player {
    stage: Stage,
    seats: Vec<Seat>,
    members: Arc<[Member]>,
}

/// Rank r is process r.
struct Game {
    network: Network,
    players: Vec<Player>,
    desk: Invitation,
    splits: bool,
    /// Odd ranks exit without a word when they are done, and those that have failed abort.
    leaves: bool,
}

impl Game {
    fn advance(&mut self, index: usize) {
        let (rank, size, network) = (index as u32, self.players.len() as u32, &mut self.network);
        let Some(Player { stage, seats, members }) = self.players.get_mut(index) else { return };
        let (before, after) = ((rank + size - 1) % size, (rank + 1) % size);
        let failed = |network: &mut Network, seats: &[Seat], error: Error| {
            let seat = seats.last().unwrap();
            seat.submit(network, Command::Fail(seat.number, error.clone()));
            if self.leaves {
                seats.iter().for_each(|seat| seat.submit(network, Command::Close(seat.number)));
            }
            Stage::Failed(error, network.now)
        };
        *stage = match *stage {
            Stage::Late(until) if network.now >= until => {
                seats.push(Seat::attend(network, index, self.desk.clone(), (rank, size), &[]));
                Stage::Joining
            }
            Stage::Joining | Stage::Splitting => match seats.last().unwrap().outcome() {
                None => return,
                Some(Err(error)) => failed(network, seats, error),
                Some(Ok(bytes)) => {
                    let seat = seats.last().unwrap();
                    *members = roster::read_all(&bytes, size).unwrap().into();
                    seat.submit(network, Command::Enrol(seat.number, rank, members.clone()));
                    if self.splits && seats.len() == 1 {
                        Stage::Joined
                    } else {
                        let letters = (0..LETTERS)
                            .map(|each| (after, Message::Letter { from: rank, tag: TAG }, each));
                        for (to, message, byte) in letters.chain([(before, Message::Watch, 0)]) {
                            let to = &members[to as usize];
                            let frame = Frame {
                                body: vec![byte].into(),
                                ..Frame::new(seat.number, to.mailbox, message)
                            };
                            seat.submit(network, Command::Post(to.endpoint.clone(), frame));
                        }
                        Stage::Working(0)
                    }
                }
            },
            Stage::Working(LETTERS) if self.leaves && rank % 2 == 1 => {
                let (flushing, flushed) = mpsc::sync_channel(0);
                seats[0].submit(network, Command::Flush(flushing));
                Stage::Exiting(flushed)
            }
            Stage::Working(LETTERS) => Stage::Done,
            Stage::Exiting(ref flushed)
                if flushed.try_recv() == Err(TryRecvError::Disconnected) =>
            {
                network.kill(index);
                Stage::Done
            }
            Stage::Working(count) => {
                let (inbox, awaited) = (&seats.last().unwrap().inbox, &members[before as usize]);
                let absence = {
                    let contents = inbox.lock();
                    let left = contents
                        .left
                        .contains(&awaited.address())
                        .then(|| Error::new(ferrule_base::ErrorKind::Remote, "it has left"));
                    left.or(contents.lost.get(&awaited.endpoint.node).cloned())
                };
                let absence = absence.map(|cause| cause.context(awaited.describe(before)));
                match (inbox.take(Rank(before), TAG), inbox.failure().cloned().or(absence)) {
                    (Some(letter), _) => {
                        assert_eq!(
                            letter.bytes,
                            [count],
                            "a letter is lost, repeated or out of order"
                        );
                        Stage::Working(count + 1)
                    }
                    (None, Some(error)) => failed(network, seats, error),
                    (None, None) => return,
                }
            }
            _ => return,
        };
        self.advance(index);
    }

    fn run_until(&mut self, limit: Time) {
        for _ in 0..1_000_000 {
            let Some(process) = self.network.step(limit) else {
                self.network.now =
                    self.network.now.max(if limit == Time::MAX { Time::ZERO } else { limit });
                return;
            };
            self.advance(process);
        }
        panic!("it never settles");
    }

    fn split(&mut self) {
        self.run_until(Time::MAX);
        let size = self.players.len() as u32;
        for (player, rank) in self.players.iter_mut().zip(0..) {
            assert!(matches!(player.stage, Stage::Joined));
            let invitation = Invitation::reunion(&player.members, rank, &[], 1);
            player.seats.push(Seat::attend(
                &mut self.network,
                rank as usize,
                invitation,
                (rank, size),
                &[],
            ));
            player.stage = Stage::Splitting;
        }
    }

    fn inflict(&mut self, fault: Fault) {
        let network = &mut self.network;
        match fault {
            Fault::Reset => network.reset_a_connection(),
            Fault::CutNic(process) => network.cut(network.processes[process].host, 0),
            Fault::Freeze(process) => network.freeze(process),
            Fault::Thaw(process) => network.thaw(process),
            Fault::Kill(process) => network.kill(process),
            Fault::Abort(process) => {
                self.players[process]
                    .seats
                    .iter()
                    .for_each(|seat| seat.submit(network, Command::Close(seat.number)));
            }
            Fault::CutOff(process) => {
                (0..3).for_each(|nic| network.cut(network.processes[process].host, nic))
            }
        }
        if let Fault::Kill(process) | Fault::Abort(process) = fault {
            self.players[process].stage = Stage::Gone;
        }
    }
}

/// Plays one schedule, and says what came of it.
fn play(seed: u64) -> &'static str {
    let mut network = Network::new(seed);
    network.has_jitter = true;
    let largest = if network.dice.below(4) == 0 { 24 } else { 6 };
    let (size, ranks_a_host) = (2 + network.dice.below(largest), 1 + network.dice.below(2));
    let nics: &[u8] = [&[0, 1][..], &[0, 1], &[2, 0, 1], &[3, 2, 1, 0]][network.dice.below(4)];
    (0..=size).for_each(|process| network.spawn(process / ranks_a_host, nics));
    // The id's maker may be any rank, or the one process that is none.
    let root = network.dice.below(size + 1);
    let desk = open_desk(&mut network, root);
    let lateness = HOP * [0, 20, 3000][network.dice.below(3)];
    let player = |rank| {
        let start = network.dice.within(lateness);
        network.wake(rank, start);
        Player { stage: Stage::Late(start), seats: Vec::new(), members: Arc::new([]) }
    };
    let players = (0..size).map(player).collect();
    let (splits, is_troubled) = (network.dice.below(3) == 0, network.dice.below(3) > 0);
    // One that leaves just as its connection is reset takes its last words with it.
    let mut game = Game { network, players, desk, splits, leaves: !is_troubled };
    if splits {
        game.split();
    }

    let (start, dice) = (game.network.now, &mut game.network.dice);
    let span = HOP * 60
        + if splits { Time::ZERO } else { lateness }
        + HOP * 1500 * u32::from(nics[0] == 3) * dice.below(3) as u32;
    let mut faults = Vec::new();
    for _ in 0..if is_troubled { 1 + dice.below(6) } else { 0 } {
        let (time, process) = (start + HOP + dice.within(span), dice.below(size));
        match dice.below(6) {
            0 => faults.push((time, Fault::CutNic(process))),
            1 => faults.extend([
                (time, Fault::Freeze(process)),
                (time + dice.within(3 * PEER_TIMEOUT), Fault::Thaw(process)),
            ]),
            _ => faults.push((time, Fault::Reset)),
        }
    }
    let (victim, doom_time) = (dice.below(size), start + dice.within(span));
    let doom =
        [None, Some(Fault::Kill(victim)), Some(Fault::Abort(victim)), Some(Fault::CutOff(victim))]
            [dice.below(4)];
    faults.extend(doom.map(|doom| (doom_time, doom)));
    faults.sort_by_key(|fault| fault.0);
    for &(time, fault) in &faults {
        game.run_until(time);
        game.inflict(fault);
    }
    game.run_until(Time::MAX);

    let host = |process: usize| game.network.processes[process].host;
    let is_victim = |process: usize| match doom {
        Some(Fault::CutOff(_)) => host(process) == host(victim),
        doom => doom.is_some() && process == victim,
    };
    let limit = match doom {
        _ if is_troubled => Time::MAX,
        Some(Fault::CutOff(_)) => PEER_TIMEOUT,
        // Those that have yet to reach the root cannot tell a dead address from a slow one at once.
        _ if nics[0] == 3 && root == victim => Time::from_secs(11),
        _ => Time::from_secs(1),
    };
    let survivors = || game.players.iter().enumerate().filter(|(rank, _)| !is_victim(*rank));
    let mut verdict = "all finished";
    for (rank, player) in survivors() {
        match &player.stage {
            Stage::Done => {}
            Stage::Failed(error, time) => {
                let words = error.to_string();
                let is_named = |victim| {
                    words.contains(&format!("pid {victim})"))
                        || (victim == root && words.contains("made the unique id"))
                };
                assert!(
                    (0..=size).any(|process| is_victim(process) && is_named(process)),
                    "rank {rank} after {faults:?}: {words}"
                );
                assert!(
                    time.saturating_sub(doom_time.max(lateness)) <= limit,
                    "rank {rank} at {time:?} after {faults:?}: {words}"
                );
                verdict = if player.members.is_empty() || verdict == "init failed" {
                    "init failed"
                } else {
                    "failed later"
                };
            }
            // A rank that is lost before the root hears from it is one that never came.
            Stage::Joining if doom.is_some() => {
                let absent = player.seats[0].absent();
                let mut ranks =
                    absent.split([' ', ',', '-']).filter_map(|word| word.parse().ok()).peekable();
                assert!(
                    ranks.peek().is_some() && ranks.all(is_victim),
                    "rank {rank} after {faults:?} waits for {absent}"
                );
                verdict = "the victim never came";
            }
            _ => panic!("rank {rank} hangs after {faults:?}"),
        }
    }
    let is_member = |player: &Player| {
        player.seats.last().is_some_and(|seat| matches!(seat.outcome(), Some(Ok(_))))
    };
    let knows = |player: &Player| player.seats.last().unwrap().inbox.failure().is_some();
    let stayers = || survivors().filter(|(rank, _)| !game.network.processes[*rank].is_dead);
    let members = || stayers().map(|(_, player)| player).filter(|player| is_member(player));
    assert!(members().all(knows) || !members().any(knows), "not all have heard, after {faults:?}");
    if doom.is_none() { "harmless faults" } else { verdict }
}

/// `SIMULATION_SEEDS=FIRST-LAST` plays others.
#[test]
fn ten_thousand_schedules_of_faults() {
    let seeds = std::env::var("SIMULATION_SEEDS").unwrap_or("1-10000".into());
    let [first, last] =
        <[_; 2]>::from(seeds.split_once('-').unwrap()).map(|seed| seed.parse().unwrap());
    let mut failures = Vec::new();
    let mut verdicts = BTreeMap::<_, u64>::new();
    for seed in first..=last {
        let verdict = std::panic::catch_unwind(|| play(seed)).unwrap_or_else(|_| {
            failures.push(seed);
            assert!(failures.len() < 10, "these seeds fail, and perhaps more: {failures:?}");
            "broken"
        });
        *verdicts.entry(verdict).or_default() += 1;
    }
    println!("{verdicts:?}");
    assert!(failures.is_empty(), "these seeds fail: {failures:?}");
    let is_varied =
        verdicts.len() == 5 && verdicts.values().all(|&count| count > (last - first) / 50);
    assert!(is_varied || last - first < 1000, "some outcomes are too rare to be tested");
}
