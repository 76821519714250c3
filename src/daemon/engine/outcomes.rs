//! Gives many tasks' outcomes in order, a bounded run at a time.

use std::collections::VecDeque;

use bytes::Bytes;
use tokio::time::Instant;

use super::reads::Read;
use super::tasks::Tasks;
use crate::daemon::backend::{Deadline, End, Found, Want};
use crate::daemon::budget::Permit;
use crate::daemon::task::{Result, Scope, Task, TaskError, TaskId};

/// An id, with its task and output unless it is unknown.
pub type Outcome = (TaskId, Option<(Task, Bytes)>);

pub struct Outcomes {
    tasks: Tasks,
    ids: VecDeque<TaskId>,
    /// A task outside it is unknown.
    scope: Scope,
    want: Want,
    /// From then on, a task that has not ended is given as it stands.
    deadline: Option<Instant>,
    /// The task that comes before those ids, which had not ended when it was read.
    awaited: Option<(TaskId, End)>,
}

impl Outcomes {
    pub fn new(
        tasks: Tasks,
        ids: VecDeque<TaskId>,
        scope: Scope,
        output: bool,
        deadline: Option<Instant>,
    ) -> Self {
        let end = deadline.is_none_or(|deadline| Instant::now() < deadline);
        let want = Want { output, end, urgent: false };
        Self { tasks, ids, scope, want, deadline, awaited: None }
    }

    /// Waits for the next outcomes. The permit is for their memory. It fails if the daemon stops,
    /// a backend is away, or it would have to wait when too many requests already do.
    pub async fn next(&mut self) -> Result<Option<(Vec<Outcome>, Permit)>> {
        loop {
            if let Some((id, end)) = self.awaited.take() {
                let _waiter = self.tasks.waiter()?;
                let Some(ended) = Deadline(self.deadline).bound(self.tasks.end(end)).await else {
                    self.want.end = false;
                    self.ids.push_front(id);
                    continue;
                };
                let (task, mut output) = ended.ok_or(TaskError::Stopping)?;
                if !self.want.output {
                    output = Bytes::new();
                }
                match self.tasks.reads.try_keep(&output) {
                    Some(permit) => return Ok(Some((vec![(id, Some((task, output)))], permit))),
                    None => self.ids.push_front(id),
                }
            }
            let Some(first) = self.ids.front() else { return Ok(None) };
            let (is_shared, reads) = (first.as_shared().is_some(), self.tasks.reads.clone());
            let (ended, permit) = reads.run(Read::Outcomes, is_shared, self.read()).await;
            if ended.as_ref().is_ok_and(Vec::is_empty) {
                continue;
            }
            return Ok(Some((ended?, permit)));
        }
    }

    /// Reads from the front of the ids, up to the first task that has not ended.
    async fn read(&mut self) -> Result<Vec<Outcome>> {
        // A backend is given only ids of its own.
        let backends = &self.tasks.backends;
        let backend = backends.of_task(&self.ids[0]);
        let own = self.ids.iter().take_while(|id| std::ptr::addr_eq(backends.of_task(id), backend));
        let mut others = self.ids.split_off(own.count());
        let mut found = backend.find(&mut self.ids, self.want).await?.into_iter();
        self.ids.append(&mut others);
        let mut ended = Vec::with_capacity(found.len());
        for (id, found) in &mut found {
            match found.filter(|found| self.scope.has(&found.task)) {
                Some(Found { end: Some(end), .. }) => {
                    self.awaited = Some((id, end));
                    break;
                }
                found => ended.push((id, found.map(|found| (found.task, found.output)))),
            }
        }
        // What was read beyond that task must not stay in memory while it is waited for.
        found.rev().for_each(|(id, _)| self.ids.push_front(id));
        Ok(ended)
    }
}
