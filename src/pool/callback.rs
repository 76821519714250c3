//! Completion callbacks, which run off the workers.

use std::sync::Arc;

use tokio::sync::{Semaphore, watch};
use tracing::Span;

use super::shared::Shared;
use crate::{Error, Task};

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
}

pub fn call_after<T: Send + 'static>(
    shared: &Arc<Shared>,
    task: Task<T>,
    unfinished: Unfinished,
    callback: impl FnOnce(Result<T, Error>) + Send + 'static,
) {
    let (pool, span) = (shared.clone(), Span::current());
    shared.executor.spawn(async move {
        let result = task.await;
        let _behind = pool.callbacks.behind.acquire().await;
        let _running = pool.callbacks.running.acquire().await;
        // A callback's panic is its own; the panic hook has reported it.
        let _ = tokio::task::spawn_blocking(move || span.in_scope(|| callback(result))).await;
        drop(unfinished);
    });
}
