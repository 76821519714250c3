//! Hands back the tasks that were running when this machine's last daemon died, which would
//! otherwise stay `running` until their `ack_wait` had passed.

use async_nats::jetstream::message::StreamMessage;
use tokio::time::{sleep, timeout};

use super::backlog::Backlog;
use super::connection::AGAIN;
use super::notes::Note;
use super::record::Record;
use super::streams::Stream;
use crate::daemon::task::{Result, Timestamp};

/// Leaves alone the messages that this daemon `has`. It gives up once NATS would have handed the
/// others out again by itself.
pub async fn run(backlog: &Backlog, has: impl Fn(u64) -> bool) {
    let until_done = async {
        while walk(backlog, &has).await.is_err() {
            sleep(AGAIN).await;
        }
    };
    let _ = timeout(backlog.streams().connection.settings.ack_wait, until_done).await;
}

async fn walk(backlog: &Backlog, has: &impl Fn(u64) -> bool) -> Result<()> {
    let streams = backlog.streams();
    for consumer in streams.consumer_infos(Stream::Tasks, &streams.consumers().await?).await? {
        let mut from = 1;
        while let Some(message) = streams.next(Stream::Tasks, &consumer.name, from).await?
            && message.sequence <= consumer.delivered.stream_sequence
        {
            from = message.sequence + 1;
            hand_back(backlog, message, has).await?;
        }
    }
    Ok(())
}

async fn hand_back(
    backlog: &Backlog,
    StreamMessage { sequence, payload, .. }: StreamMessage,
    has: &impl Fn(u64) -> bool,
) -> Result<()> {
    let notes = &backlog.notes;
    let Some(stored) = Record::decode(payload).and_then(|it| it.stored_as(sequence)) else {
        return Ok(());
    };
    while let Some(Note { seq, mut record }) = notes.latest(&stored.task.id).await?
        && let Some(holder) = record.holder.take()
        && holder.machine == backlog.share.id
        && record.message == sequence
        && !has(sequence)
    {
        record.task.recover(Timestamp::now());
        if notes.put(&mut record, seq).await?.is_some() {
            notes.0.connection.hint(holder.reply, "-NAK".into()).await;
            // No daemon may have a free worker with which to finish the cancel.
            if record.task.cancelling
                && let Some(ended) = notes.cancel(&record.task.id).await?
            {
                backlog.runner.ended(&ended);
            }
        }
    }
    Ok(())
}
