//! Tells the other daemons of a pool what its tasks print and report here. None of it is stored.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_nats::{Client, Message, Request};
use futures_util::StreamExt;
use serde::{Deserialize, Serialize};
use tokio::time::{MissedTickBehavior, interval, sleep};

use super::connection::AGAIN;
use super::streams::Streams;
use crate::daemon::live::{Cursor, Live, Piece};
use crate::daemon::task::TaskId;

/// How long a question waits. Only a daemon that has news answers.
const PATIENCE: Duration = Duration::from_millis(500);
/// How long a daemon keeps a log after a question about it, in case another follows.
const KEEP: Duration = Duration::from_secs(5);
/// How often progress is sent, while any task has some.
const REPORT: Duration = Duration::from_secs(1);
/// The most tasks in one report, which keeps it within NATS's default `max_payload`.
const PER_REPORT: usize = 200;

#[derive(Serialize, Deserialize)]
struct Question {
    task: TaskId,
    /// The log that the asker reads itself.
    own: u64,
    /// By log, how far it has come.
    cursors: BTreeMap<u64, Cursor>,
}

fn subject(streams: &Streams, word: &str) -> String {
    format!("{}.{}.live.{word}", streams.connection.settings.prefix, streams.pool)
}

fn encode(value: &impl Serialize) -> bytes::Bytes {
    serde_json::to_vec(value).expect("it is plain data").into()
}

/// More of a task's log, if another daemon has any.
pub async fn ask(
    streams: &Streams,
    task: &TaskId,
    own: u64,
    cursors: &BTreeMap<u64, Cursor>,
) -> Option<Piece> {
    let client = streams.connection.client().await.ok()?;
    let question = encode(&Question { task: task.clone(), own, cursors: cursors.clone() });
    // With an inbox of its own, a request that nobody answers leaves nothing behind.
    let request = Request::new().inbox(client.new_inbox()).timeout(Some(PATIENCE));
    let answer = client.send_request(subject(streams, "log"), request.payload(question)).await;
    serde_json::from_slice(&answer.ok()?.payload).ok()
}

/// Answers questions and trades reports, for as long as the daemon runs.
pub async fn serve(streams: Streams, live: Arc<Live>) {
    loop {
        if let Ok(client) = streams.connection.client().await {
            attend(client, &streams, &live).await;
        }
        sleep(AGAIN).await;
    }
}

async fn attend(client: &Client, streams: &Streams, live: &Live) -> Option<()> {
    let mut questions = client.subscribe(subject(streams, "log")).await.ok()?;
    let mut reports = client.subscribe(subject(streams, "progress")).await.ok()?;
    let mut ticks = interval(REPORT);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let is_ours = |id: &str| id.split_once('.').is_some_and(|(pool, _)| pool == streams.pool);
    loop {
        tokio::select! {
            question = questions.next() => drop(answer(client, live, question?).await),
            report = reports.next() => {
                live.progress.hear(serde_json::from_slice(&report?.payload).unwrap_or_default());
            }
            _ = ticks.tick() => {
                live.progress.forget_older_than(2 * REPORT);
                for report in live.progress.here(is_ours).chunks(PER_REPORT) {
                    streams.connection.hint(subject(streams, "progress"), encode(&report)).await;
                }
            }
        }
    }
}

async fn answer(client: &Client, live: &Live, message: Message) -> Option<()> {
    let Question { task, own, cursors } = serde_json::from_slice(&message.payload).ok()?;
    let watch = live.logs.watch(&task.0);
    let name = Some(watch.name()).filter(|name| *name != own)?;
    let piece = watch.look(cursors.get(&name).copied());
    tokio::spawn(async move {
        sleep(KEEP).await;
        drop(watch);
    });
    client.publish(message.reply?, encode(&piece?)).await.ok()
}
