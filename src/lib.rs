//! A worker pool whose limits change while the work runs.

#[cfg(feature = "reload")]
pub mod config;
#[cfg(feature = "reload")]
pub mod reload;
mod sched;

pub use sched::{Backoff, Config, DEFAULT_CLASS, InvalidConfig, Rate, Schedule, WhenFull};
