//! The pools of a watched file, inside your own program.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use tokio::signal::unix::{SignalKind, signal};

use super::apply::{Apply, Refusal};
use super::loaded::Loaded;
use super::reloader::Reloader;
use super::report::{PoolChange, Report, Status};
use super::set::PoolSet;
use crate::config::{ConfigError, MAX_POOLS, Mode, Settings, nearest};
use crate::{Pool, ShutdownReport};

/// The pools that a `pool.toml` names, retuned each time it is saved.
///
/// Clones share the pools. Keep one alive: dropping the last ends the watch, and the [`Pool`]s that
/// you still hold carry on with the settings they have.
///
/// ```no_run
/// # async fn example() -> Result<(), Box<dyn std::error::Error>> {
/// let pools = hotpool::Pools::watch("pool.toml").await?;
/// let mail = pools.get("mail")?;
/// let sent = mail.run(async { "sent" }).await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Pools {
    set: PoolSet<()>,
    reloader: Reloader,
}

/// The file names no such pool.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("no pool is named {name:?}{}", nearest.as_ref().map(|n| format!("; the nearest is {n:?}")).unwrap_or_default())]
#[non_exhaustive]
pub struct UnknownPool {
    /// The name that was asked for.
    pub name: String,
    /// The most similar name in the file.
    pub nearest: Option<String>,
}

struct Follow(PoolSet<()>);

impl Follow {
    fn commit(&self, new: &Settings, restart: &[String]) -> Vec<PoolChange> {
        let plan = self.0.plan(new, restart).into_iter();
        self.0.commit(new, plan.map(|(name, _)| (name.into(), Arc::new(()))).collect())
    }
}

impl Apply for Follow {
    async fn apply(
        &mut self,
        new: &Arc<Settings>,
        restart: &[String],
    ) -> Result<Vec<PoolChange>, Refusal> {
        Ok(self.commit(new, restart))
    }
}

impl Pools {
    /// Starts the pools of a file and watches it. A later save that is refused changes nothing; it
    /// is logged, and shown by [`status`](Self::status). SIGHUP is left alone.
    pub async fn watch(path: impl AsRef<Path>) -> Result<Self, ConfigError> {
        Ok(Self::follow(Loaded::read(path, Mode::Library).await?))
    }

    /// Like [`watch`](Self::watch), for a TOML file of the program's own. The pools are the tables
    /// under `section`, a dotted key such as `app.limits`, and the file's other keys are ignored.
    pub async fn watch_section(path: impl AsRef<Path>, section: &str) -> Result<Self, ConfigError> {
        let loaded = Loaded::read_section(path.as_ref(), Mode::Library, Some(section.into()));
        Ok(Self::follow(loaded.await?))
    }

    fn follow(loaded: Loaded) -> Self {
        let set = PoolSet::keeping(MAX_POOLS);
        let follow = Follow(set.clone());
        follow.commit(loaded.settings(), &[]);
        Self { set, reloader: Reloader::start(loaded, follow) }
    }

    /// A pool by name. The handle stays valid across every swap. While the pool is out of the
    /// file, it finishes its backlog and refuses new tasks with
    /// [`Error::Closed`](crate::Error::Closed).
    pub fn get(&self, name: &str) -> Result<Pool, UnknownPool> {
        match self.set.get(name) {
            Some(member) if !member.removed => Ok(member.pool.clone()),
            _ => {
                let pools = self.all();
                let nearest = nearest(name, pools.iter().map(Pool::name)).map(String::from);
                Err(UnknownPool { name: name.into(), nearest })
            }
        }
    }

    /// The pools that the file names, in order of name.
    pub fn all(&self) -> Vec<Pool> {
        let members = self.set.members();
        members
            .values()
            .filter(|member| !member.removed)
            .map(|member| member.pool.clone())
            .collect()
    }

    /// Also reloads on SIGHUP, which from now on no longer ends the process.
    pub fn reload_on_sighup(&self) -> std::io::Result<()> {
        self.reloader.reload_on(signal(SignalKind::hangup())?);
        Ok(())
    }

    /// Reads the file now, and says what changed or why nothing did. Dropping the future does not
    /// stop the reload.
    pub async fn reload(&self) -> Result<Report, ConfigError> {
        self.reloader.reload(Vec::new()).await
    }

    /// Whether the file on disk was refused, and the latest reloads.
    pub fn status(&self) -> Arc<Status> {
        self.reloader.status()
    }

    /// Ends the watch, closes every pool and waits for all that they accepted. Dropping the future
    /// ends only the waiting.
    pub async fn shutdown(&self) -> BTreeMap<String, ShutdownReport> {
        self.reloader.stop();
        // A reload that is committing now may yet add or reopen a pool.
        self.reloader.ended().await;
        let members = self.set.members();
        let reports =
            members.iter().map(async |(name, member)| (name.clone(), member.pool.shutdown().await));
        futures_util::future::join_all(reports).await.into_iter().collect()
    }
}

impl std::fmt::Debug for Pools {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_list().entries(self.all().iter().map(Pool::name)).finish()
    }
}
