//! The options of one task.

use std::hash::{BuildHasher, Hash};
use std::sync::Arc;
use std::time::Duration;

use super::dispatcher::Dispatcher;
use super::handle::Pool;
use crate::sched::{Patience, Request};

/// Options for one task, from [`Pool::task`], and the ways to submit it.
///
/// Each way refuses a task with [`Error::Closed`](crate::Error::Closed) once the pool is closed,
/// and follows `when_full` when it is full. Dropping a submit that still waits for room withdraws
/// its task, which never runs.
#[derive(Clone, Copy)]
#[must_use = "nothing is submitted yet"]
pub struct TaskBuilder<'a> {
    pub(super) pool: &'a Pool,
    pub(super) request: Request<'a>,
    pub(super) timeout: Option<Duration>,
    pub(super) resume_panic: bool,
}

impl Pool {
    /// Begins a task with a class, key, timeout or delay, or one of the rarer kinds.
    #[inline]
    pub fn task(&self) -> TaskBuilder<'_> {
        TaskBuilder { pool: self, request: Request::default(), timeout: None, resume_panic: false }
    }
}

impl<'a> TaskBuilder<'a> {
    /// Puts the task in a class. One that the pool's settings do not name is refused at submit.
    pub fn class(mut self, class: &'a str) -> Self {
        self.request.class = Some(class);
        self
    }

    /// Gives the task a key, for the limits on keys. Keys are told apart by their hash, so use one
    /// type throughout: `&str` and `String` agree, but `1u32` and `1u64` differ.
    pub fn key(mut self, key: impl Hash) -> Self {
        self.request.key = Some(self.dispatcher().keys.hash_one(key));
        self.request.key_name = None;
        self
    }

    /// Like [`key`](Self::key), and the pool keeps the text for [`Pool::keys`].
    pub fn named_key(self, key: &'a str) -> Self {
        let mut task = self.key(key);
        task.request.key_name = Some(key);
        task
    }

    /// Limits each attempt to this long, in place of the pool's `timeout`.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// Keeps the task out of the queue for this long. A delayed task needs no room in the queue,
    /// and counts against `max_scheduled` instead.
    pub fn delay(mut self, delay: Duration) -> Self {
        self.request.delay = (!delay.is_zero()).then_some(delay);
        self
    }

    /// Waits for room as under `block`, whatever `when_full` says. For a bulk producer that paces
    /// itself and shares a pool with callers that must fail fast.
    pub fn wait_for_room(mut self) -> Self {
        self.request.patience = Patience::Wait;
        self
    }

    /// Joins the queue at once even if that is full. It is for a task's own children: if every
    /// running task waited for room, none would ever come. Tasks beyond the queue count against
    /// `max_scheduled`, past which they are refused with [`Error::Full`](crate::Error::Full).
    pub fn beyond_queue(mut self) -> Self {
        self.request.patience = Patience::BeyondQueue;
        self
    }

    /// If the task panics, resumes that panic with its own payload in whoever awaits the task, in
    /// place of [`Error::Panicked`](crate::Error::Panicked). The pool counts a failure either way.
    pub fn resume_panic(mut self) -> Self {
        self.resume_panic = true;
        self
    }

    #[inline]
    pub(super) fn dispatcher(&self) -> &'a Arc<Dispatcher> {
        self.pool.dispatcher()
    }

    /// Sets the patience of a way to submit, unless the task needs no room anyway.
    #[inline]
    pub(super) fn if_full(mut self, patience: Patience) -> Self {
        if self.request.patience != Patience::BeyondQueue {
            self.request.patience = patience;
        }
        self
    }
}

impl std::fmt::Debug for TaskBuilder<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("TaskBuilder")
            .field("class", &self.request.class)
            .field("delay", &self.request.delay)
            .field("timeout", &self.timeout)
            .finish_non_exhaustive()
    }
}

/// A [`TaskBuilder`] that borrows nothing.
pub struct OwnedOptions {
    pool: Pool,
    class: Option<Box<str>>,
    key_name: Option<Box<str>>,
    request: Request<'static>,
    timeout: Option<Duration>,
    resume_panic: bool,
}

impl OwnedOptions {
    pub fn new(TaskBuilder { pool, request, timeout, resume_panic }: TaskBuilder<'_>) -> Self {
        let Request { class, key, key_name, delay, patience } = request;
        let request = Request { class: None, key, key_name: None, delay, patience };
        let (class, key_name) = (class.map(Box::from), key_name.map(Box::from));
        Self { pool: pool.clone(), class, key_name, request, timeout, resume_panic }
    }

    pub fn builder(&self) -> TaskBuilder<'_> {
        let (class, key_name) = (self.class.as_deref(), self.key_name.as_deref());
        let request = Request { class, key_name, ..self.request };
        TaskBuilder {
            pool: &self.pool,
            request,
            timeout: self.timeout,
            resume_panic: self.resume_panic,
        }
    }
}
