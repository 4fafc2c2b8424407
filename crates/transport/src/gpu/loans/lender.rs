//! The buffers that a rank lends, and their rows.

use super::fence::Moment;
use super::{Loans, Memory, Note, Partner, ROWS, alert};
use crate::gpu::Piece;
use crate::gpu::lease::Lease;
use crate::process::{Descriptor, Generation, lock};
use crate::{Error, Result};
use ferrule_base::{ErrorKind, info, warn};
use ferrule_cuda::{Capture, Context, Export, Extent};
use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

/// As many as one letter carries descriptors.
const MOST_EXTENTS: usize = 64;
/// How many buffers that start below an address are tried for one that holds it.
const OVERLAPS: usize = 4;
/// A peer closes a legacy handle only once its kernels have ended, which may need our next call.
const LEASE_WAIT: Duration = Duration::from_secs(2);

/// A buffer's first address, and a number that is never used again.
type Key = (u64, u64);

struct Buffer {
    end: u64,
    /// Its registrations, and one more if it is from `ncclMemAlloc`.
    users: u32,
    state: State,
}

enum State {
    Unoffered,
    Lent(Loan),
    /// It cannot be shared, or its memory has gone.
    Private,
}

struct Loan {
    extents: Vec<Extent>,
    row: Row,
    lease: Option<Lease>,
}

struct Row {
    number: usize,
    /// Graphs whose tasks name the row hold clones.
    graphs: Arc<()>,
}

pub(super) struct Lender {
    table: Piece,
    columns: usize,
    buffers: BTreeMap<Key, Buffer>,
    /// The row of each loan, by the number in its key.
    rows: HashMap<u64, usize>,
    next_id: u64,
    /// Loans whose rows are zeroed, and that a running kernel may have read before.
    retired: Vec<(Moment, u64, Row)>,
    /// Those that no graph holds are free.
    spare: Vec<Row>,
    rows_made: usize,
    /// Whether a letter has gone out since the last sweep.
    has_written: bool,
}

impl Lender {
    pub(super) fn new(table: Piece, columns: usize) -> Self {
        let (buffers, rows, retired, spare) = Default::default();
        let (next_id, rows_made, has_written) = (0, 0, false);
        Self { table, columns, buffers, rows, next_id, retired, spare, rows_made, has_written }
    }

    fn words(&self, row: usize) -> &[AtomicU64] {
        let first = self.table.pointer().cast::<AtomicU64>();
        // SAFETY: the table has `ROWS` rows, whose words kernels read atomically.
        unsafe { std::slice::from_raw_parts(first.add(row * self.columns).as_ptr(), self.columns) }
    }

    fn add(&mut self, range: Range<u64>) -> Key {
        self.next_id += 1;
        let key = (range.start, self.next_id);
        self.buffers.insert(key, Buffer { end: range.end, users: 1, state: State::Unoffered });
        key
    }

    pub(super) fn allocated(&mut self, range: Range<u64>) {
        self.add(range);
    }

    pub(super) fn freed(&mut self, loans: &Loans, range: &Range<u64>) -> Vec<Lease> {
        let keys = self.buffers.range((range.start, 0)..(range.end, 0)).map(|(key, _)| *key);
        Vec::from_iter(keys).into_iter().filter_map(|key| self.remove(loans, key)).collect()
    }

    /// The buffer that holds `range`, offered if it was not yet. One that was freed with no word to
    /// us is withdrawn, since other memory may have its addresses by now.
    fn find(&mut self, loans: &Loans, range: &Range<u64>) -> Option<Key> {
        let mut below = self.buffers.range(..=(range.start, u64::MAX)).rev().take(OVERLAPS);
        let (&key, buffer) = below.find(|(_, buffer)| range.end <= buffer.end)?;
        let is_gone = |extent: &Extent| {
            extent.start < range.end
                && range.start < extent.end()
                && !extent.is_current(&loans.context)
        };
        match &buffer.state {
            State::Lent(loan) if loan.extents.iter().any(is_gone) => {
                self.remove(loans, key);
                return None;
            }
            State::Unoffered => self.offer(loans, key),
            _ => {}
        }
        Some(key)
    }

    pub(super) fn row(
        &mut self,
        loans: &Loans,
        range: Range<u64>,
        capture: Option<Capture>,
    ) -> Result<u64> {
        let state = self.find(loans, &range).map(|key| &self.buffers[&key].state);
        let Some(State::Lent(Loan { row, .. })) = state else { return Ok(0) };
        capture.map_or(Ok(()), |capture| capture.keep(&row.graphs))?;
        Ok(self.table.address() + (row.number * self.columns * size_of::<u64>()) as u64)
    }

    #[cold]
    fn offer(&mut self, loans: &Loans, key: Key) {
        let range = key.0..self.buffers[&key].end;
        let state = self.lend(loans, key.1, &range).map_or_else(
            |why| {
                let (start, bytes) = (range.start, range.end - range.start);
                info!(Reg, "peers will not read the {bytes} bytes at {start:#x} in place: {why}");
                State::Private
            },
            State::Lent,
        );
        self.buffers.entry(key).and_modify(|buffer| buffer.state = state);
    }

    fn lend(&mut self, loans: &Loans, id: u64, range: &Range<u64>) -> Result<Loan> {
        let extents = extents(&loans.context, range)?;
        let is_far = |partner: &Partner| extents[0].is_legacy && partner.context.is_none();
        let partners = || loans.partners.iter().filter(|each| loans.legacy || !is_far(each));
        if partners().next().is_none() {
            return Err(refusal(
                "other processes read memory from cudaMalloc only with NCCL_LEGACY_CUDA_REGISTER=1; \
                 ncclMemAlloc's needs no setting",
            ));
        }
        let lease = partners().any(is_far).then(Lease::new).transpose()?;
        let (mut lengths, mut files, mut handle) = (Vec::new(), Vec::new(), Vec::new());
        for extent in extents.iter().filter(|extent| !extent.is_legacy || lease.is_some()) {
            lengths.push(extent.bytes);
            match extent.export(&loans.context)? {
                Export::Descriptor(file) => files.push(Descriptor::adopt(file)),
                Export::Legacy(bytes) => handle = bytes.into(),
            }
        }
        let letter = |partner: &Partner| match (extents[0].is_legacy, &lease) {
            (false, _) => {
                let files = files.iter().map(Descriptor::duplicate).collect::<Result<_>>()?;
                Ok((Memory::Parts(lengths.clone()), files))
            }
            (true, Some(lease)) if is_far(partner) => {
                let memory = Memory::Legacy { handle: handle.clone(), bytes: extents[0].bytes };
                Ok((memory, vec![lease.grant()?]))
            }
            (true, _) => Ok((Memory::Here, Vec::new())),
        };
        let letters = partners().map(letter).collect::<Result<Vec<_>>>()?;

        let row = self.take_row()?;
        self.rows.insert(id, row.number);
        for (partner, (memory, descriptors)) in partners().zip(letters) {
            loans.send(partner, &Note::Offer { id, start: extents[0].start, memory }, descriptors);
        }
        self.has_written = true;
        alert();
        Ok(Loan { extents, row, lease })
    }

    fn take_row(&mut self) -> Result<Row> {
        if let Some(free) = self.spare.iter().position(|row| Arc::strong_count(&row.graphs) == 1) {
            return Ok(self.spare.swap_remove(free));
        }
        if self.rows_made == ROWS {
            return Err(refusal(format_args!("{ROWS} buffers are lent already")));
        }
        self.rows_made += 1;
        Ok(Row { number: self.rows_made - 1, graphs: Arc::default() })
    }

    pub(super) fn mapped(&mut self, loans: &Loans, id: u64, column: usize, shift: u64) {
        if let Some(&row) = self.rows.get(&id) {
            self.words(row)[column].store(shift.wrapping_add(1), Ordering::Release);
            let (rank, peer) = (loans.mailbox.rank(), loans.partners[column].rank);
            info!(Reg, "rank {peer} reads buffer {id} of rank {rank} in place");
        }
    }

    /// Kernels that start from now on lend it no more. Gives the lease that its memory must outlive.
    fn remove(&mut self, loans: &Loans, key: Key) -> Option<Lease> {
        let State::Lent(loan) = self.buffers.remove(&key)?.state else { return None };
        self.rows.remove(&key.1);
        self.words(loan.row.number).iter().for_each(|word| word.store(0, Ordering::SeqCst));
        self.retired.push((loans.fence.now(), key.1, loan.row));
        self.withdraw_retired(loans);
        alert();
        loan.lease
    }

    fn withdraw_retired(&mut self, loans: &Loans) {
        let is_over = |(moment, ..): &mut (Moment, u64, Row)| loans.fence.has_passed(*moment);
        for (_, id, row) in self.retired.extract_if(.., is_over) {
            let note = Note::Withdrawn { id };
            loans.partners.iter().for_each(|partner| loans.send(partner, &note, Vec::new()));
            self.spare.push(row);
            self.has_written = true;
        }
    }

    /// Says whether it has written to the partners lately.
    pub(super) fn sweep(&mut self, loans: &Loans) -> bool {
        self.withdraw_retired(loans);
        std::mem::take(&mut self.has_written)
    }

    pub(super) fn close(&mut self, loans: &Loans) {
        for key in Vec::from_iter(self.buffers.keys().copied()) {
            self.remove(loans, key);
        }
    }
}

fn refusal(why: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::System, why)
}

/// The allocation, or the run of mappings, that holds `range`.
fn extents(context: &Context, range: &Range<u64>) -> Result<Vec<Extent>> {
    let (mut extents, mut next) = (Vec::new(), range.start);
    while next < range.end {
        let extent = context.extent(next)?.ok_or_else(|| refusal("they are not on its GPU"))?;
        extents.push(extent);
        next = extent.end();
        if extents.len() > MOST_EXTENTS
            || (extents.len() > 1 && extent.is_legacy | extents[0].is_legacy)
        {
            return Err(refusal("they span too many allocations"));
        }
    }
    Ok(extents)
}

/// Waits for peers to close the legacy handles of memory that its user may be about to free.
pub(super) fn await_leases(leases: impl IntoIterator<Item = Lease>) {
    let deadline = Instant::now() + LEASE_WAIT;
    if !leases.into_iter().all(|mut lease| lease.has_ended(deadline)) {
        warn!(
            "a peer still has a deregistered buffer open, behind a kernel that is running; CUDA does \
             not define what freeing it now does. NCCL_LEGACY_CUDA_REGISTER=0 avoids this"
        );
    }
}

/// A buffer that a user has registered. Dropping this ends the registration.
pub struct Registration {
    loans: Weak<Loans>,
    key: Key,
    generation: Generation,
}

impl Registration {
    pub(super) fn new(loans: &Arc<Loans>, range: Range<u64>) -> Self {
        let mut lender = lock(&loans.lender);
        let known = lender.find(loans, &range);
        let key = match known.filter(|key| matches!(lender.buffers[key].state, State::Lent(_))) {
            Some(key) => *lender.buffers.entry(key).and_modify(|buffer| buffer.users += 1).key(),
            None => {
                let key = lender.add(range);
                lender.offer(loans, key);
                key
            }
        };
        Self { loans: Arc::downgrade(loans), key, generation: Generation::current() }
    }

    /// How many peers on other GPUs or in other processes have mapped the buffer so far.
    pub fn readers(&self) -> usize {
        let Some(loans) = self.loans.upgrade() else { return 0 };
        let lender = lock(&loans.lender);
        let words = lender.rows.get(&self.key.1).map_or(&[][..], |row| lender.words(*row));
        words.iter().filter(|word| word.load(Ordering::Relaxed) != 0).count()
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        if self.generation.is_inherited() {
            return;
        }
        let Some(loans) = self.loans.upgrade() else { return };
        let mut lender = lock(&loans.lender);
        let Some(buffer) = lender.buffers.get_mut(&self.key) else { return };
        buffer.users -= 1;
        let lease = (buffer.users == 0).then(|| lender.remove(&loans, self.key)).flatten();
        drop(lender);
        await_leases(lease);
    }
}
