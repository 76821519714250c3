//! The connection to NATS, and sending over it.

use std::collections::HashMap;
use std::error::Error;
use std::fmt::Display;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use async_nats::connection::State;
use async_nats::jetstream::context::{ContextBuilder, PublishError};
use async_nats::jetstream::message::PublishMessage;
use async_nats::jetstream::{self, Context, ErrorCode};
use async_nats::{Client, ConnectOptions, Event, Subject};
use bytes::Bytes;
use futures_util::StreamExt;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit, watch};
use tokio_util::sync::CancellationToken;

use crate::config::NatsSettings;
use crate::daemon::task::{Result, TaskError};

/// The longest wait for one answer.
pub const PATIENCE: Duration = Duration::from_secs(5);
/// The wait before something that NATS did not do is tried again.
pub const AGAIN: Duration = Duration::from_millis(250);

/// The most tasks that are sent before any of their answers is awaited, and that are under way in
/// all. The client has room for 5,000 answers, and frees a place only when its answer is awaited.
pub const BULK: (usize, usize) = (1024, 4096);
/// About the most bytes of stored messages that are asked for at once. NATS drops a client for
/// which 64 MiB wait, and sends these in base64.
const READ_BYTES: usize = 16 << 20;
/// How long acknowledgements are gathered.
const GATHER: Duration = Duration::from_millis(1);
/// NATS's storage counts as full for this long after it has refused a write.
const FULL: Duration = Duration::from_secs(3);

pub struct Connection {
    pub settings: NatsSettings,
    connected: OnceLock<(Client, Context)>,
    /// Fires once the first try to connect has ended, either way.
    tried: CancellationToken,
    /// The number of the last connection that was noticed, and when that was.
    noticed: Mutex<(u64, Instant)>,
    bulk: Semaphore,
    reads: Semaphore,
    watches: Mutex<HashMap<String, watch::Sender<()>>>,
    /// The acknowledgements that are being gathered.
    acks: Mutex<Vec<Subject>>,
    /// When NATS last refused a write for want of storage.
    full_at: Mutex<Option<Instant>>,
    /// Held for each write while storage is full. It counts the bytes of outcomes that have been
    /// given up since that last helped.
    pub freeing: tokio::sync::Mutex<u64>,
}

impl Connection {
    /// Connects in the background, for as long as it takes.
    pub fn open(settings: NatsSettings) -> Arc<Self> {
        let (connected, tried, watches, acks, full_at, freeing) = Default::default();
        let (bulk, reads) = (Semaphore::new(BULK.1), Semaphore::new(READ_BYTES));
        let connection = Arc::new(Self {
            settings,
            connected,
            tried,
            noticed: Mutex::new((0, Instant::now())),
            bulk,
            reads,
            watches,
            acks,
            full_at,
            freeing,
        });
        tokio::spawn(connection.clone().keep_trying());
        connection
    }

    async fn keep_trying(self: Arc<Self>) {
        let mut logged = String::new();
        loop {
            let connected = self.connect().await.map(|client| {
                let builder = ContextBuilder::new().timeout(PATIENCE).ack_timeout(PATIENCE);
                let context = builder.backpressure_on_inflight(true).build(client.clone());
                self.connected.get_or_init(|| (client, context));
            });
            self.tried.cancel();
            let Err(cause) = connected.map_err(|error| error.to_string()) else { return };
            if cause != logged {
                tracing::warn!("cannot connect to NATS, and will keep trying: {cause}");
                logged = cause;
            }
            tokio::time::sleep(2 * AGAIN).await;
        }
    }

    async fn connect(&self) -> anyhow::Result<Client> {
        let mut options = ConnectOptions::new()
            .name("hotpool")
            .ping_interval(PATIENCE)
            .reconnect_delay_callback(|tries| AGAIN * tries.saturating_sub(1).min(2) as u32)
            .event_callback(|event| async move {
                match event {
                    Event::Connected => tracing::info!("connected to NATS"),
                    Event::Disconnected => tracing::warn!("lost NATS, and will keep trying"),
                    Event::ServerError(error) => tracing::warn!("NATS says: {error}"),
                    _ => {}
                }
            });
        if let Some(path) = &self.settings.credentials {
            options = options.credentials_file(path).await?;
        }
        if let Some(password) = self.settings.password.as_ref().map(|secret| secret.expose().into())
        {
            options = match self.settings.user.clone() {
                Some(user) => options.user_and_password(user, password),
                None => options.token(password),
            };
        }
        if let Some(tls) = self.settings.tls.clone() {
            options = options.require_tls(true);
            if let Some(path) = tls.ca_file {
                options = options.add_root_certificates(path);
            }
            if let Some((cert, key)) = tls.identity {
                options = options.add_client_certificate(cert, key);
            }
        }
        Ok(options.connect(&self.settings.urls).await?)
    }

    pub fn is_connected(&self) -> bool {
        self.connected.get().is_some_and(|both| both.0.connection_state() == State::Connected)
    }

    /// The number of the present connection, or of the last.
    pub fn number(&self) -> u64 {
        self.connected.get().map_or(0, |both| both.0.statistics().connects.load(Relaxed))
    }

    /// The time since the first call of this over the present connection.
    pub fn age(&self) -> Duration {
        let (mut noticed, number) = (self.noticed.lock(), self.number());
        if noticed.0 != number {
            *noticed = (number, Instant::now());
        }
        noticed.1.elapsed()
    }

    /// Fails at once while NATS is away, where the client would hold a request for its return.
    async fn get(&self) -> Result<&(Client, Context)> {
        if self.connected.get().is_none() {
            let _ = Box::pin(tokio::time::timeout(PATIENCE, self.tried.cancelled())).await;
        }
        self.connected.get().filter(|_| self.is_connected()).ok_or_else(|| away("not connected"))
    }

    pub async fn client(&self) -> Result<&Client> {
        self.get().await.map(|(client, _)| client)
    }

    pub async fn jetstream(&self) -> Result<&Context> {
        self.get().await.map(|(_, context)| context)
    }

    /// Room to send so many tasks, at most `BULK.0`, and only then await their answers.
    pub async fn room_to_send(&self, count: usize) -> SemaphorePermit<'_> {
        self.bulk.acquire_many(count as u32).await.expect("it is never closed")
    }

    /// Room to read a stored message of any size.
    pub async fn room_to_read(&self) -> Result<SemaphorePermit<'_>> {
        let bytes = self.client().await?.max_payload().min(READ_BYTES) as u32;
        Ok(self.reads.acquire_many(bytes).await.expect("it is never closed"))
    }

    pub fn since_full(&self) -> Option<Duration> {
        self.full_at.lock().map(|at| at.elapsed())
    }

    /// Fails while NATS has no storage for new tasks.
    pub fn check_storage(&self) -> Result<()> {
        if self.since_full().is_some_and(|since| since < FULL) { Err(no_storage()) } else { Ok(()) }
    }

    /// Sends a message to a stream, after any sent before. The second future gives its number
    /// once it is stored, or `None` if it expected another to be the last on its subject.
    pub async fn send(
        self: &Arc<Self>,
        subject: String,
        message: PublishMessage,
    ) -> Result<impl Future<Output = Result<Option<u64>>> + use<>> {
        let stored = self.jetstream().await?.send_publish(subject, message).await.map_err(away)?;
        let connection = self.clone();
        Ok(async move {
            stored.await.map(|ack| Some(ack.sequence)).or_else(|error| connection.refused(&error))
        })
    }

    fn refused(&self, error: &PublishError) -> Result<Option<u64>> {
        let cause = error.source().and_then(|cause| cause.downcast_ref::<jetstream::Error>());
        match cause.map(jetstream::Error::kind) {
            Some(ErrorCode::STREAM_WRONG_LAST_SEQUENCE) => Ok(None),
            Some(
                ErrorCode::STREAM_WRONG_LAST_SEQUENCE_CONSTANT
                | ErrorCode::STREAM_DUPLICATE_MESSAGE_CONFLICT,
            ) => Err(contended()),
            Some(
                ErrorCode::ACCOUNT_RESOURCES_EXCEEDED
                | ErrorCode::INSUFFICIENT_RESOURCES
                | ErrorCode::STORAGE_RESOURCES_EXCEEDED,
            ) => {
                *self.full_at.lock() = Some(Instant::now());
                Err(no_storage())
            }
            _ => Err(away(error)),
        }
    }

    /// Changes with each message to a subject, from a moment after this call. All who watch one
    /// subject share a subscription, since NATS would send each of them the whole message.
    pub async fn watch(self: &Arc<Self>, subject: String) -> Result<watch::Receiver<()>> {
        let (client, connection) = (self.client().await?.clone(), self.clone());
        let mut watches = self.watches.lock();
        if let Some(sender) = watches.get(&subject) {
            return Ok(sender.subscribe());
        }
        let (sender, receiver) = watch::channel(());
        watches.insert(subject.clone(), sender.clone());
        tokio::spawn(async move {
            let mut messages = client.subscribe(subject.clone()).await.ok();
            loop {
                tokio::select! {
                    Some(_) = async { messages.as_mut()?.next().await } => sender.send_replace(()),
                    () = sender.closed() => {
                        let mut watches = connection.watches.lock();
                        if sender.is_closed() {
                            return drop(watches.remove(&subject));
                        }
                    }
                }
            }
        });
        Ok(receiver)
    }

    /// Acknowledges a message together with those that follow it shortly, which saves a write to the
    /// socket for each. The first caller waits and sends them all, so this must not be cancelled.
    pub async fn acknowledge(&self, reply: Subject) {
        let is_first = {
            let mut acks = self.acks.lock();
            acks.push(reply);
            acks.len() == 1
        };
        if is_first {
            tokio::time::sleep(GATHER).await;
            let replies = std::mem::take(&mut *self.acks.lock());
            let Ok(client) = self.client().await else { return };
            for reply in replies {
                let _ = client.publish(reply, Bytes::new()).await;
            }
        }
    }

    /// Tells whoever listens now. Listeners also look for themselves, so a hint may be lost.
    pub async fn hint(&self, subject: String, body: Bytes) {
        if let Ok(client) = self.client().await {
            let _ = client.publish(subject, body).await;
        }
    }
}

pub fn no_storage() -> TaskError {
    TaskError::Unavailable(
        "NATS has reached the storage limit of its server or account, so new tasks are refused"
            .into(),
    )
}

/// From 2.11, a cluster refuses a write while an earlier one that it depends on is undecided.
pub fn contended() -> TaskError {
    away("an earlier write is still under way")
}

pub fn away(cause: impl Display) -> TaskError {
    TaskError::Unavailable(format!("NATS cannot be used: {cause}"))
}
