//! Where tasks are stored, and handed out from. The engine and the task's lifecycle decide.

mod batch_order;
mod filter;
mod format_1;
mod interface;
pub mod journal;
mod keys_in_use;
pub mod nats;
mod position;
mod runner;

pub use batch_order::BatchOrder;
pub use filter::{Count, Filter, States};
pub use interface::{
    Accepted, Backend, Deadline, Detail, End, Found, GivenUp, NewTask, Page, READ_BYTES, Reply,
    Retried, Round, SharedBacklog, Submission, TotalChange, TotalKey, Undelivered, Want,
};
pub use runner::{Delivered, Delivery, Handout, Runner, Shutdown};
