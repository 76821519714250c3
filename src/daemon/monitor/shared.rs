//! A shared backlog and its machines, as the API shows them and as advice counts them.

use crate::daemon::backend::SharedBacklog;
use crate::daemon::wire::{Machine, SharedStatus};

/// What advice needs to know of a shared pool's machines. The default is a pool of one machine.
#[derive(Default)]
pub struct Fleet {
    /// Whether NATS is away or the pool has an error, which then explains the backlog.
    pub is_in_trouble: bool,
    /// Whether this machine no longer shares the pool, and runs only its own tasks.
    pub is_on_its_own: bool,
    pub total_workers: Option<usize>,
    /// `total_rate` and this machine's share of it, in starts a second.
    pub total_rate: Option<(f64, f64)>,
    /// The other machines that are at work.
    pub others: Vec<Peer>,
    /// The tasks that are submitted to other machines each second, accepted or not.
    pub arrivals_elsewhere: f64,
}

pub struct Peer {
    /// Its own `workers`, and how many it can use now.
    pub workers: usize,
    pub usable: usize,
    /// The starts a second that it is allowed.
    pub rate: f64,
}

impl Fleet {
    pub fn of(shared: &SharedBacklog) -> Self {
        let list = &shared.machines;
        let own_rate = list.each.iter().find(|it| it.is_this).and_then(|it| it.rate_share);
        let heard = list.each.iter().filter(|it| !it.is_this && it.silent.is_none());
        let others = heard.clone().filter(|it| !it.is_held && it.wants > 0).map(|it| Peer {
            workers: it.workers,
            usable: it.wants.min(it.share.unwrap_or(usize::MAX)),
            rate: it.rate.into_iter().chain(it.rate_share).fold(f64::INFINITY, f64::min),
        });
        Self {
            is_in_trouble: !shared.connected
                || shared.error.is_some()
                || list.is_stale
                || list.lacks_lease,
            is_on_its_own: list.is_on_its_own,
            total_workers: list.total_workers,
            total_rate: list.total_rate.zip(own_rate),
            others: others.collect(),
            arrivals_elsewhere: heard.map(|it| it.arrivals).sum(),
        }
    }

    /// The tasks a second that the other machines serve, if each task takes `run` seconds.
    pub fn served_by_others(&self, run: f64) -> f64 {
        self.others.iter().map(|peer| (peer.usable as f64 / run).min(peer.rate)).sum()
    }
}

/// `running` is this machine's figure, which is fresher than what it last told the others.
pub fn describe(shared: &SharedBacklog, running: usize) -> SharedStatus {
    let machines = shared.machines.each.iter().map(|machine| Machine {
        name: machine.name.clone(),
        this: machine.is_this,
        workers: machine.workers,
        share: machine.share,
        rate_share: machine.rate_share,
        running: if machine.is_this { running } else { machine.running },
        held: machine.is_held,
        silent_seconds: machine.silent.map(|silent| silent.as_secs_f64()),
        reserved_seconds: machine.reserved_for.map(|left| left.as_secs_f64()),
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
