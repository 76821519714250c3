//! Requests to one address, with no redirects followed.

use std::error::Error;
use std::io;
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::Context as _;
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::{Body, Incoming};
use hyper::header::{
    CONTENT_LENGTH, HOST, HeaderMap, HeaderValue, RETRY_AFTER, TRANSFER_ENCODING, USER_AGENT,
};
use hyper::{Method, StatusCode, Uri};

use super::connection::{CONNECT_TIMEOUT, Connection, Connections};
use super::trust::tls;
use crate::daemon::handler::capture::Captured;
use crate::daemon::handler::outcome::Outcome;
use crate::daemon::handler::timer::{timed_out, within};

pub struct Endpoint {
    connections: Connections,
    /// The only part of the address that messages name: the rest may be secret.
    host: String,
    path: Uri,
    /// What every request carries.
    pub headers: HeaderMap,
}

pub struct Response {
    pub status: StatusCode,
    pub retry_after: Option<Duration>,
    pub body: Captured,
}

impl Endpoint {
    pub fn new(url: &str, ca_file: Option<&Path>) -> anyhow::Result<Self> {
        let uri: Uri = url.parse().context("the url is not valid")?;
        let host = uri.authority().context("the url has no host")?.to_string();
        let mut headers = HeaderMap::new();
        headers.insert(HOST, host.parse()?);
        let agent = concat!("hotpool/", env!("CARGO_PKG_VERSION"));
        headers.insert(USER_AGENT, HeaderValue::from_static(agent));
        let query = uri.query().map(|query| format!("?{query}")).unwrap_or_default();
        let path = Uri::builder().path_and_query(format!("{}{query}", uri.path())).build()?;
        Ok(Self { connections: Connections::new(&uri, tls(&uri, ca_file)?)?, host, path, headers })
    }

    /// Whether both have one scheme, host and port.
    pub fn is_same_origin(&self, other: &Self) -> bool {
        self.host == other.host && self.connections.is_tls() == other.connections.is_tls()
    }

    /// Sends a POST, or a GET if there is no `body`, and reads up to `max_body` bytes of the reply.
    /// `timeout` starts once there is a connection.
    pub async fn send(
        &self,
        headers: impl Fn() -> HeaderMap,
        body: Option<Bytes>,
        max_body: usize,
        timeout: Option<Duration>,
    ) -> Result<Response, Outcome> {
        let mut kept = self.connections.reuse().await;
        loop {
            let connection = match kept.take() {
                Some(connection) => connection,
                None => Box::pin(self.connect(timeout)).await?,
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

    async fn connect(&self, timeout: Option<Duration>) -> Result<Connection, Outcome> {
        let limit = timeout.map_or(CONNECT_TIMEOUT, |timeout| timeout.min(CONNECT_TIMEOUT));
        let opened = within(limit, self.connections.open()).await;
        let opened = opened.unwrap_or_else(|| Err(format!("no answer within {limit:?}").into()));
        opened.map_err(|error| {
            let unreachable = || Outcome::Unreachable(self.explain("cannot connect to", &*error));
            io_cause(&*error).and_then(Outcome::starved_by).unwrap_or_else(unreachable)
        })
    }

    async fn exchange(
        &self,
        mut connection: Connection,
        request: hyper::Request<Full<Bytes>>,
        max_body: usize,
    ) -> Result<Response, Outcome> {
        connection.socket.begin_request();
        let sending = connection.sender.send_request(request);
        let (head, incoming) = match connection.drive(sending).await {
            Ok(response) => response.into_parts(),
            Err(error) if !error.is_parse() && connection.left_unread().await => {
                let host = &self.host;
                return Err(Outcome::Refused(format!("{host} closed the connection unread")));
            }
            Err(error) => return Err(Outcome::Unavailable(self.explain("no reply from", &error))),
        };

        let mut body = Captured::default();
        let ends_with_connection = !head.headers.contains_key(CONTENT_LENGTH)
            && !head.headers.contains_key(TRANSFER_ENCODING);
        match connection.drive(read_body(incoming, &mut body, max_body)).await {
            Ok(()) if body.cut => {}
            Ok(()) => self.connections.keep(connection).await,
            // Many TLS servers close with no close_notify.
            Err(error) if ends_with_connection && is_abrupt_end(&error) => {}
            // The status of a refusal or an error says all that matters.
            Err(_) if !head.status.is_success() => body.cut = true,
            Err(error) => {
                return Err(Outcome::Unavailable(self.explain("broken reply from", &error)));
            }
        }
        body.bytes.shrink_to_fit();
        let retry_after = head.headers.get(RETRY_AFTER).and_then(|value| value.to_str().ok());
        let retry_after = retry_after.and_then(|text| parse_retry_after(text, SystemTime::now()));
        Ok(Response { status: head.status, retry_after, body })
    }

    fn explain(&self, what: &str, error: &(dyn Error + 'static)) -> String {
        format!("{what} {}: {}", self.host, causes(error).last().unwrap_or(error))
    }
}

impl Response {
    /// The pause that a 429 or 503 asks for.
    pub fn hold(&self) -> Option<Duration> {
        self.retry_after.filter(|_| matches!(self.status.as_u16(), 429 | 503))
    }

    pub fn describe(&self) -> String {
        let reason = self.status.canonical_reason().unwrap_or_default();
        format!("HTTP {} {reason}", self.status.as_u16()).trim_end().to_owned()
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

fn io_cause<'a>(error: &'a (dyn Error + 'static)) -> Option<&'a io::Error> {
    causes(error).find_map(|cause| cause.downcast_ref())
}

fn causes<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |&error| error.source())
}

/// Reads seconds or a date.
fn parse_retry_after(text: &str, now: SystemTime) -> Option<Duration> {
    if text.starts_with(|first: char| first.is_ascii_digit()) {
        let seconds: f64 = text.parse().ok()?;
        return Some(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX));
    }
    Some(httpdate::parse_http_date(text).ok()?.duration_since(now).unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_after_is_seconds_or_a_date() {
        let now = httpdate::parse_http_date("Sun, 06 Nov 1994 08:49:37 GMT").unwrap();
        let seconds = |text| parse_retry_after(text, now).map(|pause| pause.as_secs_f64());
        assert_eq!(seconds("120"), Some(120.0));
        assert_eq!(seconds("0.5"), Some(0.5));
        assert_eq!(seconds("Sun, 06 Nov 1994 08:50:07 GMT"), Some(30.0));
        assert_eq!(seconds("Sun, 06 Nov 1994 08:00:00 GMT"), Some(0.0));
        assert_eq!(parse_retry_after(&"9".repeat(400), now), Some(Duration::MAX));
        for nonsense in ["", "-1", "soon", "NaN", "5 minutes"] {
            assert_eq!(seconds(nonsense), None, "{nonsense}");
        }
    }
}
