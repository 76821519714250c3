//! A journalled task, as its pool sees it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Release;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::live_tasks::{Place, Running};
use super::local_pool::LocalPool;
use super::names::Waiting;
use super::running::Slot;
use super::store::{LiveRow, Seq, Store};
use crate::daemon::backend::interface::Undelivered;
use crate::daemon::backend::runner::Handout;
use crate::daemon::flood;
use crate::daemon::task::{Options, Task, TaskError, TaskState, Timestamp};
use crate::{Attempt, Error, Job, Pool, Reservation, TaskBuilder, Verdict};

pub const UNWRITABLE: &str = "the journal cannot be written";
/// The wait after a task could not be read.
const UNREADABLE: Duration = Duration::from_secs(1);
/// The wait for a journal that is behind.
const BEHIND: Duration = Duration::from_millis(10);
/// The wait before another look at a callback that has too many.
const UNDELIVERED: Duration = Duration::from_secs(1);

/// Tells the scheduler about a task.
pub fn describe<'a>(pool: &'a Pool, options: &'a Options, delay: Duration) -> TaskBuilder<'a> {
    let task = pool.task().delay(delay);
    let task = options.class.as_deref().map_or(task, |class| task.class(class));
    options.key.as_deref().map_or(task, |key| task.named_key(key))
}

/// Hands a task whose row is on disk to the pool.
pub fn enqueue(
    local: &Arc<LocalPool>,
    seq: Seq,
    reservation: Reservation,
    bytes: u32,
    delay: Duration,
    row: Option<Box<LiveRow>>,
) {
    local.context.runner.accepted(&local.name);
    hand_over(local, seq, reservation, bytes, delay, row);
}

/// The same for a task that has no place yet, and may be behind another of its `unique` name.
pub fn enqueue_behind(local: &Arc<LocalPool>, task: Waiting, bytes: u32) {
    local.context.runner.accepted(&local.name);
    let mut live = local.live.lock();
    live.enter(task.seq, Place::Behind, bytes, task.wait.left(Timestamp::now()));
    let first = live.names.hold(task);
    drop(live);
    first.into_iter().for_each(|task| take_turn(local, task));
}

/// Gives the pool a task that has become the first of its name, whether or not the pool is full.
pub fn take_turn(local: &Arc<LocalPool>, Waiting { seq, options, wait, attempts }: Waiting) {
    let (now, mut live) = (Timestamp::now(), local.live.lock());
    if !matches!(live.place(seq), Some(Place::Behind)) {
        return;
    }
    let Some(pool) = local.pool() else {
        local.parked.store(true, Release);
        return live.set_place(seq, Place::Parked);
    };
    let (bytes, delay) = (live.bytes(seq), wait.left(now));
    drop(live);
    let reservation = describe(&pool, &options, delay).restore(attempts, wait.overdue(now));
    hand_over(local, seq, reservation, bytes, delay, None);
}

fn hand_over(
    local: &Arc<LocalPool>,
    seq: Seq,
    reservation: Reservation,
    bytes: u32,
    delay: Duration,
    row: Option<Box<LiveRow>>,
) {
    let mut live = local.live.lock();
    live.enter(seq, Place::Pool(reservation.ticket()), bytes, delay);
    if let Some(row) = row.filter(|_| delay.is_zero()) {
        live.offer_row(seq, row);
    }
    drop(live);
    reservation.submit_job(LocalJob { local: local.clone(), seq, turn: None });
}

/// All that a queued task costs beyond its place in the pool and among the live tasks.
struct LocalJob {
    local: Arc<LocalPool>,
    seq: Seq,
    turn: Option<Box<Turn>>,
}

/// One turn with a worker, until its result has reached the writer.
struct Turn {
    row: Option<Box<LiveRow>>,
    output: Bytes,
    slot: Option<Slot>,
    is_damaged: bool,
    _work: TaskTrackerToken,
}

impl Job for LocalJob {
    fn timeout(&self, _configured: Option<Duration>) -> Option<Duration> {
        None
    }

    async fn attempt(&mut self, attempt: &Attempt) -> Verdict {
        let (local, seq, context) = (&self.local, self.seq, &self.local.context);
        let _work = context.runner.shutdown().work.token();
        let turn = Box::new(Turn {
            row: None,
            output: Bytes::new(),
            slot: None,
            is_damaged: false,
            _work,
        });
        let Turn { row, output, slot, is_damaged, .. } = &mut **self.turn.insert(turn);
        // Waiting with the worker keeps the order of the queue.
        while context.writer.is_behind() {
            Box::pin(tokio::time::sleep(BEHIND)).await;
        }
        if let Some(pause) = context.writer.pause() {
            local.hold(pause, UNWRITABLE);
            return Verdict::Requeue;
        }
        let (cached, is_named) = {
            let mut live = local.live.lock();
            (live.take_row(seq), live.names.has(seq))
        };
        let loaded = match cached {
            _ if is_named && local.end_merges(seq) => Box::pin(local.load_last_merge(seq)).await,
            Some(row) => Ok(Some(row)),
            // Boxed, to keep the usual attempt's future small.
            None => Box::pin(local.load(seq)).await,
        };
        let LiveRow { task, payload } = match loaded {
            Ok(Some(loaded)) => &mut **row.insert(loaded),
            Ok(None) => {
                *is_damaged = true;
                return Verdict::Failed;
            }
            Err(error) => {
                // A journal that a stop has closed is not at fault, and keeps the task.
                if !matches!(error, TaskError::Stopping) {
                    tracing::error!(pool = local.name, "{}: {error}", local.name);
                }
                local.hold(UNREADABLE, "the journal cannot be read");
                return Verdict::Requeue;
            }
        };
        if is_callback_full(local, task) {
            local.hold(UNDELIVERED, Undelivered::FULL);
            return Verdict::Requeue;
        }
        // The record of the attempt before may still be on its way to the disk.
        task.attempts = attempt.number() - 1;
        let mut handout = LocalHandout { local, seq, attempt, slot };
        let verdict;
        (verdict, *output) = context.runner.attempt(attempt, task, payload, &mut handout).await;
        verdict
    }

    fn retrying(&mut self, _attempts: u32, delay: Duration) {
        let Some(turn) = self.turn.take() else { return };
        let (Turn { row, slot, _work, .. }, context, seq) = (*turn, &self.local.context, self.seq);
        slot.into_iter().for_each(|slot| context.running.erase(slot));
        let row = row.filter(|row| row.task.state.wait().is_some());
        if let Some(task) = row.as_ref().map(|row| row.task.clone()) {
            context.writer.record(move |store: &mut Store| store.update_live(seq, &task), false);
        }
        let mut live = self.local.live.lock();
        live.put_back(seq, delay);
        row.iter().for_each(|row| live.set_bytes(seq, row.backlog_bytes()));
        row.filter(|_| delay.is_zero()).into_iter().for_each(|row| live.offer_row(seq, row));
    }

    fn ended(mut self, outcome: Result<(), Error>) {
        let stays_in_journal = match outcome {
            // The end of the runtime cancels every job too.
            Err(Error::Cancelled) => true,
            // The pool takes the time that an interrupted task ran for a wait. The next start judges
            // by the stored time, which leaves that out.
            Err(Error::Expired) => self.local.context.runner.shutdown().interrupt.is_cancelled(),
            _ => false,
        };
        if stays_in_journal
            && !matches!(self.local.live.lock().place(self.seq), Some(Place::Cancelling))
        {
            return self.retrying(0, Duration::ZERO);
        }
        let (Self { local, seq, turn }, why) = (self, outcome.err().unwrap_or(Error::Failed));
        if turn.as_ref().is_some_and(|turn| turn.is_damaged) {
            return local.fail_damaged(seq);
        }
        let Some(Turn { row: Some(mut row), output, slot, _work, .. }) = turn.map(|turn| *turn)
        else {
            return local.abandon(seq, why);
        };
        slot.into_iter().for_each(|slot| local.context.running.release(slot));
        if !row.task.has_ended() {
            row.task.abandon(&why, Timestamp::now());
        }
        local.end(seq, *row, output);
    }
}

/// Small tasks can have large outputs, so refusing submits alone does not bound what waits.
fn is_callback_full(local: &LocalPool, task: &Task) -> bool {
    let (context, pool, callback) = (&local.context, &local.name, task.options.callback.as_ref());
    let is_full = context.undelivered(pool, callback).fills(context.backlog.limit());
    if is_full && flood::admits(pool, "holds by backlog_size") {
        tracing::warn!(pool, "{pool}: held, since {}", Undelivered::FULL);
    }
    is_full
}

struct LocalHandout<'a> {
    local: &'a LocalPool,
    seq: Seq,
    attempt: &'a Attempt,
    slot: &'a mut Option<Slot>,
}

#[async_trait]
impl Handout for LocalHandout<'_> {
    async fn started(&mut self, task: &Task) -> bool {
        let (TaskState::Running { since, .. }, seq) = (task.state, self.seq) else { return false };
        self.local.live.lock().start(seq, Running { earlier_attempts: task.attempts, since });
        // A task that kills the daemon comes back by recovery, so only such tasks need watching.
        let context = &self.local.context;
        *self.slot = (seq <= context.recovered_up_to).then(|| context.running.take(seq));
        true
    }

    async fn cancelled(&mut self) {
        self.attempt.stopped().await;
    }
}
