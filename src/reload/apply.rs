//! What the loop asks of whoever owns the pools.

use std::sync::Arc;
use std::task::{Poll, Waker};

use super::report::{PoolChange, Status};
use crate::config::Settings;

/// Why an [`Apply`] changed nothing. It must hold no secret.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Refusal {
    /// The pool at fault, whose line the error will give.
    pub pool: Option<String>,
    /// What went wrong.
    pub cause: String,
}

/// Puts settings into effect. Calls never overlap. They come on the loop's own thread, within the
/// context of the runtime that started it.
pub trait Apply: Send + 'static {
    /// Applies all of `new` or none of it. The pools in `restart`, all of which are in `new`, get
    /// a new generation even if their settings are the same. If the loop is stopped, the future is
    /// dropped, so it should not wait once it has begun to commit.
    fn apply(
        &mut self,
        new: &Arc<Settings>,
        restart: &[String],
    ) -> impl Future<Output = Result<Vec<PoolChange>, Refusal>> + Send;

    /// Starts, in the background, whatever slow thing `pool` needs before it can have its settings
    /// in `new`, so that `apply` need not wait and other saves can apply meanwhile. It is asked
    /// again after `waker` is woken and after each save, perhaps with other settings. An error
    /// refuses the save, and must hold no secret.
    fn prepare(
        &mut self,
        _new: &Settings,
        _pool: &str,
        _restart: bool,
        _waker: &Waker,
    ) -> Poll<Result<(), String>> {
        Poll::Ready(Ok(()))
    }

    /// Drops what `prepare` started for this pool, if `apply` has not taken it.
    fn abandon(&mut self, _pool: &str) {}

    /// A reload begins, or goes on after a wait.
    fn reloading(&mut self) {}

    /// Follows every `reloading`, whether the file was applied, was refused or has to wait.
    fn reloaded(&mut self, _status: &Status) {}
}
