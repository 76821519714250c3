//! Makes a pool's streams and consumers, and changes their limits.

use std::time::Duration;

use async_nats::jetstream::consumer::{self, AckPolicy};
use async_nats::jetstream::response::Response;
use async_nats::jetstream::stream::{self, DiscardPolicy, RetentionPolicy};
use async_nats::jetstream::{Error, ErrorCode};
use futures_util::future::try_join_all;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::connection::away;
use super::shares::Retention;
use super::streams::{LINE, OF_LINES, Stream, Streams, consumer_of};
use crate::DEFAULT_CLASS;
use crate::config::PoolSettings;
use crate::daemon::task::{Idempotency, Result};

/// The ways in which NATS says that it cannot set so many bytes aside.
const TOO_LARGE: [ErrorCode; 4] = [
    ErrorCode::STORAGE_RESOURCES_EXCEEDED,
    ErrorCode::STREAM_MAX_STREAM_BYTES_EXCEEDED,
    ErrorCode::INSUFFICIENT_RESOURCES,
    ErrorCode::CLUSTER_NO_PEERS,
];
/// The fewest of NATS's largest messages that the notes are meant to hold, and that any stream must.
const LEAST: (u64, u64) = (16, 8);

/// Makes what is missing, and leaves the rest as it is.
pub async fn provide(streams: &Streams, pool: &PoolSettings, retention: Retention) -> Result<()> {
    let found = try_join_all(Stream::ALL.map(|stream| streams.info(stream))).await?;
    // One at a time, since the last may have to make do with the room that the others leave.
    for (stream, _) in Stream::ALL.into_iter().zip(found).filter(|(_, found)| found.is_none()) {
        create(streams, stream, retention).await?;
    }
    let classes = pool.config.classes.keys().map(String::as_str);
    let classes =
        classes.filter(|class| *class != DEFAULT_CLASS && consumer_of(pool, Some(class)) == *class);
    let classes = classes.chain([DEFAULT_CLASS]).map(|class| (Stream::Tasks, class));
    let callbacks = pool.callbacks.keys().map(|name| (Stream::Callbacks, name.as_str()));
    let lines = pool.config.is_fair_to_keys().then_some((Stream::Tasks, OF_LINES));
    let consumers = Vec::from_iter(classes.chain(callbacks).chain(lines));
    try_join_all(consumers.iter().map(|(stream, name)| provide_consumer(streams, *stream, name)))
        .await
        .map(drop)
}

async fn create(streams: &Streams, stream: Stream, retention: Retention) -> Result<()> {
    // Whether a server is part of a JetStream cluster shows only in its refusal of replicas.
    let replicas = if retention.replicas == 0 { 3 } else { retention.replicas };
    let mut config = stream::Config {
        name: streams.name(stream),
        subjects: vec![streams.subject(stream, ">")],
        ..Default::default()
    };
    let retention = Retention { replicas, ..in_nats(streams, retention).await? };
    limit(&mut config, stream, retention);
    match stream {
        Stream::Notes => {}
        Stream::Keys => config.max_messages = Idempotency::MOST_KEYS,
        Stream::Machines => config.max_messages = 1,
        Stream::Lines => {
            (config.max_messages_per_subject, config.discard) = (1, DiscardPolicy::New)
        }
        // A work queue has no limit unless it must, and then refuses the newest.
        Stream::Tasks | Stream::Callbacks => {
            (config.retention, config.discard) = (RetentionPolicy::WorkQueue, DiscardPolicy::New)
        }
    }
    let least = (LEAST.1 * streams.max_message().await? as u64) as i64;
    while let Err(error) = send(streams, "CREATE", &config).await? {
        match error.kind() {
            // Another daemon was first.
            ErrorCode::STREAM_NAME_EXIST => break,
            ErrorCode::STREAM_REPLICAS_NOT_SUPPORTED
                if config.num_replicas > 1 && streams.connection.settings.replicas.is_none() =>
            {
                config.num_replicas = 1;
            }
            ErrorCode::STREAM_MAX_BYTES_REQUIRED if config.max_bytes <= 0 => {
                config.max_bytes = required_bytes(streams, stream, retention).await?.max(least);
            }
            kind if TOO_LARGE.contains(&kind) && config.max_bytes > least => {
                // A cluster that is still forming says the same, even of the smallest stream.
                if kind == ErrorCode::CLUSTER_NO_PEERS && !error.to_string().contains("storage") {
                    return Err(away(error));
                }
                config.max_bytes = (config.max_bytes / 2).max(least);
            }
            _ => return Err(away(format_args!("it refuses to make {}: {error}", config.name))),
        }
    }
    Ok(())
}

/// The size of a stream, in an account that demands one of each. It leaves room for other pools.
async fn required_bytes(streams: &Streams, stream: Stream, retention: Retention) -> Result<i64> {
    // The client's own type needs fields that older servers do not send.
    let jetstream = streams.connection.jetstream().await?;
    let account: Value = jetstream.request("INFO", &json!({})).await.map_err(away)?;
    let tiers = account["tiers"].as_object().into_iter().flat_map(|tiers| tiers.values());
    let storage = tiers.chain([&account]).filter_map(|it| it["limits"]["max_storage"].as_i64());
    let storage = storage.filter(|bytes| *bytes > 0).min().unwrap_or(i64::MAX);
    let bytes = (retention.bytes as i64).min(storage / 16);
    Ok(match stream {
        Stream::Machines => 0,
        Stream::Keys | Stream::Lines | Stream::Callbacks => bytes / 4,
        Stream::Tasks | Stream::Notes => bytes,
    })
}

/// The outer error says that NATS gave no answer, and the inner one that it refused.
async fn send(streams: &Streams, verb: &str, config: &stream::Config) -> Result<Result<(), Error>> {
    let (jetstream, name) = (streams.connection.jetstream().await?, &config.name);
    match jetstream.request(format!("STREAM.{verb}.{name}"), config).await.map_err(away)? {
        Response::<IgnoredAny>::Ok(_) => Ok(Ok(())),
        Response::Err { error } if error.kind() == ErrorCode::CLUSTER_NOT_AVAILABLE => {
            Err(away(error))
        }
        Response::Err { error } => Ok(Err(error)),
    }
}

fn limit(config: &mut stream::Config, stream: Stream, retention: Retention) {
    if retention.replicas > 0 {
        config.num_replicas = retention.replicas as usize;
    }
    if matches!(stream, Stream::Notes | Stream::Keys) {
        config.max_age = Duration::from_secs(retention.seconds);
    }
    if stream == Stream::Notes {
        config.max_bytes = retention.bytes as i64;
    }
}

/// What a file's retention comes to in this NATS.
pub async fn in_nats(streams: &Streams, retention: Retention) -> Result<Retention> {
    let least = LEAST.0 * streams.max_message().await? as u64;
    Ok(Retention { bytes: retention.bytes.max(least), ..retention })
}

/// The limits that the streams have, if they exist.
pub async fn retention(streams: &Streams) -> Result<Option<Retention>> {
    Ok(streams.info(Stream::Notes).await?.map(|stream::Info { config, .. }| Retention {
        seconds: config.max_age.as_secs(),
        bytes: config.max_bytes.max(0) as u64,
        replicas: config.num_replicas as u64,
    }))
}

/// Gives the streams these limits. The inner error is why NATS refuses to.
pub async fn set_retention(streams: &Streams, retention: Retention) -> Result<Result<(), Error>> {
    // The notes come last, so that their limits show whether all the streams have been changed.
    for stream in Stream::ALL {
        let Some(stream::Info { config: found, .. }) = streams.info(stream).await? else {
            continue;
        };
        let mut config = found.clone();
        limit(&mut config, stream, retention);
        if config != found
            && let Err(refusal) = send(streams, "UPDATE", &config).await?
        {
            return Ok(Err(refusal));
        }
    }
    Ok(Ok(()))
}

async fn provide_consumer(streams: &Streams, stream: Stream, name: &str) -> Result<()> {
    if streams.consumer(stream, name).await?.is_some() {
        return Ok(());
    }
    let subject = if name == OF_LINES { &format!("{LINE}.*") } else { name };
    let config = consumer::Config {
        durable_name: Some(name.into()),
        filter_subject: streams.subject(stream, subject),
        ack_policy: AckPolicy::Explicit,
        max_waiting: 65_536,
        // Each task in backoff is a pending acknowledgement.
        max_ack_pending: -1,
        ..Default::default()
    };
    set_ack_wait(streams, stream, config).await
}

/// Gives a consumer this daemon's `ack_wait`. NATS counts each delay from that, so a change would
/// shift the delay of every message that is pending.
pub async fn set_ack_wait(
    streams: &Streams,
    stream: Stream,
    config: consumer::Config,
) -> Result<()> {
    let config = consumer::Config { ack_wait: streams.connection.settings.ack_wait, ..config };
    streams.handle(stream).await?.create_consumer(config).await.map(drop).map_err(away)
}
