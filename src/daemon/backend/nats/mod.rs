//! The backend of shared pools: their backlog is in NATS JetStream, and each daemon pulls from it.
//!
//! A task is a message in its pool's backlog, and a series of notes of which the last counts.
//!
//! 1. A note is added only if the last is still the one that its writer read, and only a retry
//!    follows an outcome. So a task has one outcome, however many daemons ran it.
//! 2. A message is acknowledged or deleted only after its outcome and callback are stored, or a
//!    note names the message that takes its place.
//! 3. A message is pulled only for a free worker, and is renewed until it is answered.
//! 4. A message that comes a second time is checked against its task's note before it runs.
//! 5. A read can be stale, since a leader that a cluster has replaced goes on answering for some
//!    seconds. So no task is dropped or sent back, and no place is freed, just because something is
//!    absent or old: a compare-and-set confirms the read, or a later number does.
//!
//! `lines.rs` adds the rules for keys, and `names.rs` those for `unique` names.

mod admit;
mod backlog;
mod bulk;
mod cancel;
mod connection;
mod deliveries;
mod dispatch;
mod given_up;
mod holders;
mod job;
mod lease;
mod line;
mod line_lock;
mod lines;
mod list;
mod live;
mod machines;
mod names;
mod notes;
mod old_cluster;
mod phantoms;
mod places;
mod pool;
mod provide;
mod pulled;
mod puller;
mod reclaim;
mod record;
mod remembered;
mod share;
mod shares;
mod status;
mod storage;
mod streams;
mod sweep;
mod tidy;
mod totals;
mod turns;
mod upkeep;
mod wanted;

use std::collections::{BTreeMap, VecDeque};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::future::{join_all, try_join_all};
use parking_lot::Mutex;
use tokio::time::timeout;

use self::backlog::Backlog;
use self::connection::Connection;
use self::notes::{Note, Notes, is_retained};
use self::old_cluster::{OldCluster, needs_atomic_swap};
use self::pool::NatsPool;
use self::record::Record;
pub use self::remembered::HiddenBacklogs;
use self::share::Identity;
use self::shares::Retention;
use self::streams::Streams;
use self::wanted::Wanted;
use super::filter::{Count, Filter};
use super::interface::{
    Backend, Cancelled, Found, GivenUp, Page, READ_BYTES, Retried, Round, SharedBacklog,
    Submission, TotalChange, TotalKey, Undelivered, Want,
};
use super::runner::Runner;
use crate::Config;
use crate::config::{NatsSettings, PoolSettings, Settings};
use crate::daemon::live::{Cursor, Piece};
use crate::daemon::task::{Result, Task, TaskError, TaskId};

/// The most tasks that are read at once.
const READ_AHEAD: usize = 32;

/// How long a save waits to hear whether NATS takes its limits.
const ASK: Duration = Duration::from_secs(3);

pub struct Nats {
    identity: Identity,
    connection: Arc<Connection>,
    runner: Arc<dyn Runner>,
    pools: Mutex<BTreeMap<String, Arc<NatsPool>>>,
    retain: Mutex<Duration>,
}

impl Nats {
    /// Starts to connect, and does not wait for NATS.
    pub fn open(settings: NatsSettings, state_dir: &Path, runner: Arc<dyn Runner>) -> Self {
        let (pools, retain) = Default::default();
        let (identity, connection) = (Identity::new(state_dir), Connection::open(settings));
        Self { identity, connection, runner, pools, retain }
    }

    /// Raises the streams' limits to what a save asks for. If NATS refuses one, it puts the others
    /// back and gives the reason, as it does for a setting that this NATS cannot keep. If NATS is
    /// away the save goes ahead, and the limits follow.
    pub async fn reserve(&self, settings: &Settings) -> Result<(), String> {
        // A start does not wait for NATS. A pool that then finds its settings unfit says so itself.
        let (is_start, mut raised) = (self.pools.lock().is_empty(), Vec::new());
        let raise = async {
            for (name, new) in settings.pools.iter().filter(|(_, new)| new.shared) {
                if let Some(what) = needs_atomic_swap(name, new).filter(|_| !is_start)
                    && let Some(cluster) = OldCluster::of(&self.notes(name).0).await?
                {
                    return Ok(Some(cluster.refusal(&what)));
                }
                let Ok(pool) = self.pool(name) else { continue };
                let (old, nats) = (pool.backlog.wanted.load().clone(), &self.connection.settings);
                let new =
                    Wanted { pool: new.clone(), service: settings.service.clone(), left: false };
                let (bytes, streams) = (new.retention(nats).bytes, self.notes(name).0);
                if bytes <= old.retention(nats).bytes {
                    continue;
                }
                let present = provide::retention(&streams).await?;
                let Some(present) = present.filter(|it| it.bytes < bytes) else { continue };
                let set = provide::set_retention(&streams, Retention { bytes, ..present }).await?;
                if let Err(cause) = set {
                    return Ok(Some(format!(
                        "NATS refuses service.retain_size for {name}: {cause}"
                    )));
                }
                raised.push((streams, present));
            }
            Result::<_>::Ok(None)
        };
        let Ok(Ok(Some(refusal))) = timeout(ASK, raise).await else { return Ok(()) };
        let back = raised.iter().map(|(streams, before)| provide::set_retention(streams, *before));
        let _ = timeout(ASK, join_all(back)).await;
        Err(refusal)
    }

    fn pool(&self, name: &str) -> Result<Arc<NatsPool>> {
        self.pools.lock().get(name).cloned().ok_or_else(|| TaskError::UnknownPool(name.into()))
    }

    fn notes(&self, pool: &str) -> Notes {
        let streams = Streams { connection: self.connection.clone(), pool: pool.into() };
        Notes(streams, self.runner.clone())
    }

    /// The notes of a task's pool, even if this daemon's file does not name that pool.
    fn notes_of(&self, id: &TaskId) -> Result<Notes> {
        let shared = id.as_shared().ok_or_else(|| TaskError::UnknownTask(id.to_string()))?;
        Ok(self.notes(shared.pool))
    }

    async fn note(&self, id: &TaskId) -> Result<Option<Note>> {
        let note = self.notes_of(id)?.find(id).await?;
        Ok(note.filter(|note| is_retained(&note.record.task, *self.retain.lock())))
    }

    /// A task with its payload, which is in its message until it has ended.
    async fn record(&self, id: &TaskId) -> Result<Option<Record>> {
        loop {
            let Some(Note { seq, mut record }) = self.note(id).await? else { return Ok(None) };
            if seq > 0 && !record.task.has_ended() {
                match self.notes_of(id)?.message(record.message).await? {
                    Some(message) => record.payload = message.payload,
                    None if self.note(id).await?.is_some_and(|now| now.seq != seq) => continue,
                    None => {}
                }
            }
            names::update(&self.notes_of(id)?, &mut record).await?;
            return Ok(Some(record));
        }
    }

    /// Whether a list or a count goes through a pool. Only one that names it fails for want of NATS.
    fn is_searched(&self, backlog: &Backlog, filter: &Filter, is_under_way: bool) -> bool {
        let needed = is_under_way && backlog.is_remembered()
            || filter.pool.is_some() && backlog.wanted.load().pool.shared;
        let available = backlog.exists() && self.connection.is_connected();
        filter.has_pool(backlog.name()) && (needed || available)
    }

    /// Whether a search that leaves this pool out may lack some tasks.
    fn is_missed(backlog: &Backlog, filter: &Filter) -> bool {
        filter.has_pool(backlog.name()) && backlog.is_remembered()
    }

    async fn find_one(&self, id: TaskId, want: Want) -> Result<(TaskId, Option<Found>)> {
        let Some(record) = self.record(&id).await? else { return Ok((id, None)) };
        // A copy, since a slice would keep the payload too.
        let output = if want.output { record.output.to_vec().into() } else { Default::default() };
        let waits = want.end && !record.task.has_ended();
        let end = waits.then(|| self.notes(&record.task.pool).end_of(&id));
        Ok((id, Some(Found { task: record.into_task(), output, end })))
    }
}

#[async_trait]
impl Backend for Nats {
    async fn apply(&self, settings: &Settings) -> Result<()> {
        *self.retain.lock() = settings.service.retain;
        let wanted = |pool, left| Wanted { pool, service: settings.service.clone(), left };
        let mut pools = self.pools.lock();
        for (_, pool) in pools.iter().filter(|(name, _)| !settings.pools.contains_key(*name)) {
            pool.reconfigure(wanted(pool.backlog.wanted.load().pool.clone(), true));
        }
        // A pool that left the file before this start may still have a backlog to show and cancel.
        let mut left = remembered::pools(&settings.service.state_dir);
        left.retain(|name| !pools.contains_key(name) && !settings.pools.contains_key(name));
        let left = left.iter().map(|name| (name, wanted(PoolSettings::bare(Config::new(0)), true)));
        let named = settings.pools.iter().map(|(name, new)| (name, wanted(new.clone(), false)));
        for (name, wanted) in named.chain(left) {
            if let Some(pool) = pools.get(name) {
                pool.reconfigure(wanted);
            } else {
                let (runner, identity) = (self.runner.clone(), self.identity.clone());
                let backlog = Backlog::new(self.notes(name), runner, wanted, identity);
                pools.insert(name.clone(), NatsPool::start(backlog));
            }
        }
        Ok(())
    }

    async fn accept(&self, pool: &str, submissions: Vec<Submission>) {
        match self.pool(pool) {
            Ok(pool) => pool.admission.accept(submissions).await,
            Err(error) => Submission::refuse_all(submissions, &error),
        }
    }

    async fn find(
        &self,
        ids: &mut VecDeque<TaskId>,
        want: Want,
    ) -> Result<Vec<(TaskId, Option<Found>)>> {
        // A record's size is known only once it is read, so the first few stand for the rest.
        let mut read = |count: usize| {
            try_join_all(ids.drain(..ids.len().min(count)).map(|id| self.find_one(id, want)))
        };
        let mut all = read(2).await?;
        if all.iter().flat_map(|(_, found)| found).all(|found| found.end.is_none()) {
            let size = |found: &Found| found.task.size() + found.output.len();
            let largest = all.iter().flat_map(|(_, found)| found).map(size).max();
            let fit = (READ_BYTES / largest.unwrap_or(0).max(1)).saturating_sub(2);
            all.extend(read(fit.min(READ_AHEAD)).await?);
        }
        Ok(all)
    }

    async fn list(&self, filter: &Filter, after: Option<&str>, limit: usize) -> Result<Page> {
        let (first, position) = match after.map(|cursor| cursor.split_once('.')) {
            None => ("", list::START),
            Some(Some((pool, position))) => (pool, position.parse()?),
            Some(None) => return Err(TaskError::BadCursor),
        };
        let mut page = Page::default();
        let pools = self.pools.lock().clone();
        for (name, NatsPool { backlog, .. }) in pools.iter().map(|(name, pool)| (name, &**pool)) {
            if **name < *first {
                continue;
            } else if !self.is_searched(backlog, filter, after.is_some()) {
                page.is_partial |= Self::is_missed(backlog, filter);
                continue;
            }
            let position = if name == first { position } else { list::START };
            if let Some(next) =
                list::list(backlog, filter, position, limit, &mut page.tasks).await?
            {
                page.next = Some(format!("{name}.{next}"));
                break;
            }
        }
        Ok(page)
    }

    async fn count(&self, filter: &Filter) -> Result<Count> {
        let pools = Vec::from_iter(self.pools.lock().values().cloned());
        let (mut all, mut counts) = (Count::default(), Vec::new());
        for backlog in pools.iter().map(|pool| &pool.backlog) {
            if self.is_searched(backlog, filter, false) {
                counts.push(list::count(backlog, filter));
            } else {
                all.is_partial |= Self::is_missed(backlog, filter);
            }
        }
        try_join_all(counts).await?.into_iter().for_each(|count| all += count);
        Ok(all)
    }

    async fn payload(&self, id: &TaskId) -> Result<Option<Bytes>> {
        let record = self.record(id).await?.filter(|record| record.task.needs_payload());
        Ok(record.filter(|record| !record.is_lost).map(|record| record.payload))
    }

    async fn cancel_all(&self, pool: &str, filter: &Filter) -> Result<Cancelled> {
        let has_tasks = |pool: &Arc<NatsPool>| pool.backlog.exists() && pool.backlog.is_ours();
        let Some(pool) = self.pool(pool).ok().filter(has_tasks) else {
            return Ok(Cancelled::default());
        };
        let filter = filter.clone();
        let cancel = tokio::spawn(async move { bulk::cancel(&pool, filter).await });
        cancel.await.unwrap_or(Err(TaskError::Stopping))
    }

    async fn cancel(&self, id: &TaskId) -> Result<()> {
        let (notes, id, runner) = (self.notes_of(id)?, id.clone(), self.runner.clone());
        let pool = self.pool(&notes.0.pool).ok();
        // A task of its own, so that a client that hangs up does not leave it half done.
        let cancel = tokio::spawn(async move {
            if let Some(task) = notes.cancel(&id).await? {
                runner.ended(&task);
                pool.inspect(|pool| pool.lines.wake_after(&task.options));
            }
            Ok(())
        });
        cancel.await.unwrap_or(Err(TaskError::Stopping))
    }

    async fn retry(&self, task: Task) -> Result<Option<Task>> {
        let Some(note) = self.note(&task.id).await? else { return Ok(None) };
        self.pool(&task.pool)?.admission.retry(note, None).await
    }

    async fn retry_all(&self, pool: &str, filter: &Filter, round: Round<'_>) -> Result<Retried> {
        match self.pool(pool).ok().filter(|pool| pool.backlog.exists()) {
            Some(pool) => bulk::retry(&pool.backlog, &pool.admission, filter, round).await,
            None => Ok(Retried::default()),
        }
    }

    async fn is_drained(&self, pool: &str) -> bool {
        match self.pool(pool).ok().filter(|pool| pool.backlog.is_active()) {
            Some(pool) => pool.backlog.count().await == Ok(0),
            None => true,
        }
    }

    fn shared_backlog(&self, pool: &str) -> Option<SharedBacklog> {
        self.pools.lock().get(pool)?.status()
    }

    async fn set_total(&self, pool: &str, key: TotalKey) -> Option<TotalChange> {
        let pool = self.pools.lock().get(pool)?.clone();
        pool.set_total(key).await
    }

    async fn log_elsewhere(
        &self,
        id: &TaskId,
        own: u64,
        cursors: &BTreeMap<u64, Cursor>,
    ) -> Option<Piece> {
        live::ask(&self.notes_of(id).ok()?.0, id, own, cursors).await
    }

    fn undelivered(&self, pool: &str) -> Undelivered {
        self.pool(pool).map(|pool| pool.backlog.undelivered()).unwrap_or_default()
    }

    async fn given_up(&self, pool: &str, after: u64, limit: usize) -> Result<Vec<(u64, GivenUp)>> {
        match self.pool(pool).ok().filter(|pool| pool.backlog.exists()) {
            Some(pool) => given_up::list(pool.backlog.streams(), after, limit).await,
            None => Ok(Vec::new()),
        }
    }

    async fn resend(&self, pool: &str, position: u64) -> Result<bool> {
        let backlog = &self.pool(pool)?.backlog;
        let is_resent = given_up::resend(backlog.streams(), position).await?;
        if is_resent && backlog.is_remembered() {
            backlog.reopen();
        }
        Ok(is_resent)
    }

    /// Other machines may still work on these.
    fn orphaned(&self) -> Vec<(String, u64)> {
        let pools = self.pools.lock();
        let left = pools.iter().filter(|(name, _)| self.runner.pool(name).is_none());
        left.map(|(name, pool)| (name.clone(), pool.backlog.unfinished())).collect()
    }

    async fn close(&self) {
        let pools = self.pools.lock().clone();
        join_all(pools.values().map(|pool| pool.close())).await;
        if self.connection.is_connected()
            && let Ok(client) = self.connection.client().await
        {
            let _ = timeout(Duration::from_secs(1), client.flush()).await;
        }
    }
}
