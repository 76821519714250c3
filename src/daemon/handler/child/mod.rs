//! Child processes: how they start, what they inherit, and how they end.

mod context;
mod group;
mod inherited;
mod launcher;
mod leftovers;
mod reaper;
mod spawn;

pub use context::Context;
pub use group::{Group, LINGER, describe};
pub use launcher::{Launch, Launcher, Started};
