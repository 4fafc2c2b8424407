//! The server. One thread lets members in, and each job then runs on a thread of its own, so that
//! no job ever waits for another.

#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod job;

use std::collections::{HashMap, VecDeque};
use std::io::{self, Read};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use ferrule_net::{Error, Host, Result, Token};
use hmac::Mac;
use socket2::SockRef;

use crate::wire::{self, FAILURE, Hello, JobId, MAGIC, PATIENCE, Secret, WELCOME};
use job::{Arrival, Job};

/// Connections that have not proved the secret yet. One more pushes the oldest out.
const MOST_STRANGERS: usize = 512;
const ACCEPTS_A_TURN: usize = 64;

/// A server that reduces for any number of jobs, within a budget of memory.
pub struct Aggregator {
    listener: TcpListener,
    address: SocketAddr,
    host: Host,
    secret: Secret,
    /// The Mb/s of each of this host's addresses, the preferred one first.
    speeds: Vec<(IpAddr, u32)>,
    memory: usize,
    used: Arc<AtomicUsize>,
    strangers: VecDeque<Stranger>,
    /// The jobs that some members have yet to join.
    gathering: HashMap<JobId, Gathering>,
}

struct Stranger {
    stream: TcpStream,
    address: SocketAddr,
    since: Instant,
    nonce: Token,
    hello: [u8; Hello::BYTES],
    filled: usize,
}

struct Gathering {
    is_absent: Vec<bool>,
    arrivals: mpsc::Sender<Arrival>,
    thread: JoinHandle<()>,
}

/// A job's share of the budget, given back when it is dropped.
struct Grant(Arc<AtomicUsize>, usize);

impl Drop for Grant {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Relaxed);
    }
}

impl Aggregator {
    /// Listens at `address`, which is `HOST` or `HOST:PORT`. A job whose buffers would take those of
    /// all jobs past `memory` bytes is refused. `host` has the secret, and gets the log.
    pub fn bind(address: &str, memory: usize, host: Host) -> Result<Self> {
        let secret = Secret::from_settings(&host)?;
        let failed = |cause| Error::io(format_args!("listening at {address}"), &cause);
        let wanted = wire::resolve(address).map_err(failed)?.next();
        let wanted = wanted.ok_or_else(|| failed(io::ErrorKind::AddrNotAvailable.into()))?;
        let ports = ferrule_net_socket::port_range(&host)?;
        let listener = ferrule_net_socket::bind_listener(wanted, ports.as_ref())?;
        let interfaces = ferrule_net_socket::interfaces(&host)?.into_iter();
        let speeds = interfaces.zip(crate::client::devices(&host)?);
        Ok(Self {
            address: listener.local_addr().map_err(failed)?,
            listener,
            speeds: speeds.map(|(one, device)| (one.address.ip(), device.speed_mbps)).collect(),
            host,
            secret,
            memory,
            used: Arc::default(),
            strangers: VecDeque::new(),
            gathering: HashMap::new(),
        })
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Serves until the process ends.
    pub fn run(mut self) -> ! {
        raise_descriptor_limit();
        loop {
            let strangers = self.strangers.iter().map(|one| interest(&one.stream, libc::POLLIN));
            let mut ready =
                Vec::from_iter(strangers.chain([interest(&self.listener, libc::POLLIN)]));
            wait(&mut ready, Duration::from_secs(1));
            self.gathering.retain(|_, job| !job.thread.is_finished());
            for (stranger, ready) in std::mem::take(&mut self.strangers).into_iter().zip(&ready) {
                if ready.revents != 0 {
                    self.hear(stranger);
                } else if stranger.since.elapsed() < PATIENCE {
                    self.strangers.push_back(stranger);
                }
            }
            self.accept();
        }
    }

    fn accept(&mut self) {
        for _ in 0..ACCEPTS_A_TURN {
            match self.listener.accept() {
                Ok(connection) => self.strangers.extend(Stranger::greet(connection).ok()),
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => return,
                Err(cause) if cause.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(cause) => {
                    if self.strangers.pop_front().is_none() {
                        self.host.warn(Error::io("accepting a connection", &cause));
                        thread::sleep(Duration::from_secs(1));
                    }
                    return;
                }
            }
            if self.strangers.len() > MOST_STRANGERS {
                self.strangers.pop_front();
            }
        }
    }

    /// Reads what a stranger has sent, and lets it in or turns it away once that is all there.
    fn hear(&mut self, mut stranger: Stranger) {
        match stranger.stream.read(&mut stranger.hello[stranger.filled..]) {
            Ok(count) if count > 0 => stranger.filled += count,
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {}
            _ => return,
        }
        if stranger.filled < Hello::BYTES {
            return self.strangers.push_back(stranger);
        }
        let Stranger { stream, address, nonce, hello: sealed, .. } = stranger;
        let hello = Hello::open(&sealed, &self.secret, &nonce.0);
        let hello =
            hello.ok_or_else(|| "the secrets differ; check FERRULE_AGGREGATOR_SECRET".to_owned());
        let (hello, arrivals) = match hello.and_then(|hello| Ok((hello, self.seat(hello)?))) {
            Ok(seated) => seated,
            Err(why) => {
                self.host.warn(format_args!("refused {address}: {why}"));
                return drop(send(&stream, &wire::frame(FAILURE, why.as_bytes())));
            }
        };
        let proof = self.secret.mac("aggregator", &nonce.0, &sealed).finalize().into_bytes();
        let welcome = [&proof[..], &self.speed(&stream).to_le_bytes()].concat();
        // If this fails, the job finds that its member has left.
        let _ = send(&stream, &wire::frame(WELCOME, &welcome));
        if let Err(late) = arrivals.send(Arrival { number: hello.member, stream, address }) {
            let _ = send(&late.0.stream, &wire::frame(FAILURE, b"a member left before all came"));
        }
    }

    fn speed(&self, stream: &TcpStream) -> u32 {
        let ours = stream.local_addr().map(|address| address.ip().to_canonical()).ok();
        let exact = self.speeds.iter().find(|(address, _)| Some(*address) == ours);
        exact.or(self.speeds.first()).map_or(u32::MAX, |(_, speed)| *speed)
    }

    /// Takes the member's seat in its job, which its first member starts.
    fn seat(&mut self, hello: Hello) -> Result<mpsc::Sender<Arrival>, String> {
        let Hello { job: id, members, member } = hello;
        if member >= members {
            return Err(format!("a job of {members} has no member {member}"));
        }
        if !self.gathering.contains_key(&id) {
            let job = self.start(hello)?;
            self.gathering.insert(id, job);
        }
        let Gathering { is_absent, arrivals, .. } =
            self.gathering.get_mut(&id).expect("it is there");
        if is_absent.len() != members as usize || !std::mem::take(&mut is_absent[member as usize]) {
            return Err(format!("the job has no free seat for member {member} of {members}"));
        }
        let arrivals = arrivals.clone();
        if !is_absent.contains(&true) {
            self.gathering.remove(&id);
        }
        Ok(arrivals)
    }

    fn start(&self, Hello { job: id, members, .. }: Hello) -> Result<Gathering, String> {
        let (needed, free) = (Job::memory(members), self.memory - self.used.load(Relaxed));
        if needed > free {
            let (needed, free) = (needed >> 10, free >> 10);
            return Err(format!(
                "a job of {members} needs {needed} KiB, and {free} KiB of --memory are free"
            ));
        }
        self.used.fetch_add(needed, Relaxed);
        let (grant, host) = (Grant(self.used.clone(), needed), self.host.clone());
        let (arrivals, receiver) = mpsc::channel();
        let name = format!("job {:08x}", wire::word(&id));
        let thread = thread::Builder::new().name(name.clone()).spawn(move || {
            let outcome = Job::serve(members, receiver, || {
                host.info(format_args!("{name} has its {members} members"));
            });
            drop(grant);
            host.info(format_args!("{name} has ended: {outcome}"));
        });
        let thread = thread.map_err(|cause| format!("cannot start a thread: {cause}"))?;
        Ok(Gathering { is_absent: vec![true; members as usize], arrivals, thread })
    }
}

impl Stranger {
    fn greet((stream, address): (TcpStream, SocketAddr)) -> io::Result<Self> {
        let nonce = Token::random().map_err(io::Error::other)?;
        stream.set_nonblocking(true)?;
        wire::tune(&SockRef::from(&stream))?;
        send(&stream, &[&MAGIC[..], &nonce.0].concat())?;
        let (since, hello) = (Instant::now(), [0; Hello::BYTES]);
        Ok(Self { stream, address, since, nonce, hello, filled: 0 })
    }
}

/// Each member takes one, and the usual soft limit is 1,024.
fn raise_descriptor_limit() {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: both calls take a pointer to one `rlimit`.
    unsafe {
        if libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) == 0 {
            libc::setrlimit(
                libc::RLIMIT_NOFILE,
                &libc::rlimit { rlim_cur: limit.rlim_max, ..limit },
            );
        }
    }
}

/// Sends what fits. A handshake's few bytes always do.
fn send(stream: &TcpStream, bytes: &[u8]) -> io::Result<usize> {
    SockRef::from(stream).send_with_flags(bytes, libc::MSG_NOSIGNAL)
}

fn interest(socket: &impl AsRawFd, events: i16) -> libc::pollfd {
    libc::pollfd { fd: socket.as_raw_fd(), events, revents: 0 }
}

/// Waits until one of `sockets` is ready. If that is interrupted, none is.
fn wait(sockets: &mut [libc::pollfd], limit: Duration) {
    // SAFETY: the pointer and length are those of `sockets`.
    unsafe { libc::poll(sockets.as_mut_ptr(), sockets.len() as _, limit.as_millis() as _) };
}
