//! Panics in user code, which harm nothing but the task that they belong to.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use super::error::Error;
use crate::sched::End;

/// Runs user code, such as a destructor or a waker, whose panic has no task to belong to. The panic
/// hook has reported it.
#[inline]
pub fn contain<R>(code: impl FnOnce() -> R) -> Option<R> {
    catch_unwind(AssertUnwindSafe(code)).map_err(discard).ok()
}

/// Runs a task's own code.
#[inline]
pub fn catch<R>(code: impl FnOnce() -> R) -> Result<R, Failure> {
    catch_unwind(AssertUnwindSafe(code)).map_err(Failure::from_panic)
}

/// A payload's destructor is user code too. If that panics, the second payload is leaked.
#[cold]
fn discard(payload: Box<dyn Any + Send>) {
    if let Err(second) = catch_unwind(AssertUnwindSafe(|| drop(payload))) {
        std::mem::forget(second);
    }
}

struct Payload(Option<Box<dyn Any + Send>>);

impl Drop for Payload {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(discard);
    }
}

/// Why a task gave no value, with its panic if that was why. It is boxed to keep results small.
pub struct Failure(Box<(Error, Payload)>);

impl Failure {
    #[cold]
    fn from_panic(payload: Box<dyn Any + Send>) -> Self {
        let message = payload.downcast_ref::<String>().map(String::as_str);
        let message = message.or(payload.downcast_ref().copied()).unwrap_or("no message");
        Self(Box::new((Error::Panicked(message.into()), Payload(Some(payload)))))
    }

    pub fn error(&self) -> &Error {
        &self.0.0
    }

    /// With `resume_panic`, a panic goes on unwinding here, with its own payload.
    pub fn into_error(self, resume_panic: bool) -> Error {
        let (error, mut payload) = *self.0;
        match payload.0.take_if(|_| resume_panic) {
            Some(payload) => resume_unwind(payload),
            None => error,
        }
    }
}

impl From<Error> for Failure {
    #[cold]
    fn from(error: Error) -> Self {
        Self(Box::new((error, Payload(None))))
    }
}

/// How a started task's outcome is counted.
#[inline]
pub fn end_of<T>(outcome: &Result<T, Failure>) -> End {
    match outcome {
        Ok(_) => End::Succeeded,
        Err(failure) if *failure.error() == Error::Cancelled => End::Cancelled,
        Err(_) => End::Failed,
    }
}
