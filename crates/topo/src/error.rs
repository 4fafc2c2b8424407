use std::{io, path::PathBuf};

/// Why a file could not be read, or a change could not be made.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The file could not be opened or read.
    #[error("cannot read {}: {cause}", path.display())]
    Io {
        /// The file.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// The file is broken, or past a limit.
    #[error("{file}: line {line}: {cause}")]
    Parse {
        /// The name that the text was given.
        file: String,
        /// Where, counted from 1.
        line: usize,
        /// What is wrong there.
        cause: String,
    },
    /// A value is malformed, or names something that the machine lacks.
    #[error("{0}")]
    Invalid(String),
}
