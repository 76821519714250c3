//! The pools that have tasks in the journal, and how they take their backlog.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;

use parking_lot::Mutex;

use super::context::JournalContext;
use super::job;
use super::live_tasks::Place;
use super::local_pool::LocalPool;
use super::names::Waiting;
use super::store::{Result, Seq, Store, Unfinished};
use crate::daemon::backend::filter::Filter;
use crate::daemon::task::{Term, Timestamp};
use crate::{Error, Pool};

pub struct LocalPools {
    pub context: Arc<JournalContext>,
    by_name: Mutex<BTreeMap<String, Arc<LocalPool>>>,
}

impl LocalPools {
    pub fn new(context: JournalContext) -> Self {
        Self { context: Arc::new(context), by_name: Mutex::default() }
    }

    /// A pool by name, made if there is none.
    pub fn get(&self, name: &str) -> Arc<LocalPool> {
        let mut all = self.by_name.lock();
        if let Some(local) = all.get(name) {
            return local.clone();
        }
        let local = Arc::new(LocalPool::new(name, self.context.clone(), job::take_turn));
        all.entry(name.into()).or_insert(local).clone()
    }

    /// The pool that has a live task. A damaged row may name another.
    pub fn holding(&self, named: &str, seq: Seq) -> Option<Arc<LocalPool>> {
        let holds = |local: &Arc<LocalPool>| local.live.lock().place(seq).is_some();
        let named = self.by_name.lock().get(named).cloned();
        named.filter(holds).or_else(|| self.all().into_iter().find(holds))
    }

    fn all(&self) -> Vec<Arc<LocalPool>> {
        self.by_name.lock().values().cloned().collect()
    }

    pub fn matching(&self, filter: &Filter) -> Vec<Arc<LocalPool>> {
        self.by_name.lock().values().filter(|local| filter.has_pool(&local.name)).cloned().collect()
    }

    pub fn parked(&self) -> Vec<Arc<LocalPool>> {
        self.all().into_iter().filter(|local| local.parked.load(Acquire)).collect()
    }

    /// Forgets those that have no task, and that nothing else refers to.
    pub fn sweep(&self) {
        let is_used = |local: &Arc<LocalPool>| Arc::strong_count(local) > 1;
        self.by_name.lock().retain(|_, local| is_used(local) || local.backlog.used() > 0);
    }

    /// Hands live tasks to their pools, oldest first, and parks those that have none. With
    /// `returned`, only the parked tasks of those pools are touched.
    pub fn recover(&self, store: &Store, returned: Option<Vec<Arc<LocalPool>>>) -> Result<()> {
        // A pool starts nothing until it has its whole backlog, since the most urgent task may be
        // the last one read.
        let begin = |local: Arc<LocalPool>| {
            let pool = local.pool();
            let limiter = pool.as_ref().map(|pool| pool.limiter("recovery"));
            (local, pool, limiter.inspect(|limiter| limiter.cap(Some(0))))
        };
        let (at_start, now) = (returned.is_none(), Timestamp::now());
        let returned = returned.into_iter().flatten();
        let mut pools =
            BTreeMap::from_iter(returned.map(|local| (local.name.clone(), begin(local))));
        let result = store.each_unfinished(|task| {
            if at_start && !pools.contains_key(task.pool) {
                pools.insert(task.pool.into(), begin(self.get(task.pool)));
            }
            if let Some((local, pool, _)) = pools.get(task.pool)
                && (at_start || matches!(local.live.lock().place(task.seq), Some(Place::Parked)))
            {
                restore(local, pool.as_ref(), &task, now);
            }
        });
        let damaged = result.as_deref().unwrap_or_default();
        for (seq, pool) in damaged {
            // A task that was parked is in the pool that it was read with at the start.
            let is_parked = |local: &&Arc<LocalPool>| {
                matches!(local.live.lock().place(*seq), Some(Place::Parked))
            };
            let parked = pools.values().map(|(local, ..)| local).find(is_parked).cloned();
            if let Some(local) = parked.or_else(|| at_start.then(|| self.get(pool))) {
                enter_ending(&local, *seq, 0).fail_damaged(*seq);
            }
        }
        for (name, (local, pool, _limiter)) in pools {
            let tasks = local.live.lock().len();
            local.parked.store(pool.is_none(), Release);
            match pool {
                _ if tasks == 0 => {}
                Some(_) => {
                    tracing::info!(pool = name, "{name}: recovered {tasks} from the journal")
                }
                None => tracing::warn!(
                    pool = name,
                    "{name}: not in the file; keeping its backlog of {tasks} until it returns"
                ),
            }
        }
        result.map(drop)
    }
}

/// Takes back a task that is about to end without running.
fn enter_ending(local: &Arc<LocalPool>, seq: Seq, bytes: u32) -> Arc<LocalPool> {
    local.context.runner.accepted(&local.name);
    local.live.lock().enter(seq, Place::Ending, bytes, Duration::ZERO);
    local.clone()
}

fn restore(local: &Arc<LocalPool>, pool: Option<&Pool>, task: &Unfinished, now: Timestamp) {
    let delay = task.wait.left(now);
    local.index(task.seq, &task.options);
    match pool {
        _ if task.cancelling => {
            enter_ending(local, task.seq, task.bytes).abandon(task.seq, Error::Cancelled)
        }
        _ if let Some(name) = task.options.unique_name().map(Term::stored) => {
            let Unfinished { seq, wait, attempts, bytes, .. } = *task;
            local.live.lock().names.join(&name, seq);
            let options = task.options.clone();
            job::enqueue_behind(local, Waiting { seq, options, wait, attempts }, bytes);
        }
        None => local.live.lock().enter(task.seq, Place::Parked, task.bytes, delay),
        Some(pool) => {
            let described = job::describe(pool, &task.options, delay);
            let reservation = described.restore(task.attempts, task.wait.overdue(now));
            job::enqueue(local, task.seq, reservation, task.bytes, delay, None);
        }
    }
}
