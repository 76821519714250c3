//! The wait for room of a task that then runs by itself.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use super::cell::ResultSource;
use super::dispatcher::Dispatcher;
use super::error::Error;
use super::options::TaskBuilder;
use super::submitter::Submitter;
use super::task::Task;
use super::work::Work;

/// Written by hand, since nested `async fn`s would copy the options and the result at each level.
pub struct Submit<'a, M, T> {
    /// Makes the task's code and the cell for its result, given its own `timeout`.
    make: Option<M>,
    work: Option<Work>,
    result: Option<Arc<dyn ResultSource<T>>>,
    /// A task that runs under `caller-runs`, whose end its submitter waits for.
    outside_limit: Option<Task<T>>,
    submitter: Submitter<&'a Arc<Dispatcher>>,
    options: TaskBuilder<'a>,
}

/// Nothing in it is polled in place.
impl<M, T> Unpin for Submit<'_, M, T> {}

impl<'a, M, T> Submit<'a, M, T>
where
    M: FnOnce(Option<Duration>) -> (Work, Arc<dyn ResultSource<T>>),
{
    #[inline]
    pub fn new(options: TaskBuilder<'a>, make: M) -> Self {
        let submitter = Submitter::new(options.dispatcher(), None);
        Self { make: Some(make), work: None, result: None, outside_limit: None, submitter, options }
    }
}

impl<M, T> Future for Submit<'_, M, T>
where
    M: FnOnce(Option<Duration>) -> (Work, Arc<dyn ResultSource<T>>),
{
    type Output = Result<Task<T>, Error>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let Self { make, work, result, outside_limit, submitter, options } = self.get_mut();
        if let Some(make) = make.take() {
            let made = make(options.timeout);
            (*work, *result) = (Some(made.0), Some(made.1));
        }
        if result.is_some() {
            let mut ticket = None;
            let accepted =
                ready!(submitter.poll_hand_over(cx, &options.request, work, &mut ticket));
            let result = result.take().expect("it is there");
            let task = match accepted {
                Ok(()) => Task::new(result, ticket.expect("it was accepted"), options),
                Err(end) => {
                    *work = None;
                    return Poll::Ready(Err(Error::from_end(end, options.request.class)));
                }
            };
            let Some(work) = work.take() else { return Poll::Ready(Ok(task)) };
            submitter.hand_over(work);
            // Dropping the submit cancels the task, as it withdraws one that waits for room.
            *outside_limit = Some(task.cancel_on_drop());
        }
        let task = outside_limit.as_mut().expect("a submit was polled after its end");
        ready!(task.poll_finished(cx, None));
        Poll::Ready(Ok(outside_limit.take().expect("it is there")))
    }
}
