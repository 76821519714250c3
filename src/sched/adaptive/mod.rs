//! A limit that finds its own best value. No I/O, no clock.
//!
//! The limit doubles until run time rises. From then on the pool now and then runs a little under
//! and a little over it, and moves towards the point where more tasks at once would only queue. A
//! jump in run time cuts it at once, and a burst of failures takes a worker for each. Either is
//! undone if fewer tasks at once fare no better.
//!
//! `controller` is that state machine, on `measure`, `window`, `step`, `gauge`, `trials`, `failures`,
//! `bursts`, `crowd` and `overdue`. `blame` decides which calls it hears of, and `tuner` holds both for
//! a scheduler. `usual` lends its comparison of run times to the daemon's advice.

mod blame;
mod bursts;
mod controller;
mod crowd;
mod failures;
mod gauge;
mod measure;
mod overdue;
mod reason;
#[cfg(test)]
mod simulation;
mod step;
mod trials;
mod tuner;
#[cfg(feature = "daemon")]
mod usual;
mod window;

pub use blame::Feedback;
pub use reason::{Comparison, LimitReason};
pub use tuner::{AdaptiveStats, Ended, Tuner};
#[cfg(feature = "daemon")]
pub use usual::UsualTimes;
