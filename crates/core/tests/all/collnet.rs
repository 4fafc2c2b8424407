//! All-reduce through networks that reduce: a C plugin of each version, and our aggregators.

use crate::harness::{assert_fails, assert_works, config, ranks};
use ferrule::{Communicator, Config, ErrorKind, Op};
use ferrule_net::Host;
use ferrule_net_sharp::Aggregator;
use std::ffi::{CStr, CString};
use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicI64, Ordering::SeqCst};
use std::sync::{Mutex, mpsc};
use std::time::Duration;

/// Unequal hosts, whose ranks are numbered in no order.
const HOSTS: [&str; 6] = ["b", "a", "b", "c", "a", "b"];
const SIZE: u32 = HOSTS.len() as u32;
const COUNTS: [usize; 4] = [1, 17, 70_001, 1_200_003];

fn on_its_host(rank: u32, algorithm: &str, plugin: &str) -> Config {
    let config = config().setting("NCCL_HOSTID", HOSTS[rank as usize]);
    config.setting("NCCL_ALGO", algorithm).setting("NCCL_NET_PLUGIN", plugin)
}

/// Sums and averages each of [`COUNTS`], and gives the number of elements in all.
fn sum_and_average(world: &Communicator) -> usize {
    let rank = world.rank() as i32;
    for count in COUNTS {
        let mut data = Vec::from_iter((0..count as i32).map(|index| index + 2 * rank));
        let mut sums = vec![0; count];
        world.all_reduce(&data, &mut sums, Op::Sum).unwrap();
        assert!(sums.into_iter().eq((0..count as i32).map(|index| 6 * index + 30)), "{count}");
        world.all_reduce_in_place(&mut data, Op::Avg).unwrap();
        assert!(data.into_iter().eq(5..count as i32 + 5), "{count}");
    }
    2 * COUNTS.iter().sum::<usize>()
}

/// `tests/c/collnet.c`, built for one version and loaded.
struct CPlugin(String);

impl CPlugin {
    fn new(name: &str, version: u32) -> Self {
        let path = format!("{}/libcollnet-{name}-{version}.so", env!("CARGO_TARGET_TMPDIR"));
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/c/collnet.c");
        let mut cc = Command::new("cc");
        cc.args(["-shared", "-fPIC", "-O1", &format!("-DV={version}"), "-o", &path]).arg(source);
        assert!(cc.status().unwrap().success(), "{cc:?} failed");
        Self(path)
    }

    fn counter(&self, name: &CStr) -> &AtomicI64 {
        let path = CString::new(self.0.clone()).unwrap();
        // SAFETY: the library is our own and stays loaded, and its counters are atomic longs.
        unsafe {
            let library = libc::dlopen(path.as_ptr(), libc::RTLD_NOW);
            libc::dlsym(library, name.as_ptr()).cast::<AtomicI64>().as_ref().unwrap()
        }
    }
}

#[test]
fn a_c_plugin_of_each_version_reduces_what_it_can_and_the_rest_falls_back() {
    for version in 6..=12 {
        let plugin = CPlugin::new("sound", version);
        let algorithm = ["CollNetChain", "CollNetDirect"][version as usize % 2];
        let elements = ranks(
            SIZE,
            |rank| on_its_host(rank, algorithm, &plugin.0),
            |world| {
                let (mut wrong_type, mut wrong_operator) = ([1.5_f32], [world.rank() as i32]);
                world.all_reduce_in_place(&mut wrong_type, Op::Sum).unwrap();
                world.all_reduce_in_place(&mut wrong_operator, Op::Max).unwrap();
                assert_eq!((wrong_type, wrong_operator), ([9.0], [5]));
                sum_and_average(&world)
            },
        );
        // Ahead of a call's data go 64 elements, on each of the two channels that it uses.
        let votes = plugin.counter(c"elements").load(SeqCst) - elements[0] as i64;
        let calls = 2 * COUNTS.len() as i64;
        assert!(
            votes % 64 == 0 && (calls..=2 * calls).contains(&(votes / 64)),
            "v{version}: {votes}"
        );
        assert_eq!(plugin.counter(c"open_objects").load(SeqCst), 0, "v{version}");
    }
}

#[test]
fn each_type_and_operator_that_falls_back_is_named_in_one_warning() {
    // The log is the process's, so the ranks get a process of their own.
    if std::env::var_os("COLLNET_TEST_CHILD").is_some() {
        let plugin = CPlugin::new("warning", 12);
        let config = |rank| on_its_host(rank, "CollNet", &plugin.0);
        ranks(SIZE, config, |world| {
            for count in [1, 2] {
                world.all_reduce_in_place(&mut vec![1.5_f32; count], Op::Sum).unwrap();
                world.all_reduce_in_place(&mut vec![1_i32; count], Op::Max).unwrap();
                world.all_reduce_in_place(&mut vec![1_i32; count], Op::Sum).unwrap();
            }
        });
        return;
    }
    let mut child = Command::new(std::env::current_exe().unwrap());
    child.args(["--exact", std::thread::current().name().unwrap()]).env("COLLNET_TEST_CHILD", "1");
    let output = child.env_remove("NCCL_DEBUG").output().unwrap();
    let log = String::from_utf8_lossy(&output.stderr);
    let warnings = log.lines().filter_map(|line| Some(line.split_once("WARN CollNet ")?.1));
    let expected = ["sum on float32", "max on int32"].map(|what| {
        format!("was asked for, but the network cannot do {what}; using other algorithms")
    });
    assert!(output.status.success() && warnings.eq(&expected), "{output:?}");
}

#[test]
fn if_one_host_cannot_join_all_go_without() {
    let plugin = CPlugin::new("refusing", 10);
    plugin.counter(c"refuses").store(1, SeqCst);
    let config = |rank| on_its_host(rank, "CollNet", &plugin.0);
    ranks(SIZE, config, |world| sum_and_average(&world));
    assert_eq!(plugin.counter(c"elements").load(SeqCst), 0);
    assert_eq!(plugin.counter(c"open_objects").load(SeqCst), 0);
}

/// Aggregators on threads of this process.
struct Aggregators {
    list: String,
    log: Mutex<mpsc::Receiver<String>>,
}

impl Aggregators {
    fn start(count: usize) -> Self {
        let (lines, log) = mpsc::channel();
        let settings = [("NCCL_SOCKET_IFNAME", "lo"), ("FERRULE_AGGREGATOR_SECRET", "sesame")];
        let settings = Host::with_settings(&settings);
        let host = Host::new(
            move |_, line| drop(lines.send(line.into())),
            move |name| settings.setting(name),
        );
        let start = |_| {
            let aggregator = Aggregator::bind("127.0.0.1:0", 1 << 30, host.clone()).unwrap();
            let address = aggregator.address().to_string();
            std::thread::spawn(|| aggregator.run());
            address
        };
        Self { list: Vec::from_iter((0..count).map(start)).join(","), log: log.into() }
    }

    fn config(&self, rank: u32, algorithm: &str) -> Config {
        let plugin = std::env::current_exe().unwrap().with_file_name("libnccl_net_sharp.so");
        on_its_host(rank, algorithm, plugin.to_str().unwrap())
            .setting("FERRULE_AGGREGATORS", &self.list)
            .setting("FERRULE_AGGREGATOR_SECRET", "sesame")
    }

    /// The bytes that the next `jobs` to end have reduced.
    fn reduced(&self, jobs: usize) -> usize {
        let log = self.log.lock().unwrap();
        let lines = std::iter::from_fn(|| Some(log.recv_timeout(Duration::from_secs(60)).unwrap()));
        let bytes = |line: String| line.split_once("ended: ")?.1.split(' ').next()?.parse().ok();
        lines.filter_map::<usize, _>(bytes).take(jobs).sum()
    }
}

#[test]
fn aggregators_reduce_each_byte_once_by_chain_and_directly() {
    let aggregators = Aggregators::start(3);
    for algorithm in ["CollNetChain", "CollNetDirect"] {
        let config = |rank| aggregators.config(rank, algorithm);
        let elements = ranks(SIZE, config, |world| sum_and_average(&world));
        // Each of two channels is a job at each aggregator.
        assert_eq!(aggregators.reduced(2 * 3), 4 * elements[0], "{algorithm}");
    }
}

#[test]
fn communicators_that_are_split_off_have_collnets_of_their_own() {
    let aggregators = Aggregators::start(1);
    ranks(
        SIZE,
        |rank| aggregators.config(rank, "CollNet"),
        |world| assert_works(&world.split(Some(world.rank() % 2), 0).unwrap().unwrap()),
    );
    assert_eq!(aggregators.reduced(3 * 2), 2 * 400);
}

#[test]
fn hosts_whose_calls_differ_get_both_calls_and_no_result() {
    let (aggregators, plugin) = (Aggregators::start(2), CPlugin::new("quarrelling", 11));
    // The network is asked for the same sum in the first, and for a longer one in the second.
    let quarrels = [(3, Op::Avg, "(3 x int32, avg)"), (100_000, Op::Sum, "(100000 x int32, sum)")];
    for (count, op, words) in quarrels {
        for is_switch in [false, true] {
            let config = |rank| match is_switch {
                true => on_its_host(rank, "CollNetDirect", &plugin.0),
                false => aggregators.config(rank, "CollNetChain"),
            };
            ranks(SIZE, config, |world| {
                assert_works(&world);
                let is_odd = HOSTS[world.rank() as usize] == "a";
                let (count, op) = if is_odd { (count, op) } else { (3, Op::Sum) };
                let outcome = world.all_reduce_in_place(&mut vec![1; count], op);
                assert_fails(
                    outcome,
                    ErrorKind::InvalidUsage,
                    &["(3 x int32, sum) as call 1", words],
                );
            });
        }
    }
}

#[test]
fn a_switch_that_adds_wrongly_gives_an_error_and_no_result() {
    let plugin = CPlugin::new("wrong", 9);
    plugin.counter(c"adds_wrongly").store(1, SeqCst);
    ranks(
        2,
        |rank| on_its_host(rank, "CollNet", &plugin.0),
        |world| {
            let outcome = world.all_reduce_in_place(&mut [1, 2, 3], Op::Sum);
            assert_fails(outcome, ErrorKind::InvalidUsage, &["AllReduce", "adds wrongly"]);
        },
    );
}

#[test]
fn a_host_that_leaves_fails_the_others_calls() {
    let aggregators = Aggregators::start(2);
    ranks(
        2,
        |rank| aggregators.config(rank, "CollNet"),
        |world| {
            assert_works(&world);
            if world.rank() == 0 {
                let outcome = world.all_reduce_in_place(&mut vec![1; 1 << 20], Op::Sum);
                assert_fails(outcome, ErrorKind::Remote, &["AllReduce"]);
            }
        },
    );
}
