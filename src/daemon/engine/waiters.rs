//! The places for requests that wait for a task, of which no key can take all.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::daemon::task::{Result, TaskError};

/// The places that each key has, by its pool's name and its own.
type ByKey = Arc<Mutex<HashMap<(String, String), usize>>>;

#[derive(Clone)]
pub struct Waiters {
    free: Arc<Semaphore>,
    by_key: ByKey,
}

/// A place, which is given back when this is dropped.
pub struct Waiter {
    _permit: OwnedSemaphorePermit,
    key: Option<(ByKey, (String, String))>,
}

impl Waiters {
    pub fn new(most: usize) -> Self {
        Self { free: Arc::new(Semaphore::new(most)), by_key: ByKey::default() }
    }

    pub fn take(&self) -> Result<Waiter> {
        let why = "too many requests are waiting for tasks; max_connections sets the limit";
        let permit = self.free.clone().try_acquire_owned();
        Ok(Waiter { _permit: permit.map_err(|_| TaskError::Full(why.into()))?, key: None })
    }

    /// A key gets another place only while it has fewer than are free.
    pub fn take_for(&self, pool: &str, key: &str) -> Result<Waiter> {
        let (mut waiter, name) = (self.take()?, (pool.to_owned(), key.to_owned()));
        let mut by_key = self.by_key.lock();
        let places = by_key.entry(name.clone()).or_default();
        if *places > self.free.available_permits() {
            return Err(TaskError::Full(format!(
                "{pool}: key {key:?} is full: its requests that wait have their share of max_connections"
            )));
        }
        *places += 1;
        waiter.key = Some((self.by_key.clone(), name));
        Ok(waiter)
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        let Some((by_key, name)) = &self.key else { return };
        let mut by_key = by_key.lock();
        match by_key.get_mut(name) {
            Some(places) if *places > 1 => *places -= 1,
            _ => _ = by_key.remove(name),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_key_takes_half_of_what_is_left_and_leaves_nothing_behind() {
        let waiters = Waiters::new(16);
        let fill = |key| Vec::from_iter(std::iter::from_fn(|| waiters.take_for("p", key).ok()));
        let places = ["a", "b", "c"].map(fill);
        assert_eq!(places.each_ref().map(Vec::len), [8, 4, 2]);
        drop(places);
        assert_eq!((waiters.by_key.lock().len(), waiters.free.available_permits()), (0, 16));
    }
}
