//! What all handlers of one daemon share.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context as _;
use tokio::runtime::{Builder, Runtime};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::inherited::Inherited;
use super::leftovers::Record;
use super::memory::Meter;
use super::reaper::Reaper;
use super::slots::SlotsByPool;
use crate::daemon::live::Live;

/// What starts, records and reaps the daemon's child processes.
#[derive(Clone)]
pub struct Context {
    pub(super) inherited: Arc<Inherited>,
    pub(super) reaper: Arc<Reaper>,
    pub(super) record: Arc<Record>,
    /// Its blocking threads start the processes.
    pub(super) spawner: &'static Runtime,
    /// The tasks that look after worker processes.
    pub supervisors: TaskTracker,
    pub closing: CancellationToken,
    pub hurried: CancellationToken,
    pub(super) slots: Arc<SlotsByPool>,
    /// The daemon's own, for a task that submits another.
    pub(super) socket: Arc<Path>,
    pub memory: Arc<Meter>,
    pub live: Arc<Live>,
}

impl Context {
    /// Ends whatever the last daemon on `state_dir` left running. The caller holds the state's
    /// lock. From here on every child of this process is reaped here, and nowhere else.
    pub async fn open(state_dir: &Path, socket: &Path, live: Arc<Live>) -> anyhow::Result<Self> {
        let inherited = Arc::new(Inherited::tune_daemon());
        let path = state_dir.join("groups");
        let record = Record::take_over(&path)
            .await
            .with_context(|| format!("cannot record running tasks in {}", path.display()))?;
        let spawner = spawner().await.context("cannot start a thread")?;
        Ok(Self {
            inherited,
            reaper: Reaper::start().context("cannot watch for child processes")?,
            record: Arc::new(record),
            spawner,
            supervisors: TaskTracker::new(),
            closing: CancellationToken::new(),
            hurried: CancellationToken::new(),
            slots: Arc::default(),
            socket: std::path::absolute(socket)?.into(),
            memory: Arc::new(Meter::new(spawner)),
            live,
        })
    }

    /// From now on, no process inherits these variables. A pool that names one in its `env` is
    /// given it there. A variable stays hidden even if the file stops using it as a secret.
    pub fn hide<'a>(&self, secret_variables: impl IntoIterator<Item = &'a String>) {
        secret_variables.into_iter().for_each(|name| self.inherited.hide(name));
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

/// A few threads that never expire, the first of them made now: with no thread and none to be had,
/// `spawn_blocking` panics. They are apart from the main runtime's, so that a burst of starts
/// neither delays a reload nor uses up the processes that it needs.
async fn spawner() -> anyhow::Result<&'static Runtime> {
    let runtime = Builder::new_current_thread()
        .thread_name("spawner")
        .max_blocking_threads(16)
        .thread_keep_alive(Duration::from_secs(u32::MAX.into()))
        .build()?;
    let runtime = Box::leak(Box::new(runtime));
    runtime.spawn_blocking(|| ()).await?;
    Ok(runtime)
}
