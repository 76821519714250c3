//! Tasks that wait for children of their own, at random. Every run must end, and a child may be given
//! up on only in a deadlock.

use std::collections::BTreeMap;

use fastrand::Rng;

use crate::sched::{Config, End, Phase, Rate, Request, Sched, Ticket, Until};

struct Node {
    key: Option<u64>,
    phase: Phase,
    depth: u32,
    children_left: u32,
    awaits: Option<(Ticket, Until)>,
}

struct Family {
    random: Rng,
    config: Config,
    sched: Sched<()>,
    tasks: BTreeMap<Ticket, Node>,
    deadlocks: usize,
}

impl Family {
    fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let mut config = Config::new(random.usize(1..6)).queue(random.usize(0..6));
        let mut sometimes = || random.bool().then(|| random.usize(1..3));
        (config.per_key, config.queue_per_key) = (sometimes(), sometimes());
        config.rate_per_key = sometimes().map(|starts| Rate::per_second(starts as f64));
        let sched = Sched::new(config.clone(), 0);
        Self { random, config, sched, tasks: BTreeMap::new(), deadlocks: 0 }
    }

    fn submit(&mut self, depth: u32) -> Ticket {
        let key = self.random.choice([None, Some(0), Some(0), Some(1)]).unwrap();
        let ticket = self.sched.submit(&Request { key, ..Request::default() }, ()).unwrap();
        let (phase, children_left) = (self.phase(ticket), self.random.u32(..=2 * depth));
        self.tasks.insert(ticket, Node { key, phase, depth, children_left, awaits: None });
        self.observe();
        ticket
    }

    fn phase(&self, ticket: Ticket) -> Phase {
        self.sched.entry(ticket).unwrap().phase()
    }

    /// Whether this task can do nothing until its child has moved on.
    fn is_stuck(&self, task: &Node) -> bool {
        task.awaits.is_some_and(|(child, until)| {
            let child = self.tasks.get(&child);
            child.is_some_and(|child| until == Until::Ended || child.phase == Phase::Blocked)
        })
    }

    /// False if nothing can happen any more.
    fn step(&mut self) -> bool {
        let can_act = |(_, task): &(_, &Node)| task.phase == Phase::Running && !self.is_stuck(task);
        let able = Vec::from_iter(self.tasks.iter().filter(can_act).map(|(ticket, _)| *ticket));
        if let Some(ticket) = self.random.choice(able) {
            self.act(ticket);
        } else if let Some(due) = self.sched.deadline() {
            self.sched.set_time(due);
            self.sched.tick();
        } else {
            return false;
        }
        self.observe();
        assert!(!self.is_waiting_for_itself(0), "a key's deadlock waits for the other keys");
        true
    }

    /// Whether each of the key's places is held by a task whose child needs one of those places.
    fn is_waiting_for_itself(&self, key: u64) -> bool {
        let own = || self.tasks.values().filter(|task| task.key == Some(key));
        let queued = own().filter(|task| task.phase == Phase::Queued).count();
        let is_full = self.config.queue_per_key.is_some_and(|cap| queued >= cap);
        let stuck = own().filter(|task| self.is_stuck(task)).filter(|task| {
            let (child, until) = task.awaits.unwrap();
            let child = &self.tasks[&child];
            child.key == Some(key)
                && child.phase != Phase::Running
                && (until == Until::Ended || is_full)
        });
        self.config.per_key.is_some_and(|cap| stuck.count() >= cap)
    }

    fn act(&mut self, ticket: Ticket) {
        let task = self.tasks.get_mut(&ticket).unwrap();
        task.awaits = None;
        if task.children_left == 0 {
            self.tasks.remove(&ticket);
            return self.sched.finish(ticket, End::Succeeded);
        }
        task.children_left -= 1;
        let depth = task.depth - 1;
        let child = self.submit(depth);
        let until = self.random.choice([Until::Accepted, Until::Ended]).unwrap();
        self.tasks.get_mut(&ticket).unwrap().awaits = Some((child, until));
        if self.is_stuck(&self.tasks[&ticket]) {
            self.sched.wait_for(ticket, child, until, true);
        }
    }

    fn observe(&mut self) {
        while let Some(ticket) = self.sched.next_change() {
            if !self.tasks.contains_key(&ticket) {
                continue;
            }
            match self.phase(ticket) {
                Phase::Ended(end) => {
                    assert_eq!(end, End::Deadlock);
                    assert!(self.is_deadlocked(&self.tasks[&ticket]), "it could have started");
                    self.deadlocks += 1;
                    self.tasks.remove(&ticket);
                    self.sched.release(ticket);
                }
                phase => self.tasks.get_mut(&ticket).unwrap().phase = phase,
            }
        }
    }

    fn is_deadlocked(&self, victim: &Node) -> bool {
        let running = || self.tasks.values().filter(|task| task.phase == Phase::Running);
        let is_shut_out = |task: &Node| {
            let holders = || running().filter(|holder| holder.key == task.key);
            task.key.and(self.config.per_key).is_some_and(|cap| holders().count() >= cap)
                && holders().all(|holder| self.is_stuck(holder))
        };
        let has_worker = running().count() < self.config.workers;
        is_shut_out(victim) || !has_worker && running().all(|task| self.is_stuck(task))
    }
}

#[test]
fn every_deadlock_among_nested_tasks_is_ended_and_nothing_else_is() {
    let mut deadlocks = 0;
    for seed in 0..2000 {
        println!("seed {seed}");
        let mut family = Family::new(seed);
        (0..family.random.u8(1..5)).for_each(|_| _ = family.submit(2));
        while family.step() {}
        assert!(family.tasks.is_empty(), "a deadlock was missed");
        deadlocks += family.deadlocks;
    }
    assert!(deadlocks > 0);
}
