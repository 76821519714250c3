//! Cuts a stream of bytes into lines, and keeps an unfinished one within the budget.

use std::mem;

use bytes::{Buf, Bytes};

use crate::daemon::budget::{Budget, Priority, Spool};
use crate::daemon::wire::{Code, Problem};

pub enum Line {
    Short(Bytes),
    Long(Spool),
}

pub struct Lines {
    budget: &'static Budget,
    longest: usize,
    chunk: Bytes,
    /// The start of a line that began in an earlier chunk.
    partial: Spool,
    /// Within a line that has been refused.
    skipping: bool,
    /// The number of the line that is being read, from 1.
    pub number: u64,
}

impl Lines {
    pub fn new(budget: &'static Budget, longest: usize) -> Self {
        let partial = Spool::new(budget, Priority::Client);
        Self { budget, longest, chunk: Bytes::new(), partial, skipping: false, number: 1 }
    }

    /// Takes the next chunk, once the lines of the last are used up.
    pub fn feed(&mut self, chunk: Bytes) {
        self.chunk = chunk;
    }

    /// The next line and its number, or `None` if that takes another chunk. A line that is too
    /// long is refused as soon as that is known.
    pub async fn next(&mut self) -> Option<(u64, Result<Line, Problem>)> {
        while !self.chunk.is_empty() {
            let (number, end) = (self.number, memchr::memchr(b'\n', &self.chunk));
            let piece = self.chunk.split_to(end.unwrap_or(self.chunk.len()));
            let line = match self.skipping {
                true => None,
                false => self.add(piece, end.is_some()).await.transpose(),
            };
            if matches!(line, Some(Err(_))) {
                self.take_partial();
                self.skipping = true;
            }
            if end.is_some() {
                self.chunk.advance(1);
                (self.number, self.skipping) = (number + 1, false);
            }
            if let Some(line) = line {
                return Some((number, line));
            }
        }
        // Even an empty slice would keep the connection's buffer from being used again.
        self.chunk = Bytes::new();
        None
    }

    async fn add(&mut self, piece: Bytes, ends_line: bool) -> Result<Option<Line>, Problem> {
        if self.partial.len() + piece.len() > self.longest {
            let detail = format!("the line is over {} bytes long", self.longest);
            return Err(Problem::new(Code::TooLarge, detail));
        }
        if ends_line && self.partial.is_empty() {
            return Ok(Some(Line::Short(piece)));
        }
        self.partial.push(piece).await?;
        Ok(ends_line.then(|| match self.partial.take_small() {
            Some(small) => Line::Short(small.into()),
            None => Line::Long(self.take_partial()),
        }))
    }

    fn take_partial(&mut self) -> Spool {
        mem::replace(&mut self.partial, Spool::new(self.budget, Priority::Client))
    }
}
