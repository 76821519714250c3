//! Workers: tokio tasks that run started tasks one after another, and end when there are none.
//!
//! The scheduler starts a task as soon as it may, and the task then stands in `ready` until a
//! worker comes. [`calling`](super::calling) decides when one is spawned.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use super::calling::{Call, Lookout};
use super::context::{self, Current};
use super::error::end_of;
use super::generation::Generation;
use super::job::{Attempt, BoxedJob, Stop, Verdict};
use super::node::Runner;
use super::shared::{Load, Shared, State, Turn};
use super::work::{Deadline, Work, contain, step_aside};
use crate::Error;
use crate::sched::{End, Ticket};

/// Tasks that a worker runs before it lets the runtime's other tasks have a turn.
const BUDGET: u32 = 256;

pub fn call(shared: &Arc<Shared>, call: Call) {
    let worker = Worker {
        shared: shared.clone(),
        called: Some(call),
        lookout: None,
        task: None,
        budget: BUDGET,
        stops_seen: 0,
        retired: false,
    };
    shared.executor.spawn(worker.run());
    context::woke(shared);
    if call == Call::Surely {
        context::free_woken(shared);
    }
}

struct Worker {
    shared: Arc<Shared>,
    /// How it is counted among the workers that are coming.
    called: Option<Call>,
    lookout: Option<Lookout>,
    budget: u32,
    task: Option<(Ticket, Work)>,
    stops_seen: u64,
    retired: bool,
}

/// What becomes of a task after an attempt.
enum Next {
    End(Result<(), Error>),
    Again(Option<Duration>),
}

/// What an attempt needs from the generation that it started in.
enum Terms {
    /// With `relay`, the lane is likely to have the next task.
    Future {
        timeout: Option<Duration>,
        relay: bool,
    },
    Job {
        number: u32,
        generation: Arc<Generation>,
    },
}

impl Worker {
    async fn run(mut self) {
        context::resumed();
        // The waker passes from each task's entry to the next, so that a cancel can reach us.
        let mut waker = None;
        let mut next = None;

        loop {
            if waker.is_none() && next.is_none() {
                waker = Some(poll_fn(|cx| Poll::Ready(cx.waker().clone())).await);
            }
            let terms = self.exchange(next.take(), &mut waker);
            next = match terms {
                Some(Terms::Future { timeout, relay }) => {
                    Some(Next::End(self.run_future(timeout, relay).await))
                }
                Some(Terms::Job { number, generation }) => {
                    Some(self.run_job(number, generation).await)
                }
                None if self.called.is_some() => {
                    if self.lookout.is_some() {
                        Lookout::pass_window();
                    }
                    step_aside().await;
                    context::resumed();
                    self.budget = BUDGET;
                    None
                }
                None => break,
            };
        }
        self.retired = true;
    }

    /// Hands back the last task and takes the next, in one turn of the lock. Coming back later
    /// instead is promised through `called`.
    #[inline]
    fn exchange(&mut self, next: Option<Next>, waker: &mut Option<Waker>) -> Option<Terms> {
        let Self { shared, called, lookout, budget, task, stops_seen, .. } = self;
        let (mut ended, mut terms) = (None, None);
        shared.in_lane(|state, turn| {
            let arrived = called.take().inspect(|call| state.coming.arrive(*call));
            if let (Some(next), Some((ticket, work))) = (&next, task.take()) {
                ended = Some(work);
                if let Load::Worker(ours) = state.hand_back(ticket, &mut ended, next, turn) {
                    *waker = Some(ours);
                }
            }
            state.dispatch(turn);
            if !(arrived.is_some() && state.sched.is_busy()) {
                *lookout = None;
            } else if Lookout::should_keep_out(lookout, &state.coming) {
                *called = lookout.is_some().then(|| state.coming.expect(Call::StandingBy));
                return;
            }
            if state.startable() > 0 && !state.stranded {
                if let Some(ours) = waker.take_if(|_| *budget > 0) {
                    *budget -= 1;
                    *stops_seen = shared.stops.load(Ordering::Relaxed);
                    terms = state.take(ours, task, turn);
                    turn.call = state.coming.call_before_running(state.startable());
                } else {
                    *called = Some(state.coming.expect(Call::Surely));
                }
            }
            // With a next task in hand, this worker keeps the pool from idling anyway.
            state.delivering += usize::from(ended.is_some() && terms.is_none());
            state.invite(turn);
            state.conclude(turn);
        });
        if let Some(work) = ended {
            let outcome = match next {
                Some(Next::End(outcome)) => outcome,
                _ => Err(Error::Cancelled),
            };
            if work.end(outcome) {
                context::woke(shared);
            }
            if terms.is_none() {
                shared.delivered(1);
            }
        }
        if terms.is_some() {
            context::free_woken(shared);
        }
        terms
    }

    /// Runs the task, and those after it in the lane for as long as they succeed. Gives the
    /// outcome of the last.
    #[inline]
    async fn run_future(&mut self, timeout: Option<Duration>, relay: bool) -> Result<(), Error> {
        let Self { shared, task, budget, stops_seen, .. } = self;
        let Some((ticket, Work::Future(runner))) = task else {
            unreachable!("the terms were a future's")
        };
        let mut watch = Watch::new(shared, *ticket, *stops_seen, runner.timeout().or(timeout));
        poll_fn(|cx| {
            loop {
                ready!(poll_runner(runner, &mut watch, cx))?;
                let next =
                    if relay && *budget > 0 { shared.relay(ticket, stops_seen) } else { None };
                let Some(next) = next else { return Poll::Ready(Ok(())) };
                *budget -= 1;
                let finished = std::mem::replace(runner, next);
                if contain(|| finished.succeed()) != Some(false) {
                    context::woke(shared);
                }
                context::free_woken(shared);
                // A relay stays within one generation, and the lane's tasks have no timeout of their own.
                watch = Watch::new(shared, *ticket, *stops_seen, timeout);
            }
        })
        .await
    }

    async fn run_job(&mut self, number: u32, generation: Arc<Generation>) -> Next {
        let Some((ticket, Work::Job(job))) = &mut self.task else {
            unreachable!("the terms were a job's")
        };
        let watch = Watch::new(
            &self.shared,
            *ticket,
            self.stops_seen,
            contain(|| job.timeout(generation.config.timeout)).flatten(),
        );
        let attempt = Attempt::new(number, generation, watch.current);
        let verdict = match make_attempt(job, &attempt, watch).await {
            Ok(verdict) => verdict,
            Err(panicked) => return Next::End(Err(panicked)),
        };
        let config = &self.shared.generation.load().config;
        let (attempts, backoff) = match (verdict, attempt.stop_reason()) {
            (Verdict::Succeeded, _) => return Next::End(Ok(())),
            (_, Some(Stop::Cancelled)) => return Next::End(Err(Error::Cancelled)),
            (Verdict::Requeue, _) => (number - 1, None),
            (Verdict::RetryAfter(delay), _) => (number, Some(delay)),
            (Verdict::Retry, _)
                if let Some(delay) = config.retry_delay(number, fastrand::f64()) =>
            {
                (number, Some(delay))
            }
            (_, stop) => return Next::End(Err(stop.map_or(Error::Failed, Error::from))),
        };
        contain(|| job.retrying(attempts, backoff.unwrap_or_default()));
        Next::Again(backoff)
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if !self.retired {
            self.shared.strand();
            if let Some((ticket, work)) = self.task.take() {
                self.shared.in_lane(|state, _| state.delivering += 1);
                self.shared.withdraw(ticket);
                work.end(Err(Error::Cancelled));
                self.shared.delivered(1);
            }
        }
    }
}

impl State {
    /// Frees the task's slot, and returns its entry's load. `work` is left only if the task has
    /// ended, which one that was to go `Again` has if it was cancelled meanwhile.
    #[inline]
    fn hand_back(
        &mut self,
        ticket: Ticket,
        work: &mut Option<Work>,
        next: &Next,
        turn: &mut Turn,
    ) -> Load {
        let backoff = match next {
            Next::End(outcome) => {
                return self.sched.finish(ticket, end_of(outcome), &mut turn.now, |load| load);
            }
            Next::Again(backoff) => *backoff,
        };
        self.empty_lane(turn);
        if let Some(load @ Load::Worker(_)) =
            self.sched.entry_mut(ticket).map(|entry| &mut entry.load)
            && let Some(work) = work.take()
        {
            let load = std::mem::replace(load, Load::Pool(work));
            self.sched.retry(ticket, backoff, &mut turn.now);
            return load;
        }
        self.sched.finish(ticket, End::Cancelled, &mut turn.now, |load| load)
    }

    /// Puts the next task in `task`, for a worker that a cancel can reach through `waker`.
    #[inline]
    fn take(
        &mut self,
        waker: Waker,
        task: &mut Option<(Ticket, Work)>,
        turn: &mut Turn,
    ) -> Option<Terms> {
        let (number, generation) = loop {
            let Some(ticket) = self.ready.pop_front() else {
                if self.lane.startable(&self.sched) == 0 {
                    return None;
                }
                let (ticket, runner) =
                    self.lane.start(&mut self.sched, Load::Worker(waker), &mut turn.now);
                runner.set_ticket(ticket);
                *task = Some((ticket, Work::Future(runner)));
                break (1, self.current.number);
            };
            let Some(entry) = self.sched.entry_mut(ticket) else { continue };
            let Load::Pool(work) = std::mem::replace(&mut entry.load, Load::Worker(waker)) else {
                unreachable!("a task is ready only once")
            };
            *task = Some((ticket, work));
            break (entry.attempt(), entry.generation());
        };
        let generation = self.generation(generation);
        Some(match task {
            Some((_, Work::Job(_))) => Terms::Job { number, generation: generation.clone() },
            _ => Terms::Future {
                timeout: generation.config.timeout,
                relay: self.lane.is_open() && self.ready.is_empty(),
            },
        })
    }
}

/// Looks out for a reason to stop one attempt.
struct Watch<'a> {
    shared: &'a Arc<Shared>,
    ticket: Ticket,
    current: Current,
    stops_seen: u64,
    deadline: Deadline,
}

impl<'a> Watch<'a> {
    #[inline]
    fn new(
        shared: &'a Arc<Shared>,
        ticket: Ticket,
        stops_seen: u64,
        timeout: Option<Duration>,
    ) -> Self {
        Self {
            shared,
            ticket,
            current: Current::new(shared, ticket),
            stops_seen,
            deadline: Deadline::after(timeout),
        }
    }

    #[inline]
    fn cancelled(&mut self) -> bool {
        let stops = self.shared.stops.load(Ordering::Relaxed);
        std::mem::replace(&mut self.stops_seen, stops) != stops && self.is_stopping()
    }

    #[cold]
    fn is_stopping(&self) -> bool {
        self.shared.with(|state, _| {
            state.sched.entry(self.ticket).is_some_and(|entry| matches!(entry.load, Load::Stopping))
        })
    }
}

#[inline]
fn poll_runner(
    runner: &mut Runner,
    watch: &mut Watch<'_>,
    cx: &mut Context<'_>,
) -> Poll<Result<(), Error>> {
    let error = if watch.cancelled() {
        Error::Cancelled
    } else {
        match watch.current.enter(|| runner.poll(cx)) {
            Ok(Poll::Ready(())) => return Poll::Ready(Ok(())),
            Ok(Poll::Pending) if watch.deadline.passed(cx) => Error::TimedOut,
            Ok(Poll::Pending) => return Poll::Pending,
            Err(panic) => Error::from_panic(panic),
        }
    };
    // It keeps its slot until it has really stopped.
    runner.stop();
    Poll::Ready(Err(error))
}

async fn make_attempt(
    job: &mut BoxedJob,
    attempt: &Attempt,
    mut watch: Watch<'_>,
) -> Result<Verdict, Error> {
    let mut future = watch.current.enter(|| job.attempt(attempt)).map_err(Error::from_panic)?;
    let verdict = poll_fn(|cx| {
        if watch.cancelled() {
            attempt.stop(Stop::Cancelled);
        }
        let polled = watch.current.enter(|| future.as_mut().poll(cx)).map_err(Error::from_panic)?;
        if polled.is_pending() && attempt.stop_reason().is_none() && watch.deadline.passed(cx) {
            attempt.stop(Stop::TimedOut);
        }
        polled.map(Ok)
    })
    .await;
    contain(|| drop(future));
    verdict
}
