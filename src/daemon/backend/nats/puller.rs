//! Pulls messages from consumers, only as there is room for them.
//!
//! A consumer that may have messages is asked for some, and answers at once. One that has none
//! is watched with a standing request for a single message. If that comes when there is no room,
//! it goes straight back, so no message ever waits here while its `ack_wait` runs. The client's own
//! message streams fetch ahead, and so cannot promise that.

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_nats::jetstream::consumer::pull::BatchConfig;
use async_nats::jetstream::{self, AckKind};
use async_nats::{Message, StatusCode, Subscriber};
use futures_util::StreamExt;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_util::sync::CancellationToken;

use super::backlog::Backlog;
use super::connection::{AGAIN, away};
use super::lease::Lease;
use super::record::Record;
use super::streams::{Stream, Streams};
use crate::daemon::task::{Result, Timestamp};

/// How long a standing request lasts, and how long after that any request counts as lost.
const WATCH: Duration = Duration::from_secs(1);
/// The most messages and bytes that one request asks for.
const BATCH: (usize, usize) = (256, 16 << 20);

/// Who wants messages.
pub trait Demand: Send + Sync + 'static {
    /// The consumers to pull from.
    fn consumers(&self) -> Arc<Vec<String>>;
    /// How many messages it can start on now.
    fn room(&self) -> usize;
    /// Whether it is paused or held, so that no room will come from the end of a task.
    fn is_shut(&self) -> bool {
        false
    }
    /// Fires when there may be more room. With none, it is also asked after `patience`.
    fn changed(&self) -> (&Notify, Duration);
    /// Which of the consumers that may have messages to ask next, and for at most how many.
    fn choose(&self, open: &[(usize, &Source)]) -> (usize, usize) {
        (open[0].0, usize::MAX)
    }
    fn take(&self, lease: Lease);
}

/// One consumer.
pub struct Source {
    pub name: Arc<str>,
    /// The number and the end of its standing request, while it is known to be empty.
    watch: Option<(u64, Instant)>,
    /// None of its messages is older than this.
    pub since: SystemTime,
    /// Whether that is only when it was last seen empty.
    was_empty: bool,
    /// Whether nothing waited behind its last message, so that only a standing request is of use.
    is_drained: bool,
    /// The last message that it gave.
    last: u64,
}

/// A request that is answered at once.
struct Probe {
    number: u64,
    source: usize,
    left: usize,
    /// What is left of the room that there was when it was sent.
    room: usize,
    until: Instant,
}

pub struct Puller {
    streams: Streams,
    stream: Stream,
    sources: Vec<Source>,
    probe: Option<Probe>,
    inbox: String,
    requests: u64,
}

impl Puller {
    /// Pulls for `demand` until the daemon stops.
    pub fn start(backlog: &Backlog, stream: Stream, demand: impl Demand) {
        let (streams, (sources, inbox)) = (backlog.streams().clone(), Default::default());
        let puller = Self { streams, stream, sources, probe: None, inbox, requests: 0 };
        let shutdown = backlog.runner.shutdown();
        shutdown.work.spawn(puller.run(demand, shutdown.stopping.clone()));
    }

    async fn run(mut self, demand: impl Demand, stopping: CancellationToken) {
        while let Some(replies) = stopping.run_until_cancelled(self.subscribe()).await {
            self.pull(replies, &demand, &stopping).await;
        }
    }

    /// Pulls until the daemon stops, or its standing requests must be withdrawn.
    async fn pull(
        &mut self,
        mut replies: Subscriber,
        demand: &impl Demand,
        stopping: &CancellationToken,
    ) {
        let mut stopped = pin!(stopping.cancelled());
        loop {
            let (changed, patience) = demand.changed();
            let next = match self.ask(demand).await {
                Ok(Some(next)) => next,
                // A message that is handed back would take no room in `queue`.
                Ok(None)
                    if self.sources.iter().any(|it| it.watch.is_some()) && demand.is_shut() =>
                {
                    break;
                }
                Ok(None) => Instant::now() + patience,
                Err(_) => Instant::now() + AGAIN,
            };
            tokio::select! {
                biased;
                Some(reply) = replies.next() => self.receive(reply, demand).await,
                () = &mut stopped => break,
                () = changed.notified(), if self.probe.is_none() => {}
                () = sleep_until(next) => {}
            }
        }
        // A message sent to a request that outlived the daemon would be stuck for `ack_wait`.
        let give_back = async {
            let _ = replies.drain().await;
            while let Some(reply) = replies.next().await {
                self.receive(reply, demand).await;
            }
        };
        let _ = timeout(WATCH, give_back).await;
        self.sources.iter_mut().for_each(|source| source.watch = None);
    }

    async fn subscribe(&mut self) -> Subscriber {
        loop {
            if let Ok(client) = self.streams.connection.client().await {
                self.inbox = client.new_inbox();
                if let Ok(replies) = client.subscribe(format!("{}.*", self.inbox)).await {
                    return replies;
                }
            }
            sleep(AGAIN).await;
        }
    }

    /// Asks for messages if it is time to. Says when to look again, unless there is no room.
    async fn ask(&mut self, demand: &impl Demand) -> Result<Option<Instant>> {
        let now = Instant::now();
        if let Some(probe) = self.probe.as_ref().filter(|probe| probe.until > now) {
            return Ok(Some(probe.until));
        }
        if let Some(lost) = self.probe.take() {
            self.watch(lost.source).await?;
        }
        let room = demand.room();
        if room == 0 {
            return Ok(None);
        }
        for name in demand.consumers().iter() {
            if !self.sources.iter().any(|source| *source.name == **name) {
                let (name, since) = (name.as_str().into(), SystemTime::UNIX_EPOCH);
                self.sources.push(Source {
                    name,
                    watch: None,
                    since,
                    was_empty: true,
                    is_drained: false,
                    last: 0,
                });
            }
        }
        self.sources.iter_mut().for_each(|source| _ = source.watch.take_if(|watch| watch.1 <= now));
        for source in 0..self.sources.len() {
            if std::mem::take(&mut self.sources[source].is_drained) {
                self.watch(source).await?;
            }
        }
        if self.sources.len() > 1 {
            self.learn_ages().await?;
        }
        let open = self.sources.iter().enumerate().filter(|(_, source)| source.watch.is_none());
        let open = Vec::from_iter(open);
        if open.is_empty() {
            let ends = self.sources.iter().filter_map(|source| source.watch.map(|watch| watch.1));
            return Ok(ends.min());
        }
        let (source, most) = demand.choose(&open);
        let left = room.min(most).min(BATCH.0);
        let body =
            BatchConfig { batch: left, max_bytes: BATCH.1, no_wait: true, ..Default::default() };
        let number = self.request(source, body).await?;
        Ok(Some(self.probe.insert(Probe { number, source, left, room, until: now + WATCH }).until))
    }

    /// Reads the age of each class that has gone unwatched, lest it be promoted too soon.
    async fn learn_ages(&mut self) -> Result<()> {
        let unwatched = |source: &&mut Source| {
            source.was_empty && source.since.elapsed().is_ok_and(|age| age > 3 * WATCH)
        };
        for source in self.sources.iter_mut().filter(unwatched) {
            let next = self.streams.next(self.stream, &source.name, source.last + 1).await?;
            let wait = next.and_then(|next| Record::decode(next.payload)?.task.state.wait());
            let waited = wait.map(|wait| wait.overdue(Timestamp::now()));
            (source.since, source.was_empty) =
                (SystemTime::now() - waited.unwrap_or_default(), waited.is_none());
        }
        Ok(())
    }

    async fn watch(&mut self, source: usize) -> Result<()> {
        let body = BatchConfig { batch: 1, expires: Some(WATCH), ..Default::default() };
        let number = self.request(source, body).await?;
        let source = &mut self.sources[source];
        source.was_empty = true;
        (source.watch, source.since) =
            (Some((number, Instant::now() + 2 * WATCH)), SystemTime::now());
        Ok(())
    }

    async fn request(&mut self, source: usize, body: BatchConfig) -> Result<u64> {
        let body = serde_json::to_vec(&body).expect("a request is plain data");
        self.requests += 1;
        let (stream, name) = (self.streams.name(self.stream), &self.sources[source].name);
        let subject = format!("$JS.API.CONSUMER.MSG.NEXT.{stream}.{name}");
        let reply = format!("{}.{}", self.inbox, self.requests);
        let client = self.streams.connection.client().await?;
        client.publish_with_reply(subject, reply, body.into()).await.map_err(away)?;
        Ok(self.requests)
    }

    async fn receive(&mut self, message: Message, demand: &impl Demand) {
        let last = message.subject.rsplit('.').next().unwrap_or_default();
        if let Some(status) = message.status {
            let number: u64 = last.parse().unwrap_or_default();
            if let Some(probe) = self.probe.take_if(|probe| probe.number == number) {
                let _ = self.watch(probe.source).await;
            } else if status == StatusCode::TIMEOUT {
                // After any other refusal the rest of the watch's time is a pause.
                for source in &mut self.sources {
                    source.watch.take_if(|watch| watch.0 == number);
                }
            }
            return;
        }
        let Some(at) = self.sources.iter().position(|source| *source.name == *last) else { return };
        let connection = self.streams.connection.clone();
        let Ok(context) = connection.jetstream().await else { return };
        let message = jetstream::Message { message, context: context.clone() };
        let Ok(info) = message.info() else { return };
        let (seq, deliveries, followers) =
            (info.stream_sequence, info.delivered as u64, info.pending);
        let published = SystemTime::from(info.published).into();
        let source = &mut self.sources[at];
        (source.watch, source.is_drained) =
            (None, followers == 0 && deliveries == 1 && self.probe.is_none());
        if deliveries == 1 {
            (source.since, source.was_empty, source.last) = (info.published.into(), false, seq);
        }
        let mut expected = false;
        if let Some(probe) = &mut self.probe {
            expected = probe.room > 0;
            probe.room = probe.room.saturating_sub(1);
            probe.left -= usize::from(probe.source == at);
        }
        self.probe.take_if(|probe| probe.left == 0);
        let lease = Lease {
            connection,
            message,
            consumer: source.name.clone(),
            source: at,
            seq,
            deliveries,
            published,
            followers,
        };
        if expected || demand.room() > 0 {
            demand.take(lease);
        } else {
            lease.answer(AckKind::Nak(None)).await;
        }
    }
}
