//! Reads the text of a file, within a bound.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use super::error::{self, ConfigError};

/// The largest file, in bytes.
pub const MAX_FILE: usize = 1 << 20;

/// The text of a file, which must be UTF-8 and no larger than [`MAX_FILE`].
pub fn read(path: &Path) -> Result<String, ConfigError> {
    let bytes = open(path).and_then(|file| head(&file, MAX_FILE));
    decode(bytes.map_err(|error| ConfigError::new(path, unreadable(&error)))?, path)
}

pub(crate) fn unreadable(error: &io::Error) -> String {
    format!("cannot be read: {error}")
}

pub(crate) fn decode(bytes: Vec<u8>, path: &Path) -> Result<String, ConfigError> {
    check_size(bytes.len(), path)?;
    String::from_utf8(bytes).map_err(|error| ConfigError {
        line: Some(error::line_at(error.as_bytes(), error.utf8_error().valid_up_to())),
        ..ConfigError::new(path, "is not UTF-8: save it in that encoding")
    })
}

pub(super) fn check_size(bytes: usize, path: &Path) -> Result<(), ConfigError> {
    if bytes > MAX_FILE { Err(ConfigError::new(path, "is larger than 1MiB")) } else { Ok(()) }
}

/// Opens a regular file. A pipe or a device, which could block for ever, is refused.
pub(crate) fn open(path: &Path) -> io::Result<File> {
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    if file.metadata()?.is_file() { Ok(file) } else { Err(io::Error::other("not a regular file")) }
}

/// The first bytes of a file: one more than `limit`, if it is larger than that.
pub(crate) fn head(file: &File, limit: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.take(limit as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}
