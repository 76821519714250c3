//! Builds responses, whose bodies wait for the client within the budget.

use std::convert::Infallible;
use std::io::{self, Write};
use std::sync::Arc;

use axum::body::Body;
use axum::response::IntoResponse;
use futures_util::stream;
use hyper::StatusCode;
use hyper::header::{self, HeaderValue};
use serde::Serialize;
use tokio::sync::mpsc;

use super::connection::{Client, Turn};
use crate::daemon::budget::{Content, SpillError, Spool};
use crate::daemon::wire::{Code, Problem};

pub type Response = hyper::Response<Body>;
pub type Answer = Result<Response, Problem>;

/// A value as one line of JSON.
pub struct Json<T>(pub T);

impl<T: Serialize> Json<T> {
    pub fn to_vec(&self) -> Vec<u8> {
        let mut line = serde_json::to_vec(&self.0).expect("wire types are plain data");
        line.push(b'\n');
        line
    }
}

impl<T: Serialize + Send + 'static> Content for Json<T> {
    fn write_to(&self, writer: &mut impl Write) -> io::Result<()> {
        serde_json::to_writer(&mut *writer, &self.0)?;
        writer.write_all(b"\n")
    }
}

pub fn of_type(content_type: &'static str, body: impl Into<Body>) -> Response {
    let mut response = Response::new(body.into());
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

/// A 200 whose body waits in `spool`.
pub async fn spooled(mut spool: Spool, content_type: &'static str, body: impl Content) -> Answer {
    spool.push(body).await?;
    if let Some(small) = spool.take_small() {
        return Ok(of_type(content_type, small));
    }
    let length = spool.len().into();
    let blocks = stream::try_unfold(spool, |mut spool| async {
        Ok::<_, SpillError>(spool.pop().await?.map(|block| (block, spool)))
    });
    let mut response = of_type(content_type, Body::from_stream(blocks));
    response.headers_mut().insert(header::CONTENT_LENGTH, length);
    Ok(response)
}

pub async fn json(spool: Spool, value: impl Serialize + Send + 'static) -> Answer {
    spooled(spool, "application/json", Json(value)).await
}

impl From<SpillError> for Problem {
    fn from(error: SpillError) -> Self {
        Self::new(Code::Unavailable, error.to_string())
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let mut response = of_type("application/problem+json", Json(&self).to_vec());
        *response.status_mut() =
            StatusCode::from_u16(self.status).expect("every code has a valid status");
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

/// Takes a streamed answer, a block at a time, as fast as the client reads.
pub type Blocks = mpsc::Sender<Vec<u8>>;

/// Sends all that a spool holds. `None` if the client has gone, or the spool cannot be read.
pub async fn pass_on(unread: &mut Spool, client: &Blocks) -> Option<()> {
    while !unread.is_empty() {
        client.reserve().await.ok()?.send(unread.pop().await.ok()??);
    }
    Some(())
}

/// An answer of JSON lines, which `write` sends until it ends or the client has gone. It runs as a
/// task of its own, so that it can give back a permit while the client does not read.
pub fn lines<F>(client: Arc<Client>, write: impl FnOnce(Blocks) -> F) -> Response
where
    F: Future<Output: Send> + Send + 'static,
{
    let (sender, receiver) = mpsc::channel(1);
    let write = Box::pin(write(sender.clone()));
    tokio::spawn(async move {
        tokio::select! {
            biased;
            () = sender.closed() => {}
            _ = write => {}
        }
    });
    let state = (client, receiver, true);
    let blocks = stream::unfold(state, |(client, mut receiver, between_lines)| async move {
        client.set_turn(Turn::DaemonLine);
        let block = tokio::select! {
            biased;
            block = receiver.recv() => block,
            () = client.probe_wanted.notified(), if between_lines => Some(vec![b' ']),
        };
        client.set_turn(Turn::Client);
        let block = block?;
        let between_lines = block.ends_with(b"\n") || (between_lines && block == b" ");
        Some((Ok::<_, Infallible>(block), (client, receiver, between_lines)))
    });
    let mut response = of_type("application/x-ndjson", Body::from_stream(blocks));
    // nginx would otherwise keep the lines until its buffer is full.
    response.headers_mut().insert("x-accel-buffering", HeaderValue::from_static("no"));
    response
}
