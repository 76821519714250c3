//! Where tasks are stored, and handed out from. The engine and the task's lifecycle decide.

mod format_1;
mod interface;
pub mod journal;
pub mod nats;
mod runner;

pub use interface::{
    Accepted, Backend, Detail, Filter, Found, Page, Reply, Retried, SharedBacklog, Submission, Want,
};
pub use runner::{Delivery, Handout, Runner, Shutdown};
