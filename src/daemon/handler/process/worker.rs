//! The conversation with one worker process.
//!
//! Whoever polls a worker does its pending I/O, and is the one that its pipes wake next. A task
//! thus reads its own reply, with no hop through another tokio task. One that leaves passes the
//! pipes back to the supervisor, so that an idle worker is heard too.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::process::ExitStatus;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Waker};

use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWrite};
use tokio::net::unix::pipe::{Receiver, Sender};
use tokio::sync::Notify;

use super::lines::Lines;
use super::output::{Log, Stderr, TaskLog};
use super::receive::{Expected, Reader, Said, max_line};
use super::spec::Spec;
use crate::daemon::flood;
use crate::daemon::handler::capture::{read_pending, reserve_read};
use crate::daemon::handler::child::{describe, memory};
use crate::daemon::handler::outcome::{Outcome, Reply};

/// The buffers that an idle worker may keep.
const IDLE_BUFFER: usize = 16 * 1024;

pub struct Worker {
    pub stderr: Stderr,
    pub(super) spec: Arc<Spec>,
    pub(super) log: Log,
    /// Whether it may be given more tasks. `changed` is told when that ends.
    is_fit: AtomicBool,
    changed: Arc<Notify>,
    pub(super) state: Mutex<WorkerState>,
}

pub(super) struct WorkerState {
    stdin: Option<Sender>,
    /// Lines for the worker, of which the first `sent` bytes have gone.
    pub(super) outgoing: Vec<u8>,
    pub(super) sent: usize,
    /// Whether lines are kept back for more to join them. A task that is about to run ends that.
    pub(super) is_gathering: bool,
    /// All the bytes that have ever gone.
    pub(super) written: u64,
    stdout: Option<Receiver>,
    lines: Lines,
    reader: Reader,
    is_ready: bool,
    has_answered: bool,
    pub(super) calls: BTreeMap<Arc<str>, Call>,
    pub(super) supervisor: Waker,
    pub(super) end: Option<End>,
    /// Why the daemon ended it in the middle of its tasks.
    cause: Option<String>,
    /// The `max_memory` that it was last seen to be past.
    outgrown: Option<u64>,
}

/// How a process comes to end.
#[derive(Clone, Copy, PartialEq)]
pub enum End {
    /// Its input has been closed, which tells it to exit.
    Dismissed,
    /// It has exited or closed a pipe, unasked.
    Unasked,
    /// It is sent signals at once.
    Forced,
}

/// A task that the worker holds.
pub(super) struct Call {
    /// Where its line starts among all that the worker is sent.
    pub(super) offset: u64,
    pub(super) waker: Option<Waker>,
    pub(super) reply: Option<Reply>,
    pub(super) log: TaskLog,
    pub(super) has_progress: bool,
    /// Names the batch that it runs in, by the `offset` of that batch's first task.
    pub(super) batch: Option<u64>,
    /// The worker has been asked to drop it.
    pub(super) is_stopped: bool,
    /// Only the end of the process will stop it.
    pub(super) is_stuck: bool,
}

impl Call {
    fn answer(&mut self, reply: Reply, running: &Waker) {
        self.reply.get_or_insert(reply);
        self.waker.take().filter(|waker| !waker.will_wake(running)).inspect(Waker::wake_by_ref);
    }
}

impl Worker {
    pub fn new(
        spec: Arc<Spec>,
        pid: i32,
        (stdin, stdout, stderr): (Sender, Receiver, Receiver),
        changed: Arc<Notify>,
    ) -> Self {
        let state = WorkerState {
            stdin: Some(stdin),
            outgoing: Vec::new(),
            sent: 0,
            is_gathering: false,
            written: 0,
            stdout: Some(stdout),
            lines: Lines::new(max_line(0)),
            reader: Reader::default(),
            is_ready: false,
            has_answered: false,
            calls: BTreeMap::new(),
            supervisor: Waker::noop().clone(),
            end: None,
            cause: None,
            outgrown: None,
        };
        let log = Log { pool: spec.pool.clone(), pid };
        let (stderr, state) = (Stderr::new(stderr, log.clone()), Mutex::new(state));
        Self { stderr, spec, log, is_fit: true.into(), changed, state }
    }

    pub fn is_fit(&self) -> bool {
        self.is_fit.load(Relaxed)
    }

    pub fn is_ending(&self) -> bool {
        self.state.lock().end.is_some()
    }

    /// Notes that it is past `max_memory`, and retires it unless it has had no task yet: its
    /// successor would be no smaller.
    pub fn outgrow(&self, limit: u64) {
        self.state.lock().outgrown = Some(limit);
        if self.has_had_task() {
            self.retire(memory::EXCEEDED);
        }
    }

    /// The `max_memory` that it was last seen to be past.
    pub fn outgrown(&self) -> Option<u64> {
        self.state.lock().outgrown
    }

    pub fn has_had_task(&self) -> bool {
        self.state.lock().written > 0
    }

    /// Has it replaced once it has finished its tasks. `why` completes "a worker …".
    pub fn retire(&self, why: &str) {
        let Log { pool, pid } = &self.log;
        if self.make_unfit() && flood::admits(pool, "workers that were retired") {
            tracing::warn!(pool = &**pool, pid, "{pool}: a worker {why}, and is being replaced");
        }
    }

    pub(super) fn make_unfit(&self) -> bool {
        let was_fit = self.is_fit.swap(false, Relaxed);
        self.changed.notify_one();
        was_fit
    }

    /// Closes the input of a worker that has no task, which tells it to exit.
    pub fn dismiss(&self) {
        let mut state = self.state.lock();
        state.stdin = None;
        self.begin_end(&mut state, End::Dismissed);
    }

    /// Gives it no more tasks, since it has exited or is about to be made to.
    pub fn end(&self, cause: Option<String>) {
        let mut state = self.state.lock();
        state.cause = state.cause.take().or(cause);
        self.begin_end(&mut state, End::Forced);
    }

    fn begin_end(&self, state: &mut WorkerState, end: End) {
        if state.end.is_none() {
            state.end = Some(end);
            state.supervisor.wake_by_ref();
            self.make_unfit();
        }
    }

    pub(super) fn end_if_only_stuck(&self, state: &mut WorkerState) {
        let mut open = state.calls.values().filter(|call| call.reply.is_none()).peekable();
        if open.peek().is_some() && open.all(|call| call.is_stuck) {
            self.begin_end(state, End::Forced);
        }
    }

    pub async fn ready(&self) {
        self.attend(|state| state.is_ready.then_some(())).await;
    }

    /// Returns once the process is to end.
    pub async fn told_to_end(&self) -> End {
        self.attend(|state| state.end).await
    }

    pub async fn pump(&self) -> std::convert::Infallible {
        self.attend(|_| None).await
    }

    pub async fn pump_stderr(&self) -> std::convert::Infallible {
        // The lock keeps a task from ending between a read and its place in that task's log.
        let read =
            |state: &mut WorkerState| self.stderr.read(|text| self.print(&mut state.calls, text));
        while self.stderr.readable().await && read(&mut self.state.lock()) {
            tokio::task::coop::consume_budget().await;
        }
        std::future::pending().await
    }

    /// Adds to the log of the task that the worker holds, if it only ever holds one.
    pub(super) fn print(&self, calls: &mut BTreeMap<Arc<str>, Call>, text: &[u8]) {
        if let Some((id, call)) = calls.iter_mut().next().filter(|_| self.spec.per_process == 1) {
            call.log.write(&self.spec.context.live.logs, id, text);
        }
    }

    /// Does the I/O that no task is there to do, until `done` gives a value.
    async fn attend<T>(&self, done: impl Fn(&WorkerState) -> Option<T>) -> T {
        poll_fn(|cx| {
            let mut state = self.state.lock();
            state.supervisor.clone_from(cx.waker());
            self.exchange(&mut state, cx.waker());
            done(&state).map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }

    /// Takes the last words of a group that is gone, and settles the tasks that it held. Says
    /// whether it ever answered one.
    pub fn gone(&self, status: ExitStatus) -> bool {
        let state = &mut *self.state.lock();
        if let Some(stdout) = state.stdout.take() {
            read_pending(&stdout, &mut state.lines.buffer);
        }
        state.lines.close();
        self.hear(state, Waker::noop());
        self.stderr.finish(|text| self.print(&mut state.calls, text));
        let unread = state.stdin.take().and_then(|stdin| rustix::io::ioctl_fionread(&stdin).ok());
        let read = state.written - unread.unwrap_or(0).min(state.written);
        for call in state.calls.values_mut() {
            let outcome = match &state.cause {
                _ if read <= call.offset => Outcome::Unstarted,
                Some(cause) => Outcome::Retry(cause.clone()),
                // An uncaught error from a downstream ends a worker just as a bad task does.
                None => {
                    Outcome::Unavailable(format!("the worker {} with no reply", describe(status)))
                }
            };
            call.answer(outcome.into(), Waker::noop());
        }
        state.has_answered
    }

    /// Writes and reads all that the pipes allow, and has them wake `waker` for more. Doing both
    /// keeps a chatty worker and a large payload from waiting for each other.
    pub(super) fn exchange(&self, state: &mut WorkerState, waker: &Waker) {
        let cx = &mut Context::from_waker(waker);
        let mut is_broken = false;
        while !state.is_gathering
            && !state.outgoing.is_empty()
            && let Some(stdin) = &mut state.stdin
        {
            match Pin::new(stdin).poll_write(cx, &state.outgoing[state.sent..]) {
                Poll::Pending => break,
                Poll::Ready(Ok(count)) => {
                    (state.sent, state.written) =
                        (state.sent + count, state.written + count as u64);
                }
                Poll::Ready(Err(_)) => (state.sent, is_broken) = (state.outgoing.len(), true),
            }
            if state.sent * 2 >= state.outgoing.len() {
                state.outgoing.drain(..std::mem::take(&mut state.sent));
                state.outgoing.shrink_to(IDLE_BUFFER);
            }
        }
        while let Some(stdout) = &mut state.stdout {
            reserve_read(&mut state.lines.buffer, state.lines.limit);
            let read = pin!(stdout.read_buf(&mut state.lines.buffer)).poll(cx);
            match read {
                Poll::Pending => break,
                Poll::Ready(Ok(1..)) => self.hear(state, waker),
                Poll::Ready(_) => (state.stdout, is_broken) = (None, true),
            }
        }
        if is_broken {
            self.begin_end(state, End::Unasked);
        }
    }

    fn hear(&self, state: &mut WorkerState, running: &Waker) {
        let max_output = self.spec.tuning.load().max_output;
        state.lines.limit = max_line(max_output);
        while let Some(line) = state.lines.pop() {
            let expected = Expected { is_ready: state.is_ready, tasks: &state.calls, max_output };
            let (chatter, said) = state.reader.read(line, &expected);
            if !chatter.is_empty() {
                self.log.line(chatter);
                self.print(&mut state.calls, &[chatter, b"\n"].concat());
            }
            if let Some(said) = said {
                self.act_on(said, state, running);
            }
        }
        state.lines.relax(IDLE_BUFFER);
    }

    fn act_on(&self, said: Said, state: &mut WorkerState, running: &Waker) {
        const HELD: &str = "the reader names only tasks that the worker holds";
        match said {
            Said::Ready => {
                // What it printed as it started is no task's.
                self.stderr.catch_up(|_| ());
                state.is_ready = true;
            }
            // Such a task keeps its slot until the group is gone.
            Said::Reply(task, _) | Said::Garbled(Some(task), _)
                if state.end.is_some() && state.calls[&task].is_stuck => {}
            Said::Reply(task, reply) => {
                state.has_answered = true;
                state.calls.get_mut(&task).expect(HELD).answer(reply, running);
            }
            Said::Note { task, progress, log } => {
                let call = state.calls.get_mut(&task).expect(HELD);
                if let Some(log) = log {
                    let end = if log.ends_with('\n') { "" } else { "\n" };
                    call.log.write(&self.spec.context.live.logs, &task, (log + end).as_bytes());
                }
                if let Some(progress) = progress.filter(|_| !call.is_stuck) {
                    call.has_progress = true;
                    self.spec.context.live.progress.set(task, progress);
                }
            }
            Said::Batch(tasks) => {
                let batch = tasks.first().map(|first| state.calls[first].offset);
                tasks.iter().for_each(|task| state.calls.get_mut(task).expect(HELD).batch = batch);
            }
            Said::Garbled(Some(task), error) => {
                state
                    .calls
                    .get_mut(&task)
                    .expect(HELD)
                    .answer(Outcome::Fatal(error).into(), running);
                self.retire("sent a reply that cannot be read");
            }
            Said::Garbled(None, error) => {
                state.cause = Some(format!("{error}, and its head names none of its tasks"));
                self.begin_end(state, End::Forced);
            }
        }
    }
}
