//! Takes new tasks, singly or as a stream, to their pool's backend.

use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::{FutureExt, Stream, StreamExt, stream};
use tokio::sync::{Semaphore, mpsc};
use tokio_util::task::AbortOnDropHandle;

use super::backends::Backends;
use super::runner::TaskRunner;
use super::tasks::Tasks;
use crate::daemon::backend::{Accepted, Detail, Reply, Submission};
use crate::daemon::task::{NewTask, Result, Task, TaskError, TaskId};

/// The most lines of a batch that are on their way to the backend and not yet answered, and about
/// the most bytes of payload among them.
const WINDOW: (usize, usize) = (2048, 4 << 20);
/// The same for the lines that are handed to the backend together.
const CHUNK: (usize, usize) = (512, 1 << 20);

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

    /// Accepts a task, and waits up to `wait` for its end. Dropping the future cancels nothing.
    pub async fn submit(&self, pool: &str, task: NewTask, wait: Option<Duration>) -> Result<Task> {
        let waiter = wait.map(|_| self.tasks.waiter()).transpose()?;
        let detail = if wait.is_some() { Detail::TaskAndEnd } else { Detail::Task };
        let (reply, answer) = Reply::new(detail, None);
        self.accept(pool, vec![Submission { task, reply }]).await;
        match answer.await? {
            Accepted::Task(found) => {
                Ok(self.tasks.await_end(*found, wait.unwrap_or_default(), false).await.0)
            }
            Accepted::Id(first) => {
                drop(waiter);
                self.tasks.show(&first, wait).await.map_err(|error| match error {
                    TaskError::UnknownTask(id) => TaskError::WrongState(format!(
                        "this key made task {id}, which ended and is no longer kept"
                    )),
                    error => error,
                })
            }
        }
    }

    /// Answers each numbered line once its task is stored. After a line is refused for want of
    /// room or storage, so is every later one, so that sending them again keeps their order.
    pub fn batch<S, E>(
        &self,
        pool: &str,
        lines: S,
    ) -> impl Stream<Item = (u64, Result<TaskId, E>)> + use<S, E>
    where
        S: Stream<Item = (u64, Result<NewTask, E>)> + Send + 'static,
        E: From<TaskError> + Send + 'static,
    {
        let (intake, pool, (answers, receiver)) =
            (self.clone(), pool.to_owned(), mpsc::channel(WINDOW.0));
        // A task of its own, so that lines are taken while earlier ones wait to be stored.
        let feeder = tokio::spawn(async move {
            let (mut lines, room) = (pin!(lines.fuse()), Arc::new(Semaphore::new(WINDOW.1)));
            let refusal = Arc::new(OnceLock::new());
            while let Some(first) = lines.next().await {
                let (mut chunk, mut bytes, mut next) = (Vec::new(), 0, Some(first));
                while let Some(line) = next {
                    bytes += line.1.as_ref().map_or(0, |task| task.payload.len());
                    chunk.push(line);
                    let more = chunk.len() < CHUNK.0 && bytes < CHUNK.1;
                    next = more.then(|| lines.next().now_or_never()).flatten().flatten();
                }
                let room = room.clone().acquire_many_owned(bytes.min(WINDOW.1) as u32).await;
                let (room, mut submissions) = (Arc::new(room), Vec::with_capacity(chunk.len()));
                for (number, line) in chunk {
                    let answer = line.map(|task| {
                        let (reply, answer) = Reply::new(Detail::Id, Some(refusal.clone()));
                        submissions.push(Submission { task, reply });
                        answer
                    });
                    if answers.send((number, answer, room.clone())).await.is_err() {
                        return;
                    }
                }
                intake.accept(&pool, submissions).await;
            }
        });
        stream::unfold((receiver, AbortOnDropHandle::new(feeder)), |mut state| async move {
            let (number, answer, _room) = state.0.recv().await?;
            let id = async { Ok(answer?.await?.into_id()) }.await;
            Some(((number, id), state))
        })
    }

    async fn accept(&self, pool: &str, submissions: Vec<Submission>) {
        match self.runner.member(pool) {
            Ok(member) => self.backends.of_pool(&member.settings).accept(pool, submissions).await,
            Err(error) => Submission::refuse_all(submissions, &error),
        }
    }
}
