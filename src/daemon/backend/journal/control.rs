//! Cancels and retries single tasks.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::task::coop::unconstrained;

use super::accept::open_pool;
use super::job;
use super::local_pool::LocalPool;
use super::names::Waiting;
use super::pools::LocalPools;
use super::store::{self, FinishedRow, Seq, Store};
use super::unique::Joined;
use crate::daemon::task::{Options, Result, Task, Term, Timestamp};
use crate::{Error, WhenFull};

/// A cancel is written down first, so that a crash while the task stops cannot undo it.
pub async fn cancel(pools: Arc<LocalPools>, seq: Seq) -> Result<()> {
    let writer = pools.context.writer.clone();
    let stop = move |pool: Option<String>| {
        pool.and_then(|pool| pools.holding(&pool, seq)).inspect(|local| local.cancel(seq));
    };
    writer.change(move |store| store.mark_cancelling(seq), stop).await
}

/// A finished task, as a retry needs it.
pub struct Retryable {
    pub task: Task,
    payload_size: usize,
    is_superseded: bool,
}

/// Reserves a place for a finished task. The second future gives the task once it is stored as
/// queued, or nothing if it could not be retried by then. There is none if a newer task has its
/// `unique` name, since the older payload must not run after the newer.
pub async fn retry(
    local: &Arc<LocalPool>,
    seq: Seq,
    Retryable { task, payload_size, is_superseded }: Retryable,
    in_bulk: bool,
) -> Result<Option<impl Future<Output = Result<Option<Task>>> + use<>>> {
    let name = task.options.unique_name().map(Term::stored);
    let last_of_name = || Some(local.live.lock().names.last(name.as_ref()?)?.0);
    if is_superseded || last_of_name() >= Some(seq) {
        return Ok(None);
    }
    let pool = open_pool(local).await?;
    // A class that has left the file must not make its tasks impossible to retry.
    let class =
        task.options.class.clone().filter(|class| pool.config().classes.contains_key(class));
    let options = Options { class, ..task.options.clone() };
    let texts = local.name.len() + task.options.size();
    let charge = local.charge(&options, store::backlog_bytes(texts, payload_size))?;
    let described = job::describe(&pool, &options, Duration::ZERO);
    let reserved = match pool.config().when_full {
        // Old failures must not evict the backlog. They take only the room that there is now.
        WhenFull::DropOldest | WhenFull::CallerRuns if in_bulk => {
            let at_once = unconstrained(described.wait_for_room().reserve()).now_or_never();
            at_once.unwrap_or(Err(Error::Full))
        }
        // Nobody waits for a retry to end, so nothing would bound those outside the limit.
        WhenFull::CallerRuns => described.wait_for_room().reserve().await,
        _ => described.reserve().await,
    };
    let reservation = reserved.map_err(|why| local.refuse(&options, &why))?;
    let _deciding = name.as_ref().map(|_| local.deciding.lock());
    let reservation = match last_of_name() {
        Some(last) if last >= seq => return Ok(None),
        before => Some(reservation).filter(|_| before.is_none()),
    };
    let joined = name.as_ref().map(|name| Joined::new(local, name, seq));
    let revive = move |store: &mut Store| {
        let Some(task) = task.clone().revive(Timestamp::now()) else { return Ok(None) };
        Ok(store.revive(seq, &task)?.then_some(task))
    };
    let (writer, local) = (&local.context.writer, local.clone());
    Ok(Some(writer.change(revive, move |revived| {
        if let Some(task) = &revived {
            joined.into_iter().for_each(Joined::keep);
            local.index(seq, &task.options);
            match reservation {
                Some(place) => job::enqueue(&local, seq, place, charge.bytes, Duration::ZERO, None),
                None => job::enqueue_behind(&local, Waiting::of(seq, task), charge.bytes),
            }
        }
        drop(charge);
        revived
    })))
}

pub fn retryable(store: &Store, seq: Seq) -> store::Result<Option<Retryable>> {
    let Some(FinishedRow { task, payload, .. }) = store.finished(seq)?.sound() else {
        return Ok(None);
    };
    let is_superseded = store.is_superseded(seq, &task)?;
    Ok(Some(Retryable { task, payload_size: payload.size(), is_superseded }))
}
