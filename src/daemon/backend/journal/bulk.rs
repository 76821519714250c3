//! Cancels and retries all the tasks that match a filter.

use std::sync::Arc;

use futures_util::future::try_join_all;
use tokio::task::spawn_blocking;

use super::live_tasks::Place;
use super::local_pool::LocalPool;
use super::store::{self, Order, Seq, Store};
use super::writer::unwritable;
use super::{control, query};
use crate::daemon::backend::filter::Filter;
use crate::daemon::backend::interface::{Cancelled, Retried, Round};
use crate::daemon::task::{Result, TaskError, TaskId};
use crate::{Error, Pool, State, Ticket};

/// Tasks to retry that are read at once.
const CHUNK: usize = 256;

/// The tasks that a cancel has chosen.
#[derive(Default)]
struct Chosen {
    in_pool: Vec<(Seq, Ticket)>,
    /// Those that no pool had, and that have ended.
    ended: u64,
    /// Those that could not be ended at once.
    stopping: Vec<Seq>,
}

/// Returns once every task is stored as cancelled, or as one that must not run again.
pub async fn cancel(local: Arc<LocalPool>, filter: Filter) -> Result<Cancelled> {
    let (writer, prefix) = (&local.context.writer, &local.context.prefix);
    if let Some(why) = writer.pause().and(writer.error()) {
        return Err(unwritable(why));
    }
    // No task may start between being chosen and being cancelled.
    let limiter = local.pool().map(|pool| pool.limiter("cancel"));
    limiter.iter().for_each(|limiter| limiter.cap(Some(0)));
    let own = local.clone();
    let chosen = writer.fresh().read(move |store| Ok((choose(&own, store, &filter)?, own.pool())));
    let (chosen, pool) = chosen.await?;
    let chosen = spawn_blocking(move || cancel_in_pool(pool, chosen)).await;
    let Chosen { ended, stopping, .. } = chosen.map_err(|_| TaskError::Stopping)?;
    drop(limiter);
    let ids = stopping.iter().map(|seq| TaskId::local(prefix, *seq)).collect();
    let mark = move |store: &mut Store| {
        stopping.iter().try_for_each(|seq| store.mark_cancelling(*seq).map(drop)).map(Some)
    };
    writer.change(mark, drop).await?;
    writer.catch_up().await?;
    Ok(Cancelled { ended, stopping: ids })
}

fn choose(local: &Arc<LocalPool>, store: &Store, filter: &Filter) -> store::Result<Chosen> {
    let accepted = store.accepted_within(filter)?;
    let mut tasks = Vec::from_iter(local.live.lock().matching(filter, accepted).map(|task| task.0));
    if filter.has_times() {
        // A clock that was set back leaves tasks of other times within the range.
        let row = |seq| store.live(seq).ok()?.sound();
        tasks.retain(|seq| row(*seq).is_none_or(|(task, _)| filter.has_time_of(&task)));
    }
    let (mut chosen, mut outside) = (Chosen::default(), Vec::new());
    let mut live = local.live.lock();
    // In rising order, the rows are deleted in runs.
    for seq in tasks.into_iter().rev() {
        match live.place(seq) {
            Some(Place::Pool(ticket)) => {
                live.set_place(seq, Place::Cancelling);
                chosen.in_pool.push((seq, ticket));
            }
            Some(Place::Parked | Place::Behind) => outside.push(seq),
            Some(Place::Cancelling) => chosen.stopping.push(seq),
            Some(Place::Ending) | None => {}
        }
    }
    drop(live);
    chosen.ended = outside.len() as u64;
    outside.into_iter().for_each(|seq| local.clone().abandon(seq, Error::Cancelled));
    Ok(chosen)
}

fn cancel_in_pool(pool: Option<Pool>, mut chosen: Chosen) -> Chosen {
    for (seq, ticket) in std::mem::take(&mut chosen.in_pool) {
        let ended = |pool: &Pool| {
            let has_worker = pool.state(ticket) == Some(State::Running);
            pool.cancel(ticket) && !has_worker
        };
        if pool.as_ref().is_some_and(ended) { chosen.ended += 1 } else { chosen.stopping.push(seq) }
    }
    chosen
}

/// A cursor is `FIRST-END`: the range of turns that is left.
pub async fn retry(local: &Arc<LocalPool>, filter: &Filter, round: Round<'_>) -> Result<Retried> {
    let writer = &local.context.writer;
    let parse = |text: &str| {
        let (first, end) = text.split_once('-')?;
        Some(first.parse().ok()?..end.parse().ok()?)
    };
    let mut turns = match round.after {
        Some(cursor) => parse(cursor).ok_or(TaskError::BadCursor)?,
        None => 0..writer.fresh().read(|store| Ok(store.last_turn() + 1)).await?,
    };
    let (mut done, mut more) = (Retried::default(), true);
    while more {
        let limit = round.most_ids.map_or(CHUNK, |most| CHUNK.min(most - done.ids.len()));
        let (filter, left) = (filter.clone(), turns.clone());
        let next = writer.read(move |store| {
            let runs = store.runs(&filter, left.clone())?;
            let read = |(turn, seq)| {
                let found = control::retryable(store, seq)?;
                Ok((turn, seq, found.filter(|found| filter.matches(&found.task))))
            };
            store.merge(&runs, Order::Earliest, left, limit)?.into_iter().map(read).collect()
        });
        let next: Vec<(i64, Seq, Option<_>)> = next.await?;
        more = !next.is_empty();
        let mut writes = Vec::new();
        for (turn, seq, found) in next {
            if let Some(found) = found {
                match round.deadline.bound(control::retry(local, seq, found, true)).await {
                    Some(Ok(Some(synced))) => writes.push(synced),
                    Some(Ok(None)) => done.skipped += 1,
                    Some(Err(TaskError::Full(_) | TaskError::KeyFull(_))) | None => {
                        more = false;
                        break;
                    }
                    Some(Err(error)) => return Err(error),
                }
            }
            turns.start = turn + 1;
        }
        try_join_all(writes).await?.into_iter().for_each(|task| done.note(&round, task));
        more &= !round.deadline.has_passed();
    }
    let (filter, next) = (filter.clone(), format!("{}-{}", turns.start, turns.end));
    let runs = writer.read(move |store| store.runs(&filter, turns)).await?;
    Ok(Retried { remaining: query::count_runs(writer, runs).await?.total(), next, ..done })
}
