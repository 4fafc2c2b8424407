//! Finding a way to a process: which routes to try and when, and what their failures prove.

use super::{Fault, Route, Site, SocketId};
use crate::Error;
use crate::control::Time;
use crate::control::wire::Endpoint;
use ferrule_base::ErrorKind;
use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr, SocketAddrV6};

/// The head start that each address has over the next.
const STAGGER: Time = Time::from_millis(150);
const PAUSES: (Time, Time) = (Time::from_millis(2), Time::from_secs(1));
/// How long a process gets to answer a knock on the folder, before its addresses are tried.
const KNOCK_PATIENCE: Time = Time::from_secs(5);
/// A busy process hangs up on some callers. What does it this often is not one of ours.
const HANG_UP_LIMIT: u32 = 100;

/// The subnets in which a handshake has succeeded. Other addresses may be a container bridge's,
/// which exist on many hosts at once or lead nowhere.
#[derive(Default)]
pub(super) struct Subnets(BTreeSet<u128>);

impl Subnets {
    pub(super) fn learn(&mut self, ip: IpAddr) {
        self.0.insert(Self::of(ip));
    }

    fn has(&self, ip: IpAddr) -> bool {
        self.0.contains(&Self::of(ip))
    }

    fn of(ip: IpAddr) -> u128 {
        match ip {
            IpAddr::V4(ip) => ip.to_ipv6_mapped().to_bits() >> 8,
            IpAddr::V6(ip) => ip.to_bits() >> 64 << 64,
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    /// It has not been tried, and starts at this time, if any, or when another fails.
    Waiting(Option<Time>),
    Connecting(SocketId),
    /// A kernel has answered. If the process does not, it is frozen, and is waited for.
    Greeting(SocketId),
    Pausing(Time),
    Closed,
}

struct Attempt {
    route: Route,
    /// It is known to lead to the peer's host, so a refusal means that the peer has gone.
    is_sure: bool,
    state: State,
    /// A kernel answered the last try.
    was_answered: bool,
    failures: u32,
    fault: Option<Fault>,
}

pub(super) struct Dial {
    attempts: Vec<Attempt>,
    /// When the peer's host last gave a sign of life.
    since: Time,
    patience: Option<Time>,
    /// When a try last failed, and the longest that the next failure can take while we run.
    last_failure: Time,
    longest_gap: Time,
}

impl Dial {
    pub(super) fn new(
        site: &Site,
        subnets: &Subnets,
        peer: &Endpoint,
        now: Time,
    ) -> Result<Self, Error> {
        let (me, is_near) = (&site.endpoint, site.endpoint.network == peer.network);
        let leads_there =
            |ip: &&IpAddr| is_near || !(ip.is_loopback() || me.addresses.contains(ip));
        let mut routes = Vec::new();
        if is_near {
            routes.push((Route::Abstract(peer.node), false));
        } else if me.needs_folder(peer) {
            routes.push((Route::Folder(peer.node), true));
        }
        let local_routes = routes.len();
        for &ip in peer.addresses.iter().filter(leads_there) {
            let addresses = match ip {
                IpAddr::V6(ip) if ip.is_unicast_link_local() => site
                    .scopes
                    .iter()
                    .map(|&scope| SocketAddrV6::new(ip, peer.port, 0, scope).into())
                    .collect(),
                ip => vec![SocketAddr::new(ip, peer.port)],
            };
            let is_sure = addresses.len() == 1 && (is_near || subnets.has(ip));
            routes.extend(addresses.into_iter().map(|address| (Route::Tcp(address), is_sure)));
        }
        if routes.is_empty() {
            return Err(Error::new(
                ErrorKind::Remote,
                format_args!(
                    "it listens only at {peer}, which from here does not lead to it; check \
                 NCCL_SOCKET_IFNAME there, or give containers of one host a FERRULE_SOCKET_DIR"
                ),
            ));
        }
        routes[local_routes..].sort_by_key(|&(_, is_sure)| !is_sure);
        let attempt = |((route, is_sure), place)| {
            // Only a Unix socket carries descriptors, so nothing may overtake one.
            let state =
                State::Waiting((place == 0 || local_routes == 0).then(|| now + STAGGER * place));
            Attempt { route, is_sure, state, was_answered: false, failures: 0, fault: None }
        };
        let attempts = routes.into_iter().zip(0..).map(attempt).collect();
        let longest_gap = site.silence_limit() * 2 + PAUSES.1 * 3;
        Ok(Self { attempts, since: now, patience: site.patience(), last_failure: now, longest_gap })
    }

    pub(super) fn deadline(&self) -> Option<Time> {
        self.attempts.iter().filter_map(Attempt::due).min()
    }

    /// A route that is due, which is taken to be dialled with `socket`.
    pub(super) fn start(&mut self, socket: SocketId, now: Time) -> Option<Route> {
        let attempt =
            self.attempts.iter_mut().find(|each| each.due().is_some_and(|due| due <= now))?;
        attempt.state = State::Connecting(socket);
        Some(attempt.route)
    }

    pub(super) fn sockets(&self) -> impl Iterator<Item = SocketId> {
        self.attempts.iter().filter_map(Attempt::socket)
    }

    pub(super) fn connected(&mut self, socket: SocketId) {
        for attempt in self.attempts.iter_mut().filter(|each| each.socket() == Some(socket)) {
            attempt.state = State::Greeting(socket);
        }
    }

    /// Notes a failure, and gives the reason if the peer must now be given up.
    pub(super) fn failed(&mut self, socket: SocketId, fault: Fault, now: Time) -> Option<Error> {
        let attempt = self.attempts.iter_mut().find(|each| each.socket() == Some(socket))?;
        if now - std::mem::replace(&mut self.last_failure, now) > self.longest_gap {
            // This process has been frozen, which says nothing of the peer.
            self.since = now;
        }
        let was_answered = attempt.state == State::Greeting(socket);
        let is_closed = match fault {
            Fault::Ours(error) => return Some(error),
            Fault::Refused | Fault::Rejected(_) => true,
            Fault::NoSocketFile => now >= self.since + KNOCK_PATIENCE,
            Fault::Ended | Fault::Broken(_) => was_answered && attempt.failures >= HANG_UP_LIMIT,
            Fault::Busy => false,
        };
        let is_final = match fault {
            Fault::Refused => attempt.is_sure,
            Fault::Rejected(_) => attempt.is_sure || attempt.route.is_local(),
            _ => false,
        };
        if (was_answered && !is_closed) || fault == Fault::Busy {
            self.since = now;
        }
        let longest = if attempt.route.is_local() { STAGGER } else { PAUSES.1 };
        let pause = (PAUSES.0 * (1 << attempt.failures.min(10))).min(longest);
        attempt.state = if is_closed { State::Closed } else { State::Pausing(now + pause) };
        (attempt.failures, attempt.fault) = (attempt.failures + 1, Some(fault));
        attempt.was_answered = was_answered;
        if is_final {
            return Some(Error::new(ErrorKind::Remote, attempt.account()));
        }
        if is_closed || !attempt.route.is_local() {
            self.hasten(now);
        }
        self.verdict(now)
    }

    /// Starts the next route at once, and the rest in their turns.
    fn hasten(&mut self, now: Time) {
        let waiting =
            self.attempts.iter_mut().filter(|each| matches!(each.state, State::Waiting(_)));
        for (attempt, place) in waiting.zip(0..) {
            let turn = now + STAGGER * place;
            attempt.state = State::Waiting(Some(attempt.due().map_or(turn, |due| due.min(turn))));
        }
    }

    fn verdict(&self, now: Time) -> Option<Error> {
        let any = |test: fn(&Attempt) -> bool| self.attempts.iter().any(test);
        if any(|each| each.fault.is_none() || matches!(each.state, State::Greeting(_))) {
            return None;
        }
        // Where no route is known to work, a refusal is the best evidence that there will be.
        let has_hope = any(|each| each.state != State::Closed)
            && (!any(|each| each.state == State::Closed)
                || any(|each| {
                    each.state != State::Closed
                        && (each.is_sure || each.was_answered || each.failures < 2)
                }));
        let silence = now - self.since;
        if has_hope && self.patience.is_none_or(|patience| silence < patience) {
            return None;
        }
        let told =
            self.attempts.iter().filter(|each| !each.route.is_local() || self.attempts.len() == 1);
        let accounts = told.map(Attempt::account).collect::<Vec<_>>().join("; ");
        Some(Error::new(
            ErrorKind::Remote,
            match has_hope {
                true => format!(
                    "its host is cut off or down, and has not answered for {} s (FERRULE_PEER_TIMEOUT): {accounts}",
                    silence.as_secs()
                ),
                false => accounts,
            },
        ))
    }
}

impl Attempt {
    fn due(&self) -> Option<Time> {
        match self.state {
            State::Waiting(due) => due,
            State::Pausing(due) => Some(due),
            _ => None,
        }
    }

    fn socket(&self) -> Option<SocketId> {
        match self.state {
            State::Connecting(socket) | State::Greeting(socket) => Some(socket),
            _ => None,
        }
    }

    fn account(&self) -> String {
        let place = match self.route {
            Route::Tcp(address) => address.to_string(),
            Route::Abstract(_) | Route::Folder(_) => "its Unix socket".into(),
        };
        match &self.fault {
            Some(Fault::Refused | Fault::NoSocketFile) => {
                format!("its process has ended: nothing listens at {place}")
            }
            Some(Fault::Rejected(refusal)) => format!("at {place}, {refusal}"),
            Some(Fault::Broken(cause)) => format!("{place}: {cause}"),
            _ => format!("what listens at {place} hangs up"),
        }
    }
}
