//! One client's connection, and the bounds on all of them.
//!
//! A connection takes one of `max_connections` seats with its first request about tasks.
//! [`SPARE`] more may be open without a seat, so status, reloads, metrics and health are answered
//! however many submitters there are, and clients without a token cannot take the seats. A named
//! token gets a seat only while it has fewer than are free.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use hyper::StatusCode;
use hyper::http::Extensions;
use parking_lot::Mutex;
use tokio::io::AsyncRead;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, sleep, timeout};

use crate::daemon::access::Caller;
use crate::daemon::places::{NoPlace, Place, Places};
use crate::daemon::wire::{Code, Problem};

const SPARE: usize = 256;
/// How often a connection is checked for silence. A request sets no timer of its own.
const TICK: Duration = Duration::from_millis(500);
/// How long a handshake is safe from giving way to a newer connection.
const HANDSHAKE_GRACE: Duration = Duration::from_millis(250);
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
    client_timeout: Duration,
    /// By the token's name.
    seats: Places<String>,
    /// A place for each open connection, seated or not.
    places: Arc<Semaphore>,
    /// Wakes the oldest handshake that has had its grace, when a new connection finds no place.
    place_wanted: Notify,
    open: AtomicUsize,
    closing: AtomicBool,
}

impl Connections {
    pub fn new(max: usize, client_timeout: Duration) -> Arc<Self> {
        Arc::new(Self {
            max,
            client_timeout,
            seats: Places::new(max),
            places: Arc::new(Semaphore::new(max + SPARE)),
            place_wanted: Notify::new(),
            open: AtomicUsize::new(0),
            closing: AtomicBool::new(false),
        })
    }

    /// Waits for a place for one more connection, which is given back with [`Self::finish`].
    pub async fn open(
        self: &Arc<Self>,
        transport: Transport,
    ) -> (Arc<Client>, OwnedSemaphorePermit) {
        if self.places.available_permits() == 0 {
            self.place_wanted.notify_one();
        }
        let place = self.places.clone().acquire_owned().await.expect("it is never closed");
        self.open.fetch_add(1, Relaxed);
        let (connections, (caller, seat, turn, active, excused, probe_wanted)) =
            (self.clone(), Default::default());
        (
            Arc::new(Client {
                transport,
                connections,
                caller,
                seat,
                turn,
                active,
                excused,
                probe_wanted,
            }),
            place,
        )
    }

    /// Ends once a handshake that begins now must give its place to a newer connection.
    pub async fn crowded_out(&self) {
        sleep(HANDSHAKE_GRACE).await;
        self.place_wanted.notified().await;
        while self.places.available_permits() > 0 {
            self.place_wanted.notified().await;
        }
    }

    /// Ends a connection, after reading what is left of `unread` if its place can be spared.
    pub async fn finish(
        &self,
        _place: OwnedSemaphorePermit,
        unread: Option<impl AsyncRead + Unpin>,
    ) {
        self.open.fetch_sub(1, Relaxed);
        if let Some(mut stream) = unread.filter(|_| self.places.available_permits() > 0) {
            let _ = timeout(LINGER, tokio::io::copy(&mut stream, &mut tokio::io::sink())).await;
        }
    }

    /// From now on each answer ends its connection, and says so, which no client can race with.
    /// Silent connections are closed within a second.
    pub fn close(&self) {
        self.closing.store(true, Relaxed);
    }

    /// Whether this answer is a connection's last. Refused submitters give up their seats once
    /// those are scarce, so that a flood at one pool does not shut out the others.
    pub fn ends_with(&self, status: StatusCode) -> bool {
        let scarce = || self.seats.free() < self.max / 4;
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

/// Who must act next on a connection. Only on its own turn is a client's silence a fault.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Turn {
    /// It is to send a request, or read an answer.
    #[default]
    Client,
    /// The answer has not begun.
    DaemonHead,
    /// A streamed answer waits for its next line.
    DaemonLine,
}

/// What is known of one connection.
pub struct Client {
    pub transport: Transport,
    connections: Arc<Connections>,
    /// Whoever sent the latest request.
    caller: Mutex<Option<Arc<Caller>>>,
    seat: OnceLock<Place<String>>,
    turn: Mutex<Turn>,
    /// Something happened since the last tick.
    active: AtomicBool,
    excused: AtomicBool,
    /// Asks a streamed answer for a space, which shows whether the client is still there.
    pub probe_wanted: Notify,
}

impl Client {
    /// The client that sent a request.
    pub fn of(extensions: &Extensions) -> &Arc<Self> {
        extensions.get().expect("the server gives every request its client")
    }

    /// It fails for a request that needed no token.
    pub fn caller(&self) -> Result<Arc<Caller>, Problem> {
        self.caller.lock().clone().ok_or_else(|| Problem::new(Code::Unauthorized, "send a token"))
    }

    pub fn set_caller(&self, caller: Option<Arc<Caller>>) {
        *self.caller.lock() = caller;
    }

    /// How long the client may take to send a body, or each part of a batch.
    pub fn timeout(&self) -> Duration {
        self.connections.client_timeout
    }

    pub fn take_seat(&self, caller: &Caller) -> Result<(), Problem> {
        let connections = &self.connections;
        if self.seat.get().is_none() {
            let seat = connections.seats.take(caller.mark()).map_err(|why| {
                let max = connections.max;
                let detail = match why {
                    NoPlace::AllTaken => format!("all {max} of max_connections are in use"),
                    NoPlace::HasShare(name) => {
                        format!("the token {name} has its share of the {max} of max_connections")
                    }
                };
                Problem::new(Code::Overloaded, detail)
            })?;
            self.seat.get_or_init(|| seat);
        }
        Ok(())
    }

    pub fn turn(&self) -> Turn {
        *self.turn.lock()
    }

    pub fn set_turn(&self, turn: Turn) {
        *self.turn.lock() = turn;
        self.mark_active();
    }

    pub fn mark_active(&self) {
        self.active.store(true, Relaxed);
    }

    /// Does work that keeps a client from sending, and so from getting to its answers.
    pub async fn excuse_silence(&self, work: impl Future<Output = ()>) {
        self.excused.store(true, Relaxed);
        work.await;
        self.excused.store(false, Relaxed);
        self.mark_active();
    }

    /// Ends once the client has kept the daemon waiting too long: between requests, within a
    /// request's headers, or by not reading an answer. It also ends with the client's sign-in.
    pub async fn timed_out(&self) {
        let connections = &self.connections;
        let mut silence = Duration::ZERO;
        while silence < connections.client_timeout {
            sleep(TICK).await;
            if self.caller.lock().as_ref().is_some_and(|caller| caller.has_expired()) {
                return;
            }
            if self.active.swap(false, Relaxed)
                || self.excused.load(Relaxed)
                || self.turn() != Turn::Client
            {
                silence = Duration::ZERO;
                continue;
            }
            let in_the_way =
                self.seat.get().is_none() && connections.places.available_permits() == 0;
            if in_the_way || connections.closing.load(Relaxed) {
                return;
            }
            silence += TICK;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::{Mode, Settings};
    use crate::daemon::access::Access;
    use crate::daemon::task::Timestamp;

    const HOUR: Duration = Duration::from_secs(3600);

    #[tokio::test(start_paused = true)]
    async fn stalled_handshakes_give_way_at_once_and_only_as_needed() {
        let connections = Connections::new(1, HOUR);
        let mut stalled = Vec::new();
        for _ in 0..=SPARE {
            let (place, connections) =
                (connections.open(Transport::Tcp).await, connections.clone());
            stalled.push(tokio::spawn(async move {
                connections.crowded_out().await;
                drop(place);
            }));
        }
        sleep(HANDSHAKE_GRACE + Duration::from_millis(10)).await;
        let (began, mut newcomers) = (Instant::now(), Vec::new());
        for _ in 0..100 {
            newcomers.push(timeout(HOUR, connections.open(Transport::Tcp)).await.unwrap());
        }
        assert_eq!(began.elapsed(), Duration::ZERO);
        assert_eq!(stalled.iter().filter(|task| task.is_finished()).count(), 100);
    }

    #[tokio::test(start_paused = true)]
    async fn a_stream_ends_with_its_sign_in() {
        let settings = Settings::parse("[pools]", "pool.toml", Mode::Client).unwrap();
        let (access, now) = (Access::new("owner", &settings.service).unwrap(), Timestamp::now());
        let code = access.new_link(&access.owner(), true, now + HOUR);
        let (token, end) = access.sign_in(&code, now).unwrap();
        let mut caller = access.identify(&token).unwrap();
        assert_eq!(caller.sign_in_ends, Some(end));

        let (client, _place) = Connections::new(1, HOUR).open(Transport::Tcp).await;
        client.set_turn(Turn::DaemonLine);
        client.set_caller(Some(caller.clone()));
        assert!(timeout(10 * TICK, client.timed_out()).await.is_err());
        Arc::make_mut(&mut caller).sign_in_ends = Some(now);
        client.set_caller(Some(caller));
        assert!(timeout(10 * TICK, client.timed_out()).await.is_ok());
    }
}
