//! The `command` handler: one process group for each attempt.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::pin::Pin;
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::Duration;

use rustix::fs::{MemfdFlags, memfd_create};

use super::capture::{MAX_STDERR, Tap};
use super::child::{Context, LINGER, Launch, Launcher, Slot, Started, arguments, describe, memory};
use super::outcome::{Outcome, Reply, Request};
use super::timer::timed_out;
use crate::config::Program;
use crate::daemon::live::{Parent, Stream};

/// The exit statuses that point beyond the task: `EX_UNAVAILABLE` and `EX_TEMPFAIL` of sysexits.h,
/// and a shell's for a program that it cannot run or cannot find.
const UNAVAILABLE: [i32; 4] = [69, 75, 126, NOT_FOUND];
const NOT_FOUND: i32 = 127;

pub struct Command {
    pool: Arc<str>,
    launcher: Arc<Launcher>,
    max_output: usize,
}

impl Command {
    pub fn new(pool: &str, program: &Program, max_output: usize, context: &Context) -> Self {
        Self { pool: pool.into(), launcher: Launcher::new(pool, program, context), max_output }
    }

    pub fn check_payload(&self, payload: &[u8]) -> Result<(), String> {
        arguments(&self.launcher.program.argv, payload).map(drop)
    }

    pub async fn run(
        &self,
        request: Request<'_>,
        stop: Pin<&mut impl Future<Output = ()>>,
    ) -> Reply {
        // The task may have been accepted under another command.
        let arguments = match arguments(&self.launcher.program.argv, &request.payload) {
            Ok(arguments) => arguments,
            Err(error) => return Outcome::Fatal(error).into(),
        };
        let log = self.launcher.context.live.logs.writer(request.id, request.attempt);
        let (timeout, slot) = (request.timeout, self.launcher.slots.take());
        let parent = self.launcher.context.live.parents.add(&self.pool);
        parent.set_has_task(true);
        let Started { mut group, stdout, stderr } =
            match self.start(request, arguments, &slot, &parent).await {
                Ok(started) => started,
                Err(error) if error.kind() == io::ErrorKind::ArgumentListTooLong => {
                    return Outcome::Fatal(self.launcher.explain(&error)).into();
                }
                Err(error) => {
                    let broken = || Outcome::Unstartable(self.launcher.explain(&error));
                    return Outcome::starved_by(&error).unwrap_or_else(broken).into();
                }
            };

        let mut stdout = Tap::new(stdout, Stream::Stdout, self.max_output, &log);
        let mut stderr = Tap::new(stderr, Stream::Stderr, MAX_STDERR, &log);
        let (leader, max_memory) = (group.id(), self.launcher.program.max_memory);
        let outgrown = self.launcher.context.memory.exceeded(leader, || max_memory);
        let life = async {
            let ended = tokio::select! {
                biased;
                status = group.exited() => Ok(status),
                () = stop => Err(Outcome::Stopped),
                outcome = timed_out(timeout) => Err(outcome),
                _ = outgrown, if max_memory.is_some() => {
                    Err(Outcome::Retry(format!("the command {}", memory::EXCEEDED)))
                }
            };
            group.end(if ended.is_ok() { LINGER } else { Duration::ZERO }).await;
            ended
        };
        let ended = tokio::select! {
            ended = life => ended,
            never = stdout.pump() => match never {},
            never = stderr.pump() => match never {},
        };
        let ((output, output_end), (stderr, _)) = (stdout.finish(), stderr.finish());
        let outcome = ended.map_or_else(|stop| stop, |status| self.judge(status, &stderr.bytes));
        Reply { output, output_end, stderr, ..outcome.into() }
    }

    fn judge(&self, status: ExitStatus, stderr: &[u8]) -> Outcome {
        if status.code() == Some(NOT_FOUND)
            && let Some(cause) = self.launcher.explain_missing_interpreter(stderr)
        {
            return Outcome::Unstartable(cause);
        }
        match status.code() {
            Some(0) => Outcome::Succeeded,
            Some(code) if self.launcher.program.final_exits.contains(&code) => {
                Outcome::Fatal(describe(status))
            }
            Some(code) if UNAVAILABLE.contains(&code) => Outcome::Unavailable(describe(status)),
            _ => Outcome::Retry(describe(status)),
        }
    }

    async fn start(
        &self,
        request: Request<'_>,
        arguments: Vec<Vec<u8>>,
        slot: &Slot,
        parent: &Parent,
    ) -> io::Result<Started> {
        let Request { id, attempt, payload, .. } = request;
        let env = vec![
            ("HOTPOOL_TASK_ID", id.to_owned()),
            ("HOTPOOL_ATTEMPT", attempt.to_string()),
            ("HOTPOOL_SLOT", slot.number.to_string()),
            (Parent::VARIABLE, parent.name.to_string()),
        ];
        let prepare = move || {
            // A file in memory, unlike a pipe, holds the whole payload before the command starts,
            // so a daemon that dies cannot leave a command working on half of one.
            let stdin = File::from(memfd_create("payload", MemfdFlags::CLOEXEC)?);
            stdin.write_all_at(&payload, 0)?;
            Ok(Launch { stdin: stdin.into(), arguments: Some(arguments), env })
        };
        self.launcher.start(prepare).await
    }
}
