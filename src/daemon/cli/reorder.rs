//! Holds results that arrive out of turn until their turn comes: a few in memory, and the rest in
//! a temporary file.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

const MAX_IN_MEMORY: usize = 16 << 20;
/// With this much in the file, no more tasks should be submitted until it has emptied.
const FULL_FILE: u64 = 1 << 30;

enum Stored {
    InMemory(Vec<u8>),
    InFile { offset: u64, length: usize },
}

/// Each result is a small `T` and some bytes. Turns count from 0.
pub struct Reorder<T> {
    next: u64,
    held: BTreeMap<u64, (T, Stored)>,
    in_memory: usize,
    file: Option<File>,
    file_length: u64,
}

impl<T> Reorder<T> {
    pub fn new() -> Self {
        Self { next: 0, held: BTreeMap::new(), in_memory: 0, file: None, file_length: 0 }
    }

    pub fn insert(&mut self, turn: u64, head: T, bytes: Vec<u8>) -> io::Result<()> {
        let stored = if self.in_memory + bytes.len() <= MAX_IN_MEMORY || turn == self.next {
            self.in_memory += bytes.len();
            Stored::InMemory(bytes)
        } else {
            let file = match &self.file {
                Some(file) => file,
                None => self.file.insert(tempfile::tempfile()?),
            };
            let offset = self.file_length;
            file.write_all_at(&bytes, offset)?;
            self.file_length += bytes.len() as u64;
            Stored::InFile { offset, length: bytes.len() }
        };
        self.held.insert(turn, (head, stored));
        Ok(())
    }

    /// The result whose turn it is, if it has arrived.
    pub fn pop(&mut self) -> io::Result<Option<(T, Vec<u8>)>> {
        let Some((head, stored)) = self.held.remove(&self.next) else { return Ok(None) };
        self.next += 1;
        let bytes = match stored {
            Stored::InMemory(bytes) => {
                self.in_memory -= bytes.len();
                bytes
            }
            Stored::InFile { offset, length } => {
                let mut bytes = vec![0; length];
                let file = self.file.as_ref().expect("the file is kept while a result is held");
                file.read_exact_at(&mut bytes, offset)?;
                bytes
            }
        };
        if self.held.is_empty() {
            (self.file, self.file_length) = (None, 0);
        }
        Ok(Some((head, bytes)))
    }

    /// How many results have arrived, whether or not they are still held.
    pub fn arrived(&self) -> u64 {
        self.next + self.held.len() as u64
    }

    pub fn is_full(&self) -> bool {
        self.file_length >= FULL_FILE
    }
}
