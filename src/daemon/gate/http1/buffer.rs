//! Bytes that have been read and not yet passed on, and bytes that are yet to be written.

use std::io::{self, Write};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// What an idle connection keeps of each buffer.
const SMALL: usize = 4096;
/// The most that is read at once, which is also the longest head.
const LARGE: usize = 64 * 1024;

/// It doubles whenever a read fills it, up to [`LARGE`].
#[derive(Default)]
pub struct Input {
    bytes: Vec<u8>,
    start: usize,
    end: usize,
}

impl Input {
    pub fn unread(&self) -> &[u8] {
        &self.bytes[self.start..self.end]
    }

    pub fn consume(&mut self, count: usize) {
        self.start += count;
    }

    pub fn is_full(&self) -> bool {
        self.end - self.start == LARGE
    }

    /// Reads more, and gives 0 at the end of the stream. It must not be [full](Self::is_full).
    pub fn poll_fill(
        &mut self,
        stream: &mut (impl AsyncRead + Unpin),
        cx: &mut Context<'_>,
    ) -> Poll<io::Result<usize>> {
        if self.end == self.bytes.len() {
            self.bytes.resize((2 * self.end).clamp(SMALL, LARGE), 0);
        }
        if self.start > 0 {
            self.bytes.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
        }
        let mut room = ReadBuf::new(&mut self.bytes[self.end..]);
        ready!(Pin::new(stream).poll_read(cx, &mut room))?;
        self.end += room.filled().len();
        Poll::Ready(Ok(room.filled().len()))
    }

    /// Gives back the memory that a large message took.
    pub fn shrink(&mut self) {
        if self.bytes.len() > SMALL && self.start == self.end {
            *self = Self::default();
        }
    }
}

/// It keeps what it has written, so that a small request can go to another connection.
#[derive(Default)]
pub struct Output {
    bytes: Vec<u8>,
    written: usize,
    has_forgotten: bool,
}

impl Output {
    pub fn put(&mut self, parts: &[&[u8]]) {
        parts.iter().for_each(|part| self.bytes.extend_from_slice(part));
    }

    pub fn field(&mut self, name: &str, value: &[u8]) {
        self.put(&[name.as_bytes(), b": ", value, b"\r\n"]);
    }

    pub fn format(&mut self, text: std::fmt::Arguments<'_>) {
        self.bytes.write_fmt(text).expect("a vector takes any bytes");
    }

    pub fn is_written(&self) -> bool {
        self.written == self.bytes.len()
    }

    /// Takes the next byte as written.
    pub fn skip_byte(&mut self) {
        self.written += 1;
    }

    /// Writes all that waits, and adds the bytes that went to `moved`.
    pub fn poll_write(
        &mut self,
        stream: &mut (impl AsyncWrite + Unpin),
        moved: &mut usize,
        cx: &mut Context<'_>,
    ) -> Poll<io::Result<()>> {
        while !self.is_written() {
            let rest = &self.bytes[self.written..];
            let count = ready!(Pin::new(&mut *stream).poll_write(cx, rest))?;
            if count == 0 {
                return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
            }
            self.written += count;
            *moved += count;
        }
        Pin::new(stream).poll_flush(cx)
    }

    /// Forgets what has been written, if that is much. Nothing may be waiting.
    pub fn make_room(&mut self) {
        if self.written >= LARGE / 2 {
            self.bytes.clear();
            (self.written, self.has_forgotten) = (0, true);
        }
    }

    /// Goes back to the first byte, if it still has that.
    pub fn rewind(&mut self) -> bool {
        self.written = 0;
        !self.has_forgotten
    }

    /// Empties it for the next message.
    pub fn reset(&mut self) {
        self.bytes.clear();
        self.bytes.shrink_to(SMALL);
        (self.written, self.has_forgotten) = (0, false);
    }

    #[cfg(test)]
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }
}
