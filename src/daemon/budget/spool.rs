//! A queue of bytes, in memory while the budget allows and in a file after that.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, BufWriter, Seek, SeekFrom, Write};
use std::mem;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;

use super::memory::{Budget, Charge, Permit, Priority, SpillError};

/// The size of a spool's pieces. A spool that holds no more than this needs no budget and no file.
pub const BLOCK: usize = 8 * 1024;

/// Something to put in a spool. It writes itself, so that it is never encoded outside the budget.
pub trait Content: Send + 'static {
    fn write_to(&self, writer: &mut impl Write) -> io::Result<()>;
}

impl Content for Bytes {
    fn write_to(&self, writer: &mut impl Write) -> io::Result<()> {
        writer.write_all(self)
    }
}

impl<C: Content> Content for Vec<C> {
    fn write_to(&self, writer: &mut impl Write) -> io::Result<()> {
        self.iter().try_for_each(|content| content.write_to(writer))
    }
}

impl<C: Content + Sync> Content for Arc<C> {
    fn write_to(&self, writer: &mut impl Write) -> io::Result<()> {
        C::write_to(self, writer)
    }
}

#[derive(Debug)]
pub struct Spool {
    pub(super) budget: &'static Budget,
    /// The oldest bytes.
    memory: Blocks,
    spill: Option<Spill>,
}

impl Spool {
    pub fn new(budget: &'static Budget, priority: Priority) -> Self {
        let (full, last, charge) = (VecDeque::new(), Vec::new(), budget.no_charge());
        Self { budget, memory: Blocks { full, last, charge, priority }, spill: None }
    }

    pub fn len(&self) -> usize {
        let spilled = self.spill.as_ref().map_or(0, |spill| spill.unread.end - spill.unread.start);
        self.memory.len() + spilled as usize
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The space that it takes, which counts the part of its file that has been read.
    pub fn size(&self) -> usize {
        self.memory.len() + self.spill.as_ref().map_or(0, |spill| spill.unread.end as usize)
    }

    /// Adds all of `content`, or else none of it.
    pub async fn push(&mut self, content: impl Content) -> Result<(), SpillError> {
        if self.spill.is_none() {
            let before = self.memory.len();
            if content.write_to(&mut self.memory).is_ok() {
                return Ok(());
            }
            self.memory.truncate(before);
        }
        // Boxed, so that the usual case does not pay for the size of this one.
        Box::pin(self.push_to_file(content)).await
    }

    async fn push_to_file(&mut self, content: impl Content) -> Result<(), SpillError> {
        let budget = self.budget;
        let file = self.spill.as_ref().map(|spill| spill.file.clone());
        let start = self.spill.as_ref().map_or(0, |spill| spill.unread.end);
        let write = move || {
            let file = file.map_or_else(|| budget.create_file().map(Arc::new), Ok)?;
            budget.check_space(&file)?;
            let mut writer = BufWriter::with_capacity(8 * BLOCK, file.clone());
            writer.seek(SeekFrom::Start(start))?;
            content.write_to(&mut writer)?;
            Ok((file, writer.stream_position()?))
        };
        let (file, end) = budget.on_disk(write).await?;
        budget.spilled.fetch_add(end - start, Relaxed);
        self.spill.get_or_insert_with(|| Spill { budget, file, unread: 0..0 }).unread.end = end;
        Ok(())
    }

    /// Takes up to a [`BLOCK`] of the oldest bytes.
    pub async fn pop(&mut self) -> Result<Option<Vec<u8>>, SpillError> {
        if let Some(block) = self.memory.pop() {
            return Ok(Some(block));
        }
        let Some(spill) = &mut self.spill else { return Ok(None) };
        let block = spill.read(Vec::new(), BLOCK).await?;
        spill.unread.start += block.len() as u64;
        self.spill.take_if(|spill| spill.unread.is_empty());
        Ok(Some(block))
    }

    /// Takes everything, if that is no more than a [`BLOCK`] and is in memory.
    pub fn take_small(&mut self) -> Option<Vec<u8>> {
        let is_small = self.spill.is_none() && self.memory.full.is_empty();
        is_small.then(|| mem::take(&mut self.memory.last))
    }

    /// Everything, and a permit for so many `copies` of it unless it is small.
    pub async fn load(mut self, copies: usize) -> Result<(Vec<u8>, Option<Permit>), SpillError> {
        if let Some(small) = self.take_small() {
            return Ok((small, None));
        }
        let permit = self.budget.permit(copies * self.len()).await;
        Ok((self.to_vec().await?, Some(permit)))
    }

    /// A copy of everything. The caller has a charge or a permit for it.
    pub async fn to_vec(&self) -> Result<Vec<u8>, SpillError> {
        let mut bytes = Vec::with_capacity(self.len());
        let blocks = self.memory.full.iter().chain([&self.memory.last]);
        blocks.for_each(|block| bytes.extend_from_slice(block));
        match &self.spill {
            Some(spill) => spill.read(bytes, usize::MAX).await,
            None => Ok(bytes),
        }
    }
}

#[derive(Debug)]
struct Blocks {
    /// Each has [`BLOCK`] bytes, and is charged.
    full: VecDeque<Vec<u8>>,
    last: Vec<u8>,
    charge: Charge,
    priority: Priority,
}

impl Blocks {
    fn len(&self) -> usize {
        self.full.len() * BLOCK + self.last.len()
    }

    fn grow_and_write(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            bytes = &bytes[self.write(bytes)?..];
        }
        Ok(())
    }

    fn truncate(&mut self, len: usize) {
        while self.full.len() * BLOCK >= len
            && let Some(block) = self.full.pop_back()
        {
            self.last = block;
        }
        self.last.truncate(len - self.full.len() * BLOCK);
        self.charge.shrink_to(self.full.len() * BLOCK);
    }

    fn pop(&mut self) -> Option<Vec<u8>> {
        let block = self.full.pop_front().unwrap_or_else(|| mem::take(&mut self.last));
        self.charge.shrink_to(self.full.len() * BLOCK);
        Some(block).filter(|block| !block.is_empty())
    }
}

impl Write for Blocks {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.last.len() == BLOCK {
            if !self.charge.try_grow(BLOCK, self.priority) {
                return Err(io::ErrorKind::OutOfMemory.into());
            }
            self.full.push_back(mem::replace(&mut self.last, Vec::with_capacity(BLOCK)));
        }
        let fits = bytes.len().min(BLOCK - self.last.len());
        let len = self.last.len() + fits;
        if len > self.last.capacity() {
            // A vector that doubled by itself could pass the size of a block.
            self.last.reserve_exact(len.next_power_of_two().max(256) - self.last.len());
        }
        self.last.extend_from_slice(&bytes[..fits]);
        Ok(fits)
    }

    /// JSON comes a few bytes at a time, which nearly always fit.
    #[inline]
    fn write_all(&mut self, bytes: &[u8]) -> io::Result<()> {
        if bytes.len() > self.last.capacity() - self.last.len() {
            return self.grow_and_write(bytes);
        }
        self.last.extend_from_slice(bytes);
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[derive(Debug)]
struct Spill {
    budget: &'static Budget,
    file: Arc<File>,
    unread: Range<u64>,
}

impl Spill {
    /// Appends up to `most` of the unread bytes to `bytes`.
    async fn read(&self, mut bytes: Vec<u8>, most: usize) -> Result<Vec<u8>, SpillError> {
        let (file, Range { start, end }) = (self.file.clone(), self.unread.clone());
        let read = move || {
            let before = bytes.len();
            bytes.resize(before + most.min((end - start) as usize), 0);
            file.read_exact_at(&mut bytes[before..], start).map(|()| bytes)
        };
        self.budget.on_disk(read).await
    }
}

impl Drop for Spill {
    fn drop(&mut self) {
        self.budget.spilled.fetch_sub(self.unread.end, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::daemon::seeded::seeded;

    /// Leaves `blocks` of the memory that clients may use.
    fn leave(budget: &'static Budget, blocks: usize) -> Charge {
        let mut taken = budget.no_charge();
        let _left = budget.try_charge(blocks * BLOCK, Priority::Client);
        while taken.try_grow(BLOCK, Priority::Client) {}
        taken
    }

    #[tokio::test]
    async fn a_push_that_can_go_nowhere_leaves_the_spool_as_it_was() {
        let budget = Budget::new("/nonexistent".into());
        let _taken = leave(budget, 1);
        let mut spool = Spool::new(budget, Priority::Client);
        spool.push(Bytes::from("kept")).await.unwrap();
        spool.push(Bytes::from(vec![0; 2 * BLOCK])).await.unwrap_err();
        assert_eq!(spool.take_small().unwrap(), b"kept");
        assert!(budget.try_charge(BLOCK, Priority::Client).is_some());
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, ..seeded() })]

        #[test]
        fn bytes_come_out_as_they_went_in_however_little_memory_there_is(
            blocks in 0..6usize,
            pushes in prop::collection::vec(
                prop::option::of(prop_oneof![0..9usize, Just(BLOCK), 0..3 * BLOCK]),
                0..24,
            ),
        ) {
            let budget = Budget::new(std::env::temp_dir());
            let _taken = leave(budget, blocks);
            let (mut random, mut expected) = (fastrand::Rng::with_seed(1), Vec::new());
            tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(async {
                let mut spool = Spool::new(budget, Priority::Client);
                for push in pushes {
                    if let Some(len) = push {
                        let mut bytes = vec![0; len];
                        random.fill(&mut bytes);
                        expected.extend_from_slice(&bytes);
                        spool.push(Bytes::from(bytes)).await.unwrap();
                    } else if let Some(block) = spool.pop().await.unwrap() {
                        assert!(block.capacity() <= BLOCK && expected.starts_with(&block));
                        expected.drain(..block.len());
                    } else {
                        assert!(expected.is_empty());
                    }
                    assert!(spool.memory.full.len() <= blocks);
                    assert!(spool.len() == expected.len() && spool.to_vec().await.unwrap() == expected);
                }
            });
            prop_assert_eq!(budget.spilled.load(Relaxed), 0);
            prop_assert!(budget.try_charge(blocks * BLOCK, Priority::Client).is_some());
        }
    }
}
