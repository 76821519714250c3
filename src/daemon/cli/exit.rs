//! How a command ends.

use std::io::{ErrorKind, Write};
use std::process::ExitCode;

use crate::config::ConfigError;

use super::term;
use crate::daemon::wire::{Code, Problem};

pub const HELP: &str = "\
Exit codes:
    0  success
    1  a task did not succeed or had its output cut, or a line was refused
    2  wrong usage
   65  the request was refused, such as for an unknown pool or task
   69  no daemon could be reached
   70  any other failure
   75  try again later: the pool is full, or the daemon is stopping or cannot store tasks
   77  no permission, or a wrong token
   78  the settings were refused
  124  --timeout passed
  130  interrupted
  141  the output was closed";

#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Exit {
    TaskFailed = 1,
    Usage = 2,
    Refused = 65,
    Unreachable = 69,
    Other = 70,
    TryLater = 75,
    Denied = 77,
    InvalidConfig = 78,
    TimedOut = 124,
    Interrupted = 130,
    OutputClosed = 141,
}

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
struct Failure {
    exit: Exit,
    message: String,
    /// Whether the same request may work in a moment.
    passing: bool,
}

impl Exit {
    /// An error that ends the command with this code.
    pub fn because(self, message: impl Into<String>) -> anyhow::Error {
        Failure { exit: self, message: message.into(), passing: false }.into()
    }

    /// The same, for trouble that a command under way should wait out.
    pub fn for_now(self, message: impl Into<String>) -> anyhow::Error {
        Failure { exit: self, message: message.into(), passing: true }.into()
    }

    /// An error with this code, when all has been said already.
    pub fn quietly(self) -> anyhow::Error {
        self.because("")
    }

    pub fn of(error: &anyhow::Error) -> Self {
        if let Some(failure) = error.downcast_ref::<Failure>() {
            failure.exit
        } else if let Some(problem) = error.downcast_ref::<Problem>() {
            match problem.code {
                Code::InvalidConfig => Self::InvalidConfig,
                Code::Unauthorized | Code::Forbidden => Self::Denied,
                Code::Internal => Self::Other,
                code if code.is_transient() => Self::TryLater,
                _ => Self::Refused,
            }
        } else if error.is::<ConfigError>() {
            Self::InvalidConfig
        } else {
            match error.downcast_ref::<std::io::Error>().map(std::io::Error::kind) {
                Some(ErrorKind::BrokenPipe) => Self::OutputClosed,
                Some(ErrorKind::PermissionDenied) => Self::Denied,
                _ => Self::Other,
            }
        }
    }
}

/// Whether the same request may work in a moment.
pub fn may_pass(error: &anyhow::Error) -> bool {
    let failure = error.downcast_ref::<Failure>().map(|failure| failure.passing);
    failure.unwrap_or_else(|| Exit::of(error) == Exit::TryLater)
}

pub fn report(result: anyhow::Result<()>, json: bool) -> ExitCode {
    let Err(error) = result else { return ExitCode::SUCCESS };
    let (exit, message) = (Exit::of(&error), format!("{error:#}"));
    if exit != Exit::OutputClosed && !message.is_empty() {
        if json {
            // On stderr, so that stdout holds only results, and a stalled stdout delays nothing.
            let code = error.downcast_ref::<Problem>().map(|problem| problem.code);
            let code = code.map_or(serde_json::json!(exit), |code| serde_json::json!(code));
            let error = serde_json::json!({ "error": message, "code": code });
            let _ = writeln!(std::io::stderr(), "{}", term::json_text(&error));
        } else {
            term::warn(&message);
        }
    }
    ExitCode::from(exit as u8)
}
