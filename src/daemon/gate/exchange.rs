//! One request and its reply on one connection to the upstream. Both bodies flow at once, and each
//! is read only as fast as the other side takes it.

use std::future::poll_fn;
use std::io::ErrorKind;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use hyper::StatusCode;
use tokio::time::Instant;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::client::{Client, Stream};
use super::clock::{Alarm, CHECK, Clock, Party};
use super::http1::{Body, Framing, Malformed, Output};
use super::request::Request;
use super::response::{self, Response};
use super::route::Route;
use super::server::Gate;
use super::upstream::Link;

/// How long an event stream or an upgraded connection may be silent, unless `timeout` is longer.
const QUIET_STREAM: Duration = Duration::from_secs(3600);

/// How long a client that has stopped sending or reading keeps its worker from those that wait.
const STALL_IN_THE_WAY: Duration = Duration::from_secs(5);

/// Why an exchange ended before its reply did.
pub enum Break {
    ClientLeft,
    ClientSlow,
    BadRequest(Malformed),
    /// The upstream closed the connection, and no byte of a reply had come.
    NoReply,
    BadReply(Malformed),
    TimedOut(Duration),
}

/// How far the request has got.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Upload {
    /// It waits for the upstream to take bytes.
    Writing,
    /// It waits for the client to send more.
    Reading,
    Sent,
    /// The upstream takes no more, but may have replied.
    Cut,
}

pub struct Exchange<'a, S> {
    gate: &'a Gate,
    route: &'a Route,
    key: Option<&'a str>,
    client: &'a mut Client<S>,
    link: &'a mut Link,
    outgoing: &'a mut Outgoing,
    request: &'a mut Request,
    alarm: &'a mut Alarm,
    upload: Upload,
    /// The final reply, once its head has come.
    reply: Option<(Response, Body)>,
    has_heard: bool,
    /// Whether the client ended its input before the reply began, and so does not leave by that.
    is_half_closed: bool,
    clock: Clock,
    next_check: Instant,
    /// The bytes that have gone to either side since the clock was last told.
    moved: usize,
    /// Counts it among the gate's idle requests, if it was one at the last check.
    _idle: Option<TaskTrackerToken>,
}

/// A request on its way to the upstream.
pub struct Outgoing {
    pub output: Output,
    pub body: Body,
}

impl Outgoing {
    /// Takes in what the client has sent of the body so far, and says if there was any.
    pub fn take_from<S>(&mut self, client: &mut Client<S>) -> Result<bool, Malformed> {
        let taken = self.body.pass(client.input.unread(), &mut self.output)?;
        client.input.consume(taken);
        Ok(taken > 0)
    }
}

impl<'a, S: Stream> Exchange<'a, S> {
    pub fn new(
        (gate, route, key): (&'a Gate, &'a Route, Option<&'a str>),
        (client, link): (&'a mut Client<S>, &'a mut Link),
        (request, outgoing): (&'a mut Request, &'a mut Outgoing),
        alarm: &'a mut Alarm,
        now: Instant,
    ) -> Self {
        Self {
            gate,
            route,
            key,
            client,
            link,
            outgoing,
            request,
            alarm,
            upload: Upload::Writing,
            reply: None,
            has_heard: false,
            is_half_closed: false,
            clock: Clock::new(route.admission.timeout, gate.client_timeout, now),
            next_check: now + CHECK,
            moved: 0,
            _idle: None,
        }
    }

    /// Goes on until the head of the final reply has come. Once the whole request is on its way, a
    /// client that leaves does not end this, since the upstream is still at work.
    pub async fn head(&mut self) -> Result<Response, Break> {
        poll_fn(|cx| {
            if let Poll::Ready(response) = self.poll_head(cx)? {
                return Poll::Ready(Ok(response));
            }
            self.upload(cx)?;
            self.poll_time(cx).map(Err)
        })
        .await
    }

    /// Goes on until the reply has been read. Its last bytes may be left in the client's output.
    /// It says whether the upstream's connection can take another request.
    pub async fn body(&mut self) -> Result<bool, Break> {
        let keep_alive = poll_fn(|cx| {
            if let Poll::Ready(keep_alive) = self.poll_body(cx)? {
                return Poll::Ready(Ok(keep_alive));
            }
            self.upload(cx)?;
            self.poll_time(cx).map(Err)
        })
        .await?;
        if self.upload == Upload::Sent {
            return Ok(keep_alive);
        }
        // An upstream may say yes first and read afterwards, and its client takes that for success.
        let is_accepted = self.reply.take().is_some_and(|(reply, _)| reply.status.is_success());
        if is_accepted && !self.request.expects_continue {
            poll_fn(|cx| self.poll_rest_of_upload(cx)).await;
        }
        Ok(false)
    }

    /// The reply is whole, so nothing that goes wrong now can be told to the client.
    fn poll_rest_of_upload(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if let Poll::Ready(Err(_)) = self.client.poll_write(&mut self.moved, cx) {
            self.client.output.reset();
        }
        if self.upload(cx).is_err() || matches!(self.upload, Upload::Sent | Upload::Cut) {
            return Poll::Ready(());
        }
        self.poll_time(cx).map(drop)
    }

    pub fn client(&self) -> &Client<S> {
        self.client
    }

    /// How long the gate has waited for the client, or has passed on an endless reply.
    pub fn idle_time(&self) -> Duration {
        self.clock.idle_time(Instant::now)
    }

    /// Whether the client has kept the upstream waiting for long enough to explain a failure.
    pub fn was_client_slow(&self) -> bool {
        self.upload != Upload::Sent && self.clock.client_debt >= 2 * CHECK
    }

    fn upload(&mut self, cx: &mut Context<'_>) -> Result<(), Break> {
        let Self { client, link, outgoing, .. } = self;
        while matches!(self.upload, Upload::Writing | Upload::Reading) {
            self.upload = match outgoing.output.poll_write(&mut link.stream, &mut self.moved, cx) {
                Poll::Pending => Upload::Writing,
                Poll::Ready(Err(_)) => Upload::Cut,
                Poll::Ready(Ok(())) if outgoing.body.has_ended() => Upload::Sent,
                Poll::Ready(Ok(())) => Upload::Reading,
            };
            if self.upload != Upload::Reading {
                break;
            }
            if !client.input.unread().is_empty() {
                outgoing.output.make_room();
                if outgoing.take_from(client).map_err(Break::BadRequest)? {
                    self.request.expects_continue = false;
                    continue;
                }
            }
            match client.input.poll_fill(&mut client.stream, cx) {
                Poll::Pending => break,
                Poll::Ready(Ok(0) | Err(_)) => return Err(Break::ClientLeft),
                Poll::Ready(Ok(_)) => {}
            }
        }
        Ok(())
    }

    fn poll_head(&mut self, cx: &mut Context<'_>) -> Poll<Result<Response, Break>> {
        loop {
            if !self.link.input.unread().is_empty()
                && let Some(response) = self.read_head().map_err(Break::BadReply)?
            {
                if !response.is_interim() {
                    return Poll::Ready(Ok(response));
                }
                self.request.expects_continue &= response.status != StatusCode::CONTINUE;
                continue;
            }
            // Interim replies are no progress, or a stream of them would hold a worker for ever.
            if !self.client.output.is_written() {
                match ready!(self.client.poll_write(&mut 0, cx)) {
                    Ok(()) => self.client.output.make_room(),
                    Err(_) => self.client.output.reset(),
                }
            }
            let Link { stream, input } = &mut *self.link;
            let cause = match input.is_full() {
                true => "its head is over 64 KiB",
                false if ready!(input.poll_fill(stream, cx)).is_ok_and(|count| count > 0) => {
                    self.has_heard = true;
                    continue;
                }
                false if self.has_heard => "the connection closed before the end of its head",
                false => return Poll::Ready(Err(Break::NoReply)),
            };
            return Poll::Ready(Err(Break::BadReply(Malformed(cause))));
        }
    }

    fn read_head(&mut self) -> Result<Option<Response>, Malformed> {
        let Self { client, link, outgoing, .. } = self;
        // What is left of a body must not be taken for the next request.
        let goes_on = outgoing.body.has_ended() && !self.gate.is_closing();
        let mut request =
            Request { keep_alive: self.request.keep_alive && goes_on, ..*self.request };
        let (input, output) = (link.input.unread(), &mut client.output);
        let head = response::translate(input, &mut request, &self.route.upstream, output)?;
        let Some(response) = head else { return Ok(None) };
        link.input.consume(response.head_length);
        if response.is_interim() {
            return Ok(head);
        }
        if response.is_upgrade() {
            (outgoing.body, self.upload) = (Body::new(Framing::UntilClose, false), Upload::Writing);
        }
        if response.is_endless() {
            self.clock.begin_endless(QUIET_STREAM, Instant::now());
        }
        let is_stream = !matches!(response.framing, Framing::Length(_));
        self.is_half_closed = is_stream && client.has_ended_input();
        client.reset_on_close(is_stream && request.is_http_1_0);
        let chunks = !request.is_http_1_0 && !response.is_upgrade();
        (*self.request, self.reply) =
            (request, Some((response, Body::new(response.framing, chunks))));
        Ok(head)
    }

    fn poll_body(&mut self, cx: &mut Context<'_>) -> Poll<Result<bool, Break>> {
        let Self { client, link: Link { stream, input }, .. } = self;
        let (response, body) = self.reply.as_mut().expect("the head comes first");
        loop {
            let taken = body.pass(input.unread(), &mut client.output).map_err(Break::BadReply)?;
            input.consume(taken);
            if body.has_ended() {
                return Poll::Ready(Ok(response.keep_alive));
            }
            ready!(client.poll_write(&mut self.moved, cx)).map_err(|_| Break::ClientLeft)?;
            client.output.make_room();
            match ready!(input.poll_fill(stream, cx)) {
                Ok(1..) => {}
                // Many TLS servers close with no close_notify.
                Err(error) if error.kind() != ErrorKind::UnexpectedEof => {
                    return Poll::Ready(Err(Break::BadReply(Malformed("the connection broke"))));
                }
                _ => body.close(&mut client.output).map_err(Break::BadReply)?,
            }
        }
    }

    fn awaited(&self) -> Party {
        let owes_body = self.upload == Upload::Reading && !self.request.expects_continue;
        match self.client.output.is_written() {
            true if !owes_body || self.reply.is_some() => Party::Upstream,
            _ => Party::Client,
        }
    }

    fn poll_time(&mut self, cx: &mut Context<'_>) -> Poll<Break> {
        loop {
            let (now, awaited) = (Instant::now(), self.awaited());
            if now >= self.next_check && !self.client.output.is_written() {
                self.moved += self.client.newly_received();
            }
            let Some(deadline) = self.clock.note(std::mem::take(&mut self.moved), awaited, now)
            else {
                return Poll::Ready(match awaited {
                    Party::Client => Break::ClientSlow,
                    Party::Upstream => Break::TimedOut(self.clock.upstream_limit),
                });
            };
            if now >= self.next_check {
                self.next_check = now + CHECK;
                self._idle =
                    self.clock.is_idle().then(|| self.route.admission.state().idle.token());
                if let Some(cause) = self.check_client(awaited) {
                    return Poll::Ready(cause);
                }
            }
            ready!(self.alarm.poll_until(deadline.min(self.next_check), cx));
        }
    }

    fn check_client(&self, awaited: Party) -> Option<Break> {
        let is_stalled = awaited == Party::Client && self.clock.client_debt >= STALL_IN_THE_WAY;
        match &self.reply {
            _ if is_stalled && self.route.admission.is_in_the_way(self.key) => {
                Some(Break::ClientSlow)
            }
            // The upstream is at work on the rest, so the worker is kept until that comes.
            None | Some((Response { framing: Framing::Length(_), .. }, _)) => None,
            // A stream may never end, and closing its connection is how the upstream is told.
            Some(_) => {
                let has_closed = !self.is_half_closed && self.client.has_ended_input();
                (has_closed || self.client.has_failed()).then_some(Break::ClientLeft)
            }
        }
    }
}
