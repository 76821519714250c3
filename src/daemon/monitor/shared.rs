//! A shared backlog and its machines, as the API shows them.

use crate::daemon::backend::SharedBacklog;
use crate::daemon::wire::{Machine, SharedStatus};

pub fn describe(shared: &SharedBacklog) -> SharedStatus {
    let machines = shared.machines.each.iter().map(|machine| Machine {
        name: machine.name.clone(),
        this: machine.is_this,
        workers: machine.workers,
        share: machine.share,
        rate_share: machine.rate_share,
        running: machine.running,
        silent_seconds: machine.silent.map(|silent| silent.as_secs_f64()),
    });
    SharedStatus {
        connected: shared.connected,
        backlog: shared.unfinished,
        error: shared.error.clone(),
        total_workers: shared.machines.total_workers,
        total_rate: shared.machines.total_rate,
        machines: machines.collect(),
        differences: shared.machines.differences.clone(),
    }
}
