//! The graceful stop.

use std::pin::pin;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use super::{Engine, lock};
use crate::daemon::shared::Shared;

impl Engine {
    /// Stops accepting and starting, and lets running tasks finish until `stop_timeout` or `hurry`.
    /// Those that it then interrupts run again after the next start, at no cost in retries.
    pub async fn stop(&self, hurry: impl Future<Output = ()>) {
        let core = &self.0;
        core.stopping.store(true, SeqCst);
        for member in core.pools.members().values() {
            member.pool.close();
            member.resources.desk.breaker.stop(&member.pool);
        }
        for desk in core.desks(None) {
            lock(&desk.outboxes).values().for_each(|outbox| outbox.stop());
        }
        let settled = async {
            if let Some(shared) = &core.shared {
                shared.stop().await;
            }
            while core.attempts.load(SeqCst) > 0 {
                tokio::time::sleep(Duration::from_millis(2)).await;
            }
            core.context.close().await;
        };
        let interrupt = || {
            let running = core.attempts.load(SeqCst) + core.shared.as_ref().map_or(0, Shared::held);
            if running > 0 && !core.interrupt.is_cancelled() {
                tracing::warn!("interrupting {running} running, to run again after the next start");
            }
            core.interrupt.cancel();
        };
        let limit = *lock(&core.stop_timeout);
        let escalate = async {
            let mut hurry = pin!(hurry);
            let hurried = tokio::time::timeout(limit, &mut hurry).await.is_ok();
            interrupt();
            if !hurried {
                hurry.await;
            }
            core.context.hurry();
            std::future::pending().await
        };
        tokio::select! {
            () = settled => {}
            () = escalate => {}
        }
        core.journal.close().await;
        core.stopped.cancel();
    }
}
