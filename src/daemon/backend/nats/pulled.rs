//! A task that this daemon has pulled, and the notes that it writes about it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use async_nats::Subject;
use async_nats::jetstream::AckKind;
use async_nats::jetstream::message::PublishMessage;
use async_trait::async_trait;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::backlog::Backlog;
use super::connection::{AGAIN, contended};
use super::line::{Line, line_of};
use super::names::Name;
use super::notes::{Note, TaskRef};
use super::record::{Holder, Record};
use super::storage::Worth;
use super::streams::Stream;
use crate::daemon::backend::runner::Handout;
use crate::daemon::task::{Result, Task, TaskState, Timestamp};

/// While tasks take less than this, a start is noted only if its task still runs after this long.
/// That saves short tasks one write of three.
pub const SHORT: Duration = Duration::from_millis(100);
/// How often a running task's note is read, in case word of a cancel was lost.
const LOOK: Duration = Duration::from_secs(1);
/// Under a total or the rules of a key or a name, a start that takes this long to note is given up.
const LATE: Duration = Duration::from_secs(1);
/// A task that took an idempotency key this much later found it expired, and is no rival.
const RIVALRY: Duration = Duration::from_secs(3600);

pub struct PulledTask {
    backlog: Arc<Backlog>,
    pub record: Record,
    /// The number of the last note that is known.
    seen: u64,
    noted: Noted,
    /// Until then it may start without a note.
    pub short_until: Option<Instant>,
    /// Whether it starts under the rules of a key or a name, and so must not run twice at once.
    pub is_guarded: bool,
    /// Whether the last note said that it was running when this delivery came.
    pub was_running: bool,
    /// The subject on which this delivery is answered.
    pub reply: Option<Subject>,
    /// Whether a note shows that it was accepted.
    is_accepted: bool,
    /// Fires when it may have been cancelled.
    nudge: Arc<Notify>,
}

/// What the last note says of this turn of the task.
enum Noted {
    Nothing,
    Running,
    Cancelling,
    /// Another daemon has had the same message meanwhile, and this one leaves it to that.
    Elsewhere,
    /// This daemon has stored the outcome.
    Ended,
    /// Somebody ended the task, or passed it to another message.
    Overtaken(Box<Note>),
}

impl PulledTask {
    pub fn new(backlog: Arc<Backlog>, record: Record, nudge: Arc<Notify>) -> Self {
        let (noted, is_accepted) = (Noted::Nothing, record.after > record.life);
        Self {
            backlog,
            record,
            seen: 0,
            noted,
            short_until: None,
            is_guarded: false,
            was_running: false,
            reply: None,
            is_accepted,
            nudge,
        }
    }

    /// Learns what became of the task before this delivery of its message.
    pub async fn resume(&mut self) -> Result<()> {
        let Some(note) = self.backlog.notes.latest(&self.record.task.id).await? else {
            return Ok(());
        };
        self.seen = note.seq;
        self.is_accepted |= note.record.life >= self.record.life;
        if let Some(task) = self.read(note) {
            self.was_running = task.state.wait().is_none();
            self.record.task = task;
            self.record.task.recover(Timestamp::now());
        }
        Ok(())
    }

    /// Whether it is a task that a daemon may start without a note, and has none.
    pub fn may_run_unnoted(&self) -> bool {
        let Task { state, options, .. } = &self.record.task;
        let is_guarded = options.unique.is_some()
            || options.key.is_some() && self.backlog.wanted.load().pool.config.is_fair_to_keys();
        let is_untouched = self.seen == 0 && self.record.after.is_none();
        is_untouched && !is_guarded && matches!(state, TaskState::Queued { .. })
    }

    /// Whether another task took its idempotency key or its name first, so that it was never accepted.
    pub async fn is_repeat(&self) -> Result<bool> {
        let name = Name::of(&self.backlog.notes, &self.record);
        if let Some(name) = name.as_ref().filter(|_| !self.is_accepted)
            && !Box::pin(name.enter(&self.record)).await?
        {
            return Ok(true);
        }
        if self.seen > 0 || self.record.idempotency.is_none() {
            return Ok(false);
        }
        let rival = Box::pin(self.backlog.notes.rival(&self.record)).await?;
        // A task with a name stays, since others may have merged into it.
        Ok(rival
            .filter(|_| name.is_none())
            .is_some_and(|rival| rival.since < self.record.task.accepted_at + RIVALRY))
    }

    pub fn is_wanted(&self) -> bool {
        matches!(self.noted, Noted::Nothing | Noted::Running)
    }

    /// Whether it is to be attempted.
    pub fn is_ready(&self) -> bool {
        self.is_wanted() && !self.record.task.has_ended()
    }

    /// Whether the task has ended, or has passed to another message.
    pub fn is_overtaken(&self) -> bool {
        matches!(self.noted, Noted::Overtaken(_))
    }

    /// Whether this daemon has stored its outcome.
    pub fn has_ended_here(&self) -> bool {
        matches!(self.noted, Noted::Ended)
    }

    /// The note's task, unless the note is from before this message, or says that this message has
    /// nothing left to do.
    fn read(&mut self, note: Note) -> Option<Task> {
        // If such a note is not really the last, the next compare-and-set will show that.
        if Some(note.seq) <= self.record.after && note.record.message < self.record.message {
            return None;
        }
        if note.record.message != self.record.message || note.record.task.has_ended() {
            self.noted = Noted::Overtaken(Box::new(note));
            return None;
        }
        if note.record.task.cancelling {
            self.noted = Noted::Cancelling;
        }
        Some(note.record.task)
    }

    /// Reads what others have written since.
    async fn refresh(&mut self) -> Result<()> {
        let note = self.backlog.notes.latest(&self.record.task.id).await?;
        self.seen = note.as_ref().map_or(0, |note| note.seq);
        let task = note.and_then(|note| self.read(note));
        let is_starting = self.is_guarded && matches!(self.noted, Noted::Nothing);
        if is_starting
            && task.is_some_and(|task| {
                task.state != self.record.task.state && task.state.wait().is_none()
            })
        {
            self.noted = Noted::Elsewhere;
        }
        Ok(())
    }

    /// Writes the record as a note. False if another came first, which it has then read.
    async fn put(&mut self) -> Result<bool> {
        match self.backlog.notes.put(&mut self.record, self.seen).await? {
            Some(seq) => self.seen = seq,
            None => return Box::pin(self.refresh()).await.map(|()| false),
        }
        Ok(true)
    }

    async fn note_running(&mut self) -> Result<()> {
        let machine = self.backlog.share.id;
        self.record.holder =
            self.reply.as_ref().map(|it| Holder { machine, reply: it.to_string() });
        while matches!(self.noted, Noted::Nothing) {
            if self.put().await? {
                self.noted = Noted::Running;
            }
        }
        Ok(())
    }

    /// Stores the task as it now stands, however long NATS is away, and says what to do with its
    /// message. With `back_of`, a task that still waits goes to the back of that consumer's line.
    pub async fn report(&mut self, back_of: Option<&str>) -> Result<AckKind> {
        loop {
            let answer = Box::pin(self.try_report(back_of)).await;
            if answer.is_ok() || self.backlog.runner.shutdown().interrupt.is_cancelled() {
                return answer;
            }
            sleep(AGAIN).await;
        }
    }

    /// The same, but it gives up when NATS fails.
    pub async fn try_report(&mut self, mut back_of: Option<&str>) -> Result<AckKind> {
        let (seq, record) = loop {
            match &self.noted {
                Noted::Ended => break (self.seen, &self.record),
                Noted::Overtaken(note) => break (note.seq, &note.record),
                Noted::Elsewhere => {
                    let ack_wait = self.backlog.streams().connection.settings.ack_wait;
                    return Ok(AckKind::Nak(Some(ack_wait)));
                }
                Noted::Cancelling => self.record.task.cancel(Timestamp::now()),
                Noted::Nothing | Noted::Running => {}
            }
            match (self.record.task.state.wait(), back_of) {
                (Some(_), Some(consumer)) => {
                    match Box::pin(self.move_to_back(consumer, false)).await {
                        Ok(true) => return Ok(AckKind::Ack),
                        Ok(false) => {}
                        // The backlog may have no room for a second message.
                        Err(_) => back_of = None,
                    }
                }
                (Some(wait), None) if self.put().await? => {
                    let delay = Some(wait.left(Timestamp::now()));
                    return Ok(AckKind::Nak(delay.filter(|delay| !delay.is_zero())));
                }
                (None, _) if self.put().await? => self.noted = Noted::Ended,
                _ => {}
            }
        };
        if record.task.has_ended() && record.message == self.record.message {
            Box::pin(self.backlog.notes.announce(seq, record)).await?;
            // A note that overtook this one is this daemon's own, if the answer to a write was lost.
            if record.task == self.record.task {
                self.backlog.runner.ended(&record.task);
            }
        } else if !record.task.has_ended() {
            // Whoever moved it may have been cut short.
            Box::pin(self.point_to(record)).await?;
        }
        Ok(AckKind::Ack)
    }

    /// Gives the records of a task's name and key its new message. This comes before the old message
    /// goes, since the note that leads from one to the other may be pushed out by newer ones.
    async fn point_to(&self, moved: &Record) -> Result<()> {
        let task = TaskRef::of(moved);
        if let Some(name) = Name::of(&self.backlog.notes, moved) {
            name.follow(&task).await?;
        }
        let Some(key) = &moved.task.options.key else { return Ok(()) };
        Line::change(self.backlog.streams(), &line_of(key), |line| line.follow(&task)).await
    }

    /// Passes a waiting task to a new message on this subject, even while NATS's storage is full.
    /// Afterwards its own message has nothing left to do.
    pub async fn move_to(&mut self, subject: &str) -> Result<()> {
        while !self.is_overtaken() {
            if self.move_to_back(subject, true).await? {
                return Ok(());
            }
        }
        self.try_report(None).await.map(drop)
    }

    /// Passes the task to a new message. False if another note came first, which it has then read.
    async fn move_to_back(&mut self, subject: &str, makes_room: bool) -> Result<bool> {
        let (notes, mut next) = (&self.backlog.notes, self.record.clone());
        next.after = Some(self.seen);
        next.message = if makes_room {
            let body = next.as_message(notes.0.max_message().await?);
            let message = PublishMessage::build().payload(body);
            let stored = notes.0.store((Stream::Tasks, subject), message, Worth::OldOutcomes);
            stored.await?.ok_or_else(contended)?
        } else {
            notes.enqueue(subject, &mut next).await?.await?
        };
        match notes.put(&mut next, self.seen).await? {
            Some(_) => self.point_to(&next).await.map(|()| true),
            None => self.refresh().await.map(|()| false),
        }
    }
}

#[async_trait]
impl Handout for PulledTask {
    async fn started(&mut self, task: &Task) -> bool {
        // The pool would not hold back a task that was asked for just before the bar.
        if self.backlog.is_barred() {
            return false;
        }
        self.record.task.state = task.state;
        let began = Instant::now();
        self.short_until.is_some_and(|until| began < until && !self.is_guarded)
            || Box::pin(self.note_running()).await.is_ok()
                && self.is_wanted()
                // Starts that NATS has held up would all reach the downstream at once.
                && (began.elapsed() < LATE
                    || !self.is_guarded && !self.backlog.share.member(|it| it.is_limited()))
    }

    async fn cancelled(&mut self) {
        let mut pause = SHORT;
        while self.is_wanted() {
            if timeout(pause, self.nudge.notified()).await.is_err() {
                pause = LOOK;
            }
            // The task goes on while NATS is away.
            let _ = match (&self.noted, self.record.task.state.wait()) {
                (Noted::Nothing, None) => Box::pin(self.note_running()).await,
                _ => Box::pin(self.refresh()).await,
            };
        }
    }
}
