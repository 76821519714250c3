//! The handle on the loop.

use std::sync::Arc;

use super::apply::Apply;
use super::driver::Driver;
use super::loaded::{Loaded, blocking};
use super::report::{Action, PoolChange, Report, Status};
use super::state::LoopState;
use super::watch::FileWatch;
use crate::config::{self, ConfigError, Settings};

/// A handle on the reload loop, which ends when the last clone is dropped.
///
/// The loop logs each change and each refusal. It refuses a change under `[service]` or `[nats]`
/// that needs a restart.
#[derive(Clone)]
pub struct Reloader(Arc<StopOnDrop>);

struct StopOnDrop(Arc<LoopState>);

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
        Self::start_with(loaded, apply, FileWatch::new)
    }

    pub(super) fn start_with(
        loaded: Loaded,
        apply: impl Apply,
        watch: fn(Box<dyn Fn() + Send>) -> notify::Result<FileWatch>,
    ) -> Self {
        let (driver, state) = Driver::new(loaded, apply, watch);
        let thread = std::thread::Builder::new().name("hotpool-reload".into());
        thread.spawn(|| driver.run()).expect("a thread for the reload loop");
        Self(Arc::new(StopOnDrop(state)))
    }

    fn state(&self) -> &Arc<LoopState> {
        &self.0.0
    }

    /// Reloads on each of these signals too. Make the stream first thing in `main`, so that a
    /// SIGHUP during start-up is kept for later and kills nothing.
    pub fn reload_on(&self, mut signal: tokio::signal::unix::Signal) {
        let state = self.state().clone();
        let mut stopped = state.stopped.subscribe();
        tokio::spawn(async move {
            loop {
                tokio::select! {
                    Some(()) = signal.recv() => state.post(|inbox| inbox.signal = true),
                    _ = stopped.wait_for(|stopped| *stopped) => return,
                }
            }
        });
    }

    /// Reads the file now and waits for the swap. The pools in `restart` get a new generation even
    /// if their settings are the same. Dropping the future does not stop the reload.
    pub async fn reload(&self, restart: Vec<String>) -> Result<Report, ConfigError> {
        let (asker, answer) = tokio::sync::oneshot::channel();
        self.state().post(|inbox| inbox.requests.push((restart, asker)));
        answer.await.unwrap_or_else(|_| Err(self.state().stopped_error()))
    }

    /// What a reload would change if the file held `text`. Nothing is changed or started.
    pub async fn preview(&self, text: String) -> Result<Report, ConfigError> {
        let (origin, old) = (self.state().origin.clone(), self.settings());
        blocking(&self.state().origin.given, move || {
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
        self.state().settings.load_full()
    }

    /// The state of the file, and the latest reloads. It never waits for a reload.
    pub fn status(&self) -> Arc<Status> {
        self.state().status.load_full()
    }

    /// Ends the loop, abandoning a reload that is still being prepared. Later reloads are refused.
    pub fn stop(&self) {
        self.state().stop();
    }

    /// After [`stop`](Self::stop), waits until no reload can change a pool any more.
    pub async fn ended(&self) {
        drop(self.state().applying.lock().await);
    }
}
