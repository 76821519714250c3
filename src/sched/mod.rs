//! Decides who is admitted and who runs next. No I/O, no clock, no user code.
//!
//! [`Sched`] outlives the pool's generations: a swap hands it new settings and moves no task.
//! After each call:
//!
//! 1. Each accepted task is scheduled, queued or running, or has ended exactly once.
//! 2. No task has started while `running` was at the limit, except under `caller-runs`, or after
//!    its turn in another pool (`passing.rs`). The latter is an exception to 5 too.
//! 3. No worker is free while a task could start, and no submitter is blocked while there is room.
//! 4. Tasks of one class, and while keys take turns of one key, start in the order in which they
//!    were accepted.
//! 5. No task has started while its key was held, at its `per_key` or over its `rate_per_key`.
//! 6. Where the settings keep keys apart, a free place in the queue has gone to the key with the
//!    fewest, an eviction has come from the key with the most, and no key has got a place under
//!    `max_waiters` or `max_scheduled` while it had as many as were free. Under `reject`, the same
//!    goes for the last tenth of the queue, under `queue_per_key`, `rate_per_key` or holds by key.
//!
//! Its user tells it the time with [`Sched::set_time`], and learns of every phase that changed from
//! [`Sched::next_change`].

mod adaptive;
mod admit;
mod backlog;
mod cohort;
mod control;
mod deadlines;
mod entry;
mod histogram;
mod keys;
mod lease;
#[cfg(feature = "daemon")]
mod leasing;
mod limits;
mod line;
mod list;
mod nested;
pub mod order;
#[cfg(feature = "daemon")]
mod passing;
mod plain;
pub mod rate;
mod report;
mod room;
mod running;
mod settings;
#[cfg(test)]
mod simulation;
mod state;
mod stats;
mod time;
mod tuning;
mod turns;
mod waits;

#[cfg(feature = "daemon")]
pub use adaptive::UsualTimes;
pub use adaptive::{AdaptiveStats, Comparison, Feedback, LimitReason};
pub use admit::{Patience, Request};
pub use entry::{End, KeyLimit, Phase, Ticket};
pub use histogram::Histogram;
#[cfg(feature = "daemon")]
pub use leasing::{Allowed, Headroom};
#[cfg(feature = "daemon")]
pub use limits::DOWNSTREAM_OWNER;
pub use limits::OwnerId;
#[cfg(feature = "daemon")]
pub use passing::Pass;
pub use running::Terms;
#[cfg(feature = "serde")]
pub use settings::HoldBy;
pub use settings::{
    Backoff, Config, DEFAULT_CLASS, InvalidConfig, KeyLimits, Rate, Schedule, WhenFull,
};
pub use state::Sched;
pub use stats::{ClassStats, Draining, KeyReport, KeyStats, Rejected, Stats, Totals};
pub use time::Time;
#[cfg(feature = "daemon")]
pub use tuning::ADAPTIVE_OWNER;
pub use waits::Until;
