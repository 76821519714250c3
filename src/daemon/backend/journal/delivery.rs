//! A stored outcome on its way to a callback, as the callback's outbox sees it.

use std::sync::Arc;
use std::time::Duration;

use tokio_util::task::task_tracker::TaskTrackerToken;

use super::context::Context;
use super::store::{PendingDelivery, Store};
use crate::daemon::backend::runner::Delivery;
use crate::daemon::task::{Timestamp, Wait};
use crate::{Attempt, Error, Job, Verdict};

/// The wait after a delivery could not be read.
const UNREADABLE: Duration = Duration::from_secs(1);

/// Starts on a delivery that is on disk.
pub fn enqueue(context: &Arc<Context>, pending: PendingDelivery) {
    let PendingDelivery { turn, pool, callback, attempts, wait } = pending;
    let (outbox, names) = (context.runner.outbox(&pool, &callback), (pool, callback));
    *context.undelivered.lock().entry(names.clone()).or_default() += 1;
    let task = outbox.task().delay(wait.left(Timestamp::now()));
    let job = DeliveryJob { context: context.clone(), names, turn, work: None };
    task.restore(attempts, Duration::ZERO).submit_job(job);
}

struct DeliveryJob {
    context: Arc<Context>,
    /// The pool and the callback.
    names: (String, String),
    turn: i64,
    /// Held from the start of a try until its result has reached the writer.
    work: Option<TaskTrackerToken>,
}

impl Job for DeliveryJob {
    async fn attempt(&mut self, attempt: &Attempt) -> Verdict {
        let (Context { writer, runner, .. }, turn) = (&*self.context, self.turn);
        self.work = Some(runner.shutdown().work.token());
        match writer.read(move |store| store.delivery(turn)).await {
            Ok(Some((task, output))) => {
                let (id, number) = (format!("{}-{turn}", task.id), attempt.number());
                runner.deliver(Delivery { id, task, output, number }).await
            }
            Ok(None) => Verdict::Succeeded,
            Err(_) => {
                runner.outbox(&self.names.0, &self.names.1).hold(UNREADABLE);
                Verdict::Requeue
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
        // Only the end of the runtime cancels a delivery, which then stays in the journal.
        if !matches!(outcome, Err(Error::Cancelled)) {
            let (context, turn) = (&self.context, self.turn);
            context.undelivered.lock().entry(self.names).and_modify(|count| *count -= 1);
            context.writer.record(move |store: &mut Store| store.forget_delivery(turn), false);
        }
    }
}
