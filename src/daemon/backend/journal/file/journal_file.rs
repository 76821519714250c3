//! The journal as a file that things happen to: it is deleted, moved or damaged, or its disk fills.

use std::fs::{self, File};
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, bail};

use super::loss::LossNotice;
use super::open::{self, Draft};
use super::snapshot::{Reader, Snapshots};
use super::space::Space;
use super::state_dir::{Locked, StateDir, Tampering, Watch, is_at, log_of, private};
use crate::daemon::backend::journal::store::{self, Store};
use crate::daemon::task::Timestamp;

pub struct JournalFile {
    pub store: Store,
    pub space: Space,
    pub loss: Arc<LossNotice>,
    dir: StateDir,
    watch: Watch,
    /// Names the tasks that are running. It stands for the directory's other files too: if it has
    /// gone with the journal, so have the token and the record of processes.
    running: File,
    link: Link,
    snapshots: Snapshots,
    /// Why a restart must come before any new task, if it must.
    needs_restart: Option<String>,
    /// Why the last repair failed, and the time of the next. Each may copy the whole journal.
    failed_repair: Option<(String, Instant)>,
}

/// Whether the store is the journal in the directory, as far as the daemon's own steps go.
enum Link {
    Open,
    /// The file in the directory is whole, and is yet to be opened.
    Closed,
    /// Another daemon has the directory. This says where the backlog has been saved.
    Evicted(String),
}

impl JournalFile {
    /// Opens the journal in a directory, making both if need be, and locks them.
    pub fn open(dir: &Path) -> anyhow::Result<Self> {
        let dir = StateDir::lock(dir)?;
        let store = open::open(&dir.journal).with_context(|| {
            format!("cannot use the journal {}, which is left as it was", dir.journal.display())
        })?;
        File::open(&dir.path)?.sync_all().context("cannot sync the state directory")?;
        let (space, watch) = (Space::new(&dir.path, &store)?, Watch::new(&dir)?);
        let (running, link) = (private(&dir.path.join("running"))?, Link::Open);
        let loss = Arc::new(LossNotice::beside(&dir.journal));
        loss.load();
        Ok(Self {
            store,
            space,
            loss,
            dir,
            watch,
            running,
            link,
            snapshots: Snapshots::default(),
            needs_restart: None,
            failed_repair: None,
        })
    }

    pub fn running(&self) -> std::io::Result<File> {
        self.running.try_clone()
    }

    pub fn needs_restart(&self) -> Option<&str> {
        self.needs_restart.as_deref()
    }

    /// Runs `write`, unless what it wrote would not be found by the next start. Then it says why.
    pub fn writing<T>(&mut self, write: impl FnOnce(&mut Self) -> T) -> Result<T, String> {
        self.fault().map_or(Ok(()), Err)?;
        let value = write(self);
        self.watch.remember();
        Ok(value)
    }

    fn fault(&self) -> Option<String> {
        let path = self.dir.journal.display();
        Some(match (&self.link, self.watch.tampering(&self.dir)) {
            (Link::Open, None) if !self.store.is_corrupt() => return None,
            (Link::Evicted(what), _) => what.clone(),
            (Link::Closed, _) => format!("{path} is being opened again"),
            (_, Some(Tampering::Moved(to))) => format!(
                "{path} was moved to {}; move it back, or stop hotpool and set state_dir to where it is",
                to.display()
            ),
            (_, Some(Tampering::Deleted)) => {
                format!(
                    "{path} was deleted or replaced; do not kill hotpool until it has saved the backlog"
                )
            }
            (_, Some(Tampering::LogGone)) => format!("{path}-wal was deleted or replaced"),
            (_, Some(Tampering::Overwritten)) => {
                format!("another program wrote to {path} or its log")
            }
            (_, None) => format!("{path} is damaged, and is being rebuilt"),
        })
    }

    /// Starts a backup of all that has been committed. `None` while another is under way.
    pub fn begin_backup(&mut self) -> Result<Option<Reader>, String> {
        let taken =
            self.writing(|file| file.snapshots.take(&file.dir, &mut file.store, &file.space));
        taken?.map_err(|error| format!("{error:#}"))
    }

    pub fn read_backup(&self, reader: &mut Reader) -> Result<Vec<u8>, String> {
        self.fault().map_or(Ok(()), Err)?;
        self.snapshots.read(&self.store, reader).map_err(|error| format!("{error:#}"))
    }

    pub fn review_backup(&mut self) -> store::Result<()> {
        self.snapshots.review(&self.dir, &self.store, &self.space)
    }

    /// Takes the lock again if only that has gone. SQLite's own keeps a second daemon out meanwhile.
    pub fn keep_lock(&mut self) {
        if let Ok(true) = self.dir.relock() {
            tracing::warn!("the lock in {} had gone, and is taken again", self.dir.path.display());
        }
    }

    /// Puts right whatever keeps [`writing`](Self::writing) from running, if it can.
    pub fn repair(&mut self, in_a_hurry: bool) -> Result<(), String> {
        let Some(fault) = self.fault() else { return Ok(()) };
        let began = Instant::now();
        if self.failed_repair.as_ref().is_none_or(|(_, next)| in_a_hurry || began >= *next) {
            let why = |error| format!("{fault}: {:#}", open::explain(error));
            self.failed_repair =
                self.try_repair().err().map(|e| (why(e), began + 10 * began.elapsed()));
        }
        self.failed_repair.as_ref().map(|(why, _)| why.clone()).or(self.fault()).map_or(Ok(()), Err)
    }

    fn try_repair(&mut self) -> anyhow::Result<()> {
        let path = self.dir.journal.clone();
        let repaired = match (&self.link, self.watch.tampering(&self.dir)) {
            (Link::Closed, _) => Ok(()),
            (Link::Evicted(_), _) | (_, Some(Tampering::Moved(_))) => return Ok(()),
            (_, Some(Tampering::Deleted)) => self.restore(),
            (_, Some(Tampering::LogGone)) => self.restart_log(),
            (_, Some(Tampering::Overwritten) | None) => open::rebuild(&mut self.store, &path),
        };
        if open::is_disconnected(&self.store) {
            self.link = Link::Closed;
        }
        self.loss.load();
        repaired?;
        if let Link::Closed = self.link {
            if !path.exists() {
                bail!("it has gone");
            }
            self.snapshots = Snapshots::default();
            self.store = open::reopen(&path)?;
            (self.space, self.watch) =
                (Space::new(&self.dir.path, &self.store)?, Watch::new(&self.dir)?);
            self.link = Link::Open;
        }
        Ok(())
    }

    /// Moves the log that is open into the journal, so that a new one can begin.
    fn restart_log(&mut self) -> anyhow::Result<()> {
        self.dir.relock()?;
        open::checkpoint(&self.store)?;
        open::remove_log(&self.dir.journal)?;
        Ok(open::disconnect(&mut self.store)?)
    }

    /// Writes a journal that has been deleted to the directory again.
    fn restore(&mut self) -> anyhow::Result<()> {
        let (path, now) = (self.dir.journal.clone(), Timestamp::now().millis());
        match self.dir.relock() {
            Err(error) if error.is::<Locked>() => {
                let saved = path.with_file_name(format!("saved-{now}.db"));
                Draft::write(&saved, |new| store::salvage(&self.store, new))?.0.install(&saved)?;
                self.link = Link::Evicted(format!(
                    "{} was deleted, and {error}; this daemon's backlog is saved as {}; stop this \
                     daemon, and run that file as journal.db in a state_dir of its own",
                    path.display(),
                    saved.display()
                ));
                return Ok(());
            }
            locked => locked?,
        };
        let (draft, losses) = Draft::write(&path, |new| store::salvage(&self.store, new))?;
        if path.exists() {
            let found = path.with_file_name(format!("found-{now}.db"));
            if !self.watch.has_own_log(&self.dir) && log_of(&path).exists() {
                fs::rename(log_of(&path), log_of(&found))?;
            }
            fs::rename(&path, &found)?;
            tracing::warn!(
                "the file that took the journal's place is now {}; to use it, stop hotpool first",
                found.display()
            );
        }
        draft.install(&path)?;
        open::disconnect(&mut self.store)?;
        tracing::warn!("saved the backlog to {} again{}", path.display(), open::describe(&losses));
        if !is_at(&self.running, &self.dir.path.join("running")) {
            let dir = self.dir.path.display();
            self.needs_restart = Some(format!(
                "{dir} was deleted or replaced; the backlog is saved there again; restart hotpool"
            ));
        }
        Ok(())
    }

    pub fn close(mut self) {
        if self.writing(|file| file.store.commit(Store::save_meta)).is_ok() {
            self.space.close(self.store);
        } else if let Some(Tampering::Moved(_)) = self.watch.tampering(&self.dir) {
            // It may have been moved without its log.
            let _ = open::checkpoint(&self.store);
        }
        // The lock lasts as long as the process, which has yet to remove its socket.
        std::mem::forget(self.dir);
    }
}
