//! Reads a request's query, headers and body, within bounds of size and time.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::extract::{FromRequest, FromRequestParts, Path, Query};
use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::http::request::Parts;
use percent_encoding::percent_decode_str;
use serde::de::DeserializeOwned;

use super::connection::Client;
use super::headers;
use crate::daemon::access::Caller;
use crate::daemon::budget::Spool;
use crate::daemon::wire::{Code, Problem};

/// The largest body that is not a payload or a batch.
const MAX_BODY: usize = 1024 * 1024;

/// The pool's name or the task's id in a route's path.
pub struct Name(pub String);

impl<S: Send + Sync> FromRequestParts<S> for Name {
    type Rejection = Problem;

    async fn from_request_parts(head: &mut Parts, state: &S) -> Result<Self, Problem> {
        let name = Path::from_request_parts(head, state).await;
        name.map(|Path(name)| Self(name)).map_err(|_| bad("the path is not UTF-8"))
    }
}

pub struct Request {
    pub head: Parts,
    pub body: Body,
    pub client: Arc<Client>,
    pub caller: Arc<Caller>,
}

impl<S: Sync> FromRequest<S> for Request {
    type Rejection = Problem;

    async fn from_request(request: axum::extract::Request, _: &S) -> Result<Self, Problem> {
        let (head, body) = request.into_parts();
        headers::check_encoding(&head.headers)?;
        let client = Client::of(&head.extensions).clone();
        Ok(Self { caller: client.caller()?, client, head, body })
    }
}

impl Request {
    pub fn query<T: DeserializeOwned + Default>(&self) -> Result<T, Problem> {
        let Some(query) = self.head.uri.query() else { return Ok(T::default()) };
        // The parser would put U+FFFD for such bytes, and so make one key of several.
        percent_decode_str(query).decode_utf8().map_err(|_| bad("the query is not UTF-8"))?;
        Query::try_from_uri(&self.head.uri).map(|Query(query)| query).map_err(|error| {
            let text = error.body_text();
            let cause = text.split_once(": ").map_or(&*text, |(_, cause)| cause);
            bad(format!("in the query, {cause}"))
        })
    }

    /// Refuses a query on a route that would otherwise ignore its options.
    pub fn no_query(&self, instead: &str) -> Result<(), Problem> {
        match self.head.uri.query() {
            None | Some("") => Ok(()),
            Some(_) => Err(bad(format!("this path takes no query; {instead}"))),
        }
    }

    /// The whole body. `limit_name` tells a client that sends too much which limit it met.
    pub async fn body(
        &mut self,
        mut spool: Spool,
        limit: usize,
        limit_name: &str,
    ) -> Result<Spool, Problem> {
        let too_large = || {
            Problem::new(Code::TooLarge, format!("the body is over {limit_name}, {limit} bytes"))
        };
        if self.body.size_hint().lower() > limit as u64 {
            return Err(too_large());
        }
        let read = async {
            while let Some(chunk) = next_chunk(&mut self.body).await? {
                if spool.len() + chunk.len() > limit {
                    return Err(too_large());
                }
                spool.push(chunk).await?;
            }
            Ok(spool)
        };
        within(self.client.timeout(), read).await
    }

    /// A body that is not a payload or a batch.
    pub async fn other_body(&mut self, spool: Spool) -> Result<Spool, Problem> {
        self.body(spool, MAX_BODY, "the limit").await
    }
}

pub async fn next_chunk(body: &mut Body) -> Result<Option<Bytes>, Problem> {
    if body.is_end_stream() {
        return Ok(None);
    }
    let frame = body.frame().await.transpose().map_err(|_| bad("the body broke off"))?;
    Ok(frame.and_then(|frame| frame.into_data().ok()))
}

/// The timer is set only if `read` has to wait.
pub async fn within<T>(
    patience: Duration,
    read: impl Future<Output = Result<T, Problem>>,
) -> Result<T, Problem> {
    tokio::time::timeout(patience, read).await.unwrap_or_else(|_| {
        let limit = humantime::format_duration(patience);
        Err(Problem::new(Code::SlowClient, format!("the body took over client_timeout, {limit}")))
    })
}

/// Without a byte-order mark, or space around it.
pub fn trimmed(text: &[u8]) -> &[u8] {
    text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text).trim_ascii()
}

/// One JSON object. `example` shows the client what was expected.
pub fn object<T: DeserializeOwned>(text: &[u8], example: &str) -> Result<T, Problem> {
    let text = trimmed(text);
    // serde would take an array for a struct, and would quote a bare string in its error.
    if !text.starts_with(b"{") {
        return Err(bad(format!("expected a JSON object in UTF-8, such as {example}")));
    }
    serde_json::from_slice(text).map_err(|error| {
        let cause = error.to_string().replace(" at line 1 column ", " at column ");
        bad(format!("{cause:.300}"))
    })
}

pub fn bad(detail: impl Into<String>) -> Problem {
    Problem::new(Code::BadRequest, detail)
}
