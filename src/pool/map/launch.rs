//! The two ways in which a map runs its items: as submitted tasks, or in place.

use tokio::sync::oneshot;

use crate::pool::error::Error;
use crate::pool::options::{OwnedOptions, TaskBuilder};
use crate::pool::run::Run;
use crate::pool::state::Holder;
use crate::pool::task::Task;
use crate::pool::work::{Work, future_cell};
use crate::sched::{Patience, Phase};

/// An item that is under way.
pub trait Launched: Future + Sized {
    type Options;

    fn builder(options: &Self::Options) -> TaskBuilder<'_>;
}

/// Resolves, with an error, once a task no longer waits for room.
pub type Admission = oneshot::Receiver<()>;

pub trait Launch<F>: Launched {
    fn launch(options: &Self::Options, future: F) -> Result<(Self, Option<Admission>), Error>;
}

impl<T> Launched for Task<T> {
    type Options = OwnedOptions;

    fn builder(options: &OwnedOptions) -> TaskBuilder<'_> {
        options.builder()
    }
}

impl<F: Future<Output: Send> + Send + 'static> Launch<F> for Task<F::Output> {
    /// The pool gets the code even if the task must wait for room. Left in a stream that nobody
    /// polls just now, the task would get to a worker and keep that idle.
    fn launch(options: &OwnedOptions, future: F) -> Result<(Self, Option<Admission>), Error> {
        let options = options.builder().if_full(Patience::Wait);
        let cell = future_cell(future, options.timeout);
        let submitted = options.dispatcher().turn(|state, effects| {
            let ticket = state.sched.submit(&options.request, Holder::Submitter(None))?;
            state.dispatch(effects);
            let work = Work::Future(cell.clone());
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

impl<'a, F: Future> Launched for Run<'a, F> {
    type Options = TaskBuilder<'a>;

    fn builder<'o>(options: &'o TaskBuilder<'a>) -> TaskBuilder<'o> {
        *options
    }
}

impl<'a, F: Future> Launch<F> for Run<'a, F> {
    fn launch(options: &TaskBuilder<'a>, future: F) -> Result<(Self, Option<Admission>), Error> {
        Ok((Run::new(options.if_full(Patience::Wait), future), None))
    }
}
