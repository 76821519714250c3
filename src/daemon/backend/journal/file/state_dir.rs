//! The state directory's lock, and whether the files that are open are still the ones in it.

use std::fs::{self, DirBuilder, File};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use rustix::fs::{AtFlags, CWD, FlockOperation, Mode, OFlags, StatxFlags, fcntl_lock, statx};
use rustix::io::Errno;

pub struct StateDir {
    pub path: PathBuf,
    pub journal: PathBuf,
    log: PathBuf,
    /// Holds the lock for as long as it is open.
    lock: File,
}

impl StateDir {
    /// Makes the directory if need be, and locks it.
    pub fn lock(path: &Path) -> anyhow::Result<Self> {
        let lock = lock(path)?;
        // A deploy may point a link above the directory elsewhere, which moves no journal.
        let path = match std::path::absolute(path)?.parent().zip(path.file_name()) {
            Some((parent, name)) => parent.canonicalize()?.join(name),
            None => path.canonicalize()?,
        };
        let journal = path.join("journal.db");
        Ok(Self { path, log: log_of(&journal), journal, lock })
    }

    /// Locks the directory again if its lock has gone, and says whether it had.
    pub fn relock(&mut self) -> anyhow::Result<bool> {
        if is_at(&self.lock, &self.path.join("lock")) {
            return Ok(false);
        }
        self.lock = lock(&self.path)?;
        Ok(true)
    }
}

/// Whether an open file is the one at a path.
pub fn is_at(file: &File, path: &Path) -> bool {
    let identity = |found: std::io::Result<fs::Metadata>| found.ok().map(|m| (m.dev(), m.ino()));
    identity(file.metadata()) == identity(fs::metadata(path))
}

/// What somebody else has done to the journal's files.
#[derive(Clone, PartialEq)]
pub enum Tampering {
    /// The journal is whole, at this path.
    Moved(PathBuf),
    /// The journal lives on only while it is open. Another file may be in its place.
    Deleted,
    /// The journal is in its place, and its log is not.
    LogGone,
    Overwritten,
}

/// The journal and its log, as the daemon left them.
pub struct Watch {
    /// Opened with `O_PATH`, since closing any other descriptor would drop SQLite's lock.
    files: [OwnedFd; 2],
    seen: [Option<Look>; 2],
}

#[derive(Clone, Copy, PartialEq)]
struct Look {
    /// The device and the inode.
    identity: (u32, u32, u64),
    size: u64,
    modified: Option<(i64, u32)>,
}

impl Look {
    /// Asking when a file was modified makes its next write update the inode, which the log's
    /// every sync would pay for.
    fn at(dir: impl AsFd, path: &Path, with_time: bool) -> Option<Self> {
        let time = if with_time { StatxFlags::MTIME } else { StatxFlags::empty() };
        let wanted = StatxFlags::INO | StatxFlags::SIZE | time;
        let found = statx(dir, path, AtFlags::EMPTY_PATH, wanted).ok()?;
        Some(Self {
            identity: (found.stx_dev_major, found.stx_dev_minor, found.stx_ino),
            size: found.stx_size,
            modified: with_time.then_some((found.stx_mtime.tv_sec, found.stx_mtime.tv_nsec)),
        })
    }
}

impl Watch {
    pub fn new(dir: &StateDir) -> std::io::Result<Self> {
        let open = |path| rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
        let mut watch = Self { files: [open(&dir.journal)?, open(&dir.log)?], seen: [None; 2] };
        watch.remember();
        Ok(watch)
    }

    /// Takes the files as they are now for the daemon's own work.
    pub fn remember(&mut self) {
        self.seen = [0, 1].map(|n| Look::at(&self.files[n], Path::new(""), n == 0));
    }

    pub fn tampering(&self, dir: &StateDir) -> Option<Tampering> {
        let now = [Look::at(CWD, &dir.journal, true), Look::at(CWD, &dir.log, false)];
        let is_ours = |n: usize| now[n].map(|l| l.identity) == self.seen[n].map(|l| l.identity);
        if now == self.seen {
            None
        } else if is_ours(0) {
            Some(if is_ours(1) { Tampering::Overwritten } else { Tampering::LogGone })
        } else {
            let path = fs::read_link(format!("/proc/self/fd/{}", self.files[0].as_raw_fd())).ok();
            let path = path.filter(|path| !path.to_string_lossy().ends_with(" (deleted)"));
            Some(path.map_or(Tampering::Deleted, Tampering::Moved))
        }
    }

    /// Whether the log in the directory is the one that is open.
    pub fn has_own_log(&self, dir: &StateDir) -> bool {
        Look::at(CWD, &dir.log, false).map(|l| l.identity) == self.seen[1].map(|l| l.identity)
    }
}

pub fn log_of(journal: &Path) -> PathBuf {
    journal.with_extension("db-wal")
}

/// A record lock belongs to this process alone. With `flock`, a task that is between fork and exec
/// when the daemon is killed would keep the next daemon out.
fn lock(dir: &Path) -> anyhow::Result<File> {
    let made = DirBuilder::new().recursive(true).mode(0o700).create(dir);
    made.with_context(|| format!("cannot create the state directory {}", dir.display()))?;
    let file = private(&dir.join("lock"))?;
    match fcntl_lock(&file, FlockOperation::NonBlockingLockExclusive) {
        Ok(()) => Ok(file),
        Err(Errno::AGAIN | Errno::ACCESS) => bail!(Locked(dir.into())),
        Err(error) => Err(error).with_context(|| format!("cannot lock {}", dir.display())),
    }
}

#[derive(Debug, thiserror::Error)]
#[error("another hotpool is already running on {}", .0.display())]
pub struct Locked(PathBuf);

pub fn private(path: &Path) -> anyhow::Result<File> {
    let mut options = File::options();
    options.read(true).write(true).create(true).truncate(false).mode(0o600);
    options.open(path).with_context(|| format!("cannot open {}", path.display()))
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    #[test]
    fn a_child_that_outlives_the_daemon_does_not_keep_its_lock() {
        let dir = tempfile::tempdir().unwrap();
        let inherited = super::lock(dir.path()).unwrap();
        let mut child = Command::new("sleep").arg("60").stdin(inherited).spawn().unwrap();
        let again = super::lock(dir.path());
        child.kill().unwrap();
        child.wait().unwrap();
        again.unwrap();
    }
}
