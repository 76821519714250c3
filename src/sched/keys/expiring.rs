//! What is remembered about a key until some point, whether or not it has tasks.

use std::collections::{BTreeSet, HashMap};
use std::hash::{BuildHasherDefault, Hasher};

/// The most keys in one [`Expiring`]. Past that, the one nearest to its end is forgotten early.
const MAX_KEYS: usize = 1_000_000;

pub type ByHash<V> = HashMap<u64, V, BuildHasherDefault<Prehashed>>;

/// Keys arrive hashed already, with a secret seed.
#[derive(Default)]
pub struct Prehashed(u64);

impl Hasher for Prehashed {
    fn finish(&self) -> u64 {
        self.0
    }

    fn write(&mut self, _: &[u8]) {
        unreachable!("only u64 keys");
    }

    fn write_u64(&mut self, hash: u64) {
        self.0 = hash;
    }
}

/// Gives back the memory of a large map that has become mostly empty.
pub fn shrink<V>(map: &mut ByHash<V>) {
    if map.capacity() > 1024 && map.len() < map.capacity() / 16 {
        map.shrink_to(2 * map.len());
    }
}

/// An end and a value for each key, in the order of their ends.
#[derive(Default)]
pub struct Expiring<End, V = ()> {
    by_hash: ByHash<(End, V)>,
    by_end: BTreeSet<(End, u64)>,
}

impl<End: Ord + Copy, V> Expiring<End, V> {
    #[inline]
    pub fn len(&self) -> usize {
        self.by_end.len()
    }

    pub fn get(&self, hash: u64) -> Option<&(End, V)> {
        self.by_hash.get(&hash)
    }

    pub fn value_mut(&mut self, hash: u64) -> Option<&mut V> {
        self.by_hash.get_mut(&hash).map(|(_, value)| value)
    }

    pub fn set(&mut self, hash: u64, end: End, value: V) {
        if let Some((old, _)) = self.by_hash.insert(hash, (end, value)) {
            self.by_end.remove(&(old, hash));
        }
        self.by_end.insert((end, hash));
        if let Some((_, first)) = self.first().filter(|_| self.len() > MAX_KEYS) {
            self.remove(first);
        }
    }

    pub fn remove(&mut self, hash: u64) -> Option<End> {
        let (end, _) = self.by_hash.remove(&hash)?;
        self.by_end.remove(&(end, hash));
        shrink(&mut self.by_hash);
        Some(end)
    }

    /// The earliest end, and its key.
    pub fn first(&self) -> Option<(End, u64)> {
        self.by_end.first().copied()
    }

    /// Each end and its key, the latest first.
    pub fn latest(&self) -> impl Iterator<Item = (End, u64)> {
        self.by_end.iter().rev().copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_are_bounded_and_give_their_memory_back() {
        let hash = |number: usize| (number as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let mut keys = Expiring::<usize>::default();
        (0..MAX_KEYS + 2).for_each(|number| keys.set(hash(number), number, ()));
        assert_eq!((keys.len(), keys.first()), (MAX_KEYS, Some((2, hash(2)))));
        (0..=MAX_KEYS).for_each(|number| _ = keys.remove(hash(number)));
        assert_eq!(keys.len(), 1);
        assert!(keys.by_hash.capacity() <= 1024);
    }
}
