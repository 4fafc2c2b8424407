//! Where settings' text comes from: the environment, then the user's file, then the system's.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::{env, fmt, fs, io};

/// No file of settings is this long; a path that names something else must not fill memory.
const FILE_LIMIT: u64 = 1 << 20;

/// Where a value was found.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Origin {
    /// The process's environment.
    Environment,
    /// A file, and the line in it.
    File(PathBuf, usize),
    /// The program's own code.
    Program,
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Environment => f.write_str("environment"),
            Self::File(path, line) => write!(f, "{}:{line}", path.display()),
            Self::Program => f.write_str("program"),
        }
    }
}

/// A variable that is set.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Variable {
    /// Its text, trimmed and not empty.
    pub value: String,
    /// Where it was found.
    pub origin: Origin,
}

/// Names and their text, not yet interpreted.
#[derive(Clone, Debug, Default)]
pub struct Variables {
    entries: BTreeMap<String, Variable>,
    /// Files and lines that could not be read.
    pub(super) problems: Vec<String>,
}

impl Variables {
    /// Reads the environment, `NCCL_CONF_FILE` or `~/.nccl.conf`, and `/etc/nccl.conf`.
    pub fn load() -> Self {
        let mut variables = Self::default();
        for (name, value) in env::vars_os() {
            let name = name.to_string_lossy();
            if super::review::is_meant_for_us(&name) {
                variables.insert(&name, &value.to_string_lossy(), Origin::Environment);
            }
        }
        match (variables.get("NCCL_CONF_FILE").map(PathBuf::from), env::home_dir()) {
            (Some(path), _) => variables.add_file(&path, true),
            (None, Some(home)) => variables.add_file(&home.join(".nccl.conf"), false),
            (None, None) => {}
        }
        variables.add_file(Path::new("/etc/nccl.conf"), false);
        variables
    }

    /// The text of `name`, if it is set.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.entries.get(name).map(|variable| variable.value.as_str())
    }

    /// Sets `name`, overriding all other origins; an empty value unsets it.
    pub fn set(&mut self, name: &str, value: &str) {
        self.insert(name, value, Origin::Program);
    }

    /// All that are set, by name.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &Variable)> {
        self.entries.iter().map(|(name, variable)| (name.as_str(), variable))
    }

    /// Files and lines that could not be read.
    pub fn problems(&self) -> &[String] {
        &self.problems
    }

    fn insert(&mut self, name: &str, value: &str, origin: Origin) {
        match value.trim() {
            "" => self.entries.remove(name),
            value => self.entries.insert(name.into(), Variable { value: value.into(), origin }),
        };
    }

    fn add_file(&mut self, path: &Path, named_by_user: bool) {
        let mut bytes = Vec::new();
        match fs::File::open(path).and_then(|f| f.take(FILE_LIMIT + 1).read_to_end(&mut bytes)) {
            Ok(length) if length as u64 <= FILE_LIMIT => self.add_text(path, &bytes),
            Ok(_) => self.problems.push(format!("{} is over 1 MiB; ignored", path.display())),
            Err(cause) if cause.kind() == io::ErrorKind::NotFound && !named_by_user => {}
            Err(cause) => self.problems.push(format!("cannot read {}: {cause}", path.display())),
        }
    }

    /// Adds a file's entries beneath those already present. Within a file the last one wins.
    pub(super) fn add_text(&mut self, path: &Path, bytes: &[u8]) {
        let mut file = Self::default();
        let text = decode(bytes).replace("\r\n", "\n");
        for (line, number) in text.split(['\n', '\r']).zip(1..) {
            let line = line.trim_start_matches('\u{feff}').trim();
            if line.is_empty() || line.starts_with('#') {
                continue;
            }
            let origin = Origin::File(path.into(), number);
            match assignment(line) {
                Some((name, value)) => file.insert(name, value, origin),
                None => self.problems.push(format!("{origin}: expected NAME=VALUE; ignored")),
            }
        }
        file.entries.append(&mut self.entries);
        self.entries = file.entries;
    }
}

/// UTF-8, or UTF-16 as Windows editors save it.
fn decode(bytes: &[u8]) -> String {
    let unit: fn([u8; 2]) -> u16 = match bytes {
        [0xff, 0xfe, ..] | [1..=0x7f, 0, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] | [0, 1..=0x7f, ..] => u16::from_be_bytes,
        _ => return String::from_utf8_lossy(bytes).into_owned(),
    };
    let units: Vec<u16> = bytes.as_chunks().0.iter().map(|&pair| unit(pair)).collect();
    String::from_utf16_lossy(&units)
}

/// `NAME=VALUE`, also as a shell script would have it: with `export`, quotes or a comment.
fn assignment(line: &str) -> Option<(&str, &str)> {
    let (name, value) = line.split_once('=')?;
    let name = match name.split_whitespace().collect::<Vec<_>>()[..] {
        [name] | ["export", name] => name,
        _ => return None,
    };
    if !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
        || value.contains('\0')
    {
        return None;
    }
    let quoted = |quote| Some(value.trim().strip_prefix(quote)?.split_once(quote)?.0);
    let bare = || [" #", "\t#"].iter().fold(value, |v, mark| v.split(mark).next().unwrap_or(v));
    Some((name, quoted('"').or_else(|| quoted('\'')).unwrap_or_else(bare)))
}
