//! A non-blocking socket with its queues: packets in, packets out.

use crate::Error;
use crate::control::links::{Fault, Packet};
use crate::control::wire::NodeId;
use crate::process::Descriptor;
use rustix::io::{Errno, Result, retry_on_intr};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType, sockopt,
};
use std::collections::VecDeque;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

/// The most descriptors in one packet.
const DESCRIPTOR_LIMIT: usize = 64;
const ANCILLARY_BYTES: usize = rustix::cmsg_space!(ScmRights(DESCRIPTOR_LIMIT));
const FLAGS: SocketFlags = SocketFlags::NONBLOCK.union(SocketFlags::CLOEXEC);
/// The most room that is made for bytes which a length has promised and which have not come.
const READ_LIMIT: usize = 256 << 10;

pub(super) struct Stream {
    socket: Descriptor,
    input: Vec<u8>,
    /// Those of the packet being read: they ride on its first byte, and we never read past its end.
    received: Vec<Descriptor>,
    output: VecDeque<Packet>,
    /// Bytes of the first output that have gone.
    written: usize,
}

/// A name that only this network namespace sees, and that a crash does not leave behind.
pub(super) fn abstract_name(node: NodeId) -> Result<SocketAddrUnix> {
    SocketAddrUnix::new_abstract_name(format!("ferrule-{:016x}", node.0).as_bytes())
}

pub(super) fn listen_locally(name: &SocketAddrUnix) -> Result<Descriptor> {
    let socket = open(AddressFamily::UNIX)?;
    net::bind(&socket, name)?;
    net::listen(&socket, i32::MAX)?;
    Ok(socket)
}

fn open(family: AddressFamily) -> Result<Descriptor> {
    Descriptor::open(|| net::socket_with(family, SocketType::STREAM, FLAGS, None))
}

/// Has the kernel break the connection, or give up making it, after so long a `silence` from the
/// other kernel. That one answers for a process that is merely frozen.
fn watch_over(socket: &Descriptor, silence: Duration) -> Result<()> {
    let second = Duration::from_secs(1);
    sockopt::set_tcp_nodelay(socket, true)?;
    sockopt::set_socket_keepalive(socket, true)?;
    sockopt::set_tcp_keepidle(socket, (silence / 2).max(second))?;
    sockopt::set_tcp_keepintvl(socket, second)?;
    sockopt::set_tcp_user_timeout(socket, silence.as_millis() as u32)
}

impl From<Errno> for Fault {
    fn from(cause: Errno) -> Self {
        match cause {
            Errno::CONNREFUSED => Self::Refused,
            Errno::NOENT => Self::NoSocketFile,
            Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::NOSPC | Errno::TOOMANYREFS => {
                Self::Ours(Error::system("talk to it", cause))
            }
            _ => Self::Broken(io::Error::from(cause).kind().to_string()),
        }
    }
}

impl Stream {
    /// Connects to a Unix socket, which takes no time.
    pub(super) fn dial_locally(name: Result<SocketAddrUnix>) -> std::result::Result<Self, Fault> {
        let socket = open(AddressFamily::UNIX)?;
        match net::connect(&socket, &name?) {
            Ok(()) => Ok(Self::new(socket)),
            Err(Errno::AGAIN | Errno::INTR) => Err(Fault::Busy),
            Err(Errno::ACCESS | Errno::PERM) => Err(Fault::NoSocketFile),
            Err(cause) => Err(cause.into()),
        }
    }

    /// Starts to connect. The socket becomes writable when that has ended, well or not.
    pub(super) fn dial(address: SocketAddr, silence: Duration) -> Result<Self> {
        let socket =
            open(if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 })?;
        watch_over(&socket, silence)?;
        match net::connect(&socket, &address) {
            Ok(()) | Err(Errno::INPROGRESS | Errno::INTR) => Ok(Self::new(socket)),
            Err(cause) => Err(cause),
        }
    }

    pub(super) fn finish_dialling(&self) -> Result<()> {
        sockopt::socket_error(&self.socket)??;
        // With nothing listening at a port of this host, a socket may be given it and meet itself.
        let is_itself = net::getpeername(&self.socket)? == Some(net::getsockname(&self.socket)?);
        if is_itself { Err(Errno::CONNREFUSED) } else { Ok(()) }
    }

    /// Also gives the caller's address, if it came by TCP.
    pub(super) fn accept(
        listener: &Descriptor,
        silence: Duration,
    ) -> Result<(Self, Option<IpAddr>)> {
        let mut from = None;
        let socket = Descriptor::open(|| {
            let (socket, caller) = net::acceptfrom_with(listener, FLAGS)?;
            from = caller.and_then(|caller| SocketAddr::try_from(caller).ok());
            Ok::<_, Errno>(socket)
        })?;
        if from.is_some() {
            watch_over(&socket, silence)?;
        }
        Ok((Self::new(socket), from.map(|from| from.ip())))
    }

    fn new(socket: Descriptor) -> Self {
        let (input, received, output) = Default::default();
        Self { socket, input, received, output, written: 0 }
    }

    pub(super) fn has_output(&self) -> bool {
        !self.output.is_empty()
    }

    pub(super) fn queue(&mut self, packet: Packet) {
        self.output.push_back(packet);
    }

    /// Writes as much as the socket takes.
    pub(super) fn write(&mut self) -> Result<()> {
        while let Some(Packet { head, body, descriptors }) = self.output.front_mut() {
            let borrowed: Vec<BorrowedFd<'_>> =
                descriptors.iter().take(DESCRIPTOR_LIMIT).map(AsFd::as_fd).collect();
            let mut space = [MaybeUninit::uninit(); ANCILLARY_BYTES];
            let mut ancillary = SendAncillaryBuffer::new(&mut space);
            if !borrowed.is_empty() {
                ancillary.push(SendAncillaryMessage::ScmRights(&borrowed));
            }
            let of_head = self.written.min(head.len());
            let rest = [&head[of_head..], &body[self.written - of_head..]].map(IoSlice::new);
            match retry_on_intr(|| {
                net::sendmsg(&self.socket, &rest, &mut ancillary, SendFlags::NOSIGNAL)
            }) {
                Ok(sent) => self.written += sent,
                Err(Errno::AGAIN) => break,
                Err(cause) => return Err(cause),
            }
            descriptors.clear();
            if self.written == head.len() + body.len() {
                self.output.pop_front();
                self.written = 0;
            }
        }
        Ok(())
    }

    /// The next packet, or the handshake message of the size `wanted`, once it has all come. It
    /// reads no further, so that the kernel holds whatever else an unproven peer has sent.
    pub(super) fn read(
        &mut self,
        wanted: Option<usize>,
    ) -> std::result::Result<Option<Packet>, Fault> {
        if let Some(wanted) = wanted {
            let is_whole = self.fill(wanted);
            self.received.clear();
            return Ok(is_whole?.then(|| Packet::plain(std::mem::take(&mut self.input))));
        }
        if !self.fill(Packet::PREFIX)? {
            return Ok(None);
        }
        let prefix = *self.input.first_chunk().expect("it has been read");
        // A packet without a head is one that the link cannot read, which ends the link.
        let (head, body) = Packet::lengths(prefix).unwrap_or((Packet::PREFIX, 0));
        if !self.fill(head + body)? {
            return Ok(None);
        }
        let mut body = std::mem::take(&mut self.input);
        let head = body.drain(..head).collect();
        // None have come if we are out of descriptors: whoever wanted them finds out.
        Ok(Some(Packet {
            head,
            body: body.into(),
            descriptors: std::mem::take(&mut self.received),
        }))
    }

    /// Reads until `count` bytes are held, and says whether they are.
    fn fill(&mut self, count: usize) -> std::result::Result<bool, Fault> {
        while self.input.len() < count {
            let held = self.input.len();
            self.input.resize(count.min(held + READ_LIMIT), 0);
            let mut space = [MaybeUninit::uninit(); ANCILLARY_BYTES];
            let mut ancillary = RecvAncillaryBuffer::new(&mut space);
            let mut into = [IoSliceMut::new(&mut self.input[held..])];
            let read = retry_on_intr(|| {
                net::recvmsg(&self.socket, &mut into, &mut ancillary, RecvFlags::CMSG_CLOEXEC)
            });
            let read = read.map(|read| read.bytes);
            self.input.truncate(held + read.unwrap_or(0));
            match read {
                Ok(0) => return Err(Fault::Ended),
                Ok(_) => {}
                Err(Errno::AGAIN) => return Ok(false),
                Err(cause) => return Err(cause.into()),
            }
            for message in ancillary.drain() {
                if let RecvAncillaryMessage::ScmRights(descriptors) = message {
                    self.received.extend(descriptors.map(Descriptor::adopt));
                }
            }
        }
        Ok(true)
    }
}

impl AsFd for Stream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
