//! Takes as many shared tasks as this machine can start now, and sees each through one attempt.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use async_nats::Subscriber;
use async_nats::jetstream::AckKind;
use futures_util::{FutureExt, StreamExt};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::backlog::Backlog;
use super::connection::AGAIN;
use super::deliveries::UNREADABLE;
use super::lease::Lease;
use super::line::line_of;
use super::lines::{Lines, Turn};
use super::names::Name;
use super::pulled::{PulledTask, SHORT};
use super::puller::{Demand, Puller, Source};
use super::record::Record;
use super::shares::{RATE, UNLIMITED};
use super::streams::Stream;
use super::{holders, job, reclaim};
use crate::daemon::task::{Result, TaskState, Timestamp};
use crate::sched::Time;
use crate::sched::order::{Choice, ClassHead, ClassOrder};
use crate::sched::rate::TokenBucket;
use crate::{Config, Pool, Schedule, Verdict};

/// The most tasks that have run and whose outcome NATS has yet to store.
const MOST_UNREPORTED: usize = 2048;
/// The most tasks and bytes that are passed over for one probe.
const MOST_PASSED: (u64, usize) = (4096, 64 << 20);
/// How often the room is looked at while nothing signals its return, with a `rate` and without.
const LOOK: (Duration, Duration) = (Duration::from_millis(10), Duration::from_millis(100));

/// A task that waits for its key or its name asks again within this, in case that has changed. Each
/// other task that does so adds to it, so that they ask this daemon about 1,000 times a second at most.
const ASK_AGAIN: (Duration, Duration) = (Duration::from_secs(1), Duration::from_millis(1));

pub struct Dispatcher {
    backlog: Arc<Backlog>,
    lines: Arc<Lines>,
    held: Mutex<Held>,
    /// Word of cancels, which is read before each task is taken, so that no task overtakes it.
    cancels: Mutex<Option<Subscriber>>,
    started: Instant,
}

/// The messages that this daemon holds.
#[derive(Default)]
struct Held {
    /// By number, each with the signal that its task may have been cancelled.
    messages: HashMap<u64, Arc<Notify>>,
    /// Those that have or are about to get a worker, by class.
    workers: HashMap<usize, usize>,
    order: ClassOrder,
    /// The class that was last asked for tasks.
    choice: Option<Choice>,
    /// The pool enforces `rate`. This keeps the daemon from holding tasks that another machine
    /// could start.
    starts: Option<TokenBucket>,
    /// The tasks and bytes still to be passed over on the way to the newest task.
    to_pass: Option<(u64, usize)>,
    /// Until then, tasks are taken to be short.
    short_until: Option<Instant>,
    /// Until then, the turns to ask again are given out.
    asking_until: Option<Instant>,
}

/// A worker that is kept for a pulled task.
struct KeptWorker {
    dispatcher: Arc<Dispatcher>,
    class: ClassHead,
    /// How long the task ran. One that did not does not count against `rate`.
    used_for: Option<Duration>,
}

impl Drop for KeptWorker {
    fn drop(&mut self) {
        let (mut held, ClassHead { class, weight, .. }) = (self.dispatcher.held.lock(), self.class);
        held.workers.entry(class).and_modify(|workers| *workers -= 1);
        held.order.charge(class, weight, self.used_for.unwrap_or_default());
        match self.used_for {
            None => _ = held.starts.as_mut().map(|starts| starts.adjust(1.0)),
            Some(took) if took < SHORT => held.short_until = Some(Instant::now() + SHORT),
            Some(_) => {}
        }
        self.dispatcher.count(&held);
        drop(held);
        self.dispatcher.backlog.freed.notify_one();
    }
}

impl Held {
    /// How long a task is set aside that expects to wait this long for its key or its name.
    fn ask_again(&mut self, wait: Duration, now: Instant) -> Duration {
        let turn = self.asking_until.unwrap_or(now).max(now) + ASK_AGAIN.1;
        let most = ASK_AGAIN.0.max(turn - now);
        if wait > most {
            self.asking_until = Some(turn);
        }
        wait.clamp(ASK_AGAIN.1, most)
    }

    /// A class whose first task has waited since then.
    fn head(&self, config: &Config, (class, name): (usize, &str), since: SystemTime) -> ClassHead {
        let (weight, running) = (config.classes.get(name), self.workers.get(&class));
        let (weight, running) = (weight.copied().unwrap_or(1), running.copied().unwrap_or(0));
        ClassHead { class, weight, running, arrived: time(since), order: time(since).0 as u64 }
    }
}

/// The age of a shared task is known only by the wall clock.
fn time(moment: SystemTime) -> Time {
    Time::default() + moment.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default()
}

impl Dispatcher {
    pub fn start(backlog: &Arc<Backlog>, lines: Arc<Lines>) {
        let (held, cancels) = Default::default();
        let dispatcher = Arc::new(Self {
            backlog: backlog.clone(),
            lines,
            held,
            cancels,
            started: Instant::now(),
        });
        Puller::start(backlog, Stream::Tasks, dispatcher.clone());
        tokio::spawn(dispatcher.clone().hear_cancels());
        tokio::spawn(async move {
            let has = |seq| dispatcher.held.lock().messages.contains_key(&seq);
            let backlog = &dispatcher.backlog;
            let reclaim = async {
                if backlog.follows_crash {
                    reclaim::run(backlog, has).await;
                }
            };
            tokio::join!(holders::answer(backlog.streams(), backlog.share.id, has), reclaim);
        });
    }

    fn count(&self, held: &Held) {
        self.backlog.share.busy.set(held.workers.values().sum());
        self.backlog.share.pulled.set(held.messages.len());
        self.backlog.in_hand.set(held.messages.len());
    }

    /// Takes in the word of cancels that has come. False if this daemon is not listening yet.
    fn catch_up(&self) -> bool {
        let Some(cancels) = &mut *self.cancels.lock() else { return false };
        while let Some(Some(_)) = tokio::task::unconstrained(cancels.next()).now_or_never() {
            self.backlog.forget_last_cancel();
        }
        true
    }

    async fn hear_cancels(self: Arc<Self>) {
        let streams = self.backlog.streams();
        loop {
            if let Ok(client) = streams.connection.client().await
                && let Ok(mut hints) = client.subscribe(streams.cancel_subject()).await
                && let Ok(again) = client.subscribe(streams.cancel_subject()).await
            {
                *self.cancels.lock() = Some(again);
                self.backlog.forget_last_cancel();
                while let Some(hint) = hints.next().await {
                    self.catch_up();
                    let seq = str::from_utf8(&hint.payload).ok().and_then(|text| text.parse().ok());
                    let nudge = seq.and_then(|seq| self.held.lock().messages.get(&seq).cloned());
                    nudge.inspect(|nudge| nudge.notify_one());
                }
            }
            tokio::time::sleep(AGAIN).await;
        }
    }

    /// Whether a task goes to the back without a turn, on the way to the newest. NATS hands out only
    /// the oldest, and moving all the others past the newest keeps their order.
    fn passes_over(&self, lease: &Lease) -> bool {
        let wants_newest = self.backlog.runner.wants_newest(self.backlog.name());
        let mut held = self.held.lock();
        let (tasks, bytes) =
            held.to_pass.unwrap_or((lease.followers.min(MOST_PASSED.0), MOST_PASSED.1));
        let left = tasks.checked_sub(1).zip(bytes.checked_sub(lease.message.payload.len()));
        held.to_pass = left.filter(|_| wants_newest);
        held.to_pass.is_some()
    }

    /// Does what a message calls for, and returns the answer to it.
    async fn serve(
        &self,
        lease: &Lease,
        worker: KeptWorker,
        nudge: Arc<Notify>,
    ) -> Result<AckKind> {
        let (backlog, name) = (&self.backlog, self.backlog.name());
        let Some(record) = Record::decode(lease.message.payload.clone()) else {
            let seq = lease.seq;
            tracing::warn!(
                pool = name,
                "{name}: leaving message {seq}, which this version cannot read"
            );
            return Ok(AckKind::Nak(Some(UNREADABLE)));
        };
        let Some(record) = record.stored_as(lease.seq) else { return Ok(AckKind::Ack) };
        let is_new = lease.deliveries == 1 && record.after.is_none();
        let mut pulled = Box::new(PulledTask::new(backlog.clone(), record, nudge));
        pulled.reply = lease.message.reply.clone();
        if is_new {
            let is_queued = matches!(pulled.record.task.state, TaskState::Queued { .. });
            let is_sure =
                is_queued && self.catch_up() && !backlog.may_be_cancelled(lease.published);
            pulled.short_until = self.held.lock().short_until.filter(|_| is_sure);
        } else {
            Box::pin(pulled.resume()).await?;
            let may_have_started = pulled.was_running
                || pulled.may_run_unnoted() && holders::may_follow_outage(backlog, lease.published);
            if may_have_started
                && let Some(wait) = Box::pin(holders::time_to_leave(backlog, lease.seq)).await?
            {
                return Ok(AckKind::Nak(Some(wait)));
            }
        }
        if pulled.is_repeat().await? {
            return Ok(AckKind::Ack);
        }
        let Some(pool) = backlog.runner.pool(name) else { return Ok(AckKind::Nak(None)) };
        let now = Timestamp::now();
        // A queued task has no due time: its submitter's clock may be ahead of this one.
        if let TaskState::Scheduled(wait) = pulled.record.task.state
            && wait.due > now
            && pulled.is_wanted()
        {
            return Ok(AckKind::Nak(Some(wait.due.since(now))));
        }
        pulled.record.task.expire(&pool.config(), now);
        // A task that has been moved may have come from a line, whatever this machine's file says.
        let (options, has_moved) = (&pulled.record.task.options, pulled.record.after.is_some());
        let key = options.key.clone().filter(|_| has_moved || pool.config().is_fair_to_keys());
        if pulled.is_ready() && self.passes_over(lease) {
            drop(worker);
            pulled.report(Some(&lease.consumer)).await
        } else if key.is_some() || options.unique.is_some() {
            Box::pin(self.serve_guarded(lease, (&pool, worker), pulled, key.as_deref())).await
        } else {
            let Some((mut pulled, verdict)) = self.run(lease, (&pool, worker), pulled).await else {
                return Ok(AckKind::Nak(None));
            };
            pulled.report(self.back_of(lease, verdict)).await
        }
    }

    /// The same, under the rules of the task's key and its name.
    async fn serve_guarded(
        &self,
        lease: &Lease,
        (pool, worker): (&Pool, KeptWorker),
        mut pulled: Box<PulledTask>,
        mut key: Option<&str>,
    ) -> Result<AckKind> {
        let (backlog, lines) = (&self.backlog, &self.lines);
        let later = |wait| Ok(AckKind::Nak(Some(self.held.lock().ask_again(wait, Instant::now()))));
        let (name, taker) = (Name::of(&backlog.notes, &pulled.record), fastrand::u64(..));
        let is_ready = pulled.is_ready();
        if let Some(name) = name.as_ref().filter(|_| is_ready)
            && name.is_behind(&pulled.record).await?
        {
            // The longer the task before it has taken, the longer it is likely to go on.
            return later(ASK_AGAIN.1 * 2u32.pow(lease.deliveries.min(16) as u32 + 2));
        }
        if let Some(own) = key.filter(|_| is_ready) {
            match lines.enter(pool, own, &pulled.record).await? {
                Turn::Now => {}
                Turn::Later(wait) => return later(wait),
                Turn::None if pool.config().is_fair_to_keys() => {
                    drop(worker);
                    let line = line_of(own);
                    pulled.move_to(&line).await?;
                    lines.wake(&line);
                    return Ok(AckKind::Ack);
                }
                Turn::None => key = None,
            }
        }
        let mut draft = None;
        if let Some(name) = name.as_ref().filter(|_| !pulled.is_overtaken()) {
            let marked = name.mark(&pulled.record, taker, true).await?;
            draft = name.update(&mut pulled.record, marked).await?;
        }
        pulled.is_guarded = key.is_some() || name.is_some();
        let Some((mut pulled, verdict)) = self.run(lease, (pool, worker), pulled).await else {
            return Ok(AckKind::Nak(None));
        };
        // No failure from here on may keep the outcome from being reported. Each errs on the safe
        // side, or is mended later.
        if let Some(key) = key.filter(|_| verdict.is_some_and(|it| it != Verdict::Succeeded)) {
            let _ = lines.share_hold(pool, key).await;
        }
        if let Some(name) = name.as_ref().filter(|_| !pulled.record.task.has_ended()) {
            let _ = name.mark(&pulled.record, taker, false).await;
        }
        let answer = pulled.report(self.back_of(lease, verdict)).await?;
        if let Some(key) = key.filter(|_| pulled.has_ended_here()) {
            let _ = lines.leave(pool, key, &pulled.record).await;
        } else if key.is_some() && pulled.is_overtaken() {
            lines.wake_after(&pulled.record.task.options);
        }
        if let Some(name) = name.filter(|_| pulled.has_ended_here()) {
            name.discard(draft).await;
        }
        Ok(answer)
    }

    /// Makes the attempt, if the task is still to run, and frees the worker.
    async fn run(
        &self,
        lease: &Lease,
        (pool, mut worker): (&Pool, KeptWorker),
        pulled: Box<PulledTask>,
    ) -> Option<(Box<PulledTask>, Option<Verdict>)> {
        if !pulled.is_ready() {
            return Some((pulled, None));
        }
        let (backlog, began) = (&self.backlog, Instant::now());
        backlog.runner.saw_backlog(backlog.name(), lease.followers > 0);
        let (pulled, verdict) = job::run(backlog, pool, pulled).await?;
        worker.used_for = verdict.map(|_| began.elapsed());
        Some((pulled, verdict))
    }

    /// A task that is put back goes behind the others, so that an outage does not wear out one task.
    fn back_of<'a>(&self, lease: &'a Lease, verdict: Option<Verdict>) -> Option<&'a str> {
        let is_stopping = || self.backlog.runner.shutdown().stopping.is_cancelled();
        (verdict == Some(Verdict::Requeue) && !is_stopping()).then_some(&lease.consumer)
    }
}

impl Demand for Arc<Dispatcher> {
    fn consumers(&self) -> Arc<Vec<String>> {
        self.backlog.consumers.load_full()
    }

    fn room(&self) -> usize {
        let (backlog, wanted) = (&self.backlog, self.backlog.wanted.load());
        let pool = backlog.runner.pool(backlog.name());
        let Some(pool) = pool.filter(|_| backlog.is_active() && wanted.runs_tasks()) else {
            return 0;
        };
        if backlog.is_barred() {
            return 0;
        }
        let starts = backlog.share.starts();
        let (config, stats, mut held) = (&wanted.pool.config, pool.stats(), self.held.lock());
        let kept: usize = held.workers.values().sum();
        // The backlog from before `shared` changed goes first, on whichever side it is.
        let busy = if wanted.pool.shared { kept.max(stats.running + stats.queued) } else { kept };
        let free = stats.held_for.map_or(stats.limit, |_| 0).saturating_sub(busy);
        let free = free.min(starts.saturating_sub(busy.saturating_sub(stats.running)));
        // Requests that keep waiting at a gate would never leave a worker free, so tasks join their line.
        let is_crowded = wanted.pool.gate.is_some() && stats.queued + stats.blocked > kept;
        let in_line =
            if is_crowded && stats.held_for.is_none() { stats.limit.div_ceil(2) } else { 0 };
        let free = free.max(in_line.saturating_sub(kept));
        let room =
            free.min(MOST_UNREPORTED.saturating_sub(held.messages.len().saturating_sub(kept)));
        let now = Time::default() + self.started.elapsed();
        held.starts = TokenBucket::carry_over(held.starts.take(), config, now);
        held.starts.as_mut().map_or(room, |starts| {
            (starts.awaited, starts.slack) = (true, 2 * LOOK.0);
            room.min(starts.adjust(0.0))
        })
    }

    fn is_shut(&self) -> bool {
        let stats = self.backlog.runner.pool(self.backlog.name()).map(|pool| pool.stats());
        stats.is_none_or(|stats| stats.limit == 0 || stats.held_for.is_some())
            || self.backlog.is_barred()
    }

    fn changed(&self) -> (&Notify, Duration) {
        let has_rate = self.backlog.wanted.load().pool.config.rate.is_some()
            || self.backlog.share.member(|member| member.share[RATE] != UNLIMITED);
        (&self.backlog.freed, if has_rate { LOOK.0 } else { LOOK.1 })
    }

    fn choose(&self, open: &[(usize, &Source)]) -> (usize, usize) {
        let (wanted, mut held) = (self.backlog.wanted.load(), self.held.lock());
        let (config, now) = (&wanted.pool.config, time(SystemTime::now()));
        let head = |(class, source): &(_, &Source)| {
            held.head(config, (*class, &source.name), source.since)
        };
        let heads = Vec::from_iter(open.iter().map(head));
        // There is room, so the open classes have at least one worker more than they hold.
        let running: usize = heads.iter().map(|head| head.running).sum();
        let others = held.workers.values().sum::<usize>() - running;
        let workers = config.workers.saturating_sub(others).max(running + 1);
        held.choice = held.order.choose(config, now, workers, heads.iter().copied());
        let chosen = heads.iter().find(|head| held.choice.is_some_and(|it| it.class == head.class));
        let chosen = chosen.unwrap_or(&heads[0]);
        // It is asked for as many tasks as would be chosen from it in a row.
        let none_overdue = heads.iter().all(|head| head.arrived + config.promote_after > now);
        let weights: usize = heads.iter().map(|head| head.weight as usize).sum();
        let most = match config.schedule {
            _ if heads.len() == 1 => usize::MAX,
            Schedule::Priority if none_overdue => usize::MAX,
            Schedule::Weighted => {
                (workers * chosen.weight as usize / weights).saturating_sub(chosen.running)
            }
            _ => 1,
        };
        (chosen.class, most.max(1))
    }

    fn take(&self, lease: Lease) {
        let mut held = self.held.lock();
        // After an absence of NATS, a task that still runs here may be handed out again.
        if held.messages.contains_key(&lease.seq) {
            return;
        }
        let nudge = held.messages.entry(lease.seq).or_default().clone();
        let config = &self.backlog.wanted.load().pool.config;
        let class = held.head(config, (lease.source, &lease.consumer), SystemTime::now());
        // A task may also come unasked, from a class that was empty.
        let asked = held.choice.filter(|choice| choice.class == class.class);
        let choice = asked.or_else(|| {
            held.order.choose(config, class.arrived, class.running + 1, [class].into_iter())
        });
        choice.into_iter().for_each(|choice| held.order.started(choice));
        *held.workers.entry(class.class).or_default() += 1;
        held.starts.as_mut().map(|starts| starts.adjust(-1.0));
        self.count(&held);
        drop(held);
        let (dispatcher, worker) =
            (self.clone(), KeptWorker { dispatcher: self.clone(), class, used_for: None });
        // A spawn copies its future a dozen times, so it is given only a pointer.
        self.backlog.runner.shutdown().work.spawn(Box::pin(async move {
            let ack_waits = || dispatcher.backlog.ack_waits(Stream::Tasks);
            let answer =
                lease.keep_during(ack_waits, pin!(dispatcher.serve(&lease, worker, nudge))).await;
            {
                let mut held = dispatcher.held.lock();
                held.messages.remove(&lease.seq);
                dispatcher.count(&held);
            }
            lease.answer(answer.unwrap_or(AckKind::Nak(Some(AGAIN)))).await;
        }));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_tasks_that_keep_asking_put_off_the_next_that_asks() {
        let (mut held, now, second) = (Held::default(), Instant::now(), Duration::from_secs(1));
        (0..60_000).for_each(|_| assert_eq!(held.ask_again(second / 2, now), second / 2));
        let waits = Vec::from_iter((0..5000).map(|_| held.ask_again(Duration::MAX, now)));
        assert_eq!([waits[0], waits[999], waits[4999]], [second, second, 5 * second]);
        assert_eq!(held.ask_again(Duration::MAX, now + 5 * second), second);
    }
}
