//! Accepting through a C plugin whose `accept` may block, as FastSocket's does.
//!
//! Nothing in a table says which kind it is. So `accept` runs on a thread until the plugin has once
//! returned with no connection; from then on it is called directly, as NCCL would call it.

use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use super::comm::Comm;
use super::import::{Device, RawHandle, call};
use super::table::Ptr;
use crate::{Error, ErrorKind, Listener, Receiver, Result};

const UNKNOWN: u8 = 0;
const RETURNS: u8 = 1;
const BLOCKS: u8 = 2;

/// How long the caller waits for a plugin not yet known to block. Meanwhile it makes no other call,
/// so a plugin that keeps the rules is not entered from a second thread.
const PATIENCE: Duration = Duration::from_millis(20);

/// The plugin's listen comm. It is closed once no thread is inside `accept`.
struct Listening {
    device: Device,
    comm: Ptr,
    handle: Box<RawHandle>,
}

// SAFETY: a comm may move between threads.
unsafe impl Send for Listening {}
// SAFETY: `Accepting` lets one thread at a time use the comm.
unsafe impl Sync for Listening {}

impl Listening {
    fn accept(&self) -> Result<Option<Comm>> {
        let (library, mut comm, mut offload) = (&*self.device.library, null_mut(), null_mut());
        // SAFETY: each version gets its own signature, a live comm, and places for the results.
        unsafe {
            match library.version {
                6 => call!(library, "accept", accept.v6(self.comm, &mut comm)),
                _ => call!(library, "accept", accept.v7(self.comm, &mut comm, &mut offload)),
            }
        }?;
        if comm.is_null() {
            library.accept_habit.store(RETURNS, Relaxed);
        }
        Ok(Comm::receiver(&self.device, comm))
    }
}

impl Drop for Listening {
    fn drop(&mut self) {
        let library = &*self.device.library;
        if library.may_close() {
            // SAFETY: this is the comm's last use.
            let _ = unsafe { call!(library, "closeListen", close_listen(self.comm)) };
        }
    }
}

type Answer = mpsc::Receiver<Result<Option<Comm>>>;

pub(super) struct Accepting {
    listening: Arc<Listening>,
    /// Set while a thread is inside `accept`.
    answer: Option<Answer>,
}

impl Accepting {
    pub(super) fn new(device: Device, comm: Ptr, handle: Box<RawHandle>) -> Self {
        Self { listening: Arc::new(Listening { device, comm, handle }), answer: None }
    }

    fn accept_on_a_thread(&self) -> Result<Answer> {
        let ((reply, answer), listening) = (mpsc::channel(), self.listening.clone());
        spawn(move || {
            let accepted = listening.accept();
            drop(listening);
            let _ = reply.send(accepted);
        })?;
        Ok(answer)
    }

    fn attempt(&mut self) -> Result<Option<Comm>> {
        let habit = &self.listening.device.library.accept_habit;
        let (answer, patience) = match (self.answer.take(), habit.load(Relaxed)) {
            (Some(answer), _) => (answer, Duration::ZERO),
            (None, RETURNS) => return self.listening.accept(),
            (None, UNKNOWN) => (self.accept_on_a_thread()?, PATIENCE),
            (None, _) => (self.accept_on_a_thread()?, Duration::ZERO),
        };
        match answer.recv_timeout(patience) {
            Ok(accepted) => accepted,
            Err(RecvTimeoutError::Timeout) => {
                let _ = habit.compare_exchange(UNKNOWN, BLOCKS, Relaxed, Relaxed);
                self.answer = Some(answer);
                Ok(None)
            }
            Err(RecvTimeoutError::Disconnected) => {
                Err(Error::new(ErrorKind::Internal, "the thread in the plugin's accept has died"))
            }
        }
    }
}

impl Listener for Accepting {
    fn accept(&mut self) -> Result<Option<Box<dyn Receiver>>> {
        Ok(self.attempt()?.map(|comm| Box::new(comm) as _))
    }
}

impl Drop for Accepting {
    /// The only way to end a blocked `accept` is to connect to it.
    fn drop(&mut self) {
        let Listening { device, handle, .. } = &*self.listening;
        let Some(answer) = self.answer.take().filter(|_| device.library.may_close()) else {
            return;
        };
        let (device, mut handle) = (device.clone(), handle.clone());
        let _ = spawn(move || {
            let (deadline, mut sender) = (Instant::now() + Duration::from_secs(10), None);
            while let Err(RecvTimeoutError::Timeout) = answer.recv_timeout(PATIENCE)
                && Instant::now() < deadline
            {
                if sender.is_none() {
                    let Ok(comm) = device.library.connect(device.index, &mut handle) else {
                        return;
                    };
                    sender = Comm::sender(&device, comm);
                }
            }
        });
    }
}

fn spawn(work: impl FnOnce() + Send + 'static) -> Result<()> {
    let thread = thread::Builder::new().name("ferrule-accept".into()).spawn(work);
    thread.map(drop).map_err(|error| Error::io("starting a thread to accept on", &error))
}
