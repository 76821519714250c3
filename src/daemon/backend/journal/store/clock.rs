//! The clock by which finished tasks and keys grow old.
//!
//! It runs with the monotonic clock, and takes the time while the daemon was down from the wall
//! clock. A wall clock that has leapt may be wrong, and deleting cannot be undone, so a long leap
//! counts only once it has lasted.

use std::time::Duration;

use crate::daemon::task::Timestamp;

/// The longest leap that is believed at once, in milliseconds.
const SHORT_LEAP: i64 = 3_600_000;
/// How long the daemon must run before it believes a longer one.
const PROBATION: i64 = 24 * SHORT_LEAP;

/// All in milliseconds.
#[derive(Clone, Copy)]
pub struct Clock {
    /// The journal's age. It starts at the wall clock's reading, and never goes back.
    pub age: i64,
    /// What the wall clock is believed to read, less `age`.
    pub wall_offset: i64,
    /// How long the daemon has run under a wall clock that it does not believe.
    pub doubted: i64,
}

impl Clock {
    pub fn new(wall: Timestamp) -> Self {
        Self { age: wall.millis(), wall_offset: 0, doubted: 0 }
    }

    /// Adds time for which the daemon has run, at the end of which the wall clock reads `wall`.
    pub fn advance(&mut self, ran: i64, wall: Timestamp) {
        self.age += ran;
        self.doubted += ran;
        let leap = wall.millis() - self.age - self.wall_offset;
        if leap.abs() <= SHORT_LEAP || self.doubted >= PROBATION {
            // Rounding makes the two clocks differ back and forth, which must not add up.
            if leap.abs() > 100 {
                self.age += leap.max(0);
                self.wall_offset = wall.millis() - self.age;
            }
            self.doubted = 0;
        }
    }

    /// The journal's age that long ago.
    pub fn before(self, span: Duration) -> i64 {
        self.age - span.as_millis() as i64
    }

    /// The wall clock, as far as it is believed.
    pub fn wall(self) -> Timestamp {
        Timestamp::from_millis(self.age + self.wall_offset)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: i64 = 3_600_000;
    const START: i64 = 500_000 * HOUR;

    /// The hours by which the journal ages over steps of (hours run, the wall clock's hour).
    fn aged(steps: &[(i64, i64)]) -> i64 {
        let mut clock = Clock::new(Timestamp::from_millis(START));
        for (ran, wall) in steps {
            clock.advance(ran * HOUR, Timestamp::from_millis(START + wall * HOUR));
        }
        (clock.age - START) / HOUR
    }

    #[test]
    fn a_short_stop_counts_at_once_and_a_long_one_after_a_day() {
        assert_eq!(aged(&[(5, 5), (0, 6)]), 6);
        assert_eq!(aged(&[(0, 1000), (23, 1023)]), 23);
        assert_eq!(aged(&[(0, 1000), (23, 1023), (1, 1024)]), 1024);
    }

    #[test]
    fn a_wrong_clock_that_is_put_right_ages_nothing() {
        assert_eq!(aged(&[(0, 9000), (2, 9002), (0, 2), (48, 50)]), 50);
        assert_eq!(aged(&[(0, -400_000), (2, -399_998), (0, 2), (48, 50)]), 50);
    }
}
