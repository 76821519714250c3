//! Everything that requests are answered from.

use std::net::SocketAddr;
use std::sync::Arc;

use crate::daemon::access::Access;
use crate::daemon::budget::{Priority, Spool};
use crate::daemon::engine::Engine;
use crate::daemon::monitor::Monitor;
use crate::daemon::task;
use crate::daemon::wire::{StateName, Task, Timestamp};
use crate::reload::Reloader;

pub struct ApiContext {
    pub engine: Engine,
    pub reloader: Reloader,
    pub monitor: Arc<Monitor>,
    pub access: Arc<Access>,
    /// The TCP address that was really bound.
    pub listen: Option<SocketAddr>,
    pub started_at: Timestamp,
}

impl ApiContext {
    /// A task as the API shows it.
    pub fn show(&self, task: task::Task) -> Task {
        let is_running = task.state.name() == StateName::Running;
        Task {
            progress: is_running.then(|| self.engine.progress(&task.id)).flatten(),
            ..task.into()
        }
    }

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
pub type Daemon = axum::extract::State<Arc<ApiContext>>;
