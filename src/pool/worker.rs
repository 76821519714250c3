//! Workers: tokio tasks that run started tasks one after another, and end when there are none.
//!
//! The scheduler starts a task as soon as it may, and the task then stands in `ready`. Calling a
//! worker for each would cost a spawn for each, so one is called at a time. A worker that takes a
//! task and leaves others behind calls the next before it runs its own, so that however long its
//! own takes, the others do not wait for it.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use super::context::{self, Current};
use super::error::end_of;
use super::generation::Generation;
use super::job::{Attempt, BoxedJob, Stop, Verdict};
use super::node::Runner;
use super::shared::{Load, Shared, State, Turn};
use super::work::{Deadline, Work, contain, step_aside};
use crate::Error;
use crate::sched::Ticket;

/// Tasks that a worker runs before it lets the runtime's other tasks have a turn.
const BUDGET: u32 = 256;

/// Workers that are on their way to `ready`.
#[derive(Default)]
pub struct Coming {
    /// In a queue that any thread can take them from.
    surely: u32,
    /// Perhaps stuck behind the submitter that spawned them; see [`context`].
    perhaps: u32,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Call {
    /// For a lone task. It runs as soon as its submitter awaits something, as if it were spawned.
    Perhaps,
    Surely,
}

impl Coming {
    #[inline]
    pub fn call_for(&mut self, ready: usize) -> Option<Call> {
        if self.surely > 0 || (self.perhaps as usize) >= ready {
            return None;
        }
        let call = if ready == 1 { Call::Perhaps } else { Call::Surely };
        *self.count(call) += 1;
        Some(call)
    }

    #[inline]
    fn count(&mut self, call: Call) -> &mut u32 {
        match call {
            Call::Perhaps => &mut self.perhaps,
            Call::Surely => &mut self.surely,
        }
    }
}

impl Call {
    pub fn make(self, shared: &Arc<Shared>) {
        let worker = Worker {
            shared: shared.clone(),
            called: Some(self),
            task: None,
            stops_seen: 0,
            retired: false,
        };
        shared.executor.spawn(worker.run());
        context::woke(shared);
        if self == Call::Surely {
            context::free_woken(shared);
        }
    }
}

struct Worker {
    shared: Arc<Shared>,
    /// How it is counted in [`Coming`].
    called: Option<Call>,
    task: Option<(Ticket, Work)>,
    stops_seen: u64,
    retired: bool,
}

/// What becomes of a task after an attempt.
enum Next {
    End(Result<(), Error>),
    Again(Option<Duration>),
}

/// An ended task, whose outcome is delivered after the lock is released.
type Delivery = (Work, Result<(), Error>);

/// What an attempt needs from the generation that it started in.
enum Terms {
    Future { timeout: Option<Duration> },
    Job { number: u32, generation: Arc<Generation> },
}

impl Worker {
    async fn run(mut self) {
        context::resumed();
        // The waker passes from each task's entry to the next, so that a cancel can reach us.
        let mut waker = None;
        let mut next = None;
        let mut budget = BUDGET;
        loop {
            if waker.is_none() && next.is_none() {
                waker = Some(poll_fn(|cx| Poll::Ready(cx.waker().clone())).await);
            }
            budget -= 1;
            let terms = self.exchange(next.take(), &mut waker, budget > 0);
            next = match terms {
                Some(Terms::Future { timeout }) => Some(Next::End(self.run_future(timeout).await)),
                Some(Terms::Job { number, generation }) => {
                    Some(self.run_job(number, generation).await)
                }
                None if self.called.is_some() => {
                    step_aside().await;
                    context::resumed();
                    budget = BUDGET;
                    None
                }
                None => break,
            };
        }
        self.retired = true;
    }

    /// Hands back the last task and, if `take`, takes the next, in one turn of the lock. Coming
    /// back later instead is promised through `called`.
    #[inline]
    fn exchange(
        &mut self,
        next: Option<Next>,
        waker: &mut Option<Waker>,
        take: bool,
    ) -> Option<Terms> {
        let Self { shared, called, task, stops_seen, .. } = self;
        let (ended, terms) = shared.with(|state, turn| {
            if let Some(call) = called.take() {
                *state.coming.count(call) -= 1;
            }
            let ended = task.take().zip(next).and_then(|((ticket, work), next)| {
                let (load, ended) = state.hand_back(ticket, work, next, turn);
                if let Load::Worker(ours) = load {
                    *waker = Some(ours);
                }
                ended
            });
            state.dispatch(turn);
            if state.ready.is_empty() || state.stranded {
                return (ended, None);
            }
            let Some(ours) = waker.take_if(|_| take) else {
                *called = Some(Call::Surely);
                state.coming.surely += 1;
                return (ended, None);
            };
            *stops_seen = shared.stops.load(Ordering::Relaxed);
            let Some((ticket, work, terms)) = state.take_ready(ours) else { return (ended, None) };
            *task = Some((ticket, work));
            // A worker that is only perhaps coming will not do while this one may be long busy.
            if !state.ready.is_empty() && state.coming.surely == 0 {
                state.coming.surely += 1;
                turn.call = Some(Call::Surely);
            }
            (ended, Some(terms))
        });
        if let Some((work, outcome)) = ended
            && work.end(outcome)
        {
            context::woke(shared);
        }
        if terms.is_some() {
            context::free_woken(shared);
        }
        terms
    }

    #[inline]
    async fn run_future(&mut self, timeout: Option<Duration>) -> Result<(), Error> {
        let Some((ticket, Work::Future(runner))) = &mut self.task else {
            unreachable!("the terms were a future's")
        };
        let mut watch =
            Watch::new(&self.shared, *ticket, self.stops_seen, runner.timeout().or(timeout));
        poll_fn(|cx| poll_runner(runner, &mut watch, cx)).await
    }

    async fn run_job(&mut self, number: u32, generation: Arc<Generation>) -> Next {
        let Some((ticket, Work::Job(job))) = &mut self.task else {
            unreachable!("the terms were a job's")
        };
        let watch = Watch::new(
            &self.shared,
            *ticket,
            self.stops_seen,
            job.timeout().or(generation.config.timeout),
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
            (Verdict::Retry, _) if number <= config.retries => {
                (number, Some(config.backoff.delay(number, fastrand::f64())))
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
                self.shared.withdraw(ticket);
                work.end(Err(Error::Cancelled));
            }
        }
    }
}

impl State {
    /// Frees the task's slot. Returns its entry's load and, if it has ended, what to deliver.
    #[inline]
    fn hand_back(
        &mut self,
        ticket: Ticket,
        work: Work,
        next: Next,
        turn: &mut Turn,
    ) -> (Load, Option<Delivery>) {
        let outcome = match next {
            Next::End(outcome) => outcome,
            Next::Again(backoff) => match self.sched.entry_mut(ticket).map(|entry| &mut entry.load)
            {
                Some(load @ Load::Worker(_)) => {
                    let load = std::mem::replace(load, Load::Pool(work));
                    self.sched.retry(ticket, backoff, &mut turn.now);
                    return (load, None);
                }
                _ => Err(Error::Cancelled),
            },
        };
        (self.sched.finish(ticket, end_of(&outcome), &mut turn.now), Some((work, outcome)))
    }

    #[inline]
    fn take_ready(&mut self, waker: Waker) -> Option<(Ticket, Work, Terms)> {
        loop {
            let ticket = self.ready.pop_front()?;
            let Some(entry) = self.sched.entry_mut(ticket) else { continue };
            let (number, generation) = (entry.attempt(), entry.generation());
            let Load::Pool(work) = std::mem::replace(&mut entry.load, Load::Worker(waker)) else {
                unreachable!("a task is ready only once")
            };
            let generation = self.generation(generation);
            let terms = match work {
                Work::Future(_) => Terms::Future { timeout: generation.config.timeout },
                Work::Job(_) => Terms::Job { number, generation: generation.clone() },
            };
            return Some((ticket, work, terms));
        }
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
