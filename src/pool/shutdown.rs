//! Closing a pool, and waiting for it to empty.

use std::collections::BTreeSet;
use std::pin::pin;
use std::time::Duration;

use tokio::sync::Notify;

use super::context;
use super::handle::Pool;
use super::state::Purpose;
use crate::sched::{Ticket, Totals};

/// The longest hold that a shutdown with no grace period waits out.
const LONGEST_HOLD: Duration = Duration::from_secs(30);
/// How long interrupted tasks get to stop. A future needs only a turn on the runtime, but a closure
/// or a permit may never stop.
const TIME_TO_STOP: Duration = Duration::from_millis(100);

/// What became of the tasks that were unfinished when a shutdown began.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct ShutdownReport {
    /// Tasks that ran to their end, and succeeded or failed.
    pub finished: u64,
    /// Tasks that ended as cancelled or expired instead.
    pub abandoned: u64,
    /// Tasks that still ran when the grace period ended.
    pub interrupted: u64,
    /// Those of the interrupted that have not stopped, and so have no outcome in `totals`: closures,
    /// permits, and futures that did not come to an `.await`.
    pub still_running: u64,
    /// The pool's counters over its whole life.
    pub totals: Totals,
}

impl ShutdownReport {
    fn between(before: Totals, totals: Totals) -> Self {
        let finished = (totals.succeeded + totals.failed) - (before.succeeded + before.failed);
        let abandoned = totals.ended() - before.ended() - finished;
        Self { finished, abandoned, interrupted: 0, still_running: 0, totals }
    }

    /// Whether every task ran to its end.
    pub fn is_clean(&self) -> bool {
        self.abandoned + self.interrupted == 0
    }
}

/// Marks one of a pool's tasks as waiting for the others, until they are done or this is dropped.
struct AwaitingOthers<'a> {
    pool: &'a Pool,
    task: Ticket,
    /// The pool's `others_done` when the wait began.
    round: u64,
}

impl Drop for AwaitingOthers<'_> {
    fn drop(&mut self) {
        self.pool.dispatcher().turn(|state, _| {
            if state.others_done == self.round && !state.sched.stop_awaiting_others(Some(self.task))
            {
                state.others_awaited = None;
            }
        });
    }
}

impl Pool {
    /// Refuses new tasks, and submitters that wait for room, with [`Error::Closed`](crate::Error::Closed).
    /// Accepted tasks still run.
    pub fn close(&self) {
        self.dispatcher().turn(|state, effects| {
            state.withdraw_standbys(effects);
            state.sched.close();
        });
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
    ///
    /// In one of the pool's own tasks it waits only for those that can end before that one.
    pub async fn idle(&self) {
        self.emptied(Purpose::Idle).await;
    }

    async fn emptied(&self, purpose: Purpose) {
        let pool = self.dispatcher();
        let Some(task) = self.calling_task() else {
            return until(&pool.idle, || pool.poll_idle()).await;
        };
        let round = pool.turn(|state, _| {
            state.sched.await_others(task);
            state.others_awaited = state.others_awaited.max(Some(purpose));
            state.others_done
        });
        let _awaiting = AwaitingOthers { pool: self, task, round };
        until(&pool.others_done, || pool.turn(|state, _| state.others_done != round)).await;
        until(&pool.idle, || pool.poll_delivered()).await;
    }

    fn calling_task(&self) -> Option<Ticket> {
        context::enclosing_in(self.dispatcher().id)
    }

    /// Closes the pool for good, and waits for every accepted task and its callback.
    ///
    /// A pool that cannot run its backlog, because `workers` or a cap is 0 or a hold has more than
    /// 30 s left, cancels that and reports it.
    ///
    /// If this future is dropped after its first poll, the pool stays closed and drains by itself.
    ///
    /// In one of the pool's own tasks it waits for the others, cancels any that need the caller's
    /// worker or key in order to start, and waits for no callback.
    pub async fn shutdown(&self) -> ShutdownReport {
        let before = self.begin_shutdown(LONGEST_HOLD);
        self.drained().await;
        self.end_shutdown(before)
    }

    /// Like [`shutdown`](Self::shutdown), but after `grace` cancels whatever is left, and gives that
    /// up to 100 ms to stop. [`idle`](Self::idle) waits for any that are
    /// [still running](ShutdownReport::still_running) then.
    pub async fn shutdown_within(&self, grace: Duration) -> ShutdownReport {
        let before = self.begin_shutdown(Duration::MAX);
        if tokio::time::timeout(grace, self.drained()).await.is_ok() {
            return self.end_shutdown(before);
        }
        let caller = self.calling_task();
        let (mut report, interrupted) = self.dispatcher().turn(|state, effects| {
            state.cancel_all_waiting(effects);
            let mut spared = BTreeSet::new();
            if let Some(caller) = caller {
                spared = state.sched.behind_others();
                spared.extend(state.sched.with_parents(caller));
            }
            let mut running = state.sched.running_tickets();
            running.retain(|task| !spared.contains(task));
            running.iter().for_each(|task| _ = state.cancel(*task, effects));
            (ShutdownReport::between(before, state.stats().totals), running)
        });
        let _ = tokio::time::timeout(TIME_TO_STOP, self.idle()).await;
        self.dispatcher().turn(|state, _| {
            let runs =
                |task: &&Ticket| state.sched.entry(**task).is_some_and(|entry| entry.is_running());
            report.interrupted = interrupted.len() as u64;
            report.still_running = interrupted.iter().filter(runs).count() as u64;
            report.totals = state.stats().totals;
        });
        report
    }

    async fn drained(&self) {
        self.emptied(Purpose::Shutdown).await;
        // The calling task may have a callback itself.
        if self.calling_task().is_none() {
            self.dispatcher().callbacks.finished().await;
        }
    }

    fn begin_shutdown(&self, longest_hold: Duration) -> Totals {
        self.dispatcher().turn(|state, effects| {
            state.withdraw_standbys(effects);
            let before = state.stats().totals;
            state.sched.shut_down(longest_hold);
            before
        })
    }

    fn end_shutdown(&self, before: Totals) -> ShutdownReport {
        self.dispatcher().turn(|state, effects| {
            state.cancel_all_waiting(effects);
            ShutdownReport::between(before, state.stats().totals)
        })
    }
}

/// Waits for a condition, of whose changes `changed` is notified.
async fn until(changed: &Notify, holds: impl Fn() -> bool) {
    loop {
        let notified = pin!(changed.notified());
        if holds() {
            return;
        }
        notified.await;
    }
}
