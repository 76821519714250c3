//! Cancels and retries single tasks.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::task::coop::unconstrained;

use super::accept::open_pool;
use super::job;
use super::local_pool::LocalPool;
use super::pools::LocalPools;
use super::store::{self, Seq, Store};
use crate::daemon::task::{Options, Result, Task, Timestamp};
use crate::{Error, WhenFull};

/// A cancel is written down first, so that a crash while the task stops cannot undo it.
pub async fn cancel(pools: Arc<LocalPools>, seq: Seq) -> Result<()> {
    let writer = pools.context.writer.clone();
    let stop = move |pool: Option<String>| {
        pool.and_then(|pool| pools.holding(&pool, seq)).inspect(|local| local.cancel(seq));
    };
    writer.change(move |store| store.mark_cancelling(seq), stop).await
}

/// Reserves a place for a finished task. The second future gives the task once it is stored as
/// queued, or nothing if it could not be retried by then.
pub async fn retry(
    local: &Arc<LocalPool>,
    seq: Seq,
    task: Task,
    payload_size: usize,
    in_bulk: bool,
) -> Result<impl Future<Output = Result<Option<Task>>> + use<>> {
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
    let revive = move |store: &mut Store| {
        let Some(task) = task.clone().revive(Timestamp::now()) else { return Ok(None) };
        Ok(store.revive(seq, &task)?.then_some(task))
    };
    let (writer, local) = (&local.context.writer, local.clone());
    Ok(writer.change(revive, move |revived| {
        if let Some(task) = &revived {
            local.index(seq, &task.options);
            job::enqueue(&local, seq, reservation, charge.bytes, Duration::ZERO, None);
        }
        drop(charge);
        revived
    }))
}

/// A finished task, and the size of its payload.
pub fn retryable(store: &Store, seq: Seq) -> store::Result<Option<(Task, usize)>> {
    Ok(store.finished(seq)?.sound().map(|row| (row.task, row.payload.size())))
}
