//! The idempotency keys of submits that are on their way to the journal.
//!
//! A concurrent repeat waits here for the first submit, so that it is neither refused for want of
//! room nor evicts a task for a place that it will not use.

use std::collections::HashSet;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::daemon::task::Idempotency;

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

impl KeysInUse {
    pub fn try_take(self: &Arc<Self>, idempotency: Idempotency) -> Option<KeyGuard> {
        let is_free = self.keys.lock().insert(idempotency.key);
        is_free.then(|| KeyGuard { owner: self.clone(), idempotency })
    }

    pub async fn take(self: &Arc<Self>, idempotency: Idempotency) -> KeyGuard {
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
