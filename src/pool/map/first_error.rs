//! Keeps a map's other tasks from beginning after one has failed, however late its reader looks.

use std::pin::Pin;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, ready};

use pin_project_lite::pin_project;

use super::fallible::IsError;
use crate::pool::context;
use crate::pool::dispatcher::Dispatcher;

pub struct FirstError {
    /// The number of the item that failed first.
    pub item: OnceLock<usize>,
    /// The lowest number of a failed item, or else the highest that there is.
    lowest: AtomicUsize,
    pool: Arc<Dispatcher>,
}

impl FirstError {
    pub fn new(pool: Arc<Dispatcher>) -> Arc<Self> {
        Arc::new(Self { item: OnceLock::new(), lowest: usize::MAX.into(), pool })
    }
}

/// Records its item as failed when it is dropped, which a panic, a timeout and an eviction all do.
pub struct Unproven {
    pub first: Option<Arc<FirstError>>,
    pub item: usize,
}

impl Drop for Unproven {
    fn drop(&mut self) {
        if let Some(first) = &self.first {
            let _ = first.item.set(self.item);
            first.lowest.fetch_min(self.item, SeqCst);
        }
    }
}

pin_project! {
    /// One item's future. Its failure is recorded before its worker passes to another task.
    pub struct Checked<F: Future> {
        #[pin]
        pub future: F,
        pub unproven: Unproven,
        pub is_error: Option<IsError<F::Output>>,
        // Only the failure of an earlier item stops this one.
        pub in_order: bool,
    }
}

impl<F: Future> Future for Checked<F> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        let this = self.project();
        let stopped_by = if *this.in_order { this.unproven.item } else { usize::MAX };
        if let Some(first) = &this.unproven.first
            && first.lowest.load(SeqCst) < stopped_by
        {
            first.pool.cancel(context::current().expect("the pool polls it").ticket);
            return Poll::Pending;
        }
        let value = ready!(this.future.poll(cx));
        if !this.is_error.is_some_and(|is_error| is_error(&value)) {
            this.unproven.first = None;
        }
        Poll::Ready(value)
    }
}
