//! The back end: finding the aggregators, and joining a job at each.

use std::ffi::CStr;
use std::io::{self, Read, Write};
use std::net::SocketAddr;
use std::sync::Arc;

use ferrule_net::collnet::{Applicant, CollNet, Group, Plugin, Reduction};
use ferrule_net::{Error, ErrorKind, Handle, Host, Net, Properties, Result, Token};
use ferrule_net_socket::{Socket, Tcp};
use hmac::Mac;
use sha2::{Digest, Sha256};
use socket2::{Domain, Type};

use crate::group::{Member, Stream};
use crate::wire::{self, Header, Hello, MAGIC, PATIENCE, PIECE_BYTES, PROOF_BYTES, Secret};

/// The CollNet that `FERRULE_AGGREGATORS` names. Its devices are the TCP back end's, so that a host
/// can pair them; the system's routes decide which one reaches an aggregator.
pub struct Aggregators {
    servers: Arc<Servers>,
    devices: Vec<Properties>,
}

struct Servers {
    addresses: Vec<String>,
    secret: Secret,
}

impl Plugin for Aggregators {
    const NAME: &'static CStr = c"Aggregators";

    fn init(host: Host) -> Result<Self> {
        let list = host.setting("FERRULE_AGGREGATORS").unwrap_or_default();
        let entries = list.split(',').map(str::trim).filter(|entry| !entry.is_empty());
        let addresses: Vec<String> = entries.map(String::from).collect();
        if addresses.is_empty() || addresses.iter().any(|one| wire::split_address(one).is_none()) {
            let allowed = "a list of HOST or HOST:PORT";
            let message = format!("FERRULE_AGGREGATORS={list} is invalid: expected {allowed}");
            return Err(Error::new(ErrorKind::InvalidUsage, message));
        }
        let servers = Arc::new(Servers { addresses, secret: Secret::from_settings(&host)? });
        Ok(Self { servers, devices: devices(&host)? })
    }
}

/// The TCP back end's devices.
pub(crate) fn devices(host: &Host) -> Result<Vec<Properties>> {
    let host = host.clone();
    let quiet = Host::new(|_, _| {}, move |name| host.setting(name));
    Ok(<Tcp as ferrule_net::Plugin>::init(quiet)?.devices().to_vec())
}

impl CollNet for Aggregators {
    fn name(&self) -> &str {
        "Aggregators"
    }

    fn devices(&self) -> &[Properties] {
        &self.devices
    }

    fn supports(&self, (_, op): Reduction) -> bool {
        op.combining() == op
    }

    /// A handle is a random token, of which the first member's names the job, and then a digest of
    /// the list of aggregators.
    fn listen(&self, _: usize) -> Result<(Handle, Box<dyn Applicant>)> {
        let list = Sha256::digest(self.servers.addresses.join(","));
        let (mut handle, contents) = (Handle::default(), [&Token::random()?.0[..], &list].concat());
        handle.0[..contents.len()].copy_from_slice(&contents);
        Ok((handle, Box::new(Joining(self.servers.clone()))))
    }
}

struct Joining(Arc<Servers>);

impl Applicant for Joining {
    fn join(self: Box<Self>, handles: &[Handle], member: usize) -> Result<Box<dyn Group>> {
        let Servers { addresses, secret } = &*self.0;
        let list = |handle: &Handle| handle.0[Token::SIZE..].to_vec();
        let ours = handles.get(member).map(list).ok_or_else(|| {
            let message = format!("a group of {} has no member {member}", handles.len());
            Error::new(ErrorKind::InvalidArgument, message)
        })?;
        if let Some(other) = handles.iter().position(|handle| list(handle) != ours) {
            let ours = addresses.join(",");
            let message = format!(
                "FERRULE_AGGREGATORS is {ours} for member {member}, but not for member {other}"
            );
            return Err(Error::new(ErrorKind::InvalidUsage, message));
        }
        let (mut streams, mut slowest) = (Vec::new(), u32::MAX);
        for (index, address) in (0_u32..).zip(addresses) {
            let job = Sha256::new_with_prefix(handles[0].0).chain_update(index.to_le_bytes());
            let job = job.finalize();
            let job = std::array::from_fn(|index| job[index]);
            let hello = Hello { job, members: handles.len() as u32, member: member as u32 };
            let (socket, speed) = enter(address, hello, secret)
                .map_err(|cause| Error::io(format_args!("aggregator {address}"), &cause))?;
            streams.push(Stream::new(socket, address));
            slowest = slowest.min(speed);
        }
        // Each aggregator takes an equal share of what every member sends.
        let speed = u64::from(slowest) * addresses.len() as u64 / handles.len() as u64;
        Ok(Box::new(Member::new(streams, speed.clamp(1, u32::MAX.into()) as u32)))
    }
}

/// Connects and shakes hands. Also gives the aggregator's Mb/s.
fn enter(address: &str, hello: Hello, secret: &Secret) -> io::Result<(Socket, u32)> {
    let mut outcome = Err(io::Error::other("the name has no address"));
    for address in wire::resolve(address)? {
        outcome = outcome.or_else(|_| connect(address));
    }
    let socket = outcome?;
    let speed = shake_hands(socket.get()?, hello, secret).map_err(|cause| match cause.kind() {
        io::ErrorKind::WouldBlock => io::Error::other(format!("no answer in {PATIENCE:?}")),
        io::ErrorKind::UnexpectedEof => io::Error::other("it closed the connection"),
        _ => cause,
    })?;
    socket.get()?.set_nonblocking(true)?;
    Ok((socket, speed))
}

fn connect(address: SocketAddr) -> io::Result<Socket> {
    let domain = Domain::for_address(address);
    let socket = Socket::open(|| socket2::Socket::new(domain, Type::STREAM, None))?;
    wire::tune(socket.get()?)?;
    socket.get()?.connect_timeout(&address.into(), PATIENCE)?;
    socket.get()?.set_read_timeout(Some(PATIENCE))?;
    Ok(socket)
}

fn shake_hands(mut socket: &socket2::Socket, hello: Hello, secret: &Secret) -> io::Result<u32> {
    let (mut magic, mut nonce) = ([0; MAGIC.len()], [0; Token::SIZE]);
    socket.read_exact(&mut magic)?;
    if magic != MAGIC {
        return Err(io::Error::other("it is no ferrule aggregator of this version"));
    }
    socket.read_exact(&mut nonce)?;
    let hello = hello.seal(secret, &nonce).map_err(io::Error::other)?;
    Quiet(socket).write_all(&hello)?;

    let mut header = Header::default();
    socket.read_exact(&mut header.0)?;
    let mut answer = vec![0; header.bytes().min(PIECE_BYTES)];
    socket.read_exact(&mut answer)?;
    if header.kind() == wire::FAILURE {
        return Err(io::Error::other(printable(&answer)));
    }
    let is_proof =
        |proof: &[u8]| secret.mac("aggregator", &nonce, &hello).verify_slice(proof).is_ok();
    match answer.split_at_checked(PROOF_BYTES) {
        Some((proof, speed)) if speed.len() == 4 && is_proof(proof) => Ok(wire::word(speed)),
        _ => Err(io::Error::other("it does not know the secret")),
    }
}

/// A peer's words, without any that would steer a terminal.
pub(crate) fn printable(words: &[u8]) -> String {
    String::from_utf8_lossy(words).replace(char::is_control, " ")
}

/// Writes that raise no `SIGPIPE` in the program that loaded us.
struct Quiet<'a>(&'a socket2::Socket);

impl Write for Quiet<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.send_with_flags(bytes, libc::MSG_NOSIGNAL)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
