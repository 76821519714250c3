//! Idempotency keys.

use std::time::Duration;

use rusqlite::types::ValueRef::Blob;
use rusqlite::{Result, Row};

use super::columns::int;
use super::rows::{KEYS, Stored, report_damage};
use super::tables::{PAGE, Seq, Store};
use crate::daemon::task::Idempotency;

/// About what a key takes on disk, with its index entry.
const KEY_BYTES: u64 = 150;
/// The most keys that one commit forgets. Each is in a page of its own in the index.
const FORGET_AT_ONCE: usize = 512;

/// The task that a key came with before.
#[derive(Clone, Copy)]
pub struct Known {
    pub seq: Seq,
    pub same_payload: bool,
}

impl Store {
    pub fn known(&self, submit: &Idempotency) -> Result<Stored<Known>> {
        let found = self.first("SELECT * FROM keys WHERE key = ?", [submit.key], |row| {
            KEYS.read(row, |row| {
                Ok(Known {
                    seq: row.get(3)?,
                    same_payload: row.get_ref(2)? == Blob(&submit.digest),
                })
            })
        })?;
        if let Some(Stored::Damaged) = found {
            report_damage(format_args!(
                "a submit is refused, since its idempotency key is unreadable"
            ));
        }
        Ok(found.unwrap_or(Stored::Missing))
    }

    /// Whether any key begins with this second.
    pub fn has_key_of(&self, second: u32) -> Result<bool> {
        let (sql, start) =
            ("SELECT key FROM keys WHERE key >= ? ORDER BY key LIMIT 1", second.to_be_bytes());
        let is_of_it =
            |row: &Row| Ok(row.get_ref(0)?.as_blob().is_ok_and(|key| key.starts_with(&start)));
        Ok(self.first(sql, [start], is_of_it)? == Some(true))
    }

    /// Gives a key that is not known to a new task.
    pub fn add_key(&mut self, submit: &Idempotency, seq: Seq) -> Result<()> {
        self.put_key(submit, seq, self.clock.age)
    }

    pub(super) fn put_key(&mut self, submit: &Idempotency, seq: Seq, age: i64) -> Result<()> {
        let n = 1 + self.last_key.map_or_else(|| self.number("SELECT max(n) FROM keys"), Ok)?;
        self.last_key = Some(n);
        self.count_written(PAGE);
        let values = [int(n), Blob(&submit.key), Blob(&submit.digest), int(seq), int(age)];
        self.put(&KEYS, &[&values], &[])
    }

    /// Forgets some of the keys that are too old or too many, and says whether more may be.
    pub fn prune_keys(&self, retain: Duration) -> Result<bool> {
        let sql = "DELETE FROM keys WHERE n IN (SELECT n FROM keys ORDER BY n LIMIT ?)
            AND (age < ? OR n <= (SELECT max(n) FROM keys) - ?)";
        let oldest = self.clock.before(retain.max(Idempotency::SHORTEST_MEMORY));
        self.run(sql, (FORGET_AT_ONCE as i64, oldest, Idempotency::MOST_KEYS))
    }

    pub(super) fn key_bytes(&self) -> Result<u64> {
        let sql = "SELECT (SELECT max(n) FROM keys) - (SELECT min(n) FROM keys)";
        Ok(self.number(sql)? as u64 * KEY_BYTES)
    }

    /// Forgets the oldest keys early, in a commit of about `commit_bytes`.
    pub(super) fn shed_keys(&self, commit_bytes: usize) -> Result<bool> {
        let sql = "DELETE FROM keys WHERE n IN (SELECT n FROM keys ORDER BY n LIMIT ?)";
        self.run(sql, [commit_bytes.div_ceil(PAGE) as i64])
    }
}
