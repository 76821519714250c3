//! Shows tasks, and waits for them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::timeout;

use super::desk::Watch;
use super::{Core, Engine, unknown_task};
use crate::daemon::journal::{self, Seq, Store};
use crate::daemon::wire::{Code, Outcome, OutcomesRequest, Problem, Task, encode_bytes};

/// About the most bytes that one read takes from the journal, so that commits do not wait long.
pub const READ_BYTES: usize = 2 << 20;
/// What a task counts for in a read, beyond its texts and output.
const TASK_BYTES: usize = 1024;

/// What the journal says of a task.
pub struct Found {
    pub task: Task,
    output: Bytes,
    /// Present if it has not ended, and a watch was asked for.
    watch: Option<Watch>,
}

impl Found {
    pub fn size(&self) -> usize {
        let texts = [&self.task.error, &self.task.stderr].into_iter().flatten();
        TASK_BYTES + self.output.len() + texts.map(String::len).sum::<usize>()
    }
}

/// What to fetch beside a task.
#[derive(Clone, Copy, Default)]
pub struct Extras {
    output: bool,
    /// Whether to watch for its end, and if so whether urgently.
    watch: Option<bool>,
}

impl Core {
    pub(super) fn find(
        self: &Arc<Self>,
        store: &Store,
        seq: Seq,
        extras: Extras,
    ) -> journal::Result<Option<Found>> {
        if let Some(task) = store.finished(seq)? {
            let output = if extras.output { store.output(seq)? } else { Bytes::new() };
            return Ok(Some(Found { task, output, watch: None }));
        }
        Ok(store.live(seq)?.map(|task| {
            let desk = self.desk(&task.pool);
            let watch = extras.watch.map(|urgent| desk.watch(seq, urgent));
            Found { task: desk.observe(seq, task), output: Bytes::new(), watch }
        }))
    }
}

impl Engine {
    /// The task, once it has ended or `wait` has passed.
    pub async fn task(&self, id: &str, wait: Option<Duration>) -> Result<Task, Problem> {
        self.fetch(id, wait, false).await.map(|(task, _)| task)
    }

    pub async fn output(&self, id: &str, wait: Option<Duration>) -> Result<Bytes, Problem> {
        let (task, output) = self.fetch(id, wait, true).await?;
        if !task.state.is_final() {
            let detail = format!("task {id} is {}, so it has no output yet", task.state);
            return Err(Problem::new(Code::WrongState, detail));
        }
        Ok(output)
    }

    /// Each task's outcome in turn, as soon as it has one. It ends early if the daemon stops, or
    /// if it would have to wait when too many requests already do.
    pub fn outcomes(&self, request: OutcomesRequest) -> impl Stream<Item = Outcome> + use<> {
        if request.ids.iter().any(|id| self.shared_task(id).is_some()) {
            return self.outcomes_shared(request).left_stream();
        }
        let extras = Extras { output: request.output, watch: Some(false) };
        let state = (self.clone(), VecDeque::from(request.ids), None);
        let chunks = stream::unfold(state, move |(engine, mut ids, last)| async move {
            let found = match last {
                Some((id, Found { task, watch, .. })) => {
                    let _waiter = engine.waiter().ok()?;
                    let end = watch?.end().await?;
                    let (task, output) = (end.close(task), end.output.clone());
                    vec![(id, Some(Found { task, output, watch: None }))]
                }
                None if ids.is_empty() => return None,
                None => {
                    let found;
                    (found, ids) = engine.find_ended(ids, extras).await.ok()?;
                    found
                }
            };
            let (mut outcomes, mut last) = (Vec::with_capacity(found.len()), None);
            for (id, found) in found {
                match found {
                    Some(found) if found.watch.is_some() => last = Some((id, found)),
                    found => {
                        let bytes = found.as_ref().filter(|_| extras.output);
                        let encoded = bytes.map(|found| encode_bytes(&found.output));
                        let (output, output_base64) = encoded.unwrap_or_default();
                        let task = found.map(|found| found.task);
                        outcomes.push(Outcome { id, task, output, output_base64 });
                    }
                }
            }
            Some((stream::iter(outcomes), (engine, ids, last)))
        });
        chunks.flatten().right_stream()
    }

    /// Waits until the pool is empty, with every outcome on disk, or `wait` has passed.
    pub async fn drained(&self, pool: &str, wait: Duration) -> Result<(), Problem> {
        let (member, _waiter) = (self.member(pool)?, self.waiter()?);
        let drained = async {
            loop {
                member.pool.idle().await;
                self.ping().await;
                let share = self.0.share(pool).filter(|share| share.status().is_some());
                if let Some(share) = share
                    && share.count().await != Ok(0)
                {
                    tokio::time::sleep(Duration::from_millis(20)).await;
                } else if member.resources.desk.book().len() == 0 {
                    return;
                }
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
        };
        let _ = timeout(wait, self.0.stopped.run_until_cancelled(drained)).await;
        Ok(())
    }

    pub(super) fn waiter(&self) -> Result<OwnedSemaphorePermit, Problem> {
        let detail = "too many requests are waiting for tasks; max_connections sets the limit";
        self.0.waiters.clone().try_acquire_owned().map_err(|_| Problem::new(Code::Full, detail))
    }

    /// The task and its output once it has ended, or else as it stands after `wait`.
    pub(super) async fn await_end(
        &self,
        seq: Seq,
        task: Task,
        watch: Watch,
        wait: Duration,
    ) -> (Task, Bytes) {
        if let Ok(Some(end)) = timeout(wait, watch.end()).await {
            return (end.close(task), end.output.clone());
        }
        match self.read(seq, Extras { output: true, watch: None }).await {
            Ok(Some(found)) => (found.task, found.output),
            _ => (task, Bytes::new()),
        }
    }

    pub(super) async fn fetch(
        &self,
        id: &str,
        wait: Option<Duration>,
        output: bool,
    ) -> Result<(Task, Bytes), Problem> {
        if let Some(task) = self.shared_task(id) {
            return Box::pin(self.fetch_shared(task, wait)).await;
        }
        let seq = self.seq(id)?;
        let found = self.read(seq, Extras { output, watch: wait.map(|_| true) }).await?;
        let Found { task, output, watch } = found.ok_or_else(|| unknown_task(id))?;
        let Some((watch, wait)) = watch.zip(wait) else { return Ok((task, output)) };
        let _waiter = self.waiter()?;
        Ok(self.await_end(seq, task, watch, wait).await)
    }

    async fn read(&self, seq: Seq, extras: Extras) -> Result<Option<Found>, Problem> {
        let core = self.0.clone();
        self.0.journal.fresh().read(move |store| core.find(store, seq, extras)).await
    }

    /// Takes ids from the front, up to and including the first whose task has not ended.
    async fn find_ended(
        &self,
        mut ids: VecDeque<String>,
        extras: Extras,
    ) -> Result<(Vec<(String, Option<Found>)>, VecDeque<String>), Problem> {
        let core = self.0.clone();
        let read = move |store: &Store| {
            let (mut all, mut bytes) = (Vec::new(), 0);
            while let Some(id) = ids.pop_front() {
                let found = core.ids.parse(&id).map(|seq| core.find(store, seq, extras));
                let found = found.transpose()?.flatten();
                bytes += found.as_ref().map_or(TASK_BYTES, Found::size);
                let live = found.as_ref().is_some_and(|found| found.watch.is_some());
                all.push((id, found));
                if live || bytes > READ_BYTES {
                    break;
                }
            }
            Ok((all, ids))
        };
        self.0.journal.read(read).await
    }
}
