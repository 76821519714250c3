//! A place in a pool, taken before the task's code is ready.

use std::sync::Arc;
use std::time::Duration;

use super::job::{self, Job};
use super::shared::Shared;
use super::work::Work;
use crate::sched::Ticket;

/// An accepted task that has no code yet. It lets a program record a task, in a database say,
/// between learning that there is room for it and letting it run.
///
/// It moves through the queue like any task, and holds a worker idle if it gets to one, so fill it
/// soon. Dropping it cancels the task. Closing the pool does not affect it.
#[must_use = "dropping a reservation cancels its task"]
pub struct Reservation {
    /// `None` once it is filled.
    shared: Option<Arc<Shared>>,
    ticket: Ticket,
    timeout: Option<Duration>,
    caller_runs: bool,
}

impl Reservation {
    pub(super) fn new(
        shared: &Arc<Shared>,
        ticket: Ticket,
        timeout: Option<Duration>,
        caller_runs: bool,
    ) -> Self {
        Self { shared: Some(shared.clone()), ticket, timeout, caller_runs }
    }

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
        let work = Work::Job(job::boxed(job, self.timeout));
        if let Some(shared) = self.shared.take() {
            shared.with(|state, turn| state.hand_over(self.ticket, work, turn));
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if let Some(shared) = &self.shared {
            shared.withdraw(self.ticket);
        }
    }
}

impl std::fmt::Debug for Reservation {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Reservation").field("ticket", &self.ticket).finish_non_exhaustive()
    }
}
