//! Permits for the reads that can bring back megabytes: payloads, outputs, outcomes, and pages.

use std::sync::Arc;

use tokio::sync::Semaphore;

use super::runner::TaskRunner;
use crate::daemon::backend::READ_BYTES;
use crate::daemon::budget::{BLOCK, Budget, Permit};

/// The most of the budget that one read counts for, and that all reads from NATS may have together.
const MOST_BYTES: usize = 12 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Read {
    Output,
    Payload,
    Outcomes,
    Page,
}

pub struct Reads {
    budget: &'static Budget,
    runner: Arc<TaskRunner>,
    /// Keeps a NATS that hangs from holding the permits that local pools need.
    remote: Semaphore,
}

impl Reads {
    pub fn new(budget: &'static Budget, runner: Arc<TaskRunner>) -> Self {
        Self { budget, runner, remote: Semaphore::new(MOST_BYTES) }
    }

    /// Does a read once there is memory for the most that it can bring back.
    pub async fn run<T>(
        &self,
        kind: Read,
        may_be_remote: bool,
        read: impl Future<Output = T>,
    ) -> (T, Permit) {
        let output = || {
            let pools = self.runner.pools.members();
            let handlers = pools.values().filter_map(|pool| pool.settings.handler.as_ref());
            handlers.map(|handler| handler.max_output).max().unwrap_or(0)
        };
        let bytes = match kind {
            Read::Output => output(),
            Read::Payload => {
                let pools = self.runner.pools.members();
                pools.values().map(|pool| pool.settings.max_payload).max().unwrap_or(0)
            }
            // An output is copied as it becomes text.
            Read::Outcomes => 2 * (READ_BYTES + output()),
            Read::Page => 2 * READ_BYTES,
        };
        let bytes = bytes.min(MOST_BYTES);
        let _remote = self.remote.acquire_many(if may_be_remote { bytes as u32 } else { 0 }).await;
        let permit = self.budget.permit(bytes).await;
        (read.await, permit)
    }

    /// A permit for an output that came with its task's end. Without one, the caller drops the
    /// output and reads it again in its turn, or the outputs of many waiters could pile up.
    pub fn try_keep(&self, output: &[u8]) -> Option<Permit> {
        self.budget.try_permit(if output.len() <= BLOCK { 0 } else { 2 * output.len() })
    }
}
