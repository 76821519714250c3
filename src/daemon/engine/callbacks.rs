//! Delivers outcomes. Each callback has a pool of its own, so a slow one delays only itself.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use crate::{Attempt, Config, Error, Job, Pool, Verdict};
use arc_swap::ArcSwapOption;

use super::desk::Desk;
use super::lock;
use super::submit::describe;
use crate::daemon::attempt::{judge_delivery, log_undelivered};
use crate::daemon::handler::Callback;
use crate::daemon::journal::{self, Delivery, Store, Wait};
use crate::daemon::wire::{Code, Problem};

/// Deliveries to one callback at once.
const WORKERS: usize = 16;
/// The shortest and longest wait before a delivery is tried again.
const BACKOFF: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(3600));
/// With this many outcomes undelivered, submits that name the callback are refused.
const MOST_UNDELIVERED: usize = 100_000;

/// The outcomes that wait for one callback. It starts none until it has an address.
pub struct Outbox {
    name: String,
    pool: Pool,
    callback: ArcSwapOption<Callback>,
    undelivered: AtomicUsize,
}

impl Outbox {
    pub fn aimed(&self) -> Option<(Pool, Arc<Callback>)> {
        Some((self.pool.clone(), self.callback.load_full()?))
    }

    pub fn stop(&self) {
        self.pool.cap(Some(0));
    }
}

impl Desk {
    /// Gives a callback its address, for the deliveries that wait and those to come.
    pub fn aim(&self, name: &str, callback: Callback, retries: u32) {
        let config = Config::new(WORKERS).retries(retries).backoff(BACKOFF.0, BACKOFF.1);
        let outbox = self.outbox(name, config.clone());
        outbox.callback.store(Some(Arc::new(callback)));
        outbox.pool.reconfigure(config).expect("the settings are valid");
    }

    /// A callback's outbox, made with `config` if it has none.
    fn outbox(&self, name: &str, config: Config) -> Arc<Outbox> {
        let make = || {
            let pool = Pool::builder(config).name(format!("{}.callbacks.{name}", self.name));
            let pool = pool.build().expect("the settings are valid, and this is the runtime");
            let (callback, undelivered) = Default::default();
            Arc::new(Outbox { name: name.into(), pool, callback, undelivered })
        };
        lock(&self.outboxes).entry(name.into()).or_insert_with(make).clone()
    }

    pub fn check_outbox(&self, name: &str) -> Result<(), Problem> {
        let undelivered = lock(&self.outboxes).get(name).map(|o| o.undelivered.load(Relaxed));
        check_undelivered(name, undelivered.unwrap_or(0))
    }

    /// Starts on a delivery that is on disk.
    pub fn deliver(self: Arc<Self>, delivery: Delivery) {
        let Delivery { turn, name, attempts, wait } = delivery;
        let outbox = self.outbox(&name, Config::new(0));
        if outbox.undelivered.fetch_add(1, Relaxed) == 0 && outbox.pool.config().workers == 0 {
            let pool = &self.name;
            tracing::warn!(pool, "{pool}: keeping outcomes until the file names callback {name}");
        }
        let task = describe(&outbox.pool, None, None, wait.left(journal::now()));
        let reservation = task.restore(attempts, Duration::ZERO);
        reservation.submit_job(DeliveryJob { desk: self, outbox, turn, last: None });
    }
}

pub fn check_undelivered(name: &str, undelivered: usize) -> Result<(), Problem> {
    if undelivered < MOST_UNDELIVERED {
        return Ok(());
    }
    let detail = format!("callback {name} has {MOST_UNDELIVERED} outcomes undelivered");
    Err(Problem::new(Code::Full, detail))
}

struct DeliveryJob {
    desk: Arc<Desk>,
    outbox: Arc<Outbox>,
    turn: i64,
    /// The task, and why the last try failed. Present from a try until the pool has judged it.
    last: Option<String>,
}

impl DeliveryJob {
    async fn send(&mut self) -> Verdict {
        let (core, turn) = (&self.desk.core, self.turn);
        let callback = self.outbox.callback.load_full().expect("an outbox with workers is aimed");
        let Ok(found) = core.journal.read(move |store| store.delivery(turn)).await else {
            self.outbox.pool.hold(BACKOFF.0);
            return Verdict::Requeue;
        };
        let Some((seq, body)) = found else { return Verdict::Succeeded };
        let task = core.ids.of(seq);
        let message = format!("{task}-{turn}");
        let Some(outcome) = core.interrupt.run_until_cancelled(callback.send(&message, body)).await
        else {
            return Verdict::Requeue;
        };
        self.last = outcome.error().map(|error| format!("task {task}: {error}"));
        judge_delivery(&self.outbox.pool, &outcome)
    }
}

impl Job for DeliveryJob {
    async fn attempt(&mut self, _: &Attempt) -> Verdict {
        self.desk.core.attempts.fetch_add(1, SeqCst);
        self.send().await
    }

    fn retrying(&mut self, attempts_made: u32, delay: Duration) {
        let (core, turn, wait) = (&self.desk.core, self.turn, Wait::new(journal::now(), delay));
        if self.last.take().is_some() {
            let write = move |store: &mut Store| store.delay_delivery(turn, attempts_made, wait);
            core.journal.record(write, false);
        }
        core.attempts.fetch_sub(1, SeqCst);
    }

    fn ended(self, outcome: Result<(), Error>) {
        // Only the end of the runtime cancels a delivery, which then stays in the journal.
        if matches!(outcome, Err(Error::Cancelled)) {
            return;
        }
        let Self { desk, outbox, turn, last } = self;
        if let Some(cause) = last {
            log_undelivered(&desk.name, &outbox.name, &cause);
        }
        outbox.undelivered.fetch_sub(1, Relaxed);
        desk.core.journal.record(move |store: &mut Store| store.forget_delivery(turn), false);
        desk.core.attempts.fetch_sub(1, SeqCst);
    }
}
