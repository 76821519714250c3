//! Clears a consumer of phantoms: messages that it still awaits, though its stream has removed them.
//!
//! A crash leaves them on a server older than 2.10.25, for as long as an older message stays, such
//! as a delayed task. Each is counted as taken, and stalls the consumer when it is due again.

use async_nats::jetstream::consumer::Info;
use bytes::Bytes;

use super::connection::away;
use super::streams::{Stream, Streams};
use crate::daemon::task::Result;

/// How far back from a consumer's last delivery to look. A crash undoes only the latest
/// acknowledgements, and behind one old task there can be millions of removed messages.
const REACH: u64 = 16_384;

/// Whether these consumers may have phantoms that can be cleared. With replicas, a message that
/// one server lacks may still be on the others.
pub async fn are_possible(streams: &Streams, consumers: &[Info]) -> Result<bool> {
    let is_lone = |it: &Info| it.cluster.as_ref().is_none_or(|it| it.replicas.is_empty());
    let is_old = !streams.connection.client().await?.is_server_compatible(2, 10, 25);
    Ok(is_old && consumers.iter().all(is_lone))
}

/// Acknowledges each recent message that is gone, since NATS does not say which it awaits.
/// Returns how many messages it has read.
pub async fn clear(streams: &Streams, stream: Stream, consumer: &Info) -> Result<u32> {
    let (client, mut read) = (streams.connection.client().await?, 0);
    let Info { stream_name, name, delivered, ack_floor, .. } = consumer;
    let last = delivered.stream_sequence.min(streams.count(stream, &[]).await?.last);
    let mut from = last.saturating_sub(REACH).max(ack_floor.stream_sequence) + 1;
    while from <= last {
        // Any subject counts, because an acknowledgement also removes another consumer's message.
        let mut kept = streams.first_from(stream, from).await?;
        // A server that is starting or stopping finds nothing either.
        if kept.is_none() {
            if streams.count(stream, &[]).await?.last < last {
                return Err(away("the stream has gone"));
            }
            kept = streams.first_from(stream, from).await?;
        }
        let kept = kept.map_or(last + 1, |it| it.sequence);
        for gone in from..kept.min(last + 1) {
            // The number of the delivery is 0. A real one could lift the consumer's floor too far.
            let subject = format!("$JS.ACK.{stream_name}.{name}.1.{gone}.0.0.0");
            client.publish(subject, Bytes::new()).await.map_err(away)?;
        }
        (from, read) = (kept + 1, read + 1);
    }
    Ok(read)
}
