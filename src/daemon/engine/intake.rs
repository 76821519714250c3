//! Takes new tasks, singly or in batches, to their pool's backend.

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::time::Instant;

use super::backends::Backends;
use super::runner::TaskRunner;
use super::tasks::Tasks;
use crate::daemon::backend::{Accepted, BatchOrder, Deadline, Detail, NewTask, Reply, Submission};
use crate::daemon::task::{Result, Task, TaskError, TaskId};

#[derive(Clone)]
pub struct Intake {
    runner: Arc<TaskRunner>,
    backends: Arc<Backends>,
    tasks: Tasks,
}

impl Intake {
    pub fn new(runner: Arc<TaskRunner>, backends: Arc<Backends>, tasks: Tasks) -> Self {
        Self { runner, backends, tasks }
    }

    pub fn max_payload(&self, pool: &str) -> Result<usize> {
        self.runner.member(pool).map(|member| member.settings.max_payload)
    }

    /// Whether a submit that names this `parent` goes past the pool's full queue.
    pub fn is_follow_up(&self, pool: &str, parent: Option<&str>) -> bool {
        let TaskRunner { pools, live, .. } = &*self.runner;
        parent.is_some_and(|name| pools.get(pool).is_some() && live.parents.follows_up(name, pool))
    }

    /// Accepts a task, and waits for its end if there is a `deadline`, which also bounds the
    /// wait for room. Dropping the future cancels no accepted task.
    pub async fn submit(
        &self,
        pool: &str,
        task: NewTask,
        deadline: Option<Instant>,
    ) -> Result<Task> {
        let waiter = deadline.map(|_| self.tasks.waiter_for(pool, &task.options)).transpose()?;
        let detail = if deadline.is_some() { Detail::TaskAndEnd } else { Detail::Task };
        let (reply, answer) = Reply::new(detail, None);
        self.accept(pool, vec![Submission { task, reply, deadline: Deadline(deadline) }]).await;
        let accepted = answer.await?;
        let wait = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        // What is seldom needed is boxed, to keep the usual submit's future small.
        match accepted {
            Accepted::Task(found) if found.end.is_none() => Ok(found.task),
            Accepted::Task(found) => {
                Ok(Box::pin(self.tasks.await_end(*found, wait.unwrap_or_default())).await)
            }
            Accepted::Id(first) => {
                drop(waiter);
                Box::pin(self.tasks.show(&first, wait)).await.map_err(|error| match error {
                    TaskError::UnknownTask(id) => TaskError::WrongState(format!(
                        "this key made task {id}, which ended and is no longer kept"
                    )),
                    error => error,
                })
            }
        }
    }

    pub fn batch(&self, pool: String, caller: Option<String>, parent: Option<String>) -> Batch {
        Batch {
            intake: self.clone(),
            pool,
            caller,
            parent,
            order: Arc::default(),
            added: Vec::new(),
        }
    }

    async fn accept(&self, pool: &str, submissions: Vec<Submission>) {
        match self.runner.member(pool) {
            Ok(member) => self.backends.of_pool(&member.settings).accept(pool, submissions).await,
            Err(error) => Submission::refuse_all(submissions, &error),
        }
    }
}

/// Tasks for one pool, in order.
pub struct Batch {
    intake: Intake,
    pool: String,
    /// What each task is marked with.
    caller: Option<String>,
    parent: Option<String>,
    order: Arc<BatchOrder>,
    added: Vec<Submission>,
}

impl Batch {
    /// Adds a task to those for the next [`Self::submit`]. The future gives its id once it is stored.
    pub fn add(&mut self, mut task: NewTask) -> BoxFuture<'static, Result<TaskId>> {
        task.options.caller.clone_from(&self.caller);
        let (reply, answer) =
            Reply::new(Detail::Id, Some((self.order.clone(), task.options.key.clone())));
        self.added.push(Submission { task, reply, deadline: Deadline(None) });
        answer.map(|answer| answer.map(Accepted::into_id)).boxed()
    }

    /// Returns once each task that was added has its place in the pool, or has been refused.
    pub async fn submit(&mut self) {
        if !self.added.is_empty() {
            // A long batch may outlast the task that began it.
            let is_follow_up = self.intake.is_follow_up(&self.pool, self.parent.as_deref());
            self.added.iter_mut().for_each(|added| added.task.is_follow_up = is_follow_up);
            self.intake.accept(&self.pool, std::mem::take(&mut self.added)).await;
        }
    }

    /// The refusal that every further task would get.
    pub fn refusal(&self) -> Option<TaskError> {
        self.order.refusal(None)
    }
}
