//! What the loop shares with its handles: their requests, and what it has published.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::task::Wake;
use std::time::{Duration, SystemTime};

use arc_swap::ArcSwap;
use parking_lot::{Condvar, Mutex};
use tokio::sync::{oneshot, watch};

use super::loaded::{Origin, hash};
use super::report::{Record, Report, Status, Trigger, after_refusal};
use crate::config::{ConfigError, Settings};

/// The pause after a hint, in which the steps of one save run together.
const SETTLE: Duration = Duration::from_millis(15);
const HISTORY: usize = 50;

pub(super) type ReloadResult = Result<Report, ConfigError>;

/// What the loop has been asked since it last looked. Hints and signals pile up to one.
#[derive(Default)]
pub(super) struct Requests {
    pub hint: bool,
    /// Whether something that a save waits for has become ready.
    pub woken: bool,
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
    /// Only a panic ends the loop without this.
    was_told_to_stop: AtomicBool,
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
            pending: Vec::new(),
            warnings: settings.warnings.clone(),
        };
        Self {
            origin,
            settings: settings.into(),
            status: Arc::new(status).into(),
            stopped: watch::Sender::new(false),
            applying: tokio::sync::Mutex::default(),
            inbox: Mutex::new(Some(Requests { hint: true, ..Requests::default() })),
            posted: Condvar::new(),
            was_told_to_stop: AtomicBool::new(false),
        }
    }

    pub fn post(&self, write: impl FnOnce(&mut Requests)) {
        self.inbox.lock().as_mut().map(write);
        self.posted.notify_one();
    }

    pub fn stop(&self) {
        self.was_told_to_stop.store(true, SeqCst);
        self.end();
    }

    pub fn end(&self) {
        self.inbox.lock().take();
        self.stopped.send_replace(true);
        self.posted.notify_one();
    }

    /// Waits for something to do, or until it is time to poll.
    pub fn next(&self, poll: Duration) -> Option<Requests> {
        let unasked = |inbox: &Requests| !inbox.signal && !inbox.woken && inbox.requests.is_empty();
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
        let why = match self.was_told_to_stop.load(SeqCst) {
            true => "the pools are stopping",
            false => "a reload panicked, and may be half applied; see the log, and restart",
        };
        ConfigError::new(&self.origin.given, format!("is not reloaded any more, since {why}"))
    }

    /// Only the loop calls this, so no update is lost.
    pub fn update(&self, change: impl FnOnce(&mut Status)) {
        let mut status = Status::clone(&self.status.load());
        change(&mut status);
        self.status.store(Arc::new(status));
    }
}

impl Wake for LoopState {
    fn wake(self: Arc<Self>) {
        self.post(|inbox| inbox.woken = true);
    }
}

/// Logs how a reload ended, and adds it to the counts and the history.
pub(super) fn record(status: &mut Status, trigger: Trigger, result: &ReloadResult) {
    let at = SystemTime::now();
    match result {
        Ok(report) => {
            for change in &report.service {
                tracing::info!("service: {change}");
            }
            for change in &report.pools {
                tracing::info!(pool = change.pool, generation = change.generation, "{change}");
            }
            if !report.is_empty() {
                (status.applied, status.applied_at) = (status.applied + 1, at);
            }
        }
        Err(error) => {
            tracing::error!("{error}; {}", after_refusal(&error.cause));
            status.refused += 1;
        }
    }
    // The same refusal again takes the place of the last, and leaves room for the others.
    status.history.pop_if(|last| result.is_err() && last.result == *result);
    if status.history.len() == HISTORY {
        status.history.remove(0);
    }
    status.history.push(Record { at, trigger, result: result.clone() });
}
