//! What a task is, and how it moves from state to state. Nothing here does I/O or knows of HTTP,
//! and every transition is told the time.

mod delivery;
mod error;
mod id;
mod idempotency;
mod input;
mod lifecycle;
mod model;
mod options;
mod scope;
mod term;
mod time;
mod tracestate;

pub use delivery::next_delivery;
pub use error::{Result, TaskError};
pub use id::TaskId;
pub use idempotency::Idempotency;
pub use input::{INPUT_BYTES, input_of};
pub use lifecycle::{AttemptReport, Start};
pub use model::{Ending, OutputEnd, STDERR_CUT, StateName, Task, TaskState};
pub use options::{MAX_LABELS, MAX_NAME, Options, check_size};
pub use scope::Scope;
pub use term::Term;
pub use time::{Timestamp, Wait};
pub use tracestate::fit_tracestate;
