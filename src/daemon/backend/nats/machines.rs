//! Carries the reports, the answers and the table of a pool's [shares](super::shares) over NATS.

use std::sync::Arc;
use std::time::Duration;

use async_nats::Subscriber;
use async_nats::jetstream::message::PublishMessage;
use futures_util::{FutureExt, StreamExt};
use serde::Serialize;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::backlog::Backlog;
use super::connection::{AGAIN, away};
use super::remembered::Memory;
use super::share::{amount, now};
use super::shares::{Answer, Step, TICK, Table, UNLIMITED};
use super::storage::Worth;
use super::streams::Stream;
use super::totals;
use crate::daemon::task::{Result, TaskError};

/// The table's subject in its stream.
const TABLE: &str = "table";
/// The longest wait to be taken off the table at a stop. After that the lease has to run out.
const FAREWELL: Duration = Duration::from_secs(1);

pub struct Machines {
    backlog: Arc<Backlog>,
    /// Fires when there may be something to report.
    pub changed: Notify,
    /// Fires when the coordinator may have a step to take.
    heard: Notify,
}

fn encode(value: &impl Serialize) -> bytes::Bytes {
    serde_json::to_vec(value).expect("it is plain data").into()
}

impl Machines {
    pub fn start(backlog: &Arc<Backlog>) -> Arc<Self> {
        let (changed, heard) = Default::default();
        let machines = Arc::new(Self { backlog: backlog.clone(), changed, heard });
        tokio::spawn(machines.clone().report());
        tokio::spawn(machines.clone().coordinate());
        machines
    }

    fn subject(&self, rest: impl std::fmt::Display) -> String {
        self.backlog.streams().hint_subject(format_args!("shares.{rest}"))
    }

    async fn subscribe(&self, rest: impl std::fmt::Display) -> Option<Subscriber> {
        let (connection, subject) = (&self.backlog.streams().connection, self.subject(rest));
        // Waiting for the first connection would keep a lease from being seen to end.
        connection.is_connected().then_some(())?;
        connection.client().await.ok()?.subscribe(subject).await.ok()
    }

    /// Whether this machine has, or may get, tasks that count against the totals.
    fn takes_part(&self) -> bool {
        let backlog = &self.backlog;
        backlog.is_active()
            && backlog.runner.pool_to_limit(backlog.name()).is_some()
            && !backlog.is_closed()
            && backlog.check_cluster(false).is_ok()
    }

    async fn report(self: Arc<Self>) {
        let (backlog, share, mut answers) = (&self.backlog, &self.backlog.share, None);
        loop {
            let (wanted, takes_part) = (backlog.wanted.load_full(), self.takes_part());
            if answers.is_none() && takes_part {
                answers = self.subscribe(format!("answers.{:x}", share.id)).await;
            }
            let is_paused = share.member(|member| member.is_paused() && !member.is_on_its_own());
            let is_paused = is_paused && (takes_part || wanted.is_shared());
            backlog.runner.note_paused_by_total(backlog.name(), is_paused);
            self.remember_totals();
            let config = &wanted.pool.config;
            // During a stop, only the requests that wait at a gate still start.
            let is_stopping = backlog.runner.shutdown().stopping.is_cancelled();
            let is_idle = config.is_paused() || is_stopping && wanted.pool.gate.is_none();
            let most = amount(Some(if is_idle { 0 } else { config.workers }), config.rate);
            let waiting = if wanted.runs_tasks() && !is_stopping {
                backlog.capacity.lock().counts.waiting()
            } else {
                0
            };
            share.note_arrivals(backlog.runner.arrivals(backlog.name()));
            let is_held = backlog.runner.is_held(backlog.name());
            if let Some(report) = share.tick(most, waiting, is_held, !takes_part) {
                let body = encode(&report);
                share.coordinator.lock().hear(report);
                self.heard.notify_one();
                // A connection that is stuck must not hold up the next tick.
                let connection = &backlog.streams().connection;
                let _ = timeout(AGAIN, connection.hint(self.subject("reports"), body)).await;
            }
            let pause = match share.member(|member| (member.is_listed(), member.is_limited())) {
                (true, true) => Duration::from_millis(TICK),
                (true, false) if answers.is_none() => Duration::from_millis(TICK),
                (true, false) => AGAIN,
                (false, _) => 4 * AGAIN,
            };
            tokio::select! {
                Some(answer) = async { answers.as_mut()?.next().await } => {
                    serde_json::from_slice(&answer.payload).into_iter().for_each(|it| self.hear(&it));
                    backlog.freed.notify_one();
                    self.heard.notify_one();
                }
                () = self.changed.notified() => {}
                () = sleep(pause) => {}
            }
        }
    }

    fn hear(&self, answer: &Answer) {
        let share = &self.backlog.share;
        let before = share.member(|member| member.totals.clone());
        share.hear(answer);
        if let Some(after) = share.member(|member| member.totals.clone()) {
            totals::log_changes(self.backlog.name(), before.as_ref(), &after);
        }
    }

    pub fn remember_totals(&self) {
        let known = || self.backlog.share.member(|member| member.known);
        self.backlog.remembered.update(|memory| memory.map(|it| Memory { totals: known(), ..it }));
    }

    async fn coordinate(self: Arc<Self>) {
        let (share, mut reports) = (&self.backlog.share, None::<Subscriber>);
        let hear = |message: async_nats::Message| {
            let report = serde_json::from_slice(&message.payload);
            report.into_iter().for_each(|report| share.coordinator.lock().hear(report));
        };
        loop {
            let is_listed = share.member(|member| member.is_listed());
            if !is_listed {
                share.coordinator.lock().stand_down(0);
            }
            // If every machine listened, the reports would grow with the square of their number.
            let is_leading = share.coordinator.lock().is_leading();
            if is_leading != reports.is_some() {
                reports = if is_leading { self.subscribe("reports").await } else { None };
            }
            while let Some(report) = reports.as_mut().and_then(|it| it.next().now_or_never()?) {
                hear(report);
            }
            let step = is_listed.then(|| share.coordinator.lock().next(now())).flatten();
            if let Some(step) = step {
                let taken = self.take(step).await;
                if taken != Ok(true) {
                    share.coordinator.lock().stand_down(now());
                }
                let is_connected = self.backlog.streams().connection.is_connected();
                let trouble = taken.err().filter(|_| is_connected).map(|error| error.to_string());
                self.backlog.troubles.lock().table = trouble;
                continue;
            }
            let left = share.coordinator.lock().due().saturating_sub(now()).min(60_000);
            tokio::select! {
                Some(report) = async { reports.as_mut()?.next().await } => hear(report),
                () = self.heard.notified() => {}
                () = sleep(Duration::from_millis(left)), if is_listed => {}
            }
        }
    }

    /// False if another machine stored the table first.
    async fn take(&self, step: Step) -> Result<bool> {
        let (backlog, streams) = (&self.backlog, self.backlog.streams());
        let Step::Write { table, after, answers } = step else {
            backlog.provide().await?;
            let (number, table) = match streams.last(Stream::Machines, TABLE).await? {
                Some(found) => (found.sequence, Table::decode(&found.payload)),
                None => {
                    backlog.doubt_streams();
                    backlog.provide().await?;
                    (0, Some(Table::default()))
                }
            };
            let unreadable = "NATS holds a table of machines that this version cannot read";
            let table = table.ok_or_else(|| TaskError::Unreadable(unreadable.into()))?;
            backlog.share.coordinator.lock().read(now(), number, table.into());
            return Ok(true);
        };
        let body = encode(&*table);
        if body.len() >= streams.max_message().await? {
            return Err(away("the table of machines is larger than its max_payload"));
        }
        // Under a total, no task starts without the table.
        let is_needed =
            table.totals() != [UNLIMITED; 2] || !backlog.share.member(|it| it.has_joined());
        let is_needed = is_needed && backlog.unfinished() > 0;
        let worth = if is_needed { Worth::OldOutcomes } else { Worth::Spare };
        let message = PublishMessage::build().payload(body).expected_last_subject_sequence(after);
        let Some(number) = streams.store((Stream::Machines, TABLE), message, worth).await? else {
            return Ok(false);
        };
        backlog.share.coordinator.lock().stored(now(), number, table);
        for (machine, answer) in answers {
            let subject = self.subject(format!("answers.{machine:x}"));
            streams.connection.hint(subject, encode(&answer)).await;
        }
        Ok(true)
    }

    /// Gives up the share of a daemon that runs nothing any more.
    pub async fn leave(&self) {
        self.changed.notify_one();
        let gone = async {
            let (share, connection) = (&self.backlog.share, &self.backlog.streams().connection);
            while share.member(|member| member.is_listed()) && connection.is_connected() {
                sleep(Duration::from_millis(2)).await;
            }
        };
        let _ = timeout(FAREWELL, gone).await;
    }
}
