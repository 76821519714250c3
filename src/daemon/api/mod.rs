//! The HTTP API. [`wire`](super::wire) lists its routes and types.

mod access;
mod batch;
mod connection;
mod dashboard;
mod openapi;
mod operate;
mod reply;
mod request;
mod routes;
mod tasks;

use std::net::SocketAddr;
use std::sync::Arc;

use crate::reload::Reloader;
pub use access::Token;
pub use connection::{Connections, Transport};
use prometheus_client::registry::Registry;

use super::engine::Engine;
use super::monitor::Monitor;
use super::wire::Timestamp;

/// Everything that requests are answered from.
pub struct Api {
    engine: Engine,
    reloader: Reloader,
    monitor: Arc<Monitor>,
    metrics: Registry,
    token: Token,
    listen: Option<SocketAddr>,
    started_at: Timestamp,
    pub connections: Connections,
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
        let metrics = operate::registry(&engine, &reloader);
        let started_at = Timestamp::now();
        Arc::new(Self {
            engine,
            reloader,
            monitor,
            metrics,
            token,
            listen,
            started_at,
            connections,
        })
    }
}
