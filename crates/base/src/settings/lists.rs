//! NCCL's list syntax: `a,b` selects, `^a,b` excludes, and `a;allreduce:^b` differs by collective.

use crate::log::Subsystem;
use crate::{Algorithm, Allowed, Collective, Protocol};

/// A bit mask for each [`Collective`].
pub(super) type Masks = [u8; Collective::ALL.len()];

pub(super) const ALGORITHMS: &str = "a list of Auto, Ring, Tree, PAT, Direct, OneShot, TwoShot, \
    Hierarchical, CollNet, CollNetDirect, CollNetChain, NVLS and NVLSTree, as in Ring,Tree or \
    ^Tree or Ring;allreduce:Tree";
pub(super) const PROTOCOLS: &str =
    "a list of Auto, LL, LL128 and Simple, as in LL,Simple or ^LL128 or Simple;allreduce:LL";
pub(super) const SUBSYSTEMS: &str = "a list of ALL, INIT, COLL, P2P, SHM, NET, GRAPH, TUNING, \
    ENV, ALLOC, CALL, PROXY, NVLS, BOOTSTRAP, REG, PROFILE, RAS and DESTROY; a leading ^ excludes";

/// Algorithms that people may name but Ferrule cannot run.
const LACKING: [&str; 2] = ["NVLS", "NVLSTree"];

/// The algorithms that `text`, in `NCCL_ALGO`'s syntax, allows each collective.
pub fn parse_algorithms(text: &str) -> Option<Masks> {
    let bit = |algorithm: Algorithm| 1 << algorithm as u32;
    per_collective(text, Allowed::ANY.algorithms, |word| match Algorithm::from_name(word) {
        Some(algorithm) => Some(bit(algorithm)),
        None if word.eq_ignore_ascii_case("Direct") => {
            Some(bit(Algorithm::OneShot) | bit(Algorithm::TwoShot))
        }
        None if word.eq_ignore_ascii_case("CollNet") => {
            Some(bit(Algorithm::CollNetChain) | bit(Algorithm::CollNetDirect))
        }
        None => lacking(word).map(|_| 0),
    })
}

pub(super) fn parse_protocols(text: &str) -> Option<Masks> {
    let bit = |word: &str| Some(1 << Protocol::from_name(word)? as u32);
    per_collective(text, Allowed::ANY.protocols, bit)
}

pub(super) fn parse_subsystems(text: &str) -> Option<u32> {
    list(text, "ALL", u32::MAX, |word| Some(1 << Subsystem::from_name(word)? as u32))
}

/// A warning for each algorithm that `text` asks for and Ferrule lacks.
pub(super) fn lacking_algorithms(text: &str) -> impl Iterator<Item = String> {
    asked(text).filter_map(lacking).map(move |name| {
        format!("NCCL_ALGO={text} asks for {name}, which Ferrule lacks; using another algorithm")
    })
}

/// Whether `text` asks for a CollNet by name.
pub(super) fn names_collnet(text: &str) -> bool {
    asked(text).any(|word| word.to_ascii_lowercase().starts_with("collnet"))
}

/// The words of `text` that select, and do not exclude.
fn asked(text: &str) -> impl Iterator<Item = &str> {
    let lists = text.split(';').filter_map(|entry| entry.rsplit(':').next());
    lists.filter(|list| !list.trim().starts_with('^')).flat_map(words)
}

fn lacking(word: &str) -> Option<&'static str> {
    LACKING.into_iter().find(|name| name.eq_ignore_ascii_case(word))
}

fn per_collective(text: &str, all: Masks, bit: impl Fn(&str) -> Option<u32>) -> Option<Masks> {
    let mask = |text: &str| list(text, "Auto", all[0].into(), &bit).map(|mask| mask as u8);
    let mut masks = all;
    for (index, entry) in text.split(';').filter(|entry| !entry.trim().is_empty()).enumerate() {
        match entry.split_once(':') {
            Some((name, list)) => masks[Collective::from_name(name.trim())? as usize] = mask(list)?,
            // A later entry for all collectives would undo those before it.
            None if index > 0 => return None,
            None => masks.fill(mask(entry)?),
        }
    }
    Some(masks)
}

fn list(text: &str, all_word: &str, all: u32, bit: impl Fn(&str) -> Option<u32>) -> Option<u32> {
    let excluded = text.trim().strip_prefix('^');
    let mut mask = 0;
    for word in words(excluded.unwrap_or(text)) {
        mask |= if word.eq_ignore_ascii_case(all_word) { all } else { bit(word)? };
    }
    Some(if excluded.is_some() { all & !mask } else { mask })
}

fn words(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').map(str::trim).filter(|word| !word.is_empty())
}
