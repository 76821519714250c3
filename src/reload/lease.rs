//! Asks the kernel whether any process has a file open for writing.

use std::fs::File;

/// The kernel's answer.
pub(super) enum ReadLease<'a> {
    /// Nobody has, and until this is dropped whoever tries to is kept waiting.
    Held(LeaseGuard<'a>),
    /// Somebody has.
    Busy,
    /// It will not say: the file is another user's or on the network, or this is not Linux.
    Unknown,
}

pub(super) struct LeaseGuard<'a>(&'a File);

#[cfg(not(target_os = "linux"))]
pub(super) fn take(_: &File) -> ReadLease<'_> {
    ReadLease::Unknown
}

/// Takes a read lease on a file that is open for reading only.
#[cfg(target_os = "linux")]
pub(super) fn take(file: &File) -> ReadLease<'_> {
    const F_SETSIG: libc::c_int = 10;
    // NFS, CIFS and SMB2 answer "busy" whenever the server has not delegated the file.
    const NETWORK: [u32; 3] = [0x6969, 0xFF53_4D42, 0xFE53_4D42];

    let local = rustix::fs::fstatfs(file).is_ok_and(|fs| !NETWORK.contains(&(fs.f_type as u32)));
    // A writer that arrives during the lease raises SIGIO, which kills. SIGURG is ignored.
    if !local || fcntl(file, F_SETSIG, libc::SIGURG).is_err() {
        return ReadLease::Unknown;
    }
    match fcntl(file, libc::F_SETLEASE, libc::F_RDLCK) {
        Ok(()) => ReadLease::Held(LeaseGuard(file)),
        Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => ReadLease::Busy,
        Err(_) => ReadLease::Unknown,
    }
}

#[cfg(target_os = "linux")]
impl Drop for LeaseGuard<'_> {
    fn drop(&mut self) {
        // Closing is not enough: a child between fork and exec shares the descriptor.
        let _ = fcntl(self.0, libc::F_SETLEASE, libc::F_UNLCK);
    }
}

#[cfg(target_os = "linux")]
#[expect(unsafe_code, reason = "no safe wrapper offers leases")]
fn fcntl(file: &File, command: libc::c_int, argument: libc::c_int) -> std::io::Result<()> {
    use std::os::fd::AsRawFd;

    // SAFETY: the descriptor is open while `file` is borrowed, and both commands that this module
    // gives take an integer and touch no memory.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, argument) } {
        -1 => Err(std::io::Error::last_os_error()),
        _ => Ok(()),
    }
}
