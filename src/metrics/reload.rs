//! Metrics of the watched file.

use std::fmt;
use std::sync::Arc;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::DescriptorEncoder;
use prometheus_client::metrics::MetricType;

use crate::reload::Status;

/// A collector of `worker_pool_last_reload_successful` and `worker_pool_reload_total`.
pub struct ReloadMetrics(Box<dyn Fn() -> Arc<Status> + Send + Sync>);

impl ReloadMetrics {
    /// Calls `status` at each scrape.
    pub fn new(status: impl Fn() -> Arc<Status> + Send + Sync + 'static) -> Self {
        Self(Box::new(status))
    }
}

impl fmt::Debug for ReloadMetrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ReloadMetrics").finish_non_exhaustive()
    }
}

impl Collector for ReloadMetrics {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let status = self.0();
        let (name, help) = ("worker_pool_last_reload_successful", "0 if the file was refused.");
        let mut gauge = encoder.encode_descriptor(name, help, None, MetricType::Gauge)?;
        gauge.encode_gauge(&u32::from(status.error.is_none()))?;
        let (name, help) =
            ("worker_pool_reload", "Reloads that changed something or were refused.");
        let mut family = encoder.encode_descriptor(name, help, None, MetricType::Counter)?;
        super::counter(&mut family, &[("result", "applied")], status.applied)?;
        super::counter(&mut family, &[("result", "refused")], status.refused)
    }
}
