//! The lines that the daemon sends to a worker. No I/O happens here.

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use serde::Serialize;

use crate::daemon::handler::outcome::Request;

/// JSON allows these in a string, but Node's readline or Python's splitlines ends a line at them.
const LINE_BREAKS: [(char, &str); 3] =
    [('\u{85}', r"\u0085"), ('\u{2028}', r"\u2028"), ('\u{2029}', r"\u2029")];

/// Appends a task's line.
pub fn task(request: &Request<'_>, lines: &mut Vec<u8>) {
    #[derive(Serialize)]
    struct Task<'a> {
        id: &'a str,
        attempt: u32,
        #[serde(skip_serializing_if = "Option::is_none")]
        key: Option<&'a str>,
        #[serde(skip_serializing_if = "Option::is_none")]
        class: Option<&'a str>,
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
    let payload = str::from_utf8(&request.payload).ok();
    let task = Task {
        id,
        attempt,
        key: options.key.as_deref(),
        class: options.class.as_deref(),
        payload,
        payload_base64: payload.is_none().then(|| STANDARD.encode(&request.payload)),
        traceparent: options.traceparent.as_deref(),
        tracestate: options.tracestate.as_deref(),
    };
    append(&task, lines);
}

/// Appends the line that asks a worker to drop a task.
pub fn cancel(id: &str, lines: &mut Vec<u8>) {
    append(&serde_json::json!({ "cancel": id }), lines);
}

fn append(message: &impl Serialize, lines: &mut Vec<u8>) {
    let start = lines.len();
    serde_json::to_writer(&mut *lines, message).expect("strings and numbers always serialise");
    if !lines[start..].is_ascii() {
        let text = String::from_utf8(lines.split_off(start)).expect("JSON is UTF-8");
        let text = LINE_BREAKS.iter().fold(text, |text, (raw, escape)| text.replace(*raw, escape));
        lines.extend_from_slice(text.as_bytes());
    }
    lines.push(b'\n');
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::daemon::seeded::seeded;

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn any_payload_reaches_the_worker_whole_on_one_line(
            payload in prop_oneof![any::<String>().prop_map(Vec::from), any::<Vec<u8>>(), "[a\\\\\u{85}\u{2028}\u{2029}]*".prop_map(Vec::from)],
        ) {
            let (id, attempt, payload) = ("t1", 1, bytes::Bytes::from(payload));
            let request = Request { id, attempt, payload, options: &Default::default(), timeout: None };
            let mut line = Vec::new();
            task(&request, &mut line);
            prop_assert_eq!(line.iter().position(|&byte| byte == b'\n'), Some(line.len() - 1));
            prop_assert!(!str::from_utf8(&line).unwrap().contains(LINE_BREAKS.map(|(raw, _)| raw)));
            let task: serde_json::Value = serde_json::from_slice(&line).unwrap();
            let received = match task["payload"].as_str() {
                Some(text) => text.into(),
                None => STANDARD.decode(task["payload_base64"].as_str().unwrap()).unwrap(),
            };
            prop_assert_eq!(received, request.payload);
        }
    }
}
