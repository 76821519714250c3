//! Everything that requests are answered from.

use std::net::SocketAddr;
use std::sync::Arc;

use prometheus_client::registry::Registry;

use crate::daemon::engine::Engine;
use crate::daemon::monitor::Monitor;
use crate::daemon::wire::Timestamp;
use crate::reload::Reloader;

pub struct Context {
    pub engine: Engine,
    pub reloader: Reloader,
    pub monitor: Arc<Monitor>,
    pub metrics: Registry,
    /// The TCP address that was really bound.
    pub listen: Option<SocketAddr>,
    pub started_at: Timestamp,
}

/// How a route's function takes the context.
pub type Daemon = axum::extract::State<Arc<Context>>;
