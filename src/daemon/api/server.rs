//! Speaks HTTP on each connection, and learns who is calling before a request reaches the router.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::response::IntoResponse;
use hyper::Request;
use hyper::body::Incoming;
use hyper::header::{CONNECTION, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use rustix::net::sockopt;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::TlsAcceptor;
use tower_service::Service;

use super::connection::{Client, Connections, Transport, Turn};
use super::context::ApiContext;
use super::reply::{Answer, Response};
use super::socket::Socket;
use super::{handshake, routes};
use crate::daemon::access::{Access, bearer, check_origin};
use crate::daemon::engine::Engine;
use crate::daemon::monitor::Monitor;
use crate::daemon::wire::Timestamp;
use crate::reload::Reloader;

/// It also bounds what hyper queues for a client that does not read, which is otherwise 400 KiB.
const MAX_HEADER_BYTES: usize = 32 * 1024;
/// The silence after which TCP asks whether a client's machine is still there, and asks again.
const KEEPALIVE: Duration = Duration::from_secs(10);

pub struct Api {
    router: Router,
    public_paths: BTreeSet<String>,
    access: Arc<Access>,
    pub connections: Arc<Connections>,
}

impl Api {
    /// `listen` is the TCP address that was really bound.
    pub fn new(
        engine: Engine,
        reloader: Reloader,
        monitor: Arc<Monitor>,
        access: Arc<Access>,
        listen: Option<SocketAddr>,
    ) -> Arc<Self> {
        let service = &reloader.settings().service;
        let connections = Connections::new(service.max_connections, service.client_timeout);
        let (started_at, public_paths) = (Timestamp::now(), routes::public_paths());
        let context =
            ApiContext { engine, reloader, monitor, access: access.clone(), listen, started_at };
        Arc::new(Self { router: routes::router(context), public_paths, access, connections })
    }

    /// Waits for room for a connection, then serves it in the background.
    pub async fn admit(
        self: Arc<Self>,
        mut stream: impl AsyncRead + AsyncWrite + AsFd + Unpin + Send + 'static,
        transport: Transport,
    ) {
        let (client, place) = self.connections.open(transport).await;
        tokio::spawn(async move {
            if transport == Transport::Tcp {
                let _ = keep_alive(&stream);
            }
            let ended_well = match self.access.tls().filter(|_| transport == Transport::Tcp) {
                // Boxed, so that a plain connection does not pay for the state of TLS.
                Some(tls) => Box::pin(self.serve_tls(tls, &mut stream, &client)).await,
                None => self.serve(&mut stream, &client).await,
            };
            drop(client);
            self.connections.finish(place, ended_well.then_some(stream)).await;
        });
    }

    /// A client that stalls in its handshake is cut off as any silent one is, or sooner if its
    /// place is needed.
    async fn serve_tls(
        &self,
        tls: TlsAcceptor,
        stream: &mut (impl AsyncRead + AsyncWrite + Unpin + Send),
        client: &Arc<Client>,
    ) -> bool {
        let accepted = tokio::select! {
            accepted = handshake::accept(tls, stream) => accepted,
            () = client.timed_out() => return false,
            () = self.connections.crowded_out() => return false,
        };
        match accepted {
            Ok(mut stream) => self.serve(&mut stream, client).await,
            Err(error) => error.kind() == ErrorKind::InvalidData,
        }
    }

    /// Says whether the client may have a last answer to read.
    async fn serve(
        &self,
        stream: &mut (impl AsyncRead + AsyncWrite + Unpin + Send),
        client: &Arc<Client>,
    ) -> bool {
        let revoked = self.access.revoked(|| client.caller().ok());
        let service = service_fn(|request| self.answer(client, request));
        let http = http1::Builder::new()
            .header_read_timeout(None)
            .half_close(true)
            .max_header_size(MAX_HEADER_BYTES)
            .max_buf_size(MAX_HEADER_BYTES)
            .serve_connection(TokioIo::new(Socket::new(stream, client)), service);
        tokio::select! {
            biased;
            result = http => result.is_ok(),
            () = client.timed_out() => false,
            // No refusal is sent, since the request may have had its effect already.
            () = revoked, if client.transport == Transport::Tcp => false,
        }
    }

    async fn answer(
        &self,
        client: &Arc<Client>,
        request: Request<Incoming>,
    ) -> Result<Response, Infallible> {
        client.set_turn(Turn::DaemonHead);
        let mut response = self.route(client, request).await.into_response();
        client.set_turn(Turn::Client);
        if self.connections.ends_with(response.status()) {
            response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        }
        Ok(response)
    }

    async fn route(&self, client: &Arc<Client>, mut request: Request<Incoming>) -> Answer {
        client.set_caller(None);
        if !self.public_paths.contains(request.uri().path()) {
            check_origin(request.headers())?;
            client.set_caller(Some(match client.transport {
                Transport::Unix => self.access.owner(),
                Transport::Tcp => self.access.identify(bearer(request.headers())?)?,
            }));
        }
        request.extensions_mut().insert(client.clone());
        let Ok(response) = self.router.clone().call(request).await;
        Ok(routes::explain_method(response))
    }
}

/// A client that loses its power or its network says nothing, and could hold a `wait` for a year.
pub fn keep_alive(socket: &impl AsFd) -> rustix::io::Result<()> {
    sockopt::set_tcp_keepidle(socket, KEEPALIVE)?;
    sockopt::set_tcp_keepintvl(socket, KEEPALIVE)?;
    sockopt::set_socket_keepalive(socket, true)
}
