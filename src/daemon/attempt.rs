//! One attempt at a task, wherever the task is stored: from its payload to a verdict.

use crate::{Attempt, Error, Pool, Stop, Verdict};
use tokio_util::sync::CancellationToken;

use crate::daemon::flood;
use crate::daemon::handler::{Breaker, Handler, Outcome, Request};
use crate::daemon::journal::{End, Row};
use crate::daemon::wire::State;

/// Tasks that were running at this many deaths of a daemon in a row take turns to run.
pub const SUSPECT: u32 = 3;
/// A task that was running at this many fails.
const GUILTY: u32 = 5;

/// What an attempt runs in.
pub struct Runner<'a> {
    pub pool: &'a Pool,
    pub handler: &'a Handler,
    pub breaker: &'a Breaker,
    /// Stops the attempt, which then costs no retry.
    pub interrupt: &'a CancellationToken,
}

impl Runner<'_> {
    /// Runs the handler once, and writes its output, stderr and error into `end`.
    pub async fn run(&self, attempt: &Attempt, id: &str, row: &Row, end: &mut End) -> Verdict {
        let timeout = attempt.config().timeout;
        let request = Request {
            id,
            attempt: attempt.number(),
            payload: row.payload.clone(),
            content_type: row.content_type.as_deref(),
            traceparent: row.traceparent.as_deref(),
            timeout,
        };
        let mut cause = None;
        let stop = async {
            tokio::select! {
                biased;
                stop = attempt.stopped() => cause = Some(stop),
                () = self.interrupt.cancelled() => {}
            }
        };
        let reply = self.handler.run(request, stop).await;
        let stopped = matches!(reply.outcome, Outcome::Stopped);
        end.error = match (cause, timeout) {
            (Some(Stop::TimedOut), Some(limit)) if stopped => {
                Some(format!("timed out after {}", humantime::format_duration(limit)))
            }
            _ => reply.outcome.error().map(String::from),
        };
        end.stderr = (!reply.stderr.bytes.is_empty()).then(|| {
            let mark = if reply.stderr.cut { "\n[stderr was cut]" } else { "" };
            String::from_utf8_lossy(&reply.stderr.bytes).into_owned() + mark
        });
        (end.output, end.output_cut) = (reply.output.bytes.into(), reply.output.cut);
        if stopped && cause.is_none() {
            return Verdict::Requeue;
        }
        self.breaker.settle(self.pool, id, &reply.outcome)
    }
}

/// The final state and error for a pool's outcome, given the last attempt's error.
pub fn conclude(outcome: Result<(), Error>, last: Option<String>) -> (State, Option<String>) {
    let (state, error) = match outcome {
        Ok(()) => return (State::Succeeded, None),
        Err(Error::Cancelled) => (State::Cancelled, "cancelled".into()),
        Err(Error::Dropped) => (State::Dropped, "dropped to make room for a newer task".into()),
        Err(Error::Expired) => (State::Expired, "waited longer than queue_timeout".into()),
        Err(error) => (State::Failed, last.unwrap_or_else(|| error.to_string())),
    };
    (state, Some(error))
}

/// Why a task fails without another attempt, if it was running at too many deaths of a daemon.
pub fn guilt(crashes: u32) -> Option<String> {
    (crashes >= GUILTY)
        .then(|| format!("the daemon died {GUILTY} times in a row while this task ran"))
}

/// The error is left out, since it may quote the payload.
pub fn log_failure(pool: &str, task: &str, attempts: u32) {
    if flood::admits(pool, "failed tasks") {
        tracing::warn!(pool, task, attempts, "{pool}: task {task} failed");
    }
}

/// The verdict on one delivery to a callback, whose pool it holds if the receiver asks.
pub fn judge_delivery(outbox: &Pool, outcome: &Outcome) -> Verdict {
    match outcome {
        Outcome::Succeeded => Verdict::Succeeded,
        Outcome::Fatal(_) => Verdict::Failed,
        Outcome::Hold(pause, _) => {
            outbox.hold(*pause);
            Verdict::Retry
        }
        _ => Verdict::Retry,
    }
}

pub fn log_undelivered(pool: &str, callback: &str, cause: &str) {
    tracing::warn!(pool, "{pool}: gave up on callback {callback} for {cause}");
}
