//! All that lies under a pool's lock: the scheduler, and who has each task's code.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::task::Waker;

use tokio::sync::oneshot;

use super::batch::{Batches, OpenBatches};
use super::context::{Current, Mode};
use super::effects::{Effect, Effects};
use super::error::Error;
use super::generation::Generation;
use super::inbox::Inbox;
use super::standbys::Standbys;
use super::work::{WaitingFuture, Work};
use super::workers::{WorkerId, Workers};
use crate::sched::{End, Phase, Sched, Ticket, Time, Until};

/// Who has a task's code.
pub enum Holder {
    /// Its submitter, who is woken when the task's phase changes or it is told to stop.
    Submitter(Option<Waker>),
    /// The pool, although the task still waits for room. The sender is dropped when that ends.
    Offered(Box<(Work, oneshot::Sender<()>)>),
    /// The pool, until a worker takes it.
    Pool(Work),
    /// A thread's batch, or a worker that has taken it from there.
    Batch,
    Worker(WorkerId),
    /// A worker or submitter that has been told to stop.
    Stopping,
}

impl Holder {
    /// Takes the code for a batch, if the pool has it and it is a future.
    #[inline]
    pub fn lend(&mut self) -> Option<Arc<dyn WaitingFuture>> {
        match std::mem::replace(self, Holder::Batch) {
            Holder::Pool(Work::Future(future)) => return Some(future),
            other => *self = other,
        }
        None
    }
}

/// Why a task waits for the pool's others.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Purpose {
    Idle,
    Shutdown,
}

// The fields that every task writes come first, so that they share few cache lines.
#[repr(C)]
pub struct DispatchState {
    /// Tasks that the scheduler has started, and that have yet to meet a worker.
    pub ready: VecDeque<Ticket>,
    pub workers: Workers,
    /// The address in the waker of the last plain submit.
    pub last_submitter: usize,
    pub sched: Sched<Holder>,
    pub batches: OpenBatches,
    pub inbox: Arc<Inbox>,
    /// By when the timer task will look at the scheduler again, if there is one.
    pub timer_due: Option<Time>,
    pub idle_awaited: bool,
    /// A running task was told to stop, or questioned, in this turn.
    pub signalled: bool,
    /// The runtime has shut down, so nothing more can be spawned.
    pub runtime_gone: bool,
    pub current: Arc<Generation>,
    /// Old generations with running tasks, and when each was replaced.
    pub draining: BTreeMap<u64, (Arc<Generation>, Time)>,
    /// For each task that another task of this pool waits for, the waker that it waits with.
    child_wakers: BTreeMap<Ticket, Waker>,
    /// Present while any of the pool's own tasks wait for the others to end.
    pub others_awaited: Option<Purpose>,
    /// How many times such tasks have been let go on.
    pub others_done: u64,
    pub standbys: Standbys,
}

impl DispatchState {
    pub fn new(
        sched: Sched<Holder>,
        workers: Workers,
        batches: Batches,
        inbox: Arc<Inbox>,
        current: Arc<Generation>,
    ) -> Self {
        Self {
            ready: VecDeque::new(),
            workers,
            last_submitter: 0,
            sched,
            batches: OpenBatches::new(batches),
            inbox,
            timer_due: None,
            idle_awaited: false,
            signalled: false,
            runtime_gone: false,
            current,
            draining: BTreeMap::new(),
            child_wakers: BTreeMap::new(),
            others_awaited: None,
            others_done: 0,
            standbys: Standbys::default(),
        }
    }

    /// The generation that a running task started in.
    #[inline]
    pub fn generation(&self, number: u64) -> &Arc<Generation> {
        if number == self.current.number { &self.current } else { &self.draining[&number].0 }
    }

    /// Passes on each change of phase to whoever has the task.
    #[inline(always)]
    pub fn dispatch(&mut self, effects: &mut Effects) {
        if self.sched.has_changes() {
            self.pass_all_on(effects);
        }
    }

    #[inline(never)]
    fn pass_all_on(&mut self, effects: &mut Effects) {
        while let Some(ticket) = self.sched.next_change() {
            self.pass_on(ticket, effects);
        }
    }

    #[inline(always)]
    fn pass_on(&mut self, ticket: Ticket, effects: &mut Effects) {
        let Some(entry) = self.sched.entry_mut(ticket) else { return };
        match (entry.phase(), &mut entry.load) {
            (Phase::Running, Holder::Pool(_)) => self.make_ready(ticket),
            (_, Holder::Submitter(waker)) => waker.take().into_iter().for_each(|w| effects.wake(w)),
            (Phase::Ended(end), Holder::Pool(_)) => self.end_unstarted(ticket, end, effects),
            (_, Holder::Offered(_)) => self.take_offered(ticket, effects),
            _ => {}
        }
    }

    #[cold]
    fn take_offered(&mut self, ticket: Ticket, effects: &mut Effects) {
        let entry = self.sched.entry_mut(ticket).expect("an offered task");
        if let Holder::Offered(offer) = std::mem::replace(&mut entry.load, Holder::Stopping) {
            entry.load = Holder::Pool(offer.0);
            effects.push(Effect::Admitted(offer.1));
            self.pass_on(ticket, effects);
        }
    }

    #[inline]
    fn make_ready(&mut self, ticket: Ticket) {
        self.ready.push_back(ticket);
        self.workers.task_started();
    }

    #[cold]
    fn end_unstarted(&mut self, ticket: Ticket, end: End, effects: &mut Effects) {
        if let Holder::Pool(work) = self.sched.release(ticket) {
            effects.end(work, Error::from_end(end, None));
        }
    }

    /// Gives the pool the code of an accepted task. Earlier changes must have been dispatched.
    #[inline(always)]
    pub fn hand_over(&mut self, ticket: Ticket, work: Work, effects: &mut Effects) {
        let entry = self.sched.entry_mut(ticket).expect("its submitter has not released it");
        let before = std::mem::replace(&mut entry.load, Holder::Pool(work));
        match (entry.phase(), &before) {
            (Phase::Ended(end), _) => self.end_unstarted(ticket, end, effects),
            (_, Holder::Stopping) => self.cancel_ready(ticket, effects),
            (Phase::Running | Phase::CallerRunning, _) => self.make_ready(ticket),
            _ => {}
        }
        if let Holder::Submitter(waker) = before {
            effects.discard(waker);
        }
    }

    /// Ends a task that has not begun, or tells one that has to stop. False if it has ended.
    pub fn cancel(&mut self, ticket: Ticket, effects: &mut Effects) -> bool {
        let Some(entry) = self.sched.entry(ticket) else { return false };
        match (entry.phase(), &entry.load) {
            (Phase::Ended(_), _) => return false,
            (Phase::Blocked | Phase::Queued | Phase::Scheduled, _) => self.sched.cancel(ticket),
            (_, Holder::Pool(_)) => self.cancel_ready(ticket, effects),
            _ => self.signal(ticket, effects).map_or((), |holder| *holder = Holder::Stopping),
        }
        true
    }

    /// Makes whoever polls this running task take a turn of the lock.
    #[cold]
    fn signal(&mut self, ticket: Ticket, effects: &mut Effects) -> Option<&mut Holder> {
        self.signalled = true;
        let holder = &mut self.sched.entry_mut(ticket)?.load;
        match holder {
            Holder::Worker(id) => effects.wake(self.workers.waker(*id)),
            Holder::Submitter(waker) => waker.take().into_iter().for_each(|w| effects.wake(w)),
            _ => {}
        }
        Some(holder)
    }

    /// Ends a task that has started but has met no worker. In the middle of `ready` its ticket stays,
    /// stale. From either end it is taken, so that the worker called for it serves its successor.
    #[cold]
    fn cancel_ready(&mut self, ticket: Ticket, effects: &mut Effects) {
        if self.ready.front() == Some(&ticket) {
            self.ready.pop_front();
        } else if self.ready.back() == Some(&ticket) {
            self.ready.pop_back();
        }
        if let Holder::Pool(work) = self.sched.finish(ticket, End::Cancelled) {
            effects.end(work, Error::Cancelled);
        }
    }

    /// Cancels every accepted task that has not begun.
    #[cold]
    pub fn cancel_all_waiting(&mut self, effects: &mut Effects) {
        self.sched.abandon();
        self.dispatch(effects);
        while let Some(ticket) = self.ready.pop_front() {
            if self.sched.entry(ticket).is_some_and(|entry| matches!(entry.load, Holder::Pool(_))) {
                self.cancel_ready(ticket, effects);
            }
        }
    }

    /// Notes that a task of this pool waits for another, with this waker.
    #[cold]
    pub fn wait_for(
        &mut self,
        (parent, waker): (Current, Waker),
        child: Ticket,
        until: Until,
        effects: &mut Effects,
    ) {
        effects.discard(self.child_wakers.insert(child, waker));
        self.sched.wait_for(parent.ticket, child, until, parent.mode == Mode::Blocked);
    }

    #[cold]
    pub fn stop_waiting_for(&mut self, child: Ticket, effects: &mut Effects) {
        effects.discard(self.child_wakers.remove(&child));
        self.sched.stop_waiting_for(child);
    }

    /// Whether this running task must say what it waits for. If so, its children are woken, so that
    /// any combinator between it and them polls them again.
    pub fn question(&mut self, parent: Ticket, effects: &mut Effects) -> bool {
        let Some(children) = self.sched.question(parent) else { return false };
        let wakers = children.iter().filter_map(|child| self.child_wakers.remove(child));
        wakers.for_each(|waker| effects.wake(waker));
        true
    }

    /// Acts on all that the scheduler decided in this turn.
    #[inline]
    pub fn conclude(&mut self, effects: &mut Effects) {
        if !self.standbys.tickets.is_empty() {
            self.recall_standbys(effects);
        }
        self.dispatch(effects);
        if self.sched.waiting() == 0 {
            self.close_inbox(effects);
        }
        if self.others_awaited.is_some() {
            self.tell_if_others_are_done(effects);
        }
        while let Some(parent) = self.sched.next_to_ask() {
            self.signal(parent, effects);
        }
        if self.sched.is_shut_down() {
            self.wind_down(effects);
        } else {
            self.keep_going(effects);
        }
        while let Some(number) = self.sched.next_drained() {
            self.retire(number, effects);
        }
        if self.idle_awaited {
            self.tell_if_idle(effects);
        }
    }

    #[inline(never)]
    fn tell_if_idle(&mut self, effects: &mut Effects) {
        if self.is_idle() {
            self.idle_awaited = false;
            effects.push(Effect::Idle);
        }
    }

    /// No task is unfinished, whatever standbys there are.
    pub fn is_idle(&self) -> bool {
        let unfinished = self.sched.unfinished();
        let accepted = |phase: &Phase| matches!(phase, Phase::Queued | Phase::Running);
        unfinished <= self.standbys.tickets.len()
            && unfinished == self.standby_phases().filter(accepted).count()
    }

    /// Lets all the tasks that wait for the others go on together, once nothing is left that could
    /// end before them. A shutdown first frees the tasks that are stuck on children with no worker.
    #[cold]
    fn tell_if_others_are_done(&mut self, effects: &mut Effects) {
        let Some(children) = self.sched.stuck_on(&self.standbys.tickets) else { return };
        if self.others_awaited == Some(Purpose::Shutdown) && !children.is_empty() {
            children.into_iter().for_each(|child| _ = self.cancel(child, effects));
            return self.dispatch(effects);
        }
        self.sched.stop_awaiting_others(None);
        (self.others_awaited, self.others_done) = (None, self.others_done + 1);
        effects.push(Effect::OthersDone);
    }

    #[inline(always)]
    fn keep_going(&mut self, effects: &mut Effects) {
        self.workers.call_for(self.ready.len(), effects);
        if let Some(deadline) = self.sched.deadline() {
            self.bring_timer_forward(deadline, effects);
        }
    }

    /// Sees to it that neither a parked worker nor the timer keeps a finished pool alive.
    #[inline(never)]
    fn wind_down(&mut self, effects: &mut Effects) {
        if self.runtime_gone {
            return self.cancel_all_waiting(effects);
        }
        if !self.is_over() {
            self.keep_going(effects);
        } else if self.timer_due.is_some() {
            self.bring_timer_forward(Time::default(), effects);
        }
        self.workers.dismiss(effects);
    }

    /// No task is left and none can come, so no deadline matters any more.
    pub fn is_over(&self) -> bool {
        self.runtime_gone || (self.sched.is_shut_down() && self.sched.is_idle())
    }

    fn bring_timer_forward(&mut self, deadline: Time, effects: &mut Effects) {
        match self.timer_due {
            Some(due) if due <= deadline => return,
            Some(_) => effects.push(Effect::WakeTimer),
            None => effects.push(Effect::StartTimer),
        }
        self.timer_due = Some(deadline);
    }

    #[cold]
    fn retire(&mut self, number: u64, effects: &mut Effects) {
        if let Some((generation, replaced)) = self.draining.remove(&number) {
            effects.push(Effect::Drained(generation, self.sched.now().since(replaced)));
        }
    }
}
