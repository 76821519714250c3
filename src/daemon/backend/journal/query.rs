//! Finds, lists and counts tasks, on the journal's thread, in steps that each take little time.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use bytes::Bytes;

use super::pools::LocalPools;
use super::store::{FinishedRow, Order, Result, Run, Seq, Store, Stored};
use super::writer::Writer;
use crate::daemon::backend::filter::{Count, Filter};
use crate::daemon::backend::interface::{Found, Page, READ_BYTES, Want};
use crate::daemon::backend::position::Position;
use crate::daemon::task::{self, Task, TaskError, TaskId};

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
            if row.payload.is_kept() {
                row.task.input = store.input(seq, &row.payload)?;
            }
            let found = Found { task: row.task, output: output.unwrap_or_default(), end: None };
            return Ok((Some(found), is_damaged));
        }
        Stored::Damaged => return Ok((None, true)),
        Stored::Missing => {}
    }
    let task = match store.live(seq)? {
        Stored::Sound((task, payload)) => Some(Task { input: store.input(seq, &payload)?, ..task }),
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

pub fn payload(store: &Store, seq: Seq) -> Result<task::Result<Option<Bytes>>> {
    let body = match store.finished(seq)?.sound() {
        Some(FinishedRow { payload, .. }) => Some(payload),
        None => store.live(seq)?.sound().map(|(_, payload)| payload),
    };
    let Some(body) = body.filter(|body| body.is_kept()) else { return Ok(Ok(None)) };
    let why = || format!("the payload of task {} is damaged in the journal", store.id(seq));
    Ok(store.payload(seq, &body)?.map(Some).ok_or_else(|| TaskError::Unreadable(why())))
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
    let (accepted, runs) = (store.accepted_within(filter)?, store.runs(filter, 0..i64::MAX)?);
    let (mut tasks, mut bytes) = (Vec::new(), 0);
    loop {
        // One more than fits, to learn whether there is a next page.
        let wanted = limit + 1;
        let next: Vec<(_, Seq)> = match cursor {
            Position::Unfinished(before) => {
                let (mut newest, before) = (BTreeSet::new(), before.min(accepted.end));
                for local in pools.matching(filter) {
                    let lowest = newest.first().filter(|_| newest.len() == wanted);
                    let within = lowest.map_or(accepted.start, |n| *n).min(before)..before;
                    let live = local.live.lock();
                    newest.extend(live.matching(filter, within).take(wanted).map(|(seq, _)| seq));
                    while newest.len() > wanted {
                        newest.pop_first();
                    }
                }
                newest.into_iter().rev().map(|n| (Position::Unfinished(n), n)).collect()
            }
            Position::Finished(before) => {
                let latest = store.merge(&runs, Order::Latest, 0..before, wanted)?.into_iter();
                latest.map(|(turn, seq)| (Position::Finished(turn), seq)).collect()
            }
        };
        match cursor {
            _ if !next.is_empty() => {}
            Position::Unfinished(_) => cursor = Position::Finished(i64::MAX),
            Position::Finished(_) => return Ok(Page { tasks, ..Page::default() }),
        }
        for (after, seq) in next {
            if tasks.len() == limit || bytes > READ_BYTES {
                return Ok(Page { tasks, next: Some(cursor.to_string()), is_partial: false });
            }
            cursor = after;
            let (found, _) = find(pools, store, seq, Want::default())?;
            bytes += size(found.as_ref());
            tasks.extend(found.map(|found| found.task).filter(|task| filter.matches(task)));
        }
    }
}

/// Counts the tasks that match now. One that is retried or deleted meanwhile may be left out.
pub async fn count(pools: Arc<LocalPools>, filter: Filter) -> task::Result<Count> {
    let writer = pools.context.writer.clone();
    let begin = writer.fresh().read(move |store| {
        let (mut count, accepted) = (Count::default(), store.accepted_within(&filter)?);
        for local in pools.matching(&filter) {
            count += local.live.lock().count(&filter, accepted.clone());
        }
        Ok((count, store.runs(&filter, 0..i64::MAX)?))
    });
    let (mut count, runs) = begin.await?;
    count += count_runs(&writer, runs).await?;
    Ok(count)
}

/// Commits go on between its steps.
pub async fn count_runs(writer: &Writer, runs: Vec<Run>) -> task::Result<Count> {
    let mut count = Count::default();
    for mut run in runs {
        while !run.turns.is_empty() {
            let tasks;
            (tasks, run) = writer.read(move |store| Ok((store.count_some(&mut run)?, run))).await?;
            count.add(run.ending.into(), tasks);
        }
    }
    Ok(count)
}
