//! Delivers the outcomes of shared tasks, from whichever machine has room.

use std::sync::Arc;
use std::time::Duration;

use crate::Verdict;
use async_nats::jetstream::AckKind;
use tokio::sync::Notify;
use tokio_util::task::TaskTracker;

use super::feed::{Demand, Feed, Lease};
use super::layout::Stream;
use super::record::Record;
use super::share::Share;
use crate::daemon::attempt::{judge_delivery, log_undelivered};
use crate::daemon::wire::Outcome;

/// One callback's deliveries on this machine.
struct Courier {
    share: Arc<Share>,
    name: Arc<Vec<String>>,
    sending: TaskTracker,
    freed: Notify,
}

impl Share {
    pub(super) fn deliver(self: &Arc<Self>, name: String) {
        let (name, (sending, freed)) = (Arc::new(vec![name]), Default::default());
        let courier = Courier { share: self.clone(), name, sending, freed };
        Feed::start(self, Stream::Callbacks, Arc::new(courier));
    }
}

impl Demand for Arc<Courier> {
    fn sources(&self) -> Arc<Vec<String>> {
        self.name.clone()
    }

    fn room(&self) -> usize {
        let Some((outbox, _)) = self.share.host.callback(&self.name[0]) else { return 0 };
        let stats = outbox.stats();
        let halted = stats.held_for.is_some() || self.share.daemon.stopping.is_cancelled();
        if halted { 0 } else { stats.workers.saturating_sub(self.sending.len()) }
    }

    fn changed(&self) -> (&Notify, Duration) {
        (&self.freed, Duration::from_millis(100))
    }

    fn take(&self, lease: Lease) {
        let (courier, sending) = (self.clone(), self.sending.token());
        self.share.daemon.work.spawn(async move {
            let answer = tokio::select! {
                answer = courier.send(&lease) => answer,
                () = courier.share.daemon.interrupt.cancelled() => AckKind::Nak(None),
                never = lease.renew() => never,
            };
            lease.answer(answer).await;
            drop(sending);
            courier.freed.notify_one();
        });
    }
}

impl Courier {
    async fn send(&self, lease: &Lease) -> AckKind {
        let Some((outbox, callback)) = self.share.host.callback(&self.name[0]) else {
            return AckKind::Nak(None);
        };
        let (config, tries) = (outbox.config(), lease.deliveries.try_into().unwrap_or(u32::MAX));
        let later = AckKind::Nak(Some(config.backoff.delay(tries, fastrand::f64())));
        let Some(record) = Record::decode(lease.message.payload.clone()) else { return later };
        let id = record.task.id.clone();
        let body = serde_json::to_vec(&Outcome::of(record.task, &record.output));
        // A dot would be ambiguous in what is signed.
        let message = format!("{}-{}", id.replace('.', "-"), record.message);
        let outcome = callback.send(&message, body.expect("an outcome is plain data").into()).await;
        match judge_delivery(&outbox, &outcome) {
            Verdict::Succeeded => {}
            Verdict::Retry if tries <= config.retries => return later,
            _ => {
                let cause = format!("task {id}: {}", outcome.error().unwrap_or_default());
                log_undelivered(&self.share.store.pool, &self.name[0], &cause);
            }
        }
        AckKind::Ack
    }
}
