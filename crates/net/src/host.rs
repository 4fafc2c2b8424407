//! What a host lends to a back end: its log and its settings.

use std::fmt::{self, Display};
use std::sync::Arc;

/// How much a log line matters. These are `NCCL_DEBUG`'s levels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    /// Something that the user should put right.
    Warn,
    /// What was found and chosen.
    Info,
    /// Detail for debugging.
    Trace,
}

type Log = dyn Fn(Level, &str) + Send + Sync;
type LookUp = dyn Fn(&str) -> Option<String> + Send + Sync;

/// The host's logger and settings. Cheap to clone; a back end may keep it.
#[derive(Clone)]
pub struct Host {
    log: Arc<Log>,
    look_up: Arc<LookUp>,
}

impl Host {
    /// A host that logs through `log` and finds settings, by full name, through `look_up`.
    pub fn new(
        log: impl Fn(Level, &str) + Send + Sync + 'static,
        look_up: impl Fn(&str) -> Option<String> + Send + Sync + 'static,
    ) -> Self {
        Self { log: Arc::new(log), look_up: Arc::new(look_up) }
    }

    /// A host with just these settings, which prints warnings on standard error. For tests and
    /// tools.
    pub fn with_settings(settings: &[(&str, &str)]) -> Self {
        let settings: Vec<_> =
            settings.iter().map(|&(k, v)| (k.to_owned(), v.to_owned())).collect();
        Self::new(
            |level, line| {
                if level == Level::Warn {
                    eprintln!("warning: {line}");
                }
            },
            move |name| settings.iter().rfind(|(k, _)| k == name).map(|(_, v)| v.clone()),
        )
    }

    /// The value of a setting such as `NCCL_SOCKET_IFNAME`, without surrounding space. An empty
    /// one is unset.
    pub fn setting(&self, name: &str) -> Option<String> {
        let value = (self.look_up)(name)?;
        Some(value.trim().to_owned()).filter(|value| !value.is_empty())
    }

    /// Logs one line.
    pub fn log(&self, level: Level, line: impl Display) {
        (self.log)(level, &line.to_string());
    }

    /// Logs one line at [`Level::Warn`].
    pub fn warn(&self, line: impl Display) {
        self.log(Level::Warn, line);
    }

    /// Logs one line at [`Level::Info`].
    pub fn info(&self, line: impl Display) {
        self.log(Level::Info, line);
    }
}

impl fmt::Debug for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Host").finish_non_exhaustive()
    }
}
