//! Serves one client's connection, a request at a time.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Poll, ready};

use tokio::io::AsyncWriteExt;
use tokio::time::Instant;
use tokio_util::task::TaskTracker;

use super::client::{Client, Stream};
use super::clock::{Alarm, CHECK, Clock, Party};
use super::error::{Cause, GateError, write_date};
use super::exchange::{Break, Exchange, Outgoing};
use super::guard::Exposure;
use super::http1::{Body, Framing, Malformed, Output};
use super::patience;
use super::request::{self, Labels, Request};
use super::route::Route;
use super::server::Gate;
use super::slot::{Asked, Slot};
use super::suspects::Lead;
use crate::daemon::api::{self, Transport, Turn};
use crate::daemon::handler::http::trouble;
use crate::daemon::handler::{Outcome, timed_out_after};

/// Waits for room for a connection, then serves it as one of `tasks`.
pub async fn admit(gate: Arc<Gate>, stream: impl Stream, tasks: &TaskTracker) {
    let is_unix = gate.guard.exposure == Exposure::Unix;
    let transport = if is_unix { Transport::Unix } else { Transport::Tcp };
    let (watched, place) = gate.connections.open(transport).await;
    let serving = tasks.token();
    tokio::spawn(async move {
        if !is_unix {
            let _ = api::keep_alive(&stream);
        }
        let mut session = Session::new(&gate, &watched, stream);
        let revoked = gate.guard.access.revoked(|| watched.caller().ok());
        let ended_well = tokio::select! {
            biased;
            ended = session.serve() => ended.is_some(),
            () = watched.timed_out() => false,
            () = revoked, if gate.guard.takes_token() => false,
        };
        let mut stream = { session }.client.stream;
        let ended_well = ended_well && stream.shutdown().await.is_ok();
        drop(serving);
        gate.connections.finish(place, ended_well.then_some(stream)).await;
    });
}

struct Session<'a, S> {
    gate: &'a Gate,
    /// The connection as the bounds on all of them see it.
    watched: &'a api::Client,
    client: Client<S>,
    outgoing: Outgoing,
    labels: Labels,
    alarm: Alarm,
}

/// Why a request has no whole reply from the upstream.
enum Unanswered {
    Refused(GateError),
    /// The client has part of a reply, and learns by the close that it is not whole.
    Cut,
    /// It has left, or has stopped reading.
    ClientGone,
    /// Its head is still unread, and is for another pool now.
    Again,
}

impl<T: Into<GateError>> From<T> for Unanswered {
    fn from(refusal: T) -> Self {
        Self::Refused(refusal.into())
    }
}

impl<'a, S: Stream> Session<'a, S> {
    fn new(gate: &'a Gate, watched: &'a api::Client, stream: S) -> Self {
        let body = Body::new(Framing::Length(0), false);
        let outgoing = Outgoing { output: Output::default(), body };
        let (labels, alarm) = (Labels::default(), Alarm::new());
        Self { gate, watched, client: Client::new(stream), outgoing, labels, alarm }
    }

    /// It gives `None` if the connection can be closed at once, and otherwise the client may still send.
    async fn serve(&mut self) -> Option<()> {
        loop {
            self.watched.set_turn(Turn::Client);
            let head = self.read_head().await?;
            self.watched.set_turn(Turn::DaemonHead);
            let keep_alive = match head {
                Ok((route, request)) => self.answer(&route, request).await?,
                Err(refusal) => {
                    let is_head = self.client.input.unread().starts_with(b"HEAD ");
                    refusal.write(is_head, b"Connection: close\r\n", &mut self.client.output);
                    false
                }
            };
            self.flush().await?;
            if !keep_alive {
                return Some(());
            }
            self.client.input.shrink();
            self.client.output.reset();
            self.outgoing.output.reset();
        }
    }

    fn translate(&mut self, route: &Route) -> Result<Option<Request>, GateError> {
        let (input, output) = (self.client.input.unread(), &mut self.outgoing.output);
        request::translate(input, route, (&self.gate.guard, self.watched), &mut self.labels, output)
    }

    /// It gives `None` if the client closes first.
    async fn read_head(&mut self) -> Option<Result<(Arc<Route>, Request), GateError>> {
        let mut seen = 0;
        loop {
            // Parsing again only after a new line keeps a head that trickles in from costing much.
            let input = &mut self.client.input;
            let blank = input.unread().iter().take_while(|byte| b"\r\n".contains(byte)).count();
            input.consume(blank);
            let new = &input.unread()[seen..];
            if !new.is_empty() && (seen == 0 || new.contains(&b'\n')) {
                let route = self.gate.route.load_full();
                if let Some(request) = self.translate(&route).transpose() {
                    return Some(request.map(|request| (route, request)));
                }
            }
            let Client { input, stream, .. } = &mut self.client;
            if input.is_full() {
                return Some(Err(request::head_too_large()));
            }
            seen = input.unread().len();
            poll_fn(|cx| input.poll_fill(stream, cx)).await.ok().filter(|count| *count > 0)?;
        }
    }

    /// Leaves the end of the reply in the client's output, and says whether the connection goes on.
    /// It gives `None` if nothing is left to do but close.
    async fn answer(&mut self, route: &Arc<Route>, mut request: Request) -> Option<bool> {
        if request.is_for_gate {
            self.client.output.put(&[b"HTTP/1.1 204 No Content\r\n"]);
            write_date(&mut self.client.output);
            self.client.output.put(&[b"Connection: close\r\n\r\n"]);
            return Some(false);
        }
        let is_last = !request.keep_alive;
        match self.pass(route, &mut request).await {
            // The client has sent all that it will, so closing at once draws no reset.
            Ok(())
                if is_last
                    && self.outgoing.body.has_ended()
                    && self.client.input.unread().is_empty() =>
            {
                self.flush().await;
                return None;
            }
            Ok(()) => {}
            Err(Unanswered::Again) => return Some(true),
            Err(Unanswered::Cut) => return (!self.client.resets_on_close()).then_some(false),
            Err(Unanswered::ClientGone) => return None,
            Err(Unanswered::Refused(refusal)) => {
                request.keep_alive &= self.outgoing.body.has_ended() && !self.gate.is_closing();
                refusal.write(request.is_head, request.connection_line(), &mut self.client.output);
            }
        }
        Some(request.keep_alive)
    }

    async fn pass(&mut self, route: &Arc<Route>, request: &mut Request) -> Result<(), Unanswered> {
        let (key, class) = (self.labels.key(), self.labels.class());
        let asked = route.asked(request.target, key);
        let admitted =
            route.admission.admit(asked, class, &mut self.alarm, self.client.hung_up()).await;
        // A request that has waited through a reload goes where the file now says. If the address
        // has passed to another pool, the request goes there only if its own has turned it away.
        let mut moved = self.gate.successor(route);
        let is_other =
            |latest: &mut Arc<Route>| latest.admission.pool_name() != route.admission.pool_name();
        if moved.take_if(is_other).is_some() && admitted.is_err() {
            return Err(Unanswered::Again);
        }
        self.outgoing.body = request.body(&moved.as_ref().unwrap_or(route).upstream);
        if let Some(moved) = &moved {
            self.translate(moved).inspect_err(|_| request.keep_alive = false)?;
        }
        self.client.input.consume(request.head_length);
        request.expects_continue &= !self.outgoing.take_from(&mut self.client)?;
        let mut slot = admitted?.ok_or(Unanswered::ClientGone)?;
        if slot.waited >= patience::SHORTEST && self.client.has_left_mid_upload().await {
            return Err(Unanswered::ClientGone);
        }
        self.send(moved.as_ref().unwrap_or(route), request, &mut slot).await
    }

    async fn send(
        &mut self,
        route: &Route,
        request: &mut Request,
        slot: &mut Slot<'_>,
    ) -> Result<(), Unanswered> {
        let Self { gate, client, outgoing, labels, alarm, .. } = self;
        let upstream = &*route.upstream;
        let asked = route.asked(request.target, labels.key());
        let lead = upstream.suspects.lock().lead();
        let (mut kept, mut now) = (upstream.connections.reuse().await, slot.began);
        loop {
            let mut connection = match kept.take() {
                Some(connection) => connection,
                None => {
                    let connecting = upstream.connections.connect(Some(route.admission.timeout));
                    let connected = Box::pin(connecting).await;
                    now = Instant::now();
                    connected.map_err(|outcome| blame(slot, asked, Cause::Unreachable, outcome))?
                }
            };
            connection.socket.begin_request();
            let ends = (&mut *client, &mut connection.protocol);
            let mut exchange =
                Exchange::new((gate, route, asked.key), ends, (request, outgoing), alarm, now);
            let head = exchange.head().await;
            // An upstream that gives up on a slow client is in no trouble.
            let blames_upstream = !exchange.was_client_slow();
            let response = match head {
                Ok(response) => response,
                Err(cause) => {
                    let idle = { exchange }.idle_time();
                    // A server may close an idle connection at any time. The request goes to
                    // another only if TCP shows that it never arrived.
                    if matches!(cause, Break::NoReply)
                        && connection.reused
                        && Box::pin(connection.socket.left_unread(false)).await
                        && outgoing.output.rewind()
                    {
                        continue;
                    }
                    slot.discount(idle);
                    return Err(explain(cause, slot, (asked, lead), blames_upstream));
                }
            };
            route.admission.note_client(slot.waited, || exchange.client().seems_gone());
            match trouble(response.status, response.retry_after, upstream.max_hold) {
                Some(_) if !blames_upstream => slot.fail(),
                trouble => slot.answered(asked, response.status, trouble),
            }
            // Any other upstream may send a head first, and do its work after.
            if response.is_endless() {
                slot.note_pace(exchange.idle_time());
            }
            let ended = exchange.body().await;
            let idle = { exchange }.idle_time();
            if ended.is_ok() {
                slot.note_pace(idle);
            }
            slot.discount(idle);
            match ended {
                Ok(true) => upstream.connections.keep(connection).await,
                Ok(false) => {}
                Err(Break::ClientLeft | Break::ClientSlow) => return Err(Unanswered::ClientGone),
                Err(cause) => {
                    // A stream that breaks or falls silent says little about new requests.
                    let is_sized = matches!(response.framing, Framing::Length(_));
                    explain(cause, slot, (asked, lead), is_sized && blames_upstream);
                    return Err(Unanswered::Cut);
                }
            }
            return Ok(());
        }
    }

    /// Writes the end of a reply, which takes no worker.
    async fn flush(&mut self) -> Option<()> {
        let (Self { gate, client, alarm, .. }, mut clock) = (self, None);
        poll_fn(|cx| {
            loop {
                let mut moved = 0;
                if let Poll::Ready(written) = client.poll_write(&mut moved, cx) {
                    client.reset_on_close(false);
                    return Poll::Ready(written.ok());
                }
                let (now, limit) = (Instant::now(), gate.client_timeout);
                let clock = clock.get_or_insert_with(|| Clock::new(limit, limit, now));
                match clock.note(moved + client.newly_received(), Party::Client, now) {
                    Some(deadline) => ready!(alarm.poll_until(deadline.min(now + CHECK), cx)),
                    None => return Poll::Ready(None),
                }
            }
        })
        .await
    }
}

/// Counts an exchange that broke off, and gives the answer for a client that has none yet.
fn explain(
    cause: Break,
    slot: &mut Slot<'_>,
    (asked, lead): (Asked<'_>, Lead),
    blames: bool,
) -> Unanswered {
    let host = asked.upstream.connections.host();
    let (cause, outcome) = match cause {
        Break::ClientLeft => return Unanswered::ClientGone,
        Break::BadRequest(malformed) => return malformed.into(),
        Break::ClientSlow => {
            return GateError::new(Cause::SlowClient, "the request's body came too slowly").into();
        }
        Break::NoReply => {
            let text = format!("no reply from {host}: it closed the connection");
            (Cause::BadReply, Outcome::Unavailable(text))
        }
        Break::BadReply(Malformed(why)) => {
            (Cause::BadReply, Outcome::Unavailable(format!("broken reply from {host}: {why}")))
        }
        Break::TimedOut(limit) => (Cause::TimedOut, timed_out_after(limit)),
    };
    if !blames {
        slot.fail();
    } else if cause == Cause::TimedOut
        && asked.upstream.suspects.lock().hangs_alone(asked.target, lead)
    {
        slot.hung_alone(asked, &outcome);
    } else {
        slot.broke(asked, &outcome);
    }
    GateError::new(cause, outcome.cause().unwrap_or_default()).into()
}

fn blame(slot: &mut Slot<'_>, asked: Asked<'_>, cause: Cause, outcome: Outcome) -> GateError {
    slot.broke(asked, &outcome);
    GateError::new(cause, outcome.cause().unwrap_or_default())
}
