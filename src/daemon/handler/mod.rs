//! Runs one attempt of a task: as a command, in a long-lived process, or as an HTTP call.

mod breaker;
mod callback;
mod capture;
mod command;
mod context;
mod group;
pub mod http;
mod leftovers;
mod process;
mod reaper;
mod url;

use std::io;
use std::pin::pin;
use std::time::Duration;

use crate::config::{HandlerKind, HandlerSettings};
use bytes::Bytes;
use rustix::io::Errno;

pub use breaker::Breaker;
pub use callback::Callback;
pub use capture::Captured;
pub use context::Context;

/// One attempt of a task.
pub struct Request<'a> {
    pub id: &'a str,
    /// Counts from 1.
    pub attempt: u32,
    pub payload: Bytes,
    pub content_type: Option<&'a str>,
    pub traceparent: Option<&'a str>,
    /// The pool's `timeout`. The caller enforces it; a handler only avoids wasting it.
    pub timeout: Option<Duration>,
}

/// What came of an attempt.
#[derive(Debug)]
pub struct Reply {
    pub outcome: Outcome,
    /// The first `max_output` bytes.
    pub output: Captured,
    /// The last 64 KiB.
    pub stderr: Captured,
}

/// How an attempt ended. The [`Breaker`] decides what that means for the task and the pool.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Outcome {
    Succeeded,
    /// Another attempt would fail in the same way.
    Fatal(String),
    /// Another attempt may succeed.
    Retry(String),
    /// The downstream failed on this task, which may be the fault of either.
    Unavailable(String),
    /// The task was never handed over, so it is not to blame.
    Unreachable(String),
    /// The command cannot be started, whatever the task.
    Unstartable(String),
    /// The downstream asked for a pause.
    Hold(Duration, String),
    /// This machine cannot start a task for now.
    Starved(Duration, String),
    /// No worker process came free in time, and the task has not begun.
    Unstarted,
    /// The `stop` future fired, and whatever the attempt started has ended.
    Stopped,
    /// The task has not begun, and belongs to the handler that replaced this one.
    Retired,
}

impl Outcome {
    /// What went wrong, for the task's record.
    pub fn error(&self) -> Option<&str> {
        match self {
            Self::Fatal(error)
            | Self::Retry(error)
            | Self::Unavailable(error)
            | Self::Unreachable(error)
            | Self::Unstartable(error)
            | Self::Hold(_, error)
            | Self::Starved(_, error) => Some(error),
            Self::Succeeded | Self::Unstarted | Self::Stopped | Self::Retired => None,
        }
    }

    /// The outcome for an error that means the machine, not the task, has run out of something.
    fn starved_by(error: &io::Error) -> Option<Self> {
        let lack = match Errno::from_io_error(error)? {
            Errno::MFILE | Errno::NFILE => "file descriptors",
            Errno::AGAIN => "processes",
            Errno::NOMEM | Errno::NOBUFS | Errno::NOSPC => "memory",
            _ => return None,
        };
        Some(Self::Starved(Duration::from_millis(100), format!("out of {lack}: {error}")))
    }
}

impl From<Outcome> for Reply {
    fn from(outcome: Outcome) -> Self {
        Self { outcome, output: Captured::default(), stderr: Captured::default() }
    }
}

/// What runs the tasks of one generation of a pool. Dropping it retires it.
pub struct Handler(Kind);

enum Kind {
    Command(command::Command),
    Process(process::Processes),
    Url(Box<url::Url>),
}

impl Handler {
    /// Prepares a handler. Worker processes have all reported ready when this returns.
    pub async fn start(
        pool: &str,
        settings: &HandlerSettings,
        workers: usize,
        context: &Context,
    ) -> anyhow::Result<Self> {
        let max_output = settings.max_output;
        Ok(Self(match &settings.kind {
            HandlerKind::Command(program) => {
                Kind::Command(command::Command::new(pool, program, max_output, context))
            }
            HandlerKind::Process(process) => Kind::Process(
                process::Processes::start(pool, process, max_output, workers, context).await?,
            ),
            HandlerKind::Url(url) => Kind::Url(Box::new(url::Url::new(pool, url, max_output)?)),
        }))
    }

    /// Runs one attempt. Once `stop` fires, it ends what it started and only then returns.
    /// Dropping the future kills the attempt's processes at once.
    pub async fn run(&self, request: Request<'_>, stop: impl Future<Output = ()>) -> Reply {
        let stop = pin!(stop);
        match &self.0 {
            // Boxed, so that its larger state is not copied for every task of the faster handlers.
            Kind::Command(command) => Box::pin(command.run(request, stop)).await,
            Kind::Process(processes) => processes.run(request, stop).await,
            Kind::Url(url) => url.run(request, stop).await,
        }
    }

    /// Says why a payload could never be run, so that its submit can be refused.
    pub fn check_payload(&self, payload: &[u8]) -> Result<(), String> {
        match &self.0 {
            Kind::Command(command) => command.check_payload(payload),
            Kind::Process(_) | Kind::Url(_) => Ok(()),
        }
    }

    /// Whether a change of `workers` needs a new handler.
    pub fn is_sized(&self) -> bool {
        matches!(self.0, Kind::Process(_))
    }

    /// Tells idle worker processes to exit now, and busy ones after their task.
    pub fn retire(&self) {
        if let Kind::Process(processes) = &self.0 {
            processes.retire();
        }
    }
}

/// Locks state that no panic can leave half changed.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
