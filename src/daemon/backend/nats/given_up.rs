//! Deliveries that were given up. They lie among the notes, and so go as retention takes those.
//!
//! An entry is a line of JSON that says what happened, and then the outcome's record.

use async_nats::jetstream::message::PublishMessage;
use bytes::Bytes;

use super::record::Record;
use super::streams::{Stream, Streams};
use crate::daemon::backend::interface::GivenUp;
use crate::daemon::task::Result;

/// Their subject among the notes. No task's id is a single token.
const SUBJECT: &str = "undelivered";

pub async fn keep(streams: &Streams, what: &GivenUp, mut outcome: Record) -> Result<()> {
    let mut body = serde_json::to_vec(what).expect("it is plain data");
    body.push(b'\n');
    body.extend(outcome.as_note(streams.max_message().await?.saturating_sub(body.len())));
    let entry = PublishMessage::build().payload(body.into());
    streams.append((Stream::Notes, SUBJECT), entry).await
}

fn decode(body: Bytes) -> Option<(GivenUp, Bytes)> {
    let end = memchr::memchr(b'\n', &body)?;
    Some((serde_json::from_slice(&body[..end]).ok()?, body.slice(end + 1..)))
}

pub async fn list(streams: &Streams, mut after: u64, limit: usize) -> Result<Vec<(u64, GivenUp)>> {
    let mut found = Vec::new();
    while found.len() < limit
        && let Some(entry) = streams.next(Stream::Notes, SUBJECT, after.saturating_add(1)).await?
    {
        after = entry.sequence;
        found.extend(decode(entry.payload).map(|(what, _)| (after, what)));
    }
    Ok(found)
}

pub async fn resend(streams: &Streams, seq: u64) -> Result<bool> {
    let entry = streams.get(Stream::Notes, seq).await?;
    let Some((what, outcome)) = entry.and_then(|entry| decode(entry.payload)) else {
        return Ok(false);
    };
    let message = PublishMessage::build().payload(outcome).message_id(format!("{SUBJECT}.{seq}"));
    streams.append((Stream::Callbacks, &what.callback), message).await?;
    streams.delete(Stream::Notes, seq).await.map(|()| true)
}
