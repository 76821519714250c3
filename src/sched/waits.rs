//! Which running tasks wait for which other tasks of the same pool.

use std::collections::{BTreeMap, BTreeSet};

use super::entry::Ticket;
use super::list::Id;
use super::time::Time;

/// What a running task waits for another to do.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Until {
    Accepted,
    Ended,
}

/// Whether a parent has anything to wait for but its children. A parent with no finding has not
/// been asked.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Finding {
    Asked,
    /// Something else can wake it, such as a timeout.
    Free,
    /// From this time on, only a child can.
    Stuck(Time),
}

#[derive(Default)]
pub struct Waits {
    pub children: BTreeMap<Id, BTreeSet<Id>>,
    pub parents: BTreeMap<Id, (Id, Until)>,
    /// Running tasks that wait for all the others to end, once for each such wait.
    pub awaiting_others: Vec<Ticket>,
    pub findings: BTreeMap<Id, Finding>,
    /// Parents that have been asked, until the scheduler's user has been told.
    pub to_ask: Vec<Id>,
    /// The hashes of the keys whose holders may all be waiting for a place in that key.
    pub suspect_keys: BTreeSet<u64>,
    /// A wait has ended since the suspect keys were last looked at.
    pub changed: bool,
    /// When a finding comes into force.
    pub look_again: Option<Time>,
}

impl Waits {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.parents.is_empty() && self.findings.is_empty()
    }

    /// How many running tasks wait for others of the pool. One that does so in two ways counts twice.
    pub fn waiters(&self) -> usize {
        self.children.len() + self.awaiting_others.len()
    }

    pub fn add(&mut self, parent: Id, child: Id, until: Until) {
        self.forget_child(child);
        self.parents.insert(child, (parent, until));
        self.children.entry(parent).or_default().insert(child);
    }

    /// Returns the parent that waited for it.
    pub fn forget_child(&mut self, child: Id) -> Option<Id> {
        let (parent, _) = self.parents.remove(&child)?;
        let children = self.children.get_mut(&parent)?;
        children.remove(&child);
        if children.is_empty() {
            self.children.remove(&parent);
        }
        Some(parent)
    }

    pub fn forget_children(&mut self, parent: Id) -> BTreeSet<Id> {
        let children = self.children.remove(&parent).unwrap_or_default();
        children.iter().for_each(|child| _ = self.parents.remove(child));
        children
    }

    #[cold]
    pub fn accepted(&mut self, child: Id) {
        if self.parents.get(&child).is_some_and(|(_, until)| *until == Until::Accepted) {
            self.resolved(child);
        }
    }

    /// The wait for this child is over. That wakes its parent, which may then do anything.
    #[cold]
    pub fn resolved(&mut self, child: Id) {
        if let Some(parent) = self.forget_child(child) {
            self.findings.remove(&parent);
            self.changed = true;
        }
    }

    #[cold]
    pub fn stopped_running(&mut self, parent: Id) {
        self.forget_children(parent);
        self.findings.remove(&parent);
        self.to_ask.retain(|asked| *asked != parent);
    }

    /// Whether all these parents are known to be stuck. Asks those that have not been asked.
    pub fn all_stuck(&mut self, parents: impl IntoIterator<Item = Id>, now: Time) -> bool {
        let mut from = Some(now);
        for parent in parents {
            let finding = self.findings.entry(parent).or_insert_with(|| {
                self.to_ask.push(parent);
                Finding::Asked
            });
            from = match *finding {
                Finding::Stuck(at) => from.map(|from| from.max(at)),
                Finding::Asked | Finding::Free => None,
            };
        }
        if let Some(from) = from.filter(|from| *from > now) {
            self.look_again = Some(self.look_again.map_or(from, |at| at.min(from)));
        }
        from == Some(now)
    }
}
