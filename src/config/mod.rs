//! From `pool.toml` to checked [`Settings`], and the difference between two of them.

mod diff;
mod error;
mod settings;

use std::path::Path;

pub use diff::{Change, diff};
pub use error::ConfigError;
pub use settings::*;

/// Who will use the settings, which decides the defaults and what is checked.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    /// A program that runs its own tasks. Keys that only the daemon honours are refused.
    Library,
    /// The daemon. Each pool needs a handler; programs are looked up and secrets are read.
    Daemon,
    /// A client of the daemon, whose user and environment may differ. Like `Daemon`, but programs
    /// and files are not looked up, and secrets are left empty.
    Client,
}

impl Settings {
    /// Reads and checks a file.
    pub fn load(path: impl AsRef<Path>, mode: Mode) -> Result<Self, ConfigError> {
        todo!("{:?} {mode:?}", path.as_ref())
    }

    /// Checks the text of a file. `path` names it in errors, and relative paths start from its
    /// folder.
    pub fn parse(text: &str, path: impl AsRef<Path>, mode: Mode) -> Result<Self, ConfigError> {
        todo!("{text} {:?} {mode:?}", path.as_ref())
    }
}
