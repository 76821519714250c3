//! The stream of a map's results.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::future::FutureExt;
use futures_util::stream::{FuturesUnordered, Stream, StreamExt};
use pin_project_lite::pin_project;
use tokio::sync::futures::OwnedNotified;
use tokio::task::coop;

use super::fallible::IsError;
use super::first_error::{Checked, FirstError, Unproven};
use super::launch::{Admission, Launch, Launched};
use super::source::Source;
use crate::pool::dispatcher::Dispatcher;
use crate::pool::error::Error;
use crate::pool::stuck::poll_own;
use crate::pool::task::Task;

/// A stream of results, from [`Pool::map`](crate::Pool::map) and its relatives.
///
/// It takes items only while it is polled, and stays at most twice the pool's `workers` ahead of
/// its reader. When the pool is full it waits for room, whatever `when_full` says. A refusal, by a
/// closed pool say, is that item's result. A closed pool or an unknown class also ends an input
/// whose `size_hint` has no upper bound. Dropping the stream cancels its unfinished tasks.
#[must_use = "nothing runs until the stream is polled"]
pub struct Map<I, F, T, R = Result<T, Error>, U: Launched = Task<T>> {
    unfinished: FuturesUnordered<Numbered<U>>,
    options: U::Options,
    /// `None` once it has run out, or an error has stopped the stream.
    items: Option<I>,
    make: F,
    on_value: fn(T) -> R,
    on_error: fn(Error) -> R,
    is_error: Option<IsError<T>>,
    ordered: bool,
    /// Its reader does nothing between results, and wants no value if there is an error.
    collected: bool,
    /// Set if the stream stops on an error.
    first_error: Option<Arc<FirstError>>,
    /// An error waits for the results of the items before it.
    cut_short: bool,
    /// The latest item waits for room.
    admission: Option<Admission>,
    /// The stream is as far ahead as it may be, unless a swap grows the pool.
    swap: Option<Pin<Box<OwnedNotified>>>,
    /// A place for each item that was taken and whose result was not given yet.
    results: VecDeque<Option<R>>,
    /// How many of those places are filled.
    filled: usize,
    given: usize,
}

pin_project! {
    struct Numbered<U> {
        number: usize,
        // An earlier item's error cancels it by dropping it.
        #[pin]
        task: Option<U>,
    }
}

impl<U: Future> Future for Numbered<U> {
    type Output = (usize, U::Output);

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let Some(task) = this.task.as_pin_mut() else { return Poll::Pending };
        if !coop::has_budget_remaining() {
            // tokio would put the wake off, and the set would go on to poll all the others in vain.
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        task.poll(cx).map(|result| (*this.number, result))
    }
}

impl<I, F, T, U: Launched> Map<I, F, T, Result<T, Error>, U> {
    pub(super) fn new(options: U::Options, items: I, make: F) -> Self {
        Self {
            unfinished: FuturesUnordered::new(),
            options,
            items: Some(items),
            make,
            on_value: Ok,
            on_error: Err,
            is_error: None,
            ordered: true,
            collected: false,
            first_error: None,
            cut_short: false,
            admission: None,
            swap: None,
            results: VecDeque::new(),
            filled: 0,
            given: 0,
        }
    }
}

impl<I, F, V, E, U: Launched> Map<I, F, Result<V, E>, Result<Result<V, E>, Error>, U> {
    /// For futures that return a `Result` with an error type of your own: yields that `Result`
    /// itself, and what `on_error` makes of an error of the pool's. Both kinds of error count for
    /// [`stop_on_error`](Self::stop_on_error), and the future's own counts as a failed task.
    pub fn or_else(
        self,
        on_error: fn(Error) -> Result<V, E>,
    ) -> Map<I, F, Result<V, E>, Result<V, E>, U> {
        let flatten = |result: Result<_, _>| result.unwrap_or_else(on_error);
        Map {
            unfinished: self.unfinished,
            options: self.options,
            items: self.items,
            make: self.make,
            on_value: |result| result,
            on_error,
            is_error: Some(Result::is_err),
            collected: self.collected,
            ordered: self.ordered,
            first_error: self.first_error,
            cut_short: self.cut_short,
            admission: self.admission,
            swap: self.swap,
            results: self.results.into_iter().map(|result| result.map(flatten)).collect(),
            filled: self.filled,
            given: self.given,
        }
    }
}

impl<I, F, T, V, E, U: Launched> Map<I, F, T, Result<V, E>, U> {
    /// Yields each result as soon as it is there, so that a slow task holds back no other.
    pub fn unordered(mut self) -> Self {
        self.ordered = self.cut_short;
        self
    }

    /// Ends the stream with the first error in the order of the items. Earlier items still give
    /// their results, while later ones are cancelled or never begin.
    ///
    /// With [`unordered`](Self::unordered) or [`into_vec`](Self::into_vec) it is the first error to
    /// happen, which stops all the other items at once.
    pub fn stop_on_error(mut self) -> Self {
        let pool = self.pool().clone();
        self.first_error.get_or_insert_with(|| FirstError::new(pool));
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
    pub async fn into_vec(mut self) -> Result<Vec<V>, E>
    where
        Self: Stream<Item = Result<V, E>>,
    {
        self.collected = true;
        futures_util::TryStreamExt::try_collect(self).await
    }
}

// Nothing in it is pinned in place.
impl<I, F, T, R, U: Launched> Unpin for Map<I, F, T, R, U> {}

impl<I, F, T, R, U: Launched> Map<I, F, T, R, U> {
    fn pool(&self) -> &Arc<Dispatcher> {
        U::builder(&self.options).dispatcher()
    }

    fn first_failed(&self) -> Option<usize> {
        self.first_error.as_ref()?.item.get().copied()
    }

    /// Resolves when the stream may take another item.
    fn poll_room(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if self.admission.as_mut().is_some_and(|admission| admission.poll_unpin(cx).is_pending()) {
            return Poll::Pending;
        }
        self.admission = None;
        while self.results.len() >= (self.pool().generation.load().config.workers * 2).max(1) {
            match &mut self.swap {
                None => self.swap = Some(Box::pin(self.pool().swapped.clone().notified_owned())),
                Some(swap) => {
                    std::task::ready!(swap.poll_unpin(cx));
                    self.swap = None;
                }
            }
        }
        Poll::Ready(())
    }

    /// Launches items until the stream or the pool is full. Returns one that was refused.
    fn feed<Fut>(&mut self, cx: &mut Context<'_>) -> Option<(usize, Result<T, Error>)>
    where
        I: Source,
        F: FnMut(I::Item) -> Fut,
        Fut: Future<Output = T>,
        U: Launch<Checked<Fut>>,
    {
        while self.items.is_some()
            && self.first_failed().is_none()
            && poll_own(self.pool().id, cx, |cx| self.poll_room(cx)).is_ready()
            && let Poll::Ready(budget) = coop::poll_proceed(cx)
            && let Poll::Ready(item) = self.items.as_mut()?.poll_item(cx)
        {
            budget.made_progress();
            let Some(item) = item else {
                self.items = None;
                break;
            };
            let (future, number) = ((self.make)(item), self.given + self.results.len());
            let unproven = Unproven { first: self.first_error.clone(), item: number };
            self.results.push_back(None);
            let (is_error, in_order) = (self.is_error, self.stops_in_order());
            match U::launch(
                &self.options,
                Checked { future, unproven, is_error, in_order },
                is_error,
            ) {
                Ok((task, admission)) => {
                    self.unfinished.push(Numbered { number, task: Some(task) });
                    self.admission = admission;
                }
                Err(error) => return Some((number, Err(error))),
            }
        }
        None
    }

    fn stops_in_order(&self) -> bool {
        self.cut_short || (self.ordered && !self.collected)
    }

    /// Whether results are kept until no item is under way, since none could advance meanwhile.
    fn runs_in_rounds(&self) -> bool {
        U::IN_PLACE && !self.collected
    }

    /// Cancels the items from this number on, and forgets their results.
    fn end_before(&mut self, number: usize) {
        self.items = None;
        let forgotten = self.results.drain(number - self.given..);
        self.filled -= forgotten.flatten().count();
        for item in
            Pin::new(&mut self.unfinished).iter_pin_mut().filter(|item| item.number >= number)
        {
            item.project().task.set(None);
        }
    }

    /// Keeps a result in its item's place, or if order does not matter in the next free one.
    fn keep(&mut self, number: usize, result: R) {
        let from = if self.runs_in_rounds() { self.filled } else { 0 };
        let mut places = (from..self.results.len()).chain(0..from);
        let place = match self.ordered {
            true => number - self.given,
            false => places.find(|place| self.results[*place].is_none()).expect("its own place"),
        };
        self.results[place] = Some(result);
        self.filled += 1;
    }

    fn give_front(&mut self) -> Option<R> {
        self.given += 1;
        self.results.pop_front().flatten().inspect(|_| self.filled -= 1)
    }
}

impl<I, F, Fut, R, U> Stream for Map<I, F, Fut::Output, R, U>
where
    I: Source,
    F: FnMut(I::Item) -> Fut,
    Fut: Future,
    U: Launch<Checked<Fut>, Output = Result<Fut::Output, Error>>,
{
    type Item = R;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<R>> {
        let this = &mut *self;
        loop {
            if matches!(this.results.front(), Some(Some(_)))
                && (!this.runs_in_rounds() || this.filled == this.results.len())
            {
                return Poll::Ready(this.give_front());
            }
            let (number, result) = match this.feed(cx) {
                Some(refused) => refused,
                None if this.results.is_empty() && this.items.is_none() => {
                    return Poll::Ready(None);
                }
                None => {
                    drop(std::task::ready!(coop::poll_proceed(cx)));
                    match poll_own(this.pool().id, cx, |cx| this.unfinished.poll_next_unpin(cx)) {
                        Poll::Ready(Some(ended)) => ended,
                        _ => return Poll::Pending,
                    }
                }
            };
            if matches!(result, Err(Error::Closed | Error::UnknownClass(_))) {
                this.items.take_if(|items| items.may_be_endless());
            }
            let is_error = |value| this.is_error.is_some_and(|is_error| is_error(value));
            let stops = this.first_error.is_some() && result.as_ref().map_or(true, is_error);
            let result = result.map_or_else(this.on_error, this.on_value);
            if stops && this.stops_in_order() {
                this.cut_short = true;
                this.keep(number, result);
                this.end_before(number + 1);
            } else if !stops {
                this.keep(number, result);
            } else if this.first_failed().is_none_or(|first| first == number) {
                // Any other error only followed from the first, which is on its way.
                this.items = None;
                this.unfinished.clear();
                this.results.retain(Option::is_some);
                this.results.push_back(Some(result));
                this.filled += 1;
            }
        }
    }
}

impl<I, F, T, R, U: Launched> std::fmt::Debug for Map<I, F, T, R, U> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Map")
            .field("given", &self.given)
            .field("ahead", &self.results.len())
            .finish_non_exhaustive()
    }
}
