//! Walks a pool's tasks: to list them, and to retry those that failed.

use super::layout::Stream;
use super::link::{Entry, Result};
use super::record::Record;
use super::share::Share;
use super::store::{FAILED, Note, Store};
use crate::daemon::wire::{Code, Retried, State, Task};

/// The most messages, and about the most bytes, that one page looks at.
const EFFORT: (usize, usize) = (2000, 32 << 20);

/// Where a page starts: below this message of the backlog, or below this note.
#[derive(Clone, Copy)]
pub enum Place {
    Unfinished(u64),
    Finished(u64),
}

impl Place {
    pub const START: Self = Self::Unfinished(u64::MAX);
}

impl Share {
    /// Adds tasks to a page until it has `limit`: the unfinished, newest first, then the finished.
    /// Returns where to go on, unless it has reached the end.
    pub(super) async fn list(
        &self,
        state: Option<State>,
        mut place: Place,
        limit: usize,
        tasks: &mut Vec<Task>,
    ) -> Result<Option<Place>> {
        let store = &self.store;
        let Some(backlog) = store.census(Stream::Tasks, &self.sources.load_full()).await? else {
            return Ok(None);
        };
        let notes = store.census(Stream::Notes, &[]).await?.unwrap_or_default();
        let newest = if state == Some(State::Running) { backlog.last_taken } else { backlog.last };
        let filter = if state == Some(State::Failed) {
            store.subject(Stream::Notes, FAILED)
        } else {
            ">".into()
        };
        let mut bytes = 0;
        for _ in 0..EFFORT.0 {
            let entry = match place {
                Place::Unfinished(_) if state.is_some_and(State::is_final) => None,
                Place::Unfinished(below) => {
                    store.before(Stream::Tasks, ">", below.min(newest + 1)).await?
                }
                Place::Finished(_) if state.is_some_and(|state| !state.is_final()) => None,
                Place::Finished(below) => {
                    store.before(Stream::Notes, &filter, below.min(notes.last + 1)).await?
                }
            };
            let Some(entry) = entry else {
                let Place::Unfinished(_) = place else { return Ok(None) };
                place = Place::Finished(u64::MAX);
                continue;
            };
            if tasks.len() == limit || bytes > EFFORT.1 {
                break;
            }
            bytes += entry.body.len();
            let record = match &mut place {
                Place::Unfinished(below) => {
                    *below = entry.seq;
                    store.unfinished(entry).await?
                }
                Place::Finished(below) => {
                    *below = entry.seq;
                    let note = match state {
                        Some(State::Failed) => store.failed(&entry).await?,
                        _ => store.finished(entry, state).await?,
                    };
                    match note {
                        Some(note) if !self.daemon.retains(&note.record) => return Ok(None),
                        note => note.map(|note| note.record),
                    }
                }
            };
            let task = record.map(|record| record.shown());
            tasks.extend(task.filter(|task| state.is_none_or(|state| state == task.state)));
        }
        Ok(Some(place))
    }

    /// Retries the tasks that have failed by now, in that order, until the backlog has no room.
    pub async fn retry_failed(&self) -> Result<Retried> {
        let store = &self.store;
        let last = store.census(Stream::Notes, &[]).await?.unwrap_or_default().last;
        let (notes, filter) = (store.name(Stream::Notes), store.subject(Stream::Notes, FAILED));
        let (mut from, mut done) = (1, Retried::default());
        while let Some(entry) =
            store.link.next(&notes, &filter, from).await?.filter(|entry| entry.seq <= last)
        {
            from = entry.seq + 1;
            match store.failed(&entry).await?.filter(|note| self.daemon.retains(&note.record)) {
                Some(_) if done.remaining > 0 => done.remaining += 1,
                Some(note) => match self.revive(note).await {
                    Ok(task) => done.retried += u64::from(task.is_some()),
                    Err(problem) if problem.code == Code::Full => done.remaining = 1,
                    Err(problem) => return Err(problem),
                },
                None => store.link.delete(&notes, entry.seq).await?,
            }
        }
        Ok(done)
    }
}

impl Store {
    /// The last message below `below` that matches. NATS searches only forwards, so this widens
    /// its step until it finds one, then halves what is left.
    async fn before(&self, stream: Stream, filter: &str, mut below: u64) -> Result<Option<Entry>> {
        let (name, mut step, mut found) = (self.name(stream), 1, None::<Entry>);
        loop {
            let floor = found.as_ref().map_or(1, |entry| entry.seq + 1);
            if floor >= below {
                return Ok(found);
            }
            let from = if found.is_some() {
                floor.midpoint(below)
            } else {
                below.saturating_sub(step).max(1)
            };
            match self.link.next(&name, filter, from).await?.filter(|entry| entry.seq < below) {
                None => (below, step) = (from, step.saturating_mul(4)),
                entry => found = entry,
            }
        }
    }

    /// The task that a message of the backlog stands for.
    async fn unfinished(&self, entry: Entry) -> Result<Option<Record>> {
        let Some(record) =
            Record::decode(entry.body).and_then(|record| record.stored_as(entry.seq))
        else {
            return Ok(None);
        };
        let record = self.note(&record.task.id).await?.map_or(record, |note| note.record);
        Ok(Some(record)
            .filter(|record| record.message == entry.seq && !record.task.state.is_final()))
    }

    /// A note, if it is an outcome in `state` that still stands.
    async fn finished(&self, entry: Entry, state: Option<State>) -> Result<Option<Note>> {
        let wanted = |own: State| own.is_final() && state.is_none_or(|state| state == own);
        match Record::decode(entry.body).filter(|record| wanted(record.task.state)) {
            Some(record) if record.task.state == State::Succeeded => {
                Ok(Some(Note { seq: entry.seq, record }))
            }
            Some(record) => {
                Ok(self.note(&record.task.id).await?.filter(|note| note.seq == entry.seq))
            }
            None => Ok(None),
        }
    }

    /// The outcome that an entry in the list of failures names, if it still stands.
    async fn failed(&self, entry: &Entry) -> Result<Option<Note>> {
        let Some((seq, id)) =
            str::from_utf8(&entry.body).ok().and_then(|text| text.split_once(' '))
        else {
            return Ok(None);
        };
        Ok(self.note(id).await?.filter(|note| seq.parse() == Ok(note.seq)))
    }
}
