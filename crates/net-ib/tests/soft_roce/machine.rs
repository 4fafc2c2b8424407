//! The virtual machine: its programs, its links, and what crosses them.

use std::ffi::OsStr;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};
use std::{fs, thread};

pub(crate) fn dist(place: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).unwrap().join("dist").join(place)
}

/// A program on `dist/`, with host ranks and a deadline.
pub(crate) fn program(path: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new("timeout");
    command.args(["--kill-after=5", "400"]).arg(path).env("LD_LIBRARY_PATH", dist("lib"));
    command.env("NCCL_SOCKET_IFNAME", "lo").env("NCCL_CONF_FILE", "/dev/null");
    command.env("FERRULE_DEVICE", "host");
    command
}

/// Whether a command succeeded, and all that it printed.
pub(crate) fn outcome(command: &mut Command) -> (bool, String) {
    let output = command.output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into();
    (output.status.success(), text)
}

pub(crate) fn succeed(command: &mut Command) -> String {
    let (succeeded, text) = outcome(command);
    assert!(succeeded, "{command:?} failed:\n{text}");
    text
}

#[track_caller]
pub(crate) fn assert_says(text: impl ToString, phrases: &[&str]) {
    let text = text.to_string();
    phrases.iter().for_each(|phrase| assert!(text.contains(phrase), "no {phrase:?} in: {text}"));
}

pub(crate) fn shell(script: &str) -> String {
    let root = fs::read_to_string("/proc/mounts").unwrap();
    assert!(root.starts_with("host / 9p "), "these tests run only under `cargo xtask rdma`");
    succeed(Command::new("sh").args(["-ec", script]))
}

/// Polls until there is an answer.
pub(crate) fn wait<T>(mut poll: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(180);
    loop {
        if let Some(answer) = poll() {
            return answer;
        }
        assert!(Instant::now() < deadline, "the wait passed its deadline");
        thread::sleep(Duration::from_micros(200));
    }
}

/// A script that puts the machine right again when this is dropped.
pub(crate) struct Undo(pub(crate) &'static str);

impl Drop for Undo {
    fn drop(&mut self) {
        shell(self.0);
        let is_ready = |port: &ferrule_net_ib::Port| port.is_active() && port.gids.len() == 2;
        wait(|| ferrule_net_ib::ports("/sys".as_ref()).iter().all(is_ready).then_some(()));
    }
}

pub(crate) fn bytes_sent(interface: &str) -> u64 {
    let counter = format!("/sys/class/net/{interface}/statistics/tx_bytes");
    fs::read_to_string(counter).unwrap().trim().parse().unwrap()
}

/// The headers of a RoCE v2 packet.
#[derive(Debug)]
pub(crate) struct Packet {
    pub(crate) is_ipv6: bool,
    pub(crate) traffic_class: u8,
    pub(crate) opcode: u8,
    pub(crate) queue_pair: u32,
}

/// The RoCE packets that arrive at `veth1` during `traffic`.
pub(crate) fn packets_during(traffic: impl FnOnce()) -> Vec<Packet> {
    const ROCE_PORT: [u8; 2] = 4791_u16.to_be_bytes();
    let all = (libc::ETH_P_ALL as u16).to_be();
    // SAFETY: the calls get valid arguments, and the descriptor is new.
    let socket = unsafe {
        let fd = libc::socket(libc::AF_PACKET, libc::SOCK_DGRAM | libc::SOCK_NONBLOCK, 0);
        let mut at: libc::sockaddr_ll = std::mem::zeroed();
        (at.sll_family, at.sll_protocol) = (libc::AF_PACKET as u16, all);
        at.sll_ifindex = libc::if_nametoindex(c"veth1".as_ptr()) as i32;
        let on: *const i32 = &1;
        libc::setsockopt(fd, libc::SOL_PACKET, libc::PACKET_IGNORE_OUTGOING, on.cast(), 4);
        assert_eq!(libc::bind(fd, (&raw const at).cast(), size_of_val(&at) as u32), 0);
        OwnedFd::from_raw_fd(fd)
    };
    traffic();
    let (mut packets, mut ip) = (Vec::new(), [0_u8; 64]);
    // SAFETY: the pointer and length are those of `ip`.
    while unsafe { libc::recv(socket.as_raw_fd(), ip.as_mut_ptr().cast(), ip.len(), 0) } > 0 {
        let is_ipv6 = ip[0] >> 4 == 6;
        let (udp, transport) = ip[if is_ipv6 { 40 } else { 20 }..].split_at(8);
        if udp[2..4] == ROCE_PORT {
            packets.push(Packet {
                is_ipv6,
                traffic_class: if is_ipv6 { ip[0] << 4 | ip[1] >> 4 } else { ip[1] },
                opcode: transport[0],
                queue_pair: u32::from_be_bytes([0, transport[5], transport[6], transport[7]]),
            });
        }
    }
    packets
}
