//! Stores tasks in a shared backlog, within `queue` and `queue_per_key`.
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
use super::connection::{BULK, PATIENCE, contended, no_storage};
use super::line::line_of;
use super::line_lock::LineLock;
use super::lines::{Lines, limits};
use super::record::Record;
use super::streams::{Counts, Stream, consumer_of};
use super::turns::{Apart, Turns};
use crate::daemon::backend::interface::Deadline;
use crate::daemon::budget::Payload;
use crate::daemon::task::{Result, Task, TaskError, TaskState};
use crate::{Config, Error, KeyLimit, WhenFull};

/// The longest wait between two looks at a full backlog.
const LOOK: Duration = Duration::from_millis(50);
/// The first wait is this for each place in the queue: too short for the queue to run dry.
const LOOK_PER_PLACE: Duration = Duration::from_micros(8);
/// The most counts before a refusal, while tasks that leave their lines keep spoiling them.
const RECOUNTS: u32 = 5;
/// A backlog that has a size is counted again once this daemon has added this part of it.
const UNCOUNTED_PART: u64 = 64;
/// About the bytes of a message beside its payload.
const USUAL_HEAD: u64 = 512;

pub struct Room {
    backlog: Arc<Backlog>,
    lines: Arc<Lines>,
    /// Held by the first of the submitters that wait for room, with when the last count began that
    /// may be grounds for a refusal.
    turn: tokio::sync::Mutex<Option<Instant>>,
    /// The same for each line, with when the last look began that found it full.
    line_turns: Turns<Option<Instant>>,
}

/// A task on its way to the backlog, with its payload and its own `submit_timeout`.
pub type Arrival<'a> = (Record, &'a Payload, Option<Duration>);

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
pub struct Submitter {
    pub deadline: Deadline,
    pub is_batch: bool,
    pub is_follow_up: bool,
    /// A bulk retry tries until it finds no room, which is not counted as a refusal.
    pub is_bulk: bool,
    /// Its task waits for another of its name, and only then for its key.
    pub is_behind: bool,
    /// Its task is stored only if fewer than this many of its key's tasks wait.
    pub most_in_line: Option<usize>,
}

impl Submitter {
    /// When it stops waiting for room, if it begins now and may have its own `submit_timeout`.
    pub fn deadline_for(self, config: &Config, own: Option<Duration>) -> Deadline {
        let limit = own.or(config.submit_timeout).map(|most| tokio::time::Instant::now() + most);
        Deadline(limit.into_iter().chain(self.deadline.0).min())
    }

    pub fn refuse(self, backlog: &Backlog, why: &Error) -> TaskError {
        match why {
            Error::Full | Error::SubmitTimeout if self.is_bulk => TaskError::Full(why.to_string()),
            _ => backlog.runner.refuse(backlog.name(), why),
        }
    }
}

struct Blocked<'a>(&'a Backlog);

impl Drop for Blocked<'_> {
    fn drop(&mut self) {
        self.0.capacity.lock().blocked -= 1;
    }
}

impl Room {
    pub fn new(backlog: Arc<Backlog>, lines: Arc<Lines>) -> Self {
        Self { backlog, lines, turn: Default::default(), line_turns: Turns::default() }
    }

    /// Whether a task must be stored by [`store`](Self::store), since its key's line has a bound.
    pub fn is_bounded(&self, task: &Task) -> bool {
        let config = &self.backlog.wanted.load().pool.config;
        has_line(config, task) && limits(config, &task.options.key).queue_per_key.is_some()
    }

    /// Stores one task, once its key has room too.
    pub async fn store(&self, arrival: Arrival<'_>, submitter: Submitter) -> Result<Record> {
        let (backlog, (record, _, own), arrived) = (&*self.backlog, &arrival, Instant::now());
        let store = async |submitter| {
            let mut stored = self.store_all([arrival.clone()].into(), submitter).await;
            stored.pop().expect("one answer for each")
        };
        let key = record.task.options.key.as_deref();
        let Some(key) = key.filter(|_| !submitter.is_follow_up && self.is_bounded(&record.task))
        else {
            return store(submitter).await;
        };
        let (line, wanted) = (line_of(key), backlog.wanted.load_full());
        let config = &wanted.pool.config;
        let refuse = |why: Error, limit: KeyLimit| {
            let (pool, waited) = (backlog.name(), why == Error::SubmitTimeout);
            let waited = if waited { ", and no room came within submit_timeout" } else { "" };
            submitter.refuse(backlog, &why);
            Err(TaskError::KeyFull(format!("{pool}: key {key:?} is full: {limit}{waited}")))
        };
        let blocks = config.when_full == WhenFull::Block;
        let deadline = submitter.deadline_for(config, *own);
        let turn = self.line_turns.join(&line);
        if turn.is_crowded(backlog, config) {
            return refuse(Error::Full, KeyLimit::Waiters);
        }
        let Some(mut full_at) = turn.wait(backlog, deadline).await else {
            return refuse(Error::SubmitTimeout, KeyLimit::Queue);
        };
        let is_overdue = || deadline.has_passed() && arrived.elapsed() > PATIENCE;
        let (mut pause, mut blocked) = (LOOK / 32, None);
        loop {
            let began = Instant::now();
            let most = limits(&backlog.wanted.load().pool.config, &record.task.options.key)
                .queue_per_key
                .unwrap_or(usize::MAX);
            // One look at NATS serves all who came before it.
            let is_last = !blocks || deadline.has_passed();
            if !(is_last && full_at.is_some_and(|at| at > arrived)) {
                if self.lines.has_room(&line, most).await? {
                    blocked = None;
                    match store(Submitter { deadline, most_in_line: Some(most), ..submitter }).await
                    {
                        Err(error) if error == contended() && !is_overdue() => continue,
                        stored => return stored,
                    }
                }
                *full_at = Some(began);
            }
            if backlog.runner.shutdown().stopping.is_cancelled() {
                return Err(submitter.refuse(backlog, &Error::Closed));
            } else if !blocks || deadline.has_passed() {
                let why = if blocks { Error::SubmitTimeout } else { Error::Full };
                return refuse(why, KeyLimit::Queue);
            }
            if blocked.is_none() && backlog.capacity.lock().waiters() >= config.max_waiters {
                return refuse(Error::Full, KeyLimit::Waiters);
            }
            blocked.get_or_insert_with(|| Apart::new(backlog));
            deadline.bound(tokio::time::sleep(pause)).await;
            pause = (2 * pause).min(LOOK);
        }
    }

    /// Stores tasks in order, and answers for each. Once one finds no room, so do the rest.
    pub async fn store_all(
        &self,
        mut records: VecDeque<Arrival<'_>>,
        submitter: Submitter,
    ) -> Vec<Result<Record>> {
        let backlog = &self.backlog;
        let (mut answers, mut since) = (Vec::with_capacity(records.len()), Instant::now());
        while !records.is_empty() {
            let wanted = backlog.wanted.load_full();
            let own = records[0].2;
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
            let (mut sent, mut lines) = (Vec::with_capacity(places.count), Vec::new());
            let (mut arrivals, mut lock) = (Vec::with_capacity(places.count), None);
            for (mut record, payload, own) in records.drain(..places.count) {
                record.limit = Some(places.limit);
                let Task { options, .. } = &record.task;
                let has_line = !submitter.is_behind && has_line(&wanted.pool.config, &record.task);
                let line = options.key.as_deref().filter(|_| has_line).map(line_of);
                let consumer = consumer_of(&wanted.pool, options.class.as_deref()).to_owned();
                let to = line.as_deref().unwrap_or(&consumer);
                let stored = async {
                    connection.check_storage()?;
                    if record.task.options.key.is_some() {
                        self.check_room_to_move(payload.len()).await?;
                    }
                    record.payload = payload.load().await?;
                    if let Some((line, most)) = line.as_deref().zip(submitter.most_in_line) {
                        lock = Some(
                            Box::pin(self.lock_with_room(line, most, submitter.deadline)).await?,
                        );
                    }
                    backlog.notes.enqueue(to, &mut record).await
                };
                sent.push(stored.await);
                arrivals.push((record, payload, own));
                lines.extend(line);
            }
            let mut void = Vec::new();
            let numbers = join_all(sent.into_iter().map(async |stored| stored?.await)).await;
            for (number, record) in numbers.into_iter().zip(arrivals) {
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
            drop((places, room, lock));
            lines.iter().for_each(|line| self.lines.wake(line));
            let stored = void.iter().filter(|(number, _)| *number > 0);
            join_all(stored.map(|(number, _)| backlog.streams().delete(Stream::Tasks, *number)))
                .await;
            for (_, mut arrival) in void.into_iter().rev() {
                // It may have to wait for room again.
                arrival.0.payload = Default::default();
                records.push_front(arrival);
            }
        }
        answers
    }

    /// Fails with [`contended`] if another daemon has filled the line, or may have by now.
    async fn lock_with_room(&self, line: &str, most: usize, until: Deadline) -> Result<LineLock> {
        let lock = LineLock::take(&self.backlog, line, until).await?;
        let has_room = self.lines.has_room(line, most).await?;
        (has_room && lock.is_fresh()).then_some(lock).ok_or_else(contended)
    }

    /// Any task with a key may come to join and leave a line, each time as a second message, which
    /// must always fit. So such tasks get only half of a backlog that has a size.
    async fn check_room_to_move(&self, payload: usize) -> Result<()> {
        let (most, uncounted) = {
            let mut capacity = self.backlog.capacity.lock();
            let Some(most) = capacity.counts.max_bytes else { return Ok(()) };
            capacity.uncounted += payload as u64 + USUAL_HEAD;
            (most, capacity.uncounted)
        };
        if uncounted > most / UNCOUNTED_PART {
            Box::pin(self.backlog.count()).await?;
        }
        if 2 * self.backlog.capacity.lock().counts.bytes > most {
            Err(no_storage())
        } else {
            Ok(())
        }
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
        let refuse = |why| Err(submitter.refuse(backlog, &why));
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
        let waiters = backlog.capacity.lock().waiters();
        let patient = config.when_full == WhenFull::Block && waiters < config.max_waiters;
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
        let Some(mut at_rest) = after_a_look.bound(self.turn.lock()).await else {
            return refuse(Error::SubmitTimeout);
        };
        let recent = if patient { pause.min(patience / 2) } else { Duration::ZERO };
        let mut stale = backlog.capacity.lock().counted.is_none_or(|at| at + recent < arrived);
        let mut recounts = if config.is_fair_to_keys() { RECOUNTS } else { 0 };
        loop {
            if let Some(places) = self.take(&backlog.wanted.load().pool.config, wanted, submitter) {
                return Ok(places);
            }
            let left = patience.saturating_sub(since.elapsed());
            let is_last = !patient || left.is_zero();
            if !stale && backlog.runner.shutdown().stopping.is_cancelled() {
                return refuse(Error::Closed);
            } else if is_last {
                if !stale && (recounts == 0 || *at_rest == backlog.capacity.lock().counted) {
                    return refuse(if patient { Error::SubmitTimeout } else { Error::Full });
                }
                let is_exact = self.lines.count_between_moves().await?;
                recounts = if is_exact { 0 } else { recounts.saturating_sub(1) };
                *at_rest = backlog.capacity.lock().counted.filter(|_| recounts == 0);
            } else {
                if !stale {
                    tokio::time::sleep(pause.min(left)).await;
                    pause = (2 * pause).min(LOOK);
                }
                backlog.count().await?;
            }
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

/// Whether a new task waits in its key's line. A delayed one joins that once it is due.
fn has_line(config: &Config, task: &Task) -> bool {
    let is_queued = matches!(task.state, TaskState::Queued { .. });
    task.options.key.is_some() && is_queued && config.is_fair_to_keys()
}
