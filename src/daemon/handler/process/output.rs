//! What a worker process prints.

use std::convert::Infallible;
use std::io::ErrorKind;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe::Receiver;

use super::protocol::{Line, Lines};
use crate::daemon::handler::capture::{Captured, MAX_STDERR, read_pending, reserve_read};

/// The bytes of a line that reach the log.
const MAX_LOGGED: usize = 4096;

/// The buffer that an idle worker may keep.
pub const IDLE_BUFFER: usize = 16 * 1024;

/// Names one process in the log.
#[derive(Clone)]
pub struct Log {
    pub pool: Arc<str>,
    pub pid: i32,
}

impl Log {
    pub fn line(&self, line: Line<'_>) {
        let text = &line.text[..line.text.len().min(MAX_LOGGED)];
        let text = printable(text.trim_ascii_end());
        if !text.is_empty() {
            tracing::info!(pool = &*self.pool, pid = self.pid, "{}: worker: {text}", self.pool);
        }
    }
}

/// Spells out control characters, so that a worker's text cannot drive a terminal.
pub fn printable(bytes: &[u8]) -> String {
    let mut text = String::new();
    for character in String::from_utf8_lossy(bytes).chars() {
        match character {
            '\n' | '\t' => text.push(character),
            _ if character.is_control() => text.extend(character.escape_default()),
            _ => text.push(character),
        }
    }
    text
}

/// A worker's stdout, read by whoever holds the worker.
pub struct Stdout {
    pipe: Receiver,
    lines: Lines,
    log: Log,
}

impl Stdout {
    pub fn new(pipe: Receiver, max_line: usize, log: Log) -> Self {
        Self { pipe, lines: Lines::new(max_line), log }
    }

    /// Logs lines until `pick` takes one. `None` at the end of the pipe. Safe to cancel.
    pub async fn find<T>(&mut self, pick: impl Fn(Line<'_>) -> Option<T>) -> Option<T> {
        loop {
            if let Some(found) = self.find_in_buffer(&pick) {
                return Some(found);
            }
            reserve_read(&mut self.lines.buffer, self.lines.limit);
            self.pipe.read_buf(&mut self.lines.buffer).await.ok().filter(|&count| count > 0)?;
        }
    }

    /// As [`find`](Self::find), among the last words of a process that has ended.
    pub fn find_last<T>(&mut self, pick: impl Fn(Line<'_>) -> Option<T>) -> Option<T> {
        read_pending(&self.pipe, &mut self.lines.buffer);
        self.lines.close();
        self.find_in_buffer(&pick)
    }

    fn find_in_buffer<T>(&mut self, pick: &impl Fn(Line<'_>) -> Option<T>) -> Option<T> {
        while let Some(line) = self.lines.pop() {
            if let Some(found) = pick(line) {
                self.lines.relax(IDLE_BUFFER);
                return Some(found);
            }
            self.log.line(line);
        }
        None
    }

    /// Logs every line.
    pub async fn pump(&mut self) -> Infallible {
        self.find(|_| None::<()>).await;
        std::future::pending().await
    }
}

/// A worker's stderr: logged as it comes, with its end kept for a task that fails.
pub struct Stderr {
    pipe: Receiver,
    seen: Mutex<(Lines, Captured)>,
    log: Log,
}

impl Stderr {
    pub fn new(pipe: Receiver, log: Log) -> Self {
        Self { pipe, seen: Mutex::new((Lines::new(MAX_LOGGED), Captured::default())), log }
    }

    pub async fn pump(&self) -> Infallible {
        while self.pipe.readable().await.is_ok() {
            let read = self.absorb(|buffer| {
                reserve_read(buffer, MAX_LOGGED);
                self.pipe.try_read_buf(buffer)
            });
            match read {
                Ok(1..) => tokio::task::coop::consume_budget().await,
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Ok(0) | Err(_) => break,
            }
        }
        std::future::pending().await
    }

    /// Forgets what has been read so far.
    pub fn clear(&self) {
        self.seen.lock().1 = Captured::default();
    }

    /// The end of what was written since the last [`clear`](Self::clear).
    pub fn tail(&self) -> Captured {
        self.absorb(|buffer| read_pending(&self.pipe, buffer));
        self.seen.lock().1.clone()
    }

    /// Logs the last words of a process that has ended.
    pub fn finish(&self) {
        self.absorb(|buffer| read_pending(&self.pipe, buffer));
        self.seen.lock().0.close();
        self.absorb(|_| ());
    }

    fn absorb<T>(&self, read: impl FnOnce(&mut Vec<u8>) -> T) -> T {
        let (lines, tail) = &mut *self.seen.lock();
        let known = lines.buffer.len();
        let result = read(&mut lines.buffer);
        tail.bytes.extend_from_slice(&lines.buffer[known..]);
        tail.keep_last(MAX_STDERR);
        while let Some(line) = lines.pop() {
            self.log.line(line);
        }
        result
    }
}
