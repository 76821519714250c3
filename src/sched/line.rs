//! The waiting tasks of one key, or those of one class that have no key.

use super::entry::{BY_LINE, Entry, Phase};
use super::list::{Id, List, Table};

/// The queued tasks go first, and then the blocked submitters, each in their order.
#[derive(Default)]
pub struct Line {
    pub queued: List<BY_LINE>,
    pub blocked: List<BY_LINE>,
    pub queued_count: u32,
    pub blocked_count: u32,
}

impl Line {
    #[inline]
    pub fn head(&self) -> Option<Id> {
        self.queued.head().or(self.blocked.head())
    }

    #[inline]
    fn part(&mut self, phase: Phase) -> (&mut List<BY_LINE>, &mut u32) {
        match phase {
            Phase::Queued => (&mut self.queued, &mut self.queued_count),
            _ => (&mut self.blocked, &mut self.blocked_count),
        }
    }

    #[inline]
    pub fn push_back<T>(&mut self, entries: &mut Table<Entry<T>>, id: Id, phase: Phase) {
        let (list, count) = self.part(phase);
        *count += 1;
        list.push_back(entries, id);
    }

    pub fn push_front<T>(&mut self, entries: &mut Table<Entry<T>>, id: Id) {
        self.queued_count += 1;
        self.queued.push_front(entries, id);
    }

    #[inline]
    pub fn remove<T>(&mut self, entries: &mut Table<Entry<T>>, id: Id, phase: Phase) {
        let (list, count) = self.part(phase);
        *count -= 1;
        list.remove(entries, id);
    }
}
