//! A service behind the layer.

use std::future::poll_fn;
use std::task::{Context, Poll};

use futures_util::future::BoxFuture;
use tower_layer::Layer;
use tower_service::Service;

use super::body::{AnyResponse, HoldPermit};
use super::layer::PoolLayer;
use super::parts::{Classify, IntoError, OnError, Unclassified};
use crate::pool::{OwnedOptions, Standby};

/// A service behind a [`PoolLayer`].
pub struct PoolService<S, H = IntoError, C = Unclassified, B = AnyResponse> {
    inner: S,
    layer: PoolLayer<H, C, B>,
    /// Under backpressure, the next call's worker.
    standby: Option<Standby>,
}

impl<S, H: Clone, C: Clone, B: Clone> Layer<S> for PoolLayer<H, C, B> {
    type Service = PoolService<S, H, C, B>;

    fn layer(&self, inner: S) -> Self::Service {
        let standby = self.backpressure.then(|| Standby::new(self.pool.clone()));
        PoolService { inner, layer: self.clone(), standby }
    }
}

/// A clone is not ready, whether or not the original is.
impl<S: Clone, H: Clone, C: Clone, B: Clone> Clone for PoolService<S, H, C, B> {
    fn clone(&self) -> Self {
        self.layer.layer(self.inner.clone())
    }
}

impl<S, H, C, B, Request> Service<Request> for PoolService<S, H, C, B>
where
    S: Service<Request, Future: Send, Error: Send> + Clone + Send + 'static,
    H: OnError<S::Response, S::Error> + Clone + Send + 'static,
    C: Classify<Request>,
    B: HoldPermit<S::Response>,
    Request: Send + 'static,
{
    type Response = B::Response;
    type Error = S::Error;
    type Future = BoxFuture<'static, Result<B::Response, S::Error>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        // A refusal goes to the call, since an error here would mean that the service is dead.
        self.standby.as_mut().map_or(Poll::Ready(()), |standby| standby.poll_ready(cx)).map(Ok)
    }

    fn call(&mut self, request: Request) -> Self::Future {
        let options = self.layer.classify.classify(&request, self.layer.pool.task());
        let options = OwnedOptions::new(options);
        let (mut inner, on_error) = (self.inner.clone(), self.layer.on_error.clone());
        let claimed = self.standby.as_mut().map(Standby::claim);
        // The inner service is readied only once the call has a worker, so that a call which
        // waits holds none of its capacity.
        let call = async move {
            poll_fn(|cx| inner.poll_ready(cx)).await?;
            inner.call(request).await
        };
        Box::pin(async move {
            let permit = match claimed {
                Some(claimed) => claimed.await,
                None => options.builder().acquire().await,
            };
            let error = match permit {
                Ok(mut permit) => match permit.run(call).await {
                    Ok(Ok(response)) => return Ok(B::hold(response, Some(permit))),
                    Ok(Err(error)) => {
                        permit.fail();
                        return Err(error);
                    }
                    Err(error) => error,
                },
                Err(error) => error,
            };
            on_error.on_error(error).map(|response| B::hold(response, None))
        })
    }
}

impl<S: std::fmt::Debug, H, C, B> std::fmt::Debug for PoolService<S, H, C, B> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("PoolService")
            .field("inner", &self.inner)
            .field("layer", &self.layer)
            .finish_non_exhaustive()
    }
}
