//! Runs tasks on their pools' handlers, whichever backend hands them out.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use tokio::sync::Semaphore;

use super::outboxes::Outboxes;
use super::resources::Resources;
use crate::daemon::backend::{Delivered, Delivery, Handout, NewTask, Runner, Shutdown};
use crate::daemon::flood;
use crate::daemon::handler::{Handler, Outcome, Request, Sent};
use crate::daemon::live::Live;
use crate::daemon::task::{
    AttemptReport, Ending, MAX_NAME, Result, STDERR_CUT, Start, Task, TaskError, Timestamp,
    check_size,
};
use crate::reload::{Member, PoolSet};
use crate::{Attempt, DEFAULT_CLASS, Error, Feedback, Pool, Totals, Verdict};

/// With this many outcomes undelivered, submits that name the callback are refused.
const MOST_UNDELIVERED: u64 = 100_000;

pub struct TaskRunner {
    pub pools: PoolSet<Resources>,
    pub outboxes: Outboxes,
    pub shutdown: Shutdown,
    pub live: Arc<Live>,
    /// Held by a running task that may be what kills the daemon.
    alone: Semaphore,
}

impl TaskRunner {
    pub fn new() -> Self {
        let (pools, outboxes, shutdown, live) = Default::default();
        Self { pools, outboxes, shutdown, live, alone: Semaphore::new(1) }
    }

    pub fn member(&self, pool: &str) -> Result<Arc<Member<Resources>>> {
        self.pools.get(pool).ok_or_else(|| TaskError::UnknownPool(pool.into()))
    }

    /// The pool, if it takes tasks.
    pub fn open_member(&self, pool: &str) -> Result<Arc<Member<Resources>>> {
        let member = self.member(pool)?;
        if member.pool.is_closed() { Err(self.refuse(pool, &Error::Closed)) } else { Ok(member) }
    }

    fn count(&self, pool: &str, counter: impl FnOnce(&mut Totals) -> &mut u64) {
        if let Some(member) = self.pools.get(pool) {
            *counter(&mut member.resources.lasting.totals.lock()) += 1;
        }
    }

    /// Runs the handler once for a task that has started, and returns the report, the outcome and
    /// the output.
    async fn run_handler(
        &self,
        (pool, attempt, resources): (&Pool, &Attempt, &Resources),
        handler: &Handler,
        task: &mut Task,
        payload: &Bytes,
        handout: &mut dyn Handout,
    ) -> (AttemptReport, Outcome, Bytes) {
        let request = Request {
            id: &task.id.0,
            attempt: task.attempts + 1,
            payload: payload.clone(),
            options: &task.options,
            timeout: task.options.timeout.or(attempt.config().timeout),
        };
        let stop = async {
            tokio::select! {
                biased;
                () = handout.cancelled() => task.cancelling = true,
                () = self.shutdown.interrupt.cancelled() => {}
            }
        };
        let reply = handler.run(request, stop).await;
        // One caller's deadline says nothing of the downstream, unless the pool would wait no longer.
        let is_impatient = |own| attempt.config().timeout.is_none_or(|usual| own < usual);
        let verdict = match &reply.outcome {
            Outcome::Stopped => {
                pool.report(Feedback::Unrelated);
                resources.lasting.breaker.ended(reply.began);
                Verdict::Requeue
            }
            Outcome::TimedOut(cause) if task.options.timeout.is_some_and(is_impatient) => {
                pool.report(Feedback::Unrelated);
                resources.lasting.breaker.note_timeout(cause);
                resources.lasting.breaker.ended(reply.began);
                Verdict::Retry
            }
            _ => {
                let sent = Sent {
                    id: task.id.0.as_bytes(),
                    key: task.options.key.as_deref(),
                    repeatable: task.options.retries.unwrap_or(pool.config().retries) > 0,
                    health: handler.health(),
                    under_way: None,
                };
                let breaker = &resources.lasting.breaker;
                pool.report(breaker.feedback(attempt.config(), sent.key, &reply.outcome));
                breaker.settle(pool, sent, &reply.outcome, reply.began)
            }
        };
        let stderr = (!reply.stderr.bytes.is_empty()).then(|| {
            let mark = if reply.stderr.cut { STDERR_CUT } else { "" };
            [mark, &String::from_utf8_lossy(&reply.stderr.bytes)].concat()
        });
        let (error, output_cut) = (reply.outcome.error().map(String::from), reply.output.cut);
        (
            AttemptReport { verdict, error, stderr, output_cut, output_end: reply.output_end },
            reply.outcome,
            reply.output.bytes.into(),
        )
    }
}

#[async_trait]
impl Runner for TaskRunner {
    fn pool(&self, name: &str) -> Option<Pool> {
        // Stored tasks of a pool that has only a gate are kept, as for one that has left the file.
        let member = self.pools.get(name).filter(|member| !member.settings.is_only_gate());
        member.map(|member| member.pool.clone())
    }

    fn pool_to_limit(&self, name: &str) -> Option<Pool> {
        self.pools.get(name).map(|member| member.pool.clone())
    }

    fn is_held(&self, name: &str) -> bool {
        self.pools.get(name).is_some_and(|member| {
            let lasting = &member.resources.lasting;
            let is_only_gate = member.settings.is_only_gate();
            (if is_only_gate { &lasting.gate.breaker } else { &lasting.breaker }).hold().is_some()
        })
    }

    fn arrivals(&self, name: &str) -> f64 {
        self.pools.get(name).map_or(0.0, |member| *member.resources.lasting.arrivals.lock())
    }

    fn note_paused_by_total(&self, name: &str, is_paused: bool) {
        if let Some(member) = self.pools.get(name) {
            member.resources.lasting.set_paused_by_total(is_paused);
        }
    }

    async fn check(&self, pool: &str, task: &NewTask, undelivered: u64) -> Result<()> {
        let Member { settings, resources, .. } = &*self.open_member(pool)?;
        task.options.check()?;
        let key = task.idempotency_key.as_deref();
        check_size("idempotency key", key.map_or(0, str::len), MAX_NAME)?;
        check_size("payload", task.payload.len(), settings.max_payload)?;
        // An unset variable in a client would otherwise make all of its tasks one.
        if key == Some("") {
            return Err(TaskError::Invalid("the idempotency key is empty".into()));
        }
        let callback = task.options.callback.as_ref();
        if let Some(name) = callback.filter(|name| !settings.callbacks.contains_key(*name)) {
            return Err(TaskError::Invalid(format!("pool {pool} has no callback {name:?}")));
        }
        let is_known =
            |class: &str| class == DEFAULT_CLASS || settings.config.classes.contains_key(class);
        if let Some(class) = task.options.class.as_deref().filter(|class| !is_known(class)) {
            return Err(self.refuse(pool, &Error::UnknownClass(class.into())));
        }
        if let Some(name) = callback.filter(|_| undelivered >= MOST_UNDELIVERED) {
            let why = format!("callback {name} has {MOST_UNDELIVERED} outcomes undelivered");
            return Err(TaskError::Full(why));
        }
        // A handler that has yet to start checks each payload when it runs it.
        let Some(handler) = resources.handler.get() else { return Ok(()) };
        handler.check_payload(&task.payload.load().await?).map_err(TaskError::Invalid)
    }

    fn refuse(&self, pool: &str, why: &Error) -> TaskError {
        self.count(pool, |Totals { rejected, .. }| match why {
            Error::Closed => &mut rejected.closed,
            Error::UnknownClass(_) => &mut rejected.unknown_class,
            Error::SubmitTimeout => &mut rejected.submit_timeout,
            _ => &mut rejected.full,
        });
        match why {
            Error::Closed if self.shutdown.stopping.is_cancelled() => TaskError::Stopping,
            Error::Closed => TaskError::RemovedPool(pool.into()),
            Error::UnknownClass(_) => TaskError::Invalid(format!("{pool}: {why}")),
            _ => TaskError::Full(format!("{pool}: {why}")),
        }
    }

    fn accepted(&self, pool: &str) {
        self.count(pool, |totals| &mut totals.accepted);
    }

    fn saw_backlog(&self, pool: &str, waiting: bool) {
        if let Some(member) = self.pools.get(pool) {
            member.pool.set_backlog_elsewhere(waiting);
            member.resources.lasting.breaker.set_backlog_elsewhere(waiting);
        }
    }

    fn wants_newest(&self, pool: &str) -> bool {
        let view = self.pools.get(pool).map(|member| member.resources.lasting.breaker.view());
        view.is_some_and(|view| view.held.is_some() && view.probe_at == Some(1.0))
    }

    async fn attempt(
        &self,
        attempt: &Attempt,
        task: &mut Task,
        payload: &Bytes,
        handout: &mut dyn Handout,
    ) -> (Verdict, Bytes) {
        let not_begun = (Verdict::Requeue, Bytes::new());
        // A removed pool can be forgotten just as a shared task is handed to it.
        let Some((member, resources)) =
            self.pools.get(&task.pool).zip(attempt.resources::<Resources>())
        else {
            return not_begun;
        };
        let pool = member.pool.clone();
        task.keep_payload = member.settings.keep_payload;
        // It would keep its generation's resources for as long as the task runs.
        drop(member);
        // A pool is held until its handler has started.
        let Some(handler) = resources.handler.get() else { return not_begun };
        let _alone = match task.before_attempt(Timestamp::now()) {
            Start::Never => {
                log_if_failed(task, task.error.as_deref());
                return (Verdict::Failed, Bytes::new());
            }
            Start::Now => None,
            Start::Alone => tokio::select! {
                turn = self.alone.acquire() => Some(turn),
                () = handout.cancelled() => return not_begun,
                () = self.shutdown.stopping.cancelled() => None,
            },
        };
        if self.shutdown.stopping.is_cancelled() {
            resources.lasting.stop(&pool);
            return not_begun;
        }
        task.start(Timestamp::now());
        if !handout.started(task).await {
            task.put_back();
            return not_begun;
        }
        let (report, outcome, output) =
            self.run_handler((&pool, attempt, resources), handler, task, payload, handout).await;
        if matches!(outcome, Outcome::Stopped) {
            task.interrupt(Timestamp::now());
        }
        let verdict = task.after_attempt(report, &pool.config(), fastrand::f64(), Timestamp::now());
        if task.has_ended() {
            log_if_failed(task, outcome.cause());
            return (verdict, output);
        }
        resources.lasting.totals.lock().retried += 1;
        (verdict, Bytes::new())
    }

    fn ended(&self, task: &Task) {
        let Some((how, _)) = task.end() else { return };
        self.count(&task.pool, |totals| match how {
            Ending::Succeeded => &mut totals.succeeded,
            Ending::Failed => &mut totals.failed,
            Ending::Cancelled => &mut totals.cancelled,
            Ending::Dropped => &mut totals.dropped,
            Ending::Expired => &mut totals.expired,
        });
    }

    fn outbox(&self, pool: &str, callback: &str) -> Pool {
        self.outboxes.get(pool, callback).pool.clone()
    }

    fn hold_outbox(&self, pool: &str, callback: &str, pause: Duration) {
        self.outboxes.get(pool, callback).hold(pause);
    }

    async fn deliver(&self, delivery: Delivery) -> Delivered {
        let sent = self.shutdown.interrupt.run_until_cancelled(self.outboxes.deliver(delivery));
        sent.await.unwrap_or(Delivered::Interrupted)
    }

    fn live(&self) -> Arc<Live> {
        self.live.clone()
    }

    fn shutdown(&self) -> &Shutdown {
        &self.shutdown
    }
}

/// `cause` must be safe to log, which a task's error is not: it may quote the payload.
fn log_if_failed(task: &Task, cause: Option<&str>) {
    let Task { id, pool, attempts, .. } = task;
    if matches!(task.end(), Some((Ending::Failed, _))) && flood::admits(pool, "failed tasks") {
        let cause = cause.unwrap_or_default();
        tracing::warn!(pool, task = id.0, attempts, "{pool}: task {id} failed: {cause}");
    }
}
