//! The API's listening sockets: systemd's, the one in the state directory, and TCP.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::os::fd::{FromRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use anyhow::Context;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::listener::{Accepted, Listener, PORT_PATIENCE};
use crate::config::Listen;
use crate::daemon::api::{Api, Transport};

/// The `FileDescriptorName` of systemd's sockets that never serve the API.
const GATE: &str = "gate";

/// Dropping it closes the sockets, and removes the file of the one that it made.
#[derive(Default)]
pub struct Listeners {
    all: Vec<Arc<Listener>>,
    inherited: bool,
    for_gates: Vec<Arc<Listener>>,
    /// The socket's file in the state directory, which may be deleted along with that.
    made: Option<PathBuf>,
}

impl Listeners {
    /// Takes the sockets that systemd passed, if any, and closes them to tasks.
    pub fn inherit() -> io::Result<Self> {
        let mut listeners = Self::default();
        for (fd, name) in sd_notify::listen_fds_with_names()? {
            // SAFETY: the descriptor was passed to this process, is open, and is taken only here.
            #[expect(unsafe_code)]
            let fd = unsafe { OwnedFd::from_raw_fd(fd) };
            let list = if name == GATE { &mut listeners.for_gates } else { &mut listeners.all };
            list.push(Arc::new(Listener::from_fd(fd)?));
        }
        Ok(listeners)
    }

    /// Gives up those of systemd's sockets that are named for a gate, or have one of these addresses.
    pub fn take_for_gates(&mut self, addresses: &[&Listen]) -> Vec<Arc<Listener>> {
        let is_gate = |socket: &mut Arc<Listener>| addresses.iter().any(|it| socket.serves(it));
        self.for_gates.extend(self.all.extract_if(.., is_gate));
        self.inherited = !self.all.is_empty();
        std::mem::take(&mut self.for_gates)
    }

    /// Whether systemd keeps sockets open, and queues connections, while no daemon runs.
    pub fn outlive_us(&self) -> bool {
        self.inherited
    }

    pub async fn bind_tcp(&mut self, address: Option<SocketAddr>) -> anyhow::Result<()> {
        let passed = |wanted: &SocketAddr| self.tcp().is_some_and(|a| a.port() == wanted.port());
        let Some(address) = address.filter(|address| !passed(address)) else { return Ok(()) };
        let bound = Listener::bind_tcp(address, PORT_PATIENCE).await;
        self.all.push(Arc::new(bound.with_context(|| format!("cannot listen on {address}"))?));
        Ok(())
    }

    /// The caller holds the state directory's lock, so a socket found there is a dead daemon's.
    pub fn bind_unix(&mut self, path: &Path) -> anyhow::Result<()> {
        if !self.all.iter().any(|passed| passed.serves(&Listen::Unix(path.into()))) {
            let _ = fs::remove_file(self.made.insert(path.into()));
            let cannot = || format!("cannot listen on {}", path.display());
            self.all.push(Arc::new(Listener::create_unix(path).with_context(cannot)?));
        }
        Ok(())
    }

    pub fn tcp(&self) -> Option<SocketAddr> {
        self.all.iter().find_map(|listener| match listener.address()? {
            Listen::Tcp(address) => Some(address),
            Listen::Unix(_) => None,
        })
    }

    pub fn accept(&self, api: &Arc<Api>) -> Accepting {
        let stop = CancellationToken::new();
        let accept = |listener: &Arc<Listener>| accept(listener.clone(), api.clone(), stop.clone());
        let mut loops = JoinSet::from_iter(self.all.iter().map(accept));
        loops.extend(self.made.clone().map(|path| keep(path, api.clone(), stop.clone())));
        Accepting { loops, stop }
    }

    /// Where clients reach the daemon, for the log.
    pub fn describe(&self, tls: bool) -> String {
        let unix = self.all.iter().filter(|listener| matches!(***listener, Listener::Unix(..)));
        let unix = BTreeSet::from_iter(unix.map(ToString::to_string)).into_iter();
        let scheme = if tls { "https" } else { "http" };
        let tcp = self.tcp().map(|address| format!("{scheme}://{address}"));
        unix.chain(tcp).collect::<Vec<_>>().join(" and ")
    }
}

pub struct Accepting {
    stop: CancellationToken,
    loops: JoinSet<()>,
}

impl Accepting {
    /// Accepts no more. Every connection that was accepted is served.
    pub async fn stop(self) {
        self.stop.cancel();
        self.loops.join_all().await;
    }
}

async fn accept(listener: Arc<Listener>, api: Arc<Api>, stop: CancellationToken) {
    let admit = |accepted| async {
        match accepted {
            Accepted::Unix(stream) => api.clone().admit(stream, Transport::Unix).await,
            Accepted::Tcp(stream) => api.clone().admit(stream, Transport::Tcp).await,
        }
    };
    listener.accept(admit, &stop).await;
}

/// Listens again whenever the file has gone, so that `status` can say what has happened.
async fn keep(path: PathBuf, api: Arc<Api>, stop: CancellationToken) {
    let mut again = JoinSet::new();
    while stop.run_until_cancelled(tokio::time::sleep(Duration::from_secs(1))).await.is_some() {
        if !path.exists()
            && let Ok(listener) = Listener::create_unix(&path)
        {
            again.spawn(accept(Arc::new(listener), api.clone(), stop.clone()));
        }
    }
    again.join_all().await;
}
