//! The end of what each running task has printed.
//!
//! A writer only appends, and drops the oldest bytes. Readers come to look, each with a cursor of
//! its own, so a writer never waits for one or wakes one.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

/// The bytes kept of a log that nobody reads, and the most that one look returns.
pub const TAIL: usize = 64 << 10;
/// The bytes kept of a log that somebody reads, so that a burst between two looks is not lost.
const WATCHED: usize = 1 << 20;
/// The bytes of all logs. Past half of it, each log that grows keeps only an equal share.
const TOTAL: usize = 32 << 20;
/// The most bytes that are dropped as one.
const BLOCK: usize = 4 << 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Stream {
    Stdout,
    Stderr,
}

/// Something that a task printed.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Chunk {
    /// Counts from 1.
    pub attempt: u32,
    pub stream: Stream,
    /// It need not end with a line. Bytes that are not UTF-8 have become U+FFFD.
    pub text: String,
    /// The bytes just before it that were no longer kept.
    pub skipped: u64,
}

/// How far a reader has come in one log.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Cursor {
    position: u64,
    /// The attempt that it has read to the end, or 0 while more of that may come.
    pub finished: u32,
}

/// What one look found.
#[derive(Debug, Serialize, Deserialize)]
pub struct Piece {
    /// Tells this log from the same task's log on another machine.
    pub log: u64,
    pub next: Cursor,
    pub chunks: Vec<Chunk>,
    pub has_more: bool,
}

#[derive(Clone, Default)]
pub struct Logs(Arc<AllLogs>);

#[derive(Default)]
struct AllLogs {
    by_task: Mutex<HashMap<Arc<str>, Arc<Mutex<Log>>>>,
    /// How many logs there are, and their memory.
    count: AtomicUsize,
    size: AtomicUsize,
}

/// It lasts while it has a writer or a reader, and so through a task's retries if it is followed.
#[derive(Default)]
struct Log {
    name: u64,
    blocks: VecDeque<Block>,
    /// The bytes ever written, and the memory of those that are kept.
    written: u64,
    size: usize,
    last_attempt: u32,
    writers: usize,
    readers: usize,
}

struct Block {
    position: u64,
    source: (u32, Stream),
    bytes: Vec<u8>,
}

impl Block {
    fn size(&self) -> usize {
        self.bytes.capacity() + 2 * size_of::<Self>()
    }
}

impl Logs {
    pub fn writer(&self, id: &str, attempt: u32) -> Writer {
        let hold = self.hold(id, |log| &mut log.writers);
        hold.log.lock().last_attempt = attempt;
        Writer { hold, attempt }
    }

    /// Keeps what the task prints from now on, even if it has yet to start.
    pub fn watch(&self, id: &str) -> Watch {
        Watch(self.hold(id, |log| &mut log.readers))
    }

    fn hold(&self, id: &str, users: fn(&mut Log) -> &mut usize) -> Hold {
        let (id, mut by_task) = (Arc::<str>::from(id), self.0.by_task.lock());
        let new = || Arc::new(Mutex::new(Log { name: fastrand::u64(..), ..Log::default() }));
        let log = by_task.entry(id.clone()).or_insert_with(new).clone();
        *users(&mut log.lock()) += 1;
        self.0.count.store(by_task.len(), Relaxed);
        Hold { all: self.0.clone(), id, log, users }
    }
}

struct Hold {
    all: Arc<AllLogs>,
    id: Arc<str>,
    log: Arc<Mutex<Log>>,
    /// The count that it is one of.
    users: fn(&mut Log) -> &mut usize,
}

impl Drop for Hold {
    fn drop(&mut self) {
        let (mut by_task, mut log) = (self.all.by_task.lock(), self.log.lock());
        *(self.users)(&mut log) -= 1;
        if log.writers + log.readers == 0 {
            by_task.remove(&self.id);
            self.all.count.store(by_task.len(), Relaxed);
            self.all.size.fetch_sub(log.size, Relaxed);
        }
    }
}

/// One attempt's way into its task's log. Dropping it says that the attempt prints no more.
pub struct Writer {
    hold: Hold,
    attempt: u32,
}

impl Writer {
    pub fn write(&self, stream: Stream, bytes: &[u8]) {
        let (all, log) = (&self.hold.all, &mut *self.hold.log.lock());
        let (before, own) = (log.size, if log.readers > 0 { WATCHED } else { TAIL });
        let others = all.size.load(Relaxed) - before;
        let share = if others > TOTAL / 2 { TOTAL / 2 / all.count.load(Relaxed) } else { own };
        let limit = own.min(share).min(TOTAL.saturating_sub(others));
        for part in bytes.chunks(BLOCK) {
            log.append((self.attempt, stream), part);
            while log.size > limit {
                log.size -= log.blocks.pop_front().expect("only blocks have a size").size();
            }
        }
        all.size.fetch_add(log.size.wrapping_sub(before), Relaxed);
    }
}

impl Log {
    fn append(&mut self, source: (u32, Stream), bytes: &[u8]) {
        match self.blocks.back_mut() {
            Some(last) if last.source == source && last.bytes.len() + bytes.len() <= BLOCK => {
                self.size -= last.size();
                last.bytes.reserve_exact(bytes.len());
                last.bytes.extend_from_slice(bytes);
            }
            _ => {
                self.blocks.push_back(Block { position: self.written, source, bytes: bytes.into() })
            }
        }
        self.size += self.blocks.back().map_or(0, Block::size);
        self.written += bytes.len() as u64;
    }
}

/// A reader's way into a task's log.
pub struct Watch(Hold);

impl Watch {
    pub fn name(&self) -> u64 {
        self.0.log.lock().name
    }

    /// Whether an attempt is printing on this machine.
    pub fn is_written(&self) -> bool {
        self.0.log.lock().writers > 0
    }

    /// What has come after the cursor or, with none, the end of the log. `None` if nothing is new.
    pub fn look(&self, cursor: Option<Cursor>) -> Option<Piece> {
        let log = self.0.log.lock();
        let first = log.blocks.front().map_or(log.written, |block| block.position);
        let known = cursor.unwrap_or_default();
        let wanted = cursor.map_or(log.written.saturating_sub(TAIL as u64), |it| it.position);
        let from = wanted.clamp(first, log.written);
        let mut to = log.written.min(from + TAIL as u64);
        let mut runs: Vec<((u32, Stream), Vec<u8>)> = Vec::new();
        let ends_before = |block: &Block| block.position + block.bytes.len() as u64 <= from;
        let blocks = log.blocks.range(log.blocks.partition_point(ends_before)..);
        for Block { position, source, bytes } in blocks.take_while(|block| block.position < to) {
            let offset = |at: u64| bytes.len().min(at.saturating_sub(*position) as usize);
            let bytes = &bytes[offset(from)..offset(to)];
            match runs.last_mut() {
                Some((last, run)) if last == source => run.extend_from_slice(bytes),
                _ => runs.push((*source, bytes.into())),
            }
        }
        let (name, has_more) = (log.name, to < log.written);
        let finished = if has_more || log.writers > 0 { 0 } else { log.last_attempt };
        drop(log);

        if let Some((_, last)) = runs.last_mut().filter(|_| finished == 0) {
            let unfinished = unfinished_character(last);
            last.truncate(last.len() - unfinished);
            to -= unfinished as u64;
        }
        let mut skipped = from.saturating_sub(known.position);
        // Bytes that were dropped are reported with the next text, so the cursor waits for that.
        let position = if to > from { to } else { known.position };
        let finished = if position == to { finished } else { 0 };
        let chunks = runs.into_iter().filter(|(_, bytes)| !bytes.is_empty());
        let chunks = chunks.map(|((attempt, stream), bytes)| {
            let text = String::from_utf8_lossy(&bytes).into_owned();
            Chunk { attempt, stream, text, skipped: std::mem::take(&mut skipped) }
        });
        let next = Cursor { position, finished };
        (next != known).then(|| Piece { log: name, next, chunks: chunks.collect(), has_more })
    }
}

/// How many bytes at the end are the start of a character whose rest has yet to come.
fn unfinished_character(bytes: &[u8]) -> usize {
    let end = &bytes[bytes.len().saturating_sub(3)..];
    let invalid = end.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
    let is_unfinished = str::from_utf8(invalid).is_err_and(|error| error.error_len().is_none());
    if is_unfinished { invalid.len() } else { 0 }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::daemon::seeded::seeded;

    fn read(watch: &Watch, cursor: &mut Option<Cursor>) -> Vec<Chunk> {
        let look = || watch.look(*cursor).inspect(|piece| *cursor = Some(piece.next));
        std::iter::from_fn(look).flat_map(|piece| piece.chunks).collect()
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_reader_gets_the_text_whole_however_writes_and_looks_fall(
            text in "[aé€😀\n]{0,300}",
            steps in vec((1..9_usize, any::<bool>()), 1..50),
        ) {
            let logs = Logs::default();
            let (watch, writer) = (logs.watch("t"), logs.writer("t", 1));
            let (mut rest, mut cursor, mut got) = (text.as_bytes(), None, Vec::new());
            for (size, looks) in steps {
                writer.write(Stream::Stderr, rest.split_off(..size.min(rest.len())).unwrap());
                got.extend(if looks { read(&watch, &mut cursor) } else { Vec::new() });
            }
            writer.write(Stream::Stderr, rest);
            drop(writer);
            got.extend(read(&watch, &mut cursor));
            prop_assert_eq!(String::from_iter(got.into_iter().map(|chunk| chunk.text)), text);
            prop_assert_eq!(cursor.unwrap().finished, 1);
        }
    }

    #[test]
    fn a_reader_that_falls_behind_is_told_how_much_it_missed() {
        let logs = Logs::default();
        let (watch, writer) = (logs.watch("t"), logs.writer("t", 1));
        writer.write(Stream::Stdout, &vec![b'x'; 3 * WATCHED]);
        let chunks = read(&watch, &mut Some(Cursor::default()));
        let kept: usize = chunks.iter().map(|chunk| chunk.text.len()).sum();
        assert!((WATCHED / 2..=WATCHED).contains(&kept), "{kept}");
        assert_eq!(chunks[0].skipped as usize + kept, 3 * WATCHED);
    }

    #[test]
    fn all_logs_share_one_bound_which_leaves_room_for_latecomers() {
        let logs = Logs::default();
        let writers = Vec::from_iter((0..2000).map(|id| logs.writer(&id.to_string(), 1)));
        for writer in &writers {
            writer.write(Stream::Stderr, &[b'x'; 2 * TAIL]);
            assert!(logs.0.size.load(Relaxed) <= TOTAL);
        }
        assert!(!read(&logs.watch("1999"), &mut None).is_empty());
        drop(writers);
        assert_eq!((logs.0.size.load(Relaxed), logs.0.by_task.lock().len()), (0, 0));
    }
}
