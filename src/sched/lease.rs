//! Leave to start tasks that runs out by itself, for a pool that shares a limit with other machines.

use super::limits::OwnerId;
use super::rate::TokenBucket;
use super::time::Time;

#[cfg_attr(not(feature = "daemon"), allow(dead_code))]
pub struct Lease {
    pub(super) owner: OwnerId,
    pub(super) until: Time,
    /// When it counts as lost. A lease with no starts in it is not, as long as it is renewed.
    pub(super) lapses: Time,
    pub(super) bucket: Option<TokenBucket>,
    pub(super) started: u64,
}

impl Lease {
    /// Whether a task may start. If only the rate says no, a deadline follows.
    pub fn allows(&self, now: Time) -> bool {
        now < self.until && self.bucket.as_ref().is_none_or(|bucket| bucket.has_one(now))
    }

    pub fn spend(&mut self, now: Time) {
        self.started += 1;
        self.bucket.as_mut().map(|bucket| bucket.take(now));
    }

    /// Notes whether a task could start but for this.
    pub fn set_awaited(&mut self, awaited: bool, now: Time) {
        if let Some(bucket) = &mut self.bucket {
            bucket.awaited = awaited && now < self.until;
        }
    }

    pub fn due(&self) -> Option<Time> {
        self.bucket.as_ref()?.due()
    }
}
