//! Extra sockets and threads for links that one stream or one core cannot fill.
//!
//! There are none by default. With `NCCL_SOCKET_NTHREADS` or `NCCL_NSOCKS_PERTHREAD`, a large
//! message's header still takes the main socket, but its payload is cut into one stripe for each
//! extra socket. Both ends cut alike, so stripes need no framing. Small messages skip the threads.

use std::net::{Shutdown, SocketAddr};
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, mpsc};
use std::thread::{self, JoinHandle};
use std::{io, mem};

use ferrule_net::{Buffer, Error, ErrorKind, Host, Result};

use crate::requests::CAPACITY;
use crate::socket::{Socket, part};

/// Below this, waking threads costs more than it gains. Both ends must agree on it.
const MIN_STRIPED: usize = 128 * 1024;
// NCCL's limits.
const MAX_THREADS: u8 = 16;
const MAX_SOCKETS: u8 = 64;

/// How many threads and extra sockets a connection has.
#[derive(Clone, Copy)]
pub(crate) struct Striping {
    pub(crate) threads: u8,
    pub(crate) sockets_per_thread: u8,
}

impl Striping {
    pub(crate) fn new(threads: u8, sockets_per_thread: u8) -> Option<Self> {
        let this = Self { threads, sockets_per_thread };
        let fits = threads <= MAX_THREADS && this.sockets() <= MAX_SOCKETS.into();
        (fits && sockets_per_thread > 0).then_some(this)
    }

    pub(crate) fn from_settings(host: &Host) -> Self {
        let read = |name, max: u8| {
            let text = host.setting(name)?;
            let value = text.parse().ok().filter(|&value| value <= max);
            // -2 is NCCL's word for "choose for me".
            if value.is_none() && text != "-2" {
                host.warn(format_args!("{name}={text} is ignored: expected 0 to {max}"));
            }
            value
        };
        let threads = read("NCCL_SOCKET_NTHREADS", MAX_THREADS);
        let each = read("NCCL_NSOCKS_PERTHREAD", MAX_SOCKETS).filter(|&each| each > 0);
        let threads = threads.unwrap_or(u8::from(each.is_some_and(|each| each > 1)));
        Self::new(threads, each.unwrap_or(1)).unwrap_or_else(|| {
            let sockets_per_thread = MAX_SOCKETS / threads;
            host.warn(format_args!(
                "NCCL_SOCKET_NTHREADS times NCCL_NSOCKS_PERTHREAD is above {MAX_SOCKETS}: \
                 using {sockets_per_thread} sockets a thread"
            ));
            Self { threads, sockets_per_thread }
        })
    }

    /// The sockets beside the main one.
    pub(crate) fn sockets(self) -> usize {
        usize::from(self.threads) * usize::from(self.sockets_per_thread)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Direction {
    Send,
    Receive,
}

/// A striped message, numbered from 1.
#[derive(Clone, Copy)]
pub(crate) struct Job(u64);

/// One connection's threads.
pub(crate) struct Crew {
    workers: Vec<Worker>,
    jobs: u64,
}

struct Worker {
    share: Arc<Share>,
    queue: mpsc::SyncSender<Buffer>,
    thread: JoinHandle<()>,
}

/// One thread's part of the connection.
struct Share {
    direction: Direction,
    sockets: Vec<Socket>,
    /// The stripe that `sockets[0]` carries, and how many there are in all.
    first_stripe: usize,
    stripes: usize,
    /// Jobs done. The thread releases it after its last access to a job's buffer.
    finished: AtomicU64,
    failure: OnceLock<Error>,
    closing: AtomicBool,
}

impl Crew {
    pub(crate) fn start(
        direction: Direction,
        peer: SocketAddr,
        sockets: Vec<Socket>,
        striping: Striping,
    ) -> Result<Self> {
        let mut crew = Self { workers: Vec::new(), jobs: 0 };
        let (mut sockets, each) = (sockets.into_iter(), usize::from(striping.sockets_per_thread));
        for index in 0..usize::from(striping.threads) {
            let share = Arc::new(Share {
                direction,
                sockets: sockets.by_ref().take(each).collect(),
                first_stripe: index * each,
                stripes: striping.sockets(),
                finished: AtomicU64::new(0),
                failure: OnceLock::new(),
                closing: AtomicBool::new(false),
            });
            let ((queue, jobs), theirs) = (mpsc::sync_channel(CAPACITY), share.clone());
            let thread = thread::Builder::new()
                .name("ferrule-socket".into())
                .spawn(move || theirs.work(&jobs, peer))
                .map_err(|error| Error::io("starting a thread (NCCL_SOCKET_NTHREADS)", &error))?;
            crew.workers.push(Worker { share, queue, thread });
        }
        Ok(crew)
    }

    /// Takes on a message's payload, if it is one to stripe.
    ///
    /// # Safety
    /// The buffer is lent until the job has finished or the crew is dropped.
    #[inline]
    pub(crate) unsafe fn take(&mut self, buffer: Buffer) -> Option<Job> {
        if self.workers.is_empty() || buffer.len < MIN_STRIPED {
            return None;
        }
        for worker in self.workers.iter().filter(|worker| !worker.share.is_inherited()) {
            // There is room for every request. A thread that has gone has left its failure.
            let _ = worker.queue.try_send(buffer);
        }
        self.jobs += 1;
        Some(Job(self.jobs))
    }

    pub(crate) fn has_finished(&self, job: Job) -> Result<bool> {
        let mut finished = true;
        for Worker { share, .. } in &self.workers {
            // Read first: a thread may finish this job and fail on the next.
            let failure = share.failure.get();
            if share.finished.load(Ordering::Acquire) >= job.0 {
                continue;
            }
            if share.is_inherited() {
                let message = "the connection belongs to the parent of this fork";
                return Err(Error::new(ErrorKind::System, message));
            }
            failure.cloned().map_or(Ok(()), Err)?;
            finished = false;
        }
        Ok(finished)
    }
}

impl Drop for Crew {
    fn drop(&mut self) {
        for worker in self.workers.drain(..) {
            if worker.share.is_inherited() {
                // The thread is not in this process.
                mem::forget(worker);
                continue;
            }
            let Worker { share, queue, thread } = worker;
            share.closing.store(true, Ordering::Relaxed);
            // This wakes the thread from `poll`. What the kernel has taken is still sent.
            for socket in &share.sockets {
                let _ = socket.get().and_then(|socket| socket.shutdown(Shutdown::Both));
            }
            drop(queue);
            let _ = thread.join();
        }
    }
}

impl Share {
    fn is_inherited(&self) -> bool {
        self.sockets.iter().any(Socket::is_inherited)
    }

    fn work(&self, jobs: &mpsc::Receiver<Buffer>, peer: SocketAddr) {
        let Err(error) = jobs.iter().try_for_each(|buffer| self.carry(buffer)) else { return };
        let doing = if self.direction == Direction::Send { "sending to" } else { "receiving from" };
        let _ = self.failure.set(Error::io(format_args!("{doing} {peer}"), &error));
    }

    /// Moves this thread's stripes of one message, sleeping while no socket is ready.
    fn carry(&self, buffer: Buffer) -> io::Result<()> {
        const MAX: usize = MAX_SOCKETS as usize;
        let edge = |stripe: usize| (stripe * buffer.len.div_ceil(self.stripes)).min(buffer.len);
        let mut left: [_; MAX] =
            std::array::from_fn(|i| edge(self.first_stripe + i)..edge(self.first_stripe + i + 1));
        let events = if self.direction == Direction::Send { libc::POLLOUT } else { libc::POLLIN };
        let mut waits = [libc::pollfd { fd: -1, events, revents: 0 }; MAX];

        while !self.closing.load(Ordering::Relaxed) {
            let mut waiting = 0;
            for (socket, left) in
                self.sockets.iter().zip(&mut left).filter(|(_, l)| l.start < l.end)
            {
                let parts = [part(buffer.ptr.wrapping_add(left.start), left.len())];
                left.start += match self.direction {
                    // SAFETY: the buffer is lent, and the stripe lies within it.
                    Direction::Send => unsafe { socket.send(&parts) }?,
                    // SAFETY: likewise, and no other thread has this stripe.
                    Direction::Receive => unsafe { socket.receive(&parts) }?,
                };
                if left.start < left.end {
                    waits[waiting].fd = socket.get()?.as_raw_fd();
                    waiting += 1;
                }
            }
            if waiting == 0 {
                self.finished.fetch_add(1, Ordering::Release);
                return Ok(());
            }
            // SAFETY: `waits` has that many entries. If the call fails, we just try again.
            unsafe { libc::poll(waits.as_mut_ptr(), waiting as _, -1) };
        }
        Err(io::ErrorKind::ConnectionAborted.into())
    }
}
