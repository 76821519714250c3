//! One pool's unfinished tasks in the journal. It outlives generations, and the pool itself.
//!
//! A task is in [`LiveTasks`] exactly while its row is live, as any read of the journal sees them.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use indicatif::HumanBytes;
use parking_lot::{Mutex, ReentrantMutex};
use tokio::sync::oneshot;

use super::arrivals::Arrivals;
use super::context::JournalContext;
use super::delivery;
use super::evicting::EvictingWrites;
use super::live_tasks::{LiveTasks, Place, Watcher};
use super::names::Waiting;
use super::quota::{Account, Charge};
use super::store::{self, Body, LiveRow, PendingDelivery, Seq, Store, Stored};
use super::writer::Write;
use crate::daemon::backend::interface::{End, Want};
use crate::daemon::flood;
use crate::daemon::task::{Options, Result, Task, TaskError, Timestamp, Wait, input_of};
use crate::{Error, KeyLimit, Limiter, Pool, Ticket};

/// The most rows, and about the most bytes, read ahead at once.
const READ_AHEAD: (usize, usize) = (512, 512 << 10);

/// The name under which the journal holds a pool.
const OWNER: &str = "journal";

pub struct LocalPool {
    pub name: String,
    pub context: Arc<JournalContext>,
    pub live: Mutex<LiveTasks>,
    /// What its unfinished tasks and waiting deliveries take of `backlog_size`.
    pub backlog: Arc<Account>,
    /// Whether the journal has a backlog for this pool that no pool has taken.
    pub parked: AtomicBool,
    /// Tasks under `caller-runs` whose callers no longer wait for them. Some may have ended.
    pub unattended: Mutex<Vec<Ticket>>,
    /// Held from a decision about a `unique` name until its write is queued. Taking a place or
    /// giving one back meanwhile can end another task, which takes it again.
    pub deciding: ReentrantMutex<()>,
    pub arrivals: Arrivals,
    /// What to do with the next task of a name. It is passed in since it makes jobs, which use this.
    take_turn: fn(&Arc<Self>, Waiting),
    pub evicting: EvictingWrites,
    /// Held to read ahead, so that workers that miss together cause one read.
    reading: tokio::sync::Mutex<()>,
    /// The owner of the latest hold for the journal's sake, and its reason.
    holding: Mutex<Option<(Limiter, &'static str)>>,
}

impl LocalPool {
    pub fn new(
        name: &str,
        context: Arc<JournalContext>,
        take_turn: fn(&Arc<Self>, Waiting),
    ) -> Self {
        let backlog = context.backlog.account();
        let live = Mutex::new(LiveTasks::new(backlog.clone(), context.cache.account()));
        let (parked, unattended, deciding, arrivals, reading, holding) = Default::default();
        Self {
            name: name.into(),
            context,
            live,
            backlog,
            parked,
            unattended,
            deciding,
            arrivals,
            take_turn,
            evicting: EvictingWrites::default(),
            reading,
            holding,
        }
    }

    pub fn pool(&self) -> Option<Pool> {
        self.context.runner.pool(&self.name)
    }

    /// Counts a task that found no place, and gives the error, which names any limit of its key.
    pub fn refuse(&self, options: &Options, why: &Error) -> TaskError {
        let error = self.context.runner.refuse(&self.name, why);
        let Some((key, pool)) = options.key.as_deref().zip(self.pool()) else { return error };
        // Room may have come free since the wait ended, so the limit that is nearer is named.
        let is_full = || {
            let stats = pool.key_stats(key);
            let pool_room = || pool.config().queue.saturating_sub(pool.stats().queued);
            stats.queue.is_some_and(|cap| stats.queued >= cap || cap - stats.queued < pool_room())
        };
        let (limit, waited) = match *why {
            Error::KeyFull(limit) => (limit, ""),
            Error::SubmitTimeout if is_full() => {
                (KeyLimit::Queue, ", and no room came within submit_timeout")
            }
            _ => return error,
        };
        TaskError::KeyFull(format!("{}: key {key:?} is full: {limit}{waited}", self.name))
    }

    /// Whether this key takes as much of `backlog_size` as is still free. Bytes are not counted by
    /// key, so its other tasks are taken to be of this size.
    fn has_share_of_backlog(&self, key: &str, bytes: u32) -> bool {
        let room = self.backlog.room();
        let Some(pool) = (self.backlog.used() >= room).then(|| self.pool()).flatten() else {
            return false;
        };
        let stats = pool.key_stats(key);
        let tasks = (stats.running + stats.queued + stats.scheduled + stats.blocked) as u64;
        pool.config().is_fair_to_keys() && tasks > 0 && tasks * u64::from(bytes) >= room
    }

    /// Takes room in `backlog_size` for a task that is about to be stored.
    pub fn charge(&self, options: &Options, bytes: u32) -> Result<Charge> {
        if let Some(key) = options.key.as_ref().filter(|key| self.has_share_of_backlog(key, bytes))
        {
            self.context.runner.refuse(&self.name, &Error::Full);
            let why = "its tasks have their share of backlog_size";
            return Err(TaskError::KeyFull(format!("{}: key {key:?} is full: {why}", self.name)));
        }
        self.backlog.try_charge(bytes).ok_or_else(|| {
            let (name, quota) = (&self.name, &self.context.backlog);
            let why = format!(
                "{name}: backlog_size is reached: unfinished tasks and undelivered callbacks take \
                 {} of {}, and this pool has {} of that",
                HumanBytes(quota.used()),
                HumanBytes(quota.limit()),
                HumanBytes(self.backlog.used())
            );
            if flood::admits(name, "refusals by backlog_size") {
                tracing::warn!(pool = name, "{why}; raise it, or cancel tasks");
            }
            self.context.runner.refuse(name, &Error::Full);
            TaskError::Full(why)
        })
    }

    /// Lets searches find a task that is about to become live.
    pub fn index(&self, seq: Seq, options: &Options) {
        if options.terms().next().is_some() {
            self.live.lock().terms.add(seq, options);
        }
    }

    /// Starts none of the pool's tasks for a while.
    pub fn hold(&self, pause: Duration, why: &'static str) {
        let limiter = self.pool().map(|pool| (pool.limiter(OWNER), why));
        let limiter = limiter.inspect(|(limiter, _)| limiter.hold(pause));
        // Dropped after the lock, since letting go of a hold may start a task.
        let _earlier = std::mem::replace(&mut *self.holding.lock(), limiter);
    }

    /// Why the journal holds the pool, while it does.
    pub fn hold_reason(&self) -> Option<&'static str> {
        let why = self.holding.lock().as_ref()?.1;
        (self.pool()?.stats().held_by == Some(OWNER)).then_some(why)
    }

    /// Reads the row of a task that has a worker, and of those likely to get one next. `None` if it
    /// is damaged or lost.
    pub async fn load(self: &Arc<Self>, seq: Seq) -> Result<Option<Box<LiveRow>>> {
        let _reading = self.reading.lock().await;
        if let Some(row) = self.live.lock().take_row(seq) {
            return Ok(Some(row));
        }
        let local = self.clone();
        let read = self.context.writer.read(move |store| {
            let own = store.live_row(seq, usize::MAX)?;
            let next = local.live.lock().ahead(seq, READ_AHEAD.0);
            let mut room = local.live.lock().room_to_read_ahead(READ_AHEAD.1);
            for seq in next {
                // Whatever is wrong with this one is found again when its own turn comes.
                let Ok(Some(row)) = store.live_row(seq, room) else { break };
                let Some(left) = room.checked_sub(row.size()) else { break };
                room = left;
                local.live.lock().keep_row(seq, Box::new(row));
            }
            Ok(own.map(Box::new))
        });
        read.await
    }

    /// Ends the merges into a task that has a worker, and says whether there have been any.
    pub fn end_merges(&self, seq: Seq) -> bool {
        self.live.lock().names.set_taken(seq, true);
        drop(self.deciding.lock());
        self.live.lock().names.is_merged(seq)
    }

    /// Reads such a task's row as the last of them left it.
    pub async fn load_last_merge(&self, seq: Seq) -> Result<Option<Box<LiveRow>>> {
        // It is queued as a write, since a read could overtake the merges.
        let read = move |store: &mut Store| store.live_row(seq, usize::MAX);
        self.context.writer.change(read, |row| row.map(Box::new)).await
    }

    /// Records a task that has ended.
    pub fn end(self: Arc<Self>, seq: Seq, LiveRow { mut task, payload }: LiveRow, output: Bytes) {
        let payload = Some(if task.needs_payload() {
            task.input = Some(input_of(&payload));
            Body::of(&payload)
        } else {
            Body::to_delete(&payload)
        });
        self.record_end(seq, Ended::Known(Box::new(Outcome { task, payload, output })));
    }

    /// Ends a task that is not running, and whose row is not at hand.
    pub fn abandon(self: Arc<Self>, seq: Seq, why: Error) {
        self.record_end(seq, Ended::Abandoned(Some(why), Timestamp::now()));
    }

    /// Fails a task that cannot be read.
    pub fn fail_damaged(self: Arc<Self>, seq: Seq) {
        self.record_end(seq, Ended::Abandoned(None, Timestamp::now()));
    }

    fn record_end(self: Arc<Self>, seq: Seq, ended: Ended) {
        let mut live = self.live.lock();
        let (mut urgent, is_named) = (live.ending(seq), live.names.has(seq));
        drop(live);
        if is_named {
            drop(self.deciding.lock());
            // The next task of its name starts only once this is on disk.
            urgent |= matches!(ended, Ended::Known(_)) && self.live.lock().names.is_followed(seq);
        }
        let writer = self.context.writer.clone();
        let in_bulk = matches!(ended, Ended::Abandoned(Some(_), _));
        let write = EndWrite { local: self, seq, ended, delivery: None };
        if in_bulk && !urgent {
            writer.record_in_background(write)
        } else {
            writer.record(write, urgent)
        }
    }

    /// Cancels a task. Call it only in a read or a `synced`, so that no parked task is being adopted.
    pub fn cancel(self: &Arc<Self>, seq: Seq) {
        let mut live = self.live.lock();
        match (live.place(seq), self.pool()) {
            (Some(Place::Pool(ticket)), Some(pool)) => {
                live.set_place(seq, Place::Cancelling);
                drop(live);
                pool.cancel(ticket);
            }
            (Some(Place::Parked | Place::Behind), _) => {
                drop(live);
                self.clone().abandon(seq, Error::Cancelled);
            }
            _ => {}
        }
    }

    /// Starts waiting for the end of a live task. Call it only in a read or a `synced`.
    pub fn watch(self: &Arc<Self>, seq: Seq, want: Want) -> End {
        let (reply, end) = oneshot::channel();
        self.live
            .lock()
            .watch(seq, Watcher { reply, wants_output: want.output, urgent: want.urgent });
        let mut watch = Watch { local: self.clone(), seq, end };
        async move { watch.end().await }.boxed()
    }

    /// Completes a live task, as the journal has it, with what the scheduler knows.
    pub fn observe(&self, seq: Seq, task: &mut Task) {
        let live = self.live.lock();
        if let Some(running) = live.running(seq) {
            task.attempts = running.earlier_attempts;
            task.start(running.since);
        } else if !live.is_scheduled(seq) {
            task.come_due();
        }
    }
}

/// A wait for a task's end, which leaves nothing behind if it is given up.
struct Watch {
    local: Arc<LocalPool>,
    seq: Seq,
    end: oneshot::Receiver<Box<(Task, Option<Bytes>)>>,
}

impl Watch {
    async fn end(&mut self) -> Option<(Task, Bytes)> {
        let (seq, (task, output)) = (self.seq, *(&mut self.end).await.ok()?);
        if let Some(output) = output {
            return Some((task, output));
        }
        let read = self.local.context.writer.read(move |store| {
            let Some(mut row) = store.finished(seq)?.sound() else { return Ok(None) };
            store.output(row.turn, &row.output, &mut row.task)
        });
        let mut task = task;
        let output = read.await.ok()?.unwrap_or_else(|| {
            task.lose_output("its output was deleted or damaged before it was read");
            Bytes::new()
        });
        Some((task, output))
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        if !self.end.is_terminated() {
            self.end.close();
            self.local.live.lock().sweep(self.seq);
        }
    }
}

enum Ended {
    Known(Box<Outcome>),
    /// With no cause if it is that the task cannot be read.
    Abandoned(Option<Error>, Timestamp),
}

struct Outcome {
    task: Task,
    /// `None` if the task's row is damaged or lost.
    payload: Option<Body>,
    output: Bytes,
}

/// A task's end, on its way to the disk.
struct EndWrite {
    local: Arc<LocalPool>,
    seq: Seq,
    ended: Ended,
    delivery: Option<Box<PendingDelivery>>,
}

impl EndWrite {
    fn read_abandoned(
        &self,
        store: &Store,
        why: Option<&Error>,
        at: Timestamp,
    ) -> store::Result<Outcome> {
        let (seq, pool) = (self.seq, self.local.name.clone());
        let (mut task, payload) = match store.live(seq)? {
            Stored::Sound((task, payload)) => (task, Some(payload)),
            Stored::Damaged | Stored::Missing => {
                let (options, wait) = (Default::default(), Wait::new(at, Duration::ZERO));
                let lost = || Task::new(store.id(seq), String::new(), options, wait);
                (Task { pool, ..store.damaged_live(seq)?.unwrap_or_else(lost) }, None)
            }
        };
        if let Some(payload) = payload.as_ref().filter(|_| self.local.live.lock().is_watched(seq)) {
            task.input = store.input(seq, payload)?;
        }
        match why.filter(|_| payload.is_some()) {
            Some(why) => task.abandon(why, at),
            None => {
                store::report_damage(format_args!("task {} cannot be read, and fails", task.id));
                task.fail_damaged(at);
            }
        }
        Ok(Outcome { task, payload, output: Bytes::new() })
    }
}

impl Write for EndWrite {
    fn apply(&mut self, store: &mut Store) -> store::Result<()> {
        if let Ended::Abandoned(why, at) = &self.ended {
            self.ended = Ended::Known(Box::new(self.read_abandoned(store, why.as_ref(), *at)?));
        }
        let Ended::Known(outcome) = &self.ended else { unreachable!("it has just been read") };
        let Outcome { task, payload, output } = &**outcome;
        let stored = store.finish(self.seq, task, payload.as_ref(), output)?;
        let Some(((turn, body), callback)) = stored.zip(task.options.callback.clone()) else {
            return Ok(());
        };
        let (pool, wait) = (task.pool.clone(), Wait::new(Timestamp::now(), Duration::ZERO));
        let size = store::backlog_bytes(task.size(), output.len());
        let pending = Box::new(PendingDelivery { turn, pool, callback, attempts: 0, size, wait });
        store.add_delivery(self.delivery.insert(pending), self.seq, task, body)
    }

    fn synced(self: Box<Self>) {
        let Self { local, seq, ended, delivery } = *self;
        let Ended::Known(outcome) = ended else { unreachable!("it was read as it was written") };
        let (Outcome { task, output, payload }, context) = (*outcome, &local.context);
        context.runner.ended(&task);
        if let Some(pending) = delivery {
            let at_hand = context.outcome_memory.keep_at_hand(&task, &output);
            delivery::enqueue(context, &local.backlog, *pending, at_hand);
        }
        let mut live = local.live.lock();
        let (watchers, next) =
            (live.remove(seq, payload.map(|_| &task.options)), live.names.leave(seq));
        drop(live);
        next.into_iter().for_each(|next| (local.take_turn)(&local, next));
        let is_wanted = watchers.iter().any(|watcher| watcher.wants_output);
        let output = is_wanted.then(|| context.outcome_memory.hand_over(output)).flatten();
        for watcher in watchers {
            let output = if watcher.wants_output { output.clone() } else { Some(Bytes::new()) };
            let _ = watcher.reply.send(Box::new((task.clone(), output)));
        }
    }

    fn is_self_contained(&self) -> bool {
        true
    }

    fn bytes(&self) -> usize {
        let Ended::Known(outcome) = &self.ended else { return 0 };
        let payload = outcome.payload.as_ref().map_or(0, Body::inline_size);
        outcome.task.size() + payload + outcome.output.len()
    }
}
