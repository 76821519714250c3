//! Reads the file only when no writer is halfway through it.
//!
//! `workers = 16` cut off at `workers = 1` parses, so the text cannot tell. The evidence, best
//! first, is a lease from the kernel, then inotify's write and close events, then a second of quiet.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::{Duration, Instant, SystemTime};

use super::lease::{self, ReadLease};
use super::watch::{FileWatch, Writer};
use crate::config::{self, ConfigError, MAX_FILE};

/// How long a writer may keep the file open before that is reported.
const WRITER_PATIENCE: Duration = Duration::from_secs(2);
/// How long the file may be missing or empty, as it is midway through many editors' saves.
const GAP_PATIENCE: Duration = Duration::from_millis(500);
/// How old a change must be when nothing else says that its writer is done.
pub(super) const QUIET: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_millis(10);

/// One save of the file. With the time in it, saving the same bytes again makes another.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct Save {
    pub bytes: Vec<u8>,
    modified: SystemTime,
}

/// Why the file could not be read whole.
#[derive(Debug, Clone, PartialEq)]
pub(super) enum Unread {
    Busy,
    Failed(String),
}

impl From<io::Error> for Unread {
    fn from(error: io::Error) -> Self {
        Self::Failed(config::unreadable(&error))
    }
}

pub(super) type Reading = Result<Save, Unread>;

/// The text of a reading. `path` names the file in errors.
pub(super) fn text(reading: Reading, path: &Path) -> Result<String, ConfigError> {
    match reading {
        Ok(save) => config::decode(save.bytes, path),
        Err(Unread::Busy) => {
            Err(ConfigError::new(path, "is still being written, and applies once it is closed"))
        }
        Err(Unread::Failed(cause)) => Err(ConfigError::new(path, cause)),
    }
}

/// Refuses the mark of a writer that died or ran out of disk: the text has lost its final line
/// break, and stops partway through what that line was before.
pub(super) fn refuse_cut_short(old: &str, new: &str, path: &Path) -> Result<(), ConfigError> {
    let Some((index, last)) = new.split('\n').enumerate().last() else { return Ok(()) };
    let lost = old.lines().nth(index).and_then(|line| line.strip_prefix(last));
    let was_more = lost.is_some_and(|lost| lost.starts_with(|c: char| c.is_ascii_alphanumeric()));
    if was_more && old.ends_with('\n') && !last.trim().is_empty() {
        let cause = "stops partway through this line, as if its writer had died; if it is whole, \
            end it with a line break";
        return Err(ConfigError { line: Some(index + 1), ..ConfigError::new(path, cause) });
    }
    Ok(())
}

pub(super) struct FileReader {
    pub path: PathBuf,
    pub watch: Option<FileWatch>,
    /// Off only in tests, whose user owns every file.
    pub leases: bool,
    /// The last whole save.
    last: Option<Save>,
}

impl FileReader {
    pub fn new(path: PathBuf) -> Self {
        Self { path, watch: None, leases: true, last: None }
    }

    /// The file as it stands, whole or not.
    pub fn peek(&self) -> Reading {
        contents(&config::open(&self.path)?)
    }

    /// The file, waiting a little for a save in progress.
    pub fn read(&mut self) -> Reading {
        let started = Instant::now();
        loop {
            let reading = self.try_read();
            let patience = match &reading {
                Ok(save) if !save.bytes.is_empty() => return reading,
                Err(Unread::Busy) => WRITER_PATIENCE,
                _ => GAP_PATIENCE,
            };
            if started.elapsed() >= patience {
                return reading;
            }
            sleep(RETRY);
        }
    }

    fn try_read(&mut self) -> Reading {
        let mut writer = || self.watch.as_mut().map(FileWatch::writer).unwrap_or_default();
        let before = writer();
        let file = config::open(&self.path)?;
        let save = match if self.leases { lease::take(&file) } else { ReadLease::Unknown } {
            ReadLease::Held(_guard) => contents(&file)?,
            ReadLease::Busy => return Err(Unread::Busy),
            ReadLease::Unknown => {
                let save = contents(&file)?;
                if self.last.as_ref().is_some_and(|last| last.bytes == save.bytes) {
                    return Ok(save);
                }
                // A write shows in the file a moment before its event is queued.
                sleep(RETRY);
                let whole = match before.0 {
                    Writer::Done => true,
                    Writer::Open => false,
                    Writer::Unseen => !save.modified.elapsed().is_ok_and(|age| age < QUIET),
                };
                if !whole || writer() != before {
                    return Err(Unread::Busy);
                }
                save
            }
        };
        if let Some(watch) = &self.watch {
            watch.consume(before.1);
        }
        self.last = Some(save.clone());
        Ok(save)
    }
}

fn contents(file: &File) -> Reading {
    Ok(Save { bytes: config::head(file, MAX_FILE)?, modified: file.metadata()?.modified()? })
}
