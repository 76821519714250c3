//! Workers: tokio tasks that run submitted tasks one after another, and park when there are none.
//!
//! A worker gives the runtime a turn between tasks, so that each task is scheduled as a spawned one
//! would be. Only under a backlog of brief tasks of one [`Kind`] does it run several in one poll, for
//! a [`SLICE`].

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use tokio::task::coop;

use super::context::{self, Current, Mode};
use super::dispatcher::Dispatcher;
use super::effects::Effects;
use super::error::Error;
use super::job::{Attempt, BoxedJob, Stop, Verdict};
use super::panic::{Failure, contain, end_of};
use super::state::{DispatchState, Holder};
use super::watch::{Start, Watch};
use super::work::{Kind, Runner, Work};
use super::workers::WorkerId;
use crate::sched::{End, Ticket, Time};

/// A poll that takes less is brief, and a worker starts tasks for no longer in one poll of its own.
const SLICE: Duration = Duration::from_micros(10);
/// The most tasks in one slice, which matters where the clock is coarse or paused.
const SLICE_TASKS: u32 = 128;
/// With fewer tasks waiting than this, there is too little to gain from running several in a poll.
const BACKLOG: usize = 4;
/// Of the tasks that wait at their first poll, one in so many has that poll timed.
const TIMED_FIRST_POLLS: u32 = 8;

pub fn spawn(pool: &Arc<Dispatcher>) {
    let worker = Worker {
        pool: pool.clone(),
        id: None,
        runner: None,
        watch: None,
        job: None,
        ticket: None,
        kind: None,
        away: true,
        slice: Slice::default(),
        retired: false,
    };
    pool.executor.spawn(worker.run());
}

struct Worker {
    pool: Arc<Dispatcher>,
    /// Given at its first turn of the lock.
    id: Option<WorkerId>,
    runner: Option<Box<dyn Runner>>,
    /// Present while `runner` has a future to poll.
    watch: Option<Watch>,
    job: Option<BoxedJob>,
    /// The task that is in `job`, or else in `runner`.
    ticket: Option<Ticket>,
    /// The code of the last task that it took.
    kind: Kind,
    /// It has had no task since tokio last polled it.
    away: bool,
    slice: Slice,
    retired: bool,
}

/// What a worker has done since tokio last polled it.
#[derive(Default)]
struct Slice {
    /// When it started its first task, and how many it has started.
    began: Time,
    tasks: u32,
    /// When the poll of its present task began, if that is the task's first.
    first_poll: Option<Time>,
    /// A poll was seen not to be brief, and the pool has not been told.
    saw_long_poll: bool,
    first_waits: u32,
}

impl Slice {
    #[inline]
    fn has_room(&self, now: Time) -> bool {
        self.tasks == 0 || (now < self.began + SLICE && self.tasks < SLICE_TASKS)
    }

    #[inline]
    fn start_task(&mut self, now: Time) {
        if self.tasks == 0 {
            self.began = now;
        }
        (self.tasks, self.first_poll) = (self.tasks + 1, Some(now));
    }

    /// Says whether the task was brief, as far as is known.
    #[inline]
    fn end_task(&mut self, now: Time) -> bool {
        let long = self.first_poll.take().is_some_and(|began| now >= began + SLICE);
        !(std::mem::take(&mut self.saw_long_poll) || long)
    }

    /// The task waits, and the worker's poll ends with it.
    #[inline]
    fn suspend(&mut self, pool: &Dispatcher) {
        self.tasks = 0;
        if let Some(began) = self.first_poll.take() {
            self.saw_long_poll = self.first_waits.is_multiple_of(TIMED_FIRST_POLLS)
                && pool.executor.now() >= began + SLICE;
            self.first_waits = self.first_waits.wrapping_add(1);
        }
    }
}

/// What a worker does after a turn of the lock.
#[derive(Clone, Copy, PartialEq)]
enum Step {
    Run,
    Yield,
    Park,
    Retire,
}

/// What an attempt at the worker's job needs.
type JobStart = (Start, Attempt);

impl Worker {
    async fn run(mut self) {
        let mut outcome = Ok(());
        let mut next = None;
        loop {
            poll_fn(|cx| self.poll(cx, std::mem::replace(&mut outcome, Ok(())), &mut next)).await;
            let Some((start, attempt)) = next.take() else { break };
            outcome = self.run_job(start, attempt).await;
        }
        self.retired = true;
    }

    /// Runs futures until it has taken a job, or is to retire. `outcome` is that of the job in hand.
    #[inline(never)]
    fn poll(
        &mut self,
        cx: &mut Context<'_>,
        mut outcome: Result<(), Failure>,
        next_job: &mut Option<JobStart>,
    ) -> Poll<()> {
        loop {
            let mut deliver = self.job.is_some();
            if let Some((watch, runner)) = self.watch.as_mut().zip(self.runner.as_mut()) {
                let poll = |cx: &mut Context<'_>| watch.poll(&self.pool, cx, |cx| runner.poll(cx));
                let Poll::Ready(ended) = with_own_budget(cx, poll) else {
                    self.slice.suspend(&self.pool);
                    return Poll::Pending;
                };
                // It keeps its worker until it has really stopped.
                (outcome, deliver, self.watch) = (ended, runner.stop(), None);
            }
            let outcome = std::mem::replace(&mut outcome, Ok(()));
            match self.exchange(cx.waker(), outcome, deliver, next_job) {
                Step::Run if next_job.is_none() => continue,
                Step::Run | Step::Retire => return Poll::Ready(()),
                // Unlike after `yield_now`, another thread can take it from the run queue.
                Step::Yield => cx.waker().wake_by_ref(),
                Step::Park => drop(self.runner.take_if(|runner| runner.is_large())),
            }
            self.away = true;
            return Poll::Pending;
        }
    }

    /// Hands back the last task, if there is one, and takes the next, in one turn of the lock. With
    /// `deliver`, somebody is there to be told the last one's outcome.
    #[inline(always)]
    fn exchange(
        &mut self,
        waker: &Waker,
        outcome: Result<(), Failure>,
        deliver: bool,
        next_job: &mut Option<JobStart>,
    ) -> Step {
        let Self { pool, slice, id, ticket, kind, away, .. } = self;
        let now = pool.executor.now();
        let (brief, end) = (slice.end_task(now), end_of(&outcome));
        let (mut future, mut job) = (None, None);
        let step = pool.turn_at(
            now,
            #[inline(always)]
            |state, effects| {
                let id = *id.get_or_insert_with(|| state.workers.join(waker.clone()));
                let may_take = if std::mem::take(away) {
                    if !state.workers.arrive(id) {
                        return Step::Park;
                    }
                    slice.tasks = 0;
                    MayTake::Any
                } else {
                    if let Some(ticket) = ticket.take() {
                        state.sched.finish(ticket, end);
                        state.dispatch(effects);
                    }
                    state.workers.note_poll(brief);
                    let goes_on = state.workers.polls_are_brief()
                        && state.ready.len() + state.sched.waiting() >= BACKLOG
                        && slice.has_room(now);
                    if goes_on { MayTake::SameKind } else { MayTake::Nothing }
                };
                let next = match state.next_for(id, may_take, kind, effects) {
                    Ok(next) => next,
                    Err(step) => {
                        // With a next task in hand, this worker would keep the pool from being idle.
                        effects.outcomes += u32::from(deliver);
                        return step;
                    }
                };
                *ticket = Some(next);
                let start = Start { ticket: next, at: state.sched.now(), signals: pool.signals() };
                let entry = state.sched.entry_mut(next).expect("a ready task");
                let (number, generation) = (entry.attempt(), entry.generation());
                let holder = std::mem::replace(&mut entry.load, Holder::Worker(id));
                state.sched.begin(next);
                let generation = state.generation(generation);
                match holder {
                    Holder::Pool(Work::Future(code)) => {
                        future = Some((code, start, generation.config.timeout))
                    }
                    Holder::Pool(Work::Job(code)) => {
                        job = Some(code);
                        *next_job = Some((start, Attempt::new(number, generation.clone(), next)));
                    }
                    _ => unreachable!("the pool has its code"),
                }
                Step::Run
            },
        );
        // Whatever this thread woke runs when the worker's poll ends, which is soon.
        context::replace_woke(false);
        if deliver {
            self.deliver(outcome);
        }
        if step == Step::Run {
            self.slice.start_task(now);
            self.job = job;
        } else if deliver {
            self.pool.delivered();
        }
        if let Some((future, start, timeout)) = future {
            let timeout = future.load(&mut self.runner).or(timeout);
            self.watch = Some(Watch::new(start, timeout, None));
        }
        step
    }

    fn deliver(&mut self, outcome: Result<(), Failure>) {
        if let Some(job) = self.job.take() {
            contain(|| job.ended(outcome));
        } else if let Some(runner) = &mut self.runner {
            runner.deliver(outcome);
        }
    }

    /// Makes one attempt, and returns the task's outcome. If it is to go again instead, the worker
    /// no longer has it.
    async fn run_job(&mut self, start: Start, attempt: Attempt) -> Result<(), Failure> {
        let Self { pool, slice, job, .. } = self;
        let job = job.as_mut().expect("a job in hand");
        let timeout = contain(|| job.timeout(attempt.config().timeout)).flatten();
        let verdict =
            make_attempt(pool, slice, job, &attempt, Watch::new(start, timeout, None)).await?;
        let number = attempt.number();
        let (attempts, backoff) = match (verdict, attempt.stop_reason()) {
            (Verdict::Succeeded, _) => return Ok(()),
            (_, Some(Stop::Cancelled)) => return Err(Error::Cancelled.into()),
            (Verdict::Requeue, _) => (number - 1, None),
            (Verdict::RetryAfter(delay), _) => (number, Some(delay)),
            (Verdict::Retry, _)
                if let Some(delay) =
                    pool.generation.load().config.retry_delay(number, fastrand::f64()) =>
            {
                (number, Some(delay))
            }
            (_, stop) => return Err(stop.map_or(Error::Failed, Error::from).into()),
        };
        contain(|| job.retrying(attempts, backoff.unwrap_or_default()));
        // It holds its generation, which must be able to drain in the turn.
        drop(attempt);
        pool.turn(|state, _| {
            let holder = &mut state.sched.entry_mut(start.ticket).expect("a running task").load;
            // One that was cancelled meanwhile ends after all.
            let job = self
                .job
                .take_if(|_| matches!(holder, Holder::Worker(_)))
                .ok_or(Error::Cancelled)?;
            (*holder, self.ticket) = (Holder::Pool(Work::Job(job)), None);
            state.sched.retry(start.ticket, backoff);
            Ok(())
        })
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if self.retired {
            return;
        }
        self.pool.lose_runtime();
        if let Some(ticket) = self.ticket {
            self.runner.as_mut().map(|runner| runner.stop());
            self.pool.turn(|state, effects| {
                state.sched.finish(ticket, End::Cancelled);
                effects.outcomes += 1;
            });
            self.deliver(Err(Error::Cancelled.into()));
            self.pool.delivered();
        }
    }
}

/// Which task a worker may start without giving the runtime a turn first.
#[derive(Clone, Copy, PartialEq)]
enum MayTake {
    Any,
    /// That its last tasks were brief says nothing of other code.
    SameKind,
    Nothing,
}

impl DispatchState {
    /// The ready task that this worker takes, whose code becomes its `kind`, or what else it does.
    #[inline(always)]
    fn next_for(
        &mut self,
        id: WorkerId,
        may_take: MayTake,
        kind: &mut Kind,
        effects: &mut Effects,
    ) -> Result<Ticket, Step> {
        while !self.runtime_gone
            && let Some(&ticket) = self.ready.front()
        {
            let Some(Holder::Pool(work)) = self.sched.entry(ticket).map(|entry| &entry.load) else {
                // It was cancelled, or taken already.
                self.ready.pop_front();
                continue;
            };
            let next_kind = work.kind();
            let may_start =
                may_take == MayTake::Any || (may_take == MayTake::SameKind && next_kind == *kind);
            // The task that this worker takes may keep it long, so another must be sure to come
            // for the rest. This one will, and the one that it calls runs first.
            let uncovered = self.ready.len() > 1 && self.workers.may_all_be_stranded();
            if uncovered && may_start {
                self.workers.call(effects);
            }
            if uncovered || !may_start {
                self.workers.step_aside(id);
                return Err(Step::Yield);
            }
            self.ready.pop_front();
            self.workers.task_taken();
            *kind = next_kind;
            return Ok(ticket);
        }
        if !self.sched.is_shut_down() && self.workers.park(id, self.current.config.workers) {
            return Err(Step::Park);
        }
        effects.discard(Some(self.workers.leave(id)));
        Err(Step::Retire)
    }
}

/// Polls a task, and if it ends gives back what it spent of tokio's cooperative budget, so that
/// the next task in the same poll has as much.
#[inline]
fn with_own_budget<T>(
    cx: &mut Context<'_>,
    poll: impl FnOnce(&mut Context<'_>) -> Poll<T>,
) -> Poll<T> {
    let restore = std::task::ready!(coop::poll_proceed(cx));
    let polled = poll(cx);
    if polled.is_pending() {
        restore.made_progress();
    }
    polled
}

async fn make_attempt(
    pool: &Arc<Dispatcher>,
    slice: &mut Slice,
    job: &mut BoxedJob,
    attempt: &Attempt,
    mut watch: Watch,
) -> Result<Verdict, Failure> {
    let current = Current { ticket: attempt.ticket, mode: Mode::Polled };
    let mut future = Contained(Some(current.enter(|| job.attempt(attempt))?));
    let mut poll = |cx: &mut Context<'_>| {
        let future = future.0.as_mut().expect("dropped only at the end");
        if watch.is_cancelled(pool, cx) {
            attempt.stop(Stop::Cancelled);
        }
        let polled = watch.enter(pool, cx, |cx| future.as_mut().poll(cx))?;
        if polled.is_pending()
            && attempt.stop_reason().is_none()
            && watch.has_timed_out(pool, cx)?
        {
            attempt.stop(Stop::TimedOut);
        }
        polled.map(Ok)
    };
    poll_fn(|cx| {
        let polled = with_own_budget(cx, &mut poll);
        if polled.is_pending() {
            slice.suspend(pool);
        }
        polled
    })
    .await
}

/// User code whose destructor may panic.
struct Contained<T>(Option<T>);

impl<T> Drop for Contained<T> {
    fn drop(&mut self) {
        contain(|| self.0.take().map(drop));
    }
}
