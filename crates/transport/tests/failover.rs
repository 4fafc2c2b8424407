//! Network links outlive their connections. Two processes on two hosts share a link on `eth1`, and
//! this process, which they obey line by line, takes the network away from under them.

use ferrule_base::settings::{Settings, Variables};
use ferrule_base::{Channel, Fingerprint, Protocol, Rank};
use ferrule_testbed::{Cluster, Layout, reset_connections};
use ferrule_transport::{Fabric, Joining, Link, Network, Result, UniqueId};
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Stdio};
use std::sync::mpsc;
use std::time::Duration;
use std::{env, io, thread};

const DEADLINE: Duration = Duration::from_secs(120);
/// Makes this program a rank.
const RANK: &str = "FAILOVER_TEST_RANK";
const TIMEOUT: Duration = Duration::from_millis(500);
const SLOT_BYTES: usize = 256 << 10;
/// The sizes of slices, in turn: some share a message, some fill one, and some go apart from their
/// headers, lent or copied.
const SIZES: [usize; 7] = [8, 200_000, 0, 1000, 70_000, SLOT_BYTES, 33];

/// One rank's end of the link.
struct End {
    link: Link,
    /// Slice number `n` starts at `n % 251`.
    pattern: Vec<u8>,
    sent: usize,
    received: usize,
}

impl End {
    fn join(rank: u32) -> Self {
        let (settings, _) = Settings::new(Variables::load()).unwrap();
        let id = if rank == 0 {
            let id = UniqueId::new(&settings).unwrap();
            println!("\n> {}", id.to_bytes().map(|byte| byte.to_string()).join(" "));
            id
        } else {
            let line = io::stdin().lines().next().unwrap().unwrap();
            let bytes: Vec<u8> = line.split(' ').map(|byte| byte.parse().unwrap()).collect();
            UniqueId::from_bytes(&bytes.try_into().unwrap()).unwrap()
        };
        let joining = Joining::new((&id).into(), Rank(rank), 2, Vec::new(), &settings).unwrap();
        let members = until(|| joining.poll()).unwrap();
        let fabric = Fabric {
            mailbox: joining.mailbox(Rank(rank), members),
            network: Network::new(&settings),
            slot_bytes: SLOT_BYTES,
            shared_memory: false,
            direct_reads: false,
        };
        let link = fabric.link_via(Rank(1 - rank), Channel(0), 1);
        let pattern = (0..SLOT_BYTES + 251).map(|i| (i % 251 + i / 251) as u8).collect();
        Self { link, pattern, sent: 0, received: 0 }
    }

    fn slice(&self, number: usize) -> &[u8] {
        &self.pattern[number % 251..][..SIZES[number % SIZES.len()]]
    }

    /// Sends and receives this many slices, with a reset after each `period` that it has sent.
    fn pass(&mut self, sends: usize, receives: usize, period: usize) -> Result<()> {
        let goal = (self.sent + sends, self.received + receives);
        until(|| {
            while self.sent < goal.0 && self.send()? {
                if self.sent.is_multiple_of(period) {
                    // Those on `eth1`.
                    reset_connections(|peer| peer.octets()[2] == 1);
                }
            }
            while self.received < goal.1 && self.receive()? {}
            Ok((self.link.flush()? && (self.sent, self.received) == goal).then_some(()))
        })
    }

    fn send(&mut self) -> Result<bool> {
        let (data, bytes) = (self.slice(self.sent).as_ptr(), self.slice(self.sent).len());
        if !self.link.reserve(bytes)? {
            return Ok(false);
        }
        let fingerprint = Fingerprint { bytes: bytes as u64, call: self.sent as u64 };
        if self.link.can_lend(data, bytes) && !self.sent.is_multiple_of(3) {
            // SAFETY: the pattern never changes, and outlives the link.
            unsafe { self.link.lend(fingerprint, data, bytes, self.sent % 3 == 1) };
        } else {
            // SAFETY: the slot has room for the slice.
            unsafe { self.link.slot(bytes, Protocol::Simple).copy_from(data, bytes) };
            self.link.publish(fingerprint, bytes, Protocol::Simple);
        }
        self.sent += 1;
        Ok(true)
    }

    fn receive(&mut self) -> Result<bool> {
        if !self.link.has_slice(0, Protocol::Simple)? {
            return Ok(false);
        }
        let slice = self.link.take()?;
        assert_eq!(slice.fingerprint.call, self.received as u64);
        // SAFETY: it is valid until it is released.
        let bytes = unsafe { std::slice::from_raw_parts(slice.data, slice.bytes) };
        assert!(bytes == self.slice(self.received), "slice {} is wrong", self.received);
        self.received += 1;
        self.link.release().map(|()| true)
    }
}

fn until<T>(mut poll: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    loop {
        match poll()? {
            Some(answer) => return Ok(answer),
            None => thread::sleep(Duration::from_micros(100)),
        }
    }
}

/// Between orders the rank does not touch its link, like a program that computes.
fn obey(rank: u32) {
    let mut end = End::join(rank);
    for order in io::stdin().lines() {
        let numbers: Vec<_> = order.unwrap().split(' ').map(|it| it.parse().unwrap()).collect();
        match end.pass(numbers[0], numbers[1], numbers[2]) {
            Ok(()) => println!("\n> done"),
            Err(error) => println!("\n> {:?}: {error}", error.kind()),
        }
    }
}

struct Process {
    child: Child,
    answers: mpsc::Receiver<String>,
}

impl Process {
    fn order(&mut self, sends: usize, receives: usize) {
        self.say(&format!("{sends} {receives} 0"));
    }

    fn say(&mut self, line: &str) {
        writeln!(self.child.stdin.as_ref().unwrap(), "{line}").unwrap();
    }

    fn answer(&self) -> String {
        self.answers.recv_timeout(DEADLINE).expect("the rank does not answer")
    }

    fn signal(&self, signal: libc::c_int) {
        // SAFETY: it is our child, and has not been waited for.
        assert_eq!(unsafe { libc::kill(self.child.id() as _, signal) }, 0);
    }
}

struct Job {
    ranks: [Process; 2],
    cluster: Cluster,
}

impl Job {
    /// `None` where the test is over: in a rank, or on a machine that allows no cluster.
    fn start(layout: Layout, interfaces: &str) -> Option<Self> {
        if let Ok(rank) = env::var(RANK) {
            obey(rank.parse().unwrap());
            return None;
        }
        let cluster = layout.start_or_skip()?;
        let mut ranks = [0, 1].map(|rank| {
            let mut command = cluster.host(rank).command(env::current_exe().unwrap());
            command.args(["--exact", "--nocapture", thread::current().name().unwrap()]);
            command.env(RANK, rank.to_string()).env("NCCL_SOCKET_IFNAME", interfaces);
            command.env("FERRULE_NET_TIMEOUT", TIMEOUT.as_secs_f32().to_string());
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
            let mut child = command.env_remove("NCCL_DEBUG").spawn().unwrap();
            let (stdout, (tell, answers)) = (child.stdout.take().unwrap(), mpsc::channel());
            thread::spawn(move || {
                let lines = BufReader::new(stdout).lines().map_while(io::Result::ok);
                let mut answers = lines.filter_map(|it| it.strip_prefix("> ").map(String::from));
                answers.try_for_each(|answer| tell.send(answer))
            });
            Process { child, answers }
        });
        let id = ranks[0].answer();
        ranks[1].say(&id);
        Some(Self { ranks, cluster })
    }

    fn on_three_nics() -> Option<Self> {
        Self::start(Layout::hosts(2).nics(3).rate(400), "eth")
    }

    fn begin_exchange(&mut self, slices: usize) {
        self.ranks.iter_mut().for_each(|rank| rank.order(slices, slices));
    }

    #[track_caller]
    fn finish(&self) {
        assert_eq!([0, 1].map(|rank| self.ranks[rank].answer()), ["done"; 2]);
    }

    #[track_caller]
    fn exchange(&mut self, slices: usize) {
        self.begin_exchange(slices);
        self.finish();
    }

    /// The bytes that the second host has received on a NIC.
    fn traffic(&self, nic: usize) -> u64 {
        self.cluster.host(1).nic(nic).traffic().unwrap().1
    }

    /// Ends the ranks, and gives the warnings of both.
    fn warnings(self) -> Vec<String> {
        let outputs = self.ranks.map(|rank| rank.child.wait_with_output().unwrap());
        let logs = outputs.map(|output| String::from_utf8(output.stderr).unwrap());
        logs.concat().lines().filter(|line| line.contains("WARN")).map(String::from).collect()
    }

    #[track_caller]
    fn assert_one_warning(self, words: &[&str]) {
        let all = self.warnings();
        assert!(all.len() == 1 && words.iter().all(|word| all[0].contains(word)), "{all:#?}");
    }
}

#[test]
fn a_transfer_moves_off_a_nic_that_falls_silent_or_goes_down() {
    for is_silent in [true, false] {
        let Some(mut job) = Job::on_three_nics() else { return };
        job.begin_exchange(200);
        while job.traffic(1) < 1 << 20 {}
        let nic = job.cluster.host(1).nic(1);
        if is_silent { nic.cut() } else { nic.set_up(false) }.unwrap();
        job.finish();
        job.exchange(21);
        assert!(job.traffic(2) > 1 << 20);
        job.assert_one_warning(&["rank 0 to rank 1 (host host1", "on eth1", "resumed on eth2"]);
    }
}

#[test]
fn connections_that_are_reset_again_and_again_are_replaced() {
    let Some(mut job) = Job::start(Layout::hosts(2).nics(2), "eth") else { return };
    job.ranks[0].say("400 400 37");
    job.ranks[1].say("400 400 101");
    job.finish();
    job.assert_one_warning(&["failed on eth1", "resumed on eth1"]);
}

#[test]
fn a_rank_whose_call_has_ended_still_sends_again_what_was_lost() {
    let Some(mut job) = Job::on_three_nics() else { return };
    job.exchange(SIZES.len());
    job.cluster.host(0).nic(1).cut().unwrap();
    job.ranks[0].order(1, 0);
    assert_eq!(job.ranks[0].answer(), "done");
    job.ranks[1].order(0, 1);
    assert_eq!(job.ranks[1].answer(), "done");
    job.assert_one_warning(&["nothing got through for 0.5 s", "resumed on eth2"]);
}

#[test]
fn a_first_connection_goes_round_a_device_that_leads_nowhere() {
    let Some(mut job) = Job::on_three_nics() else { return };
    job.cluster.host(0).nic(1).cut().unwrap();
    job.exchange(14);
    job.assert_one_warning(&["failed on eth1", "resumed on eth2"]);
}

#[test]
fn a_late_or_frozen_peer_is_no_fault_of_the_network() {
    let Some(mut job) = Job::start(Layout::hosts(2).nics(2), "eth") else { return };
    job.exchange(7);
    job.ranks[0].order(21, 0);
    thread::sleep(2 * TIMEOUT);
    job.ranks[1].order(0, 21);
    job.finish();

    job.ranks[1].signal(libc::SIGSTOP);
    job.begin_exchange(21);
    thread::sleep(2 * TIMEOUT);
    job.ranks[1].signal(libc::SIGCONT);
    job.finish();
    assert_eq!(job.warnings(), [""; 0]);
}

#[test]
fn a_dead_peer_is_reported_and_not_waited_for() {
    let Some(mut job) = Job::on_three_nics() else { return };
    job.exchange(7);
    job.ranks[0].order(21, 21);
    job.ranks[1].signal(libc::SIGKILL);
    let answer = job.ranks[0].answer();
    assert!(answer.starts_with("Remote: rank 1 (host host1, pid "), "{answer}");
    assert_eq!(job.warnings(), [""; 0]);
}
