//! What a pool does about a downstream in trouble.

mod breaker;
mod call;
mod capacity;
mod excuses;
mod key_failures;
mod key_policy;
mod policy;
#[cfg(test)]
mod simulation;

pub use breaker::{Breaker, Downstream, Sent};
pub use policy::MAX_FREE_GAP;
