//! The submitters' and the workers' ends of the scheduler's [`Lane`](crate::sched::Lane).

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::Poll;

use super::claim::Claim;
use super::context;
use super::node::Runner;
use super::shared::{Load, Shared, State, Turn};
use super::work::Work;
use crate::sched::{Offer, Patience, Request, Ticket, Waiter};

impl State {
    #[inline]
    fn push(&mut self, runner: Runner, turn: &mut Turn) {
        self.lane.push(&mut self.sched, runner, &mut turn.now);
        self.coming.count_task();
        turn.call = self.coming.call_for(self.startable());
    }

    /// Wakes the submitters in the lane that there is now room for.
    #[inline]
    pub fn invite(&mut self, turn: &mut Turn) {
        while let Some(waker) = self.lane.invite(&self.sched) {
            turn.wake(waker);
        }
    }

    #[inline(never)]
    pub fn empty_lane(&mut self, turn: &mut Turn) {
        let enter = |ticket, runner: Runner, load: &mut Load| {
            runner.set_ticket(ticket);
            *load = Load::Pool(Work::Future(runner));
        };
        let waiters =
            Vec::from_iter(
                self.lane
                    .empty_into(&mut self.sched, &mut turn.now, enter, || Load::Submitter(None)),
            );
        for (waiter, waker) in waiters {
            let submitted = self.sched.submit(
                &Request::default(),
                Patience::Wait,
                Load::Submitter(None),
                &mut turn.now,
            );
            self.moved
                .insert(waiter, submitted.expect("the lane admits only what the scheduler would"));
            waker.into_iter().for_each(|waker| turn.wake(waker));
        }
        self.dispatch(turn);
    }
}

impl Shared {
    /// Puts a plain task in the lane, or hands it back with the reason.
    #[inline]
    pub fn offer(self: &Arc<Self>, runner: Runner) -> Option<(Runner, Offer)> {
        self.in_lane(|state, turn| match state.lane.offer(&state.sched) {
            Offer::Room => {
                state.push(runner, turn);
                None
            }
            refusal => Some((runner, refusal)),
        })
    }

    /// Ends a worker's task as succeeded and gives it the lane's next, if that is next to start.
    /// `stops_seen` is as in [`Shared::stops`].
    #[inline]
    pub fn relay(self: &Arc<Self>, ticket: &mut Ticket, stops_seen: &mut u64) -> Option<Runner> {
        self.in_lane(|state, turn| {
            if !state.ready.is_empty()
                || !matches!(state.sched.entry(*ticket)?.load, Load::Worker(_))
            {
                return None;
            }
            let (next, runner) = state.lane.relay(&mut state.sched, *ticket, &mut turn.now)?;
            runner.set_ticket(next);
            (*ticket, *stops_seen) = (next, self.stops.load(Ordering::Relaxed));

            // Letting submitters in one task at a time would cost a wake for each task. The worker
            // that stands by lets them in if this one stalls.
            if !state.coming.stands_by() || state.lane.is_empty() {
                state.invite(turn);
            }
            turn.call = state.coming.call_before_running(state.startable());
            Some(runner)
        })
    }
}

/// A submitter that waits in the lane. Dropping it withdraws it.
struct Waiting<'a> {
    shared: &'a Arc<Shared>,
    waiter: Option<Waiter>,
}

impl Waiting<'_> {
    /// Leaves the lane for the scheduler.
    fn leave(&mut self) -> Option<Ticket> {
        let waiter = self.waiter.take()?;
        self.shared.with(|state, _| state.moved.remove(&waiter))
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        if let Some(ticket) = self.leave() {
            self.shared.withdraw(ticket);
        }
    }
}

/// Waits in the lane for room. If the task must go to the scheduler after all, hands it back with
/// a claim that keeps its place.
pub async fn wait_for_room(shared: &Arc<Shared>, runner: Runner) -> Option<(Runner, Claim<'_>)> {
    let mut waiting = Waiting { shared, waiter: None };
    let mut runner = Some(runner);
    poll_fn(|cx| {
        if waiting.waiter.is_some() {
            context::resumed();
        }
        shared.in_lane(|state, turn| {
            let room = match waiting.waiter {
                Some(waiter) => state.lane.come_back(waiter),
                None => match state.lane.offer(&state.sched) {
                    // Only the scheduler can tell whether a task's wait for its own pool will end.
                    Offer::Full if context::calling_task(Arc::as_ptr(shared)).is_none() => {
                        waiting.waiter = Some(state.lane.wait(cx.waker().clone()));
                        return Poll::Pending;
                    }
                    offer => offer == Offer::Room,
                },
            };
            if let Some(runner) = runner.take_if(|_| room) {
                waiting.waiter = None;
                state.push(runner, turn);
            }
            Poll::Ready(())
        })
    })
    .await;
    Some((runner?, Claim::resume(shared, waiting.leave())))
}
