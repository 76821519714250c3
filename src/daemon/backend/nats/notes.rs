//! Reads and writes one pool's tasks in NATS. It keeps nothing in memory, so any daemon can.

use std::sync::Arc;
use std::time::Duration;

use async_nats::jetstream::message::{PublishMessage, StreamMessage};
use bytes::Bytes;
use futures_util::FutureExt;
use serde::{Deserialize, Serialize};

use super::connection::{AGAIN, away, contended};
use super::holders;
use super::record::{Record, unreadable};
use super::streams::{Stream, Streams};
use crate::daemon::backend::interface::End;
use crate::daemon::backend::runner::Runner;
use crate::daemon::task::{Result, StateName, Task, TaskId, Timestamp};

/// The subject among the notes that lists failed tasks. No task's id is a single token.
pub const FAILED: &str = "failed";
/// The subject among the notes that marks each cancel of a waiting task. A cancel that is cut short
/// leaves its message behind, so no message from before the last mark may run unchecked.
pub const CANCELLED: &str = "cancelled";
/// The shortest and longest wait between two looks at a task that somebody waits for.
pub const LOOK: (Duration, Duration) = (Duration::from_millis(2), Duration::from_secs(2));

/// Within this long, NATS drops the repeat of an announcement.
const REPEATS: Duration = Duration::from_secs(100);

#[derive(Clone)]
pub struct Notes(pub Streams, pub Arc<dyn Runner>);

/// A task's latest note, and that note's number. With number 0, the task has only its message.
pub struct Note {
    pub seq: u64,
    pub record: Record,
}

/// One life of a task, as the record of its key or its name lists it.
#[derive(Clone, Serialize, Deserialize)]
pub struct TaskRef {
    pub id: TaskId,
    life: Option<u64>,
    /// Its latest message, by which it is found if it has no note yet, or none any more.
    message: u64,
}

impl TaskRef {
    pub fn of(record: &Record) -> Self {
        Self { id: record.task.id.clone(), life: record.life, message: record.message }
    }

    /// Takes on the message of a task that has moved, if this is that task. True if it is a later one.
    pub fn follow(&mut self, moved: &Self) -> bool {
        let is_later = self == moved && self.message < moved.message;
        if is_later {
            self.message = moved.message;
        }
        is_later
    }
}

impl PartialEq for TaskRef {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id && self.life == other.life
    }
}

/// The task that has an idempotency key.
#[derive(Serialize, Deserialize)]
pub struct KeyOwner {
    pub id: TaskId,
    pub digest: String,
    pub since: Timestamp,
}

impl Notes {
    pub async fn latest(&self, id: &TaskId) -> Result<Option<Note>> {
        let Some(message) = self.0.last(Stream::Notes, &id.0).await? else { return Ok(None) };
        let record = Record::decode(message.payload).ok_or_else(unreadable)?;
        Ok(Some(Note { seq: message.sequence, record }))
    }

    /// Adds a note, unless another has come since number `last`.
    pub async fn put(&self, record: &mut Record, last: u64) -> Result<Option<u64>> {
        let body = record.as_note(self.0.max_message().await?);
        self.0.swap((Stream::Notes, &record.task.id.0), last, body).await
    }

    pub async fn message(&self, seq: u64) -> Result<Option<Record>> {
        let message = self.0.get(Stream::Tasks, seq).await?;
        Ok(message.and_then(|message| Record::decode(message.payload)?.stored_as(seq)))
    }

    /// Sends a message to the backlog, after any sent before. The second future gives its number.
    pub async fn enqueue(
        &self,
        subject: &str,
        record: &mut Record,
    ) -> Result<impl Future<Output = Result<u64>> + use<>> {
        let message =
            PublishMessage::build().payload(record.as_message(self.0.max_message().await?));
        let stored =
            self.0.connection.send(self.0.subject(Stream::Tasks, subject), message).await?;
        Ok(async { stored.await?.ok_or_else(contended) })
    }

    pub async fn find(&self, id: &TaskId) -> Result<Option<Note>> {
        let Some(first) = id.as_shared().map(|id| id.message) else { return Ok(None) };
        if let Some(note) = self.latest(id).await? {
            return Ok(Some(note));
        }
        match self.message(first).await?.filter(|record| record.task.id == *id) {
            Some(record) => Ok(Some(Note { seq: 0, record })),
            // A message goes only after a note has come.
            None => self.latest(id).await,
        }
    }

    /// The message that now stands for a task, unless that life has ended. A task whose message NATS
    /// has lost is ended here, or its key and its name would wait for it for good.
    pub async fn message_of(&self, task: &TaskRef) -> Result<Option<StreamMessage>> {
        let mut note = self.latest(&task.id).await?;
        loop {
            let has_note = note.is_some();
            let current = note.filter(|note| note.record.life >= task.life);
            if let Some(lost) = current.as_ref().filter(|note| note.record.is_lost) {
                Box::pin(self.announce_lost(lost)).await?;
            }
            let seq = match current.as_ref().map(|note| &note.record) {
                Some(it) if it.life > task.life || it.task.has_ended() => return Ok(None),
                Some(it) => it.message,
                None => task.message,
            };
            if let Some(message) = self.0.get(Stream::Tasks, seq).await? {
                if !has_note {
                    self.restore_note(&message).await;
                }
                return Ok(Some(message));
            }
            // A message goes only after a note has come.
            note = self.latest(&task.id).await?;
            let later = note.as_ref().filter(|note| note.record.life >= task.life);
            let is_same = current.as_ref().map(|it| it.seq) == later.map(|it| it.seq);
            if is_same {
                if let Some(message) = Box::pin(self.0.get_unless_gone(Stream::Tasks, seq)).await? {
                    return Ok(Some(message));
                }
                let Some(current) = current else { return Ok(None) };
                Box::pin(self.end_lost(current)).await?;
                note = self.latest(&task.id).await?;
            }
        }
    }

    /// Writes a note for a task that has moved, if its own has been pushed out, since without one
    /// its id leads nowhere.
    async fn restore_note(&self, message: &StreamMessage) {
        let record = Record::decode(message.payload.clone()).filter(|it| it.after.is_some());
        if let Some(mut moved) = record.and_then(|it| it.stored_as(message.sequence)) {
            let _ = self.put(&mut moved, 0).await;
        }
    }

    /// Fails a task whose message is gone, unless a later note has come or a daemon still runs it.
    async fn end_lost(&self, Note { seq, mut record }: Note) -> Result<()> {
        if holders::is_held(&self.0, record.message, None).await? {
            return Err(away("it has lost the message of a task, which has yet to end"));
        }
        record.task.fail_damaged(Timestamp::now());
        let error = "NATS has lost this task's message, so it cannot run, though it may have begun";
        (record.task.error, record.is_lost) = (Some(error.into()), true);
        if self.put(&mut record, seq).await?.is_some() {
            self.1.ended(&record.task);
            let Task { pool, id, .. } = &record.task;
            tracing::warn!(
                pool,
                "{pool}: NATS has lost the message of task {id}, so it has failed"
            );
        }
        Ok(())
    }

    /// Such a task has no message that would bring a repeat, so whoever finds it announces it.
    async fn announce_lost(&self, Note { seq, record }: &Note) -> Result<()> {
        if is_retained(&record.task, REPEATS) { self.announce(*seq, record).await } else { Ok(()) }
    }

    /// Waits for a task to end, through any absence of NATS.
    pub fn end_of(&self, id: &TaskId) -> End {
        let (notes, id) = (self.clone(), id.clone());
        let wait = async move {
            loop {
                match notes.follow(&id).await {
                    Ok(mut record) => {
                        let output = std::mem::take(&mut record.output);
                        return Some((record.into_task(), output));
                    }
                    Err(_) => tokio::time::sleep(AGAIN).await,
                }
            }
        };
        wait.boxed()
    }

    async fn follow(&self, id: &TaskId) -> Result<Record> {
        // A note is heard here as it is sent, which may be just before it is stored.
        let subject = self.0.subject(Stream::Notes, &id.0);
        let mut hints = self.0.connection.watch(subject).await?;
        let mut pause = LOOK.0;
        loop {
            if let Some(note) = self.latest(id).await?.filter(|note| note.record.task.has_ended()) {
                return Ok(note.record);
            }
            let heard = tokio::time::timeout(pause, hints.changed()).await.is_ok();
            pause = if heard { LOOK.0 } else { (4 * pause).min(LOOK.1) };
        }
    }

    /// Does what an outcome calls for, before its task's message goes. Repeats are harmless.
    pub async fn announce(&self, seq: u64, record: &Record) -> Result<()> {
        let (Self(streams, _), Task { id, state, options, .. }) = (self, &record.task);
        let once = |body| PublishMessage::build().payload(body).message_id(format!("{id}.{seq}"));
        if state.name() == StateName::Failed {
            let entry = once(format!("{seq} {id}").into());
            streams.append((Stream::Notes, FAILED), entry).await?;
        }
        if let Some(name) = &options.callback {
            let mut outcome = record.clone();
            outcome.payload = Bytes::new();
            let body = once(outcome.as_note(streams.max_message().await?));
            streams.append((Stream::Callbacks, name), body).await?;
        }
        Ok(())
    }

    /// Does what is left to do for an outcome whose writer may have been cut short.
    pub async fn settle(&self, Note { seq, record }: &Note) -> Result<()> {
        if self.message(record.message).await?.is_some_and(|it| it.task.id == record.task.id) {
            self.announce(*seq, record).await?;
            self.0.delete(Stream::Tasks, record.message).await?;
        }
        Ok(())
    }

    pub async fn key_owner(&self, key: &str) -> Result<Option<KeyOwner>> {
        let message = self.0.last(Stream::Keys, key).await?;
        message.map(|it| serde_json::from_slice(&it.payload).map_err(|_| unreadable())).transpose()
    }

    /// Gives a stored task its idempotency key, or returns the other task that has it. Its
    /// submitter and whoever takes it both ask, so that neither's death lets two tasks run.
    pub async fn rival(&self, record: &Record) -> Result<Option<KeyOwner>> {
        let Some((key, digest)) = &record.idempotency else { return Ok(None) };
        let (id, since) = (record.task.id.clone(), record.task.accepted_at);
        let own = KeyOwner { id, digest: digest.clone(), since };
        loop {
            if let Some(owner) = self.key_owner(key).await? {
                return Ok(Some(owner).filter(|owner| owner.id != own.id));
            }
            let body = serde_json::to_vec(&own).expect("it is plain data").into();
            if self.0.swap((Stream::Keys, key), 0, body).await?.is_some() {
                return Ok(None);
            }
        }
    }
}

/// NATS keeps notes for at least a day, since unfinished tasks need theirs.
pub fn is_retained(task: &Task, retain: Duration) -> bool {
    task.end().is_none_or(|(_, at)| Timestamp::now().since(at) <= retain)
}
