//! Counts the bytes in memory and on disk.

use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use tokio::sync::{Semaphore, SemaphorePermit};

const MIB: usize = 1 << 20;
/// The bytes of all permits.
const WORKING_BYTES: usize = 32 * MIB;
/// The threads that read and write spilled bytes.
const DISK_THREADS: usize = 2;

/// What a charge is for. Each can use memory that the ones before it cannot.
#[derive(Debug, Clone, Copy)]
pub enum Priority {
    /// Bytes that move at a client's pace.
    Client,
    /// Large payloads on their way into a pool.
    LargeTask,
    /// Small ones, and the lines of a batch.
    SmallTask,
    /// What the operator sends and asks for.
    Operator,
}

impl Priority {
    /// The most that all charges together may come to, for one of this priority to be granted.
    fn ceiling(self) -> usize {
        match self {
            Self::Client => 16 * MIB,
            Self::LargeTask => 28 * MIB,
            Self::SmallTask => 44 * MIB,
            Self::Operator => 48 * MIB,
        }
    }
}

/// Memory for work that ends soon. Dropping it gives it back.
pub type Permit = SemaphorePermit<'static>;

#[derive(Debug, thiserror::Error)]
#[error("the memory for requests is used up, and the state directory cannot take them: {0}")]
pub struct SpillError(#[from] io::Error);

#[derive(Debug)]
pub struct Budget {
    charged: AtomicUsize,
    working: Semaphore,
    disk_threads: Semaphore,
    folder: PathBuf,
    pub(super) spilled: AtomicU64,
}

impl Budget {
    /// A budget that spills into `folder`. It lasts as long as the process, so that charging a
    /// small task counts no references.
    pub fn new(folder: PathBuf) -> &'static Self {
        Box::leak(Box::new(Self {
            charged: AtomicUsize::new(0),
            working: Semaphore::new(WORKING_BYTES),
            disk_threads: Semaphore::new(DISK_THREADS),
            folder,
            spilled: AtomicU64::new(0),
        }))
    }

    /// A charge of nothing, which can grow.
    pub fn no_charge(&'static self) -> Charge {
        Charge { budget: self, bytes: 0 }
    }

    pub fn try_charge(&'static self, bytes: usize, priority: Priority) -> Option<Charge> {
        let mut charge = self.no_charge();
        charge.try_grow(bytes, priority).then_some(charge)
    }

    /// Waits its turn. Work that is larger than the budget gets all of it, and so runs alone.
    pub async fn permit(&'static self, bytes: usize) -> Permit {
        let permit = self.working.acquire_many(bytes.min(WORKING_BYTES) as u32);
        permit.await.expect("it is never closed")
    }

    /// A permit, unless it would have to wait.
    pub fn try_permit(&'static self, bytes: usize) -> Option<Permit> {
        self.working.try_acquire_many(bytes.min(WORKING_BYTES) as u32).ok()
    }

    pub(super) async fn on_disk<T: Send + 'static>(
        &'static self,
        work: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> Result<T, SpillError> {
        let thread = self.disk_threads.acquire().await.expect("it is never closed");
        let work = tokio::task::spawn_blocking(move || (work(), thread).0);
        Ok(work.await.map_err(io::Error::from)??)
    }

    /// A file with no name, which no crash can leave behind.
    pub(super) fn create_file(&self) -> io::Result<File> {
        tempfile::tempfile_in(&self.folder)
    }

    /// Spilled bytes take at most half of the free space, so the journal keeps the other half.
    pub(super) fn check_space(&self, file: &File) -> io::Result<()> {
        let volume = rustix::fs::fstatvfs(file)?;
        if self.spilled.load(Relaxed) >= volume.f_bavail.saturating_mul(volume.f_frsize) {
            return Err(io::ErrorKind::StorageFull.into());
        }
        Ok(())
    }
}

/// Memory that may be kept for any length of time. Dropping it gives it back.
#[derive(Debug)]
pub struct Charge {
    budget: &'static Budget,
    bytes: usize,
}

impl Charge {
    pub fn try_grow(&mut self, bytes: usize, priority: Priority) -> bool {
        let add = |all: usize| all.checked_add(bytes).filter(|all| *all <= priority.ceiling());
        let granted = self.budget.charged.try_update(Relaxed, Relaxed, add).is_ok();
        if granted {
            self.bytes += bytes;
        }
        granted
    }

    pub(super) fn shrink_to(&mut self, bytes: usize) {
        if bytes < self.bytes {
            self.budget.charged.fetch_sub(self.bytes - bytes, Relaxed);
            self.bytes = bytes;
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}
