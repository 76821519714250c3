//! What this daemon's file asks of a shared pool.

use std::time::Duration;

use super::share::amount;
use super::shares::{File, Retention};
use crate::config::{NatsSettings, PoolSettings, ServiceSettings, common_keys};
use crate::daemon::task::Idempotency;

/// NATS cannot add more than about this to today.
const CENTURY: Duration = Duration::from_secs(100 * 365 * 86_400);

/// What this daemon's file says, or last said, of the pool.
pub struct Wanted {
    pub pool: PoolSettings,
    pub service: ServiceSettings,
    /// Whether the pool has left the file.
    pub left: bool,
}

impl Wanted {
    pub fn is_shared(&self) -> bool {
        self.pool.shared && !self.left
    }

    /// A pool with only a gate is shared just for its totals.
    pub fn runs_tasks(&self) -> bool {
        !self.left && !self.pool.is_only_gate()
    }

    pub fn retention(&self, nats: &NatsSettings) -> Retention {
        // A note must outlive the backoff that it describes.
        let backoff = self.pool.config.backoff.max.saturating_mul(2);
        let age = self.service.retain.max(Idempotency::SHORTEST_MEMORY).max(backoff).min(CENTURY);
        let replicas = nats.replicas.unwrap_or(0) as u64;
        Retention { seconds: age.as_secs(), bytes: self.service.retain_size, replicas }
    }

    /// As the other machines are told it.
    pub fn file(&self, nats: &NatsSettings) -> File {
        File {
            shared: self.is_shared(),
            totals: amount(self.pool.total_workers, self.pool.total_rate),
            retention: self.retention(nats),
            ack_wait: nats.ack_wait.as_millis() as u64,
            shown: common_keys(&self.pool, &self.service, nats),
        }
    }
}
