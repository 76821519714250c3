//! One listener's gate, and the bounds on its connections.

use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use hyper::StatusCode;

use super::guard::{Exposure, Guard};
use super::route::Route;
use crate::config::ServiceSettings;
use crate::daemon::access::Access;
use crate::daemon::api::Connections;
use crate::daemon::engine::Engine;

pub struct Gate {
    pub route: ArcSwap<Route>,
    /// No connection takes a seat, so a silent one gives way whenever the places run out.
    pub connections: Arc<Connections>,
    engine: Engine,
    pub(super) guard: Guard,
    pub(super) client_timeout: Duration,
}

impl Gate {
    pub fn new(
        route: Arc<Route>,
        exposure: Exposure,
        (engine, access): (&Engine, &Arc<Access>),
        service: &ServiceSettings,
    ) -> Arc<Self> {
        Arc::new(Self {
            route: ArcSwap::new(route),
            connections: Connections::new(service.max_connections, service.client_timeout),
            engine: engine.clone(),
            guard: Guard { exposure, access: access.clone() },
            client_timeout: service.client_timeout,
        })
    }

    /// The route that has taken the place of `used`, if a reload has come since.
    pub(super) fn successor(&self, used: &Arc<Route>) -> Option<Arc<Route>> {
        self.engine.finish_swap();
        let latest = self.route.load();
        (!Arc::ptr_eq(&latest, used)).then(|| Arc::clone(&latest))
    }

    /// Whether each reply is now its connection's last.
    pub(super) fn is_closing(&self) -> bool {
        self.connections.ends_with(StatusCode::OK)
    }
}
