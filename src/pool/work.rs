//! A task's code, with its type erased, while the pool has it.

use std::any::Any;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tracing::Span;

use super::cell::TaskCell;
use super::job::BoxedJob;
use super::panic::{Failure, contain};

pub enum Work {
    Future(Arc<dyn WaitingFuture>),
    Job(BoxedJob),
}

impl Work {
    /// Ends a task that no worker has.
    pub fn fail(self, failure: Failure) {
        contain(|| match self {
            Work::Future(future) => future.fail(failure),
            Work::Job(job) => job.ended(Err(failure)),
        });
    }
}

/// A future that has not been polled, and so may still move.
pub struct Submitted<F> {
    pub future: F,
    /// Apart, since most tasks have neither, and allocators are quickest with small blocks.
    extras: Option<Box<Extras>>,
}

struct Extras {
    span: Span,
    timeout: Option<Duration>,
}

pub type FutureCell<F> = TaskCell<Submitted<F>, <F as Future>::Output>;

/// A cell for a future that will run in the caller's span.
#[inline]
pub fn future_cell<F: Future>(future: F, timeout: Option<Duration>) -> Arc<FutureCell<F>> {
    let span = Span::current();
    let extras = (timeout.is_some() || !span.is_none()).then(|| Box::new(Extras { span, timeout }));
    Arc::new(TaskCell::new(Submitted { future, extras }))
}

pub trait WaitingFuture: Send + Sync {
    /// Moves the future into a worker's runner, and returns its own `timeout`.
    fn load(self: Arc<Self>, runner: &mut Option<Box<dyn Runner>>) -> Option<Duration>;
    fn fail(&self, failure: Failure);
}

impl<F: Future<Output: Send> + Send + 'static> WaitingFuture for FutureCell<F> {
    fn load(self: Arc<Self>, runner: &mut Option<Box<dyn Runner>>) -> Option<Duration> {
        let runner =
            match runner.as_deref_mut().and_then(|old| (old as &mut dyn Any).downcast_mut()) {
                Some(runner) => runner,
                None => TypedRunner::<F>::replace(runner),
            };
        // A detached task's cell is freed now, and without its lock.
        let unwrapped =
            if Arc::strong_count(&self) == 1 { Arc::try_unwrap(self) } else { Err(self) };
        let code = match unwrapped {
            Ok(cell) => cell.into_code(),
            Err(cell) => runner.cell.insert(cell).take_code(),
        };
        let Submitted { future, extras } = code.expect("loaded once");
        runner.future.set(Some(future));
        runner.extras = extras;
        runner.extras.as_ref()?.timeout
    }

    fn fail(&self, failure: Failure) {
        contain(|| drop(self.take_code()));
        self.fill(Err(failure));
    }
}

/// Where a worker pins the future that it runs. It serves the next future too if that is of the
/// same type, so a task usually costs one allocation, its cell.
pub trait Runner: Any + Send {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()>;
    /// Drops the future and its span, and its value too if the handle is gone. Says whether there
    /// is anything left to [`deliver`](Self::deliver).
    fn stop(&mut self) -> bool;
    fn deliver(&mut self, outcome: Result<(), Failure>);
    /// Whether it takes too much memory for an idle worker to keep.
    fn is_large(&self) -> bool;
}

struct TypedRunner<F: Future> {
    future: Pin<Box<Option<F>>>,
    extras: Option<Box<Extras>>,
    value: Option<F::Output>,
    cell: Option<Arc<FutureCell<F>>>,
}

impl<F: Future<Output: Send> + Send + 'static> TypedRunner<F> {
    #[cold]
    fn replace(runner: &mut Option<Box<dyn Runner>>) -> &mut Self {
        let new = Self { future: Box::pin(None), extras: None, value: None, cell: None };
        let runner: &mut dyn Any = &mut **runner.insert(Box::new(new));
        runner.downcast_mut().expect("a runner of this type")
    }
}

impl<F: Future<Output: Send> + Send + 'static> Runner for TypedRunner<F> {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let _entered = self.extras.as_ref().map(|extras| extras.span.enter());
        let future = self.future.as_mut().as_pin_mut().expect("a loaded runner");
        self.value = Some(ready!(future.poll(cx)));
        Poll::Ready(())
    }

    fn stop(&mut self) -> bool {
        contain(|| {
            let extras = self.extras.take();
            let _entered = extras.as_ref().map(|extras| extras.span.enter());
            self.future.set(None);
        });
        if self.cell.as_ref().is_none_or(|cell| Arc::strong_count(cell) == 1) {
            contain(|| drop((self.value.take(), self.cell.take())));
        }
        self.cell.is_some()
    }

    fn deliver(&mut self, outcome: Result<(), Failure>) {
        let (value, cell) = (self.value.take(), self.cell.take());
        contain(|| cell.map(|cell| cell.fill(outcome.map(|()| value.expect("it finished")))));
    }

    fn is_large(&self) -> bool {
        size_of::<F>() + size_of::<F::Output>() > 1024
    }
}
