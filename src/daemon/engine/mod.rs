//! Joins the pools, the handlers and the journal. The API and the service see only [`Engine`].
//!
//! 1. A task reaches its pool, and is acknowledged, only after its row is synced.
//! 2. An outcome is shown only after it is synced.
//! 3. A task is in its desk's book exactly while its row is live, as any journal read sees them.

mod apply;
mod batch;
mod book;
mod callbacks;
mod control;
mod desk;
mod job;
mod list;
mod query;
mod remote;
mod stop;
mod submit;

use std::collections::{BTreeMap, HashSet};
use std::fs::File;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::config::Settings;
use crate::reload::{Member, PoolSet};
use tokio::sync::{Notify, Semaphore};
use tokio_util::sync::CancellationToken;

use self::desk::Desk;
pub use self::submit::NewTask;
use super::handler::{Context, Handler};
use super::journal::{Ids, Journal, Opened, Retention, Seq, Slots, Store};
use super::shared::{Share, Shared};
use super::wire::{self, Code, Orphaned, Problem};

/// The daemon's tasks, from submit to outcome.
#[derive(Clone)]
pub struct Engine(Arc<Core>);

struct Core {
    pools: PoolSet<Resources>,
    /// One for each pool that is in the file or has anything left to do.
    desks: Mutex<BTreeMap<String, Arc<Desk>>>,
    journal: Arc<Journal>,
    /// Present if NATS is configured.
    shared: Option<Shared>,
    ids: Ids,
    last_seq: AtomicI64,
    /// Tasks up to this one were accepted by an earlier daemon.
    recovered_up_to: Seq,
    slots: Slots,
    context: Context,
    /// The idempotency keys of submits on their way to the journal.
    claims: Mutex<HashSet<[u8; 32]>>,
    unclaimed: Notify,
    /// A permit for each request that waits.
    waiters: Arc<Semaphore>,
    /// Held by a running task that may be what kills the daemon.
    quarantine: Semaphore,
    /// Attempts that have started, and whose result has not reached the journal's thread.
    attempts: AtomicU64,
    stop_timeout: Mutex<std::time::Duration>,
    stopping: AtomicBool,
    /// Tells running attempts to stop.
    interrupt: CancellationToken,
    /// Tells waiting requests that nothing more will end.
    stopped: CancellationToken,
    _lock: File,
}

/// What belongs to one generation of a pool.
struct Resources {
    handler: Arc<Handler>,
    desk: Arc<Desk>,
}

/// A pool, and what the library does not know about it.
pub struct PoolView {
    pub pool: crate::Pool,
    /// `command`, `process` or `url`.
    pub handler: &'static str,
    pub max_payload: usize,
    /// Whether it has left the file, and is finishing its backlog.
    pub removed: bool,
    /// Why it holds back its starts, if it does.
    pub hold: Option<String>,
    share: Option<Arc<Share>>,
}

impl PoolView {
    /// The pool's figures, its shared tasks included.
    pub fn stats(&self) -> crate::Stats {
        let mut stats = self.pool.stats();
        self.share.iter().for_each(|share| share.correct(&mut stats));
        stats
    }

    pub fn shared(&self) -> Option<wire::Shared> {
        self.share.as_ref()?.status()
    }
}

impl Engine {
    /// Locks the state directory, starts the pools, and gives them the journal's backlog.
    pub async fn open(settings: &Arc<Settings>) -> anyhow::Result<Self> {
        let service = &settings.service;
        let dir = service.state_dir.clone();
        let Opened { store, slots, last_seq, lock } =
            tokio::task::spawn_blocking(move || Store::open(&dir)).await??;
        let interrupt = CancellationToken::new();
        let share = |nats| Shared::open(nats, retention(settings), interrupt.clone());
        let engine = Self(Arc::new(Core {
            shared: settings.nats.clone().map(share),
            pools: PoolSet::default(),
            desks: Mutex::default(),
            ids: store.ids.clone(),
            journal: Journal::start(store, retention(settings))?,
            last_seq: last_seq.into(),
            recovered_up_to: last_seq,
            slots,
            context: Context::open(&service.state_dir).await?,
            claims: Mutex::default(),
            unclaimed: Notify::new(),
            waiters: Arc::new(Semaphore::new((service.max_connections * 3).div_ceil(4))),
            quarantine: Semaphore::new(1),
            attempts: AtomicU64::new(0),
            stop_timeout: Mutex::new(service.stop_timeout),
            stopping: AtomicBool::new(false),
            interrupt,
            stopped: CancellationToken::new(),
            _lock: lock,
        }));
        engine.start(settings).await?;
        Ok(engine)
    }

    pub fn pool(&self, name: &str) -> Result<PoolView, Problem> {
        self.member(name).map(|member| self.view(&member))
    }

    pub fn pools(&self) -> Vec<PoolView> {
        self.0.pools.members().values().map(|member| self.view(member)).collect()
    }

    /// The pools that have unfinished tasks and are not running, for the file does not name them.
    pub fn orphaned(&self) -> Vec<Orphaned> {
        let desks = self.0.desks(None).into_iter().filter(|desk| desk.is_parked());
        let count =
            |desk: Arc<Desk>| Orphaned { pool: desk.name.clone(), tasks: desk.book().len() };
        let shared = self.0.shared.iter().flat_map(Shared::orphaned);
        desks.map(count).chain(shared).filter(|orphaned| orphaned.tasks > 0).collect()
    }

    pub fn max_payload(&self, pool: &str) -> Result<usize, Problem> {
        self.member(pool).map(|member| member.settings.max_payload)
    }

    /// Why the journal cannot be written, while it cannot.
    pub fn journal_error(&self) -> Option<String> {
        self.0.journal.error()
    }

    pub fn is_stopping(&self) -> bool {
        self.0.stopping.load(Ordering::SeqCst)
    }

    /// Returns once the journal's thread has committed what it holds.
    pub async fn ping(&self) {
        let _ = self.0.journal.fresh().read(|_| Ok(())).await;
    }

    fn view(&self, member: &Member<Resources>) -> PoolView {
        use crate::config::HandlerKind::{Command, Process, Url};
        let handler = match apply::handler_of(&member.settings).kind {
            Command(_) => "command",
            Process(_) => "process",
            Url(_) => "url",
        };
        let journal = self.journal_error().map(|_| "the journal cannot be written".into());
        let hold = journal.or_else(|| member.resources.desk.breaker.reason());
        let max_payload = member.settings.max_payload;
        PoolView {
            pool: member.pool.clone(),
            handler,
            max_payload,
            removed: member.removed,
            hold,
            share: self.0.share(member.pool.name()),
        }
    }

    fn member(&self, name: &str) -> Result<Arc<Member<Resources>>, Problem> {
        self.0.pools.get(name).ok_or_else(|| unknown_pool(name))
    }

    fn seq(&self, id: &str) -> Result<Seq, Problem> {
        self.0.ids.parse(id).ok_or_else(|| unknown_task(id))
    }
}

impl Core {
    /// A pool's desk, made if it has none.
    fn desk(self: &Arc<Self>, name: &str) -> Arc<Desk> {
        let mut desks = lock(&self.desks);
        if let Some(desk) = desks.get(name) {
            return desk.clone();
        }
        desks.entry(name.into()).or_insert(Arc::new(Desk::new(name, self.clone()))).clone()
    }

    /// Every desk, or only the one named.
    fn desks(&self, only: Option<&str>) -> Vec<Arc<Desk>> {
        let desks = lock(&self.desks);
        desks.values().filter(|desk| only.is_none_or(|name| name == desk.name)).cloned().collect()
    }
}

fn retention(settings: &Settings) -> Retention {
    Retention { age: settings.service.retain, bytes: settings.service.retain_size }
}

fn unknown_pool(name: &str) -> Problem {
    Problem::new(Code::UnknownPool, format!("there is no pool {name:?}"))
}

fn unknown_task(id: &str) -> Problem {
    Problem::new(Code::UnknownTask, format!("there is no task {id:?}, or it is no longer retained"))
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
