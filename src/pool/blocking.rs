//! A closure that runs on tokio's blocking threads while it holds one of the pool's workers.

use std::pin::pin;
use std::sync::Arc;

use futures_util::future::{Either, select};
use tracing::Span;

use super::cell::TaskCell;
use super::context::{Current, Mode};
use super::error::Error;
use super::job::{Attempt, Job, Verdict};
use super::panic::{Failure, contain};

pub struct Blocking<F, T> {
    closure: Option<(F, Span)>,
    result: Option<Result<T, Failure>>,
    cell: Arc<TaskCell<(), T>>,
}

impl<F, T> Blocking<F, T> {
    pub fn new(closure: F, cell: Arc<TaskCell<(), T>>) -> Self {
        Self { closure: Some((closure, Span::current())), result: None, cell }
    }
}

impl<F: FnOnce() -> T + Send + 'static, T: Send + 'static> Job for Blocking<F, T> {
    async fn attempt(&mut self, attempt: &Attempt) -> Verdict {
        let (closure, span) = self.closure.take().expect("never retried");
        let current = Current { ticket: attempt.ticket, mode: Mode::Closure };
        let thread = tokio::task::spawn_blocking(move || span.in_scope(|| current.enter(closure)));
        match select(thread, pin!(attempt.stopped())).await {
            Either::Left((joined, _)) => {
                let result = joined.unwrap_or_else(|_| Err(Error::Cancelled.into()));
                if self.result.insert(result).is_ok() {
                    return Verdict::Succeeded;
                }
            }
            Either::Right((stop, thread)) => {
                contain(|| self.cell.fill(Err(Error::from(stop).into())));
                // This stops a closure that has found no thread yet. Any other keeps the worker.
                thread.abort();
                let _ = thread.await;
            }
        }
        Verdict::Failed
    }

    fn ended(self, outcome: Result<(), Error>) {
        contain(|| drop(self.closure));
        let error = outcome.err().unwrap_or(Error::Failed);
        self.cell.fill(self.result.unwrap_or_else(|| Err(error.into())));
    }
}
