//! Output kept within a limit, and the pipes that it comes from.

use std::io;
use std::os::fd::OwnedFd;

use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe::Receiver;

/// The bytes kept of a task's stderr.
pub const MAX_STDERR: usize = 64 * 1024;

/// The least room that a read is given.
pub const READ_SIZE: usize = 8 * 1024;

/// What was kept of a stream.
#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct Captured {
    pub bytes: Vec<u8>,
    /// Whether there was more.
    pub cut: bool,
}

impl Captured {
    pub(super) fn keep_first(&mut self, limit: usize) {
        self.cut |= self.bytes.len() > limit;
        self.bytes.truncate(limit);
    }

    pub(super) fn keep_last(&mut self, limit: usize) {
        self.cut |= self.bytes.len() > limit;
        self.bytes.drain(..self.bytes.len().saturating_sub(limit));
    }
}

/// Readies our end of a child's output pipe for the runtime.
pub fn receiver(end: OwnedFd) -> io::Result<Receiver> {
    rustix::io::ioctl_fionbio(&end, true)?;
    Receiver::from_owned_fd_unchecked(end)
}

/// Appends what is in the pipe at this instant, even if the runtime has yet to notice it.
pub fn read_pending(pipe: &Receiver, bytes: &mut Vec<u8>) {
    if let Ok(pending @ 1..) = rustix::io::ioctl_fionread(pipe) {
        bytes.reserve(pending as usize);
        let _ = rustix::io::read(pipe, rustix::buffer::spare_capacity(bytes));
    }
}

/// Reads a pipe for as long as anyone writes to it, and keeps a bounded part.
pub struct Tap<Trim> {
    pipe: Option<Receiver>,
    kept: Captured,
    trim: Trim,
}

impl<Trim: Fn(&mut Captured)> Tap<Trim> {
    pub fn new(pipe: Receiver, trim: Trim) -> Self {
        Self { pipe: Some(pipe), kept: Captured::default(), trim }
    }

    /// Never returns: the end of a pipe says nothing about the end of a task.
    pub async fn pump(&mut self) -> std::convert::Infallible {
        while let Some(pipe) = &mut self.pipe {
            self.kept.bytes.reserve(READ_SIZE);
            match pipe.read_buf(&mut self.kept.bytes).await {
                Ok(1..) => (self.trim)(&mut self.kept),
                Ok(0) | Err(_) => self.pipe = None,
            }
        }
        std::future::pending().await
    }

    /// Takes what has been written so far, without waiting for whoever still holds the pipe.
    pub fn finish(mut self) -> Captured {
        if let Some(pipe) = &self.pipe {
            read_pending(pipe, &mut self.kept.bytes);
            (self.trim)(&mut self.kept);
        }
        self.kept.bytes.shrink_to_fit();
        self.kept
    }
}
