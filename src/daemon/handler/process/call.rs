//! One task's side of the conversation with a worker: its line, its reply, and stopping it.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::Poll;
use std::time::Duration;

use super::output::TaskLog;
use super::send;
use super::worker::{Call, Worker, WorkerState};
use crate::daemon::handler::capture::MAX_STDERR;
use crate::daemon::handler::child::memory;
use crate::daemon::handler::outcome::{Outcome, Reply, Request};
use crate::daemon::handler::timer::{timed_out, within};

/// How often a stopped task looks whether the rest of its batch is still wanted.
const BATCH_LOOK: Duration = Duration::from_millis(100);

impl Worker {
    /// Runs one task. One that is stopped or times out returns once the worker has dropped it, or
    /// its group is gone. The outcome is `Unstarted` if the worker ended before it read the task.
    pub async fn serve(
        &self,
        request: &Request<'_>,
        stop: Pin<&mut impl Future<Output = ()>>,
    ) -> Reply {
        let Some((call, gathers)) = self.begin(request) else { return Outcome::Unstarted.into() };
        if gathers {
            call.gather().await;
        }
        let stopped = tokio::select! {
            biased;
            reply = call.reply() => return self.complete(reply),
            () = stop => Outcome::Stopped,
            outcome = timed_out(request.timeout) => outcome,
        };
        let Reply { stderr, .. } = Box::pin(call.stop()).await;
        self.complete(Reply { stderr, ..stopped.into() })
    }

    /// Also says whether the task's line waits for those of others, as it does at a busy worker.
    fn begin<'a>(&'a self, request: &Request<'a>) -> Option<(CallGuard<'a>, bool)> {
        let mut state = self.state.lock();
        // A shared task whose lease has lapsed can come back while it is still running here.
        if state.end.is_some() || state.calls.contains_key(request.id) {
            return None;
        }
        if state.calls.is_empty() {
            self.stderr.clear();
        }
        state.is_gathering = !state.calls.is_empty();
        let offset = state.written + (state.outgoing.len() - state.sent) as u64;
        send::task(request, &mut state.outgoing);
        let (waker, reply, batch, has_progress, is_stopped, is_stuck) = Default::default();
        let log = TaskLog::new(request.attempt);
        let call = Call { offset, waker, reply, log, has_progress, batch, is_stopped, is_stuck };
        state.calls.insert(request.id.into(), call);
        Some((CallGuard { worker: self, id: request.id }, state.is_gathering))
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
}

/// A task's hold on its call. Dropping it before the reply has come ends the worker.
struct CallGuard<'a> {
    worker: &'a Worker,
    id: &'a str,
}

impl CallGuard<'_> {
    /// Lets the tasks that are ready to start add their lines, so that one write sends them all.
    async fn gather(&self) {
        tokio::task::yield_now().await;
        self.worker.state.lock().is_gathering = false;
    }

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

    fn give_up(&self, state: &mut WorkerState) {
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
        let is_unanswered = state.calls.contains_key(self.id);
        // This may be the task that the lines wait for.
        state.is_gathering &= !is_unanswered;
        // Only a worker that is unfit has stuck tasks, which may be all that it has left.
        if is_unanswered || !self.worker.is_fit() {
            self.give_up(&mut state);
        }
        let supervisor = state.supervisor.clone();
        self.worker.exchange(&mut state, &supervisor);
    }
}
