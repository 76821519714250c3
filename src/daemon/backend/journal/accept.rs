//! Accepts tasks: reserves their place in the pool, and answers once they are on disk.

use std::collections::VecDeque;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{BoxFuture, FutureExt, OptionFuture};
use parking_lot::ReentrantMutexGuard;
use tokio::sync::OwnedSemaphorePermit;
use tokio::task::coop::unconstrained;
use tokio::time::{sleep, timeout};

use super::arrivals::{Arrival, Lead, Newest};
use super::job;
use super::local_pool::LocalPool;
use super::names::Waiting;
use super::quota::Charge;
use super::store::{self, Known, LiveRow, Seq, Store, Stored};
use super::unique::{self, Joined, Merge, MergeWrite, Standing};
use super::writer::{Write, unwritable};
use crate::daemon::backend::interface::{
    Accepted, Deadline, Detail, NewTask, Reply, Submission, Want,
};
use crate::daemon::backend::keys_in_use::{KeyGuard, KeysInUse, Run};
use crate::daemon::task::{Result, Task, TaskError, TaskId, TaskState, Term, Timestamp, Wait};
use crate::{Error, Pool, Reservation, Ticket};

pub struct Acceptor {
    last_seq: AtomicI64,
    keys: Arc<KeysInUse>,
}

impl Acceptor {
    pub fn new(last_seq: Seq) -> Self {
        Self { last_seq: last_seq.into(), keys: Arc::default() }
    }

    pub async fn accept(&self, local: &Arc<LocalPool>, submissions: Vec<Submission>) {
        let names = submissions.iter().filter_map(|it| it.task.options.unique_name());
        let arrival = local.arrivals.note(names.map(Term::stored).collect());
        let mut left = VecDeque::from(submissions);
        while !left.is_empty() {
            let run = self.keys.next_run(&local.name, &mut left).await;
            self.accept_run(local, run, &arrival).await;
        }
    }

    /// Looks the keys up together.
    async fn accept_run(&self, local: &Arc<LocalPool>, run: Run, arrival: &Arrival<'_>) {
        let keys =
            Vec::from_iter(run.iter().filter_map(|(_, key)| Some(key.as_ref()?.idempotency)));
        let mut known = Ok(Vec::new().into_iter());
        if !keys.iter().all(|key| local.context.recent_keys.is_surely_new(key)) {
            let context = local.context.clone();
            let read = move |store: &Store| {
                context.recent_keys.follow(store, &keys[keys.len() - 1])?;
                keys.iter().map(|key| store.known(key)).collect()
            };
            known = local.context.writer.read(read).await.map(Vec::into_iter);
        }
        for (submission, key) in run {
            let known = known.as_mut().map_err(|error| error.clone());
            let known = known.map(|all| key.as_ref().and_then(|_| all.next()));
            match submission.reply.earlier_refusal().and(known) {
                Err(error) => submission.reply.send(Err(error)),
                Ok(Some(Stored::Sound(known))) => submission.reply.send(repeat(local, known)),
                Ok(Some(Stored::Damaged)) => submission.reply.send(Err(damaged_key())),
                Ok(_) if let Some(name) = submission.task.options.unique_name() => {
                    let name = Term::stored(name);
                    // Boxed, to keep the usual submit's future small.
                    Box::pin(self.accept_unique(local, submission, key, &name, arrival)).await;
                }
                Ok(Some(Stored::Missing) | None) => match reserve(local, &submission).await {
                    Ok(reserved) => {
                        OptionFuture::from(self.store(local, submission, key, reserved)).await;
                    }
                    Err(error) => submission.reply.send(Err(error)),
                },
            }
        }
    }

    async fn accept_unique(
        &self,
        local: &Arc<LocalPool>,
        submission: Submission,
        key: Option<KeyGuard>,
        name: &str,
        arrival: &Arrival<'_>,
    ) {
        let Decision { _deciding, standing, overtaken_by, reservation, charge, payload } =
            match decide(local, &submission, name, arrival).await {
                Ok(decision) => decision,
                Err(error) => return submission.reply.send(Err(error)),
            };
        let (Submission { task: new, reply, .. }, writer) = (submission, &local.context.writer);
        let local = local.clone();
        let (seq, merge) = match (overtaken_by, standing) {
            (Some(by), standing) => {
                let is_waiting = matches!(standing, Standing::Waiting(seq) if seq == by.seq);
                (by.seq, Merge::Overtaken { by, is_waiting })
            }
            (None, Standing::Waiting(seq)) => {
                (seq, Merge::Newer { payload, lead: Some(arrival.lead(name, seq)) })
            }
            (None, Standing::Free | Standing::Busy) => {
                let (seq, row) = self.number(&local, new, payload);
                let joined = Some((Joined::new(&local, name, seq), arrival.lead(name, seq)));
                let write = AcceptWrite {
                    local,
                    seq,
                    row,
                    reservation,
                    joined,
                    charge,
                    _paced: None,
                    key,
                    reply,
                };
                return writer.request(write);
            }
        };
        local.live.lock().names.note_merge(seq);
        let (options, _charge, written) = (new.options, charge, Ok(None));
        writer.request(MergeWrite { local, seq, options, merge, key, reply, _charge, written });
    }

    fn number(&self, local: &LocalPool, new: NewTask, payload: Bytes) -> (Seq, Box<LiveRow>) {
        let seq = self.last_seq.fetch_add(1, Relaxed) + 1;
        let (id, wait) =
            (TaskId::local(&local.context.prefix, seq), Wait::new(Timestamp::now(), new.delay));
        let task = Task::new(id, local.name.clone(), new.options, wait);
        (seq, Box::new(LiveRow { task, payload }))
    }

    /// Gives what a submitter under `caller-runs` has yet to wait for.
    fn store(
        &self,
        local: &Arc<LocalPool>,
        Submission { task: new, reply, deadline }: Submission,
        key: Option<KeyGuard>,
        (reservation, charge, _paced, payload): Reserved,
    ) -> Option<BoxFuture<'static, ()>> {
        let (seq, row) = self.number(local, new, payload);
        let (reply, caller) = if reservation.is_caller_run() {
            let (own, stored) = Reply::new(Detail::TaskAndEnd, None);
            let caller = Caller(local.clone(), reservation.ticket());
            (own, Some(caller.answer_at_end(stored, reply, deadline).boxed()))
        } else {
            (reply, None)
        };
        let (writer, local, reservation) =
            (&local.context.writer, local.clone(), Some(reservation));
        writer.request(AcceptWrite {
            local,
            seq,
            row,
            reservation,
            joined: None,
            charge,
            _paced,
            key,
            reply,
        });
        caller
    }
}

/// The answer to a submit whose key is known.
fn repeat(local: &LocalPool, known: Known) -> Result<Accepted> {
    let id = || Accepted::Id(TaskId::local(&local.context.prefix, known.seq));
    known.same_payload.then(id).ok_or(TaskError::IdempotencyMismatch)
}

fn damaged_key() -> TaskError {
    let why = "this idempotency key came before, but its record is damaged in the journal; \
        use another key to run the task again";
    TaskError::Unreadable(why.into())
}

/// Checks a task, and takes its room in `backlog_size`. That comes before a place in the pool, so
/// that a task that is refused evicts none.
async fn admit(local: &LocalPool, task: &NewTask) -> Result<(Pool, Charge)> {
    let context = &local.context;
    let undelivered = context.undelivered(&local.name, task.options.callback.as_ref());
    context.runner.check(&local.name, task, undelivered.count).await?;
    let pool = open_pool(local).await?;
    let texts = local.name.len() + task.options.size();
    Ok((pool, local.charge(&task.options, store::backlog_bytes(texts, task.payload.len()))?))
}

type Reserved = (Reservation, Charge, Option<OwnedSemaphorePermit>, Bytes);

/// Room and a place for the task, and then its payload.
async fn reserve(local: &LocalPool, submission: &Submission) -> Result<Reserved> {
    let (pool, charge) = admit(local, &submission.task).await?;
    let paced = local.evicting.turn(&pool, submission.task.options.key.as_deref()).await;
    let reserved = pin!(await_place(local, &pool, submission));
    let reserved = submission.deadline.bound(reserved).await.unwrap_or(Err(Error::SubmitTimeout));
    let reservation = reserved.map_err(|why| local.refuse(&submission.task.options, &why))?;
    Ok((reservation, charge, paced, submission.task.payload.load().await?))
}

/// What becomes of a submit under a `unique` name. It holds for as long as this is kept.
struct Decision<'a> {
    _deciding: ReentrantMutexGuard<'a, ()>,
    standing: Standing,
    overtaken_by: Option<Newest>,
    /// Only the first task of a name needs one, so a full pool still takes merges.
    reservation: Option<Reservation>,
    charge: Charge,
    payload: Bytes,
}

async fn decide<'a>(
    local: &'a LocalPool,
    submission: &Submission,
    name: &str,
    arrival: &Arrival<'_>,
) -> Result<Decision<'a>> {
    let Submission { task, deadline, .. } = submission;
    let (pool, charge) = admit(local, task).await?;
    let mut waiting = pin!(deadline.bound(await_place(local, &pool, submission)));
    let (mut waited, mut is_first_look) = (None::<Result<Reservation, Error>>, true);
    let name_taken = arrival.name_taken(name);
    loop {
        let name_taken = name_taken.notified();
        {
            let payload = task.payload.load().await?;
            let (_deciding, standing) = (local.deciding.lock(), unique::standing(local, name));
            let at_once = || job::describe(&pool, &task.options, task.delay).try_reserve().ok();
            let overtaken_by = arrival.overtaken_by(name);
            let needs_place = matches!(standing, Standing::Free) && overtaken_by.is_none();
            let reservation = match waited.take() {
                _ if !needs_place => None,
                Some(waited) => Some(waited.map_err(|why| local.refuse(&task.options, &why))?),
                None => is_first_look.then(at_once).flatten(),
            };
            if reservation.is_some() || !needs_place {
                return Ok(Decision {
                    _deciding,
                    standing,
                    overtaken_by,
                    reservation,
                    charge,
                    payload,
                });
            }
        }
        is_first_look = false;
        tokio::select! {
            biased;
            reserved = &mut waiting => waited = Some(reserved.unwrap_or(Err(Error::SubmitTimeout))),
            () = name_taken => {}
        }
    }
}

/// Waits for room for as long as the task's own `submit_timeout` says, if it has one.
async fn await_place(
    local: &LocalPool,
    pool: &Pool,
    submission: &Submission,
) -> Result<Reservation, Error> {
    let find = || find_place(local, pool, submission);
    let Some(own) = submission.task.submit_timeout else { return find().await };
    let persist = async {
        loop {
            match find().await {
                // That was the pool's limit, which may be zero.
                Err(Error::SubmitTimeout) => sleep(Duration::from_millis(10)).await,
                found => return found,
            }
        }
    };
    // A turn that tokio gives to other tasks must not pass for a wait.
    Box::pin(timeout(own, unconstrained(persist))).await.unwrap_or(Err(Error::SubmitTimeout))
}

async fn find_place(
    local: &LocalPool,
    pool: &Pool,
    Submission { task, reply, .. }: &Submission,
) -> Result<Reservation, Error> {
    let shutdown = local.context.runner.shutdown();
    let described = job::describe(pool, &task.options, task.delay);
    if task.is_follow_up {
        return described.beyond_queue().try_reserve();
    }
    // `caller-runs` slows a caller down by keeping it waiting, which fails with one that leaves.
    let may_not_run = task.options.unique.is_some() || has_unattended(local, pool);
    let usual = if may_not_run { described.wait_for_room() } else { described };
    if let Some(reserved) = shutdown.stopping.run_until_cancelled(usual.reserve()).await {
        return reserved;
    }
    described.try_reserve().or_else(|why| {
        let (config, stats) = (pool.config(), pool.stats());
        let extra = shutdown.extra_room(&config, reply.is_batch());
        match why {
            Error::Full | Error::KeyFull(_) if extra == 0 || !task.delay.is_zero() => Err(why),
            Error::Full | Error::KeyFull(_) if stats.queued < config.queue + extra => {
                Ok(described.restore(0, Duration::ZERO))
            }
            _ => Err(Error::Closed),
        }
    })
}

/// Whether a task runs outside the limit although its caller has gone.
fn has_unattended(local: &LocalPool, pool: &Pool) -> bool {
    let mut unattended = local.unattended.lock();
    unattended.retain(|ticket| pool.state(*ticket).is_some());
    !unattended.is_empty()
}

/// Notes a task that runs outside the limit once its caller has stopped waiting for it.
struct Caller(Arc<LocalPool>, Ticket);

impl Caller {
    /// Under `caller-runs` the submitter gets no answer, and sends no more, until the task ends.
    async fn answer_at_end(
        self,
        stored: impl Future<Output = Result<Accepted>>,
        reply: Reply,
        deadline: Deadline,
    ) {
        let (mut answer, shutdown) = (stored.await, self.0.context.runner.shutdown());
        // A task that outlasts the wait keeps its `end`, so that it is looked up as it then stands.
        if let Ok(Accepted::Task(found)) = &mut answer
            && let Some(end) = &mut found.end
            && let Some(Some(ended)) = deadline.bound(shutdown.unless_stopped(end)).await
        {
            found.end = None;
            if let Some((task, _)) = ended {
                found.task = task;
            }
        }
        reply.send(answer);
    }
}

impl Drop for Caller {
    fn drop(&mut self) {
        self.0.unattended.lock().push(self.1);
    }
}

/// The pool, if the journal can give it a task now.
pub async fn open_pool(local: &LocalPool) -> Result<Pool> {
    let context = &local.context;
    let gone = || context.runner.refuse(&local.name, &Error::Closed);
    let pool = local.pool().ok_or_else(gone)?;
    context.writer.error().map(unwritable).map_or(Ok(()), Err)?;
    // A pool that has just returned takes its backlog first.
    while local.parked.load(Acquire) {
        context.writer.read(|_| Ok(())).await?;
    }
    Ok(pool)
}

/// A new task on its way to the disk. Dropping it gives back its place.
struct AcceptWrite {
    local: Arc<LocalPool>,
    seq: Seq,
    row: Box<LiveRow>,
    /// Only a task that came behind another of its `unique` name has none.
    reservation: Option<Reservation>,
    joined: Option<(Joined, Lead)>,
    charge: Charge,
    _paced: Option<OwnedSemaphorePermit>,
    key: Option<KeyGuard>,
    reply: Reply,
}

impl Write for AcceptWrite {
    fn apply(&mut self, store: &mut Store) -> store::Result<()> {
        let LiveRow { task, payload } = &*self.row;
        if let Some(key) = &self.key {
            self.local.context.recent_keys.add(store, &key.idempotency, self.seq)?;
        }
        store.add_live(self.seq, task, payload)
    }

    fn synced(self: Box<Self>) {
        let Self { local, seq, row, reservation, joined, charge, reply, .. } = *self;
        if let Some((joined, lead)) = joined {
            joined.keep();
            lead.keep();
        }
        let accepted = reply.accepted(&row.task, &row.payload, || {
            local.watch(seq, Want { urgent: true, ..Want::default() })
        });
        let delay = match row.task.state {
            TaskState::Scheduled(wait) => wait.left(Timestamp::now()),
            _ => Duration::ZERO,
        };
        local.index(seq, &row.task.options);
        match reservation {
            Some(place) => job::enqueue(&local, seq, place, charge.bytes, delay, Some(row)),
            None => job::enqueue_behind(&local, Waiting::of(seq, &row.task), charge.bytes),
        }
        drop(charge);
        reply.send(Ok(accepted));
    }

    fn refused(self: Box<Self>, why: TaskError) {
        self.reply.send(Err(why));
    }

    fn is_self_contained(&self) -> bool {
        true
    }

    fn bytes(&self) -> usize {
        self.row.task.size() + self.row.payload.len()
    }
}
