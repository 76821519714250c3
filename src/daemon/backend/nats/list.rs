//! Walks a pool's tasks, to list and to count them. NATS has no index of them but the list of
//! failures, so a search reads every task until it has enough.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::str::FromStr;
use std::time::{Duration, Instant};

use async_nats::jetstream::message::StreamMessage;
use futures_util::future::try_join_all;

use super::backlog::Backlog;
use super::names;
use super::notes::{FAILED, Note, Notes, is_retained};
use super::record::Record;
use super::streams::{Stream, Streams};
use crate::daemon::backend::filter::{Count, Filter, States};
use crate::daemon::backend::interface::READ_BYTES;
use crate::daemon::backend::position::Position;
use crate::daemon::task::{Result, StateName, Task, TaskError, TaskId, Timestamp};

/// The most messages, and about the most bytes, that one page looks at.
const EFFORT: (usize, usize) = (2000, 32 << 20);
/// The most messages that are asked for at once.
const AT_ONCE: usize = 16;
/// How long a count goes on before it is given as partial.
const COUNT_FOR: Duration = Duration::from_secs(2);
/// An outcome is taken to be stored no sooner than this before its time, whatever the clocks say.
const SKEW: Duration = Duration::from_secs(600);
/// The most passes over the backlog. New tasks may never stop coming, so there must be a last.
const PASSES: u64 = 5;

/// How far a walk has come. A task that moves gets a number above those that the walk has yet to
/// read, so each pass over the backlog is followed by one over the messages that came meanwhile.
#[derive(Clone, Copy)]
pub struct Walk {
    /// A message of the backlog among the unfinished tasks, and a note among the finished.
    position: Position<u64>,
    pass: u64,
    /// The pass reads the messages above the first of these, from the second down.
    span: (u64, u64),
}

pub const START: Walk = Walk { position: Position::Unfinished(0), pass: 0, span: (0, 0) };

impl fmt::Display for Walk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}-{}-{}", self.position, self.pass, self.span.0, self.span.1)
    }
}

impl FromStr for Walk {
    type Err = TaskError;

    fn from_str(text: &str) -> Result<Self> {
        let [position, pass, floor, top] = Vec::from_iter(text.split('-'))[..] else {
            return Err(TaskError::BadCursor);
        };
        let number = |text: &str| text.parse::<u64>().map_err(|_| TaskError::BadCursor);
        let (position, pass) = (position.parse()?, number(pass)?);
        Ok(Self { position, pass, span: (number(floor)?, number(top)?) })
    }
}

impl Walk {
    /// What follows the end of a pass.
    async fn turn(self, backlog: &Backlog, states: States) -> Result<Self> {
        let streams = backlog.streams();
        if states.has_unfinished() && self.pass < PASSES {
            let newest = if states == States::of(&[StateName::Running]) {
                streams.count(Stream::Tasks, &backlog.consumers.load_full()).await?.last_taken
            } else {
                streams.count(Stream::Tasks, &[]).await?.last
            };
            if newest > self.span.1 {
                let position = Position::Unfinished(newest + 1);
                return Ok(Self { position, pass: self.pass + 1, span: (self.span.1, newest) });
            }
        }
        // Read only now, this covers the tasks that ended before a pass came to them.
        let last = streams.count(Stream::Notes, &[]).await?.last;
        Ok(Self { position: Position::Finished(last + 1), ..START })
    }
}

/// Adds tasks to a page until it has `limit`. Returns where to go on, unless it has reached the end.
pub async fn list(
    backlog: &Backlog,
    filter: &Filter,
    mut walk: Walk,
    limit: usize,
    tasks: &mut Vec<Task>,
) -> Result<Option<Walk>> {
    let (notes, streams, states) = (&backlog.notes, backlog.streams(), filter.states);
    let retain = backlog.wanted.load().service.retain;
    let (mut looked, mut bytes, mut listed) = (0, 0, HashSet::new());
    while looked < EFFORT.0 && bytes <= EFFORT.1 {
        let Walk { position, pass, span: (floor, _) } = walk;
        let mut messages = match position {
            Position::Unfinished(below) if below.saturating_sub(1) > floor => {
                last_few(streams, Stream::Tasks, ">", below).await?
            }
            Position::Finished(below) if states.has_final() => {
                last_few(streams, Stream::Notes, subjects(filter), below).await?
            }
            _ => Vec::new(),
        };
        messages.retain(|message| message.sequence > floor);
        if messages.is_empty() {
            let Position::Unfinished(_) = position else { return Ok(None) };
            walk = walk.turn(backlog, states).await?;
            continue;
        }
        let read = async |message: &StreamMessage| match position {
            Position::Unfinished(_) => unfinished(notes, message, filter, pass > 1).await,
            Position::Finished(_) => Ok(outcome(notes, message, filter).await?.map(|it| it.record)),
        };
        let records = try_join_all(messages.iter().map(read)).await?;
        for (message, record) in messages.iter().zip(records) {
            if tasks.len() == limit {
                return Ok(Some(walk));
            }
            (looked, bytes) = (looked + 1, bytes + message.payload.len());
            let stored = Timestamp::from(std::time::SystemTime::from(message.time));
            let is_too_old = filter.since.is_some_and(|since| stored + SKEW < since)
                || Timestamp::now().since(stored + SKEW) > retain;
            match &mut walk.position {
                Position::Finished(_) if is_too_old => return Ok(None),
                Position::Unfinished(below) | Position::Finished(below) => {
                    *below = message.sequence
                }
            }
            let task = record.map(Record::into_task);
            let task = task.filter(|task| is_retained(task, retain) && filter.matches(task));
            tasks.extend(task.filter(|task| listed.insert(task.id.0.clone())));
        }
    }
    Ok(Some(walk))
}

pub async fn count(backlog: &Backlog, filter: &Filter) -> Result<Count> {
    let (mut count, mut next, began) = (Count::default(), Some(START), Instant::now());
    // A task that moves or ends between two pages is on both.
    let mut states = HashMap::new();
    while let Some(position) = next.filter(|_| began.elapsed() < COUNT_FOR) {
        let mut tasks = Vec::new();
        next = list(backlog, filter, position, 200, &mut tasks).await?;
        states.extend(tasks.into_iter().map(|task| (task.id.0, task.state.name())));
    }
    states.into_values().for_each(|state| count.add(state, 1));
    count.is_partial = next.is_some();
    Ok(count)
}

/// The notes that lead to the outcomes that a filter can match.
pub fn subjects(filter: &Filter) -> &'static str {
    if filter.states == States::of(&[StateName::Failed]) { FAILED } else { ">" }
}

/// Some of the last messages below `below`, newest first. None if there are no more.
async fn last_few(
    streams: &Streams,
    stream: Stream,
    subjects: &str,
    below: u64,
) -> Result<Vec<StreamMessage>> {
    let Some(last) = before(streams, stream, subjects, below).await? else { return Ok(Vec::new()) };
    // Only a walk through every subject can guess numbers. The first size stands for the rest.
    let more = if subjects == ">" { AT_ONCE.min(READ_BYTES / (1 + last.payload.len())) } else { 0 };
    let numbers = (1..last.sequence).rev().take(more);
    let earlier = try_join_all(numbers.map(|number| streams.get(stream, number))).await?;
    Ok([last].into_iter().chain(earlier.into_iter().flatten()).collect())
}

/// The last message below `below` that matches. NATS searches only forwards, so this widens its
/// step until it finds one, then halves what is left.
async fn before(
    streams: &Streams,
    stream: Stream,
    subjects: &str,
    mut below: u64,
) -> Result<Option<StreamMessage>> {
    let (mut step, mut found) = (1, None::<StreamMessage>);
    loop {
        let floor = found.as_ref().map_or(1, |message| message.sequence + 1);
        if floor >= below {
            return Ok(found);
        }
        let from =
            if found.is_some() { floor.midpoint(below) } else { below.saturating_sub(step).max(1) };
        match streams.next(stream, subjects, from).await?.filter(|next| next.sequence < below) {
            None => (below, step) = (from, step.saturating_mul(4)),
            message => found = message,
        }
    }
}

/// The task that a message of the backlog stands for, unless it cannot match.
async fn unfinished(
    notes: &Notes,
    message: &StreamMessage,
    filter: &Filter,
    only_moved: bool,
) -> Result<Option<Record>> {
    let seq = message.sequence;
    let record = Record::decode(message.payload.clone()).and_then(|record| record.stored_as(seq));
    // A merge may have changed its labels.
    let may_match = |it: &Record| it.task.options.unique.is_some() || filter.may_match(&it.task);
    let Some(mut record) = record.filter(|it| !only_moved || it.after.is_some()).filter(may_match)
    else {
        return Ok(None);
    };
    if let Some(note) = notes.latest(&record.task.id).await? {
        // A message that is about to take over counts, as the old one may go before it is read.
        let takes_over = record.after == Some(note.seq);
        record.message = if takes_over { seq } else { note.record.message };
        record.task = note.record.task;
    }
    names::update(notes, &mut record).await?;
    Ok(Some(record).filter(|record| record.message == seq && !record.task.has_ended()))
}

/// The outcome that a message of [`subjects`] is or names, if it matches and still stands.
pub async fn outcome(
    notes: &Notes,
    message: &StreamMessage,
    filter: &Filter,
) -> Result<Option<Note>> {
    let is_wanted = |record: &Record| record.task.has_ended() && filter.matches(&record.task);
    let (seq, id) = if subjects(filter) == FAILED {
        let entry = str::from_utf8(&message.payload).ok().and_then(|text| text.split_once(' '));
        let Some((seq, id)) = entry else { return Ok(None) };
        (seq.parse().unwrap_or(0), TaskId(id.into()))
    } else {
        match Record::decode(message.payload.clone()).filter(is_wanted) {
            Some(record) if record.task.can_be_retried() => (message.sequence, record.task.id),
            // Nothing follows a success.
            record => return Ok(record.map(|record| Note { seq: message.sequence, record })),
        }
    };
    Ok(notes.latest(&id).await?.filter(|note| note.seq == seq && is_wanted(&note.record)))
}
