//! Notes which tasks are running, so that the next start knows the suspects if the daemon dies.
//!
//! The file is never synced: the kernel keeps it through the death of a process, and a machine
//! that loses power is no task's fault.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;

use parking_lot::Mutex;

use super::store::Seq;

/// A file of task numbers, one for each task that has run at the same time as the others.
pub struct RunningFile {
    file: File,
    /// The slots not in use, and how many there are in all.
    free: Mutex<(Vec<u32>, u32)>,
}

/// A running task's place in the file.
pub struct Slot(u32);

impl RunningFile {
    /// Empties the file, and returns the tasks that it named. Some may have ended since.
    pub fn open(mut file: File) -> io::Result<(Self, Vec<Seq>)> {
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes)?;
        file.set_len(0)?;
        let mut tasks = Vec::from_iter(bytes.as_chunks().0.iter().map(|n| Seq::from_le_bytes(*n)));
        tasks.sort_unstable();
        tasks.dedup();
        Ok((Self { file, free: Mutex::default() }, tasks))
    }

    pub fn take(&self, seq: Seq) -> Slot {
        let mut guard = self.free.lock();
        let (free, count) = &mut *guard;
        let slot = Slot(free.pop().unwrap_or(*count));
        *count = (*count).max(slot.0 + 1);
        drop(guard);
        self.write(&slot, seq);
        slot
    }

    /// Frees the slot of a task that will run again.
    pub fn erase(&self, slot: Slot) {
        self.write(&slot, 0);
        self.release(slot);
    }

    /// Frees the slot of a task that has ended. Its number may stay, since it will not be live.
    pub fn release(&self, slot: Slot) {
        self.free.lock().0.push(slot.0);
    }

    fn write(&self, slot: &Slot, seq: Seq) {
        // A note lost to a full disk only lets one crash go uncounted.
        let _ = self.file.write_all_at(&seq.to_le_bytes(), u64::from(slot.0) * 8);
    }
}
