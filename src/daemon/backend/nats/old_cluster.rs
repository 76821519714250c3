//! Refuses what a cluster of NATS 2.9 cannot keep. Two compare-and-sets of one record that reach it
//! together can both succeed. A single server, or a stream with one replica, has no such fault.

use super::streams::{Stream, Streams};
use crate::config::PoolSettings;
use crate::daemon::task::Result;

/// Names a setting of this pool that rests on only one of them succeeding, if it has one.
pub fn needs_atomic_swap(name: &str, pool: &PoolSettings) -> Option<String> {
    let what = match pool {
        PoolSettings { shared: false, .. } => return None,
        PoolSettings { total_workers: Some(_), .. } => "total_workers",
        PoolSettings { total_rate: Some(_), .. } => "total_rate",
        _ if pool.config.is_fair_to_keys() => "the settings for keys",
        _ => return None,
    };
    Some(format!("{what} of pool {name}"))
}

pub struct OldCluster {
    version: String,
}

impl OldCluster {
    /// The cluster, if a pool's streams are replicated on such a one, or would be.
    pub async fn of(streams: &Streams) -> Result<Option<Self>> {
        let client = streams.connection.client().await?;
        if client.is_server_compatible(2, 10, 0) {
            return Ok(None);
        }
        let server = client.server_info();
        let is_replicated = match streams.info(Stream::Notes).await? {
            Some(info) => info.config.num_replicas > 1,
            None => {
                server.connect_urls.len() > 1 && streams.connection.settings.replicas != Some(1)
            }
        };
        Ok(is_replicated.then_some(Self { version: server.version }))
    }

    pub fn refusal(&self, what: &str) -> String {
        format!(
            "a cluster of NATS {} cannot enforce {what}, since its compare-and-set is not atomic; \
             upgrade NATS to 2.10 or later, or do without",
            self.version
        )
    }
}
