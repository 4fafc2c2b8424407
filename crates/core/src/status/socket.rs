//! The socket on which a process answers `ferrule status`.
//!
//! It is an abstract Unix socket, so a crash leaves nothing behind. Those have no permissions, so
//! each end asks the kernel who the other is, and talks only to its own user. A connection carries
//! one query and one reply, each ended by a shutdown.

use super::{Joiner, Report, Silent};
use ferrule_transport::process::Descriptor;
use rustix::io::{Errno, retry_on_intr};
use rustix::net::sockopt::{Timeout, set_socket_timeout, socket_peercred};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::geteuid;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::io;
use std::time::{Duration, SystemTime};

/// Starts each message. Raised whenever a query or a reply changes.
const FORMAT: u8 = 1;
/// How long a process waits for other ranks to report.
pub(crate) const PEER_WAIT: Duration = Duration::from_secs(2);
/// How long either end waits for the other, beyond that.
const PATIENCE: Duration = Duration::from_secs(2);
/// Room for naming every rank of a huge job, and for their reports.
const LONGEST_QUERY: usize = 16 << 20;
const LONGEST_REPLY: usize = 1 << 30;

#[derive(Serialize, Deserialize)]
pub(crate) struct Query {
    /// How many of each rank's latest calls are wanted.
    pub calls: u32,
    /// A communicator, and some of its ranks to ask. `None` for the process's own ranks.
    pub peers: Option<(String, Vec<u32>)>,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Reply {
    pub reports: Vec<Report>,
    pub joiners: Vec<Joiner>,
    pub silent: Vec<Silent>,
}

/// How the names of this user's sockets start. The process id follows.
fn prefix() -> String {
    format!("ferrule-status-{}-", geteuid().as_raw())
}

fn new_socket(flags: SocketFlags) -> io::Result<Descriptor> {
    let flags = flags | SocketFlags::CLOEXEC;
    Ok(Descriptor::open(|| net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None))?)
}

pub(crate) struct Listener(Descriptor);

impl Listener {
    pub(crate) fn bind() -> io::Result<Self> {
        // Containers that share a network may use the same process id.
        let unique = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().subsec_nanos();
        let name = format!("{}{}-{unique:x}", prefix(), std::process::id());
        let socket = new_socket(SocketFlags::NONBLOCK)?;
        net::bind(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
        net::listen(&socket, BACKLOG)?;
        Ok(Self(socket))
    }

    /// A caller of this user's, if one is waiting. Others are hung up on, unread.
    pub(crate) fn accept(&self) -> Option<Stream> {
        let accept = |_| Descriptor::open(|| net::accept_with(&self.0, SocketFlags::CLOEXEC)).ok();
        (0..BACKLOG).map_while(accept).find_map(|socket| Stream::new(socket, PATIENCE).ok())
    }
}

const BACKLOG: i32 = 64;

/// A process that can be asked.
pub(super) struct Address {
    pub pid: u32,
    name: String,
}

impl Address {
    /// Those of this user, in this network namespace.
    pub(super) fn all() -> io::Result<Vec<Self>> {
        // Other programs' names need not be text.
        let (table, prefix) = (std::fs::read("/proc/net/unix")?, prefix());
        let address = |line: &str| {
            let name = line.split_whitespace().nth(7)?.strip_prefix('@')?;
            let pid = name.strip_prefix(&prefix)?.split_once('-')?.0.parse().ok()?;
            Some(Self { pid, name: name.into() })
        };
        let mut all: Vec<_> = String::from_utf8_lossy(&table).lines().filter_map(address).collect();
        all.sort_by(|a, b| (a.pid, &a.name).cmp(&(b.pid, &b.name)));
        all.dedup_by(|a, b| a.name == b.name);
        Ok(all)
    }

    pub(super) fn ask(&self, query: &Query) -> io::Result<Reply> {
        let socket = new_socket(SocketFlags::empty())?;
        let address = SocketAddrUnix::new_abstract_name(self.name.as_bytes())?;
        set_socket_timeout(&socket, Timeout::Send, Some(PATIENCE))?;
        retry_on_intr(|| net::connect(&socket, &address))?;
        let waits = if query.peers.is_some() { 2 * PEER_WAIT } else { Duration::ZERO };
        let stream = Stream::new(socket, PATIENCE + waits)?;
        stream.send(query)?;
        stream.receive(LONGEST_REPLY)
    }
}

/// A connection whose other end is this user's.
pub(crate) struct Stream(Descriptor);

impl Stream {
    fn new(socket: Descriptor, patience: Duration) -> io::Result<Self> {
        if socket_peercred(&socket)?.uid != geteuid() {
            return Err(io::Error::new(io::ErrorKind::PermissionDenied, "it is another user's"));
        }
        set_socket_timeout(&socket, Timeout::Recv, Some(patience))?;
        set_socket_timeout(&socket, Timeout::Send, Some(patience))?;
        Ok(Self(socket))
    }

    /// Reads a query and sends its reply.
    pub(crate) fn serve(self, answer: impl FnOnce(Query) -> Reply) {
        // A caller of another version learns of that from the format of any reply.
        let reply = self.receive(LONGEST_QUERY).map(answer).unwrap_or_default();
        // One that has left has no use for an error.
        let _ = self.send(&reply);
    }

    fn send(&self, message: &impl Serialize) -> io::Result<()> {
        let bytes = postcard::to_extend(message, vec![FORMAT]).map_err(io::Error::other)?;
        let mut rest = &bytes[..];
        while !rest.is_empty() {
            rest = &rest[retry_on_intr(|| net::send(&self.0, rest, net::SendFlags::NOSIGNAL))?..];
        }
        Ok(net::shutdown(&self.0, net::Shutdown::Write)?)
    }

    fn receive<T: DeserializeOwned>(&self, longest: usize) -> io::Result<T> {
        let (mut bytes, mut piece) = (Vec::new(), [0; 16 << 10]);
        loop {
            match retry_on_intr(|| rustix::io::read(&self.0, &mut piece))? {
                0 => break,
                _ if bytes.len() > longest => return Err(Errno::MSGSIZE.into()),
                length => bytes.extend_from_slice(&piece[..length]),
            }
        }
        match bytes.split_first() {
            Some((&FORMAT, message)) => postcard::from_bytes(message).map_err(io::Error::other),
            Some(_) => Err(io::Error::other("it runs another version of Ferrule")),
            None => Err(io::ErrorKind::UnexpectedEof.into()),
        }
    }
}
