//! A task's code, with its type erased, while the pool has it.

use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::time::{Instant, Sleep};

use super::job::BoxedJob;
use super::node::Runner;
use crate::Error;

pub enum Work {
    Future(Runner),
    Job(BoxedJob),
}

impl Work {
    /// Delivers the outcome. Says whether that may have woken somebody.
    #[inline]
    pub fn end(self, outcome: Result<(), Error>) -> bool {
        contain(|| match self {
            Work::Future(runner) => match outcome {
                Ok(()) => runner.succeed(),
                Err(error) => runner.fail(error),
            },
            Work::Job(job) => {
                job.ended(outcome);
                true
            }
        })
        .unwrap_or(true)
    }
}

/// Runs user code, such as a destructor, whose panic has no task left to belong to. The panic hook
/// has reported it.
#[inline]
pub fn contain<R>(code: impl FnOnce() -> R) -> Option<R> {
    catch_unwind(AssertUnwindSafe(code)).ok()
}

/// The end of an attempt's time. A task that is ready at its first poll never touches a timer.
pub struct Deadline {
    at: Option<Instant>,
    sleep: Option<std::pin::Pin<Box<Sleep>>>,
}

impl Deadline {
    #[inline]
    pub fn after(timeout: Option<Duration>) -> Self {
        Self { at: timeout.and_then(|timeout| Instant::now().checked_add(timeout)), sleep: None }
    }

    /// Whether it has passed. If not, the task is woken when it does.
    #[inline]
    pub fn passed(&mut self, cx: &mut Context<'_>) -> bool {
        let Some(at) = self.at else { return false };
        let sleep = self.sleep.get_or_insert_with(|| Box::pin(tokio::time::sleep_until(at)));
        // A task that uses up its cooperative budget at every poll must still time out.
        pin!(tokio::task::coop::unconstrained(sleep)).poll(cx).is_ready()
    }
}

/// Goes to the back of the runtime's queue. Unlike after `yield_now`, another thread can take the
/// task from there.
pub async fn step_aside() {
    let mut stepped = false;
    poll_fn(|cx| {
        if std::mem::replace(&mut stepped, true) {
            return Poll::Ready(());
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}
