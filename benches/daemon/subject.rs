//! The daemon under test, with default settings but for its one pool's handler and size.

use std::ffi::OsString;
use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::Value;
use tempfile::TempDir;

use crate::rig::{Connection, PAYLOAD, Server, feed, hammer, per_second, request, scratch, server};
use crate::support::{Entrant, entrant};

/// The `process` worker that does nothing. It is this benchmark's own executable.
pub fn serve_as_worker() {
    #[derive(serde::Deserialize)]
    struct Task<'a> {
        id: &'a str,
    }
    let (mut input, mut output) =
        (BufReader::with_capacity(1 << 16, std::io::stdin()), std::io::stdout());
    let (mut line, mut replies) = (String::new(), String::from("{\"ready\":true}\n"));
    loop {
        // The tasks that have come together are answered together.
        if input.buffer().is_empty() {
            output.write_all(std::mem::take(&mut replies).as_bytes()).unwrap();
        }
        line.clear();
        if input.read_line(&mut line).unwrap() == 0 {
            return;
        }
        let Task { id } = serde_json::from_str(&line).unwrap();
        replies += &format!("{{\"id\":\"{id}\",\"output\":\"\"}}\n");
    }
}

pub fn process_handler() -> String {
    format!("process = [{:?}, \"--worker\"]", std::env::current_exe().unwrap())
}

pub const COMMAND_HANDLER: &str = r#"command = ["/bin/true"]"#;

tokio::task_local! {
    /// The binary that a round starts in place of this build's.
    static BINARY: OsString;
}

/// This build and its peers; or, if `BASELINE` names another binary, this build and that one.
pub fn contenders<F>(round: impl Fn() -> F + Clone + 'static, peers: Vec<Entrant>) -> Vec<Entrant>
where
    F: Future<Output = f64> + Send + 'static,
{
    let ours = entrant("", round.clone());
    let Some(baseline) = std::env::var_os("BASELINE") else {
        return std::iter::once(ours).chain(peers).collect();
    };
    let baseline = OsString::from(std::path::absolute(baseline).unwrap());
    vec![ours, entrant("baseline", move || BINARY.scope(baseline.clone(), round()))]
}

pub struct Daemon {
    server: Option<Server>,
    pub settings: String,
    folder: TempDir,
}

impl Daemon {
    pub async fn start(workers: usize, settings: impl Into<String>) -> Self {
        let mut daemon = Self { server: None, settings: settings.into(), folder: scratch() };
        daemon.save(workers);
        daemon.restart().await;
        daemon
    }

    pub fn command(&self) -> Command {
        let binary = BINARY.try_get().unwrap_or_else(|_| env!("CARGO_BIN_EXE_hotpool").into());
        let mut command = server(binary);
        command.current_dir(&self.folder);
        command
    }

    fn server(&self) -> &Server {
        self.server.as_ref().unwrap()
    }

    /// Gives the time from start to the first answer.
    pub async fn restart(&mut self) -> Duration {
        self.server = None;
        let (began, socket) = (Instant::now(), self.folder.path().join(".hotpool/hotpool.sock"));
        self.server =
            Some(Server::start(self.command().arg("serve").stderr(Stdio::null()), socket).await);
        self.call("GET", "/v1/pools/p").await;
        began.elapsed()
    }

    /// Stops the daemon, and drops its files from the page cache, as a reboot would.
    pub fn stop_and_uncache(&mut self) {
        self.server = None;
        for entry in std::fs::read_dir(self.folder.path().join(".hotpool")).unwrap() {
            let file = std::fs::File::open(entry.unwrap().path()).unwrap();
            file.sync_all().unwrap();
            rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::DontNeed).unwrap();
        }
    }

    pub fn save(&self, workers: usize) {
        let (path, next) = (self.folder.path().join("pool.toml"), self.folder.path().join("next"));
        std::fs::write(&next, format!("[pools.p]\nworkers = {workers}\n{}\n", self.settings))
            .unwrap();
        std::fs::rename(next, path).unwrap();
    }

    pub async fn resize(&self, workers: usize) {
        self.save(workers);
        self.call("POST", "/v1/reload").await;
    }

    pub async fn call(&self, method: &str, path: &str) -> Value {
        let body = Connection::open(self.socket()).await.http(&request(method, path, "")).await;
        serde_json::from_slice(&body).unwrap()
    }

    pub async fn submit_singly(&self, connections: usize, tasks: usize) {
        hammer(self.socket(), connections, request("POST", "/v1/pools/p/tasks", PAYLOAD), tasks)
            .await;
    }

    pub async fn submit_batches(&self, tasks: usize) {
        let lines = format!("{{\"payload\":\"{PAYLOAD}\"}}\n").repeat(crate::BATCH);
        hammer(
            self.socket(),
            1,
            request("POST", "/v1/pools/p/batch", &lines),
            tasks / crate::BATCH,
        )
        .await;
    }

    pub async fn submit_lines(&self, tasks: usize) {
        let (mut command, folder) = (self.command(), self.folder.path().to_owned());
        let submit =
            move || feed(command.args(["submit", "p", "--lines", "--wait"]), &folder, tasks);
        tokio::task::spawn_blocking(submit).await.unwrap();
    }

    pub async fn succeeded(&self, query: &str) -> usize {
        self.call("GET", &format!("/v1/pools/p{query}")).await["totals"]["succeeded"]
            .as_u64()
            .unwrap() as usize
    }

    /// Tasks a second, from the first submit until the last outcome is on disk.
    pub async fn lives(&self, tasks: usize, submit: impl Future<Output = ()>) -> f64 {
        let before = self.succeeded("").await;
        per_second(tasks, async {
            submit.await;
            assert_eq!(self.succeeded("?wait=5m").await - before, tasks);
        })
        .await
    }

    pub fn socket(&self) -> &std::path::Path {
        &self.server().socket
    }

    pub fn descriptors(&self) -> usize {
        std::fs::read_dir(format!("/proc/{}/fd", self.server().child.id())).unwrap().count()
    }

    pub fn disk_bytes(&self) -> u64 {
        let files = std::fs::read_dir(self.folder.path().join(".hotpool")).unwrap();
        files.map(|file| file.unwrap().metadata().unwrap().len()).sum()
    }

    fn proc_file(&self, name: &str) -> String {
        std::fs::read_to_string(format!("/proc/{}/{name}", self.server().child.id())).unwrap()
    }

    fn memory(&self, field: &str) -> f64 {
        let status = self.proc_file("status");
        let line = status.lines().find(|line| line.starts_with(field)).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<f64>().unwrap() * 1024.0
    }

    pub fn resident_bytes(&self) -> f64 {
        self.memory("VmRSS")
    }

    pub fn peak_bytes(&self) -> f64 {
        self.memory("VmHWM")
    }

    pub fn processor_time(&self) -> Duration {
        let stat = self.proc_file("stat");
        let user_and_system = stat.rsplit_once(") ").unwrap().1.split(' ').skip(11).take(2);
        Duration::from_millis(user_and_system.map(|ticks| 10 * ticks.parse::<u64>().unwrap()).sum())
    }
}
