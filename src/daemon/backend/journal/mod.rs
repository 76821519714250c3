//! The backend on this machine's disk: tasks and outcomes in SQLite.
//!
//! It pushes: each task has a place in its pool from the moment it is accepted, so the pool's
//! scheduler is the queue, and the journal is what brings it back after a restart.

mod accept;
mod arrivals;
mod backup;
mod bulk;
mod context;
mod control;
mod delivery;
mod evicting;
mod file;
mod job;
mod live_tasks;
mod live_terms;
mod local_pool;
mod names;
mod outcome_memory;
mod pools;
mod query;
mod quota;
mod recent_keys;
mod running;
mod store;
mod unique;
mod writer;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;

use async_trait::async_trait;
use bytes::Bytes;

use self::accept::Acceptor;
pub use self::backup::Backup;
use self::context::JournalContext;
use self::file::{JournalFile, LossNotice};
use self::pools::LocalPools;
use self::quota::Quota;
use self::running::RunningFile;
use self::store::{Retention, Store};
use self::writer::Writer;
use super::filter::{Count, Filter};
use super::interface::{
    Backend, Cancelled, Found, GivenUp, Page, Retried, Round, Submission, Undelivered, Want,
};
use super::position::Position;
use super::runner::Runner;
use crate::config::Settings;
use crate::daemon::task::{Result, Task, TaskError, TaskId, Timestamp};

/// The memory for the rows of waiting tasks, in all pools together.
const CACHE_BYTES: u64 = 16 << 20;

pub struct Journal {
    pools: Arc<LocalPools>,
    acceptor: Acceptor,
    loss: Arc<LossNotice>,
}

impl Journal {
    /// Locks the state directory, and opens the journal in it.
    pub async fn open(settings: &Settings, runner: Arc<dyn Runner>) -> anyhow::Result<Self> {
        let dir = settings.service.state_dir.clone();
        let file = tokio::task::spawn_blocking(move || JournalFile::open(&dir)).await??;
        let (running, suspects) = RunningFile::open(file.running()?)?;
        let (prefix, recovered_up_to) = (file.store.prefix.clone(), file.store.last_seq()?);
        let loss = file.loss.clone();
        let writer = Writer::start(file, Retention::of(settings))?;
        writer.record(move |store: &mut Store| store.count_crash(&suspects), true);
        let pools = Arc::new(LocalPools::new(JournalContext {
            writer,
            runner,
            prefix,
            running,
            recovered_up_to,
            callbacks: Default::default(),
            backlog: Quota::new(8),
            cache: Quota::new(2),
            outcome_memory: Default::default(),
            recent_keys: Default::default(),
        }));
        let journal = Self { pools, acceptor: Acceptor::new(recovered_up_to), loss };
        journal.set_limits(settings);
        Ok(journal)
    }

    fn set_limits(&self, settings: &Settings) {
        let (context, pools) = (&self.pools.context, settings.pools.len());
        context.writer.retain(Retention::of(settings));
        context.backlog.set(settings.service.backlog_size, pools);
        context.cache.set(CACHE_BYTES, pools);
    }

    /// Hands out the tasks and deliveries that an earlier daemon left. Call it once the pools exist.
    pub async fn recover(&self) -> Result<()> {
        self.read(|pools, store| {
            pools.recover(store, None)?;
            let damaged = store.each_delivery(|pending| {
                delivery::enqueue(&pools.context, &pools.get(&pending.pool).backlog, pending, None);
            })?;
            for turn in damaged {
                pools
                    .context
                    .writer
                    .record(move |store: &mut Store| store.forget_delivery(turn), false);
            }
            Ok(())
        })
        .await
    }

    /// The bytes that count against `backlog_size`, and that limit.
    pub fn backlog(&self) -> (u64, u64) {
        let quota = &self.pools.context.backlog;
        (quota.used(), quota.limit())
    }

    /// How many of a pool's tasks have not ended.
    pub fn unfinished(&self, pool: &str) -> u64 {
        self.pools.get(pool).live.lock().len()
    }

    /// How many of a pool's tasks are queued, and how many scheduled, behind another of their
    /// `unique` name. The pool itself does not know them yet.
    pub fn behind(&self, pool: &str) -> (usize, usize) {
        self.pools.get(pool).live.lock().names.count_behind(Timestamp::now())
    }

    /// Whether the end of one of the pool's tasks may yet give it another.
    pub fn may_hand_over(&self, pool: &str) -> bool {
        let local = self.pools.get(pool);
        !local.parked.load(Acquire) && !local.live.lock().names.is_empty()
    }

    pub async fn backup(&self) -> Result<Backup> {
        backup::begin(self.writer().clone()).await
    }

    /// The notice that damage cost unfinished tasks, until it is cleared.
    pub fn loss(&self) -> Option<String> {
        self.loss.text()
    }

    /// Why the journal takes no new tasks, while it does not.
    pub fn error(&self) -> Option<String> {
        self.writer().error()
    }

    /// Returns once the journal's thread has committed what it holds. A repair can take long, and
    /// must not look like a hang to a watchdog, whose kill would lose a journal that was deleted.
    pub async fn ping(&self) {
        if self.writer().pause().is_none() {
            let _ = self.writer().fresh().read(|_| Ok(())).await;
        }
    }

    fn writer(&self) -> &Writer {
        &self.pools.context.writer
    }

    async fn read<T: Send + 'static>(
        &self,
        read: impl FnOnce(&LocalPools, &Store) -> store::Result<T> + Send + 'static,
    ) -> Result<T> {
        let pools = self.pools.clone();
        self.writer().read(move |store| read(&pools, store)).await
    }

    fn seq(&self, id: &TaskId) -> Result<store::Seq> {
        id.as_local(&self.pools.context.prefix)
            .ok_or_else(|| TaskError::UnknownTask(id.to_string()))
    }
}

#[async_trait]
impl Backend for Journal {
    async fn apply(&self, settings: &Settings) -> Result<()> {
        self.set_limits(settings);
        self.pools.sweep();
        let mut returned = self.pools.parked();
        returned.retain(|local| local.pool().is_some());
        if returned.is_empty() {
            return Ok(());
        }
        self.read(|pools, store| pools.recover(store, Some(returned))).await
    }

    async fn accept(&self, pool: &str, submissions: Vec<Submission>) {
        self.acceptor.accept(&self.pools.get(pool), submissions).await;
    }

    async fn find(
        &self,
        ids: &mut VecDeque<TaskId>,
        want: Want,
    ) -> Result<Vec<(TaskId, Option<Found>)>> {
        if want.urgent {
            self.writer().fresh();
        }
        let (mut rest, found);
        rest = std::mem::take(ids);
        let read = move |pools: &LocalPools, store: &Store| {
            query::find_some(pools, store, &mut rest, want).map(|found| (found, rest))
        };
        (found, *ids) = self.read(read).await?;
        found
    }

    async fn list(&self, filter: &Filter, after: Option<&str>, limit: usize) -> Result<Page> {
        let from = after.map_or(Ok(Position::Unfinished(store::Seq::MAX)), str::parse)?;
        let filter = filter.clone();
        self.writer().fresh();
        self.read(move |pools, store| query::page(pools, store, &filter, from, limit)).await
    }

    async fn count(&self, filter: &Filter) -> Result<Count> {
        query::count(self.pools.clone(), filter.clone()).await
    }

    async fn payload(&self, id: &TaskId) -> Result<Option<Bytes>> {
        let seq = self.seq(id)?;
        self.read(move |_, store| query::payload(store, seq)).await?
    }

    async fn cancel_all(&self, pool: &str, filter: &Filter) -> Result<Cancelled> {
        let cancel = tokio::spawn(bulk::cancel(self.pools.get(pool), filter.clone()));
        cancel.await.unwrap_or(Err(TaskError::Stopping))
    }

    async fn cancel(&self, id: &TaskId) -> Result<()> {
        control::cancel(self.pools.clone(), self.seq(id)?).await
    }

    async fn retry(&self, task: Task) -> Result<Option<Task>> {
        let (seq, input) = (self.seq(&task.id)?, task.input);
        let found = self.read(move |_, store| control::retryable(store, seq)).await?;
        let Some(mut found) = found else { return Ok(None) };
        found.task.input = input;
        match control::retry(&self.pools.get(&found.task.pool), seq, found, false).await? {
            Some(synced) => synced.await,
            None => Ok(None),
        }
    }

    async fn retry_all(&self, pool: &str, filter: &Filter, round: Round<'_>) -> Result<Retried> {
        bulk::retry(&self.pools.get(pool), filter, round).await
    }

    async fn is_drained(&self, pool: &str) -> bool {
        self.ping().await;
        self.pools.get(pool).live.lock().len() == 0
    }

    fn hold_reason(&self, pool: &str) -> Option<&'static str> {
        self.writer()
            .pause()
            .map(|_| job::UNWRITABLE)
            .or_else(|| self.pools.get(pool).hold_reason())
    }

    fn undelivered(&self, pool: &str) -> Undelivered {
        let all = self.pools.context.callbacks.lock();
        let own =
            all.range((pool.to_owned(), String::new())..).take_while(|(key, _)| key.0 == pool);
        own.map(|(_, callback)| callback.undelivered).sum()
    }

    async fn given_up(&self, pool: &str, after: u64, limit: usize) -> Result<Vec<(u64, GivenUp)>> {
        let (pool, after) = (pool.to_owned(), after.try_into().unwrap_or(i64::MAX));
        self.writer().fresh().read(move |store| store.given_up(&pool, after, limit)).await
    }

    async fn resend(&self, pool: &str, position: u64) -> Result<bool> {
        let backlog = self.pools.get(pool).backlog.clone();
        delivery::resend(self.pools.context.clone(), backlog, position as i64).await
    }

    fn orphaned(&self) -> Vec<(String, u64)> {
        let parked = self.pools.parked().into_iter();
        parked.map(|local| (local.name.clone(), local.live.lock().len())).collect()
    }

    async fn close(&self) {
        self.writer().close().await;
    }
}
