//! Deletes finished tasks that are too old, or take up too much.

use std::time::Duration;

use rusqlite::Result;

use super::columns::ENDINGS;
use super::tables::Store;
use crate::config::Settings;
use crate::daemon::task::Timestamp;

/// How long finished tasks are kept, and in how many bytes.
#[derive(Clone, Copy)]
pub struct Retention {
    pub age: Duration,
    pub bytes: u64,
}

impl Retention {
    pub fn of(settings: &Settings) -> Self {
        Self { age: settings.service.retain, bytes: settings.service.retain_size }
    }
}

impl Store {
    /// Deletes about `most` of what is past `retention`, and says whether more may be.
    pub fn prune(&mut self, retention: Retention, now: Timestamp, most: usize) -> Result<bool> {
        // Going a little under the size makes room for many more ends at the cost of one commit.
        let over = self.retained_bytes() > retention.bytes;
        let target = if over { retention.bytes - retention.bytes / 32 } else { u64::MAX };
        let (mut more, mut highest) = (self.prune_keys(retention.age, now, most)?, 0);
        more |= self.prune_given_up(now - retention.age, most)?;
        for (kind, endings) in [&ENDINGS[..1], &ENDINGS[1..]].into_iter().enumerate() {
            // Most calls delete nothing, so the first look is a short one.
            for limit in [1, most] {
                let mut deleted = 0;
                for (_, seq) in self.earliest(None, endings, 0, limit)? {
                    // Each kind may keep half, so a flood of successes cannot push out the failures.
                    let crowded = self.retained_bytes() > target
                        && self.tally.bytes[kind] as u64 > target / 2;
                    if !self.forget(seq, (!crowded).then(|| now - retention.age))? {
                        break;
                    }
                    (deleted, highest) = (deleted + 1, highest.max(seq));
                }
                more |= deleted == most;
                if deleted < limit {
                    break;
                }
            }
        }
        self.run("UPDATE meta SET last_seq = ?1 WHERE last_seq < ?1", [highest])?;
        Ok(more)
    }
}
