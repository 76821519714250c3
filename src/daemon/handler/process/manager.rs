//! Carries out what the table decides: starts processes, and keeps the pool's limit at what they
//! can take. None of that is on a task's path.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::sleep;

use super::spec::Spec;
use super::supervisor::Supervisor;
use super::table::{Start, Table};
use crate::Limiter;
use crate::daemon::flood;
use crate::daemon::handler::child::Context;

/// The pause before a replacement doubles between these, while processes keep failing.
const MIN_BACKOFF: Duration = Duration::from_millis(25);
const MAX_BACKOFF: Duration = Duration::from_secs(5);
/// Workers that have earned a pause this long are in trouble.
const TROUBLE_BACKOFF: Duration = Duration::from_millis(400);

pub struct Manager {
    pub table: Mutex<Table>,
    /// Tells the manager that the table needs settling.
    pub changed: Arc<Notify>,
    /// Tells everyone that the table has been settled.
    pub settled: Notify,
    /// Tells a task that waits that there may be a place for it.
    pub freed: Notify,
    pub limiter: Mutex<Option<Limiter>>,
}

impl Manager {
    /// It runs until its table is retired.
    pub fn spawn(spec: &Arc<Spec>) -> Arc<Self> {
        let (changed, settled, freed, limiter) = Default::default();
        let table = Mutex::new(Table::new(spec.clone()));
        let manager = Arc::new(Self { table, changed, settled, freed, limiter });
        spec.context.supervisors.spawn(manager.clone().run(spec.context.clone()));
        manager
    }

    pub fn change<T>(&self, change: impl FnOnce(&mut Table) -> T) -> T {
        let result = change(&mut self.table.lock());
        self.changed.notify_one();
        result
    }

    async fn run(self: Arc<Self>, context: Context) {
        loop {
            let (starts, capacity, is_retired) = {
                let mut table = self.table.lock();
                table.is_retired |= context.closing.is_cancelled();
                (table.settle(), table.capacity(), table.is_retired)
            };
            for start in starts {
                context.supervisors.spawn(self.clone().supervise(start));
            }
            let mut has_processes = true;
            if is_retired {
                self.limiter.lock().take();
                has_processes = !self.table.lock().is_empty();
            } else if let Some(limiter) = &*self.limiter.lock() {
                limiter.cap(Some(capacity));
            }
            self.settled.notify_waiters();
            self.freed.notify_waiters();
            if !has_processes {
                return;
            }
            tokio::select! {
                () = self.changed.notified() => {}
                () = context.closing.cancelled(), if !is_retired => {}
            }
        }
    }

    async fn supervise(self: Arc<Self>, Start { slot, name, spec, pause, abandoned }: Start) {
        let started = match abandoned.run_until_cancelled(sleep(pause)).await {
            Some(()) => Supervisor::start(&spec, slot, &name, &self.changed, &abandoned).await,
            None => return self.change(|table| table.gone(slot, Duration::ZERO)),
        };
        let (pool, backoff) = (&*spec.pool, (pause * 2).clamp(MIN_BACKOFF, MAX_BACKOFF));
        let pause = match started {
            Ok(supervisor) => {
                let began = Instant::now();
                self.change(|table| table.ready(slot, supervisor.worker.clone()));
                if supervisor.until_gone().await || began.elapsed() > MAX_BACKOFF {
                    Duration::ZERO
                } else {
                    if backoff >= TROUBLE_BACKOFF {
                        let cause = "workers keep ending before they answer";
                        self.table.lock().trouble = Some(cause.into());
                    }
                    backoff
                }
            }
            Err(_) if abandoned.is_cancelled() => Duration::ZERO,
            Err(error) => {
                let is_retried = self.table.lock().failed(&spec, &error);
                // Before its pool uses it, the failure is reported by whoever waits for the start.
                let is_in_use = is_retried && self.limiter.lock().is_some();
                if is_in_use && flood::admits(pool, "workers that did not start") {
                    tracing::warn!(pool, "{pool}: {}; trying again in {backoff:?}", error.cause);
                }
                if is_retried { backoff } else { Duration::ZERO }
            }
        };
        self.change(|table| table.gone(slot, pause));
    }
}
