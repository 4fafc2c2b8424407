//! Strangers on the control port do not keep a job's ranks out.

use ferrule_base::Rank;
use ferrule_base::settings::{Settings, Variables};
use ferrule_transport::{Joining, UniqueId};
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::process::Command;
use std::time::{Duration, Instant};

const DEADLINE: Duration = Duration::from_secs(60);
/// Makes this program the second rank, with the id in hexadecimal.
const SECOND_RANK: &str = "STRANGERS_TEST_ID";

fn join(id: &UniqueId, rank: u32, settings: &Settings) {
    let joining = Joining::new(id.into(), Rank(rank), 2, Vec::new(), settings).unwrap();
    let start = Instant::now();
    while joining.poll().unwrap().is_none() {
        assert!(start.elapsed() < DEADLINE, "still waiting for {}", joining.absent());
        std::thread::sleep(Duration::from_millis(1));
    }
}

#[test]
fn silence_and_garbage_are_turned_away_and_the_job_starts() {
    let mut variables = Variables::default();
    variables.set("NCCL_SOCKET_IFNAME", "lo");
    let (settings, _) = Settings::new(variables).unwrap();
    if let Ok(hex) = std::env::var(SECOND_RANK) {
        let bytes = std::array::from_fn(|at| u8::from_str_radix(&hex[2 * at..][..2], 16).unwrap());
        return join(&UniqueId::from_bytes(&bytes).unwrap(), 1, &settings);
    }

    let id = UniqueId::new(&settings).unwrap();
    let described = format!("{id:?}");
    let port: SocketAddr =
        described.rsplit(' ').next().unwrap().trim_end_matches(')').parse().unwrap();
    assert!(port.ip().is_loopback());
    let descriptors = || std::fs::read_dir("/proc/self/fd").unwrap().count();
    let before = descriptors();
    let silent: Vec<_> = (0..1000).map(|_| TcpStream::connect(port).unwrap()).collect();
    let mut talker = TcpStream::connect(port).unwrap();
    talker.set_read_timeout(Some(DEADLINE)).unwrap();
    talker.write_all(&[0xff; 200]).unwrap();
    let answer = talker.read(&mut [0; 64]).map_err(|error| error.kind());
    assert!(matches!(answer, Ok(0) | Err(std::io::ErrorKind::ConnectionReset)), "{answer:?}");
    // The talker came last, so all have been accepted.
    let kept = descriptors() - before - silent.len() - 1;
    assert!(kept < 600, "{kept} strangers are kept");

    let hex: String = id.to_bytes().iter().map(|byte| format!("{byte:02x}")).collect();
    let mut second = Command::new(std::env::current_exe().unwrap());
    let second = second.env(SECOND_RANK, hex).stdout(std::process::Stdio::null()).spawn();
    join(&id, 0, &settings);
    assert!(second.unwrap().wait().unwrap().success());
    drop(silent);
}
