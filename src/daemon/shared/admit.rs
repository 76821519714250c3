//! Accepts tasks into a shared backlog, within `queue`.
//!
//! Messages are numbered, and the count of those that have stopped waiting only grows. So a message
//! whose number is at most that count plus `queue` fits, however stale the count. Each message
//! carries this limit, and one that other daemons' submits push past it is void: its submitter
//! takes it back, and a daemon that pulls it first drops it. The bound is exact, and needs no lock.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crate::{Config, Error, WhenFull};
use futures_util::future::join_all;

use super::layout::{Census, source_of};
use super::link::Result;
use super::lock;
use super::record::{HEAD_ROOM, Record};
use super::share::Share;
use super::store::{Note, Owner};
use crate::daemon::wire::{Code, Problem, State, Task};

/// The longest wait between two looks at a full backlog.
const LOOK: Duration = Duration::from_millis(50);
/// The first wait is this for each place in the queue: too short for the queue to run dry.
const LOOK_PER_PLACE: Duration = Duration::from_micros(8);

/// What this daemon knows of the room in the backlog.
#[derive(Default)]
pub struct Door {
    pub census: Census,
    /// When that census began.
    pub counted: Option<Instant>,
    /// The highest number that a message is known to have.
    pub last: u64,
    /// This daemon's messages that have no number yet.
    flying: u64,
    /// Submitters that found no room.
    pub blocked: usize,
}

/// Places in the backlog, until the messages that fill them have their numbers.
struct Places<'a> {
    share: &'a Share,
    count: usize,
    limit: u64,
    /// The highest of those numbers.
    last: u64,
}

impl Drop for Places<'_> {
    fn drop(&mut self) {
        let mut door = lock(&self.share.door);
        door.flying -= self.count as u64;
        door.last = door.last.max(self.last);
    }
}

struct Blocked<'a>(&'a Share);

impl Drop for Blocked<'_> {
    fn drop(&mut self) {
        lock(&self.0.door).blocked -= 1;
    }
}

/// What a submit is answered with.
pub enum Accepted {
    New(Box<Record>),
    /// The id of the task that had its idempotency key first.
    Repeat(String),
}

impl Accepted {
    pub fn id(self) -> String {
        match self {
            Self::New(record) => record.task.id,
            Self::Repeat(id) => id,
        }
    }
}

impl Share {
    /// Stores tasks in order, and answers for each. Once one finds no room, so do the rest.
    pub async fn accept(&self, records: Vec<Result<Record>>) -> Vec<Result<Accepted>> {
        let ready = async {
            self.provide().await?;
            Ok(self.store.max_message().await?.saturating_sub(HEAD_ROOM))
        };
        let most = ready.await;
        let screened = join_all(records.into_iter().map(|record| self.screen(record, &most))).await;
        let (mut answers, mut new) = (Vec::with_capacity(screened.len()), VecDeque::new());
        for answer in screened {
            answers.push(match answer {
                Ok(Accepted::New(record)) => {
                    new.push_back(*record);
                    None
                }
                answer => Some(answer),
            });
        }
        let stored = self.store_all(new).await.into_iter();
        let mut stored = join_all(stored.map(|record| self.confirm(record))).await.into_iter();
        answers.into_iter().filter_map(|answer| answer.or_else(|| stored.next())).collect()
    }

    async fn screen(&self, record: Result<Record>, most: &Result<usize>) -> Result<Accepted> {
        let (record, most) = (record?, most.clone()?);
        let size = record.payload.len();
        if size > most {
            let detail = format!(
                "the payload has {size} bytes, and NATS's max_payload leaves room for {most}"
            );
            return Err(Problem::new(Code::TooLarge, detail));
        }
        let Some((key, _)) = &record.idempotency else { return Ok(Accepted::New(record.into())) };
        match self.store.owner(key).await? {
            Some(owner) => repeat(owner, &record),
            None => Ok(Accepted::New(record.into())),
        }
    }

    async fn confirm(&self, record: Result<Record>) -> Result<Accepted> {
        let record = record?;
        let Some(owner) = self.store.rival(&record).await? else {
            lock(&self.tally).own.accepted += 1;
            return Ok(Accepted::New(record.into()));
        };
        // Whoever pulls it would drop it too.
        let _ = self.store.discard(record.message).await;
        repeat(owner, &record)
    }

    /// Queues a task that ended without success again. `None` if somebody else was first.
    pub(super) async fn revive(&self, Note { seq, mut record }: Note) -> Result<Option<Task>> {
        self.provide().await?;
        let Task { id, pool, accepted_at, class, key, callback, .. } = record.task;
        record.task = Task { class, key, callback, ..Task::queued(id, pool, accepted_at) };
        (record.after, record.queued_at) =
            (Some(seq), Some(super::record::from_now(Duration::ZERO)));
        (record.crashes, record.cancelling, record.output) = (0, false, Default::default());
        let mut record =
            self.store_all([record].into()).await.pop().expect("one answer for each")?;
        // A daemon that has pulled the message already has written this note itself.
        if self.store.put(&mut record, seq).await?.is_none() {
            let note = self.store.note(&record.task.id).await?;
            if note.is_none_or(|note| note.record.message != record.message) {
                return Ok(None);
            }
        }
        lock(&self.tally).own.accepted += 1;
        Ok(Some(Task { state: State::Queued, ..record.task }))
    }

    async fn store_all(&self, mut records: VecDeque<Record>) -> Vec<Result<Record>> {
        let mut answers = Vec::with_capacity(records.len());
        let mut since = Instant::now();
        while !records.is_empty() {
            let settings = self.settings.load_full();
            let mut places = match self.places(&settings.config, records.len(), since).await {
                Ok(places) => places,
                Err(problem) => {
                    answers.extend(records.drain(..).map(|_| Err(problem.clone())));
                    break;
                }
            };
            let mut sent = Vec::with_capacity(places.count);
            for mut record in records.drain(..places.count) {
                record.limit = Some(places.limit);
                let source = source_of(&settings, record.task.class.as_deref()).to_owned();
                sent.push((self.store.enqueue(&source, &mut record).await, record));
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
                    Err(problem) => answers.push(Err(problem)),
                    Ok(number) => {
                        answers.extend(record.stored_as(number).map(Ok));
                        since = Instant::now();
                    }
                }
            }
            drop(places);
            let stored = void.iter().filter(|(number, _)| *number > 0);
            join_all(stored.map(|(number, _)| self.store.discard(*number))).await;
            void.into_iter().rev().for_each(|(_, record)| records.push_front(record));
        }
        answers
    }

    /// Finds from 1 to `wanted` places, for a submitter that has been trying `since`.
    async fn places(&self, config: &Config, wanted: usize, since: Instant) -> Result<Places<'_>> {
        let waiting = lock(&self.door).blocked;
        if let Some(places) = (waiting == 0).then(|| self.take(config, wanted)).flatten() {
            return Ok(places);
        }
        let patient = config.when_full == WhenFull::Block && waiting < config.max_waiters;
        if !patient && config.when_full == WhenFull::Block && waiting > 0 {
            return Err(self.refuse(Error::Full));
        }
        lock(&self.door).blocked += 1;
        let _blocked = Blocked(self);
        let (arrived, mut pause) =
            (Instant::now(), (LOOK_PER_PLACE * config.queue as u32).min(LOOK));
        let patience = config.submit_timeout.unwrap_or(Duration::MAX);
        // First come, first served, and one look at NATS serves all who came before it.
        let _turn = self.turn.lock().await;
        let recent = if patient { pause.min(patience / 2) } else { Duration::ZERO };
        let mut stale = lock(&self.door).counted.is_none_or(|counted| counted + recent < arrived);
        loop {
            let settings = self.settings.load_full();
            if let Some(places) = self.take(&settings.config, wanted) {
                return Ok(places);
            }
            if !stale {
                let left = patience.saturating_sub(since.elapsed());
                if self.daemon.stopping.is_cancelled() {
                    return Err(Problem::new(Code::Stopping, "the daemon is stopping"));
                } else if !patient {
                    return Err(self.refuse(Error::Full));
                } else if left.is_zero() {
                    return Err(self.refuse(Error::SubmitTimeout));
                }
                tokio::time::sleep(pause.min(left)).await;
                pause = (2 * pause).min(LOOK);
            }
            self.count().await?;
            stale = false;
        }
    }

    fn take(&self, config: &Config, wanted: usize) -> Option<Places<'_>> {
        let mut door = lock(&self.door);
        let Census { messages, last, taken, .. } = door.counted.map(|_| door.census)?;
        // Past `max_scheduled`, tasks in backoff take room in the queue.
        let spared = taken.min(messages).min((config.max_scheduled + config.workers) as u64);
        let limit = last.saturating_sub(messages) + spared + config.queue as u64;
        let count = limit.saturating_sub(door.last + door.flying).min(wanted as u64);
        door.flying += count;
        (count > 0).then(|| Places { share: self, count: count as usize, limit, last: 0 })
    }

    fn refuse(&self, error: Error) -> Problem {
        let rejected = &mut lock(&self.tally).own.rejected;
        *if error == Error::Full { &mut rejected.full } else { &mut rejected.submit_timeout } += 1;
        Problem::new(Code::Full, format!("{}: {error}", self.store.pool))
    }

    /// The outcomes that waited for the pool's callbacks at the last look.
    pub fn undelivered(&self) -> u64 {
        self.undelivered.load(Relaxed)
    }
}

fn repeat(owner: Owner, record: &Record) -> Result<Accepted> {
    match &record.idempotency {
        Some((_, digest)) if *digest != owner.digest => Err(Problem::idempotency_mismatch()),
        _ => Ok(Accepted::Repeat(owner.id)),
    }
}
