//! The engine's verbs for tasks that are in NATS, and the desk as their host.

use std::sync::Arc;
use std::time::Duration;

use crate::config::Settings;
use crate::{Attempt, Error, Pool};
use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::callbacks::check_undelivered;
use super::desk::Desk;
use super::{Core, Engine, NewTask, Resources, lock, retention, unknown_task};
use crate::daemon::handler::{Breaker, Callback, Handler};
use crate::daemon::journal::{self, Row};
use crate::daemon::shared::{Accepted, Host, Id, Record, Share, Shared};
use crate::daemon::wire::{BatchResult, Code, Outcome, OutcomesRequest, Problem, Task};

/// The most lines of a batch that are on their way to NATS at once.
const CHUNK: usize = 512;
/// The most outcomes that are read ahead.
const READ_AHEAD: usize = 32;

impl Host for Desk {
    fn pool(&self) -> Option<Pool> {
        Desk::pool(self)
    }

    fn handler<'a>(&self, attempt: &'a Attempt) -> &'a Handler {
        &attempt.resources::<Resources>().expect("every generation has resources").handler
    }

    fn breaker(&self) -> &Breaker {
        &self.breaker
    }

    fn quarantine(&self) -> &Semaphore {
        &self.core.quarantine
    }

    fn callback(&self, name: &str) -> Option<(Pool, Arc<Callback>)> {
        lock(&self.outboxes).get(name)?.aimed()
    }
}

impl Core {
    pub(super) fn apply_shared(self: &Arc<Self>, settings: &Settings) {
        if let Some(shared) = &self.shared {
            shared.apply(&settings.pools, retention(settings), |name| self.desk(name));
        }
    }

    /// This machine's part in a pool, if NATS is configured.
    pub(super) fn share(&self, pool: &str) -> Option<Arc<Share>> {
        self.shared.as_ref()?.share(pool)
    }
}

impl Engine {
    /// The same, if that is where the pool's new tasks go.
    pub(super) fn shared_pool(&self, pool: &str) -> Option<Arc<Share>> {
        self.0.share(pool).filter(|_| self.member(pool).is_ok_and(|member| member.settings.shared))
    }

    pub(super) fn shared_task<'a>(&self, id: &'a str) -> Option<(&Shared, Id<'a>)> {
        Some((self.0.shared.as_ref()?, Id::parse(id)?))
    }

    fn record(&self, share: &Share, pool: &str, new: NewTask) -> Result<Record, Problem> {
        let member = self.member(pool)?;
        if member.pool.is_closed() {
            return Err(self.refusal(pool, &Error::Closed));
        }
        new.check(&member)?;
        let classes = &member.settings.config.classes;
        let unknown =
            |class: &&str| *class != crate::DEFAULT_CLASS && !classes.contains_key(*class);
        if let Some(class) = new.class.as_deref().filter(unknown) {
            return Err(self.refusal(pool, &Error::UnknownClass(class.into())));
        }
        if let Some(name) = &new.callback {
            check_undelivered(name, share.undelivered() as usize)?;
        }
        let (idempotency, accepted) = (new.idempotency(pool), journal::now());
        let NewTask { payload, class, key, callback, content_type, traceparent, delay, .. } = new;
        let row = Row {
            accepted,
            class,
            key,
            callback,
            content_type,
            traceparent,
            payload,
            ..Row::default()
        };
        Ok(Record::new(pool, row, delay.unwrap_or_default(), idempotency))
    }

    pub(super) async fn submit_shared(
        &self,
        share: &Share,
        pool: &str,
        new: NewTask,
        wait: Option<Duration>,
    ) -> Result<Task, Problem> {
        let record = self.record(share, pool, new)?;
        let waiter = wait.map(|_| self.waiter()).transpose()?;
        match share.accept(vec![Ok(record)]).await.pop().expect("one answer for each")? {
            Accepted::New(record) => Ok(self.follow(*record, wait).await.0),
            Accepted::Repeat(id) => {
                drop(waiter);
                self.repeat_of(&id, wait).await
            }
        }
    }

    pub(super) fn batch_shared<S>(
        &self,
        share: Arc<Share>,
        pool: &str,
        lines: S,
    ) -> impl Stream<Item = BatchResult> + use<S>
    where
        S: Stream<Item = (u64, Result<NewTask, Problem>)> + Send + 'static,
    {
        let state =
            (self.clone(), share, pool.to_owned(), Box::pin(lines.ready_chunks(CHUNK)), None);
        let chunks =
            stream::unfold(state, |(engine, share, pool, mut chunks, mut refusal)| async move {
                let (numbers, lines): (Vec<_>, Vec<_>) = chunks.next().await?.into_iter().unzip();
                let transient = |problem: &&Problem| problem.code.is_transient();
                let records = lines.into_iter().map(|line| {
                    let record = refusal
                        .clone()
                        .map_or(line, Err)
                        .and_then(|new| engine.record(&share, &pool, new));
                    refusal = record.as_ref().err().filter(transient).cloned();
                    record
                });
                let answers = share.accept(records.collect()).await;
                refusal = answers
                    .iter()
                    .find_map(|answer| answer.as_ref().err().filter(transient))
                    .cloned();
                let answer = |(line, answer): (u64, Result<Accepted, _>)| {
                    BatchResult::new(line, answer.map(Accepted::id))
                };
                let results = stream::iter(numbers.into_iter().zip(answers).map(answer));
                Some((results, (engine, share, pool, chunks, refusal)))
            });
        chunks.flatten()
    }

    /// The task and its output once it has ended, or else as it stands after `wait`.
    async fn follow(&self, mut record: Record, wait: Option<Duration>) -> (Task, Bytes) {
        record.payload = Bytes::new();
        if let Some((shared, wait)) = self.0.shared.as_ref().zip(wait) {
            let _ =
                timeout(wait, self.0.stopped.run_until_cancelled(shared.follow(&mut record))).await;
        }
        (record.shown(), record.output)
    }

    pub(super) async fn fetch_shared(
        &self,
        (shared, id): (&Shared, Id<'_>),
        wait: Option<Duration>,
    ) -> Result<(Task, Bytes), Problem> {
        let record = shared.find(id).await?.ok_or_else(|| unknown_task(id.text))?;
        let wait = wait.filter(|_| !record.task.state.is_final());
        let _waiter = wait.map(|_| self.waiter()).transpose()?;
        Ok(self.follow(record, wait).await)
    }

    /// As [`outcomes`](Self::outcomes), for ids of either kind. It also ends early if NATS is away.
    pub(super) fn outcomes_shared(
        &self,
        request: OutcomesRequest,
    ) -> impl Stream<Item = Outcome> + use<> {
        let (reader, engine, output) = (self.clone(), self.clone(), request.output);
        let read = stream::iter(request.ids).map(move |id| {
            let engine = reader.clone();
            async move { (engine.fetch(&id, None, output).await, id) }
        });
        let ended = read.buffered(READ_AHEAD).then(move |(mut found, id)| {
            let engine = engine.clone();
            async move {
                if found.as_ref().is_ok_and(|(task, _)| !task.state.is_final()) {
                    found = engine.fetch(&id, Some(Duration::MAX), output).await;
                }
                match found {
                    Ok((task, _)) if !task.state.is_final() => None,
                    Ok((task, bytes)) if output => Some(Outcome::of(task, &bytes)),
                    Err(problem) if problem.code != Code::UnknownTask => None,
                    found => {
                        let task = found.ok().map(|(task, _)| task);
                        Some(Outcome { id, task, output: None, output_base64: None })
                    }
                }
            }
        });
        ended.scan((), |(), outcome| std::future::ready(outcome))
    }
}
