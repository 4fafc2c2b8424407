//! Making a connection. Both ends take the same steps, and each step ends on the peer's letter.
//!
//! ```text
//! Card      who we are, and our GIDs; from the two cards both work out the same routes
//! Pairs     new queue pairs for the next route                             <-+
//! Verdict   whether they could be pointed at the peer's                      | unless both
//! Verdict   whether one full packet, written on each, was acknowledged     --+ say yes
//! ```

use std::sync::Arc;
use std::time::{Duration, Instant};

use ferrule_net::{
    Connector, Error, ErrorKind, Level, Listener, Properties, Receiver, Result, Sender, Token,
};

use super::device::Device;
use super::link::{Link, Queues};
use super::memory::Control;
use super::receive::{MAX_FLUSHES, Receiving};
use super::send::Sending;
use crate::line::{Card, Letter, Line};
use crate::verbs::{Completion, QueuePair, Work};
use crate::{Gid, route, words};

/// The longest that a route is waited for while others are left to try. With the default
/// `NCCL_IB_TIMEOUT` that allows for one lost packet.
const TRIAL: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    Sender,
    Receiver,
}

type Verdict = Result<(), String>;

enum Step {
    Pairing,
    Pointed(Verdict),
    Proving {
        unacknowledged: usize,
        since: Instant,
    },
    Proved(Verdict),
    /// All is agreed, but our last letter may not have gone.
    Leaving,
}

/// The attempt at one route.
struct Trial {
    queues: Queues,
    first_packet: u32,
    step: Step,
}

struct Parties {
    role: Role,
    device: Arc<Device>,
    own: Card,
    /// Once its card has come.
    peer: Option<Card>,
    /// The routes still to try, best last, each with our GID first.
    routes: Vec<[Gid; 2]>,
    /// Those that failed, and why.
    failed: Vec<String>,
}

struct Underway {
    trial: Option<Trial>,
    control: Control,
    line: Line,
    parties: Parties,
    failure: Option<Error>,
}

/// `None` once it has ended, well or badly.
pub(super) struct Meeting(Option<Underway>);

impl Meeting {
    pub(super) fn start(role: Role, device: &Arc<Device>, mut line: Line) -> Result<Self> {
        let control = Control::new(device)?;
        let own = device.card(control.remote())?;
        line.post(&Letter::Card(own.clone()));
        let (device, routes, failed) = (device.clone(), Vec::new(), Vec::new());
        let parties = Parties { role, device, own, peer: None, routes, failed };
        Ok(Self(Some(Underway { trial: None, control, line, parties, failure: None })))
    }

    fn advance(&mut self) -> Result<Option<Link>> {
        let over = || Error::new(ErrorKind::InvalidArgument, "the handshake is already over");
        let underway = self.0.as_mut().ok_or_else(over)?;
        if underway.failure.is_none() {
            match underway.advance() {
                Ok(false) => return Ok(None),
                Ok(true) => return Ok(self.0.take().and_then(Underway::into_link)),
                Err(error) => {
                    underway.line.post(&Letter::failure(&error));
                    let Parties { device, peer, .. } = &underway.parties;
                    let peer = peer.as_ref().map_or("a peer", |peer| &peer.name);
                    let doing = format!("connecting {} and {peer}", device.port);
                    underway.failure = Some(error.context(doing));
                }
            }
        }
        // The peer is to learn the cause too, and the way to it may not be open yet.
        if underway.line.receive().is_ok() && underway.line.flush() == Ok(false) {
            return Ok(None);
        }
        Err(self.0.take().and_then(|underway| underway.failure).unwrap_or_else(over))
    }
}

impl Listener for Meeting {
    fn accept(&mut self) -> Result<Option<Box<dyn Receiver>>> {
        Ok(self.advance()?.map(|link| Box::new(Receiving::new(link)) as _))
    }
}

impl Connector for Meeting {
    fn poll(&mut self) -> Result<Option<Box<dyn Sender>>> {
        Ok(self.advance()?.map(|link| Box::new(Sending::new(link)) as _))
    }
}

impl Underway {
    /// Goes as far as it can, and says whether the connection is made.
    fn advance(&mut self) -> Result<bool> {
        let Self { trial: current, control, line, parties, .. } = self;
        loop {
            let Some(trial) = current else {
                match line.receive()? {
                    None => return Ok(false),
                    Some(Letter::Card(peer)) => parties.meet(peer)?,
                    Some(other) => return Err(other.into_error()),
                }
                *current = Some(parties.begin_trial(line)?);
                continue;
            };
            match trial.step {
                Step::Leaving => return line.flush(),
                Step::Proving { .. } => match trial.hear_proof(parties.trial_time()) {
                    None => return line.peek().map(|()| false),
                    Some(verdict) => {
                        line.post(&Letter::Verdict(verdict.clone()));
                        trial.step = Step::Proved(verdict);
                    }
                },
                _ => {}
            }
            let Some(letter) = line.receive()? else { return Ok(false) };
            trial.step = match (&trial.step, letter) {
                (Step::Pairing, Letter::Pairs(numbers, first_packet)) => {
                    let verdict = parties.point(trial, &numbers, first_packet);
                    line.post(&Letter::Verdict(verdict.clone()));
                    Step::Pointed(verdict)
                }
                (Step::Pointed(Ok(())), Letter::Verdict(Ok(()))) => {
                    parties.prove(&trial.queues, control)?
                }
                (Step::Proved(Ok(())), Letter::Verdict(Ok(()))) => Step::Leaving,
                (Step::Pointed(ours) | Step::Proved(ours), Letter::Verdict(theirs)) => {
                    let theirs = theirs.map_err(|why| format!("at the peer, {why}"));
                    parties.give_up_route(&ours.clone().and(theirs).err().unwrap_or_default())?;
                    *current = Some(parties.begin_trial(line)?);
                    continue;
                }
                (_, other) => return Err(other.into_error()),
            };
        }
    }

    fn into_link(self) -> Option<Link> {
        let Self { trial, control, line, parties, .. } = self;
        let (queues, (peer, [from, to])) = (trial?.queues, parties.attempt());
        let Parties { device, failed, .. } = &parties;
        let verb = if parties.role == Role::Sender { "sending to" } else { "receiving from" };
        let route = format!("{}, {from}, {verb} {}, {to}", device.port, peer.name);
        let (host, pairs) = (&device.adapter.host, queues.pairs.len());
        if failed.is_empty() {
            host.log(Level::Trace, format_args!("IB: {route}; {pairs} queue pairs"));
        } else if parties.role == Role::Sender && device.is_first_detour() {
            let advice = "NCCL_IB_GID_INDEX would save the wait";
            host.warn(format_args!("IB: using {route}, since {}; {advice}", failed.join("; ")));
        }
        Some(Link::new(device.clone(), (queues, control, line), peer.control, route))
    }
}

impl Parties {
    fn meet(&mut self, peer: Card) -> Result<()> {
        let (ours, theirs) = (&self.own.gids, &self.peer.insert(peer).gids);
        self.routes = match self.role {
            Role::Sender => route::routes(ours, theirs),
            Role::Receiver => {
                route::routes(theirs, ours).into_iter().map(|[a, b]| [b, a]).collect()
            }
        };
        self.routes.reverse();
        if self.routes.is_empty() {
            let (ours, theirs) = (route::list(ours), route::list(theirs));
            let message = format!(
                "the ports have no protocol and address family in common: one offers {ours}, and \
                 the other {theirs}; check NCCL_IB_HCA and NCCL_IB_GID_INDEX on both hosts"
            );
            return Err(Error::new(ErrorKind::InvalidUsage, message));
        }
        Ok(())
    }

    /// The peer, and the route that is being tried.
    fn attempt(&self) -> (&Card, &[Gid; 2]) {
        self.peer.as_ref().zip(self.routes.last()).expect("a trial has a peer and a route")
    }

    /// The last route gets as long as any other write would.
    fn trial_time(&self) -> Duration {
        if self.routes.len() > 1 { TRIAL } else { Duration::MAX }
    }

    fn begin_trial(&self, line: &mut Line) -> Result<Trial> {
        let pairs = usize::from(self.own.queue_pairs.max(self.attempt().0.queue_pairs));
        let Properties { gpu_memory, dmabuf, .. } = self.device.properties;
        let (depths, flushes): (fn(_, _) -> _, _) = match self.role {
            Role::Sender => (Sending::depths, None),
            Role::Receiver => (Receiving::depths, (gpu_memory || dmabuf).then_some(MAX_FLUSHES)),
        };
        let depths: Vec<_> = (0..pairs).map(|index| depths(index, pairs)).collect();
        let queues = Queues::new(&self.device, &depths, flushes)?;
        // So that stray packets of an earlier pair with the same number are not taken.
        let [a, b, c, ..] = Token::random()?.0;
        let first_packet = u32::from_le_bytes([a, b, c, 0]);
        line.post(&Letter::Pairs(
            queues.pairs.iter().map(QueuePair::number).collect(),
            first_packet,
        ));
        Ok(Trial { queues, first_packet, step: Step::Pairing })
    }

    fn point(&self, trial: &Trial, numbers: &[u32], their_first_packet: u32) -> Verdict {
        let (Self { device, own, .. }, (peer, route)) = (self, self.attempt());
        let (path, packets) =
            (device.path([own, peer], route), [trial.first_packet, their_first_packet]);
        for (pair, &number) in trial.queues.pairs.iter().zip(numbers) {
            let connected = pair.connect(&path, number, packets);
            connected.map_err(|error| format!("the kernel found no way there ({error})"))?;
        }
        let Some(loopback) = &trial.queues.loopback else { return Ok(()) };
        let path = device.path([own, own], &[route[0].clone(), route[0].clone()]);
        let connected = loopback.connect(&path, loopback.number(), [trial.first_packet; 2]);
        connected.map_err(|error| format!("the port cannot reach itself for flushes ({error})"))
    }

    /// The packet is a full one, so that a switch with a smaller MTU shows now.
    fn prove(&self, queues: &Queues, control: &Control) -> Result<Step> {
        let (peer, _) = self.attempt();
        let packet = self.own.mtu_bytes.min(peer.mtu_bytes) as usize;
        let (local, remote) = control.scratch(packet, peer.control);
        for pair in &queues.pairs {
            // SAFETY: the control block outlives the queues, and its scratch is all zeros.
            let posted = unsafe { pair.post(0, [Work::write(local, remote)]) };
            posted.map_err(|error| Error::io("posting a write", &error))?;
        }
        Ok(Step::Proving { unacknowledged: queues.pairs.len(), since: Instant::now() })
    }

    fn give_up_route(&mut self, why: &str) -> Result<()> {
        self.failed.extend(self.routes.pop().map(|[from, to]| format!("{from} to {to}: {why}")));
        if self.routes.is_empty() {
            let message = format!("no pair of GIDs carries a write: {}", self.failed.join("; "));
            return Err(Error::new(ErrorKind::Closed, message));
        }
        Ok(())
    }
}

impl Trial {
    /// How the proving writes fared, once that is known or `time` is up.
    fn hear_proof(&mut self, time: Duration) -> Option<Verdict> {
        let Step::Proving { unacknowledged, since } = &mut self.step else { return None };
        // Read first: a process that was held up just here must not blame the route.
        let is_late = since.elapsed() > time;
        let mut failure = None;
        let polled = self.queues.completions.poll(|completion| match completion {
            Completion::Failed { status, vendor_error } => {
                failure.get_or_insert_with(|| words::completion(status, vendor_error).to_string());
            }
            _ => *unacknowledged -= 1,
        });
        match (failure, polled) {
            (Some(failure), _) => Some(Err(failure)),
            (_, Err(error)) => Some(Err(format!("polling for completions: {error}"))),
            _ if *unacknowledged == 0 => Some(Ok(())),
            (_, Ok(0)) if is_late => Some(Err(format!("a write had no answer within {time:?}"))),
            _ => None,
        }
    }
}
