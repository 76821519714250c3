//! A request that has a worker: counts what becomes of it, and tells those who judge the upstream.

use std::time::Duration;

use hyper::StatusCode;
use tokio::time::Instant;

use super::sharing::LineTurn;
use super::suspects::{Suspect, Target};
use super::upstream::Upstream;
use crate::daemon::engine::GateState;
use crate::daemon::handler::{Outcome, Sent};
use crate::{Feedback, Permit, Pool, Totals};

/// A shorter wait for a client is not worth a turn of the pool's lock.
const NEGLIGIBLE: Duration = Duration::from_millis(1);

/// Where a request goes, what it asks for, and whose it is.
#[derive(Clone, Copy)]
pub struct Asked<'a> {
    pub upstream: &'a Upstream,
    /// The pool that the gate's breaker limits. A reload can change it while the request waits.
    pub guarded: &'a Pool,
    pub target: Target,
    pub key: Option<&'a str>,
}

/// Picks one of a pool's counters.
pub type Counter = fn(&mut Totals) -> &mut u64;

/// A request's worker. Dropping it counts the request, as cancelled unless something else is known.
pub struct Slot<'a> {
    state: &'a GateState,
    turn: Option<LineTurn>,
    permit: Permit,
    pub began: Instant,
    /// When it began, or the breaker last heard of it. A reply may go on for long after its head.
    unheard_since: Instant,
    pub waited: Duration,
    ending: Counter,
}

impl<'a> Slot<'a> {
    pub fn new(
        state: &'a GateState,
        (turn, permit): (Option<LineTurn>, Permit),
        waiting_since: Option<Instant>,
    ) -> Self {
        let began = Instant::now();
        Self {
            state,
            turn,
            permit: permit.set_aside(),
            began,
            unheard_since: began,
            waited: waiting_since.map_or(Duration::ZERO, |since| began - since),
            ending: |totals| &mut totals.cancelled,
        }
    }

    /// Takes time that was not the upstream's out of the request's run time.
    pub fn discount(&self, time: Duration) {
        if time > NEGLIGIBLE {
            self.permit.discount(time);
        }
    }

    /// Tells an adaptive pool how long the upstream took, which is without the waits for the client.
    /// It does nothing once the pool has been told of a failure.
    pub fn note_pace(&self, client_time: Duration) {
        self.permit.report_without(Feedback::Answered, client_time);
    }

    /// Takes in the head of a reply, which is `trouble` or else shows the upstream at work.
    pub fn answered(&mut self, asked: Asked<'_>, status: StatusCode, trouble: Option<Outcome>) {
        let Asked { upstream, target, .. } = asked;
        let Some(outcome) = trouble else {
            upstream.suspects.lock().served(target);
            self.ending = |totals| &mut totals.succeeded;
            self.permit.succeed();
            return self.settle(asked, target.path, &Outcome::Succeeded);
        };
        // The request asked for what this upstream never does, whatever its health.
        if status == StatusCode::NOT_IMPLEMENTED {
            return self.fail();
        }
        // One broken path is like one task that is tried again and again, and no sign of an outage.
        let suspect = upstream.suspects.lock().failed(target);
        let is_own = suspect != Suspect::Upstream && status.is_server_error();
        // Any other 5xx may mean that a heavy path is the first to suffer from overload.
        if suspect != Suspect::PathAgain || status != StatusCode::INTERNAL_SERVER_ERROR {
            self.report(&outcome, asked);
        }
        self.fail();
        self.settle(asked, if is_own { target.path } else { fastrand::u64(..) }, &outcome);
    }

    /// Takes in a failure that says something of the upstream's health.
    pub fn broke(&mut self, asked: Asked<'_>, outcome: &Outcome) {
        asked.upstream.suspects.lock().failed(asked.target);
        self.report(outcome, asked);
        self.fail();
        self.settle(asked, fastrand::u64(..), outcome);
    }

    /// Takes in a timeout on a route that hangs while the rest of the upstream works. It is no
    /// sign of an outage, and a lower limit would only leave no room beside the calls that hang.
    pub fn hung_alone(&mut self, asked: Asked<'_>, outcome: &Outcome) {
        asked.upstream.suspects.lock().failed(asked.target);
        self.fail();
        self.state.breaker.note_timeout(outcome.cause().unwrap_or_default());
    }

    fn report(&self, outcome: &Outcome, Asked { guarded, key, .. }: Asked<'_>) {
        self.permit.report(self.state.breaker.feedback(&guarded.config(), key, outcome));
    }

    /// Makes it count as failed, whoever is to blame.
    pub fn fail(&mut self) {
        self.ending = |totals| &mut totals.failed;
        self.permit.fail();
        // Whatever the upstream is to blame for has been reported already.
        self.permit.report(Feedback::Unrelated);
    }

    fn settle(
        &mut self,
        Asked { upstream, guarded, key, .. }: Asked<'_>,
        id: u64,
        outcome: &Outcome,
    ) {
        let under_way = self.turn.as_ref().map(|_| self.state.with_workers.lock().get());
        // A probe costs only a request that would have been refused, so it may come as often as
        // that of a task with retries.
        let sent = Sent {
            id: &id.to_ne_bytes(),
            key,
            repeatable: true,
            health: upstream.health.as_ref(),
            under_way,
        };
        self.state.breaker.settle(guarded, sent, outcome, self.began.into_std());
        self.unheard_since = Instant::now();
    }
}

impl Drop for Slot<'_> {
    fn drop(&mut self) {
        // Only the first report counts, so this is for a request that ended with none.
        self.permit.report(Feedback::Unrelated);
        self.state.breaker.ended(self.unheard_since.into_std());
        *(self.ending)(&mut self.state.requests.lock()) += 1;
    }
}
