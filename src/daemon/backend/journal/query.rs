//! Finds and lists tasks, on the journal's thread, at a cost that does not grow with their number.

use std::collections::{BTreeSet, VecDeque};

use bytes::Bytes;

use super::pools::LocalPools;
use super::store::{ENDINGS, Result, Seq, Store, Stored};
use crate::daemon::backend::interface::{Filter, Found, Page, READ_BYTES, Want};
use crate::daemon::backend::position::Position;
use crate::daemon::task::{self, StateName, TaskError, TaskId};

/// What a task counts for in a read, beyond its texts and output.
const TASK_BYTES: usize = 1024;

fn size(found: Option<&Found>) -> usize {
    TASK_BYTES + found.map_or(0, |found| found.task.size() + found.output.len())
}

/// Also says whether the task's outcome is damaged, or an output that is wanted.
fn find(pools: &LocalPools, store: &Store, seq: Seq, want: Want) -> Result<(Option<Found>, bool)> {
    match store.finished(seq)? {
        Stored::Sound(mut row) => {
            let read = want.output.then(|| store.output(row.turn, &row.output, &mut row.task));
            let output = read.unwrap_or(Ok(Some(Bytes::new())))?;
            let is_damaged = output.is_none();
            let found = Found { task: row.task, output: output.unwrap_or_default(), end: None };
            return Ok((Some(found), is_damaged));
        }
        Stored::Damaged => return Ok((None, true)),
        Stored::Missing => {}
    }
    let task = match store.live(seq)? {
        Stored::Sound((task, _)) => Some(task),
        Stored::Damaged => store.damaged_live(seq)?,
        Stored::Missing => None,
    };
    let found = task.and_then(|mut task| {
        let local = pools.holding(&task.pool, seq)?;
        task.pool.clone_from(&local.name);
        local.observe(seq, &mut task);
        Some(Found { task, output: Bytes::new(), end: want.end.then(|| local.watch(seq, want)) })
    });
    Ok((found, false))
}

type Answers = Vec<(TaskId, Option<Found>)>;

/// Takes ids from the front, up to and including the first whose end has to be waited for.
/// Damage is an error for whoever asks about one task. Among many, it must not cost the others.
pub fn find_some(
    pools: &LocalPools,
    store: &Store,
    ids: &mut VecDeque<TaskId>,
    want: Want,
) -> Result<task::Result<Answers>> {
    let (mut all, mut bytes, mut waits) = (Vec::new(), 0, false);
    while let Some(id) = ids.pop_front_if(|_| !waits && bytes <= READ_BYTES) {
        let found = id.as_local(&store.prefix).map(|seq| find(pools, store, seq, want));
        let (found, is_damaged) = found.transpose()?.unwrap_or_default();
        if is_damaged && want.urgent {
            let what = if found.is_some() { "output" } else { "outcome" };
            let why = format!("task {id} has ended, but its {what} is damaged in the journal");
            return Ok(Err(TaskError::Unreadable(why)));
        }
        bytes += size(found.as_ref());
        waits = found.as_ref().is_some_and(|found| found.end.is_some());
        all.push((id, found));
    }
    Ok(Ok(all))
}

/// A position is a number among the unfinished tasks, and a turn among the finished.
pub fn page(
    pools: &LocalPools,
    store: &Store,
    filter: &Filter,
    mut cursor: Position<i64>,
    limit: usize,
) -> Result<Page> {
    let (pool, state) = (filter.pool.as_deref(), filter.state);
    let mut endings = ENDINGS.to_vec();
    endings.retain(|ending| state.is_none_or(|state| state == StateName::from(*ending)));
    let (mut tasks, mut bytes) = (Vec::new(), 0);
    loop {
        // One more than fits, to learn whether there is a next page.
        let wanted = limit + 1;
        let next: Vec<(_, Seq)> = match cursor {
            Position::Unfinished(_) if state.is_some_and(StateName::is_final) => Vec::new(),
            Position::Unfinished(before) => {
                let mut newest = BTreeSet::new();
                for local in pools.all(pool) {
                    let lowest =
                        newest.first().filter(|_| newest.len() == wanted).map_or(0, |n| *n);
                    newest.extend(local.live.lock().candidates(
                        state,
                        lowest.min(before)..before,
                        wanted,
                    ));
                    while newest.len() > wanted {
                        newest.pop_first();
                    }
                }
                newest.into_iter().rev().map(|n| (Position::Unfinished(n), n)).collect()
            }
            Position::Finished(before) => {
                let latest = store.latest(pool, &endings, before, wanted)?.into_iter();
                latest.map(|(turn, seq)| (Position::Finished(turn), seq)).collect()
            }
        };
        match cursor {
            _ if !next.is_empty() => {}
            Position::Unfinished(_) => cursor = Position::Finished(i64::MAX),
            Position::Finished(_) => return Ok(Page { tasks, next: None }),
        }
        for (after, seq) in next {
            if tasks.len() == limit || bytes > READ_BYTES {
                return Ok(Page { tasks, next: Some(cursor.to_string()) });
            }
            cursor = after;
            let (found, _) = find(pools, store, seq, Want::default())?;
            bytes += size(found.as_ref());
            tasks.extend(found.map(|found| found.task).filter(|task| filter.matches(task)));
        }
    }
}
