//! Gets a request one of its pool's workers, and counts what becomes of it.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::FutureExt;
use hyper::StatusCode;
use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::clock::{Alarm, CHECK};
use super::patience::{self, Patience};
use super::refusal::{Cause, Refusal};
use super::suspects::{Suspect, Target};
use super::upstream::Upstream;
use crate::config::DEFAULT_TIMEOUT;
use crate::daemon::engine::PoolMember;
use crate::daemon::flood;
use crate::daemon::handler::{Outcome, Sent};
use crate::sched::HoldBy;
use crate::{Config, Error, Feedback, Permit, TaskBuilder, Totals};

pub struct Admission {
    member: Arc<PoolMember>,
    /// How long the upstream may be silent.
    pub timeout: Duration,
    patience: Mutex<Patience>,
    /// Cancelled once a stop waits for requests no longer.
    exiting: CancellationToken,
}

/// Where a request goes, what it asks for, and whose it is.
#[derive(Clone, Copy)]
pub struct Asked<'a> {
    pub upstream: &'a Upstream,
    pub target: Target,
    pub key: Option<&'a str>,
}

/// Picks one of a pool's counters.
type Counter = fn(&mut Totals) -> &mut u64;

impl Admission {
    pub fn new(member: Arc<PoolMember>, exiting: CancellationToken) -> Self {
        let timeout = member.settings.config.timeout.unwrap_or(DEFAULT_TIMEOUT);
        Self { member, timeout, patience: Mutex::default(), exiting }
    }

    pub fn pool_name(&self) -> &str {
        self.member.pool.name()
    }

    pub fn has_waiters(&self) -> bool {
        let stats = self.member.pool.stats();
        stats.queued + stats.blocked > 0
    }

    fn count(&self, counter: Counter) {
        *counter(&mut self.member.resources.lasting.requests.lock()) += 1;
    }

    /// Waits for a worker. It gives `None` if `hung_up` ends first.
    pub async fn admit(
        &self,
        Asked { upstream, target, key }: Asked<'_>,
        class: Option<&str>,
        alarm: &mut Alarm,
        hung_up: impl Future<Output = ()>,
    ) -> Result<Option<Slot<'_>>, Refusal> {
        let mut task = self.member.pool.task();
        task = key.map_or(task, |key| task.named_key(key));
        task = class.map_or(task, |class| task.class(class));
        let refusal = match self.obstacle(&self.member.settings.config, key) {
            None => return self.wait(task, key, alarm, hung_up).await,
            Some(refusal) => refusal,
        };
        // A held pool lets one call through now and then, and only that can end its hold.
        if upstream.suspects.lock().is_spared(target) {
            self.member.resources.lasting.breaker.probe_now();
        }
        if let Ok(permit) = task.try_acquire() {
            self.count(|totals| &mut totals.accepted);
            return Ok(Some(Slot::new(self, permit, None)));
        }
        self.count(|totals| &mut totals.rejected.held);
        Err(refusal)
    }

    /// Why it is no use to wait, if so.
    fn obstacle(&self, config: &Config, key: Option<&str>) -> Option<Refusal> {
        let (name, resources) = (self.pool_name(), &self.member.resources);
        if resources.lasting.is_stopped() {
            return Some(stopping());
        }
        // What keeps a handler from starting is for the log and the status, since it names files.
        let (reason, left) = match resources.lasting.breaker.hold() {
            _ if config.workers == 0 || config.paused => ("it is paused".into(), Duration::ZERO),
            _ if resources.handler.get().is_none() => ("it has not started".into(), Duration::ZERO),
            Some(hold) => hold,
            None => return self.key_hold(key.filter(|_| config.hold_by == HoldBy::Key)?),
        };
        Some(Refusal::held(format!("pool {name} is held: {reason}"), left))
    }

    fn key_hold(&self, key: &str) -> Option<Refusal> {
        let reason = self.member.resources.lasting.breaker.key_hold_reason(key)?;
        let left = self.member.pool.key_stats(key).held_for.filter(|left| !left.is_zero())?;
        Some(Refusal::held(format!("key {key:?} is held: {reason}"), left))
    }

    async fn wait(
        &self,
        task: TaskBuilder<'_>,
        key: Option<&str>,
        alarm: &mut Alarm,
        hung_up: impl Future<Output = ()>,
    ) -> Result<Option<Slot<'_>>, Refusal> {
        let is_accepted = AtomicBool::new(false);
        let accept = || {
            if !is_accepted.swap(true, Relaxed) {
                self.count(|totals| &mut totals.accepted);
            }
        };
        let mut hung_up = pin!(hung_up);
        let mut since = None;
        let given_up = async {
            let since = *since.insert(Instant::now());
            tokio::select! {
                biased;
                () = &mut hung_up => Unserved::HungUp,
                unserved = self.lose_patience(key, since, alarm) => unserved,
            }
        };
        let error = tokio::select! {
            biased;
            acquired = task.acquire_noting(accept) => match acquired {
                Ok(permit) => {
                    // The worker may have come just as the client left.
                    let slot = Slot::new(self, permit, since);
                    return Ok((since.is_none() || hung_up.now_or_never().is_none()).then_some(slot));
                }
                Err(error) => Unserved::Refused(error),
            },
            unserved = given_up => unserved,
        };
        if matches!(error, Unserved::Refused(Error::Dropped | Error::Expired)) {
            accept();
        }
        self.turn_away(error, is_accepted.load(Relaxed)).map_or(Ok(None), Err)
    }

    /// Ends once the pool is held, or the wait has been too long. The pool's own `queue_timeout`
    /// comes first, if it has one.
    async fn lose_patience(
        &self,
        key: Option<&str>,
        since: Instant,
        alarm: &mut Alarm,
    ) -> Unserved {
        // Most waits end within this, and so never take the lock.
        let mut next = since + patience::SHORTEST;
        loop {
            poll_fn(|cx| alarm.poll_until(next, cx)).await;
            if self.exiting.is_cancelled() {
                return Unserved::Held(stopping());
            }
            let (config, now) = (self.member.pool.config(), Instant::now());
            if let Some(refusal) = self.obstacle(&config, key) {
                return Unserved::Held(refusal);
            }
            next = now + CHECK;
            if config.queue_timeout.is_none() {
                let mut patience = self.patience.lock();
                next = next.min(since + patience.limit(now));
                if next <= now {
                    patience.ran_out(now);
                    return Unserved::Refused(Error::Expired);
                }
            }
        }
    }

    /// Counts a request that got no worker, and gives the answer to it.
    fn turn_away(&self, why: Unserved, is_accepted: bool) -> Option<Refusal> {
        let error = match why {
            Unserved::HungUp if !is_accepted => return None,
            Unserved::Held(refusal) if !is_accepted => {
                self.count(|totals| &mut totals.rejected.held);
                return Some(refusal);
            }
            Unserved::HungUp => {
                self.count(|totals| &mut totals.cancelled);
                return None;
            }
            Unserved::Held(refusal) => {
                self.count(|totals| &mut totals.dropped);
                return Some(refusal);
            }
            Unserved::Refused(error) => error,
        };
        let (cause, counter): (_, Counter) = match error {
            Error::Expired => (Cause::Expired, |totals| &mut totals.expired),
            Error::Dropped => (Cause::Full, |totals| &mut totals.dropped),
            _ if is_accepted => (Cause::Stopping, |totals| &mut totals.cancelled),
            Error::Closed => (Cause::Stopping, |totals| &mut totals.rejected.closed),
            Error::UnknownClass(_) => (Cause::BadRequest, |all| &mut all.rejected.unknown_class),
            Error::SubmitTimeout => (Cause::Full, |totals| &mut totals.rejected.submit_timeout),
            _ => (Cause::Full, |totals| &mut totals.rejected.full),
        };
        self.count(counter);
        let name = self.pool_name();
        Some(Refusal::new(
            cause,
            match error {
                Error::Expired => format!("{name}: the request got no worker in time"),
                _ => format!("{name}: {error}"),
            },
        ))
    }
}

fn stopping() -> Refusal {
    Refusal::new(Cause::Stopping, "the daemon is stopping")
}

/// Why a wait ended with no worker.
enum Unserved {
    HungUp,
    Held(Refusal),
    Refused(Error),
}

/// A request's worker. Dropping it counts the request, as cancelled unless something else is known.
pub struct Slot<'a> {
    admission: &'a Admission,
    permit: Permit,
    pub began: Instant,
    waited: Duration,
    ending: Counter,
}

impl<'a> Slot<'a> {
    fn new(admission: &'a Admission, permit: Permit, waiting_since: Option<Instant>) -> Self {
        let (permit, began) = (permit.set_aside(), Instant::now());
        let waited = waiting_since.map_or(Duration::ZERO, |since| began - since);
        Self { admission, permit, began, waited, ending: |totals| &mut totals.cancelled }
    }

    /// Tells an adaptive pool how long the upstream took, which is without the waits for the client.
    /// It does nothing once the pool has been told of a failure.
    pub fn note_pace(&self, client_time: Duration) {
        self.permit.report_without(Feedback::Answered, client_time);
    }

    /// Takes in whether the client is there for its reply, which is asked only after a real wait.
    pub fn note_client(&self, has_left: impl FnOnce() -> bool) {
        let Admission { member, patience, .. } = self.admission;
        if self.waited < patience::SHORTEST || member.settings.config.queue_timeout.is_some() {
            return;
        }
        let cut = patience.lock().replied(self.waited, has_left(), Instant::now());
        let pool = member.pool.name();
        if let Some(limit) = cut.filter(|_| flood::admits(pool, "shortened waits")) {
            tracing::warn!(
                pool,
                "{pool}: clients hang up before their replies, so while the overload lasts a \
                 request waits no more than {limit:.0?}"
            );
        }
    }

    /// Takes in the head of a reply, which is `trouble` or else shows the upstream at work.
    pub fn answered(
        &mut self,
        Asked { upstream, target, key }: Asked<'_>,
        status: StatusCode,
        trouble: Option<Outcome>,
    ) {
        let Some(outcome) = trouble else {
            upstream.suspects.lock().served(target);
            self.ending = |totals| &mut totals.succeeded;
            self.permit.succeed();
            return self.settle(upstream, key, target.path, &Outcome::Succeeded);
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
            self.report(&outcome, key);
        }
        self.fail();
        self.settle(upstream, key, if is_own { target.path } else { fastrand::u64(..) }, &outcome);
    }

    /// Takes in a failure that says something of the upstream's health.
    pub fn broke(&mut self, Asked { upstream, target, key }: Asked<'_>, outcome: &Outcome) {
        upstream.suspects.lock().failed(target);
        self.report(outcome, key);
        self.fail();
        self.settle(upstream, key, fastrand::u64(..), outcome);
    }

    fn report(&self, outcome: &Outcome, key: Option<&str>) {
        let PoolMember { pool, resources, .. } = &*self.admission.member;
        self.permit.report(resources.lasting.breaker.feedback(&pool.config(), key, outcome));
    }

    /// Makes it count as failed, whoever is to blame.
    pub fn fail(&mut self) {
        self.ending = |totals| &mut totals.failed;
        self.permit.fail();
        // Whatever the upstream is to blame for has been reported already.
        self.permit.report(Feedback::Unrelated);
    }

    fn settle(&self, upstream: &Upstream, key: Option<&str>, id: u64, outcome: &Outcome) {
        let PoolMember { pool, resources, .. } = &*self.admission.member;
        // A probe costs only a request that would have been refused, so it may come as often as
        // that of a task with retries.
        let sent =
            Sent { id: &id.to_ne_bytes(), key, repeatable: true, health: upstream.health.as_ref() };
        resources.lasting.breaker.settle(pool, sent, outcome, self.began.into_std());
    }
}

impl Drop for Slot<'_> {
    fn drop(&mut self) {
        // Only the first report counts, so this is for a request that ended with none.
        self.permit.report(Feedback::Unrelated);
        self.admission.count(self.ending);
    }
}
