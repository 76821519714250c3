//! Pulls messages from consumers, only as there is room for them, in the order of `schedule`.
//!
//! A consumer that may have messages is asked for some, and answers at once. One that has none
//! is watched with a standing request for a single message. If that comes when there is no room,
//! it goes straight back, so no message ever waits here while its `ack_wait` runs.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_nats::jetstream::{self, AckKind};
use async_nats::{Message, StatusCode, Subscriber};
use futures_util::StreamExt;
use hotpool::{Config, Schedule};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, sleep_until};

use super::layout::{Stream, nanos};
use super::link::{AGAIN, Link, Result, away};
use super::record::Record;
use super::store::Store;

/// How long a standing request lasts, and how long after that any request counts as lost.
const WATCH: Duration = Duration::from_secs(1);
/// The most messages and bytes that one request asks for.
const BATCH: (usize, usize) = (256, 16 << 20);

/// A message that this daemon has taken, and that goes to another after `ack_wait` of silence.
pub struct Lease {
    link: Arc<Link>,
    pub message: jetstream::Message,
    pub source: Arc<str>,
    pub seq: u64,
    /// Times that it has been handed out, this one included.
    pub deliveries: u64,
    /// Whether more messages waited behind it.
    pub has_followers: bool,
}

impl Lease {
    pub async fn answer(&self, kind: AckKind) {
        // If this is lost the message comes again, and its note says what is left to do.
        if self.link.is_connected() {
            let _ = self.message.ack_with(kind).await;
        }
    }

    /// Keeps the message for as long as `work` takes.
    pub async fn keep<T>(&self, work: impl Future<Output = T>) -> T {
        let renew = async {
            loop {
                sleep((self.link.settings.ack_wait / 5).min(WATCH)).await;
                self.answer(AckKind::Progress).await;
            }
        };
        tokio::select! {
            biased;
            done = work => done,
            never = renew => never,
        }
    }
}

/// Who wants messages.
pub trait Demand {
    /// The consumers to pull from.
    fn sources(&self) -> Arc<Vec<String>>;
    /// How many messages it can start on now.
    fn room(&self) -> usize;
    /// Fires when there may be more room. With none, it is also asked after `patience`.
    fn changed(&self) -> (&Notify, Duration);
    /// Which of `open` to ask next, and for at most how many.
    fn choose(&self, _open: &[&Source]) -> (usize, usize) {
        (0, usize::MAX)
    }
    fn take(&self, lease: Lease);
}

/// One consumer.
pub struct Source {
    pub name: Arc<str>,
    /// The number and the end of its standing request, while it is known to be empty.
    watch: Option<(u64, Instant)>,
    /// None of its messages is older than this.
    since: SystemTime,
    /// Whether that is only when it was last seen empty.
    was_empty: bool,
    /// The last message that it gave.
    last: u64,
    /// Messages that it has given, as a sum of 1 / its weight.
    served: f64,
}

/// A request that is answered at once.
struct Probe {
    number: u64,
    source: usize,
    left: usize,
    until: Instant,
}

pub struct Feed {
    store: Store,
    stream: Stream,
    sources: Vec<Source>,
    probe: Option<Probe>,
    inbox: String,
    requests: u64,
}

impl Feed {
    /// Feeds `demand` for ever.
    pub async fn run(
        store: Store,
        stream: Stream,
        demand: impl Demand,
        weight: impl Fn(&str) -> u32,
    ) {
        let (sources, inbox) = Default::default();
        let mut feed = Self { store, stream, sources, probe: None, inbox, requests: 0 };
        let mut replies = loop {
            match feed.subscribe().await {
                Ok(replies) => break replies,
                Err(_) => sleep(AGAIN).await,
            }
        };
        loop {
            let (changed, patience) = demand.changed();
            let next = match feed.ask(&demand).await {
                Ok(Some(next)) => next,
                Ok(None) => Instant::now() + patience,
                Err(_) => Instant::now() + AGAIN,
            };
            tokio::select! {
                biased;
                Some(reply) = replies.next() => feed.receive(reply, &demand, &weight).await,
                () = changed.notified(), if feed.probe.is_none() => {}
                () = sleep_until(next) => {}
            }
        }
    }

    async fn subscribe(&mut self) -> Result<Subscriber> {
        let client = self.store.link.client().await?;
        self.inbox = client.new_inbox();
        client.subscribe(format!("{}.*", self.inbox)).await.map_err(away)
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
        for name in demand.sources().iter() {
            if !self.sources.iter().any(|source| *source.name == **name) {
                let (name, since) = (name.as_str().into(), SystemTime::UNIX_EPOCH);
                self.sources.push(Source {
                    name,
                    watch: None,
                    since,
                    was_empty: true,
                    last: 0,
                    served: 0.0,
                });
            }
        }
        self.sources.iter_mut().for_each(|source| _ = source.watch.take_if(|watch| watch.1 <= now));
        if self.sources.len() > 1 {
            self.learn_ages().await?;
        }
        let open = self.sources.iter().enumerate().filter(|(_, source)| source.watch.is_none());
        let (places, open): (Vec<_>, Vec<_>) = open.unzip();
        if open.is_empty() {
            let ends = self.sources.iter().filter_map(|source| source.watch.map(|watch| watch.1));
            return Ok(ends.min());
        }
        let (chosen, most) = demand.choose(&open);
        let (source, left) = (places[chosen], room.min(most).min(BATCH.0));
        let body = format!(r#"{{"batch":{left},"max_bytes":{},"no_wait":true}}"#, BATCH.1);
        let number = self.request(source, body).await?;
        Ok(Some(self.probe.insert(Probe { number, source, left, until: now + WATCH }).until))
    }

    /// Reads the age of each class that has gone unwatched, lest it be promoted too soon.
    async fn learn_ages(&mut self) -> Result<()> {
        let unwatched = |source: &&mut Source| {
            source.was_empty && source.since.elapsed().is_ok_and(|age| age > 3 * WATCH)
        };
        for source in self.sources.iter_mut().filter(unwatched) {
            let (stream, filter) =
                (self.store.name(self.stream), self.store.subject(self.stream, &source.name));
            let next = self.store.link.next(&stream, &filter, source.last + 1).await?;
            let waited =
                next.and_then(|entry| Record::decode(entry.body)).map(|next| next.waited());
            (source.since, source.was_empty) =
                (SystemTime::now() - waited.unwrap_or_default(), waited.is_none());
        }
        Ok(())
    }

    async fn watch(&mut self, source: usize) -> Result<()> {
        let number =
            self.request(source, format!(r#"{{"batch":1,"expires":{}}}"#, nanos(WATCH))).await?;
        let source = &mut self.sources[source];
        source.was_empty = true;
        (source.watch, source.since) =
            (Some((number, Instant::now() + 2 * WATCH)), SystemTime::now());
        Ok(())
    }

    async fn request(&mut self, source: usize, body: String) -> Result<u64> {
        self.requests += 1;
        let (stream, name) = (self.store.name(self.stream), &self.sources[source].name);
        let subject = format!("$JS.API.CONSUMER.MSG.NEXT.{stream}.{name}");
        let reply = format!("{}.{}", self.inbox, self.requests);
        let client = self.store.link.client().await?;
        client.publish_with_reply(subject, reply, body.into()).await.map_err(away)?;
        Ok(self.requests)
    }

    async fn receive(
        &mut self,
        message: Message,
        demand: &impl Demand,
        weight: impl Fn(&str) -> u32,
    ) {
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
        let link = self.store.link.clone();
        let Ok((_, context)) = link.get().await else { return };
        let message = jetstream::Message { message, context: context.clone() };
        let Ok(info) = message.info() else { return };
        let (seq, deliveries, has_followers) =
            (info.stream_sequence, info.delivered as u64, info.pending > 0);
        // A class earns no credit while it is empty.
        let open = self.sources.iter().filter(|source| source.watch.is_none());
        let least = open.map(|source| source.served).min_by(f64::total_cmp).unwrap_or_default();
        let source = &mut self.sources[at];
        source.served = source.served.max(least) + 1.0 / f64::from(weight(&source.name));
        source.watch = None;
        if deliveries == 1 {
            (source.since, source.was_empty, source.last) = (info.published.into(), false, seq);
        }
        if let Some(probe) = self.probe.as_mut().filter(|probe| probe.source == at) {
            probe.left -= 1;
        }
        self.probe.take_if(|probe| probe.left == 0);
        let lease =
            Lease { link, message, source: source.name.clone(), seq, deliveries, has_followers };
        if demand.room() > 0 {
            demand.take(lease);
        } else {
            lease.answer(AckKind::Nak(None)).await;
        }
    }
}

pub fn weight(config: &Config, class: &str) -> u32 {
    config.classes.get(class).copied().unwrap_or(1)
}

/// Which class goes next on this machine, and with at most how many tasks.
pub fn choose(
    config: &Config,
    open: &[&Source],
    running: impl Fn(&str) -> usize,
) -> (usize, usize) {
    let all = || open.iter().enumerate();
    let weight = |source: &Source| weight(config, &source.name);
    let oldest = all().min_by_key(|(_, source)| source.since).map_or(0, |(at, _)| at);
    let overdue = open[oldest].since.elapsed().is_ok_and(|age| age >= config.promote_after);
    match config.schedule {
        _ if open.len() == 1 => (0, usize::MAX),
        Schedule::Priority if !overdue => {
            (all().max_by_key(|(_, source)| weight(source)).map_or(0, |(at, _)| at), usize::MAX)
        }
        Schedule::Weighted => {
            let held = |source: &Source| running(&source.name) as f64 / f64::from(weight(source));
            let needier = |a: &Source, b: &Source| {
                held(a).total_cmp(&held(b)).then(a.served.total_cmp(&b.served))
            };
            let at = all().min_by(|a, b| needier(a.1, b.1)).map_or(0, |(at, _)| at);
            let total: usize = open.iter().map(|source| weight(source) as usize).sum();
            let share = config.workers * weight(open[at]) as usize / total;
            (at, share.saturating_sub(running(&open[at].name)).max(1))
        }
        _ => (oldest, 1),
    }
}
