//! Holds each key to its limits on all machines together.
//!
//! A key's waiting tasks lie in its line: a subject of the backlog that nobody pulls. One at a time
//! is passed from there to the back of the consumer's queue, and the next follows once that one has
//! started. So keys take turns, a key's tasks start in order, and a key that floods or is stuck has
//! one task in the way of the others. A record for each key, changed by compare-and-set, says which
//! task that is, which hold the key's places, and what its rate and its hold allow.
//!
//! Whoever changes a line wakes it afterwards. If that daemon dies first, [`Lines::mend`] does it.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_nats::jetstream::message::StreamMessage;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::backlog::Backlog;
use super::line::{Line, MOST_HOLDERS, line_of};
use super::notes::TaskRef;
use super::pulled::PulledTask;
use super::record::{Record, unreadable};
use super::streams::{LINE, Stream, consumer_of};
use crate::daemon::task::{Options, Result, Timestamp};
use crate::sched::HoldBy;
use crate::{Config, KeyLimits, KeyStats, Pool};

/// A start is booked up to this long before the rate allows it, to make up for the trips to NATS.
const LEAD: Duration = Duration::from_millis(10);
/// A count waits for a task that is leaving its line, unless that has taken this long.
const LONGEST_MOVE: Duration = Duration::from_secs(1);
/// The lines that are worked on at once.
pub const AT_ONCE: usize = 16;

pub fn limits(config: &Config, key: &Option<String>) -> KeyLimits {
    let common = config.common_key_limits();
    key.as_ref().and_then(|key| config.keys.get(key)).map_or(common, |own| own.or(&common))
}

/// What a pulled task's key allows.
pub enum Turn {
    Now,
    /// It must ask again, and at best after this long.
    Later(Duration),
    /// It has not been through the line.
    None,
}

pub struct Lines {
    backlog: Arc<Backlog>,
    /// The lines that are being woken, each with whether a further round is due, and is to mend.
    waking: Mutex<HashMap<String, Option<bool>>>,
    room: Semaphore,
    moves: Mutex<Moves>,
}

/// This daemon's moves of tasks out of their lines, during each of which a task has two messages.
#[derive(Default)]
struct Moves {
    begun: u64,
    /// By number, with when each began.
    under_way: HashMap<u64, Instant>,
}

struct Move<'a>(&'a Mutex<Moves>, u64);

impl<'a> Move<'a> {
    fn begin(all: &'a Mutex<Moves>) -> Self {
        let mut moves = all.lock();
        let number = moves.begun;
        moves.begun += 1;
        moves.under_way.insert(number, Instant::now());
        Self(all, number)
    }
}

impl Drop for Move<'_> {
    fn drop(&mut self) {
        self.0.lock().under_way.remove(&self.1);
    }
}

impl Lines {
    pub fn new(backlog: Arc<Backlog>) -> Arc<Self> {
        let (waking, moves) = Default::default();
        Arc::new(Self { backlog, waking, room: Semaphore::new(AT_ONCE), moves })
    }

    /// Has a line pass on its next task soon, if it may. Calls that come together share the work.
    pub fn wake(self: &Arc<Self>, subject: &str) {
        self.ask(subject, false);
    }

    /// The same, for a task that may have ended without giving up its place.
    pub fn wake_after(self: &Arc<Self>, options: &Options) {
        if self.backlog.wanted.load().pool.config.is_fair_to_keys() {
            options.key.iter().for_each(|key| self.ask(&line_of(key), true));
        }
    }

    fn ask(self: &Arc<Self>, subject: &str, mends: bool) {
        let mut waking = self.waking.lock();
        if let Some(due) = waking.get_mut(subject) {
            return *due = Some(mends || *due == Some(true));
        }
        waking.insert(subject.into(), Some(mends));
        let (lines, subject) = (self.clone(), subject.to_owned());
        self.backlog.runner.shutdown().work.spawn(async move {
            loop {
                let _room = lines.room.acquire().await;
                let mends = {
                    let mut waking = lines.waking.lock();
                    let due = waking.get_mut(&subject).and_then(Option::take);
                    let Some(mends) = due else {
                        waking.remove(&subject);
                        return;
                    };
                    mends
                };
                let _ =
                    if mends { lines.mend(&subject).await } else { lines.advance(&subject).await };
            }
        });
    }

    /// Passes on the line's first task if the key has a place for it, and forgets an idle key.
    pub async fn advance(&self, subject: &str) -> Result<()> {
        let streams = self.backlog.streams();
        loop {
            let (seq, mut line) = streams.load::<Line>(subject).await?;
            if line.next.is_some() {
                return Ok(());
            }
            let Some(first) = streams.next(Stream::Tasks, subject, line.passed + 1).await? else {
                let is_idle = seq > 0 && line.is_idle(Timestamp::now());
                return if is_idle { streams.delete(Stream::Lines, seq).await } else { Ok(()) };
            };
            let Some(task) = self.open(first).await? else { continue };
            let wanted = self.backlog.wanted.load_full();
            if line.is_at_cap(&limits(&wanted.pool.config, &task.record.task.options.key)) {
                return Ok(());
            }
            line.key.clone_from(&task.record.task.options.key);
            (line.passed, line.next) = (task.record.message, Some(TaskRef::of(&task.record)));
            if streams.save(subject, seq, &line).await?.is_some() {
                return self.pass_on(task).await;
            }
        }
    }

    /// The task of a message in a line. One that has nothing left to do is removed.
    async fn open(&self, message: StreamMessage) -> Result<Option<PulledTask>> {
        let record = Record::decode(message.payload).ok_or_else(unreadable)?;
        if let Some(record) = record.stored_as(message.sequence) {
            let mut task = PulledTask::new(self.backlog.clone(), record, Arc::default());
            task.resume().await?;
            if task.is_overtaken() {
                task.try_report(None).await?;
            } else if !task.is_repeat().await? {
                return Ok(Some(task));
            }
        }
        self.backlog.streams().delete(Stream::Tasks, message.sequence).await.map(|()| None)
    }

    async fn pass_on(&self, mut task: PulledTask) -> Result<()> {
        let (wanted, class) = (self.backlog.wanted.load_full(), &task.record.task.options.class);
        let consumer = consumer_of(&wanted.pool, class.as_deref()).to_owned();
        let _move = Move::begin(&self.moves);
        task.move_to(&consumer).await?;
        self.backlog.streams().delete(Stream::Tasks, task.record.message).await
    }

    /// Counts the backlog after this daemon's moves so far. False if another has begun meanwhile,
    /// so that a task may have been counted twice.
    pub async fn count_between_moves(&self) -> Result<bool> {
        let begun = self.moves.lock().begun;
        let is_due =
            |(number, at): (&u64, &Instant)| *number < begun && at.elapsed() < LONGEST_MOVE;
        while self.moves.lock().under_way.iter().any(is_due) {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        self.backlog.count().await?;
        Ok(self.moves.lock().begun == begun)
    }

    /// Finishes what a daemon left half done, frees the places of tasks that have ended, and advances.
    pub async fn mend(&self, subject: &str) -> Result<()> {
        let (streams, notes) = (self.backlog.streams(), &self.backlog.notes);
        let (_, line) = streams.load::<Line>(subject).await?;
        let first = streams.next(Stream::Tasks, subject, 1).await?;
        let mut stuck = first.filter(|first| first.sequence <= line.passed);
        let mut ended = Vec::new();
        for task in line.holders.iter().chain(&line.next) {
            match notes.message_of(task).await? {
                None => ended.push(task),
                Some(message) if message.subject.ends_with(subject) => {
                    stuck.get_or_insert(message);
                }
                Some(_) => {}
            }
        }
        if let Some(message) = stuck
            && let Some(task) = self.open(message).await?
        {
            self.pass_on(task).await?;
        }
        if !ended.is_empty() {
            Line::change(self.backlog.streams(), subject, |line| {
                ended.iter().for_each(|task| line.forget(task))
            })
            .await?;
        }
        self.advance(subject).await
    }

    /// Whether fewer than `most` of a key's tasks wait.
    pub async fn has_room(&self, subject: &str, most: usize) -> Result<bool> {
        let streams = self.backlog.streams();
        let length = async || {
            Result::<usize>::Ok(streams.subjects(Stream::Tasks, subject).await?.values().sum())
        };
        let in_line = length().await?;
        if in_line + 1 != most {
            return Ok(in_line < most);
        }
        // One more may have left the line, and if it has just now, it was counted there.
        let (_, line) = streams.load::<Line>(subject).await?;
        let is_out =
            line.next.is_some() && streams.get(Stream::Tasks, line.passed).await?.is_none();
        Ok(!is_out || length().await? < in_line)
    }

    /// The keys with the longest lines, at most so many, and the number of keys.
    pub async fn busiest(&self, most: usize) -> Result<(Vec<KeyStats>, usize)> {
        let (streams, all) = (self.backlog.streams(), format!("{LINE}.*"));
        let mut lengths = streams.subjects(Stream::Lines, &all).await?;
        lengths.values_mut().for_each(|length| *length = 0);
        lengths.extend(streams.subjects(Stream::Tasks, &all).await?);
        let mut lengths = Vec::from_iter(lengths);
        lengths.sort_unstable_by(|a, b| b.1.cmp(&a.1).then_with(|| a.0.cmp(&b.0)));
        let (wanted, mut busiest) = (self.backlog.wanted.load_full(), Vec::new());
        for (subject, length) in lengths.iter().take(most) {
            let ((_, mut line), now) = (streams.load::<Line>(subject).await?, Timestamp::now());
            let limits = limits(&wanted.pool.config, &line.key);
            let held_for = line.hold.map(|(until, _)| until.since(now)).filter(|it| !it.is_zero());
            let queued = length + usize::from(line.next.is_some());
            let waits_for = match queued {
                0 => None,
                _ if held_for.is_some() => Some("hold"),
                _ if line.is_at_cap(&limits) => Some("per_key"),
                _ => (!line.spend(&limits, now).is_zero()).then_some("rate_per_key"),
            };
            let (name, running, queue) = (line.key, line.holders.len(), limits.queue_per_key);
            let key = KeyStats {
                name,
                running,
                queued,
                queue,
                held_for,
                waits_for,
                ..Default::default()
            };
            busiest.extend(Some(key).filter(|key| key.name.is_some() && queued + running > 0));
        }
        Ok((busiest, lengths.len()))
    }

    /// Takes a place and a start for a pulled task, if its key has them.
    pub async fn enter(self: &Arc<Self>, pool: &Pool, key: &str, record: &Record) -> Result<Turn> {
        let (streams, subject, task) = (self.backlog.streams(), line_of(key), TaskRef::of(record));
        loop {
            let (seq, mut line) = streams.load::<Line>(&subject).await?;
            let (config, now) = (pool.config(), Timestamp::now());
            let limits = limits(&config, &record.task.options.key);
            let is_next = line.next.as_ref() == Some(&task);
            let place = line.holders.iter().position(|holder| *holder == task);
            // Once `per_key` is lowered, only the oldest holders may start again.
            let is_over = place.zip(limits.per_key).is_some_and(|(place, cap)| place >= cap);
            if !is_next && place.is_none() {
                // A task that has moved is usually in the record, so this read may be stale (rule 5).
                if record.after.is_some() && streams.save(&subject, seq, &line).await?.is_none() {
                    continue;
                }
                return Ok(Turn::None);
            } else if is_over || place.is_none() && line.is_at_cap(&limits) {
                return Ok(Turn::Later(Duration::MAX));
            }
            // This machine's pool knows better than the record whether its own hold still stands.
            line.hold
                .take_if(|(_, by)| config.hold_by != HoldBy::Key || *by == self.backlog.share.id);
            let held =
                line.hold.map(|(until, _)| until.since(now)).max(pool.key_stats(key).held_for);
            let wait = line.spend(&limits, now).max(held.unwrap_or_default());
            if wait > LEAD {
                return Ok(Turn::Later(wait - LEAD));
            }
            line.next.take_if(|_| is_next);
            line.follow(&task);
            if place.is_none() && line.holders.len() < MOST_HOLDERS {
                line.holders.push(task.clone());
            }
            if streams.save(&subject, seq, &line).await?.is_some() {
                self.wake(&subject);
                let left = (now + wait).since(Timestamp::now()).min(LEAD);
                if !left.is_zero() {
                    tokio::time::sleep(left).await;
                }
                return Ok(Turn::Now);
            }
        }
    }

    /// Tells the other machines of the hold that this one has put on a key, if it has.
    pub async fn share_hold(&self, pool: &Pool, key: &str) -> Result<()> {
        let Some(left) = pool.key_stats(key).held_for else { return Ok(()) };
        let own = (Timestamp::now() + left, self.backlog.share.id);
        let hold = |line: &mut Line| {
            line.hold = line.hold.filter(|other| other.1 != own.1).max(Some(own));
        };
        Line::change(self.backlog.streams(), &line_of(key), hold).await
    }

    /// Frees the place of a task whose outcome is stored.
    pub async fn leave(self: &Arc<Self>, pool: &Pool, key: &str, record: &Record) -> Result<()> {
        let (subject, task) = (line_of(key), TaskRef::of(record));
        let is_held = pool.key_stats(key).held_for.is_some();
        let leave = |line: &mut Line| {
            line.forget(&task);
            line.hold.take_if(|(_, by)| !is_held && *by == self.backlog.share.id);
        };
        Line::change(self.backlog.streams(), &subject, leave).await.map(|()| self.wake(&subject))
    }
}
