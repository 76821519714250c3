//! A submitted future and its result in one allocation, which the worker and the handle share.
//!
//! Pinning the future there takes unsafe code, and saves a second allocation for each task.

#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::pin::Pin;

use std::task::{Context, Poll};
use std::time::Duration;

use tracing::Span;

use super::half::Half;
use super::task::{HasSlot, Slot};
use crate::{Error, Ticket};

enum Stage<F: Future> {
    Pending(F),
    Done(F::Output),
    Gone,
}

pub struct Node<F: Future> {
    /// Only the node's one [`Runner`] touches it, or the node's sole owner.
    stage: UnsafeCell<Stage<F>>,
    slot: Slot<F::Output>,
    /// Apart, since most tasks have neither, and allocators are quickest with small blocks.
    extras: Option<Box<Extras>>,
}

struct Extras {
    span: Span,
    timeout: Option<Duration>,
}

impl Extras {
    #[inline(always)]
    fn gather(timeout: Option<Duration>) -> Option<Box<Self>> {
        #[cold]
        fn boxed(span: &Span, timeout: Option<Duration>) -> Box<Extras> {
            Box::new(Extras { span: span.clone(), timeout })
        }
        let span = Span::current();
        (timeout.is_some() || !span.is_none()).then(|| boxed(&span, timeout))
    }
}

/// The handle's side of a result, whatever else shares its allocation.
#[inline(always)]
pub fn result_of<T, X: HasSlot<T> + 'static>(half: Half<X>) -> Half<dyn HasSlot<T>> {
    // SAFETY: the closure only coerces.
    unsafe { half.erase::<dyn HasSlot<T>>(|whole| whole) }
}

impl<F: Future> Node<F> {
    #[inline]
    fn enter_span(&self) -> Option<tracing::span::Entered<'_>> {
        self.extras.as_ref().map(|extras| extras.span.enter())
    }
}

// SAFETY: one thread at a time reaches `stage`, through `&mut Runner`, so its contents only need
// to be `Send`. The other fields are `Sync`.
unsafe impl<F: Future<Output: Send> + Send> Sync for Node<F> {}

impl<F: Future<Output: Send> + Send + 'static> Node<F> {
    /// The handle's side of a new node, and the pool's.
    #[inline(always)]
    pub fn pair(future: F, timeout: Option<Duration>) -> (Half<Self>, Runner) {
        let extras = Extras::gather(timeout);
        let (handle, runner) = Half::pair(|| Self {
            stage: UnsafeCell::new(Stage::Pending(future)),
            slot: Slot::default(),
            extras,
        });
        // SAFETY: the closure only coerces.
        (handle, Runner { node: unsafe { runner.erase::<dyn Run>(|node| node) } })
    }

    /// The future of a node whose runner was dropped without being polled or ended.
    pub fn take_back(node: Half<Self>) -> F {
        match node.into_inner().map(|node| node.stage.into_inner()) {
            Some(Stage::Pending(future)) => future,
            _ => unreachable!("the runner was used"),
        }
    }
}

impl<F: Future<Output: Send> + Send> HasSlot<F::Output> for Node<F> {
    fn slot(&self) -> &Slot<F::Output> {
        &self.slot
    }
}

/// # Safety
///
/// The unsafe methods may be called by the node's [`Runner`] alone, one at a time.
trait Run: Send + Sync {
    fn timeout(&self) -> Option<Duration>;
    fn set_ticket(&self, ticket: Ticket);
    unsafe fn succeed(&self, awaited: bool) -> bool;
    fn fail(&self, error: Error) -> bool;
    unsafe fn poll(&self, cx: &mut Context<'_>) -> Poll<()>;
    unsafe fn stop(&self);
}

impl<F: Future<Output: Send> + Send> Run for Node<F> {
    fn timeout(&self) -> Option<Duration> {
        self.extras.as_ref()?.timeout
    }

    fn set_ticket(&self, ticket: Ticket) {
        self.slot.set_ticket(ticket);
    }

    unsafe fn poll(&self, cx: &mut Context<'_>) -> Poll<()> {
        // SAFETY: the caller has the stage to itself.
        let stage = unsafe { &mut *self.stage.get() };
        let Stage::Pending(future) = stage else { unreachable!("polled after its end") };
        let _entered = self.enter_span();
        // SAFETY: the future lives in a `Half`. It is dropped in place, when the stage is assigned
        // to; `take_back` moves it only if it was never polled.
        unsafe { Pin::new_unchecked(future) }.poll(cx).map(|value| *stage = Stage::Done(value))
    }

    unsafe fn stop(&self) {
        let _entered = self.enter_span();
        // SAFETY: the caller has the stage to itself. Assigning drops the future in place, and
        // writes the new stage even if that panics.
        unsafe { *self.stage.get() = Stage::Gone };
    }

    unsafe fn succeed(&self, awaited: bool) -> bool {
        // SAFETY: the caller has the stage to itself.
        let stage = unsafe { &mut *self.stage.get() };
        assert!(matches!(stage, Stage::Done(_)), "a pinned future must not move");
        match std::mem::replace(stage, Stage::Gone) {
            Stage::Done(value) if awaited => self.slot.fill(Ok(value)),
            _ => false,
        }
    }

    fn fail(&self, error: Error) -> bool {
        self.slot.fill(Err(error))
    }
}

/// The sole right to poll and drop a node's future.
pub struct Runner {
    node: Half<dyn Run>,
}

impl Runner {
    #[inline]
    pub fn timeout(&self) -> Option<Duration> {
        self.node.timeout()
    }

    #[inline]
    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        // SAFETY: this is the node's only runner, borrowed exclusively.
        unsafe { self.node.poll(cx) }
    }

    /// Drops the future now.
    pub fn stop(&mut self) {
        // SAFETY: as in `poll`.
        super::work::contain(|| unsafe { self.node.stop() });
    }

    /// Tells the handle which entry the task has got. Only under the pool's lock.
    #[inline]
    pub fn set_ticket(&self, ticket: Ticket) {
        self.node.set_ticket(ticket);
    }

    /// Hands the finished future's value to the handle. Says whether that woke somebody.
    #[inline]
    pub fn succeed(self) -> bool {
        let awaited = !self.node.is_alone();
        // SAFETY: as in `poll`.
        unsafe { self.node.succeed(awaited) }
    }

    /// Drops the future and hands the error to the handle. Says whether that woke somebody.
    pub fn fail(mut self, error: Error) -> bool {
        self.stop();
        self.node.fail(error)
    }
}
