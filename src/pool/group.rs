//! Tasks that are joined together and cancelled together.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_util::stream::{FuturesUnordered, Stream, StreamExt};
use tokio::task::coop;

use super::error::Error;
use super::handle::Pool;
use super::options::{OwnedOptions, TaskBuilder};
use super::stuck::poll_own;
use super::task::Task;
use crate::sched::Ticket;

/// A set of tasks, from [`Pool::group`], and a stream of their results as they finish.
///
/// Dropping it cancels those that are unfinished. It keeps each result until that is joined.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let pool = hotpool::Pool::new(hotpool::Config::new(4))?;
/// let mut group = pool.group();
/// for n in 1..=3 {
///     group.submit(async move { n * n }).await?;
/// }
/// let mut sum = 0;
/// while let Some(square) = group.join_next().await {
///     sum += square?;
/// }
/// assert_eq!(sum, 14);
/// # Ok(()) }
/// ```
#[must_use = "dropping a group cancels its tasks"]
pub struct Group<T> {
    /// It drops the newest first, so no queued task starts in the place of a cancelled one.
    tasks: FuturesUnordered<Task<T>>,
    /// Those of other pools, kept apart because a wait for one is a way out of a deadlock.
    foreign: FuturesUnordered<Task<T>>,
    options: OwnedOptions,
}

impl Pool {
    /// An empty group of this pool's tasks.
    pub fn group<T>(&self) -> Group<T> {
        self.task().group()
    }
}

impl TaskBuilder<'_> {
    /// An empty group, whose [`submit`](Group::submit) gives each task these options.
    pub fn group<T>(self) -> Group<T> {
        let (tasks, foreign) = Default::default();
        Group { tasks, foreign, options: OwnedOptions::new(self) }
    }
}

impl<T> Group<T> {
    /// Submits a task as [`Pool::submit`] does, and adds it to the group.
    pub async fn submit<F>(&mut self, future: F) -> Result<Ticket, Error>
    where
        F: Future<Output = T> + Send + 'static,
        T: Send + 'static,
    {
        let task = self.options.builder().submit(future).await?;
        let ticket = task.ticket();
        self.push(task);
        Ok(ticket)
    }

    /// Adds a task that was submitted in some other way, to any pool.
    pub fn push(&mut self, task: Task<T>) {
        let own = task.ticket().pool == self.pool_id();
        let set = if own { &self.tasks } else { &self.foreign };
        set.push(task.cancel_on_drop());
    }

    /// The next result, or `None` if the group is empty. Dropping this future loses nothing.
    pub async fn join_next(&mut self) -> Option<Result<T, Error>> {
        self.next().await
    }

    /// Cancels every unfinished task. Each still gives a result.
    pub fn cancel_all(&self) {
        self.tasks.iter().chain(&self.foreign).for_each(|task| _ = task.cancel());
    }

    /// How many tasks have yet to be joined.
    pub fn len(&self) -> usize {
        self.tasks.len() + self.foreign.len()
    }

    /// Whether every task has been joined.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    fn pool_id(&self) -> u32 {
        self.options.builder().dispatcher().id
    }
}

impl<T> Stream for Group<T> {
    type Item = Result<T, Error>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        // With no cooperative budget left, every finished handle would be polled in vain.
        drop(ready!(coop::poll_proceed(cx)));
        if !self.foreign.is_empty() {
            let polled = self.foreign.poll_next_unpin(cx);
            if polled.is_ready() || self.tasks.is_empty() {
                return polled;
            }
        }
        poll_own(self.pool_id(), cx, |cx| self.tasks.poll_next_unpin(cx))
    }
}

impl<T> std::fmt::Debug for Group<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Group").field("len", &self.len()).finish_non_exhaustive()
    }
}
