//! The `process` handler: long-lived workers that take one JSON line for each task.

mod call;
mod handle;
mod lines;
mod manager;
mod output;
mod receive;
mod report;
mod send;
mod spec;
mod supervisor;
mod table;
mod worker;

pub use handle::Processes;
pub use report::WorkerReport;
