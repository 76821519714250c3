//! Sends outcomes to callbacks. Each has a pool of its own, so a slow one delays only itself.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use crate::daemon::backend::Delivery;
use crate::daemon::handler::{Callback, Outcome};
use crate::daemon::wire;
use crate::{Config, Pool, Verdict};

/// Deliveries to one callback at once.
const WORKERS: usize = 16;
/// The shortest and longest wait before a delivery is tried again.
const BACKOFF: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(3600));

/// By pool and callback. One that leaves the file keeps its last address.
#[derive(Default)]
pub struct Outboxes(Mutex<BTreeMap<(String, String), Pool>>);

impl Outboxes {
    /// Gives a callback its address, for the deliveries that wait and those to come.
    pub fn aim(&self, pool: &str, name: &str, callback: Callback, retries: u32) {
        let config = Config::new(WORKERS).retries(retries).backoff(BACKOFF.0, BACKOFF.1);
        let outbox = self.get_or(pool, name, || ());
        outbox.reconfigure_with(config, Arc::new(callback)).expect("the settings are valid");
    }

    pub fn get(&self, pool: &str, name: &str) -> Pool {
        self.get_or(pool, name, || {
            tracing::warn!(pool, "{pool}: keeping outcomes until the file names callback {name}")
        })
    }

    /// An outbox, made with no workers if there is none.
    fn get_or(&self, pool: &str, name: &str, if_new: impl FnOnce()) -> Pool {
        let make = || {
            if_new();
            let outbox = Pool::builder(Config::new(0)).name(format!("{pool}.callbacks.{name}"));
            outbox.build().expect("the settings are valid, and this is the runtime")
        };
        self.0.lock().entry((pool.into(), name.into())).or_insert_with(make).clone()
    }

    /// Starts no more deliveries.
    pub fn stop(&self) {
        let outboxes = self.0.lock().clone();
        outboxes.values().for_each(|outbox| outbox.cap(Some(0)));
    }

    pub async fn deliver(&self, Delivery { id, task, output, number }: Delivery) -> Verdict {
        let (pool, name) = (task.pool.clone(), task.options.callback.clone().unwrap_or_default());
        let (outbox, task_id) = (self.get(&pool, &name), task.id.clone());
        let Some(callback) = outbox.resources::<Callback>() else { return Verdict::Requeue };
        let body = serde_json::to_vec(&wire::Outcome::of(task, Some(&output)));
        drop(output);
        let outcome = callback.send(&id, body.expect("an outcome is plain data").into()).await;
        if let Outcome::Hold(pause, _) = outcome {
            outbox.hold(pause);
        }
        match (&outcome, outbox.config().retry_delay(number, fastrand::f64())) {
            (Outcome::Succeeded, _) => Verdict::Succeeded,
            (Outcome::Fatal(_), _) | (_, None) => {
                let cause = outcome.error().unwrap_or_default();
                tracing::warn!(
                    pool,
                    "{pool}: gave up on callback {name} for task {task_id}: {cause}"
                );
                Verdict::Failed
            }
            (_, Some(delay)) => Verdict::RetryAfter(delay),
        }
    }
}
