//! Output kept within a limit, and the pipes that it comes from.

use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;

use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe::Receiver;

use crate::daemon::live::{Stream, TAIL, Writer};
use crate::daemon::task::OutputEnd;

/// The bytes kept of a task's stderr.
pub const MAX_STDERR: usize = 64 * 1024;

/// The least room that a read is given.
const READ_SIZE: usize = 8 * 1024;

/// What was kept of a stream.
#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct Captured {
    pub bytes: Vec<u8>,
    /// Whether there was more.
    pub cut: bool,
}

impl Captured {
    /// Adds as much of `more` as `limit` allows.
    pub(super) fn append(&mut self, more: &[u8], limit: usize) {
        let fits = more.len().min(limit.saturating_sub(self.bytes.len()));
        self.cut |= fits < more.len();
        reserve_within(&mut self.bytes, fits, limit);
        self.bytes.extend_from_slice(&more[..fits]);
    }

    pub(super) fn keep_first(&mut self, limit: usize) {
        self.cut |= self.bytes.len() > limit;
        self.bytes.truncate(limit);
    }

    pub(super) fn keep_last(&mut self, limit: usize) {
        self.cut |= self.bytes.len() > limit;
        self.bytes.drain(..self.bytes.len().saturating_sub(limit));
    }
}

/// Makes room for a read into a buffer of which at most `limit` bytes are kept.
pub fn reserve_read(buffer: &mut Vec<u8>, limit: usize) {
    reserve_within(buffer, READ_SIZE, limit.saturating_add(READ_SIZE));
}

/// Makes room for `more` bytes. A buffer doubles as usual, but not past `limit`.
fn reserve_within(buffer: &mut Vec<u8>, more: usize, limit: usize) {
    if buffer.capacity() - buffer.len() < more {
        let doubled = buffer.capacity().saturating_mul(2).min(limit);
        buffer.reserve_exact(doubled.saturating_sub(buffer.len()).max(more));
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
        bytes.reserve_exact(pending as usize);
        let _ = rustix::io::read(pipe, rustix::buffer::spare_capacity(bytes));
    }
}

/// Reads a command's pipe for as long as anyone writes to it. It keeps the start and the end of
/// stdout, or the end of stderr, and passes all of it to the task's live log.
pub struct Tap<'a> {
    pipe: Option<Receiver>,
    stream: Stream,
    kept: Captured,
    /// The last bytes of stdout, once that has passed the limit, and how many it has had in all.
    end: VecDeque<u8>,
    length: u64,
    limit: usize,
    log: &'a Writer,
}

impl<'a> Tap<'a> {
    pub fn new(pipe: Receiver, stream: Stream, limit: usize, log: &'a Writer) -> Self {
        let (kept, end, length) = Default::default();
        Self { pipe: Some(pipe), stream, kept, end, length, limit, log }
    }

    /// Never returns: the end of a pipe says nothing about the end of a task.
    pub async fn pump(&mut self) -> std::convert::Infallible {
        while let Some(pipe) = &mut self.pipe {
            let known = self.kept.bytes.len();
            reserve_read(&mut self.kept.bytes, self.limit);
            match pipe.read_buf(&mut self.kept.bytes).await {
                Ok(1..) => self.take_in(known),
                Ok(0) | Err(_) => self.pipe = None,
            }
        }
        std::future::pending().await
    }

    /// Takes what has been written so far, without waiting for whoever still holds the pipe.
    pub fn finish(mut self) -> (Captured, Option<Box<OutputEnd>>) {
        if let Some(pipe) = &self.pipe {
            let known = self.kept.bytes.len();
            read_pending(pipe, &mut self.kept.bytes);
            self.take_in(known);
        }
        self.kept.bytes.shrink_to_fit();
        let end = (!self.end.is_empty()).then(|| {
            let skipped = self.length - self.end.len() as u64;
            let text = String::from_utf8_lossy(self.end.make_contiguous()).into();
            Box::new(OutputEnd { skipped, text })
        });
        (self.kept, end)
    }

    /// Deals with what has been read after the first `known` bytes.
    fn take_in(&mut self, known: usize) {
        self.log.write(self.stream, &self.kept.bytes[known..]);
        if self.stream == Stream::Stderr {
            return self.kept.keep_last(self.limit);
        }
        let Captured { bytes, cut } = &self.kept;
        self.length += (bytes.len() - known) as u64;
        if bytes.len() > self.limit {
            // The limit may be there to keep output off the disk, so it bounds the end too.
            let tail = TAIL.min(self.limit);
            let new = &bytes[bytes.len().saturating_sub(tail).max(if *cut { known } else { 0 })..];
            self.end.drain(..(self.end.len() + new.len()).saturating_sub(tail));
            self.end.reserve_exact(tail - self.end.len());
            self.end.extend(new);
        }
        self.kept.keep_first(self.limit);
    }
}
