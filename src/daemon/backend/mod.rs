//! Where tasks are stored, and handed out from. The engine and the task's lifecycle decide.

mod format_1;
mod interface;
pub mod journal;
mod keys_in_use;
pub mod nats;
mod position;
mod runner;

pub use interface::{
    Accepted, Backend, Deadline, Detail, End, Filter, Found, GivenUp, NewTask, Page, READ_BYTES,
    Reply, Retried, SharedBacklog, Submission, Undelivered, Want,
};
pub use runner::{Delivered, Delivery, Handout, Runner, Shutdown};
