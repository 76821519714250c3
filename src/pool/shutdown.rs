//! Closing a pool, and waiting for it to empty.

use std::pin::pin;
use std::time::Duration;

use super::handle::Pool;
use crate::sched::Totals;

/// The longest hold that a shutdown with no grace period waits out.
const LONGEST_HOLD: Duration = Duration::from_secs(30);

/// What became of the tasks that were unfinished when a shutdown began.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct ShutdownReport {
    /// Tasks that ran to their end, and succeeded or failed.
    pub finished: u64,
    /// Tasks that ended as cancelled or expired instead.
    pub abandoned: u64,
    /// Tasks that still ran when the grace period ended. Futures among them are dropped at their
    /// next `.await`; closures and permits go on.
    pub interrupted: u64,
    /// The pool's counters over its whole life.
    pub totals: Totals,
}

impl ShutdownReport {
    /// Whether every task ran to its end.
    pub fn is_clean(&self) -> bool {
        self.abandoned + self.interrupted == 0
    }
}

impl Pool {
    /// Refuses new tasks, and submitters that wait for room, with [`Error::Closed`](crate::Error::Closed).
    /// Accepted tasks still run.
    pub fn close(&self) {
        self.dispatcher().turn(|state, _| state.sched.close());
    }

    /// Undoes [`close`](Self::close). A pool that was shut down stays closed.
    pub fn reopen(&self) {
        self.dispatcher().turn(|state, _| state.sched.reopen());
    }

    /// Whether the pool refuses all tasks.
    pub fn is_closed(&self) -> bool {
        self.dispatcher().turn(|state, _| state.sched.is_closed())
    }

    /// Waits until every accepted task has ended and its handle or [`Job`](crate::Job) has the
    /// outcome. It closes nothing, and dropping it changes nothing.
    pub async fn idle(&self) {
        loop {
            let emptied = pin!(self.dispatcher().idle.notified());
            if self.dispatcher().poll_idle() {
                return;
            }
            emptied.await;
        }
    }

    /// Closes the pool for good, and waits for every accepted task and its callback.
    ///
    /// A pool that cannot run its backlog, because `workers` or a cap is 0 or a hold has more than
    /// 30 s left, cancels that and reports it.
    ///
    /// If this future is dropped after its first poll, the pool stays closed and drains by itself.
    /// Awaited from one of the pool's own tasks, it would wait for itself: use [`close`](Self::close) there.
    pub async fn shutdown(&self) -> ShutdownReport {
        let before = self.begin_shutdown(LONGEST_HOLD);
        self.drained().await;
        self.end_shutdown(before)
    }

    /// Like [`shutdown`](Self::shutdown), but after `grace` cancels whatever is left and returns.
    /// [`idle`](Self::idle) waits for the interrupted tasks to have really stopped.
    pub async fn shutdown_within(&self, grace: Duration) -> ShutdownReport {
        let before = self.begin_shutdown(Duration::MAX);
        let _ = tokio::time::timeout(grace, self.drained()).await;
        self.end_shutdown(before)
    }

    async fn drained(&self) {
        self.idle().await;
        self.dispatcher().callbacks.finished().await;
    }

    fn begin_shutdown(&self, longest_hold: Duration) -> Totals {
        self.dispatcher().turn(|state, _| {
            let before = state.sched.totals();
            state.sched.shut_down(longest_hold);
            before
        })
    }

    fn end_shutdown(&self, before: Totals) -> ShutdownReport {
        self.dispatcher().turn(|state, effects| {
            state.cancel_all_waiting(effects);
            let running = state.sched.running_tickets();
            for ticket in &running {
                state.cancel(*ticket, effects);
            }
            let totals = state.sched.totals();
            let finished = (totals.succeeded + totals.failed) - (before.succeeded + before.failed);
            let abandoned = totals.ended() - before.ended() - finished;
            ShutdownReport { finished, abandoned, interrupted: running.len() as u64, totals }
        })
    }
}
