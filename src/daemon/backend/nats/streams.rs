//! The streams and consumers of one pool: their names, how they are made, and how they are read.

use std::sync::Arc;
use std::time::Duration;

use async_nats::jetstream::consumer::{self, AckPolicy};
use async_nats::jetstream::context::{ConsumerInfoErrorKind, GetStreamErrorKind};
use async_nats::jetstream::message::StreamMessage;
use async_nats::jetstream::response::Response;
use async_nats::jetstream::stream::{
    self, DiscardPolicy, RawMessageBuilder, RawMessageErrorKind, RetentionPolicy,
};
use async_nats::jetstream::{Error, ErrorCode};
use futures_util::TryStreamExt;
use futures_util::future::try_join_all;
use serde::de::IgnoredAny;

use super::connection::{Connection, away};
use crate::config::{PoolSettings, ServiceSettings};
use crate::daemon::task::{Idempotency, Result};
use crate::{DEFAULT_CLASS, Schedule};

/// NATS cannot add more than about this to today.
const CENTURY: Duration = Duration::from_secs(100 * 365 * 86_400);

#[derive(Clone, Copy, PartialEq)]
pub enum Stream {
    /// A message for each unfinished task, with a subject and a consumer for each class.
    Tasks,
    /// Notes on tasks, with a subject for each task, one that lists the failed, and one for
    /// deliveries that were given up.
    Notes,
    /// Which task has each idempotency key.
    Keys,
    /// Outcomes to deliver, with a subject and a consumer for each callback.
    Callbacks,
}

impl Stream {
    fn word(self) -> &'static str {
        match self {
            Self::Tasks => "tasks",
            Self::Notes => "notes",
            Self::Keys => "keys",
            Self::Callbacks => "callbacks",
        }
    }
}

/// A stream at one moment.
#[derive(Clone, Copy, Default)]
pub struct Counts {
    pub messages: u64,
    pub bytes: u64,
    pub last: u64,
    /// Messages that a daemon has taken: they run, are delayed or back off.
    pub taken: u64,
    /// No message above this one has been taken.
    pub last_taken: u64,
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

    /// Where the number of a cancelled task's message is announced.
    pub fn cancel_subject(&self) -> String {
        format!("{}.{}.cancel.message", self.connection.settings.prefix, self.pool)
    }

    /// NATS's own `max_payload`.
    pub async fn max_message(&self) -> Result<usize> {
        Ok(self.connection.client().await?.max_payload())
    }

    /// Makes what is missing, and updates what differs.
    pub async fn provide(&self, settings: &PoolSettings, service: &ServiceSettings) -> Result<()> {
        // A note must outlive the backoff that it describes.
        let backoff = settings.config.backoff.max.saturating_mul(2);
        let age = service.retain.max(Idempotency::SHORTEST_MEMORY).max(backoff).min(CENTURY);
        let bytes = service.retain_size.max(16 * self.max_message().await? as u64) as i64;
        let streams = [Stream::Notes, Stream::Keys, Stream::Callbacks, Stream::Tasks];
        try_join_all(streams.map(|stream| self.provide_stream(stream, age, bytes))).await?;
        let classes = settings.config.classes.keys().map(String::as_str);
        let classes = classes.filter(|class| {
            *class != DEFAULT_CLASS && consumer_of(settings, Some(class)) == *class
        });
        let classes = classes.chain([DEFAULT_CLASS]).map(|class| (Stream::Tasks, class));
        let callbacks = settings.callbacks.keys().map(|name| (Stream::Callbacks, name.as_str()));
        let consumers = Vec::from_iter(classes.chain(callbacks));
        try_join_all(consumers.iter().map(|(stream, name)| self.provide_consumer(*stream, name)))
            .await?;
        Ok(())
    }

    async fn provide_stream(&self, stream: Stream, age: Duration, bytes: i64) -> Result<()> {
        let found = self.info(stream).await?.map(|info| info.config);
        let clustered = self.connection.client().await?.server_info().cluster.is_some();
        let mut config = found.clone().unwrap_or_else(|| stream::Config {
            name: self.name(stream),
            subjects: vec![self.subject(stream, ">")],
            num_replicas: if clustered { 3 } else { 1 },
            ..Default::default()
        });
        config.num_replicas = self.connection.settings.replicas.unwrap_or(config.num_replicas);
        match stream {
            Stream::Notes => (config.max_age, config.max_bytes) = (age, bytes),
            Stream::Keys => (config.max_age, config.max_messages) = (age, Idempotency::MOST_KEYS),
            // No limit on a work queue: NATS would meet a lower one by discarding the oldest tasks.
            Stream::Tasks | Stream::Callbacks => {
                (config.retention, config.discard) =
                    (RetentionPolicy::WorkQueue, DiscardPolicy::New)
            }
        }
        let jetstream = self.connection.jetstream().await?;
        match found {
            None => jetstream.create_stream(config).await.map(drop).map_err(away),
            Some(found) if found == config => Ok(()),
            Some(_) => jetstream.update_stream(config).await.map(drop).map_err(away),
        }
    }

    async fn provide_consumer(&self, stream: Stream, name: &str) -> Result<()> {
        let found = self.consumer(stream, name).await?.map(|info| info.config);
        let mut config = found.clone().unwrap_or_else(|| consumer::Config {
            durable_name: Some(name.into()),
            filter_subject: self.subject(stream, name),
            ack_policy: AckPolicy::Explicit,
            max_waiting: 65_536,
            ..Default::default()
        });
        // Without a limit on pending acknowledgements, since each task in backoff is one.
        (config.ack_wait, config.max_ack_pending) = (self.connection.settings.ack_wait, -1);
        if found.as_ref() != Some(&config) {
            self.handle(stream).await?.create_consumer(config).await.map_err(away)?;
        }
        Ok(())
    }

    async fn handle(&self, stream: Stream) -> Result<stream::Stream<()>> {
        self.connection.jetstream().await?.get_stream_no_info(self.name(stream)).await.map_err(away)
    }

    async fn info(&self, stream: Stream) -> Result<Option<stream::Info>> {
        match self.connection.jetstream().await?.get_stream(self.name(stream)).await {
            Ok(stream) => Ok(Some(stream.cached_info().clone())),
            Err(error) => match error.kind() {
                GetStreamErrorKind::JetStream(cause) if is_missing(&cause) => Ok(None),
                _ => Err(away(error)),
            },
        }
    }

    async fn consumer(&self, stream: Stream, name: &str) -> Result<Option<consumer::Info>> {
        use ConsumerInfoErrorKind::{NotFound, StreamNotFound};
        match self.handle(stream).await?.consumer_info(name).await {
            Err(error) if matches!(error.kind(), NotFound | StreamNotFound) => Ok(None),
            info => info.map(Some).map_err(away),
        }
    }

    /// The backlog's consumers, even of classes that only another machine's file still names.
    pub async fn consumers(&self) -> Result<Vec<String>> {
        match self.handle(Stream::Tasks).await?.consumer_names().try_collect().await {
            Err(_) if self.info(Stream::Tasks).await?.is_none() => Ok(Vec::new()),
            names => names.map_err(away),
        }
    }

    /// Counts a stream, and then what `consumers` have taken from it. In that order a task that
    /// ends meanwhile counts as waiting, so the room is never overstated.
    pub async fn count(&self, stream: Stream, consumers: &[String]) -> Result<Counts> {
        let Some(stream::Info { state, .. }) = self.info(stream).await? else {
            return Ok(Counts::default());
        };
        let mut counts = Counts {
            messages: state.messages,
            bytes: state.bytes,
            last: state.last_sequence,
            ..Counts::default()
        };
        let infos = try_join_all(consumers.iter().map(|name| self.consumer(stream, name))).await?;
        for info in infos.iter().flatten() {
            counts.taken += info.num_ack_pending as u64;
            counts.last_taken = counts.last_taken.max(info.delivered.stream_sequence);
        }
        Ok(counts)
    }

    /// Reads from the stream's leader, since a replica may be behind.
    async fn read(
        &self,
        stream: Stream,
        which: impl FnOnce(RawMessageBuilder) -> RawMessageBuilder,
    ) -> Result<Option<StreamMessage>> {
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
