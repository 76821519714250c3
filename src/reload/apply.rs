//! What the loop asks of whoever owns the pools.

use std::sync::Arc;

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

    /// A reload begins.
    fn reloading(&mut self) {}

    /// Follows every `reloading`, whether the file was applied or refused.
    fn reloaded(&mut self, _status: &Status) {}
}
