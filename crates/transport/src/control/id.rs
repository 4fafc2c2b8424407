//! The unique id: where a job's ranks meet, and the secret that lets them in.

use super::wire::{Endpoint, MAGIC, VERSION};
use crate::{Error, Result};
use ferrule_base::{ErrorKind, stable_hash};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use std::fmt;

/// Known only to a job's processes, and never sent between them.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Secret(pub [u8; 32]);

/// A job's public name, from which its secret cannot be found.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Job(pub [u8; 16]);

impl Secret {
    pub(super) fn job(&self) -> Job {
        Job(*Sha256::digest(self.0).first_chunk().expect("a digest has 32 bytes"))
    }
}

/// The contents of an `ncclUniqueId`.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct UniqueId {
    pub(super) secret: Secret,
    pub(super) root: Endpoint,
}

/// Where the parts lie: magic, version, postcard's encoding padded with zeros, checksum.
const BODY: usize = MAGIC.len() + 2;
const CHECKSUM: usize = UniqueId::BYTES - 8;

impl UniqueId {
    /// The size of an `ncclUniqueId`.
    pub const BYTES: usize = 128;

    /// The bytes to hand to the other ranks.
    pub fn to_bytes(&self) -> [u8; Self::BYTES] {
        let mut bytes = [0; Self::BYTES];
        bytes[..MAGIC.len()].copy_from_slice(&MAGIC);
        bytes[MAGIC.len()..BODY].copy_from_slice(&VERSION.to_le_bytes());
        postcard::to_slice(self, &mut bytes[BODY..CHECKSUM]).expect("an id fits in 128 bytes");
        let checksum = stable_hash(&bytes[..CHECKSUM]);
        bytes[CHECKSUM..].copy_from_slice(&checksum.to_le_bytes());
        bytes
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
            // NVIDIA's holds a random word, then a socket address.
            return Err(match i32::from(word(8)) {
                libc::AF_INET | libc::AF_INET6 => {
                    refuse("was made by NVIDIA's NCCL; all ranks must load the same library")
                }
                _ => damaged(),
            });
        }
        if stable_hash(&bytes[..CHECKSUM]).to_le_bytes() != bytes[CHECKSUM..] {
            return Err(damaged());
        }
        match word(MAGIC.len()) {
            VERSION => postcard::from_bytes(&bytes[BODY..CHECKSUM]).map_err(|_| damaged()),
            other => Err(refuse(&format!(
                "was made by a Ferrule that speaks wire version {other}, and this one speaks \
                 {VERSION}; all ranks must load the same library"
            ))),
        }
    }

    /// A number that names the job in logs.
    pub fn number(&self) -> u64 {
        stable_hash(&self.secret.job().0)
    }
}

impl fmt::Debug for UniqueId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "UniqueId({:#x} at {})", self.number(), self.root.address)
    }
}

#[cfg(test)]
mod tests {
    use super::super::wire::NodeId;
    use super::*;

    fn bytes() -> [u8; 128] {
        let address = "[ffff::1]:65535".parse().unwrap();
        UniqueId { secret: Secret([7; 32]), root: Endpoint { node: NodeId(u64::MAX), address } }
            .to_bytes()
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
