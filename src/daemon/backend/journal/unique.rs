//! Submits and retries of tasks that have a `unique` name.
//!
//! Memory decides what becomes of a submit, and the order of the journal's writes makes that true:
//!
//! 1. A decision and the queueing of its write happen together, under [`LocalPool::deciding`].
//! 2. An attempt or an end first has memory refuse merges into its task, then waits for that lock,
//!    and only then queues its own read or write. So it comes after every merge that was decided.

use std::sync::Arc;

use bytes::Bytes;

use super::job;
use super::live_tasks::Place;
use super::local_pool::LocalPool;
use super::quota::Charge;
use super::store::{self, Seq, Store};
use super::writer::Write;
use crate::daemon::backend::interface::{Accepted, Reply};
use crate::daemon::backend::keys_in_use::KeyGuard;
use crate::daemon::task::{Options, Task, TaskError};

/// What a submit under a name finds.
pub enum Standing {
    Free,
    /// This task waits, and takes the payload.
    Waiting(Seq),
    /// The newest task of the name is running or ending, so a new one waits behind it.
    Busy,
}

pub fn standing(local: &LocalPool, name: &str) -> Standing {
    let live = local.live.lock();
    match live.names.last(name).map(|(seq, is_taken)| (seq, is_taken, live.place(seq))) {
        None => Standing::Free,
        Some((_, true, _) | (_, _, Some(Place::Cancelling | Place::Ending))) => Standing::Busy,
        Some((seq, ..)) => Standing::Waiting(seq),
    }
}

/// A place in a name's line for a task that is on its way to the disk. Dropping it gives it up.
pub struct Joined(Option<(Arc<LocalPool>, Seq)>);

impl Joined {
    pub fn new(local: &Arc<LocalPool>, name: &str, seq: Seq) -> Self {
        local.live.lock().names.join(name, seq);
        local.name_taken.notify_waiters();
        Self(Some((local.clone(), seq)))
    }

    /// From now on the task leaves its line as it ends.
    pub fn keep(mut self) {
        self.0 = None;
    }
}

impl Drop for Joined {
    fn drop(&mut self) {
        let Some((local, seq)) = &self.0 else { return };
        let next = local.live.lock().names.leave(*seq);
        next.into_iter().for_each(|next| job::take_turn(local, next));
    }
}

/// A newer payload for a waiting task, on its way to the disk.
pub struct MergeWrite {
    pub local: Arc<LocalPool>,
    pub seq: Seq,
    pub options: Options,
    pub payload: Bytes,
    pub key: Option<KeyGuard>,
    pub reply: Reply,
    pub _charge: Charge,
    /// The task as it was written.
    pub merged: Option<Task>,
}

impl Write for MergeWrite {
    fn apply(&mut self, store: &mut Store) -> store::Result<()> {
        self.merged = store.merge_into(self.seq, &self.options, &self.payload)?;
        match self.key.as_ref().filter(|_| self.merged.is_some()) {
            Some(key) => store.add_key(&key.idempotency, self.seq),
            None => Ok(()),
        }
    }

    fn synced(self: Box<Self>) {
        let Some(task) = self.merged else {
            let why = "the task that has this unique name could not be stored, or is damaged";
            return self.reply.send(Err(TaskError::Unavailable(why.into())));
        };
        self.local.index(self.seq, &task.options);
        let bytes = store::backlog_bytes(task.size(), self.payload.len());
        self.local.live.lock().set_bytes(self.seq, bytes);
        self.reply.send(Ok(Accepted::Id(task.id)));
    }

    fn refused(self: Box<Self>, why: TaskError) {
        self.reply.send(Err(why));
    }

    fn bytes(&self) -> usize {
        self.options.size() + self.payload.len()
    }
}
