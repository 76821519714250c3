//! Cancels and retries tasks.

use std::sync::Arc;
use std::time::Duration;

use crate::{Reservation, WhenFull};
use tokio::sync::oneshot;

use super::desk::Desk;
use super::submit::describe;
use super::{Core, Engine};
use crate::daemon::journal::{self, Seq, Store, Write};
use crate::daemon::wire::{Code, Problem, Retried, State, Task};

/// Failed tasks read at once.
const CHUNK: usize = 256;

impl Engine {
    /// Cancels a task for good, and waits up to `wait` for it to stop. One that has ended stays as
    /// it is.
    pub async fn cancel(&self, id: &str, wait: Option<Duration>) -> Result<Task, Problem> {
        if let Some((shared, task)) = self.shared_task(id) {
            shared.cancel(task).await?;
            return self.task(id, wait).await;
        }
        let (reply, synced) = oneshot::channel();
        let (core, seq) = (self.0.clone(), self.seq(id)?);
        self.0.journal.request(Cancelling { core, seq, pool: None, reply });
        synced.await.map_err(|_| self.0.journal.refusal())?;
        self.task(id, wait).await
    }

    /// Queues a task that ended without success again, under its id and with all its retries.
    pub async fn retry(&self, id: &str) -> Result<Task, Problem> {
        let task = self.task(id, None).await?;
        let wrong = |state: &str| {
            let detail =
                format!("task {id} is {state}; only one that ended without success is retried");
            Problem::new(Code::WrongState, detail)
        };
        if !task.state.is_final() || task.state == State::Succeeded {
            return Err(wrong(task.state.as_str()));
        }
        if let Some((shared, id)) = self.shared_task(id) {
            self.accepting(id.pool).await?;
            return shared.retry(id).await?.ok_or_else(|| wrong("being retried already"));
        }
        let synced = self.revive(self.seq(id)?, &task).await?;
        if !synced.await.map_err(|_| self.0.journal.refusal())? {
            return Err(wrong("being retried already"));
        }
        let Task { id, pool, accepted_at, class, key, callback, .. } = task;
        Ok(Task { class, key, callback, ..Task::queued(id, pool, accepted_at) })
    }

    /// Retries the tasks that have failed by now, in that order, until the pool has no room.
    pub async fn retry_failed(&self, name: &str) -> Result<Retried, Problem> {
        let (pool, journal) = (self.accepting(name).await?.pool.clone(), &self.0.journal);
        let last = journal.fresh().read(|store| Ok(store.last_turn())).await?;
        let (mut after, mut retried, mut more) = (0, 0, true);
        while more {
            let name = name.to_owned();
            let read = journal.read(move |store| {
                let failed = store.earliest(Some(&name), &[State::Failed], after, CHUNK)?;
                let failed = failed.into_iter().filter(|(turn, _)| *turn <= last);
                failed.map(|(turn, seq)| Ok((turn, seq, store.finished(seq)?))).collect()
            });
            let failed: Vec<_> = read.await?;
            more = !failed.is_empty();
            let mut writes = Vec::new();
            for (turn, seq, task) in failed {
                after = turn;
                let Some(task) = task else { continue };
                // Old failures must not evict the backlog, or hold this request while they run.
                let (config, stats) = (pool.config(), pool.stats());
                let makes_room =
                    matches!(config.when_full, WhenFull::DropOldest | WhenFull::CallerRuns);
                if makes_room && stats.queued + stats.running >= config.queue + config.workers {
                    more = false;
                    break;
                }
                match self.revive(seq, &task).await {
                    Ok(synced) => writes.push(synced),
                    Err(problem) if problem.code == Code::Full => {
                        more = false;
                        break;
                    }
                    Err(problem) => return Err(problem),
                }
            }
            for synced in writes {
                retried += u64::from(synced.await.map_err(|_| journal.refusal())?);
            }
        }
        let name = name.to_owned();
        let remaining = journal.read(move |store| store.count_failed(&name, last)).await?;
        let shared = match self.0.share(pool.name()).filter(|share| share.is_in_use()) {
            Some(share) => share.retry_failed().await?,
            None => Retried::default(),
        };
        Ok(Retried { retried: retried + shared.retried, remaining: remaining + shared.remaining })
    }

    /// Reserves a place for a finished task. The receiver learns whether it was still finished.
    async fn revive(&self, seq: Seq, task: &Task) -> Result<oneshot::Receiver<bool>, Problem> {
        let member = self.accepting(&task.pool).await?;
        // A class that has left the file must not make its tasks impossible to retry.
        let class =
            task.class.as_deref().filter(|c| member.settings.config.classes.contains_key(*c));
        let reserved = describe(&member.pool, class, task.key.as_deref(), Duration::ZERO).reserve();
        let reservation = reserved.await.map_err(|error| self.refusal(&task.pool, &error))?;
        let (desk, (reply, synced)) = (member.resources.desk.clone(), oneshot::channel());
        self.0.journal.request(Reviving { desk, seq, reservation, revived: false, reply });
        Ok(synced)
    }
}

/// A cancel is written down first, so that a crash while the task stops cannot undo it.
struct Cancelling {
    core: Arc<Core>,
    seq: Seq,
    pool: Option<String>,
    reply: oneshot::Sender<()>,
}

impl Write for Cancelling {
    fn apply(&mut self, store: &mut Store) -> journal::Result<()> {
        store.mark_cancelling(self.seq).map(|pool| self.pool = pool)
    }

    fn synced(self: Box<Self>) {
        if let Some(pool) = self.pool {
            self.core.desk(&pool).cancel(self.seq);
        }
        let _ = self.reply.send(());
    }
}

struct Reviving {
    desk: Arc<Desk>,
    seq: Seq,
    reservation: Reservation,
    revived: bool,
    reply: oneshot::Sender<bool>,
}

impl Write for Reviving {
    fn apply(&mut self, store: &mut Store) -> journal::Result<()> {
        store.revive(self.seq, journal::now()).map(|revived| self.revived = revived)
    }

    fn synced(self: Box<Self>) {
        if self.revived {
            self.desk.enqueue(self.seq, self.reservation, false, None);
        }
        let _ = self.reply.send(self.revived);
    }
}
