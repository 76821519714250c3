//! A place in a pool, taken before the task's code is ready.

use std::sync::Arc;
use std::time::Duration;

use super::dispatcher::Dispatcher;
use super::error::Error;
use super::job::{self, Job};
use super::options::TaskBuilder;
use super::state::Holder;
use super::submitter::{Submitter, Want};
use super::work::Work;
use crate::sched::{Patience, Ticket};

/// An accepted task that has no code yet. It lets a program record a task, in a database say,
/// between learning that there is room for it and letting it run.
///
/// It moves through the queue like any task, and holds a worker idle if it gets to one, so fill it
/// soon. Dropping it cancels the task. Closing the pool does not affect it.
#[must_use = "dropping a reservation cancels its task"]
pub struct Reservation {
    submitter: Submitter<Arc<Dispatcher>>,
    ticket: Ticket,
    timeout: Option<Duration>,
    caller_runs: bool,
}

impl Reservation {
    /// Names the task to [`Pool::state`](crate::Pool::state) and
    /// [`Pool::cancel`](crate::Pool::cancel).
    pub fn ticket(&self) -> Ticket {
        self.ticket
    }

    /// The pool was full, and the task starts outside the limit under `caller-runs`. Its submitter
    /// is expected to wait for its end before submitting more.
    pub fn is_caller_run(&self) -> bool {
        self.caller_runs
    }

    /// Gives the task its code. If it was dropped, expired or cancelled meanwhile, the job
    /// [ends](Job::ended) that way before this returns.
    pub fn submit_job(mut self, job: impl Job) {
        self.submitter.hand_over(Work::Job(job::boxed(job, self.timeout)));
    }
}

impl TaskBuilder<'_> {
    /// Waits for room, and has the task accepted before its code is ready.
    pub async fn reserve(self) -> Result<Reservation, Error> {
        let mut submitter = Submitter::new(self.dispatcher().clone(), None);
        let grant = submitter.wait(&self.request, Want::Place).await?;
        let (ticket, caller_runs) = (grant.start.ticket, grant.caller_runs);
        Ok(Reservation { submitter, ticket, timeout: self.timeout, caller_runs })
    }

    /// Like [`reserve`](Self::reserve), but refuses with [`Error::Full`] rather than wait or start
    /// outside the limit.
    pub fn try_reserve(self) -> Result<Reservation, Error> {
        let mut submitter = Submitter::new(self.dispatcher().clone(), None);
        let grant = submitter.at_once(&self.if_full(Patience::NoWait).request, Want::Place)?;
        let ticket = grant.start.ticket;
        Ok(Reservation { submitter, ticket, timeout: self.timeout, caller_runs: false })
    }

    /// Takes back a task that an earlier pool had accepted, such as one read from a database. It
    /// is never refused: not by a full or closed pool, nor for its class. It has used `attempts`
    /// already, and `waited` counts towards `queue_timeout`. Restore tasks oldest first.
    pub fn restore(self, attempts: u32, waited: Duration) -> Reservation {
        let (pool, holder) = (self.dispatcher(), Holder::Submitter(None));
        let ticket =
            pool.turn(|state, _| state.sched.restore(&self.request, attempts, waited, holder));
        let submitter = Submitter::new(pool.clone(), Some(ticket));
        Reservation { submitter, ticket, timeout: self.timeout, caller_runs: false }
    }
}

impl std::fmt::Debug for Reservation {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Reservation").field("ticket", &self.ticket).finish_non_exhaustive()
    }
}
