//! One loop that serves the file watcher, SIGHUP and explicit reloads.
//!
//! [`Pools::watch`] is all that most programs need. One whose pools own resources reads the file
//! with [`Loaded::read`], keeps its pools in a [`PoolSet`], and gives a [`Reloader`] an [`Apply`]
//! that prepares what [`PoolSet::plan`] lists and then calls [`PoolSet::commit`].

mod apply;
mod driver;
mod lease;
mod loaded;
mod pending;
mod pools;
mod reloader;
mod report;
mod saves;
mod set;
mod source;
mod state;
#[cfg(test)]
mod tests;
mod watch;

pub use apply::{Apply, Refusal};
pub use loaded::{Loaded, hash, read_whole};
pub use pools::{Pools, UnknownPool};
pub use reloader::Reloader;
pub use report::{Action, Pending, PoolChange, Record, Report, Status, Trigger};
#[cfg(feature = "daemon")]
pub(crate) use report::{LEFT_NO_WORKER, after_refusal};
pub use set::{Member, PoolSet};
