//! Requests to one address, with no redirects followed.

use std::future::poll_fn;
use std::io;
use std::path::Path;
use std::pin::{Pin, pin};
use std::task::Context;
use std::time::Duration;

use anyhow::Context as _;
use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Fuse};
use http_body_util::{BodyExt, Full};
use hyper::body::{Body, Incoming};
use hyper::client::conn::http1::{Builder, SendRequest};
use hyper::header::{
    CONTENT_LENGTH, HOST, HeaderMap, HeaderValue, RETRY_AFTER, TRANSFER_ENCODING, USER_AGENT,
};
use hyper::{Method, StatusCode, Uri};
use hyper_util::rt::TokioIo;

use super::connection::{BoxError, Connection, Connections, Protocol, Stream, io_cause};
use super::status::retry_after;
use crate::daemon::handler::capture::Captured;
use crate::daemon::handler::outcome::Outcome;
use crate::daemon::handler::timer::timed_out;

/// The most that a connection buffers, which is also the longest head of a reply.
const MAX_BUFFER: usize = 128 * 1024;

pub struct Endpoint {
    connections: Connections<Client>,
    path: Uri,
    /// What every request carries.
    pub headers: HeaderMap,
}

/// hyper's client on one connection.
struct Client {
    sender: SendRequest<Full<Bytes>>,
    /// Does the I/O. It runs only inside a request, so a connection needs no task of its own.
    io: Fuse<BoxFuture<'static, ()>>,
}

impl Protocol for Client {
    async fn start(stream: Stream) -> Result<Self, BoxError> {
        let (sender, io) =
            Builder::new().max_buf_size(MAX_BUFFER).handshake(TokioIo::new(stream)).await?;
        // A close_notify sent to a peer that has closed would draw a reset, as an unread request does.
        Ok(Self { sender, io: io.without_shutdown().map(drop).boxed().fuse() })
    }

    fn is_ready(&mut self, cx: &mut Context<'_>) -> bool {
        let _ = Pin::new(&mut self.io).poll(cx);
        self.sender.is_ready()
    }
}

impl Client {
    /// Does the connection's I/O until `work` is done.
    async fn drive<T>(&mut self, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        poll_fn(|cx| {
            // An error reaches `work` through the request or its body.
            let _ = Pin::new(&mut self.io).poll(cx);
            work.as_mut().poll(cx)
        })
        .await
    }
}

pub struct Response {
    pub status: StatusCode,
    pub retry_after: Option<Duration>,
    pub body: Captured,
}

impl Endpoint {
    pub fn new(url: &str, ca_file: Option<&Path>) -> anyhow::Result<Self> {
        let uri: Uri = url.parse().context("the url is not valid")?;
        let connections = Connections::new(&uri, ca_file)?;
        let mut headers = HeaderMap::new();
        headers.insert(HOST, connections.host().parse()?);
        let agent = concat!("hotpool/", env!("CARGO_PKG_VERSION"));
        headers.insert(USER_AGENT, HeaderValue::from_static(agent));
        let query = uri.query().map(|query| format!("?{query}")).unwrap_or_default();
        let path = Uri::builder().path_and_query(format!("{}{query}", uri.path())).build()?;
        Ok(Self { connections, path, headers })
    }

    /// Whether both have one scheme, host and port.
    pub fn is_same_origin(&self, other: &Self) -> bool {
        let (own, other) = (&self.connections, &other.connections);
        own.host() == other.host() && own.is_tls() == other.is_tls()
    }

    /// Sends a POST, or a GET if there is no `body`, and reads up to `max_body` bytes of the reply.
    /// `timeout` starts once there is a connection, which `connect_timeout` may allow less time.
    pub async fn send(
        &self,
        headers: impl Fn() -> HeaderMap,
        body: Option<Bytes>,
        max_body: usize,
        connect_timeout: Option<Duration>,
        timeout: Option<Duration>,
    ) -> Result<Response, Outcome> {
        let mut kept = self.connections.reuse().await;
        loop {
            let connection = match kept.take() {
                Some(connection) => connection,
                None => Box::pin(self.connections.connect(connect_timeout)).await?,
            };
            let (reused, request) = (connection.reused, self.request(headers(), body.clone()));
            let sent = tokio::select! {
                biased;
                sent = self.exchange(connection, request, max_body) => sent,
                outcome = timed_out(timeout) => Err(outcome),
            };
            // A server may close an idle connection at any time, so that is no trouble.
            if !(reused && matches!(sent, Err(Outcome::Refused(_)))) {
                return sent;
            }
        }
    }

    fn request(&self, headers: HeaderMap, body: Option<Bytes>) -> hyper::Request<Full<Bytes>> {
        let mut request = hyper::Request::default();
        *request.uri_mut() = self.path.clone();
        *request.headers_mut() = headers;
        if let Some(body) = body {
            *request.method_mut() = Method::POST;
            // hyper leaves it out for an empty body, which some servers answer with 411.
            request.headers_mut().insert(CONTENT_LENGTH, body.len().into());
            *request.body_mut() = Full::new(body);
        }
        request
    }

    async fn exchange(
        &self,
        mut connection: Connection<Client>,
        request: hyper::Request<Full<Bytes>>,
        max_body: usize,
    ) -> Result<Response, Outcome> {
        connection.socket.begin_request();
        let sending = connection.protocol.sender.send_request(request);
        let (head, incoming) = match connection.protocol.drive(sending).await {
            Ok(response) => response.into_parts(),
            Err(error)
                if !error.is_parse()
                    && Box::pin(connection.socket.left_unread(connection.reused)).await =>
            {
                let host = self.connections.host();
                return Err(Outcome::Refused(format!("{host} closed the connection unread")));
            }
            Err(error) => {
                return Err(Outcome::Unavailable(
                    self.connections.explain("no reply from", &error),
                ));
            }
        };

        let mut body = Captured::default();
        let ends_with_connection = !head.headers.contains_key(CONTENT_LENGTH)
            && !head.headers.contains_key(TRANSFER_ENCODING);
        match connection.protocol.drive(read_body(incoming, &mut body, max_body)).await {
            Ok(()) if body.cut => {}
            Ok(()) => self.connections.keep(connection).await,
            // Many TLS servers close with no close_notify.
            Err(error) if ends_with_connection && is_abrupt_end(&error) => {}
            // The status of a refusal or an error says all that matters.
            Err(_) if !head.status.is_success() => body.cut = true,
            Err(error) => {
                return Err(Outcome::Unavailable(
                    self.connections.explain("broken reply from", &error),
                ));
            }
        }
        body.bytes.shrink_to_fit();
        let retry_after =
            head.headers.get(RETRY_AFTER).and_then(|value| retry_after(value.as_bytes()));
        Ok(Response { status: head.status, retry_after, body })
    }
}

async fn read_body(mut incoming: Incoming, body: &mut Captured, limit: usize) -> hyper::Result<()> {
    body.bytes.reserve_exact(incoming.size_hint().lower().min(limit as u64) as usize);
    while !body.cut
        && let Some(frame) = incoming.frame().await
    {
        body.append(frame?.data_ref().map_or(&[], |data| data), limit);
    }
    Ok(())
}

fn is_abrupt_end(error: &hyper::Error) -> bool {
    io_cause(error).is_some_and(|error| error.kind() == io::ErrorKind::UnexpectedEof)
}
