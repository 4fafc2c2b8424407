//! A network link's two halves, and keeping a connection under each.
//!
//! The first connections and all later ones are made alike, by letters over the control plane:
//!
//! ```text
//! Broken ->            one end has a fault; it closes nothing yet, since a peer that has finished
//!                      and left looks the same, and its last slices may still be unread
//!        <- Hello      the other closes both halves, listens, and says how far it has received
//! Hello  ->            so does the first; each connects, and sends again what the other lacks
//! ```

use super::frame::Mark;
use super::incoming::Incoming;
use super::net_error;
use super::outgoing::Outgoing;
use super::retry::{Attempt, Outage};
use super::silence::Silence;
use crate::process::{PerProcess, lock};
use crate::{Error, Mailbox, Result, Tag};
use ferrule_base::{Channel, ErrorKind, Rank, info, warn};
use ferrule_net::{Connector, Handle, Listener, Net, Receiver, Sender};
use serde::{Deserialize, Serialize};
use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

/// A NIC takes many links with it. Only the first in this time gets a warning.
const WARNING_INTERVAL: Duration = Duration::from_secs(60);
/// When each device, by name, was last warned of.
static WARNED: PerProcess<Mutex<HashMap<String, Instant>>> = PerProcess::new();

/// Where a link leads, and how.
pub(crate) struct Route {
    pub mailbox: Mailbox,
    pub net: &'static dyn Net,
    pub peer: Rank,
    pub channel: Channel,
    /// The device to use while it works.
    pub device: usize,
    /// How long a path may be silent.
    pub timeout: Duration,
    /// How the log names the link.
    pub label: String,
}

#[derive(Serialize, Deserialize)]
enum Word {
    /// Asks for this attempt to be made, and says why.
    Broken(Attempt, String),
    Hello {
        attempt: Attempt,
        handle: Vec<u8>,
        received: Mark,
        released: u64,
    },
    /// The sender's progress, and in the answer the receiver's. See [`Silence`].
    Ask(Attempt, u64),
    Answer(Attempt, u64),
    GivenUp(Error),
}

enum Stage {
    /// Both halves have a connection, though either may have a fault.
    Up,
    /// The same, and the peer has been asked for a new attempt.
    Reported,
    /// The attempt starts at this time, or when the peer starts it.
    Pausing(Instant),
    Listening(Box<dyn Listener>),
    Meeting(Meeting),
}

struct Meeting {
    listener: Box<dyn Listener>,
    connector: Box<dyn Connector>,
    sender: Option<Box<dyn Sender>>,
    receiver: Option<Box<dyn Receiver>>,
    deadline: Instant,
}

pub(super) struct Session {
    pub(super) outgoing: Outgoing,
    pub(super) incoming: Incoming,
    /// Why there will be no new connection. It is an error only to what cannot do without one.
    pub(super) lost: Option<Error>,
    route: Route,
    stage: Stage,
    attempt: Attempt,
    outage: Outage,
    /// The progress of both directions when `outage` began. `None` until the link has worked.
    stuck_at: Option<(u64, Mark)>,
    /// How far the peer had received when it last said hello.
    confirmed: Mark,
    /// The device on which the present trouble began, and its cause.
    trouble: Option<(usize, String)>,
    silence: Silence,
    /// The progress that the peer says it has sent.
    expected: u64,
}

impl Session {
    pub(super) fn new(route: Route, slot_bytes: usize, now: Instant) -> Self {
        let mut outage = Outage::new(route.net.devices().len(), route.timeout, now);
        Self {
            outgoing: Outgoing::new(slot_bytes),
            incoming: Incoming::new(slot_bytes),
            lost: None,
            stage: Stage::Pausing(now + outage.begin_attempt()),
            attempt: Attempt::default(),
            outage,
            stuck_at: None,
            confirmed: Mark::default(),
            trouble: None,
            silence: Silence::new(route.timeout, now),
            expected: 0,
            route,
        }
    }

    #[inline]
    pub(super) fn is_healthy(&self) -> bool {
        matches!(self.stage, Stage::Up)
            && self.outgoing.fault.is_none()
            && self.incoming.fault.is_none()
    }

    /// Does what the link's user may not be there to do. Says whether there is more of that.
    pub(super) fn look_after(&mut self, now: Instant) -> bool {
        self.outgoing.pump();
        self.catch_up();
        self.mend(now);
        let sent = self.outgoing.progress();
        if self.lost.is_none() && self.is_healthy() && self.silence.should_ask(sent, now) {
            self.tell(&Word::Ask(self.attempt, sent));
        }
        self.lost.is_none()
            && match self.stage {
                Stage::Up => !self.outgoing.is_idle() || self.incoming.progress() < self.expected,
                Stage::Meeting(_) => true,
                _ => false,
            }
    }

    fn catch_up(&mut self) {
        while self.incoming.progress() < self.expected && self.incoming.poll(self.outgoing.sent()) {
        }
    }

    /// Reads the peer's letters, and takes the next step towards working connections.
    #[cold]
    pub(super) fn mend(&mut self, now: Instant) {
        if self.lost.is_none() {
            self.lost = self.step(now).and_then(|()| self.read_letters(now)).err();
        } else if let Stage::Meeting(_) = self.stage {
            // A peer may have connected, sent all that it had and left, all before we looked.
            let _ = self.step(now);
        }
    }

    fn read_letters(&mut self, now: Instant) -> Result<()> {
        let Route { peer, channel, .. } = self.route;
        while let Some(letter) = self.route.mailbox.try_receive(peer, Tag::Link(channel.0))? {
            match letter.value()? {
                Word::Broken(attempt, why) if attempt > self.attempt => {
                    self.note_trouble(format!("{why}, says the peer"), now);
                    self.start(attempt, now);
                }
                Word::Hello { attempt, handle, received, released } if attempt >= self.attempt => {
                    if attempt > self.attempt {
                        self.note_trouble("the peer could not go on".into(), now);
                        self.start(attempt, now);
                    }
                    self.confirmed = received;
                    self.outgoing.rewind(received);
                    self.incoming.hear(released);
                    self.meet(&handle, now).or_else(|error| self.refuse(error, now))?;
                }
                Word::Ask(attempt, sent) if attempt == self.attempt => {
                    self.expected = sent;
                    self.catch_up();
                    self.tell(&Word::Answer(attempt, self.incoming.progress()));
                }
                Word::Answer(attempt, received) if attempt == self.attempt => {
                    let is_dead = self.silence.hear(received, now);
                    if is_dead && self.is_healthy() {
                        let seconds = self.route.timeout.as_secs_f32();
                        self.report(format!("nothing got through for {seconds} s"), true, now)?;
                    }
                }
                Word::GivenUp(why) => {
                    self.close();
                    return Err(why);
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn step(&mut self, now: Instant) -> Result<()> {
        match &mut self.stage {
            Stage::Up => match self.outgoing.fault.as_ref().or(self.incoming.fault.as_ref()) {
                Some(fault) if is_final(fault) => Err(self.give_up(net_error(fault.clone()))),
                Some(fault) => self.report(fault.to_string(), false, now),
                None => Ok(()),
            },
            Stage::Pausing(until) if now >= *until => match self.listen() {
                Ok(listener) => {
                    self.stage = Stage::Listening(listener);
                    Ok(())
                }
                Err(error) => self.refuse(error, now),
            },
            Stage::Meeting(meeting) => match meeting.poll() {
                Ok(Some((sender, receiver))) => {
                    self.resume(sender, receiver, now);
                    Ok(())
                }
                Ok(None) if now < meeting.deadline => Ok(()),
                Ok(None) => self.fail(Error::new(ErrorKind::System, "connecting timed out"), now),
                Err(error) => self.refuse(error, now),
            },
            _ => Ok(()),
        }
    }

    /// Asks the peer to replace connections that have worked.
    fn report(&mut self, why: String, is_silent: bool, now: Instant) -> Result<()> {
        self.note_trouble(why.clone(), now);
        if self.outage.is_hopeless(true, now) {
            return Err(self.give_up(self.no_way(Error::new(ErrorKind::System, why))));
        }
        let moves = is_silent || self.outage.has_relapsed();
        let next = if moves { self.attempt.elsewhere() } else { self.attempt.again() };
        self.tell(&Word::Broken(next, why));
        self.stage = Stage::Reported;
        Ok(())
    }

    fn note_trouble(&mut self, why: String, now: Instant) {
        let progress = (self.incoming.progress(), self.confirmed);
        if self.stuck_at.is_some_and(|before| before != progress) {
            self.outage = Outage::new(self.route.net.devices().len(), self.route.timeout, now);
            self.stuck_at = Some(progress);
        }
        let device = self.device();
        self.trouble.get_or_insert((device, why));
    }

    fn start(&mut self, attempt: Attempt, now: Instant) {
        self.close();
        (self.attempt, self.stage) = (attempt, Stage::Pausing(now + self.outage.begin_attempt()));
    }

    fn listen(&self) -> ferrule_net::Result<Box<dyn Listener>> {
        let (handle, listener) = self.route.net.listen(self.device())?;
        let (received, released) = (self.incoming.mark(), self.incoming.released());
        let (attempt, handle) = (self.attempt, handle.0.into());
        self.tell(&Word::Hello { attempt, handle, received, released });
        Ok(listener)
    }

    fn meet(&mut self, handle: &[u8], now: Instant) -> ferrule_net::Result<()> {
        let listener = match std::mem::replace(&mut self.stage, Stage::Pausing(now)) {
            Stage::Listening(listener) => listener,
            _ => self.listen()?,
        };
        let handle = handle.try_into().map_or_else(|_| Handle::default(), Handle);
        let connector = self.route.net.connect(self.device(), &handle)?;
        let deadline = now + self.outage.patience();
        self.stage =
            Stage::Meeting(Meeting { listener, connector, sender: None, receiver: None, deadline });
        Ok(())
    }

    fn resume(&mut self, sender: Box<dyn Sender>, receiver: Box<dyn Receiver>, now: Instant) {
        let (index, net) = (self.device(), self.route.net);
        let (Route { mailbox, peer, label, .. }, device) = (&self.route, &net.devices()[index]);
        info!(Init, "{label} via NET/{}/{index}", net.name());
        if let Some((failed, why)) = self.trouble.take() {
            let (rank, failed) = (mailbox.rank(), &net.devices()[failed].name);
            let news = format!(
                "the connection from rank {rank} to {} failed on {failed} ({why}); resumed on {}",
                mailbox.describe(*peer),
                device.name
            );
            if rank < *peer && is_first_warning(failed, now) {
                warn!("{news}");
            } else {
                info!(Net, "{news}");
            }
        }
        match self.stuck_at {
            Some(_) => self.outage.count_connection(),
            None => self.stuck_at = Some((u64::MAX, Mark::default())),
        }
        (self.stage, self.silence) = (Stage::Up, Silence::new(self.route.timeout, now));
        self.incoming.connect(receiver, device);
        self.outgoing.connect(sender, device);
    }

    fn refuse(&mut self, error: ferrule_net::Error, now: Instant) -> Result<()> {
        if is_final(&error) {
            return Err(self.give_up(net_error(error)));
        }
        self.outage.count_refusal();
        self.fail(net_error(error), now)
    }

    /// The present attempt has come to nothing.
    fn fail(&mut self, error: Error, now: Instant) -> Result<()> {
        self.note_trouble(error.to_string(), now);
        if self.outage.is_hopeless(self.has_worked(), now) {
            return Err(self.give_up(self.no_way(error)));
        }
        self.start(self.attempt.elsewhere(), now);
        self.tell(&Word::Broken(self.attempt, error.to_string()));
        Ok(())
    }

    fn no_way(&self, last: Error) -> Error {
        let (net, name) = (self.route.net, |device: usize| &self.route.net.devices()[device].name);
        let first = self.trouble.as_ref().filter(|(_, why)| *why != last.to_string());
        let first = first.map(|(device, why)| format!("on {}: {why}; then ", name(*device)));
        let (first, device) = (first.unwrap_or_default(), name(self.device()));
        last.context(format_args!("no device of {} gets through: {first}on {device}", net.name()))
    }

    fn give_up(&mut self, why: Error) -> Error {
        self.close();
        let theirs = why.context(self.route.mailbox.describe(self.route.mailbox.rank()));
        // What went wrong on this rank's own machine is a remote error to the peer.
        self.tell(&Word::GivenUp(Error::new(ErrorKind::Remote, theirs)));
        why
    }

    fn close(&mut self) {
        self.stage = Stage::Reported;
        self.outgoing.disconnect();
        self.incoming.disconnect();
    }

    pub(super) fn has_worked(&self) -> bool {
        self.stuck_at.is_some()
    }

    /// Whether slices may still arrive, although there will be no new connection.
    pub(super) fn may_receive(&self) -> bool {
        self.incoming.is_working() || matches!(self.stage, Stage::Meeting(_))
    }

    fn device(&self) -> usize {
        self.attempt.device(self.route.device, self.route.net.devices())
    }

    fn tell(&self, word: &Word) {
        let Route { mailbox, peer, channel, .. } = &self.route;
        mailbox.send_value(*peer, Tag::Link(channel.0), word, Vec::new());
    }
}

type Ends = (Box<dyn Sender>, Box<dyn Receiver>);

impl Meeting {
    fn poll(&mut self) -> ferrule_net::Result<Option<Ends>> {
        if self.sender.is_none() {
            self.sender = self.connector.poll()?;
        }
        if self.receiver.is_none() {
            self.receiver = self.listener.accept()?;
        }
        let is_complete = self.sender.is_some() && self.receiver.is_some();
        Ok(is_complete.then(|| self.sender.take().zip(self.receiver.take())).flatten())
    }
}

/// Whether another connection would fare no better.
fn is_final(error: &ferrule_net::Error) -> bool {
    use ferrule_net::ErrorKind::{InvalidArgument, InvalidUsage, Truncated};
    matches!(error.kind(), InvalidArgument | InvalidUsage | Truncated)
}

pub(crate) fn is_first_warning(device: &str, now: Instant) -> bool {
    let mut warned = lock(WARNED.get());
    let is_first = warned.get(device).is_none_or(|&last| now - last >= WARNING_INTERVAL);
    if is_first {
        warned.insert(device.into(), now);
    }
    is_first
}
