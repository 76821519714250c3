//! Runs nats-server on loopback or on test hosts, alone or as a cluster.

#![allow(dead_code, reason = "the benchmarks use only part of it")]

use std::net::{Ipv4Addr, TcpStream};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::{Duration, Instant};

const CLIENT_PORT: usize = 14222;
const ROUTE_PORT: usize = 16222;

/// The server under test: the one that `NATS_SERVER` names, or else the one on the path.
pub fn program() -> String {
    std::env::var("NATS_SERVER").unwrap_or_else(|_| "nats-server".into())
}

pub struct Nats {
    /// An address of its own, so that its ports stay free while a server is down.
    pub host: Ipv4Addr,
    /// Each server's address, and the arguments with which `ip` runs it there, if it has to.
    places: Vec<(Ipv4Addr, Vec<String>)>,
    servers: Vec<Option<Child>>,
    pub dir: tempfile::TempDir,
}

impl Nats {
    /// Starts nothing.
    pub fn new(servers: usize) -> Self {
        static MADE: AtomicU8 = AtomicU8::new(1);
        let [.., high, low] = std::process::id().to_be_bytes();
        let host = Ipv4Addr::new(127, high | 1, low, MADE.fetch_add(1, Ordering::Relaxed));
        Self::on(vec![(host, Vec::new()); servers])
    }

    pub fn on(places: Vec<(Ipv4Addr, Vec<String>)>) -> Self {
        let servers = places.iter().map(|_| None).collect();
        Self { host: places[0].0, places, servers, dir: tempfile::tempdir().unwrap() }
    }

    pub fn start(servers: usize) -> Self {
        let mut nats = Self::new(servers);
        (0..servers).for_each(|server| nats.serve(server, &[]));
        nats
    }

    /// Starts a server, for the first time or again, and waits until it listens.
    pub fn serve(&mut self, server: usize, args: &[&str]) {
        let ((host, exec), name) = (self.places[server].clone(), format!("n{server}"));
        let port = CLIENT_PORT + server;
        let mut command = Command::new(if exec.is_empty() { program() } else { "ip".into() });
        command.args(&exec).args((!exec.is_empty()).then(program));
        command.current_dir(self.dir.path()).stderr(Stdio::null()).args(args);
        command.args(["-js", "-n", &name, "-sd", &name, "-l", "log"]);
        command.args(["-a", &host.to_string(), "-p", &port.to_string()]);
        if self.servers.len() > 1 {
            let route = |n: usize| format!("nats://{}:{}", self.places[n].0, ROUTE_PORT + n);
            let routes = Vec::from_iter((0..self.servers.len()).map(route)).join(",");
            command.args([
                "--cluster_name",
                "test",
                "--cluster",
                &route(server),
                "--routes",
                &routes,
            ]);
        }
        self.servers[server] = Some(command.spawn().expect("nats-server is installed"));
        let deadline = Instant::now() + Duration::from_secs(60);
        while TcpStream::connect((host, port as u16)).is_err() {
            assert!(Instant::now() < deadline, "nats-server did not start");
            std::thread::sleep(Duration::from_millis(10));
        }
    }

    pub fn kill(&mut self, server: usize) {
        if let Some(mut child) = self.servers[server].take() {
            child.kill().unwrap();
            child.wait().unwrap();
        }
    }

    pub fn signal(&self, server: usize, signal: rustix::process::Signal) {
        let pid = rustix::process::Pid::from_child(self.servers[server].as_ref().unwrap());
        rustix::process::kill_process(pid, signal).unwrap();
    }

    pub fn urls(&self) -> Vec<String> {
        (0..self.servers.len())
            .map(|server| format!("nats://{}:{}", self.places[server].0, CLIENT_PORT + server))
            .collect()
    }

    /// The `[nats]` table, open for more keys.
    pub fn table(&self) -> String {
        format!("[nats]\nurl = {:?}\n", self.urls())
    }
}

impl Drop for Nats {
    fn drop(&mut self) {
        (0..self.servers.len()).for_each(|server| self.kill(server));
        if std::thread::panicking() {
            let log = std::fs::read_to_string(self.dir.path().join("log")).unwrap_or_default();
            eprintln!("--- NATS log ---\n{log}");
        }
    }
}
