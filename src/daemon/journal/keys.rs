//! Idempotency keys.

use std::time::Duration;

use sha2::{Digest, Sha256};

use super::{Result, Seq, Store, millis};

/// A key is remembered for `retain`, and for at least this long.
pub const SHORTEST_MEMORY: Duration = Duration::from_secs(24 * 3600);
/// Past this many keys, the oldest are forgotten early.
pub const MOST_KEYS: i64 = 5_000_000;

/// A submit's key, within its pool, and its payload, both hashed.
#[derive(Clone, Copy)]
pub struct Idempotency {
    pub key: [u8; 32],
    pub digest: [u8; 32],
}

impl Idempotency {
    pub fn new(pool: &str, key: &str, payload: &[u8]) -> Self {
        let key = Sha256::new().chain_update(pool).chain_update("/").chain_update(key).finalize();
        Self { key: key.into(), digest: Sha256::digest(payload).into() }
    }
}

/// The task that a key came with before.
#[derive(Clone, Copy)]
pub struct Known {
    pub seq: Seq,
    pub same_payload: bool,
}

impl Store {
    pub fn known(&self, submit: &Idempotency) -> Result<Option<Known>> {
        let sql = "SELECT seq, digest = ? FROM keys WHERE key = ?";
        self.first(sql, [submit.digest, submit.key], |row| {
            Ok(Known { seq: row.get(0)?, same_payload: row.get(1)? })
        })
    }

    /// Gives the key to a new task, or returns the task that has it.
    pub fn claim(&self, submit: &Idempotency, seq: Seq, now: i64) -> Result<Option<Known>> {
        let sql = "INSERT OR IGNORE INTO keys (key, digest, seq, at) VALUES (?, ?, ?, ?)";
        let claimed = self.run(sql, (submit.key, submit.digest, seq, now))?;
        if claimed { Ok(None) } else { self.known(submit) }
    }

    /// Forgets up to `most` old keys, and says whether more may be due.
    pub(super) fn prune_keys(&self, retain: Duration, now: i64, most: usize) -> Result<bool> {
        let sql = "DELETE FROM keys WHERE n < (SELECT min(n) FROM keys) + ?
            AND (at < ? OR n <= (SELECT max(n) FROM keys) - ?)";
        self.run(sql, [most as i64, now - millis(retain.max(SHORTEST_MEMORY)), MOST_KEYS])
    }
}
