//! The listening sockets: systemd's, the one in the state directory, and TCP.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::os::fd::{FromRawFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{fs, io};

use anyhow::Context;
use rustix::net::AddressFamily;
use tokio::net::{TcpListener, TcpSocket, UnixListener};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::socket::SocketPath;
use crate::daemon::api::{Api, Transport};

/// Connections that the kernel queues for us.
const BACKLOG: u32 = 4096;
/// How long a port that is in use is waited for. After `kill -9`, a task that is between fork and
/// exec still holds the dead daemon's.
const PORT_PATIENCE: Duration = Duration::from_secs(3);

enum Listener {
    Unix(UnixListener),
    Tcp(TcpListener),
}

/// Dropping it closes the sockets, and removes the file of the one that it made.
#[derive(Default)]
pub struct Listeners {
    all: Vec<Arc<Listener>>,
    inherited: bool,
    made: Option<Arc<SocketFile>>,
}

/// The socket's file in the state directory, which may be deleted along with that.
struct SocketFile {
    path: PathBuf,
    inode: AtomicU64,
}

impl SocketFile {
    fn bind(&self) -> io::Result<Arc<Listener>> {
        let _ = fs::remove_file(&self.path);
        let listener = UnixListener::bind(&SocketPath::new(&self.path)?.path)?;
        self.inode.store(fs::metadata(&self.path)?.ino(), Relaxed);
        fs::set_permissions(&self.path, fs::Permissions::from_mode(0o600))?;
        Ok(Arc::new(Listener::Unix(listener)))
    }

    fn is_ours(&self) -> bool {
        fs::metadata(&self.path).is_ok_and(|file| file.ino() == self.inode.load(Relaxed))
    }

    /// Listens again whenever the file has gone, so that `status` can say what has happened.
    async fn keep(self: Arc<Self>, api: Arc<Api>, stop: CancellationToken) {
        let mut again = JoinSet::new();
        while stop.run_until_cancelled(tokio::time::sleep(Duration::from_secs(1))).await.is_some() {
            if !self.path.exists()
                && let Ok(listener) = self.bind()
            {
                again.spawn(accept(listener, api.clone(), stop.clone()));
            }
        }
        again.join_all().await;
    }
}

impl Listeners {
    /// Takes the sockets that systemd passed, if any, and closes them to tasks.
    pub fn inherit() -> io::Result<Self> {
        let mut listeners = Self::default();
        for fd in sd_notify::listen_fds()? {
            // SAFETY: the descriptor was passed to this process, is open, and is taken only here.
            #[expect(unsafe_code)]
            let fd = unsafe { OwnedFd::from_raw_fd(fd) };
            rustix::io::ioctl_fionbio(&fd, true)?;
            listeners.inherited = true;
            listeners.all.push(Arc::new(match rustix::net::getsockname(&fd)?.address_family() {
                AddressFamily::UNIX => Listener::Unix(UnixListener::from_std(fd.into())?),
                _ => Listener::Tcp(TcpListener::from_std(fd.into())?),
            }));
        }
        Ok(listeners)
    }

    /// Whether systemd keeps sockets open, and queues connections, while no daemon runs.
    pub fn outlive_us(&self) -> bool {
        self.inherited
    }

    pub async fn bind_tcp(&mut self, address: Option<SocketAddr>) -> anyhow::Result<()> {
        let passed = |wanted: &SocketAddr| self.tcp().is_some_and(|a| a.port() == wanted.port());
        let Some(address) = address.filter(|address| !passed(address)) else { return Ok(()) };
        let bind = || {
            let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            socket.set_reuseaddr(true)?;
            socket.bind(address)?;
            socket.listen(BACKLOG)
        };
        let in_use =
            |bound: &io::Result<_>| matches!(bound, Err(e) if e.kind() == io::ErrorKind::AddrInUse);
        let (mut bound, began) = (bind(), Instant::now());
        if in_use(&bound) {
            tracing::warn!("{address} is in use; waiting up to {PORT_PATIENCE:?} for it");
        }
        while in_use(&bound) && began.elapsed() < PORT_PATIENCE {
            tokio::time::sleep(Duration::from_millis(20)).await;
            bound = bind();
        }
        let listener = bound.with_context(|| format!("cannot listen on {address}"))?;
        self.all.push(Arc::new(Listener::Tcp(listener)));
        Ok(())
    }

    /// The caller holds the state directory's lock, so a socket found there is a dead daemon's.
    pub fn bind_unix(&mut self, path: &Path) -> anyhow::Result<()> {
        let real = |path: &Path| path.canonicalize().ok();
        if self.unix().any(|passed| real(&passed).is_some_and(|passed| Some(passed) == real(path)))
        {
            return Ok(());
        }
        let file = self.made.insert(Arc::new(SocketFile { path: path.into(), inode: 0.into() }));
        self.all.push(file.bind().with_context(|| format!("cannot listen on {}", path.display()))?);
        Ok(())
    }

    pub fn tcp(&self) -> Option<SocketAddr> {
        self.all.iter().find_map(|listener| match &**listener {
            Listener::Tcp(listener) => listener.local_addr().ok(),
            Listener::Unix(_) => None,
        })
    }

    fn unix(&self) -> impl Iterator<Item = PathBuf> {
        self.all.iter().filter_map(|listener| match &**listener {
            Listener::Unix(listener) => Some(listener.local_addr().ok()?.as_pathname()?.into()),
            Listener::Tcp(_) => None,
        })
    }

    pub fn accept(&self, api: &Arc<Api>) -> Accepting {
        let stop = CancellationToken::new();
        let accept = |listener: &Arc<Listener>| accept(listener.clone(), api.clone(), stop.clone());
        let mut loops = JoinSet::from_iter(self.all.iter().map(accept));
        loops.extend(self.made.clone().map(|file| file.keep(api.clone(), stop.clone())));
        Accepting { loops, stop }
    }

    /// Where clients reach the daemon, for the log.
    pub fn describe(&self, tls: bool) -> String {
        // The address of the one that was made here may be a way round a long path.
        let unix = self
            .unix()
            .filter(|path| !path.starts_with("/proc/self"))
            .chain(self.made.iter().map(|file| file.path.clone()));
        let unix = BTreeSet::from_iter(unix).into_iter().map(|path| path.display().to_string());
        let scheme = if tls { "https" } else { "http" };
        let tcp = self.tcp().map(|address| format!("{scheme}://{address}"));
        unix.chain(tcp).collect::<Vec<_>>().join(" and ")
    }
}

impl Drop for Listeners {
    fn drop(&mut self) {
        if let Some(file) = self.made.as_ref().filter(|file| file.is_ours()) {
            let _ = fs::remove_file(&file.path);
        }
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
    let mut failing = false;
    while let Some(result) = accept_one(&listener, api.clone(), &stop).await {
        if let Err(error) = &result {
            if !failing {
                tracing::warn!("cannot accept connections, and will keep trying: {error}");
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        failing = result.is_err();
    }
}

async fn accept_one(
    listener: &Listener,
    api: Arc<Api>,
    stop: &CancellationToken,
) -> Option<io::Result<()>> {
    match listener {
        Listener::Unix(listener) => match stop.run_until_cancelled(listener.accept()).await? {
            Ok((stream, _)) => api.admit(stream, Transport::Unix).await,
            Err(error) => return Some(Err(error)),
        },
        Listener::Tcp(listener) => match stop.run_until_cancelled(listener.accept()).await? {
            Ok((stream, _)) => {
                let _ = stream.set_nodelay(true);
                api.admit(stream, Transport::Tcp).await;
            }
            Err(error) => return Some(Err(error)),
        },
    }
    Some(Ok(()))
}
