//! Cuts what a worker prints into lines.

/// Splits a stream into lines, keeping at most `limit` bytes of each.
pub struct Lines {
    /// Append what is read here.
    pub buffer: Vec<u8>,
    /// Where the next line starts.
    start: usize,
    /// How much of it is known to hold no line break.
    searched: usize,
    /// Whether its head has been given out already, as too long.
    skipping: bool,
    pub limit: usize,
}

#[derive(Debug, Clone, Copy)]
pub struct Line<'a> {
    pub text: &'a [u8],
    /// Whether `text` is only the head of a line that was too long.
    pub cut: bool,
}

impl Lines {
    pub fn new(limit: usize) -> Self {
        Self { buffer: Vec::new(), start: 0, searched: 0, skipping: false, limit }
    }

    /// The next line, or `None` when more must be read.
    pub fn pop(&mut self) -> Option<Line<'_>> {
        loop {
            let (start, rest) = (self.start, &self.buffer[self.start..]);
            let found = memchr::memchr(b'\n', &rest[self.searched..]);
            let length = found.map_or(rest.len(), |at| self.searched + at);
            if found.is_none() && (length == 0 || length <= self.limit && !self.skipping) {
                self.buffer.drain(..start);
                (self.start, self.searched) = (0, length);
                return None;
            }
            (self.start, self.searched) = (start + length + usize::from(found.is_some()), 0);
            if !std::mem::replace(&mut self.skipping, found.is_none()) {
                let text = &self.buffer[start..start + length.min(self.limit)];
                return Some(Line { text, cut: length > self.limit });
            }
        }
    }

    /// Ends a last line that has no line break.
    pub fn close(&mut self) {
        if self.buffer[self.start..].last().is_some_and(|&last| last != b'\n') {
            self.buffer.push(b'\n');
        }
    }

    /// Gives back the memory of a long line.
    pub fn relax(&mut self, capacity: usize) {
        if self.start == self.buffer.len() {
            self.buffer.clear();
            self.start = 0;
            self.buffer.shrink_to(capacity);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::daemon::seeded::seeded;

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn lines_do_not_depend_on_how_reads_fall_and_memory_is_bounded(
            reads in vec(vec(prop_oneof![1 => Just(b'\n'), 9 => any::<u8>()], 0..40), 0..20),
            limit in 1..30_usize,
        ) {
            let (mut lines, mut got) = (Lines::new(limit), Vec::new());
            for read in reads.iter().map(Some).chain([None]) {
                match read {
                    Some(read) => lines.buffer.extend(read),
                    None => lines.close(),
                }
                while let Some(line) = lines.pop() {
                    got.push((line.text.to_vec(), line.cut));
                    lines.relax(0);
                }
                prop_assert!(lines.buffer.len() <= limit);
            }
            let stream = reads.concat();
            let expected = stream.split_inclusive(|&byte| byte == b'\n').map(|line| {
                let line = line.strip_suffix(b"\n").unwrap_or(line);
                (line[..line.len().min(limit)].to_vec(), line.len() > limit)
            });
            prop_assert_eq!(got, expected.collect::<Vec<_>>());
        }
    }
}
