//! Many tasks in one request, a line each, read and answered as a stream.

use std::pin::pin;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::{FutureExt, Stream, StreamExt, stream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use super::connection::Client;
use super::context::Daemon;
use super::headers;
use super::lines::{Line, Lines};
use super::reply::{self, Answer};
use super::request::{self, Name, Request, bad};
use super::unread;
use super::upload::Upload;
use crate::daemon::backend::NewTask;
use crate::daemon::budget::{Budget, Charge, Payload, Priority};
use crate::daemon::engine::Batch;
use crate::daemon::task::{TaskError, TaskId};
use crate::daemon::wire::{BatchLine, BatchResult, Code, Problem, decode_bytes};

/// The most lines that have been read and not yet answered.
const WINDOW: usize = 2048;
/// The most lines that are handed to the engine together, and about the most bytes of payload.
const CHUNK: (usize, usize) = (256, 1 << 20);
/// The most lines in the window that there was no memory for, which are the connection's own.
const UNCHARGED_WINDOW: usize = 8;
/// About what a line costs until it is answered, beyond its payload.
const LINE_BYTES: usize = 1024;

/// Submit a task a line
#[utoipa::path(
    post, path = "/v1/pools/{pool}/batch", tag = "batch",
    params(
        ("pool" = String, Path),
        ("Hotpool-Parent" = Option<String>, Header, nullable = false, description = "`$HOTPOOL_PARENT`, from a running task. Its follow-ups pass a full queue."),
    ),
    request_body(content = Option<BatchLine>, content_type = "application/x-ndjson"),
    responses((status = 200, body = BatchResult, content_type = "application/x-ndjson", description = "A line for each line that is not blank, in order.")),
)]
pub async fn submit_batch(api: Daemon, Name(pool): Name, request: Request) -> Answer {
    // JSON may spend six bytes on one, and the other fields need room.
    let longest = api.engine.intake.max_payload(&pool)?.saturating_mul(6).saturating_add(16 * 1024);
    request.no_query("a batch's options are fields of each line")?;
    let parent = headers::parent(&request.head.headers);
    let Request { body, client, caller, .. } = request;
    let reader = Reader {
        budget: api.engine.budget,
        upload: Some(Upload::start(body, api.spool(), client.timeout()).await?),
        lines: Lines::new(api.engine.budget, longest),
        batch: api.engine.intake.batch(pool, caller.mark(), parent),
        refusal: None,
    };
    let (chunks, submitted) = mpsc::unbounded_channel();
    let (submit, spool) = (reader.submit_all(client.clone(), chunks), api.spool());
    Ok(reply::lines(client, |blocks| async {
        let mut submit = pin!(submit.fuse());
        let mut send = pin!(unread::send(answers(submitted), spool, blocks));
        loop {
            tokio::select! {
                biased;
                () = &mut submit => {}
                sent = &mut send => break sent,
            }
        }
    }))
}

/// Gives a task's id once it is stored.
type Stored = BoxFuture<'static, Result<TaskId, TaskError>>;

/// Lines that go to the engine together.
struct Chunk {
    answers: Vec<(u64, Result<Stored, Problem>)>,
    payload_bytes: usize,
    /// Covers [`LINE_BYTES`] for each line.
    charge: Charge,
    /// False if there was no memory for its first line or for its last payload.
    is_charged: bool,
}

impl Chunk {
    fn new(budget: &'static Budget) -> Self {
        Self { answers: Vec::new(), payload_bytes: 0, charge: budget.no_charge(), is_charged: true }
    }

    /// Whether it takes one more line. It always takes one.
    fn make_room(&mut self) -> bool {
        let fits = self.answers.len() < CHUNK.0 && self.payload_bytes < CHUNK.1 && self.is_charged;
        let charged = fits && self.charge.try_grow(LINE_BYTES, Priority::SmallTask);
        if self.answers.is_empty() {
            self.is_charged = charged;
        }
        charged || self.answers.is_empty()
    }

    /// The lines of the window that it takes. Few chunks without a charge fit in there.
    fn places(&self) -> u32 {
        (if self.is_charged { self.answers.len() } else { WINDOW / UNCHARGED_WINDOW }) as u32
    }
}

/// Turns a body into chunks.
struct Reader {
    budget: &'static Budget,
    /// `None` once it has ended.
    upload: Option<Upload>,
    lines: Lines,
    batch: Batch,
    /// The first refusal for want of room or storage, which holds for every later line.
    refusal: Option<Problem>,
}

impl Reader {
    async fn submit_all(
        mut self,
        client: Arc<Client>,
        chunks: mpsc::UnboundedSender<(Chunk, OwnedSemaphorePermit)>,
    ) {
        let window = Arc::new(Semaphore::new(WINDOW));
        while let Some(chunk) = self.chunk().await {
            let places = window.clone().acquire_many_owned(chunk.places()).await;
            let _ = chunks.send((chunk, places.expect("it is never closed")));
            client.excuse_silence(self.batch.submit()).await;
            self.refusal = self.refusal.take().or_else(|| self.batch.refusal().map(Problem::from));
        }
    }

    /// The next line, and those after it that are at hand and that there is memory for.
    async fn chunk(&mut self) -> Option<Chunk> {
        let mut chunk = Chunk::new(self.budget);
        while chunk.make_room()
            && let Some((number, task)) = self.task(chunk.answers.is_empty()).await
        {
            if let Err(problem) = &task
                && problem.code.is_transient()
            {
                self.refusal.get_or_insert_with(|| problem.clone());
            }
            chunk.payload_bytes += match task.as_ref().map(|task| &task.payload) {
                Ok(Payload::Held(bytes)) => bytes.len(),
                // This ends the chunk, so that a backend never loads two at once.
                Ok(Payload::Spooled(_)) => {
                    chunk.is_charged = false;
                    0
                }
                Err(_) => 0,
            };
            chunk.answers.push((number, task.map(|task| self.batch.add(task))));
        }
        Some(chunk).filter(|chunk| !chunk.answers.is_empty())
    }

    /// The next line that is not blank. `None` at the end, or if that is not at hand and it may not
    /// wait.
    async fn task(&mut self, may_wait: bool) -> Option<(u64, Result<NewTask, Problem>)> {
        loop {
            let Some((number, line)) = self.lines.next().await else {
                let upload =
                    self.upload.as_mut().filter(|upload| may_wait || upload.is_at_hand())?;
                let read = upload.next().await;
                self.upload.take_if(|_| !matches!(read, Ok(Some(_))));
                match read {
                    Ok(chunk) => self.lines.feed(chunk.unwrap_or(Bytes::from_static(b"\n"))),
                    Err(problem) => return Some((self.lines.number, Err(problem))),
                }
                continue;
            };
            let task = match (line, &self.refusal) {
                (Ok(Line::Short(text)), _) if request::trimmed(&text).is_empty() => None,
                (_, Some(refusal)) => Some(Err(refusal.clone())),
                (Ok(line), None) => parse(self.budget, line).await.transpose(),
                (Err(problem), None) => Some(Err(problem)),
            };
            if let Some(task) = task {
                return Some((number, task));
            }
        }
    }
}

/// `None` for a blank line.
async fn parse(budget: &'static Budget, line: Line) -> Result<Option<NewTask>, Problem> {
    let (text, _permit) = match line {
        Line::Short(text) => (text, None),
        // The line, the parser's copy of a string with escapes, and the payload.
        Line::Long(spool) => spool.load(3).await.map(|(text, permit)| (text.into(), permit))?,
    };
    let Some((line, payload)) = fields(&text)? else { return Ok(None) };
    drop(text);
    Ok(Some(line.into_task(Payload::new(budget, payload).await?)))
}

fn fields(text: &[u8]) -> Result<Option<(BatchLine, Vec<u8>)>, Problem> {
    let text = request::trimmed(text);
    if text.is_empty() {
        return Ok(None);
    }
    let parsed = request::object(text, r#"{"payload":"…"}"#);
    let mut line: BatchLine = parsed.map_err(|mut problem| {
        if text.contains(&b'\r') {
            problem.detail += "; a line must end in LF or CRLF, not in CR alone";
        } else if text.starts_with(b"[") {
            problem.detail += "; a batch is one object a line, not an array";
        }
        problem
    })?;
    if line.payload.is_some() == line.payload_base64.is_some() {
        return Err(bad("expected one of `payload` and `payload_base64`"));
    }
    let payload = decode_bytes(line.payload.take(), line.payload_base64.take())
        .map_err(|_| bad("`payload_base64` is not standard base64 with padding"))?;
    Ok(Some((line, payload)))
}

/// Each line's answer in turn. A chunk keeps its charge and its places until its last is given.
fn answers(
    mut chunks: mpsc::UnboundedReceiver<(Chunk, OwnedSemaphorePermit)>,
) -> impl Stream<Item = BatchResult> {
    let lines = stream::poll_fn(move |cx| chunks.poll_recv(cx)).flat_map(|(chunk, places)| {
        let kept = (chunk.charge, places);
        stream::iter(chunk.answers).inspect(move |_| {
            let _ = &kept;
        })
    });
    let results = lines.then(async |(number, answer)| {
        let problem = |error| match error {
            TaskError::KeyFull(why) => Problem::new(Code::KeyFull, why),
            error => error.into(),
        };
        (number, async { answer?.await.map_err(problem) }.await)
    });
    let mut refusal = None;
    results.map(move |(number, result)| {
        // A bad line may have been read before an earlier one was refused.
        let stops_all = |code: Code| code.is_transient() && code != Code::KeyFull;
        let result = result.map_err(|problem| match stops_all(problem.code) {
            true => Problem::clone(refusal.get_or_insert(problem)),
            false => refusal.clone().unwrap_or(problem),
        });
        BatchResult::new(number, result)
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::daemon::seeded::seeded;
    use crate::daemon::wire::encode_bytes;

    type Read = Vec<(u64, Result<Vec<u8>, Code>)>;

    fn read(input: &[u8], chunk: usize) -> Read {
        let budget = Budget::new(std::env::temp_dir());
        let (mut lines, mut all) = (Lines::new(budget, 16 * 1024), Vec::new());
        tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(async {
            for chunk in input.chunks(chunk).chain([&b"\n"[..]]) {
                lines.feed(Bytes::copy_from_slice(chunk));
                while let Some((number, line)) = lines.next().await {
                    match async { parse(budget, line?).await }.await {
                        Ok(None) => {}
                        Ok(Some(task)) => {
                            all.push((number, Ok(task.payload.load().await.unwrap().into())));
                        }
                        Err(problem) => all.push((number, Err(problem.code))),
                    }
                }
            }
        });
        all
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
    fn a_file_that_is_not_one_object_a_line_is_refused_with_the_reason() {
        assert!(fields(br#"[{"payload":"a"}]"#).unwrap_err().detail.contains("not an array"));
        let problem = fields(b"{\"payload\":\"a\"}\r{\"payload\":\"b\"}\r").unwrap_err();
        assert!(problem.detail.contains("not in CR alone"), "{problem}");
    }

    proptest! {
        #![proptest_config(seeded())]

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
