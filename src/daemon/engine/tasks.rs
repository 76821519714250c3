//! Shows, waits for, lists, cancels and retries accepted tasks.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::{sleep, timeout};

use super::backends::Backends;
use super::reads::{Read, Reads};
use super::runner::TaskRunner;
use super::waiters::{Waiter, Waiters};
use crate::daemon::backend::journal::Backup;
use crate::daemon::backend::{Count, End, Filter, Found, Page, Want};
use crate::daemon::budget::{Budget, Permit};
use crate::daemon::task::{Options, Result, Task, TaskError, TaskId};

/// The pause between two looks at a pool that is idle here, but may have tasks left elsewhere.
const LOOK: Duration = Duration::from_millis(20);

#[derive(Clone)]
pub struct Tasks {
    pub(super) runner: Arc<TaskRunner>,
    pub(super) backends: Arc<Backends>,
    pub(super) reads: Arc<Reads>,
    waiters: Waiters,
}

impl Tasks {
    pub fn new(
        runner: Arc<TaskRunner>,
        backends: Arc<Backends>,
        budget: &'static Budget,
        most_waiters: usize,
    ) -> Self {
        let reads = Arc::new(Reads::new(budget, runner.clone()));
        Self { runner, backends, reads, waiters: Waiters::new(most_waiters) }
    }

    /// The task, once it has ended or `wait` has passed.
    pub async fn show(&self, id: &TaskId, wait: Option<Duration>) -> Result<Task> {
        let found =
            self.find(id, Want { output: false, end: wait.is_some(), urgent: true }).await?;
        let Task { pool, options, .. } = &found.task;
        let _waiter = found.end.as_ref().map(|_| self.waiter_for(pool, options)).transpose()?;
        Ok(self.await_end(found, wait.unwrap_or_default()).await)
    }

    /// A task that has ended, its output, and a permit for that.
    pub async fn output(
        &self,
        id: &TaskId,
        wait: Option<Duration>,
    ) -> Result<(Task, Bytes, Permit)> {
        let read = |end| {
            let find = self.find(id, Want { output: true, end, urgent: true });
            self.reads.run(Read::Output, id.as_shared().is_some(), find)
        };
        let (found, mut permit) = read(wait.is_some()).await;
        let mut found = found?;
        if let Some((end, wait)) = found.end.take().zip(wait) {
            drop(permit);
            let _waiter = self.waiter_for(&found.task.pool, &found.task.options)?;
            if let Ok(Some((task, output))) = timeout(wait, self.end(end)).await
                && let Some(permit) = self.reads.try_keep(&output)
            {
                return Ok((task, output, permit));
            }
            let again;
            (again, permit) = read(false).await;
            found = again?;
        }
        let Found { task, output, .. } = found;
        if !task.has_ended() {
            let why = format!("task {id} is {}, so it has no output yet", task.state.name());
            return Err(TaskError::WrongState(why));
        }
        Ok((task, output, permit))
    }

    /// A task's payload, and a permit for that.
    pub async fn payload(&self, id: &TaskId) -> Result<(Bytes, Permit)> {
        let read = self.backends.of_task(id).payload(id);
        let (payload, permit) = self.reads.run(Read::Payload, id.as_shared().is_some(), read).await;
        if let Some(payload) = payload? {
            return Ok((payload, permit));
        }
        drop(permit);
        let why = match self.show(id, None).await?.needs_payload() {
            true => format!("the payload of task {id} is lost"),
            false => format!("task {id} succeeded, and only keep_payload = true keeps its payload"),
        };
        Err(TaskError::WrongState(why))
    }

    /// Of the journal alone. NATS has backups of its own.
    pub async fn backup(&self) -> Result<Backup> {
        self.backends.journal.backup().await
    }

    pub async fn count(&self, filter: &Filter) -> Result<Count> {
        let mut count = Count::default();
        for backend in Vec::from_iter(self.backends.all()) {
            count += backend.count(filter).await?;
        }
        Ok(count)
    }

    /// A page of tasks, and a permit for it.
    pub async fn list(
        &self,
        filter: &Filter,
        after: Option<&str>,
        limit: usize,
    ) -> Result<(Page, Permit)> {
        let page = self.page_of_known_pool(filter, after, limit);
        let (page, permit) =
            self.reads.run(Read::Page, self.backends.all().count() > 1, page).await;
        Ok((page?, permit))
    }

    async fn page_of_known_pool(
        &self,
        filter: &Filter,
        after: Option<&str>,
        limit: usize,
    ) -> Result<Page> {
        let page = self.page(filter, after, limit).await?;
        if let Some(pool) = filter.pool.as_ref().filter(|_| page.tasks.is_empty()) {
            self.check_known(pool).await?;
        }
        Ok(page)
    }

    /// A pool that the file does not name is known for as long as it has a task.
    pub(super) async fn check_known(&self, pool: &str) -> Result<()> {
        let Err(unknown) = self.runner.member(pool) else { return Ok(()) };
        let all = Filter { pool: Some(pool.into()), ..Filter::default() };
        if self.page(&all, None, 1).await?.tasks.is_empty() { Err(unknown) } else { Ok(()) }
    }

    /// A page of tasks, backend by backend.
    async fn page(&self, filter: &Filter, after: Option<&str>, limit: usize) -> Result<Page> {
        let (mut tasks, mut is_partial) = (Vec::new(), false);
        for (number, backend, after) in self.backends.resume(after)? {
            let page = backend.list(filter, after, limit - tasks.len()).await?;
            tasks.extend(page.tasks);
            is_partial |= page.is_partial;
            if let Some(next) = page.next {
                return Ok(Page { tasks, next: Some(Backends::cursor(number, next)), is_partial });
            }
        }
        Ok(Page { tasks, next: None, is_partial })
    }

    /// Cancels a task for good, and waits up to `wait` for it to stop. One that has ended stays as
    /// it is.
    pub async fn cancel(&self, id: &TaskId, wait: Option<Duration>) -> Result<Task> {
        self.backends.of_task(id).cancel(id).await?;
        self.show(id, wait).await
    }

    /// Queues a task that ended without success again, under its id and with all its retries.
    pub async fn retry(&self, id: &TaskId) -> Result<Task> {
        let task = self.show(id, None).await?;
        if !task.can_be_retried() {
            return Err(TaskError::WrongState(format!(
                "task {id} is {}; only one that ended without success is retried",
                task.state.name()
            )));
        }
        self.runner.open_member(&task.pool)?;
        let why = match task.options.unique {
            Some(_) => "is being retried already, or a newer task has its unique name",
            None => "is being retried already",
        };
        let retried = self.backends.of_task(id).retry(task).await?;
        retried.ok_or_else(|| TaskError::WrongState(format!("task {id} {why}")))
    }

    /// Waits until the pool is empty, with every outcome stored, or `wait` has passed.
    pub async fn drained(&self, pool: &str, wait: Duration) -> Result<()> {
        let (member, _waiter) = (self.runner.member(pool)?, self.waiter()?);
        let drained = async {
            loop {
                member.pool.idle().await;
                let asked = self.backends.all().map(|backend| backend.is_drained(pool));
                if !futures_util::future::join_all(Vec::from_iter(asked)).await.contains(&false) {
                    return;
                }
                sleep(LOOK).await;
            }
        };
        let _ = timeout(wait, self.runner.shutdown.unless_stopped(drained)).await;
        Ok(())
    }

    pub(super) fn waiter(&self) -> Result<Waiter> {
        self.waiters.take()
    }

    /// A place to wait for one task, which counts as its key's if its pool keeps keys apart.
    pub(super) fn waiter_for(&self, pool: &str, options: &Options) -> Result<Waiter> {
        let is_fair = || {
            self.runner.member(pool).is_ok_and(|member| member.settings.config.is_fair_to_keys())
        };
        match options.key.as_deref().filter(|_| is_fair()) {
            Some(key) => self.waiters.take_for(pool, key),
            None => self.waiter(),
        }
    }

    /// The task once it has ended, or else as it stands after `wait`.
    pub(super) async fn await_end(&self, found: Found, wait: Duration) -> Task {
        let Some(end) = found.end else { return found.task };
        if let Ok(Some((task, _))) = timeout(wait, self.end(end)).await {
            return task;
        }
        let now = self.find(&found.task.id, Want { output: false, end: false, urgent: true }).await;
        now.map_or(found.task, |now| now.task)
    }

    /// `None` if the daemon stops first.
    pub(super) async fn end(&self, end: End) -> Option<(Task, Bytes)> {
        self.runner.shutdown.unless_stopped(end).await.flatten()
    }

    async fn find(&self, id: &TaskId, want: Want) -> Result<Found> {
        let found = self.backends.of_task(id).find(&mut [id.clone()].into(), want).await?.pop();
        found.and_then(|(_, found)| found).ok_or_else(|| TaskError::UnknownTask(id.to_string()))
    }
}
