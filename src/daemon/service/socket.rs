//! Reaches a Unix socket however long its path is.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};

/// The longest path that fits in a socket's address.
const MAX_ADDRESS: usize = 107;

/// A path to bind or connect to, which holds until this is dropped.
pub struct SocketPath {
    pub path: PathBuf,
    _folder: Option<OwnedFd>,
}

impl SocketPath {
    /// A path that is too long goes through a descriptor of its folder.
    pub fn new(path: &Path) -> io::Result<Self> {
        let Some((folder, name)) = path.parent().zip(path.file_name()) else {
            return Err(io::ErrorKind::InvalidInput.into());
        };
        if path.as_os_str().len() <= MAX_ADDRESS {
            return Ok(Self { path: path.into(), _folder: None });
        }
        let folder = rustix::fs::open(folder, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        let path = Path::new("/proc/self/fd").join(folder.as_raw_fd().to_string()).join(name);
        Ok(Self { path, _folder: Some(folder) })
    }
}
