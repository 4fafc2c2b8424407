//! Letting peers read a user's buffers in place.
//!
//! Mapping may wait for running kernels, which may be waiting for this very rank, so nobody waits
//! for it. A rank offers a buffer by letter; a thread in each peer maps it and answers with the
//! address; and the answer goes into the buffer's *row*, a word for each peer in pinned memory. A
//! kernel reads the row when its task begins, and sends through the FIFO to peers whose word is 0.
//! So either side may register alone, and a graph may outlive a registration.

mod borrower;
mod fence;
mod lender;

pub use fence::Fence;
pub use lender::Registration;

use super::Piece;
use crate::process::{self, PerProcess, lock};
use crate::{Letter, Mailbox, Result, Tag};
use borrower::Borrower;
use ferrule_base::{Rank, info};
use ferrule_cuda::{Capture, Context};
use lender::Lender;
use serde::{Deserialize, Serialize};
use std::ops::Range;
use std::sync::{Arc, Mutex, Weak};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

const TAG: Tag = Tag::Gpu(2);
/// How many buffers one rank can lend at a time.
const ROWS: usize = 4096;
/// Ranks tend to register together, so after any news the thread looks often for a while.
const ALERT: Duration = Duration::from_millis(100);
const ALERT_TICK: Duration = Duration::from_micros(500);
const IDLE_TICK: Duration = Duration::from_millis(50);

static BANK: PerProcess<Mutex<Bank>> = PerProcess::new();

#[derive(Default)]
struct Bank {
    ranks: Vec<Weak<Loans>>,
    /// From `ncclMemAlloc`. Every rank of that context lends these once a call names them.
    allocations: Vec<(Context, Range<u64>)>,
    /// It runs while there are ranks.
    thread: Option<Thread>,
}

#[derive(Serialize, Deserialize)]
enum Note {
    Offer {
        id: u64,
        start: u64,
        memory: Memory,
    },
    /// Adding `shift` to the lender's address gives the borrower's.
    Mapped {
        id: u64,
        shift: u64,
    },
    Withdrawn {
        id: u64,
    },
}

#[derive(Serialize, Deserialize)]
enum Memory {
    /// Behind the letter's descriptors, with these lengths.
    Parts(Vec<usize>),
    /// From `cuMemAlloc`, in the borrower's own process.
    Here,
    /// From `cuMemAlloc`, behind this handle. The letter's descriptor is its lease.
    Legacy { handle: Vec<u8>, bytes: usize },
}

/// A peer whose GPU can read ours, and ours its.
#[derive(Clone, Copy)]
pub(super) struct Partner {
    pub rank: Rank,
    /// Its context, if it is in this process.
    pub context: Option<Context>,
}

/// What one rank lends and borrows.
pub struct Loans {
    context: Context,
    mailbox: Mailbox,
    /// In the order of a row's words.
    partners: Vec<Partner>,
    /// `NCCL_LEGACY_CUDA_REGISTER`.
    legacy: bool,
    fence: Fence,
    /// Never held during a call that may wait for kernels.
    lender: Mutex<Lender>,
    /// Only the thread takes this.
    borrower: Mutex<Borrower>,
}

impl Loans {
    /// The pinned memory that a rank with this many partners needs.
    pub(super) fn table_bytes(partners: usize) -> usize {
        ROWS * partners * size_of::<u64>()
    }

    pub(super) fn start(
        context: &Context,
        mailbox: &Mailbox,
        partners: Vec<Partner>,
        table: Piece,
        legacy: bool,
        fence: Fence,
    ) -> Result<Arc<Self>> {
        let mut lender = Lender::new(table, partners.len());
        let mut bank = lock(BANK.get());
        let ours = bank.allocations.iter().filter(|(owner, _)| owner == context);
        ours.for_each(|(_, range)| lender.allocated(range.clone()));
        if bank.thread.is_none() {
            bank.thread = Some(process::spawn("ferrule-map", serve)?.thread().clone());
        }
        let (context, mailbox, lender) = (*context, mailbox.clone(), lender.into());
        let borrower = Mutex::default();
        let loans = Arc::new(Self { context, mailbox, partners, legacy, fence, lender, borrower });
        bank.ranks.push(Arc::downgrade(&loans));
        Ok(loans)
    }

    /// Has every rank of `context`, now and later, lend `range` once a call names it.
    pub fn note_allocation(context: &Context, range: Range<u64>) {
        let ranks = {
            let mut bank = lock(BANK.get());
            bank.allocations.push((*context, range.clone()));
            bank.living()
        };
        for rank in ranks.iter().filter(|rank| rank.context == *context) {
            lock(&rank.lender).allocated(range.clone());
        }
    }

    /// Ends every loan of `range`, which is about to be freed.
    pub fn forget_allocation(range: Range<u64>) {
        let ranks = {
            let mut bank = lock(BANK.get());
            bank.allocations.retain(|(_, known)| *known != range);
            bank.living()
        };
        for rank in ranks {
            let leases = lock(&rank.lender).freed(&rank, &range);
            lender::await_leases(leases);
        }
    }

    /// Offers `range` to the partners. Memory that cannot be shared goes through the FIFOs as before.
    pub fn register(self: &Arc<Self>, range: Range<u64>) -> Registration {
        Registration::new(self, range)
    }

    /// For a call's buffer, the address of its row, or 0. A graph keeps the row for its own life.
    #[inline]
    pub fn row(&self, range: Range<u64>, capture: Option<Capture>) -> Result<u64> {
        lock(&self.lender).row(self, range, capture)
    }

    /// What launches must keep up to date.
    pub fn fence(&self) -> &Fence {
        &self.fence
    }

    /// Takes back all that is lent, for a rank whose kernels have ended.
    pub(super) fn close(&self) {
        lock(&self.lender).close(self);
    }

    fn send(&self, partner: &Partner, note: &Note, descriptors: Vec<process::Descriptor>) {
        let letter = (self.mailbox.rank().0, note);
        self.mailbox.send_value(partner.rank, TAG, &letter, descriptors);
    }

    /// Answers letters and ends what has been retired. Says whether more may follow soon.
    fn serve(&self) -> bool {
        let mut is_busy = false;
        while let Some(letter) = self.mailbox.try_receive_any(TAG) {
            is_busy = true;
            if let Err(why) = self.answer(letter) {
                info!(Reg, "a peer's buffer cannot be read in place: {why}");
            }
        }
        lock(&self.borrower).sweep(&self.fence);
        lock(&self.lender).sweep(self) || is_busy
    }

    fn answer(&self, letter: Letter) -> Result<()> {
        let (from, note): (u32, Note) = letter.value()?;
        let column = self.partners.iter().position(|partner| partner.rank == Rank(from));
        let Some((column, partner)) = column.map(|at| (at, &self.partners[at])) else {
            return Ok(());
        };
        match note {
            Note::Offer { id, start, memory } => {
                let mut borrower = lock(&self.borrower);
                let mapped =
                    borrower.map(&self.context, partner, id, memory, letter.descriptors)?;
                let shift = mapped.map_or(0, |address| address.wrapping_sub(start));
                self.send(partner, &Note::Mapped { id, shift }, Vec::new());
            }
            Note::Mapped { id, shift } => lock(&self.lender).mapped(self, id, column, shift),
            Note::Withdrawn { id } => lock(&self.borrower).retire(partner.rank, id, &self.fence),
        }
        Ok(())
    }
}

impl Bank {
    /// To be dropped once the bank is unlocked, since the last holder of a rank unmaps its loans.
    fn living(&mut self) -> Vec<Arc<Loans>> {
        self.ranks.retain(|rank| rank.strong_count() > 0);
        self.ranks.iter().filter_map(Weak::upgrade).collect()
    }
}

fn alert() {
    lock(BANK.get()).thread.iter().for_each(Thread::unpark);
}

fn serve() {
    let mut news = Instant::now() - ALERT;
    loop {
        let mut bank = lock(BANK.get());
        let ranks = bank.living();
        if ranks.is_empty() {
            return bank.thread = None;
        }
        drop(bank);
        for rank in ranks {
            if rank.serve() {
                news = Instant::now();
            }
        }
        thread::park_timeout(if news.elapsed() < ALERT { ALERT_TICK } else { IDLE_TICK });
    }
}
