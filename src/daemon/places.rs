//! A number of places, of which no one holder can take all.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// The places that each holder has.
type Counts<H> = Arc<Mutex<HashMap<H, usize>>>;

#[derive(Clone)]
pub struct Places<H> {
    free: Arc<Semaphore>,
    counts: Counts<H>,
}

/// It is given back when this is dropped.
pub struct Place<H: Hash + Eq> {
    _permit: OwnedSemaphorePermit,
    holder: Option<(Counts<H>, H)>,
}

pub enum NoPlace<H> {
    AllTaken,
    HasShare(H),
}

impl<H: Hash + Eq + Clone> Places<H> {
    pub fn new(most: usize) -> Self {
        Self { free: Arc::new(Semaphore::new(most)), counts: Counts::default() }
    }

    pub fn free(&self) -> usize {
        self.free.available_permits()
    }

    /// A holder gets another place only while it has fewer than are free. `None` may have any.
    pub fn take(&self, holder: Option<H>) -> Result<Place<H>, NoPlace<H>> {
        let _permit = self.free.clone().try_acquire_owned().map_err(|_| NoPlace::AllTaken)?;
        let Some(holder) = holder else { return Ok(Place { _permit, holder: None }) };
        let mut counts = self.counts.lock();
        let count = counts.entry(holder.clone()).or_default();
        if *count > self.free() {
            return Err(NoPlace::HasShare(holder));
        }
        *count += 1;
        Ok(Place { _permit, holder: Some((self.counts.clone(), holder)) })
    }
}

impl<H: Hash + Eq> Drop for Place<H> {
    fn drop(&mut self) {
        let Some((counts, holder)) = &self.holder else { return };
        let mut counts = counts.lock();
        match counts.get_mut(holder) {
            Some(count) if *count > 1 => *count -= 1,
            _ => _ = counts.remove(holder),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_holder_takes_half_of_what_is_left_and_leaves_nothing_behind() {
        let places = Places::new(16);
        let fill = |holder| Vec::from_iter(std::iter::from_fn(|| places.take(holder).ok()));
        let taken = [Some("a"), Some("b"), None].map(fill);
        assert_eq!(taken.each_ref().map(Vec::len), [8, 4, 4]);
        drop(taken);
        assert_eq!((places.counts.lock().len(), places.free()), (0, 16));
    }
}
