//! One client's connection, and the bounds on all of them.
//!
//! A connection takes one of `max_connections` seats with its first request about tasks.
//! [`SPARE`] more may be open without a seat, so status, reloads, metrics and health are answered
//! however many submitters there are, and clients without the token cannot take the seats.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use hyper::StatusCode;
use hyper::header::{CONNECTION, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, sleep, timeout};

use super::{Api, routes};
use crate::daemon::wire::{Code, Problem};

const SPARE: usize = 256;
const MAX_HEADER_BYTES: usize = 32 * 1024;
/// How often a connection is checked for silence. A request sets no timer of its own.
const TICK: Duration = Duration::from_millis(500);
/// How long a refused request's body is still read, since closing on it would reset the
/// connection before the client has seen the refusal.
const LINGER: Duration = Duration::from_secs(2);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Transport {
    /// File permissions have already decided who gets in.
    Unix,
    Tcp,
}

pub struct Connections {
    max: usize,
    pub(super) client_timeout: Duration,
    seats: Arc<Semaphore>,
    room: Arc<Semaphore>,
    open: AtomicUsize,
    closing: AtomicBool,
}

impl Connections {
    pub(super) fn new(max: usize, client_timeout: Duration) -> Self {
        Self {
            max,
            client_timeout,
            seats: Arc::new(Semaphore::new(max)),
            room: Arc::new(Semaphore::new(max + SPARE)),
            open: AtomicUsize::new(0),
            closing: AtomicBool::new(false),
        }
    }

    /// From now on each answer ends its connection, and says so, which no client can race with.
    /// Silent connections are closed within a second.
    pub fn close(&self) {
        self.closing.store(true, Relaxed);
    }

    /// Whether this answer is a connection's last. Refused submitters give up their seats once
    /// those are scarce, so that a flood at one pool does not shut out the others.
    fn ends_with(&self, status: StatusCode) -> bool {
        let scarce = || self.seats.available_permits() < self.max / 4;
        self.closing.load(Relaxed) || (status == StatusCode::TOO_MANY_REQUESTS && scarce())
    }

    /// Waits, up to `limit`, until no connection is open.
    pub async fn closed(&self, limit: Duration) {
        let deadline = Instant::now() + limit;
        while self.open.load(Relaxed) > 0 && Instant::now() < deadline {
            sleep(Duration::from_millis(2)).await;
        }
    }
}

/// What is known of one connection.
pub(super) struct Client {
    pub transport: Transport,
    seat: OnceLock<OwnedSemaphorePermit>,
    /// The client is waiting for the daemon, so its silence is no fault.
    served: AtomicBool,
    /// Something happened since the last tick.
    stirred: AtomicBool,
}

impl Client {
    pub fn take_seat(&self, connections: &Connections) -> Result<(), Problem> {
        if self.seat.get().is_none() {
            let seat = connections.seats.clone().try_acquire_owned().map_err(|_| {
                let max = connections.max;
                Problem::new(Code::Overloaded, format!("all {max} of max_connections are in use"))
            })?;
            self.seat.get_or_init(|| seat);
        }
        Ok(())
    }

    /// Says whose turn it is: the daemon's to answer, or else the client's to read or send.
    pub fn set_served(&self, served: bool) {
        self.served.store(served, Relaxed);
        self.stir();
    }

    pub fn stir(&self) {
        self.stirred.store(true, Relaxed);
    }

    /// Ends once the client has kept the daemon waiting too long: between requests, within a
    /// request's headers, or by not reading an answer.
    async fn too_silent(&self, connections: &Connections) {
        let mut silence = Duration::ZERO;
        while silence < connections.client_timeout {
            sleep(TICK).await;
            if self.stirred.swap(false, Relaxed) || self.served.load(Relaxed) {
                silence = Duration::ZERO;
                continue;
            }
            let in_the_way = self.seat.get().is_none() && connections.room.available_permits() == 0;
            if in_the_way || connections.closing.load(Relaxed) {
                return;
            }
            silence += TICK;
        }
    }
}

impl Api {
    /// Waits for room for a connection, then serves it in the background.
    pub async fn admit(
        self: Arc<Self>,
        mut stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        transport: Transport,
    ) {
        let Ok(room) = self.connections.room.clone().acquire_owned().await else { return };
        self.connections.open.fetch_add(1, Relaxed);
        tokio::spawn(async move {
            let ended_well = self.converse(&mut stream, transport).await;
            self.connections.open.fetch_sub(1, Relaxed);
            if ended_well && self.connections.room.available_permits() > 0 {
                let _ = timeout(LINGER, tokio::io::copy(&mut stream, &mut tokio::io::sink())).await;
            }
            drop(room);
        });
    }

    async fn converse(
        &self,
        stream: impl AsyncRead + AsyncWrite + Unpin,
        transport: Transport,
    ) -> bool {
        let (seat, served, stirred) = Default::default();
        let client = &Arc::new(Client { transport, seat, served, stirred });
        let service = service_fn(|request| async move {
            client.set_served(true);
            let mut response = routes::answer(self, client, request).await;
            client.set_served(false);
            if self.connections.ends_with(response.status()) {
                response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
            }
            Ok::<_, Infallible>(response)
        });
        let http = http1::Builder::new()
            .header_read_timeout(None)
            .max_header_size(MAX_HEADER_BYTES)
            .serve_connection(TokioIo::new(stream), service);
        tokio::select! {
            biased;
            result = pin!(http) => result.is_ok(),
            () = client.too_silent(&self.connections) => false,
        }
    }
}
