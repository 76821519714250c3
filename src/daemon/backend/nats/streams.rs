//! The streams and consumers of one pool: their names, and how they are read.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use async_nats::jetstream::consumer;
use async_nats::jetstream::context::{ConsumerInfoErrorKind, GetStreamErrorKind};
use async_nats::jetstream::message::StreamMessage;
use async_nats::jetstream::response::Response;
use async_nats::jetstream::stream::{self, RawMessageBuilder, RawMessageErrorKind};
use async_nats::jetstream::{Error, ErrorCode};
use futures_util::TryStreamExt;
use futures_util::future::try_join_all;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::connection::{Connection, away};
use crate::config::PoolSettings;
use crate::daemon::task::Result;
use crate::{DEFAULT_CLASS, Schedule};

/// The first word of the subject of a key's line.
pub const LINE: &str = "line";
/// The consumer of the lines, which nobody pulls. It shows NATS that their messages are still
/// wanted, and counts them. No class has a `~`.
pub const OF_LINES: &str = "~lines";
/// The most reads of a message that NATS says it has and does not give.
const READS: usize = 20;
/// The most numbers of removed messages that are asked for. Behind one old task there can be millions.
const MOST_GAPS: u64 = 50_000;

#[derive(Clone, Copy, PartialEq)]
pub enum Stream {
    /// A message for each unfinished task, with a subject and a consumer for each class, and a
    /// subject for each key's line.
    Tasks,
    /// Notes on tasks, with a subject for each task, one that lists the failed, and one for
    /// deliveries that were given up.
    Notes,
    /// Which task has each idempotency key, and the pool's spare bytes.
    Keys,
    /// Outcomes to deliver, with a subject and a consumer for each callback.
    Callbacks,
    /// One record: the table of the machines and their shares.
    Machines,
    /// The latest record of each key and `unique` name, the payloads of merges, and locks on lines.
    Lines,
}

impl Stream {
    pub const ALL: [Self; 6] =
        [Self::Machines, Self::Keys, Self::Lines, Self::Callbacks, Self::Tasks, Self::Notes];

    fn word(self) -> &'static str {
        match self {
            Self::Tasks => "tasks",
            Self::Notes => "notes",
            Self::Keys => "keys",
            Self::Callbacks => "callbacks",
            Self::Machines => "machines",
            Self::Lines => "lines",
        }
    }
}

/// A stream at one moment.
#[derive(Clone, Copy, Default)]
pub struct Counts {
    pub messages: u64,
    pub bytes: u64,
    pub max_bytes: Option<u64>,
    pub first: u64,
    pub last: u64,
    /// Messages that a daemon has taken: they run, are delayed or back off.
    pub taken: u64,
    /// No message above this one has been taken.
    pub last_taken: u64,
    /// The shortest and the longest `ack_wait` among the consumers.
    pub ack_waits: Option<(Duration, Duration)>,
}

impl Counts {
    /// Messages that no daemon has taken.
    pub fn waiting(&self) -> u64 {
        self.messages.saturating_sub(self.taken)
    }
}

/// The consumer that hands out a class. Under `fifo` one hands out all, to keep their order.
pub fn consumer_of<'a>(settings: &PoolSettings, class: Option<&'a str>) -> &'a str {
    let config = &settings.config;
    let apart =
        |class: &&str| config.schedule != Schedule::Fifo && config.classes.contains_key(*class);
    class.filter(apart).unwrap_or(DEFAULT_CLASS)
}

#[derive(Clone)]
pub struct Streams {
    pub connection: Arc<Connection>,
    pub pool: String,
}

impl Streams {
    pub fn name(&self, stream: Stream) -> String {
        // No prefix or pool has a `~`, so no two of them make the same name.
        format!("{}~{}~{}", self.connection.settings.prefix, self.pool, stream.word())
    }

    pub fn subject(&self, stream: Stream, rest: &str) -> String {
        [&self.connection.settings.prefix, &self.pool, stream.word(), rest].join(".")
    }

    /// A subject of the pool that no stream stores.
    pub fn hint_subject(&self, rest: impl std::fmt::Display) -> String {
        format!("{}.{}.{rest}", self.connection.settings.prefix, self.pool)
    }

    /// Where the number of a cancelled task's message is announced.
    pub fn cancel_subject(&self) -> String {
        self.hint_subject("cancel.message")
    }

    /// NATS's own `max_payload`.
    pub async fn max_message(&self) -> Result<usize> {
        Ok(self.connection.client().await?.max_payload())
    }

    pub async fn handle(&self, stream: Stream) -> Result<stream::Stream<()>> {
        self.connection.jetstream().await?.get_stream_no_info(self.name(stream)).await.map_err(away)
    }

    pub async fn info(&self, stream: Stream) -> Result<Option<stream::Info>> {
        match self.connection.jetstream().await?.get_stream(self.name(stream)).await {
            Ok(stream) => Ok(Some(stream.cached_info().clone())),
            Err(error) => match error.kind() {
                GetStreamErrorKind::JetStream(cause) if is_missing(&cause) => Ok(None),
                _ => Err(away(error)),
            },
        }
    }

    pub async fn consumer(&self, stream: Stream, name: &str) -> Result<Option<consumer::Info>> {
        use ConsumerInfoErrorKind::{NotFound, StreamNotFound};
        match self.handle(stream).await?.consumer_info(name).await {
            Err(error) if matches!(error.kind(), NotFound | StreamNotFound) => Ok(None),
            info => info.map(Some).map_err(away),
        }
    }

    /// Those of the named consumers that exist.
    pub async fn consumer_infos(
        &self,
        stream: Stream,
        names: &[String],
    ) -> Result<Vec<consumer::Info>> {
        let infos = try_join_all(names.iter().map(|name| self.consumer(stream, name))).await?;
        Ok(infos.into_iter().flatten().collect())
    }

    /// The backlog's consumers, even of classes that only another machine's file still names.
    pub async fn consumers(&self) -> Result<Vec<String>> {
        let names = self.handle(Stream::Tasks).await?.consumer_names();
        match names.try_filter(|name| std::future::ready(name != OF_LINES)).try_collect().await {
            Err(_) if self.info(Stream::Tasks).await?.is_none() => Ok(Vec::new()),
            names => names.map_err(away),
        }
    }

    /// The number of messages on each of a stream's subjects that match, up to 100,000 subjects.
    pub async fn subjects(&self, stream: Stream, rest: &str) -> Result<HashMap<String, usize>> {
        #[derive(Deserialize)]
        struct Info {
            state: State,
        }
        #[derive(Deserialize)]
        struct State {
            subjects: Option<HashMap<String, usize>>,
        }
        let call = format!("STREAM.INFO.{}", self.name(stream));
        let body = serde_json::json!({ "subjects_filter": self.subject(stream, rest) });
        match self.connection.jetstream().await?.request(call, &body).await.map_err(away)? {
            Response::Err { error } => Err(away(error)),
            Response::Ok(Info { state }) => {
                let start = self.subject(stream, "").len();
                let all = state.subjects.into_iter().flatten();
                Ok(all.map(|(subject, count)| (subject[start..].into(), count)).collect())
            }
        }
    }

    /// Counts a stream, and then what `consumers` have taken from it. In that order a task that
    /// ends meanwhile counts as waiting, so the room is never overstated.
    pub async fn count(&self, stream: Stream, consumers: &[String]) -> Result<Counts> {
        let Some(stream::Info { state, config, .. }) = self.info(stream).await? else {
            return Ok(Counts::default());
        };
        let mut counts = Counts {
            messages: state.messages,
            bytes: state.bytes,
            max_bytes: (config.max_bytes > 0).then_some(config.max_bytes as u64),
            first: state.first_sequence,
            last: state.last_sequence,
            ..Counts::default()
        };
        for info in self.consumer_infos(stream, consumers).await? {
            let ack_wait = info.config.ack_wait;
            let (shortest, longest) = counts.ack_waits.unwrap_or((ack_wait, ack_wait));
            counts.ack_waits = Some((shortest.min(ack_wait), longest.max(ack_wait)));
            counts.taken += info.num_ack_pending as u64;
            counts.last_taken = counts.last_taken.max(info.delivered.stream_sequence);
        }
        Ok(counts)
    }

    /// Reads from the stream's leader, since a replica may be further behind. Even so, see rule 5.
    async fn read(
        &self,
        stream: Stream,
        which: impl FnOnce(RawMessageBuilder) -> RawMessageBuilder,
    ) -> Result<Option<StreamMessage>> {
        // A key's record is small, and a batch reads a thousand at once.
        let _room =
            if stream == Stream::Keys { None } else { Some(self.connection.room_to_read().await?) };
        match which(self.handle(stream).await?.raw_message_builder()).send().await {
            Ok(message) => Ok(Some(message)),
            Err(error) => match error.kind() {
                RawMessageErrorKind::NoMessageFound => Ok(None),
                RawMessageErrorKind::JetStream(cause) if is_missing(&cause) => Ok(None),
                _ => Err(away(error)),
            },
        }
    }

    pub async fn get(&self, stream: Stream, seq: u64) -> Result<Option<StreamMessage>> {
        self.read(stream, |which| which.sequence(seq)).await
    }

    /// Like [`get`](Self::get), for a message that has been stored. `None` is no stale answer.
    pub async fn get_unless_gone(&self, stream: Stream, seq: u64) -> Result<Option<StreamMessage>> {
        for _ in 0..READS {
            let found = self.get(stream, seq).await?;
            if found.is_some() || self.is_gone(stream, seq).await? {
                return Ok(found);
            }
        }
        Err(away("its answers disagree on whether it has a message"))
    }

    /// Whether a message that was stored has been removed. One answer must show both that it is
    /// absent and that its server has got that far (rule 5), so this fails if the server is behind.
    async fn is_gone(&self, stream: Stream, seq: u64) -> Result<bool> {
        if let Some(found) = self.next(stream, ">", seq).await? {
            return Ok(found.sequence > seq);
        }
        let Some(stream::Info { state, .. }) = self.info(stream).await? else { return Ok(true) };
        let has_few_gaps = (state.last_sequence + 1)
            .saturating_sub(state.first_sequence + state.messages)
            <= MOST_GAPS;
        let request = self.handle(stream).await?.info_builder().with_deleted(has_few_gaps).fetch();
        let stream::Info { state, config, .. } = request.await.map_err(away)?.info;
        if state.last_sequence < seq && config.num_replicas > 1 {
            return Err(away("the server that answers is behind the others"));
        }
        let is_within = (state.first_sequence..=state.last_sequence).contains(&seq);
        if is_within && !has_few_gaps {
            // With no list to go by, a third read that finds nothing has to be enough.
            return Ok(self.get(stream, seq).await?.is_none());
        }
        Ok(!is_within || state.deleted.is_some_and(|deleted| deleted.contains(&seq)))
    }

    /// The last message whose subject ends in `rest`.
    pub async fn last(&self, stream: Stream, rest: &str) -> Result<Option<StreamMessage>> {
        self.read(stream, |which| which.last_by_subject(self.subject(stream, rest))).await
    }

    /// The first message from `seq` on whose subject ends in `rest`, which may be `>`.
    pub async fn next(
        &self,
        stream: Stream,
        rest: &str,
        seq: u64,
    ) -> Result<Option<StreamMessage>> {
        self.read(stream, |which| which.sequence(seq).next_by_subject(self.subject(stream, rest)))
            .await
    }

    /// The first message from `seq` on. With no filter, NATS does not go by its index of subjects.
    pub async fn first_from(&self, stream: Stream, seq: u64) -> Result<Option<StreamMessage>> {
        self.read(stream, |which| which.sequence(seq).next_by_subject(">")).await
    }

    /// Removes a message, unless it is gone already.
    pub async fn delete(&self, stream: Stream, seq: u64) -> Result<()> {
        // The client's own call lacks `no_erase`, without which NATS rewrites a block of its file.
        let call = format!("STREAM.MSG.DELETE.{}", self.name(stream));
        let body = serde_json::json!({ "seq": seq, "no_erase": true });
        match self.connection.jetstream().await?.request(call, &body).await.map_err(away)? {
            // Servers differ in how they say that there was nothing to delete.
            Response::Err { error } if self.get(stream, seq).await?.is_some() => Err(away(error)),
            Response::<IgnoredAny>::Ok(_) | Response::Err { .. } => Ok(()),
        }
    }
}

fn is_missing(error: &Error) -> bool {
    [ErrorCode::STREAM_NOT_FOUND, ErrorCode::SEQUENCE_NOT_FOUND].contains(&error.kind())
}
