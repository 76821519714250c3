//! Pulls the outcomes that wait for one callback, as this machine's outbox has room for them.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use async_nats::jetstream::AckKind;
use tokio::sync::Notify;
use tokio_util::task::TaskTracker;

use super::backlog::Backlog;
use super::given_up;
use super::lease::Lease;
use super::puller::{Demand, Puller};
use super::record::Record;
use super::streams::Stream;
use crate::daemon::backend::interface::GivenUp;
use crate::daemon::backend::runner::{Delivered, Delivery};
use crate::daemon::task::Timestamp;

/// The wait before a message that this version cannot read, or cannot set aside, is offered again.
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
        let Some(record) = Record::decode(lease.message.payload.clone()) else {
            return AckKind::Nak(Some(UNREADABLE));
        };
        let delivery = Delivery {
            // A dot would be ambiguous in what is signed.
            id: format!("{}-{}", record.task.id.0.replace('.', "-"), record.message),
            task: record.task.clone(),
            output: record.output.clone(),
            number: lease.deliveries.try_into().unwrap_or(u32::MAX),
            first_try: lease.published,
        };
        match self.backlog.runner.deliver(delivery).await {
            Delivered::Done => AckKind::Ack,
            Delivered::Again(delay) => AckKind::Nak(Some(delay)),
            Delivered::Interrupted => AckKind::Nak(None),
            Delivered::GivenUp(error) => {
                let (task, callback) = (record.task.id.clone(), self.name[0].clone());
                let what = GivenUp { task, callback, error, at: Timestamp::now() };
                let kept = given_up::keep(self.backlog.streams(), &what, record).await;
                kept.map_or(AckKind::Nak(Some(UNREADABLE)), |()| AckKind::Ack)
            }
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
            let ack_waits = || deliveries.backlog.ack_waits(Stream::Callbacks);
            let answer = lease.keep_during(ack_waits, pin!(deliveries.send(&lease))).await;
            lease.answer(answer).await;
            drop(sending);
            deliveries.freed.notify_one();
        });
    }
}
