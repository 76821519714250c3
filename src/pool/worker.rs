//! Workers: tokio tasks that run submitted tasks one after another, and park when there are none.
//!
//! A worker runs the code of one task in each poll of its own, so each task is scheduled as a spawned
//! one would be. Nothing tells it whether a task has woken another, which would have to wait if it
//! went straight on to the next.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use super::batch::{Finished, Lent};
use super::context::{self, Current, Mode};
use super::dispatcher::Dispatcher;
use super::effects::Effects;
use super::error::Error;
use super::job::{Attempt, BoxedJob, Stop, Verdict};
use super::panic::{Failure, contain, end_of};
use super::state::{DispatchState, Holder};
use super::watch::{Start, Watch};
use super::work::{Runner, WaitingFuture, Work};
use super::workers::WorkerId;
use crate::sched::{End, Ticket, Time};

pub fn spawn(pool: &Arc<Dispatcher>) {
    let worker = Worker {
        pool: pool.clone(),
        id: None,
        runner: None,
        watch: None,
        job: None,
        task: None,
        away: Some(Step::Park),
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
    task: Option<Start>,
    /// How it ended its last poll, unless it has taken a task since. A new worker counts as parked.
    away: Option<Step>,
    retired: bool,
}

/// How a worker with no task ends its poll.
#[derive(Clone, Copy, PartialEq)]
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
        if let Some(last_step) = self.away.take() {
            match self.arrive(last_step == Step::Yield, cx.waker(), next_job) {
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
        self.away = Some(step);
        Poll::Pending
    }

    /// Takes a task that has started, to run it in this poll.
    #[inline(always)]
    fn arrive(
        &mut self,
        has_yielded: bool,
        waker: &Waker,
        next_job: &mut Option<JobStart>,
    ) -> Result<(), Step> {
        // No signal can be for a task that is still to be taken, so an early count misses none.
        let (at, signals) = (self.pool.executor.now(), self.pool.signals());
        let lent = self.id.filter(|_| has_yielded).and_then(|id| self.pool.batches.take(id, at));
        match lent {
            Some(Lent { ticket, future, timeout }) => {
                self.load(future, Start { ticket, at, signals }, timeout);
                Ok(())
            }
            None => self.take_from_pool(at, has_yielded, waker, next_job),
        }
    }

    #[inline(always)]
    fn take_from_pool(
        &mut self,
        now: Time,
        has_yielded: bool,
        waker: &Waker,
        next_job: &mut Option<JobStart>,
    ) -> Result<(), Step> {
        let Self { pool, id, task, job, .. } = self;
        let (own_batch, mut future) = (pool.batches.own(), None);
        context::replace_woke(false);
        let taken = pool.turn_at(
            now,
            #[inline(always)]
            |state, effects| {
                let id = *id.get_or_insert_with(|| state.workers.join(waker.clone()));
                if has_yielded {
                    state.workers.come_back();
                } else if !state.workers.answer_call(id) {
                    return Err(Step::Park);
                }
                let workers_here = own_batch.map_or(0, |own| state.close_due_batches(own, effects));
                let ticket = state.next_for(id, effects)?;
                let start = Start { ticket, at: state.sched.now(), signals: pool.signals() };
                let entry = state.sched.entry_mut(ticket).expect("a ready task");
                let (number, generation) = (entry.attempt(), entry.generation());
                let holder = std::mem::replace(&mut entry.load, Holder::Worker(id));
                state.sched.begin(ticket);
                let generation = state.generation(generation);
                match holder {
                    Holder::Pool(Work::Future(code)) => {
                        future = Some((code, start, generation.config.timeout));
                        // Twice as many, or a batch could never grow.
                        if let Some(own) = own_batch {
                            state.open_batch(own, 2 * workers_here);
                        }
                    }
                    Holder::Pool(Work::Job(code)) => {
                        (*task, *job) = (Some(start), Some(code));
                        *next_job = Some((start, Attempt::new(number, generation.clone(), ticket)));
                    }
                    _ => unreachable!("the pool has its code"),
                }
                Ok(())
            },
        );
        if taken.is_ok() {
            // A submitter that the turn let in must not wait for this task.
            self.pool.free_woken();
        }
        if let Some((future, start, timeout)) = future {
            self.load(future, start, timeout);
        }
        taken
    }

    #[inline(always)]
    fn load(&mut self, future: Arc<dyn WaitingFuture>, start: Start, timeout: Option<Duration>) {
        let timeout = future.load(&mut self.runner).or(timeout);
        (self.task, self.watch) = (Some(start), Some(Watch::new(start, timeout, None)));
    }

    /// Hands back the last task, unless it has gone back to wait. With `deliver`, somebody is there
    /// to be told its outcome.
    #[inline(always)]
    fn end_task(&mut self, outcome: Result<(), Failure>, deliver: bool) -> Step {
        let (id, at, end) =
            (self.id.expect("it has arrived"), self.pool.executor.now(), end_of(&outcome));
        let finished =
            self.task.take().map(|task| Finished { ticket: task.ticket, end, began: task.at, at });
        self.pool.will_deliver(deliver.into());
        let step = match finished {
            Some(finished) if self.job.is_none() && self.pool.batches.finish(finished) => {
                Step::Yield
            }
            _ => self.pool.turn_at(
                at,
                #[inline(always)]
                |state, effects| {
                    if let Some(finished) = finished {
                        state.finish(finished, effects);
                    }
                    if state.ready.is_empty() {
                        return state.rest(id, effects);
                    }
                    state.workers.step_aside();
                    Step::Yield
                },
            ),
        };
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
            (*holder, self.task) = (Holder::Pool(Work::Job(job)), None);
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
        if let Some(Start { ticket, .. }) = self.task {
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
        self.drop_stale_tickets();
        // Only with every batch closed are the counts exact, and is it sure that there is no task.
        if self.ready.is_empty() || !self.workers.have_yielded_for(self.ready.len() - 1) {
            self.close_batches(effects);
        }
        if self.runtime_gone || self.ready.is_empty() {
            return Err(self.rest(id, effects));
        }
        // The task that this worker takes may keep it long, so another must be sure to come for the
        // rest. This one will, and the one that it calls runs first.
        if self.ready.len() > 1 && self.workers.may_all_be_stranded() {
            self.workers.call(effects);
            self.workers.step_aside();
            return Err(Step::Yield);
        }
        Ok(self.ready.pop_front().expect("it is not empty"))
    }

    /// Passes over the tasks at the front that were cancelled after they had started.
    #[inline(always)]
    fn drop_stale_tickets(&mut self) {
        while self.ready.pop_front_if(|ticket| self.sched.entry(*ticket).is_none()).is_some() {}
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
