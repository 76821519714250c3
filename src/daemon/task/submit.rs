//! A task before it is accepted.

use std::time::Duration;

use sha2::{Digest, Sha256};

use super::error::{Result, TaskError};
use super::options::{MAX_NAME, Options, check_size};
use crate::config::PoolSettings;
use crate::daemon::budget::Payload;

#[derive(Debug, Default)]
pub struct NewTask {
    pub payload: Payload,
    pub options: Options,
    pub delay: Duration,
    /// How long it waits for room, in place of the pool's `submit_timeout`.
    pub submit_timeout: Option<Duration>,
    pub idempotency_key: Option<String>,
}

impl NewTask {
    /// Refuses a task that is past a limit, or names a callback that the pool lacks.
    pub fn check(&self, pool: &str, settings: &PoolSettings) -> Result<()> {
        self.options.check()?;
        let key = self.idempotency_key.as_deref();
        check_size("idempotency key", key.map_or(0, str::len), MAX_NAME)?;
        check_size("payload", self.payload.len(), settings.max_payload)?;
        // An unset variable in a client would otherwise make all of its tasks one.
        if key == Some("") {
            return Err(TaskError::Invalid("the idempotency key is empty".into()));
        }
        match &self.options.callback {
            Some(name) if !settings.callbacks.contains_key(name) => {
                Err(TaskError::Invalid(format!("pool {pool} has no callback {name:?}")))
            }
            _ => Ok(()),
        }
    }
}

/// A submit's key, within its pool, and its payload, both hashed.
#[derive(Clone, Copy)]
pub struct Idempotency {
    pub key: [u8; 32],
    pub digest: [u8; 32],
}

impl Idempotency {
    /// A key is remembered for `retain`, and for at least this long.
    pub const SHORTEST_MEMORY: Duration = Duration::from_secs(24 * 3600);
    /// Past this many keys, the oldest are forgotten early.
    pub const MOST_KEYS: i64 = 5_000_000;

    pub fn new(pool: &str, key: &str, payload: &[u8]) -> Self {
        let key = Sha256::new().chain_update(pool).chain_update("/").chain_update(key).finalize();
        Self { key: key.into(), digest: Sha256::digest(payload).into() }
    }
}
