//! What one set of workers is started with, and what can change while they run.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use arc_swap::ArcSwap;

use crate::config::{ProcessSettings, Rollout};
use crate::daemon::handler::child::{Context, Launcher};

/// Workers share one of these from one restart to the next.
pub struct Spec {
    pub pool: Arc<str>,
    pub launcher: Arc<Launcher>,
    pub per_process: usize,
    pub context: Context,
    pub tuning: ArcSwap<Tuning>,
    /// Set for a restart until it is in effect. It needs a process to start, even with no `workers`.
    pub needs_proof: AtomicBool,
}

/// The settings that restart no worker.
pub struct Tuning {
    processes: usize,
    pub max_output: usize,
    pub max_tasks: u64,
    pub max_memory: Option<u64>,
    pub ready_timeout: Duration,
    pub kill_grace: Duration,
    pub rollout: Rollout,
}

impl Tuning {
    pub fn new(settings: &ProcessSettings, max_output: usize, workers: usize) -> Self {
        Self {
            processes: workers.div_ceil(settings.per_process).min(ProcessSettings::MAX_PROCESSES),
            max_output,
            max_tasks: settings.max_tasks.unwrap_or(u64::MAX),
            max_memory: settings.program.max_memory,
            ready_timeout: settings.ready_timeout,
            kill_grace: settings.program.kill_grace,
            rollout: settings.rollout,
        }
    }
}

impl Spec {
    /// How many processes are wanted.
    pub fn processes(&self) -> usize {
        self.tuning.load().processes.max(self.needs_proof.load(Relaxed).into())
    }

    /// Whether only a restart, and no setting, tells the two apart.
    pub fn starts_as(&self, other: &Self) -> bool {
        self.per_process == other.per_process
            && self.launcher.program.starts_as(&other.launcher.program)
    }
}
