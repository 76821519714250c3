//! Pulls the outcomes that wait for one callback, as this machine's outbox has room for them.

use std::sync::Arc;
use std::time::Duration;

use async_nats::jetstream::AckKind;
use tokio::sync::Notify;
use tokio_util::task::TaskTracker;

use super::backlog::Backlog;
use super::lease::Lease;
use super::puller::{Demand, Puller};
use super::record::Record;
use super::streams::Stream;
use crate::Verdict;
use crate::daemon::backend::runner::Delivery;

/// The wait before a message that this version cannot read is offered again.
pub const UNREADABLE: Duration = Duration::from_secs(60);

pub struct Deliveries {
    backlog: Arc<Backlog>,
    /// The callback's name, alone.
    name: Arc<Vec<String>>,
    sending: TaskTracker,
    freed: Notify,
}

impl Deliveries {
    pub fn start(backlog: &Arc<Backlog>, callback: String) {
        let (name, (sending, freed)) = (Arc::new(vec![callback]), Default::default());
        let deliveries = Self { backlog: backlog.clone(), name, sending, freed };
        Puller::start(backlog, Stream::Callbacks, Arc::new(deliveries));
    }

    async fn send(&self, lease: &Lease) -> AckKind {
        let Some(Record { task, output, message, .. }) =
            Record::decode(lease.message.payload.clone())
        else {
            return AckKind::Nak(Some(UNREADABLE));
        };
        // A dot would be ambiguous in what is signed.
        let id = format!("{}-{message}", task.id.0.replace('.', "-"));
        let number = lease.deliveries.try_into().unwrap_or(u32::MAX);
        match self.backlog.runner.deliver(Delivery { id, task, output, number }).await {
            Verdict::RetryAfter(delay) => AckKind::Nak(Some(delay)),
            Verdict::Requeue => AckKind::Nak(None),
            _ => AckKind::Ack,
        }
    }
}

impl Demand for Arc<Deliveries> {
    fn consumers(&self) -> Arc<Vec<String>> {
        self.name.clone()
    }

    fn room(&self) -> usize {
        let stats = self.backlog.runner.outbox(self.backlog.name(), &self.name[0]).stats();
        stats.held_for.map_or(stats.limit, |_| 0).saturating_sub(self.sending.len())
    }

    fn changed(&self) -> (&Notify, Duration) {
        (&self.freed, Duration::from_millis(100))
    }

    fn take(&self, lease: Lease) {
        let (deliveries, sending) = (self.clone(), self.sending.token());
        self.backlog.runner.shutdown().work.spawn(async move {
            lease.answer(lease.keep_during(deliveries.send(&lease)).await).await;
            drop(sending);
            deliveries.freed.notify_one();
        });
    }
}
