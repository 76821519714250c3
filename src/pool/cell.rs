//! The one allocation that a submitted task and its handle share.

use std::task::{Poll, Waker};

use super::panic::Failure;
use super::runtime::Mutex;

/// Holds a task's code, `C`, until a worker takes it, and then its result until the handle does.
pub struct TaskCell<C, T>(Mutex<(Option<C>, Outcome<T>)>);

enum Outcome<T> {
    Awaited(Option<Waker>),
    Ended(Option<Result<T, Failure>>),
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

    #[inline]
    pub fn into_code(self) -> Option<C> {
        self.0.into_inner().0
    }

    /// Stores the result and wakes the handle. The first result stands.
    #[inline]
    pub fn fill(&self, result: Result<T, Failure>) {
        let mut contents = self.0.lock();
        let Outcome::Awaited(waker) = &mut contents.1 else { return };
        let waker = waker.take();
        contents.1 = Outcome::Ended(Some(result));
        drop(contents);
        waker.into_iter().for_each(Waker::wake);
    }
}

/// The handle's side of a [`TaskCell`], whatever its code.
pub trait ResultSource<T>: Send + Sync {
    fn is_finished(&self) -> bool;
    /// Once there is a result, moves it to `result`, if that is given. It can do so only once.
    fn poll(&self, waker: &Waker, result: Option<&mut Option<Result<T, Failure>>>) -> Poll<()>;
}

impl<C: Send, T: Send> ResultSource<T> for TaskCell<C, T> {
    fn is_finished(&self) -> bool {
        !matches!(self.0.lock().1, Outcome::Awaited(_))
    }

    fn poll(&self, waker: &Waker, result: Option<&mut Option<Result<T, Failure>>>) -> Poll<()> {
        let mut contents = self.0.lock();
        match (&mut contents.1, result) {
            (Outcome::Awaited(known), _) => {
                if !known.as_ref().is_some_and(|known| known.will_wake(waker)) {
                    let old = known.replace(waker.clone());
                    // A waker's destructor may use this very task.
                    drop(contents);
                    drop(old);
                }
                return Poll::Pending;
            }
            (Outcome::Ended(ended), Some(result)) => {
                *result = Some(ended.take().expect("a Task was polled after it gave its result"));
            }
            (Outcome::Ended(_), None) => {}
        }
        Poll::Ready(())
    }
}
