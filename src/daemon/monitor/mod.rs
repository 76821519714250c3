//! Watches the pools over time, for recent rates, charts and sizing advice.

mod advice;
mod trend;

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::{Histogram, Stats};
use tokio::time::MissedTickBehavior;

use self::trend::Trend;
use super::engine::{Engine, PoolView};
use super::wire::{
    Draining, History, Hold, Latency, Point, Pool, Recent, SharedStatus, Timestamp, Totals,
};

const PERIOD: Duration = Duration::from_secs(1);
/// Samples that "recent" spans.
const WINDOW: usize = 10;
/// Points in a pool's history.
const POINTS: usize = 300;

#[derive(Default)]
pub struct Monitor(Mutex<HashMap<String, Track>>);

struct Sample {
    at: Instant,
    stats: Stats,
}

impl Sample {
    fn of(view: &PoolView) -> Self {
        Self { at: Instant::now(), stats: view.stats() }
    }
}

/// One pool's past.
struct Track {
    /// Never empty.
    samples: VecDeque<Sample>,
    points: VecDeque<Point>,
    trend: Trend,
}

impl Monitor {
    pub fn start(engine: Engine) -> Arc<Self> {
        let monitor = Arc::new(Self::default());
        monitor.follow(&engine.pools());
        let sampler = monitor.clone();
        tokio::spawn(async move {
            let mut ticks = tokio::time::interval_at((Instant::now() + PERIOD).into(), PERIOD);
            ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
            loop {
                ticks.tick().await;
                let pools = engine.pools();
                sampler.follow(&pools);
                pools.iter().for_each(|view| sampler.sample(view));
            }
        });
        monitor
    }

    fn tracks(&self) -> MutexGuard<'_, HashMap<String, Track>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Starts following the pools that are new, and forgets those that are gone.
    pub fn follow(&self, pools: &[PoolView]) {
        let mut tracks = self.tracks();
        let mut old = std::mem::take(&mut *tracks);
        tracks.extend(pools.iter().map(|view| {
            old.remove_entry(view.pool.name()).unwrap_or_else(|| {
                let (samples, points, trend) =
                    ([Sample::of(view)].into(), VecDeque::new(), Trend::default());
                (view.pool.name().into(), Track { samples, points, trend })
            })
        }));
    }

    fn sample(&self, view: &PoolView) {
        let now = Sample::of(view);
        let mut tracks = self.tracks();
        let Some(Track { samples, points, trend }) = tracks.get_mut(view.pool.name()) else {
            return;
        };
        let last = &samples[samples.len() - 1];
        trend.observe(&last.stats, &now.stats, now.at.duration_since(last.at));
        let Stats { generation, workers, running, queued, .. } = now.stats;
        let (at, recent) = (Timestamp::now(), recent(last, &now));
        push_within(points, Point { at, generation, workers, running, queued, recent }, POINTS);
        push_within(samples, now, WINDOW);
    }

    pub fn history(&self, pool: &str) -> History {
        let points = self.tracks().get(pool).map(|track| track.points.iter().cloned().collect());
        History { points: points.unwrap_or_default() }
    }

    /// The pool as it is now, with its recent past and what that suggests.
    pub fn describe(&self, view: &PoolView) -> Pool {
        let (now, config) = (Sample::of(view), view.pool.config());
        let past = |track: &Track| (recent(&track.samples[0], &now), track.trend.futile_grow());
        let (recent, futile) = self.tracks().get(view.pool.name()).map(past).unwrap_or_default();
        let Sample { stats, .. } = now;
        let draining = stats.draining.iter().map(|old| Draining {
            generation: old.generation,
            running: old.running,
            oldest_seconds: old.oldest.as_secs_f64(),
        });
        let remaining_seconds = stats.held_for.map(|left| left.as_secs_f64());
        let totals = stats.totals;
        let mut pool = Pool {
            name: view.pool.name().into(),
            handler: view.handler.into(),
            generation: stats.generation,
            workers: stats.workers,
            queue: config.queue,
            when_full: config.when_full.as_str().into(),
            max_payload: view.max_payload,
            running: stats.running,
            queued: stats.queued,
            scheduled: stats.scheduled,
            blocked: stats.blocked,
            caller_running: stats.caller_running,
            removed: view.removed,
            draining: stats.draining.len(),
            old_generations: draining.collect(),
            hold: view.hold.clone().map(|reason| Hold { reason, remaining_seconds }),
            shared: view.shared.as_ref().map(|shared| SharedStatus {
                connected: shared.connected,
                backlog: shared.unfinished,
            }),
            totals: Totals {
                accepted: totals.accepted,
                rejected: totals.rejected.total(),
                succeeded: totals.succeeded,
                failed: totals.failed,
                cancelled: totals.cancelled,
                dropped: totals.dropped,
                expired: totals.expired,
                retried: totals.retried,
                caller_runs: totals.caller_runs,
            },
            recent,
            advice: Vec::new(),
        };
        // Tasks longer than the window leave none to measure within it.
        let run = pool.recent.run.or_else(|| latency(&stats.run)).map(|run| run.mean_seconds);
        pool.advice = advice::advise(&pool, &config, run, futile);
        pool
    }
}

fn push_within<T>(items: &mut VecDeque<T>, item: T, most: usize) {
    if items.len() == most {
        items.pop_front();
    }
    items.push_back(item);
}

fn recent(earlier: &Sample, now: &Sample) -> Recent {
    let window_seconds = now.at.duration_since(earlier.at).as_secs_f64();
    // One task in a pool's first millisecond is not a thousand a second.
    let rate = |count: fn(&crate::Totals) -> u64| {
        let more = count(&now.stats.totals).saturating_sub(count(&earlier.stats.totals));
        more as f64 / window_seconds.max(PERIOD.as_secs_f64())
    };
    Recent {
        window_seconds,
        accepted_per_second: rate(|totals| totals.accepted),
        rejected_per_second: rate(|totals| totals.rejected.total()),
        ended_per_second: rate(|totals| totals.ended()),
        failed_per_second: rate(|totals| totals.failed),
        wait: latency(&now.stats.wait.since(&earlier.stats.wait)),
        run: latency(&now.stats.run.since(&earlier.stats.run)),
    }
}

fn latency(times: &Histogram) -> Option<Latency> {
    Some(Latency {
        mean_seconds: times.mean()?.as_secs_f64(),
        p50_seconds: times.quantile(0.5)?.as_secs_f64(),
        p99_seconds: times.quantile(0.99)?.as_secs_f64(),
    })
}
