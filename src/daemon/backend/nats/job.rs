//! One attempt at a shared task, as this machine's pool sees it.
//!
//! The pool's task is that one attempt, which succeeds or fails. Any further attempt belongs to the
//! shared backlog, and may be made on another machine.

use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::timeout;

use super::backlog::Backlog;
use super::pulled::PulledTask;
use crate::daemon::backend::runner::Runner;
use crate::daemon::task::Timestamp;
use crate::{Attempt, Error, Job, Pool, State, Stats, Verdict};

/// How long a task waits here for a worker that a hold or a shrink has taken since it was pulled.
const PATIENCE: Duration = Duration::from_secs(1);

/// Gives the task back in its next state, with the verdict on its attempt if it had one.
pub async fn run(
    backlog: &Backlog,
    pool: &Pool,
    pulled: Box<PulledTask>,
) -> Option<(Box<PulledTask>, Option<Verdict>)> {
    let task = &pulled.record.task;
    let waited = task.state.wait().map_or(Duration::ZERO, |wait| wait.overdue(Timestamp::now()));
    let key = task.options.key.clone().filter(|_| pool.config().is_fair_to_keys());
    let place = key.as_ref().map_or_else(|| pool.task(), |key| pool.task().named_key(key));
    let reservation = place.restore(task.attempts, waited);
    let (ticket, (reply, mut ended)) = (reservation.ticket(), oneshot::channel());
    reservation.submit_job(SharedJob {
        runner: backlog.runner.clone(),
        pulled,
        verdict: None,
        reply,
    });
    let stopping = &backlog.runner.shutdown().stopping;
    while pool.state(ticket) == Some(State::Queued) {
        if key.as_ref().is_some_and(|key| pool.key_stats(key).held_for > Some(Duration::ZERO)) {
            // The worker that is kept for it can serve another key.
            pool.cancel(ticket);
        }
        if let Some(Ok(ended)) = stopping.run_until_cancelled(timeout(PATIENCE, &mut ended)).await {
            return ended.ok();
        }
        // The backlog of a pool that is no longer shared waits its turn among the new tasks.
        let settings = &backlog.wanted.load().pool;
        // So does a task among a gate's requests, for as long as those move.
        let moves = || {
            settings.gate.is_some()
                && matches!(pool.stats(), Stats { limit: 1.., held_for: None, .. })
        };
        if stopping.is_cancelled() || settings.shared && !moves() || settings.config.is_paused() {
            // An attempt that has just begun ignores this.
            pool.cancel(ticket);
        }
    }
    ended.await.ok()
}

struct SharedJob {
    runner: std::sync::Arc<dyn Runner>,
    pulled: Box<PulledTask>,
    verdict: Option<Verdict>,
    reply: oneshot::Sender<(Box<PulledTask>, Option<Verdict>)>,
}

impl Job for SharedJob {
    fn timeout(&self, _configured: Option<Duration>) -> Option<Duration> {
        None
    }

    async fn attempt(&mut self, attempt: &Attempt) -> Verdict {
        let pulled = &mut *self.pulled;
        let (mut task, payload) = (pulled.record.task.clone(), pulled.record.payload.clone());
        let (verdict, output) = self.runner.attempt(attempt, &mut task, &payload, pulled).await;
        (pulled.record.task, pulled.record.output, self.verdict) = (task, output, Some(verdict));
        if verdict == Verdict::Succeeded { verdict } else { Verdict::Failed }
    }

    fn ended(mut self, outcome: Result<(), Error>) {
        let task = &mut self.pulled.record.task;
        match outcome {
            Err(Error::Cancelled) => task.put_back(),
            Err(why) if self.verdict.is_none() => task.abandon(&why, Timestamp::now()),
            _ => {}
        }
        let _ = self.reply.send((self.pulled, self.verdict));
    }
}
