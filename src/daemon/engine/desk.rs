//! The engine's side of one pool. It outlives generations, and the pool itself.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use crate::{Pool, Reservation};
use tokio::sync::oneshot;

use super::book::{Book, Place, Watcher};
use super::callbacks::Outbox;
use super::job::TaskJob;
use super::{Core, lock};
use crate::daemon::attempt::conclude;
use crate::daemon::handler::Breaker;
use crate::daemon::journal::{self, Delivery, End, Row, Seq, Store, Write};
use crate::daemon::wire::{Code, Problem, State, Task, Timestamp};

/// The most rows, and about the most bytes, read ahead at once.
const READ_AHEAD: (usize, usize) = (512, 512 << 10);

pub struct Desk {
    pub name: String,
    pub core: Arc<Core>,
    pub breaker: Breaker,
    pub outboxes: Mutex<BTreeMap<String, Arc<Outbox>>>,
    book: Mutex<Book>,
    /// Whether the journal has a backlog for this pool that no pool has taken.
    parked: AtomicBool,
    /// Held to read ahead, so that workers that miss together cause one read.
    reading: tokio::sync::Mutex<()>,
}

impl Desk {
    pub fn new(name: &str, core: Arc<Core>) -> Self {
        let (breaker, outboxes, book, parked, reading) = Default::default();
        Self { name: name.into(), core, breaker, outboxes, book, parked, reading }
    }

    pub fn book(&self) -> MutexGuard<'_, Book> {
        lock(&self.book)
    }

    pub fn pool(&self) -> Option<Pool> {
        self.core.pools.get(&self.name).map(|member| member.pool.clone())
    }

    pub fn is_parked(&self) -> bool {
        self.parked.load(Ordering::Acquire)
    }

    pub fn set_parked(&self, parked: bool) {
        self.parked.store(parked, Ordering::Release);
    }

    /// Hands a task whose row is on disk to the pool.
    pub fn enqueue(
        self: &Arc<Self>,
        seq: Seq,
        reservation: Reservation,
        delayed: bool,
        row: Option<Arc<Row>>,
    ) {
        let mut book = self.book();
        book.enter(seq, Place::Pool(reservation.ticket()), delayed);
        if let Some(row) = row.filter(|_| !delayed) {
            book.offer_row(row);
        }
        drop(book);
        reservation.submit_job(TaskJob::new(self.clone(), seq));
    }

    /// Gets the row of a task that has started, and of those likely to start next.
    pub async fn load(self: &Arc<Self>, seq: Seq) -> Result<Arc<Row>, Problem> {
        let _reading = self.reading.lock().await;
        if let Some(row) = self.book().take_row(seq) {
            return Ok(row);
        }
        let desk = self.clone();
        let read = self.core.journal.read(move |store| {
            let Some(own) = store.row(seq)? else { return Ok(None) };
            let (next, mut bytes) = (desk.book().ahead(seq, READ_AHEAD.0), own.size());
            for seq in next {
                if bytes > READ_AHEAD.1 {
                    break;
                }
                let Some(row) = store.row(seq)? else { continue };
                bytes += row.size();
                desk.book().keep_row(Arc::new(row));
            }
            Ok(Some(Arc::new(own)))
        });
        read.await?.ok_or_else(|| Problem::new(Code::Internal, "the journal has lost the task"))
    }

    /// Records a task's end. `row` is present if it was running.
    pub fn end(self: Arc<Self>, end: End, row: Option<Arc<Row>>) {
        let (urgent, journal) = (self.book().ending(end.seq), self.core.journal.clone());
        journal.record(Ending { desk: self, end, row, delivery: None }, urgent);
    }

    /// Cancels a task. Call it only on the journal's thread, where parked tasks are adopted.
    pub fn cancel(self: &Arc<Self>, seq: Seq) {
        let mut book = self.book();
        match (book.place(seq), self.pool()) {
            (Some(Place::Pool(ticket)), Some(pool)) => {
                book.enter(seq, Place::Cancelling, false);
                drop(book);
                pool.cancel(ticket);
            }
            (Some(Place::Parked), _) => {
                drop(book);
                self.clone().end_cancelled(seq);
            }
            _ => {}
        }
    }

    /// Ends a task that no pool has.
    pub fn end_cancelled(self: Arc<Self>, seq: Seq) {
        let (state, error) = conclude(Err(crate::Error::Cancelled), None);
        self.end(End::new(seq, state, error), None);
    }

    /// Starts waiting for the end of a task that is in the book, or about to be.
    pub fn watch(self: &Arc<Self>, seq: Seq, urgent: bool) -> Watch {
        let (reply, end) = oneshot::channel();
        self.book().watch(seq, Watcher { reply, urgent });
        Watch { desk: self.clone(), seq, end }
    }

    /// Completes a live task, as the journal has it, with what the scheduler knows.
    pub fn observe(&self, seq: Seq, mut task: Task) -> Task {
        let book = self.book();
        let (place, running) = (book.place(seq), book.running(seq));
        drop(book);
        let scheduled = match (place, self.pool()) {
            (Some(Place::Pool(ticket)), Some(pool)) => {
                pool.state(ticket) == Some(crate::State::Scheduled)
            }
            _ => task.due_at.is_some_and(|due| due > Timestamp::now()),
        };
        if let Some(running) = running {
            (task.state, task.attempts) = (State::Running, running.attempt);
            task.started_at = Some(Timestamp::from_millis(running.since));
        } else if scheduled {
            task.state = State::Scheduled;
        }
        task.due_at = task.due_at.filter(|_| task.state == State::Scheduled);
        task
    }
}

/// A wait for a task's end.
pub struct Watch {
    desk: Arc<Desk>,
    seq: Seq,
    end: oneshot::Receiver<Arc<End>>,
}

impl Watch {
    /// The end, once it is on disk; or nothing, if the daemon stops first.
    pub async fn end(mut self) -> Option<Arc<End>> {
        tokio::select! {
            biased;
            end = &mut self.end => end.ok(),
            () = self.desk.core.stopped.cancelled() => None,
        }
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        if !self.end.is_terminated() {
            self.end.close();
            self.desk.book().sweep(self.seq);
        }
    }
}

/// A task's end, on its way to the disk.
struct Ending {
    desk: Arc<Desk>,
    end: End,
    row: Option<Arc<Row>>,
    delivery: Option<Delivery>,
}

impl Write for Ending {
    fn apply(&mut self, store: &mut Store) -> journal::Result<()> {
        self.delivery = store.end(&self.desk.name, self.row.as_deref(), &mut self.end)?;
        Ok(())
    }

    fn synced(self: Box<Self>) {
        let Self { desk, end, delivery, .. } = *self;
        let watchers = desk.book().remove(end.seq);
        if !watchers.is_empty() {
            let end = Arc::new(end);
            watchers.into_iter().for_each(|watcher| drop(watcher.reply.send(end.clone())));
        }
        if let Some(delivery) = delivery {
            desk.deliver(delivery);
        }
    }

    fn bytes(&self) -> usize {
        self.end.size() + self.row.as_ref().map_or(0, |row| row.payload.len())
    }
}
