//! Workers: tokio tasks that run submitted tasks one after another, and park when there are none.
//!
//! A worker runs the code of one task in each poll of its own, so each task is scheduled as a spawned
//! one would be. Nothing tells it whether a task has woken another, which would have to wait if it
//! went straight on to the next.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use super::context::{self, Current, Mode};
use super::dispatcher::Dispatcher;
use super::effects::Effects;
use super::error::Error;
use super::job::{Attempt, BoxedJob, Stop, Verdict};
use super::panic::{Failure, contain, end_of};
use super::state::{DispatchState, Holder};
use super::watch::{Start, Watch};
use super::work::{Runner, Work};
use super::workers::WorkerId;
use crate::sched::{End, Ticket};

pub fn spawn(pool: &Arc<Dispatcher>) {
    let worker = Worker {
        pool: pool.clone(),
        id: None,
        runner: None,
        watch: None,
        job: None,
        ticket: None,
        away: true,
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
    /// It has yielded or parked, and has taken no task since.
    away: bool,
    retired: bool,
}

/// How a worker with no task ends its poll.
#[derive(Clone, Copy)]
enum Step {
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
        if self.away {
            match self.arrive(cx.waker(), next_job) {
                Err(step) => return self.take_step(step, cx),
                Ok(()) if next_job.is_some() => return Poll::Ready(()),
                Ok(()) => {}
            }
        }
        let mut deliver = self.job.is_some();
        if let Some((watch, runner)) = self.watch.as_mut().zip(self.runner.as_mut()) {
            outcome = ready!(watch.poll(&self.pool, cx, |cx| runner.poll(cx)));
            // It keeps its worker until it has really stopped.
            (deliver, self.watch) = (runner.stop(), None);
        }
        let step = self.end_task(outcome, deliver);
        self.take_step(step, cx)
    }

    #[inline]
    fn take_step(&mut self, step: Step, cx: &Context<'_>) -> Poll<()> {
        match step {
            Step::Retire => return Poll::Ready(()),
            // Unlike after `yield_now`, another thread can take it from the run queue.
            Step::Yield => cx.waker().wake_by_ref(),
            Step::Park => drop(self.runner.take_if(|runner| runner.is_large())),
        }
        self.away = true;
        Poll::Pending
    }

    /// Takes the oldest task that has started, to run it in this poll.
    #[inline(always)]
    fn arrive(&mut self, waker: &Waker, next_job: &mut Option<JobStart>) -> Result<(), Step> {
        let Self { pool, id, ticket, job, .. } = self;
        let mut future = None;
        let taken = pool.turn_at(
            pool.executor.now(),
            #[inline(always)]
            |state, effects| {
                let id = *id.get_or_insert_with(|| state.workers.join(waker.clone()));
                if !state.workers.arrive(id) {
                    return Err(Step::Park);
                }
                let next = *ticket.insert(state.next_for(id, effects)?);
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
                        *job = Some(code);
                        *next_job = Some((start, Attempt::new(number, generation.clone(), next)));
                    }
                    _ => unreachable!("the pool has its code"),
                }
                Ok(())
            },
        );
        context::replace_woke(false);
        self.away = taken.is_err();
        if let Some((future, start, timeout)) = future {
            let timeout = future.load(&mut self.runner).or(timeout);
            self.watch = Some(Watch::new(start, timeout, None));
        }
        taken
    }

    /// Hands back the last task, unless it has gone back to wait. With `deliver`, somebody is there
    /// to be told its outcome.
    #[inline(always)]
    fn end_task(&mut self, outcome: Result<(), Failure>, deliver: bool) -> Step {
        let (id, ticket) = (self.id.expect("it has arrived"), self.ticket.take());
        let end = end_of(&outcome);
        let step = self.pool.turn_at(
            self.pool.executor.now(),
            #[inline(always)]
            |state, effects| {
                if let Some(ticket) = ticket {
                    state.sched.finish(ticket, end);
                    state.dispatch(effects);
                }
                effects.outcomes += u32::from(deliver);
                if state.ready.is_empty() {
                    return state.rest(id, effects);
                }
                state.workers.step_aside(id);
                Step::Yield
            },
        );
        // Whatever this thread woke runs when the worker's poll ends, which is now.
        context::replace_woke(false);
        if deliver {
            self.deliver(outcome);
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

    /// Makes one attempt, and returns the task's outcome. If it is to go again instead, the worker
    /// no longer has it.
    async fn run_job(&mut self, start: Start, attempt: Attempt) -> Result<(), Failure> {
        let Self { pool, job, .. } = self;
        let job = job.as_mut().expect("a job in hand");
        let timeout = contain(|| job.timeout(attempt.config().timeout)).flatten();
        let verdict = make_attempt(pool, job, &attempt, Watch::new(start, timeout, None)).await?;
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

impl DispatchState {
    /// The ready task that this worker takes, or what else it does.
    #[inline(always)]
    fn next_for(&mut self, id: WorkerId, effects: &mut Effects) -> Result<Ticket, Step> {
        while !self.runtime_gone
            && let Some(&ticket) = self.ready.front()
        {
            let Some(Holder::Pool(_)) = self.sched.entry(ticket).map(|entry| &entry.load) else {
                // It was cancelled, or taken already.
                self.ready.pop_front();
                continue;
            };
            // The task that this worker takes may keep it long, so another must be sure to come
            // for the rest. This one will, and the one that it calls runs first.
            if self.ready.len() > 1 && self.workers.may_all_be_stranded() {
                self.workers.call(effects);
                self.workers.step_aside(id);
                return Err(Step::Yield);
            }
            self.ready.pop_front();
            self.workers.task_taken();
            return Ok(ticket);
        }
        Err(self.rest(id, effects))
    }

    /// What a worker does when there is no task for it.
    #[inline]
    fn rest(&mut self, id: WorkerId, effects: &mut Effects) -> Step {
        if !self.sched.is_shut_down() && self.workers.park(id, self.current.config.workers) {
            return Step::Park;
        }
        effects.discard(Some(self.workers.leave(id)));
        Step::Retire
    }
}

async fn make_attempt(
    pool: &Arc<Dispatcher>,
    job: &mut BoxedJob,
    attempt: &Attempt,
    mut watch: Watch,
) -> Result<Verdict, Failure> {
    let current = Current { ticket: attempt.ticket, mode: Mode::Polled };
    let mut future = Contained(Some(current.enter(|| job.attempt(attempt))?));
    poll_fn(|cx| {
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
