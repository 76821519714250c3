//! A stored outcome on its way to a callback, as the callback's outbox sees it.

use std::sync::Arc;
use std::time::Duration;

use tokio_util::task::task_tracker::TaskTrackerToken;

use super::context::JournalContext;
use super::outcome_memory::{AtHand, CallbackMemory};
use super::quota::{Account, Charge};
use super::store::{PendingDelivery, Store};
use crate::daemon::backend::runner::{Delivered, Delivery};
use crate::daemon::task::{Result, Timestamp, Wait};
use crate::{Attempt, Error, Job, Verdict};

/// The wait after a delivery could not be read.
const UNREADABLE: Duration = Duration::from_secs(1);

/// Starts on a delivery that is on disk.
pub fn enqueue(
    context: &Arc<JournalContext>,
    backlog: &Arc<Account>,
    pending: PendingDelivery,
    at_hand: Option<Box<AtHand>>,
) {
    let PendingDelivery { turn, pool, callback, attempts, size, wait } = pending;
    let (outbox, names) = (context.runner.outbox(&pool, &callback), (pool, callback));
    let mut all = context.callbacks.lock();
    let callback = all.entry(names.clone()).or_default();
    callback.undelivered.count += 1;
    callback.undelivered.bytes += u64::from(size);
    let (memory, charge) = (callback.memory.clone(), backlog.charge(size));
    drop(all);
    let task = outbox.task().delay(wait.left(Timestamp::now()));
    let job = DeliveryJob {
        context: context.clone(),
        names,
        turn,
        charge,
        memory,
        at_hand: at_hand.map(|outcome| (outcome, wait.since)),
        is_sound: false,
        cause: None,
        work: None,
    };
    task.restore(attempts, Duration::ZERO).submit_job(job);
}

/// Starts again on a delivery that was given up. False if it no longer stands so.
pub async fn resend(
    context: Arc<JournalContext>,
    backlog: Arc<Account>,
    turn: i64,
) -> Result<bool> {
    let writer = context.writer.clone();
    let start = move |pending: Option<_>| pending.map(|it| enqueue(&context, &backlog, it, None));
    Ok(writer.change(move |store| store.resend(turn, Timestamp::now()), start).await?.is_some())
}

struct DeliveryJob {
    context: Arc<JournalContext>,
    /// The pool and the callback.
    names: (String, String),
    turn: i64,
    charge: Charge,
    memory: CallbackMemory,
    /// What the first try sends, and when that was due.
    at_hand: Option<(Box<AtHand>, Timestamp)>,
    /// Why it was given up.
    cause: Option<String>,
    /// Whether a try has had the outcome to send. If none has, its row is damaged or gone.
    is_sound: bool,
    /// Held from the start of a try until its result has reached the writer.
    work: Option<TaskTrackerToken>,
}

impl Job for DeliveryJob {
    async fn attempt(&mut self, attempt: &Attempt) -> Verdict {
        let (JournalContext { writer, runner, outcome_memory, .. }, turn) =
            (&*self.context, self.turn);
        let (shutdown, size) = (runner.shutdown(), self.charge.bytes as usize);
        let mut memory = outcome_memory.for_delivery(&self.memory, size).await;
        self.work = Some(shutdown.work.token());
        if shutdown.stopping.is_cancelled() {
            runner.hold_outbox(&self.names.0, &self.names.1, UNREADABLE);
            return Verdict::Requeue;
        }
        let found = match self.at_hand.take() {
            Some((outcome, first_try)) => Ok(Some((outcome.task, outcome.output, first_try))),
            None => writer.read(move |store| store.delivery(turn)).await,
        };
        let Ok(found) = found else {
            runner.hold_outbox(&self.names.0, &self.names.1, UNREADABLE);
            return Verdict::Requeue;
        };
        let Some((task, output, first_try)) = found else { return Verdict::Succeeded };
        self.is_sound = true;
        memory.fit(size, &output);
        let (id, number) = (format!("{}-{turn}", task.id), attempt.number());
        match runner.deliver(Delivery { id, task, output, number, first_try }).await {
            Delivered::Done => Verdict::Succeeded,
            Delivered::Again(delay) => Verdict::RetryAfter(delay),
            Delivered::Interrupted => Verdict::Requeue,
            Delivered::GivenUp(cause) => {
                self.cause = Some(cause);
                Verdict::Failed
            }
        }
    }

    fn retrying(&mut self, attempts: u32, delay: Duration) {
        let (turn, wait) = (self.turn, Wait::new(Timestamp::now(), delay));
        let write = move |store: &mut Store| store.delay_delivery(turn, attempts, wait);
        self.context.writer.record(write, false);
        self.work = None;
    }

    fn ended(self, outcome: Result<(), Error>) {
        let Self { context, names, turn, charge, cause, is_sound, work: _work, .. } = self;
        let cause = match outcome {
            Ok(()) => None,
            // Only the end of the runtime cancels a delivery, which then stays in the journal.
            Err(Error::Cancelled) => return,
            Err(why) => Some(cause.unwrap_or_else(|| why.to_string())),
        };
        context.callbacks.lock().entry(names).and_modify(|callback| {
            callback.undelivered.count -= 1;
            callback.undelivered.bytes -= u64::from(charge.bytes);
        });
        let size = charge.bytes as usize;
        let write = move |store: &mut Store| match &cause {
            None if is_sound => store.forget_sent_delivery(turn, size),
            None => store.forget_delivery(turn),
            Some(cause) => store.give_up_delivery(turn, cause, Timestamp::now()),
        };
        context.writer.record(write, false);
    }
}
