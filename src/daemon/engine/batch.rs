//! Accepts a stream of tasks in order, with many on their way to the disk at once.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::{Arc, OnceLock};

use futures_util::{FutureExt, Stream, StreamExt, stream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};
use tokio_util::task::AbortOnDropHandle;

use super::submit::repeated;
use super::{Engine, NewTask};
use crate::daemon::journal::{Idempotency, Known, Seq, Store};
use crate::daemon::wire::{BatchResult, Problem};

/// The most lines that are admitted and not yet answered.
const WINDOW: usize = 2048;
/// The most bytes of payload among them, and about the most in a chunk.
const WINDOW_BYTES: usize = 4 << 20;
/// The most lines whose idempotency keys are looked up together.
const CHUNK: usize = 256;

type Numbered = (u64, Result<NewTask, Problem>);

enum Line {
    Answered(Result<Seq, Problem>),
    Writing {
        seq: Seq,
        synced: oneshot::Receiver<Option<Known>>,
        _room: OwnedSemaphorePermit,
    },
    /// Its key is that of an earlier line, which may still be on its way to the disk.
    Repeat(Idempotency),
}

impl Engine {
    /// Answers each numbered line once its task is on disk. After a line is refused for want of
    /// room or storage, so is every later one, so that sending them again keeps their order.
    pub fn batch<S>(&self, pool: &str, lines: S) -> impl Stream<Item = BatchResult> + use<S>
    where
        S: Stream<Item = Numbered> + Send + 'static,
    {
        if let Some(share) = self.shared_pool(pool) {
            return self.batch_shared(share, pool, lines).left_stream();
        }
        let (sender, receiver) = mpsc::channel(WINDOW);
        let refusal = Arc::new(OnceLock::new());
        // A task of its own, so that admission goes on while earlier lines wait for their sync.
        let feeder =
            tokio::spawn(self.clone().feed(pool.to_owned(), lines, sender, refusal.clone()));
        let state = (self.clone(), receiver, refusal, AbortOnDropHandle::new(feeder));
        stream::unfold(state, |(engine, mut receiver, refusal, feeder)| async move {
            let (number, line) = receiver.recv().await?;
            let seq = engine.settle(line).await.inspect_err(|problem| stick(&refusal, problem));
            let id = seq.map(|seq| engine.0.ids.of(seq));
            Some((BatchResult::new(number, id), (engine, receiver, refusal, feeder)))
        })
        .right_stream()
    }

    async fn settle(&self, line: Line) -> Result<Seq, Problem> {
        let journal = &self.0.journal;
        match line {
            Line::Answered(answer) => answer,
            Line::Writing { seq, synced, _room } => {
                synced.await.map_err(|_| journal.refusal())?.map_or(Ok(seq), repeated)
            }
            Line::Repeat(key) => {
                let known = journal.read(move |store| store.known(&key)).await?;
                repeated(known.ok_or_else(|| journal.refusal())?)
            }
        }
    }

    async fn feed(
        self,
        pool: String,
        lines: impl Stream<Item = Numbered>,
        answers: mpsc::Sender<(u64, Line)>,
        refusal: Arc<OnceLock<Problem>>,
    ) {
        let mut lines = pin!(lines.fuse());
        let room = Arc::new(Semaphore::new(WINDOW_BYTES));
        while let Some(first) = lines.next().await {
            let (mut chunk, mut bytes, mut next) = (Vec::new(), 0, Some(first));
            while let Some((number, new)) = next {
                bytes += new.as_ref().map_or(0, |new| new.payload.len());
                let key = new.as_ref().ok().and_then(|new| new.idempotency(&pool));
                chunk.push((number, new, key));
                let more = chunk.len() < CHUNK && bytes < WINDOW_BYTES;
                next = more.then(|| lines.next().now_or_never()).flatten().flatten();
            }
            let mut keys = HashMap::new();
            for (number, _, key) in &chunk {
                keys.extend(key.map(|key| (*number, key)));
            }
            let known = self.look_up(keys).await.inspect_err(|problem| stick(&refusal, problem));
            let (known, mut admitted) = (known.unwrap_or_default(), Vec::new());
            for (number, new, key) in chunk {
                let line = match (refusal.get(), new, key, known.get(&number)) {
                    (Some(refusal), ..) => Line::Answered(Err(refusal.clone())),
                    (_, Err(problem), ..) => Line::Answered(Err(problem)),
                    (.., Some(known)) => Line::Answered(repeated(*known)),
                    (.., Some(key), _) if admitted.contains(&key.key) => Line::Repeat(key),
                    (_, Ok(new), ..) => match self.admit_line(&pool, new, key, &room).await {
                        Ok(line) => {
                            admitted.extend(key.map(|key| key.key));
                            line
                        }
                        Err(problem) => {
                            stick(&refusal, &problem);
                            Line::Answered(Err(problem))
                        }
                    },
                };
                if answers.send((number, line)).await.is_err() {
                    return;
                }
            }
        }
    }

    /// The lines whose keys the journal knows, once it has written the lines before them.
    async fn look_up(
        &self,
        keys: HashMap<u64, Idempotency>,
    ) -> Result<HashMap<u64, Known>, Problem> {
        if keys.is_empty() {
            return Ok(HashMap::new());
        }
        let read = move |store: &Store| {
            let find =
                |(line, key)| store.known(&key).map(|known| Some(line).zip(known)).transpose();
            keys.into_iter().filter_map(find).collect()
        };
        self.0.journal.read(read).await
    }

    async fn admit_line(
        &self,
        pool: &str,
        new: NewTask,
        key: Option<Idempotency>,
        room: &Arc<Semaphore>,
    ) -> Result<Line, Problem> {
        let bytes = new.payload.len().min(WINDOW_BYTES) as u32;
        let _room = room.clone().acquire_many_owned(bytes).await.expect("it is never closed");
        let admitted = self.admit(pool, new, key, None, false).await?;
        let line = Line::Writing { seq: admitted.row.seq, synced: admitted.synced, _room };
        // Under `caller-runs` the batch stands still while its task runs.
        let Some(watch) = admitted.watch else { return Ok(line) };
        let seq = self.settle(line).await?;
        if seq == admitted.row.seq {
            watch.end().await;
        }
        Ok(Line::Answered(Ok(seq)))
    }
}

/// Makes a refusal for want of room or storage the answer to every later line.
fn stick(refusal: &OnceLock<Problem>, problem: &Problem) {
    if problem.code.is_transient() {
        refusal.get_or_init(|| problem.clone());
    }
}
