//! A [tower](https://docs.rs/tower) layer that runs a service's calls in a pool.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll};

use tower_layer::Layer;
use tower_service::Service;

use crate::{Error, Pool};

/// Runs each call of a service as with [`Pool::run`], so that all clones of the service share the
/// pool's limits and follow its swaps.
///
/// The service is always ready; a call waits or is refused as `when_full` says, and is refused by
/// a closed pool. Dropping a call cancels it. The pool's [`Error`] converts into the service's own
/// error, unless [`or_else`](Self::or_else) makes a response of it.
#[derive(Debug, Clone)]
pub struct PoolLayer<H = IntoError> {
    pool: Pool,
    on_error: H,
}

impl PoolLayer {
    /// A layer on this pool.
    pub fn new(pool: Pool) -> Self {
        Self { pool, on_error: IntoError }
    }

    /// Answers a call that the pool refused or ended, with HTTP 429 for example.
    pub fn or_else<F: Fn(Error) -> R, R>(self, respond: F) -> PoolLayer<F> {
        PoolLayer { pool: self.pool, on_error: respond }
    }
}

impl<S, H: Clone> Layer<S> for PoolLayer<H> {
    type Service = PoolService<S, H>;

    fn layer(&self, inner: S) -> Self::Service {
        PoolService { inner, layer: self.clone() }
    }
}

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

/// A service behind a [`PoolLayer`].
#[derive(Debug, Clone)]
pub struct PoolService<S, H = IntoError> {
    inner: S,
    layer: PoolLayer<H>,
}

impl<S, H, Request> Service<Request> for PoolService<S, H>
where
    S: Service<Request, Future: Send, Error: Send> + Clone + Send + 'static,
    H: OnError<S::Response, S::Error> + Clone + Send + 'static,
    Request: Send + 'static,
{
    type Response = S::Response;
    type Error = S::Error;
    type Future = Pin<Box<dyn Future<Output = Result<S::Response, S::Error>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request) -> Self::Future {
        let Self { mut inner, layer } = self.clone();
        // The inner service is readied only once the call has a worker, so that a call which
        // waits holds none of its capacity.
        let call = async move {
            poll_fn(|cx| inner.poll_ready(cx)).await?;
            inner.call(request).await
        };
        Box::pin(async move {
            layer.pool.run(call).await.unwrap_or_else(|error| layer.on_error.on_error(error))
        })
    }
}
