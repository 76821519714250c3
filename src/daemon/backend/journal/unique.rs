//! Submits and retries of tasks that have a `unique` name.
//!
//! Memory decides what becomes of a submit, and the order of the journal's writes makes that true:
//!
//! 1. A decision and the queueing of its write happen together, under [`LocalPool::deciding`].
//! 2. An attempt or an end first has memory refuse merges into its task, then waits for that lock,
//!    and only then queues its own read or write. So it comes after every merge that was decided.
//! 3. A submit that is decided after one that arrived later leaves that one's payload in place.

use std::sync::Arc;

use bytes::Bytes;

use super::arrivals::{Lead, Newest};
use super::job;
use super::live_tasks::Place;
use super::local_pool::LocalPool;
use super::quota::Charge;
use super::store::{self, Seq, Store};
use super::writer::Write;
use crate::daemon::backend::interface::{Accepted, Reply};
use crate::daemon::backend::keys_in_use::KeyGuard;
use crate::daemon::task::{Options, Result, Task, TaskError, TaskId};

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
        local.arrivals.wake(name);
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

/// What a submit brings to a task that is there already.
pub enum Merge {
    /// The task waits, and takes this payload.
    Newer { payload: Bytes, lead: Option<Lead> },
    /// The task has the payload of a submit that arrived later, and keeps it. It takes labels and
    /// a callback only while it waits.
    Overtaken { by: Newest, is_waiting: bool },
}

/// A task as a merge has stored it.
pub struct Merged {
    task: Task,
    options_before: Options,
    payload_size: usize,
}

/// A merge on its way to the disk.
pub struct MergeWrite {
    pub local: Arc<LocalPool>,
    pub seq: Seq,
    pub options: Options,
    pub merge: Merge,
    pub key: Option<KeyGuard>,
    pub reply: Reply,
    pub _charge: Charge,
    /// What came of writing it, with no task if that stays as it was.
    pub written: Result<Option<Merged>>,
}

impl MergeWrite {
    fn write(&self, store: &Store) -> store::Result<Result<Option<Merged>>> {
        let lost = || {
            let why = "the task that has this unique name could not be stored, or is damaged";
            Ok(Err(TaskError::Unavailable(why.into())))
        };
        let refuse = |why: &str| {
            let id = store.id(self.seq);
            Ok(Err(TaskError::WrongState(format!("task {id} has this unique name, but {why}"))))
        };
        let too_late = || {
            refuse(
                "it has a newer payload and waits no longer, so it cannot take these labels or \
                 this callback",
            )
        };
        let (mut task, body) = match (&self.merge, store.live(self.seq)?.sound()) {
            (Merge::Overtaken { by, .. }, _) if by.is_lost() => return lost(),
            (_, Some(live)) => live,
            (Merge::Newer { .. }, None) => return lost(),
            (Merge::Overtaken { .. }, None) => match store.finished(self.seq)?.sound() {
                Some(row) => (row.task, row.payload),
                None => return refuse("it had a newer payload, and is no longer kept"),
            },
        };
        if let Some(option) = task.options.conflict(&self.options) {
            return refuse(&format!("another {option}; use another name, or the same {option}"));
        }
        let options_before = task.options.clone();
        let payload_size = match &self.merge {
            Merge::Newer { payload, .. } => {
                task.options.merge_newer(&self.options);
                store.replace_payload(self.seq, &task, &body, payload)?;
                payload.len()
            }
            Merge::Overtaken { is_waiting, .. } => {
                task.options.merge_older(&self.options);
                if task.options == options_before {
                    return Ok(Ok(None));
                } else if !is_waiting || task.has_ended() {
                    return too_late();
                }
                store.update_live(self.seq, &task)?;
                body.size()
            }
        };
        Ok(Ok(Some(Merged { task, options_before, payload_size })))
    }
}

impl Write for MergeWrite {
    fn apply(&mut self, store: &mut Store) -> store::Result<()> {
        self.written = self.write(store)?;
        match (&self.written, &mut self.merge, &self.key) {
            // A submit that it has overtaken may be in this very commit.
            (Err(_), Merge::Newer { lead, .. }, _) => *lead = None,
            (Ok(_), _, Some(key)) => {
                self.local.context.recent_keys.add(store, &key.idempotency, self.seq)?
            }
            _ => {}
        }
        Ok(())
    }

    fn synced(self: Box<Self>) {
        let Self { local, seq, merge, reply, written, .. } = *self;
        if let Merge::Newer { lead: Some(lead), .. } = merge {
            lead.keep();
        }
        if let Ok(Some(Merged { task, options_before, payload_size })) = &written {
            let mut live = local.live.lock();
            live.terms.remove(seq, Some(options_before));
            live.terms.add(seq, &task.options);
            live.set_bytes(seq, store::backlog_bytes(task.size(), *payload_size));
        }
        reply.send(written.map(|_| Accepted::Id(TaskId::local(&local.context.prefix, seq))));
    }

    fn refused(self: Box<Self>, why: TaskError) {
        self.reply.send(Err(why));
    }

    fn bytes(&self) -> usize {
        match &self.merge {
            Merge::Newer { payload, .. } => self.options.size() + payload.len(),
            Merge::Overtaken { .. } => self.options.size(),
        }
    }
}
