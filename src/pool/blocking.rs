//! A closure that runs on tokio's blocking threads while it holds one of the pool's workers.

use std::pin::pin;

use futures_util::future::{Either, select};
use tracing::Span;

use super::half::Half;
use super::job::{Attempt, Job, Verdict};
use super::task::Slot;
use crate::Error;

pub struct Blocking<F, T> {
    closure: Option<F>,
    span: Span,
    result: Option<Result<T, Error>>,
    slot: Half<Slot<T>>,
}

impl<F, T> Blocking<F, T> {
    pub fn new(closure: F, slot: Half<Slot<T>>) -> Self {
        Self { closure: Some(closure), span: Span::current(), result: None, slot }
    }
}

impl<F: FnOnce() -> T + Send + 'static, T: Send + 'static> Job for Blocking<F, T> {
    async fn attempt(&mut self, attempt: &Attempt) -> Verdict {
        let closure = self.closure.take().expect("never retried");
        let (span, current) = (self.span.clone(), attempt.current);
        let thread = tokio::task::spawn_blocking(move || span.in_scope(|| current.enter(closure)));
        match select(thread, pin!(attempt.stopped())).await {
            Either::Left((Ok(Ok(value)), _)) => {
                self.result = Some(Ok(value));
                return Verdict::Succeeded;
            }
            Either::Left((Ok(Err(panic)), _)) => self.result = Some(Err(Error::from_panic(panic))),
            Either::Left((Err(_), _)) => self.result = Some(Err(Error::Cancelled)),
            Either::Right((stop, thread)) => {
                self.slot.fill(Err(stop.into()));
                // This stops a closure that has found no thread yet. Any other keeps the worker.
                thread.abort();
                let _ = thread.await;
            }
        }
        Verdict::Failed
    }

    fn ended(self, outcome: Result<(), Error>) {
        self.slot.fill(self.result.unwrap_or_else(|| Err(outcome.err().unwrap_or(Error::Failed))));
    }
}
