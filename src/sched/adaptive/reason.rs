//! Why an adaptive limit is where it is.

use std::fmt;
use std::time::Duration;

/// Why an [adaptive](crate::Config::adaptive) limit last moved. It displays as one sentence.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub enum LimitReason {
    /// It has not moved yet.
    Starting,
    /// It rose, since more tasks at once were hardly slower.
    Room(Comparison),
    /// It fell, since more tasks at once only waited for each other, or failed more often.
    Queueing(Comparison),
    /// It fell at once, since run time jumped.
    Slowdown {
        /// The typical run time before.
        from: Duration,
        /// The typical run time after.
        to: Duration,
    },
    /// It went back up, since fewer tasks at once were as slow.
    SlowAnyway(Comparison),
    /// It fell, since tasks began to fail or be refused.
    Failures {
        /// The tasks that were running then.
        running: usize,
    },
    /// It went back up, since fewer tasks at once failed as often.
    FailingAnyway,
    /// It rose, since no running task has ended for a long time.
    Stalled,
    /// `workers` or `min_workers` moved past it.
    Edited,
}

/// The typical run time with fewer and with more tasks at once.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Comparison {
    /// The lower number of tasks at once, and their run time.
    pub fewer: (usize, Duration),
    /// The higher number, and their run time.
    pub more: (usize, Duration),
}

impl LimitReason {
    /// A short name for the kind of reason, such as `queueing`.
    pub fn as_str(&self) -> &'static str {
        match self {
            Self::Starting => "starting",
            Self::Room(_) => "room",
            Self::Queueing(_) => "queueing",
            Self::Slowdown { .. } => "slowdown",
            Self::SlowAnyway(_) => "slow-anyway",
            Self::Failures { .. } => "failures",
            Self::FailingAnyway => "failing-anyway",
            Self::Stalled => "stalled",
            Self::Edited => "edited",
        }
    }
}

impl fmt::Display for LimitReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Starting => write!(f, "it starts low, and rises while tasks wait and stay quick"),
            Self::Room(Comparison { fewer, more }) if fewer.0 == more.0 => {
                write!(f, "raised, since all {} workers were busy", more.0)
            }
            Self::Room(times) => write!(f, "raised, since there was room: {times}"),
            Self::Queueing(times) => {
                write!(f, "lowered, since more at once gained little: {times}")
            }
            Self::Slowdown { from, to } => {
                write!(f, "cut, since run time jumped from {from:.1?} to {to:.1?}")
            }
            Self::SlowAnyway(times) => write!(f, "put back, since fewer were as slow: {times}"),
            Self::Failures { running } => {
                write!(f, "lowered, since tasks failed or were refused with {running} at once")
            }
            Self::FailingAnyway => write!(f, "put back, since fewer at once failed as often"),
            Self::Stalled => write!(f, "raised, since no running task has ended for a long time"),
            Self::Edited => write!(f, "moved by a change of workers or min_workers"),
        }
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { fewer: (fewer, quick), more: (more, slow) } = self;
        write!(f, "tasks took {quick:.1?} with {fewer} at once and {slow:.1?} with {more}")
    }
}
