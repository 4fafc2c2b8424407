//! Log lines in NCCL's format. Logging takes no lock, so it works in a freshly forked child.

use crate::names::named_enum;
use std::cell::Cell;
use std::fmt;
use std::fs::File;
use std::io::Write;
use std::mem::ManuallyDrop;
use std::os::fd::{FromRawFd, IntoRawFd};
use std::os::unix::fs::OpenOptionsExt;
use std::panic::Location;
use std::sync::atomic::{AtomicI32, AtomicU8, AtomicU32, AtomicU64, Ordering::Relaxed};

named_enum! {
    /// How much is logged; each level includes those before it. Errors are printed at all levels.
    Level {
        None = "NONE",
        Version = "VERSION",
        Warn = "WARN",
        Info = "INFO",
        Abort = "ABORT",
        Trace = "TRACE",
    }
}

named_enum! {
    /// The part of the library that an `INFO` or `TRACE` line comes from. The numbers are the bits
    /// that NCCL's plugins pass to their logger.
    Subsystem {
        Init = "INIT",
        Coll = "COLL",
        P2p = "P2P",
        Shm = "SHM",
        Net = "NET",
        Graph = "GRAPH",
        Tuning = "TUNING",
        Env = "ENV",
        Alloc = "ALLOC",
        Call = "CALL",
        Proxy = "PROXY",
        Nvls = "NVLS",
        Bootstrap = "BOOTSTRAP",
        Reg = "REG",
        Profile = "PROFILE",
        Ras = "RAS",
        Destroy = "DESTROY",
    }
}

const NO_FILE: i32 = -1;
static LEVEL: AtomicU8 = AtomicU8::new(Level::Warn as u8);
static SUBSYSTEMS: AtomicU32 = AtomicU32::new(0);
static FILE: AtomicI32 = AtomicI32::new(NO_FILE);
/// A hash of the path behind `FILE`, so that each communicator does not truncate it again.
static FILE_PATH: AtomicU64 = AtomicU64::new(0);

thread_local! {
    static DEVICE: Cell<u32> = const { Cell::new(0) };
}

/// Sets the GPU number that this thread's lines show.
pub fn set_device(number: u32) {
    DEVICE.set(number);
}

/// `pattern` with the host's name for each `%h`, and the process id for each `%p`.
pub fn expand_path(pattern: &str) -> String {
    pattern.replace("%p", &std::process::id().to_string()).replace("%h", &host_name())
}

/// Sets the level, the mask of [`Subsystem`]s, and the file, as [`expand_path`] takes it.
pub fn configure(level: Option<Level>, subsystems: u32, file: Option<&str>) {
    // Warnings show unless the user asks for silence; VERSION only adds the version line.
    let shown = level.filter(|&level| level != Level::Version).unwrap_or(Level::Warn);
    LEVEL.store(shown as u8, Relaxed);
    SUBSYSTEMS.store(subsystems, Relaxed);
    let Some(file) = file else { return };
    let path = expand_path(file);
    let hash = crate::stable_hash(path.as_bytes());
    if FILE_PATH.swap(hash, Relaxed) != hash {
        // Appending keeps the lines whole where several processes name one file.
        let flags = libc::O_APPEND;
        match File::options()
            .write(true)
            .create(true)
            .truncate(true)
            .custom_flags(flags)
            .open(&path)
        {
            // The previous file stays open: another thread may be writing to it.
            Ok(file) => FILE.store(file.into_raw_fd(), Relaxed),
            Err(cause) => warn(format_args!("NCCL_DEBUG_FILE: cannot write {path}: {cause}")),
        }
    }
}

/// Whether lines of this level and subsystem are wanted.
#[inline]
pub fn enabled(level: Level, subsystem: Subsystem) -> bool {
    LEVEL.load(Relaxed) >= level as u8 && SUBSYSTEMS.load(Relaxed) >> subsystem as u8 & 1 == 1
}

/// Prints an error on standard error, and in the log file if there is one.
#[track_caller]
pub fn error(message: fmt::Arguments<'_>) {
    error_from(Location::caller(), message);
}

/// As [`error`], for one that arose elsewhere.
pub fn error_from(origin: &Location<'_>, message: fmt::Arguments<'_>) {
    let line = warning(origin, message);
    write(libc::STDERR_FILENO, &line);
    if FILE.load(Relaxed) != NO_FILE {
        write(FILE.load(Relaxed), &line);
    }
}

/// Prints a warning, unless `NCCL_DEBUG` is `NONE`.
#[track_caller]
pub fn warn(message: fmt::Arguments<'_>) {
    if LEVEL.load(Relaxed) >= Level::Warn as u8 {
        write(file_or(libc::STDERR_FILENO), &warning(Location::caller(), message));
    }
}

/// Prints text of many lines at once, whatever the level: in the log file, or on standard error.
pub fn dump(message: fmt::Arguments<'_>) {
    let start = line_start();
    let line = |line| format!("{start} NCCL INFO {line}\n");
    write(file_or(libc::STDERR_FILENO), &message.to_string().lines().map(line).collect::<String>());
}

/// Prints a line whatever the level; see [`info!`](crate::info).
pub fn print(level: Level, message: fmt::Arguments<'_>) {
    write(file_or(libc::STDOUT_FILENO), &format!("{} NCCL {level} {message}\n", line_start()));
}

/// Logs at `INFO` for a [`Subsystem`]: `info!(Init, "rank {rank}")`.
#[macro_export]
macro_rules! info {
    ($subsystem:ident, $($message:tt)*) => {
        if $crate::log::enabled($crate::log::Level::Info, $crate::log::Subsystem::$subsystem) {
            $crate::log::print($crate::log::Level::Info, format_args!($($message)*))
        }
    };
}

/// Logs a warning.
#[macro_export]
macro_rules! warn {
    ($($message:tt)*) => { $crate::log::warn(format_args!($($message)*)) };
}

/// This host's name, up to the first dot.
pub fn host_name() -> String {
    let name = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
    name.trim().split('.').next().filter(|name| !name.is_empty()).unwrap_or("localhost").into()
}

fn warning(origin: &Location<'_>, message: fmt::Arguments<'_>) -> String {
    let file = origin.file().rsplit("/src/").next().unwrap_or_default();
    format!("{} {file}:{} NCCL WARN {message}\n", line_start(), origin.line())
}

fn line_start() -> String {
    // SAFETY: gettid takes no arguments and cannot fail.
    let thread = unsafe { libc::syscall(libc::SYS_gettid) };
    format!("{}:{}:{thread} [{}]", host_name(), std::process::id(), DEVICE.get())
}

fn file_or(stream: i32) -> i32 {
    Some(FILE.load(Relaxed)).filter(|&file| file != NO_FILE).unwrap_or(stream)
}

fn write(descriptor: i32, line: &str) {
    // SAFETY: the descriptor is a standard stream or our log file, and is only borrowed.
    let mut file = ManuallyDrop::new(unsafe { File::from_raw_fd(descriptor) });
    // A closed or full log is no reason to fail a job.
    let _ = file.write_all(line.as_bytes());
}
