//! Tasks that have a `unique` name, on all machines together.
//!
//! A record for each name, changed by compare-and-set, orders all that happens under it:
//!
//! 1. A new task is stored first, and then entered, if the record is still the one that its
//!    submitter read. Its submitter and whoever pulls it both try, so they find the same answer.
//! 2. A merge stores the new payload and options as a draft, and then points the record to that.
//!    The task's message stays where it is.
//! 3. A daemon marks the task as taken before it reads the draft, and no merge follows that mark.
//! 4. A draft has its submit's idempotency key, which whoever reads the draft stores if it is missing.

use async_nats::jetstream::message::PublishMessage;
use serde::{Deserialize, Serialize};

use super::connection::away;
use super::notes::{KeyOwner, Notes, TaskRef};
use super::record::{HEAD_ROOM, Record, digest, unreadable};
use super::streams::Stream;
use crate::daemon::budget::Payload;
use crate::daemon::task::{Options, Result, TaskError, TaskId};

/// The first words of the subjects of names and of drafts.
pub const NAME: &str = "name";
pub const DRAFT: &str = "draft";

/// The subject of the record of a task's name, if it has one.
pub fn name_of(options: &Options) -> Option<String> {
    options.unique_name().map(|name| format!("{NAME}.{}", digest(&name.stored())))
}

/// The newest task of a name comes last. Before it is at most one, which it must wait for.
type Entries = Vec<Entry>;

#[derive(Serialize, Deserialize)]
struct Entry {
    task: TaskRef,
    /// A number for each attempt that has begun, and is not known to have left the task waiting.
    takers: Vec<u64>,
    draft: Option<u64>,
}

/// What became of a submit or a retry under a name.
pub enum Standing {
    Merged(TaskId),
    /// Its idempotency key has been taken since it was looked up, or by a submit that was cut short.
    Repeat(KeyOwner),
    /// It needs a task of its own, which may be entered after this number of the record.
    Free {
        after: u64,
        is_behind: bool,
    },
}

/// One name.
pub struct Name<'a> {
    notes: &'a Notes,
    pub subject: String,
}

impl<'a> Name<'a> {
    pub fn at(notes: &'a Notes, subject: String) -> Self {
        Self { notes, subject }
    }

    pub fn of(notes: &'a Notes, record: &Record) -> Option<Self> {
        name_of(&record.task.options).map(|subject| Self { notes, subject })
    }

    async fn load(&self) -> Result<(u64, Entries)> {
        self.notes.0.load(&self.subject).await
    }

    /// The record, when it is known to have had the number `least`. An older one is stale unless it
    /// can be stored again, as it can once the record has been removed.
    async fn load_from(&self, least: u64) -> Result<(u64, Entries)> {
        loop {
            let (seq, entries) = self.load().await?;
            if seq >= least {
                return Ok((seq, entries));
            } else if let Some(seq) = self.notes.0.save(&self.subject, seq, &entries).await? {
                return Ok((seq, entries));
            }
        }
    }

    /// The record from when this task was entered, or a later one.
    async fn load_with(&self, record: &Record) -> Result<(u64, Entries)> {
        self.load_from(record.name_after.map_or(0, |before| before + 1)).await
    }

    async fn save(&self, last: u64, entries: &Entries) -> Result<bool> {
        Ok(self.notes.0.save(&self.subject, last, entries).await?.is_some())
    }

    async fn draft(&self, entry: &Entry) -> Result<Option<Record>> {
        let Some(seq) = entry.draft else { return Ok(None) };
        let draft = self.notes.0.get_unless_gone(Stream::Lines, seq).await?;
        self.with_key_stored(draft.and_then(|draft| Record::decode(draft.payload))).await
    }

    /// Its submitter may have died before it stored the idempotency key. A repeat would then bring
    /// the payload back after it has been replaced or has run.
    async fn with_key_stored(&self, record: Option<Record>) -> Result<Option<Record>> {
        if let Some(record) = &record {
            self.notes.rival(record).await?;
        }
        Ok(record)
    }

    /// The task that has a submit's idempotency key, counting the merges of these entries.
    async fn owner(&self, submit: &Record, entries: &[Entry]) -> Result<Option<KeyOwner>> {
        let Some((key, _)) = &submit.idempotency else { return Ok(None) };
        for entry in entries {
            self.draft(entry).await?;
        }
        self.notes.key_owner(key).await
    }

    async fn any_unfinished(&self, entries: &[Entry]) -> Result<bool> {
        for entry in entries {
            if self.notes.message_of(&entry.task).await?.is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Gives a submit's payload to the name's newest task, if that waits.
    pub async fn merge(&self, submit: &Record, payload: &Payload) -> Result<Standing> {
        let (streams, newer) = (&self.notes.0, &submit.task.options);
        loop {
            let (after, mut entries) = self.load().await?;
            let waiting = match entries.last().filter(|newest| newest.takers.is_empty()) {
                Some(newest) => self.notes.message_of(&newest.task).await?,
                None => None,
            };
            let Some((message, newest)) = waiting.zip(entries.last_mut()) else {
                if let Some(owner) = self.owner(submit, &entries).await? {
                    return Ok(Standing::Repeat(owner));
                }
                let is_behind = self.any_unfinished(&entries).await?;
                return Ok(Standing::Free { after, is_behind });
            };
            let found = match self.draft(newest).await? {
                None => {
                    let record = Record::decode(message.payload);
                    self.with_key_stored(record.and_then(|it| it.stored_as(message.sequence)))
                        .await?
                }
                draft => draft,
            };
            let id = newest.task.id.clone();
            let mut draft = found.ok_or_else(unreadable)?;
            if let Some(owner) = self.owner(submit, &[]).await? {
                return Ok(Standing::Repeat(owner));
            }
            draft.idempotency.clone_from(&submit.idempotency);
            let options = &mut draft.task.options;
            if let Some(option) = options.conflict(newer) {
                return Err(TaskError::WrongState(format!(
                    "task {id} has this unique name, but another {option}; use another name, or \
                     the same {option}"
                )));
            }
            options.merge_newer(newer);
            let most = streams.max_message().await?;
            if payload.len() + options.most_label_bytes() + HEAD_ROOM > most {
                let why =
                    "NATS's max_payload has no room for the payload beside the labels of task";
                return Err(TaskError::TooLarge(format!("{why} {id}")));
            }
            draft.payload = payload.load().await?;
            let subject = streams.subject(Stream::Lines, &format!("{DRAFT}.{}", fastrand::u64(..)));
            let body = PublishMessage::build().payload(draft.as_message(most));
            let stored = streams.connection.send(subject, body).await?.await?;
            let stored = stored.ok_or_else(|| away("it refused the payload"))?;
            let before = newest.draft.replace(stored);
            let is_merged = self.save(after, &entries).await?;
            self.discard(if is_merged { before } else { Some(stored) }).await;
            if is_merged {
                return Ok(Standing::Merged(id));
            }
        }
    }

    /// Removes a draft. One that is left behind is found later.
    pub async fn discard(&self, draft: Option<u64>) {
        if let Some(seq) = draft {
            let _ = self.notes.0.delete(Stream::Lines, seq).await;
        }
    }

    /// `None` unless this is the name's newest task, since no older payload may run after a newer.
    pub async fn retry(&self, id: &TaskId) -> Result<Option<Standing>> {
        let (after, mut entries) = self.load().await?;
        if entries.pop().is_none_or(|newest| newest.task.id != *id) {
            return Ok(None);
        }
        Ok(Some(Standing::Free { after, is_behind: self.any_unfinished(&entries).await? }))
    }

    /// Makes a stored task the name's newest. False if something else came first, so that it is void.
    pub async fn enter(&self, record: &Record) -> Result<bool> {
        let task = TaskRef::of(record);
        loop {
            let (seq, entries) = self.load_from(record.name_after.unwrap_or(0)).await?;
            if entries.iter().any(|entry| entry.task == task) {
                return Ok(true);
            } else if record.name_after != Some(seq) {
                // It may have come and gone already.
                let note = self.notes.latest(&task.id).await?;
                return Ok(note.is_some_and(|note| note.record.life == record.life));
            }
            let mut kept = Vec::new();
            for entry in entries {
                if self.notes.message_of(&entry.task).await?.is_some() {
                    kept.push(entry);
                }
            }
            kept.push(Entry { task: task.clone(), takers: Vec::new(), draft: None });
            if self.save(seq, &kept).await? {
                return Ok(true);
            }
        }
    }

    /// Whether an earlier task of the name has yet to end.
    pub async fn is_behind(&self, record: &Record) -> Result<bool> {
        let (task, (_, entries)) = (TaskRef::of(record), self.load_with(record).await?);
        let at = entries.iter().position(|entry| entry.task == task);
        self.any_unfinished(&entries[..at.unwrap_or(entries.len())]).await
    }

    /// Marks a task as taken by this attempt, or as waiting again after it. Returns the number of
    /// the record that has the mark.
    pub async fn mark(&self, record: &Record, taker: u64, is_taken: bool) -> Result<u64> {
        let task = TaskRef::of(record);
        loop {
            let (seq, mut entries) = self.load_with(record).await?;
            let Some(entry) = entries.iter_mut().find(|it| it.task == task) else { return Ok(seq) };
            entry.takers.retain(|other| *other != taker);
            entry.takers.extend(is_taken.then_some(taker));
            if let Some(seq) = self.notes.0.save(&self.subject, seq, &entries).await? {
                return Ok(seq);
            }
        }
    }

    /// Points a task's entry to the message that it has moved to.
    pub async fn follow(&self, moved: &TaskRef) -> Result<()> {
        loop {
            let (seq, mut entries) = self.load().await?;
            let has_moved = entries.iter_mut().any(|entry| entry.task.follow(moved));
            if !has_moved || self.save(seq, &entries).await? {
                return Ok(());
            }
        }
    }

    /// Gives a task's record what the last merge brought, and returns the number of that draft.
    /// `least` is the last number that the name's record is known to have had.
    pub async fn update(&self, record: &mut Record, least: u64) -> Result<Option<u64>> {
        let (task, mut missed) = (TaskRef::of(record), None);
        loop {
            let entry = self.load_from(least).await?.1.into_iter().find(|entry| entry.task == task);
            let Some(entry) = entry.filter(|entry| entry.draft != missed) else { return Ok(None) };
            if let Some(draft) = self.draft(&entry).await? {
                (record.task.options, record.payload) = (draft.task.options, draft.payload);
                return Ok(entry.draft);
            }
            missed = entry.draft;
        }
    }

    /// Whether this draft is that of an unfinished task.
    pub async fn needs(&self, draft: u64) -> Result<bool> {
        let (_, mut entries) = self.load().await?;
        entries.retain(|entry| entry.draft == Some(draft));
        self.any_unfinished(&entries).await
    }

    /// Whether the record has a task that is unfinished, or whose outcome `can_be_retried`.
    pub async fn is_in_use(&self, can_be_retried: impl Fn(&Record) -> bool) -> Result<bool> {
        let (_, entries) = self.load().await?;
        let Some(newest) = entries.last() else { return Ok(false) };
        Ok(self.any_unfinished(&entries).await?
            || self
                .notes
                .latest(&newest.task.id)
                .await?
                .is_some_and(|it| can_be_retried(&it.record)))
    }
}

/// Brings an unfinished task's record up to date, if it has a name.
pub async fn update(notes: &Notes, record: &mut Record) -> Result<()> {
    match Name::of(notes, record).filter(|_| !record.task.has_ended()) {
        Some(name) => Box::pin(name.update(record, 0)).await.map(drop),
        None => Ok(()),
    }
}
