//! What a member and an aggregator say to each other, on one TCP connection.
//!
//! ```text
//!   aggregator: MAGIC, a nonce
//!   member:     a Hello, with its proof of the secret
//!   aggregator: WELCOME, with its own proof and its speed; or FAILURE
//!   member:     PIECE, PIECE, …
//!   aggregator: for each, the PIECE that is the reduction of all members'; or, as its last,
//!               FAILURE or DISCORD
//! ```

use std::io;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::time::Duration;

use ferrule_net::collnet::{DataType, OpKind, Reduction};
use ferrule_net::{Error, ErrorKind, Host, Result, Token};
use hmac::{Hmac, Mac};
use sha2::Sha256;

/// The port of an aggregator whose address names none.
pub const DEFAULT_PORT: u16 = 7471;

/// Its last byte is the version.
pub(crate) const MAGIC: [u8; 8] = *b"ferragg\x01";
pub(crate) const PROOF_BYTES: usize = 32;
/// The most payload in a frame.
pub(crate) const PIECE_BYTES: usize = 32 << 10;
/// How long either side waits for the other's part of the handshake.
pub(crate) const PATIENCE: Duration = Duration::from_secs(10);

pub(crate) const WELCOME: u8 = 1;
pub(crate) const PIECE: u8 = 2;
/// Its payload is the cause, in words.
pub(crate) const FAILURE: u8 = 3;
/// As [`FAILURE`], where the cause is that the members are in different calls.
pub(crate) const DISCORD: u8 = 4;

/// What comes before each payload.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Header(pub [u8; Header::BYTES]);

impl Header {
    /// As much as keeps a payload aligned for vectors.
    pub(crate) const BYTES: usize = 16;

    pub(crate) fn piece(bytes: usize, (data, op): Reduction, tag: i32) -> Self {
        let mut header = Self::new(PIECE, bytes);
        (header.0[1], header.0[2]) = (data as u8, op as u8);
        header.0[8..12].copy_from_slice(&tag.to_le_bytes());
        header
    }

    fn new(kind: u8, bytes: usize) -> Self {
        let mut header = Self::default();
        header.0[0] = kind;
        header.0[4..8].copy_from_slice(&(bytes as u32).to_le_bytes());
        header
    }

    pub(crate) fn kind(self) -> u8 {
        self.0[0]
    }

    pub(crate) fn bytes(self) -> usize {
        word(&self.0[4..]) as usize
    }

    /// `None` unless this is a piece that can be reduced.
    pub(crate) fn reduction(self) -> Option<Reduction> {
        let data = DataType::from_number(self.0[1].into())?;
        let op = OpKind::from_number(self.0[2].into()).filter(|op| op.combining() == *op)?;
        let fits = self.bytes() <= PIECE_BYTES && self.bytes().is_multiple_of(data.size());
        (self.kind() == PIECE && fits).then_some((data, op))
    }
}

pub(crate) fn frame(kind: u8, payload: &[u8]) -> Vec<u8> {
    [&Header::new(kind, payload.len()).0, payload].concat()
}

/// The number that `bytes` starts with.
pub(crate) fn word(bytes: &[u8]) -> u32 {
    u32::from_le_bytes(std::array::from_fn(|index| bytes[index]))
}

/// The members of one group, at one of its aggregators.
pub(crate) type JobId = [u8; Token::SIZE];

#[derive(Clone, Copy)]
pub(crate) struct Hello {
    pub job: JobId,
    pub members: u32,
    pub member: u32,
}

impl Hello {
    /// [`MAGIC`], a nonce and the fields.
    const SIGNED: usize = MAGIC.len() + 2 * Token::SIZE + 8;
    pub(crate) const BYTES: usize = Self::SIGNED + PROOF_BYTES;

    /// The answer to the aggregator's `nonce`.
    pub(crate) fn seal(self, secret: &Secret, nonce: &[u8]) -> Result<Vec<u8>> {
        let (members, member) = (self.members.to_le_bytes(), self.member.to_le_bytes());
        let signed = [&MAGIC[..], &Token::random()?.0, &self.job, &members, &member].concat();
        let proof = secret.mac("member", nonce, &signed).finalize().into_bytes();
        Ok([&signed[..], &proof].concat())
    }

    /// `None` unless it proves the secret.
    pub(crate) fn open(sealed: &[u8; Self::BYTES], secret: &Secret, nonce: &[u8]) -> Option<Self> {
        let (signed, proof) = sealed.split_at(Self::SIGNED);
        secret.mac("member", nonce, signed).verify_slice(proof).ok()?;
        let (job, numbers) = signed[MAGIC.len() + Token::SIZE..].split_first_chunk()?;
        Some(Self { job: *job, members: word(numbers), member: word(&numbers[4..]) })
    }
}

#[derive(Clone)]
pub(crate) struct Secret(Hmac<Sha256>);

impl Secret {
    pub(crate) fn from_settings(host: &Host) -> Result<Self> {
        let text = ["FERRULE_AGGREGATOR_SECRET", "FERRULE_SECRET"].map(|name| host.setting(name));
        let text = text.into_iter().flatten().next().ok_or_else(|| {
            let message = "aggregators require a secret: set FERRULE_AGGREGATOR_SECRET to the \
                same text for them and for the ranks";
            Error::new(ErrorKind::InvalidUsage, message)
        })?;
        Ok(Self(Hmac::new_from_slice(text.as_bytes()).expect("HMAC takes any key")))
    }

    /// Signs `hello` in the name of one side.
    pub(crate) fn mac(&self, side: &str, nonce: &[u8], hello: &[u8]) -> Hmac<Sha256> {
        self.0.clone().chain_update(side).chain_update(nonce).chain_update(hello)
    }
}

/// A host and a port, from `HOST`, `HOST:PORT`, an IPv6 address or `[ADDRESS]:PORT`.
pub(crate) fn split_address(text: &str) -> Option<(&str, u16)> {
    let bare = |host| str::trim_matches(host, ['[', ']']);
    if bare(text).parse::<IpAddr>().is_ok() || !text.contains(':') {
        return Some((bare(text), DEFAULT_PORT));
    }
    let (host, port) = text.rsplit_once(':')?;
    Some((bare(host), port.parse().ok()?)).filter(|(host, _)| !host.is_empty())
}

pub(crate) fn resolve(text: &str) -> io::Result<impl Iterator<Item = SocketAddr>> {
    split_address(text)
        .ok_or_else(|| io::Error::other("expected HOST or HOST:PORT"))?
        .to_socket_addrs()
}

/// Sets the options of either end. The kernel is to end the connection if the peer's host is silent
/// for half a minute.
pub(crate) fn tune(socket: &socket2::Socket) -> io::Result<()> {
    socket.set_tcp_nodelay(true)?;
    // BBR paces each stream by its own guess at its share, and a job goes at the pace of the slowest.
    if socket.tcp_congestion().is_ok_and(|name| name.starts_with(b"bbr")) {
        let _ = socket.set_tcp_congestion(b"cubic").or_else(|_| socket.set_tcp_congestion(b"reno"));
    }
    let probes = socket2::TcpKeepalive::new().with_time(Duration::from_secs(10));
    socket.set_tcp_keepalive(&probes.with_interval(Duration::from_secs(5)).with_retries(4))
}
