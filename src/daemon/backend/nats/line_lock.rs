//! Lets one daemon at a time count a key's line and add to it, so that `queue_per_key` is exact.
//!
//! A compare-and-set on the line's own subject would need no lock. But once the last of a subject's
//! messages has been deleted, the replicas of NATS 2.10.27 disagree on which is now the last. Each
//! judges such a write for itself, so they would come to hold different backlogs.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::backlog::Backlog;
use super::connection::PATIENCE;
use super::streams::Stream;
use crate::daemon::task::Result;

/// The first word of the subject of a lock.
pub const LOCK: &str = "lock";
/// The shortest and the longest wait before another try.
const RETRY: (Duration, Duration) = (Duration::from_millis(1), Duration::from_millis(50));

/// It is given up soon after it is dropped.
pub struct LineLock {
    backlog: Arc<Backlog>,
    seq: u64,
}

impl LineLock {
    /// Takes over from a holder that has had the lock for longer than a request to NATS can last.
    pub async fn take(backlog: &Arc<Backlog>, line: &str) -> Result<Self> {
        let (streams, subject) = (backlog.streams(), format!("{LOCK}.{line}"));
        let (mut holder, mut since) = (0, Instant::now());
        loop {
            let last = if since.elapsed() > PATIENCE { holder } else { 0 };
            if let Some(seq) = streams.save(&subject, last, &()).await? {
                return Ok(Self { backlog: backlog.clone(), seq });
            }
            let (found, ()) = streams.load(&subject).await?;
            if found != holder {
                (holder, since) = (found, Instant::now());
            }
            if found > 0 {
                tokio::time::sleep(since.elapsed().clamp(RETRY.0, RETRY.1)).await;
            }
        }
    }
}

impl Drop for LineLock {
    fn drop(&mut self) {
        let (streams, seq) = (self.backlog.streams().clone(), self.seq);
        let work = &self.backlog.runner.shutdown().work;
        work.spawn(async move { drop(streams.delete(Stream::Lines, seq).await) });
    }
}
