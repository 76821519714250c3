//! Connections to one host, and those of them that are kept for the next request.

use std::collections::VecDeque;
use std::error::Error;
use std::future::poll_fn;
use std::io;
use std::path::Path;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};
use std::time::Duration;

use anyhow::Context as _;
use hyper::Uri;
use hyper_util::client::legacy::connect::HttpConnector;
use parking_lot::Mutex;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::Instant;
use tokio_rustls::TlsConnector;
use tower_service::Service;

use super::socket::Socket;
use super::trust::tls;
use crate::daemon::handler::outcome::Outcome;
use crate::daemon::handler::timer::within;

/// For the name's look-up, the TCP connection and the TLS handshake together.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// Many servers close a connection after 5 idle seconds, and it is better to be first.
const IDLE_TIMEOUT: Duration = Duration::from_secs(4);

/// An older connection takes no more requests, so that a busy pool follows a change in DNS.
const MAX_AGE: Duration = Duration::from_secs(30);

pub type BoxError = Box<dyn Error + Send + Sync>;

/// A connection's bytes, within TLS if it has that.
pub type Stream = Box<dyn Duplex>;

pub trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}

/// What speaks HTTP on a connection.
pub trait Protocol: Sized + Send + 'static {
    fn start(stream: Stream) -> impl Future<Output = Result<Self, BoxError>> + Send;

    /// Takes in what has happened on the socket, such as a close, and says if it can be used.
    fn is_ready(&mut self, cx: &mut Context<'_>) -> bool;
}

pub struct Connection<P> {
    pub protocol: P,
    pub socket: Socket,
    /// Whether it has carried a request before.
    pub reused: bool,
    opened: Instant,
}

impl<P: Protocol> Connection<P> {
    /// A task that has used up its budget would read nothing, and so miss a close.
    fn is_ready(&mut self) -> impl Future<Output = bool> {
        tokio::task::unconstrained(poll_fn(|cx| Poll::Ready(self.protocol.is_ready(cx))))
    }
}

pub struct Connections<P> {
    uri: Uri,
    /// The only part of the address that messages name: the rest may be secret.
    host: String,
    tcp: HttpConnector,
    tls: Option<(TlsConnector, ServerName<'static>)>,
    idle: Arc<Mutex<Idle<P>>>,
}

struct Idle<P> {
    /// Each with the time when it was last used, the latest last.
    connections: VecDeque<(Instant, Connection<P>)>,
    is_swept: bool,
}

impl<P: Protocol> Connections<P> {
    pub fn new(uri: &Uri, ca_file: Option<&Path>) -> anyhow::Result<Self> {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        // The connector divides this among a name's addresses, so a dead one leaves time for more.
        tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
        let name = uri.host().unwrap_or_default().trim_matches(['[', ']']).to_owned();
        let trusted = tls(uri, ca_file)?;
        let tls = match uri.scheme_str() {
            Some("https") => Some((Arc::new(trusted).into(), name.try_into()?)),
            _ => None,
        };
        let host = uri.authority().context("the url has no host")?.to_string();
        let idle = Arc::new(Mutex::new(Idle { connections: VecDeque::new(), is_swept: false }));
        Ok(Self { uri: uri.clone(), host, tcp, tls, idle })
    }

    /// With the port, if the address gives one.
    pub fn host(&self) -> &str {
        &self.host
    }

    pub fn is_tls(&self) -> bool {
        self.tls.is_some()
    }

    /// Makes a new connection, in no more than `timeout` or [`CONNECT_TIMEOUT`].
    pub async fn connect(&self, timeout: Option<Duration>) -> Result<Connection<P>, Outcome> {
        let limit = timeout.map_or(CONNECT_TIMEOUT, |timeout| timeout.min(CONNECT_TIMEOUT));
        let opened = within(limit, self.open()).await;
        let opened = opened.unwrap_or_else(|| Err(format!("no answer within {limit:?}").into()));
        opened.map_err(|error| {
            let unreachable = || Outcome::Unreachable(self.explain("cannot connect to", &*error));
            io_cause(&*error).and_then(Outcome::starved_by).unwrap_or_else(unreachable)
        })
    }

    async fn open(&self) -> Result<Connection<P>, BoxError> {
        let opened = Instant::now();
        let stream = self.tcp.clone().call(self.uri.clone()).await?.into_inner();
        let socket = Socket::new(stream, opened.elapsed(), self.is_tls());
        let stream: Stream = match &self.tls {
            Some((tls, name)) => Box::new(tls.connect(name.clone(), socket.clone()).await?),
            None => Box::new(socket.clone()),
        };
        Ok(Connection { protocol: P::start(stream).await?, socket, reused: false, opened })
    }

    /// The kept connection that was used last, since its server is the least likely to close it.
    pub async fn reuse(&self) -> Option<Connection<P>> {
        loop {
            let (used, mut connection) = self.idle.lock().connections.pop_back()?;
            if used.elapsed() < IDLE_TIMEOUT && connection.is_ready().await {
                return Some(connection);
            }
        }
    }

    /// Keeps a connection whose reply has been read to its end.
    pub async fn keep(&self, mut connection: Connection<P>) {
        let now = Instant::now();
        if now - connection.opened < MAX_AGE && connection.is_ready().await {
            connection.reused = true;
            let mut idle = self.idle.lock();
            idle.connections.push_back((now, connection));
            if !std::mem::replace(&mut idle.is_swept, true) {
                tokio::spawn(sweep(Arc::downgrade(&self.idle)));
            }
        }
    }

    pub(super) fn explain(&self, what: &str, error: &(dyn Error + 'static)) -> String {
        format!("{what} {}: {}", self.host, causes(error).last().unwrap_or(error))
    }
}

pub(super) fn io_cause<'a>(error: &'a (dyn Error + 'static)) -> Option<&'a io::Error> {
    causes(error).find_map(|cause| cause.downcast_ref())
}

fn causes<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |&error| error.source())
}

/// Closes connections as they have been idle for too long, until none is left.
async fn sweep<P>(idle: Weak<Mutex<Idle<P>>>) {
    while let Some(idle) = idle.upgrade() {
        let oldest = {
            let mut idle = idle.lock();
            idle.connections.retain(|(used, _)| used.elapsed() < IDLE_TIMEOUT);
            idle.is_swept = !idle.connections.is_empty();
            idle.connections.front().map(|(used, _)| *used)
        };
        drop(idle);
        let Some(oldest) = oldest else { return };
        tokio::time::sleep_until(oldest + IDLE_TIMEOUT + IDLE_TIMEOUT / 8).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Unused;

    impl Protocol for Unused {
        async fn start(_: Stream) -> Result<Self, BoxError> {
            Ok(Self)
        }

        fn is_ready(&mut self, _: &mut Context<'_>) -> bool {
            true
        }
    }

    #[tokio::test]
    async fn a_busy_connection_is_replaced_in_time_so_that_the_name_is_looked_up_again() {
        let server = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let uri = format!("http://{}/", server.local_addr().unwrap()).parse().unwrap();
        let connections = Connections::<Unused>::new(&uri, None).unwrap();
        connections.keep(connections.open().await.unwrap()).await;
        tokio::time::pause();
        let mut seconds = 0;
        while let Some(connection) = connections.reuse().await {
            tokio::time::advance(Duration::from_secs(1)).await;
            connections.keep(connection).await;
            seconds += 1;
            assert!(seconds <= 30);
        }
        assert!(seconds > 20, "{seconds}");
    }
}
