//! Accepts tasks into a shared backlog, within `queue`.
//!
//! Messages are numbered, and the count of those that have stopped waiting only grows. So a message
//! whose number is at most that count plus `queue` fits, however stale the count. Each message
//! carries this limit, and one that other daemons' submits push past it is void: its submitter
//! takes it back, and a daemon that pulls it first drops it. The bound is exact, and needs no lock.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;

use super::backlog::Backlog;
use super::connection::BULK;
use super::notes::{KeyOwner, Note};
use super::record::{HEAD_ROOM, Record, hex};
use super::streams::{Counts, Stream, consumer_of};
use crate::daemon::backend::interface::{Accepted, Deadline, NewTask, Reply, Submission};
use crate::daemon::backend::keys_in_use::{KeyGuard, KeysInUse, Run};
use crate::daemon::budget::Payload;
use crate::daemon::task::{Result, Task, TaskError, Timestamp};
use crate::{Config, Error, WhenFull};

/// The longest wait between two looks at a full backlog.
const LOOK: Duration = Duration::from_millis(50);
/// The first wait is this for each place in the queue: too short for the queue to run dry.
const LOOK_PER_PLACE: Duration = Duration::from_micros(8);

pub struct Admission {
    backlog: Arc<Backlog>,
    /// Held by the first of the submitters that wait for room.
    turn: tokio::sync::Mutex<()>,
    keys: Arc<KeysInUse>,
}

/// Places in the backlog, until the messages that fill them have their numbers.
struct Places<'a> {
    backlog: &'a Backlog,
    count: usize,
    limit: u64,
    /// The highest of those numbers.
    last: u64,
}

impl Drop for Places<'_> {
    fn drop(&mut self) {
        let mut capacity = self.backlog.capacity.lock();
        capacity.in_flight -= self.count as u64;
        capacity.last = capacity.last.max(self.last);
    }
}

#[derive(Clone, Copy, Default)]
struct Submitter {
    deadline: Deadline,
    is_batch: bool,
    is_follow_up: bool,
}

struct Blocked<'a>(&'a Backlog);

impl Drop for Blocked<'_> {
    fn drop(&mut self) {
        self.0.capacity.lock().blocked -= 1;
    }
}

impl Admission {
    pub fn new(backlog: Arc<Backlog>) -> Self {
        Self { backlog, turn: Default::default(), keys: Arc::default() }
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
                Some(key) => backlog.notes.key_owner(&hex(key.key)).await?,
                None => None,
            };
            Ok((key, owner))
        };
        let keys = join_all(guards.iter().map(look_up)).await;
        let deadline = submissions.first().map(|first| first.deadline).unwrap_or_default();
        let is_follow_up = submissions.first().is_some_and(|first| first.task.is_follow_up);
        let (mut records, mut replies, mut timeouts) = (VecDeque::new(), Vec::new(), Vec::new());
        for (Submission { mut task, reply, .. }, key) in submissions.into_iter().zip(keys) {
            match reply.earlier_refusal().and(key) {
                Err(error) => reply.send(Err(error)),
                Ok((Some(key), Some(owner))) => reply.send(repeat(owner, &hex(key.digest))),
                Ok((key, _)) => match self.check(&task, most).await {
                    Err(error) => reply.send(Err(error)),
                    Ok(()) => {
                        let payload = std::mem::take(&mut task.payload);
                        timeouts.push(task.submit_timeout);
                        records.push_back((Record::new(backlog.name(), task, key), payload));
                        replies.push(reply);
                    }
                },
            }
        }
        let confirm = async |(record, reply): (Result<Record>, Reply)| {
            let answer = async { self.confirm(record?, &reply).await }.await;
            reply.send(answer);
        };
        let submitter =
            Submitter { deadline, is_batch: replies.iter().any(Reply::is_batch), is_follow_up };
        join_all(
            self.store_all(records, &timeouts, submitter)
                .await
                .into_iter()
                .zip(replies)
                .map(confirm),
        )
        .await;
    }

    async fn check(&self, task: &NewTask, most: &Result<usize>) -> Result<()> {
        let (backlog, size, most) = (&self.backlog, task.payload.len(), most.clone()?);
        let most = most.saturating_sub(task.options.most_label_bytes());
        backlog.streams().connection.check_storage()?;
        backlog.runner.check(backlog.name(), task, backlog.undelivered().count).await?;
        if task.options.unique.is_some() {
            let why = "is shared, and unique cannot hold across machines; use a pool that is not";
            return Err(TaskError::Invalid(format!("pool {} {why}", backlog.name())));
        }
        if size > most {
            return Err(TaskError::TooLarge(format!(
                "the payload has {size} bytes, and NATS's max_payload leaves room for {most}"
            )));
        }
        Ok(())
    }

    async fn confirm(&self, record: Record, reply: &Reply) -> Result<Accepted> {
        let (backlog, notes) = (&self.backlog, &self.backlog.notes);
        let Some((owner, (_, digest))) = notes.rival(&record).await?.zip(record.idempotency) else {
            backlog.runner.accepted(backlog.name());
            return Ok(
                reply.accepted(&record.task, &record.payload, || notes.end_of(&record.task.id))
            );
        };
        // Whoever pulls it would drop it too.
        let _ = backlog.streams().delete(Stream::Tasks, record.message).await;
        repeat(owner, &digest)
    }

    /// Queues a task that ended without success again. `None` if somebody else was first.
    pub async fn retry(&self, note: Note, deadline: Deadline) -> Result<Option<Task>> {
        let (backlog, notes) = (&self.backlog, &self.backlog.notes);
        backlog.provide().await?;
        if note.record.task.can_be_retried() {
            // The next note would hide the outcome from whoever has yet to announce it.
            notes.settle(&note).await?;
        }
        backlog.streams().connection.check_storage()?;
        let Note { seq, mut record } = note;
        let Some(task) = record.task.revive(Timestamp::now()) else { return Ok(None) };
        (record.task, record.after, record.output) = (task, Some(seq), Default::default());
        let payload = Payload::Held(record.payload.clone());
        let mut stored = self
            .store_all(
                [(record, payload)].into(),
                &[None],
                Submitter { deadline, ..Submitter::default() },
            )
            .await;
        let mut record = stored.pop().expect("one answer for each")?;
        // A daemon that has pulled the message already has written this note itself.
        if notes.put(&mut record, seq).await?.is_none() {
            let note = notes.latest(&record.task.id).await?;
            if note.is_none_or(|note| note.record.message != record.message) {
                return Ok(None);
            }
        }
        backlog.runner.accepted(backlog.name());
        Ok(Some(record.into_task()))
    }

    /// `timeouts` has each record's own `submit_timeout`.
    async fn store_all(
        &self,
        mut records: VecDeque<(Record, Payload)>,
        timeouts: &[Option<Duration>],
        submitter: Submitter,
    ) -> Vec<Result<Record>> {
        let backlog = &self.backlog;
        let (mut answers, mut since) = (Vec::with_capacity(records.len()), Instant::now());
        while !records.is_empty() {
            let wanted = backlog.wanted.load_full();
            let own = timeouts[timeouts.len() - records.len()];
            let mut places = match self
                .places(&wanted.pool.config, records.len().min(BULK.0), (since, own), submitter)
                .await
            {
                Ok(places) => places,
                Err(error) => {
                    answers.extend(records.drain(..).map(|_| Err(error.clone())));
                    break;
                }
            };
            let connection = &backlog.streams().connection;
            let room = connection.room_to_send(places.count).await;
            let mut sent = Vec::with_capacity(places.count);
            for (mut record, payload) in records.drain(..places.count) {
                record.limit = Some(places.limit);
                let class = record.task.options.class.as_deref();
                let consumer = consumer_of(&wanted.pool, class).to_owned();
                let stored = async {
                    connection.check_storage()?;
                    record.payload = payload.load().await?;
                    backlog.notes.enqueue(&consumer, &mut record).await
                };
                sent.push((stored.await, (record, payload)));
            }
            let mut void = Vec::new();
            let numbers = sent
                .into_iter()
                .map(|(stored, record)| async { (async { stored?.await }.await, record) });
            for (number, record) in join_all(numbers).await {
                places.last = places.last.max(*number.as_ref().unwrap_or(&0));
                match number {
                    Ok(number) if number > places.limit => void.push((number, record)),
                    // Numbers only rise, so this keeps the answers in order.
                    Err(_) if !void.is_empty() => void.push((0, record)),
                    Err(error) => answers.push(Err(error)),
                    Ok(number) => {
                        answers.extend(record.0.stored_as(number).map(Ok));
                        since = Instant::now();
                    }
                }
            }
            drop((places, room));
            let stored = void.iter().filter(|(number, _)| *number > 0);
            join_all(stored.map(|(number, _)| backlog.streams().delete(Stream::Tasks, *number)))
                .await;
            for (_, (mut record, payload)) in void.into_iter().rev() {
                // It may have to wait for room again.
                record.payload = Default::default();
                records.push_front((record, payload));
            }
        }
        answers
    }

    /// Finds from 1 to `wanted` places, for a submitter that has been trying `since`, and may have its
    /// own `submit_timeout`.
    async fn places(
        &self,
        config: &Config,
        wanted: usize,
        (since, own): (Instant, Option<Duration>),
        submitter @ Submitter { deadline, .. }: Submitter,
    ) -> Result<Places<'_>> {
        let backlog = &*self.backlog;
        let refuse = |why| Err(backlog.runner.refuse(backlog.name(), &why));
        if submitter.is_follow_up {
            if let Some(places) = self.take(config, wanted, submitter) {
                return Ok(places);
            }
            backlog.count().await?;
            return self.take(config, wanted, submitter).map_or_else(|| refuse(Error::Full), Ok);
        }
        let waiting = backlog.capacity.lock().blocked;
        if let Some(places) = (waiting == 0).then(|| self.take(config, wanted, submitter)).flatten()
        {
            return Ok(places);
        }
        let patient = config.when_full == WhenFull::Block && waiting < config.max_waiters;
        if !patient && config.when_full == WhenFull::Block && waiting > 0 {
            return refuse(Error::Full);
        }
        backlog.capacity.lock().blocked += 1;
        let _blocked = Blocked(backlog);
        let (arrived, mut pause) =
            (Instant::now(), (LOOK_PER_PLACE * config.queue as u32).min(LOOK));
        let asked = deadline.0.map(|deadline| deadline.into_std().saturating_duration_since(since));
        let patience =
            own.or(config.submit_timeout).into_iter().chain(asked).min().unwrap_or(Duration::MAX);
        let limit = deadline.0.into_iter().chain(own.map(|own| (since + own).into())).min();
        // First come, first served, and one look at NATS serves all who came before it.
        let after_a_look = Deadline(limit.map(|limit| limit + LOOK));
        let Some(_turn) = after_a_look.bound(self.turn.lock()).await else {
            return refuse(Error::SubmitTimeout);
        };
        let recent = if patient { pause.min(patience / 2) } else { Duration::ZERO };
        let mut stale = backlog.capacity.lock().counted.is_none_or(|at| at + recent < arrived);
        loop {
            if let Some(places) = self.take(&backlog.wanted.load().pool.config, wanted, submitter) {
                return Ok(places);
            }
            if !stale {
                let left = patience.saturating_sub(since.elapsed());
                if backlog.runner.shutdown().stopping.is_cancelled() {
                    return refuse(Error::Closed);
                } else if !patient {
                    return refuse(Error::Full);
                } else if left.is_zero() {
                    return refuse(Error::SubmitTimeout);
                }
                tokio::time::sleep(pause.min(left)).await;
                pause = (2 * pause).min(LOOK);
            }
            backlog.count().await?;
            stale = false;
        }
    }

    fn take(&self, config: &Config, wanted: usize, submitter: Submitter) -> Option<Places<'_>> {
        let Submitter { is_batch, is_follow_up, .. } = submitter;
        let queue = config.queue + self.backlog.runner.shutdown().extra_room(config, is_batch);
        let mut capacity = self.backlog.capacity.lock();
        let Counts { messages, last, taken, .. } = capacity.counted.map(|_| capacity.counts)?;
        // Past `max_scheduled`, tasks in backoff take room in the queue. Follow-ups share that bound.
        let outside =
            taken.min(messages) + if is_follow_up { config.max_scheduled as u64 } else { 0 };
        let spared = outside.min((config.max_scheduled + config.workers) as u64);
        let limit = last.saturating_sub(messages) + spared + queue as u64;
        let count = limit.saturating_sub(capacity.last + capacity.in_flight).min(wanted as u64);
        capacity.in_flight += count;
        (count > 0).then(|| Places {
            backlog: &self.backlog,
            count: count as usize,
            limit,
            last: 0,
        })
    }
}

/// The answer to a submit whose key another task has.
fn repeat(owner: KeyOwner, digest: &str) -> Result<Accepted> {
    (owner.digest == digest).then_some(Accepted::Id(owner.id)).ok_or(TaskError::IdempotencyMismatch)
}
