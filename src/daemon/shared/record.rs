//! A shared task as NATS stores it: a line of JSON, then its output, then its payload.

use std::time::{Duration, SystemTime};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::daemon::journal::{Idempotency, Row};
use crate::daemon::wire::{State, Task, Timestamp};

/// The most bytes that the JSON and NATS's headers need, once the error and stderr are cut.
pub const HEAD_ROOM: usize = 16 << 10;
/// The characters of an error that are kept when room is short.
const SHORT_ERROR: usize = 512;

/// A task's id, `POOL.NONCE.N`. It was first stored as message N of its pool's backlog.
#[derive(Clone, Copy)]
pub struct Id<'a> {
    pub text: &'a str,
    pub pool: &'a str,
    pub origin: u64,
}

impl<'a> Id<'a> {
    /// `None` for any other text, such as the id of a journalled task.
    pub fn parse(text: &'a str) -> Option<Self> {
        let (pool, rest) = text.split_once('.')?;
        let (nonce, origin) = rest.split_once('.')?;
        let origin = origin.parse().ok().filter(|origin| *origin > 0)?;
        (is_name(pool) && is_name(nonce)).then_some(Self { text, pool, origin })
    }
}

/// Whether a text can stand in a subject as one token, and match only itself.
pub fn is_name(text: &str) -> bool {
    let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
    (1..=128).contains(&text.len()) && text.bytes().all(plain)
}

/// Both a message in the backlog and a note on what has become of its task.
#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    pub task: Task,
    /// The message in the backlog that stands for the task. Any other of its messages is stale.
    #[serde(default, skip_serializing_if = "is_default")]
    pub message: u64,
    /// A message that gets a higher number than this found the backlog full, and is void.
    #[serde(default, skip_serializing_if = "is_default")]
    pub limit: Option<u64>,
    /// In a message that takes over from an earlier one: the note that was the last until then.
    #[serde(default, skip_serializing_if = "is_default")]
    pub after: Option<u64>,
    /// When it last joined the backlog, if not when it was accepted.
    #[serde(default, skip_serializing_if = "is_default")]
    pub queued_at: Option<Timestamp>,
    /// Times in a row that a daemon died while it ran.
    #[serde(default, skip_serializing_if = "is_default")]
    pub crashes: u32,
    #[serde(default, skip_serializing_if = "is_default")]
    pub cancelling: bool,
    /// The hashes of its idempotency key and its payload.
    #[serde(default, skip_serializing_if = "is_default")]
    pub idempotency: Option<(String, String)>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub content_type: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub traceparent: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    output_bytes: usize,
    #[serde(skip)]
    pub output: Bytes,
    #[serde(skip)]
    pub payload: Bytes,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl Record {
    /// A new task. Its id is complete once it is [stored](Self::stored_as).
    pub fn new(pool: &str, row: Row, delay: Duration, idempotency: Option<Idempotency>) -> Self {
        let mut task = row.task(format!("{pool}.{:012x}", fastrand::u64(..1 << 48)), pool);
        if !delay.is_zero() {
            (task.state, task.due_at) = (State::Scheduled, Some(from_now(delay)));
        }
        let hex = |hash: [u8; 32]| hash[..20].iter().map(|byte| format!("{byte:02x}")).collect();
        Self {
            task,
            message: 0,
            limit: None,
            after: None,
            queued_at: None,
            crashes: 0,
            cancelling: false,
            idempotency: idempotency.map(|both| (hex(both.key), hex(both.digest))),
            content_type: row.content_type,
            traceparent: row.traceparent,
            output_bytes: 0,
            output: Bytes::new(),
            payload: row.payload,
        }
    }

    /// Completes a message with its number in the backlog. `None` if that makes it void.
    pub fn stored_as(mut self, message: u64) -> Option<Self> {
        if self.after.is_none() {
            self.task.id = format!("{}.{message}", self.task.id);
        }
        self.message = message;
        self.limit.take().is_none_or(|limit| message <= limit).then_some(self)
    }

    pub fn decode(body: Bytes) -> Option<Self> {
        let line = body.iter().position(|byte| *byte == b'\n')?;
        let mut record: Self = serde_json::from_slice(&body[..line]).ok()?;
        let mut rest = body.slice(line + 1..);
        record.output =
            (record.output_bytes <= rest.len()).then(|| rest.split_to(record.output_bytes))?;
        record.payload = rest;
        Some(record)
    }

    /// As a message for the backlog.
    pub fn as_message(&mut self, most: usize) -> Bytes {
        self.encode(true, most)
    }

    /// As a note. Only one that can be retried needs the payload, as it has no message any more.
    pub fn as_note(&mut self, most: usize) -> Bytes {
        self.encode(self.task.state.is_final() && self.task.state != State::Succeeded, most)
    }

    /// To fit in `most` bytes it cuts the output, and then the stderr and error.
    fn encode(&mut self, with_payload: bool, most: usize) -> Bytes {
        // For the headers.
        let most = most.saturating_sub(256);
        let payload = if with_payload { self.payload.clone() } else { Bytes::new() };
        loop {
            self.output_bytes = self.output.len();
            let mut body = Vec::with_capacity(384 + self.output.len() + payload.len());
            serde_json::to_writer(&mut body, self).expect("a record is plain data");
            let over = (body.len() + 1 + self.output.len() + payload.len()).saturating_sub(most);
            let task = &mut self.task;
            let long = task.error.as_ref().and_then(|error| error.char_indices().nth(SHORT_ERROR));
            if over > 0 && !self.output.is_empty() {
                self.output.truncate(self.output.len().saturating_sub(over));
                task.output_cut = true;
            } else if over > 0 && (task.stderr.is_some() || long.is_some()) {
                task.stderr = None;
                long.map(|cut| cut.0)
                    .zip(task.error.as_mut())
                    .into_iter()
                    .for_each(|(at, error)| error.truncate(at));
            } else {
                body.push(b'\n');
                body.extend_from_slice(&self.output);
                body.extend_from_slice(&payload);
                return body.into();
            }
        }
    }

    /// What is left of its delay or backoff.
    pub fn delay(&self) -> Option<Duration> {
        self.task.due_at?.0.duration_since(SystemTime::now()).ok()
    }

    /// How long it has waited for a worker.
    pub fn waited(&self) -> Duration {
        let since = self.task.due_at.or(self.queued_at).unwrap_or(self.task.accepted_at);
        since.0.elapsed().unwrap_or_default()
    }

    /// The task as it stands now.
    pub fn shown(&self) -> Task {
        let mut task = self.task.clone();
        if task.state == State::Scheduled && self.delay().is_none() {
            (task.state, task.due_at) = (State::Queued, None);
        }
        task
    }

    /// Ends a task that is not running.
    pub fn end(&mut self, (state, error): (State, Option<String>)) {
        let task = &mut self.task;
        (task.state, task.error, task.due_at) = (state, error, None);
        task.ended_at = Some(from_now(Duration::ZERO));
    }
}

/// A moment that is the same after it has been stored.
pub fn from_now(delay: Duration) -> Timestamp {
    let delay = i64::try_from(delay.as_micros().div_ceil(1000)).unwrap_or(i64::MAX);
    Timestamp::from_millis(crate::daemon::journal::now().saturating_add(delay))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::daemon::wire::MAX_NAME;

    #[test]
    fn an_id_cannot_name_more_than_one_subject() {
        assert_eq!(Id::parse("a-b.0f.7").map(|id| (id.pool, id.origin)), Some(("a-b", 7)));
        for text in ["0f-7", "a.*.7", "a.>.7", "a.0f.0", "a.0f.7.1", "a b.0f.7", ".0f.7", "a.\n.7"]
        {
            assert!(Id::parse(text).is_none(), "{text}");
        }
    }

    #[test]
    fn the_largest_payload_survives_whatever_its_task_printed() {
        let (most, name) = (1 << 20, || Some("\u{1}".repeat(MAX_NAME)));
        let payload = Bytes::from(vec![b'\n'; most - HEAD_ROOM]);
        let (class, key, callback, content_type, traceparent) =
            (name(), name(), name(), name(), name());
        let row = Row {
            class,
            key,
            callback,
            content_type,
            traceparent,
            payload: payload.clone(),
            ..Row::default()
        };
        let mut record = Record::new(&"p".repeat(128), row, Duration::MAX, None);
        record.end((State::Failed, Some("\u{1}".repeat(most))));
        (record.task.stderr, record.output) = (Some("é".repeat(most)), payload.clone());
        let body = record.as_note(most);
        assert!(body.len() <= most);
        let read = Record::decode(body).unwrap();
        assert!(read.payload == payload && read.task.output_cut && read.task == record.task);
    }
}
