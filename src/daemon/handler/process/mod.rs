//! The `process` handler: long-lived workers that take one JSON line for each task.

mod output;
mod protocol;
mod supervisor;
mod worker;

pub use supervisor::Processes;
