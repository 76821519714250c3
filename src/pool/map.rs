//! Bounded fan-out over an iterator.

use std::collections::VecDeque;
use std::pin::{Pin, pin};
use std::task::{Context, Poll};

use futures_util::future::{Either, FutureExt, select};
use futures_util::stream::{FuturesUnordered, Stream, StreamExt};
use tokio::sync::oneshot;
use tokio::task::coop;

use crate::{Error, Pool, Task};

type Submitted<T> = Result<Task<T>, Error>;

/// A stream of results, from [`Pool::map`] or [`Pool::try_map`].
///
/// It takes items only while it is polled, and stays at most twice the pool's `workers` ahead of
/// its reader. When the pool is full it waits for room, whatever `when_full` says. A refusal, by a
/// closed pool say, is that item's result. Dropping it cancels its unfinished tasks.
#[must_use = "nothing runs until the stream is polled"]
pub struct Map<I, F, T, R = Result<T, Error>> {
    pool: Pool,
    /// `None` once it has run out, or an error has stopped the stream.
    items: Option<I>,
    make: F,
    flatten: fn(Result<T, Error>) -> R,
    is_error: fn(&R) -> bool,
    ordered: bool,
    stop_on_error: bool,
    /// The item that waits for room. Dropping this withdraws it.
    submitting: Option<oneshot::Receiver<Submitted<T>>>,
    unfinished: FuturesUnordered<Numbered<T>>,
    /// A place for each item that was taken and whose result was not given yet.
    results: VecDeque<Option<R>>,
    given: usize,
}

struct Numbered<T>(usize, Task<T>);

impl<T> Future for Numbered<T> {
    type Output = (usize, Result<T, Error>);

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut self.1).poll(cx).map(|result| (self.0, result))
    }
}

/// Goes on with a submit on a tokio task of its own. Left in a stream that nobody polls just now,
/// it would get to a worker and keep that idle, perhaps while the reader waits for it.
fn wait_apart<T: Send + 'static>(
    pool: &Pool,
    submit: impl Future<Output = Submitted<T>> + Send + Unpin + 'static,
) -> oneshot::Receiver<Submitted<T>> {
    let (mut sender, receiver) = oneshot::channel();
    pool.shared().executor.spawn(async move {
        let submitted = match select(pin!(sender.closed()), submit).await {
            Either::Left(_) => return,
            Either::Right((submitted, _)) => submitted,
        };
        drop(sender.send(submitted));
    });
    super::context::woke(pool.shared());
    receiver
}

impl Pool {
    /// Runs `make(item)` for each item, and yields the results in the order of the items.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let pool = hotpool::Pool::new(hotpool::Config::new(4))?;
    /// let squares = pool.map(1..=4, |n| async move { n * n }).into_vec().await?;
    /// assert_eq!(squares, [1, 4, 9, 16]);
    /// # Ok(()) }
    /// ```
    pub fn map<I, F, Fut>(&self, items: I, make: F) -> Map<I::IntoIter, F, Fut::Output>
    where
        I: IntoIterator,
        F: FnMut(I::Item) -> Fut,
        Fut: Future<Output: Send> + Send + 'static,
    {
        Map::new(self, items.into_iter(), make, |result| result)
    }

    /// Like [`map`](Self::map), for futures that can fail. It stops at the first error, theirs or
    /// the pool's, as after [`Map::stop_on_error`].
    pub fn try_map<I, F, Fut, T, E>(
        &self,
        items: I,
        make: F,
    ) -> Map<I::IntoIter, F, Fut::Output, Fut::Output>
    where
        I: IntoIterator,
        F: FnMut(I::Item) -> Fut,
        Fut: Future<Output = Result<T, E>> + Send + 'static,
        T: Send,
        E: From<Error> + Send,
    {
        Map::new(self, items.into_iter(), make, |result: Result<Result<T, E>, Error>| result?)
            .stop_on_error()
    }
}

impl<I, F, T, V, E> Map<I, F, T, Result<V, E>> {
    fn new(pool: &Pool, items: I, make: F, flatten: fn(Result<T, Error>) -> Result<V, E>) -> Self {
        Self {
            pool: pool.clone(),
            items: Some(items),
            make,
            flatten,
            is_error: Result::is_err,
            ordered: true,
            stop_on_error: false,
            submitting: None,
            unfinished: FuturesUnordered::new(),
            results: VecDeque::new(),
            given: 0,
        }
    }

    /// Yields each result as soon as it is there, so that a slow task holds back no other.
    pub fn unordered(mut self) -> Self {
        self.ordered = false;
        self
    }

    /// Ends the stream with the first error, as soon as it happens, and cancels the other tasks.
    pub fn stop_on_error(mut self) -> Self {
        self.stop_on_error = true;
        self
    }

    /// The next result, or `None` at the end. Dropping this future loses nothing.
    pub async fn next(&mut self) -> Option<Result<V, E>>
    where
        Self: Stream<Item = Result<V, E>>,
    {
        StreamExt::next(self).await
    }

    /// All the values, or the first error that the stream yields.
    pub async fn into_vec(self) -> Result<Vec<V>, E>
    where
        Self: Stream<Item = Result<V, E>>,
    {
        futures_util::TryStreamExt::try_collect(self).await
    }
}

// Nothing in it is pinned in place.
impl<I, F, T, R> Unpin for Map<I, F, T, R> {}

impl<I, F, Fut, R> Map<I, F, Fut::Output, R>
where
    I: Iterator,
    F: FnMut(I::Item) -> Fut,
    Fut: Future<Output: Send> + Send + 'static,
{
    /// Submits items until the window or the pool is full. Returns one that was refused.
    fn feed(&mut self, cx: &mut Context<'_>) -> Option<(usize, Result<Fut::Output, Error>)> {
        let window = (self.pool.config().workers * 2).max(1);
        loop {
            let submitted = if let Some(submitting) = &mut self.submitting {
                let Poll::Ready(submitted) = submitting.poll_unpin(cx) else { return None };
                self.submitting = None;
                submitted.unwrap_or(Err(Error::Cancelled))
            } else if self.results.len() < window
                && let Poll::Ready(budget) = coop::poll_proceed(cx)
            {
                let Some(item) = self.items.as_mut()?.next() else {
                    self.items = None;
                    return None;
                };
                let (pool, future) = (self.pool.clone(), (self.make)(item));
                self.results.push_back(None);
                budget.made_progress();
                // Unconstrained, so that it takes its place in line here, as the reader's own wait.
                let mut submit = Box::pin(coop::unconstrained(async move {
                    pool.task().wait_for_room().submit(future).await.map(Task::cancel_on_drop)
                }));
                let Poll::Ready(submitted) = submit.poll_unpin(cx) else {
                    self.submitting = Some(wait_apart(&self.pool, submit));
                    continue;
                };
                submitted
            } else {
                return None;
            };
            let number = self.given + self.results.len() - 1;
            match submitted {
                Ok(task) => self.unfinished.push(Numbered(number, task)),
                Err(error) => return Some((number, Err(error))),
            }
        }
    }

    fn give_front(&mut self) -> Option<R> {
        self.given += 1;
        self.results.pop_front().flatten()
    }
}

impl<I, F, Fut, R> Stream for Map<I, F, Fut::Output, R>
where
    I: Iterator,
    F: FnMut(I::Item) -> Fut,
    Fut: Future<Output: Send> + Send + 'static,
{
    type Item = R;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<R>> {
        let this = &mut *self;
        loop {
            if matches!(this.results.front(), Some(Some(_))) {
                return Poll::Ready(this.give_front());
            }
            let (number, result) = match this.feed(cx) {
                Some(refused) => refused,
                None => match this.unfinished.poll_next_unpin(cx) {
                    Poll::Ready(Some(ended)) => ended,
                    _ if this.results.is_empty() && this.items.is_none() => {
                        return Poll::Ready(None);
                    }
                    _ => return Poll::Pending,
                },
            };
            let result = (this.flatten)(result);
            if this.stop_on_error && (this.is_error)(&result) {
                (this.items, this.submitting) = (None, None);
                this.unfinished.clear();
                this.results.clear();
            } else if this.ordered {
                this.results[number - this.given] = Some(result);
                continue;
            } else {
                this.give_front();
            }
            return Poll::Ready(Some(result));
        }
    }
}

impl<I, F, T, R> std::fmt::Debug for Map<I, F, T, R> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Map")
            .field("given", &self.given)
            .field("ahead", &self.results.len())
            .finish()
    }
}
