//! What the rules are told of a call.

use std::time::{Duration, Instant};

/// What one call showed.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Signal {
    /// The downstream dealt with the task, whether or not the task succeeded.
    Answered,
    /// It did not take the task, and may have asked for a pause.
    Refused(Option<Duration>),
    /// It could not be reached.
    Unreachable,
    /// It failed or hung, and may have acted on the task.
    Failed,
    /// The command could not be started.
    Unstartable,
    /// This machine can start nothing for a while.
    Starved(Duration),
}

/// A call that has ended, and the pool at that moment.
#[derive(Debug, Clone, Copy)]
pub struct Call {
    pub task: u64,
    pub began: Instant,
    pub signal: Signal,
    /// Whether the task may be sent again after the downstream may have acted on it.
    pub repeatable: bool,
    pub workers: usize,
    /// The pool finds for itself how many calls the downstream takes, so no ceiling binds it.
    pub adaptive: bool,
    /// The tasks that are running, this one included. An answer needs it only in a hold.
    pub running: usize,
    /// Whether the pool has no other task.
    pub alone: bool,
}
