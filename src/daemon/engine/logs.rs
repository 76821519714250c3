//! Reads a task's log: what is stored of an attempt that is over, and the live log of one that runs.

use std::collections::BTreeMap;
use std::mem::{replace, take};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;

use super::runner::TaskRunner;
use super::tasks::Tasks;
use super::waiters::Waiter;
use crate::config::HandlerKind;
use crate::daemon::backend::{End, Found, Want};
use crate::daemon::live::{Chunk, Cursor, Stream, TAIL, Watch};
use crate::daemon::task::{Result, StateName, Task, TaskError, TaskId};

/// The pause between two looks, once a reader has caught up.
const LOOK: Duration = Duration::from_millis(50);

pub struct LogReader {
    tasks: Tasks,
    runner: Arc<TaskRunner>,
    task: Task,
    stage: Stage,
    /// What is to be given out before anything else.
    ready: Vec<Chunk>,
    watch: Watch,
    /// By log, since each machine that runs an attempt has its own.
    cursors: BTreeMap<u64, Cursor>,
    /// The attempts that were over when it was opened.
    earlier: u32,
    /// The latest attempt that it has read to the end.
    finished: u32,
    is_behind: bool,
}

enum Stage {
    /// One look is all that is wanted.
    Looking,
    Following {
        end: End,
        _waiter: Waiter,
    },
    /// The task has ended, and this is what it stored, in case the live log falls short.
    Finishing(Vec<Chunk>),
    Done,
    /// The daemon is stopping.
    Interrupted,
}

impl LogReader {
    pub(super) async fn open(
        tasks: Tasks,
        runner: Arc<TaskRunner>,
        id: &TaskId,
        follow: bool,
    ) -> Result<Self> {
        // First, so that no attempt can come and go between the task's record and its live log.
        let watch = runner.live.logs.watch(&id.0);
        let want = Want { end: follow, urgent: true, ..Want::default() };
        let found = tasks.backends.of_task(id).find(&mut [id.clone()].into(), want).await?.pop();
        let Some((_, Some(Found { task, end, .. }))) = found else {
            return Err(TaskError::UnknownTask(id.to_string()));
        };
        let mut ready = stored(&runner, &task, b"");
        let stage = match end {
            Some(end) => Stage::Following { end, _waiter: tasks.waiter()? },
            None if !task.has_ended() => Stage::Looking,
            None => {
                let (_, output, _permit) = tasks.output(id, None).await?;
                ready = stored(&runner, &task, &output);
                Stage::Done
            }
        };
        let (cursors, earlier, finished) = (BTreeMap::new(), task.attempts, task.attempts);
        let is_behind = true;
        Ok(Self { tasks, runner, task, stage, ready, watch, cursors, earlier, finished, is_behind })
    }

    /// More of the log, or `None` at its end.
    pub async fn next(&mut self) -> Option<Vec<Chunk>> {
        while self.ready.is_empty() {
            match &mut self.stage {
                Stage::Done | Stage::Interrupted => return None,
                Stage::Following { end, .. } if !self.is_behind => {
                    match timeout(LOOK, self.runner.shutdown.unless_stopped(end)).await {
                        Ok(Some(Some((task, output)))) => {
                            self.stage = Stage::Finishing(stored(&self.runner, &task, &output));
                            self.task = task;
                        }
                        Ok(_) => self.stage = Stage::Interrupted,
                        Err(_) => {}
                    }
                }
                _ => {}
            }
            let has_news = self.look().await;
            let is_whole = self.finished >= self.task.attempts;
            self.stage = match replace(&mut self.stage, Stage::Done) {
                Stage::Looking => Stage::Done,
                Stage::Finishing(_) if is_whole => Stage::Done,
                Stage::Finishing(stored) if !has_news => {
                    self.ready = stored;
                    Stage::Done
                }
                stage => stage,
            };
        }
        Some(take(&mut self.ready))
    }

    /// The task as it stood at the end of the log, unless that was cut short.
    pub fn into_task(self) -> Option<Task> {
        matches!(self.stage, Stage::Done).then_some(self.task)
    }

    /// Looks here, and then asks the other machines. Says whether any had news.
    async fn look(&mut self) -> bool {
        let (id, own) = (&self.task.id, self.watch.name());
        let mut piece = self.watch.look(self.cursors.get(&own).copied());
        let may_be_elsewhere = match self.stage {
            Stage::Looking => self.task.state.name() == StateName::Running,
            Stage::Finishing(_) => self.finished < self.task.attempts,
            _ => true,
        };
        if piece.is_none() && may_be_elsewhere && !self.watch.is_written() {
            piece = self.tasks.backends.of_task(id).log_elsewhere(id, own, &self.cursors).await;
        }
        self.is_behind = piece.as_ref().is_some_and(|piece| piece.has_more);
        let Some(piece) = piece else { return false };
        self.cursors.insert(piece.log, piece.next);
        // An attempt that cost no retry runs again under the same number.
        self.finished = piece.next.finished.max(self.earlier);
        self.ready.extend(piece.chunks.into_iter().filter(|chunk| chunk.attempt > self.earlier));
        true
    }
}

/// What is kept of a task's last attempt. Only a command prints its output.
fn stored(runner: &TaskRunner, task: &Task, output: &[u8]) -> Vec<Chunk> {
    let is_printed = runner.pools.get(&task.pool).is_some_and(|member| {
        matches!(member.settings.handler.as_ref().map(|it| &it.kind), Some(HandlerKind::Command(_)))
    });
    let output = if is_printed { output } else { b"" };
    let skipped = output.len().saturating_sub(TAIL);
    let (text, skipped) = match &task.output_end {
        Some(end) => (end.text.clone(), end.skipped),
        None => (String::from_utf8_lossy(&output[skipped..]).into(), skipped as u64),
    };
    let chunk = |stream, text, skipped| Chunk { attempt: task.attempts, stream, text, skipped };
    let chunks = [
        chunk(Stream::Stdout, text, skipped),
        chunk(Stream::Stderr, task.stderr.clone().unwrap_or_default(), 0),
    ];
    chunks.into_iter().filter(|chunk| !chunk.text.is_empty()).collect()
}
