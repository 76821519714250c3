//! Gets a request one of its pool's workers, or turns it away.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::clock::{Alarm, CHECK};
use super::error::{Cause, GateError};
use super::patience::{self, Patience};
use super::sharing::{AWAITS_WORKER, KeyAndClass, Sharing};
use super::slot::{Asked, Counter, Slot};
use crate::config::DEFAULT_TIMEOUT;
use crate::daemon::engine::{GateState, PoolMember};
use crate::daemon::flood;
use crate::sched::HoldBy;
use crate::{Config, Error, Permit, Pool};

pub struct Admission {
    pub member: Arc<PoolMember>,
    sharing: Option<Sharing>,
    /// How long the upstream may be silent.
    pub timeout: Duration,
    patience: Mutex<Patience>,
    /// Cancelled once a stop waits for requests no longer.
    exiting: CancellationToken,
}

impl Admission {
    pub fn new(member: Arc<PoolMember>, exiting: CancellationToken) -> Self {
        let timeout = member.settings.config.timeout.unwrap_or(DEFAULT_TIMEOUT);
        let sharing = Sharing::new(&member);
        Self { member, sharing, timeout, patience: Mutex::default(), exiting }
    }

    pub fn pool_name(&self) -> &str {
        self.member.pool.name()
    }

    pub fn state(&self) -> &GateState {
        &self.member.resources.lasting.gate
    }

    /// The pool that the gate's breaker limits.
    pub fn guarded(&self) -> &Pool {
        self.sharing.as_ref().map_or(&self.member.pool, |sharing| &sharing.line)
    }

    /// Whether others wait at a full limit that a running request with this key counts against.
    pub fn is_in_the_way(&self, key: Option<&str>) -> bool {
        let is_full = |pool: &Pool| {
            let (stats, key) = (pool.stats(), key.map(|key| pool.key_stats(key)));
            stats.queued + stats.blocked > 0
                && (1..=stats.running).contains(&stats.limit)
                && stats.limited_by != Some(AWAITS_WORKER)
                || key.is_some_and(|key| {
                    key.queued + key.blocked > 0 && key.waits_for == Some("per_key")
                })
        };
        let PoolMember { pool, resources, .. } = &*self.member;
        if self.sharing.is_none() || !resources.lasting.breaker.is_limiting() {
            return is_full(pool) || self.sharing.as_ref().is_some_and(|it| is_full(&it.line));
        }
        // Requests are outside the limit that the handler's breaker sets. Those that pass its tasks
        // wait for a worker, unless they wait for the rate.
        let (stats, passing) = (pool.stats(), self.state().passing.len());
        is_full(self.guarded())
            || passing > 0 && pool.config().rate.is_none()
            || stats.queued + stats.blocked > 0 && stats.running >= stats.workers
    }

    fn count(&self, counter: Counter) {
        *counter(&mut self.state().requests.lock()) += 1;
    }

    /// Waits for a worker. It gives `None` if `hung_up` ends first.
    pub async fn admit(
        &self,
        Asked { upstream, guarded, target, key }: Asked<'_>,
        class: Option<&str>,
        alarm: &mut Alarm,
        hung_up: impl Future<Output = ()>,
    ) -> Result<Option<Slot<'_>>, GateError> {
        let (config, labels) = (&self.member.settings.config, KeyAndClass { key, class });
        let refuse = |refusal| {
            self.count(|totals| &mut totals.rejected.held);
            refusal
        };
        if let Some(refusal) = self.standstill(config) {
            return Err(refuse(refusal));
        }
        let mut probe = None;
        if let Some(refusal) = self.hold(config, key) {
            // A held gate lets one call through now and then, and only that can end its hold.
            let (mut suspects, now) = (upstream.suspects.lock(), Instant::now());
            if suspects.may_probe(target, now) {
                self.state().breaker.probe_now(guarded);
            }
            if let Some(key) = key {
                self.state().breaker.replace_lost_probe(guarded, key);
            }
            probe = Some(labels.on(guarded).try_acquire().map_err(|_| refuse(refusal))?);
            suspects.probed(target, now);
        }
        self.wait(labels, probe, alarm, hung_up).await
    }

    /// Why the pool starts nothing, if so.
    fn standstill(&self, config: &Config) -> Option<GateError> {
        let resources = &self.member.resources;
        // What keeps a handler from starting is for the log and the status, since it names files.
        let reason = match resources.handler.get() {
            _ if resources.lasting.is_stopped() => return Some(stopping()),
            _ if config.is_paused() => "it is paused",
            _ if resources.lasting.is_paused_by_total() => "total_workers is 0",
            _ if self.member.settings.shared && self.member.pool.has_lost_lease() => {
                "it has no share of its totals until it hears from NATS"
            }
            None => "it has not started",
            Some(_) => return None,
        };
        Some(self.held(reason, Duration::ZERO))
    }

    /// Why only a probe may go to the upstream, if so.
    fn hold(&self, config: &Config, key: Option<&str>) -> Option<GateError> {
        let breaker = &self.state().breaker;
        if let Some((reason, left)) = breaker.hold() {
            return Some(self.held(&reason, left));
        }
        let key = key.filter(|_| config.hold_by == HoldBy::Key)?;
        let (reason, left) = breaker.key_hold(self.guarded(), key)?;
        Some(GateError::held(format!("key {key:?} is held: {reason}"), left))
    }

    fn held(&self, reason: &str, left: Duration) -> GateError {
        GateError::held(format!("pool {} is held: {reason}", self.pool_name()), left)
    }

    /// `probe` is a worker of the [guarded](Self::guarded) pool.
    async fn wait(
        &self,
        labels: KeyAndClass<'_>,
        probe: Option<Permit>,
        alarm: &mut Alarm,
        hung_up: impl Future<Output = ()>,
    ) -> Result<Option<Slot<'_>>, GateError> {
        let is_probe = &AtomicBool::new(probe.is_some());
        let acceptance = Acceptance { admission: self, is_open: AtomicBool::new(false) };
        let accept = || acceptance.open();
        let acquire = async {
            match (&self.sharing, probe) {
                (Some(sharing), probe) => {
                    let both = sharing.acquire(labels, probe, is_probe, accept);
                    let (turn, permit) = Box::pin(both).await?;
                    Ok((Some(turn), permit))
                }
                (None, Some(probe)) => Ok((None, probe)),
                (None, None) => {
                    Ok((None, labels.on(&self.member.pool).acquire_noting(accept).await?))
                }
            }
        };
        let mut hung_up = pin!(hung_up);
        let (mut since, mut _counted) = (None, None);
        let given_up = async {
            _counted = Some(self.state().waiting.token());
            let since = *since.insert(Instant::now());
            tokio::select! {
                biased;
                () = &mut hung_up => Unserved::HungUp,
                unserved = self.lose_patience(labels.key, is_probe, since, alarm) => unserved,
            }
        };
        let acquired = tokio::select! {
            biased;
            acquired = acquire => acquired.map_err(Unserved::Refused),
            unserved = given_up => Err(unserved),
        };
        let error = match acquired {
            Ok((turn, worker)) => {
                accept();
                // A hold that began during the wait keeps its one worker for a probe.
                let must_look = since.is_some() && !is_probe.load(Relaxed);
                let hold = must_look.then(|| self.hold(&self.member.settings.config, None));
                let Some(refusal) = hold.flatten() else {
                    acceptance.close();
                    // The worker may have come just as the client left.
                    let slot = Slot::new(self.state(), (turn, worker), since);
                    let is_there = since.is_none() || hung_up.now_or_never().is_none();
                    return Ok(is_there.then_some(slot));
                };
                drop((turn, worker.set_aside()));
                Unserved::Held(refusal)
            }
            Err(error) => error,
        };
        if matches!(error, Unserved::Refused(Error::Dropped | Error::Expired)) {
            accept();
        }
        self.turn_away(error, acceptance.close()).map_or(Ok(None), Err)
    }

    /// Ends once the pool is held, or the wait has been too long. The pool's own `queue_timeout`
    /// comes first, if it has one.
    async fn lose_patience(
        &self,
        key: Option<&str>,
        is_probe: &AtomicBool,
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
            let hold = || self.hold(&config, key).filter(|_| !is_probe.load(Relaxed));
            if let Some(refusal) = self.standstill(&config).or_else(hold) {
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
            } else if self.sharing.is_some() && config.queue_timeout <= Some(now - since) {
                // Such a request may wait in several places, and no pool sees all of that time.
                return Unserved::Refused(Error::Expired);
            }
        }
    }

    /// Takes in whether the client is there for its reply, which is asked only after a real wait.
    pub fn note_client(&self, waited: Duration, has_left: impl FnOnce() -> bool) {
        if waited < patience::SHORTEST || self.member.settings.config.queue_timeout.is_some() {
            return;
        }
        let cut = self.patience.lock().replied(waited, has_left(), Instant::now());
        let pool = self.pool_name();
        if let Some(limit) = cut.filter(|_| flood::admits(pool, "shortened waits")) {
            tracing::warn!(
                pool,
                "{pool}: clients hang up before their replies, so while the overload lasts a \
                 request waits no more than {limit:.0?}"
            );
        }
    }

    /// Counts a request that got no worker, and gives the answer to it.
    fn turn_away(&self, why: Unserved, is_accepted: bool) -> Option<GateError> {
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
            Error::Closed | Error::Cancelled if is_accepted => {
                (Cause::Stopping, |totals| &mut totals.cancelled)
            }
            _ if is_accepted => (Cause::Full, |totals| &mut totals.dropped),
            Error::Closed => (Cause::Stopping, |totals| &mut totals.rejected.closed),
            Error::UnknownClass(_) => (Cause::BadRequest, |all| &mut all.rejected.unknown_class),
            Error::SubmitTimeout => (Cause::Full, |totals| &mut totals.rejected.submit_timeout),
            _ => (Cause::Full, |totals| &mut totals.rejected.full),
        };
        self.count(counter);
        let name = self.pool_name();
        Some(GateError::new(
            cause,
            match error {
                Error::Expired => format!("{name}: the request got no worker in time"),
                _ => format!("{name}: {error}"),
            },
        ))
    }
}

/// Counts a waiting request as accepted, and as cancelled if its wait is dropped, as it is when the
/// client's token is revoked.
struct Acceptance<'a> {
    admission: &'a Admission,
    is_open: AtomicBool,
}

impl Acceptance<'_> {
    fn open(&self) {
        if !self.is_open.swap(true, Relaxed) {
            self.admission.count(|totals| &mut totals.accepted);
        }
    }

    /// Leaves it to the caller to count the request's end, and says whether it was accepted.
    fn close(&self) -> bool {
        self.is_open.swap(false, Relaxed)
    }
}

impl Drop for Acceptance<'_> {
    fn drop(&mut self) {
        if self.close() {
            self.admission.count(|totals| &mut totals.cancelled);
        }
    }
}

fn stopping() -> GateError {
    GateError::new(Cause::Stopping, "the daemon is stopping")
}

/// Why a wait ended with no worker.
enum Unserved {
    HungUp,
    Held(GateError),
    Refused(Error),
}
