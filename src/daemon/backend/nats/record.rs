//! A shared task as NATS stores it: a line of JSON, then its output, then its payload.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use sha2::{Digest, Sha256};

use crate::daemon::backend::format_1;
use crate::daemon::backend::interface::NewTask;
use crate::daemon::task::{
    Idempotency, Task, TaskError, TaskId, TaskState, Timestamp, Wait, input_of,
};

/// The format that this version writes. Records of format 1 do not give their number.
const FORMAT: u32 = 2;
/// The most bytes that the JSON and NATS's headers need, once the error and stderr are cut.
pub const HEAD_ROOM: usize = 16 << 10;
/// The characters of an error that are kept when room is short.
const SHORT_ERROR: usize = 512;

/// Both a message in the backlog and a note on what has become of its task.
#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    format: u32,
    pub task: Task,
    /// The message in the backlog that stands for the task. Any other of its messages is stale.
    #[serde(default)]
    pub message: u64,
    /// A message that gets a higher number than this found the backlog full, and is void.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limit: Option<u64>,
    /// In a message that takes over from an earlier one: the note that was the last until then.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub after: Option<u64>,
    /// The outcome's note that it was last retried from, which tells its lives apart.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub life: Option<u64>,
    /// The number of the record of its `unique` name, as its submitter found it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name_after: Option<u64>,
    /// The hashes of its idempotency key and its payload.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub idempotency: Option<(String, String)>,
    /// Whether NATS has lost its message, and with that its payload.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_lost: bool,
    /// In the note of a running task: who runs it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub holder: Option<Holder>,
    #[serde(default)]
    output_bytes: usize,
    #[serde(skip)]
    pub output: Bytes,
    #[serde(skip)]
    pub payload: Bytes,
}

/// What a machine's next daemon needs to hand a message back for one that has died.
#[derive(Clone, Serialize, Deserialize)]
pub struct Holder {
    pub machine: u64,
    /// The subject on which this delivery of the message is answered.
    pub reply: String,
}

impl Record {
    /// A new task. Its id is complete once it is [stored](Self::stored_as).
    /// Its payload is left out until it has a place in the backlog.
    pub fn new(pool: &str, new: NewTask, idempotency: Option<Idempotency>) -> Self {
        let id = TaskId::unstored(pool, fastrand::u64(..));
        Self {
            format: FORMAT,
            task: Task::new(id, pool.into(), new.options, Wait::new(Timestamp::now(), new.delay)),
            message: 0,
            limit: None,
            after: None,
            life: None,
            name_after: None,
            idempotency: idempotency.map(|both| (hex(both.key), hex(both.digest))),
            is_lost: false,
            holder: None,
            output_bytes: 0,
            output: Bytes::new(),
            payload: Bytes::new(),
        }
    }

    /// Completes a message with its number in the backlog. `None` if that makes it void.
    pub fn stored_as(mut self, message: u64) -> Option<Self> {
        if self.after.is_none() {
            self.task.id = self.task.id.stored_as(message);
        }
        self.message = message;
        self.limit.take().is_none_or(|limit| message <= limit).then_some(self)
    }

    /// Reads a record of this format or an earlier one.
    pub fn decode(body: Bytes) -> Option<Self> {
        let line = &body[..memchr::memchr(b'\n', &body)?];
        let record = serde_json::from_slice(line).ok().or_else(|| Self::from_format_1(line));
        let mut record = record.filter(|record| record.format == FORMAT)?;
        record.payload = body.slice(line.len() + 1..);
        let fits = record.output_bytes <= record.payload.len();
        record.output = fits.then(|| record.payload.split_to(record.output_bytes))?;
        Some(record)
    }

    /// Format 1 differs only in its task.
    fn from_format_1(line: &[u8]) -> Option<Self> {
        let mut fields: Map<String, Value> = serde_json::from_slice(line).ok()?;
        fields.entry("format").or_insert(FORMAT.into());
        fields.insert("task".into(), serde_json::to_value(format_1::task(line)?).ok()?);
        serde_json::from_value(fields.into()).ok()
    }

    /// As a message for the backlog.
    pub fn as_message(&mut self, most: usize) -> Bytes {
        self.encode(true, most)
    }

    /// As a note. Only one that has ended holds the payload, as it has no message any more.
    pub fn as_note(&mut self, most: usize) -> Bytes {
        self.encode(self.task.has_ended() && self.task.needs_payload(), most)
    }

    /// To fit in `most` bytes it drops the log's copy of the output's end, then cuts the output,
    /// and then stderr and the error.
    fn encode(&mut self, with_payload: bool, most: usize) -> Bytes {
        self.holder.take_if(|_| !matches!(self.task.state, TaskState::Running { .. }));
        // For the headers.
        let most = most.saturating_sub(256);
        let payload = if with_payload { self.payload.clone() } else { Bytes::new() };
        loop {
            self.output_bytes = self.output.len();
            let mut body = Vec::with_capacity(512 + self.output.len() + payload.len());
            serde_json::to_writer(&mut body, self).expect("a record is plain data");
            let over = (body.len() + 1 + self.output.len() + payload.len()).saturating_sub(most);
            let Task { state, error, stderr, output_end, .. } = &mut self.task;
            let long = error.as_ref().and_then(|error| error.char_indices().nth(SHORT_ERROR));
            if over > 0 && output_end.is_some() {
                *output_end = None;
            } else if over > 0 && !self.output.is_empty() {
                self.output.truncate(self.output.len().saturating_sub(over));
                if let TaskState::Ended { output_cut, .. } = state {
                    *output_cut = true;
                }
            } else if over > 0 && (stderr.is_some() || long.is_some()) {
                *stderr = None;
                if let Some(((at, _), error)) = long.zip(error.as_mut()) {
                    error.truncate(at);
                }
            } else {
                body.push(b'\n');
                body.extend_from_slice(&self.output);
                body.extend_from_slice(&payload);
                return body.into();
            }
        }
    }

    /// The task as it stands by this machine's clock. The record must have its payload, if any is kept.
    pub fn into_task(mut self) -> Task {
        self.task.input = self.task.needs_payload().then(|| input_of(&self.payload));
        if self.task.state.wait().is_some_and(|wait| wait.due <= Timestamp::now()) {
            self.task.come_due();
        }
        self.task
    }
}

pub fn unreadable() -> TaskError {
    TaskError::Unreadable("NATS holds a record that this version of hotpool cannot read".into())
}

/// As much of a hash as a subject needs.
pub fn hex(hash: [u8; 32]) -> String {
    hash[..20].iter().map(|byte| format!("{byte:02x}")).collect()
}

/// A user's text as one token of a subject.
pub fn digest(text: &str) -> String {
    hex(Sha256::digest(text).into())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Error;
    use crate::daemon::task::{Options, OutputEnd};

    #[test]
    fn the_largest_payload_survives_whatever_its_task_printed() {
        let (most, payload) = (1 << 20, Bytes::from(vec![b'\n'; (1 << 20) - HEAD_ROOM]));
        let unique = Options::largest().key;
        let new =
            NewTask { options: Options { unique, ..Options::largest() }, ..NewTask::default() };
        let mut record = Record::new(&"p".repeat(128), new, None);
        record.task.abandon(&Error::Failed, Timestamp::now());
        (record.task.error, record.task.stderr) =
            (Some("\u{1}".repeat(most)), Some("é".repeat(most)));
        (record.payload, record.output) = (payload.clone(), payload.clone());
        let body = record.as_note(most);
        assert!(body.len() <= most);
        let read = Record::decode(body).unwrap();
        assert!(read.payload == payload && read.task == record.task);
        assert!(matches!(read.task.state, TaskState::Ended { output_cut: true, .. }));
    }

    #[test]
    fn the_end_that_is_kept_for_the_log_gives_way_to_the_output() {
        let mut record = Record::new("p", NewTask::default(), None);
        record.task.abandon(&Error::Failed, Timestamp::now());
        record.task.output_end = Some(Box::new(OutputEnd { skipped: 1, text: "e".repeat(6000) }));
        record.output = vec![b'o'; 6000].into();
        let read = Record::decode(record.as_note(10_000)).unwrap();
        assert_eq!((read.output.len(), read.task.output_end), (6000, None));
    }

    #[test]
    fn a_record_of_a_later_format_is_not_misread() {
        let body = Record::new("p", NewTask::default(), None).as_message(1 << 20);
        let later = str::from_utf8(&body).unwrap().replace(r#""format":2"#, r#""format":3"#);
        assert!(Record::decode(body).is_some() && Record::decode(later.into()).is_none());
    }
}
