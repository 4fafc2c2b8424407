//! Both ends of a control connection prove the job's secret, without sending it.
//!
//! ```text
//! dialler   hello:     magic, version, job, dialler's node, acceptor's node, nonce, HMAC(secret, 'H', …)
//! acceptor  challenge: magic, version, verdict, nonce, HMAC(secret, 'A', hello, nonce)
//! dialler   proof:     HMAC(secret, 'D', hello, nonce)
//! ```
//!
//! Each message has a fixed size, so a stranger can make us hold only a few bytes. The hello's
//! own HMAC proves nothing, since it could be replayed, but it tells a peer from a stranger at the
//! first word, and gives a stranger nothing to try guesses of the secret on.

use crate::control::id::{Job, Secret};
use crate::control::wire::{MAGIC, NodeId, VERSION};
use hmac::{Hmac, Mac};
use sha2::Sha256;

pub(super) type Nonce = [u8; 16];
const PREAMBLE: usize = MAGIC.len() + 2;
const HELLO: usize = PREAMBLE + 16 + 8 + 8 + 16 + PROOF;
const CHALLENGE: usize = PREAMBLE + 1 + 16 + PROOF;
const PROOF: usize = 32;
const WELCOME: u8 = 1;

/// Why a handshake failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(in crate::control) enum Refusal {
    #[error("what answers there is not Ferrule")]
    NotFerrule,
    #[error("it speaks wire version {0}, and this library {VERSION}")]
    Version(u16),
    #[error(
        "it does not know this job: the job has ended there, the unique id is stale, or FERRULE_SECRET differs"
    )]
    UnknownJob,
    #[error("it could not prove the job's secret")]
    WrongSecret,
}

/// A handshake, by the message that it waits for.
pub(super) enum Handshake {
    Hello { me: NodeId, nonce: Nonce },
    Challenge { secret: Secret, hello: Vec<u8>, peer: NodeId },
    Proof { expected: Box<Hmac<Sha256>>, job: Job, peer: NodeId },
}

impl Handshake {
    /// The dialler's side, and its first bytes.
    pub(super) fn dial(secret: Secret, me: NodeId, peer: NodeId, nonce: Nonce) -> (Self, Vec<u8>) {
        let (me_bytes, peer_bytes) = (me.0.to_le_bytes(), peer.0.to_le_bytes());
        let mut hello = [&preamble()[..], &secret.job().0, &me_bytes, &peer_bytes, &nonce].concat();
        hello.extend(secret.mac(b'H').chain_update(&hello).finalize().into_bytes());
        (Self::Challenge { secret, hello: hello.clone(), peer }, hello)
    }

    /// The size of the next message.
    pub(super) fn wanted(&self) -> usize {
        match self {
            Self::Hello { .. } => HELLO,
            Self::Challenge { .. } => CHALLENGE,
            Self::Proof { .. } => PROOF,
        }
    }

    /// Whom an acceptor has had a good hello from.
    pub(super) fn caller(&self) -> Option<(Job, NodeId)> {
        match *self {
            Self::Proof { job, peer, .. } => Some((job, peer)),
            _ => None,
        }
    }

    /// Takes the next message and appends any answer to `reply`, which is to be sent even after a
    /// refusal. At the end, gives the job and the peer.
    pub(super) fn handle(
        &mut self,
        message: &[u8],
        secret_of: impl FnOnce(Job) -> Option<Secret>,
        reply: &mut Vec<u8>,
    ) -> Result<Option<(Job, NodeId)>, Refusal> {
        match self {
            Self::Hello { me, nonce } => {
                let known = after_preamble(message).and_then(|mut rest| {
                    let job = Job(take(&mut rest));
                    let [peer, asked] =
                        [(); 2].map(|()| NodeId(u64::from_le_bytes(take(&mut rest))));
                    let (signed, signature) = message.split_at(HELLO - PROOF);
                    let signs = |secret: &Secret| {
                        secret.mac(b'H').chain_update(signed).verify_slice(signature).is_ok()
                    };
                    let secret = secret_of(job).filter(|secret| asked == *me && signs(secret));
                    Ok((secret.ok_or(Refusal::UnknownJob)?, job, peer))
                });
                let (secret, job, peer) = known.inspect_err(|&refusal| {
                    if refusal != Refusal::NotFerrule {
                        reply.extend([&preamble()[..], &[0; CHALLENGE - PREAMBLE]].concat());
                    }
                })?;
                let proof = mac(&secret, b'A', message, nonce).finalize().into_bytes();
                reply.extend([&preamble()[..], &[WELCOME], nonce, &proof].concat());
                let expected = Box::new(mac(&secret, b'D', message, nonce));
                *self = Self::Proof { expected, job, peer };
                Ok(None)
            }
            Self::Challenge { secret, hello, peer } => {
                let mut rest = after_preamble(message)?;
                if take(&mut rest) != [WELCOME] {
                    return Err(Refusal::UnknownJob);
                }
                let nonce = take(&mut rest);
                mac(secret, b'A', hello, &nonce)
                    .verify_slice(rest)
                    .or(Err(Refusal::WrongSecret))?;
                reply.extend(mac(secret, b'D', hello, &nonce).finalize().into_bytes());
                Ok(Some((secret.job(), *peer)))
            }
            Self::Proof { expected, job, peer } => {
                expected.clone().verify_slice(message).or(Err(Refusal::WrongSecret))?;
                Ok(Some((*job, *peer)))
            }
        }
    }
}

fn preamble() -> Vec<u8> {
    [&MAGIC[..], &VERSION.to_le_bytes()].concat()
}

fn after_preamble(message: &[u8]) -> Result<&[u8], Refusal> {
    let mut rest = message.strip_prefix(&MAGIC).ok_or(Refusal::NotFerrule)?;
    match u16::from_le_bytes(take(&mut rest)) {
        VERSION => Ok(rest),
        other => Err(Refusal::Version(other)),
    }
}

fn take<const N: usize>(bytes: &mut &[u8]) -> [u8; N] {
    let (first, rest) = bytes.split_first_chunk().expect("messages have the size that was wanted");
    *bytes = rest;
    *first
}

fn mac(secret: &Secret, side: u8, hello: &[u8], nonce: &Nonce) -> Hmac<Sha256> {
    secret.mac(side).chain_update(hello).chain_update(nonce)
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECRET: Secret = Secret([1; 32]);
    type Outcome = Result<Option<(Job, NodeId)>, Refusal>;

    /// Runs a handshake, letting `meddle` change message 0, 1 or 2; gives both sides' last words.
    fn run(known: Option<Secret>, meddle: impl Fn(usize, &mut Vec<u8>)) -> [Outcome; 2] {
        let (dialler, mut message) = Handshake::dial(SECRET, NodeId(1), NodeId(2), [3; 16]);
        let mut sides = [Handshake::Hello { me: NodeId(2), nonce: [4; 16] }, dialler];
        let mut outcomes = [Ok(None), Ok(None)];
        for turn in 0..3 {
            if message.is_empty() || outcomes[turn % 2].is_err() {
                break;
            }
            meddle(turn, &mut message);
            assert_eq!(message.len(), sides[turn % 2].wanted());
            let mut reply = Vec::new();
            outcomes[turn % 2] = sides[turn % 2].handle(&message, |_| known, &mut reply);
            message = reply;
        }
        outcomes
    }

    #[test]
    fn holders_of_the_secret_learn_who_the_other_is() {
        let met = |node| Ok(Some((SECRET.job(), NodeId(node))));
        assert_eq!(run(Some(SECRET), |_, _| {}), [met(1), met(2)]);
    }

    #[test]
    fn refusals_say_why() {
        assert_eq!(run(None, |_, _| {})[1], Err(Refusal::UnknownJob));
        assert_eq!(run(Some(Secret([2; 32])), |_, _| {})[1], Err(Refusal::UnknownJob));
        let forged = |turn, message: &mut Vec<u8>| message[PREAMBLE + 1] ^= u8::from(turn == 1);
        assert_eq!(run(Some(SECRET), forged)[1], Err(Refusal::WrongSecret));
        let newer = |turn, message: &mut Vec<u8>| message[MAGIC.len()] += u8::from(turn == 1);
        assert_eq!(run(Some(SECRET), newer)[1], Err(Refusal::Version(VERSION + 1)));
    }

    #[test]
    fn no_changed_byte_gets_a_dialler_in() {
        for (changed, size) in [HELLO, CHALLENGE, PROOF].into_iter().enumerate() {
            for byte in 0..size {
                let flip = |turn, message: &mut Vec<u8>| {
                    if turn == changed {
                        message[byte] ^= 0x10;
                    }
                };
                assert!(!matches!(run(Some(SECRET), flip)[0], Ok(Some(_))), "{changed}, {byte}");
            }
        }
    }
}
