//! A journalled task, as its pool sees it.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use crate::{Attempt, Error, Job, Verdict};

use super::Resources;
use super::book::{Place, Running};
use super::desk::Desk;
use crate::daemon::attempt::{Runner, SUSPECT, conclude, guilt, log_failure};
use crate::daemon::journal::{self, End, Row, Seq, Slot, Store, Wait};
use crate::daemon::wire::State;

/// The wait after a task could not be read.
const UNREADABLE: Duration = Duration::from_secs(1);

/// All that a queued task costs beyond its place in the pool and the book.
pub struct TaskJob {
    desk: Arc<Desk>,
    seq: Seq,
    last: Option<Box<Last>>,
}

/// An attempt that the pool has yet to judge.
struct Last {
    end: End,
    row: Option<Arc<Row>>,
    slot: Option<Slot>,
    /// Whether it leaves the task as it was, which an attempt that never returns does too.
    requeued: bool,
}

impl TaskJob {
    pub fn new(desk: Arc<Desk>, seq: Seq) -> Self {
        Self { desk, seq, last: None }
    }
}

impl Job for TaskJob {
    async fn attempt(&mut self, attempt: &Attempt) -> Verdict {
        let desk = &self.desk;
        // Counted before `stopping` is read, so that a stop either waits for this or prevents it.
        desk.core.attempts.fetch_add(1, SeqCst);
        let mut end = End::new(self.seq, State::Running, None);
        (end.attempts, end.started) = (attempt.number(), Some(end.ended));
        let last = self.last.insert(Box::new(Last { end, row: None, slot: None, requeued: true }));
        let verdict = last.run(desk, attempt).await;
        last.requeued = matches!(verdict, Verdict::Requeue);
        verdict
    }

    fn retrying(&mut self, _attempts: u32, delay: Duration) {
        let Some(last) = self.last.take() else { return };
        let (Last { mut end, slot, requeued, .. }, core) = (*last, &self.desk.core);
        slot.into_iter().for_each(|slot| core.slots.erase(slot));
        self.desk.book().put_back(self.seq, !delay.is_zero());
        if !requeued {
            end.output = bytes::Bytes::new();
            let wait = Wait::new(journal::now(), delay);
            core.journal.record(move |store: &mut Store| store.back_off(&end, wait), false);
        }
        core.attempts.fetch_sub(1, SeqCst);
    }

    fn ended(mut self, outcome: Result<(), Error>) {
        // The end of the runtime cancels every job too, and those tasks must stay in the journal.
        if outcome == Err(Error::Cancelled)
            && !matches!(self.desk.book().place(self.seq), Some(Place::Cancelling))
        {
            return self.retrying(0, Duration::ZERO);
        }
        let Self { desk, seq, last } = self;
        let core = desk.core.clone();
        let Some(last) = last else {
            let (state, error) = conclude(outcome, None);
            return desk.end(End::new(seq, state, error), None);
        };
        let Last { mut end, row, slot, .. } = *last;
        slot.into_iter().for_each(|slot| core.slots.release(slot));
        (end.state, end.error) = conclude(outcome, end.error);
        end.ended = journal::now();
        if end.state == State::Failed {
            log_failure(&desk.name, &core.ids.of(seq), end.attempts);
        }
        desk.end(end, row);
        core.attempts.fetch_sub(1, SeqCst);
    }
}

impl Last {
    async fn run(&mut self, desk: &Arc<Desk>, attempt: &Attempt) -> Verdict {
        let (core, seq) = (&desk.core, self.end.seq);
        let (Some(pool), Some(resources)) = (desk.pool(), attempt.resources::<Resources>()) else {
            unreachable!("a pool is in the set, with resources, for as long as it has tasks");
        };
        let pause = core.journal.pause().inspect(|&pause| pool.hold(pause));
        if pause.is_some() || core.stopping.load(SeqCst) {
            return Verdict::Requeue;
        }
        let running = Running { attempt: attempt.number(), since: self.end.ended };
        let cached = desk.book().start(seq, running);
        let row = match cached {
            Some(row) => row,
            // Boxed, like the quarantine, to keep the usual attempt's future small.
            None => match Box::pin(desk.load(seq)).await {
                Ok(row) => row,
                Err(problem) => {
                    tracing::error!(pool = desk.name, "{}: {problem}", desk.name);
                    pool.hold(UNREADABLE);
                    return Verdict::Requeue;
                }
            },
        };
        let row = self.row.insert(row);
        if let Some(error) = guilt(row.crashes) {
            self.end.error = Some(error);
            return Verdict::Failed;
        }
        let _alone = match (row.crashes >= SUSPECT).then(|| core.quarantine.try_acquire()) {
            Some(Err(_)) => return Box::pin(await_turn(desk, attempt)).await,
            alone => alone,
        };
        // A task that kills the daemon comes back by recovery, so only such tasks need watching.
        self.slot = (seq <= core.recovered_up_to).then(|| core.slots.take(seq));
        let (handler, breaker) = (&*resources.handler, &desk.breaker);
        let runner = Runner { pool: &pool, handler, breaker, interrupt: &core.interrupt };
        runner.run(attempt, &core.ids.of(seq), row, &mut self.end).await
    }
}

/// Waits for the suspect that is running, then starts over so as to have the whole `timeout`.
async fn await_turn(desk: &Desk, attempt: &Attempt) -> Verdict {
    tokio::select! {
        _ = desk.core.quarantine.acquire() => {}
        _ = attempt.stopped() => {}
    }
    Verdict::Requeue
}
