//! State that belongs to one process, and what becomes of it at `fork`.
//!
//! A child inherits our memory but not our threads. It must not keep the parent's connections
//! alive, nor tear them down, and it must be able to become a rank itself. So the fork handler
//! closes our descriptors and starts a new *generation*; whatever an older generation made is
//! leaked, never used and never dropped.

use crate::{Error, Result};
use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::mem::{ManuallyDrop, MaybeUninit};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicPtr, AtomicU32, Ordering};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};
use std::{ptr, thread};

static GENERATION: AtomicU32 = AtomicU32::new(0);
/// The children that this process and its ancestors have had.
static FORKS: AtomicU32 = AtomicU32::new(0);
static OPEN: Mutex<Open> =
    Mutex::new(Open { descriptors: BTreeSet::new(), buffers: BTreeMap::new() });

thread_local! {
    /// `OPEN`, locked across the fork so that the child sees it whole.
    /// It has no destructor, so that an exit handler can still fork.
static FORKING: ManuallyDrop<Cell<Option<MutexGuard<'static, Open>>>> = const { ManuallyDrop::new(Cell::new(None)) };
}

/// What the child has to let go of.
struct Open {
    descriptors: BTreeSet<RawFd>,
    /// The address and length of the user's buffer behind some of those descriptors.
    buffers: BTreeMap<RawFd, (usize, usize)>,
}

/// Locks `mutex`. A panic is reported where it happens; it is no reason to fail later calls too.
#[inline]
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Which process of a line of forks made something.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Generation(u32);

impl Generation {
    /// This process's generation.
    pub fn current() -> Self {
        static HANDLERS: Once = Once::new();
        HANDLERS.call_once(|| {
            // SAFETY: the handlers stay loaded, since the library is linked with `-z nodelete`.
            unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
        });
        Self(GENERATION.load(Ordering::Relaxed))
    }

    /// Whether an ancestor of this process made it.
    #[inline]
    pub fn is_inherited(self) -> bool {
        self.0 != GENERATION.load(Ordering::Relaxed)
    }
}

/// A number that changes whenever this process forks.
pub(crate) fn forks() -> u32 {
    FORKS.load(Ordering::Relaxed)
}

extern "C" fn before_fork() {
    let open = lock(&OPEN);
    FORKS.fetch_add(1, Ordering::Relaxed);
    FORKING.with(|forking| forking.set(Some(open)));
}

extern "C" fn in_parent() {
    FORKING.with(|forking| forking.take());
}

extern "C" fn in_child() {
    GENERATION.fetch_add(1, Ordering::Relaxed);
    let Some(mut open) = FORKING.with(|forking| forking.take()) else { return };
    for (descriptor, (address, length)) in std::mem::take(&mut open.buffers) {
        let (access, flags) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_FIXED);
        // SAFETY: the same bytes replace our own mapping, so the child's writes stay its own.
        unsafe { libc::mmap(address as *mut _, length, access, flags, descriptor, 0) };
    }
    for descriptor in std::mem::take(&mut open.descriptors) {
        // SAFETY: its owner is of an older generation, so will neither use nor close it.
        unsafe { libc::close(descriptor) };
    }
}

/// A file descriptor that a forked child does not keep.
#[derive(Debug)]
pub struct Descriptor {
    owned: ManuallyDrop<OwnedFd>,
    generation: Generation,
}

impl Descriptor {
    /// Takes what `open` gives, with no fork in between. `open` must not block.
    pub fn open<T: Into<OwnedFd>, E>(
        open: impl FnOnce() -> std::result::Result<T, E>,
    ) -> std::result::Result<Self, E> {
        let generation = Generation::current();
        let mut all = lock(&OPEN);
        let owned = open()?.into();
        all.descriptors.insert(owned.as_raw_fd());
        Ok(Self { owned: ManuallyDrop::new(owned), generation })
    }

    /// Takes over an open descriptor.
    pub fn adopt(owned: impl Into<OwnedFd>) -> Self {
        let Ok(descriptor) = Self::open(|| Ok::<_, std::convert::Infallible>(owned));
        descriptor
    }

    /// Another descriptor for the same file.
    pub fn duplicate(&self) -> Result<Self> {
        Self::open(|| self.owned.try_clone())
            .map_err(|cause| Error::system("duplicate a descriptor", cause))
    }

    /// Has a child turn this shared mapping of the file into a private one, as `malloc`'s would be.
    /// The mapping must outlive the descriptor.
    pub(crate) fn unshare_at_fork(&self, address: usize, length: usize) {
        lock(&OPEN).buffers.insert(self.owned.as_raw_fd(), (address, length));
    }
}

impl AsFd for Descriptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.owned.as_fd()
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        if !self.generation.is_inherited() {
            let mut all = lock(&OPEN);
            all.descriptors.remove(&self.owned.as_raw_fd());
            all.buffers.remove(&self.owned.as_raw_fd());
            // SAFETY: dropped once, here.
            unsafe { ManuallyDrop::drop(&mut self.owned) };
        }
    }
}

/// A static that a forked child finds back at its default.
pub struct PerProcess<T>(AtomicPtr<(Generation, T)>);

impl<T: Default + Sync + 'static> PerProcess<T> {
    /// Not yet made.
    #[expect(clippy::new_without_default, reason = "only statics hold one")]
    pub const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }

    /// This process's value.
    #[inline]
    pub fn get(&self) -> &'static T {
        loop {
            let seen = self.0.load(Ordering::Acquire);
            // SAFETY: it is null or a leaked box.
            match unsafe { seen.as_ref() } {
                Some((generation, value)) if !generation.is_inherited() => return value,
                _ => {}
            }
            self.replace(seen);
        }
    }

    #[cold]
    fn replace(&self, stale: *mut (Generation, T)) {
        let made = Box::into_raw(Box::new((Generation::current(), T::default())));
        if self.0.compare_exchange(stale, made, Ordering::AcqRel, Ordering::Acquire).is_err() {
            // SAFETY: another thread won, so nobody else has seen ours.
            drop(unsafe { Box::from_raw(made) });
        }
    }
}

/// Declares `fn $with(|value: &mut $Type| …)` for a thread's own value. Unlike a `thread_local!`, it
/// works in exit handlers and destructors, where programs often end their communicators: the value
/// goes back to its default as the thread ends, and whatever is put in it after that is leaked.
#[macro_export]
macro_rules! thread_state {
    ($(#[$doc:meta])* fn $with:ident: $Type:ty) => {
        $(#[$doc])*
        fn $with<R>(work: impl FnOnce(&mut $Type) -> R) -> R {
            use std::{cell::RefCell, mem::ManuallyDrop};
            struct Sweeper;
            impl Drop for Sweeper {
                fn drop(&mut self) {
                    // It is borrowed only if the thread is exiting from within `work`.
                    VALUE.with(|value| drop(value.try_borrow_mut().map(|mut value| std::mem::take(&mut *value))));
                }
            }
            thread_local! {
                static VALUE: ManuallyDrop<RefCell<$Type>> = ManuallyDrop::default();
                static SWEEPER: Sweeper = const { Sweeper };
            }
            let _ = SWEEPER.try_with(|_| ());
            VALUE.with(|value| work(&mut value.borrow_mut()))
        }
    };
}

/// Starts a thread of ours. It blocks all signals, which are the application's to handle.
pub fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> Result<thread::JoinHandle<()>> {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: sigfillset fills `all`, and pthread_sigmask fills `before`.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
    }
    let room_for_stack = crate::memory::check_headroom(2 << 20).map_err(std::io::Error::from);
    let started =
        room_for_stack.and_then(|()| thread::Builder::new().name(name.into()).spawn(body));
    // SAFETY: `before` was filled above.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut()) };
    started.map_err(|cause| {
        Error::system(
            format_args!("start the thread {name} (see `ulimit -u` and `ulimit -v`)"),
            cause,
        )
    })
}

/// Bytes from the kernel's random number generator.
pub(crate) fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(|cause| {
        Error::system("get random bytes", std::io::Error::other(cause.to_string()))
    })?;
    Ok(bytes)
}
