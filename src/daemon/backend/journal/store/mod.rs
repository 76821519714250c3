//! The journal's tables in SQLite, with a file for each.

mod columns;
mod deliveries;
mod finished;
mod keys;
mod live;
mod migrate;
mod open;
mod retention;
mod tables;

pub use columns::ENDINGS;
pub use deliveries::PendingDelivery;
pub use keys::Known;
pub use live::{LiveRow, Unfinished};
pub use open::{Opened, open};
pub use retention::Retention;
pub use rusqlite::Result;
pub use tables::{Seq, Store};
