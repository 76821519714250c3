//! A worker pool whose limits change while the work runs.

#![deny(unsafe_code)]
#![warn(missing_docs)]

#[cfg(feature = "reload")]
pub mod config;
#[cfg(feature = "metrics")]
pub mod metrics;
mod pool;
#[cfg(feature = "reload")]
pub mod reload;
mod sched;
#[cfg(feature = "tower")]
pub mod tower;

pub use pool::{
    Attempt, BuildError, Builder, Error, Job, Map, Pool, Refused, Reservation, ShutdownReport,
    State, Stop, Swap, Task, TaskBuilder, Verdict,
};
#[cfg(feature = "reload")]
pub use reload::Pools;
pub use sched::{
    Backoff, Config, DEFAULT_CLASS, Draining, Histogram, InvalidConfig, Rate, Rejected, Schedule,
    Stats, Ticket, Totals, WhenFull,
};
