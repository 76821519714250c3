//! One listening socket, for the API or a gate.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fmt, fs, io};

use rustix::net::{AddressFamily, SocketFlags, sockopt};
use tokio::net::{TcpListener, TcpSocket, TcpStream, UnixListener, UnixStream};
use tokio_util::sync::CancellationToken;

use super::socket::SocketPath;
use crate::config::Listen;

/// Connections that the kernel queues for us.
const BACKLOG: u32 = 4096;
/// How long a start waits for a port or a socket that is in use. After `kill -9`, a task that is
/// between fork and exec still holds the dead daemon's.
pub const PORT_PATIENCE: Duration = Duration::from_secs(3);

pub enum Listener {
    /// With its file, unless systemd made that.
    Unix(UnixListener, Option<SocketFile>),
    Tcp(TcpListener),
}

pub enum Accepted {
    Unix(UnixStream),
    Tcp(TcpStream),
}

/// Dropping it removes the file, unless another has taken its place.
pub struct SocketFile {
    path: PathBuf,
    inode: u64,
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        if fs::metadata(&self.path).is_ok_and(|file| file.ino() == self.inode) {
            let _ = fs::remove_file(&self.path);
        }
    }
}

impl Listener {
    pub fn from_fd(fd: OwnedFd) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&fd, true)?;
        Ok(match rustix::net::getsockname(&fd)?.address_family() {
            AddressFamily::UNIX => Self::Unix(UnixListener::from_std(fd.into())?, None),
            _ => Self::Tcp(TcpListener::from_std(fd.into())?),
        })
    }

    /// Waits up to `patience` for a port that is in use.
    pub async fn bind_tcp(address: SocketAddr, patience: Duration) -> io::Result<Self> {
        once_free(address, patience, || async { listen(address, false) }).await.map(Self::Tcp)
    }

    /// If this has the port of `address`, binds that although the two may overlap, as 127.0.0.1 and
    /// 0.0.0.0 do. The port is then never closed on the way from the one to the other.
    pub fn bind_successor(&self, address: SocketAddr) -> Option<io::Result<Self>> {
        let Self::Tcp(old) = self else { return None };
        old.local_addr().ok().filter(|own| own.port() == address.port())?;
        sockopt::set_socket_reuseport(old, true).ok()?;
        let bound = listen(address, true);
        for socket in bound.iter().chain([old]) {
            let _ = sockopt::set_socket_reuseport(socket, false);
        }
        Some(bound.map(Self::Tcp))
    }

    /// Only its owner may connect. It takes the place of a socket on which nobody listens, and waits up
    /// to `patience` for one that is in use.
    pub async fn bind_unix(path: &Path, patience: Duration) -> io::Result<Self> {
        once_free(path.display(), patience, || Self::replace_unix(path)).await
    }

    async fn replace_unix(path: &Path) -> io::Result<Self> {
        let short = SocketPath::new(path)?;
        let is_socket = fs::symlink_metadata(path).is_ok_and(|file| file.file_type().is_socket());
        let is_dead = |error: io::Error| error.kind() == io::ErrorKind::ConnectionRefused;
        if is_socket && UnixStream::connect(&short.path).await.is_err_and(is_dead) {
            fs::remove_file(path)?;
        }
        Self::create_unix(path)
    }

    /// As [`Self::bind_unix`], where there is no file.
    pub fn create_unix(path: &Path) -> io::Result<Self> {
        let listener = UnixListener::bind(&SocketPath::new(path)?.path)?;
        let file = SocketFile { path: path.into(), inode: fs::metadata(path)?.ino() };
        fs::set_permissions(path, fs::Permissions::from_mode(0o600))?;
        Ok(Self::Unix(listener, Some(file)))
    }

    /// The address that it really has.
    pub fn address(&self) -> Option<Listen> {
        Some(match self {
            // The socket's own address may be a way round a long path.
            Self::Unix(_, Some(file)) => Listen::Unix(file.path.clone()),
            Self::Unix(socket, None) => {
                Listen::Unix(socket.local_addr().ok()?.as_pathname()?.into())
            }
            Self::Tcp(socket) => Listen::Tcp(socket.local_addr().ok()?),
        })
    }

    /// Whether it gets the connections that are made to `wanted`.
    pub fn serves(&self, wanted: &Listen) -> bool {
        match (self.address(), wanted) {
            (Some(Listen::Tcp(own)), Listen::Tcp(wanted)) => {
                own.port() == wanted.port()
                    && (own.ip() == wanted.ip() || own.ip().is_unspecified())
            }
            (Some(Listen::Unix(own)), Listen::Unix(wanted)) => {
                own.canonicalize().is_ok_and(|own| wanted.canonicalize().is_ok_and(|it| it == own))
            }
            _ => false,
        }
    }

    /// Hands each connection to `admit`, and takes the next only once that has returned.
    pub async fn accept<F: Future>(&self, admit: impl Fn(Accepted) -> F, stop: &CancellationToken) {
        let mut failing = false;
        while let Some(result) = stop.run_until_cancelled(self.accept_one()).await {
            let failed = result.is_err();
            match result {
                Ok(accepted) => drop(admit(accepted).await),
                Err(error) => {
                    if !failing {
                        tracing::warn!("cannot accept connections, and will keep trying: {error}");
                    }
                    tokio::time::sleep(Duration::from_millis(50)).await;
                }
            }
            failing = failed;
        }
    }

    async fn accept_one(&self) -> io::Result<Accepted> {
        Ok(match self {
            Self::Unix(listener, _) => Accepted::Unix(listener.accept().await?.0),
            Self::Tcp(listener) => without_delay(listener.accept().await?.0),
        })
    }

    /// The connections in the kernel's queue, even those that the runtime has yet to hear of.
    pub fn take_queued(&self) -> Vec<Accepted> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let take = || match self {
            Self::Unix(listener, _) => {
                let fd = rustix::net::accept_with(listener, flags).ok()?;
                UnixStream::from_std(fd.into()).ok().map(Accepted::Unix)
            }
            Self::Tcp(listener) => {
                let fd = rustix::net::accept_with(listener, flags).ok()?;
                TcpStream::from_std(fd.into()).ok().map(without_delay)
            }
        };
        std::iter::from_fn(take).take(BACKLOG as usize).collect()
    }
}

impl fmt::Display for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.address().map_or(Ok(()), |address| address.fmt(f))
    }
}

/// Tries to bind an address again and again while it is in use, for up to `patience`.
async fn once_free<T, F: Future<Output = io::Result<T>>>(
    address: impl fmt::Display,
    patience: Duration,
    bind: impl Fn() -> F,
) -> io::Result<T> {
    let in_use =
        |bound: &io::Result<_>| matches!(bound, Err(e) if e.kind() == io::ErrorKind::AddrInUse);
    let (mut bound, began) = (bind().await, Instant::now());
    if in_use(&bound) {
        tracing::warn!("{address} is in use; waiting up to {patience:?} for it");
    }
    while in_use(&bound) && began.elapsed() < patience {
        tokio::time::sleep(Duration::from_millis(20)).await;
        bound = bind().await;
    }
    bound
}

fn listen(address: SocketAddr, shares_port: bool) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.set_reuseport(shares_port)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

fn without_delay(stream: TcpStream) -> Accepted {
    let _ = stream.set_nodelay(true);
    Accepted::Tcp(stream)
}
