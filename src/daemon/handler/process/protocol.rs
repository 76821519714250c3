//! The lines that pass between the daemon and a worker process. No I/O happens here.

use std::borrow::Cow;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::daemon::handler::capture::Captured;
use crate::daemon::handler::outcome::{Outcome, Reply, Request};

/// The characters kept of a worker's error.
const MAX_ERROR: usize = 4096;

/// The longest line that can hold `max_output` bytes: JSON spends up to six bytes on one.
pub fn max_line(max_output: usize) -> usize {
    max_output.saturating_mul(6).saturating_add(64 * 1024)
}

/// Appends a task's line.
pub fn encode(request: &Request<'_>, line: &mut Vec<u8>) {
    #[derive(Serialize)]
    struct Task<'a> {
        id: &'a str,
        attempt: u32,
        #[serde(skip_serializing_if = "Option::is_none")]
        payload: Option<&'a str>,
        #[serde(skip_serializing_if = "Option::is_none")]
        payload_base64: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        traceparent: Option<&'a str>,
        #[serde(skip_serializing_if = "Option::is_none")]
        tracestate: Option<&'a str>,
    }
    let Request { id, attempt, options, .. } = *request;
    let (traceparent, tracestate) = (options.traceparent.as_deref(), options.tracestate.as_deref());
    let payload = str::from_utf8(&request.payload).ok();
    let payload_base64 = payload.is_none().then(|| STANDARD.encode(&request.payload));
    let task = Task { id, attempt, payload, payload_base64, traceparent, tracestate };
    serde_json::to_writer(&mut *line, &task).expect("strings and numbers always serialise");
    line.push(b'\n');
}

/// Splits a stream into lines, keeping at most `limit` bytes of each.
pub struct Lines {
    /// Append what is read here.
    pub buffer: Vec<u8>,
    /// Where the next line starts.
    start: usize,
    /// How much of it is known to hold no line break.
    searched: usize,
    /// Whether its head has been given out already, as too long.
    skipping: bool,
    pub limit: usize,
}

#[derive(Debug, Clone, Copy)]
pub struct Line<'a> {
    pub text: &'a [u8],
    /// Whether `text` is only the head of a line that was too long.
    pub cut: bool,
}

impl Lines {
    pub fn new(limit: usize) -> Self {
        Self { buffer: Vec::new(), start: 0, searched: 0, skipping: false, limit }
    }

    /// The next line, or `None` when more must be read.
    pub fn pop(&mut self) -> Option<Line<'_>> {
        loop {
            let (start, rest) = (self.start, &self.buffer[self.start..]);
            let found = memchr::memchr(b'\n', &rest[self.searched..]);
            let length = found.map_or(rest.len(), |at| self.searched + at);
            if found.is_none() && (length == 0 || length <= self.limit && !self.skipping) {
                self.buffer.drain(..start);
                (self.start, self.searched) = (0, length);
                return None;
            }
            (self.start, self.searched) = (start + length + usize::from(found.is_some()), 0);
            if !std::mem::replace(&mut self.skipping, found.is_none()) {
                let text = &self.buffer[start..start + length.min(self.limit)];
                return Some(Line { text, cut: length > self.limit });
            }
        }
    }

    /// Ends a last line that has no line break.
    pub fn close(&mut self) {
        if self.buffer[self.start..].last().is_some_and(|&last| last != b'\n') {
            self.buffer.push(b'\n');
        }
    }

    /// Gives back the memory of a long line.
    pub fn relax(&mut self, capacity: usize) {
        if self.start == self.buffer.len() {
            self.buffer.clear();
            self.start = 0;
            self.buffer.shrink_to(capacity);
        }
    }
}

impl<'a> Line<'a> {
    /// The line, if it opens as a JSON object.
    fn object(self) -> Option<&'a [u8]> {
        let text = self.text.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(self.text).trim_ascii_start();
        text.starts_with(b"{").then_some(text)
    }

    pub fn is_ready(self) -> bool {
        #[derive(Deserialize)]
        struct Greeting {
            ready: bool,
        }
        let greeting = self.object().and_then(|text| serde_json::from_slice(text).ok());
        matches!(greeting, Some(Greeting { ready: true }))
    }

    /// What the line says about task `id`.
    pub fn read(self, id: &str, max_output: usize) -> Said {
        let Some(text) = self.object() else { return Said::Nothing };
        if self.cut {
            let error =
                format!("the worker's reply is far longer than max_output, {max_output} bytes");
            return Said::Garbled(error);
        }
        match serde_json::from_slice::<Answer>(text) {
            Ok(answer) if answer.id == id => match answer.into_reply(max_output) {
                Ok(reply) => Said::Reply(reply),
                Err(error) => Said::Reply(Outcome::Fatal(error.into()).into()),
            },
            // Logging a mangled reply as chatter would leave its task waiting for another.
            Err(error) if String::from_utf8_lossy(text).contains(&format!("\"{id}\"")) => {
                match serde_json::from_slice::<serde_json::Value>(text) {
                    Ok(object) if object["id"] != id => Said::Nothing,
                    _ => Said::Garbled(format!(
                        "the worker's reply is not valid, at column {}",
                        error.column()
                    )),
                }
            }
            _ => Said::Nothing,
        }
    }
}

#[derive(Debug)]
pub enum Said {
    Reply(Reply),
    /// The line was meant as the reply, and cannot be read.
    Garbled(String),
    /// The line is for the log.
    Nothing,
}

#[derive(Deserialize)]
struct Answer<'a> {
    #[serde(borrow)]
    id: Cow<'a, str>,
    output: Option<&'a RawValue>,
    output_base64: Option<String>,
    error: Option<&'a RawValue>,
    retry: Option<bool>,
}

impl Answer<'_> {
    fn into_reply(self, max_output: usize) -> Result<Reply, &'static str> {
        let bytes = match (self.output, self.output_base64) {
            (Some(output), _) => text(output).ok_or("the worker's output is not Unicode")?.into(),
            (None, Some(encoded)) => {
                STANDARD.decode(encoded).map_err(|_| "the worker's output_base64 is not base64")?
            }
            (None, None) => Vec::new(),
        };
        let mut output = Captured { bytes, cut: false };
        output.keep_first(max_output);
        output.bytes.shrink_to_fit();
        let outcome = self.error.map_or(Outcome::Succeeded, |error| {
            let error = text(error).unwrap_or_else(|| error.get().to_owned());
            let error = error.chars().take(MAX_ERROR).collect();
            Outcome::Reported { error, retry: self.retry != Some(false) }
        });
        Ok(Reply { output, ..outcome.into() })
    }
}

/// A string's content, or any other value as the worker wrote it.
fn text(value: &RawValue) -> Option<String> {
    match value.get() {
        quoted if quoted.starts_with('"') => serde_json::from_str(quoted).ok(),
        other => Some(other.to_owned()),
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    fn read(text: &str) -> Said {
        Line { text: text.as_bytes(), cut: false }.read("t1", 8)
    }

    fn reply(text: &str) -> (Outcome, String) {
        let Said::Reply(reply) = read(text) else { panic!("{text} is no reply") };
        (reply.outcome, String::from_utf8(reply.output.bytes).unwrap())
    }

    #[test]
    fn replies_are_read_as_workers_write_them() {
        let done = |output: &str| (Outcome::Succeeded, output.to_owned());
        assert_eq!(reply(r#"{"id":"t1"}"#), done(""));
        assert_eq!(reply("\u{feff} {\"output\": \"a\\nb\", \"id\": \"t1\"}\r"), done("a\nb"));
        assert_eq!(reply(r#"{"id":"t1","output":[1, 2],"error":null}"#), done("[1, 2]"));
        assert_eq!(reply(r#"{"id":"t1","output_base64":"aGk="}"#), done("hi"));
        assert_eq!(reply(r#"{"id":"t1","output":"0123456789"}"#), done("01234567"));
        assert_eq!(
            reply(r#"{"id":"t1","error":"no"}"#).0,
            Outcome::Reported { error: "no".into(), retry: true }
        );
        let refusal = r#"{"id":"t1","error":"no","retry":false}"#;
        assert_eq!(reply(refusal).0, Outcome::Reported { error: "no".into(), retry: false });
        assert!(matches!(reply(r#"{"id":"t1","output":"\udc80"}"#).0, Outcome::Fatal(_)));
    }

    #[test]
    fn chatter_is_told_from_a_mangled_reply() {
        for chatter in ["", "t1", r#"["t1"]"#, r#"{"id":"t0"}"#, r#"{"task":"t1"}"#, "{'id': 't1'}"]
        {
            assert!(matches!(read(chatter), Said::Nothing), "{chatter}");
        }
        for mangled in [r#"{"id":"t1","output":NaN}"#, r#"{"id":"t1","retry":"no"}"#] {
            assert!(matches!(read(mangled), Said::Garbled(_)), "{mangled}");
        }
    }

    proptest! {
        #![proptest_config(Config {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Config::default()
        })]

        #[test]
        fn lines_do_not_depend_on_how_reads_fall_and_memory_is_bounded(
            reads in vec(vec(prop_oneof![1 => Just(b'\n'), 9 => any::<u8>()], 0..40), 0..20),
            limit in 1..30_usize,
        ) {
            let (mut lines, mut got) = (Lines::new(limit), Vec::new());
            for read in reads.iter().map(Some).chain([None]) {
                match read {
                    Some(read) => lines.buffer.extend(read),
                    None => lines.close(),
                }
                while let Some(line) = lines.pop() {
                    got.push((line.text.to_vec(), line.cut));
                    lines.relax(0);
                }
                prop_assert!(lines.buffer.len() <= limit);
            }
            let stream = reads.concat();
            let expected = stream.split_inclusive(|&byte| byte == b'\n').map(|line| {
                let line = line.strip_suffix(b"\n").unwrap_or(line);
                (line[..line.len().min(limit)].to_vec(), line.len() > limit)
            });
            prop_assert_eq!(got, expected.collect::<Vec<_>>());
        }

        #[test]
        fn a_damaged_reply_never_panics_or_passes_the_cap(
            output in any::<String>(),
            damage in vec((any::<prop::sample::Index>(), any::<u8>()), 0..3),
        ) {
            let mut text = serde_json::json!({ "id": "t1", "output": output }).to_string().into_bytes();
            for (place, byte) in &damage {
                *place.get_mut(&mut text) = *byte;
            }
            let line = Line { text: &text, cut: false };
            prop_assert!(!line.is_ready());
            match line.read("t1", 16) {
                Said::Reply(reply) if damage.is_empty() => {
                    prop_assert_eq!(&reply.output.bytes, &output.as_bytes()[..output.len().min(16)]);
                    prop_assert_eq!(reply.output.cut, output.len() > 16);
                }
                Said::Reply(reply) => prop_assert!(reply.output.bytes.len() <= 16),
                _ => prop_assert!(!damage.is_empty()),
            }
        }

        #[test]
        fn any_payload_reaches_the_worker_whole_on_one_line(
            payload in prop_oneof![any::<String>().prop_map(Vec::from), any::<Vec<u8>>()],
        ) {
            let (id, attempt, payload) = ("t1", 1, bytes::Bytes::from(payload));
            let request = Request { id, attempt, payload, options: &Default::default(), timeout: None };
            let mut line = Vec::new();
            encode(&request, &mut line);
            prop_assert_eq!(line.iter().position(|&byte| byte == b'\n'), Some(line.len() - 1));
            let task: serde_json::Value = serde_json::from_slice(&line).unwrap();
            let received = match task["payload"].as_str() {
                Some(text) => text.into(),
                None => STANDARD.decode(task["payload_base64"].as_str().unwrap()).unwrap(),
            };
            prop_assert_eq!(received, request.payload);
        }
    }
}
