//! A submitter's hold on a place or a worker, for as long as it has the task's code itself.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use super::context::{self, Current};
use super::error::end_of;
use super::shared::{Load, Shared, State, Turn};
use super::work::{Deadline, Work, contain};
use crate::Error;
use crate::sched::{End, Patience, Phase, Request, Ticket, Until};

/// Dropping it gives back whatever it holds.
pub struct Claim<'a> {
    shared: &'a Arc<Shared>,
    ticket: Option<Ticket>,
}

/// A claim that came good.
pub struct Grant {
    pub ticket: Ticket,
    /// It runs outside the limit, under `caller-runs`.
    pub caller_runs: bool,
    /// The pool's `timeout`, if the task has started.
    pub timeout: Option<Duration>,
}

/// What a submitter waits for.
pub enum Want<'w> {
    /// To be accepted.
    Place,
    /// To be accepted, and then to hand over the code, unless it must run that itself.
    HandOver(&'w mut Option<Work>),
    /// To start.
    Worker,
}

impl<'a> Claim<'a> {
    #[inline]
    pub fn new(shared: &'a Arc<Shared>) -> Self {
        Self { shared, ticket: None }
    }

    /// For a task that may have been submitted already.
    pub fn resume(shared: &'a Arc<Shared>, ticket: Option<Ticket>) -> Self {
        Self { shared, ticket }
    }

    /// Submits at the first call, and looks again at later ones. With [`Patience::None`] and any
    /// want but [`Want::Worker`] it is never pending.
    #[inline]
    pub fn poll(
        &mut self,
        waker: &Waker,
        request: &Request,
        patience: Patience,
        want: &mut Want<'_>,
    ) -> Poll<Result<Grant, Error>> {
        let shared = self.shared;
        if self.ticket.is_some() {
            context::resumed();
        }
        let parent = context::calling_task(Arc::as_ptr(shared));
        // A task that has its entry already is ahead of the lane, and can leave it open.
        let polled = shared.concluding(self.ticket.is_none() || parent.is_some(), |state, turn| {
            let ticket = match self.ticket {
                Some(ticket) => ticket,
                None => {
                    state.sched.submit(request, patience, Load::Submitter(None), &mut turn.now)?
                }
            };
            self.ticket = Some(ticket);
            state.dispatch(turn);
            let entry = state.sched.entry_mut(ticket).expect("a claimed task is kept");
            let (phase, generation) = (entry.phase(), entry.generation());
            let until = match (phase, &mut *want) {
                (Phase::Ended(end), _) => {
                    self.ticket = None;
                    state.sched.release(ticket);
                    return Poll::Ready(Err(end));
                }
                (Phase::Blocked | Phase::Queued | Phase::Scheduled, Want::Worker) => Until::Ended,
                (Phase::Blocked, _) => Until::Accepted,
                (Phase::Running, Want::Worker) | (Phase::CallerRunning, _) => {
                    let timeout = state.generation(generation).config.timeout;
                    return Poll::Ready(Ok(Grant {
                        ticket,
                        caller_runs: phase == Phase::CallerRunning,
                        timeout,
                    }));
                }
                (_, want) => {
                    if let Want::HandOver(work) = want
                        && let Some(work) = work.take()
                    {
                        self.ticket = None;
                        state.hand_over(ticket, work, turn);
                    }
                    return Poll::Ready(Ok(Grant { ticket, caller_runs: false, timeout: None }));
                }
            };
            match &mut entry.load {
                Load::Submitter(Some(known)) => known.clone_from(waker),
                load => *load = Load::Submitter(Some(waker.clone())),
            }
            if let Some(parent) = parent {
                state.sched.wait_for(parent, ticket, until, &mut turn.now);
            }
            Poll::Pending
        });
        polled.map_err(|end: End| Error::from_end(end, request.class))
    }

    /// Submits, and waits for what the submitter wants. Spends the tokio task's cooperative budget,
    /// or a loop of submits that never wait would starve the workers on its thread.
    #[inline]
    pub async fn wait(
        &mut self,
        request: &Request<'_>,
        patience: Patience,
        mut want: Want<'_>,
    ) -> Result<Grant, Error> {
        poll_fn(|cx| {
            if self.ticket.is_none() {
                ready!(tokio::task::coop::poll_proceed(cx)).made_progress();
            }
            self.poll(cx.waker(), request, patience, &mut want)
        })
        .await
    }

    /// Passes the hold on to the caller.
    pub fn keep(mut self) {
        self.ticket = None;
    }

    /// Runs a started task on the caller's own tokio task, then frees its slot.
    #[inline]
    pub async fn run_here<F: Future>(
        mut self,
        ticket: Ticket,
        timeout: Option<Duration>,
        future: F,
    ) -> Result<F::Output, Error> {
        let shared = self.shared;
        context::free_woken(shared);
        if let Some(parent) = context::calling_task(Arc::as_ptr(shared)) {
            shared.with(|state, turn| {
                state.sched.wait_for(parent, ticket, Until::Ended, &mut turn.now)
            });
        }
        let current = Current::new(shared, ticket);
        let mut deadline = Deadline::after(timeout);
        // Declared after the claim, so dropped before it: the slot outlasts the future.
        let mut future = pin!(Some(future));
        let outcome = poll_fn(|cx| poll_here(future.as_mut(), current, &mut deadline, cx)).await;
        contain(|| future.set(None));
        self.ticket = None;
        // A submitter that has started has no waker left in its entry.
        shared
            .with(|state, turn| state.sched.finish(ticket, end_of(&outcome), &mut turn.now, drop));
        outcome
    }
}

#[inline]
fn poll_here<F: Future>(
    future: Pin<&mut Option<F>>,
    current: Current,
    deadline: &mut Deadline,
    cx: &mut Context<'_>,
) -> Poll<Result<F::Output, Error>> {
    let future = future.as_pin_mut().expect("dropped only at its end");
    match current.enter(|| future.poll(cx)).map_err(Error::from_panic)? {
        Poll::Pending if deadline.passed(cx) => Poll::Ready(Err(Error::TimedOut)),
        polled => polled.map(Ok),
    }
}

impl Drop for Claim<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(ticket) = self.ticket {
            self.shared.withdraw(ticket);
        }
    }
}

impl State {
    /// Gives the pool the code of an accepted task. Earlier changes must have been dispatched.
    #[inline]
    pub fn hand_over(&mut self, ticket: Ticket, work: Work, turn: &mut Turn) {
        self.coming.count_task();
        let entry = self.sched.entry_mut(ticket).expect("a claimed task is kept");
        match (entry.phase(), std::mem::replace(&mut entry.load, Load::Pool(work))) {
            (Phase::Ended(end), _) => {
                if let Load::Pool(work) = self.sched.release(ticket) {
                    self.end_later(work, Error::from_end(end, None), turn);
                }
            }
            (_, Load::Stopping) => self.cancel_ready(ticket, turn),
            (Phase::Running | Phase::CallerRunning, _) => self.ready.push_back(ticket),
            _ => {}
        }
    }
}
