//! Aggregators on loopback, and members that reach them through the plugin's library.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{env, thread};

use ferrule_net::collnet::{self, Abi, CollNet, DataType, Group, OpKind, Reduction};
use ferrule_net::{Buffer, ErrorKind, Host, Memory, Region, Request, Result};
use ferrule_net_sharp::Aggregator;

const SECRET: (&str, &str) = ("FERRULE_AGGREGATOR_SECRET", "sesame");
const LOOPBACK: (&str, &str) = ("NCCL_SOCKET_IFNAME", "lo");
const DEADLINE: Duration = Duration::from_secs(60);
const SUM: Reduction = (DataType::Float32, OpKind::Sum);

struct Servers {
    list: String,
    log: mpsc::Receiver<String>,
}

impl Servers {
    fn start(count: usize, memory: usize) -> Self {
        let (lines, log) = mpsc::channel();
        let settings = Host::with_settings(&[LOOPBACK, SECRET, ("FERRULE_NET_SPEED", "1000")]);
        let host = Host::new(
            move |_, line| drop(lines.send(line.into())),
            move |name| settings.setting(name),
        );
        let start = |_| {
            let aggregator = Aggregator::bind("127.0.0.1:0", memory, host.clone()).unwrap();
            let address = aggregator.address().to_string();
            thread::spawn(|| aggregator.run());
            address
        };
        Self { list: Vec::from_iter((0..count).map(start)).join(","), log }
    }

    fn net(&self) -> Box<dyn CollNet> {
        load(None, &[("FERRULE_AGGREGATORS", &self.list), SECRET]).unwrap()
    }

    fn job(&self, members: usize) -> Vec<Member> {
        job(&*self.net(), members).unwrap()
    }

    /// The rest of the next line of the log that holds `words`.
    fn after(&self, words: &str) -> String {
        let mut lines = std::iter::repeat_with(|| self.log.recv_timeout(DEADLINE).expect(words));
        lines.find_map(|line| Some(line.split_once(words)?.1.into())).unwrap()
    }
}

fn load(abi: Option<Abi>, settings: &[(&str, &str)]) -> Result<Box<dyn CollNet>> {
    let library = env::current_exe().unwrap().with_file_name("libnccl_net_sharp.so");
    collnet::load(library, abi, &Host::with_settings(&[&[LOOPBACK], settings].concat()))
}

fn job(net: &dyn CollNet, members: usize) -> Result<Vec<Member>> {
    let (handles, applicants): (Vec<_>, Vec<_>) =
        (0..members).map(|_| net.listen(0).unwrap()).unzip();
    // The last comes first: the order of arrival must not matter.
    let joined = applicants.into_iter().enumerate().rev().map(|(member, one)| {
        Ok(Member { group: one.join(&handles, member)?, buffers: Vec::new(), request: None })
    });
    let mut members = joined.collect::<Result<Vec<_>>>()?;
    members.reverse();
    Ok(members)
}

struct Member {
    group: Box<dyn Group>,
    /// The input, then the output.
    buffers: Vec<f32>,
    request: Option<Request>,
}

impl Member {
    fn post(&mut self, input: &[f32], reduction: Reduction) {
        self.buffers = [input, &vec![f32::NAN; input.len()]].concat();
        let (start, bytes) = (self.buffers.as_mut_ptr().cast::<u8>(), size_of_val(input));
        // SAFETY: the buffers are left alone until the request is done or the group is dropped.
        unsafe {
            let region: Region = self.group.register(Memory::host(start, 2 * bytes)).unwrap();
            let [send, receive] = [0, bytes].map(|at| Buffer::new(start.add(at), bytes, region));
            self.request = Some(self.group.iallreduce(send, receive, reduction).unwrap().unwrap());
        }
    }

    fn is_done(&mut self) -> Result<bool> {
        if let Some(request) = self.request {
            self.request = self.group.test(request)?.is_none().then_some(request);
        }
        Ok(self.request.is_none())
    }

    fn output(&self) -> &[f32] {
        &self.buffers[self.buffers.len() / 2..]
    }
}

fn finish(members: &mut [Member]) -> Result<()> {
    let started = Instant::now();
    while !members.iter_mut().try_fold(true, |all, one| one.is_done().map(|done| all && done))? {
        assert!(started.elapsed() < DEADLINE, "no result in {DEADLINE:?}");
        thread::yield_now();
    }
    Ok(())
}

#[track_caller]
fn assert_sums(members: &mut [Member], count: usize) {
    let ramp = |factor: usize| Vec::from_iter((0..count).map(|i| (i % 4099 * factor) as f32));
    members.iter_mut().zip(1..).for_each(|(member, factor)| member.post(&ramp(factor), SUM));
    finish(members).unwrap();
    let sums = ramp((1..=members.len()).sum());
    assert!(members.iter().all(|member| member.output() == sums), "{count} elements");
}

#[track_caller]
fn assert_fails<T>(outcome: Result<T>, words: &str) -> ErrorKind {
    let Err(error) = outcome else { panic!("it succeeded, but should have said {words:?}") };
    assert!(error.message().contains(words), "{words:?} is not in: {error}");
    error.kind()
}

#[test]
fn aggregators_take_equal_shares() {
    let servers = Servers::start(4, 1 << 30);
    let mut members = servers.job(2);
    assert_eq!(members[0].group.speed_mbps(), Some(4 * 1000 / 2));
    assert_sums(&mut members, 1 << 20);
    drop(members);
    for _ in 0..4 {
        assert!(servers.after("ended: ").starts_with("1048576 bytes reduced"));
    }
}

#[test]
fn any_length_is_reduced_in_the_members_order() {
    let mut members = Servers::start(3, 1 << 30).job(3);
    for count in [1, 4095, 4097, 16_385, 49_153, 300_001] {
        assert_sums(&mut members, count);
        // Only ((a + b) + c) gives 1.
        for (member, value) in members.iter_mut().zip([1e30, -1e30, 1.0]).rev() {
            member.post(&vec![value; count], SUM);
        }
        finish(&mut members).unwrap();
        assert!(members.iter().flat_map(Member::output).all(|sum| *sum == 1.0));
    }
    for (op, result) in [(OpKind::Prod, 24.0), (OpKind::Max, 4.0), (OpKind::Min, 2.0)] {
        let inputs = members.iter_mut().zip([3.0, 4.0, 2.0]);
        inputs.for_each(|(member, value)| member.post(&[value], (DataType::Float32, op)));
        finish(&mut members).unwrap();
        assert!(members.iter().all(|member| member.output() == [result]), "{op}");
    }
}

#[test]
fn a_member_that_runs_ahead_is_held_back_while_other_jobs_go_on() {
    let servers = Servers::start(1, 1 << 20);
    let (mut slow, mut other) = (servers.job(2), servers.job(2));
    // Far more than the aggregator's memory and the kernel's buffers together.
    let count = 16 << 20;
    slow[0].post(&vec![1.0; count], SUM);
    for _ in 0..200 {
        assert!(!slow[0].is_done().unwrap());
        assert_sums(&mut other, 1000);
    }
    // Had the end of its input left already, this would not show in the result.
    slow[0].buffers[count - 1] = 5.0;
    slow[1].post(&vec![1.0; count], SUM);
    finish(&mut slow).unwrap();
    assert_eq!((slow[1].output()[0], slow[1].output()[count - 1]), (2.0, 6.0));
}

#[test]
fn a_job_that_does_not_fit_is_refused_until_another_has_ended() {
    let servers = Servers::start(1, 512 << 10);
    let mut first = servers.job(8);
    assert_fails(job(&*servers.net(), 2), "needs 192 KiB, and 127 KiB of --memory are free");
    assert_sums(&mut first, 100);
    drop(first);
    servers.after("has ended");
    assert_sums(&mut servers.job(8), 100);
}

#[test]
fn a_members_death_ends_its_own_job_and_no_other() {
    let servers = Servers::start(2, 1 << 30);
    let (mut doomed, mut other) = (servers.job(3), servers.job(2));
    doomed.iter_mut().for_each(|member| member.post(&vec![1.0; 4 << 20], SUM));
    drop(doomed.remove(1));
    for survivor in doomed.chunks_mut(1) {
        assert_eq!(assert_fails(finish(survivor), "member 1 at 127.0.0.1:"), ErrorKind::Closed);
    }
    assert_sums(&mut other, 100_000);
}

#[test]
fn a_job_whose_member_leaves_before_all_have_come_gives_its_memory_back() {
    let servers = Servers::start(1, 512 << 10);
    let (handle, applicant) = servers.net().listen(0).unwrap();
    drop(applicant.join(&[handle; 8], 0).unwrap());
    assert!(servers.after("has ended: 0 bytes reduced, then member 0").ends_with("left"));
    assert_sums(&mut servers.job(8), 100);
}

#[test]
fn members_in_different_calls_are_told_so() {
    let servers = Servers::start(1, 1 << 30);
    for (count, op) in [(2, OpKind::Sum), (1, OpKind::Max)] {
        let mut members = servers.job(2);
        members[0].post(&[1.0], SUM);
        members[1].post(&vec![1.0; count], (DataType::Float32, op));
        assert_eq!(
            assert_fails(finish(&mut members), "in different calls"),
            ErrorKind::InvalidUsage
        );
    }
}

#[test]
fn both_sides_need_the_same_secret() {
    let servers = Servers::start(1, 1 << 30);
    let list = ("FERRULE_AGGREGATORS", &*servers.list);
    let unset = Aggregator::bind("127.0.0.1:0", 1 << 20, Host::with_settings(&[LOOPBACK]));
    assert_fails(unset, "set FERRULE_AGGREGATOR_SECRET");
    assert_fails(load(None, &[list]), "set FERRULE_AGGREGATOR_SECRET");
    let wrong = load(None, &[list, (SECRET.0, "barley")]).unwrap();
    assert_fails(job(&*wrong, 1), "the secrets differ");
    servers.after("refused 127.0.0.1:");
    let jobs_own = load(None, &[list, ("FERRULE_SECRET", SECRET.1)]).unwrap();
    assert_sums(&mut job(&*jobs_own, 2).unwrap(), 10);
}

#[test]
fn a_server_that_is_no_aggregator_of_ours_is_refused() {
    let welcome = [&b"ferragg\x01"[..], &[0; 16], &[1, 0, 0, 0, 36], &[0; 11 + 36]].concat();
    let answers = [
        (b"SSH-2.0-Other\r\n".to_vec(), "no ferrule aggregator"),
        (welcome, "not know the secret"),
    ];
    for (answer, words) in answers {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap().to_string();
        thread::spawn(move || {
            let (mut stream, _) = listener.accept().unwrap();
            stream.write_all(&answer).unwrap();
            let _ = stream.read_to_end(&mut Vec::new());
        });
        let net = load(None, &[("FERRULE_AGGREGATORS", &address), SECRET]).unwrap();
        assert_fails(job(&*net, 1), words);
    }
}

#[test]
fn silent_and_babbling_strangers_hold_nobody_up() {
    let servers = Servers::start(1, 1 << 30);
    let mut strangers =
        Vec::from_iter((0..600).map(|_| TcpStream::connect(&servers.list).unwrap()));
    strangers[599].write_all(&[0xff; 200]).unwrap();
    servers.after("refused");
    assert_sums(&mut servers.job(2), 1000);
}

#[test]
fn bad_lists_of_aggregators_are_named() {
    for list in ["", ",", "host:port", "a:1,b:99999", ":7"] {
        assert_fails(
            load(None, &[("FERRULE_AGGREGATORS", list), SECRET]),
            "expected a list of HOST",
        );
    }
    let [one, other] = [1, 2].map(|count| Servers::start(count, 1 << 20).net().listen(0).unwrap());
    assert_fails(one.1.join(&[one.0, other.0], 0), "for member 0, but not for member 1");
}

#[test]
fn nccls_tables_of_every_version_work_too() {
    // Through those the plugin reads the environment, so the test runs again with one of its own.
    if env::var_os("FERRULE_TEST_TABLES").is_none() {
        let servers = Servers::start(2, 1 << 30);
        let mut again = Command::new(env::current_exe().unwrap());
        again.arg("nccls_tables").envs([LOOPBACK, SECRET, ("FERRULE_TEST_TABLES", "1")]);
        let output = again.env("FERRULE_AGGREGATORS", &servers.list).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
        return (0..2 * 7).for_each(|_| drop(servers.after("has its 3 members")));
    }
    for version in 6..=12 {
        let net = load(Some(Abi::Nccl(version)), &[]).unwrap();
        assert_eq!((net.name(), &*net.devices()[0].name), ("Aggregators", "lo"));
        assert!(net.supports(SUM) && !net.supports((DataType::Int8, OpKind::Avg)));
        assert_sums(&mut job(&*net, 3).unwrap(), 100_001);
    }
}
