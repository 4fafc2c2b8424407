//! The testbed does to packets and processes what it says.

use ferrule_testbed::{Host, Layout, Nic};
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

/// Whether `to` answers `from`. No port is open there, so its answer is a refusal.
fn answers(from: &Host, to: Nic<'_>, seconds: &str) -> bool {
    let connect = format!("exec 3<>/dev/tcp/{}/9", to.address());
    let mut command = from.command("timeout");
    let output = command.args([seconds, "bash", "-c", &connect]).env("LC_ALL", "C").output();
    String::from_utf8_lossy(&output.unwrap().stderr).contains("refused")
}

#[test]
fn hosts_are_machines_of_their_own() {
    let Some(cluster) = Layout::hosts(2).nics(2).rate(100).start_or_skip() else { return };
    let both = |script| [0, 1].map(|host| cluster.host(host).shell(script).unwrap());
    assert_eq!(both("uname -n"), ["host0\n", "host1\n"]);
    assert_eq!(both("touch /dev/shm/$(uname -n); ls /dev/shm"), ["host0\n", "host1\n"]);
    cluster.host(1).hide_the_shared_kernel().unwrap();
    let [first, second] = both("cat /proc/sys/kernel/random/boot_id");
    assert_ne!(first, second);
    assert!(both("cat /sys/class/net/eth1/operstate").iter().all(|state| state == "up\n"));
    assert!(both("tc qdisc show dev eth1").iter().all(|queue| queue.contains("rate 100Mbit")));
}

#[test]
fn a_nic_that_is_cut_or_down_is_silent_until_it_is_mended() {
    let Some(cluster) = Layout::hosts(2).nics(2).start_or_skip() else { return };
    let (from, [spare, nic]) = (cluster.host(0), [0, 1].map(|nic| cluster.host(1).nic(nic)));
    let before = nic.traffic().unwrap();
    assert!(answers(from, nic, "60") && nic.traffic().unwrap() > before);
    nic.cut().unwrap();
    assert!(!answers(from, nic, "0.2") && answers(from, spare, "60"));
    nic.reconnect().unwrap();
    assert!(answers(from, nic, "60"));
    nic.set_up(false).unwrap();
    assert!(!answers(from, nic, "0.2"));
    nic.set_up(true).unwrap();
    assert!(answers(from, nic, "60"));
}

#[test]
fn nothing_outlives_an_owner_that_is_killed() {
    const OWNER: &str = "TESTBED_OWNER";
    let Some(cluster) = Layout::hosts(1).start_or_skip() else { return };
    if std::env::var_os(OWNER).is_some() {
        cluster
            .host(0)
            .command("sh")
            .args(["-c", "sleep 600 & echo started; wait"])
            .status()
            .unwrap();
        return;
    }
    let mut owner = Command::new(std::env::current_exe().unwrap());
    owner.arg("nothing_outlives").env(OWNER, "1").stdout(Stdio::piped());
    let mut owner = owner.spawn().unwrap();
    let mut lines = BufReader::new(owner.stdout.take().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().ends_with("started")));
    owner.kill().unwrap();
    owner.wait().unwrap();
    // The pipe ends when the last process that holds it does.
    let start = Instant::now();
    lines.for_each(drop);
    assert!(start.elapsed() < Duration::from_secs(300));
}
