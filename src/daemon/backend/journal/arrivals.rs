//! The order in which submits under a `unique` name reached a pool.
//!
//! A submit can wait long for room, and a later one be decided first. A name is remembered only
//! while a submit under it is undecided.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::store::Seq;

#[derive(Default)]
pub struct Arrivals {
    count: AtomicU64,
    names: Mutex<HashMap<String, Name>>,
}

#[derive(Default)]
struct Name {
    undecided: usize,
    newest: Option<Newest>,
    taken: Arc<Notify>,
}

/// The last to arrive of the submits that have given their payload to a task.
#[derive(Clone)]
pub struct Newest {
    arrival: u64,
    pub seq: Seq,
    is_lost: Arc<AtomicBool>,
}

impl Newest {
    /// Whether its payload did not reach the disk. Any later write of the journal can tell.
    pub fn is_lost(&self) -> bool {
        self.is_lost.load(Acquire)
    }
}

/// Goes with the newest payload to the disk. Dropping it says that the payload did not get there.
pub struct Lead(Option<Arc<AtomicBool>>);

impl Lead {
    pub fn keep(mut self) {
        self.0 = None;
    }
}

impl Drop for Lead {
    fn drop(&mut self) {
        self.0.iter().for_each(|is_lost| is_lost.store(true, Release));
    }
}

impl Arrivals {
    /// Notes submits that came together, and that are decided in their own order.
    pub fn note(&self, names: Vec<String>) -> Arrival<'_> {
        let mut number = 0;
        if !names.is_empty() {
            let mut all = self.names.lock();
            number = self.count.fetch_add(1, Relaxed);
            names.iter().for_each(|name| all.entry(name.clone()).or_default().undecided += 1);
        }
        Arrival { all: self, number, names }
    }

    /// Wakes the submits that wait for room under a name that has just got a task.
    pub fn wake(&self, name: &str) {
        self.names.lock().get(name).inspect(|name| name.taken.notify_waiters());
    }
}

pub struct Arrival<'a> {
    all: &'a Arrivals,
    number: u64,
    names: Vec<String>,
}

impl Arrival<'_> {
    fn with<T>(&self, name: &str, act: impl FnOnce(&mut Name) -> T) -> T {
        act(self.all.names.lock().get_mut(name).expect("the name was noted as it arrived"))
    }

    /// Notified when the name gets a task.
    pub fn name_taken(&self, name: &str) -> Arc<Notify> {
        self.with(name, |name| name.taken.clone())
    }

    pub fn overtaken_by(&self, name: &str) -> Option<Newest> {
        self.with(name, |name| name.newest.clone().filter(|newest| newest.arrival > self.number))
    }

    /// Notes that a submit that was not overtaken gives its payload to this task.
    pub fn lead(&self, name: &str, seq: Seq) -> Lead {
        let newest = Newest { arrival: self.number, seq, is_lost: Arc::default() };
        self.with(name, |name| Lead(Some(name.newest.insert(newest).is_lost.clone())))
    }
}

impl Drop for Arrival<'_> {
    fn drop(&mut self) {
        for name in &self.names {
            let mut all = self.all.names.lock();
            let Some(entry) = all.get_mut(name) else { continue };
            entry.undecided -= 1;
            if entry.undecided == 0 {
                all.remove(name);
            }
        }
    }
}
