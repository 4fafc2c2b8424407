//! Letting a tuner plugin overrule the cost model.
//!
//! A tuner knows only NCCL's algorithms, so it cannot be left to compete with ours on price. A way
//! whose cost it has rewritten to be the least is taken. Otherwise the model's own choice stands,
//! unless the tuner has ruled it out or made it dearer.

use crate::rank::Terms;
use crate::{Error, Result};
use ferrule_base::settings::Settings;
use ferrule_base::{Algorithm, Allowed, Collective, ErrorKind, Protocol, Rank, Signature, warn};
use ferrule_graph::{ChannelLimits, Choice, CostModel};
use ferrule_net::tuner::{self, Costs, Function, IGNORE};
use ferrule_transport::Network;
use ferrule_transport::process::lock;
use std::collections::HashMap;
use std::sync::Mutex;

/// Our names for the rows and columns of [`Costs`].
const ROWS: [&str; 7] =
    ["Tree", "Ring", "CollNetDirect", "CollNetChain", "NVLS", "NVLSTree", "PAT"];
const COLUMNS: [Protocol; 3] = [Protocol::LowLatency, Protocol::LowLatency128, Protocol::Simple];
/// Answers that are kept. Planners forget at different times on different ranks; this way a tuner
/// with a memory is still asked the same questions on all.
const REMEMBERED: usize = 4096;

type Question = (Signature, Allowed, u32, u32);

/// One rank's tuner.
pub(crate) struct Tuner(Mutex<State>);

struct State {
    plugin: tuner::Tuner,
    answers: HashMap<Question, Choice>,
    has_failed: bool,
}

/// The tuner that `settings` lead to, in words for the other ranks.
pub(crate) fn identity(settings: &Settings) -> Option<String> {
    Network::new(settings).tuner().map(|plugin| plugin.identity())
}

impl Tuner {
    /// Starts the tuner, if all ranks have found the same one: `found` has each one's [`identity`].
    pub(crate) fn start(terms: &Terms, found: &[Option<&str>]) -> Result<Option<Self>> {
        if let Some(other) = found.iter().position(|each| *each != found[0]) {
            if terms.rank.0 == 0 {
                let [first, second] = [0, other].map(|rank| {
                    let who = terms.fabric.mailbox.describe(Rank(rank as u32));
                    format!("{who} has {}", found[rank].unwrap_or("none"))
                });
                warn!("no tuner plugin is used, since {first} and {second}; see NCCL_TUNER_PLUGIN");
            }
            return Ok(None);
        }
        let is_wanted = found[0].is_some() && terms.size > 1;
        let Some(plugin) = is_wanted.then(|| terms.fabric.network.tuner()).flatten() else {
            return Ok(None);
        };
        let hosts: Vec<_> = terms.ranks_by_host().iter().map(Vec::len).collect();
        let plugin =
            plugin.start(terms.id, &hosts).map_err(|why| Error::new(ErrorKind::System, why))?;
        Ok(Some(Self(Mutex::new(State { plugin, answers: HashMap::new(), has_failed: false }))))
    }

    /// As [`CostModel::choose_among`], with the tuner's say.
    pub(crate) fn choose(
        &self,
        model: &CostModel,
        signature: &Signature,
        allowed: &Allowed,
        limits: ChannelLimits,
    ) -> Choice {
        let (mut state, question) = (lock(&self.0), (*signature, *allowed, limits.min, limits.max));
        if let Some(&answer) = state.answers.get(&question) {
            return answer;
        }
        let own = model.choose_among(signature, allowed, limits);
        let Some((function, bytes)) = describe(signature, model.machine().ranks) else {
            return own;
        };
        let only = |algorithm: Algorithm, protocol: Protocol, limits| {
            let mut one = *allowed;
            one.algorithms.fill(1 << algorithm as u8);
            one.protocols.fill(1 << protocol as u8);
            model.choose_among(signature, &one, limits)
        };
        // The model drops a restriction that it cannot meet, so what it chose is allowed too.
        let is_allowed = |algorithm, protocol| {
            (algorithm == own.algorithm || allowed.algorithm(signature.collective, algorithm))
                && (protocol == own.protocol || allowed.protocol(signature.collective, protocol))
        };
        let mut offered: Costs = [[IGNORE; _]; _];
        for (way, cost) in cells(&mut offered).filter(|(way, _)| is_allowed(way.0, way.1)) {
            let choice = only(way.0, way.1, limits);
            if (choice.algorithm, choice.protocol) == way {
                *cost = choice.microseconds;
            }
        }
        let mut edited = offered;
        let answer = match state.plugin.advise(function, bytes, &mut edited) {
            Ok(channels) => {
                let (algorithm, protocol) = verdict((own.algorithm, own.protocol), offered, edited);
                let fixed = channels.map(|count| count.max(limits.min).min(limits.max));
                only(
                    algorithm,
                    protocol,
                    fixed.map_or(limits, |n| ChannelLimits { min: n, max: n }),
                )
            }
            Err(why) => {
                if !std::mem::replace(&mut state.has_failed, true) {
                    warn!("{why}; the cost model chooses where it fails, as for {signature}");
                }
                own
            }
        };
        if state.answers.len() == REMEMBERED {
            state.answers.clear();
        }
        *state.answers.entry(question).or_insert(answer)
    }
}

/// A call as NCCL puts it to a tuner, unless it is of a kind that NCCL does not tune.
fn describe(signature: &Signature, ranks: u32) -> Option<(Function, usize)> {
    let (function, blocks) = match signature.collective {
        Collective::Broadcast => (Function::Broadcast, 1),
        Collective::Reduce => (Function::Reduce, 1),
        Collective::AllGather => (Function::AllGather, ranks),
        Collective::ReduceScatter => (Function::ReduceScatter, ranks),
        Collective::AllReduce => (Function::AllReduce, 1),
        _ => return None,
    };
    Some((function, signature.bytes as usize * blocks as usize))
}

type Way = (Algorithm, Protocol);

/// The entries of `costs` whose algorithm we have.
fn cells(costs: &mut Costs) -> impl Iterator<Item = (Way, &mut f32)> {
    let named = |name| Algorithm::ALL.into_iter().find(|algorithm| algorithm.to_string() == name);
    let rows = ROWS.into_iter().zip(costs).filter_map(move |(name, row)| Some((named(name)?, row)));
    rows.flat_map(|(algorithm, row)| COLUMNS.map(|it| (algorithm, it)).into_iter().zip(row))
}

fn verdict(own: Way, mut offered: Costs, mut edited: Costs) -> Way {
    let both = cells(&mut offered).zip(cells(&mut edited));
    let ways: Vec<_> = both
        .filter(|((_, before), _)| **before >= 0.0)
        .map(|((way, before), (_, after))| (way, *before, *after))
        .collect();
    let open = ways.iter().filter(|(.., after)| *after >= 0.0);
    let Some(&(cheapest, before, after)) = open.min_by(|a, b| a.2.total_cmp(&b.2)) else {
        return own;
    };
    let is_discouraged = match ways.iter().find(|(way, ..)| *way == own) {
        Some((_, before, after)) => before != after,
        // An algorithm that the tuner cannot see goes with the protocol that it uses.
        None => {
            let mut alike = ways.iter().filter(|(way, ..)| way.1 == own.1).peekable();
            alike.peek().is_some() && alike.all(|(.., after)| *after < 0.0)
        }
    };
    if before != after || is_discouraged { cheapest } else { own }
}
