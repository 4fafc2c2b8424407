//! The ranks' processes: starting them, questioning them, and ending them.

use super::Failed;
use super::wire::{self, Answer, Failure};
use anyhow::{Context, Result, anyhow, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use std::io::BufReader;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};
use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{env, thread};

/// How long a rank's complaint about a peer waits for that peer's own story.
const GRACE: Duration = Duration::from_secs(1);

/// A rank's place among these, with its answer; `None` if its process has ended.
type Event = (usize, Option<Answer<Value>>);

/// Dropping it kills those that still run.
pub(super) struct Ranks {
    first: usize,
    children: Vec<(Child, Arc<UnixStream>)>,
    events: mpsc::Receiver<Event>,
}

impl Ranks {
    /// Call it on the main thread: the children die with the thread that started them.
    pub(super) fn start(numbers: Range<u32>) -> Result<Self> {
        let (sender, events) = mpsc::channel();
        let mut ranks = Self { first: numbers.start as usize, children: Vec::new(), events };
        for rank in numbers {
            ranks.add(sender.clone()).context(Failed(format!("cannot start rank {rank}")))?;
        }
        Ok(ranks)
    }

    fn add(&mut self, events: mpsc::Sender<Event>) -> Result<()> {
        let (rank, (ours, theirs)) = (self.children.len(), UnixStream::pair()?);
        let mut command = Command::new(env::current_exe()?);
        command.args(["bench", "--as-rank"]).stdin(OwnedFd::from(theirs));
        // Calls are timed to their end, and their buffers reused.
        command.env("NCCL_COMM_BLOCKING", "1");
        let socket = Arc::new(ours);
        self.children.push((command.spawn()?, socket.clone()));
        thread::Builder::new().spawn(move || {
            let mut answers = BufReader::new(&*socket);
            while let Ok(Some(answer)) = wire::receive(&mut answers) {
                let _ = events.send((rank, Some(answer)));
            }
            let _ = events.send((rank, None));
        })?;
        Ok(())
    }

    /// Gives each rank its order, and sleeps until all have answered or any has failed.
    pub(super) fn ask<O: Serialize, A: DeserializeOwned>(
        &mut self,
        order: impl Fn(u32) -> O,
    ) -> Result<Vec<A>> {
        for ((_, socket), rank) in self.children.iter().zip(self.first as u32..) {
            // A rank that has gone is reported by its event.
            let _ = wire::send(socket, &order(rank));
        }
        let mut answers = vec![Value::Null; self.children.len()];
        for _ in 0..answers.len() {
            match self.events.recv()? {
                (rank, Some(Ok(answer))) => answers[rank] = answer,
                (rank, failure) => return Err(self.blame(rank, failure.and_then(Result::err))),
            }
        }
        Ok(serde_json::from_value(answers.into())?)
    }

    /// The error for a rank that failed or died, or better, for the rank that made it fail.
    fn blame(&mut self, mut rank: usize, mut failure: Option<Failure>) -> anyhow::Error {
        while failure.as_ref().is_some_and(|failure| failure.is_remote) {
            match self.events.recv_timeout(GRACE) {
                Ok((_, Some(Ok(_) | Err(Failure { is_remote: true, .. })))) => {}
                Ok((other, cause)) => (rank, failure) = (other, cause.and_then(Result::err)),
                Err(_) => break,
            }
        }
        let (child, rank) = (&mut self.children[rank].0, self.first + rank);
        match failure {
            Some(Failure { message, is_bad_input: true, .. }) => anyhow!("rank {rank}: {message}"),
            Some(Failure { message, .. }) => {
                Failed(format!("rank {rank} failed: {message}")).into()
            }
            None => {
                let how = child.wait().map_or_else(|e| e.to_string(), |status| status.to_string());
                Failed(format!("rank {rank} (pid {}) died: {how}", child.id())).into()
            }
        }
    }

    /// Has the ranks destroy their communicator and leave.
    pub(super) fn finish(mut self) -> Result<()> {
        for (_, socket) in &self.children {
            let _ = socket.shutdown(std::net::Shutdown::Write);
        }
        for (rank, (child, _)) in (self.first..).zip(&mut self.children) {
            let status = child.wait()?;
            ensure!(status.success(), Failed(format!("rank {rank} failed as it left: {status}")));
        }
        Ok(())
    }
}

impl Drop for Ranks {
    fn drop(&mut self) {
        // All before any wait, or the survivors would each report a lost peer.
        self.children.iter_mut().for_each(|(child, _)| drop(child.kill()));
        self.children.iter_mut().for_each(|(child, _)| drop(child.wait()));
    }
}
