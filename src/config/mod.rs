//! From `pool.toml` to checked [`Settings`], and the difference between two of them.

mod check;
mod de;
mod diff;
mod error;
mod file;
mod handler;
mod machine;
mod settings;
mod values;

use std::path::Path;

pub(crate) use de::nearest;
pub(crate) use diff::diff_service;
pub use diff::{Change, diff};
pub use error::ConfigError;
pub(crate) use error::Fault;
#[cfg(feature = "daemon")]
pub use file::schema;
pub(crate) use machine::{head, open};
pub use settings::*;

/// The largest file, in bytes.
pub const MAX_FILE: usize = 1 << 20;
/// The most pools in a file.
pub const MAX_POOLS: usize = 1024;

/// Who will use the settings, which decides the defaults and what is checked.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    /// A program that runs its own tasks. The daemon's keys (`[service]`, `[nats]`, handlers and
    /// callbacks) must be well formed, and are otherwise ignored.
    Library,
    /// The daemon. Each pool needs a handler; programs are looked up and secrets are read.
    Daemon,
    /// A client of the daemon, whose user and environment may differ. Like `Daemon`, but programs
    /// and files are not looked up, and secrets are left empty.
    Client,
}

/// The text of a file, which must be UTF-8 and no larger than [`MAX_FILE`].
pub fn read(path: &Path) -> Result<String, ConfigError> {
    let bytes = open(path).and_then(|file| head(&file, MAX_FILE));
    decode(bytes.map_err(|error| ConfigError::new(path, unreadable(&error)))?, path)
}

pub(crate) fn unreadable(error: &std::io::Error) -> String {
    format!("cannot be read: {error}")
}

pub(crate) fn decode(bytes: Vec<u8>, path: &Path) -> Result<String, ConfigError> {
    check_size(bytes.len(), path)?;
    String::from_utf8(bytes).map_err(|error| ConfigError {
        line: Some(error::line_at(error.as_bytes(), error.utf8_error().valid_up_to())),
        ..ConfigError::new(path, "is not UTF-8: save it in that encoding")
    })
}

fn check_size(bytes: usize, path: &Path) -> Result<(), ConfigError> {
    if bytes > MAX_FILE { Err(ConfigError::new(path, "is larger than 1MiB")) } else { Ok(()) }
}

impl Settings {
    /// Reads and checks a file.
    pub fn load(path: impl AsRef<Path>, mode: Mode) -> Result<Self, ConfigError> {
        Self::parse(&read(path.as_ref())?, path, mode)
    }

    /// Checks the text of a file. `path` names it in errors, and relative paths start from its
    /// folder.
    pub fn parse(text: &str, path: impl AsRef<Path>, mode: Mode) -> Result<Self, ConfigError> {
        let path = path.as_ref();
        check_size(text.len(), path)?;
        if text.trim_start_matches('\u{feff}').trim().is_empty() {
            return Err(ConfigError::new(path, "is empty"));
        }
        let document = text.parse().map_err(|error| error::syntax(&error, text, path))?;
        let mut folder =
            std::path::absolute(path).map_err(|e| ConfigError::new(path, unreadable(&e)))?;
        folder.pop();
        let machine = machine::Machine { folder, mode };
        de::read(&toml::Value::Table(document))
            .and_then(|file| check::settings(file, &machine))
            .map_err(|fault| fault.locate(text, path))
    }
}
