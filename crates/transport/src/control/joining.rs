//! A rank on its way into a communicator.

use super::beacon::{Beacon, Rendezvous, Search};
use super::id::{Root, Secret, UniqueId};
use super::mailbox::{Mailbox, Seat};
use super::meeting::{Arrival, Invitation, roster};
use super::os::Node;
use super::plane::Command;
use super::wire::{DESK, Frame, Member, Message};
use crate::process::{lock, random};
use crate::{Error, Result};
use ferrule_base::settings::Settings;
use ferrule_base::{ErrorKind, Rank};
use std::sync::{Arc, Mutex, OnceLock};

/// Where a communicator's ranks meet.
#[derive(Clone)]
pub struct Venue(Secret, Place);

#[derive(Clone)]
enum Place {
    /// With a number that is unique to the meeting.
    Known(Invitation, u64),
    RankZero(Option<Rendezvous>),
}

impl Venue {
    /// At rank 0, which the others find through `rendezvous`. All need the same `FERRULE_SECRET`.
    pub fn at_rank_zero(rendezvous: Rendezvous, settings: &Settings) -> Self {
        Self(Rendezvous::secret(settings), Place::RankZero(Some(rendezvous)))
    }

    pub(super) fn known(secret: Secret, invitation: Invitation, number: u64) -> Self {
        Self(secret, Place::Known(invitation, number))
    }
}

impl From<&UniqueId> for Venue {
    fn from(id: &UniqueId) -> Self {
        match id.unpack() {
            (secret, Root::Maker(root)) => {
                Self::known(secret, Invitation::Desk(root.into()), id.number())
            }
            (secret, Root::RankZero(rendezvous)) => Self(secret, Place::RankZero(rendezvous)),
        }
    }
}

impl UniqueId {
    /// A new id, whose ranks will meet at this process.
    pub fn new(settings: &Settings) -> Result<Self> {
        let (node, secret) = (Node::get(settings)?, Secret(random()?));
        node.submit(secret.job(), Command::OpenDesk(secret));
        Ok(Self::at(secret, &node.endpoint))
    }

    /// The id that `NCCL_COMM_ID` stands for, if it is set. It is the same in every process, and
    /// makes any number of communicators, one after the other.
    pub fn from_settings(settings: &Settings) -> Option<Self> {
        let (secret, rendezvous) =
            (Rendezvous::secret(settings), Rendezvous::from_settings(settings)?);
        [Some(rendezvous), None]
            .into_iter()
            .find_map(|place| Self::pack(secret, &Root::RankZero(place)))
    }

    /// Frees what this process holds for an id that it made, and fails any rank that waits there.
    pub fn withdraw(&self, why: impl std::fmt::Display) {
        if let Some(node) = Node::running() {
            let why =
                Error::new(ErrorKind::Remote, format_args!("the unique id was given up: {why}"));
            node.submit(self.unpack().0.job(), Command::CloseDesk(why));
        }
    }
}

/// A rank that waits for the others to come.
pub struct Joining {
    node: &'static Node,
    rank: Rank,
    size: u32,
    /// This rank, but for its mailbox.
    member: Member,
    way: Mutex<Way>,
    attendance: OnceLock<Attendance>,
}

/// What is left to do about a [`Rendezvous`].
enum Way {
    Nothing,
    Announce(Beacon),
    Find(Search),
}

struct Attendance {
    seat: Arc<Seat>,
    invitation: Invitation,
    number: u64,
}

impl Joining {
    /// Joins as `rank` of `size`, bringing a `card` for all the others to read.
    pub fn new(
        venue: Venue,
        rank: Rank,
        size: u32,
        card: Vec<u8>,
        settings: &Settings,
    ) -> Result<Self> {
        let node = Node::get(settings)?;
        let (member, way) = (node.member(settings, card), Mutex::new(Way::Nothing));
        let joining = Self { node, rank, size, member, way, attendance: OnceLock::new() };
        let (secret, rendezvous) = match venue {
            Venue(secret, Place::Known(invitation, number)) => {
                joining.attend(secret, invitation, number);
                return Ok(joining);
            }
            Venue(secret, Place::RankZero(rendezvous)) => (secret, rendezvous),
        };
        let rendezvous =
            rendezvous.or_else(|| Rendezvous::from_settings(settings)).ok_or_else(|| {
                Error::new(
                    ErrorKind::InvalidUsage,
                    "the unique id stands for NCCL_COMM_ID, which is not set here",
                )
            })?;
        *lock(&joining.way) = if rank == Rank(0) {
            let (beacon, id) = Beacon::new(rendezvous, secret, &node.endpoint, settings)?;
            node.submit(id.unpack().0.job(), Command::OpenDesk(id.unpack().0));
            joining.attend_at(&id);
            Way::Announce(beacon)
        } else {
            Way::Find(Search::start(rendezvous, secret)?)
        };
        Ok(joining)
    }

    fn attend_at(&self, id: &UniqueId) {
        if let Venue(secret, Place::Known(invitation, number)) = id.into() {
            self.attend(secret, invitation, number);
        }
    }

    fn attend(&self, secret: Secret, invitation: Invitation, number: u64) {
        let mailbox = match &invitation {
            Invitation::Desk(_) => self.node.new_mailbox(),
            Invitation::Reunion { me, .. } => me.mailbox,
        };
        let (Rank(rank), member) = (self.rank, Member { mailbox, ..self.member.clone() });
        let arrival = Arrival { invitation: invitation.clone(), rank, size: self.size, member };
        let seat = Seat::open(self.node, secret, mailbox, Some(arrival));
        self.attendance.get_or_init(|| Attendance { seat, invitation, number });
    }

    /// All who came, in the order of the ranks that they gave. It is handed out once.
    pub fn poll(&self) -> Result<Option<Vec<Member>>> {
        Ok(self.poll_for(|_| true)?.map(|all| all.into_iter().map(|(_, member)| member).collect()))
    }

    /// As [`Self::poll`], but only those whose card `is_wanted`, each with the rank that it gave.
    pub fn poll_for(
        &self,
        is_wanted: impl Fn(&[u8]) -> bool,
    ) -> Result<Option<Vec<(Rank, Member)>>> {
        let mut way = lock(&self.way);
        if let Way::Find(search) = &*way {
            let Some(id) = search.poll()? else { return Ok(None) };
            self.attend_at(&id);
            *way = Way::Nothing;
        }
        let inbox = &self.attendance().seat.inbox;
        if let Way::Announce(beacon) = &mut *way {
            beacon.poll(|| inbox.lock().roster.is_none())?;
        }
        let mut contents = inbox.lock();
        let is_excused = contents.is_excused;
        let Some(outcome) = contents.roster.take_if(|_| is_excused) else {
            return self.node.shortage().map_or(Ok(None), Err);
        };
        drop(contents);
        *way = Way::Nothing;
        roster::read(&outcome?, self.size, is_wanted).map(Some)
    }

    /// Sleeps until there is a roster, but no longer than `limit`, and not if polling has work to do.
    pub fn pause(&self, limit: std::time::Duration) {
        if matches!(*lock(&self.way), Way::Nothing) {
            self.attendance().seat.inbox.wait_to_be_excused(limit);
        }
    }

    /// Whom the meeting waits for, in words.
    pub fn absent(&self) -> String {
        if let Way::Find(search) = &*lock(&self.way) {
            return search.awaited();
        }
        let Attendance { seat, invitation, .. } = self.attendance();
        match (&seat.inbox.lock().absent, invitation) {
            (Some(roll), _) if !roll.is_empty() => format!("{roll} to join"),
            (None, Invitation::Desk(root)) => format!("the root at {root}, which does not answer"),
            _ => "the roster: all ranks have joined, so one may be frozen".into(),
        }
    }

    /// Has the root of a unique id fail its meeting, unless that is over.
    pub fn cancel(&self, why: Error) {
        if let Some(Attendance { seat, invitation: Invitation::Desk(root), .. }) =
            self.attendance.get()
        {
            seat.submit(Command::Post(
                root.clone(),
                Frame::new(seat.number, DESK, Message::Over(why)),
            ));
        }
    }

    /// A number that all who came share, and no other meeting has. It is known with the roster.
    pub fn number(&self) -> u64 {
        self.attendance().number
    }

    /// The mailbox of `rank` among `members`, who are some or all of those who came.
    pub fn mailbox(&self, rank: Rank, members: Vec<Member>) -> Mailbox {
        Mailbox::new(self.attendance().seat.clone(), rank, members.into())
    }

    fn attendance(&self) -> &Attendance {
        self.attendance.get().expect("rank 0 has been found")
    }
}

impl Drop for Joining {
    fn drop(&mut self) {
        let Some(Attendance { seat, .. }) = self.attendance.get() else { return };
        // A rank that walks out says so before its process can exit, which would say less.
        if self.node.is_ours() && !seat.inbox.lock().is_excused {
            seat.close();
            seat.flush();
        }
    }
}
