//! The metrics: the library's, and those that only the daemon has.

use std::fmt;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, NoLabelSet};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;

use crate::daemon::engine::{Engine, PoolView};
use crate::daemon::task::Scope;
use crate::metrics::{PoolMetrics, ReloadMetrics};
use crate::reload::Reloader;

/// The metrics of the pools in `scope`, and those of the daemon as a whole.
pub fn registry(engine: &Engine, reloader: &Reloader, scope: Scope) -> Registry {
    let (mut registry, own) = (Registry::default(), DaemonMetrics(engine.clone(), scope));
    let (source, reloader) = (own.clone(), reloader.clone());
    let pools = move || source.pools().into_iter().map(|view| (view.stats(), view.pool)).collect();
    registry.register_collector(Box::new(PoolMetrics::with_stats(pools)));
    registry.register_collector(Box::new(own));
    registry.register_collector(Box::new(ReloadMetrics::new(move || reloader.status())));
    registry
}

/// A metric's name, its help, its type, and its value for a pool.
type Metric = (&'static str, &'static str, MetricType, fn(&PoolView) -> u64);

const BY_POOL: [Metric; 3] = [
    ("worker_pool_undelivered", "Outcomes that wait for a callback.", MetricType::Gauge, |view| {
        view.undelivered.count
    }),
    ("worker_pool_undelivered_bytes", "The size of those outcomes.", MetricType::Gauge, |view| {
        view.undelivered.bytes
    }),
    ("worker_pool_given_up", "Deliveries to a callback given up.", MetricType::Counter, |view| {
        view.callbacks.given_up
    }),
];

#[derive(Clone)]
struct DaemonMetrics(Engine, Scope);

impl DaemonMetrics {
    fn pools(&self) -> Vec<PoolView> {
        self.0.pools().into_iter().filter(|view| self.1.has_pool(view.pool.name())).collect()
    }
}

impl Collector for DaemonMetrics {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let (pools, (bytes, size)) = (self.pools(), self.0.backlog());
        for (name, help, value) in [
            (
                "worker_pool_backlog_bytes",
                "Unfinished tasks and undelivered callbacks on disk.",
                bytes,
            ),
            ("worker_pool_backlog_size_bytes", "The limit on those, backlog_size.", size),
        ] {
            encoder.encode_descriptor(name, help, None, MetricType::Gauge)?.encode_gauge(&value)?;
        }
        for (name, help, kind, value) in BY_POOL {
            let mut family = encoder.encode_descriptor(name, help, None, kind)?;
            for view in &pools {
                let labels = [("pool", view.pool.name())];
                let (mut metric, value) = (family.encode_family(&labels)?, value(view));
                match kind {
                    MetricType::Counter => {
                        metric.encode_counter::<NoLabelSet, _, u64>(&value, None)
                    }
                    _ => metric.encode_gauge(&value),
                }?;
            }
        }
        Ok(())
    }
}

impl fmt::Debug for DaemonMetrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DaemonMetrics").finish_non_exhaustive()
    }
}
