//! The tasks that wait for a worker, by class and by key.
//!
//! Blocked submitters stand in the same lines as queued tasks, so one whose key or class may run
//! starts although the queue is full of others. Every list is kept up under every policy, so that
//! a change of policy moves no task.

use std::collections::{BTreeSet, HashMap};
use std::hash::{BuildHasherDefault, Hasher};

use super::entry::{BY_LINE, BY_PHASE, Entry, Phase};
use super::list::{Id, Linked, Links, List, Table};
use super::order::ClassHead;
use super::settings::{Config, DEFAULT_CLASS};
use super::stats::{Tally, Totals};
use super::time::Time;

// The fields that every task writes come first, so that they share few cache lines.
#[derive(Default)]
#[repr(C, align(64))]
pub struct Class {
    pub tasks: usize,
    pub running: usize,
    pub queued_count: usize,
    pub queued: List<BY_PHASE>,
    pub blocked: List<BY_PHASE>,
    keyless: List<BY_LINE>,
    /// The keys below their cap whose next task is of this class, in turn.
    turns: List<0>,
    pub tally: Tally,
    pub name: String,
    pub weight: u32,
    /// The settings name it. One that they no longer name lives on until its tasks have ended.
    listed: bool,
}

impl Class {
    pub fn is_in_use(&self) -> bool {
        self.listed || self.tasks > 0
    }
}

struct Key {
    hash: u64,
    tasks: u32,
    /// Its tasks that run or back off.
    holders: u32,
    line: List<BY_LINE>,
    stands: Stands,
    /// Where its turn falls in the order of arrival.
    turn: u64,
    links: Links,
}

#[derive(Clone, Copy, PartialEq)]
enum Stands {
    Nowhere,
    InTurns(u16),
    AtCap,
}

impl Linked<0> for Key {
    fn links(&mut self) -> &mut Links {
        &mut self.links
    }
}

/// Keys arrive hashed already, with a secret seed.
#[derive(Default)]
struct Prehashed(u64);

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

/// A task that could start next, and its place among the others.
#[derive(Clone, Copy)]
pub struct Candidate {
    pub id: Id,
    pub order: u64,
}

#[repr(C)]
pub struct Backlog<T> {
    pub queued: usize,
    pub blocked: usize,
    arrivals: u64,
    pub entries: Table<Entry<T>>,
    /// The first is `default`.
    pub classes: Vec<Class>,
    /// The figures of classes that are gone, and of submits that named no known class.
    pub classless: Tally,
    /// Tasks with a key that run or back off.
    pub key_holders: usize,
    /// The queued tasks that are older than their place in the queue says, oldest first.
    pub put_back: BTreeSet<(Time, Id)>,
    keys: Table<Key>,
    by_hash: HashMap<u64, Id, BuildHasherDefault<Prehashed>>,
    at_cap: List<0>,
    per_key: Option<usize>,
}

impl<T> Backlog<T> {
    pub fn new(config: &Config) -> Self {
        let mut backlog = Self {
            classless: Tally::default(),
            entries: Table::default(),
            classes: vec![Class { name: DEFAULT_CLASS.into(), ..Class::default() }],
            queued: 0,
            blocked: 0,
            key_holders: 0,
            put_back: BTreeSet::new(),
            keys: Table::default(),
            by_hash: HashMap::default(),
            at_cap: List::default(),
            per_key: None,
            arrivals: 0,
        };
        backlog.reconfigure(config);
        backlog
    }

    pub fn reconfigure(&mut self, config: &Config) {
        self.classes.iter_mut().for_each(|class| class.listed = false);
        let named = config.classes.iter().map(|(name, weight)| (name.as_str(), *weight));
        for (name, weight) in [(DEFAULT_CLASS, 1)].into_iter().chain(named) {
            let index = self.class_or_new(name);
            let class = &mut self.classes[usize::from(index)];
            (class.listed, class.weight) = (true, weight);
        }
        // Keys that a lower cap shuts out are found as their turn comes, in `skip_capped_keys`.
        if std::mem::replace(&mut self.per_key, config.per_key) != config.per_key {
            for key in self.at_cap.to_vec(&mut self.keys) {
                self.place_key(key);
            }
        }
    }

    pub fn listed_class(&self, name: &str) -> Option<u16> {
        self.classes.iter().position(|class| class.listed && class.name == name).map(|i| i as u16)
    }

    pub fn class_or_new(&mut self, name: &str) -> u16 {
        if let Some(index) = self.classes.iter().position(|class| class.name == name) {
            return index as u16;
        }
        let class = Class { name: name.into(), weight: 1, ..Class::default() };
        match self.classes.iter().skip(1).position(|class| !class.is_in_use()) {
            Some(unused) => {
                self.classless.add(&std::mem::replace(&mut self.classes[unused + 1], class).tally);
                unused as u16 + 1
            }
            None => {
                self.classes.push(class);
                self.classes.len() as u16 - 1
            }
        }
    }

    #[inline]
    pub fn next_order(&mut self) -> u64 {
        self.arrivals += 1;
        self.arrivals
    }

    /// Counts one more task of this key, which lives as long as it has any.
    pub fn join_key(&mut self, hash: u64) -> Id {
        let key = *self.by_hash.entry(hash).or_insert_with(|| {
            let (line, stands, links) = (List::default(), Stands::Nowhere, Links::default());
            self.keys.insert(Key { hash, tasks: 0, holders: 0, line, stands, turn: 0, links })
        });
        self.keys[key].tasks += 1;
        key
    }

    pub fn key_of(&self, hash: u64) -> Option<Id> {
        self.by_hash.get(&hash).copied()
    }

    pub fn hash_of(&self, key: Id) -> u64 {
        self.keys[key].hash
    }

    pub fn leave_key(&mut self, key: Id) {
        self.keys[key].tasks -= 1;
        if self.keys[key].tasks == 0 {
            self.by_hash.remove(&self.keys.remove(key).hash);
            if self.by_hash.is_empty() && self.by_hash.capacity() > 1 << 16 {
                self.by_hash.shrink_to_fit();
            }
        }
    }

    /// Takes one of the key's places, and sends the key to the back of the turns.
    pub fn hold_key(&mut self, key: Id) {
        self.key_holders += 1;
        self.keys[key].holders += 1;
        self.move_key(key, Stands::Nowhere);
        self.place_key(key);
    }

    pub fn release_key(&mut self, key: Id) {
        self.key_holders -= 1;
        self.keys[key].holders -= 1;
        self.place_key(key);
    }

    /// Whether `per_key` lets this waiting task start now.
    pub fn key_allows(&self, id: Id) -> bool {
        self.per_key.zip(self.entries[id].key).is_none_or(|(cap, key)| {
            (self.keys[key].holders as usize) < cap && self.keys[key].line.head() == Some(id)
        })
    }

    #[cfg(test)]
    pub fn live_keys(&self) -> usize {
        self.by_hash.len()
    }

    fn place_key(&mut self, key: Id) {
        let Key { line, holders, .. } = &self.keys[key];
        let stands = match line.head() {
            None => Stands::Nowhere,
            Some(_) if self.per_key.is_some_and(|cap| *holders as usize >= cap) => Stands::AtCap,
            Some(head) => Stands::InTurns(self.entries[head].class),
        };
        self.move_key(key, stands);
    }

    fn move_key(&mut self, key: Id, to: Stands) {
        let from = std::mem::replace(&mut self.keys[key].stands, to);
        if from == to {
            return;
        }
        match from {
            Stands::Nowhere => {}
            Stands::AtCap => self.at_cap.remove(&mut self.keys, key),
            Stands::InTurns(class) => {
                self.classes[usize::from(class)].turns.remove(&mut self.keys, key)
            }
        }
        match to {
            Stands::Nowhere => {}
            Stands::AtCap => self.at_cap.push_back(&mut self.keys, key),
            Stands::InTurns(class) => {
                self.keys[key].turn = self.next_order();
                self.classes[usize::from(class)].turns.push_back(&mut self.keys, key);
            }
        }
    }

    /// Makes a task wait, as `Blocked` or `Queued`, behind those that wait already. One that kept
    /// its key's place while backing off goes to the head of that key's line.
    #[inline(always)]
    pub fn push(&mut self, id: Id, phase: Phase) {
        let order = self.next_order();
        let entry = &mut self.entries[id];
        (entry.phase, entry.order) = (phase, order);
        let (key, resumes) = (entry.key, std::mem::take(&mut entry.holds_key));
        let class = &mut self.classes[usize::from(entry.class)];
        if phase == Phase::Queued {
            self.queued += 1;
            class.queued_count += 1;
            class.queued.push_back(&mut self.entries, id);
        } else {
            self.blocked += 1;
            class.blocked.push_back(&mut self.entries, id);
        }
        match key {
            None => class.keyless.push_back(&mut self.entries, id),
            Some(key) if resumes => {
                self.keys[key].line.push_front(&mut self.entries, id);
                self.release_key(key);
            }
            Some(key) => {
                self.keys[key].line.push_back(&mut self.entries, id);
                self.place_key(key);
            }
        }
    }

    /// Queues a task that was running, and lets its `queue_timeout` count on from where it began.
    pub fn put_back(&mut self, id: Id, now: Time) {
        let entry = &mut self.entries[id];
        (entry.arrived, entry.put_back) = (now, true);
        self.put_back.insert((entry.since, id));
        self.push(id, Phase::Queued);
    }

    /// Moves a blocked task into the queue. It keeps its place in its line.
    pub fn admit(&mut self, id: Id) {
        self.entries[id].phase = Phase::Queued;
        let class = &mut self.classes[usize::from(self.entries[id].class)];
        class.blocked.remove(&mut self.entries, id);
        class.queued.push_back(&mut self.entries, id);
        class.queued_count += 1;
        self.blocked -= 1;
        self.queued += 1;
    }

    /// Takes a blocked or queued task out of its lists.
    #[inline]
    pub fn remove(&mut self, id: Id) {
        let Entry { phase, class, key, since, .. } = self.entries[id];
        if std::mem::take(&mut self.entries[id].put_back) {
            self.put_back.remove(&(since, id));
        }
        let class = &mut self.classes[usize::from(class)];
        if phase == Phase::Queued {
            self.queued -= 1;
            class.queued_count -= 1;
            class.queued.remove(&mut self.entries, id);
        } else {
            self.blocked -= 1;
            class.blocked.remove(&mut self.entries, id);
        }
        match key {
            None => class.keyless.remove(&mut self.entries, id),
            Some(key) => {
                self.keys[key].line.remove(&mut self.entries, id);
                self.place_key(key);
            }
        }
    }

    #[inline]
    pub fn at(&self, id: Id) -> Candidate {
        Candidate { id, order: self.entries[id].order }
    }

    /// The counters of this task's class.
    #[inline]
    pub fn totals_of(&mut self, id: Id) -> &mut Totals {
        &mut self.classes[usize::from(self.entries[id].class)].tally.totals
    }

    /// The classes in which `first` finds a task.
    pub fn heads(
        &self,
        first: impl Fn(&Class) -> Option<Candidate> + Clone,
    ) -> impl Iterator<Item = ClassHead> + Clone {
        self.classes.iter().enumerate().filter_map(move |(index, class)| {
            let Candidate { id, order } = first(class)?;
            let (weight, running, arrived) =
                (class.weight, class.running, self.entries[id].arrived);
            Some(ClassHead { class: index, weight, running, arrived, order })
        })
    }

    /// The task that lies this far, from 0 to 1, along those queued in the class of `first` that
    /// have not been tried and that `per_key` lets start.
    #[cold]
    pub fn further_back(&mut self, first: Id, depth: f64) -> Option<Id> {
        let queued = &self.classes[usize::from(self.entries[first].class)].queued;
        let mut allowed = queued.to_vec(&mut self.entries);
        allowed.retain(|id| {
            let entry = &self.entries[*id];
            entry.attempts == 0 && !entry.put_back && self.key_allows(*id)
        });
        let last = allowed.len().checked_sub(1)?;
        Some(allowed[last.min((depth * last as f64).round() as usize)])
    }

    /// The queued task that this newcomer evicts under `drop-oldest`.
    pub fn next_to_evict(&self, newcomer: Id) -> Option<Id> {
        let rank = self.classes[usize::from(self.entries[newcomer].class)].weight;
        let oldest = self.heads(|class| Some(self.at(class.queued.head()?)));
        let lowest = oldest.filter(|head| head.weight <= rank);
        self.classes[lowest.min_by_key(|head| (head.weight, head.order))?.class].queued.head()
    }

    /// Sets aside the keys at the head of each class's turns that a lowered `per_key` shuts out,
    /// so that `candidate` can trust those heads.
    #[inline]
    pub fn skip_capped_keys(&mut self) {
        let Some(cap) = self.per_key else { return };
        for class in 0..self.classes.len() {
            while let Some(key) = self.classes[class].turns.head()
                && self.keys[key].holders as usize >= cap
            {
                self.move_key(key, Stands::AtCap);
            }
        }
    }

    /// The task of this class that goes next.
    #[inline]
    pub fn candidate(&self, class: &Class) -> Option<Candidate> {
        if self.per_key.is_none() {
            return class.queued.head().or(class.blocked.head()).map(|id| self.at(id));
        }
        let keyed = class.turns.head().and_then(|key| {
            Some(Candidate { id: self.keys[key].line.head()?, order: self.keys[key].turn })
        });
        match (class.keyless.head().map(|id| self.at(id)), keyed) {
            (Some(keyless), Some(keyed)) if keyless.order < keyed.order => Some(keyless),
            (keyless, keyed) => keyed.or(keyless),
        }
    }
}
