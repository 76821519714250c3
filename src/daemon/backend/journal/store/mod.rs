//! The journal's tables in SQLite, with a file for each.

mod bodies;
mod clock;
mod columns;
mod deliveries;
mod finished;
mod keys;
mod live;
mod migrate;
mod retention;
mod rows;
mod salvage;
mod tables;
mod terms;
mod times;
mod turns;

pub use bodies::Body;
pub use deliveries::PendingDelivery;
pub use finished::FinishedRow;
pub use keys::Known;
pub use live::{LiveRow, Unfinished, backlog_bytes};
pub use migrate::from_format_1;
pub use retention::{Portion, Retention};
pub use rows::{Stored, corruption, is_corruption, report_damage};
pub use rusqlite::Result;
pub use salvage::{Losses, salvage};
pub use tables::{PAGE, Seq, Store};
pub use turns::{Order, Run};
