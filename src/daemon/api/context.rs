//! Everything that requests are answered from.

use std::net::SocketAddr;
use std::sync::Arc;

use prometheus_client::registry::Registry;

use crate::daemon::budget::{Priority, Spool};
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

impl Context {
    /// For a body or an answer, which moves at its client's pace.
    pub fn spool(&self) -> Spool {
        Spool::new(self.engine.budget, Priority::Client)
    }

    /// The same for the operator, who must be heard when memory is short and the disk hangs.
    pub fn vital_spool(&self) -> Spool {
        Spool::new(self.engine.budget, Priority::Operator)
    }
}

/// How a route's function takes the context.
pub type Daemon = axum::extract::State<Arc<Context>>;
