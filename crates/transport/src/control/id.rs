//! The unique id: where a job's ranks meet, and the secret that lets them in.

use super::beacon::Rendezvous;
use super::wire::{Endpoint, MAGIC, VERSION};
use crate::{Error, Result};
use ferrule_base::{ErrorKind, stable_hash};
use hmac::{Hmac, Mac};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use std::fmt;

/// Known only to a job's processes, and never sent between them.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Secret(pub [u8; 32]);

/// A job's public name, from which its secret cannot be found.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Job(pub [u8; 16]);

impl Secret {
    pub(super) fn job(&self) -> Job {
        Job(*Sha256::digest(self.0).first_chunk().expect("a digest has 32 bytes"))
    }

    /// An HMAC under this secret that is good for one `purpose` only.
    pub(super) fn mac(&self, purpose: u8) -> Hmac<Sha256> {
        let mac = Hmac::<Sha256>::new_from_slice(&self.0).expect("HMAC takes keys of any size");
        mac.chain_update([purpose])
    }

    /// Another secret, which only those who know this one can work out from `salt`.
    pub(super) fn derive(&self, salt: &[u8]) -> Self {
        Self(self.mac(b'S').chain_update(salt).finalize().into_bytes().into())
    }
}

/// Where the ranks of an id check in.
#[derive(Serialize, Deserialize)]
pub(super) enum Root {
    /// At the process that made it.
    Maker(Endpoint),
    /// At rank 0, which makes itself known here. `None` stands for an `NCCL_COMM_ID` that is too
    /// long for an id, so that each rank has to read it for itself.
    RankZero(Option<Rendezvous>),
}

/// An `ncclUniqueId` whose bytes have been checked.
#[derive(Clone, Copy)]
pub struct UniqueId([u8; Self::BYTES]);

/// Where the parts lie: magic, version, postcard's encoding padded with zeros, checksum.
const BODY: usize = MAGIC.len() + 2;
const CHECKSUM: usize = UniqueId::BYTES - 8;

impl UniqueId {
    /// The size of an `ncclUniqueId`.
    pub const BYTES: usize = 128;

    /// The id of a root at `endpoint`, with as many of its addresses as there is room for.
    pub(super) fn at(secret: Secret, endpoint: &Endpoint) -> Self {
        let with = |addresses: &[_]| {
            let endpoint = Endpoint { addresses: addresses.into(), ..endpoint.clone() };
            Self::pack(secret, &Root::Maker(endpoint))
        };
        let mut counts = (0..=endpoint.addresses.len()).rev();
        counts.find_map(|count| with(&endpoint.addresses[..count])).expect("the rest always fits")
    }

    /// `None` if `root` does not fit.
    pub(super) fn pack(secret: Secret, root: &Root) -> Option<Self> {
        let mut bytes = [0; Self::BYTES];
        bytes[..MAGIC.len()].copy_from_slice(&MAGIC);
        bytes[MAGIC.len()..BODY].copy_from_slice(&VERSION.to_le_bytes());
        postcard::to_slice(&(secret, root), &mut bytes[BODY..CHECKSUM]).ok()?;
        let checksum = stable_hash(&bytes[..CHECKSUM]);
        bytes[CHECKSUM..].copy_from_slice(&checksum.to_le_bytes());
        Some(Self(bytes))
    }

    pub(super) fn unpack(&self) -> (Secret, Root) {
        postcard::from_bytes(&self.0[BODY..CHECKSUM]).expect("the bytes have been checked")
    }

    /// The bytes to hand to the other ranks.
    pub fn to_bytes(&self) -> [u8; Self::BYTES] {
        self.0
    }

    /// Reads an id, saying what is wrong with one that is not ours or not whole.
    pub fn from_bytes(bytes: &[u8; Self::BYTES]) -> Result<Self> {
        let refuse =
            |why: &str| Error::new(ErrorKind::InvalidArgument, format!("the unique id {why}"));
        let damaged = || refuse("is damaged; copy all 128 bytes of it, zeros included");
        let word = |at: usize| u16::from_le_bytes([bytes[at], bytes[at + 1]]);
        if bytes.iter().all(|&byte| byte == 0) {
            return Err(refuse("is all zeros; get it from ncclGetUniqueId on one rank"));
        }
        if !bytes.starts_with(&MAGIC) {
            let alike = bytes.iter().zip(MAGIC).filter(|&(&byte, ours)| byte == ours).count();
            // NVIDIA's holds a random word, then a socket address.
            return Err(match i32::from(word(8)) {
                libc::AF_INET | libc::AF_INET6 if alike < MAGIC.len() / 2 => {
                    refuse("was made by NVIDIA's NCCL; all ranks must load the same library")
                }
                _ => damaged(),
            });
        }
        if stable_hash(&bytes[..CHECKSUM]).to_le_bytes() != bytes[CHECKSUM..] {
            return Err(damaged());
        }
        match word(MAGIC.len()) {
            VERSION => postcard::from_bytes::<(Secret, Root)>(&bytes[BODY..CHECKSUM])
                .map(|_| Self(*bytes))
                .map_err(|_| damaged()),
            other => Err(refuse(&format!(
                "was made by a Ferrule that speaks wire version {other}, and this one speaks \
                 {VERSION}; all ranks must load the same library"
            ))),
        }
    }

    /// A number that names the job in logs.
    pub fn number(&self) -> u64 {
        stable_hash(&self.unpack().0.job().0)
    }
}

impl fmt::Debug for UniqueId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.unpack().1 {
            Root::Maker(endpoint) => write!(f, "UniqueId({:#x} at {endpoint})", self.number()),
            Root::RankZero(_) => f.write_str("UniqueId(at rank 0)"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::wire::NodeId;
    use super::*;

    fn bytes() -> [u8; 128] {
        let addresses = vec!["ffff::1".parse().unwrap(); 16];
        let root =
            Endpoint { node: NodeId(u64::MAX), network: 1, folder: 2, port: 65535, addresses };
        UniqueId::at(Secret([7; 32]), &root).to_bytes()
    }

    fn refusal(bytes: &[u8; 128]) -> String {
        UniqueId::from_bytes(bytes).unwrap_err().to_string()
    }

    #[test]
    fn every_flipped_bit_is_noticed() {
        assert_eq!(UniqueId::from_bytes(&bytes()).unwrap().to_bytes(), bytes());
        for bit in 0..128 * 8 {
            let mut damaged = bytes();
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert!(refusal(&damaged).contains("damaged"), "bit {bit}");
        }
    }

    #[test]
    fn foreign_ids_are_named() {
        let mut nvidias = [0; 128];
        nvidias[..16].copy_from_slice(&[9, 8, 7, 6, 5, 4, 3, 2, 2, 0, 0x80, 1, 127, 0, 0, 1]);
        assert!(refusal(&nvidias).contains("NVIDIA"));
        assert!(refusal(&[0; 128]).contains("all zeros"));
        let mut newer = bytes();
        newer[MAGIC.len()] = 99;
        let checksum = stable_hash(&newer[..CHECKSUM]);
        newer[CHECKSUM..].copy_from_slice(&checksum.to_le_bytes());
        assert!(refusal(&newer).contains("wire version 99"));
    }
}
