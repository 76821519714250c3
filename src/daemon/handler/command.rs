//! The `command` handler: one process group for each attempt.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use crate::config::Program;
use rustix::fs::{MemfdFlags, memfd_create};

use super::capture::{MAX_STDERR, Tap};
use super::group::{LINGER, Launcher, Started, describe};
use super::{Context, Outcome, Reply, Request};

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
        let Started { mut group, stdout, stderr, .. } = match self.start(request).await {
            Ok(started) => started,
            Err(error) if error.kind() == io::ErrorKind::ArgumentListTooLong => {
                return Outcome::Fatal(self.launcher.explain(&error)).into();
            }
            Err(error) => {
                let broken = || Outcome::Unstartable(self.launcher.explain(&error));
                return Outcome::starved_by(&error).unwrap_or_else(broken).into();
            }
        };

        let mut stdout = Tap::new(stdout, |kept| kept.keep_first(self.max_output));
        let mut stderr = Tap::new(stderr, |kept| kept.keep_last(MAX_STDERR));
        let life = async {
            let (outcome, patience) = tokio::select! {
                biased;
                status = group.exited() => match status.success() {
                    true => (Outcome::Succeeded, LINGER),
                    false => (Outcome::Retry(describe(status)), LINGER),
                },
                () = stop => (Outcome::Stopped, Duration::ZERO),
            };
            group.end(patience).await;
            outcome
        };
        let outcome = tokio::select! {
            outcome = life => outcome,
            never = stdout.pump() => match never {},
            never = stderr.pump() => match never {},
        };
        Reply { outcome, output: stdout.finish(), stderr: stderr.finish() }
    }

    async fn start(&self, request: Request<'_>) -> io::Result<Started> {
        let (id, attempt, payload) = (request.id.to_owned(), request.attempt, request.payload);
        let prepare = move |program: &Program, command: &mut std::process::Command| {
            // A file in memory, unlike a pipe, holds the whole payload before the command starts,
            // so a daemon that dies cannot leave a command working on half of one.
            let stdin = File::from(memfd_create("payload", MemfdFlags::CLOEXEC)?);
            stdin.write_all_at(&payload, 0)?;
            command.stdin(stdin).env("HOTPOOL_TASK_ID", id);
            command.env("HOTPOOL_ATTEMPT", attempt.to_string());
            command.args(program.argv[1..].iter().map(|arg| match arg.as_str() {
                Program::PAYLOAD => OsStr::from_bytes(&payload),
                arg => arg.as_ref(),
            }));
            Ok(())
        };
        self.launcher.start(prepare).await
    }
}
