//! Asks the other daemons whether one of them still has a message that NATS has handed out again.
//!
//! While NATS is away nobody can renew a message, so afterwards it hands out some whose tasks still
//! run on daemons that are well.

use std::time::Duration;

use async_nats::Request;
use futures_util::StreamExt;

use super::connection::AGAIN;
use super::streams::Streams;

/// How long a question waits. Only a daemon that has the message answers.
const PATIENCE: Duration = Duration::from_millis(500);
const SUBJECT: &str = "holder";

/// Whether a daemon has the message, apart from the machine that is left out.
pub async fn is_held(streams: &Streams, message: u64, left_out: Option<u64>) -> bool {
    let Ok(client) = streams.connection.client().await else { return false };
    let question = serde_json::to_vec(&(left_out, message)).expect("it is plain data");
    // With an inbox of its own, a request that nobody answers leaves nothing behind.
    let request = Request::new().inbox(client.new_inbox()).timeout(Some(PATIENCE));
    client
        .send_request(streams.hint_subject(SUBJECT), request.payload(question.into()))
        .await
        .is_ok()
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
