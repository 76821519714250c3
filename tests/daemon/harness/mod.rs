//! Runs the real binary in a temporary folder. Every call blocks, and every wait is bounded.
//!
//! ```ignore
//! let mut daemon = Daemon::start("[pools.echo]\nworkers = 1\ncommand = ['cat']");
//! let id = daemon.submit("echo", "hi");
//! assert_eq!(daemon.wait(&id)["state"], "succeeded");
//! assert_eq!(daemon.output(&id), "hi");
//! assert!(daemon.stop().success());
//! ```

mod http;
mod mock;

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Output, Stdio};
use std::time::{Duration, Instant};

pub use http::{Client, Reply};
pub use mock::Mock;
pub use rustix::process::Signal;
use serde_json::Value;

/// The binary under test.
pub const HOTPOOL: &str = env!("CARGO_BIN_EXE_hotpool");

/// The bound on every wait, generous enough for a loaded machine.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// A handler that logs its payload to `started`, runs until a file `gate` or `gate.PAYLOAD`
/// exists, and prints its payload. It gives up once the test's folder is gone.
pub const GATED: &str = r#"command = ["sh", "-c", 'p=$(cat); echo "$p" >> started; until [ -e gate ] || [ -e "gate.$p" ]; do [ -e started ] || exit 1; sleep 0.02; done; printf %s "$p"']"#;

/// Polls until `probe` gives a value.
#[track_caller]
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(value) = probe() {
            return value;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// Polls until `condition` holds.
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    wait_for(what, || condition().then_some(()));
}

/// Sends a signal to a process that the test started.
pub fn signal(child: &Child, signal: Signal) {
    rustix::process::kill_process(rustix::process::Pid::from_child(child), signal).unwrap();
}

/// All that the daemon sends on a bare connection, which it must close.
#[track_caller]
pub fn read_reply(stream: &mut UnixStream) -> String {
    let mut reply = Vec::new();
    if let Err(error) = stream.read_to_end(&mut reply) {
        assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset, "the connection stayed open");
    }
    String::from_utf8_lossy(&reply).into()
}

/// A folder with a `pool.toml`, and the daemon that serves it. It derefs to a [`Client`] of the
/// daemon's socket. Dropping it ends the daemon, and prints its log if the test is failing.
pub struct Daemon {
    client: Client,
    child: Option<Child>,
    dir: tempfile::TempDir,
}

impl std::ops::Deref for Daemon {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

impl Daemon {
    /// Prepares the folder, and starts nothing.
    pub fn new(config: &str) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let client = Client::Unix(dir.path().join(".hotpool/hotpool.sock"));
        let daemon = Self { client, child: None, dir };
        daemon.write("pool.toml", config);
        daemon
    }

    /// Prepares the folder and starts the daemon.
    #[track_caller]
    pub fn start(config: &str) -> Self {
        let mut daemon = Self::new(config);
        daemon.serve();
        daemon
    }

    /// Starts the daemon, for the first time or again, and waits until it answers and no pool is
    /// still starting.
    #[track_caller]
    pub fn serve(&mut self) {
        self.spawn(self.command(&["serve"]));
        self.wait_ready();
    }

    /// Starts `command` as the daemon, with its output going to the log, and does not wait.
    pub fn spawn(&mut self, mut command: Command) {
        assert!(self.child.is_none(), "the daemon is already running");
        let log = File::options().create(true).append(true).open(self.path("daemon.log")).unwrap();
        self.child = Some(command.stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap());
    }

    #[track_caller]
    pub fn wait_ready(&mut self) {
        wait_until("the daemon to answer", || {
            let exit = self.child.as_mut().unwrap().try_wait().unwrap();
            assert_eq!(exit, None, "the daemon ended as it started");
            let status = self.try_request("GET", "/v1/status", &[], "");
            status.is_ok_and(|status| !status.text().contains("starting: its workers"))
        });
    }

    pub fn pid(&self) -> u32 {
        self.child.as_ref().unwrap().id()
    }

    pub fn signal(&self, which: Signal) {
        signal(self.child.as_ref().unwrap(), which);
    }

    /// Waits for the daemon to end.
    #[track_caller]
    pub fn exit(&mut self) -> ExitStatus {
        let child = self.child.as_mut().unwrap();
        let status = wait_for("the daemon to end", || child.try_wait().unwrap());
        self.child = None;
        status
    }

    /// SIGTERM, and the exit.
    #[track_caller]
    pub fn stop(&mut self) -> ExitStatus {
        self.signal(Signal::TERM);
        self.exit()
    }

    /// SIGKILL, and the exit.
    pub fn kill(&mut self) {
        self.signal(Signal::KILL);
        self.exit();
    }

    /// A clean stop, then a start on the same state.
    #[track_caller]
    pub fn restart(&mut self) {
        assert!(self.stop().success());
        self.serve();
    }

    /// A client of the TCP port, with the token. The file needs `listen = "127.0.0.1:0"`.
    pub fn tcp(&self) -> Client {
        let address = self.status()["listen"].as_str().unwrap().parse().unwrap();
        Client::Tcp { address, token: Some(self.read(".hotpool/token").trim().into()) }
    }

    /// A bare connection to the socket, for requests that a client would not send.
    pub fn connect(&self) -> UnixStream {
        let stream = UnixStream::connect(self.path(".hotpool/hotpool.sock")).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.set_write_timeout(Some(PATIENCE)).unwrap();
        stream
    }

    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir().join(name)
    }

    /// Replaces a file in the folder, atomically.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        let mut file = tempfile::NamedTempFile::new_in(self.dir()).unwrap();
        file.write_all(content.as_ref()).unwrap();
        file.into_temp_path().persist(self.path(name)).unwrap();
    }

    /// Writes an executable shell script.
    pub fn script(&self, name: &str, body: &str) {
        // Through `cp`: a file that this process holds open for writing as another test forks
        // cannot be executed (ETXTBSY).
        let draft = format!("{name}.draft");
        self.write(&draft, format!("#!/bin/sh\n{body}\n"));
        assert!(self.program("cp").args(["-f", &draft, name]).status().unwrap().success());
        fs::set_permissions(self.path(name), fs::Permissions::from_mode(0o755)).unwrap();
    }

    /// A file in the folder; empty if there is none.
    pub fn read(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.path(name)).unwrap_or_default()).into()
    }

    /// Saves a new `pool.toml`, and reloads it.
    pub fn reconfigure(&self, config: &str) -> Reply {
        self.write("pool.toml", config);
        self.post("/v1/reload", "")
    }

    /// Everything that the daemon has logged, across restarts.
    pub fn log(&self) -> String {
        self.read("daemon.log")
    }

    /// The first line of the log that holds `text`, once there is one.
    #[track_caller]
    pub fn wait_log(&self, text: &str) -> String {
        wait_for(&format!("{text:?} in the log"), || {
            self.log().lines().find(|line| line.contains(text)).map(String::from)
        })
    }

    /// Waits until `count` [`GATED`] tasks have started, and gives their payloads in order.
    #[track_caller]
    pub fn wait_started(&self, count: usize) -> Vec<String> {
        wait_for(&format!("{count} tasks to start"), || {
            let started: Vec<_> = self.read("started").lines().map(String::from).collect();
            (started.len() >= count).then_some(started)
        })
    }

    /// Any program, run in the folder with an environment that names no other daemon.
    pub fn program(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.current_dir(self.dir()).stdin(Stdio::null()).env_clear();
        command.envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        command
    }

    /// `hotpool ARGS`, ready to run in the folder.
    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = self.program(HOTPOOL);
        command.args(args);
        command
    }

    /// Runs `hotpool ARGS` to its end.
    #[track_caller]
    pub fn cli(&self, args: &[&str]) -> Ran {
        self.cli_with(args, "")
    }

    /// Runs `hotpool ARGS` to its end, with `stdin` as its input.
    #[track_caller]
    pub fn cli_with(&self, args: &[&str], stdin: impl Into<Vec<u8>>) -> Ran {
        run(self.command(args), stdin)
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("--- daemon log ---\n{}", self.log());
        }
        let Some(mut child) = self.child.take() else { return };
        // Two signals make the daemon end its tasks' processes too, which SIGKILL would leave.
        let deadline = Instant::now() + Duration::from_secs(10);
        while child.try_wait().is_ok_and(|exit| exit.is_none()) {
            signal(&child, if Instant::now() < deadline { Signal::TERM } else { Signal::KILL });
            std::thread::sleep(Duration::from_millis(10));
        }
    }
}

/// How a command ended.
#[derive(Debug)]
pub struct Ran {
    /// `None` if a signal ended it.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    /// The output of a command that must have succeeded.
    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.code, Some(0), "{self:?}");
        self.stdout
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }
}

/// Runs a command to its end, with `stdin` as its input.
#[track_caller]
pub fn run(mut command: Command, stdin: impl Into<Vec<u8>>) -> Ran {
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    let (mut pipe, stdin) = (child.stdin.take().unwrap(), stdin.into());
    std::thread::spawn(move || pipe.write_all(&stdin));
    let pid = rustix::process::Pid::from_child(&child);
    let (done, ended) = std::sync::mpsc::channel();
    std::thread::spawn(move || done.send(child.wait_with_output().unwrap()));
    let Ok(Output { status, stdout, stderr }) = ended.recv_timeout(5 * PATIENCE) else {
        rustix::process::kill_process(pid, Signal::KILL).unwrap();
        panic!("{command:?} did not end");
    };
    let text = |bytes: Vec<u8>| String::from_utf8_lossy(&bytes).into();
    Ran { code: status.code(), stdout: text(stdout), stderr: text(stderr) }
}
