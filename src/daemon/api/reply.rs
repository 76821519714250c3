//! Builds responses.

use std::convert::Infallible;
use std::sync::Arc;
use std::task::Poll;

use axum::body::Body;
use axum::response::IntoResponse;
use futures_util::{FutureExt, Stream, StreamExt, stream};
use hyper::StatusCode;
use hyper::header::{self, HeaderValue};
use serde::Serialize;

use super::connection::{Client, Turn};
use crate::daemon::wire::{Code, Problem};

pub type Response = hyper::Response<Body>;
pub type Answer = Result<Response, Problem>;

pub fn of_type(content_type: &'static str, body: impl Into<Body>) -> Response {
    let mut response = Response::new(body.into());
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

fn push_line(buffer: &mut Vec<u8>, value: &impl Serialize) {
    serde_json::to_writer(&mut *buffer, value).expect("wire types are plain data");
    buffer.push(b'\n');
}

fn encoded(status: StatusCode, content_type: &'static str, value: &impl Serialize) -> Response {
    let mut body = Vec::with_capacity(256);
    push_line(&mut body, value);
    let mut response = of_type(content_type, body);
    *response.status_mut() = status;
    response
}

pub fn json(status: StatusCode, value: &impl Serialize) -> Response {
    encoded(status, "application/json", value)
}

pub fn ok(value: &impl Serialize) -> Response {
    json(StatusCode::OK, value)
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let status = StatusCode::from_u16(self.status).expect("every code has a valid status");
        let mut response = encoded(status, "application/problem+json", &self);
        let mut set =
            |name, value| response.headers_mut().insert(name, HeaderValue::from_static(value));
        if self.code.is_transient() {
            set(header::RETRY_AFTER, "1");
        }
        if self.code == Code::Unauthorized {
            set(header::WWW_AUTHENTICATE, "Bearer");
        }
        if matches!(self.code, Code::Unauthorized | Code::Overloaded | Code::SlowClient) {
            set(header::CONNECTION, "close");
        }
        response
    }
}

/// A JSON value a line, each sent as soon as it is ready, together with any others that are.
pub fn lines<T: Serialize>(
    client: Arc<Client>,
    values: impl Stream<Item = T> + Send + 'static,
) -> Response {
    const CHUNK: usize = 64 * 1024;
    let mut values = Box::pin(values.fuse());
    let chunks = stream::poll_fn(move |cx| {
        let mut chunk = Vec::new();
        let mut ended = false;
        while chunk.len() < CHUNK && !ended {
            match values.poll_next_unpin(cx) {
                Poll::Ready(Some(value)) => push_line(&mut chunk, &value),
                Poll::Ready(None) => ended = true,
                Poll::Pending => break,
            }
        }
        let waiting = chunk.is_empty() && !ended;
        client.set_turn(if waiting { Turn::DaemonLine } else { Turn::Client });
        if waiting && client.probe_wanted.notified().now_or_never().is_some() {
            chunk.push(b' ');
        } else if waiting {
            return Poll::Pending;
        }
        Poll::Ready((!chunk.is_empty()).then_some(Ok::<_, Infallible>(chunk)))
    });
    of_type("application/x-ndjson", Body::from_stream(chunks))
}
