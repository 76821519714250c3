//! The places for requests that wait for a task, of which no key can take all.

use crate::daemon::places::{NoPlace, Place, Places};
use crate::daemon::task::{Result, TaskError};

/// A pool's name, and the key's own.
type Key = (String, String);

#[derive(Clone)]
pub struct Waiters(Places<Key>);

pub type Waiter = Place<Key>;

impl Waiters {
    pub fn new(most: usize) -> Self {
        Self(Places::new(most))
    }

    pub fn take(&self) -> Result<Waiter> {
        self.0.take(None).map_err(refusal)
    }

    pub fn take_for(&self, pool: &str, key: &str) -> Result<Waiter> {
        self.0.take(Some((pool.into(), key.into()))).map_err(refusal)
    }
}

fn refusal(why: NoPlace<Key>) -> TaskError {
    TaskError::Full(match why {
        NoPlace::AllTaken => {
            "too many requests are waiting for tasks; max_connections sets the limit".into()
        }
        NoPlace::HasShare((pool, key)) => format!(
            "{pool}: key {key:?} is full: its requests that wait have their share of max_connections"
        ),
    })
}
