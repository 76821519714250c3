//! This machine's part in one pool.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::sync::Notify;

use super::admit::Admission;
use super::backlog::{Backlog, Wanted};
use super::connection::AGAIN;
use super::deliveries::Deliveries;
use super::dispatch::Dispatcher;
use super::live;
use crate::daemon::backend::interface::SharedBacklog;

/// How often the backlog is counted, if it is shared or has tasks left, and if not.
const LOOK: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(5));

/// Every pool has one if NATS is configured, since a pool that is no longer shared still finishes
/// its shared backlog.
pub struct NatsPool {
    pub backlog: Arc<Backlog>,
    pub admission: Admission,
    /// Whether the last look at the backlog succeeded.
    reachable: AtomicBool,
    reconfigured: Notify,
}

impl NatsPool {
    pub fn start(backlog: Backlog) -> Arc<Self> {
        let (backlog, (reachable, reconfigured)) = (Arc::new(backlog), Default::default());
        let admission = Admission::new(backlog.clone());
        let pool = Arc::new(Self { backlog, admission, reachable, reconfigured });
        tokio::spawn(pool.clone().supervise());
        pool
    }

    pub fn reconfigure(&self, wanted: Wanted) {
        self.backlog.wanted.store(Arc::new(wanted));
        self.reconfigured.notify_one();
    }

    /// Keeps the backlog's counts fresh, and starts pulling once there is something to pull.
    async fn supervise(self: Arc<Self>) {
        let (backlog, pool) = (&self.backlog, self.backlog.name());
        let (mut logged, mut dispatcher, mut callbacks) = (None, None, BTreeSet::new());
        loop {
            let (looked, wanted) = (backlog.refresh().await, backlog.wanted.load_full());
            self.reachable.store(looked.is_ok(), Relaxed);
            if looked.is_err() {
                backlog.forget_last_cancel();
            }
            let pause = match (backlog.is_active(), &looked) {
                (true, Err(_)) => AGAIN,
                (false, Ok(())) => LOOK.1,
                _ => LOOK.0,
            };
            // The connection logs its own absence.
            let is_connected = backlog.streams().connection.is_connected();
            let trouble = looked.err().filter(|_| wanted.pool.shared && is_connected);
            if let Some(error) = trouble.as_ref().filter(|_| trouble != logged) {
                tracing::warn!(pool, "{pool}: {error}");
            }
            logged = trouble;
            if backlog.is_active() {
                if dispatcher.is_none() {
                    tokio::spawn(live::serve(backlog.streams().clone(), backlog.runner.live()));
                }
                dispatcher.get_or_insert_with(|| Dispatcher::start(backlog)).freed.notify_one();
            }
            if backlog.is_active() || backlog.undelivered().count > 0 {
                let names = wanted.pool.callbacks.keys();
                for name in names.filter(|name| callbacks.insert(name.to_string())) {
                    Deliveries::start(backlog, name.clone());
                }
            }
            let _ = tokio::time::timeout(pause, self.reconfigured.notified()).await;
        }
    }

    /// `None` for a local pool with nothing left in NATS.
    pub fn status(&self) -> Option<SharedBacklog> {
        let (is_active, capacity) = (self.backlog.is_active(), self.backlog.capacity.lock());
        is_active.then(|| SharedBacklog {
            connected: self.backlog.streams().connection.is_connected()
                && self.reachable.load(Relaxed),
            unfinished: capacity.counts.messages,
            waiting: capacity.counts.messages.saturating_sub(capacity.counts.taken),
            blocked: capacity.blocked,
        })
    }
}
