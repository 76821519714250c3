//! One attempt at a shared task, as this machine's pool sees it.
//!
//! Whatever happens, the job tells the pool that it succeeded, since a retry belongs to the shared
//! backlog. [`Tally`] takes these jobs out of the pool's totals, and puts their tasks in.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use crate::{Attempt, Error, Job, Pool, Ticket, Totals, Verdict};
use tokio::sync::oneshot;

use super::intake::Seat;
use super::lock;
use super::record::Record;
use super::share::Share;
use crate::daemon::attempt::Runner;
use crate::daemon::journal::{self, End, Row};
use crate::daemon::wire::State;

/// What came of an attempt.
pub struct Ran {
    pub verdict: Verdict,
    pub end: End,
    /// The wait before a retry, if the task has one left.
    pub backoff: Option<Duration>,
}

/// A job that is in the pool.
pub struct Started {
    share: Arc<Share>,
    pool: Pool,
    ticket: Ticket,
    /// Set by whichever comes first, the start or the withdrawal.
    decided: Arc<AtomicBool>,
}

impl Started {
    /// The receiver gets nothing if the attempt never begins.
    pub fn new(
        share: &Arc<Share>,
        pool: &Pool,
        record: &Record,
        seat: Seat,
        waited: Duration,
    ) -> (Self, oneshot::Receiver<Ran>) {
        let Record { task, content_type, traceparent, payload, .. } = record;
        let (content_type, traceparent) = (content_type.clone(), traceparent.clone());
        let row = Row { content_type, traceparent, payload: payload.clone(), ..Row::default() };
        lock(&share.tally).jobs.accepted += 1;
        let reservation = pool.task().restore(task.attempts - 1, waited);
        let (ticket, decided) = (reservation.ticket(), Arc::new(AtomicBool::new(false)));
        let started =
            || Self { share: share.clone(), pool: pool.clone(), ticket, decided: decided.clone() };
        let (reply, ended) = oneshot::channel();
        reservation.submit_job(SharedJob {
            own: started(),
            id: task.id.clone(),
            row,
            seat,
            ran: None,
            reply,
        });
        (started(), ended)
    }

    /// Makes sure that the attempt never begins, unless it has.
    pub fn withdraw(&self) -> bool {
        !self.decided.swap(true, SeqCst)
    }

    pub fn cancel(&self) {
        self.pool.cancel(self.ticket);
    }
}

struct SharedJob {
    own: Started,
    id: String,
    row: Row,
    seat: Seat,
    ran: Option<Ran>,
    reply: oneshot::Sender<Ran>,
}

impl Job for SharedJob {
    async fn attempt(&mut self, attempt: &Attempt) -> Verdict {
        let Started { share, pool, decided, .. } = &self.own;
        if !decided.swap(true, SeqCst) {
            self.seat.used = true;
            let (config, number) = (attempt.config(), attempt.number());
            let mut end = End::new(0, State::Running, None);
            (end.attempts, end.started) = (number, Some(end.ended));
            let (handler, breaker) = (share.host.handler(attempt), share.host.breaker());
            let runner = Runner { pool, handler, breaker, interrupt: &share.daemon.interrupt };
            let verdict = runner.run(attempt, &self.id, &self.row, &mut end).await;
            end.ended = journal::now();
            let backoff =
                (number <= config.retries).then(|| config.backoff.delay(number, fastrand::f64()));
            self.ran = Some(Ran { verdict, end, backoff });
        }
        lock(&share.tally).jobs.succeeded += 1;
        Verdict::Succeeded
    }

    fn ended(self, outcome: Result<(), Error>) {
        let jobs = &mut lock(&self.own.share.tally).jobs;
        match outcome {
            Err(Error::Cancelled) => jobs.cancelled += 1,
            Err(Error::Expired) => jobs.expired += 1,
            _ => {}
        }
        if let Some(ran) = self.ran {
            let _ = self.reply.send(ran);
        }
    }
}

/// What this daemon has done with a pool's shared tasks.
#[derive(Default)]
pub struct Tally {
    /// Tasks that were submitted here, and outcomes that were recorded here.
    pub own: Totals,
    /// What the pool has counted for their jobs.
    jobs: Totals,
    /// The pool's totals for its journalled tasks.
    local: Totals,
}

impl Tally {
    /// Corrects totals that were read from the pool just before.
    pub fn correct(&mut self, totals: &mut Totals) {
        let counters: [fn(&mut Totals) -> &mut u64; 6] = [
            |totals| &mut totals.accepted,
            |totals| &mut totals.succeeded,
            |totals| &mut totals.failed,
            |totals| &mut totals.cancelled,
            |totals| &mut totals.expired,
            |totals| &mut totals.retried,
        ];
        for counter in counters {
            // A job is counted here and in the pool a moment apart, and no counter may fall.
            let local = counter(totals).saturating_sub(*counter(&mut self.jobs));
            *counter(&mut self.local) = local.max(*counter(&mut self.local));
            *counter(totals) = *counter(&mut self.local) + *counter(&mut self.own);
        }
        totals.rejected.full += self.own.rejected.full;
        totals.rejected.submit_timeout += self.own.rejected.submit_timeout;
    }
}
