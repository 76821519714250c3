//! Decides who is admitted and who runs next. No I/O, no clock, no user code.
//!
//! [`Sched`] outlives the pool's generations: a swap hands it new settings and moves no task.
//! After each call:
//!
//! 1. Each accepted task is scheduled, queued or running, or has ended exactly once.
//! 2. No task has started while `running` was at the limit, except under `caller-runs`.
//! 3. No worker is free while a task could start, and no submitter is blocked while there is room.
//! 4. Tasks of one class, and under `per_key` of one key, start in their order of arrival.
//!
//! Its user tells it the time with [`Sched::set_time`], and learns of every phase that changed from
//! [`Sched::next_change`].

mod admit;
mod backlog;
mod cohort;
mod control;
mod deadlines;
mod entry;
mod histogram;
mod limits;
mod list;
mod nested;
pub mod order;
pub mod rate;
mod report;
mod running;
mod settings;
#[cfg(test)]
mod simulation;
mod state;
mod stats;
mod time;
mod waits;

pub use admit::{Patience, Request};
pub use entry::{End, Phase, Ticket};
pub use histogram::Histogram;
pub use limits::OwnerId;
pub use settings::{Backoff, Config, DEFAULT_CLASS, InvalidConfig, Rate, Schedule, WhenFull};
pub use state::Sched;
pub use stats::{ClassStats, Draining, Rejected, Stats, Totals};
pub use time::Time;
pub use waits::Until;
