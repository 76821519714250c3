//! Divides `total_workers` and `total_rate` among a pool's machines. There is no I/O here and no
//! clock: each part is told the time, by a clock of its own machine that never jumps.
//!
//! Each machine's [`Member`] reports what it holds and wants. One machine's [`Coordinator`] enters
//! the reports in the [`Table`], stores that by compare-and-set, and only then answers with shares.
//!
//! 1. The table books for each machine at least what it may be using. A booking falls only when the
//!    machine reports that it holds less, and only an answer to its latest report raises its share.
//! 2. A share is never more than the total less what is booked for the others.
//! 3. A machine counts its lease from before it sent a report, and the table from after that came,
//!    so the machine stops starting first.
//! 4. A total rises only by a save: somebody changed its key, on a machine that was sharing the pool.
//!
//! None of this needs there to be just one coordinator, since only one can store the next table.

mod coordinator;
mod demand;
mod divide;
mod member;
mod messages;
#[cfg(test)]
mod simulation;
mod table;
mod total;

pub use self::coordinator::{Coordinator, Step, look_period};
pub use self::demand::Usage;
pub use self::member::{Member, Recollection, TICK};
pub use self::messages::{
    Amount, Answer, BOTH, File, PER_SECOND, RATE, Report, Retention, Source, Total, UNLIMITED,
    WORKERS,
};
pub use self::table::Table;
