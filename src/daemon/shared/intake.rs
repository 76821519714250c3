//! How many shared tasks this machine can start now.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::Notify;

use super::feed::{self, Demand, Lease, Source};
use super::lock;
use super::share::Share;

/// The most tasks that have run and whose outcome NATS has yet to store.
const MOST_UNREPORTED: usize = 2048;
/// How often the room is looked at while nothing signals its return, with a `rate` and without.
const LOOK: (Duration, Duration) = (Duration::from_millis(10), Duration::from_millis(100));

/// The messages that this daemon holds.
#[derive(Default)]
pub struct Intake {
    /// By number, each with the signal that its task may have been cancelled.
    pub held: HashMap<u64, Arc<Notify>>,
    /// Those that have or are about to get a worker, by class.
    seated: HashMap<Arc<str>, usize>,
    /// The starts that `rate` has left, and when that was. The pool enforces the rate; this
    /// keeps the daemon from holding tasks that another machine could start.
    allowance: Option<(f64, Instant)>,
}

/// A worker that is kept for a pulled task.
pub struct Seat {
    share: Arc<Share>,
    source: Arc<str>,
    /// Whether the task started, and so counts against `rate`.
    pub used: bool,
}

impl Drop for Seat {
    fn drop(&mut self) {
        let mut intake = lock(&self.share.intake);
        intake.seated.entry(self.source.clone()).and_modify(|seated| *seated -= 1);
        if let Some((starts, _)) = intake.allowance.as_mut().filter(|_| !self.used) {
            *starts += 1.0;
        }
        drop(intake);
        self.share.freed.notify_one();
    }
}

impl Demand for Arc<Share> {
    fn sources(&self) -> Arc<Vec<String>> {
        self.sources.load_full()
    }

    fn room(&self) -> usize {
        let Some(pool) = self.host.pool().filter(|pool| self.is_pulling() && !pool.is_closed())
        else {
            return 0;
        };
        let (settings, stats) = (self.settings.load(), pool.stats());
        let config = &settings.config;
        let workers = match stats.held_for {
            Some(_) => 0,
            None if self.host.breaker().reason().is_some() => config.workers.min(1),
            None => config.workers,
        };
        let mut intake = lock(&self.intake);
        let seated: usize = intake.seated.values().sum();
        // The backlog from before `shared` changed goes first, on whichever side it is.
        let busy = if settings.shared { seated.max(stats.running + stats.queued) } else { seated };
        let unreported = intake.held.len().saturating_sub(seated);
        let room = workers.saturating_sub(busy).min(MOST_UNREPORTED.saturating_sub(unreported));
        intake.allowance = config.rate.map(|rate| {
            let (per_second, burst) =
                (rate.starts / rate.per.as_secs_f64(), f64::from(config.burst));
            let now = Instant::now();
            let (starts, then) = intake.allowance.unwrap_or((burst, now));
            let most = burst + per_second * (2 * LOOK.0).as_secs_f64();
            ((starts + per_second * (now - then).as_secs_f64()).min(most), now)
        });
        intake.allowance.map_or(room, |(starts, _)| room.min(starts as usize))
    }

    fn changed(&self) -> (&Notify, Duration) {
        (&self.freed, if self.settings.load().config.rate.is_some() { LOOK.0 } else { LOOK.1 })
    }

    fn choose(&self, open: &[&Source]) -> (usize, usize) {
        let intake = lock(&self.intake);
        let running = |class: &str| intake.seated.get(class).copied().unwrap_or_default();
        feed::choose(&self.settings.load().config, open, running)
    }

    fn weight(&self, class: &str) -> u32 {
        feed::weight(&self.settings.load().config, class)
    }

    fn take(&self, lease: Lease) {
        let mut intake = lock(&self.intake);
        // After an absence of NATS, a task that still runs here may be handed out again.
        if intake.held.contains_key(&lease.seq) {
            return;
        }
        let nudge = intake.held.entry(lease.seq).or_default().clone();
        *intake.seated.entry(lease.source.clone()).or_default() += 1;
        if let Some((starts, _)) = &mut intake.allowance {
            *starts -= 1.0;
        }
        drop(intake);
        self.host.breaker().set_backlog_elsewhere(lease.has_followers);
        let seat = Seat { share: self.clone(), source: lease.source.clone(), used: false };
        self.daemon.work.spawn(self.clone().carry(lease, seat, nudge));
    }
}
