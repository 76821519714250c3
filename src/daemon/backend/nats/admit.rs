//! Accepts tasks into a shared backlog, under their idempotency keys and `unique` names.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use futures_util::future::join_all;

use super::backlog::Backlog;
use super::lines::Lines;
use super::names::{Name, Standing};
use super::notes::{KeyOwner, Note};
use super::places::{Arrival, Room, Submitter};
use super::record::{HEAD_ROOM, Record, hex};
use super::streams::Stream;
use super::tidy::GRACE;
use super::turns::Turns;
use crate::Error;
use crate::daemon::backend::interface::{Accepted, Deadline, NewTask, Reply, Submission};
use crate::daemon::backend::keys_in_use::{KeyGuard, KeysInUse, Run};
use crate::daemon::budget::Payload;
use crate::daemon::task::{Result, Task, TaskError, Timestamp};

pub struct Admission {
    backlog: Arc<Backlog>,
    room: Room,
    keys: Arc<KeysInUse>,
    names: Turns<()>,
    /// The names whose first submitter is storing a task, and so may be waiting for room.
    storing: Turns<()>,
}

impl Admission {
    pub fn new(backlog: Arc<Backlog>, lines: Arc<Lines>) -> Self {
        let room = Room::new(backlog.clone(), lines);
        Self {
            backlog,
            room,
            keys: Arc::default(),
            names: Turns::default(),
            storing: Turns::default(),
        }
    }

    /// Stores tasks in order, and answers for each. Once one finds no room, so do the rest.
    pub async fn accept(&self, submissions: Vec<Submission>) {
        let mut left = VecDeque::from(submissions);
        while !left.is_empty() {
            self.accept_run(self.keys.next_run(self.backlog.name(), &mut left).await).await;
        }
    }

    async fn accept_run(&self, run: Run) {
        let (submissions, guards): (Vec<_>, Vec<_>) = run.into_iter().unzip();
        let backlog = &self.backlog;
        let ready = async {
            backlog.provide().await?;
            Ok(backlog.streams().max_message().await?.saturating_sub(HEAD_ROOM))
        };
        let most = &ready.await;
        let look_up = async |guard: &Option<KeyGuard>| {
            let key = guard.as_ref().map(|guard| guard.idempotency);
            let owner = match key.filter(|_| most.is_ok()) {
                Some(key) => Box::pin(backlog.notes.key_owner(&hex(key.key))).await?,
                None => None,
            };
            Ok((key, owner))
        };
        let keys = join_all(guards.iter().map(look_up)).await;
        let deadline = submissions.first().map(|first| first.deadline).unwrap_or_default();
        let is_follow_up = submissions.first().is_some_and(|first| first.task.is_follow_up);
        let (mut records, mut replies, mut payloads) = (Vec::new(), Vec::new(), Vec::new());
        for (Submission { mut task, reply, .. }, key) in submissions.into_iter().zip(keys) {
            match reply.earlier_refusal().and(key) {
                Err(error) => reply.send(Err(error)),
                Ok((Some(key), Some(owner))) => reply.send(repeat(owner, &hex(key.digest))),
                Ok((key, _)) => match self.check(&task, most).await {
                    Err(error) => reply.send(Err(error)),
                    Ok(()) => {
                        payloads.push((std::mem::take(&mut task.payload), task.submit_timeout));
                        records.push(Record::new(backlog.name(), task, key));
                        replies.push(reply);
                    }
                },
            }
        }
        let is_batch = replies.iter().any(Reply::is_batch);
        let submitter = Submitter { deadline, is_batch, is_follow_up, ..Submitter::default() };
        let is_apart =
            |it: &Record| it.task.options.unique.is_some() || self.room.is_bounded(&it.task);
        let one_by_one = records.iter().any(is_apart);
        let arrivals = records.into_iter().zip(&payloads);
        let arrivals =
            VecDeque::from_iter(arrivals.map(|(record, (payload, own))| (record, payload, *own)));
        if one_by_one {
            for (arrival, reply) in arrivals.into_iter().zip(replies) {
                let answer = Box::pin(self.accept_one(arrival, submitter, &reply)).await;
                reply.send(answer);
            }
            return;
        }
        let mut confirming = Vec::new();
        let stored = self.room.store_all(arrivals, submitter).await;
        for (record, reply) in stored.into_iter().zip(replies) {
            match record {
                Ok(record) if record.idempotency.is_some() => confirming.push(async move {
                    let answer = self.confirm(record, &reply).await;
                    reply.send(answer);
                }),
                record => {
                    let answer = record.map(|record| self.answer(&record, &reply));
                    reply.send(answer);
                }
            }
        }
        join_all(confirming).await;
    }

    async fn accept_one(
        &self,
        arrival: Arrival<'_>,
        submitter: Submitter,
        reply: &Reply,
    ) -> Result<Accepted> {
        reply.earlier_refusal()?;
        let (backlog, (record, payload, own)) = (&*self.backlog, &arrival);
        let Some(name) = Name::of(&backlog.notes, record) else {
            return self.confirm(self.room.store(arrival, submitter).await?, reply).await;
        };
        let deadline = submitter.deadline_for(&backlog.wanted.load().pool.config, *own);
        let (submitter, turn) =
            (Submitter { deadline, ..submitter }, self.names.join(&name.subject));
        // A merge needs no room, unless the task that it is to merge into still waits for some.
        let is_storing = self.storing.join(&name.subject).ahead() > 0;
        if is_storing
            && backlog.capacity.lock().blocked > 0
            && turn.is_crowded(backlog, &backlog.wanted.load().pool.config)
        {
            return Err(submitter.refuse(backlog, &Error::Full));
        }
        let Some(_turn) = turn.wait(backlog, deadline).await else {
            return Err(submitter.refuse(backlog, &Error::SubmitTimeout));
        };
        loop {
            match name.merge(record, payload).await? {
                Standing::Repeat(owner) => {
                    return repeat(owner, record.idempotency.as_ref().map_or("", |(_, it)| it));
                }
                Standing::Merged(id) => {
                    let mut merged = record.clone();
                    merged.task.id = id;
                    backlog.notes.rival(&merged).await?;
                    return Ok(Accepted::Id(merged.task.id));
                }
                Standing::Free { after, is_behind } => {
                    let stored =
                        self.store_named(&name, (after, is_behind), arrival.clone(), submitter);
                    if let Some(record) = stored.await? {
                        return self.confirm(record, reply).await;
                    }
                }
            }
        }
    }

    /// Stores a task and enters it under its name. `None` if the name has changed meanwhile.
    async fn store_named(
        &self,
        name: &Name<'_>,
        (after, is_behind): (u64, bool),
        mut arrival: Arrival<'_>,
        submitter: Submitter,
    ) -> Result<Option<Record>> {
        let (notes, began) = (&self.backlog.notes, Instant::now());
        let _storing = self.storing.join(&name.subject);
        arrival.0.name_after = Some(after);
        // A task behind another takes no room in the queue.
        let is_follow_up = submitter.is_follow_up || is_behind;
        let submitter = Submitter { is_behind, is_follow_up, ..submitter };
        let record = self.room.store(arrival, submitter).await?;
        if !name.enter(&record).await? {
            return notes.0.delete(Stream::Tasks, record.message).await.map(|()| None);
        }
        // In this long a record can come and go, and a daemon that saw it has dropped the task.
        let is_lost = began.elapsed() > GRACE / 2 && notes.find(&record.task.id).await?.is_none();
        Ok(Some(record).filter(|_| !is_lost))
    }

    async fn check(&self, task: &NewTask, most: &Result<usize>) -> Result<()> {
        let (backlog, size, most) = (&self.backlog, task.payload.len(), most.clone()?);
        let most = most.saturating_sub(task.options.most_label_bytes());
        backlog.streams().connection.check_storage()?;
        backlog.check_cluster(task.options.unique.is_some())?;
        let undelivered = task.options.callback.as_ref().map_or(0, |it| backlog.undelivered_to(it));
        backlog.runner.check(backlog.name(), task, undelivered).await?;
        if size > most {
            return Err(TaskError::TooLarge(format!(
                "the payload has {size} bytes, and NATS's max_payload leaves room for {most}"
            )));
        }
        Ok(())
    }

    async fn confirm(&self, record: Record, reply: &Reply) -> Result<Accepted> {
        let (backlog, notes) = (&self.backlog, &self.backlog.notes);
        // A task with a name stays, since others may have merged into it.
        let rival = notes.rival(&record).await?.filter(|_| record.task.options.unique.is_none());
        let Some((owner, (_, digest))) = rival.zip(record.idempotency.as_ref()) else {
            return Ok(self.answer(&record, reply));
        };
        // Whoever pulls it would drop it too.
        let _ = backlog.streams().delete(Stream::Tasks, record.message).await;
        repeat(owner, digest)
    }

    /// Counts a task as accepted, and gives the answer to its submit.
    fn answer(&self, Record { task, payload, .. }: &Record, reply: &Reply) -> Accepted {
        self.backlog.runner.accepted(self.backlog.name());
        reply.accepted(task, payload, || self.backlog.notes.end_of(&task.id))
    }

    /// Queues a task that ended without success again. `None` if somebody else was first, or a
    /// newer task has its name. A bulk retry gives its deadline.
    pub async fn retry(&self, note: Note, bulk: Option<Deadline>) -> Result<Option<Task>> {
        let (backlog, pool) = (&self.backlog, self.backlog.name());
        if !backlog.is_remembered() {
            let why =
                format!("{pool} is not shared here; retry this task on a daemon that shares it");
            return Err(TaskError::WrongState(why));
        }
        backlog.reopen();
        let retried = self.queue_again(note, bulk).await;
        backlog.reopen();
        if !backlog.is_active() {
            // Whoever now waits for the pool to empty must see this task.
            let _ = backlog.count().await;
        }
        retried
    }

    async fn queue_again(&self, note: Note, bulk: Option<Deadline>) -> Result<Option<Task>> {
        let (backlog, notes) = (&self.backlog, &self.backlog.notes);
        backlog.provide().await?;
        backlog.check_cluster(false)?;
        if note.record.task.can_be_retried() {
            // The next note would hide the outcome from whoever has yet to announce it.
            notes.settle(&note).await?;
        }
        backlog.streams().connection.check_storage()?;
        let Note { seq, mut record } = note;
        let revived = record.task.revive(Timestamp::now()).filter(|_| !record.is_lost);
        let Some(task) = revived else { return Ok(None) };
        (record.task, record.after, record.output) = (task, Some(seq), Default::default());
        record.life = Some(seq);
        let payload = Payload::Held(record.payload.clone());
        let (deadline, is_bulk) = (bulk.unwrap_or_default(), bulk.is_some());
        let submitter = Submitter { deadline, is_bulk, ..Submitter::default() };
        let mut record = loop {
            let arrival = (record.clone(), &payload, None);
            let Some(name) = Name::of(notes, &record) else {
                break self.room.store(arrival, submitter).await?;
            };
            let Some(Standing::Free { after, is_behind }) = name.retry(&record.task.id).await?
            else {
                return Ok(None);
            };
            if let Some(it) =
                self.store_named(&name, (after, is_behind), arrival, submitter).await?
            {
                break it;
            }
        };
        // A daemon that has pulled the message already has written this note itself.
        if notes.put(&mut record, seq).await?.is_none() {
            let note = notes.latest(&record.task.id).await?;
            // Or one that has passed it on from its key's line has written a later one.
            let is_own = |it: Record| {
                it.message == record.message || it.life == record.life && it.after > record.life
            };
            if !note.is_some_and(|note| is_own(note.record)) {
                return Ok(None);
            }
        }
        backlog.runner.accepted(backlog.name());
        Ok(Some(record.into_task()))
    }
}

/// The answer to a submit whose key another task has.
fn repeat(owner: KeyOwner, digest: &str) -> Result<Accepted> {
    (owner.digest == digest).then_some(Accepted::Id(owner.id)).ok_or(TaskError::IdempotencyMismatch)
}
