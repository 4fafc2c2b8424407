//! `ncclComm_t`: an index into a table and a generation, never an address. A destroyed or made-up
//! handle is therefore an error, and a call pins its entry so that abort is safe meanwhile.

use crate::boundary::bad_argument;
use ferrule::raw::Handle;
use ferrule::{Error, ErrorKind, Result};
use ferrule_transport::Latch;
use ferrule_transport::process::{PerProcess, lock};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, OnceLock, PoisonError, RwLock};

const PAGE: usize = 256;
const CAPACITY: usize = PAGE * PAGE;

static TABLE: PerProcess<Table> = PerProcess::new();
/// Not reset at fork, so that a child can tell its parent's handles from its own.
static NEXT_GENERATION: AtomicUsize = AtomicUsize::new(1);

/// `ncclComm_t`.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub(crate) struct Comm(usize);

/// A cache line of its own, since threads that drive different ranks each write to theirs.
#[derive(Default)]
#[repr(align(128))]
struct Entry {
    /// A call pins this copy, which costs least, unless another call has.
    lone: Latch<Occupant>,
    shared: RwLock<Occupant>,
}

type Occupant = Option<(Comm, Handle)>;

struct Table {
    pages: [OnceLock<Box<[Entry]>>; CAPACITY / PAGE],
    /// The entries that were freed, and the number that have ever been used.
    free: Mutex<(Vec<usize>, usize)>,
    first_generation: usize,
}

impl Default for Table {
    fn default() -> Self {
        let first_generation = NEXT_GENERATION.load(Ordering::Relaxed);
        Self { pages: [const { OnceLock::new() }; _], free: Mutex::default(), first_generation }
    }
}

impl Comm {
    pub(crate) const NULL: Self = Self(0);

    pub(crate) fn new(handle: Handle) -> Result<Self> {
        let table = TABLE.get();
        let (free, used) = &mut *lock(&table.free);
        let index = free.pop().unwrap_or(*used);
        if index == CAPACITY {
            return Err(Error::new(
                ErrorKind::System,
                format_args!("this process has {CAPACITY} communicators already"),
            ));
        }
        *used = (*used).max(index + 1);
        let comm = Self(NEXT_GENERATION.fetch_add(1, Ordering::Relaxed) * CAPACITY + index);
        let page =
            table.pages[index / PAGE].get_or_init(|| (0..PAGE).map(|_| Entry::default()).collect());
        let Entry { lone, shared } = &page[index % PAGE];
        *lone.lock() = Some((comm, handle.clone()));
        *shared.write().unwrap_or_else(PoisonError::into_inner) = Some((comm, handle));
        Ok(comm)
    }

    #[inline]
    fn entry(self) -> Option<&'static Entry> {
        Some(&TABLE.get().pages[self.0 % CAPACITY / PAGE].get()?[self.0 % PAGE])
    }

    /// Runs `call` on the communicator, which stays in the table until it returns.
    #[inline(always)]
    pub(crate) fn with<T>(self, call: impl FnOnce(&Handle) -> Result<T>) -> Result<T> {
        let Some(entry) = self.entry() else { return Err(self.unknown()) };
        let (lone, shared);
        let occupant = if let Some(pin) = entry.lone.try_lock() {
            lone = pin;
            &*lone
        } else {
            shared = entry.shared.read().unwrap_or_else(PoisonError::into_inner);
            &*shared
        };
        match occupant {
            Some((comm, handle)) if *comm == self => call(handle),
            _ => Err(self.unknown()),
        }
    }

    /// Has `end` stop the communicator, then frees its entry. A forked child's exit handlers may
    /// well end its parent's communicators, which is harmless and does nothing.
    pub(crate) fn close(self, end: fn(&Handle)) -> Result<()> {
        if self == Self::NULL || self.is_inherited() {
            return Ok(());
        }
        // Calls that are blocked in it return now, and let go of the entry.
        end(&self.with(|handle| Ok(handle.clone()))?);
        let Entry { lone, shared } = self.entry().expect("it was found just now");
        let vacate = |occupant: &mut Occupant| occupant.take_if(|(comm, _)| *comm == self);
        let _copy = vacate(&mut lone.lock());
        let removed = vacate(&mut shared.write().unwrap_or_else(PoisonError::into_inner));
        if removed.is_some() {
            lock(&TABLE.get().free).0.push(self.0 % CAPACITY);
        }
        Ok(())
    }

    fn is_inherited(self) -> bool {
        (1..TABLE.get().first_generation).contains(&(self.0 / CAPACITY))
    }

    #[cold]
    fn unknown(self) -> Error {
        match self {
            Self::NULL => bad_argument("comm is NULL"),
            _ if self.is_inherited() => Error::new(
                ErrorKind::InvalidUsage,
                "comm belongs to the parent process: a forked child must make its own",
            ),
            _ => bad_argument(format_args!(
                "comm {:#x} has been destroyed or aborted, or never was a communicator",
                self.0
            )),
        }
    }
}
