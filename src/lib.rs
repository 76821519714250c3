//! A worker pool whose limits change while the work runs.

mod sched;

pub use sched::{Backoff, Config, DEFAULT_CLASS, InvalidConfig, Rate, Schedule, WhenFull};
