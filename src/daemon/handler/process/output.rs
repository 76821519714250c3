//! What a worker process prints for the log.

use std::convert::Infallible;
use std::io::ErrorKind;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::net::unix::pipe::Receiver;

use super::lines::Lines;
use crate::daemon::handler::capture::{Captured, MAX_STDERR, read_pending, reserve_read};

/// The bytes of a line that reach the log.
const MAX_LOGGED: usize = 4096;

/// Names one process in the log.
#[derive(Clone)]
pub struct Log {
    pub pool: Arc<str>,
    pub pid: i32,
}

impl Log {
    pub fn line(&self, text: &[u8]) {
        let text = &text[..text.len().min(MAX_LOGGED)];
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
            self.log.line(line.text);
        }
        result
    }
}
