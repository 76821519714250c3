//! Cancels and retries all of a pool's tasks that match a filter, on every backend.

use std::time::Duration;

use tokio::time::Instant;

use super::outcomes::Outcomes;
use super::tasks::Tasks;
use crate::daemon::backend::{Filter, Retried, Round, States};
use crate::daemon::task::{Result, Scope, StateName, TaskError};

/// Parts the backends' own cursors in that of a retry.
const BETWEEN: &str = "~";

/// The filter for an action that applies to tasks in `allowed`, which are `what`.
fn narrowed(pool: &str, filter: Filter, allowed: States, what: &str) -> Result<Filter> {
    match filter.states.iter().find(|state| !allowed.has(*state)) {
        Some(state) => Err(TaskError::Invalid(format!("state is {state}, but only {what}"))),
        None => Ok(Filter { pool: Some(pool.into()), ..filter }),
    }
}

impl Tasks {
    /// Returns how many have ended as cancelled after `wait` at the latest, and how many are still
    /// being stopped.
    pub async fn cancel_all(
        &self,
        pool: &str,
        filter: Filter,
        wait: Duration,
    ) -> Result<(u64, u64)> {
        let what = "scheduled, queued and running tasks are cancelled";
        let filter = narrowed(pool, filter, States::UNFINISHED, what)?;
        self.check_known(pool).await?;
        let (mut cancelled, mut ids, deadline) = (0, Vec::new(), Instant::now() + wait);
        for backend in Vec::from_iter(self.backends.all()) {
            let done = backend.cancel_all(pool, &filter).await?;
            cancelled += done.ended;
            ids.extend(done.stopping);
        }
        // The cancel stands, so a task whose end cannot be learnt counts as stopping.
        let mut stopping = ids.len() as u64;
        let mut outcomes =
            Outcomes::new(self.clone(), ids.into(), Scope::default(), false, Some(deadline));
        while let Ok(Some((some, _permit))) = outcomes.next().await {
            for (_, found) in some {
                let state = found.map(|(task, _)| task.state.name());
                stopping -= u64::from(state.is_none_or(StateName::is_final));
                cancelled += u64::from(state == Some(StateName::Cancelled));
            }
        }
        Ok((cancelled, stopping))
    }

    pub async fn retry_all(&self, pool: &str, filter: Filter, round: Round<'_>) -> Result<Retried> {
        let what = "failed, cancelled, dropped and expired tasks are retried";
        let filter = narrowed(pool, filter, States::UNSUCCESSFUL, what)?;
        self.runner.open_member(pool)?;
        let backends = Vec::from_iter(self.backends.all());
        let cursors = round.after.map(|all| Vec::from_iter(all.split(BETWEEN)));
        if cursors.as_ref().is_some_and(|cursors| cursors.len() != backends.len()) {
            return Err(TaskError::BadCursor);
        }
        let (mut total, mut next) = (Retried::default(), Vec::new());
        for (number, backend) in backends.into_iter().enumerate() {
            let after = cursors.as_ref().map(|cursors| cursors[number]);
            let most_ids = round.most_ids.map(|most| most - total.ids.len());
            let done = backend.retry_all(pool, &filter, Round { after, most_ids, ..round }).await?;
            total.retried += done.retried;
            total.skipped += done.skipped;
            total.remaining += done.remaining;
            total.ids.extend(done.ids);
            next.push(done.next);
        }
        Ok(Retried { next: next.join(BETWEEN), ..total })
    }
}
