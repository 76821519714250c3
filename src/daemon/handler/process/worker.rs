//! The conversation with one worker process.
//!
//! Whoever polls a worker does all of its pending I/O, and is the one that its pipes wake next. A
//! task thus reads its own reply, with no hop through another tokio task. One that leaves passes the
//! pipes back to the supervisor, so that an idle worker is heard too.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::process::ExitStatus;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWrite};
use tokio::net::unix::pipe::{Receiver, Sender};
use tokio::sync::Notify;

use super::lines::Lines;
use super::output::{Log, Stderr, TaskLog};
use super::receive::{Expected, Reader, Said, max_line};
use super::send;
use super::spec::Spec;
use crate::daemon::flood;
use crate::daemon::handler::capture::{MAX_STDERR, read_pending, reserve_read};
use crate::daemon::handler::child::{describe, memory};
use crate::daemon::handler::outcome::{Outcome, Reply, Request};
use crate::daemon::handler::timer::{timed_out, within};

/// The buffers that an idle worker may keep.
const IDLE_BUFFER: usize = 16 * 1024;
/// How often a stopped task looks whether the rest of its batch is still wanted.
const BATCH_LOOK: Duration = Duration::from_millis(100);

pub struct Worker {
    pub stderr: Stderr,
    spec: Arc<Spec>,
    log: Log,
    /// Whether it may be given more tasks. `changed` is told when that ends.
    is_fit: AtomicBool,
    changed: Arc<Notify>,
    state: Mutex<State>,
}

struct State {
    stdin: Option<Sender>,
    /// Lines for the worker, of which the first `sent` bytes have gone.
    outgoing: Vec<u8>,
    sent: usize,
    /// All the bytes that have ever gone.
    written: u64,
    stdout: Option<Receiver>,
    lines: Lines,
    reader: Reader,
    is_ready: bool,
    has_answered: bool,
    calls: BTreeMap<Arc<str>, Call>,
    supervisor: Waker,
    end: Option<End>,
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
struct Call {
    /// Where its line starts among all that the worker is sent.
    offset: u64,
    waker: Option<Waker>,
    reply: Option<Reply>,
    log: TaskLog,
    has_progress: bool,
    /// Names the batch that it runs in, by the `offset` of that batch's first task.
    batch: Option<u64>,
    /// The worker has been asked to drop it.
    is_stopped: bool,
    /// Only the end of the process will stop it.
    is_stuck: bool,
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
        let state = State {
            stdin: Some(stdin),
            outgoing: Vec::new(),
            sent: 0,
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

    /// Runs one task. One that is stopped or times out returns once the worker has dropped it, or
    /// its group is gone. The outcome is `Unstarted` if the worker ended before it read the task.
    pub async fn serve(
        &self,
        request: &Request<'_>,
        stop: Pin<&mut impl Future<Output = ()>>,
    ) -> Reply {
        let Some(call) = self.begin(request) else { return Outcome::Unstarted.into() };
        let stopped = tokio::select! {
            biased;
            reply = call.reply() => return self.complete(reply),
            () = stop => Outcome::Stopped,
            outcome = timed_out(request.timeout) => outcome,
        };
        let Reply { stderr, .. } = Box::pin(call.stop()).await;
        self.complete(Reply { stderr, ..stopped.into() })
    }

    fn begin<'a>(&'a self, request: &Request<'a>) -> Option<CallGuard<'a>> {
        let mut state = self.state.lock();
        // A shared task whose lease has lapsed can come back while it is still running here.
        if state.end.is_some() || state.calls.contains_key(request.id) {
            return None;
        }
        if state.calls.is_empty() {
            self.stderr.clear();
        }
        let offset = state.written + (state.outgoing.len() - state.sent) as u64;
        send::task(request, &mut state.outgoing);
        let (waker, reply, batch, has_progress, is_stopped, is_stuck) = Default::default();
        let log = TaskLog::new(request.attempt);
        let call = Call { offset, waker, reply, log, has_progress, batch, is_stopped, is_stuck };
        state.calls.insert(request.id.into(), call);
        Some(CallGuard { worker: self, id: request.id })
    }

    /// Adds the last words of a process with many tasks to each that failed with it.
    fn complete(&self, mut reply: Reply) -> Reply {
        if reply.outcome != Outcome::Succeeded && self.spec.per_process > 1 && self.is_ending() {
            let tail = self.stderr.tail();
            reply.stderr.bytes.extend(tail.bytes);
            reply.stderr.cut |= tail.cut;
        }
        reply.stderr.keep_last(MAX_STDERR);
        // Quick tasks that leak would otherwise get far past the limit between two samples.
        if let Some(limit) = self.spec.tuning.load().max_memory
            && memory::leader_exceeds(self.log.pid, limit)
        {
            self.outgrow(limit);
        }
        reply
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

    fn make_unfit(&self) -> bool {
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

    fn begin_end(&self, state: &mut State, end: End) {
        if state.end.is_none() {
            state.end = Some(end);
            state.supervisor.wake_by_ref();
            self.make_unfit();
        }
    }

    fn end_if_only_stuck(&self, state: &mut State) {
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
        let read = |state: &mut State| self.stderr.read(|text| self.print(&mut state.calls, text));
        while self.stderr.readable().await && read(&mut self.state.lock()) {
            tokio::task::coop::consume_budget().await;
        }
        std::future::pending().await
    }

    /// Adds to the log of the task that the worker holds, if it only ever holds one.
    fn print(&self, calls: &mut BTreeMap<Arc<str>, Call>, text: &[u8]) {
        if let Some((id, call)) = calls.iter_mut().next().filter(|_| self.spec.per_process == 1) {
            call.log.write(&self.spec.context.live.logs, id, text);
        }
    }

    /// Does the I/O that no task is there to do, until `done` gives a value.
    async fn attend<T>(&self, done: impl Fn(&State) -> Option<T>) -> T {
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
    fn exchange(&self, state: &mut State, waker: &Waker) {
        let cx = &mut Context::from_waker(waker);
        let mut is_broken = false;
        while let Some(stdin) = state.stdin.as_mut().filter(|_| !state.outgoing.is_empty()) {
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

    fn hear(&self, state: &mut State, running: &Waker) {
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

    fn act_on(&self, said: Said, state: &mut State, running: &Waker) {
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

/// A task's hold on its call. Dropping it before the reply has come ends the worker.
struct CallGuard<'a> {
    worker: &'a Worker,
    id: &'a str,
}

impl CallGuard<'_> {
    async fn reply(&self) -> Reply {
        poll_fn(|cx| {
            let mut state = self.worker.state.lock();
            self.worker.exchange(&mut state, cx.waker());
            let call = state.calls.get_mut(self.id).expect("a call lasts until its reply is taken");
            let Some(reply) = call.reply.take() else {
                call.waker = Some(cx.waker().clone());
                return Poll::Pending;
            };
            if self.worker.spec.per_process == 1 {
                // What it wrote just before its reply would otherwise go to its next task.
                self.worker.stderr.catch_up(|text| self.worker.print(&mut state.calls, text));
            }
            let call = state.calls.remove(self.id).expect("it has just been seen");
            if call.has_progress {
                self.worker.spec.context.live.progress.clear(self.id);
            }
            Poll::Ready(Reply { stderr: call.log.finish(), ..reply })
        })
        .await
    }

    /// Returns once the worker has dropped the task, or is gone.
    async fn stop(&self) -> Reply {
        let Worker { spec, state, .. } = self.worker;
        if spec.per_process > 1 {
            let dropped = spec.context.hurried.run_until_cancelled(self.ask_to_drop());
            if let Some(Some(reply)) = dropped.await {
                return reply;
            }
            self.worker.retire("did not drop a task within kill_grace");
        }
        self.give_up(&mut state.lock());
        self.reply().await
    }

    /// The reply, unless it takes more than `kill_grace` from when the worker could give it.
    async fn ask_to_drop(&self) -> Option<Reply> {
        {
            let mut state = self.worker.state.lock();
            send::cancel(self.id, &mut state.outgoing);
            state.calls.get_mut(self.id)?.is_stopped = true;
        }
        loop {
            let was_bound = self.is_bound();
            let grace = self.worker.spec.tuning.load().kill_grace;
            let reply = within(if was_bound { BATCH_LOOK } else { grace }, self.reply()).await;
            // Word of its batch may have come only during the wait.
            if reply.is_some() || !was_bound && !self.is_bound() {
                return reply;
            }
        }
    }

    /// Whether it runs in a batch with a task that is still wanted.
    fn is_bound(&self) -> bool {
        let calls = &self.worker.state.lock().calls;
        let batch = calls.get(self.id).and_then(|call| call.batch);
        let is_wanted = |call: &Call| !call.is_stopped && !call.is_stuck && call.reply.is_none();
        batch.is_some() && calls.values().any(|call| call.batch == batch && is_wanted(call))
    }

    fn give_up(&self, state: &mut State) {
        if let Some(call) = state.calls.get_mut(self.id) {
            call.is_stuck = true;
            if std::mem::take(&mut call.has_progress) {
                self.worker.spec.context.live.progress.clear(self.id);
            }
            self.worker.make_unfit();
        }
        self.worker.end_if_only_stuck(state);
    }
}

impl Drop for CallGuard<'_> {
    fn drop(&mut self) {
        let mut state = self.worker.state.lock();
        if !state.calls.is_empty() {
            self.give_up(&mut state);
        }
        let supervisor = state.supervisor.clone();
        self.worker.exchange(&mut state, &supervisor);
    }
}
