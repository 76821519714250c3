//! A future that is made anew for each attempt.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;

use futures_util::future::{Either, select};
use tracing::{Instrument, Span};

use super::cell::TaskCell;
use super::error::Error;
use super::job::{Attempt, Job, Verdict};
use super::panic::{Failure, catch, contain};

pub struct Retrying<M, W, T, E> {
    pub make: M,
    pub worth_retrying: W,
    pub span: Span,
    /// What the latest attempt returned, or its panic.
    pub last: Option<Result<Result<T, E>, Failure>>,
    pub cell: Arc<TaskCell<(), Result<T, E>>>,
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
        let make = &mut self.make;
        let mut future = pin!(async move { make().await }.instrument(self.span.clone()));
        let caught = poll_fn(|cx| -> Poll<Result<_, Failure>> {
            catch(|| future.as_mut().poll(cx))?.map(Ok)
        });
        let Either::Left((result, _)) = select(caught, pin!(attempt.stopped())).await else {
            return Verdict::Retry;
        };
        match self.last.insert(result) {
            Ok(Ok(_)) => Verdict::Succeeded,
            Ok(Err(error)) if (self.worth_retrying)(error) => Verdict::Retry,
            _ => Verdict::Failed,
        }
    }

    fn ended(self, outcome: Result<(), Error>) {
        contain(|| drop((self.make, self.worth_retrying, self.span)));
        self.cell.fill(match outcome {
            Ok(()) | Err(Error::Failed) => self.last.unwrap_or_else(|| Err(Error::Failed.into())),
            Err(error) => Err(error.into()),
        });
    }
}
