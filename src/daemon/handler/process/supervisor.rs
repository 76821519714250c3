//! The life of one worker process, from its start until its group is gone.

use std::sync::Arc;
use std::time::Duration;

use tokio::net::unix::pipe::Sender;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::output::printable;
use super::spec::Spec;
use super::worker::{End, Worker};
use crate::daemon::flood;
use crate::daemon::handler::child::{Group, LINGER, Launch, describe, memory};
use crate::daemon::handler::timer::awake_for;
use crate::daemon::live::Parent;

/// The bytes of stderr shown with a process that failed to start.
const MAX_SHOWN: usize = 2048;

/// Why a process did not report ready.
pub struct StartError {
    pub cause: String,
    /// The end of its stderr.
    pub stderr: String,
}

impl std::fmt::Display for StartError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.stderr.as_str() {
            "" => f.write_str(&self.cause),
            stderr => write!(f, "{}; its stderr:\n{stderr}", self.cause),
        }
    }
}

pub struct Supervisor {
    pub worker: Arc<Worker>,
    spec: Arc<Spec>,
    group: Group,
}

impl Supervisor {
    /// Starts a process and waits for it to report ready. After an error its group is gone.
    pub async fn start(
        spec: &Arc<Spec>,
        slot: usize,
        name: &str,
        changed: &Arc<Notify>,
        abandoned: &CancellationToken,
    ) -> Result<Self, StartError> {
        let launcher = &spec.launcher;
        let cannot = |error| StartError { cause: launcher.explain(&error), stderr: String::new() };
        let (its_stdin, stdin) = std::io::pipe().map_err(cannot)?;
        let stdin = Sender::from_owned_fd(stdin.into()).map_err(cannot)?;
        let env = vec![
            ("HOTPOOL_SLOT", slot.to_string()),
            ("HOTPOOL_PER_PROCESS", spec.per_process.to_string()),
            (Parent::VARIABLE, name.into()),
        ];
        let launch = Launch { stdin: its_stdin.into(), arguments: None, env };
        let started = launcher.start(|| Ok(launch)).await.map_err(cannot)?;
        let (mut group, pipes) = (started.group, (stdin, started.stdout, started.stderr));
        let pid = group.id();
        let worker = Arc::new(Worker::new(spec.clone(), pid, pipes, changed.clone()));

        let ready_timeout = spec.tuning.load().ready_timeout;
        let failure = tokio::select! {
            biased;
            () = worker.ready() => None,
            status = group.exited() => Some(format!("{} before it reported ready", describe(status))),
            () = awake_for(ready_timeout) => Some(format!(
                "did not print {{\"ready\":true}} within {ready_timeout:?} (does it flush its output?)"
            )),
            () = abandoned.cancelled() => Some("is no longer needed".into()),
            _ = spec.context.memory.exceeded(pid, || spec.tuning.load().max_memory) => {
                Some(format!("{} before it reported ready", memory::EXCEEDED))
            }
            never = worker.pump_stderr() => match never {},
        };
        let Some(failure) = failure else { return Ok(Self { worker, spec: spec.clone(), group }) };
        if abandoned.is_cancelled() {
            // It has no work to lose, and must not delay a stop or its successor.
            group.set_grace(Duration::ZERO);
        }
        worker.gone(group.end(Duration::ZERO).await);
        let mut tail = worker.stderr.tail();
        tail.keep_last(MAX_SHOWN);
        let cause = format!("{} {failure}", launcher.name());
        Err(StartError { cause, stderr: printable(tail.bytes.trim_ascii_end()) })
    }

    /// Returns once the group is gone. Says whether the worker is known to be sound: it answered a
    /// task, or the daemon ended it because of one.
    pub async fn until_gone(self) -> bool {
        let Self { worker, spec, mut group } = self;
        let pid = group.id();
        let life = async {
            let end = tokio::select! {
                biased;
                end = worker.told_to_end() => end,
                _ = group.exited() => End::Unasked,
                () = watch_memory(&worker, &spec, pid) => End::Forced,
            };
            worker.end(None);
            let grace = spec.tuning.load().kill_grace;
            let patience = match end {
                End::Dismissed => grace,
                // A process that has closed a pipe is most likely exiting, with a status worth having.
                End::Unasked => LINGER,
                End::Forced => Duration::ZERO,
            };
            group.set_grace(grace);
            let exit = async {
                let status = group.end(patience).await;
                if end == End::Dismissed && group.was_signalled() {
                    warn_of_slow_exit(&spec, pid, grace);
                }
                status
            };
            tokio::select! {
                status = exit => (status, end),
                never = worker.pump() => match never {},
            }
        };
        let (status, end) = tokio::select! {
            ended = life => ended,
            never = worker.pump_stderr() => match never {},
        };
        let pool = &*spec.pool;
        if end == End::Unasked && flood::admits(pool, "workers that ended") {
            tracing::warn!(pool, pid, "{pool}: a worker {}", describe(status));
        }
        worker.gone(status) || end == End::Forced && worker.has_had_task()
    }
}

fn warn_of_slow_exit(spec: &Spec, pid: i32, grace: Duration) {
    let pool = &*spec.pool;
    if !spec.context.hurried.is_cancelled() && flood::admits(pool, "workers that did not exit") {
        tracing::warn!(
            pool,
            pid,
            "{pool}: a worker had not exited {grace:?} after its input ended, and was sent SIGTERM; \
             if its clean-up needs longer, raise kill_grace"
        );
    }
}

/// Tells a worker when it is past `max_memory`, and returns if it gets a quarter further. The margin
/// keeps a slow leak from costing the task that happens to cross the line.
async fn watch_memory(worker: &Worker, spec: &Spec, pid: i32) {
    let (meter, limit) = (&spec.context.memory, || spec.tuning.load().max_memory);
    loop {
        let passed = meter.exceeded(pid, limit).await;
        worker.outgrow(passed);
        if meter.is_past(pid, passed + passed / 4).await {
            return worker.end(Some(format!("the worker {}", memory::EXCEEDED)));
        }
    }
}
