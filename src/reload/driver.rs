//! The loop. It has a thread of its own, so that neither a slow disk nor a runtime full of
//! CPU-heavy tasks delays the other.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use arc_swap::ArcSwap;
use parking_lot::{Condvar, Mutex};
use tokio::sync::{oneshot, watch};

use super::apply::{Apply, Refusal};
use super::loaded::{Origin, hash};
use super::report::{Record, Report, Status, Trigger};
use super::source::{self, FileReader, Reading};
use super::watch::FileWatch;
use crate::config::{ConfigError, Fault, Settings};

/// The pause after a hint, in which the steps of one save run together.
const SETTLE: Duration = Duration::from_millis(15);
/// How often the file is compared, for changes that send no event.
const POLL_WATCHED: Duration = Duration::from_secs(1);
const POLL_UNWATCHED: Duration = Duration::from_millis(250);
const HISTORY: usize = 50;

pub(super) type ReloadResult = Result<Report, ConfigError>;

/// What the loop has been asked since it last looked. Hints and signals pile up to one.
#[derive(Default)]
pub(super) struct Requests {
    hint: bool,
    pub signal: bool,
    pub requests: Vec<(Vec<String>, oneshot::Sender<ReloadResult>)>,
}

/// What the loop shares with its handles.
pub(super) struct LoopState {
    pub origin: Origin,
    pub settings: ArcSwap<Settings>,
    pub status: ArcSwap<Status>,
    pub stopped: watch::Sender<bool>,
    /// Held while a reload is applied.
    pub applying: tokio::sync::Mutex<()>,
    /// `None` once the loop has been stopped.
    inbox: Mutex<Option<Requests>>,
    posted: Condvar,
}

impl LoopState {
    pub fn new(origin: Origin, settings: Arc<Settings>, text: &str) -> Self {
        let status = Status {
            path: origin.absolute.clone(),
            hash: hash(text),
            applied_at: SystemTime::now(),
            error: None,
            applied: 0,
            refused: 0,
            history: Vec::new(),
        };
        Self {
            origin,
            settings: settings.into(),
            status: Arc::new(status).into(),
            stopped: watch::Sender::new(false),
            applying: tokio::sync::Mutex::default(),
            inbox: Mutex::new(Some(Requests { hint: true, ..Requests::default() })),
            posted: Condvar::new(),
        }
    }

    pub fn post(&self, write: impl FnOnce(&mut Requests)) {
        self.inbox.lock().as_mut().map(write);
        self.posted.notify_one();
    }

    pub fn stop(&self) {
        self.inbox.lock().take();
        self.stopped.send_replace(true);
        self.posted.notify_one();
    }

    /// Waits for something to do, or until it is time to poll.
    fn next(&self, poll: Duration) -> Option<Requests> {
        let unasked = |inbox: &Requests| !inbox.signal && inbox.requests.is_empty();
        let idle =
            |inbox: &mut Option<Requests>| inbox.as_ref().is_some_and(|i| unasked(i) && !i.hint);
        let mut inbox = self.inbox.lock();
        self.posted.wait_while_for(&mut inbox, idle, poll);
        if inbox.as_ref()?.hint {
            self.posted.wait_while_for(&mut inbox, |i| i.as_ref().is_some_and(unasked), SETTLE);
        }
        inbox.as_mut().map(std::mem::take)
    }

    pub fn stopped_error(&self) -> ConfigError {
        ConfigError::new(
            &self.origin.given,
            "is not reloaded any more, since the pools are stopping",
        )
    }
}

pub(super) struct Driver<A> {
    state: Arc<LoopState>,
    source: FileReader,
    /// The reading that was last acted on.
    seen: Reading,
    /// Whether the last attempt to watch failed, which is worth one warning.
    polling: bool,
    apply: A,
    runtime: tokio::runtime::Handle,
}

impl<A> Drop for Driver<A> {
    /// Even after a panic in `apply`, nobody is left waiting for an answer.
    fn drop(&mut self) {
        self.state.stop();
    }
}

impl<A: Apply> Driver<A> {
    /// Sets up the watches, so that every write from now on is seen.
    pub fn new(
        state: Arc<LoopState>,
        source: FileReader,
        seen: Reading,
        apply: A,
        watch: fn(Box<dyn Fn() + Send>) -> notify::Result<FileWatch>,
    ) -> Self {
        let hints = Arc::downgrade(&state);
        let hint = move || {
            if let Some(state) = hints.upgrade() {
                state.post(|inbox| inbox.hint = true);
            }
        };
        let runtime = tokio::runtime::Handle::current();
        let mut driver = Self { state, source, seen, polling: false, apply, runtime };
        match watch(Box::new(hint)) {
            Ok(watch) => driver.source.watch = Some(watch),
            Err(error) => driver.note_watch(Err(error)),
        }
        driver.follow();
        driver
    }

    fn follow(&mut self) {
        if let Some(watch) = &mut self.source.watch {
            let result = watch.follow(&self.source.path);
            self.note_watch(result);
        }
    }

    fn note_watch(&mut self, result: notify::Result<()>) {
        let was_polling = std::mem::replace(&mut self.polling, result.is_err());
        if let (Err(error), false) = (result, was_polling) {
            let path = self.state.origin.given.display();
            tracing::warn!("{path}: cannot be watched ({error}); polling every {POLL_UNWATCHED:?}");
        }
    }

    pub fn run(mut self) {
        loop {
            let poll = if self.polling { POLL_UNWATCHED } else { POLL_WATCHED };
            let Some(Requests { signal, requests, .. }) = self.state.next(poll) else { return };
            self.follow();
            let trigger = match (signal, requests.is_empty()) {
                (_, false) => Trigger::Request,
                (true, _) => Trigger::Signal,
                _ if self.source.peek() == self.seen => continue,
                _ => Trigger::File,
            };
            let reading = self.source.read();
            if trigger == Trigger::File && reading == self.seen {
                continue;
            }
            let text = source::text(reading.clone(), &self.state.origin.given);
            let (plain, restarts): (Vec<_>, Vec<_>) =
                requests.into_iter().partition(|(restart, _)| restart.is_empty());
            // A restart may be refused for its own reasons, which must not hold back the rest.
            if signal || !plain.is_empty() || restarts.is_empty() {
                self.seen = reading;
                let answer = self.reload(&text, trigger, &[]);
                for (_, asker) in plain {
                    let _ = asker.send(answer.clone());
                }
            }
            for (restart, asker) in restarts {
                let _ = asker.send(self.reload(&text, trigger, &restart));
            }
        }
    }

    fn reload(
        &mut self,
        text: &Result<String, ConfigError>,
        trigger: Trigger,
        restart: &[String],
    ) -> ReloadResult {
        self.apply.reloading();
        let answer = text.clone().and_then(|text| self.apply(&text, restart));
        // A failed restart is no verdict on the file, which the loop tries by itself if it is new.
        self.record(trigger, &answer, answer.is_ok() || restart.is_empty());
        self.apply.reloaded(&self.state.status.load());
        answer
    }

    fn apply(&mut self, text: &str, restart: &[String]) -> ReloadResult {
        let Self { state, apply, runtime, .. } = self;
        let origin = &state.origin;
        let (new, mut report) = origin.judge(text, &state.settings.load())?;
        if let Some(name) = restart.iter().find(|name| !new.pools.contains_key(*name)) {
            return Err(ConfigError::new(
                &origin.given,
                format!("has no pool {name:?} to restart"),
            ));
        }
        let (new, mut stopped) = (Arc::new(new), state.stopped.subscribe());
        let applied = runtime.block_on(async {
            let _applying = state.applying.lock().await;
            tokio::select! {
                biased;
                _ = stopped.wait_for(|stopped| *stopped) => Err(state.stopped_error()),
                applied = apply.apply(&new, restart) => Ok(applied),
            }
        })?;
        report.pools = applied.map_err(|Refusal { pool, cause }| {
            let cause = format!("cannot be applied: {cause}");
            match pool {
                Some(pool) => Fault::new(&pool, cause).under("pools").locate(text, &origin.given),
                None => ConfigError::new(&origin.given, cause),
            }
        })?;
        state.settings.store(new);
        Ok(report)
    }

    fn record(&self, trigger: Trigger, answer: &ReloadResult, judges_file: bool) {
        let mut status = Status::clone(&self.state.status.load());
        let (at, path) = (SystemTime::now(), self.state.origin.given.display());
        match answer {
            Ok(report) => {
                for change in &report.service {
                    tracing::info!("service: {change}");
                }
                for change in &report.pools {
                    tracing::info!(pool = change.pool, generation = change.generation, "{change}");
                }
                if report.is_empty() && (trigger != Trigger::File || status.error.is_some()) {
                    tracing::info!("{path}: accepted, with no change to the settings");
                }
                if !report.is_empty() || status.hash != report.hash {
                    (status.hash, status.applied_at) = (report.hash.clone(), at);
                }
                status.applied += u64::from(!report.is_empty());
            }
            Err(error) => {
                tracing::error!("{error}; still running the previous settings");
                status.refused += 1;
            }
        }
        if judges_file {
            status.error = answer.clone().err();
        }
        if !answer.as_ref().is_ok_and(Report::is_empty) {
            // The same refusal again takes the place of the last, and leaves room for the others.
            status.history.pop_if(|last| answer.is_err() && last.result == *answer);
            if status.history.len() == HISTORY {
                status.history.remove(0);
            }
            status.history.push(Record { at, trigger, result: answer.clone() });
        }
        self.state.status.store(Arc::new(status));
    }
}
