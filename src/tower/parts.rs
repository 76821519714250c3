//! The parts of a layer that its user can replace.

use crate::{Error, TaskBuilder};

/// What a call gives when the pool has refused or ended it.
pub trait OnError<R, E> {
    /// The call's result.
    fn on_error(&self, error: Error) -> Result<R, E>;
}

/// Converts the pool's error into the service's.
#[derive(Debug, Clone, Copy)]
pub struct IntoError;

impl<R, E: From<Error>> OnError<R, E> for IntoError {
    fn on_error(&self, error: Error) -> Result<R, E> {
        Err(error.into())
    }
}

impl<F: Fn(Error) -> R, R, E> OnError<R, E> for F {
    fn on_error(&self, error: Error) -> Result<R, E> {
        Ok(self(error))
    }
}

/// Takes a call's class, key or timeout from its request.
pub trait Classify<Request> {
    /// The task's options.
    fn classify<'a>(&self, request: &'a Request, task: TaskBuilder<'a>) -> TaskBuilder<'a>;
}

/// Treats every call alike.
#[derive(Debug, Clone, Copy)]
pub struct Unclassified;

impl<Request> Classify<Request> for Unclassified {
    fn classify<'a>(&self, _: &'a Request, task: TaskBuilder<'a>) -> TaskBuilder<'a> {
        task
    }
}

impl<F, Request> Classify<Request> for F
where
    F: for<'a> Fn(&'a Request, TaskBuilder<'a>) -> TaskBuilder<'a>,
{
    fn classify<'a>(&self, request: &'a Request, task: TaskBuilder<'a>) -> TaskBuilder<'a> {
        self(request, task)
    }
}
