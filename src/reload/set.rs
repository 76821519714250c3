//! The pools of a file: creates, swaps, closes, revives and forgets them.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use arc_swap::ArcSwap;
use parking_lot::Mutex;

use super::report::{Action, PoolChange};
use crate::Pool;
use crate::config::{PoolSettings, Settings, diff};

/// A pool with the settings and resources of its current generation.
#[non_exhaustive]
pub struct Member<R> {
    /// The pool, which is the same across swaps.
    pub pool: Pool,
    /// Its settings.
    pub settings: PoolSettings,
    /// Its resources, as given to [`PoolSet::commit`].
    pub resources: Arc<R>,
    /// Whether it has left the file, and is closed and finishing its backlog.
    pub removed: bool,
}

type Members<R> = BTreeMap<String, Arc<Member<R>>>;
type IsNeeded = Box<dyn Fn(&str) -> bool + Send + Sync>;

/// The pause between two looks at whether a removed pool is still needed.
const LOOK: Duration = Duration::from_millis(100);

/// Named pools that follow a file, each with resources of type `R`. Clones share the pools.
///
/// A pool that leaves the file is closed, and is forgotten, with its resources, once its backlog
/// is done. If it returns before that, it carries on.
pub struct PoolSet<R>(Arc<Roster<R>>);

struct Roster<R> {
    members: ArcSwap<Members<R>>,
    /// Held to change `members`. For each removed pool, the task that will forget it, if any.
    leaving: Mutex<BTreeMap<String, Option<tokio::task::AbortHandle>>>,
    /// How many removed pools are never forgotten.
    keep: usize,
    /// Whether a removed pool has a backlog that it does not know of.
    is_needed: OnceLock<IsNeeded>,
}

impl<R> Clone for PoolSet<R> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<R> Default for PoolSet<R> {
    fn default() -> Self {
        Self::keeping(0)
    }
}

impl<R> PoolSet<R> {
    /// A set in which so many removed pools stay, so that handles on them work again if they return.
    pub(super) fn keeping(keep: usize) -> Self {
        let (members, leaving, is_needed) = Default::default();
        Self(Arc::new(Roster { members, leaving, keep, is_needed }))
    }

    /// Keeps a removed pool, even an idle one, while this says that it may get more tasks.
    #[cfg(feature = "daemon")]
    pub(crate) fn keep_while(&self, is_needed: impl Fn(&str) -> bool + Send + Sync + 'static) {
        self.0.is_needed.get_or_init(|| Box::new(is_needed));
    }
}

impl<R: Send + Sync + 'static> PoolSet<R> {
    /// A pool by name, even a removed one that still has a backlog. It takes no lock.
    pub fn get(&self, name: &str) -> Option<Arc<Member<R>>> {
        self.0.members.load().get(name).cloned()
    }

    /// Every pool by name, as of one moment.
    pub fn members(&self) -> Arc<BTreeMap<String, Arc<Member<R>>>> {
        self.0.members.load_full()
    }

    /// The pools of `new` that need a new generation, and so resources: those that are new,
    /// changed, returning or in `restart`.
    pub fn plan<'a>(
        &self,
        new: &'a Settings,
        restart: &[String],
    ) -> Vec<(&'a str, &'a PoolSettings)> {
        let members = self.0.members.load();
        let untouched = |name: &String, settings: &PoolSettings| {
            let same =
                members.get(name).is_some_and(|old| !old.removed && old.settings == *settings);
            same && !restart.contains(name)
        };
        let touched = new.pools.iter().filter(|(name, settings)| !untouched(name, settings));
        touched.map(|(name, settings)| (name.as_str(), settings)).collect()
    }

    /// Gives each pool in `prepared`, which holds resources for what [`plan`](Self::plan) listed,
    /// a new generation, and closes the pools that `new` does not name. No other is touched.
    ///
    /// # Panics
    /// Outside a tokio runtime, or if a pool's config was altered and fails its check.
    pub fn commit(
        &self,
        new: &Settings,
        mut prepared: BTreeMap<String, Arc<R>>,
    ) -> Vec<PoolChange> {
        const CHECKED: &str = "settings are checked when they are read";
        let mut leaving = self.0.leaving.lock();
        let before = self.members();
        let mut members = Members::clone(&before);
        let mut report = Vec::new();
        for (name, settings) in &new.pools {
            let Some(resources) = prepared.remove(name) else { continue };
            let config = settings.config.clone();
            let mut change =
                PoolChange { noun: noun(settings), ..PoolChange::new(name, Action::Added) };
            let pool = match before.get(name) {
                None => {
                    let builder = Pool::builder(config).name(name.as_str());
                    builder.resources(resources.clone()).build().expect(CHECKED)
                }
                Some(old) => {
                    let swap = old.pool.reconfigure_with(config, resources.clone()).expect(CHECKED);
                    (change.carried, change.draining) = (swap.carried, swap.draining);
                    change.changes = diff(&old.settings, settings);
                    change.action = match leaving.remove(name) {
                        Some(forget) => {
                            forget.inspect(tokio::task::AbortHandle::abort);
                            old.pool.reopen();
                            Action::Returned
                        }
                        None if change.changes.is_empty() => Action::Restarted,
                        None => Action::Changed,
                    };
                    old.pool.clone()
                }
            };
            change.generation = Some(pool.generation());
            report.push(change);
            let member = Member { pool, settings: settings.clone(), resources, removed: false };
            members.insert(name.clone(), Arc::new(member));
        }
        for (name, old) in before.iter().filter(|(name, _)| !new.pools.contains_key(*name)) {
            if old.removed {
                continue;
            }
            old.pool.close();
            let stats = old.pool.stats();
            report.push(PoolChange {
                generation: Some(stats.generation),
                carried: stats.queued + stats.scheduled,
                draining: stats.running,
                paused: old.settings.config.is_paused(),
                noun: noun(&old.settings),
                ..PoolChange::new(name, Action::Removed)
            });
            let (pool, settings) = (old.pool.clone(), old.settings.clone());
            let resources = old.resources.clone();
            let member = Arc::new(Member { pool, settings, resources, removed: true });
            members.insert(name.clone(), member.clone());
            let forget = forget_when_idle(Arc::downgrade(&self.0), name.clone(), member);
            let forget =
                (leaving.len() >= self.0.keep).then(|| tokio::spawn(forget).abort_handle());
            leaving.insert(name.clone(), forget);
        }
        self.0.members.store(Arc::new(members));
        report
    }
}

fn noun(settings: &PoolSettings) -> &'static str {
    if settings.is_only_gate() { "request" } else { "task" }
}

async fn forget_when_idle<R>(set: Weak<Roster<R>>, name: String, member: Arc<Member<R>>) {
    while set.upgrade().is_some_and(|set| set.is_needed.get().is_some_and(|asks| asks(&name))) {
        tokio::time::sleep(LOOK).await;
    }
    member.pool.idle().await;
    let Some(set) = set.upgrade() else { return };
    let mut leaving = set.leaving.lock();
    let mut members = Members::clone(&set.members.load());
    // The pool may have returned while this task waited for the lock.
    if members.remove(&name).is_some_and(|current| Arc::ptr_eq(&current, &member)) {
        leaving.remove(&name);
        set.members.store(Arc::new(members));
        tracing::info!(pool = name, "{name}: the removed pool has finished its backlog");
    }
}
