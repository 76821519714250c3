//! Workers: tokio tasks that run submitted tasks one after another, and park when there are none.
//!
//! A worker gives the runtime a turn between tasks, so that each task is scheduled as a spawned one
//! would be. Only under a backlog of brief tasks does it run several in one poll, for a [`SLICE`].

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::task::coop;

use super::context::{self, Current, Mode};
use super::dispatcher::Dispatcher;
use super::effects::Effects;
use super::error::Error;
use super::generation::Generation;
use super::job::{Attempt, BoxedJob, Stop, Verdict};
use super::panic::{Failure, contain, end_of};
use super::state::{DispatchState, Holder};
use super::watch::{Start, Watch};
use super::work::{Runner, WaitingFuture, Work};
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
        runner: None,
        job: None,
        ticket: None,
        slice: Slice::default(),
        retired: false,
    };
    pool.executor.spawn(worker.run());
}

struct Worker {
    pool: Arc<Dispatcher>,
    runner: Option<Box<dyn Runner>>,
    job: Option<BoxedJob>,
    /// The task that is in `job`, or else in `runner`.
    ticket: Option<Ticket>,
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

/// What becomes of a task after an attempt.
enum Ending {
    /// With `deliver`, somebody is there to be told.
    Done {
        outcome: Result<(), Failure>,
        deliver: bool,
    },
    Again {
        backoff: Option<Duration>,
    },
}

/// What a worker does after a turn of the lock.
enum Step {
    Future(Arc<dyn WaitingFuture>, Start, Option<Duration>),
    Job(BoxedJob, Start, u32, Arc<Generation>),
    Yield,
    Park,
    Retire,
}

impl Worker {
    async fn run(mut self) {
        let waker = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
        let id = self.pool.turn_at(Time::default(), |state, _| state.workers.join(waker));
        let mut ending = None;
        loop {
            match self.exchange(id, ending.take()) {
                Step::Future(future, start, timeout) => {
                    self.ticket = Some(start.ticket);
                    let timeout = future.load(&mut self.runner).or(timeout);
                    let mut watch = Watch::new(start, timeout, None);
                    ending = Some(poll_fn(|cx| self.poll_future(&mut watch, cx)).await);
                }
                Step::Job(job, start, number, generation) => {
                    (self.ticket, self.job) = (Some(start.ticket), Some(job));
                    ending = Some(self.run_job(start, number, generation).await);
                }
                Step::Yield => suspend(true).await,
                Step::Park => {
                    self.runner.take_if(|runner| runner.is_large());
                    suspend(false).await;
                }
                Step::Retire => break,
            }
        }
        self.retired = true;
    }

    /// Hands back the last task and takes the next, in one turn of the lock. With no `ending`,
    /// tokio has just polled the worker anew.
    #[inline]
    fn exchange(&mut self, id: WorkerId, mut ending: Option<Ending>) -> Step {
        let Self { pool, slice, job, .. } = self;
        let now = pool.executor.now();
        let finished = self.ticket.take();
        let brief = slice.end_task(now);
        let (step, counted) = pool.turn_at(now, |state, effects| {
            let may_start = if let Some((ticket, ending)) = finished.zip(ending.as_mut()) {
                state.hand_back(ticket, ending, job);
                state.dispatch(effects);
                state.workers.note_poll(brief);
                state.workers.polls_are_brief()
                    && state.ready.len() + state.sched.waiting() >= BACKLOG
                    && slice.has_room(now)
            } else if state.workers.arrive(id) {
                slice.tasks = 0;
                true
            } else {
                return (Step::Park, false);
            };
            let step = state.next_step(id, may_start, pool.signals(), effects);
            // With a next task in hand, this worker keeps the pool from being idle anyway.
            let counted = matches!(ending, Some(Ending::Done { deliver: true, .. }))
                && !matches!(step, Step::Future(..) | Step::Job(..));
            effects.outcomes += u32::from(counted);
            (step, counted)
        });
        if let Step::Future(..) | Step::Job(..) = step {
            slice.start_task(now);
        }
        // Whatever this thread woke runs when the worker's poll ends, which is soon.
        context::replace_woke(false);
        if let Some(Ending::Done { outcome, deliver: true }) = ending {
            self.deliver(outcome);
        }
        if counted {
            self.pool.delivered();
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

    #[inline]
    fn poll_future(&mut self, watch: &mut Watch, cx: &mut Context<'_>) -> Poll<Ending> {
        let runner = self.runner.as_mut().expect("a loaded runner");
        let poll = |cx: &mut Context<'_>| watch.poll(&self.pool, cx, |cx| runner.poll(cx));
        let Poll::Ready(outcome) = with_own_budget(cx, poll) else {
            self.slice.suspend(&self.pool);
            return Poll::Pending;
        };
        // It keeps its worker until it has really stopped.
        Poll::Ready(Ending::Done { outcome, deliver: runner.stop() })
    }

    async fn run_job(&mut self, start: Start, number: u32, generation: Arc<Generation>) -> Ending {
        let Self { pool, slice, job, .. } = self;
        let job = job.as_mut().expect("a job in hand");
        let done = |outcome| Ending::Done { outcome, deliver: true };
        let timeout = contain(|| job.timeout(generation.config.timeout)).flatten();
        let attempt = Attempt::new(number, generation, start.ticket);
        let verdict = match make_attempt(
            pool,
            slice,
            job,
            &attempt,
            Watch::new(start, timeout, None),
        )
        .await
        {
            Ok(verdict) => verdict,
            Err(failure) => return done(Err(failure)),
        };
        let config = pool.generation.load().config.clone();
        let (attempts, backoff) = match (verdict, attempt.stop_reason()) {
            (Verdict::Succeeded, _) => return done(Ok(())),
            (_, Some(Stop::Cancelled)) => return done(Err(Error::Cancelled.into())),
            (Verdict::Requeue, _) => (number - 1, None),
            (Verdict::RetryAfter(delay), _) => (number, Some(delay)),
            (Verdict::Retry, _)
                if let Some(delay) = config.retry_delay(number, fastrand::f64()) =>
            {
                (number, Some(delay))
            }
            (_, stop) => return done(Err(stop.map_or(Error::Failed, Error::from).into())),
        };
        contain(|| job.retrying(attempts, backoff.unwrap_or_default()));
        Ending::Again { backoff }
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

impl DispatchState {
    /// Frees the task's worker. One that was to go again ends after all if it was cancelled meanwhile.
    #[inline]
    fn hand_back(&mut self, ticket: Ticket, ending: &mut Ending, job: &mut Option<BoxedJob>) {
        match *ending {
            Ending::Done { ref outcome, .. } => drop(self.sched.finish(ticket, end_of(outcome))),
            Ending::Again { backoff } => {
                let holder = &mut self.sched.entry_mut(ticket).expect("a running task").load;
                if let Some(job) = job.take_if(|_| matches!(holder, Holder::Worker(_))) {
                    *holder = Holder::Pool(Work::Job(job));
                    self.sched.retry(ticket, backoff);
                } else {
                    self.sched.finish(ticket, End::Cancelled);
                    *ending = Ending::Done { outcome: Err(Error::Cancelled.into()), deliver: true };
                }
            }
        }
    }

    #[inline]
    fn next_step(
        &mut self,
        id: WorkerId,
        may_start: bool,
        signals: u64,
        effects: &mut Effects,
    ) -> Step {
        while !self.runtime_gone && !self.ready.is_empty() {
            // The task that this worker takes may keep it long, so another must be sure to come
            // for the rest. This one will, and the one that it calls runs first.
            let uncovered = self.ready.len() > 1 && self.workers.may_all_be_stranded();
            if uncovered && may_start {
                self.workers.call(effects);
            }
            if uncovered || !may_start {
                self.workers.step_aside(id);
                return Step::Yield;
            }
            if let Some(step) = self.take_ready(id, signals) {
                return step;
            }
        }
        if !self.sched.is_shut_down() && self.workers.park(id) {
            return Step::Park;
        }
        effects.discard(Some(self.workers.leave(id)));
        Step::Retire
    }

    /// Takes the first ready task, unless it was cancelled or taken already.
    #[inline]
    fn take_ready(&mut self, id: WorkerId, signals: u64) -> Option<Step> {
        let ticket = self.ready.pop_front()?;
        let entry =
            self.sched.entry_mut(ticket).filter(|entry| matches!(entry.load, Holder::Pool(_)))?;
        let Holder::Pool(work) = std::mem::replace(&mut entry.load, Holder::Worker(id)) else {
            unreachable!("the pool has its code")
        };
        let (number, generation) = (entry.attempt(), entry.generation());
        self.sched.begin(ticket);
        self.workers.task_taken();
        let start = Start { ticket, at: self.sched.now(), signals };
        let generation = self.generation(generation);
        Some(match work {
            Work::Future(future) => Step::Future(future, start, generation.config.timeout),
            Work::Job(job) => Step::Job(job, start, number, generation.clone()),
        })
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

/// Ends this poll. With `wake` the worker goes to the back of the run queue, where, unlike after
/// `yield_now`, another thread can take it.
fn suspend(wake: bool) -> impl Future<Output = ()> {
    let mut suspended = false;
    poll_fn(move |cx| {
        if std::mem::replace(&mut suspended, true) {
            return Poll::Ready(());
        }
        if wake {
            cx.waker().wake_by_ref();
        }
        Poll::Pending
    })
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
