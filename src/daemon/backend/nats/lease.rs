//! A message that this daemon has taken, and that goes to another after `ack_wait` of silence.

use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use async_nats::jetstream::{AckKind, Message};

use super::connection::Connection;
use crate::daemon::task::Timestamp;

pub struct Lease {
    pub connection: Arc<Connection>,
    pub message: Message,
    pub consumer: Arc<str>,
    /// That consumer's number among those that its puller knows.
    pub source: usize,
    pub seq: u64,
    /// Times that it has been handed out, this one included.
    pub deliveries: u64,
    pub published: Timestamp,
    /// The messages that waited behind it.
    pub followers: u64,
}

impl Lease {
    pub async fn answer(&self, kind: AckKind) {
        // If this is lost the message comes again, and its note says what is left to do.
        if let (AckKind::Ack, Some(subject)) = (kind, &self.message.reply) {
            self.connection.acknowledge(subject.clone()).await;
        } else if self.connection.is_connected() {
            let _ = self.message.ack_with(kind).await;
        }
    }

    /// Keeps the message from other daemons until `work` has found the answer to it. `ack_waits`
    /// gives the shortest and the longest that its consumer may have.
    pub async fn keep_during<T>(
        &self,
        ack_waits: impl Fn() -> (Duration, Duration),
        work: Pin<&mut impl Future<Output = T>>,
    ) -> T {
        let own = self.connection.settings.ack_wait;
        let renew = async {
            loop {
                let theirs = ack_waits();
                tokio::time::sleep((own.min(theirs.0) / 5).min(Duration::from_secs(1))).await;
                // A refusal with a delay keeps the message for that long, whatever the consumer has.
                let is_same = theirs == (own, own);
                let renewal = if is_same { AckKind::Progress } else { AckKind::Nak(Some(own)) };
                Box::pin(self.answer(renewal)).await;
            }
        };
        tokio::select! {
            biased;
            answer = work => answer,
            never = renew => never,
        }
    }
}
