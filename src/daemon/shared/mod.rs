//! Shared pools: the backlog is in NATS JetStream, and each daemon's own pool runs part of it.
//!
//! A task is a message in its pool's backlog, and a series of notes of which the last counts.
//!
//! 1. A note is added only if the last is still the one that its writer read, and only a retry
//!    follows an outcome. So a task has one outcome, however many daemons ran it.
//! 2. A message is acknowledged or deleted only after its outcome and callback are stored, or a
//!    note names the message that takes its place.
//! 3. A message is pulled only for a free worker, and is renewed until it is answered.
//! 4. A message that comes a second time is checked against its task's note before it runs.

mod admit;
mod callbacks;
mod feed;
mod intake;
mod job;
mod layout;
mod link;
mod list;
mod record;
mod run;
mod share;
mod store;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use crate::config::{NatsSettings, PoolSettings};
use crate::{Attempt, Pool};
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub use self::admit::Accepted;
use self::link::{Link, Result};
use self::list::Place;
pub use self::record::{Id, Record};
pub use self::share::Share;
use self::store::{Note, Store};
use super::handler::{Breaker, Callback, Handler};
use super::journal::Retention;
use super::wire::{Code, Orphaned, Problem, State, Task, TaskPage};

/// What runs one pool's tasks on this machine.
pub trait Host: Send + Sync {
    /// `None` once the pool has left the file and has nothing running.
    fn pool(&self) -> Option<Pool>;
    fn handler<'a>(&self, attempt: &'a Attempt) -> &'a Handler;
    fn breaker(&self) -> &Breaker;
    /// Held by a running task that may be what kills daemons.
    fn quarantine(&self) -> &Semaphore;
    /// A callback, and the pool whose limit, hold and backoff its deliveries obey.
    fn callback(&self, name: &str) -> Option<(Pool, Arc<Callback>)>;
}

/// What all shares have in common.
struct Daemon {
    retention: Mutex<Retention>,
    /// One for each message that is held.
    work: TaskTracker,
    feeds: TaskTracker,
    stopping: CancellationToken,
    /// Tells attempts to stop, and reports to give up on NATS.
    interrupt: CancellationToken,
}

impl Daemon {
    fn retention(&self) -> Retention {
        *lock(&self.retention)
    }

    /// NATS keeps notes for at least a day, since unfinished tasks need theirs.
    fn retains(&self, record: &Record) -> bool {
        let age = record.task.ended_at.and_then(|ended| ended.0.elapsed().ok());
        age.is_none_or(|age| age <= self.retention().age)
    }
}

/// This daemon's part in all shared pools.
pub struct Shared {
    link: Arc<Link>,
    daemon: Arc<Daemon>,
    shares: Mutex<BTreeMap<String, Arc<Share>>>,
}

impl Shared {
    /// Starts to connect, and does not wait for NATS.
    pub fn open(
        settings: NatsSettings,
        retention: Retention,
        interrupt: CancellationToken,
    ) -> Self {
        let (work, feeds, stopping, shares) = Default::default();
        let daemon =
            Arc::new(Daemon { retention: retention.into(), work, feeds, stopping, interrupt });
        Self { link: Link::open(settings), daemon, shares }
    }

    /// Follows the file, whose pools are in effect already.
    pub fn apply(
        &self,
        pools: &BTreeMap<String, PoolSettings>,
        retention: Retention,
        host: impl Fn(&str) -> Arc<dyn Host>,
    ) {
        *lock(&self.daemon.retention) = retention;
        let mut shares = lock(&self.shares);
        for (_, share) in shares.iter().filter(|(name, _)| !pools.contains_key(*name)) {
            share.leave();
        }
        for (name, settings) in pools {
            if let Some(share) = shares.get(name) {
                share.reconfigure(settings.clone());
            } else {
                let share = Share::start(
                    self.store(name),
                    self.daemon.clone(),
                    host(name),
                    settings.clone(),
                );
                shares.insert(name.clone(), share);
            }
        }
    }

    pub fn share(&self, pool: &str) -> Option<Arc<Share>> {
        lock(&self.shares).get(pool).cloned()
    }

    /// The backlogs of pools that have left the file, which other machines may still work on.
    pub fn orphaned(&self) -> Vec<Orphaned> {
        let shares = lock(&self.shares);
        let left = shares.iter().filter(|(_, share)| share.host.pool().is_none());
        left.map(|(name, share)| Orphaned { pool: name.clone(), tasks: share.backlog() }).collect()
    }

    /// The tasks and deliveries that this daemon has pulled and not yet answered for.
    pub fn held(&self) -> u64 {
        self.daemon.work.len() as u64
    }

    fn store(&self, pool: &str) -> Store {
        Store { link: self.link.clone(), pool: pool.into() }
    }

    async fn note(&self, id: Id<'_>) -> Result<Option<Note>> {
        Ok(self.store(id.pool).find(id).await?.filter(|note| self.daemon.retains(&note.record)))
    }

    /// A task of any pool, even one that this daemon's file does not name.
    pub async fn find(&self, id: Id<'_>) -> Result<Option<Record>> {
        Ok(self.note(id).await?.map(|note| note.record))
    }

    /// Waits for a task to end, and keeps `record` up to date meanwhile.
    pub async fn follow(&self, record: &mut Record) {
        let (store, id) = (self.store(&record.task.pool), record.task.id.clone());
        while store.follow(&id, record).await.is_err() {
            tokio::time::sleep(link::AGAIN).await;
        }
    }

    pub async fn cancel(&self, id: Id<'_>) -> Result<()> {
        if self.store(id.pool).cancel(id).await?
            && let Some(share) = self.share(id.pool)
        {
            lock(&share.tally).own.cancelled += 1;
        }
        Ok(())
    }

    /// Queues a task that ended without success again. `None` if it no longer stands so.
    pub async fn retry(&self, id: Id<'_>) -> Result<Option<Task>> {
        let ended_badly = |state: State| state.is_final() && state != State::Succeeded;
        match self
            .note(id)
            .await?
            .filter(|note| ended_badly(note.record.task.state))
            .zip(self.share(id.pool))
        {
            Some((note, share)) => share.revive(note).await,
            None => Ok(None),
        }
    }

    /// Fills a page with shared tasks, pool by pool, from its start or from the cursor `after`.
    pub async fn list(
        &self,
        (pool, state): (Option<&str>, Option<State>),
        after: Option<&str>,
        limit: usize,
        page: &mut TaskPage,
    ) -> Result<()> {
        let bad = || Problem::new(Code::BadRequest, "after is not the next of an earlier page");
        let (first, place) =
            after.map_or(Some(("", Place::START)), parse_cursor).ok_or_else(bad)?;
        let shares = lock(&self.shares).clone();
        for (name, share) in shares.iter().filter(|(name, _)| name.as_str() >= first) {
            // Only a list that asks for a shared pool fails for want of NATS.
            let needed = after.is_some() || pool.is_some() && share.settings.load().shared;
            let available = share.is_in_use() && self.link.is_connected();
            if pool.is_some_and(|pool| pool != name) || !(needed || available) {
                continue;
            }
            let place = if name == first { place } else { Place::START };
            page.next =
                share.list(state, place, limit, &mut page.tasks).await?.map(|place| match place {
                    Place::Unfinished(below) => format!("{name}.l.{below}"),
                    Place::Finished(below) => format!("{name}.f.{below}"),
                });
            if page.next.is_some() {
                break;
            }
        }
        Ok(())
    }

    /// Pulls no more, and returns once every message that is held has been answered.
    pub async fn stop(&self) {
        self.daemon.stopping.cancel();
        for tasks in [&self.daemon.feeds, &self.daemon.work] {
            tasks.close();
            tasks.wait().await;
        }
        if let Ok(client) = self.link.client().await {
            let _ = tokio::time::timeout(Duration::from_secs(1), client.flush()).await;
        }
    }
}

fn parse_cursor(text: &str) -> Option<(&str, Place)> {
    let Id { pool, origin, .. } = Id::parse(text)?;
    match text.split('.').nth(1)? {
        "l" => Some((pool, Place::Unfinished(origin))),
        "f" => Some((pool, Place::Finished(origin))),
        _ => None,
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
