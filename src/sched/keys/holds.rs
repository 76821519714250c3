//! The keys that start nothing for a while.

use super::expiring::Expiring;
use crate::sched::time::Time;

/// Each hold, and its end.
pub type Holds = Expiring<Time, Hold>;

#[derive(Default)]
pub struct Hold {
    /// The key's name, if that is known.
    pub name: Option<Box<str>>,
    /// From this time one task may start in spite of the hold.
    pub probe_at: Option<Time>,
}

impl Holds {
    /// When this key may next start a task, if it is held. That has passed if its probe is due.
    pub fn next_start(&self, hash: u64, now: Time) -> Option<Time> {
        let (until, hold) = self.get(hash).filter(|(until, _)| *until > now)?;
        Some(hold.probe_at.unwrap_or(*until))
    }

    /// One of the key's tasks starts.
    pub fn spend_probe(&mut self, hash: u64) {
        if let Some(hold) = self.value_mut(hash) {
            hold.probe_at = None;
        }
    }
}
