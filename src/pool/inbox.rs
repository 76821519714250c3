//! The inbox, by which submitters join a backlog without a turn of the pool's lock.
//!
//! A submit that finds tasks queued, and room for more, leaves tickets for some of that room in the
//! inbox. Later submitters each take one, and leave their task in its place. Closing the inbox
//! submits those tasks to the scheduler in their order, and gives back the tickets that are left.
//!
//! 1. It is closed before any other submit, and before any turn that could tell the difference.
//! 2. No turn leaves it open with the queue empty, so no worker is free while it holds a task.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::effects::Effects;
use super::runtime::{Mutex, OwnCacheLines};
use super::state::{DispatchState, Holder};
use super::work::Work;
use crate::sched::{Ticket, Time};

/// The most tickets in the inbox, which bounds the work of the turn that closes it.
const MOST_TICKETS: usize = 64;

pub struct Inbox {
    /// Written only under the pool's lock. Without that it is a hint, which saves a look inside.
    is_open: AtomicBool,
    /// With no other threads there is nothing to gain, and so it never opens.
    may_open: bool,
    contents: OwnCacheLines<Mutex<Contents>>,
}

#[derive(Default)]
struct Contents {
    unused: Vec<Ticket>,
    submitted: Vec<(Ticket, Work, Time)>,
}

impl Inbox {
    pub fn new(other_threads: usize) -> Arc<Self> {
        let contents = OwnCacheLines(Mutex::new(Contents::default()));
        Arc::new(Self { is_open: false.into(), may_open: other_threads > 0, contents })
    }

    #[inline]
    pub fn is_open(&self) -> bool {
        self.is_open.load(Ordering::Relaxed)
    }

    /// Accepts a task with no options, and takes its code, if there is a ticket for it.
    #[inline]
    pub fn submit(&self, work: &mut Option<Work>, now: Time) -> Option<Ticket> {
        let mut contents = self.contents.0.lock();
        let ticket = contents.unused.pop()?;
        contents.submitted.push((ticket, work.take().expect("the task's code"), now));
        Some(ticket)
    }
}

impl DispatchState {
    /// Opens the inbox for a submitter that has come twice in a row, if the pool is in a state for
    /// that. Callers that take turns are on all threads, and would only move it between the cores.
    #[inline]
    pub fn open_inbox(&mut self, submitter: usize) {
        let is_new = std::mem::replace(&mut self.last_submitter, submitter) != submitter;
        if is_new || !self.inbox.may_open || self.inbox.is_open() {
            return;
        }
        // A short queue may soon be empty, and the tickets would have been made in vain.
        let count = self.sched.plain_room().min(self.sched.waiting()).min(MOST_TICKETS);
        if count > 0 {
            let tickets = (0..count).map(|_| self.sched.issue_ticket(Holder::Submitter(None)));
            self.inbox.contents.0.lock().unused.extend(tickets);
            self.inbox.is_open.store(true, Ordering::Relaxed);
        }
    }

    #[inline]
    pub fn close_inbox(&mut self, effects: &mut Effects) {
        if self.inbox.is_open() {
            self.empty_inbox(effects);
        }
    }

    #[inline(never)]
    fn empty_inbox(&mut self, effects: &mut Effects) {
        let inbox = self.inbox.clone();
        inbox.is_open.store(false, Ordering::Relaxed);
        let mut contents = inbox.contents.0.lock();
        contents.unused.drain(..).for_each(|ticket| _ = self.sched.release(ticket));
        for (ticket, work, at) in contents.submitted.drain(..) {
            self.sched.submit_with(ticket, at);
            self.hand_over(ticket, work, effects);
        }
    }
}
