//! The two ways in which a map runs its items: as submitted tasks, or in place.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use pin_project_lite::pin_project;
use tokio::sync::oneshot;
use tracing::Instrument;

use super::fallible::{Fallible, IsError};
use crate::pool::cell::{ResultSource, TaskCell};
use crate::pool::error::Error;
use crate::pool::job;
use crate::pool::options::{OwnedOptions, TaskBuilder};
use crate::pool::run::Run;
use crate::pool::state::Holder;
use crate::pool::task::Task;
use crate::pool::work::{Work, future_cell};
use crate::sched::{Patience, Phase};

/// An item that is under way.
pub trait Launched: Future + Sized {
    type Options;
    /// It advances only while the stream is polled.
    const IN_PLACE: bool;

    fn builder(options: &Self::Options) -> TaskBuilder<'_>;
}

/// Resolves, with an error, once a task no longer waits for room.
pub type Admission = oneshot::Receiver<()>;

pub trait Launch<F: Future>: Launched {
    fn launch(
        options: &Self::Options,
        future: F,
        is_error: Option<IsError<F::Output>>,
    ) -> Result<(Self, Option<Admission>), Error>;
}

impl<T> Launched for Task<T> {
    type Options = OwnedOptions;
    const IN_PLACE: bool = false;

    fn builder(options: &OwnedOptions) -> TaskBuilder<'_> {
        options.builder()
    }
}

impl<F: Future<Output: Send> + Send + 'static> Launch<F> for Task<F::Output> {
    /// The pool gets the code even if the task must wait for room. Left in a stream that nobody
    /// polls just now, the task would get to a worker and keep that idle.
    fn launch(
        options: &OwnedOptions,
        future: F,
        is_error: Option<IsError<F::Output>>,
    ) -> Result<(Self, Option<Admission>), Error> {
        let options = options.builder().if_full(Patience::Wait);
        let (work, cell): (_, Arc<dyn ResultSource<_>>) = match is_error {
            None => {
                let cell = future_cell(future, options.timeout);
                (Work::Future(cell.clone()), cell)
            }
            Some(is_error) => {
                let (future, cell) = (Some(future.in_current_span()), Arc::new(TaskCell::new(())));
                let job = Fallible { future, is_error, result: None, cell: cell.clone() };
                (Work::Job(job::boxed(job, options.timeout)), cell)
            }
        };
        // A refused task's code must not be dropped under the lock.
        let mut work = Some(work);
        let submitted = options.dispatcher().turn(|state, effects| {
            let ticket = state.sched.submit(&options.request, Holder::Submitter(None))?;
            state.dispatch(effects);
            let work = work.take().expect("the task's code");
            let entry = state.sched.entry_mut(ticket).expect("it was just submitted");
            if entry.phase() != Phase::Blocked {
                state.hand_over(ticket, work, effects);
                return Ok((ticket, None));
            }
            let (sender, admission) = oneshot::channel();
            entry.load = Holder::Offered(Box::new((work, sender)));
            Ok((ticket, Some(admission)))
        });
        let (ticket, admission) =
            submitted.map_err(|end| Error::from_end(end, options.request.class))?;
        Ok((Task::new(cell, ticket, &options).cancel_on_drop(), admission))
    }
}

pin_project! {
    /// An item that the stream polls itself.
    pub struct InPlace<'a, F: Future> {
        #[pin]
        run: Run<'a, F>,
        is_error: Option<IsError<F::Output>>,
    }
}

impl<F: Future> Future for InPlace<'_, F> {
    type Output = Result<F::Output, Error>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        this.run.poll_judged(cx, |value| this.is_error.is_some_and(|is_error| is_error(value)))
    }
}

impl<'a, F: Future> Launched for InPlace<'a, F> {
    type Options = TaskBuilder<'a>;
    const IN_PLACE: bool = true;

    fn builder<'o>(options: &'o TaskBuilder<'a>) -> TaskBuilder<'o> {
        *options
    }
}

impl<'a, F: Future> Launch<F> for InPlace<'a, F> {
    fn launch(
        options: &TaskBuilder<'a>,
        future: F,
        is_error: Option<IsError<F::Output>>,
    ) -> Result<(Self, Option<Admission>), Error> {
        Ok((Self { run: Run::new(options.if_full(Patience::Wait), future), is_error }, None))
    }
}
