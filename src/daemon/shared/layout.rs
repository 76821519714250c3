//! The streams and consumers of one pool: their names, how they are made, and what they hold.

use std::time::Duration;

use crate::config::PoolSettings;
use crate::{DEFAULT_CLASS, Schedule};
use futures_util::future::try_join_all;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::link::Result;
use super::store::Store;
use crate::daemon::journal::{MOST_KEYS, Retention, SHORTEST_MEMORY};

/// A pool's streams.
#[derive(Clone, Copy, PartialEq)]
pub enum Stream {
    /// A message for each unfinished task, with a subject and a consumer for each class.
    Tasks,
    /// Notes on tasks, with a subject for each task, and one more that lists the failed.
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
pub struct Census {
    pub messages: u64,
    pub last: u64,
    /// Messages that a daemon has taken: they run, are delayed or back off.
    pub taken: u64,
    /// No message above this one has been taken.
    pub last_taken: u64,
}

impl Census {
    pub fn waiting(&self) -> u64 {
        self.messages.saturating_sub(self.taken)
    }
}

/// The consumer that hands out a class. Under `fifo` one hands out all, to keep their order.
pub fn source_of<'a>(settings: &PoolSettings, class: Option<&'a str>) -> &'a str {
    let config = &settings.config;
    let apart =
        |class: &&str| config.schedule != Schedule::Fifo && config.classes.contains_key(*class);
    class.filter(apart).unwrap_or(DEFAULT_CLASS)
}

impl Store {
    pub fn name(&self, stream: Stream) -> String {
        // No prefix or pool has a `~`, so no two of them make the same name.
        format!("{}~{}~{}", self.link.settings.prefix, self.pool, stream.word())
    }

    pub fn subject(&self, stream: Stream, rest: &str) -> String {
        self.topic(stream.word(), rest)
    }

    /// A subject of this pool's.
    pub fn topic(&self, kind: &str, rest: &str) -> String {
        [&self.link.settings.prefix, &self.pool, kind, rest].join(".")
    }

    /// Makes what is missing, and updates what differs.
    pub async fn provide(&self, settings: &PoolSettings, retention: Retention) -> Result<()> {
        // A note must outlive the backoff that it describes.
        let backoff = settings.config.backoff.max.saturating_mul(2);
        let age = nanos(retention.age.max(SHORTEST_MEMORY).max(backoff));
        let bytes = retention.bytes.max(16 * self.max_message().await? as u64);
        // No limit on a work queue: NATS would meet a lower one by discarding the oldest tasks.
        let streams = [
            (Stream::Notes, json!({ "max_age": age, "max_bytes": bytes })),
            (Stream::Keys, json!({ "max_age": age, "max_msgs": MOST_KEYS })),
            (Stream::Callbacks, json!({ "retention": "workqueue", "discard": "new" })),
            (Stream::Tasks, json!({ "retention": "workqueue", "discard": "new" })),
        ];
        try_join_all(streams.map(|(stream, wanted)| self.provide_stream(stream, wanted))).await?;
        let classes = settings.config.classes.keys().map(String::as_str);
        let classes = classes
            .filter(|class| *class != DEFAULT_CLASS && source_of(settings, Some(class)) == *class);
        let classes = classes.chain([DEFAULT_CLASS]).map(|class| (Stream::Tasks, class));
        let callbacks = settings.callbacks.keys().map(|name| (Stream::Callbacks, name.as_str()));
        let consumers = Vec::from_iter(classes.chain(callbacks));
        try_join_all(consumers.iter().map(|(stream, name)| self.provide_consumer(*stream, name)))
            .await?;
        Ok(())
    }

    async fn provide_stream(&self, stream: Stream, mut wanted: Value) -> Result<()> {
        let name = self.name(stream);
        if let Some(replicas) = self.link.settings.replicas {
            wanted["num_replicas"] = replicas.into();
        }
        let (verb, config) = match self
            .link
            .api::<Value>(format!("STREAM.INFO.{name}"), json!({}))
            .await?
        {
            Some(mut info) => ("UPDATE", info["config"].take()),
            None => {
                let clustered = self.link.client().await?.server_info().cluster.is_some();
                let (subjects, replicas) =
                    ([self.subject(stream, ">")], if clustered { 3 } else { 1 });
                (
                    "CREATE",
                    json!({ "name": name, "subjects": subjects, "storage": "file", "num_replicas": replicas }),
                )
            }
        };
        let Some(config) = amended(config, wanted) else { return Ok(()) };
        self.link.api::<IgnoredAny>(format!("STREAM.{verb}.{name}"), config).await.map(drop)
    }

    async fn provide_consumer(&self, stream: Stream, name: &str) -> Result<()> {
        // Without a limit on pending acknowledgements, since each task in backoff is one.
        let wanted =
            json!({ "ack_wait": nanos(self.link.settings.ack_wait), "max_ack_pending": -1 });
        let config = match self.consumer(stream, name).await? {
            Some(mut info) => info["config"].take(),
            None => {
                let filter = self.subject(stream, name);
                json!({ "durable_name": name, "filter_subject": filter, "ack_policy": "explicit", "max_waiting": 65_536 })
            }
        };
        let Some(config) = amended(config, wanted) else { return Ok(()) };
        let stream = self.name(stream);
        let call = format!("CONSUMER.DURABLE.CREATE.{stream}.{name}");
        self.link
            .api::<IgnoredAny>(call, json!({ "stream_name": stream, "config": config }))
            .await
            .map(drop)
    }

    async fn consumer(&self, stream: Stream, name: &str) -> Result<Option<Value>> {
        self.link.api(format!("CONSUMER.INFO.{}.{name}", self.name(stream)), json!({})).await
    }

    /// The backlog's consumers, even of classes that only another machine's file still names.
    pub async fn sources(&self) -> Result<Vec<String>> {
        let call = format!("CONSUMER.NAMES.{}", self.name(Stream::Tasks));
        let answer: Value = self.link.api(call, json!({})).await?.unwrap_or_default();
        let names = answer["consumers"].as_array().into_iter().flatten();
        Ok(names.filter_map(|name| name.as_str().map(String::from)).collect())
    }

    /// Counts a stream, if it exists, and then what `consumers` have taken from it. In that order
    /// a task that ends meanwhile counts as waiting, so the room is never overstated.
    pub async fn census(&self, stream: Stream, consumers: &[String]) -> Result<Option<Census>> {
        let info = self.link.api::<Value>(format!("STREAM.INFO.{}", self.name(stream)), json!({}));
        let Some(info) = info.await? else { return Ok(None) };
        let count = |value: &Value| value.as_u64().unwrap_or_default();
        let (messages, last) =
            (count(&info["state"]["messages"]), count(&info["state"]["last_seq"]));
        let mut census = Census { messages, last, ..Census::default() };
        let infos = try_join_all(consumers.iter().map(|name| self.consumer(stream, name))).await?;
        for info in infos.iter().flatten() {
            census.taken += count(&info["num_ack_pending"]);
            census.last_taken = census.last_taken.max(count(&info["delivered"]["stream_seq"]));
        }
        Ok(Some(census))
    }
}

/// `config` with the keys of `wanted`, unless it has them already.
fn amended(mut config: Value, wanted: Value) -> Option<Value> {
    let mut differs = false;
    for (key, value) in wanted.as_object()? {
        differs |=
            config.as_object_mut()?.insert(key.clone(), value.clone()).as_ref() != Some(value);
    }
    differs.then_some(config)
}

/// A duration as NATS takes it, within the century that it can add to today.
pub fn nanos(duration: Duration) -> u64 {
    duration.min(Duration::from_secs(100 * 365 * 86_400)).as_nanos() as u64
}
