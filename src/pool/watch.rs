//! Polling one attempt, with an eye on cancellation, its timeout and the scheduler's questions.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use tokio::time::Sleep;

use super::context::{Current, Mode};
use super::dispatcher::Dispatcher;
use super::error::Error;
use super::panic::{Failure, catch};
use super::state::Holder;
use super::stuck::{self, Relay};
use crate::sched::{Ticket, Time};

/// When and how an attempt began.
#[derive(Clone, Copy)]
pub struct Start {
    pub ticket: Ticket,
    pub at: Time,
    /// [`Dispatcher::signals`] at the time.
    pub signals: u64,
}

/// Tells one waker from another while a clone of it is alive.
#[derive(Clone, Copy, PartialEq)]
pub struct WakerId(usize, usize);

impl WakerId {
    #[inline]
    pub fn of(waker: &Waker) -> Self {
        Self(waker.data().addr(), std::ptr::from_ref(waker.vtable()).addr())
    }
}

pub struct Watch {
    ticket: Ticket,
    signals_seen: u64,
    /// For a task that its submitter polls, the waker in its entry.
    registered: Option<WakerId>,
    began: Time,
    timeout: Option<Duration>,
    /// A task that is ready at its first poll never touches a timer.
    sleep: Option<Pin<Box<Sleep>>>,
    inquiry: Inquiry,
}

enum Inquiry {
    None,
    Asked,
    Answered(Arc<Relay>),
}

impl Watch {
    #[inline]
    pub fn new(start: Start, timeout: Option<Duration>, registered: Option<WakerId>) -> Self {
        Self {
            ticket: start.ticket,
            signals_seen: start.signals,
            registered,
            began: start.at,
            timeout,
            sleep: None,
            inquiry: Inquiry::None,
        }
    }

    /// Polls a future that a cancel or a timeout simply ends.
    #[inline]
    pub fn poll<T>(
        &mut self,
        pool: &Arc<Dispatcher>,
        cx: &mut Context<'_>,
        code: impl FnMut(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<Result<T, Failure>> {
        if self.is_cancelled(pool, cx) {
            return Poll::Ready(Err(Error::Cancelled.into()));
        }
        match self.enter(pool, cx, code)? {
            Poll::Pending if self.has_timed_out(pool, cx)? => {
                Poll::Ready(Err(Error::TimedOut.into()))
            }
            polled => polled.map(Ok),
        }
    }

    /// Call it before each [`enter`](Self::enter).
    #[inline]
    pub fn is_cancelled(&mut self, pool: &Arc<Dispatcher>, cx: &Context<'_>) -> bool {
        let moved = self.registered.is_some_and(|known| known != WakerId::of(cx.waker()));
        (moved || pool.signals() != self.signals_seen) && self.check_in(pool, cx)
    }

    #[cold]
    fn check_in(&mut self, pool: &Arc<Dispatcher>, cx: &Context<'_>) -> bool {
        self.registered = self.registered.map(|_| WakerId::of(cx.waker()));
        let mut waker = self.registered.map(|_| cx.waker().clone());
        let (cancelled, asked) = pool.turn(|state, effects| {
            match state.sched.entry_mut(self.ticket).map(|entry| &mut entry.load) {
                // The signal stays unseen, so that every later poll learns of the cancel too.
                Some(Holder::Stopping) => return (true, false),
                Some(Holder::Submitter(known)) => std::mem::swap(known, &mut waker),
                _ => {}
            }
            self.signals_seen = pool.signals();
            (false, state.question(self.ticket, effects))
        });
        if asked {
            self.inquiry = Inquiry::Asked;
        }
        pool.free_woken();
        cancelled
    }

    /// Polls the task's own code, and catches its panic.
    #[inline]
    pub fn enter<T>(
        &mut self,
        pool: &Arc<Dispatcher>,
        cx: &mut Context<'_>,
        mut code: impl FnMut(&mut Context<'_>) -> Poll<T>,
    ) -> Result<Poll<T>, Failure> {
        match self.inquiry {
            Inquiry::None => Current { ticket: self.ticket, mode: Mode::Polled }.enter(|| code(cx)),
            _ => self.enter_under_inquiry(pool, cx, &mut code),
        }
    }

    #[cold]
    fn enter_under_inquiry<T>(
        &mut self,
        pool: &Arc<Dispatcher>,
        cx: &mut Context<'_>,
        code: &mut dyn FnMut(&mut Context<'_>) -> Poll<T>,
    ) -> Result<Poll<T>, Failure> {
        let ticket = self.ticket;
        let mut enter = |mode, cx: &mut Context<'_>| Current { ticket, mode }.enter(|| code(cx));
        if let Inquiry::Answered(relay) = &self.inquiry {
            if !relay.was_woken() {
                // Nothing that the task waits for caused this poll, so its answer stands.
                return enter(Mode::Polled, &mut Context::from_waker(&relay.waker(cx.waker())));
            }
            self.inquiry = Inquiry::None;
            pool.turn(|state, _| state.sched.retract(ticket));
            pool.free_woken();
            return enter(Mode::Polled, cx);
        }
        let answer = stuck::question(cx.waker(), |cx| enter(Mode::Questioned, cx)?.map(Ok));
        self.inquiry = Inquiry::Answered(answer.relay);
        pool.turn(|state, _| state.sched.answer(ticket, answer.stuck_after));
        match answer.polled {
            Poll::Ready(result) => result.map(Poll::Ready),
            Poll::Pending => Ok(Poll::Pending),
        }
    }

    /// If the time is not up, the task is woken when it is. With no time driver the task fails.
    #[inline]
    pub fn has_timed_out(
        &mut self,
        pool: &Dispatcher,
        cx: &mut Context<'_>,
    ) -> Result<bool, Failure> {
        let Some(timeout) = self.timeout else { return Ok(false) };
        let deadline = self.began + timeout;
        catch(|| {
            let sleep = || Box::pin(tokio::time::sleep_until(pool.executor.instant(deadline)));
            // A task that uses up its cooperative budget at every poll must still time out.
            let sleep = tokio::task::coop::unconstrained(self.sleep.get_or_insert_with(sleep));
            pin!(sleep).poll(cx).is_ready()
        })
    }
}
