//! Completion callbacks, which run off the workers.

use tokio::sync::{Semaphore, watch};

use super::panic::contain;

/// Callbacks that run at once, each on a blocking thread.
const AT_ONCE: usize = 64;
/// Callbacks of ended tasks that may be unfinished before submitters of more must wait.
const BEHIND: usize = 10_000;

pub struct Callbacks {
    running: Semaphore,
    behind: Semaphore,
    /// Has a receiver for each callback that has yet to return.
    unfinished: watch::Sender<()>,
}

impl Default for Callbacks {
    fn default() -> Self {
        Self {
            running: Semaphore::new(AT_ONCE),
            behind: Semaphore::new(BEHIND),
            unfinished: watch::Sender::new(()),
        }
    }
}

/// Keeps a shutdown waiting for one callback.
pub type Unfinished = watch::Receiver<()>;

impl Callbacks {
    pub async fn room(&self) -> Unfinished {
        drop(self.behind.acquire().await);
        self.unfinished.subscribe()
    }

    pub async fn finished(&self) {
        self.unfinished.closed().await;
    }

    /// Runs a callback on a blocking thread, when its turn comes.
    pub async fn call(&self, callback: impl FnOnce() + Send + 'static) {
        let _behind = self.behind.acquire().await;
        let _running = self.running.acquire().await;
        let _ = tokio::task::spawn_blocking(|| contain(callback)).await;
    }
}
