//! A non-blocking socket with its queues: bytes and descriptors in, bytes and descriptors out.

use super::wire::{Endpoint, FRAME_LIMIT, Frame, NodeId};
use crate::process::Descriptor;
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use std::collections::VecDeque;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};

/// The most descriptors in one frame.
const DESCRIPTOR_LIMIT: usize = 64;
const ANCILLARY_BYTES: usize = rustix::cmsg_space!(ScmRights(DESCRIPTOR_LIMIT));
const FLAGS: SocketFlags = SocketFlags::NONBLOCK.union(SocketFlags::CLOEXEC);

pub(super) struct Stream {
    socket: Descriptor,
    /// A Unix socket, which can carry descriptors.
    local: bool,
    input: Vec<u8>,
    /// Those of the frame being read: they ride on its first byte, and we never read past its end.
    received: Vec<Descriptor>,
    output: VecDeque<(Vec<u8>, Vec<Descriptor>)>,
    /// Bytes of the first output that have gone.
    written: usize,
}

/// Listens for processes on this host. The name is abstract, so a crash leaves nothing behind.
pub(super) fn listen_locally(node: NodeId) -> io::Result<Descriptor> {
    let socket = open(AddressFamily::UNIX)?;
    net::bind(&socket, &local_name(node)?)?;
    net::listen(&socket, i32::MAX)?;
    Ok(socket)
}

fn local_name(node: NodeId) -> rustix::io::Result<SocketAddrUnix> {
    SocketAddrUnix::new_abstract_name(format!("ferrule-{:016x}", node.0).as_bytes())
}

fn open(family: AddressFamily) -> rustix::io::Result<Descriptor> {
    Descriptor::open(|| net::socket_with(family, SocketType::STREAM, FLAGS, None))
}

impl Stream {
    /// Starts to connect: over the peer's Unix socket if `nearby` and it can be seen, else by TCP.
    pub(super) fn dial(peer: Endpoint, nearby: bool) -> io::Result<Self> {
        if nearby {
            let socket = open(AddressFamily::UNIX)?;
            if net::connect(&socket, &local_name(peer.node)?).is_ok() {
                return Self::new(socket, true);
            }
        }
        let socket =
            open(if peer.address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 })?;
        match net::connect(&socket, &peer.address) {
            Ok(()) | Err(Errno::INPROGRESS | Errno::INTR) => Self::new(socket, false),
            Err(cause) => Err(cause.into()),
        }
    }

    pub(super) fn accept(listener: &Descriptor, local: bool) -> io::Result<Self> {
        Self::new(Descriptor::open(|| net::accept_with(listener, FLAGS))?, local)
    }

    fn new(socket: Descriptor, local: bool) -> io::Result<Self> {
        if !local {
            net::sockopt::set_tcp_nodelay(&socket, true)?;
        }
        let (input, received, output) = Default::default();
        Ok(Self { socket, local, input, received, output, written: 0 })
    }

    pub(super) fn has_output(&self) -> bool {
        !self.output.is_empty()
    }

    pub(super) fn queue_bytes(&mut self, bytes: Vec<u8>) {
        if !bytes.is_empty() {
            self.output.push_back((bytes, Vec::new()));
        }
    }

    /// Queues a frame. Over TCP it arrives without its descriptors.
    pub(super) fn queue_frame(&mut self, frame: &Frame, mut descriptors: Vec<Descriptor>) {
        descriptors.truncate(if self.local { DESCRIPTOR_LIMIT } else { 0 });
        let mut bytes = postcard::to_extend(frame, vec![0; 4]).expect("a vector takes any frame");
        let prefix = (bytes.len() - 4) as u32;
        bytes[..4].copy_from_slice(&prefix.to_le_bytes());
        self.output.push_back((bytes, descriptors));
    }

    /// Writes as much as the socket takes.
    pub(super) fn write(&mut self) -> io::Result<()> {
        while let Some((bytes, descriptors)) = self.output.front_mut() {
            let borrowed: Vec<BorrowedFd<'_>> = descriptors.iter().map(AsFd::as_fd).collect();
            let mut space = [MaybeUninit::uninit(); ANCILLARY_BYTES];
            let mut ancillary = SendAncillaryBuffer::new(&mut space);
            if !borrowed.is_empty() {
                ancillary.push(SendAncillaryMessage::ScmRights(&borrowed));
            }
            let rest = [IoSlice::new(&bytes[self.written..])];
            match retry_on_intr(|| {
                net::sendmsg(&self.socket, &rest, &mut ancillary, SendFlags::NOSIGNAL)
            }) {
                Ok(sent) => self.written += sent,
                Err(Errno::AGAIN) => break,
                Err(cause) => return Err(cause.into()),
            }
            descriptors.clear();
            if self.written == bytes.len() {
                self.output.pop_front();
                self.written = 0;
            }
        }
        Ok(())
    }

    /// The next `count` bytes, once they have all come. Reads no further, so that the kernel holds
    /// whatever else an unproven peer has sent.
    pub(super) fn read_bytes(&mut self, count: usize) -> io::Result<Option<Vec<u8>>> {
        let whole = self.fill(count)?;
        self.received.clear();
        Ok(whole.then(|| std::mem::take(&mut self.input)))
    }

    /// The next frame, once it has all come.
    pub(super) fn read_frame(&mut self) -> io::Result<Option<(Frame, Vec<Descriptor>)>> {
        if !self.fill(4)? {
            return Ok(None);
        }
        let prefix = u32::from_le_bytes(*self.input.first_chunk().expect("four bytes were read"));
        let length = prefix as usize;
        if length > FRAME_LIMIT {
            return Err(io::Error::other(format!("it sent a frame of {length} bytes")));
        }
        if !self.fill(4 + length)? {
            return Ok(None);
        }
        let frame = postcard::from_bytes(&std::mem::take(&mut self.input)[4..]);
        let frame =
            frame.map_err(|cause| io::Error::other(format!("it sent a bad frame: {cause}")))?;
        // None have come if we are out of descriptors: whoever wanted them finds out.
        Ok(Some((frame, std::mem::take(&mut self.received))))
    }

    /// Reads until `count` bytes are held, and says whether they are.
    fn fill(&mut self, count: usize) -> io::Result<bool> {
        let mut buffer = [0; 16 << 10];
        while self.input.len() < count {
            let wanted = (count - self.input.len()).min(buffer.len());
            let mut space = [MaybeUninit::uninit(); ANCILLARY_BYTES];
            let mut ancillary = RecvAncillaryBuffer::new(&mut space);
            let mut into = [IoSliceMut::new(&mut buffer[..wanted])];
            match retry_on_intr(|| {
                net::recvmsg(&self.socket, &mut into, &mut ancillary, RecvFlags::CMSG_CLOEXEC)
            }) {
                Ok(read) if read.bytes == 0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                Ok(read) => self.input.extend(&buffer[..read.bytes]),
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
