//! Writes that are on disk, and whose [`Write::synced`] has yet to run.
//!
//! Each of those answers a client or starts a task. From the journal's thread that would wake a
//! thread of the runtime once for each, so a whole commit's are run by one task on the runtime,
//! while the next commit begins.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use parking_lot::Mutex;

use super::inbox::Write;

/// The most that are run before other tasks get a turn.
const STEP: usize = 256;

/// The lock is held while they run, which keeps them in order.
#[derive(Clone, Default)]
pub struct Synced(Arc<Mutex<VecDeque<Box<dyn Write>>>>);

impl Synced {
    /// What is left of the commit before is run first, so no more than one commit's ever wait.
    pub fn hand_over(&self, writes: impl Iterator<Item = Box<dyn Write>>) {
        self.finish();
        self.0.lock().extend(writes);
        let waiting = self.0.clone();
        tokio::spawn(async move {
            // Whoever else has the lock goes on until none is left.
            while waiting.try_lock().is_some_and(|mut writes| run(&mut writes, STEP)) {
                tokio::task::yield_now().await;
            }
        });
    }

    /// Runs whatever the runtime has not, so the journal's thread never depends on that.
    pub fn finish(&self) {
        run(&mut self.0.lock(), usize::MAX);
    }
}

/// Says whether some are left.
fn run(writes: &mut VecDeque<Box<dyn Write>>, most: usize) -> bool {
    or_abort(|| writes.drain(..most.min(writes.len())).for_each(Write::synced));
    !writes.is_empty()
}

/// After a panic here requests would hang, whereas a restart recovers everything.
pub fn or_abort(work: impl FnOnce()) {
    if catch_unwind(AssertUnwindSafe(work)).is_err() {
        std::process::abort();
    }
}
