//! Cancels a shared task, from any daemon.

use std::time::{Duration, Instant};

use async_nats::jetstream::message::PublishMessage;

use super::connection::AGAIN;
use super::names;
use super::notes::{CANCELLED, LOOK, Note, Notes};
use super::record::Record;
use super::streams::Stream;
use crate::daemon::task::{Result, StateName, Task, TaskId, TaskState, Timestamp};

/// How long a cancel waits for the daemon that has a task to say whether it has started it.
const ANSWER: Duration = Duration::from_secs(2);

impl Notes {
    /// Whether a task that has only its message turns out to have started. A short task starts
    /// without a note, but not once its daemon has heard of a cancel.
    async fn has_started_unnoted(&self, record: &Record) -> Result<bool> {
        let hint = record.message.to_string().into();
        self.0.connection.hint(self.0.cancel_subject(), hint).await;
        let Some(message) = self.0.get(Stream::Tasks, record.message).await? else {
            return Ok(true);
        };
        let consumer = message.subject.rsplit('.').next().unwrap_or_default();
        let consumer = self.0.consumer(Stream::Tasks, consumer).await?;
        if consumer.is_none_or(|consumer| consumer.delivered.stream_sequence < record.message) {
            return Ok(false);
        }
        // There is no answer if its daemon has died, or has handed it back unseen.
        let (began, mut pause) = (Instant::now(), LOOK.0);
        while self.latest(&record.task.id).await?.is_none() {
            if began.elapsed() > ANSWER {
                return Ok(false);
            }
            tokio::time::sleep(pause).await;
            pause = (2 * pause).min(AGAIN);
        }
        Ok(true)
    }

    /// Ends a waiting task, or tells the daemon that runs it to. Returns it if this call ended it.
    pub async fn cancel(&self, id: &TaskId) -> Result<Option<Task>> {
        loop {
            let Some(Note { mut seq, mut record }) = self.find(id).await? else { return Ok(None) };
            let (state, is_waiting) =
                (record.task.state.name(), record.task.state.wait().is_some());
            if state.is_final() {
                // An earlier cancel may have been cut short, with the message still there.
                if state != StateName::Cancelled || self.message(record.message).await?.is_none() {
                    return Ok(None);
                }
            } else {
                if is_waiting && seq > 0 {
                    let message = self.message(record.message).await?;
                    record.payload = message.map(|message| message.payload).unwrap_or_default();
                }
                if is_waiting {
                    self.0.append((Stream::Notes, CANCELLED), PublishMessage::build()).await?;
                }
                let is_queued = matches!(record.task.state, TaskState::Queued { .. });
                if seq == 0 && is_queued && self.has_started_unnoted(&record).await? {
                    continue;
                }
                names::update(self, &mut record).await?;
                record.task.cancel(Timestamp::now());
                let Some(written) = self.put(&mut record, seq).await? else { continue };
                seq = written;
            }
            let message = record.message.to_string().into();
            self.0.connection.hint(self.0.cancel_subject(), message).await;
            if record.task.has_ended() {
                self.announce(seq, &record).await?;
                self.0.delete(Stream::Tasks, record.message).await?;
            }
            return Ok(is_waiting.then_some(record.task));
        }
    }
}
