//! A task's place or worker, for as long as its submitter has the task's code itself.

use std::borrow::Borrow;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use tokio::task::coop;

use super::context;
use super::dispatcher::Dispatcher;
use super::error::Error;
use super::panic::contain;
use super::state::Holder;
use super::stuck::poll_own;
use super::watch::{Start, WakerId, Watch};
use super::work::Work;
use crate::sched::{End, Feedback, Phase, Request, Ticket, Time, Until};

/// Dropping it gives back whatever it holds. `P` is the pool, owned or borrowed.
pub struct Submitter<P: Borrow<Arc<Dispatcher>>> {
    pool: P,
    ticket: Option<Ticket>,
    /// A task of the same pool has waited through this.
    nested: bool,
    /// How the task is counted if it is running when this is dropped.
    pub end: End,
}

/// What a submitter waits for.
pub enum Want<'w> {
    /// To be accepted.
    Place,
    /// To be accepted, and then to hand over the code, unless the task runs under `caller-runs`.
    HandOver(&'w mut Option<Work>),
    /// To start, and then to poll the task itself.
    Worker,
}

/// A wait that came good.
pub struct Grant {
    pub start: Start,
    /// It runs outside the limit, under `caller-runs`.
    pub caller_runs: bool,
    /// The pool's `timeout`, for a submitter that wanted a worker.
    timeout: Option<Duration>,
}

impl Grant {
    /// For a submitter that wanted a worker, and last polled with this waker.
    #[inline]
    pub fn watch(&self, own_timeout: Option<Duration>, waker: &Waker) -> Watch {
        Watch::new(self.start, own_timeout.or(self.timeout), Some(WakerId::of(waker)))
    }
}

impl<P: Borrow<Arc<Dispatcher>>> Submitter<P> {
    #[inline]
    pub fn new(pool: P, ticket: Option<Ticket>) -> Self {
        Self { pool, ticket, nested: false, end: End::Cancelled }
    }

    #[inline]
    pub fn pool(&self) -> &Arc<Dispatcher> {
        self.pool.borrow()
    }

    /// Submits, and waits for what the submitter wants.
    #[inline]
    pub async fn wait(
        &mut self,
        request: &Request<'_>,
        mut want: Want<'_>,
    ) -> Result<Grant, Error> {
        let (pool, mut grant) = (self.pool().id, None);
        let mut poll =
            |cx: &mut Context<'_>| self.poll(cx, request, &mut want, |given| grant = Some(given));
        let waited = poll_fn(|cx| poll_own(pool, cx, &mut poll)).await;
        waited.map(|()| grant.expect("granted")).map_err(|end| Error::from_end(end, request.class))
    }

    /// Waits to be accepted, and then hands over the code, unless the task runs under `caller-runs`.
    #[inline(never)]
    pub fn poll_hand_over(
        &mut self,
        cx: &mut Context<'_>,
        request: &Request,
        work: &mut Option<Work>,
        ticket: &mut Option<Ticket>,
    ) -> Poll<Result<(), End>> {
        poll_own(self.pool().id, cx, |cx| {
            self.poll(cx, request, &mut Want::HandOver(work), |grant| {
                *ticket = Some(grant.start.ticket)
            })
        })
    }

    /// Waits for a worker, and then fills `watch` for the task, which the caller polls itself.
    #[inline(never)]
    pub fn poll_start(
        &mut self,
        cx: &mut Context<'_>,
        request: &Request,
        own_timeout: Option<Duration>,
        watch: &mut Option<Watch>,
    ) -> Poll<Result<(), End>> {
        let waker = cx.waker();
        let granted = |grant: Grant| *watch = Some(grant.watch(own_timeout, waker));
        ready!(self.poll(cx, request, &mut Want::Worker, granted))?;
        self.pool().free_woken();
        Poll::Ready(Ok(()))
    }

    /// Submits at the first call, and looks again at later ones. It spends the tokio task's
    /// cooperative budget, or a loop of submits that never wait would starve the rest of its thread.
    #[inline(always)]
    fn poll(
        &mut self,
        cx: &mut Context<'_>,
        request: &Request,
        want: &mut Want<'_>,
        granted: impl FnOnce(Grant),
    ) -> Poll<Result<(), End>> {
        if self.ticket.is_none() {
            ready!(coop::poll_proceed(cx)).made_progress();
        } else {
            context::replace_woke(false);
        }
        self.step(cx.waker(), request, want, granted)
    }

    /// Submits a request whose patience rules out any wait for what it wants.
    pub fn at_once(&mut self, request: &Request, mut want: Want<'_>) -> Result<Grant, Error> {
        let mut grant = None;
        let polled = self.step(Waker::noop(), request, &mut want, |given| grant = Some(given));
        _ = polled.map_err(|end| Error::from_end(end, request.class))?;
        Ok(grant.expect("a submitter with no patience is never kept waiting"))
    }

    /// The grant goes to `granted`, under the lock. Returned, it would be copied several times.
    #[inline(always)]
    fn step(
        &mut self,
        waker: &Waker,
        request: &Request,
        want: &mut Want<'_>,
        granted: impl FnOnce(Grant),
    ) -> Poll<Result<(), End>> {
        let pool = self.pool.borrow();
        let parent = context::parent_in(pool.id);
        // Looking at a task again decides nothing that depends on the time, unless it begins.
        let timed = self.ticket.is_none() || matches!(want, Want::Worker) || parent.is_some();
        let now = if timed { pool.executor.now() } else { Time::default() };
        let is_new = self.ticket.is_none();
        if let Want::HandOver(work) = want
            && is_new
            && parent.is_none()
            && request.is_plain()
            && pool.inbox.is_open()
            && let Some(ticket) = pool.inbox.submit(work, now)
        {
            let start = Start { ticket, at: now, signals: 0 };
            granted(Grant { start, caller_runs: false, timeout: None });
            return Poll::Ready(Ok(()));
        }
        pool.turn_at(
            now,
            #[inline(always)]
            |state, effects| {
                if is_new || parent.is_some() {
                    state.close_inbox(effects);
                    // An end that a batch has yet to tell of must be no reason for a refusal.
                    let is_safe = parent.is_none()
                        && matches!(want, Want::HandOver(_))
                        && state.sched.would_only_wait(request);
                    if !is_safe {
                        state.close_batches(effects);
                    }
                }
                // It is put back below, if the submitter still has anything to give back.
                let ticket = match self.ticket.take() {
                    Some(ticket) => ticket,
                    None => state.sched.submit(request, Holder::Submitter(None))?,
                };
                state.dispatch(effects);
                if std::mem::take(&mut self.nested) {
                    state.stop_waiting_for(ticket, effects);
                }
                let start = Start { ticket, at: state.sched.now(), signals: pool.signals() };
                let entry = state.sched.entry_mut(ticket).expect("only its submitter releases it");
                let (phase, generation) = (entry.phase(), entry.generation());
                let grant =
                    Grant { start, caller_runs: phase == Phase::CallerRunning, timeout: None };
                let wants_worker = matches!(want, Want::Worker);
                if let Phase::Ended(end) = phase {
                    state.sched.release(ticket);
                    return Poll::Ready(Err(end));
                }
                if !wants_worker && phase != Phase::Blocked {
                    match want {
                        Want::HandOver(work) if !grant.caller_runs => {
                            state.hand_over(ticket, work.take().expect("the task's code"), effects);
                            if parent.is_none() && request.is_plain() {
                                state.open_inbox(waker.data().addr());
                            }
                        }
                        _ => self.ticket = Some(ticket),
                    }
                    granted(grant);
                    return Poll::Ready(Ok(()));
                }
                let Holder::Submitter(known) = &mut entry.load else {
                    // It was cancelled between its start and this poll.
                    state.sched.finish(ticket, End::Cancelled);
                    return Poll::Ready(Err(End::Cancelled));
                };
                self.ticket = Some(ticket);
                if !known.as_ref().is_some_and(|known| known.will_wake(waker)) {
                    effects.discard(known.replace(keep(waker)));
                }
                if entry.is_running() {
                    state.sched.begin(ticket);
                    let timeout = state.generation(generation).config.timeout;
                    granted(Grant { timeout, ..grant });
                    return Poll::Ready(Ok(()));
                }
                if wants_worker {
                    state.batches.last_awaited = Some(ticket);
                }
                if let Some(parent) = parent {
                    self.nested = true;
                    let until = if wants_worker { Until::Ended } else { Until::Accepted };
                    state.wait_for((parent, keep(waker)), ticket, until, effects);
                }
                Poll::Pending
            },
        )
    }

    /// Notes that the task is polled in place and is pending, so that any task around it waits too.
    #[inline]
    pub fn note_pending(&mut self, waker: &Waker) {
        let pool = self.pool.borrow();
        if let Some((parent, ticket)) = context::parent_in(pool.id).zip(self.ticket) {
            let parent = (parent, waker.clone());
            self.nested = true;
            pool.turn(|state, effects| state.wait_for(parent, ticket, Until::Ended, effects));
        }
    }

    /// Counts the task as failed by its own value, which tells an adaptive pool of no overload.
    #[cold]
    pub fn fail_by_value(&mut self) {
        self.end = End::Failed;
        if let Some(ticket) = self.ticket {
            self.pool().report(ticket, Feedback::Answered, Duration::ZERO);
        }
    }

    /// Gives the pool the code of the task, which has been accepted.
    pub fn hand_over(&mut self, work: Work) {
        let ticket = self.ticket.take().expect("an accepted task");
        self.pool().turn(|state, effects| state.hand_over(ticket, work, effects));
    }

    /// Gives back the task's place or worker, in whatever phase it is.
    #[inline]
    pub fn release(&mut self) {
        if let Some(ticket) = self.ticket.take() {
            self.give_back(ticket);
        }
    }

    #[inline(never)]
    fn give_back(&mut self, ticket: Ticket) {
        let holder = self.pool().turn(|state, effects| {
            let entry = state.sched.entry(ticket).expect("only its submitter releases it");
            let holder = match entry.phase() {
                Phase::Running | Phase::CallerRunning => state.sched.finish(ticket, self.end),
                Phase::Ended(_) => state.sched.release(ticket),
                Phase::Blocked | Phase::Queued | Phase::Scheduled => {
                    state.sched.cancel(ticket);
                    state.sched.release(ticket)
                }
            };
            if self.nested {
                state.stop_waiting_for(ticket, effects);
            }
            holder
        });
        contain(|| drop(holder));
    }
}

/// Clones a waker during a turn, where a panic would lose what the turn has decided for other tasks.
#[inline]
fn keep(waker: &Waker) -> Waker {
    contain(|| waker.clone()).unwrap_or_else(|| Waker::noop().clone())
}

impl<P: Borrow<Arc<Dispatcher>>> Drop for Submitter<P> {
    #[inline]
    fn drop(&mut self) {
        self.release();
    }
}
