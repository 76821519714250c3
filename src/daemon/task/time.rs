//! Moments and waits on the wall clock, which outlive the daemon.

use std::fmt;
use std::ops::{Add, Sub};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// A moment to the millisecond, within the years that RFC 3339 can write, and written that way.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Timestamp(i64);

impl Timestamp {
    pub fn now() -> Self {
        SystemTime::now().into()
    }

    /// From milliseconds since the Unix epoch.
    pub fn from_millis(millis: i64) -> Self {
        const END_OF_9999: i64 = 253_402_300_799_999;
        Self(millis.clamp(0, END_OF_9999))
    }

    pub fn millis(self) -> i64 {
        self.0
    }

    /// Zero if `earlier` is later.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_millis((self.0 - earlier.0).max(0) as u64)
    }
}

impl From<SystemTime> for Timestamp {
    fn from(time: SystemTime) -> Self {
        let millis = time.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis();
        Self::from_millis(millis.try_into().unwrap_or(i64::MAX))
    }
}

/// Rounds up, so that no wait is cut short.
fn whole_millis(duration: Duration) -> i64 {
    duration.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(i64::MAX)
}

impl Add<Duration> for Timestamp {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self::from_millis(self.0.saturating_add(whole_millis(duration)))
    }
}

impl Sub<Duration> for Timestamp {
    type Output = Self;

    fn sub(self, duration: Duration) -> Self {
        Self::from_millis(self.0 - whole_millis(duration))
    }
}

impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_rfc3339_millis(UNIX_EPOCH + self.since(Self(0))).fmt(f)
    }
}

impl Serialize for Timestamp {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Timestamp {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        humantime::parse_rfc3339(&text).map(Self::from).map_err(de::Error::custom)
    }
}

/// A delay or a backoff.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Wait {
    pub since: Timestamp,
    pub due: Timestamp,
}

impl Wait {
    pub fn new(since: Timestamp, delay: Duration) -> Self {
        Self { since, due: since + delay }
    }

    /// What is left of it: never more than the whole, even if the clock has stepped back.
    pub fn left(self, now: Timestamp) -> Duration {
        self.due.since(now.max(self.since))
    }

    /// How long ago it ran out.
    pub fn overdue(self, now: Timestamp) -> Duration {
        now.since(self.due)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_clock_that_steps_back_never_lengthens_a_wait() {
        let (start, seconds) = (Timestamp::from_millis(36_000_000), Duration::from_secs);
        let wait = Wait::new(start, seconds(5));
        assert_eq!(wait.left(start + seconds(2)), seconds(3));
        assert_eq!(wait.left(start - seconds(3600)), seconds(5));
        assert_eq!(wait.overdue(start - seconds(3600)), Duration::ZERO);
        assert_eq!(wait.left(start + seconds(7)), Duration::ZERO);
        assert_eq!(wait.overdue(start + seconds(7)), seconds(2));
    }
}
