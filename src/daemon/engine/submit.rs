//! Accepts tasks: checks them, reserves their place, and answers once they are on disk.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::reload::Member;
use crate::{Error, Pool, Reservation};
use bytes::Bytes;
use tokio::sync::oneshot;

use super::desk::{Desk, Watch};
use super::{Core, Engine, Resources, lock};
use crate::daemon::journal::{self, Idempotency, Known, Row, Seq, Store, Wait, Write};
use crate::daemon::wire::{Code, MAX_NAME, Problem, State, Task};

/// A task to submit.
#[derive(Default)]
pub struct NewTask {
    pub payload: Bytes,
    pub class: Option<String>,
    pub key: Option<String>,
    pub callback: Option<String>,
    pub idempotency_key: Option<String>,
    pub content_type: Option<String>,
    pub traceparent: Option<String>,
    pub delay: Option<Duration>,
}

/// A task that has been handed to the journal.
pub struct Admitted {
    pub row: Arc<Row>,
    wait: Wait,
    is_caller_run: bool,
    pub watch: Option<Watch>,
    /// Gets the task that had the idempotency key first, if this one did not.
    pub synced: oneshot::Receiver<Option<Known>>,
}

impl Engine {
    /// Accepts a task, and waits up to `wait` for its end. Dropping the future cancels nothing.
    pub async fn submit(
        &self,
        pool: &str,
        new: NewTask,
        wait: Option<Duration>,
    ) -> Result<Task, Problem> {
        if let Some(share) = self.shared_pool(pool) {
            return Box::pin(self.submit_shared(&share, pool, new, wait)).await;
        }
        let mut claim = None;
        let idempotency = new.idempotency(pool);
        if let Some(idempotency) = idempotency {
            // Concurrent repeats wait here, so that none is refused or evicts a task for its place.
            claim = Some(Claim::take(&self.0, idempotency.key).await);
            if let Some(known) = self.0.journal.read(move |store| store.known(&idempotency)).await?
            {
                drop(claim);
                return self.repeat(known, wait).await;
            }
        }
        let waiter = wait.map(|_| self.waiter()).transpose()?;
        let admitted = self.admit(pool, new, idempotency, claim, wait.is_some()).await?;
        if let Some(known) = admitted.synced.await.map_err(|_| self.0.journal.refusal())? {
            drop(waiter);
            return self.repeat(known, wait).await;
        }
        let seq = admitted.row.seq;
        let mut task = admitted.row.task(self.0.ids.of(seq), pool);
        task.due_at = admitted.wait.due();
        if task.due_at.is_some() {
            task.state = State::Scheduled;
        }
        let Some(watch) = admitted.watch else { return Ok(task) };
        let wait = wait.filter(|_| !admitted.is_caller_run).unwrap_or(Duration::MAX);
        Ok(self.await_end(seq, task, watch, wait).await.0)
    }

    /// Answers a submit whose idempotency key is known.
    async fn repeat(&self, known: Known, wait: Option<Duration>) -> Result<Task, Problem> {
        self.repeat_of(&self.0.ids.of(repeated(known)?), wait).await
    }

    pub(super) async fn repeat_of(
        &self,
        id: &str,
        wait: Option<Duration>,
    ) -> Result<Task, Problem> {
        self.task(id, wait).await.map_err(|problem| match problem.code {
            Code::UnknownTask => {
                let detail = format!("this key made task {id}, which ended and is no longer kept");
                Problem::new(Code::WrongState, detail)
            }
            _ => problem,
        })
    }

    pub(super) async fn admit(
        &self,
        pool: &str,
        new: NewTask,
        idempotency: Option<Idempotency>,
        claim: Option<Claim>,
        watched: bool,
    ) -> Result<Admitted, Problem> {
        let member = self.accepting(pool).await?;
        new.check(&member)?;
        let delay = new.delay.unwrap_or_default();
        let task = describe(&member.pool, new.class.as_deref(), new.key.as_deref(), delay);
        let reservation = task.reserve().await.map_err(|error| self.refusal(pool, &error))?;
        let NewTask { payload, class, key, callback, content_type, traceparent, .. } = new;
        let (seq, accepted) = (self.0.last_seq.fetch_add(1, Relaxed) + 1, journal::now());
        // A slice would keep the whole of a connection's buffer alive.
        let payload = Bytes::copy_from_slice(&payload);
        #[rustfmt::skip]
        let row = Arc::new(Row {
            seq, accepted, crashes: 0, class, key, callback, content_type, traceparent, payload
        });
        let (desk, wait) = (member.resources.desk.clone(), Wait::new(accepted, delay));
        let is_caller_run = reservation.is_caller_run();
        let watch = (watched || is_caller_run).then(|| desk.watch(seq, true));
        let (reply, synced) = oneshot::channel();
        let admitted = Admitted { row: row.clone(), wait, is_caller_run, watch, synced };
        let (known, _claim) = (None, claim);
        let write = Accepting { desk, row, wait, reservation, idempotency, known, reply, _claim };
        self.0.journal.request(write);
        Ok(admitted)
    }

    /// The pool, if it can take a task now.
    pub(super) async fn accepting(&self, pool: &str) -> Result<Arc<Member<Resources>>, Problem> {
        let member = self.member(pool)?;
        if self.is_stopping() {
            return Err(self.refusal(pool, &Error::Closed));
        }
        if self.0.journal.error().is_some() {
            return Err(self.0.journal.refusal());
        }
        // A pool that has just returned takes its backlog first.
        while member.resources.desk.is_parked() {
            self.0.journal.read(|_| Ok(())).await?;
        }
        Ok(member)
    }

    pub(super) fn refusal(&self, pool: &str, error: &Error) -> Problem {
        match error {
            Error::Closed if self.is_stopping() => {
                Problem::new(Code::Stopping, "the daemon is stopping")
            }
            Error::Closed => {
                Problem::new(Code::UnknownPool, format!("pool {pool} was removed from the file"))
            }
            Error::UnknownClass(_) => Problem::new(Code::InvalidTask, format!("{pool}: {error}")),
            _ => Problem::new(Code::Full, format!("{pool}: {error}")),
        }
    }
}

/// Tells the scheduler about a task.
pub fn describe<'a>(
    pool: &'a Pool,
    class: Option<&'a str>,
    key: Option<&'a str>,
    delay: Duration,
) -> crate::TaskBuilder<'a> {
    let mut task = pool.task();
    if let Some(class) = class {
        task = task.class(class);
    }
    if let Some(key) = key {
        task = task.key(key);
    }
    if delay.is_zero() { task } else { task.delay(delay) }
}

/// The task to answer a repeated submit with.
pub fn repeated(known: Known) -> Result<Seq, Problem> {
    known.same_payload.then_some(known.seq).ok_or_else(Problem::idempotency_mismatch)
}

impl NewTask {
    pub(super) fn idempotency(&self, pool: &str) -> Option<Idempotency> {
        self.idempotency_key.as_ref().map(|key| Idempotency::new(pool, key, &self.payload))
    }

    pub(super) fn check(&self, member: &Member<Resources>) -> Result<(), Problem> {
        let too_large = |what, size, most| {
            let detail = format!("the {what} has {size} bytes, and the limit is {most}");
            if size > most { Err(Problem::new(Code::TooLarge, detail)) } else { Ok(()) }
        };
        for (what, text) in [
            ("class", &self.class),
            ("key", &self.key),
            ("callback", &self.callback),
            ("idempotency key", &self.idempotency_key),
            ("content type", &self.content_type),
            ("traceparent", &self.traceparent),
        ] {
            if let Some(text) = text.as_ref().filter(|text| text.len() > MAX_NAME) {
                return too_large(what, text.len(), MAX_NAME);
            }
        }
        if self.payload.len() > member.settings.max_payload {
            return too_large("payload", self.payload.len(), member.settings.max_payload);
        }
        let invalid = |detail| Problem::new(Code::InvalidTask, detail);
        // An unset variable in a client would otherwise make all of its tasks one.
        if self.idempotency_key.as_deref() == Some("") {
            return Err(invalid("the idempotency key is empty".into()));
        }
        if let Some(name) = &self.callback {
            let desk = &member.resources.desk;
            if !member.settings.callbacks.contains_key(name) {
                return Err(invalid(format!("pool {} has no callback {name:?}", desk.name)));
            }
            desk.check_outbox(name)?;
        }
        member.resources.handler.check_payload(&self.payload).map_err(invalid)
    }
}

/// A new task on its way to the disk. Dropping it gives back its place.
struct Accepting {
    desk: Arc<Desk>,
    row: Arc<Row>,
    wait: Wait,
    reservation: Reservation,
    idempotency: Option<Idempotency>,
    known: Option<Known>,
    reply: oneshot::Sender<Option<Known>>,
    _claim: Option<Claim>,
}

impl Write for Accepting {
    fn apply(&mut self, store: &mut Store) -> journal::Result<()> {
        if let Some(idempotency) = &self.idempotency {
            self.known = store.claim(idempotency, self.row.seq, self.row.accepted)?;
        }
        match self.known {
            None => store.accept(&self.desk.name, &self.row, self.wait),
            Some(_) => Ok(()),
        }
    }

    fn synced(self: Box<Self>) {
        if self.known.is_none() {
            let delayed = self.wait.due().is_some();
            self.desk.enqueue(self.row.seq, self.reservation, delayed, Some(self.row));
        }
        let _ = self.reply.send(self.known);
    }

    fn bytes(&self) -> usize {
        self.row.payload.len()
    }
}

/// The right to submit under an idempotency key.
pub struct Claim(Arc<Core>, [u8; 32]);

impl Claim {
    async fn take(core: &Arc<Core>, key: [u8; 32]) -> Self {
        loop {
            let unclaimed = core.unclaimed.notified();
            if lock(&core.claims).insert(key) {
                return Self(core.clone(), key);
            }
            unclaimed.await;
        }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        lock(&self.0.claims).remove(&self.1);
        self.0.unclaimed.notify_waiters();
    }
}
