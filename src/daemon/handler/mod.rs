//! Runs one attempt of a task: as a command, in a long-lived process, or as an HTTP call.

mod callback;
mod capture;
mod child;
mod command;
mod dispatch;
mod downstream;
pub mod http;
mod outcome;
mod process;
mod timer;
mod url;

pub use callback::Callback;
pub use child::Context;
pub use dispatch::Handler;
pub use downstream::{Breaker, Downstream, MAX_FREE_GAP, Sent};
pub use outcome::{Outcome, Request};
pub use timer::timed_out_after;
pub use url::Health;
