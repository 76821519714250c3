//! The balance of starts under `rate`.

use std::time::Duration;

use super::settings::Config;
use super::time::Time;

/// Timers fire up to about this late. A pool that was waiting for its next start may make up for
/// that much, or it could never reach its rate with a burst of 1.
pub const TIMER_SLACK: Duration = Duration::from_millis(2);

/// Absorbs rounding, so that a start is allowed at the very time that `due` gave.
const ROUNDING: f64 = 1e-9;

pub struct TokenBucket {
    per_second: f64,
    burst: f64,
    balance: f64,
    at: Time,
    /// A task could start but for the balance.
    pub awaited: bool,
    /// How late the next look at an awaited balance may come.
    pub slack: Duration,
}

impl TokenBucket {
    /// The bucket for new settings. It inherits the balance, so a reload grants no extra burst.
    pub fn carry_over(old: Option<TokenBucket>, config: &Config, now: Time) -> Option<TokenBucket> {
        let rate = config.rate?;
        let burst = f64::from(config.burst);
        let (balance, awaited, slack) = old.map_or((burst, false, TIMER_SLACK), |old| {
            (old.balance_at(now), old.awaited, old.slack)
        });
        Some(TokenBucket {
            per_second: rate.starts_per_second(),
            burst,
            balance,
            at: now,
            awaited,
            slack,
        })
    }

    fn balance_at(&self, now: Time) -> f64 {
        let slack = if self.awaited { self.slack.as_secs_f64() * self.per_second } else { 0.0 };
        (self.balance + now.since(self.at).as_secs_f64() * self.per_second).min(self.burst + slack)
    }

    pub fn has_one(&self, now: Time) -> bool {
        self.balance_at(now) >= 1.0 - ROUNDING
    }

    /// The starts that it allows from `now` until `soon` after.
    #[cfg(feature = "daemon")]
    pub fn starts_within(&self, now: Time, soon: Duration) -> usize {
        (self.balance_at(now) + soon.as_secs_f64() * self.per_second) as usize
    }

    /// Spends one start, if there is one to spend.
    pub fn take(&mut self, now: Time) -> bool {
        (self.balance, self.at) = (self.balance_at(now), now);
        let enough = self.balance >= 1.0 - ROUNDING;
        if enough {
            self.balance -= 1.0;
        }
        enough
    }

    /// Adds to the balance or takes from it, whatever it is, and returns the starts that it allows.
    #[cfg(feature = "daemon")]
    pub fn adjust(&mut self, starts: f64) -> usize {
        self.balance += starts;
        self.balance as usize
    }

    /// When the awaited start becomes possible.
    pub fn due(&self) -> Option<Time> {
        let nanos = ((1.0 - self.balance) / self.per_second * 1e9).ceil();
        self.awaited.then(|| self.at + Duration::from_nanos(nanos as u64))
    }
}
