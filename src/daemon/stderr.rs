//! Writes the log to stderr without ever waiting for whoever reads it.
//!
//! Lines pass through a bounded buffer to a thread of their own. While the buffer is full they are
//! dropped and counted.

use std::io::{self, Write};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use rustix::fs::FileType;
use rustix::io::Errno;

/// The most bytes that wait. As many again may be on their way out.
const MAX_BUFFERED: usize = 1 << 20;
/// How long the last lines get to reach a reader when the daemon exits.
const LAST_LINES: Duration = Duration::from_millis(500);

struct Buffer {
    lines: Vec<u8>,
    /// Whether the thread has taken lines that it has not yet written.
    writing: bool,
    dropped: u64,
}

static BUFFER: Mutex<Buffer> = Mutex::new(Buffer { lines: Vec::new(), writing: false, dropped: 0 });
static CHANGED: Condvar = Condvar::new();

/// Takes one whole line in each write.
#[derive(Clone, Copy)]
pub enum LogWriter {
    /// A file has no reader to wait for, and gets even the last line before a crash.
    Direct,
    Buffered,
}

impl LogWriter {
    pub fn start() -> io::Result<Self> {
        let kind =
            rustix::fs::fstat(io::stderr()).map(|stat| FileType::from_raw_mode(stat.st_mode));
        if kind == Ok(FileType::RegularFile) {
            return Ok(Self::Direct);
        }
        std::thread::Builder::new().name("hotpool-log".into()).spawn(drain)?;
        Ok(Self::Buffered)
    }
}

impl Write for LogWriter {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        match self {
            Self::Direct => {
                if !write_out(line) {
                    BUFFER.lock().dropped += 1;
                }
            }
            Self::Buffered => {
                let mut buffer = BUFFER.lock();
                if buffer.lines.len() + line.len() > MAX_BUFFERED {
                    buffer.dropped += 1;
                } else {
                    buffer.lines.extend_from_slice(line);
                }
                CHANGED.notify_all();
            }
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The lines that have been dropped since the daemon started.
pub fn dropped() -> u64 {
    BUFFER.lock().dropped
}

/// Gives a reader a moment to take the last lines.
pub fn flush() {
    let unwritten = |buffer: &mut Buffer| buffer.writing || !buffer.lines.is_empty();
    CHANGED.wait_while_for(&mut BUFFER.lock(), unwritten, LAST_LINES);
}

fn drain() {
    let mut reported = 0;
    loop {
        let mut buffer = BUFFER.lock();
        buffer.writing = false;
        CHANGED.notify_all();
        CHANGED.wait_while(&mut buffer, |buffer| buffer.lines.is_empty());
        buffer.writing = true;
        let (lines, dropped) = (std::mem::take(&mut buffer.lines), buffer.dropped);
        drop(buffer);
        let lost = dropped - std::mem::replace(&mut reported, dropped);
        if lost > 0 {
            // The buffer has just been emptied, so there is room for this, and it marks the gap.
            tracing::warn!("{lost} log lines were dropped, since stderr was not read fast enough");
        }
        // Line by line, so that another writer to the same pipe cannot split one.
        let failed = lines.split_inclusive(|byte| *byte == b'\n').filter(|line| !write_out(line));
        let failed = failed.count() as u64;
        BUFFER.lock().dropped += failed;
        // A reader that has gone cannot be told.
        reported += failed;
    }
}

/// Says whether the line was written. It takes no lock, unlike the standard library's `Stderr`.
fn write_out(mut line: &[u8]) -> bool {
    while !line.is_empty() {
        match rustix::io::write(io::stderr(), line) {
            Ok(written) => line = &line[written..],
            Err(Errno::AGAIN | Errno::INTR) => std::thread::sleep(Duration::from_millis(10)),
            Err(_) => return false,
        }
    }
    true
}
