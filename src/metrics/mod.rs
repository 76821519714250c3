//! Prometheus metrics named `worker_pool_*`, for [`prometheus_client`].
//!
//! They are read from each pool's [`Stats`] at scrape time, so they cost a task nothing, and the
//! counters survive swaps. The only labels are `pool` and fixed sets of reasons and outcomes.
//!
//! ```
//! use hotpool::metrics::PoolMetrics;
//! use hotpool::{Config, Pool};
//! use prometheus_client::{encoding::text::encode, registry::Registry};
//!
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let pool = Pool::builder(Config::new(8)).name("mail").build()?;
//! let mut registry = Registry::default();
//! registry.register_collector(Box::new(PoolMetrics::new(move || vec![pool.clone()])));
//!
//! let mut text = String::new();
//! encode(&mut text, &registry)?;
//! assert!(text.contains(r#"worker_pool_workers{pool="mail"} 8"#));
//! # Ok(()) }
//! ```

#[cfg(feature = "reload")]
mod reload;

use std::fmt;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, MetricEncoder, NoLabelSet};
use prometheus_client::metrics::MetricType;
#[cfg(feature = "reload")]
pub use reload::ReloadMetrics;

use crate::{Histogram, Pool, Stats};

/// A collector of pools' metrics. Register one for all pools, which need distinct names.
pub struct PoolMetrics(Box<dyn Fn() -> Vec<(Stats, Pool)> + Send + Sync>);

impl PoolMetrics {
    /// Calls `pools` at each scrape, so that pools may come and go. A pool that the closure owns
    /// stays alive until the registry is dropped.
    pub fn new(pools: impl Fn() -> Vec<Pool> + Send + Sync + 'static) -> Self {
        Self::with_stats(move || pools().into_iter().map(|pool| (pool.stats(), pool)).collect())
    }

    /// Like [`new`](Self::new), for a program that adds to a pool's figures, as when part of its
    /// backlog is kept elsewhere.
    pub fn with_stats(pools: impl Fn() -> Vec<(Stats, Pool)> + Send + Sync + 'static) -> Self {
        Self(Box::new(pools))
    }
}

impl fmt::Debug for PoolMetrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PoolMetrics").finish_non_exhaustive()
    }
}

/// A metric's name after `worker_pool_`, its help, and where its value comes from.
type Metric<T> = (&'static str, &'static str, fn(&Pool, &Stats) -> T);

const GAUGES: [Metric<usize>; 12] = [
    ("workers", "The most tasks that the settings let run at once.", |_, s| s.workers),
    ("limit", "The limit on running tasks that is in force.", |_, s| s.limit),
    ("paused", "1 while the settings let no task start.", |pool, _| {
        pool.config().is_paused().into()
    }),
    ("running", "Tasks that hold a worker, in all generations.", |_, s| s.running),
    ("queue_limit", "The limit on queued tasks.", |pool, _| pool.config().queue),
    ("queued", "Tasks that wait for a worker.", |_, s| s.queued),
    ("scheduled", "Tasks that are delayed or backing off.", |_, s| s.scheduled),
    ("blocked", "Submitters that wait for room.", |_, s| s.blocked),
    ("caller_running", "Tasks that run outside the limit.", |_, s| s.caller_running),
    ("generation", "The current generation.", |_, s| s.generation as usize),
    ("draining_generations", "Old generations with running tasks.", |_, s| s.draining.len()),
    ("held", "1 while starts are held back.", |_, s| s.held_for.is_some().into()),
];

const COUNTERS: [Metric<u64>; 3] = [
    ("accept", "Tasks accepted.", |_, s| s.totals.accepted),
    ("retry", "Attempts after which the task went back to wait.", |_, s| s.totals.retried),
    ("caller_run", "Tasks started outside the limit.", |_, s| s.totals.caller_runs),
];

/// Counters with a second label, and that label's name.
type Split = (&'static str, Metric<Vec<(&'static str, u64)>>);

const SPLIT_COUNTERS: [Split; 2] = [
    (
        "reason",
        ("reject", "Submits refused.", |_, Stats { totals, .. }| {
            vec![
                ("full", totals.rejected.full),
                ("submit_timeout", totals.rejected.submit_timeout),
                ("closed", totals.rejected.closed),
                ("unknown_class", totals.rejected.unknown_class),
                ("deadlock", totals.rejected.deadlock),
                ("held", totals.rejected.held),
            ]
        }),
    ),
    (
        "outcome",
        ("end", "Tasks ended.", |_, Stats { totals, .. }| {
            vec![
                ("succeeded", totals.succeeded),
                ("failed", totals.failed),
                ("cancelled", totals.cancelled),
                ("dropped", totals.dropped),
                ("expired", totals.expired),
            ]
        }),
    ),
];

const HISTOGRAMS: [Metric<Histogram>; 2] = [
    ("wait_seconds", "The wait for a worker.", |_, s| s.wait.clone()),
    ("run_seconds", "The run time of each attempt.", |_, s| s.run.clone()),
];

impl Collector for PoolMetrics {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let pools = self.0();
        type Each<'a> = &'a dyn Fn(&mut MetricEncoder, &Pool, &Stats) -> fmt::Result;
        let mut family = |name: &str, help: &str, kind, each: Each| {
            let name = format!("worker_pool_{name}");
            let mut family = encoder.encode_descriptor(&name, help, None, kind)?;
            pools.iter().try_for_each(|(stats, pool)| each(&mut family, pool, stats))
        };
        for (name, help, value) in GAUGES {
            family(name, help, MetricType::Gauge, &|family, pool, stats| {
                family.encode_family(&[("pool", pool.name())])?.encode_gauge(&value(pool, stats))
            })?;
        }
        for (name, help, value) in COUNTERS {
            family(name, help, MetricType::Counter, &|family, pool, stats| {
                counter(family, &[("pool", pool.name())], value(pool, stats))
            })?;
        }
        for (label, (name, help, values)) in SPLIT_COUNTERS {
            family(name, help, MetricType::Counter, &|family, pool, stats| {
                values(pool, stats).into_iter().try_for_each(|(which, value)| {
                    counter(family, &[("pool", pool.name()), (label, which)], value)
                })
            })?;
        }
        for (name, help, value) in HISTOGRAMS {
            family(name, help, MetricType::Histogram, &|family, pool, stats| {
                let times = value(pool, stats);
                let (sum, count) = (times.sum().as_secs_f64(), times.count());
                let labels = [("pool", pool.name())];
                let mut series = family.encode_family(&labels)?;
                series.encode_histogram::<NoLabelSet>(sum, count, &doublings(&times), None)
            })?;
        }
        Ok(())
    }
}

fn counter(family: &mut MetricEncoder, labels: &[(&str, &str)], value: u64) -> fmt::Result {
    family.encode_family(&labels)?.encode_counter::<NoLabelSet, _, u64>(&value, None)
}

/// Merges the buckets into one for each doubling, from 131 µs to 37 minutes. Their bounds are
/// bounds of the histogram's own buckets, so each count is exact.
fn doublings(times: &Histogram) -> Vec<(f64, u64)> {
    let (mut merged, mut within) = (Vec::new(), 0);
    for (bound, count) in times.buckets() {
        within += count;
        if bound.as_nanos().is_power_of_two() && (17..=41).contains(&bound.as_nanos().ilog2()) {
            merged.push((bound.as_nanos() as f64 / 1e9, std::mem::take(&mut within)));
        }
    }
    merged.push((f64::INFINITY, within));
    merged
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_time_is_counted_once_under_the_least_bound_above_it() {
        let mut times = Histogram::default();
        for nanos in [1, 1_000_000, 1_100_000, 86_400_000_000_000] {
            times.record(nanos);
        }
        let used: Vec<_> = doublings(&times).into_iter().filter(|(_, count)| *count > 0).collect();
        assert_eq!(
            used,
            [(0.000131072, 1), (0.001048576, 1), (0.002097152, 1), (f64::INFINITY, 1)]
        );
    }
}
