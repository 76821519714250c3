//! Idempotency keys.

use std::time::Duration;

use rusqlite::Result;

use super::tables::{Seq, Store};
use crate::daemon::task::{Idempotency, Timestamp};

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

    /// Gives a key that is not known to a new task.
    pub fn add_key(&self, submit: &Idempotency, seq: Seq, now: Timestamp) -> Result<()> {
        let sql = "INSERT INTO keys (key, digest, seq, at) VALUES (?, ?, ?, ?)";
        self.run(sql, (submit.key, submit.digest, seq, now)).map(drop)
    }

    /// Forgets up to `most` old keys, and says whether more may be due.
    pub(super) fn prune_keys(&self, retain: Duration, now: Timestamp, most: usize) -> Result<bool> {
        let sql = "DELETE FROM keys WHERE n < (SELECT min(n) FROM keys) + ?
            AND (at < ? OR n <= (SELECT max(n) FROM keys) - ?)";
        let oldest = now - retain.max(Idempotency::SHORTEST_MEMORY);
        self.run(sql, (most as i64, oldest, Idempotency::MOST_KEYS))
    }
}
