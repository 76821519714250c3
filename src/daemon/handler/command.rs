//! The `command` handler: one process group for each attempt.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::pin::Pin;
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::Duration;

use rustix::fs::{MemfdFlags, memfd_create};

use super::capture::{Keep, MAX_STDERR, Tap};
use super::child::{Context, LINGER, Launch, Launcher, Started, describe};
use super::outcome::{Outcome, Reply, Request};
use super::timer::timed_out;
use crate::config::Program;

/// The exit statuses that point beyond the task: `EX_UNAVAILABLE` and `EX_TEMPFAIL` of sysexits.h,
/// and a shell's for a program that it cannot run or cannot find.
const UNAVAILABLE: [i32; 4] = [69, 75, 126, NOT_FOUND];
const NOT_FOUND: i32 = 127;

/// The longest single argument that Linux accepts.
const MAX_ARGUMENT: usize = 128 * 1024 - 1;

pub struct Command {
    launcher: Arc<Launcher>,
    max_output: usize,
}

impl Command {
    pub fn new(pool: &str, program: &Program, max_output: usize, context: &Context) -> Self {
        Self { launcher: Launcher::new(pool, program, context), max_output }
    }

    pub fn check_payload(&self, payload: &[u8]) -> Result<(), String> {
        let argv = &self.launcher.program.argv;
        let Some(place) = argv.iter().position(|arg| arg == Program::PAYLOAD) else {
            return Ok(());
        };
        if payload.len() > MAX_ARGUMENT {
            Err(format!("the payload is passed as an argument, so at most {MAX_ARGUMENT} bytes"))
        } else if payload.contains(&0) {
            Err("the payload is passed as an argument, so it cannot hold a NUL byte".into())
        } else if payload.starts_with(b"-") && !argv[..place].iter().any(|arg| arg == "--") {
            Err("the payload starts with `-`, so the command would read it as an option; \
                 put \"--\" before \"{payload}\" in the command to allow this"
                .into())
        } else {
            Ok(())
        }
    }

    pub async fn run(
        &self,
        request: Request<'_>,
        stop: Pin<&mut impl Future<Output = ()>>,
    ) -> Reply {
        // The task may have been accepted under another command.
        if let Err(error) = self.check_payload(&request.payload) {
            return Outcome::Fatal(error).into();
        }
        let timeout = request.timeout;
        let Started { mut group, stdout, stderr } = match self.start(request).await {
            Ok(started) => started,
            Err(error) if error.kind() == io::ErrorKind::ArgumentListTooLong => {
                return Outcome::Fatal(self.launcher.explain(&error)).into();
            }
            Err(error) => {
                let broken = || Outcome::Unstartable(self.launcher.explain(&error));
                return Outcome::starved_by(&error).unwrap_or_else(broken).into();
            }
        };

        let mut stdout = Tap::new(stdout, Keep::First(self.max_output));
        let mut stderr = Tap::new(stderr, Keep::Last(MAX_STDERR));
        let life = async {
            let ended = tokio::select! {
                biased;
                status = group.exited() => Ok(status),
                () = stop => Err(Outcome::Stopped),
                outcome = timed_out(timeout) => Err(outcome),
            };
            group.end(if ended.is_ok() { LINGER } else { Duration::ZERO }).await;
            ended
        };
        let ended = tokio::select! {
            ended = life => ended,
            never = stdout.pump() => match never {},
            never = stderr.pump() => match never {},
        };
        let (output, stderr) = (stdout.finish(), stderr.finish());
        let outcome = ended.map_or_else(|stop| stop, |status| self.judge(status, &stderr.bytes));
        Reply { output, stderr, ..outcome.into() }
    }

    fn judge(&self, status: ExitStatus, stderr: &[u8]) -> Outcome {
        if status.code() == Some(NOT_FOUND)
            && let Some(cause) = self.launcher.explain_missing_interpreter(stderr)
        {
            return Outcome::Unstartable(cause);
        }
        match status.code() {
            Some(0) => Outcome::Succeeded,
            Some(code) if UNAVAILABLE.contains(&code) => Outcome::Unavailable(describe(status)),
            _ => Outcome::Retry(describe(status)),
        }
    }

    async fn start(&self, request: Request<'_>) -> io::Result<Started> {
        let Request { id, attempt, payload, .. } = request;
        let env =
            vec![("HOTPOOL_TASK_ID", id.to_owned()), ("HOTPOOL_ATTEMPT", attempt.to_string())];
        let prepare = move || {
            // A file in memory, unlike a pipe, holds the whole payload before the command starts,
            // so a daemon that dies cannot leave a command working on half of one.
            let stdin = File::from(memfd_create("payload", MemfdFlags::CLOEXEC)?);
            stdin.write_all_at(&payload, 0)?;
            Ok(Launch { stdin: stdin.into(), payload: Some(payload), env })
        };
        self.launcher.start(prepare).await
    }
}
