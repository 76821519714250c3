//! A shared backlog and its machines, as the API shows them.

use crate::daemon::backend::SharedBacklog;
use crate::daemon::wire::{Machine, SharedStatus};

/// `running` is this machine's figure, which is fresher than what it last told the others.
pub fn describe(shared: &SharedBacklog, running: usize) -> SharedStatus {
    let machines = shared.machines.each.iter().map(|machine| Machine {
        name: machine.name.clone(),
        this: machine.is_this,
        workers: machine.workers,
        share: machine.share,
        rate_share: machine.rate_share,
        running: if machine.is_this { running } else { machine.running },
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
