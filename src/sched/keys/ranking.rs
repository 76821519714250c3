//! Keys in the order of a count of theirs.

use std::collections::BTreeMap;

use super::key::Key;
use crate::sched::list::{Id, List, Table};

/// The counts below this, between which keys move with nearly every task, need no search. The
/// simulation has few tasks, and must reach the others too.
const LOW: usize = if cfg!(test) { 3 } else { 32 };

/// The keys that have one count, and how many they are.
type Rank<const N: usize> = (List<N>, u32);

/// One list of keys for each count above 0. `n` tasks make fewer than `√(2n)` different counts,
/// however many keys there are.
#[derive(Default)]
pub struct Ranking<const N: usize> {
    low: Box<[Rank<N>; LOW]>,
    high: BTreeMap<usize, Rank<N>>,
}

impl<const N: usize> Ranking<N> {
    fn rank(&mut self, count: usize) -> &mut Rank<N> {
        self.low.get_mut(count).unwrap_or_else(|| self.high.entry(count).or_default())
    }

    pub fn insert(&mut self, keys: &mut Table<Key>, key: Id, count: u32) {
        if count > 0 {
            let (list, len) = self.rank(count as usize);
            list.push_back(keys, key);
            *len += 1;
        }
    }

    pub fn remove(&mut self, keys: &mut Table<Key>, key: Id, count: u32) {
        if count > 0 {
            let (list, len) = self.rank(count as usize);
            list.remove(keys, key);
            *len -= 1;
            if *len == 0 && count as usize >= LOW {
                self.high.remove(&(count as usize));
            }
        }
    }

    /// Each count that some key has, the highest first.
    fn ranks(&self) -> impl Iterator<Item = (usize, &Rank<N>)> {
        let high = self.high.iter().map(|(count, rank)| (*count, rank));
        self.low.iter().enumerate().chain(high).rev().filter(|(_, (_, len))| *len > 0)
    }

    pub fn highest(&self) -> Option<Id> {
        self.ranks().find_map(|(_, (list, _))| list.head())
    }

    /// At most so many keys, the highest first.
    pub fn top(&self, keys: &mut Table<Key>, most: usize) -> Vec<Id> {
        let mut top = Vec::new();
        for (_, (list, _)) in self.ranks().take(most) {
            top.extend(list.iter(keys).take(most - top.len()));
        }
        top
    }

    /// The sum of what the counts have above `cap`.
    pub fn excess_over(&self, cap: usize) -> usize {
        self.ranks().map(|(count, (_, len))| count.saturating_sub(cap) * *len as usize).sum()
    }
}
