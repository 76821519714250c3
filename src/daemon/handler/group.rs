//! A program started in a process group of its own, and the end of that whole group.

use std::ffi::OsString;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, ChildStdin, Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::time::Duration;
use std::{env, io};

use crate::config::Program;
use rustix::io::Errno;
use rustix::process::{Pid, Signal, WaitStatus, kill_process, kill_process_group};
use tokio::net::unix::pipe::Receiver;
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::leftovers::{self, Entry};
use super::{Context, capture};

/// How long the rest of a group gets to finish by itself once its leader has exited. A `tee` in
/// a process substitution, or a child on its way to `setsid`, needs that moment.
pub const LINGER: Duration = Duration::from_millis(250);

/// What systemd tells the daemon about the daemon. A task that saw these would act as the service.
const SYSTEMD_VARIABLES: &[&str] = &[
    "CACHE_DIRECTORY",
    "CONFIGURATION_DIRECTORY",
    "CREDENTIALS_DIRECTORY",
    "FDSTORE",
    "INVOCATION_ID",
    "JOURNAL_STREAM",
    "LISTEN_FDNAMES",
    "LISTEN_FDS",
    "LISTEN_PID",
    "LISTEN_PIDFDID",
    "LOGS_DIRECTORY",
    "MANAGERPID",
    "MANAGERPIDFDID",
    "MEMORY_PRESSURE_WATCH",
    "MEMORY_PRESSURE_WRITE",
    "NOTIFY_SOCKET",
    "RUNTIME_DIRECTORY",
    "STATE_DIRECTORY",
    "SYSTEMD_EXEC_PID",
    "WATCHDOG_PID",
    "WATCHDOG_USEC",
];

/// Starts one pool's program.
pub struct Launcher {
    pub program: Program,
    pub context: Context,
    /// Changes to the daemon's environment. `None` removes a variable.
    env: Vec<(OsString, Option<OsString>)>,
}

/// A program that has just started.
pub struct Started {
    pub group: Group,
    pub stdin: Option<ChildStdin>,
    pub stdout: Receiver,
    pub stderr: Receiver,
}

impl Launcher {
    pub fn new(pool: &str, program: &Program, context: &Context) -> Arc<Self> {
        let hidden = SYSTEMD_VARIABLES.iter().filter(|name| env::var_os(name).is_some());
        let added = [("PWD", program.dir.as_os_str())]
            .into_iter()
            .chain(program.env.iter().map(|(name, value)| (&**name, value.expose().as_ref())))
            .chain([("HOTPOOL_POOL", pool.as_ref())])
            .chain([(leftovers::MARK, context.record.mark().as_ref())]);
        let env = hidden
            .map(|name| (name.into(), None))
            .chain(added.map(|(name, value)| (name.into(), Some(value.to_owned()))))
            .collect();
        Arc::new(Self { program: program.clone(), context: context.clone(), env })
    }

    /// The program's name as the file gives it, for messages.
    pub fn name(&self) -> &str {
        &self.program.argv[0]
    }

    /// Starts the program, with the arguments and stdin that `prepare` gives it.
    ///
    /// A spawn waits for exec, which can wait for a disk, so it is kept off the runtime's threads.
    pub async fn start(
        self: &Arc<Self>,
        prepare: impl FnOnce(&Program, &mut Command) -> io::Result<()> + Send + 'static,
    ) -> io::Result<Started> {
        let this = self.clone();
        let spawning = self.context.spawner.spawn_blocking(move || {
            let mut command = this.command();
            prepare(&this.program, &mut command)?;
            this.spawn(command)
        });
        let (group, child) = spawning.await??;
        Ok(Started {
            group,
            stdin: child.stdin,
            stdout: capture::receiver(child.stdout.expect("stdout is piped").into())?,
            stderr: capture::receiver(child.stderr.expect("stderr is piped").into())?,
        })
    }

    /// Nothing here may need `pre_exec` or a search of PATH: either turns `posix_spawn` into `fork`.
    fn command(&self) -> Command {
        let mut command = Command::new(&self.program.path);
        command.arg0(self.name()).current_dir(&self.program.dir).process_group(0);
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        for (name, value) in &self.env {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        command
    }

    fn spawn(&self, mut command: Command) -> io::Result<(Group, Child)> {
        let before = leftovers::now();
        let (child, exit) = self.context.reaper.spawn(&mut command)?;
        let (leader, grace) = (Pid::from_child(&child), self.program.kill_grace);
        let group = Group {
            leader,
            grace,
            exit,
            status: None,
            gone: false,
            context: self.context.clone(),
            _entry: self.context.record.add(leader, before, grace),
        };
        Ok((group, child))
    }

    /// Explains an error from [`start`](Self::start).
    pub fn explain(&self, error: &io::Error) -> String {
        let hint = match Errno::from_io_error(error) {
            Some(Errno::NOEXEC) => "; a script needs a #! line",
            Some(Errno::NOENT) if !self.program.dir.is_dir() => "; its `dir` is missing",
            Some(Errno::NOENT) if self.program.path.exists() => {
                "; its #! line names a missing interpreter, or ends in a carriage return"
            }
            _ => "",
        };
        format!("cannot start {}: {error}{hint}", self.name())
    }
}

/// A running process group. Dropping it before [`end`](Self::end) has returned kills it.
pub struct Group {
    leader: Pid,
    grace: Duration,
    exit: oneshot::Receiver<WaitStatus>,
    status: Option<ExitStatus>,
    /// Once set, the id may belong to someone else and is never signalled.
    gone: bool,
    context: Context,
    _entry: Entry,
}

impl Group {
    pub fn id(&self) -> i32 {
        self.leader.as_raw_pid()
    }

    /// Waits for the leader alone. Safe to cancel, and to call again.
    pub async fn exited(&mut self) -> ExitStatus {
        if let Some(status) = self.status {
            return status;
        }
        let status = (&mut self.exit).await.expect("the group's context keeps the reaper");
        *self.status.insert(ExitStatus::from_raw(status.as_raw()))
    }

    /// Gives the leader `patience` to exit by itself and the rest up to [`LINGER`] more, then sends
    /// SIGTERM, and after the grace period SIGKILL. Returns the leader's status once no member is
    /// left.
    pub async fn end(&mut self, patience: Duration) -> ExitStatus {
        if !self.is_gone() {
            let hurried = self.context.hurried.clone();
            let ended = within(patience, &hurried, self.exited()).await
                && within(patience.min(LINGER), &hurried, self.emptied()).await;
            if !ended {
                self.signal(Signal::TERM);
                // A stopped process cannot act on SIGTERM.
                self.signal(Signal::CONT);
                if !within(self.grace, &hurried, self.emptied()).await {
                    self.kill_all().await;
                }
            }
        }
        self.exited().await
    }

    async fn kill_all(&mut self) {
        self.kill();
        while timeout(Duration::from_secs(1), self.emptied()).await.is_err() {
            // A zombie whose parent has left the group stays a member, and runs nothing.
            self.gone = !leftovers::group_runs(self.leader);
            self.kill();
        }
    }

    async fn emptied(&mut self) {
        self.exited().await;
        let mut pause = Duration::from_millis(1);
        while !self.is_gone() {
            sleep(pause).await;
            pause = (pause * 2).min(Duration::from_millis(20));
        }
    }

    fn is_gone(&mut self) -> bool {
        if !self.gone && self.status.is_some() {
            self.gone = rustix::process::test_kill_process_group(self.leader) == Err(Errno::SRCH);
        }
        self.gone
    }

    fn signal(&self, signal: Signal) {
        if !self.gone {
            let _ = kill_process_group(self.leader, signal);
        }
    }

    fn kill(&self) {
        self.signal(Signal::KILL);
        // The leader may have moved itself to another group.
        if self.status.is_none() && self.exit.is_empty() {
            let _ = kill_process(self.leader, Signal::KILL);
        }
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.kill();
    }
}

/// Whether `event` comes before the limit, and before the daemon is told to hurry.
async fn within(limit: Duration, hurried: &CancellationToken, event: impl Future) -> bool {
    matches!(hurried.run_until_cancelled(timeout(limit, event)).await, Some(Ok(_)))
}

/// Completes a sentence about a process: "exited with status 3".
pub fn describe(status: ExitStatus) -> String {
    match status.code() {
        Some(code) => format!("exited with status {code}"),
        None => format!("was killed by {}", status.to_string().replace("signal:", "signal")),
    }
}
