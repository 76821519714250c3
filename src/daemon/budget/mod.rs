//! One budget of memory for the requests and answers of all connections.
//!
//! 1. Bytes that may wait for a client or for room in a pool take memory only if it is free at that
//!    moment, as a [`Charge`]. Otherwise they go to a file, so a stalled client delays nobody.
//! 2. Bytes that wait only for the daemon, to be parsed, stored or encoded, queue for a [`Permit`].
//! 3. Whoever has a permit waits for no client, no pool and no other permit. Every permit therefore
//!    comes back soon, and nothing can deadlock.
//!
//! Beside the budget, each connection has a few buffers of a fixed size: hyper's, and the last
//! [`BLOCK`] of each [`Spool`].

mod memory;
mod payload;
mod spool;

pub use memory::{Budget, Charge, Permit, Priority, SpillError};
pub use payload::{Payload, counted};
pub use spool::{BLOCK, Content, Spool};
