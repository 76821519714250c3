//! Watches the pools over time, for recent rates, charts and advice.

mod advice;
mod keys;
mod sample;
mod shared;
mod slowdown;
mod trend;

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::time::MissedTickBehavior;

use self::advice::Findings;
use self::sample::{PERIOD, Sample, latency};
use self::slowdown::Baseline;
use self::trend::Trend;
use super::engine::{Engine, PoolView};
use super::wire::{
    Adaptive, CallbackStatus, Draining, History, Hold, LimitedBy, Point, Pool, Setbacks, Timestamp,
    Totals,
};
use crate::sched::ADAPTIVE_OWNER;
use crate::{AdaptiveStats, Stats};

/// Samples that "recent" spans.
const WINDOW: usize = 10;
/// Points in a pool's history.
const POINTS: usize = 300;
/// How long a slowdown lasts before it is logged.
const LOG_AFTER: Duration = Duration::from_secs(2);
/// The shortest time between two lines about one kind of trouble in one pool.
const LOG_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Monitor(Mutex<HashMap<String, Track>>);

/// One pool's past.
struct Track {
    /// The oldest first, and never empty.
    samples: Vec<Sample>,
    points: VecDeque<Point>,
    /// The setbacks that there had been before each point, and by the last.
    setbacks: VecDeque<Setbacks>,
    trend: Trend,
    baseline: Baseline,
    /// When a slowdown was logged, until its end has been.
    logged_slow: Option<Instant>,
    /// When refused submits were last logged, and how many there had been by then.
    logged_refusals: (Option<Instant>, u64),
    /// When an adaptive limit was last logged, and what it was.
    logged_limit: Option<(Instant, usize)>,
}

impl Track {
    fn new(first: Sample) -> Self {
        let (points, trend, baseline, logged_slow, logged_limit) = Default::default();
        let logged_refusals = (None, first.stats.totals.rejected.total());
        let setbacks = [Setbacks::default()].into();
        Self {
            samples: vec![first],
            points,
            setbacks,
            trend,
            baseline,
            logged_slow,
            logged_limit,
            logged_refusals,
        }
    }

    fn add(&mut self, now: Sample) {
        let last = &self.samples[self.samples.len() - 1];
        if self.baseline.freeze(std::slice::from_ref(last), &now).is_none() {
            self.trend.observe(&last.stats, &now.stats, now.at.duration_since(last.at));
        }
        self.baseline.observe(&self.samples, &now);
        let Stats { generation, workers, limit, running, queued, .. } = now.stats;
        let (at, recent) = (Timestamp::now(), now.since(last));
        if self.points.len() == POINTS {
            self.points.pop_front();
            self.setbacks.pop_front();
        }
        self.setbacks.push_back(now.setbacks(Setbacks::default()));
        self.points.push_back(Point { at, generation, workers, limit, running, queued, recent });
        if self.samples.len() == WINDOW {
            self.samples.remove(0);
        }
        self.samples.push(now);
    }

    fn log_slowdown(&mut self, view: &PoolView, now: &Sample) {
        let pool = view.pool.name();
        let is_measurable =
            view.hold.is_none() && self.baseline.freeze(&self.samples, now).is_none();
        match (self.baseline.slowdown(&self.samples, now), self.logged_slow) {
            (Some(slowdown), None) if self.baseline.slow_for() >= LOG_AFTER => {
                tracing::warn!(
                    pool,
                    "{pool}: {}",
                    advice::slow(slowdown, view.handler, now.stats.adaptive, &view.pool.config())
                );
                self.logged_slow = Some(now.at);
            }
            // A pool that is held, or has nothing to do, is not known to be quick again.
            (None, Some(logged)) if now.at - logged >= LOG_INTERVAL && is_measurable => {
                if let Some(run) = now.since(&self.samples[self.samples.len() - 1]).run {
                    tracing::info!(
                        pool,
                        "{pool}: run time is now {}",
                        advice::time(run.mean_seconds)
                    );
                    self.logged_slow = None;
                }
            }
            _ => {}
        }
    }

    /// Logs an adaptive limit that has doubled or halved.
    fn log_limit(&mut self, pool: &str, now: &Sample) {
        let Some(AdaptiveStats { limit, reason, moved_ago: Some(_), .. }) = now.stats.adaptive
        else {
            return;
        };
        let is_news = |(at, was): (Instant, usize)| {
            now.at - at >= LOG_INTERVAL / 2 && limit.max(was) >= 2 * limit.min(was) + 2
        };
        if self.logged_limit.is_none_or(is_news) {
            tracing::info!(pool, "{pool}: adaptive limit {limit}: {reason}");
            self.logged_limit = Some((now.at, limit));
        }
    }

    fn log_refusals(&mut self, view: &PoolView, now: &Sample) {
        let ((logged, before), total) = (self.logged_refusals, now.stats.totals.rejected.total());
        if total > before && logged.is_none_or(|logged| now.at - logged >= LOG_INTERVAL) {
            let (more, queued) = (total - before, now.stats.queued);
            let pool = view.pool.name();
            let (refused, tasks) = match (view.handler, &view.gate) {
                ("gate", _) => ("requests", ""),
                (_, Some(_)) => ("submits or requests", ""),
                (_, None) => ("submits", " tasks"),
            };
            tracing::warn!(
                pool,
                "{pool}: {refused} refused: {more}, with {queued}{tasks} queued; `hotpool status` \
                 says what to change"
            );
            self.logged_refusals = (Some(now.at), total);
        }
    }
}

/// The adaptive limit as it stands, which for the length of a step is not the one that was found.
fn adaptive(stats: &Stats, min_workers: usize) -> Option<Adaptive> {
    let AdaptiveStats { limit, uncounted, is_on_trial, reason, moved_ago, .. } = stats.adaptive?;
    let found = (limit + uncounted).min(stats.workers.max(limit));
    let is_in_force = stats.workers > 0 && stats.limited_by.is_none_or(|by| by == ADAPTIVE_OWNER);
    let limit = if is_in_force { stats.limit } else { found };
    let step =
        (is_on_trial && limit != found).then(|| format!("a brief step from {found}, to measure; "));
    let beside = (uncounted > 0)
        .then(|| format!("{uncounted} more for the tasks that run on while others are quick; "));
    Some(Adaptive {
        limit,
        min_workers,
        reason: format!("{}{}{reason}", step.unwrap_or_default(), beside.unwrap_or_default()),
        moved_seconds_ago: moved_ago.map(|ago| ago.as_secs_f64()),
    })
}

fn sample_of(view: &PoolView) -> Sample {
    let (timeouts, idle) = (view.downstream.timeouts, view.idle_requests());
    Sample { at: Instant::now(), stats: view.stats(), timeouts, idle }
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

    /// Starts following the pools that are new, and forgets those that are gone.
    pub fn follow(&self, pools: &[PoolView]) {
        let mut tracks = self.0.lock();
        let mut old = std::mem::take(&mut *tracks);
        tracks.extend(pools.iter().map(|view| {
            let name = view.pool.name();
            old.remove_entry(name).unwrap_or_else(|| (name.into(), Track::new(sample_of(view))))
        }));
    }

    fn sample(&self, view: &PoolView) {
        let now = sample_of(view);
        if let Some(track) = self.0.lock().get_mut(view.pool.name()) {
            track.log_slowdown(view, &now);
            track.log_limit(view.pool.name(), &now);
            track.log_refusals(view, &now);
            if view.shared.is_some() {
                let recent = now.since(&track.samples[0]);
                view.note_arrivals(recent.accepted_per_second + recent.rejected_per_second);
            }
            track.add(now);
        }
    }

    pub fn history(&self, pool: &str) -> History {
        let points = self.0.lock().get(pool).map(|track| track.points.iter().cloned().collect());
        History { points: points.unwrap_or_default() }
    }

    /// The pool as it is now, with its recent past and what that suggests.
    pub fn describe(&self, view: &PoolView) -> Pool {
        let (now, config) = (sample_of(view), view.pool.config());
        let past = |track: &Track| {
            let last = &track.samples[track.samples.len() - 1];
            let findings = Findings {
                stuck_for: track.baseline.stuck_for(last, &now).as_secs_f64(),
                freeze: track.baseline.freeze(&track.samples, &now).map(|gap| gap.as_secs_f64()),
                usual_run: track.baseline.usual(),
                slowdown: track.baseline.slowdown(&track.samples, &now),
                futile_grow: track.trend.futile_grow(),
                resize: now.resize_within(&track.samples),
                ..Findings::default()
            };
            (now.since(&track.samples[0]), findings)
        };
        let (recent, findings) = self.0.lock().get(view.pool.name()).map(past).unwrap_or_default();
        let earlier = self.0.lock().get(view.pool.name()).map(|track| track.setbacks[0]);
        let setbacks = now.setbacks(earlier.unwrap_or_default());
        let Sample { stats, .. } = now;
        let draining = stats.draining.iter().map(|old| Draining {
            generation: old.generation,
            running: old.running,
            oldest_seconds: old.oldest.as_secs_f64(),
        });
        let remaining_seconds = stats.held_for.map(|left| left.as_secs_f64());
        let (totals, keys) = (stats.totals, view.keys(keys::LISTED));
        let mut pool = Pool {
            name: view.pool.name().into(),
            handler: view.handler.into(),
            gate: view.gate.clone(),
            generation: stats.generation,
            workers: stats.workers,
            paused: config.is_paused(),
            limit: stats.limit,
            limited_by: stats
                .limited_by
                .map(|owner| LimitedBy { owner: owner.into(), reason: view.limit_reason(owner) }),
            adaptive: adaptive(&stats, config.min_workers),
            queue: config.queue,
            when_full: config.when_full.as_str().into(),
            max_payload: view.max_payload,
            max_output: view.max_output,
            running: stats.running,
            queued: stats.queued,
            queued_at_gate: view.queued_at_gate().min(stats.queued),
            scheduled: stats.scheduled,
            blocked: stats.blocked,
            caller_running: stats.caller_running,
            removed: view.removed,
            draining: stats.draining.len(),
            old_generations: draining.collect(),
            hold: view.hold.clone().map(|reason| Hold { reason, remaining_seconds }),
            keys: keys::describe(view, keys.busiest),
            held_keys: keys::describe(view, keys.held),
            key_count: keys.active_count,
            held_key_count: keys.held_count,
            shared: view.shared.as_ref().map(|shared| shared::describe(shared, stats.running)),
            callbacks: CallbackStatus {
                undelivered: view.undelivered.count,
                undelivered_bytes: view.undelivered.bytes,
                given_up: view.callbacks.given_up,
                failing: view.callbacks.failing.clone(),
            },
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
            setbacks,
            recent,
            advice: Vec::new(),
        };
        // Tasks longer than the window leave none to measure within it.
        let run = pool.recent.run.or_else(|| latency(&stats.run)).map(|run| run.mean_seconds);
        let downstream = view.downstream.clone();
        let fleet = view.shared.as_ref().map(shared::Fleet::of).unwrap_or_default();
        let findings = Findings { run, downstream, fleet, adaptive: stats.adaptive, ..findings };
        pool.advice =
            [view.worker_notes.clone(), advice::advise(&pool, &config, &findings)].concat();
        pool
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn status_gives_one_limit_during_a_trial_step() {
        let (reason, moved_ago) = (crate::LimitReason::Edited, None);
        let shown = |limit, owner, is_on_trial| {
            let (wants_more, wants_fewer) = (false, false);
            let found = AdaptiveStats {
                uncounted: 0,
                limit: 11,
                is_on_trial,
                reason,
                moved_ago,
                wants_more,
                wants_fewer,
            };
            let (adaptive, limited_by) = (Some(found), Some(owner));
            let stats = Stats { workers: 64, limit, limited_by, adaptive, ..Stats::default() };
            let shown = super::adaptive(&stats, 1).unwrap();
            (shown.limit, shown.reason.contains("step from 11"))
        };
        assert_eq!(shown(16, ADAPTIVE_OWNER, true), (16, true));
        assert_eq!(shown(8, ADAPTIVE_OWNER, false), (8, false));
        assert_eq!(shown(11, ADAPTIVE_OWNER, true), (11, false));
        assert_eq!(shown(2, "downstream", true), (11, false));
    }
}
