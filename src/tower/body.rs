//! Keeping a call's worker until its response has been sent.

use std::any::Any;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use http::{Response, StatusCode};
use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;

use crate::{Feedback, Permit};

/// Gives a response its call's worker to keep.
pub trait HoldPermit<R> {
    /// What the layer returns in place of `R`.
    type Response;

    /// There is no permit if the pool refused the call.
    fn hold(response: R, permit: Option<Permit>) -> Self::Response;
}

/// Leaves the type of a response as it is. An axum response keeps the worker until its body ends,
/// and any other frees it at once.
#[derive(Debug, Clone, Copy)]
pub struct AnyResponse;

impl<R: 'static> HoldPermit<R> for AnyResponse {
    type Response = R;

    fn hold(mut response: R, permit: Option<Permit>) -> R {
        let axum = (&mut response as &mut dyn Any).downcast_mut::<axum_core::response::Response>();
        if let Some(response) = axum {
            report(response.status(), permit.as_ref());
            let body = response.body_mut();
            *body = axum_core::body::Body::new(PermitBody::new(std::mem::take(body), permit));
        }
        response
    }
}

/// Wraps the body of any HTTP response in a [`PermitBody`].
#[derive(Debug, Clone, Copy)]
pub struct HttpResponse;

impl<B: Body> HoldPermit<Response<B>> for HttpResponse {
    type Response = Response<PermitBody<B>>;

    fn hold(response: Response<B>, permit: Option<Permit>) -> Self::Response {
        report(response.status(), permit.as_ref());
        response.map(|body| PermitBody::new(body, permit))
    }
}

/// An adaptive pool learns from the time to a response's head, since its client sets the body's pace.
fn report(status: StatusCode, permit: Option<&Permit>) {
    let feedback = match status.as_u16() {
        429 | 502..=504 => Feedback::Overloaded,
        500.. => Feedback::Failed,
        _ => Feedback::Answered,
    };
    permit.inspect(|permit| permit.report(feedback));
}

pin_project! {
    /// A body that keeps a worker until it ends, fails or is dropped.
    #[derive(Debug)]
    pub struct PermitBody<B> {
        #[pin]
        body: B,
        permit: Option<Permit>,
    }
}

impl<B: Body> PermitBody<B> {
    fn new(body: B, permit: Option<Permit>) -> Self {
        Self { permit: permit.filter(|_| !body.is_end_stream()), body }
    }
}

impl<B: Body> Body for PermitBody<B> {
    type Data = B::Data;
    type Error = B::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<B::Data>, B::Error>>> {
        let mut this = self.project();
        let frame = ready!(this.body.as_mut().poll_frame(cx));
        match &frame {
            Some(Ok(_)) if !this.body.is_end_stream() => {}
            Some(Err(_)) => this.permit.take().iter_mut().for_each(Permit::fail),
            _ => *this.permit = None,
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
