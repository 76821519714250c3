//! A task that its caller polls in place.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use pin_project_lite::pin_project;

use super::dispatcher::Dispatcher;
use super::error::Error;
use super::handle::Pool;
use super::options::TaskBuilder;
use super::panic::{Failure, contain, end_of};
use super::stuck::poll_own;
use super::submitter::Submitter;
use super::watch::Watch;
use crate::sched::Patience;

pin_project! {
    /// Written by hand, since an `async fn` would keep room for several copies of the future.
    pub struct Run<'a, F> {
        // It comes before the submitter, so that it is dropped before its worker is freed.
        #[pin]
        future: Option<F>,
        options: TaskBuilder<'a>,
        submitter: Submitter<&'a Arc<Dispatcher>>,
        watch: Option<Watch>,
    }
}

impl<'a, F: Future> Run<'a, F> {
    #[inline]
    pub fn new(options: TaskBuilder<'a>, future: F) -> Self {
        let submitter = Submitter::new(options.dispatcher(), None);
        Self { future: Some(future), options, submitter, watch: None }
    }

    #[inline]
    fn poll_task(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<F::Output, Failure>> {
        let this = self.project();
        let pool = this.options.dispatcher();
        let mut future = this.future.as_pin_mut().expect("a run was polled after its end");
        if this.watch.is_none() {
            let TaskBuilder { request, timeout, .. } = &*this.options;
            let started = ready!(this.submitter.poll_start(cx, request, *timeout, this.watch));
            started.map_err(|end| Error::from_end(end, request.class))?;
        }
        let watch = this.watch.as_mut().expect("it has started");
        let polled = watch.poll(pool, cx, |cx| future.as_mut().poll(cx));
        if polled.is_pending() {
            this.submitter.note_pending(cx.waker());
        }
        polled
    }
}

impl<F: Future> Run<'_, F> {
    /// Polls the task, and counts it as failed if its value is an error.
    #[inline(always)]
    pub fn poll_judged(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        is_error: impl FnOnce(&F::Output) -> bool,
    ) -> Poll<Result<F::Output, Error>> {
        let outcome =
            ready!(poll_own(self.options.dispatcher().id, cx, |cx| self.as_mut().poll_task(cx)));
        let mut this = self.project();
        contain(|| this.future.set(None));
        this.submitter.end = end_of(&outcome);
        if outcome.as_ref().is_ok_and(is_error) {
            this.submitter.fail_by_value();
        }
        this.submitter.release();
        Poll::Ready(outcome.map_err(|failure| failure.into_error(this.options.resume_panic)))
    }
}

impl<F: Future> Future for Run<'_, F> {
    type Output = Result<F::Output, Error>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.poll_judged(cx, |_| false)
    }
}

impl<'a> TaskBuilder<'a> {
    /// Waits for a worker, then polls `future` in place and returns its value. So the future may
    /// borrow, and need not be `Send`. Dropping this cancels the task and frees its place or worker.
    #[inline]
    pub fn run<F: Future>(self, future: F) -> impl Future<Output = Result<F::Output, Error>> {
        Run::new(self, future)
    }

    /// Like [`run`](Self::run), but refuses with [`Error::Full`] unless the task can start at once.
    pub fn try_run<F: Future>(
        mut self,
        future: F,
    ) -> impl Future<Output = Result<F::Output, Error>> {
        self.request.patience = Patience::NoQueue;
        Run::new(self, future)
    }
}

impl Pool {
    /// Waits for a worker, then for the future's value. The future is polled in place, so it may
    /// borrow, and dropping this cancels it. A full pool follows `when_full`; a closed one refuses.
    #[inline]
    pub fn run<F: Future>(&self, future: F) -> impl Future<Output = Result<F::Output, Error>> {
        self.task().run(future)
    }

    /// Like [`run`](Self::run), but refuses with [`Error::Full`] unless the task can start at once.
    pub fn try_run<F: Future>(&self, future: F) -> impl Future<Output = Result<F::Output, Error>> {
        self.task().try_run(future)
    }
}
