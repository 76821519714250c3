//! Keeps `journal.db` as it is for a backup, while commits go on.
//!
//! A commit writes only to the log, and only a checkpoint changes the journal's own file. So after
//! one checkpoint, and until the next, that file alone is the whole journal at one moment.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Weak};

use anyhow::{Context, ensure};

use super::open::checkpoint;
use super::space::Space;
use super::state_dir::{StateDir, log_of};
use crate::daemon::backend::journal::store::Store;

/// A backup is given up once the log has grown to this, or to what its volume has left.
const MOST_LOG_BYTES: u64 = 1 << 30;
/// A log grows to this with no backup too.
const USUAL_LOG_BYTES: u64 = 16 << 20;
/// The bytes that are read between two commits.
const BLOCK: u64 = 1 << 20;

/// A reader's place in a snapshot. Dropping it ends the snapshot.
pub struct Reader {
    pub left: u64,
    offset: u64,
    own: Arc<()>,
}

#[derive(Default)]
pub struct Snapshots {
    /// Open for as long as the store is, since to close it would drop SQLite's lock on the file.
    file: Option<File>,
    reader: Option<Weak<()>>,
}

impl Snapshots {
    /// `None` while another is being read.
    pub fn take(
        &mut self,
        dir: &StateDir,
        store: &mut Store,
        space: &Space,
    ) -> anyhow::Result<Option<Reader>> {
        self.review(dir, store, space)?;
        if self.reader.is_some() {
            return Ok(None);
        }
        let file = match &self.file {
            Some(file) => file,
            None => self.file.insert(File::open(&dir.journal)?),
        };
        store.save_with_gap_in_numbers()?;
        checkpoint(store)?;
        let reader = Reader { left: file.metadata()?.len(), offset: 0, own: Arc::default() };
        self.reader = Some(Arc::downgrade(&reader.own));
        space.checkpoint_by_itself(store, false)?;
        store.is_frozen.set(true);
        store.commit(Store::save_meta)?;
        Ok(Some(reader))
    }

    pub fn read(&self, store: &Store, reader: &mut Reader) -> anyhow::Result<Vec<u8>> {
        let is_own =
            self.reader.as_ref().is_some_and(|own| own.as_ptr() == Arc::as_ptr(&reader.own));
        ensure!(
            is_own && store.is_frozen.get(),
            "the journal could not be kept still any longer; take the backup over a faster link, \
             under less load or with more room on the journal's volume"
        );
        let mut block = vec![0; reader.left.min(BLOCK) as usize];
        self.file
            .as_ref()
            .context("the journal is closed")?
            .read_exact_at(&mut block, reader.offset)?;
        (reader.offset, reader.left) = (reader.offset + BLOCK, reader.left.saturating_sub(BLOCK));
        Ok(block)
    }

    /// Lets checkpoints go on once the reader has gone, or the log has grown too long.
    pub fn review(&mut self, dir: &StateDir, store: &Store, space: &Space) -> rusqlite::Result<()> {
        let Some(reader) = &self.reader else { return Ok(()) };
        let log = fs::metadata(log_of(&dir.journal)).map_or(0, |log| log.len());
        let most = space.available().clamp(USUAL_LOG_BYTES, MOST_LOG_BYTES);
        if reader.strong_count() == 0 || !store.is_frozen.get() || log > most {
            store.is_frozen.set(false);
            space.checkpoint_by_itself(store, true)?;
            self.reader = None;
        }
        Ok(())
    }
}
