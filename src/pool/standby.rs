//! A worker that is kept for a request that has yet to come. It becomes a task only with that request.

use std::task::{Context, Poll};

use super::context;
use super::error::Error;
use super::handle::Pool;
use super::permit::Permit;
use super::state::Holder;
use super::stuck::poll_own;
use super::submitter::Submitter;
use crate::sched::{End, Phase, Ticket, Until};

/// The wait for a worker, and then that worker. The pool takes it back when it closes or its limits
/// change, and the request then waits for another, ahead of all standbys.
pub struct Standby {
    pool: Pool,
    ticket: Option<Ticket>,
    /// How the wait ended. Of the refusals only a deadlock holds for the request, since any other may
    /// be out of date by then.
    waited: Option<Result<(), End>>,
}

impl Standby {
    pub fn new(pool: Pool) -> Self {
        Self { pool, ticket: None, waited: None }
    }

    /// Resolves once there is a worker or a refusal, and stays so until the claim, as tower demands.
    pub fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if self.waited.is_none() {
            let id = self.pool.dispatcher().id;
            let waited = std::task::ready!(poll_own(id, cx, |cx| self.poll_worker(cx)));
            self.waited = Some(waited);
        }
        Poll::Ready(())
    }

    fn poll_worker(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), End>> {
        let (pool, request) = (self.pool.dispatcher(), self.pool.task().wait_for_room().request);
        let parent = context::parent_in(pool.id).map(|parent| (parent, cx.waker().clone()));
        let (mut parent, mut waker) = (parent, Some(cx.waker().clone()));
        pool.turn(|state, effects| {
            let ticket = match self.ticket.filter(|ticket| state.standbys.tickets.contains(ticket))
            {
                Some(ticket) => ticket,
                None => *self.ticket.insert(state.submit_early(&request)?),
            };
            state.standbys.tickets.insert(ticket);
            state.dispatch(effects);
            state.stop_waiting_for(ticket, effects);
            let entry = state.sched.entry_mut(ticket).expect("it has not been withdrawn");
            match (entry.phase(), &mut entry.load) {
                (Phase::Ended(_), _) => {
                    Poll::Ready(state.withdraw(ticket, effects).map_or(Ok(()), Err))
                }
                (Phase::Blocked | Phase::Queued, Holder::Submitter(known)) => {
                    std::mem::swap(known, &mut waker);
                    if let Some(parent) = parent.take() {
                        state.wait_for(parent, ticket, Until::Ended, effects);
                    }
                    // A caller that sheds load refuses its request now, and the pool never sees it.
                    state.sched.note_turned_away();
                    Poll::Pending
                }
                _ => Poll::Ready(Ok(())),
            }
        })
    }

    /// Makes a task of what it has, now, and leaves it with nothing.
    pub fn claim(&mut self) -> impl Future<Output = Result<Permit, Error>> + Send + use<> {
        let (pool, ticket, waited) = (self.pool.clone(), self.ticket.take(), self.waited.take());
        let mut deadlocked = waited == Some(Err(End::Deadlock));
        let ticket = pool.dispatcher().turn(|state, effects| {
            if let Some(ticket) = ticket.filter(|ticket| state.sched.has_outdated_start(*ticket)) {
                state.withdraw(ticket, effects);
            }
            let Some(ticket) = ticket.filter(|ticket| state.standbys.tickets.contains(ticket))
            else {
                // One that was refused for want of room or time has no right to go first.
                let was_taken_back = matches!(waited, Some(Ok(()) | Err(End::Closed)));
                let request = pool.task().wait_for_room().request;
                return was_taken_back.then(|| state.pass_standbys(&request, effects))?;
            };
            match state.sched.entry(ticket).map(|entry| entry.phase()) {
                Some(Phase::Running) => state.sched.forget_wait(ticket),
                Some(Phase::Ended(_)) => {
                    deadlocked = state.withdraw(ticket, effects) == Some(End::Deadlock);
                }
                _ => {}
            }
            state.standbys.tickets.take(&ticket)
        });
        let submitter = Submitter::new(pool.dispatcher().clone(), ticket);
        async move {
            match deadlocked {
                true => Err(Error::Deadlock),
                false => pool.task().wait_for_room().acquire_through(submitter).await,
            }
        }
    }
}

impl Drop for Standby {
    fn drop(&mut self) {
        if let Some(ticket) = self.ticket {
            self.pool.dispatcher().turn(|state, effects| state.withdraw(ticket, effects));
        }
    }
}
