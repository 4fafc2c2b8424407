//! Where a run's words go: a table or JSON on standard output, and progress on a terminal.

use crate::progress::Progress;
use serde::Serialize;
use std::fs::File;
use std::io::{self, LineWriter, Write};
use std::os::fd::AsFd;

/// Writing to it writes the table.
pub(super) struct Output {
    table: Option<LineWriter<File>>,
    json: Option<File>,
    progress: Progress,
}

impl Output {
    /// With `json`, standard output is kept for it, and what the library logs goes to standard error.
    pub(super) fn new(json: bool) -> io::Result<Self> {
        let out: File = io::stdout().as_fd().try_clone_to_owned()?.into();
        let mut output = Self { progress: Progress::new(), ..Self::silent() };
        if !json {
            output.table = Some(LineWriter::new(out));
            return Ok(output);
        }
        // SAFETY: both descriptors are open, and stay so.
        if unsafe { libc::dup2(libc::STDERR_FILENO, libc::STDOUT_FILENO) } < 0 {
            return Err(io::Error::last_os_error());
        }
        output.json = Some(out);
        Ok(output)
    }

    pub(super) fn silent() -> Self {
        Self { table: None, json: None, progress: Progress::default() }
    }

    /// Shows, until anything else is written, that `done` of `all` steps are over and `next` is on.
    pub(super) fn progress(&mut self, done: usize, all: usize, next: impl std::fmt::Display) {
        self.progress.show(done, all, next);
    }

    /// Prints `report`, if JSON was asked for.
    pub(super) fn json(&mut self, report: &impl Serialize) -> io::Result<()> {
        self.progress.erase();
        let Some(json) = &mut self.json else { return Ok(()) };
        writeln!(json, "{}", serde_json::to_string_pretty(report)?)
    }
}

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.table.is_some() {
            self.progress.erase();
        }
        self.table.as_mut().map_or(Ok(bytes.len()), |table| table.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.table.as_mut().map_or(Ok(()), Write::flush)
    }
}

/// A size as the command line takes it: `64K`, `1.5M`.
pub(super) fn size(bytes: usize) -> String {
    let power = (bytes.max(1).ilog2() / 10).min(3);
    let number = format!("{:.2}", bytes as f64 / f64::from(1 << (10 * power)));
    format!(
        "{}{}",
        number.trim_end_matches('0').trim_end_matches('.'),
        ["", "K", "M", "G"][power as usize]
    )
}
