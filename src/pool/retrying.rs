//! A future that is made anew for each attempt.

use std::pin::pin;

use futures_util::future::{Either, select};
use tracing::{Instrument, Span};

use super::half::Half;
use super::job::{Attempt, Job, Verdict};
use super::task::Slot;
use crate::Error;

pub struct Retrying<M, W, T, E> {
    pub make: M,
    pub worth_retrying: W,
    pub span: Span,
    pub last: Option<Result<T, E>>,
    pub slot: Half<Slot<Result<T, E>>>,
}

impl<M, F, W, T, E> Job for Retrying<M, W, T, E>
where
    M: FnMut() -> F + Send + 'static,
    F: Future<Output = Result<T, E>> + Send,
    W: FnMut(&E) -> bool + Send + 'static,
    T: Send + 'static,
    E: Send + 'static,
{
    async fn attempt(&mut self, attempt: &Attempt) -> Verdict {
        self.last = None;
        let future = pin!(self.span.in_scope(&mut self.make).instrument(self.span.clone()));
        let Either::Left((result, _)) = select(future, pin!(attempt.stopped())).await else {
            return Verdict::Retry;
        };
        match self.last.insert(result) {
            Ok(_) => Verdict::Succeeded,
            Err(error) if (self.worth_retrying)(error) => Verdict::Retry,
            Err(_) => Verdict::Failed,
        }
    }

    fn ended(self, outcome: Result<(), Error>) {
        self.slot.fill(match outcome {
            Ok(()) | Err(Error::Failed) => self.last.ok_or(Error::Failed),
            Err(error) => Err(error),
        });
    }
}
