//! The numbers that tell a pool's live processes apart, as `HOTPOOL_SLOT`.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

/// Each pool's slots, for as long as a handler or a process of any generation has them.
#[derive(Default)]
pub struct SlotsByPool(Mutex<HashMap<String, Weak<Slots>>>);

impl SlotsByPool {
    pub fn of(&self, pool: &str) -> Arc<Slots> {
        let mut pools = self.0.lock();
        pools.get(pool).and_then(Weak::upgrade).unwrap_or_else(|| {
            let slots = Arc::default();
            pools.retain(|_, slots| slots.strong_count() > 0);
            pools.insert(pool.into(), Arc::downgrade(&slots));
            slots
        })
    }
}

#[derive(Default)]
pub struct Slots(Mutex<Numbers>);

#[derive(Default)]
struct Numbers {
    /// How many have ever been taken.
    used: usize,
    free: BTreeSet<usize>,
}

impl Slots {
    /// The lowest number that is free.
    pub fn take(self: &Arc<Self>) -> Slot {
        let mut numbers = self.0.lock();
        let number = numbers.free.pop_first().unwrap_or(numbers.used);
        numbers.used = numbers.used.max(number + 1);
        Slot { number, slots: self.clone() }
    }
}

/// Its number is free again once this is dropped.
pub struct Slot {
    pub number: usize,
    slots: Arc<Slots>,
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.slots.0.lock().free.insert(self.number);
    }
}
