//! Why a request about tasks was refused.

pub type Result<T, E = TaskError> = std::result::Result<T, E>;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum TaskError {
    #[error("there is no pool {0:?}")]
    UnknownPool(String),
    #[error("pool {0} was removed from the file")]
    RemovedPool(String),
    #[error("there is no task {0:?}, or it is no longer retained")]
    UnknownTask(String),
    /// The task's state does not allow the request.
    #[error("{0}")]
    WrongState(String),
    #[error("{0}")]
    TooLarge(String),
    /// An unknown class or callback, or a payload that the handler cannot take.
    #[error("{0}")]
    Invalid(String),
    #[error("this idempotency key came before with another payload")]
    IdempotencyMismatch,
    #[error("after is not the next of an earlier page")]
    BadCursor,
    /// There is no room for it now.
    #[error("{0}")]
    Full(String),
    /// Its key has no room for it now, though other keys may have.
    #[error("{0}")]
    KeyFull(String),
    #[error("the daemon is stopping")]
    Stopping,
    /// The backend cannot be reached or written.
    #[error("{0}")]
    Unavailable(String),
    /// The backend holds something that cannot be understood.
    #[error("{0}")]
    Unreadable(String),
}

impl TaskError {
    /// Whether the same request may succeed a little later.
    pub fn is_transient(&self) -> bool {
        matches!(self, Self::Full(_) | Self::KeyFull(_) | Self::Stopping | Self::Unavailable(_))
    }
}
