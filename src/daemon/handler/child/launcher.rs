//! Starts one pool's program, and explains why it would not start.

use std::ffi::{CString, OsString};
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::sync::Arc;

use rustix::io::Errno;
use tokio::net::unix::pipe::Receiver;

use super::context::Context;
use super::group::Group;
use super::leftovers;
use super::slots::Slots;
use super::spawn::Spawn;
use crate::config::Program;
use crate::daemon::handler::capture;

pub struct Launcher {
    pub program: Program,
    pub slots: Arc<Slots>,
    pub context: Context,
    /// What is added to the inherited environment.
    env: Vec<(OsString, OsString)>,
}

/// What differs from one start of a program to the next.
pub struct Launch {
    pub stdin: OwnedFd,
    /// In place of the program's `argv`.
    pub arguments: Option<Vec<Vec<u8>>>,
    pub env: Vec<(&'static str, String)>,
}

/// A program that has just started.
pub struct Started {
    pub group: Group,
    pub stdout: Receiver,
    pub stderr: Receiver,
}

impl Launcher {
    pub fn new(pool: &str, program: &Program, context: &Context) -> Arc<Self> {
        let env = [("PWD", program.dir.as_os_str())]
            .into_iter()
            .chain(program.env.iter().map(|(name, value)| (&**name, value.expose().as_ref())))
            .chain([("HOTPOOL_POOL", pool.as_ref())])
            .chain([("HOTPOOL_DAEMON_SOCKET", context.socket.as_os_str())])
            .chain([(leftovers::MARK, context.record.mark().as_ref())]);
        let env = env.map(|(name, value)| (name.into(), value.to_owned())).collect();
        let slots = context.slots.of(pool);
        Arc::new(Self { program: program.clone(), slots, context: context.clone(), env })
    }

    /// The program's name as the file gives it, for messages.
    pub fn name(&self) -> &str {
        &self.program.argv[0]
    }

    /// Starts the program as `prepare` says.
    ///
    /// A spawn waits for exec, which can wait for a disk, so it is kept off the runtime's threads.
    pub async fn start(
        self: &Arc<Self>,
        prepare: impl FnOnce() -> io::Result<Launch> + Send + 'static,
    ) -> io::Result<Started> {
        let this = self.clone();
        let spawning = self.context.spawner.spawn_blocking(move || this.spawn(prepare()?));
        let (group, stdout, stderr) = spawning.await??;
        Ok(Started {
            group,
            stdout: capture::receiver(stdout)?,
            stderr: capture::receiver(stderr)?,
        })
    }

    fn spawn(&self, launch: Launch) -> io::Result<(Group, OwnedFd, OwnedFd)> {
        let Self { program, context, .. } = self;
        let written = || program.argv.iter().map(|argument| argument.clone().into()).collect();
        let argv = launch.arguments.unwrap_or_else(written).into_iter().map(CString::new);
        let mut env = context.inherited.env();
        env.extend(self.env.iter().cloned());
        env.extend(launch.env.into_iter().map(|(name, value)| (name.into(), value.into())));
        let env = env.into_iter().map(|(mut variable, value)| {
            variable.extend(["=".as_ref(), value.as_os_str()]);
            CString::new(variable.into_vec())
        });
        let ((stdout, its_stdout), (stderr, its_stderr)) = (io::pipe()?, io::pipe()?);
        let spawn = Spawn {
            path: &CString::new(program.path.as_os_str().as_bytes())?,
            argv: &argv.collect::<Result<Vec<_>, _>>()?,
            env: &env.collect::<Result<Vec<_>, _>>()?,
            dir: &CString::new(program.dir.as_os_str().as_bytes())?,
            stdio: [launch.stdin.as_fd(), its_stdout.as_fd(), its_stderr.as_fd()],
            open_files: context.inherited.open_files,
        };
        Ok((Group::start(&spawn, program.kill_grace, context)?, stdout.into(), stderr.into()))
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

    /// Explains an exit with status 127, if `stderr` shows that the `env` of the script's `#!` line
    /// found no interpreter, so that none of the script has run.
    pub fn explain_missing_interpreter(&self, stderr: &[u8]) -> Option<String> {
        let mut head = Vec::new();
        File::open(&self.program.path).ok()?.take(256).read_to_end(&mut head).ok()?;
        let (head, stderr) = (String::from_utf8_lossy(&head), String::from_utf8_lossy(stderr));
        let mut words = head.lines().next()?.strip_prefix("#!")?.split_whitespace();
        words.next().filter(|env| env.ends_with("/env"))?;
        let interpreter = words.find(|word| !word.starts_with('-') && !word.contains('='))?;
        let (speaker, complaint) = stderr.split_once(": ")?;
        let missing = complaint.split(':').next()?.trim_matches(['\'', '"', '‘', '’']);
        // BusyBox's `env` puts words of its own before the name.
        let missing = missing.rsplit(['\'', ' ']).next()?;
        (speaker.rsplit('/').next() == Some("env") && missing == interpreter).then(|| {
            format!(
                "cannot start {}: its #! line needs {interpreter}, which is not on PATH",
                self.name()
            )
        })
    }
}
