//! Applies the policy to a pool, and checks its `health` address.

mod messages;

use std::hash::{BuildHasher, RandomState};
use std::mem::take;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::sync::futures::Notified;
use tokio_util::task::AbortOnDropHandle;

use self::messages::Trouble;
use super::call::{Call, Signal};
use super::key_failures::KeyFailures;
use super::key_policy::KeyPolicy;
use super::policy::{Limits, MAX_FREE_GAP, PROBE_PATIENCE, Policy};
use crate::daemon::flood;
use crate::daemon::handler::outcome::Outcome;
use crate::daemon::handler::url::Health;
use crate::sched::{DOWNSTREAM_OWNER, HoldBy};
use crate::{Config, Feedback, Limiter, Pool, Verdict};

/// The time between two ticks of the policy, and two checks of a `health` address that fails.
const PERIOD: Duration = Duration::from_secs(1);

/// A pool's view of its handler's downstream, or of its gate's. It outlives generations.
#[derive(Default)]
pub struct Breaker {
    driver: Arc<Mutex<Driver>>,
    limited: Notify,
}

/// What was sent downstream in one call.
pub struct Sent<'a> {
    /// The same for each attempt of one task.
    pub id: &'a [u8],
    pub key: Option<&'a str>,
    /// Whether it may be sent again after the downstream may have acted on it.
    pub repeatable: bool,
    pub health: Option<&'a Arc<Health>>,
    /// The calls that are under way, where the pool also counts one that has yet to be sent.
    pub under_way: Option<usize>,
}

/// What a breaker knows, for the status.
#[derive(Debug, Clone, Default)]
pub struct Downstream {
    /// Why the pool is held, if it is.
    pub held: Option<String>,
    /// Why its limit is below `workers`, if it is.
    pub limited: Option<String>,
    /// How far along the untried tasks the next should be taken, from 0 to 1.
    pub probe_at: Option<f64>,
    /// The attempts that have timed out since the daemon started.
    pub timeouts: u64,
    /// The cause of the latest attempt that failed.
    pub last_failure: Option<String>,
}

impl Breaker {
    /// The name under which a breaker limits its pool.
    pub const OWNER: &str = DOWNSTREAM_OWNER;

    /// One whose calls are a gate's requests.
    pub fn for_gate() -> Self {
        let driver = Arc::new(Mutex::new(Driver { is_for_gate: true, ..Driver::default() }));
        Self { driver, ..Self::default() }
    }

    /// Gives the verdict on an attempt of a task, and limits or releases the pool to match.
    pub fn settle(&self, pool: &Pool, sent: Sent, outcome: &Outcome, began: Instant) -> Verdict {
        let (signal, verdict) = match *outcome {
            Outcome::Succeeded => (Signal::Answered, Verdict::Succeeded),
            Outcome::Fatal(_) | Outcome::Reported { retry: false, .. } => {
                (Signal::Answered, Verdict::Failed)
            }
            Outcome::Reported { pause: pause @ Some(_), .. } => {
                (Signal::Refused(pause), Verdict::Retry)
            }
            Outcome::Retry(_) | Outcome::Reported { .. } => (Signal::Answered, Verdict::Retry),
            Outcome::Unavailable(_) | Outcome::TimedOut(_) => (Signal::Failed, Verdict::Retry),
            Outcome::Refused(_) => (Signal::Refused(None), Verdict::Retry),
            Outcome::Hold(pause, _) => (Signal::Refused(Some(pause)), Verdict::Retry),
            Outcome::Unreachable(_) => (Signal::Unreachable, Verdict::Retry),
            Outcome::Unstartable(_) => (Signal::Unstartable, Verdict::Retry),
            Outcome::Starved(pause, _) => (Signal::Starved(pause), Verdict::Retry),
            Outcome::Unstarted | Outcome::Retired => return Verdict::Requeue,
            Outcome::Stopped => return Verdict::Retry,
        };
        let (config, mut driver) = (pool.config(), self.driver.lock());
        driver.timeouts += u64::from(matches!(outcome, Outcome::TimedOut(_)));
        // Reading the pool's figures takes its lock, which the usual answer has no need of.
        let (running, waiting) = match signal {
            Signal::Answered if !driver.policy.is_probing() => (0, 0),
            _ => {
                let stats = pool.stats();
                (stats.running.saturating_sub(driver.left_out), stats.queued + stats.scheduled)
            }
        };
        let call = Call {
            task: driver.hasher.hash_one(sent.id),
            began,
            signal,
            repeatable: sent.repeatable,
            workers: config.workers,
            adaptive: config.adaptive,
            running: sent.under_way.map_or(running, |calls| calls.min(running)),
            alone: running <= 1 && waiting == 0 && !driver.backlog_elsewhere,
        };
        let (key, now) = (sent.key.filter(|_| config.hold_by == HoldBy::Key), Instant::now());
        let excused = match Some(began) < driver.reset_at {
            // The handler has been replaced, and the new one answers for itself.
            true => !matches!(signal, Signal::Answered | Signal::Failed),
            false => driver.observe(pool, key, call, outcome, now),
        };
        if let Some(cause) = outcome.cause().filter(|_| !excused) {
            driver.last_failure = Some(cause.to_owned());
        }
        if !driver.policy.is_probing() {
            driver.health = None;
        } else if let Some(health) = sent.health.filter(|_| driver.health.is_none()) {
            driver.health = Some(self.watch(health, None));
        }
        let begins_limit = driver.limiter.is_none() && driver.wanted(now) != Limits::default();
        if begins_limit {
            let ticks = tokio::spawn(tick(Arc::downgrade(&self.driver), pool.name().to_owned()));
            driver.limiter = Some((pool.limiter(Self::OWNER), AbortOnDropHandle::new(ticks)));
        }
        driver.apply(pool.name(), now);
        drop(driver);
        if begins_limit || key.is_some() && signal != Signal::Answered {
            self.limited.notify_waiters();
        }
        if excused { Verdict::Requeue } else { verdict }
    }

    /// Takes in the end of a call that has not been settled `since` this time.
    pub fn ended(&self, since: Instant) {
        let mut driver = self.driver.lock();
        if driver.limiter.is_some() {
            driver.policy.ended(since);
            driver.limit(Instant::now());
        }
    }

    fn watch(&self, health: &Arc<Health>, failure: Option<String>) -> HealthWatch {
        let task = tokio::spawn(await_health(Arc::downgrade(&self.driver), health.clone()));
        HealthWatch { _task: AbortOnDropHandle::new(task), failure }
    }

    /// Ends once it next begins to limit its pool, or may have held a key.
    pub fn new_limit(&self) -> Notified<'_> {
        self.limited.notified()
    }

    /// What an adaptive pool should learn from an attempt. One key's own failures are no overload.
    pub fn feedback(&self, config: &Config, key: Option<&str>, outcome: &Outcome) -> Feedback {
        let is_own = |key| {
            config.hold_by == HoldBy::Key
                && !self.driver.lock().failures.concerns_pool(key, Instant::now())
        };
        match outcome {
            Outcome::Unavailable(_) | Outcome::TimedOut(_) if key.is_some_and(is_own) => {
                Feedback::Unrelated
            }
            _ => outcome.feedback(config, key),
        }
    }

    /// Why the pool is held, if it is, and how long until it may start a call.
    pub fn hold(&self) -> Option<(String, Duration)> {
        let driver = self.driver.lock();
        driver.limiter.as_ref()?;
        let now = Instant::now();
        let left = driver.applied.paused_until.map_or(Duration::ZERO, |until| until - now);
        Some((driver.held(now)?, left))
    }

    /// Whether it has a cap or a hold on its pool.
    pub fn is_limiting(&self) -> bool {
        self.driver.lock().limiter.is_some()
    }

    /// Adds to the pool's running calls that go to another downstream, and so are outside its cap.
    pub fn leave_out(&self, more: isize) {
        let mut driver = self.driver.lock();
        driver.left_out = driver.left_out.saturating_add_signed(more);
        if let Some(((limiter, _), cap)) = driver.limiter.as_ref().zip(driver.applied.cap) {
            limiter.cap(Some(cap + driver.left_out));
        }
    }

    /// Makes a hold's next probe due, whatever calls still run. A pause that the downstream asked
    /// for stays. It does nothing while others wait, since one of those would take the place.
    pub fn probe_now(&self, pool: &Pool) {
        let mut driver = self.driver.lock();
        let stats = pool.stats();
        if stats.queued + stats.blocked == 0 {
            let running = stats.running.saturating_sub(driver.left_out);
            driver.policy.probe_now(running);
            driver.limit(Instant::now());
        }
    }

    /// Whether a probe can end this key's hold: failures hold it, and no pause that was asked for.
    pub fn needs_probe(&self, key: &str) -> bool {
        self.driver.lock().needs_probe(key)
    }

    /// Makes a key's next probe due if the last has ended with no verdict, or was due long ago.
    pub fn replace_lost_probe(&self, pool: &Pool, key: &str) {
        let (driver, stats) = (self.driver.lock(), pool.key_stats(key));
        // Once the probe has started, what is left of the hold is the patience with it.
        let Some(left) = stats.held_for.filter(|left| *left > MAX_FREE_GAP) else { return };
        // Probes that hang must leave most of the workers to other keys.
        let has_room = stats.running < pool.config().workers / 4;
        let is_overdue = left + MAX_FREE_GAP < PROBE_PATIENCE;
        if driver.needs_probe(key) && (stats.running == 0 || is_overdue && has_room) {
            pool.probe_key(key, Duration::ZERO, PROBE_PATIENCE);
        }
    }

    /// Why this key is held, if refusals or failures have held it.
    pub fn key_hold_reason(&self, key: &str) -> Option<String> {
        let driver = self.driver.lock();
        driver.keys.cause(key, Instant::now()).or(driver.failures.cause(key)).map(String::from)
    }

    /// Why this key is held, if it is, and how long until it may start a call.
    pub fn key_hold(&self, pool: &Pool, key: &str) -> Option<(String, Duration)> {
        let reason = self.key_hold_reason(key)?;
        let left = pool.key_stats(key).held_for.filter(|left| !left.is_zero())?;
        // A longer hold that nobody asked for is the patience with a probe, which may end at once.
        let asked = self.driver.lock().keys.hold_left(key, Instant::now());
        Some((reason, if left <= MAX_FREE_GAP { left } else { asked }))
    }

    /// Counts a timeout that says nothing of the downstream.
    pub fn note_timeout(&self, cause: &str) {
        let mut driver = self.driver.lock();
        (driver.timeouts, driver.last_failure) = (driver.timeouts + 1, Some(cause.into()));
    }

    /// Says whether tasks wait in a shared backlog, where the pool cannot see them.
    pub fn set_backlog_elsewhere(&self, waiting: bool) {
        self.driver.lock().backlog_elsewhere = waiting;
    }

    pub fn view(&self) -> Downstream {
        let driver = self.driver.lock();
        Downstream {
            held: driver.held(Instant::now()),
            limited: driver.applied.cap.map(|_| driver.limited(Instant::now())),
            probe_at: driver.applied.probe_at,
            timeouts: driver.timeouts,
            last_failure: driver.last_failure.clone(),
        }
    }

    /// Takes in that the handler was started again with the same settings. The downstream may be as
    /// it was, and a new hold would cost five tasks, so a held pool, or a key that failures hold,
    /// is only probed. All other limits are lifted. `health` is the new handler's.
    pub fn restart(&self, pool: &Pool, health: Option<&Arc<Health>>) {
        let (mut driver, now) = (self.driver.lock(), Instant::now());
        let (refused, failures) = (take(&mut driver.keys), take(&mut driver.failures));
        for key in refused.held_keys(now).filter(|key| failures.cause(key).is_none()) {
            pool.hold_named_key(key, Duration::ZERO);
        }
        failures.held_keys().for_each(|key| pool.probe_key(key, Duration::ZERO, PROBE_PATIENCE));
        if driver.policy.is_probing() {
            // The old check would go on with the certificates that the old handler trusted.
            let watched = driver.health.take().zip(health);
            driver.health = watched.map(|(old, health)| self.watch(health, old.failure));
            let running = pool.stats().running.saturating_sub(driver.left_out);
            driver.policy.restarted(running);
            driver.limit(now);
        } else {
            driver.forget(now);
        }
        driver.failures = failures.only_held();
    }

    /// Forgets what was learnt about a handler that has been replaced, and lifts its limits.
    pub fn reset(&self) {
        let mut driver = self.driver.lock();
        driver.key_holds.take().iter().for_each(Limiter::lift_key_holds);
        driver.forget(Instant::now());
    }
}

#[derive(Default)]
struct Driver {
    is_for_gate: bool,
    /// See [`Breaker::leave_out`].
    left_out: usize,
    policy: Policy,
    keys: KeyPolicy,
    failures: KeyFailures,
    /// Lifts the holds on keys, once there have been any.
    key_holds: Option<Limiter>,
    hasher: RandomState,
    /// With the task that tells the policy the time. Both exist only while there is a limit.
    limiter: Option<(Limiter, AbortOnDropHandle<()>)>,
    applied: Limits,
    /// While it exists, no task probes.
    health: Option<HealthWatch>,
    /// What the last bad call showed, and how many have come since the pool was last at ease.
    cause: String,
    bad_calls: u64,
    last_bad_call: Option<Instant>,
    /// No ceiling binds an adaptive pool, so it never rests.
    is_adaptive: bool,
    timeouts: u64,
    last_failure: Option<String>,
    backlog_elsewhere: bool,
    reset_at: Option<Instant>,
    logged: Trouble,
    warned_at: Option<Instant>,
    /// Whether that warning was of a hold.
    has_logged_hold: bool,
}

struct HealthWatch {
    _task: AbortOnDropHandle<()>,
    failure: Option<String>,
}

impl Driver {
    /// Lifts the pool's cap and hold, and starts afresh. Holds on keys stay.
    fn forget(&mut self, now: Instant) {
        let Self { is_for_gate, left_out, timeouts, logged, .. } = *self;
        let (key_holds, reset_at) = (self.key_holds.take(), Some(now));
        let hasher = self.hasher.clone();
        *self = Self {
            is_for_gate,
            left_out,
            timeouts,
            logged,
            key_holds,
            hasher,
            reset_at,
            ..Self::default()
        };
    }

    /// Takes in a call, and says whether its task is let off. `key` is given if keys are held.
    fn observe(
        &mut self,
        pool: &Pool,
        key: Option<&str>,
        mut call: Call,
        outcome: &Outcome,
        now: Instant,
    ) -> bool {
        // Whatever else has become of a key's probe, other rules take over.
        if let Some(key) = key.filter(|_| call.signal != Signal::Failed)
            && self.failures.passed(key, &call, call.signal == Signal::Answered, now)
        {
            pool.hold_named_key(key, self.keys.hold_left(key, now));
        }
        if call.signal == Signal::Answered {
            self.keys.answered(key, &call, now);
            self.bad_calls *= u64::from(self.policy.is_probing());
            return self.policy.settle(&call, now);
        }
        let asked = if matches!(outcome, Outcome::Hold(..)) { " with Retry-After" } else { "" };
        let cause = format!("{}{asked}", outcome.cause().unwrap_or_default());
        let mut excused_by_key = None;
        if let (Some(key), Signal::Refused(asked)) = (key, call.signal) {
            let ruling = self.keys.refused(key, &call, (asked, cause.clone()), now);
            self.hold_key(pool, key, ruling.hold);
            let name = pool.name();
            if ruling.is_news && flood::admits(name, "held keys") {
                let pause = ruling.hold;
                tracing::warn!(pool = name, "{name}: key {key:?} held for {pause:.1?}: {cause}");
            }
            // A probe that is refused has failed, and the next one must wait for its time.
            if !ruling.is_outage && !self.policy.is_probing() {
                self.policy.ended(call.began);
                return ruling.excused;
            }
            (call.signal, excused_by_key) = (Signal::Refused(None), Some(ruling.excused));
        } else if let (Some(key), Signal::Failed) = (key, call.signal) {
            let excused = self.key_failed(pool, key, &call, &cause, now);
            if !self.failures.concerns_pool(key, now) && !self.policy.is_probing() {
                self.policy.ended(call.began);
                return excused;
            }
            excused_by_key = excused.then_some(true);
        }
        (self.cause, self.last_bad_call, self.is_adaptive) = (cause, Some(now), call.adaptive);
        self.bad_calls += 1;
        let excused = self.policy.settle(&call, now);
        excused_by_key.unwrap_or(excused)
    }

    /// Holds a key whose tasks fail in a row, and says whether this one is let off.
    fn key_failed(
        &mut self,
        pool: &Pool,
        key: &str,
        call: &Call,
        cause: &str,
        now: Instant,
    ) -> bool {
        let (ruling, name) = (self.failures.failed(key, call, cause, now), pool.name());
        if let Some(pause) = ruling.probe_after {
            self.key_holds.get_or_insert_with(|| pool.limiter(Breaker::OWNER));
            pool.probe_key(key, pause.max(self.keys.hold_left(key, now)), PROBE_PATIENCE);
        }
        if ruling.is_news && flood::admits(name, "held keys") {
            tracing::warn!(pool = name, "{name}: key {key:?} held until a probe succeeds: {cause}");
        }
        ruling.excused
    }

    /// Calls that ran together are refused together, and the longest pause that they ask for wins.
    fn hold_key(&mut self, pool: &Pool, key: &str, pause: Duration) {
        self.key_holds.get_or_insert_with(|| pool.limiter(Breaker::OWNER));
        if pool.key_stats(key).held_for < Some(pause) {
            pool.hold_named_key(key, pause);
        }
    }

    fn needs_probe(&self, key: &str) -> bool {
        self.failures.cause(key).is_some() && self.keys.hold_left(key, Instant::now()).is_zero()
    }

    fn wanted(&self, now: Instant) -> Limits {
        let mut limits = self.policy.limits();
        limits.paused_until.take_if(|until| *until <= now);
        Limits { cap: if self.health.is_some() { Some(0) } else { limits.cap }, ..limits }
    }

    fn apply(&mut self, pool: &str, now: Instant) {
        self.limit(now);
        self.limiter.take_if(|_| self.applied == Limits::default());
        self.log(pool, now);
    }

    fn limit(&mut self, now: Instant) {
        let limits = self.wanted(now);
        let Some((limiter, _)) = &self.limiter else { return };
        // Each call may start tasks, so what lowers the limit comes before what may raise it.
        if self.applied.is_probing && !limits.is_probing {
            limiter.set_probing(false);
        }
        if limits.probe_at != self.applied.probe_at {
            limiter.probe_at(limits.probe_at);
        }
        if limits.paused_until != self.applied.paused_until {
            limiter.hold(limits.paused_until.map_or(Duration::ZERO, |until| until - now));
        }
        if limits.cap != self.applied.cap {
            limiter.cap(limits.cap.map(|cap| cap + self.left_out));
        }
        if limits.is_probing && !self.applied.is_probing {
            limiter.set_probing(true);
        }
        self.applied = limits;
    }
}

async fn tick(driver: Weak<Mutex<Driver>>, pool: String) {
    loop {
        tokio::time::sleep(PERIOD).await;
        let Some(driver) = driver.upgrade() else { return };
        let (mut driver, now) = (driver.lock(), Instant::now());
        driver.policy.tick(now);
        driver.apply(&pool, now);
    }
}

/// Keeps tasks from probing until the `health` address answers.
async fn await_health(driver: Weak<Mutex<Driver>>, health: Arc<Health>) {
    loop {
        let checked = health.check().await;
        if let Some(driver) = driver.upgrade() {
            let mut driver = driver.lock();
            let Some(watch) = &mut driver.health else { return };
            let Err(failure) = checked else {
                // An address that passed all along says nothing of the failures, so the probes
                // keep their pace.
                if driver.health.take().is_some_and(|watch| watch.failure.is_some()) {
                    driver.policy.health_returned();
                }
                return driver.limit(Instant::now());
            };
            watch.failure = Some(failure);
        }
        tokio::time::sleep(PERIOD).await;
    }
}

#[cfg(test)]
mod tests;
