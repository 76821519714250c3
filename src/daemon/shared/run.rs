//! Takes one pulled task through one attempt, and records what came of it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crate::{Error, Pool, Verdict};
use async_nats::jetstream::AckKind;
use tokio::sync::Notify;
use tokio::time::sleep;

use super::feed::Lease;
use super::intake::Seat;
use super::job::{Ran, Started};
use super::link::{AGAIN, Result};
use super::lock;
use super::record::{Record, from_now};
use super::share::Share;
use super::store::Note;
use crate::daemon::attempt::{SUSPECT, conclude, guilt};
use crate::daemon::journal;
use crate::daemon::wire::{State, Timestamp};

/// For this long after a task that took less, a start is noted only if its task still runs after
/// this long. That saves short tasks one write of three.
const BRISK: Duration = Duration::from_millis(100);
/// How often a task that is in the pool is looked after.
const LOOK: Duration = Duration::from_secs(1);
/// A task that took an idempotency key this much later found it expired, and is no rival.
const RIVALRY: Duration = Duration::from_secs(3600);

/// A pulled task.
struct Holding<'a> {
    share: &'a Arc<Share>,
    lease: &'a Lease,
    record: Record,
    /// The number of the last note that is known.
    seen: u64,
    /// Whether a note says that it runs.
    claimed: bool,
    /// Whether it goes to the back of the backlog, as a new message.
    moves: bool,
    /// Whether its outcome is stored.
    recorded: bool,
    /// The note that ended the task or passed it to another message, if somebody wrote one.
    overtaken: Option<Note>,
}

impl Share {
    pub(super) async fn carry(self: Arc<Self>, lease: Lease, seat: Seat, nudge: Arc<Notify>) {
        let answer = tokio::select! {
            biased;
            answer = self.serve(&lease, seat, &nudge) => answer,
            never = lease.renew() => never,
        };
        lock(&self.intake).held.remove(&lease.seq);
        lease.answer(answer.unwrap_or(AckKind::Nak(Some(AGAIN)))).await;
    }

    async fn serve(self: &Arc<Self>, lease: &Lease, seat: Seat, nudge: &Notify) -> Result<AckKind> {
        let Some(record) = Record::decode(lease.message.payload.clone()) else {
            let pool = &self.store.pool;
            tracing::warn!(
                pool,
                "{pool}: leaving message {}, which this version cannot read",
                lease.seq
            );
            return Ok(AckKind::Nak(Some(Duration::from_secs(60))));
        };
        let Some(record) = record.stored_as(lease.seq) else { return Ok(AckKind::Ack) };
        let is_new = lease.deliveries == 1 && record.after.is_none();
        let mut task = Holding {
            share: self,
            lease,
            record,
            seen: 0,
            claimed: false,
            moves: false,
            recorded: false,
            overtaken: None,
        };
        if !is_new {
            Box::pin(task.resume()).await?;
        }
        if task.seen == 0
            && task.record.idempotency.is_some()
            && let Some(rival) = Box::pin(self.store.rival(&task.record)).await?
            && rival.since.0 < task.record.task.accepted_at.0 + RIVALRY
        {
            return Ok(AckKind::Ack);
        }
        let is_brisk = is_new && journal::now() < self.brisk_until.load(Relaxed);
        task.advance(seat, nudge, is_brisk).await
    }
}

impl Holding<'_> {
    /// Learns what became of the task before this delivery.
    async fn resume(&mut self) -> Result<()> {
        let Some(note) = self.share.store.note(&self.record.task.id).await? else { return Ok(()) };
        self.seen = note.seq;
        if self.record.after == Some(note.seq) {
            return Ok(());
        }
        let Some(mut record) = self.own(note) else { return Ok(()) };
        if record.task.state == State::Running {
            record.task.attempts = record.task.attempts.saturating_sub(1);
            record.crashes += 1;
            (record.task.due_at, record.queued_at) = (None, Some(Timestamp::now()));
        }
        record.payload = std::mem::take(&mut self.record.payload);
        self.record = record;
        Ok(())
    }

    /// The note's record, unless it says that this message has nothing left to do.
    fn own(&mut self, note: Note) -> Option<Record> {
        if note.record.message == self.lease.seq && !note.record.task.state.is_final() {
            return Some(note.record);
        }
        self.overtaken = Some(note);
        None
    }

    /// Reads what others have written since.
    async fn refresh(&mut self) -> Result<()> {
        let note = self.share.store.note(&self.record.task.id).await?;
        self.seen = note.as_ref().map_or(0, |note| note.seq);
        let record = note.and_then(|note| self.own(note));
        self.record.cancelling |= record.is_some_and(|record| record.cancelling);
        Ok(())
    }

    /// Writes the record as a note. False if another came first, which it has then read.
    async fn put(&mut self) -> Result<bool> {
        match self.share.store.put(&mut self.record, self.seen).await? {
            Some(seq) => self.seen = seq,
            None => return Box::pin(self.refresh()).await.map(|()| false),
        }
        Ok(true)
    }

    fn is_wanted(&self) -> bool {
        self.overtaken.is_none() && !self.record.cancelling
    }

    async fn claim(&mut self) -> Result<()> {
        while !self.claimed && self.is_wanted() {
            self.claimed = self.put().await?;
        }
        Ok(())
    }

    async fn advance(&mut self, seat: Seat, nudge: &Notify, is_brisk: bool) -> Result<AckKind> {
        let share = self.share;
        let Some(pool) = share.host.pool() else { return Ok(AckKind::Nak(None)) };
        let waited = self.record.waited();
        let failure = match (self.record.delay(), guilt(self.record.crashes)) {
            _ if !self.is_wanted() => Some((Error::Cancelled, None)),
            (Some(delay), _) => return Ok(AckKind::Nak(Some(delay))),
            (_, Some(guilt)) => Some((Error::Failed, Some(guilt))),
            _ if pool.config().queue_timeout.is_some_and(|most| waited > most) => {
                Some((Error::Expired, None))
            }
            _ => None,
        };
        if let Some((error, detail)) = failure {
            drop(seat);
            self.record.end(conclude(Err(error), detail));
            return self.report().await;
        }
        let _alone = match self.record.crashes >= SUSPECT {
            true => match share
                .daemon
                .stopping
                .run_until_cancelled(share.host.quarantine().acquire())
                .await
            {
                None => return Ok(AckKind::Nak(None)),
                alone => alone,
            },
            false => None,
        };
        let task = &mut self.record.task;
        let (attempts, started_at) = (task.attempts, task.started_at);
        (task.state, task.attempts, task.due_at) = (State::Running, attempts + 1, None);
        task.started_at = Some(Timestamp::now());
        if !is_brisk {
            Box::pin(self.claim()).await?;
        }
        let ran =
            if self.is_wanted() { self.attend(&pool, seat, waited, nudge).await } else { None };
        match ran {
            Some(ran) => self.judge(ran),
            None => {
                let task = &mut self.record.task;
                (task.state, task.attempts, task.started_at) =
                    (State::Queued, attempts, started_at);
            }
        }
        self.report().await
    }

    /// Runs an attempt in the pool, and stops it if it is cancelled. `None` if it never began.
    async fn attend(
        &mut self,
        pool: &Pool,
        seat: Seat,
        waited: Duration,
        nudge: &Notify,
    ) -> Option<Ran> {
        let (share, since) = (self.share, Instant::now());
        let (started, ended) = Started::new(share, pool, &self.record, seat, waited);
        let watch = async {
            let (stopping, mut pause) = (&share.daemon.stopping, BRISK);
            while self.is_wanted() {
                tokio::select! {
                    () = sleep(pause) => pause = LOOK,
                    () = nudge.notified() => {}
                }
                // A hold, a shrink or a stop has come between the pull and the start.
                let settings = share.settings.load_full();
                let is_stuck =
                    since.elapsed() > LOOK && (settings.shared || settings.config.workers == 0);
                if (is_stuck || stopping.is_cancelled()) && started.withdraw() {
                    break;
                }
                // The task goes on while NATS is away.
                let _ = if self.claimed {
                    Box::pin(self.refresh()).await
                } else {
                    Box::pin(self.claim()).await
                };
            }
            started.cancel();
            std::future::pending().await
        };
        let ran = tokio::select! {
            biased;
            ran = ended => ran.ok(),
            never = watch => never,
        };
        let brisk = BRISK.as_millis() as i64;
        if let Some(Ran { end, .. }) = &ran
            && end.started.is_some_and(|started| end.ended - started < brisk)
        {
            share.brisk_until.store(end.ended + brisk, Relaxed);
        }
        ran
    }

    /// Puts an attempt's result into the record.
    fn judge(&mut self, Ran { verdict, mut end, backoff }: Ran) {
        let record = &mut self.record;
        let outcome = match (verdict, backoff) {
            (Verdict::Succeeded, _) => Ok(()),
            _ if record.cancelling => Err(Error::Cancelled),
            (Verdict::Requeue, _) => {
                (record.task.state, record.task.attempts) = (State::Queued, end.attempts - 1);
                // One that failed goes to the back, so that an outage does not wear out one task.
                self.moves = end.error.is_some();
                record.queued_at = Some(Timestamp::now());
                return;
            }
            (Verdict::Retry, Some(backoff)) => {
                record.task = end.close(record.task.clone());
                let task = &mut record.task;
                (task.state, task.due_at, task.ended_at) =
                    (State::Scheduled, Some(from_now(backoff)), None);
                (task.output_cut, record.crashes) = (false, 0);
                lock(&self.share.tally).own.retried += 1;
                return;
            }
            _ => Err(Error::Failed),
        };
        (end.state, end.error) = conclude(outcome, end.error);
        record.task = end.close(record.task.clone());
        record.output = end.output;
    }

    /// Stores the record, however long NATS is away, and says what to do with the message.
    async fn report(&mut self) -> Result<AckKind> {
        loop {
            match Box::pin(self.try_report()).await {
                Err(_) if !self.share.daemon.interrupt.is_cancelled() => sleep(AGAIN).await,
                answer => return answer,
            }
        }
    }

    /// Passes the task to a new message. False if another note came first, which it has then read.
    async fn move_to_back(&mut self) -> Result<bool> {
        let (store, mut next) = (&self.share.store, self.record.clone());
        next.after = Some(self.seen);
        next.message = store.enqueue(&self.lease.source, &mut next).await?.await?;
        match store.put(&mut next, self.seen).await? {
            Some(_) => Ok(true),
            None => self.refresh().await.map(|()| false),
        }
    }

    async fn try_report(&mut self) -> Result<AckKind> {
        let (share, store) = (self.share, &self.share.store);
        while self.overtaken.is_none() {
            if self.record.cancelling && !self.record.task.state.is_final() {
                self.record.end(conclude(Err(Error::Cancelled), None));
            }
            let state = self.record.task.state;
            if state == State::Queued && self.moves {
                if Box::pin(self.move_to_back()).await? {
                    return Ok(AckKind::Ack);
                }
            } else if self.recorded || self.put().await? {
                if !state.is_final() {
                    return Ok(AckKind::Nak(self.record.delay()));
                }
                self.recorded = true;
                Box::pin(store.announce(self.seen, &self.record)).await?;
                share.count_end(&self.record.task);
                return Ok(AckKind::Ack);
            }
        }
        let note = self.overtaken.as_ref().expect("the loop ends with one");
        if note.record.task.state.is_final() && note.record.message == self.lease.seq {
            Box::pin(store.announce(note.seq, &note.record)).await?;
            // It is this daemon's own, if the answer to the write was lost.
            if note.record.task == self.record.task {
                share.count_end(&self.record.task);
            }
        }
        Ok(AckKind::Ack)
    }
}
