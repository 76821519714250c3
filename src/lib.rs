//! A worker pool whose limits change while the work runs.
//!
//! ```
//! use hotpool::{Config, Pool};
//!
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let pool = Pool::new(Config::new(8).queue(256))?;
//! let task = pool.submit(async { 6 * 7 }).await?;
//! pool.reconfigure(Config::new(16))?;
//! assert_eq!(task.await?, 42);
//! pool.shutdown().await;
//! # Ok(()) }
//! ```
//!
//! Start at [`Pool`] and [`Config`]. With the `reload` feature, `Pools::watch` takes the settings
//! from a `pool.toml` and follows its edits. Across every change of settings:
//!
//! 1. A submit is accepted or visibly refused, and an accepted task ends in exactly one outcome.
//! 2. No task starts while `workers` or more are running, except under [`WhenFull::CallerRuns`].
//! 3. No worker idles while a task could start.
//! 4. Waiting tasks keep their order, and nothing is evicted, interrupted or reset.

#![deny(unsafe_code)]
#![warn(missing_docs)]

#[cfg(feature = "reload")]
pub mod config;
/// The part of it that reading a [`Config`] needs.
#[cfg(all(feature = "serde", not(feature = "reload")))]
#[allow(dead_code)]
mod config {
    mod change;
    mod de;
    mod deserialize;
    mod error;
    mod hints;
    mod scheduling;
    mod values;
}
#[cfg(feature = "daemon")]
mod daemon;
#[cfg(feature = "metrics")]
pub mod metrics;
mod pool;
#[cfg(feature = "reload")]
pub mod reload;
mod sched;
#[cfg(feature = "tower")]
pub mod tower;

/// The whole of the `hotpool` binary, which is not part of the library's API.
#[cfg(feature = "daemon")]
#[doc(hidden)]
pub use daemon::cli::main as run_binary;
pub use pool::{
    Attempt, BuildError, Builder, Error, Group, Job, Limiter, Map, Permit, Pool, Refused,
    Reservation, ShutdownReport, State, Stop, Swap, Task, TaskBuilder, Verdict,
};
#[cfg(feature = "reload")]
pub use reload::Pools;
pub use sched::{
    AdaptiveStats, Backoff, ClassStats, Comparison, Config, DEFAULT_CLASS, Draining, Feedback,
    Histogram, InvalidConfig, KeyLimit, KeyLimits, KeyReport, KeyStats, LimitReason, Rate,
    Rejected, Schedule, Stats, Ticket, Totals, WhenFull,
};

#[cfg(all(doctest, feature = "reload"))]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/library.md")]
struct Manual;
