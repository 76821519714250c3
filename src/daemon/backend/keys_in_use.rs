//! The idempotency keys of submits that are on their way to a backend.
//!
//! A concurrent repeat waits here for the first submit, so that it is neither refused for want of
//! room nor evicts a task for a place that it will not use.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::interface::Submission;
use crate::daemon::task::{Idempotency, TaskError};

#[derive(Default)]
pub struct KeysInUse {
    keys: Mutex<HashSet<[u8; 32]>>,
    released: Notify,
}

/// The right to submit under a key.
pub struct KeyGuard {
    owner: Arc<KeysInUse>,
    pub idempotency: Idempotency,
}

/// Submissions whose keys, if they have any, differ and are held.
pub type Run = Vec<(Submission, Option<KeyGuard>)>;

impl KeysInUse {
    /// Takes submissions from the front, up to the first whose key is in use. Only the first of a
    /// run waits for its key, so nobody waits for one while holding another.
    pub async fn next_run(self: &Arc<Self>, pool: &str, all: &mut VecDeque<Submission>) -> Run {
        let mut run = Vec::with_capacity(all.len());
        while let Some(submission) = all.pop_front() {
            let key = submission.idempotency(pool).await;
            let key = match key.map(|key| key.map(|key| self.try_take(key).ok_or(key))) {
                Ok(None) => Ok(None),
                Ok(Some(Ok(guard))) => Ok(Some(guard)),
                _ if !run.is_empty() => {
                    all.push_front(submission);
                    break;
                }
                Ok(Some(Err(key))) => {
                    let guard = submission.deadline.bound(self.take(key)).await;
                    let why = "an earlier submit with this key is still waiting";
                    guard.map(Some).ok_or_else(|| TaskError::Full(why.into()))
                }
                Err(error) => Err(error),
            };
            match key {
                Ok(key) => run.push((submission, key)),
                Err(error) => submission.reply.send(Err(error)),
            }
        }
        run
    }

    fn try_take(self: &Arc<Self>, idempotency: Idempotency) -> Option<KeyGuard> {
        let is_free = self.keys.lock().insert(idempotency.key);
        is_free.then(|| KeyGuard { owner: self.clone(), idempotency })
    }

    async fn take(self: &Arc<Self>, idempotency: Idempotency) -> KeyGuard {
        loop {
            let released = self.released.notified();
            if let Some(guard) = self.try_take(idempotency) {
                return guard;
            }
            released.await;
        }
    }
}

impl Drop for KeyGuard {
    fn drop(&mut self) {
        self.owner.keys.lock().remove(&self.idempotency.key);
        self.owner.released.notify_waiters();
    }
}
