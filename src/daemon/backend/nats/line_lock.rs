//! Lets one daemon at a time count a key's line and add to it, to keep it within `queue_per_key`.
//!
//! A compare-and-set on the line's own subject would need no lock. But once the last of a subject's
//! messages has been deleted, the replicas of NATS 2.10.27 disagree on which is now the last. Each
//! judges such a write for itself, so they would come to hold different backlogs.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use async_nats::jetstream::message::PublishMessage;
use tokio::time::sleep;

use super::backlog::Backlog;
use super::connection::{AGAIN, away};
use super::streams::Stream;
use crate::daemon::backend::interface::Deadline;
use crate::daemon::task::Result;

/// The first word of the subject of a lock.
pub const LOCK: &str = "lock";
/// The shortest and the longest wait before another try.
const RETRY: (Duration, Duration) = (Duration::from_millis(1), Duration::from_millis(50));
/// A holder that is well is waited for this long, even past the submitter's deadline.
const HOLD: Duration = Duration::from_secs(1);
/// A lock that is this old is taken over. That is within the default `submit_timeout`.
const LEFT: Duration = Duration::from_secs(4);
/// The most tries to give a lock up. One that is left is taken over.
const RELEASES: usize = 40;

/// It is given up soon after it is dropped.
pub struct LineLock {
    backlog: Arc<Backlog>,
    seq: u64,
    asked: Instant,
}

impl LineLock {
    /// Takes over from a holder that has had the lock for [`LEFT`], and at once from this daemon,
    /// whose submitters of one key come one at a time.
    pub async fn take(backlog: &Arc<Backlog>, line: &str, deadline: Deadline) -> Result<Self> {
        let (streams, rest) = (backlog.streams(), format!("{LOCK}.{line}"));
        let own = backlog.share.id.to_string();
        let (mut seen, mut since, mut last) = (0, Instant::now(), 0);
        let began = since;
        loop {
            let (asked, message) = (Instant::now(), PublishMessage::build());
            let message = message.payload(own.clone().into());
            // A lock is not worth the spare bytes that `save` would give up for it.
            let subject = streams.subject(Stream::Lines, &rest);
            let sent =
                streams.connection.send(subject, message.expected_last_subject_sequence(last));
            if let Some(seq) = sent.await?.await? {
                return Ok(Self { backlog: backlog.clone(), seq, asked });
            }
            let lock = streams.last(Stream::Lines, &rest).await?;
            let found = lock.as_ref().map_or(0, |lock| lock.sequence);
            if found != seen {
                (seen, since) = (found, Instant::now());
            }
            let held = since.elapsed();
            // Its age serves submitters that may not wait long. The clocks may differ, so it must
            // also be seen to stay.
            let is_left = lock.is_some_and(|lock| {
                let is_old = SystemTime::from(lock.time).elapsed().is_ok_and(|age| age > LEFT);
                lock.payload == own || held > if is_old { HOLD } else { LEFT }
            });
            let is_late =
                deadline.has_passed() || backlog.runner.shutdown().stopping.is_cancelled();
            let is_stuck = held > HOLD && (!is_left || last == found);
            if is_late && (is_stuck || began.elapsed() > LEFT + HOLD) {
                return Err(away("another daemon has the lock on this key's line"));
            }
            last = if is_left { found } else { 0 };
            sleep(held.clamp(RETRY.0, RETRY.1)).await;
        }
    }

    /// Whether a write that is sent now has time to arrive before anybody takes over.
    pub fn is_fresh(&self) -> bool {
        self.asked.elapsed() < LEFT / 2
    }
}

impl Drop for LineLock {
    fn drop(&mut self) {
        let (backlog, seq) = (self.backlog.clone(), self.seq);
        self.backlog.runner.shutdown().work.spawn(async move {
            for _ in 0..RELEASES {
                let released = backlog.streams().delete(Stream::Lines, seq).await;
                if released.is_ok() || backlog.runner.shutdown().stopping.is_cancelled() {
                    return;
                }
                sleep(AGAIN).await;
            }
        });
    }
}
