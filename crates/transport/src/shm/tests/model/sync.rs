//! Loom's stand-ins for `shm/sync.rs`.
//!
//! The FIFO lies in zeroed memory, where loom's objects cannot. So these types have the real
//! layout, and each address is given one of loom's objects when it is first used.

use std::cell::{Cell, RefCell, UnsafeCell};
use std::collections::{BTreeSet, HashMap};
use std::panic::Location;
use std::rc::Rc;
use std::sync::atomic::Ordering;

pub(super) use loom::thread::yield_now;

/// The fewest that still go back several at a time.
pub(super) const SLOTS: u64 = 4;
pub(super) const BODIES: u64 = 2;

/// A place in the FIFO's source that orders memory.
pub(super) type Site = &'static Location<'static>;

// Loom runs all its threads on the caller's.
thread_local! {
    static ATOMICS: RefCell<Pool<loom::sync::atomic::AtomicU64>> = RefCell::default();
    static CELLS: RefCell<Pool<loom::cell::UnsafeCell<()>>> = RefCell::default();
    /// Those that have been reached.
    pub(super) static SITES: RefCell<BTreeSet<Site>> = RefCell::default();
    /// The one that is made `Relaxed`, to see that the model notices.
    pub(super) static WEAKENED: Cell<Option<Site>> = Cell::default();
}

struct Pool<T> {
    unused: Vec<Rc<T>>,
    by_address: HashMap<usize, Rc<T>>,
}

impl<T> Default for Pool<T> {
    fn default() -> Self {
        Self { unused: Vec::new(), by_address: HashMap::new() }
    }
}

impl<T: Default> Pool<T> {
    fn new() -> Self {
        Self { unused: (0..32).map(|_| Rc::default()).collect(), ..Self::default() }
    }

    fn at<P>(&mut self, pointer: *const P) -> Rc<T> {
        let unused = || self.unused.pop().expect("the pool is large enough");
        self.by_address.entry(pointer.addr()).or_insert_with(unused).clone()
    }
}

/// Starts an execution. To loom, making an object is a write, so all are made before any thread.
pub(super) fn begin() {
    ATOMICS.set(Pool::new());
    CELLS.set(Pool::new());
}

/// Tells loom of a plain read of what starts at `pointer`.
#[track_caller]
pub(super) fn note_read<T>(pointer: *const T) {
    CELLS.with_borrow_mut(|cells| cells.at(pointer)).with(|_| ());
}

#[track_caller]
pub(super) fn note_write<T>(pointer: *const T) {
    CELLS.with_borrow_mut(|cells| cells.at(pointer)).with_mut(|_| ());
}

#[repr(transparent)]
pub(super) struct Plain<T>(UnsafeCell<T>);

impl<T> Plain<T> {
    #[track_caller]
    pub(super) fn to_read(&self) -> *const T {
        note_read(self);
        self.0.get()
    }

    #[track_caller]
    pub(super) fn to_write(&self) -> *mut T {
        note_write(self);
        self.0.get()
    }
}

#[repr(transparent)]
pub(super) struct Atomic<T>(UnsafeCell<T>);
pub(super) type AtomicU32 = Atomic<u32>;
pub(super) type AtomicU64 = Atomic<u64>;

#[track_caller]
fn planted(ordering: Ordering) -> Ordering {
    let site = Location::caller();
    if ordering != Ordering::Relaxed {
        SITES.with_borrow_mut(|sites| sites.insert(site));
    }
    if WEAKENED.get() == Some(site) { Ordering::Relaxed } else { ordering }
}

impl<T: Into<u64> + TryFrom<u64, Error: std::fmt::Debug>> Atomic<T> {
    fn with(&self, access: impl FnOnce(&loom::sync::atomic::AtomicU64) -> u64) -> T {
        access(&ATOMICS.with_borrow_mut(|atomics| atomics.at(self))).try_into().unwrap()
    }

    #[track_caller]
    pub(super) fn load(&self, ordering: Ordering) -> T {
        let ordering = planted(ordering);
        self.with(|atomic| atomic.load(ordering))
    }

    #[track_caller]
    pub(super) fn store(&self, value: T, ordering: Ordering) {
        let ordering = planted(ordering);
        ATOMICS.with_borrow_mut(|atomics| atomics.at(self)).store(value.into(), ordering);
    }

    #[track_caller]
    pub(super) fn fetch_or(&self, bits: T, ordering: Ordering) -> T {
        let ordering = planted(ordering);
        self.with(|atomic| atomic.fetch_or(bits.into(), ordering))
    }

    #[track_caller]
    pub(super) fn fetch_and(&self, bits: T, ordering: Ordering) -> T {
        let ordering = planted(ordering);
        self.with(|atomic| atomic.fetch_and(bits.into(), ordering))
    }
}
