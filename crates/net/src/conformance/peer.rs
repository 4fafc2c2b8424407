//! The line to the other end of a run, where that is another thread or another host. Both run the
//! same check, each holding one end of its connections, and keep in step by passing notes.
//!
//! A word on the line is its kind, its length in one byte, and that many bytes.

use std::collections::VecDeque;
use std::io::{self, ErrorKind::Interrupted, ErrorKind::WouldBlock, Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use super::{Ending, Outcome};

const NOTE: u8 = b'n';
const PASSED: u8 = b'p';
const NOTED: u8 = b'r';
const FAILED: u8 = b'f';
const HALTED: u8 = b'h';

trait Stream: Read + Write + Send {}
impl<T: Read + Write + Send> Stream for T {}

/// Another host that runs the same checks, with the same options but for its device and memory.
#[derive(Clone)]
pub struct Peer {
    line: Arc<Mutex<Line>>,
    /// Whether this end receives first, and keeps the time.
    pub(super) leads: bool,
}

impl fmt::Debug for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Peer").field("leads", &self.leads).finish_non_exhaustive()
    }
}

struct Line {
    stream: Box<dyn Stream>,
    /// The start of the next word.
    partial: Vec<u8>,
    notes: VecDeque<Vec<u8>>,
    /// How the peer's check ended. Nothing more is read until this has been taken.
    ending: Option<Ending>,
}

impl Peer {
    /// The host at the other end of `stream`, which carries no messages under test. Exactly one
    /// of the two `leads`.
    pub fn new(stream: TcpStream, leads: bool) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        stream.set_nodelay(true)?;
        Ok(Self::over(stream, leads))
    }

    /// Both ends, for two threads.
    pub(crate) fn pair() -> io::Result<[Self; 2]> {
        let (one, other) = UnixStream::pair()?;
        one.set_nonblocking(true)?;
        other.set_nonblocking(true)?;
        Ok([Self::over(one, true), Self::over(other, false)])
    }

    fn over(stream: impl Stream + 'static, leads: bool) -> Self {
        let (stream, partial, notes) = (Box::new(stream), Vec::new(), VecDeque::new());
        Self { line: Arc::new(Mutex::new(Line { stream, partial, notes, ending: None })), leads }
    }

    fn lock(&self) -> MutexGuard<'_, Line> {
        self.line.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn listen(&self) -> MutexGuard<'_, Line> {
        let mut line = self.lock();
        while line.ending.is_none() && line.read() {}
        line
    }

    pub(super) fn tell(&self, note: &[u8]) {
        self.lock().write(NOTE, note);
    }

    /// The next note, if it has come. An error if the peer's check has ended without it.
    pub(super) fn hear(&self) -> Result<Option<Vec<u8>>, Outcome> {
        let mut line = self.listen();
        match line.notes.pop_front() {
            None if line.ending.is_some() => Err(Outcome::Passed),
            note => Ok(note),
        }
    }

    /// Whether [`Self::hear`] has anything to say.
    pub(super) fn has_spoken(&self) -> bool {
        let line = self.listen();
        !line.notes.is_empty() || line.ending.is_some()
    }

    pub(super) fn has_failed(&self) -> bool {
        matches!(self.listen().ending, Some(Ending { outcome: Outcome::Failed(_), .. }))
    }

    /// Tells how a check ended here, and gives how it ended at both.
    pub(super) fn conclude(&self, ours: Ending, patience: Duration) -> Ending {
        let (kind, words) = match &ours.outcome {
            Outcome::Passed => (PASSED, ""),
            Outcome::Noted(note) => (NOTED, &**note),
            Outcome::Failed(why) => (if ours.halts { HALTED } else { FAILED }, &**why),
        };
        self.lock().write(kind, words.as_bytes());
        let start = Instant::now();
        let theirs = loop {
            let mut line = self.listen();
            line.notes.clear();
            match line.ending.take() {
                Some(theirs) => break theirs,
                None if start.elapsed() > patience => break Ending::halt("it does not answer"),
                None => thread::sleep(Duration::from_millis(1)),
            }
        };
        let outcome = match (ours.outcome, theirs.outcome) {
            (Outcome::Failed(ours), Outcome::Failed(theirs)) if ours != theirs => {
                Outcome::Failed(format!("{ours}; at the other end: {theirs}"))
            }
            (ours @ Outcome::Failed(_), _) | (ours, Outcome::Passed) => ours,
            (_, Outcome::Failed(theirs)) => Outcome::Failed(format!("at the other end: {theirs}")),
            (_, noted) => noted,
        };
        Ending { outcome, halts: ours.halts || theirs.halts }
    }
}

impl Line {
    /// The two ends are never more than a few words apart, so these fit the socket's buffer. If the
    /// peer has gone, reading finds that.
    fn write(&mut self, kind: u8, bytes: &[u8]) {
        let bytes = &bytes[..bytes.len().min(u8::MAX.into())];
        let _ = self.stream.write_all(&[&[kind, bytes.len() as u8], bytes].concat());
    }

    /// Reads some of one word, and says whether there may be more.
    fn read(&mut self) -> bool {
        let whole = |partial: &[u8]| 2 + partial.get(1).map_or(0, |&len| usize::from(len));
        let mut room = [0; u8::MAX as usize];
        match self.stream.read(&mut room[..whole(&self.partial) - self.partial.len()]) {
            Ok(count @ 1..) => self.partial.extend(&room[..count]),
            Err(error) if matches!(error.kind(), WouldBlock | Interrupted) => return false,
            _ => self.ending = Some(Ending::halt("it has gone")),
        }
        if self.partial.len() == whole(&self.partial) {
            let (kind, bytes) = (self.partial[0], self.partial.split_off(2));
            self.partial.clear();
            let words = String::from_utf8_lossy(&bytes).replace(char::is_control, " ");
            match kind {
                NOTE => self.notes.push_back(bytes),
                PASSED => self.ending = Some(Outcome::Passed.into()),
                NOTED => self.ending = Some(Outcome::Noted(words).into()),
                FAILED => self.ending = Some(Outcome::Failed(words).into()),
                _ => self.ending = Some(Ending::halt(words)),
            }
        }
        true
    }
}
