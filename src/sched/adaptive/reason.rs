//! Why an adaptive limit is where it is.

use std::fmt;
use std::time::Duration;

/// Why an [adaptive](crate::Config::adaptive) limit last moved. It displays as one sentence.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub enum LimitReason {
    /// It has not moved yet.
    Starting,
    /// It is still the number of tasks that were running when the pool became adaptive.
    Inherited,
    /// It was halved, to see whether a limit that it had not chosen was too high.
    Halved,
    /// It rose, since the workers were busy and more were not known to do harm.
    Busy,
    /// It rose, since more tasks at once were hardly slower.
    Room(Comparison),
    /// It fell, since more tasks at once slowed each other.
    Queueing(Comparison),
    /// It fell, since with more at once some kind of task was slower, or more failed.
    Worse {
        /// The higher number of tasks at once.
        running: usize,
    },
    /// It fell at once, since run time jumped.
    Slowdown {
        /// The typical run time before.
        from: Duration,
        /// The typical run time after, or the age of the running tasks while none has ended.
        to: Duration,
    },
    /// It went back up, since fewer tasks at once were as slow.
    SlowAnyway {
        /// The lower number of tasks at once.
        running: usize,
        /// Their typical run time.
        took: Duration,
    },
    /// It fell, since tasks began to fail or be refused.
    Failures {
        /// The tasks that were running then.
        running: usize,
    },
    /// It went back up, since fewer tasks at once failed as often.
    FailingAnyway,
    /// It went back up, since new tasks are quick while the slow ones run on.
    Overtaken,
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
    /// The reason for a rise. Typical run times are given only where they are what shows room.
    pub(super) fn raised(times: Comparison) -> Self {
        let (crowding, slowing) = times.ratios();
        if crowding > 1.0 && slowing < crowding.sqrt() { Self::Room(times) } else { Self::Busy }
    }

    /// The reason for a fall, likewise.
    pub(super) fn lowered(times: Comparison) -> Self {
        let (crowding, slowing) = times.ratios();
        match crowding > 1.0 && slowing > crowding.powf(0.1) {
            true => Self::Queueing(times),
            false => Self::Worse { running: times.more.0 },
        }
    }

    /// A short name for the kind of reason, such as `queueing`.
    pub fn as_str(&self) -> &'static str {
        match self {
            Self::Starting => "starting",
            Self::Inherited => "inherited",
            Self::Halved => "halved",
            Self::Busy => "busy",
            Self::Room(_) => "room",
            Self::Queueing(_) => "queueing",
            Self::Worse { .. } => "worse",
            Self::Slowdown { .. } => "slowdown",
            Self::SlowAnyway { .. } => "slow-anyway",
            Self::Failures { .. } => "failures",
            Self::FailingAnyway => "failing-anyway",
            Self::Overtaken => "overtaken",
            Self::Stalled => "stalled",
            Self::Edited => "edited",
        }
    }
}

impl fmt::Display for LimitReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Starting => write!(f, "it starts low, and rises while tasks wait and stay quick"),
            Self::Inherited => write!(f, "it starts from the tasks that were running"),
            Self::Halved => write!(f, "halved, to see whether fewer at once are quicker"),
            Self::Busy => write!(f, "raised, to see whether more at once get more done"),
            Self::Room(times) => write!(f, "raised, since there was room: {times}"),
            Self::Queueing(times) => {
                write!(f, "lowered, since more at once were slower: {times}")
            }
            Self::Worse { running } => {
                write!(
                    f,
                    "lowered, since some tasks were slower, or failed, with {running} at once"
                )
            }
            Self::Slowdown { from, to } => {
                write!(f, "cut, since run time jumped from {from:.1?} to {to:.1?}")
            }
            Self::SlowAnyway { running, took } => {
                write!(f, "put back, since tasks still took {took:.1?} with only {running} at once")
            }
            Self::Failures { running } => {
                write!(f, "lowered, since tasks failed or were refused with {running} at once")
            }
            Self::FailingAnyway => write!(f, "put back, since fewer at once failed as often"),
            Self::Overtaken => {
                write!(f, "put back, since new tasks are quick while old ones run on")
            }
            Self::Stalled => write!(f, "raised, since no running task has ended for a long time"),
            Self::Edited => write!(f, "moved by a change of workers or min_workers"),
        }
    }
}

impl Comparison {
    /// How many times as many ran at once, and how many times as long they took.
    fn ratios(&self) -> (f64, f64) {
        (self.more.0 as f64 / self.fewer.0 as f64, self.more.1.div_duration_f64(self.fewer.1))
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { fewer: (fewer, quick), more: (more, slow) } = self;
        write!(f, "tasks took {quick:.1?} with {fewer} at once and {slow:.1?} with {more}")
    }
}
