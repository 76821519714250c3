//! One pool's unfinished tasks in the journal. It outlives generations, and the pool itself.
//!
//! A task is in [`LiveTasks`] exactly while its row is live, as any read of the journal sees them.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::context::Context;
use super::delivery;
use super::live_tasks::{LiveTasks, Place, Watcher};
use super::store::{self, LiveRow, PendingDelivery, Seq, Store};
use super::writer::Write;
use crate::daemon::backend::interface::End;
use crate::daemon::task::{Result, Task, TaskError, Timestamp, Wait};
use crate::{Error, Limiter, Pool, Ticket};

/// The most rows, and about the most bytes, read ahead at once.
const READ_AHEAD: (usize, usize) = (512, 512 << 10);

pub struct LocalPool {
    pub name: String,
    pub context: Arc<Context>,
    pub live: Mutex<LiveTasks>,
    /// Whether the journal has a backlog for this pool that no pool has taken.
    pub parked: AtomicBool,
    /// Tasks under `caller-runs` whose callers no longer wait for them. Some may have ended.
    pub unattended: Mutex<Vec<Ticket>>,
    /// Held to read ahead, so that workers that miss together cause one read.
    reading: tokio::sync::Mutex<()>,
    /// The owner of the latest hold for the journal's sake.
    holding: Mutex<Option<Limiter>>,
}

impl LocalPool {
    pub fn new(name: &str, context: Arc<Context>) -> Self {
        let (live, parked, unattended, reading, holding) = Default::default();
        Self { name: name.into(), context, live, parked, unattended, reading, holding }
    }

    pub fn pool(&self) -> Option<Pool> {
        self.context.runner.pool(&self.name)
    }

    /// Starts none of the pool's tasks for a while.
    pub fn hold(&self, pause: Duration) {
        let limiter = self.pool().map(|pool| pool.limiter("journal"));
        let limiter = limiter.inspect(|limiter| limiter.hold(pause));
        // Dropped after the lock, since letting go of a hold may start a task.
        let _earlier = std::mem::replace(&mut *self.holding.lock(), limiter);
    }

    /// Reads the row of a task that has a worker, and of those likely to get one next.
    pub async fn load(self: &Arc<Self>, seq: Seq) -> Result<Box<LiveRow>> {
        let _reading = self.reading.lock().await;
        if let Some(row) = self.live.lock().take_row(seq) {
            return Ok(row);
        }
        let local = self.clone();
        let read = self.context.writer.read(move |store| {
            let Some(own) = store.live_row(seq)? else { return Ok(None) };
            let (next, mut bytes) = (local.live.lock().ahead(seq, READ_AHEAD.0), own.size());
            for seq in next {
                if bytes > READ_AHEAD.1 {
                    break;
                }
                let Some(row) = store.live_row(seq)? else { continue };
                bytes += row.size();
                local.live.lock().keep_row(seq, Box::new(row));
            }
            Ok(Some(Box::new(own)))
        });
        read.await?.ok_or_else(|| TaskError::Unreadable("the journal has lost the task".into()))
    }

    /// Records a task that has ended.
    pub fn end(self: Arc<Self>, seq: Seq, row: Box<LiveRow>, output: Bytes) {
        self.record_end(seq, Ended::Known(row, output));
    }

    /// Ends a task that is not running, and whose row is not at hand.
    pub fn abandon(self: Arc<Self>, seq: Seq, why: Error) {
        self.record_end(seq, Ended::Abandoned(why, Timestamp::now()));
    }

    fn record_end(self: Arc<Self>, seq: Seq, ended: Ended) {
        let (urgent, writer) = (self.live.lock().ending(seq), self.context.writer.clone());
        writer.record(EndWrite { local: self, seq, ended, delivery: None }, urgent);
    }

    /// Cancels a task. Call it only on the journal's thread, where parked tasks are adopted.
    pub fn cancel(self: &Arc<Self>, seq: Seq) {
        let mut live = self.live.lock();
        match (live.place(seq), self.pool()) {
            (Some(Place::Pool(ticket)), Some(pool)) => {
                live.enter(seq, Place::Cancelling, false);
                drop(live);
                pool.cancel(ticket);
            }
            (Some(Place::Parked), _) => {
                drop(live);
                self.clone().abandon(seq, Error::Cancelled);
            }
            _ => {}
        }
    }

    /// Starts waiting for the end of a live task. Call it only on the journal's thread.
    pub fn watch(self: &Arc<Self>, seq: Seq, urgent: bool) -> End {
        let (reply, end) = oneshot::channel();
        self.live.lock().watch(seq, Watcher { reply, urgent });
        let mut watch = Watch { local: self.clone(), seq, end };
        async move { watch.end().await }.boxed()
    }

    /// Completes a live task, as the journal has it, with what the scheduler knows.
    pub fn observe(&self, seq: Seq, task: &mut Task) {
        let live = self.live.lock();
        let (place, running) = (live.place(seq), live.running(seq));
        drop(live);
        let is_due = match (place, self.pool()) {
            (Some(Place::Pool(ticket)), Some(pool)) => {
                pool.state(ticket) != Some(crate::State::Scheduled)
            }
            _ => task.state.wait().is_some_and(|wait| wait.due <= Timestamp::now()),
        };
        if let Some(running) = running {
            task.attempts = running.earlier_attempts;
            task.start(running.since);
        } else if is_due {
            task.come_due();
        }
    }
}

/// A wait for a task's end, which leaves nothing behind if it is given up.
struct Watch {
    local: Arc<LocalPool>,
    seq: Seq,
    end: oneshot::Receiver<Box<(Task, Bytes)>>,
}

impl Watch {
    async fn end(&mut self) -> Option<(Task, Bytes)> {
        (&mut self.end).await.ok().map(|end| *end)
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
    /// The task as it ended, and its output.
    Known(Box<LiveRow>, Bytes),
    Abandoned(Error, Timestamp),
}

/// A task's end, on its way to the disk.
struct EndWrite {
    local: Arc<LocalPool>,
    seq: Seq,
    ended: Ended,
    delivery: Option<PendingDelivery>,
}

impl Write for EndWrite {
    fn apply(&mut self, store: &mut Store) -> store::Result<()> {
        if let Ended::Abandoned(why, at) = &self.ended
            && let Some(mut row) = store.live_row(self.seq)?
        {
            row.task.abandon(why, *at);
            self.ended = Ended::Known(Box::new(row), Bytes::new());
        }
        let Ended::Known(row, output) = &mut self.ended else { return Ok(()) };
        let LiveRow { task, payload } = &**row;
        let turn = store.finish(self.seq, task, payload, output)?;
        let Some(callback) = task.options.callback.clone() else { return Ok(()) };
        let (pool, wait) = (task.pool.clone(), Wait::new(Timestamp::now(), Duration::ZERO));
        let size = (task.size() + output.len()) as u32;
        let pending = PendingDelivery { turn, pool, callback, attempts: 0, size, wait };
        store.add_delivery(self.delivery.insert(pending), self.seq, task, None)
    }

    fn synced(self: Box<Self>) {
        let Self { local, seq, ended, delivery } = *self;
        if let Ended::Known(row, _) = &ended {
            local.context.runner.ended(&row.task);
        }
        let watchers = local.live.lock().remove(seq);
        if let Ended::Known(row, output) = ended {
            for watcher in watchers {
                let _ = watcher.reply.send(Box::new((row.task.clone(), output.clone())));
            }
        }
        if let Some(pending) = delivery {
            delivery::enqueue(&local.context, pending);
        }
    }

    fn bytes(&self) -> usize {
        let Ended::Known(row, output) = &self.ended else { return 0 };
        row.task.size() + row.payload.len() + output.len()
    }
}
