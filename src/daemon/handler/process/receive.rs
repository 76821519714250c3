//! Tells a worker's messages from the rest of what it prints. No I/O happens here.
//!
//! A message that is taken for chatter leaves its task waiting for ever. So one is also found after
//! text with no line break, or spread over several lines, and one that cannot be read fails its task.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use memchr::{memchr_iter, memmem};
use serde::Deserialize;
use serde_json::error::Category;
use serde_json::value::RawValue;

use super::lines::Line;
use crate::config::parse_duration;
use crate::daemon::handler::capture::Captured;
use crate::daemon::handler::outcome::{Outcome, Reply};
use crate::daemon::live::Progress;

/// The characters kept of a worker's error.
const MAX_ERROR: usize = 4096;
/// The longest pause that `retry_after` can ask for.
const MAX_PAUSE: Duration = Duration::from_secs(300);
/// How often one text is parsed in search of a message, so that the search takes linear time.
const MAX_TRIES: usize = 16;

/// The longest line that can hold `max_output` bytes: JSON spends up to six bytes on one.
pub fn max_line(max_output: usize) -> usize {
    max_output.saturating_mul(6).saturating_add(64 * 1024)
}

#[derive(Debug)]
pub enum Said {
    Ready,
    Reply(Arc<str>, Reply),
    /// News of a task that goes on.
    Note {
        task: Arc<str>,
        progress: Option<Progress>,
        log: Option<String>,
    },
    /// These tasks run as one, so none can be dropped while another is wanted.
    Batch(Vec<Arc<str>>),
    /// A reply that cannot be read, and its task if that can be told.
    Garbled(Option<Arc<str>>, String),
}

/// What a worker may be speaking of.
pub struct Expected<'a, T> {
    pub is_ready: bool,
    /// The tasks that it holds, by id.
    pub tasks: &'a BTreeMap<Arc<str>, T>,
    pub max_output: usize,
}

#[derive(Default)]
pub struct Reader {
    /// The lines so far of an object that has not closed.
    open: Vec<u8>,
    tries: usize,
}

impl Reader {
    /// The part of a line that is for the log, and the message that it holds or completes.
    pub fn read<'a, T>(
        &mut self,
        line: Line<'a>,
        expected: &Expected<'_, T>,
    ) -> (&'a [u8], Option<Said>) {
        let whole = line.text.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(line.text).trim_ascii_end();
        let text = whole.trim_ascii_start();
        let found = if line.cut {
            expected.too_long(text).map(|said| (0, said))
        } else {
            expected.find(text)
        };
        match found {
            Some((at, said)) => {
                if !matches!(said, Said::Note { .. } | Said::Batch(_)) {
                    self.open = Vec::new();
                }
                (&text[..at], Some(said))
            }
            None => (whole, self.gather(whole, expected)),
        }
    }

    /// Follows an object over several lines, as a pretty-printer writes it.
    fn gather<T>(&mut self, line: &[u8], expected: &Expected<'_, T>) -> Option<Said> {
        let is_indented = line.first().is_some_and(u8::is_ascii_whitespace);
        if !is_indented && line.starts_with(b"{") && !line.ends_with(b"}") {
            (self.open, self.tries) = (line.to_vec(), 0);
        } else if self.open.is_empty() {
            self.open.extend(line.ends_with(b"{").then_some(b'{'));
            self.tries = 0;
        } else if self.open.len() + line.len() > max_line(expected.max_output) {
            return expected.too_long(&std::mem::take(&mut self.open));
        } else {
            self.open.push(b'\n');
            self.open.extend_from_slice(line);
            if !is_indented && line.ends_with(b"}") {
                self.tries += 1;
                let said = match serde_json::from_slice::<Message>(&self.open) {
                    Err(error) if error.is_eof() && self.tries < MAX_TRIES => return None,
                    Ok(message) if message.is_echo() => None,
                    Ok(message) => expected.understand(message),
                    Err(error) => expected.garbled(&self.open, &error),
                };
                self.open = Vec::new();
                return said;
            }
        }
        None
    }
}

impl<T> Expected<'_, T> {
    /// The message in a line, and where it starts.
    fn find(&self, text: &[u8]) -> Option<(usize, Said)> {
        let mut garbled = None;
        if text.starts_with(b"{") {
            match serde_json::from_slice(text) {
                Ok(message) => return Some((0, self.understand(message)?)),
                Err(error) => garbled = self.garbled(text, &error).map(|said| (0, said)),
            }
        }
        let starts = memchr_iter(b'{', text).filter(|&at| at > 0 && text.ends_with(b"}"));
        for at in starts.take(MAX_TRIES) {
            match serde_json::from_slice::<Message>(&text[at..]) {
                Ok(message) => {
                    // `started {"id":"…"}` is a log line, and must not pass for a success.
                    let is_quoted = text[at - 1].is_ascii_whitespace() && message.id.is_some();
                    let is_chatter = message.is_echo() || is_quoted && !message.has_result();
                    let said = (!is_chatter).then(|| self.understand(message)).flatten();
                    return said.map(|said| (at, said)).or(garbled);
                }
                Err(error) if garbled.is_none() && has(&text[at..], "output") => {
                    garbled = self.garbled(&text[at..], &error).map(|said| (at, said));
                }
                Err(_) => {}
            }
        }
        garbled
    }

    fn understand(&self, message: Message<'_>) -> Option<Said> {
        let held = |id: &str| self.tasks.get_key_value(id).map(|(id, _)| id.clone());
        if !self.is_ready {
            return message.ready.is_some_and(|ready| ready.get() == "true").then_some(Said::Ready);
        }
        if let Some(id) = message.id.as_deref().and_then(held) {
            let reply = message.into_reply(self.max_output);
            return Some(Said::Reply(
                id,
                reply.unwrap_or_else(|why| Outcome::Fatal(why.into()).into()),
            ));
        }
        if let Some(batch) = message.batch.filter(|_| message.task.is_none()) {
            let ids: Vec<Cow<str>> = serde_json::from_str(batch.get()).ok()?;
            let tasks = Vec::from_iter(ids.iter().filter_map(|id| held(id)));
            return (!tasks.is_empty()).then_some(Said::Batch(tasks));
        }
        let task = held(&text(message.task?)?)?;
        let fraction = message.progress.and_then(|fraction| fraction.get().parse().ok());
        let progress = Progress::new(fraction, message.message.and_then(text).as_deref());
        let log = message.log.and_then(text);
        (progress.is_some() || log.is_some()).then_some(Said::Note { task, progress, log })
    }

    /// The task whose id comes first in a text that cannot be parsed.
    fn named_in(&self, text: &[u8]) -> Option<Arc<str>> {
        let after = memmem::find_iter(text, b"\"id\"").take(MAX_TRIES).map(|at| &text[at + 4..]);
        let mut values = after.filter_map(|rest| rest.split(|&byte| byte == b'"').nth(1));
        values.find_map(|id| Some(self.tasks.get_key_value(str::from_utf8(id).ok()?)?.0.clone()))
    }

    fn garbled(&self, text: &[u8], error: &serde_json::Error) -> Option<Said> {
        let task = self.named_in(text)?;
        let line = text.split(|&byte| byte == b'\n').nth(error.line().saturating_sub(1));
        let rest = line.and_then(|line| line.get(error.column().saturating_sub(1)..));
        let is_at = |word: &str| rest.is_some_and(|rest| rest.starts_with(word.as_bytes()));
        // The parser's own words for a wrong type would quote the reply.
        let why = match error.classify() {
            _ if is_at("NaN") || is_at("Infinity") => "JSON has no NaN or Infinity".into(),
            Category::Eof => "it breaks off at the end of the line; write it on one line".into(),
            Category::Data => match serde_json::from_slice::<serde_json::Value>(text) {
                Ok(object) if object["id"] != *task => return None,
                _ => format!("the field before column {} has the wrong type", error.column()),
            },
            Category::Syntax | Category::Io => error.to_string(),
        };
        Some(Said::Garbled(Some(task), format!("the worker's reply is not valid: {why}")))
    }

    /// Judges a line by its head alone.
    fn too_long(&self, head: &[u8]) -> Option<Said> {
        let task = self.named_in(head);
        let is_note = has(&head[..head.len().min(16)], "task");
        if self.tasks.is_empty() || task.is_none() && (is_note || !head.starts_with(b"{")) {
            return None;
        }
        let task =
            task.or_else(|| self.tasks.keys().next().filter(|_| self.tasks.len() == 1).cloned());
        let error =
            format!("the worker's reply is far longer than max_output, {} bytes", self.max_output);
        Some(Said::Garbled(task, error))
    }
}

fn has(text: &[u8], field: &str) -> bool {
    memmem::find(text, format!("\"{field}\"").as_bytes()).is_some()
}

/// The fields of every kind of message. A worker may use the names of one kind for data of its own
/// in another, so most take any value.
#[derive(Deserialize)]
struct Message<'a> {
    #[serde(borrow)]
    ready: Option<&'a RawValue>,
    id: Option<Cow<'a, str>>,
    output: Option<&'a RawValue>,
    output_base64: Option<String>,
    error: Option<&'a RawValue>,
    retry: Option<bool>,
    retry_after: Option<&'a RawValue>,
    task: Option<&'a RawValue>,
    progress: Option<&'a RawValue>,
    message: Option<&'a RawValue>,
    log: Option<&'a RawValue>,
    attempt: Option<&'a RawValue>,
    batch: Option<&'a RawValue>,
}

impl Message<'_> {
    fn has_result(&self) -> bool {
        self.output.is_some() || self.output_base64.is_some() || self.error.is_some()
    }

    /// Whether it is the daemon's own line, printed for debugging.
    fn is_echo(&self) -> bool {
        self.attempt.is_some() && !self.has_result()
    }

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
            let mut error: String = error.chars().take(MAX_ERROR).collect();
            let pause = self.retry_after.and_then(pause);
            if self.retry_after.is_some() && pause.is_none() {
                error += r#" (its retry_after is neither seconds nor a duration such as "30s")"#;
            }
            Outcome::Reported { error, retry: self.retry != Some(false), pause }
        });
        Ok(Reply { output, ..outcome.into() })
    }
}

fn pause(retry_after: &RawValue) -> Option<Duration> {
    let text = text(retry_after)?;
    let pause = match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => parse_duration(&text).ok(),
    };
    Some(pause?.min(MAX_PAUSE))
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

    use super::*;
    use crate::daemon::seeded::seeded;

    /// The first message in some lines from a worker that holds the tasks t1 and t2.
    fn read(text: impl AsRef<[u8]>) -> Option<Said> {
        let tasks = BTreeMap::from([("t1".into(), ()), ("t2".into(), ())]);
        let (mut reader, expected) =
            (Reader::default(), Expected { is_ready: true, tasks: &tasks, max_output: 8 });
        let mut lines = text.as_ref().split(|&byte| byte == b'\n');
        lines.find_map(|text| reader.read(Line { text, cut: false }, &expected).1)
    }

    fn reply(text: &str) -> (Outcome, String) {
        let Some(Said::Reply(id, reply)) = read(text) else { panic!("{text} is no reply") };
        assert_eq!(&*id, "t1");
        (reply.outcome, String::from_utf8(reply.output.bytes).unwrap())
    }

    #[test]
    fn replies_are_read_as_workers_write_them() {
        for (text, output) in [
            (r#"{"id":"t1"}"#, ""),
            ("\u{feff} {\"output\": \"a\\nb\", \"id\": \"t1\"}\r", "a\nb"),
            (r#"{"id":"t1","output":[1, 2],"error":null,"task":7,"log":{}}"#, "[1, 2]"),
            (r#"{"id":"t1","output_base64":"aGk="}"#, "hi"),
            (r#"{"id":"t1","output":"0123456789"}"#, "01234567"),
            (r#"loading{"id":"t1"}"#, ""),
            (r#"{'a': 1} 50% {"id":"t1","output":{"a":1}}"#, r#"{"a":1}"#),
            ("{\n  \"id\": \"t1\",\n  \"output\": 5\n}", "5"),
            ("loading{\n\"output\": {\n}\n,\"id\": \"t1\"\n}", "{\n}"),
            ("{\"output\": 5,\n\"id\": \"t1\"}", "5"),
        ] {
            assert_eq!(reply(text), (Outcome::Succeeded, output.into()), "{text}");
        }
        assert!(matches!(reply(r#"{"id":"t1","output":"\udc80"}"#).0, Outcome::Fatal(_)));
    }

    #[test]
    fn an_error_may_be_final_or_ask_for_a_pause() {
        for (fields, retry, millis) in [
            ("", true, None),
            (r#","retry":false"#, false, None),
            (r#","retry_after":1.5"#, true, Some(1500)),
            (r#","retry_after":"20ms""#, true, Some(20)),
            (r#","retry_after":"7d""#, true, Some(300_000)),
        ] {
            let (error, pause) = ("no".into(), millis.map(Duration::from_millis));
            let said = reply(&format!(r#"{{"id":"t1","error":"no"{fields}}}"#)).0;
            assert_eq!(said, Outcome::Reported { error, retry, pause });
        }
        let wrong = reply(r#"{"id":"t1","error":"no","retry_after":-1}"#).0;
        assert!(wrong.error().unwrap().contains("retry_after"));
    }

    #[test]
    fn chatter_is_told_from_a_mangled_reply() {
        for chatter in [
            "",
            "t1",
            r#"["t1"]"#,
            r#"{"id":"t0"}"#,
            r#"{"task":"t1"}"#,
            r#"{"batch":7}"#,
            r#"{"batch":["t0"]}"#,
            r#"{"task":"t1","progress":NaN}"#,
            "{'id': 't1'}",
            r#"started {"id":"t1"}"#,
            r#"got:{"id":"t1","attempt":1,"payload":"x"}"#,
            "{\n  \"id\": \"t1\",\n  \"attempt\": 1\n}",
        ] {
            assert!(read(chatter).is_none(), "{chatter}");
        }
        for (mangled, why) in [
            (r#"{"id":"t1","output":NaN}"#, "no NaN"),
            (r#"50% {"output":[-Infinity],"id":"t1"}"#, "no NaN"),
            (r#"{"id":"t1","retry":"no"}"#, "wrong type"),
            ("{\"id\":\"t1\",\"output\":\"a\nb\"}", "one line"),
            ("{\"output\":\"a\nb\",\"id\":\"t1\"}", "control character"),
        ] {
            let Some(Said::Garbled(Some(id), error)) = read(mangled) else { panic!("{mangled}") };
            assert!(&*id == "t1" && error.contains(why), "{mangled}: {error}");
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_damaged_reply_never_panics_or_passes_the_cap(
            output in any::<String>(),
            damage in vec((any::<prop::sample::Index>(), any::<u8>()), 0..3),
        ) {
            let mut text = serde_json::json!({ "id": "t1", "output": output }).to_string().into_bytes();
            for (place, byte) in &damage {
                *place.get_mut(&mut text) = *byte;
            }
            match read(text) {
                Some(Said::Reply(_, reply)) if damage.is_empty() => {
                    prop_assert_eq!(&reply.output.bytes, &output.as_bytes()[..output.len().min(8)]);
                    prop_assert_eq!(reply.output.cut, output.len() > 8);
                }
                Some(Said::Reply(_, reply)) => prop_assert!(reply.output.bytes.len() <= 8),
                _ => prop_assert!(!damage.is_empty()),
            }
        }
    }
}
