//! The connection to NATS, and sending over it.

use std::fmt::Display;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use async_nats::connection::State;
use async_nats::jetstream::Context;
use async_nats::jetstream::context::{ContextBuilder, PublishErrorKind};
use async_nats::jetstream::message::PublishMessage;
use async_nats::{Client, ConnectOptions, Event};
use bytes::Bytes;
use tokio_util::sync::CancellationToken;

use crate::config::NatsSettings;
use crate::daemon::task::{Result, TaskError};

/// The longest wait for one answer.
pub const PATIENCE: Duration = Duration::from_secs(5);
/// The wait before something that NATS did not do is tried again.
pub const AGAIN: Duration = Duration::from_millis(250);

pub struct Connection {
    pub settings: NatsSettings,
    connected: OnceLock<(Client, Context)>,
    /// Fires once the first try to connect has ended, either way.
    tried: CancellationToken,
}

impl Connection {
    /// Connects in the background, for as long as it takes.
    pub fn open(settings: NatsSettings) -> Arc<Self> {
        let connection =
            Arc::new(Self { settings, connected: OnceLock::new(), tried: Default::default() });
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

    /// Sends a message to a stream, after any sent before. The second future gives its number
    /// once it is stored, or `None` if it expected another to be the last on its subject.
    pub async fn send(
        &self,
        subject: String,
        message: PublishMessage,
    ) -> Result<impl Future<Output = Result<Option<u64>>> + use<>> {
        let stored = self.jetstream().await?.send_publish(subject, message).await.map_err(away)?;
        Ok(async move {
            match stored.await {
                Ok(ack) => Ok(Some(ack.sequence)),
                Err(error) if error.kind() == PublishErrorKind::WrongLastSequence => Ok(None),
                Err(error) => Err(away(error)),
            }
        })
    }

    /// Stores a message if the last on its subject is number `last`, where 0 means none.
    pub async fn swap(&self, subject: String, last: u64, body: Bytes) -> Result<Option<u64>> {
        let message = PublishMessage::build().payload(body).expected_last_subject_sequence(last);
        self.send(subject, message).await?.await
    }

    /// Tells whoever listens now. Listeners also look for themselves, so a hint may be lost.
    pub async fn hint(&self, subject: String, body: Bytes) {
        if let Ok(client) = self.client().await {
            let _ = client.publish(subject, body).await;
        }
    }
}

pub fn away(cause: impl Display) -> TaskError {
    TaskError::Unavailable(format!("NATS cannot be used: {cause}"))
}
