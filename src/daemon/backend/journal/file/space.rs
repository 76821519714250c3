//! The journal's room on its volume: gives freed pages back, and goes on when the volume is full.
//!
//! Deleting rows takes writes, so a volume that is nearly full gets a file `reserve`, which is let
//! go when it is full. From then on the journal is confined: it keeps its size, and makes room
//! within it from its oldest history. It gives the volume nothing more, since whatever has filled
//! that would take it too.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::fs::{FallocateFlags, fallocate, statvfs};
use rustix::io::Errno;

use super::open::{checkpoint, close};
use super::state_dir::private;
use crate::daemon::backend::journal::store::{PAGE, Result, Store};

/// The most that one commit writes, on all but small volumes.
const COMMIT_BYTES: u64 = 4 << 20;
/// A volume with less than this free gets a reserve.
const NEARLY_FULL: u64 = 1 << 30;
/// The reserve's size is a multiple of this.
const RESERVE_STEP: u64 = 256 << 10;
/// How long pages must have been free before they are given back, since a burst may want them again.
const UNUSED_FOR: Duration = Duration::from_secs(2);
/// About the longest that one step of giving back takes.
const SHRINK_STEP: Duration = Duration::from_millis(20);

pub struct Space {
    reserve: PathBuf,
    volume_bytes: u64,
    /// The size of a commit, and that of the log at which it is moved into the journal.
    unit: u64,
    /// The most pages that the journal may have, while it is confined.
    ceiling: Option<u64>,
    /// Since when the journal has had pages to give back.
    loose_since: Option<Instant>,
}

/// The journal's pages.
struct Pages {
    all: u64,
    free: u64,
}

impl Pages {
    fn of(store: &Store) -> Result<Self> {
        let (all, free) =
            (store.number("PRAGMA page_count")?, store.number("PRAGMA freelist_count")?);
        Ok(Self { all: all as u64, free: free.min(all) as u64 })
    }

    fn used_bytes(&self) -> u64 {
        (self.all - self.free) * PAGE as u64
    }
}

impl Space {
    pub fn new(dir: &Path, store: &Store) -> Result<Self> {
        // Some filesystems report no size.
        let size = statvfs(dir).map(|volume| volume.f_blocks * volume.f_frsize);
        let volume_bytes = size.ok().filter(|size| *size > 0).unwrap_or(u64::MAX);
        let unit = (volume_bytes / 32).clamp(64 << 10, COMMIT_BYTES);
        store.db.execute_batch(&format!("PRAGMA journal_size_limit = {}", 2 * unit))?;
        let reserve = dir.join("reserve");
        let space = Self { reserve, volume_bytes, unit, ceiling: None, loose_since: None };
        space.checkpoint_by_itself(store, true).map(|()| space)
    }

    /// Whether SQLite moves the log into the journal whenever a commit leaves it long.
    pub fn checkpoint_by_itself(&self, store: &Store, on: bool) -> Result<()> {
        let pages = if on { self.unit / PAGE as u64 } else { 0 };
        store.db.execute_batch(&format!("PRAGMA wal_autocheckpoint = {pages}"))
    }

    pub fn is_confined(&self) -> bool {
        self.ceiling.is_some()
    }

    /// About the most that the next commit should write.
    pub fn commit_bytes(&self) -> usize {
        (if self.is_confined() { self.unit / 4 } else { self.unit }) as usize
    }

    pub fn available(&self) -> u64 {
        let volume = statvfs(self.reserve.with_file_name(".")).ok().filter(|v| v.f_blocks > 0);
        volume.map_or(u64::MAX, |volume| volume.f_bavail * volume.f_frsize)
    }

    /// Enough to move a full log into the journal, and then to write a few commits.
    fn reserve_bytes(&self, pages: &Pages) -> u64 {
        let bytes = pages.used_bytes().min(4 * COMMIT_BYTES).min(self.volume_bytes / 5);
        bytes - bytes % RESERVE_STEP
    }

    /// Keeps the reserve at its size, and confines the journal or frees it as the volume requires.
    pub fn review(&mut self, store: &Store) -> Result<()> {
        let (available, wanted) = (self.available(), self.reserve_bytes(&Pages::of(store)?));
        if self.is_confined() {
            if available < 2 * wanted + 4 * self.unit {
                return Ok(());
            }
            self.set_ceiling(store, None)?;
            tracing::info!("the journal's volume has room again");
        }
        if available >= NEARLY_FULL + wanted {
            let _ = fs::remove_file(&self.reserve);
        } else if available < NEARLY_FULL && self.fill_reserve(wanted) == Err(Errno::NOSPC) {
            self.confine(store)?;
        }
        Ok(())
    }

    /// It grows in steps, so that it gets what there is. Not every filesystem can allocate.
    fn fill_reserve(&self, bytes: u64) -> rustix::io::Result<()> {
        let held = fs::metadata(&self.reserve).map_or(0, |file| file.len());
        let Some(Ok(file)) = (held < bytes).then(|| private(&self.reserve)) else { return Ok(()) };
        let mut steps = (held..bytes).step_by(RESERVE_STEP as usize);
        steps.try_for_each(|at| fallocate(&file, FallocateFlags::empty(), at, RESERVE_STEP))
    }

    /// Closes the journal, and keeps the room of its log for the next start.
    pub fn close(&self, store: Store) {
        let wanted = Pages::of(&store).map_or(0, |pages| self.reserve_bytes(&pages));
        close(store);
        if self.available() < NEARLY_FULL {
            let _ = self.fill_reserve(wanted);
        }
    }

    /// Answers a volume that is full: empties the log, and has the journal grow no more.
    pub fn confine(&mut self, store: &Store) -> Result<()> {
        let _ = fs::remove_file(&self.reserve);
        checkpoint(store)?;
        if !self.is_confined() {
            self.confine_to_size(store)?;
            tracing::warn!(
                "the journal's volume is full; deleting the oldest finished tasks before their time \
                 to go on; free some space, or lower retain_size"
            );
        }
        Ok(())
    }

    /// Half of what is free is left for the log.
    fn confine_to_size(&mut self, store: &Store) -> Result<()> {
        let headroom = (self.available() / 2).min(2 * self.unit) / PAGE as u64;
        self.set_ceiling(store, Some(Pages::of(store)?.all + headroom))
    }

    fn set_ceiling(&mut self, store: &Store, pages: Option<u64>) -> Result<()> {
        self.ceiling = pages;
        let pages = pages.unwrap_or(u32::MAX.into());
        store.db.execute_batch(&format!("PRAGMA max_page_count = {pages}"))
    }

    /// Makes room in a confined journal for that many more bytes, with some to spare for outcomes,
    /// and says whether there is. The newest history is kept, so that results can still be read.
    pub fn make_room(&self, store: &mut Store, bytes: usize) -> Result<bool> {
        self.shed(store, 2 * bytes as u64 + self.unit, 2 * self.unit)
    }

    /// Makes room at any cost in history, for outcomes that could not be written otherwise.
    pub fn force_room(&self, store: &mut Store, bytes: usize) -> Result<bool> {
        self.shed(store, 2 * bytes as u64 + 16 * PAGE as u64, 0)
    }

    fn shed(&self, store: &mut Store, needed: u64, floor: u64) -> Result<bool> {
        let Some(ceiling) = self.ceiling else { return Ok(true) };
        loop {
            let room = (ceiling * PAGE as u64).saturating_sub(Pages::of(store)?.used_bytes());
            if room >= needed {
                return Ok(true);
            } else if room + store.sheddable_bytes(floor)? < needed {
                return Ok(false);
            }
            // The log may have no room to grow either.
            checkpoint(store)?;
            if !store.commit(|store| store.shed(self.commit_bytes(), floor))? {
                return Ok(false);
            }
        }
    }

    /// Gives some free pages back to the volume, and says whether there are more to give.
    pub fn shrink(&mut self, store: &mut Store) -> Result<bool> {
        let pages = Pages::of(store)?;
        let (used, free) = (pages.used_bytes(), pages.free * PAGE as u64);
        let slack = if self.is_confined() { 6 * self.unit } else { self.unit / 4 };
        if free <= slack.max(used / 8) || store.is_frozen.get() {
            self.loose_since = None;
            return Ok(false);
        } else if self.loose_since.get_or_insert_with(Instant::now).elapsed() < UNUSED_FOR {
            return Ok(false);
        }
        // Writing what is used afresh is quick if that is little. Otherwise pages move one by one.
        if used <= self.commit_bytes() as u64 {
            store.note(store.db.execute_batch("VACUUM"))?;
        } else {
            let (began, most) = (Instant::now(), self.commit_bytes() / PAGE / 2);
            store.commit(|store| {
                let mut statement = store.db.prepare_cached("PRAGMA incremental_vacuum")?;
                let steps = statement.query_map([], |_| Ok(()))?.take(most);
                steps
                    .take_while(|step| step.is_err() || began.elapsed() < SHRINK_STEP)
                    .collect::<Result<()>>()
            })?;
        }
        // The file gets shorter only as the log is moved into it.
        checkpoint(store)?;
        if self.is_confined() {
            self.confine_to_size(store)?;
        }
        Ok(true)
    }
}
