//! Keys in the order of a count of theirs.

use std::collections::BTreeMap;

use super::key::Key;
use crate::sched::list::{Id, List, Table};

/// One list of keys for each count above 0, and its length. `n` tasks make fewer than `√(2n)`
/// different counts, however many keys there are.
#[derive(Default)]
pub struct Ranking<const N: usize>(BTreeMap<u32, (List<N>, usize)>);

impl<const N: usize> Ranking<N> {
    pub fn insert(&mut self, keys: &mut Table<Key>, key: Id, count: u32) {
        if count > 0 {
            let (list, len) = self.0.entry(count).or_default();
            list.push_back(keys, key);
            *len += 1;
        }
    }

    pub fn remove(&mut self, keys: &mut Table<Key>, key: Id, count: u32) {
        let Some((list, len)) = self.0.get_mut(&count) else { return };
        list.remove(keys, key);
        *len -= 1;
        if *len == 0 {
            self.0.remove(&count);
        }
    }

    pub fn highest(&self) -> Option<Id> {
        self.0.last_key_value()?.1.0.head()
    }

    /// At most so many keys, the highest first.
    pub fn top(&self, keys: &mut Table<Key>, most: usize) -> Vec<Id> {
        let mut top = Vec::new();
        for (list, _) in self.0.values().rev().take(most) {
            top.extend(list.iter(keys).take(most - top.len()));
        }
        top
    }

    /// The sum of what the counts have above `cap`.
    pub fn excess_over(&self, cap: usize) -> usize {
        self.0.iter().map(|(count, (_, len))| (*count as usize).saturating_sub(cap) * len).sum()
    }
}
