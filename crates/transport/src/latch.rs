//! A lock that is let go with a plain store.
//!
//! A locked instruction waits for all earlier stores to reach the cache, and holds later loads back.
//! Just after a small call's send, that is a large share of its time. A mutex needs one to learn
//! whom to wake; here nobody is woken, and waiters look again.

use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::thread;
use std::time::{Duration, Instant};

/// A waiter yields for this long, and then sleeps as long between looks.
const NAP: Duration = Duration::from_micros(500);

/// A mutex for data that is seldom fought over. A panic does not poison it.
#[derive(Default)]
pub struct Latch<T> {
    /// Clearing it releases the value to whoever sets it next.
    is_held: AtomicBool,
    /// Newcomers stand back for these, or a thread that polls would never let them in.
    waiters: AtomicU32,
    value: UnsafeCell<T>,
}

// SAFETY: only the one guard reaches the value.
unsafe impl<T: Send> Sync for Latch<T> {}

/// Holds a [`Latch`] until it is dropped.
pub struct LatchGuard<'a, T> {
    is_held: &'a AtomicBool,
    /// No reference, which would have to stay unique for as long as a function that drops us runs.
    value: *mut T,
}

impl<T> Latch<T> {
    /// A latch that nobody holds.
    pub fn new(value: T) -> Self {
        Self { is_held: false.into(), waiters: 0.into(), value: value.into() }
    }

    /// Takes it, unless another thread has it or waits for it.
    #[inline(always)]
    pub fn try_lock(&self) -> Option<LatchGuard<'_, T>> {
        if self.waiters.load(Relaxed) == 0 { self.seize() } else { None }
    }

    /// Takes it, however long that takes.
    #[inline(always)]
    pub fn lock(&self) -> LatchGuard<'_, T> {
        self.try_lock().unwrap_or_else(|| self.wait())
    }

    #[inline(always)]
    fn seize(&self) -> Option<LatchGuard<'_, T>> {
        self.is_held.compare_exchange(false, true, Acquire, Relaxed).ok()?;
        Some(LatchGuard { is_held: &self.is_held, value: self.value.get() })
    }

    #[cold]
    fn wait(&self) -> LatchGuard<'_, T> {
        self.waiters.fetch_add(1, Relaxed);
        let start = Instant::now();
        loop {
            if start.elapsed() < NAP {
                thread::yield_now()
            } else {
                thread::sleep(NAP)
            }
            if let Some(guard) = self.seize() {
                self.waiters.fetch_sub(1, Relaxed);
                return guard;
            }
        }
    }
}

impl<T> Deref for LatchGuard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: there is no other guard, and the latch outlives this one.
        unsafe { &*self.value }
    }
}

impl<T> DerefMut for LatchGuard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as above.
        unsafe { &mut *self.value }
    }
}

impl<T> Drop for LatchGuard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.is_held.store(false, Release);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::sync::{Arc, mpsc};

    const DEADLINE: Duration = Duration::from_secs(60);

    #[test]
    fn threads_lose_no_update_even_if_they_yield_while_holding_it() {
        let (count, (done, ends)) = (Arc::new(Latch::new(0)), mpsc::channel());
        for _ in 0..4 {
            let (count, done) = (count.clone(), done.clone());
            thread::spawn(move || {
                for _ in 0..200 {
                    let mut count = count.lock();
                    let before = *count;
                    thread::yield_now();
                    *count = before + 1;
                }
                done.send(()).unwrap();
            });
        }
        (0..4).for_each(|_| ends.recv_timeout(DEADLINE).unwrap());
        assert_eq!(count.try_lock().as_deref(), Some(&800));
    }

    #[test]
    fn a_thread_that_polls_lets_a_waiter_in() {
        let (latch, start) = (Arc::new(Latch::new(false)), Instant::now());
        let (held, theirs) = (latch.lock(), latch.clone());
        thread::spawn(move || *theirs.lock() = true);
        while latch.waiters.load(Relaxed) == 0 {
            assert!(start.elapsed() < DEADLINE);
            thread::yield_now();
        }
        drop(held);
        assert_ne!(latch.try_lock().as_deref(), Some(&false));
    }
}
