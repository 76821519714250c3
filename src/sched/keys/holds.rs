//! The keys that start nothing for a while.

use super::expiring::Expiring;
use crate::sched::time::Time;

/// The end of each hold, and its key's name if that is known.
pub type Holds = Expiring<Time, Option<Box<str>>>;

impl Holds {
    /// The end of this key's hold, if that has yet to pass.
    pub fn until(&self, hash: u64, now: Time) -> Option<Time> {
        self.get(hash).map(|(until, _)| *until).filter(|until| *until > now)
    }
}
