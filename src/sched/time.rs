//! Time as the scheduler is told it, and how seldom it can get away with asking.

use std::ops::{Add, Sub};
use std::time::Duration;

/// Nanoseconds on a monotonic clock. Signed, because a restored task arrived before the pool began.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Default)]
pub struct Time(pub i64);

#[inline]
fn nanos(duration: Duration) -> i64 {
    duration.as_nanos().try_into().unwrap_or(i64::MAX)
}

impl Time {
    #[inline]
    pub fn nanos_since(self, earlier: Time) -> u64 {
        self.0.saturating_sub(earlier.0).max(0) as u64
    }

    pub fn since(self, earlier: Time) -> Duration {
        Duration::from_nanos(self.nanos_since(earlier))
    }
}

impl Add<Duration> for Time {
    type Output = Time;

    #[inline]
    fn add(self, duration: Duration) -> Time {
        Time(self.0.saturating_add(nanos(duration)))
    }
}

impl Sub<Duration> for Time {
    type Output = Time;

    fn sub(self, duration: Duration) -> Time {
        Time(self.0.saturating_sub(nanos(duration)))
    }
}

/// Tells the time when asked, and the same time throughout one call to the scheduler. Reading a
/// real clock costs as much as the rest of a short task, so the scheduler asks only when it must.
pub trait Clock {
    fn now(&mut self) -> Time;
}

impl Clock for Time {
    fn now(&mut self) -> Time {
        *self
    }
}

/// Once tasks arrive faster than a clock is worth reading, one in so many is timed.
pub const STRIDE: u8 = 32;
/// Arrivals that must come in a row at that pace before sampling starts.
const RUN_UP: u32 = 1024;
/// That pace: nanoseconds for each arrival.
const PACE: u64 = 2_000;

/// Picks the tasks whose wait and run times are measured.
#[derive(Default)]
pub struct Sampler {
    /// The latest time that was read for an arrival.
    pub last: Time,
    sampling: bool,
    skip: u8,
    run: u32,
    run_began: Time,
    /// Lets a test see the pool as it is at that pace, whatever the clock says.
    #[cfg(test)]
    pub pinned: bool,
}

#[derive(Clone, Copy)]
pub struct Arrival {
    pub at: Time,
    /// How many tasks this one's times stand for. With 0, `at` may be only an estimate.
    pub sample: u8,
}

impl Arrival {
    pub fn is_estimate(self, estimate: Time) -> bool {
        self.sample == 0 && self.at == estimate
    }
}

pub enum Stamp {
    /// Not timed; it arrived at `Sampler::last` or a little later.
    Skipped,
    /// Timed, and stands for so many tasks.
    Timed(u8),
    /// Timed, after a lull that the latest skipped tasks may have arrived anywhere in.
    AfterLull { began: Time },
}

impl Sampler {
    #[inline]
    pub fn is_sampling(&self) -> bool {
        #[cfg(test)]
        if self.pinned {
            return true;
        }
        self.sampling
    }

    #[inline]
    pub fn stamp(&mut self, clock: &mut impl Clock) -> Stamp {
        if self.skip > 0 {
            self.skip -= 1;
            return Stamp::Skipped;
        }
        self.read(clock.now())
    }

    fn read(&mut self, now: Time) -> Stamp {
        let previous = std::mem::replace(&mut self.last, now);
        if self.sampling {
            // Generous, so that a thread which lost its core for a moment goes on sampling.
            if now.nanos_since(previous) < u64::from(RUN_UP) * PACE {
                self.skip = STRIDE - 1;
                self.count(now, STRIDE.into());
                return Stamp::Timed(STRIDE);
            }
            self.stop();
            return Stamp::AfterLull { began: previous };
        }
        self.count(now, 1);
        Stamp::Timed(1)
    }

    fn count(&mut self, now: Time, arrivals: u32) {
        self.run += arrivals;
        if self.run >= RUN_UP {
            self.sampling = now.nanos_since(self.run_began) < u64::from(RUN_UP) * PACE;
            self.skip = if self.sampling { STRIDE - 1 } else { 0 };
            (self.run, self.run_began) = (0, now);
        }
    }

    /// Times every arrival again, until they come fast enough once more.
    pub fn stop(&mut self) {
        (self.sampling, self.skip, self.run, self.run_began) = (false, 0, 0, self.last);
    }
}
