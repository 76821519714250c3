//! The coordinator's rounds of the keys and the names. They finish what a daemon that died left half
//! done, bring new limits to the lines that stand still, and remove the records that nothing needs.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_nats::jetstream::message::StreamMessage;
use futures_util::{StreamExt, stream};
use tokio::time::sleep;

use super::backlog::Backlog;
use super::line_lock::LOCK;
use super::lines::{AT_ONCE, Lines};
use super::names::{DRAFT, NAME, Name};
use super::notes::is_retained;
use super::record::Record;
use super::streams::{LINE, Stream};
use crate::daemon::task::Result;

/// The least wait between two rounds of the lines, and of the records. The second is also the
/// longest wait between rounds of the lines.
const LOOK: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(10));
/// A round is followed by a pause this long for each thing that it looked at in vain. The round's
/// own time is no guide: it is longest after a fault, which is when the next is needed most.
pub const REST: Duration = Duration::from_millis(5);
/// A record is left alone for this long, since a submit that is under way may count on it.
pub const GRACE: Duration = Duration::from_secs(120);

pub async fn keep_tidy(backlog: Arc<Backlog>, lines: Arc<Lines>) {
    let is_leading = || backlog.share.coordinator.lock().is_leading();
    let mend = async {
        loop {
            let mut count = 0;
            if is_leading()
                && let Ok(subjects) =
                    backlog.streams().subjects(Stream::Tasks, &format!("{LINE}.*")).await
            {
                count = subjects.len() as u32;
                let mend = |subject: String| {
                    let lines = &lines;
                    async move { drop(lines.mend(&subject).await) }
                };
                stream::iter(subjects.into_keys()).for_each_concurrent(AT_ONCE, mend).await;
            }
            sleep((REST * count).clamp(LOOK.0, LOOK.1)).await;
        }
    };
    let clear = async {
        loop {
            let in_vain = if is_leading() { clear(&backlog, &lines).await.ok() } else { None };
            sleep(LOOK.1.max(REST * in_vain.unwrap_or_default())).await;
        }
    };
    tokio::join!(mend, clear);
}

/// Returns how many of the records are still needed.
async fn clear(backlog: &Backlog, lines: &Lines) -> Result<u32> {
    let (streams, mut from, mut in_vain) = (backlog.streams(), 1, 0);
    while let Some(message) = streams.next(Stream::Lines, ">", from).await?
        && SystemTime::from(message.time).elapsed().is_ok_and(|age| age > GRACE)
    {
        let seq = message.sequence;
        if is_needed(backlog, lines, message).await? {
            in_vain += 1;
        } else {
            streams.delete(Stream::Lines, seq).await?;
        }
        from = seq + 1;
    }
    Ok(in_vain)
}

async fn is_needed(backlog: &Backlog, lines: &Lines, message: StreamMessage) -> Result<bool> {
    let (streams, notes) = (backlog.streams(), &backlog.notes);
    let subject = &message.subject[streams.subject(Stream::Lines, "").len()..];
    match subject.split('.').next() {
        Some(LINE) => {
            lines.mend(subject).await?;
            Ok(streams.get(Stream::Lines, message.sequence).await?.is_some())
        }
        Some(NAME) => {
            let retain = backlog.wanted.load().service.retain;
            let can_be_retried =
                |it: &Record| it.task.can_be_retried() && is_retained(&it.task, retain);
            Name::at(notes, subject.into()).is_in_use(can_be_retried).await
        }
        Some(DRAFT) => match Record::decode(message.payload).and_then(|it| Name::of(notes, &it)) {
            Some(name) => name.needs(message.sequence).await,
            None => Ok(true),
        },
        Some(LOCK) => Ok(false),
        _ => Ok(true),
    }
}
