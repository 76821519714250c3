//! Bounds the memory of outputs on their way to callbacks, and to requests that wait for them.

use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::daemon::budget::counted;
use crate::daemon::task::Task;

/// An outcome up to this size is not counted, since its connection costs more.
const SMALL: usize = 4 << 10;
/// For the deliveries to all callbacks, and to one, so that a receiver that hangs leaves the others some.
const DELIVERIES: (usize, usize) = (36 << 20, 12 << 20);
/// A byte of output takes up to six in JSON, beside itself and a copy.
const MOST_GROWTH: usize = 8;
/// For outputs that are handed to waiting requests without a read.
const HANDED_OVER: usize = 8 << 20;
/// For small outcomes that wait for their first try at a callback, which then needs no read.
const AT_HAND: usize = 4 << 20;

pub struct OutcomeMemory {
    deliveries: Arc<Semaphore>,
    handed_over: Arc<Semaphore>,
    at_hand: Arc<Semaphore>,
}

/// An outcome that is on disk, and in memory too.
pub struct AtHand {
    pub task: Task,
    pub output: Bytes,
    _memory: OwnedSemaphorePermit,
}

/// One callback's part.
#[derive(Clone)]
pub struct CallbackMemory(Arc<Semaphore>);

/// The memory of one try at a delivery.
#[derive(Default)]
pub struct DeliveryMemory(Vec<OwnedSemaphorePermit>);

impl Default for OutcomeMemory {
    fn default() -> Self {
        let semaphore = |bytes| Arc::new(Semaphore::new(bytes));
        Self {
            deliveries: semaphore(DELIVERIES.0),
            handed_over: semaphore(HANDED_OVER),
            at_hand: semaphore(AT_HAND),
        }
    }
}

impl Default for CallbackMemory {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(DELIVERIES.1)))
    }
}

impl OutcomeMemory {
    /// Waits for the most that sending an outcome of this size can take.
    pub async fn for_delivery(&self, callback: &CallbackMemory, size: usize) -> DeliveryMemory {
        let (mut memory, bytes) = (DeliveryMemory::default(), DELIVERIES.1.min(MOST_GROWTH * size));
        if size > SMALL {
            for semaphore in [&callback.0, &self.deliveries] {
                memory.0.extend(semaphore.clone().acquire_many_owned(bytes as u32).await);
            }
        }
        memory
    }

    /// A copy of an outcome for its callback, if it is small and there is room.
    pub fn keep_at_hand(&self, task: &Task, output: &Bytes) -> Option<Box<AtHand>> {
        let size = Some(task.size() + output.len()).filter(|size| *size <= SMALL)?;
        let bytes = (size_of::<AtHand>() + size) as u32;
        let _memory = self.at_hand.clone().try_acquire_many_owned(bytes).ok()?;
        // A stored outcome has no `input`, and the output may be part of a larger buffer.
        let (task, output) = (Task { input: None, ..task.clone() }, Bytes::copy_from_slice(output));
        Some(Box::new(AtHand { task, output, _memory }))
    }

    /// The same output, which counts until its last copy is dropped. `None` if there is no room.
    pub fn hand_over(&self, output: Bytes) -> Option<Bytes> {
        if output.len() <= SMALL {
            return Some(output);
        }
        let permit = self.handed_over.clone().try_acquire_many_owned(output.len() as u32).ok()?;
        Some(counted(output, permit))
    }
}

impl DeliveryMemory {
    /// Gives back what is not needed, now that the output is known.
    pub fn fit(&mut self, size: usize, output: &[u8]) {
        if self.0.is_empty() {
            return;
        }
        let is_escaped = |byte: &&u8| **byte < b' ' || b"\"\\".contains(byte);
        let needed = 2 * size + 6 * output.iter().filter(is_escaped).count();
        for permit in &mut self.0 {
            drop(permit.split(permit.num_permits().saturating_sub(needed)));
        }
    }
}
