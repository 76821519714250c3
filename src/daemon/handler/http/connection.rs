//! Connections to one host, and those of them that are kept for the next request.

use std::collections::VecDeque;
use std::error::Error;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Fuse};
use http_body_util::Full;
use hyper::Uri;
use hyper::client::conn::http1::{Builder, SendRequest};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::Instant;
use tokio_rustls::TlsConnector;
use tower_service::Service;

use super::socket::Socket;

/// For the name's look-up, the TCP connection and the TLS handshake together.
pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// Many servers close a connection after 5 idle seconds, and it is better to be first.
const IDLE_TIMEOUT: Duration = Duration::from_secs(4);

/// An older connection takes no more requests, so that a busy pool follows a change in DNS.
const MAX_AGE: Duration = Duration::from_secs(30);

/// The most that a connection buffers, which is also the longest head of a reply.
const MAX_BUFFER: usize = 128 * 1024;

pub type BoxError = Box<dyn Error + Send + Sync>;

pub struct Connection {
    pub sender: SendRequest<Full<Bytes>>,
    pub socket: Socket,
    /// Whether it has carried a request before.
    pub reused: bool,
    /// Does the I/O. It runs only inside a request, so a connection needs no task of its own.
    io: Fuse<BoxFuture<'static, ()>>,
    opened: Instant,
}

impl Connection {
    /// Does the connection's I/O until `work` is done.
    pub async fn drive<T>(&mut self, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        poll_fn(|cx| {
            // An error reaches `work` through the request or its body.
            let _ = Pin::new(&mut self.io).poll(cx);
            work.as_mut().poll(cx)
        })
        .await
    }

    /// Whether the server closed the connection without reading the last request.
    pub fn left_unread(&self) -> impl Future<Output = bool> + Send + '_ {
        Box::pin(self.socket.left_unread(self.reused))
    }

    /// Takes in what has happened on the socket, such as a close, and says if it can be used.
    async fn is_ready(&mut self) -> bool {
        self.drive(async {}).await;
        self.sender.is_ready()
    }
}

pub struct Connections {
    uri: Uri,
    tcp: HttpConnector,
    tls: Option<(TlsConnector, ServerName<'static>)>,
    idle: Arc<Mutex<Idle>>,
}

#[derive(Default)]
struct Idle {
    /// Each with the time when it was last used, the latest last.
    connections: VecDeque<(Instant, Connection)>,
    is_swept: bool,
}

impl Connections {
    pub fn new(uri: &Uri, tls: ClientConfig) -> anyhow::Result<Self> {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        // The connector divides this among a name's addresses, so a dead one leaves time for more.
        tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
        let host = uri.host().unwrap_or_default().trim_matches(['[', ']']).to_owned();
        let tls = match uri.scheme_str() {
            Some("https") => Some((Arc::new(tls).into(), host.try_into()?)),
            _ => None,
        };
        Ok(Self { uri: uri.clone(), tcp, tls, idle: Arc::default() })
    }

    pub fn is_tls(&self) -> bool {
        self.tls.is_some()
    }

    pub async fn open(&self) -> Result<Connection, BoxError> {
        let opened = Instant::now();
        let stream = self.tcp.clone().call(self.uri.clone()).await?.into_inner();
        let socket = Socket::new(stream, opened.elapsed(), self.is_tls());
        match &self.tls {
            Some((tls, name)) => {
                handshake(tls.connect(name.clone(), socket.clone()).await?, socket, opened).await
            }
            None => handshake(socket.clone(), socket, opened).await,
        }
    }

    /// The kept connection that was used last, since its server is the least likely to close it.
    pub async fn reuse(&self) -> Option<Connection> {
        loop {
            let (used, mut connection) = self.idle.lock().connections.pop_back()?;
            if used.elapsed() < IDLE_TIMEOUT && connection.is_ready().await {
                return Some(connection);
            }
        }
    }

    /// Keeps a connection whose reply has been read to its end.
    pub async fn keep(&self, mut connection: Connection) {
        if connection.opened.elapsed() < MAX_AGE && connection.is_ready().await {
            connection.reused = true;
            let mut idle = self.idle.lock();
            idle.connections.push_back((Instant::now(), connection));
            if !std::mem::replace(&mut idle.is_swept, true) {
                tokio::spawn(sweep(Arc::downgrade(&self.idle)));
            }
        }
    }
}

async fn handshake(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    socket: Socket,
    opened: Instant,
) -> Result<Connection, BoxError> {
    let (sender, io) =
        Builder::new().max_buf_size(MAX_BUFFER).handshake(TokioIo::new(stream)).await?;
    // A close_notify sent to a peer that has closed would draw a reset, as an unread request does.
    let io = io.without_shutdown().map(drop).boxed().fuse();
    Ok(Connection { sender, socket, reused: false, io, opened })
}

/// Closes connections as they have been idle for too long, until none is left.
async fn sweep(idle: Weak<Mutex<Idle>>) {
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

    #[tokio::test]
    async fn a_busy_connection_is_replaced_in_time_so_that_the_name_is_looked_up_again() {
        let server = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let uri = format!("http://{}/", server.local_addr().unwrap()).parse().unwrap();
        let tls = crate::daemon::handler::http::trust::tls(&uri, None).unwrap();
        let connections = Connections::new(&uri, tls).unwrap();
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
