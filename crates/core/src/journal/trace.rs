//! `FERRULE_TRACE`: a timeline in the JSON format that Perfetto and Chrome open.
//!
//! Events gather in memory, and the watchdog writes them out. Any number of processes may name the
//! same file: each write replaces the closing bracket, under a lock, so the file is always whole.

use super::{Entry, Wait};
use crate::call::Route;
use crate::rank::Terms;
use crate::{Error, Result};
use ferrule_base::{log, stable_hash, warn};
use ferrule_transport::process::{PerProcess, lock};
use std::fmt::{self, Write};
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, Once};
use std::time::{Duration, Instant, SystemTime};

/// A trace starts with this, then ten digits: the Unix time from which its events count.
const OPENING: &str = r#"[{"ph":"M","pid":0,"name":"trace_start","args":{"unix_seconds":"#;
const CLOSING: &str = "\n]\n";
/// The bytes that are locked: by one process while it writes, and by all that have the file open.
const WRITING: i64 = 0;
const IN_USE: i64 = 1;
/// How long to wait for another process to finish writing. It may be frozen.
const PATIENCE: Duration = Duration::from_millis(200);
/// The most text that may wait. More is lost, and the loss reported.
const MOST_PENDING: usize = 256 << 20;

static TRACE: PerProcess<Trace> = PerProcess::new();

#[derive(Default)]
struct Trace {
    /// Locked before `pending`, and for as long as a write takes.
    output: Mutex<Option<Output>>,
    pending: Mutex<Pending>,
    tracks: AtomicU32,
}

struct Output {
    path: String,
    file: File,
    /// An instant, and its time in the trace.
    clock: (Instant, Duration),
    /// Stands for this process. Its id alone may be another host's too.
    process: u32,
}

#[derive(Default)]
struct Pending {
    text: String,
    lost: u64,
}

/// Has this process's later communicators traced in `pattern`, unless they are traced elsewhere.
pub(crate) fn open(pattern: &str) -> Result<()> {
    let mut output = lock(&TRACE.get().output);
    if output.is_some() {
        return Ok(());
    }
    let path = log::expand_path(pattern);
    let (file, start) = join(&path).map_err(|cause| {
        ferrule_transport::Error::system(format_args!("write FERRULE_TRACE={path}"), cause)
    })?;
    let process = process_number(&log::host_name(), std::process::id());
    let clock = (Instant::now(), unix_time().saturating_sub(start));
    *output = Some(Output { path, file, clock, process });

    extern "C" fn at_exit() {
        flush();
    }
    static AT_EXIT: Once = Once::new();
    // SAFETY: the function stays loaded, since the library is linked with `-z nodelete`.
    AT_EXIT.call_once(|| _ = unsafe { libc::atexit(at_exit) });
    Ok(())
}

/// A process's rows count on from this, so those of neighbouring processes must lie far apart.
fn process_number(host: &str, pid: u32) -> u32 {
    let hash = stable_hash(format!("{host}:{pid}").as_bytes());
    (hash.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 34) as u32
}

/// Opens the file, afresh unless another process is tracing in it, and gives its start.
fn join(path: &str) -> io::Result<(File, Duration)> {
    let file = File::options().read(true).write(true).create(true).truncate(false).open(path)?;
    set_lock(&file, WRITING, libc::F_WRLCK, 25 * PATIENCE)?;
    if set_lock(&file, IN_USE, libc::F_WRLCK, Duration::ZERO).is_ok() {
        file.set_len(0)?;
        let seconds = unix_time().as_secs();
        file.write_all_at(format!("{OPENING}{seconds:10}}}}}{CLOSING}").as_bytes(), 0)?;
    }
    set_lock(&file, IN_USE, libc::F_RDLCK, Duration::ZERO)?;
    let mut digits = [0; 10];
    file.read_exact_at(&mut digits, OPENING.len() as u64)?;
    set_lock(&file, WRITING, libc::F_UNLCK, Duration::ZERO)?;
    let start = String::from_utf8_lossy(&digits).trim().parse();
    Ok((file, Duration::from_secs(start.map_err(|_| io::Error::other("it is no trace"))?)))
}

/// These locks belong to a process, so a forked child holds none, and they work over NFS.
fn set_lock(file: &File, byte: i64, kind: libc::c_int, patience: Duration) -> io::Result<()> {
    let (l_type, l_whence) = (kind as _, libc::SEEK_SET as _);
    let range = libc::flock { l_type, l_whence, l_start: byte, l_len: 1, l_pid: 0 };
    let deadline = Instant::now() + patience;
    // SAFETY: the descriptor is open, and `range` is what the command takes.
    while unsafe { libc::fcntl(file.as_raw_fd(), libc::F_SETLK, &range) } != 0 {
        let cause = io::Error::last_os_error();
        if !matches!(cause.raw_os_error(), Some(libc::EAGAIN | libc::EACCES | libc::EINTR)) {
            return Err(cause);
        }
        if Instant::now() >= deadline {
            return Err(io::Error::new(io::ErrorKind::WouldBlock, "another process has locked it"));
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    Ok(())
}

fn unix_time() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// Writes out the events so far, if there is a trace.
pub(crate) fn flush() {
    let trace = TRACE.get();
    let output = lock(&trace.output);
    let Some(Output { path, file, .. }) = &*output else { return };
    if lock(&trace.pending).text.is_empty()
        || set_lock(file, WRITING, libc::F_WRLCK, PATIENCE).is_err()
    {
        return;
    }
    let Pending { text, lost } = std::mem::take(&mut *lock(&trace.pending));
    if let Err(cause) = append(file, text) {
        static WARNING: Once = Once::new();
        WARNING.call_once(|| warn!("FERRULE_TRACE: cannot write {path}: {cause}"));
    }
    let _ = set_lock(file, WRITING, libc::F_UNLCK, Duration::ZERO);
    if lost > 0 {
        warn!("FERRULE_TRACE: {lost} events came faster than they could be written to {path}");
    }
}

/// A write that fails, as on a full disk, leaves the file as it was.
fn append(file: &File, text: String) -> io::Result<()> {
    let length = file.metadata()?.len();
    let end = length.saturating_sub(CLOSING.len() as u64);
    file.write_all_at((text + CLOSING).as_bytes(), end).or_else(|cause| {
        file.set_len(length)?;
        file.write_all_at(CLOSING.as_bytes(), end).and(Err(cause))
    })
}

fn emit(fields: fmt::Arguments<'_>) {
    let mut pending = lock(&TRACE.get().pending);
    if pending.text.len() < MOST_PENDING {
        let _ = write!(pending.text, ",\n{{{fields}}}");
    } else {
        pending.lost += 1;
    }
}

/// One row of the timeline.
#[derive(Clone, Copy)]
struct Track {
    process: u32,
    number: u32,
    clock: (Instant, Duration),
}

impl Track {
    fn emit(self, at: Instant, fields: fmt::Arguments<'_>) {
        let time = Microseconds(self.clock.1 + at.saturating_duration_since(self.clock.0));
        emit(format_args!(r#""pid":{},"tid":{},"ts":{time},{fields}"#, self.process, self.number));
    }
}

/// A rank's rows. Spans in one row must nest.
pub(super) struct Tracks {
    collectives: Track,
    transfers: Track,
    waits: Track,
    /// Where the last span among the waits ends.
    waited_until: Mutex<Instant>,
}

impl Tracks {
    /// `None` unless there is a trace.
    pub(super) fn new(terms: &Terms) -> Option<Self> {
        let (trace, Terms { id: communicator, rank, .. }) = (TRACE.get(), terms);
        let &Output { clock, process, .. } = lock(&trace.output).as_ref()?;
        let earlier = trace.tracks.fetch_add(3, Ordering::Relaxed);
        if earlier == 0 {
            // Viewers show only this until it is unfolded. A first communicator is usually the job's.
            let name = Quoted(&terms.fabric.mailbox.describe(*rank));
            emit(format_args!(
                r#""ph":"M","pid":{process},"name":"process_name","args":{{"name":{name}}}"#
            ));
        }
        let [collectives, transfers, waits] =
            [(1, "collectives"), (2, "sends and receives"), (3, "waits")].map(|(place, row)| {
                // Viewers take these for thread ids, which differ between processes.
                let number = process + earlier + place;
                let name = format_args!("rank {rank} of comm {communicator:#x}: {row}");
                let place = format_args!(r#""pid":{process},"tid":{number}"#);
                emit(format_args!(
                    r#""ph":"M",{place},"name":"thread_name","args":{{"name":"{name}"}}"#
                ));
                Track { process, number, clock }
            });
        Some(Self { collectives, transfers, waits, waited_until: Mutex::new(clock.0) })
    }

    /// Shows a wait up to now. Perfetto drops a span that straddles another's end, so of a wait that
    /// began during an earlier one, it shows the rest.
    pub(super) fn waited(&self, wait: &Wait) {
        let mut until = lock(&self.waited_until);
        let now = Instant::now();
        let length = wait.waited.min(now - std::mem::replace(&mut *until, now));
        let (start, length) = (now - length, Microseconds(length));
        let name = format_args!(r#""name":"waiting for rank {}""#, wait.peer);
        self.waits.emit(
            start,
            format_args!(r#""ph":"X","dur":{length},{name},"args":{{"call":"{}"}}"#, wait.call()),
        );
    }

    pub(super) fn failed(&self, error: &Error) {
        let error = Quoted(&error.to_string());
        let fields = format_args!(r#""ph":"i","name":"failure","args":{{"error":{error}}}"#);
        self.collectives.emit(Instant::now(), fields);
    }
}

/// Calls that have started, and end together: when told to, or when their rank stops.
#[derive(Default)]
pub(crate) struct Spans(Vec<(Track, Entry, Instant)>);

impl Spans {
    pub(super) fn open(&mut self, tracks: &Tracks, entry: &Entry) {
        let is_collective = entry.route == Route::Collective;
        let track = if is_collective { tracks.collectives } else { tracks.transfers };
        self.0.push((track, *entry, Instant::now()));
    }

    #[inline]
    pub(crate) fn end(&mut self) {
        if !self.0.is_empty() {
            self.emit();
        }
    }

    #[cold]
    fn emit(&mut self) {
        let now = Instant::now();
        for (track, entry, start) in self.0.drain(..) {
            let (Entry { number, method, .. }, bytes) = (entry, entry.signature.bytes);
            let (name, length) = (entry.name(), Microseconds(now - start));
            let what = format_args!(r#""call":"{entry}","number":{number},"bytes":{bytes}"#);
            let how = format_args!(
                r#""algorithm":"{}","protocol":"{}","channels":{}"#,
                method.algorithm(),
                method.protocol(),
                method.channels()
            );
            let args = format_args!(r#""args":{{{what},{how}}}"#);
            track.emit(start, format_args!(r#""ph":"X","dur":{length},"name":"{name}",{args}"#));
        }
    }
}

impl Drop for Spans {
    fn drop(&mut self) {
        self.end();
    }
}

struct Microseconds(Duration);

impl fmt::Display for Microseconds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{:03}", self.0.as_micros(), self.0.subsec_nanos() % 1000)
    }
}

/// Any text, as a JSON string.
struct Quoted<'a>(&'a str);

impl fmt::Display for Quoted<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_char('"')?;
        for character in self.0.chars() {
            match character {
                '"' | '\\' | ..' ' => write!(f, "\\u{:04x}", character as u32)?,
                _ => f.write_char(character)?,
            }
        }
        f.write_char('"')
    }
}
