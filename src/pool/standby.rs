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
    /// The one refusal that is kept for the request. Any other may be out of date by then.
    deadlocked: bool,
}

impl Standby {
    pub fn new(pool: Pool) -> Self {
        Self { pool, ticket: None, deadlocked: false }
    }

    /// Resolves once there is a worker or a refusal.
    pub fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if !self.deadlocked {
            let id = self.pool.dispatcher().id;
            let waited = std::task::ready!(poll_own(id, cx, |cx| self.poll_worker(cx)));
            self.deadlocked = waited == Err(End::Deadlock);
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
                    Poll::Pending
                }
                _ => Poll::Ready(Ok(())),
            }
        })
    }

    /// Makes a task of what it has, now, and leaves it with nothing.
    pub fn claim(&mut self) -> impl Future<Output = Result<Permit, Error>> + Send + use<> {
        let (pool, mut deadlocked) = (self.pool.clone(), std::mem::take(&mut self.deadlocked));
        let keep_or_replace = |ticket: Ticket| {
            pool.dispatcher().turn(|state, effects| {
                match state.sched.entry(ticket).map(|entry| entry.phase()) {
                    Some(Phase::Running) => state.sched.forget_wait(ticket),
                    Some(Phase::Ended(_)) => {
                        deadlocked = state.withdraw(ticket, effects) == Some(End::Deadlock);
                    }
                    _ => {}
                }
                match state.standbys.tickets.remove(&ticket) {
                    true => Some(ticket),
                    false if deadlocked => None,
                    false => state.pass_standbys(&pool.task().wait_for_room().request, effects),
                }
            })
        };
        let submitter =
            Submitter::new(pool.dispatcher().clone(), self.ticket.take().and_then(keep_or_replace));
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
