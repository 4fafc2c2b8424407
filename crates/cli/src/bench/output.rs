//! Where a run's words go: a table or JSON on standard output, and progress on a terminal.

use serde::Serialize;
use std::fs::File;
use std::io::{self, IsTerminal, LineWriter, Write};
use std::os::fd::AsFd;

/// Goes back to the start of the line, and clears it.
const ERASE: &str = "\r\x1b[K";
const BAR: usize = 20;

/// Writing to it writes the table.
pub(super) struct Output {
    table: Option<LineWriter<File>>,
    json: Option<File>,
    has_terminal: bool,
    shows_progress: bool,
}

impl Output {
    /// With `json`, standard output is kept for it, and what the library logs goes to standard error.
    pub(super) fn new(json: bool) -> io::Result<Self> {
        let out: File = io::stdout().as_fd().try_clone_to_owned()?.into();
        let mut output = Self::silent();
        output.has_terminal = io::stderr().is_terminal()
            && std::env::var_os("TERM").is_none_or(|term| term != "dumb");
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
        Self { table: None, json: None, has_terminal: false, shows_progress: false }
    }

    /// Shows, until anything else is written, that `done` of `all` steps are over and `next` is on.
    pub(super) fn progress(&mut self, done: usize, all: usize, next: impl std::fmt::Display) {
        if self.has_terminal {
            let bar = "=".repeat(BAR * done / all.max(1));
            let _ = write!(io::stderr(), "{ERASE}[{bar:BAR$}] {}/{all} {next}", done + 1);
            self.shows_progress = true;
        }
    }

    /// Prints `report`, if JSON was asked for.
    pub(super) fn json(&mut self, report: &impl Serialize) -> io::Result<()> {
        self.erase_progress();
        let Some(json) = &mut self.json else { return Ok(()) };
        writeln!(json, "{}", serde_json::to_string_pretty(report)?)
    }

    fn erase_progress(&mut self) {
        if std::mem::take(&mut self.shows_progress) {
            let _ = write!(io::stderr(), "{ERASE}");
        }
    }
}

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.table.is_some() {
            self.erase_progress();
        }
        self.table.as_mut().map_or(Ok(bytes.len()), |table| table.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.table.as_mut().map_or(Ok(()), Write::flush)
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        self.erase_progress();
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
