//! What a breaker says in the status and in the log.

use std::time::{Duration, Instant};

use super::{Driver, HealthWatch, PERIOD};

/// The shortest time between two warnings about trouble that comes and goes.
const LOG_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Default, Clone, Copy, PartialEq, PartialOrd)]
pub enum Trouble {
    #[default]
    None,
    Limited,
    Held,
}

impl Driver {
    pub(super) fn held(&self, now: Instant) -> Option<String> {
        let Self { cause, bad_calls, .. } = self;
        match &self.health {
            _ if self.policy.is_asked_to_pause(now) => Some(cause.clone()),
            Some(HealthWatch { failure: Some(failure), .. }) => {
                Some(format!("{cause}; waiting for the health check, which gives: {failure}"))
            }
            _ => self
                .policy
                .is_probing()
                .then(|| format!("{cause}; probing after {bad_calls} failures")),
        }
    }

    /// Why the limit is lower. The cause may be long past, and must not read as if it went on.
    pub(super) fn limited(&self, now: Instant) -> String {
        let mut reason = self.cause.clone();
        if let Some(ago) = self.last_bad_call.map(|at| now - at).filter(|ago| *ago >= PERIOD) {
            reason += &format!(", last seen {} s ago", ago.as_secs());
        }
        if let Some(left) = self.policy.rest_left(now).filter(|_| !self.is_adaptive) {
            reason += &format!("; a higher limit is tried in {} s", left.as_secs_f64().ceil());
        }
        reason
    }

    pub(super) fn log(&mut self, pool: &str, now: Instant) {
        let held = self.held(now);
        let trouble = match (&held, self.applied.cap) {
            (Some(_), _) => Trouble::Held,
            (None, Some(_)) => Trouble::Limited,
            (None, None) => Trouble::None,
        };
        // The step from a limit to a hold is news however soon it comes.
        let quiet = self.warned_at.is_none_or(|warned| now - warned > LOG_INTERVAL);
        let is_news = quiet || self.logged == Trouble::Limited && !self.has_logged_hold;
        if trouble == self.logged || trouble > self.logged && !is_news {
            return;
        }
        if trouble > self.logged {
            (self.warned_at, self.has_logged_hold) = (Some(now), trouble == Trouble::Held);
        }
        let (cause, cap) = (&self.cause, self.applied.cap.unwrap_or_default());
        let (who, meanwhile) = match self.is_for_gate {
            true => (format!("{pool}: gate"), "it answers 503"),
            false => (format!("{pool}:"), "the pool keeps any tasks"),
        };
        match (std::mem::replace(&mut self.logged, trouble), trouble) {
            (_, Trouble::Held) => tracing::warn!(
                pool,
                "{who} held: {}; {meanwhile}, and resumes by itself once that is put right",
                held.unwrap_or_default()
            ),
            (Trouble::None, Trouble::Limited) => tracing::warn!(
                pool,
                "{who} limit lowered to {cap}: {cause}; it rises again as calls succeed, so do \
                 not grow"
            ),
            (_, Trouble::Limited) => {
                tracing::info!(pool, "{who} no longer held; the limit rises as calls succeed");
            }
            (Trouble::Held, Trouble::None) => tracing::info!(pool, "{who} no longer held"),
            (_, Trouble::None) => tracing::info!(pool, "{who} recovered; all workers may run"),
        }
    }
}
