//! Reads and writes one pool's tasks in NATS. It keeps nothing in memory, so any daemon can.

use std::sync::Arc;
use std::time::Duration;

use crate::Error;
use async_nats::jetstream::message::PublishMessage;
use bytes::Bytes;
use futures_util::StreamExt;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::layout::Stream;
use super::link::{Link, Result, away};
use super::record::{Id, Record};
use crate::daemon::attempt::conclude;
use crate::daemon::wire::{Code, Problem, State, Timestamp};

/// The subject among the notes that lists failed tasks. No task's id is a single token.
pub const FAILED: &str = "failed";
/// The shortest and longest wait between two looks at a task that somebody waits for.
const LOOK: (Duration, Duration) = (Duration::from_millis(2), Duration::from_secs(2));

#[derive(Clone)]
pub struct Store {
    pub(super) link: Arc<Link>,
    pub(super) pool: String,
}

/// A task's latest note, and that note's number. With number 0, the task has only its message.
pub struct Note {
    pub seq: u64,
    pub record: Record,
}

/// The task that has an idempotency key.
#[derive(Serialize, Deserialize)]
pub struct Owner {
    pub id: String,
    pub digest: String,
    pub since: Timestamp,
}

impl Store {
    /// NATS's own `max_payload`.
    pub(super) async fn max_message(&self) -> Result<usize> {
        Ok(self.link.client().await?.max_payload())
    }

    pub(super) async fn note(&self, id: &str) -> Result<Option<Note>> {
        let which = json!({ "last_by_subj": self.subject(Stream::Notes, id) });
        let Some(entry) = self.link.read(&self.name(Stream::Notes), which).await? else {
            return Ok(None);
        };
        Ok(Some(Note {
            seq: entry.seq,
            record: Record::decode(entry.body).ok_or_else(unreadable)?,
        }))
    }

    /// Adds a note, unless another has come since number `last`.
    pub(super) async fn put(&self, record: &mut Record, last: u64) -> Result<Option<u64>> {
        let body = record.as_note(self.max_message().await?);
        self.link.swap(self.subject(Stream::Notes, &record.task.id), last, body).await
    }

    pub(super) async fn message(&self, seq: u64) -> Result<Option<Record>> {
        let entry = self.link.read(&self.name(Stream::Tasks), json!({ "seq": seq })).await?;
        Ok(entry.and_then(|entry| Record::decode(entry.body)?.stored_as(seq)))
    }

    /// Sends a message to the backlog, after any sent before. The second future gives its number.
    pub(super) async fn enqueue(
        &self,
        source: &str,
        record: &mut Record,
    ) -> Result<impl Future<Output = Result<u64>> + use<>> {
        let message = PublishMessage::build().payload(record.as_message(self.max_message().await?));
        let stored = self.link.send(self.subject(Stream::Tasks, source), message).await?;
        Ok(async { stored.await?.ok_or_else(|| away("it refused the task")) })
    }

    pub(super) async fn discard(&self, message: u64) -> Result<()> {
        self.link.delete(&self.name(Stream::Tasks), message).await
    }

    pub(super) async fn find(&self, id: Id<'_>) -> Result<Option<Note>> {
        if let Some(note) = self.note(id.text).await? {
            return Ok(Some(note));
        }
        match self.message(id.origin).await?.filter(|record| record.task.id == id.text) {
            Some(record) => Ok(Some(Note { seq: 0, record })),
            // A message goes only after a note has come.
            None => self.note(id.text).await,
        }
    }

    /// Waits for a task to end. `seen` gets each state that is found on the way.
    pub(super) async fn follow(&self, id: &str, seen: &mut Record) -> Result<()> {
        let client = self.link.client().await?;
        // A note is heard here as it is sent, which may be just before it is stored.
        let mut hints = client.subscribe(self.subject(Stream::Notes, id)).await.map_err(away)?;
        let mut pause = LOOK.0;
        while !seen.task.state.is_final() {
            // A wait outlasts an absence of NATS.
            if let Ok(Some(note)) = self.note(id).await {
                *seen = note.record;
            }
            if !seen.task.state.is_final() {
                let heard = tokio::time::timeout(pause, hints.next()).await.is_ok();
                pause = if heard { LOOK.0 } else { (4 * pause).min(LOOK.1) };
            }
        }
        Ok(())
    }

    /// Does what an outcome calls for, before its task's message goes. Repeats are harmless.
    pub(super) async fn announce(&self, seq: u64, record: &Record) -> Result<()> {
        let id = &record.task.id;
        let once = |body| PublishMessage::build().payload(body).message_id(format!("{id}.{seq}"));
        if record.task.state == State::Failed {
            let entry = once(format!("{seq} {id}").into());
            self.link.send(self.subject(Stream::Notes, FAILED), entry).await?.await?;
        }
        if let Some(name) = &record.task.callback {
            let mut outcome = record.clone();
            outcome.payload = Bytes::new();
            let body = once(outcome.as_note(self.max_message().await?));
            self.link.send(self.subject(Stream::Callbacks, name), body).await?.await?;
        }
        Ok(())
    }

    /// Ends a waiting task, or tells the daemon that runs it to. True if this call ended it.
    pub(super) async fn cancel(&self, id: Id<'_>) -> Result<bool> {
        loop {
            let Some(Note { mut seq, mut record }) = self.find(id).await? else { return Ok(false) };
            let state = record.task.state;
            match state {
                State::Running => record.cancelling = true,
                State::Queued | State::Scheduled => {
                    if seq > 0 {
                        let message = self.message(record.message).await?;
                        record.payload = message.map(|message| message.payload).unwrap_or_default();
                    }
                    record.end(conclude(Err(Error::Cancelled), None));
                }
                // An earlier cancel may have been cut short, with the message still there.
                State::Cancelled if self.message(record.message).await?.is_some() => {}
                _ => return Ok(false),
            }
            if !state.is_final() {
                let Some(written) = self.put(&mut record, seq).await? else { continue };
                seq = written;
            }
            if state != State::Running {
                self.announce(seq, &record).await?;
                self.discard(record.message).await?;
            }
            self.link
                .hint(self.topic("cancel", "message"), record.message.to_string().into())
                .await;
            return Ok(matches!(state, State::Queued | State::Scheduled));
        }
    }

    pub(super) async fn owner(&self, key: &str) -> Result<Option<Owner>> {
        let which = json!({ "last_by_subj": self.subject(Stream::Keys, key) });
        let entry = self.link.read(&self.name(Stream::Keys), which).await?;
        entry.map(|entry| serde_json::from_slice(&entry.body).map_err(|_| unreadable())).transpose()
    }

    /// Gives a stored task its idempotency key, or returns the other task that has it. Its
    /// submitter and whoever takes it both ask, so that neither's death lets two tasks run.
    pub(super) async fn rival(&self, record: &Record) -> Result<Option<Owner>> {
        let Some((key, digest)) = &record.idempotency else { return Ok(None) };
        let (id, since) = (record.task.id.clone(), record.task.accepted_at);
        let own = Owner { id, digest: digest.clone(), since };
        loop {
            if let Some(owner) = self.owner(key).await? {
                return Ok(Some(owner).filter(|owner| owner.id != own.id));
            }
            let body = serde_json::to_vec(&own).expect("it is plain data");
            if self.link.swap(self.subject(Stream::Keys, key), 0, body.into()).await?.is_some() {
                return Ok(None);
            }
        }
    }
}

fn unreadable() -> Problem {
    Problem::new(Code::Internal, "NATS holds a record that this version of hotpool cannot read")
}
