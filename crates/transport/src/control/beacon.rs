//! Finding rank 0 when all that the ranks share is a host, a port and perhaps a secret.
//!
//! While its meeting is on, rank 0 listens there. It tells each caller where the desk is and a
//! random salt, and hangs up: it reads nothing, so strangers cost it nothing. The job's secret is
//! derived from the salt and `FERRULE_SECRET`, and from then on all is as with any unique id.

use super::id::{Secret, UniqueId};
use super::wire::{Endpoint, MAGIC, VERSION};
use crate::process::{self, Descriptor, lock, random};
use crate::{Error, Result};
use ferrule_base::settings::Settings;
use ferrule_base::{ErrorKind, info, stable_hash, warn};
use rustix::net::{self, SendFlags, SocketFlags};
use serde::{Deserialize, Serialize};
use std::fmt;
use std::io::{self, Read};
use std::net::{IpAddr, SocketAddr, TcpStream, ToSocketAddrs};
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

/// How long one address may take to connect, and then to speak: at first, and in the end.
const PATIENCE: (Duration, Duration) = (Duration::from_millis(200), Duration::from_secs(4));
const ANNOUNCEMENT_LIMIT: u64 = 1024;

/// Where rank 0 makes itself known.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rendezvous {
    host: String,
    ports: Vec<u16>,
    job: u64,
}

impl Rendezvous {
    /// At the first of `ports` that is free on `host`, which is a name or an address. The name of
    /// the `job` tells it from others that may have taken some of those ports.
    pub fn new(host: &str, ports: Vec<u16>, job: &str) -> Self {
        Self { host: host.into(), ports, job: stable_hash(job.as_bytes()) }
    }

    /// What `NCCL_COMM_ID` says, if it is set.
    pub fn from_settings(settings: &Settings) -> Option<Self> {
        let (host, port) = settings.comm_id.clone()?;
        Some(Self { host, ports: vec![port], job: 0 })
    }

    pub(super) fn secret(settings: &Settings) -> Secret {
        Secret([0; 32]).derive(settings.secret.as_deref().unwrap_or_default().as_bytes())
    }

    /// The host's addresses. It may block for as long as the name service does.
    fn resolve(&self) -> io::Result<Vec<SocketAddr>> {
        Ok((self.host.as_str(), 0).to_socket_addrs()?.collect())
    }
}

impl fmt::Display for Rendezvous {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.ports[..] {
            [first, _, ..] => {
                write!(f, "{}, one of {} ports from {first}", self.host, self.ports.len())
            }
            [port] => write!(f, "{}, port {port}", self.host),
            [] => f.write_str(&self.host),
        }
    }
}

/// It follows the magic and the version.
#[derive(Serialize, Deserialize)]
pub(super) struct Announcement {
    job: u64,
    salt: [u8; 16],
    desk: Endpoint,
}

impl Announcement {
    /// `None` for what is no announcement.
    pub(super) fn read(bytes: &[u8]) -> Option<Result<Self>> {
        let (version, rest) = bytes.strip_prefix(&MAGIC)?.split_first_chunk()?;
        match u16::from_le_bytes(*version) {
            VERSION => postcard::from_bytes(rest).ok().map(Ok),
            other => Some(Err(Error::new(
                ErrorKind::InvalidUsage,
                format_args!(
                    "rank 0 speaks wire version {other}, and this library {VERSION}; all ranks must load the same library"
                ),
            ))),
        }
    }

    pub(super) fn id(&self, secret: Secret) -> UniqueId {
        UniqueId::at(secret.derive(&self.salt), &self.desk)
    }
}

/// Rank 0's side.
pub(super) struct Beacon {
    rendezvous: Rendezvous,
    announcement: Vec<u8>,
    own_addresses: Vec<IpAddr>,
    has_secret: bool,
    /// The name service is asked on another thread, so that init can be aborted meanwhile.
    resolved: Receiver<io::Result<Vec<SocketAddr>>>,
    listeners: Vec<Descriptor>,
}

impl Beacon {
    /// Also gives the id that those who find it will work out.
    pub(super) fn new(
        rendezvous: Rendezvous,
        secret: Secret,
        desk: &Endpoint,
        settings: &Settings,
    ) -> Result<(Self, UniqueId)> {
        let announcement =
            Announcement { job: rendezvous.job, salt: random()?, desk: desk.clone() };
        let ((answer, resolved), asked) = (mpsc::channel(), rendezvous.clone());
        process::spawn("ferrule-lookup", move || drop(answer.send(asked.resolve())))?;
        let preamble = [&MAGIC[..], &VERSION.to_le_bytes()].concat();
        let beacon = Self {
            rendezvous,
            announcement: postcard::to_extend(&announcement, preamble).expect("a vector takes it"),
            own_addresses: desk.addresses.clone(),
            has_secret: settings.secret.is_some(),
            resolved,
            listeners: Vec::new(),
        };
        Ok((beacon, announcement.id(secret)))
    }

    /// Answers those who have called, as long as the meeting `is_on`. A caller after that is
    /// looking for the next one.
    pub(super) fn poll(&mut self, is_on: impl Fn() -> bool) -> Result<()> {
        if let Ok(resolved) = self.resolved.try_recv() {
            self.listen(resolved)?;
        }
        for listener in &self.listeners {
            let accept =
                || net::accept_with(listener, SocketFlags::NONBLOCK | SocketFlags::CLOEXEC);
            // A flood of callers must not keep this thread from its other work.
            for caller in std::iter::from_fn(|| Descriptor::open(accept).ok()).take(1024) {
                if is_on() {
                    // One that does not get it calls again.
                    let _ = net::send(&caller, &self.announcement, SendFlags::NOSIGNAL);
                }
            }
        }
        Ok(())
    }

    fn listen(&mut self, resolved: io::Result<Vec<SocketAddr>>) -> Result<()> {
        let Rendezvous { host, ports, .. } = &self.rendezvous;
        let mut addresses = resolved.unwrap_or_else(|cause| {
            warn!(
                "rank 0 cannot look up {host}, the name by which the others are to find it: {cause}"
            );
            Vec::new()
        });
        // Elsewhere the name may stand for another of our addresses: here it is often loopback's.
        if host.parse::<IpAddr>().is_err() && host != "localhost" {
            addresses.extend(self.own_addresses.iter().map(|&ip| SocketAddr::new(ip, 0)));
        }
        addresses.sort_unstable();
        addresses.dedup();
        addresses.retain(|&address| std::net::UdpSocket::bind(address).is_ok());
        let mut why = format!("{host} is not an address of its host, and rank 0 must run there");
        for &port in ports.iter().filter(|_| !addresses.is_empty()) {
            let bind = |mut address: SocketAddr| {
                address.set_port(port);
                Descriptor::open(|| ferrule_net_socket::bind_listener(address, None))
            };
            match addresses.iter().copied().map(bind).collect() {
                Ok(listeners) => {
                    self.listeners = listeners;
                    info!(Bootstrap, "Bootstrap: rank 0 is at {host}, port {port}");
                    if !self.has_secret && !addresses.iter().all(|each| each.ip().is_loopback()) {
                        warn!(
                            "anyone who can reach {host}, port {port}, can join this job: set FERRULE_SECRET on all ranks"
                        );
                    }
                    return Ok(());
                }
                Err(cause) => why = cause.to_string(),
            }
        }
        let place = &self.rendezvous;
        Err(Error::new(
            ErrorKind::System,
            format_args!("rank 0 cannot listen at {place}: {why}; see NCCL_COMM_ID"),
        ))
    }
}

/// Another rank's side. Its thread, which may block, ends soon after this is dropped.
pub(super) struct Search {
    found: Receiver<Result<UniqueId>>,
    rendezvous: Rendezvous,
    /// Why the last try came to nothing.
    obstacle: Arc<Mutex<String>>,
}

impl Search {
    pub(super) fn start(rendezvous: Rendezvous, secret: Secret) -> Result<Self> {
        let ((answer, found), obstacle) =
            (mpsc::channel(), Arc::new(Mutex::new("no answer yet".into())));
        let (place, remarks) = (rendezvous.clone(), Arc::downgrade(&obstacle));
        process::spawn("ferrule-search", move || {
            if let Some(outcome) = search(&place, &remarks) {
                let _ = answer.send(outcome.map(|announcement| announcement.id(secret)));
            }
        })?;
        Ok(Self { found, rendezvous, obstacle })
    }

    pub(super) fn poll(&self) -> Result<Option<UniqueId>> {
        self.found.try_recv().ok().transpose()
    }

    pub(super) fn awaited(&self) -> String {
        format!("rank 0 to listen at {} ({})", self.rendezvous, lock(&self.obstacle))
    }
}

/// Calls until rank 0 answers, or nobody cares about the `obstacle` any more.
fn search(rendezvous: &Rendezvous, obstacle: &Weak<Mutex<String>>) -> Option<Result<Announcement>> {
    let start = Instant::now();
    let note = |words: String| obstacle.upgrade().map(|obstacle| *lock(&obstacle) = words);
    loop {
        let patience = (start.elapsed() / 8).clamp(PATIENCE.0, PATIENCE.1);
        let addresses = rendezvous.resolve().unwrap_or_else(|cause| {
            note(cause.to_string());
            Vec::new()
        });
        for (&port, mut address) in
            rendezvous.ports.iter().flat_map(|port| addresses.iter().map(move |&a| (port, a)))
        {
            address.set_port(port);
            note(match call(address, patience).as_deref().map(Announcement::read) {
                Ok(Some(Ok(other))) if other.job != rendezvous.job => "another job is there".into(),
                Ok(Some(ours)) => return Some(ours),
                Ok(None) => "something else is there".into(),
                Err(cause) => cause.to_string(),
            })?;
        }
        std::thread::sleep(
            (start.elapsed() / 8).clamp(Duration::from_millis(2), Duration::from_millis(500)),
        );
        obstacle.upgrade()?;
    }
}

fn call(address: SocketAddr, patience: Duration) -> io::Result<Vec<u8>> {
    let stream = TcpStream::connect_timeout(&address, patience)?;
    if stream.local_addr()? == address {
        // The kernel has given us that very port. Lingering there would keep rank 0 from it.
        net::sockopt::set_socket_linger(&stream, Some(Duration::ZERO))?;
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    stream.set_read_timeout(Some(patience))?;
    let mut bytes = Vec::new();
    stream.take(ANNOUNCEMENT_LIMIT).read_to_end(&mut bytes)?;
    Ok(bytes)
}
