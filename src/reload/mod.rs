//! One loop that serves the file watcher, SIGHUP and explicit reloads.
//!
//! [`Pools::watch`] is all that most programs need. One whose pools own resources reads the file
//! with [`Loaded::read`], keeps its pools in a [`PoolSet`], and gives a [`Reloader`] an [`Apply`]
//! that prepares what [`PoolSet::plan`] lists and then calls [`PoolSet::commit`].

mod driver;
mod lease;
mod pools;
mod report;
mod set;
mod source;
#[cfg(test)]
mod tests;
mod watch;

use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use pools::{Pools, UnknownPool};
pub use report::{Action, PoolChange, Record, Report, Status, Trigger};
pub use set::{Member, PoolSet};
use sha2::{Digest, Sha256};

use self::driver::{Driver, Shared};
use self::source::{Reading, Source};
use self::watch::Watch;
use crate::config::{self, ConfigError, Mode, Settings};

/// The SHA-256 of a file's text in hex, as [`Status`] and [`Report`] give it.
pub fn hash(text: &str) -> String {
    Sha256::digest(text).iter().map(|byte| format!("{byte:02x}")).collect()
}

/// The text of a file, blocking for up to two seconds while a writer has it open.
pub fn read_whole(path: &Path) -> Result<String, ConfigError> {
    source::text(Source::new(path.into()).read(), path)
}

/// Where a file is, and who reads it.
#[derive(Clone)]
struct Origin {
    /// For messages.
    given: PathBuf,
    /// For reading, whatever the working directory becomes.
    absolute: PathBuf,
    mode: Mode,
}

impl Origin {
    fn parse(&self, text: &str) -> Result<Settings, ConfigError> {
        let parsed = Settings::parse(text, &self.absolute, self.mode);
        parsed.map_err(|error| ConfigError { path: self.given.clone(), ..error })
    }

    /// The settings in `text` if they can follow `old`, and a report that lacks only the pools.
    fn judge(&self, text: &str, old: &Settings) -> Result<(Settings, Report), ConfigError> {
        let new = self.parse(text)?;
        let service = config::diff_service(old, &new).map_err(|f| f.locate(text, &self.given))?;
        Ok((new, Report { hash: hash(text), service, pools: Vec::new() }))
    }
}

/// Runs work that reads files.
async fn blocking<T: Send + 'static>(
    path: &Path,
    work: impl FnOnce() -> Result<T, ConfigError> + Send + 'static,
) -> Result<T, ConfigError> {
    tokio::task::spawn_blocking(work).await.map_err(|error| ConfigError::new(path, error))?
}

/// A file that was read whole and passed its checks.
pub struct Loaded {
    origin: Origin,
    source: Source,
    reading: Reading,
    text: String,
    settings: Arc<Settings>,
}

impl Loaded {
    /// Reads and checks a file, waiting up to two seconds for a writer that has it open.
    pub async fn read(path: impl AsRef<Path>, mode: Mode) -> Result<Self, ConfigError> {
        let given = path.as_ref().to_owned();
        blocking(path.as_ref(), move || {
            let absolute = std::path::absolute(&given).map_err(|e| ConfigError::new(&given, e))?;
            let mut source = Source::new(absolute.clone());
            let origin = Origin { given, absolute, mode };
            let reading = source.read();
            let text = source::text(reading.clone(), &origin.given)?;
            let settings = Arc::new(origin.parse(&text)?);
            Ok(Self { origin, source, reading, text, settings })
        })
        .await
    }

    /// What the file says.
    pub fn settings(&self) -> &Arc<Settings> {
        &self.settings
    }
}

/// Why an [`Apply`] changed nothing. It must hold no secret.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Refusal {
    /// The pool at fault, whose line the error will give.
    pub pool: Option<String>,
    /// What went wrong.
    pub cause: String,
}

/// Puts settings into effect. Calls never overlap. They come on the loop's own thread, within the
/// context of the runtime that started it.
pub trait Apply: Send + 'static {
    /// Applies all of `new` or none of it. The pools in `restart`, all of which are in `new`, get
    /// a new generation even if their settings are the same. If the loop is stopped, the future is
    /// dropped, so it should not wait once it has begun to commit.
    fn apply(
        &mut self,
        new: &Arc<Settings>,
        restart: &[String],
    ) -> impl Future<Output = Result<Vec<PoolChange>, Refusal>> + Send;

    /// A reload begins.
    fn reloading(&mut self) {}

    /// Follows every `reloading`, whether the file was applied or refused.
    fn reloaded(&mut self, _status: &Status) {}
}

/// A handle on the reload loop, which ends when the last clone is dropped.
///
/// The loop logs each change and each refusal. It refuses a change under `[service]` or `[nats]`
/// that needs a restart.
#[derive(Clone)]
pub struct Reloader(Arc<StopOnDrop>);

struct StopOnDrop(Arc<Shared>);

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        self.0.stop();
    }
}

impl Reloader {
    /// Starts watching a file whose settings the caller has already put into effect. An edit made
    /// since it was read is applied at once.
    ///
    /// # Panics
    /// Outside a tokio runtime, or if no thread can be started.
    pub fn start(loaded: Loaded, apply: impl Apply) -> Self {
        Self::start_with(loaded, apply, Watch::new)
    }

    fn start_with(
        loaded: Loaded,
        apply: impl Apply,
        watch: fn(Box<dyn Fn() + Send>) -> notify::Result<Watch>,
    ) -> Self {
        let shared = Arc::new(Shared::new(loaded.origin, loaded.settings, &loaded.text));
        let driver = Driver::new(shared.clone(), loaded.source, loaded.reading, apply, watch);
        let thread = std::thread::Builder::new().name("hotpool-reload".into());
        thread.spawn(|| driver.run()).expect("a thread for the reload loop");
        Self(Arc::new(StopOnDrop(shared)))
    }

    fn shared(&self) -> &Arc<Shared> {
        &self.0.0
    }

    /// Reloads on each of these signals too. Make the stream first thing in `main`, so that a
    /// SIGHUP during start-up is kept for later and kills nothing.
    pub fn reload_on(&self, mut signal: tokio::signal::unix::Signal) {
        let shared = self.shared().clone();
        let mut stopped = shared.stopped.subscribe();
        tokio::spawn(async move {
            loop {
                tokio::select! {
                    Some(()) = signal.recv() => shared.post(|inbox| inbox.signal = true),
                    _ = stopped.wait_for(|stopped| *stopped) => return,
                }
            }
        });
    }

    /// Reads the file now and waits for the swap. The pools in `restart` get a new generation even
    /// if their settings are the same. Dropping the future does not stop the reload.
    pub async fn reload(&self, restart: Vec<String>) -> Result<Report, ConfigError> {
        let (asker, answer) = tokio::sync::oneshot::channel();
        self.shared().post(|inbox| inbox.requests.push((restart, asker)));
        answer.await.unwrap_or_else(|_| Err(self.shared().stopped_error()))
    }

    /// What a reload would change if the file held `text`. Nothing is changed or started.
    pub async fn preview(&self, text: String) -> Result<Report, ConfigError> {
        let (origin, old) = (self.shared().origin.clone(), self.settings());
        blocking(&self.shared().origin.given, move || {
            let (new, mut report) = origin.judge(&text, &old)?;
            for (name, settings) in &new.pools {
                let changes = old.pools.get(name).map(|old| config::diff(old, settings));
                report.pools.push(match changes {
                    None => PoolChange::new(name, Action::Added),
                    Some(changes) if changes.is_empty() => continue,
                    Some(changes) => {
                        PoolChange { changes, ..PoolChange::new(name, Action::Changed) }
                    }
                });
            }
            let removed = old.pools.keys().filter(|name| !new.pools.contains_key(*name));
            report.pools.extend(removed.map(|name| PoolChange::new(name, Action::Removed)));
            Ok(report)
        })
        .await
    }

    /// The settings in effect.
    pub fn settings(&self) -> Arc<Settings> {
        self.shared().settings.load_full()
    }

    /// The state of the file, and the latest reloads. It never waits for a reload.
    pub fn status(&self) -> Arc<Status> {
        self.shared().status.load_full()
    }

    /// Ends the loop, abandoning a reload that is still being prepared. Later reloads are refused.
    pub fn stop(&self) {
        self.shared().stop();
    }

    /// After [`stop`](Self::stop), waits until no reload can change a pool any more.
    pub async fn ended(&self) {
        drop(self.shared().applying.lock().await);
    }
}
