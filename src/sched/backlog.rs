//! The tasks that wait for a worker, by class and by key.
//!
//! Blocked submitters stand in the same lines as queued tasks, so one whose key or class may run
//! starts although the queue is full of others. Every list is kept up under every policy, so that
//! a change of policy moves no task.

use std::collections::BTreeSet;

use super::entry::{BY_PHASE, Entry, Phase};
use super::keys::{
    BY_QUEUED, BY_TASKS, BY_TURN, ByHash, Claim, Key, KeyRules, Mark, Ranking, shrink,
};
use super::line::Line;
use super::list::{Id, List, Table};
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
    pub keyless: Line,
    pub tally: Tally,
    /// The keys whose next task is of this class and may be able to start, in turn.
    pub turns: List<BY_TURN>,
    /// The keys whose oldest queued task is of this class.
    pub longest: Ranking<BY_QUEUED>,
    /// The first blocked submitter of each key that is below its `queue_per_key`.
    pub claims: BTreeSet<Claim>,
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
    /// The queued tasks that keys have beyond their `queue_per_key`.
    pub over_caps: usize,
    pub rules: KeyRules,
    /// The keys that have tasks.
    pub keys: Table<Key>,
    by_hash: ByHash<Id>,
    pub busiest: Ranking<BY_TASKS>,
    pub at_cap: List<BY_TURN>,
    pub throttled: BTreeSet<(Mark, Id)>,
    pub asleep: BTreeSet<(Time, Id)>,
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
            over_caps: 0,
            rules: KeyRules::default(),
            by_hash: ByHash::default(),
            busiest: Ranking::default(),
            at_cap: List::default(),
            throttled: BTreeSet::new(),
            asleep: BTreeSet::new(),
            arrivals: 0,
        };
        backlog.reconfigure(config, Time::default());
        backlog
    }

    pub fn reconfigure(&mut self, config: &Config, now: Time) {
        self.classes.iter_mut().for_each(|class| class.listed = false);
        let named = config.classes.iter().map(|(name, weight)| (name.as_str(), *weight));
        for (name, weight) in [(DEFAULT_CLASS, 1)].into_iter().chain(named) {
            let index = self.class_or_new(name);
            let class = &mut self.classes[usize::from(index)];
            (class.listed, class.weight) = (true, weight);
        }
        let Some(named) = self.rules.reconfigure(config, now) else { return };
        self.recount_room();
        for key in Vec::from_iter(self.at_cap.iter(&mut self.keys)) {
            self.place_key(key);
        }
        for hash in named {
            self.key_of(hash).into_iter().for_each(|key| self.rouse(key));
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
    pub fn join_key(&mut self, hash: u64, name: Option<&str>) -> Id {
        let new = || self.keys.insert(Key { hash, ..Key::default() });
        let key = *self.by_hash.entry(hash).or_insert_with(new);
        if self.keys[key].name.is_none() {
            self.keys[key].name = name.map(Box::from);
        }
        self.set_tasks(key, self.keys[key].tasks + 1);
        key
    }

    fn set_tasks(&mut self, key: Id, tasks: u32) {
        let before = std::mem::replace(&mut self.keys[key].tasks, tasks);
        self.busiest.remove(&mut self.keys, key, before);
        self.busiest.insert(&mut self.keys, key, tasks);
    }

    pub fn key_of(&self, hash: u64) -> Option<Id> {
        self.by_hash.get(&hash).copied()
    }

    pub fn hash_of(&self, key: Id) -> u64 {
        self.keys[key].hash
    }

    pub fn leave_key(&mut self, key: Id) {
        self.set_tasks(key, self.keys[key].tasks - 1);
        if self.keys[key].tasks == 0 {
            self.by_hash.remove(&self.keys.remove(key).hash);
            shrink(&mut self.by_hash);
        }
    }

    /// Brings all that depends on a key's line up to date.
    fn line_changed(&mut self, key: Id) {
        self.place_key(key);
        self.rank_key(key);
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
            None => class.keyless.push_back(&mut self.entries, id, phase),
            Some(key) if resumes => {
                self.keys[key].line.push_front(&mut self.entries, id);
                self.release_key(key);
                self.rank_key(key);
            }
            Some(key) => {
                self.keys[key].line.push_back(&mut self.entries, id, phase);
                self.line_changed(key);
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

    /// Moves a blocked task into the queue.
    pub fn admit(&mut self, id: Id) {
        self.entries[id].phase = Phase::Queued;
        let class = &mut self.classes[usize::from(self.entries[id].class)];
        class.blocked.remove(&mut self.entries, id);
        class.queued.push_back(&mut self.entries, id);
        class.queued_count += 1;
        self.blocked -= 1;
        self.queued += 1;
        let key = self.entries[id].key;
        let line = key.map_or(&mut class.keyless, |key| &mut self.keys[key].line);
        line.remove(&mut self.entries, id, Phase::Blocked);
        line.push_back(&mut self.entries, id, Phase::Queued);
        if let Some(key) = key {
            self.line_changed(key);
        }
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
            None => class.keyless.remove(&mut self.entries, id, phase),
            Some(key) => {
                self.keys[key].line.remove(&mut self.entries, id, phase);
                self.line_changed(key);
            }
        }
    }

    #[inline]
    pub fn at(&self, id: Id) -> Candidate {
        Candidate { id, order: self.entries[id].order }
    }

    /// The earliest that a task which joins this class's queue may count as having arrived, from
    /// `at` on. Expiry looks only at the head, so the queue must stay in order of age.
    #[inline]
    pub fn in_order_of_age(&self, class: u16, at: Time) -> Time {
        let ahead = self.classes[usize::from(class)].queued.tail().map(|id| &self.entries[id]);
        ahead.map_or(at, |ahead| at.max(ahead.since).max(ahead.arrived))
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
}
