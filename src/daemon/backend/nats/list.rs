//! Walks a pool's tasks: to list them, and to retry those that failed.

use async_nats::jetstream::message::StreamMessage;

use super::admit::Admission;
use super::backlog::Backlog;
use super::notes::{FAILED, Note, Notes, is_retained};
use super::record::Record;
use super::streams::{Stream, Streams};
use crate::daemon::backend::interface::{Filter, Retried};
use crate::daemon::backend::position::Position;
use crate::daemon::task::{Result, StateName, Task, TaskError, TaskId};

/// The most messages, and about the most bytes, that one page looks at.
const EFFORT: (usize, usize) = (2000, 32 << 20);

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
    let (notes, streams, state) = (&backlog.notes, backlog.streams(), filter.state);
    let counts = streams.count(Stream::Tasks, &backlog.consumers.load_full()).await?;
    let last_note = streams.count(Stream::Notes, &[]).await?.last;
    let newest = if state == Some(StateName::Running) { counts.last_taken } else { counts.last };
    let only_failed = state == Some(StateName::Failed);
    let mut bytes = 0;
    for _ in 0..EFFORT.0 {
        let message = match position {
            Position::Unfinished(_) if state.is_some_and(StateName::is_final) => None,
            Position::Unfinished(below) => {
                before(streams, Stream::Tasks, ">", below.min(newest + 1)).await?
            }
            Position::Finished(_) if state.is_some_and(|state| !state.is_final()) => None,
            Position::Finished(below) => {
                let subjects = if only_failed { FAILED } else { ">" };
                before(streams, Stream::Notes, subjects, below.min(last_note + 1)).await?
            }
        };
        let Some(message) = message else {
            let Position::Unfinished(_) = position else { return Ok(None) };
            position = Position::Finished(u64::MAX);
            continue;
        };
        if tasks.len() == limit || bytes > EFFORT.1 {
            break;
        }
        bytes += message.payload.len();
        let (Position::Unfinished(below) | Position::Finished(below)) = &mut position;
        *below = message.sequence;
        let record = match position {
            Position::Unfinished(_) => unfinished(notes, message).await?,
            Position::Finished(_) if only_failed => {
                failed(notes, &message).await?.map(|it| it.record)
            }
            Position::Finished(_) => finished(notes, message, filter).await?,
        };
        match record.map(Record::into_task) {
            Some(task) if !is_retained(&task, backlog.wanted.load().service.retain) => {
                return Ok(None);
            }
            task => tasks.extend(task.filter(|task| filter.matches(task))),
        }
    }
    Ok(Some(position))
}

pub async fn retry_failed(backlog: &Backlog, admission: &Admission) -> Result<Retried> {
    let (streams, retain) = (backlog.streams(), backlog.wanted.load().service.retain);
    let last = streams.count(Stream::Notes, &[]).await?.last;
    let (mut from, mut done) = (1, Retried::default());
    while let Some(entry) =
        streams.next(Stream::Notes, FAILED, from).await?.filter(|entry| entry.sequence <= last)
    {
        from = entry.sequence + 1;
        let note = failed(&backlog.notes, &entry).await?;
        match note.filter(|note| is_retained(&note.record.task, retain)) {
            Some(_) if done.remaining > 0 => done.remaining += 1,
            Some(note) => match admission.retry(note).await {
                Ok(task) => done.retried += u64::from(task.is_some()),
                Err(TaskError::Full(_)) => done.remaining = 1,
                Err(error) => return Err(error),
            },
            None => streams.delete(Stream::Notes, entry.sequence).await?,
        }
    }
    Ok(done)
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

/// The task that a message of the backlog stands for.
async fn unfinished(notes: &Notes, message: StreamMessage) -> Result<Option<Record>> {
    let seq = message.sequence;
    let Some(record) = Record::decode(message.payload).and_then(|record| record.stored_as(seq))
    else {
        return Ok(None);
    };
    let record = notes.latest(&record.task.id).await?.map_or(record, |note| note.record);
    Ok(Some(record).filter(|record| record.message == seq && !record.task.has_ended()))
}

/// A note, if it is a matching outcome that still stands.
async fn finished(notes: &Notes, note: StreamMessage, filter: &Filter) -> Result<Option<Record>> {
    let record = Record::decode(note.payload);
    match record.filter(|record| record.task.has_ended() && filter.matches(&record.task)) {
        Some(record) if record.task.can_be_retried() => {
            let latest = notes.latest(&record.task.id).await?;
            Ok(latest.filter(|latest| latest.seq == note.sequence).map(|_| record))
        }
        record => Ok(record),
    }
}

/// The outcome that an entry in the list of failures names, if it still stands.
async fn failed(notes: &Notes, entry: &StreamMessage) -> Result<Option<Note>> {
    let Some((seq, id)) = str::from_utf8(&entry.payload).ok().and_then(|text| text.split_once(' '))
    else {
        return Ok(None);
    };
    Ok(notes.latest(&TaskId(id.into())).await?.filter(|note| seq.parse() == Ok(note.seq)))
}
