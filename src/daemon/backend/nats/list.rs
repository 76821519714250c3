//! Walks a pool's tasks, to list and to count them. NATS has no index of them but the list of
//! failures, so a search reads every task until it has enough.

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
use crate::daemon::task::{Result, StateName, Task, TaskId, Timestamp};

/// The most messages, and about the most bytes, that one page looks at.
const EFFORT: (usize, usize) = (2000, 32 << 20);
/// The most messages that are asked for at once.
const AT_ONCE: usize = 16;
/// How long a count goes on before it is given as partial.
const COUNT_FOR: Duration = Duration::from_secs(2);
/// An outcome is taken to be stored no sooner than this before its time, whatever the clocks say.
const SKEW: Duration = Duration::from_secs(600);

/// A position is a message of the backlog among the unfinished tasks, and a note among the finished.
pub const START: Position<u64> = Position::Unfinished(u64::MAX);

/// Adds tasks to a page until it has `limit`. Returns where to go on, unless it has reached the end.
pub async fn list(
    backlog: &Backlog,
    filter: &Filter,
    mut position: Position<u64>,
    limit: usize,
    tasks: &mut Vec<Task>,
) -> Result<Option<Position<u64>>> {
    let (notes, streams, states) = (&backlog.notes, backlog.streams(), filter.states);
    let counts = streams.count(Stream::Tasks, &backlog.consumers.load_full()).await?;
    let last_note = streams.count(Stream::Notes, &[]).await?.last;
    let only_running = states == States::of(&[StateName::Running]);
    let newest = if only_running { counts.last_taken } else { counts.last };
    let retain = backlog.wanted.load().service.retain;
    let (mut looked, mut bytes) = (0, 0);
    while looked < EFFORT.0 && bytes <= EFFORT.1 {
        let messages = match position {
            Position::Unfinished(below) if states.has_unfinished() => {
                last_few(streams, Stream::Tasks, ">", below.min(newest + 1)).await?
            }
            Position::Finished(below) if states.has_final() => {
                last_few(streams, Stream::Notes, subjects(filter), below.min(last_note + 1)).await?
            }
            _ => Vec::new(),
        };
        if messages.is_empty() {
            let Position::Unfinished(_) = position else { return Ok(None) };
            position = Position::Finished(u64::MAX);
            continue;
        }
        let read = async |message: &StreamMessage| match position {
            Position::Unfinished(_) => unfinished(notes, message, filter).await,
            Position::Finished(_) => Ok(outcome(notes, message, filter).await?.map(|it| it.record)),
        };
        let records = try_join_all(messages.iter().map(read)).await?;
        for (message, record) in messages.iter().zip(records) {
            if tasks.len() == limit {
                return Ok(Some(position));
            }
            (looked, bytes) = (looked + 1, bytes + message.payload.len());
            let stored = Timestamp::from(std::time::SystemTime::from(message.time));
            let is_too_old = filter.since.is_some_and(|since| stored + SKEW < since)
                || Timestamp::now().since(stored + SKEW) > retain;
            match &mut position {
                Position::Finished(_) if is_too_old => return Ok(None),
                Position::Unfinished(below) | Position::Finished(below) => {
                    *below = message.sequence
                }
            }
            let task = record.map(Record::into_task);
            tasks.extend(task.filter(|task| is_retained(task, retain) && filter.matches(task)));
        }
    }
    Ok(Some(position))
}

pub async fn count(backlog: &Backlog, filter: &Filter) -> Result<Count> {
    let (mut count, mut next, began) = (Count::default(), Some(START), Instant::now());
    while let Some(position) = next.filter(|_| began.elapsed() < COUNT_FOR) {
        let mut tasks = Vec::new();
        next = list(backlog, filter, position, 200, &mut tasks).await?;
        tasks.iter().for_each(|task| count.add(task.state.name(), 1));
    }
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
) -> Result<Option<Record>> {
    let seq = message.sequence;
    let record = Record::decode(message.payload.clone()).and_then(|record| record.stored_as(seq));
    // A merge may have changed its labels.
    let may_match = |it: &Record| it.task.options.unique.is_some() || filter.may_match(&it.task);
    let Some(mut record) = record.filter(may_match) else {
        return Ok(None);
    };
    if let Some(note) = notes.latest(&record.task.id).await? {
        (record.task, record.message) = (note.record.task, note.record.message);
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
