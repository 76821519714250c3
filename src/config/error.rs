//! Why a file was refused.

use std::fmt;
use std::path::{Path, PathBuf};

/// Why a file was refused, written for whoever must fix it:
/// `pool.toml:14: pools.mail.workers is -1, expected 0 or more`. It never holds a secret.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct ConfigError {
    /// The file, as its path was given.
    pub path: PathBuf,
    /// The line at fault, counted from 1.
    pub line: Option<usize>,
    /// The dotted key at fault.
    pub key: Option<String>,
    /// What is wrong. After a key it continues the sentence: `is -1, expected 0 or more`.
    pub cause: String,
}

impl ConfigError {
    /// A fault of the file as a whole.
    pub fn new(path: &Path, cause: impl fmt::Display) -> Self {
        Self { path: path.into(), line: None, key: None, cause: cause.to_string() }
    }
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:", self.path.display())?;
        if let Some(line) = self.line {
            write!(f, "{line}:")?;
        }
        if let Some(key) = &self.key {
            write!(f, " {key}")?;
        }
        write!(f, " {}", self.cause)
    }
}

impl std::error::Error for ConfigError {}
