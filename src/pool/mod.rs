//! [`Pool`]: the scheduler, driven on tokio.
//!
//! From the bottom up: `cell` and `work` hold a task's code and result; `state` is the scheduler
//! and all else under the pool's lock, and `dispatcher` takes turns of that lock; `worker` runs
//! submitted tasks and `submitter` stands for those that their caller keeps; the rest is the API.
//!
//! Copying small structs through the stack is dear, since a load stalls behind
//! narrower stores to the same bytes. Hence `inline(always)` and results written in place, on the
//! path of a plain task.

mod batch;
mod blocking;
mod builder;
mod callbacks;
mod cell;
#[cfg(not(all(test, feature = "model")))]
mod clock;
mod context;
mod dispatcher;
mod effects;
mod ending;
mod error;
mod feedback;
mod generation;
mod group;
mod handle;
mod inbox;
mod job;
mod keys;
mod limiter;
mod map;
#[cfg(all(test, feature = "model"))]
mod model;
mod options;
mod panic;
mod permit;
mod reservation;
mod retrying;
mod run;
mod runtime;
mod shutdown;
#[cfg(feature = "tower")]
mod standby;
mod standbys;
mod state;
mod stuck;
mod submit;
mod submitter;
mod submitting;
mod task;
mod timer;
mod watch;
mod work;
mod worker;
mod workers;

pub use builder::Builder;
pub use error::{BuildError, Error, Refused};
pub use generation::Swap;
pub use group::Group;
pub use handle::{Pool, State};
pub use job::{Attempt, Job, Stop, Verdict};
pub use limiter::Limiter;
pub use map::Map;
#[cfg(feature = "tower")]
pub use options::OwnedOptions;
pub use options::TaskBuilder;
pub use permit::Permit;
pub use reservation::Reservation;
pub use shutdown::ShutdownReport;
#[cfg(feature = "tower")]
pub use standby::Standby;
pub use task::Task;
