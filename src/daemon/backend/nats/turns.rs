//! Has this daemon's submitters of one key or one name go to NATS one at a time, in order.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Mutex as Turn, MutexGuard};

use super::backlog::Backlog;
use crate::daemon::backend::interface::Deadline;
use crate::{Config, WhenFull};

/// A submitter waits for its turn this long past its deadline, since those ahead of it may only be
/// on their way to NATS.
const TRIPS: Duration = Duration::from_secs(1);

/// Each subject's submitters hand on a `T`.
#[derive(Default)]
pub struct Turns<T>(Mutex<HashMap<String, Arc<Turn<T>>>>);

/// A submitter's place among those of its subject.
pub struct Place<'a, T> {
    turns: &'a Turns<T>,
    subject: &'a str,
    turn: Option<Arc<Turn<T>>>,
}

impl<T: Default> Turns<T> {
    pub fn join<'a>(&'a self, subject: &'a str) -> Place<'a, T> {
        let turn = Some(self.0.lock().entry(subject.into()).or_default().clone());
        Place { turns: self, subject, turn }
    }
}

impl<T> Place<'_, T> {
    /// The other submitters of this subject.
    pub fn ahead(&self) -> usize {
        self.turn.as_ref().map_or(0, |turn| Arc::strong_count(turn) - 2)
    }

    /// Whether it may not wait for the others. They count twice, so that one subject's submitters
    /// take at most about half of `max_waiters`.
    pub fn is_crowded(&self, backlog: &Backlog, config: &Config) -> bool {
        let (ahead, all) = (self.ahead(), backlog.capacity.lock().waiters());
        config.when_full == WhenFull::Block && ahead > 0 && ahead + all >= config.max_waiters
    }

    /// `None` if the deadline passes first.
    pub async fn wait(&self, backlog: &Backlog, deadline: Deadline) -> Option<MutexGuard<'_, T>> {
        let (turn, _blocked) = (self.turn.as_ref()?, Apart::new(backlog));
        Deadline(deadline.0.map(|at| at + TRIPS)).bound(turn.lock()).await
    }
}

impl<T> Drop for Place<'_, T> {
    fn drop(&mut self) {
        let mut turns = self.turns.0.lock();
        if self.ahead() == 0 {
            turns.remove(self.subject);
        }
        // The count falls under the lock, so that of two who leave together one is the last.
        self.turn = None;
    }
}

/// Counts a submitter as one that waits for its key or its name.
pub struct Apart<'a>(&'a Backlog);

impl<'a> Apart<'a> {
    pub fn new(backlog: &'a Backlog) -> Self {
        backlog.capacity.lock().blocked_apart += 1;
        Self(backlog)
    }
}

impl Drop for Apart<'_> {
    fn drop(&mut self) {
        self.0.capacity.lock().blocked_apart -= 1;
    }
}
