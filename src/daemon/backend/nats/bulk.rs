//! Cancels and retries all the shared tasks that match a filter, one by one.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, TryStreamExt, stream};

use super::admit::Admission;
use super::backlog::Backlog;
use super::list;
use super::notes::{Note, is_retained};
use super::pool::NatsPool;
use super::streams::Stream;
use crate::daemon::backend::filter::Filter;
use crate::daemon::backend::interface::{Cancelled, Retried, Round};
use crate::daemon::task::{Result, StateName, TaskError, TaskId, Timestamp};

/// Cancels that are under way at once.
const AT_ONCE: usize = 32;
/// While there is room, a retry goes on for this many tasks and this long, even past its deadline.
/// Otherwise `wait=0s`, which on the journal takes what fits, would take one task.
const LEAST: (u64, Duration) = (32, Duration::from_secs(1));

/// A task can change its state or come back during a walk, so it walks until it finds no more.
pub async fn cancel(shared: &NatsPool, mut filter: Filter) -> Result<Cancelled> {
    let backlog = &shared.backlog;
    // Other machines go on meanwhile, and so must this one's gate and its tasks that are not chosen.
    let takes_all_queued = filter.terms().next().is_none()
        && filter.states.has(StateName::Queued)
        && !filter.has_times();
    let stops_starts = takes_all_queued && backlog.wanted.load().pool.gate.is_none();
    let pool = backlog.runner.pool(backlog.name()).filter(|_| stops_starts);
    let limiter = pool.map(|pool| pool.limiter("cancel"));
    limiter.iter().for_each(|limiter| limiter.cap(Some(0)));
    let (mut done, mut seen, began) = (Cancelled::default(), HashSet::new(), Timestamp::now());
    loop {
        let (before, mut running, mut next) = (seen.len(), Vec::new(), Some(list::START));
        while let Some(position) = next {
            let (mut tasks, mut waiting) = (Vec::new(), Vec::new());
            next = list::list(backlog, &filter, position, 1000, &mut tasks).await?;
            for task in tasks.into_iter().filter(|task| seen.insert(task.id.0.clone())) {
                let is_running = task.state.name() == StateName::Running;
                if is_running { &mut running } else { &mut waiting }.push(task.id);
            }
            cancel_each(shared, waiting, &mut done).await?;
        }
        // These go last, or waiting tasks would start on their workers.
        cancel_each(shared, running, &mut done).await?;
        if seen.len() == before {
            return Ok(done);
        }
        // Tasks that keep arriving must not keep it going.
        filter.until = filter.until.into_iter().chain([began]).min();
    }
}

async fn cancel_each(pool: &NatsPool, ids: Vec<TaskId>, done: &mut Cancelled) -> Result<()> {
    let backlog = &pool.backlog;
    let cancel = |id| async { Result::<_>::Ok((backlog.notes.cancel(&id).await?, id)) };
    let mut results = stream::iter(ids).map(cancel).buffer_unordered(AT_ONCE);
    while let Some((ended, id)) = results.try_next().await? {
        match ended.inspect(|task| backlog.runner.ended(task)) {
            Some(task) => {
                pool.lines.wake_after(&task.options);
                done.ended += 1;
            }
            None => done.stopping.push(id),
        }
    }
    Ok(())
}

/// A cursor is `FIRST-LAST-REMAINING`: the notes that are left, and the tasks that were counted
/// among them, since to count them again would take another walk.
pub async fn retry(
    backlog: &Backlog,
    admission: &Admission,
    filter: &Filter,
    round: Round<'_>,
) -> Result<Retried> {
    let parse = |text: &str| {
        let numbers =
            text.split('-').map(|number| number.parse().ok()).collect::<Option<Vec<u64>>>();
        <[u64; 3]>::try_from(numbers?).ok().filter(|[first, ..]| *first > 0)
    };
    let cursor = round.after.map(|text| parse(text).ok_or(TaskError::BadCursor)).transpose()?;
    let (mut first, last) = match cursor {
        Some([first, last, _]) => (first, last),
        None => (1, backlog.streams().count(Stream::Notes, &[]).await?.last),
    };
    let (mut done, began) = (Retried::default(), Instant::now());
    while let Some((at, note)) = next_outcome(backlog, filter, first, last).await? {
        let is_late =
            round.deadline.has_passed() && done.retried >= LEAST.0 && began.elapsed() > LEAST.1;
        let retried = match is_late || round.most_ids == Some(done.ids.len()) {
            true => Err(TaskError::Full(String::new())),
            false => admission.retry(note, Some(round.deadline)).await,
        };
        match (retried, cursor) {
            (Ok(task), _) => done.note(&round, task),
            (Err(TaskError::Full(_) | TaskError::KeyFull(_)), Some([.., counted])) => {
                done.remaining = counted.saturating_sub(done.retried + done.skipped).max(1);
                break;
            }
            (Err(TaskError::Full(_) | TaskError::KeyFull(_)), None) => {
                let mut from = at;
                while let Some((at, _)) = next_outcome(backlog, filter, from, last).await? {
                    (done.remaining, from) = (done.remaining + 1, at + 1);
                }
                break;
            }
            (Err(error), _) => return Err(error),
        }
        first = at + 1;
    }
    if done.remaining == 0 {
        first = last.saturating_add(1);
    }
    Ok(Retried { next: format!("{first}-{last}-{}", done.remaining), ..done })
}

/// The first outcome that matches among these notes, and the number of the note that led to it.
async fn next_outcome(
    backlog: &Backlog,
    filter: &Filter,
    mut first: u64,
    last: u64,
) -> Result<Option<(u64, Note)>> {
    let (streams, retain) = (backlog.streams(), backlog.wanted.load().service.retain);
    while first <= last
        && let Some(entry) = streams.next(Stream::Notes, list::subjects(filter), first).await?
        && entry.sequence <= last
    {
        first = entry.sequence + 1;
        let note = list::outcome(&backlog.notes, &entry, filter).await?;
        if let Some(note) = note.filter(|note| is_retained(&note.record.task, retain)) {
            return Ok(Some((entry.sequence, note)));
        }
        // An entry in the list of failures whose task has moved on would slow every later walk.
        let any = Filter { states: filter.states, ..Filter::default() };
        if list::subjects(filter) != ">"
            && list::outcome(&backlog.notes, &entry, &any).await?.is_none()
        {
            streams.delete(Stream::Notes, entry.sequence).await?;
        }
    }
    Ok(None)
}
