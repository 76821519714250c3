//! Sends outcomes to callbacks. Each has a pool of its own, so a slow one delays only itself.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use crate::daemon::backend::{Delivered, Delivery};
use crate::daemon::handler::{Callback, Outcome};
use crate::daemon::task::{Timestamp, next_delivery};
use crate::daemon::{flood, wire};
use crate::{Config, Pool};

/// Deliveries to one callback at once.
const WORKERS: usize = 16;
/// The characters of an error that are kept.
const LONGEST_ERROR: usize = 200;

/// By pool and callback. One that leaves the file keeps its last address.
#[derive(Default)]
pub struct Outboxes(Mutex<BTreeMap<(String, String), Arc<Outbox>>>);

pub struct Outbox {
    pub pool: Pool,
    address: Mutex<Option<Arc<Address>>>,
    health: Mutex<OutboxHealth>,
    /// Held from a look at the pool's hold until that has been lengthened.
    holding: Mutex<()>,
}

impl Outbox {
    /// Starts no delivery for at least this long. Deliveries are answered in any order, so a short
    /// `Retry-After` must not undo a long one.
    pub fn hold(&self, pause: Duration) {
        let _holding = self.holding.lock();
        if self.pool.stats().held_for < Some(pause) {
            self.pool.hold(pause);
        }
    }
}

#[derive(Default)]
struct OutboxHealth {
    /// Why the last delivery failed, if it did.
    failing: Option<String>,
    given_up: u64,
}

/// How a pool's callbacks are doing.
#[derive(Default)]
pub struct CallbackHealth {
    /// Those whose last delivery failed, and why.
    pub failing: BTreeMap<String, String>,
    /// Deliveries given up since the daemon started.
    pub given_up: u64,
}

/// What an outbox has once the file names it.
struct Address {
    callback: Callback,
    retries: Option<u32>,
}

impl Outboxes {
    /// Gives a callback its address, for the deliveries that wait and those to come.
    pub fn aim(&self, pool: &str, name: &str, callback: Callback, retries: Option<u32>) {
        let outbox = self.get_or(pool, name, || WORKERS);
        let mut address = outbox.address.lock();
        // A `Retry-After` speaks only for the receiver that sent it.
        if address.as_ref().is_some_and(|old| old.callback.url != callback.url) {
            outbox.pool.hold(Duration::ZERO);
        }
        *address = Some(Arc::new(Address { callback, retries }));
        drop(address);
        outbox.pool.reconfigure(Config::new(WORKERS)).expect("the settings are valid");
    }

    pub fn get(&self, pool: &str, name: &str) -> Arc<Outbox> {
        self.get_or(pool, name, || {
            tracing::warn!(pool, "{pool}: keeping outcomes until the file names callback {name}");
            0
        })
    }

    /// An outbox, made with the workers that `if_new` gives if there is none.
    fn get_or(&self, pool: &str, name: &str, if_new: impl FnOnce() -> usize) -> Arc<Outbox> {
        let make = || {
            let builder =
                Pool::builder(Config::new(if_new())).name(format!("{pool}.callbacks.{name}"));
            let pool = builder.build().expect("the settings are valid, and this is the runtime");
            let (address, health, holding) = Default::default();
            Arc::new(Outbox { pool, address, health, holding })
        };
        self.0.lock().entry((pool.into(), name.into())).or_insert_with(make).clone()
    }

    pub fn health(&self, pool: &str) -> CallbackHealth {
        let (all, mut total) = (self.0.lock(), CallbackHealth::default());
        let own =
            all.range((pool.to_owned(), String::new())..).take_while(|(key, _)| key.0 == pool);
        for ((_, name), outbox) in own {
            let health = outbox.health.lock();
            total.failing.extend(health.failing.clone().map(|cause| (name.clone(), cause)));
            total.given_up += health.given_up;
        }
        total
    }

    /// Starts no more deliveries.
    pub fn stop(&self) {
        let outboxes = self.0.lock().clone();
        outboxes.values().for_each(|outbox| outbox.pool.cap(Some(0)));
    }

    pub async fn deliver(&self, delivery: Delivery) -> Delivered {
        let Delivery { id, task, output, number, first_try } = delivery;
        let (pool, name) = (task.pool.clone(), task.options.callback.clone().unwrap_or_default());
        let (outbox, task_id) = (self.get(&pool, &name), task.id.clone());
        let Some(address) = outbox.address.lock().clone() else {
            return Delivered::Interrupted;
        };
        let body = serde_json::to_vec(&wire::Outcome::of(task.into(), Some(&output)));
        drop(output);
        let outcome =
            address.callback.send(&id, body.expect("an outcome is plain data").into()).await;
        if let Outcome::Hold(pause, _) = outcome
            && let Some(current) = &*outbox.address.lock()
            && current.callback.url == address.callback.url
        {
            outbox.hold(pause);
        }
        let cause = outcome.error().map(|error| format!("{error:.LONGEST_ERROR$}"));
        let was_failing =
            std::mem::replace(&mut outbox.health.lock().failing, cause.clone()).is_some();
        if was_failing != cause.is_some() && flood::admits(&pool, "changes in a callback's health")
        {
            match &cause {
                None => tracing::info!(pool, "{pool}: callback {name} works again"),
                Some(cause) => tracing::warn!(
                    pool,
                    "{pool}: callback {name} is failing: {cause}; its outcomes are kept"
                ),
            }
        }
        let Some(cause) = cause else { return Delivered::Done };
        let age = Timestamp::now().since(first_try);
        let again = next_delivery(number, age, address.retries, fastrand::f64());
        if let Some(delay) = again.filter(|_| !matches!(outcome, Outcome::Fatal(_))) {
            return Delivered::Again(delay);
        }
        outbox.health.lock().given_up += 1;
        if flood::admits(&pool, "deliveries given up") {
            tracing::warn!(
                pool,
                "{pool}: gave up on callback {name} for task {task_id}: {cause}; \
                 `hotpool undelivered {pool} --retry` sends it again"
            );
        }
        Delivered::GivenUp(cause)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_short_hold_does_not_undo_a_long_one() {
        let (outbox, seconds) = (Outboxes::default().get("p", "c"), Duration::from_secs);
        for (asked, in_force) in [(5, 5), (3600, 3600), (1, 3600)] {
            outbox.hold(seconds(asked));
            assert_eq!(outbox.pool.stats().held_for, Some(seconds(in_force)));
        }
    }
}
