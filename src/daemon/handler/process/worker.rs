//! One worker process, in two halves: the [`Worker`] that tasks talk to, and the [`Watch`] that its
//! supervisor keeps.

use std::pin::{Pin, pin};
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::AsyncWriteExt;
use tokio::net::unix::pipe::Sender;
use tokio::sync::oneshot;

use super::output::{IDLE_BUFFER, Log, Stderr, Stdout, printable};
use super::protocol::{self, Line, Said};
use crate::daemon::flood;
use crate::daemon::handler::child::{Group, LINGER, Launch, Launcher, describe};
use crate::daemon::handler::outcome::{Outcome, Reply, Request};
use crate::daemon::handler::timer::{awake_for, timed_out};

/// The bytes of stderr shown with a process that failed to start.
const MAX_SHOWN: usize = 2048;

/// What every worker of a pool is started with.
pub struct WorkerSpec {
    pub pool: Arc<str>,
    pub launcher: Arc<Launcher>,
    pub max_output: usize,
    pub ready_timeout: Duration,
}

/// Dropping a worker ends its process group without waiting for it to exit by itself.
pub struct Worker {
    pub pid: i32,
    /// Tasks that it has answered.
    pub served: u64,
    stdin: Sender,
    stdout: Stdout,
    stderr: Arc<Stderr>,
    /// The line being sent.
    line: Vec<u8>,
    dismiss: oneshot::Sender<Dismissal>,
    /// Fires once the whole group is gone.
    gone: oneshot::Receiver<ExitStatus>,
}

struct Dismissal {
    stdout: Stdout,
    /// How long the process gets to exit by itself.
    patience: Duration,
    served: u64,
}

pub struct Watch {
    group: Group,
    stderr: Arc<Stderr>,
    dismissed: oneshot::Receiver<Dismissal>,
    gone: oneshot::Sender<ExitStatus>,
}

/// Why a process did not report ready.
#[derive(Clone)]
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

/// Starts a process and waits for it to report ready.
pub async fn start(spec: &WorkerSpec) -> Result<(Box<Worker>, Watch), StartError> {
    let launcher = &spec.launcher;
    let cannot = |error| StartError { cause: launcher.explain(&error), stderr: String::new() };
    let (its_stdin, stdin) = std::io::pipe().map_err(cannot)?;
    let launch = Launch { stdin: its_stdin.into(), payload: None, env: Vec::new() };
    let started = launcher.start(|| Ok(launch)).await.map_err(cannot)?;
    let stdin = Sender::from_owned_fd(stdin.into()).map_err(cannot)?;
    let mut group = started.group;
    let log = Log { pool: spec.pool.clone(), pid: group.id() };
    let mut stdout = Stdout::new(started.stdout, protocol::max_line(spec.max_output), log.clone());
    let stderr = Arc::new(Stderr::new(started.stderr, log));

    let ready = |line: Line<'_>| line.is_ready().then_some(());
    let failure = tokio::select! {
        Some(()) = stdout.find(ready) => None,
        status = group.exited() => Some(format!("{} before it reported ready", describe(status))),
        () = awake_for(spec.ready_timeout) => Some(format!(
            "did not print {{\"ready\":true}} within {:?} (does it flush its output?)",
            spec.ready_timeout
        )),
        never = stderr.pump() => match never {},
    };
    if let Some(failure) = failure {
        group.end(Duration::ZERO).await;
        stdout.find_last(ready);
        stderr.finish();
        let mut tail = stderr.tail();
        tail.keep_last(MAX_SHOWN);
        let cause = format!("{} {failure}", launcher.name());
        return Err(StartError { cause, stderr: printable(tail.bytes.trim_ascii_end()) });
    }

    let ((dismiss, dismissed), (tell, gone)) = (oneshot::channel(), oneshot::channel());
    let (pid, line) = (group.id(), Vec::new());
    let watch = Watch { group, stderr: stderr.clone(), dismissed, gone: tell };
    Ok((Box::new(Worker { pid, served: 0, stdin, stdout, stderr, line, dismiss, gone }), watch))
}

impl Worker {
    /// Hands over one task, and gives the worker back if it is fit for another. Otherwise its
    /// group is gone when this returns. The outcome is `Unstarted` if it died before it read.
    pub async fn serve(
        mut self: Box<Self>,
        request: &Request<'_>,
        max_output: usize,
        mut stop: Pin<&mut impl Future<Output = ()>>,
    ) -> (Reply, Option<Box<Self>>) {
        self.stderr.clear();
        protocol::encode(request, &mut self.line);
        let pick = |line: Line<'_>| match line.read(request.id, max_output) {
            Said::Reply(reply) => Some(Ok(reply)),
            Said::Garbled(error) => Some(Err(Outcome::Fatal(error))),
            Said::Nothing => None,
        };

        // Output is read while the task is written, or a chatty worker and a large payload
        // would wait for each other.
        let (mut unsent, mut status) = (&self.line[..], None);
        let mut timeout = pin!(timed_out(request.timeout));
        let answer = loop {
            tokio::select! {
                biased;
                () = &mut stop => break Some(Err(Outcome::Stopped)),
                sent = self.stdin.write_buf(&mut unsent), if !unsent.is_empty() => match sent {
                    Ok(_) => {}
                    Err(_) => break None,
                },
                answer = self.stdout.find(pick) => break answer,
                ended = &mut self.gone => {
                    status = Some(ended.unwrap_or_default());
                    break None;
                }
                outcome = &mut timeout => break Some(Err(outcome)),
            }
        };
        let unsent = unsent.len();
        match answer {
            Some(Ok(mut reply)) if unsent == 0 => {
                self.served += 1;
                self.line.clear();
                self.line.shrink_to(IDLE_BUFFER);
                if reply.outcome != Outcome::Succeeded {
                    reply.stderr = self.stderr.tail();
                }
                (reply, Some(self))
            }
            answer => {
                let answer = answer.or_else(|| self.stdout.find_last(pick));
                (Box::pin(self.give_up(answer, unsent, status)).await, None)
            }
        }
    }

    async fn give_up(
        self: Box<Self>,
        answer: Option<Result<Reply, Outcome>>,
        unsent: usize,
        status: Option<ExitStatus>,
    ) -> Reply {
        let Self { stdin, stdout, stderr, line, dismiss, gone, served, .. } = *self;
        // A process that has closed a pipe is most likely exiting, with a status worth having.
        let patience = if answer.is_none() { LINGER } else { Duration::ZERO };
        let _ = dismiss.send(Dismissal { stdout, patience, served });
        let status = match status {
            Some(status) => status,
            None => gone.await.unwrap_or_default(),
        };
        let unread = unsent + rustix::io::ioctl_fionread(&stdin).unwrap_or(0) as usize;
        let reply = match answer {
            Some(answer) => answer.unwrap_or_else(Reply::from),
            None if unread >= line.len() => return Outcome::Unstarted.into(),
            // An uncaught error from a downstream ends a worker just as a bad task does.
            None => Outcome::Unavailable(format!("the worker {} with no reply", describe(status)))
                .into(),
        };
        Reply { stderr: stderr.tail(), ..reply }
    }

    /// Closes its input, which tells it to exit. After `patience` it is made to.
    pub fn dismiss(self: Box<Self>, patience: Duration) {
        let _ = self.dismiss.send(Dismissal { stdout: self.stdout, patience, served: self.served });
    }
}

impl Watch {
    /// Returns once the process has exited or been dismissed, and its group is gone. Says whether
    /// it ever answered a task. `withdraw` dismisses a dead worker, unless a task holds it.
    pub async fn until_gone(self, pool: &str, withdraw: impl Fn(i32)) -> bool {
        let Self { mut group, stderr, mut dismissed, gone } = self;
        let life = async {
            tokio::select! {
                biased;
                dismissal = &mut dismissed => {
                    let Ok(Dismissal { mut stdout, patience, served }) = dismissal else {
                        group.end(Duration::ZERO).await;
                        return false;
                    };
                    let status = tokio::select! {
                        status = group.end(patience) => status,
                        never = stdout.pump() => match never {},
                    };
                    stdout.find_last(|_| None::<()>);
                    let _ = gone.send(status);
                    served > 0
                }
                status = group.exited() => {
                    let pid = group.id();
                    if flood::admits(pool, "workers that ended") {
                        tracing::warn!(pool, pid, "{pool}: a worker {}", describe(status));
                    }
                    withdraw(pid);
                    let _ = gone.send(group.end(LINGER).await);
                    // Only a task that holds the worker can still be about to dismiss it.
                    withdraw(pid);
                    let dismissal = tokio::time::timeout(LINGER, dismissed).await;
                    let Ok(Ok(Dismissal { mut stdout, served, .. })) = dismissal else { return true };
                    stdout.find_last(|_| None::<()>);
                    served > 0
                }
            }
        };
        let served = tokio::select! {
            served = life => served,
            never = stderr.pump() => match never {},
        };
        stderr.finish();
        served
    }
}
