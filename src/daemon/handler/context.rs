//! What all handlers of one daemon share.

use std::path::Path;
use std::sync::Arc;

use anyhow::Context as _;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::leftovers::Record;
use super::reaper::Reaper;

/// The daemon's custody of its child processes.
#[derive(Clone)]
pub struct Context {
    pub(super) reaper: Arc<Reaper>,
    pub(super) record: Arc<Record>,
    /// The tasks that look after worker processes.
    pub(super) supervisors: TaskTracker,
    pub(super) closing: CancellationToken,
    pub(super) hurried: CancellationToken,
}

impl Context {
    /// Ends whatever the last daemon on `state_dir` left running. The caller holds the state's
    /// lock. From here on every child of this process is reaped here, and nowhere else.
    pub async fn open(state_dir: &Path) -> anyhow::Result<Self> {
        // Our own descriptors close on exec already. This covers those that we were started with.
        close_fds::set_fds_cloexec_threadsafe(3, &[]);
        let path = state_dir.join("groups");
        let record = Record::take_over(&path)
            .await
            .with_context(|| format!("cannot record running tasks in {}", path.display()))?;
        Ok(Self {
            reaper: Reaper::start().context("cannot watch for child processes")?,
            record: Arc::new(record),
            supervisors: TaskTracker::new(),
            closing: CancellationToken::new(),
            hurried: CancellationToken::new(),
        })
    }

    /// From now on, a process that is being ended is killed with no grace.
    pub fn hurry(&self) {
        self.hurried.cancel();
    }

    /// Retires every worker process, and waits until they are gone.
    pub async fn close(&self) {
        self.closing.cancel();
        self.supervisors.close();
        self.supervisors.wait().await;
    }
}
