//! What goes in a handle and on the wire. Numbers are little-endian.
//!
//! ```text
//! sender                                 receiver
//!   hello: magic, token, socket's index ->            on each of the connection's sockets
//!                                       <- WELCOME or REFUSED
//!   header, padding, payload            ->            on socket 0, for each message
//! ```
//!
//! Nothing follows the verdict from the receiver. So the sender never closes with bytes unread,
//! which would reset the connection and discard what it had sent.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use ferrule_net::{Error, ErrorKind, Handle, Result, Token};

use crate::stripes::Striping;

/// The last byte is the wire's version.
const MAGIC: [u8; 8] = *b"FerrTcp\x01";

pub(crate) const HELLO_SIZE: usize = MAGIC.len() + Token::SIZE + 1;
pub(crate) const WELCOME: u8 = b'+';
pub(crate) const REFUSED: u8 = b'-';

pub(crate) const HEADER_SIZE: usize = 8;
/// TCP has no limit; this is the most that NCCL lets a plugin declare.
pub(crate) const MAX_MESSAGE: usize = 1 << 40;

/// What begins a message: the payload's length in seven bytes, and the padding's in one.
#[derive(Clone, Copy)]
pub(crate) struct Header {
    pub(crate) len: usize,
    pub(crate) padding: u8,
}

impl Header {
    pub(crate) fn encode(self) -> [u8; HEADER_SIZE] {
        (self.len as u64 | u64::from(self.padding) << 56).to_le_bytes()
    }

    pub(crate) fn decode(mut bytes: [u8; HEADER_SIZE]) -> Self {
        let padding = std::mem::take(&mut bytes[7]);
        Self { len: u64::from_le_bytes(bytes) as usize, padding }
    }
}

/// The content of a handle.
#[derive(Clone, Copy)]
pub(crate) struct Invitation {
    pub(crate) token: Token,
    pub(crate) address: SocketAddr,
    /// The listener's settings hold for both ends.
    pub(crate) striping: Striping,
}

impl Invitation {
    pub(crate) fn encode(&self) -> Handle {
        let ip = match self.address.ip() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped(),
            IpAddr::V6(ip) => ip,
        };
        let Striping { threads, sockets_per_thread } = self.striping;
        let port = self.address.port().to_le_bytes();
        let fields: [&[u8]; 5] =
            [&MAGIC, &self.token.0, &ip.octets(), &port, &[threads, sockets_per_thread]];
        let (bytes, mut handle) = (fields.concat(), Handle::default());
        handle.0[..bytes.len()].copy_from_slice(&bytes);
        handle
    }

    pub(crate) fn decode(handle: &Handle) -> Result<Self> {
        let parse = || {
            let (&token, rest) = handle.0.strip_prefix(&MAGIC)?.split_first_chunk()?;
            let (&ip, rest) = rest.split_first_chunk::<16>()?;
            let (&port, rest) = rest.split_first_chunk()?;
            let &[threads, sockets_per_thread] = rest.first_chunk()?;
            Some(Self {
                token: Token(token),
                address: (Ipv6Addr::from(ip).to_canonical(), u16::from_le_bytes(port)).into(),
                striping: Striping::new(threads, sockets_per_thread)?,
            })
        };
        parse().ok_or_else(|| {
            let message = "the handle is not from this version of the Socket network: \
                           do all ranks use the same library, NCCL_NET and NCCL_NET_PLUGIN?";
            Error::new(ErrorKind::InvalidArgument, message)
        })
    }

    pub(crate) fn hello(&self, index: u8) -> [u8; HELLO_SIZE] {
        let mut hello = [index; HELLO_SIZE];
        hello[..MAGIC.len()].copy_from_slice(&MAGIC);
        hello[MAGIC.len()..][..Token::SIZE].copy_from_slice(&self.token.0);
        hello
    }

    /// Which of the connection's sockets `hello` opens, if it proves the token.
    pub(crate) fn admit(&self, hello: &[u8; HELLO_SIZE]) -> Option<usize> {
        let (&index, token) = hello.strip_prefix(&MAGIC)?.split_last()?;
        self.token.matches(token).then_some(index.into())
    }
}
