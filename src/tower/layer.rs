//! The layer, and its options.

use std::marker::PhantomData;

use super::body::{AnyResponse, HttpResponse};
use super::parts::{IntoError, Unclassified};
use crate::{Error, Pool, TaskBuilder};

/// Runs each call of a service as with [`Pool::run`], so that all clones of the service share the
/// pool's limits and follow its swaps.
///
/// The service is always ready, unless it has [`backpressure`](Self::backpressure); a call waits or
/// is refused as `when_full` says, and is refused by a closed pool. Dropping a call cancels it, and
/// the service's own error counts as a failure. The pool's [`Error`] converts into the service's,
/// unless [`or_else`](Self::or_else) makes a response of it.
///
/// An axum response keeps its worker until its body has been sent; for other HTTP services, see
/// [`hold_body`](Self::hold_body). `timeout` covers the call, and not the sending of that body.
#[derive(Clone)]
pub struct PoolLayer<H = IntoError, C = Unclassified, B = AnyResponse> {
    pub(super) pool: Pool,
    pub(super) on_error: H,
    pub(super) classify: C,
    pub(super) backpressure: bool,
    body: PhantomData<B>,
}

impl PoolLayer {
    /// A layer on this pool.
    pub fn new(pool: Pool) -> Self {
        let (on_error, classify, body) = (IntoError, Unclassified, PhantomData);
        Self { pool, on_error, classify, backpressure: false, body }
    }
}

impl<H, C, B> PoolLayer<H, C, B> {
    /// Answers a call that the pool refused or ended, with HTTP 429 for example.
    pub fn or_else<F: Fn(Error) -> R, R>(self, respond: F) -> PoolLayer<F, C, B> {
        let Self { pool, classify, backpressure, body, .. } = self;
        PoolLayer { pool, on_error: respond, classify, backpressure, body }
    }

    /// Keeps each call's worker until the body of its HTTP response ends, whatever that body's type.
    pub fn hold_body(self) -> PoolLayer<H, C, HttpResponse> {
        let Self { pool, on_error, classify, backpressure, .. } = self;
        PoolLayer { pool, on_error, classify, backpressure, body: PhantomData }
    }
}

impl<H, B> PoolLayer<H, Unclassified, B> {
    /// Takes each call's class, key or timeout from its request.
    ///
    /// # Panics
    ///
    /// After [`backpressure`](Self::backpressure), which takes a worker before there is a request.
    pub fn classify<F, Request>(self, classify: F) -> PoolLayer<H, F, B>
    where
        F: for<'a> Fn(&'a Request, TaskBuilder<'a>) -> TaskBuilder<'a>,
    {
        let Self { pool, on_error, backpressure, body, .. } = self;
        assert!(!backpressure, "a PoolLayer with backpressure cannot classify its requests");
        PoolLayer { pool, on_error, classify, backpressure, body }
    }

    /// Makes `poll_ready` wait for a worker, whatever `when_full` says, so that a balancer or a
    /// load shedder in front can tell that the pool is busy. A ready service holds its worker until
    /// it is called or dropped. A close, a swap, a hold or a lower limit takes the worker back, and
    /// the call then waits for another. Until its call it counts in
    /// [`Stats::reserved`](crate::Stats::reserved), and not as a task.
    pub fn backpressure(self) -> Self {
        Self { backpressure: true, ..self }
    }
}

impl<H, C, B> std::fmt::Debug for PoolLayer<H, C, B> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("PoolLayer")
            .field("pool", &self.pool)
            .field("backpressure", &self.backpressure)
            .finish_non_exhaustive()
    }
}
