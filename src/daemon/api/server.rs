//! Speaks HTTP on each connection, and checks access before a request reaches the router.

use std::convert::Infallible;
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
use tower_service::Service;

use super::access::{self, Token};
use super::connection::{Client, Connections, Transport, Turn};
use super::context::Context;
use super::reply::{Answer, Response};
use super::socket::Socket;
use super::{metrics, routes};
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
    token: Token,
    pub connections: Arc<Connections>,
}

impl Api {
    /// `listen` is the TCP address that was really bound.
    pub fn new(
        engine: Engine,
        reloader: Reloader,
        monitor: Arc<Monitor>,
        token: Token,
        listen: Option<SocketAddr>,
    ) -> Arc<Self> {
        let service = &reloader.settings().service;
        let connections = Connections::new(service.max_connections, service.client_timeout);
        let (metrics, started_at) = (metrics::registry(&engine, &reloader), Timestamp::now());
        let context = Context { engine, reloader, monitor, metrics, listen, started_at };
        Arc::new(Self { router: routes::router(context), token, connections })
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
            let service = service_fn(|request| self.answer(&client, request));
            let http = http1::Builder::new()
                .header_read_timeout(None)
                .half_close(true)
                .max_header_size(MAX_HEADER_BYTES)
                .max_buf_size(MAX_HEADER_BYTES)
                .serve_connection(TokioIo::new(Socket::new(&mut stream, &client)), service);
            let ended_well = tokio::select! {
                biased;
                result = http => result.is_ok(),
                () = client.timed_out() => false,
            };
            drop(client);
            self.connections.finish(place, ended_well.then_some(stream)).await;
        });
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
        if !routes::is_public(request.uri().path()) {
            access::check_origin(request.headers())?;
            if client.transport == Transport::Tcp {
                self.token.check(request.headers())?;
            }
        }
        request.extensions_mut().insert(client.clone());
        let Ok(response) = self.router.clone().call(request).await;
        Ok(routes::explain_method(response))
    }
}

/// A client that loses its power or its network says nothing, and could hold a `wait` for a year.
fn keep_alive(socket: &impl AsFd) -> rustix::io::Result<()> {
    sockopt::set_tcp_keepidle(socket, KEEPALIVE)?;
    sockopt::set_tcp_keepintvl(socket, KEEPALIVE)?;
    sockopt::set_socket_keepalive(socket, true)
}
