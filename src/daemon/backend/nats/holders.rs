//! Asks the other daemons whether one of them still has a message that NATS has handed out again.
//!
//! While NATS is away nobody can renew a message, so afterwards it hands out some whose tasks still
//! run on daemons that are well. Those do not all find NATS again at the same moment.

use std::future::ready;
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use tokio::time::timeout;

use super::backlog::Backlog;
use super::connection::{AGAIN, away};
use super::streams::{Stream, Streams};
use crate::daemon::task::{Result, Timestamp};

/// How often a question is sent, and how long each waits for the next. Only a daemon that has the
/// message answers.
const ASK: (usize, Duration) = (5, Duration::from_millis(100));
/// The longest that the others get to find NATS again, after this daemon has.
const RETURN: Duration = Duration::from_secs(10);
const SUBJECT: &str = "holder";

/// Whether a daemon has the message, apart from the machine that is left out.
pub async fn is_held(streams: &Streams, message: u64, left_out: Option<u64>) -> Result<bool> {
    let client = streams.connection.client().await?;
    let question = Bytes::from(serde_json::to_vec(&(left_out, message)).expect("it is plain data"));
    let inbox = client.new_inbox();
    let mut answers = client.subscribe(inbox.clone()).await.map_err(away)?;
    for _ in 0..ASK.0 {
        let subject = streams.hint_subject(SUBJECT);
        client.publish_with_reply(subject, inbox.clone(), question.clone()).await.map_err(away)?;
        // NATS itself answers, with a status, if nobody listens.
        let mut from_daemons = answers.by_ref().filter(|answer| ready(answer.status.is_none()));
        if let Ok(Some(_)) = timeout(ASK.1, from_daemons.next()).await {
            return Ok(true);
        }
    }
    // Silence says nothing if the connection has ended meanwhile.
    streams.connection.client().await.map(|_| false)
}

/// Whether an absence of NATS may be why a message has come again. Far more often it was just handed
/// back for want of room, and a question about each of those would keep the workers idle.
pub fn may_follow_outage(backlog: &Backlog, published: Timestamp) -> bool {
    backlog.streams().connection.age() < RETURN
        && Timestamp::now().since(published) >= backlog.ack_waits(Stream::Tasks).0
}

/// How long to leave a message whose task may have started, unless its daemon is gone.
pub async fn time_to_leave(backlog: &Backlog, message: u64) -> Result<Option<Duration>> {
    let streams = backlog.streams();
    let (connection, ack_wait) = (&streams.connection, streams.connection.settings.ack_wait);
    // A daemon that was not yet back when the questions began may have missed them.
    let left = || ack_wait.min(RETURN).checked_sub(connection.age());
    let before = left();
    if is_held(streams, message, Some(backlog.share.id)).await? {
        return Ok(Some(ack_wait));
    }
    Ok(left().or(before))
}

/// Answers for the messages that this daemon `has`, for as long as it runs.
pub async fn answer(streams: &Streams, machine: u64, has: impl Fn(u64) -> bool) {
    loop {
        if let Ok(client) = streams.connection.client().await
            && let Ok(mut questions) = client.subscribe(streams.hint_subject(SUBJECT)).await
        {
            while let Some(question) = questions.next().await {
                if let Ok((left_out, message)) =
                    serde_json::from_slice::<(Option<u64>, u64)>(&question.payload)
                    && let Some(reply) = question.reply
                    && left_out != Some(machine)
                    && has(message)
                {
                    let _ = client.publish(reply, Default::default()).await;
                }
            }
        }
        tokio::time::sleep(AGAIN).await;
    }
}
