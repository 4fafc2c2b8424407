//! A line on a terminal that says how far a long command has come.

use std::io::{self, IsTerminal, Write};

/// Goes back to the start of the line, and clears it.
const ERASE: &str = "\r\x1b[K";
const BAR: usize = 20;

/// The default shows nothing. Dropping one erases its line.
#[derive(Default)]
pub(crate) struct Progress {
    has_terminal: bool,
    is_shown: bool,
}

impl Progress {
    /// On standard error, if that is a terminal.
    pub(crate) fn new() -> Self {
        let is_dumb = std::env::var_os("TERM").is_some_and(|term| term == "dumb");
        Self { has_terminal: io::stderr().is_terminal() && !is_dumb, is_shown: false }
    }

    /// Shows that `done` of `all` steps are over, and `next` is on.
    pub(crate) fn show(&mut self, done: usize, all: usize, next: impl std::fmt::Display) {
        if self.has_terminal {
            let bar = "=".repeat(BAR * done / all.max(1));
            let _ = write!(io::stderr(), "{ERASE}[{bar:BAR$}] {}/{all} {next}", done + 1);
            self.is_shown = true;
        }
    }

    pub(crate) fn erase(&mut self) {
        if std::mem::take(&mut self.is_shown) {
            let _ = write!(io::stderr(), "{ERASE}");
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.erase();
    }
}
