//! What a worker process prints for the daemon's log, and for its tasks' logs.

use std::io::ErrorKind;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::net::unix::pipe::Receiver;

use super::lines::Lines;
use crate::daemon::handler::capture::{Captured, MAX_STDERR, read_pending, reserve_read};
use crate::daemon::live::{Logs, Stream, Writer};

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

/// What a worker has printed for one task. It costs nothing until there is something.
pub struct TaskLog {
    attempt: u32,
    kept: Captured,
    live: Option<Writer>,
}

impl TaskLog {
    pub fn new(attempt: u32) -> Self {
        Self { attempt, kept: Captured::default(), live: None }
    }

    pub fn write(&mut self, logs: &Logs, id: &str, text: &[u8]) {
        self.live.get_or_insert_with(|| logs.writer(id, self.attempt)).write(Stream::Stderr, text);
        self.kept.bytes.extend_from_slice(text);
        if self.kept.bytes.len() > 2 * MAX_STDERR {
            self.kept.keep_last(MAX_STDERR);
            self.kept.bytes.shrink_to(2 * MAX_STDERR);
        }
    }

    pub fn finish(self) -> Captured {
        self.kept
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

    /// Returns once there may be something to read.
    pub async fn readable(&self) -> bool {
        self.pipe.readable().await.is_ok()
    }

    /// Reads some of what has come, and shows it to `heard`. Says whether more can come.
    pub fn read(&self, heard: impl FnOnce(&[u8])) -> bool {
        let read = self.absorb(heard, |buffer| {
            reserve_read(buffer, MAX_LOGGED);
            self.pipe.try_read_buf(buffer)
        });
        read.map_or_else(|error| error.kind() == ErrorKind::WouldBlock, |count| count > 0)
    }

    /// Reads all that has come, even if the runtime has yet to notice it.
    pub fn catch_up(&self, heard: impl FnOnce(&[u8])) {
        self.absorb(heard, |buffer| read_pending(&self.pipe, buffer));
    }

    /// Forgets what has been read so far.
    pub fn clear(&self) {
        self.seen.lock().1 = Captured::default();
    }

    /// The end of what was written since the last [`clear`](Self::clear).
    pub fn tail(&self) -> Captured {
        self.catch_up(|_| ());
        self.seen.lock().1.clone()
    }

    /// Logs the last words of a process that has ended.
    pub fn finish(&self, heard: impl FnOnce(&[u8])) {
        self.catch_up(heard);
        self.seen.lock().0.close();
        self.absorb(|_| (), |_| ());
    }

    fn absorb<T>(&self, heard: impl FnOnce(&[u8]), read: impl FnOnce(&mut Vec<u8>) -> T) -> T {
        let (lines, tail) = &mut *self.seen.lock();
        let known = lines.buffer.len();
        let result = read(&mut lines.buffer);
        if let new @ [_, ..] = &lines.buffer[known..] {
            heard(new);
            tail.bytes.extend_from_slice(new);
            tail.keep_last(MAX_STDERR);
        }
        while let Some(line) = lines.pop() {
            self.log.line(line.text);
        }
        result
    }
}
