//! Ending a task before its time.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::shared::{Load, Shared, State, Turn};
use crate::Error;
use crate::sched::{End, Phase, Ticket};

impl State {
    /// Ends a task that has not begun, or asks one that has to stop. False if it has ended.
    pub fn cancel(&mut self, shared: &Shared, ticket: Ticket, turn: &mut Turn) -> bool {
        let Some(entry) = self.sched.entry_mut(ticket) else { return false };
        match (entry.phase(), &entry.load) {
            (Phase::Ended(_), _) => return false,
            (Phase::Blocked | Phase::Queued | Phase::Scheduled, _) => {
                self.sched.cancel(ticket, &mut turn.now)
            }
            (_, Load::Pool(_)) => self.cancel_ready(ticket, turn),
            _ => {
                shared.stops.fetch_add(1, Ordering::Relaxed);
                if let Load::Worker(waker) | Load::Submitter(Some(waker)) =
                    std::mem::replace(&mut entry.load, Load::Stopping)
                {
                    turn.wake(waker);
                }
            }
        }
        true
    }

    /// Ends a task that holds a slot but has met no worker. Its ticket stays in `ready`, stale.
    pub fn cancel_ready(&mut self, ticket: Ticket, turn: &mut Turn) {
        if let Load::Pool(work) =
            self.sched.finish(ticket, End::Cancelled, &mut turn.now, |load| load)
        {
            self.end_later(work, Error::Cancelled, turn);
        }
    }

    /// Cancels every accepted task that has not begun.
    #[cold]
    pub fn cancel_all_waiting(&mut self, turn: &mut Turn) {
        self.sched.abandon();
        self.dispatch(turn);
        while let Some(ticket) = self.ready.pop_front() {
            if self.sched.entry(ticket).is_some() {
                self.cancel_ready(ticket, turn);
            }
        }
    }
}

impl Shared {
    pub fn cancel(self: &Arc<Self>, ticket: Ticket) -> bool {
        self.with(|state, turn| state.cancel(self, ticket, turn))
    }

    /// Gives up a task whose code the pool does not have, in whatever phase it is.
    #[cold]
    pub fn withdraw(self: &Arc<Self>, ticket: Ticket) {
        let load = self.with(|state, turn| match state.sched.entry(ticket)?.phase() {
            Phase::Running | Phase::CallerRunning => {
                Some(state.sched.finish(ticket, End::Cancelled, &mut turn.now, |load| load))
            }
            Phase::Ended(_) => Some(state.sched.release(ticket)),
            Phase::Blocked | Phase::Queued | Phase::Scheduled => {
                state.sched.cancel(ticket, &mut turn.now);
                Some(state.sched.release(ticket))
            }
        });
        drop(load);
    }

    /// The runtime dropped one of the pool's own tasks, so it has shut down.
    #[cold]
    pub fn strand(self: &Arc<Self>) {
        self.with(|state, _| {
            state.stranded = true;
            state.sched.shut_down();
        });
    }
}
