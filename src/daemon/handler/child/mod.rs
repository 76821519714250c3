//! Child processes: how they start, what they inherit, and how they end.

mod arguments;
mod context;
mod group;
mod inherited;
mod launcher;
mod leftovers;
pub mod memory;
mod reaper;
mod slots;
mod spawn;

pub use arguments::arguments;
pub use context::Context;
pub use group::{Group, LINGER, describe};
pub use launcher::{Launch, Launcher, Started};
pub use slots::Slot;
