//! The one allocation that a submitted task and its handle share.

use std::task::{Poll, Waker};

use super::panic::Failure;
use super::runtime::Mutex;

/// Holds a task's code, `C`, until a worker takes it, and then its result until the handle does.
pub struct TaskCell<C, T>(Mutex<(Option<C>, Outcome<T>)>);

enum Outcome<T> {
    Awaited(Option<Waker>),
    Ready(Result<T, Failure>),
    Taken,
}

impl<C, T> TaskCell<C, T> {
    #[inline]
    pub fn new(code: C) -> Self {
        Self(Mutex::new((Some(code), Outcome::Awaited(None))))
    }

    #[inline]
    pub fn take_code(&self) -> Option<C> {
        self.0.lock().0.take()
    }

    /// Stores the result and wakes the handle. The first result stands.
    #[inline]
    pub fn fill(&self, result: Result<T, Failure>) {
        let mut contents = self.0.lock();
        let Outcome::Awaited(waker) = &mut contents.1 else { return };
        let waker = waker.take();
        contents.1 = Outcome::Ready(result);
        drop(contents);
        waker.into_iter().for_each(Waker::wake);
    }
}

/// The handle's side of a [`TaskCell`], whatever its code.
pub trait ResultSource<T>: Send + Sync {
    fn is_finished(&self) -> bool;
    fn poll_finished(&self, waker: &Waker) -> Poll<()>;
    /// The result, once. `None` if there is none yet.
    fn take(&self) -> Option<Result<T, Failure>>;
}

impl<C: Send, T: Send> ResultSource<T> for TaskCell<C, T> {
    fn is_finished(&self) -> bool {
        !matches!(self.0.lock().1, Outcome::Awaited(_))
    }

    fn poll_finished(&self, waker: &Waker) -> Poll<()> {
        let mut contents = self.0.lock();
        let Outcome::Awaited(known) = &mut contents.1 else { return Poll::Ready(()) };
        if !known.as_ref().is_some_and(|known| known.will_wake(waker)) {
            let old = known.replace(waker.clone());
            // A waker's destructor may use this very task.
            drop(contents);
            drop(old);
        }
        Poll::Pending
    }

    fn take(&self) -> Option<Result<T, Failure>> {
        let mut contents = self.0.lock();
        if let Outcome::Awaited(_) = contents.1 {
            return None;
        }
        match std::mem::replace(&mut contents.1, Outcome::Taken) {
            Outcome::Ready(result) => Some(result),
            _ => panic!("a Task was polled after it gave its result"),
        }
    }
}
