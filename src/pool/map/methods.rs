//! The ways to begin a map.

use futures_util::Stream;

use super::first_error::Checked;
use super::launch::InPlace;
use super::source::FromStream;
use super::stream::Map;
use crate::pool::error::Error;
use crate::pool::handle::Pool;
use crate::pool::options::{OwnedOptions, TaskBuilder};

/// A [`Map`] that polls its futures in place.
type MapInPlace<'a, I, F, Fut, T = <Fut as Future>::Output> =
    Map<I, F, T, Result<T, Error>, InPlace<'a, Checked<Fut>>>;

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
        self.task().map(items, make)
    }

    /// Like [`map`](Self::map), for futures that can fail. It stops at the first error, theirs or
    /// the pool's. For an error type with no `From<Error>`, use [`Map::or_else`] and
    /// [`Map::stop_on_error`].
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
        self.task().try_map(items, make)
    }

    /// Like [`map`](Self::map), for items that come from a stream.
    pub fn map_stream<S, F, Fut>(&self, items: S, make: F) -> Map<FromStream<S>, F, Fut::Output>
    where
        S: Stream,
        F: FnMut(S::Item) -> Fut,
        Fut: Future<Output: Send> + Send + 'static,
    {
        self.task().map_stream(items, make)
    }

    /// Like [`map`](Self::map), but polls the futures in place, as [`run`](Self::run) does, so they
    /// may borrow and need not be `Send`.
    ///
    /// They share the reader's thread, and advance only while the stream is polled. So they run in
    /// rounds of twice `workers` items, whose results come when the whole round has ended: none
    /// holds a worker or uses up its `timeout` while the reader is busy with a result.
    /// [`Map::into_vec`] needs no rounds.
    pub fn map_borrowed<I, F, Fut>(&self, items: I, make: F) -> MapInPlace<'_, I::IntoIter, F, Fut>
    where
        I: IntoIterator,
        F: FnMut(I::Item) -> Fut,
        Fut: Future,
    {
        self.task().map_borrowed(items, make)
    }
}

impl<'a> TaskBuilder<'a> {
    /// [`Pool::map`], with these options for each task.
    pub fn map<I, F, Fut>(self, items: I, make: F) -> Map<I::IntoIter, F, Fut::Output>
    where
        I: IntoIterator,
        F: FnMut(I::Item) -> Fut,
        Fut: Future<Output: Send> + Send + 'static,
    {
        Map::new(OwnedOptions::new(self), items.into_iter(), make)
    }

    /// [`Pool::try_map`], with these options for each task.
    pub fn try_map<I, F, Fut, T, E>(
        self,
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
        self.map(items, make).or_else(|error| Err(error.into())).stop_on_error()
    }

    /// [`Pool::map_stream`], with these options for each task.
    pub fn map_stream<S, F, Fut>(self, items: S, make: F) -> Map<FromStream<S>, F, Fut::Output>
    where
        S: Stream,
        F: FnMut(S::Item) -> Fut,
        Fut: Future<Output: Send> + Send + 'static,
    {
        Map::new(OwnedOptions::new(self), FromStream(Box::pin(items)), make)
    }

    /// [`Pool::map_borrowed`], with these options for each task.
    pub fn map_borrowed<I, F, Fut>(self, items: I, make: F) -> MapInPlace<'a, I::IntoIter, F, Fut>
    where
        I: IntoIterator,
        F: FnMut(I::Item) -> Fut,
        Fut: Future,
    {
        Map::new(self, items.into_iter(), make)
    }
}
