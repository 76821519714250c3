//! Many tasks in one request, a line each, read and answered as a stream.

use std::pin::pin;

use bytes::{Buf, Bytes};
use futures_util::{StreamExt, stream};
use tokio::sync::mpsc;

use super::context::Daemon;
use super::reply::{self, Answer};
use super::request::{self, Name, Request, bad, next_chunk, within};
use crate::daemon::task::NewTask;
use crate::daemon::wire::{BatchLine, BatchResult, Code, Problem, decode_bytes};

/// Answers kept for a client that sends its whole batch before it reads any.
const MAX_UNREAD: usize = 100_000;

/// A line's number, and its task.
type Line = (u64, Result<NewTask, Problem>);

/// Submit a task a line
#[utoipa::path(
    post, path = "/v1/pools/{pool}/batch", tag = "batch", params(("pool" = String, Path)),
    request_body(content = Option<BatchLine>, content_type = "application/x-ndjson"),
    responses((status = 200, body = BatchResult, content_type = "application/x-ndjson", description = "A line for each line that is not blank, in order.")),
)]
pub async fn submit_batch(api: Daemon, Name(pool): Name, request: Request) -> Answer {
    let mut reader = Reader::new(api.engine.intake.max_payload(&pool)?);
    request.no_query("a batch's options are fields of each line")?;
    let Request { mut body, client, .. } = request;
    let patience = client.timeout();
    // Reading sends `100 Continue`, which cannot follow the answer's own status.
    reader.feed(within(patience, next_chunk(&mut body)).await?);
    let lines = stream::unfold(Some((reader, body)), move |state| async move {
        let (mut reader, mut body) = state?;
        loop {
            if let Some(line) = reader.next() {
                return Some((line, Some((reader, body))));
            }
            if reader.ended {
                return None;
            }
            match within(patience, next_chunk(&mut body)).await {
                Ok(chunk) => reader.feed(chunk),
                Err(problem) => return Some(((reader.number + 1, Err(problem)), None)),
            }
        }
    });
    let results =
        api.engine.intake.batch(&pool, lines).map(|(line, id)| BatchResult::new(line, id));
    let (answers, mut unread) = mpsc::channel(MAX_UNREAD);
    let sender = client.clone();
    let forward = async move {
        let mut results = pin!(results.take_until(answers.closed()));
        while let Some(result) = results.next().await {
            let _ = answers.send(result).await;
            sender.mark_active();
        }
    };
    tokio::spawn(forward);
    Ok(reply::lines(client, stream::poll_fn(move |cx| unread.poll_recv(cx))))
}

/// Cuts chunks into lines, and holds at most one line of the longest length.
struct Reader {
    longest: usize,
    chunk: Bytes,
    /// The start of a line that began in an earlier chunk.
    partial: Vec<u8>,
    /// Within a line that has been refused for its length.
    skipping: bool,
    /// Lines that have ended.
    number: u64,
    ended: bool,
}

impl Reader {
    fn new(max_payload: usize) -> Self {
        // JSON may spend six bytes on one, and the other fields need room.
        let longest = max_payload.saturating_mul(6).saturating_add(16 * 1024);
        let (chunk, partial) = Default::default();
        Self { longest, chunk, partial, skipping: false, number: 0, ended: false }
    }

    /// Takes the next chunk, or `None` at the end, once the lines of the last are used up.
    fn feed(&mut self, chunk: Option<Bytes>) {
        self.ended = chunk.is_none();
        self.chunk = chunk.unwrap_or(Bytes::from_static(b"\n"));
    }
}

impl Iterator for Reader {
    type Item = Line;

    fn next(&mut self) -> Option<Line> {
        while !self.chunk.is_empty() {
            let number = self.number + 1;
            let end = memchr::memchr(b'\n', &self.chunk);
            let piece = &self.chunk[..end.unwrap_or(self.chunk.len())];
            let task = if self.skipping {
                None
            } else if self.partial.len() + piece.len() > self.longest {
                self.skipping = true;
                let detail = format!("the line is over {} bytes long", self.longest);
                Some(Err(Problem::new(Code::TooLarge, detail)))
            } else if end.is_some() && self.partial.is_empty() {
                parse(piece)
            } else {
                self.partial.extend_from_slice(piece);
                end.and_then(|_| parse(&self.partial))
            };
            self.chunk.advance(end.map_or(self.chunk.len(), |end| end + 1));
            if end.is_some() {
                (self.number, self.skipping, self.partial) = (number, false, Vec::new());
            }
            if let Some(task) = task {
                return Some((number, task));
            }
        }
        None
    }
}

/// `None` for a blank line.
fn parse(line: &[u8]) -> Option<Result<NewTask, Problem>> {
    let line = Some(request::trimmed(line)).filter(|line| !line.is_empty())?;
    let object = request::object(line, r#"{"payload":"…"}"#).map_err(|mut problem| {
        if line.contains(&b'\r') {
            problem.detail += "; a line must end in LF or CRLF, not in CR alone";
        }
        problem
    });
    Some(object.and_then(task))
}

fn task(mut line: BatchLine) -> Result<NewTask, Problem> {
    if line.payload.is_some() == line.payload_base64.is_some() {
        return Err(bad("expected one of `payload` and `payload_base64`"));
    }
    let payload = decode_bytes(line.payload.take(), line.payload_base64.take())
        .map_err(|_| bad("`payload_base64` is not standard base64 with padding"))?;
    Ok(line.into_task(payload.into()))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::daemon::wire::encode_bytes;

    type Read = Vec<(u64, Result<Vec<u8>, Code>)>;

    fn read(input: &[u8], chunk: usize) -> Read {
        let mut reader = Reader::new(0);
        let mut lines = Vec::new();
        for chunk in input.chunks(chunk).map(Bytes::copy_from_slice).map(Some).chain([None]) {
            reader.feed(chunk);
            lines.extend(&mut reader);
            assert!(reader.partial.len() <= reader.longest);
        }
        let plain = |task: Result<NewTask, Problem>| match task {
            Ok(task) => Ok(task.payload.to_vec()),
            Err(problem) => Err(problem.code),
        };
        lines.into_iter().map(|(number, task)| (number, plain(task))).collect()
    }

    /// A line's text, and what it must be read as.
    fn line() -> impl Strategy<Value = (Vec<u8>, Option<Result<Vec<u8>, Code>>)> {
        let good = prop_oneof![any::<Vec<u8>>(), any::<String>().prop_map(String::into_bytes)];
        let good = good.prop_map(|bytes| {
            let (payload, payload_base64) = encode_bytes(&bytes);
            let line = BatchLine { payload, payload_base64, ..BatchLine::default() };
            (serde_json::to_vec(&line).unwrap(), Some(Ok(bytes)))
        });
        let bad = prop::sample::select(vec![
            "{}".to_owned(),
            r#"["a"]"#.into(),
            r#"{"payload":1}"#.into(),
            r#"{"payload":"a"#.into(),
            r#"{"payload":"a"}{"payload":"b"}"#.into(),
            r#"{"payload":"a","payload":"b"}"#.into(),
            r#"{"payload":"a","payload_base64":"YQ=="}"#.into(),
            r#"{"payload":"a","delay":"5"}"#.into(),
            r#"{"payload":"a","clas":"b"}"#.into(),
            r#"{"payload_base64":"!"}"#.into(),
            format!(r#"{{"payload":{}"#, "[".repeat(10_000)),
        ]);
        prop_oneof![
            8 => good,
            3 => bad.prop_map(|text| (text.into_bytes(), Some(Err(Code::BadRequest)))),
            2 => "[ \t]{0,3}".prop_map(|blank| (blank.into_bytes(), None)),
            1 => Just((vec![b'x'; 40_000], Some(Err(Code::TooLarge)))),
        ]
    }

    #[test]
    fn lines_that_end_in_cr_alone_are_refused_with_the_reason() {
        let problem = parse(b"{\"payload\":\"a\"}\r{\"payload\":\"b\"}\r").unwrap().err().unwrap();
        assert!(problem.detail.contains("not in CR alone"), "{problem}");
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(5),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn each_line_is_read_alone_however_the_file_is_saved_and_cut(
            lines in prop::collection::vec(line(), 0..12),
            bom in prop::sample::select(vec!["", "\u{feff}"]),
            newline in prop::sample::select(vec!["\n", "\r\n"]),
            final_newline: bool,
            chunk in prop_oneof![1..9usize, 9..100_000usize],
        ) {
            let (texts, tasks): (Vec<_>, Vec<_>) = lines.into_iter().unzip();
            let last = if final_newline { newline } else { "" };
            let input = [bom.as_bytes(), &texts.join(newline.as_bytes()), last.as_bytes()].concat();
            let expected: Read = (1..).zip(tasks).filter_map(|(n, task)| Some((n, task?))).collect();
            prop_assert_eq!(read(&input, chunk), expected);
        }

        #[test]
        fn damage_is_read_the_same_however_it_is_cut(
            damage in prop::collection::vec((any::<prop::sample::Index>(), any::<u8>()), 0..8),
            chunk in 1..50usize,
        ) {
            let mut input = b"{\"payload\":\"a\\u00e9\",\"delay\":\"1h 5s\",\"key\":\"k\"}\n".repeat(3);
            for (at, byte) in damage {
                *at.get_mut(&mut input) = byte;
            }
            prop_assert_eq!(read(&input, chunk), read(&input, input.len()));
        }
    }
}
