//! Clears a work queue of strays: messages that NATS keeps and will never hand out.
//!
//! After a crash or a failover, some versions bring back messages that were acknowledged, or skip
//! some that were not. Either would take room in `queue` for good.

use std::sync::Arc;
use std::time::Duration;

use async_nats::jetstream::AckKind;
use async_nats::jetstream::consumer::Info;
use async_nats::jetstream::message::{PublishMessage, StreamMessage};
use futures_util::future::try_join_all;
use tokio::time::sleep;

use super::backlog::Backlog;
use super::phantoms;
use super::pulled::PulledTask;
use super::record::Record;
use super::streams::{OF_LINES, Stream};
use super::tidy::REST;
use crate::daemon::task::Result;

/// The wait between two looks, which doubles up to the second while sweeps find nothing.
const LOOK: (Duration, Duration) = (Duration::from_millis(500), Duration::from_secs(16));
/// The messages that are settled together.
const TOGETHER: usize = 16;

/// Sweeps a stream whenever it seems to need it, if this machine is the coordinator.
pub async fn keep_clear(backlog: Arc<Backlog>, stream: Stream) {
    let (mut pause, mut was_suspect, mut swept_over) = (LOOK.0, false, 1);
    loop {
        sleep(pause).await;
        let connection = backlog.streams().connection.number();
        let is_leading = backlog.share.coordinator.lock().is_leading();
        let suspect = match is_leading {
            true => survey(&backlog, stream, connection > swept_over).await.ok().flatten(),
            false => None,
        };
        // On a cluster, a message goes a moment after it is acknowledged.
        let is_second = std::mem::replace(&mut was_suspect, suspect.is_some());
        let Some(consumers) = suspect.filter(|_| is_second) else {
            pause = LOOK.0;
            continue;
        };
        let pool = backlog.name();
        let swept = sweep(&backlog, stream, &consumers).await;
        swept_over = if swept.is_ok() { connection } else { swept_over };
        pause = match swept {
            Ok((0, read)) => (2 * pause).min(LOOK.1).max(REST * read),
            Ok((found, _)) => {
                let name = backlog.streams().name(stream);
                tracing::info!(pool, "{pool}: settled {found} messages that were stuck in {name}");
                LOOK.0
            }
            Err(_) => LOOK.0,
        };
    }
}

/// The stream's consumers, if it may have messages that they do not account for.
async fn survey(backlog: &Backlog, stream: Stream, reconnected: bool) -> Result<Option<Vec<Info>>> {
    let (streams, names) = (backlog.streams(), backlog.consumers_of(stream));
    if names.is_empty() {
        return Ok(None);
    }
    let before = streams.count(stream, &[]).await?;
    if before.messages == 0 {
        return Ok(None);
    }
    let consumers = streams.consumer_infos(stream, &names).await?;
    let in_lines = streams.consumer(stream, OF_LINES).await?.map_or(0, |it| it.num_pending);
    let after = streams.count(stream, &[]).await?;
    let added = after.last.saturating_sub(before.last);
    let throughout = after.messages.saturating_sub(added);
    let known: u64 = consumers.iter().map(|it| it.num_pending + it.num_ack_pending as u64).sum();
    // Phantoms and strays can cancel out in the counts, so after a crash those are not trusted.
    let is_miscounted = (reconnected || known > before.messages + added)
        && phantoms::are_possible(streams, &consumers).await?;
    let mut is_passed = false;
    for Info { name, ack_floor, .. } in &consumers {
        let is_below = |seq| seq <= ack_floor.stream_sequence;
        // The stream's first message may be another consumer's, or in a line.
        if after.messages > 0 && is_below(after.first) {
            is_passed |=
                streams.next(stream, name, 1).await?.is_some_and(|it| is_below(it.sequence));
        }
    }
    Ok((throughout > known + in_lines || is_passed || is_miscounted).then_some(consumers))
}

/// Returns how many strays there were, and how many messages it has read.
async fn sweep(backlog: &Arc<Backlog>, stream: Stream, consumers: &[Info]) -> Result<(usize, u32)> {
    let (streams, mut found, mut read) = (backlog.streams(), 0, 0);
    let has_phantoms = phantoms::are_possible(streams, consumers).await?;
    for consumer in consumers {
        if has_phantoms {
            read += phantoms::clear(streams, stream, consumer).await?;
        }
        // Above its floor, a callback's stray cannot be told from a delivery that backs off.
        let reach = if stream == Stream::Tasks { consumer.delivered } else { consumer.ack_floor };
        let (mut from, mut is_done) = (1, false);
        while !is_done {
            let mut messages = Vec::new();
            while messages.len() < TOGETHER && !is_done {
                match streams.next(stream, &consumer.name, from).await? {
                    Some(message) if message.sequence <= reach.stream_sequence => {
                        (from, read) = (message.sequence + 1, read + 1);
                        messages.push(message);
                    }
                    _ => is_done = true,
                }
            }
            let settled = messages.into_iter().map(|it| settle(backlog, stream, consumer, it));
            found += try_join_all(settled).await?.into_iter().filter(|was| *was).count();
        }
    }
    Ok((found, read))
}

/// Removes a message that has nothing left to do, and sends one that was skipped to the back.
async fn settle(
    backlog: &Arc<Backlog>,
    stream: Stream,
    consumer: &Info,
    StreamMessage { sequence, payload, .. }: StreamMessage,
) -> Result<bool> {
    let (streams, is_passed) = (backlog.streams(), sequence <= consumer.ack_floor.stream_sequence);
    if stream == Stream::Callbacks {
        // Nothing says whether it was delivered, and a repeat is better than a loss.
        let again =
            PublishMessage::build().payload(payload).message_id(format!("stray.{sequence}"));
        streams.append((stream, &consumer.name), again).await?;
    } else {
        let Some(record) = Record::decode(payload) else { return Ok(false) };
        if let Some(record) = record.stored_as(sequence) {
            let mut task = PulledTask::new(backlog.clone(), record, Arc::default());
            task.resume().await?;
            let is_settled = task.is_repeat().await?
                || (is_passed || task.is_overtaken())
                    && matches!(task.report(Some(&consumer.name)).await?, AckKind::Ack);
            if !is_settled {
                return Ok(false);
            }
        }
    }
    streams.delete(stream, sequence).await.map(|()| true)
}
