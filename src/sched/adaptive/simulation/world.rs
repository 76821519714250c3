//! Pools in front of one downstream, as a simulation of discrete events.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use fastrand::Rng;
use slab::Slab;

use super::super::controller::Controller;
use super::super::measure::Call;
use super::super::overdue::Running;
use super::super::reason::LimitReason;
use super::rule::{Fixed, MakeRule, Rule};
use super::scenario::{Excess, Scenario, Sizes, Stage};

/// The `queue` of a pool whose tasks arrive at random.
const QUEUE: usize = 1024;
/// A stage in which so many calls have been lost is scored as it stands, to save time.
const STORM: f64 = 300_000.0;

/// Each share is a mean over the stages in which the downstream is up.
#[derive(Debug, Clone, Default)]
pub struct Score {
    /// The work that was done in time, as a share of the most that could be.
    pub goodput: f64,
    /// Latency, as a multiple of that of an idle downstream. With no backlog, and where the
    /// downstream could keep up, the wait in the pool counts too.
    pub latency: f64,
    /// The share of calls that were refused or timed out.
    pub lost: f64,
    /// `goodput / latency * (1 - lost)`, so 1 is perfect.
    pub power: f64,
    /// For each stage, how long the first pool took to come within a factor of 1.5 of the best limit
    /// and stay there for ten run times.
    pub found_after: Vec<Option<f64>>,
    /// The first pool's limit, 200 times in the run.
    pub limits: Vec<usize>,
    /// Each reason that it gave for its limit, and when.
    pub reasons: Vec<(f64, LimitReason)>,
    /// When tasks were given up for waiting too long, and when calls were refused or timed out.
    pub expired_at: Vec<f64>,
    pub lost_at: Vec<f64>,
}

#[derive(Clone, Copy, Default)]
struct Tally {
    seconds: f64,
    offered: f64,
    work: f64,
    latency: f64,
    idle_latency: f64,
    calls: f64,
    lost: f64,
}

struct Pool {
    rule: Box<dyn Rule>,
    running: usize,
    held_until: f64,
    /// When its controller will next look at the running calls.
    look_at: f64,
    arrivals: VecDeque<f64>,
}

struct Task {
    pool: usize,
    arrived: f64,
    started: f64,
    work: f64,
    delay: f64,
    refused: bool,
    /// Its pool has been told of its end.
    ended: bool,
    /// The events that still name it.
    events: u8,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    Served(usize),
    Answered(usize),
    TimedOut(usize),
    Arrival,
    Wake,
    Look(usize),
}

/// The earliest first. Times are never negative, so their bits sort as they do.
struct Agenda<T>(BinaryHeap<Reverse<(u64, T)>>);

impl<T: Ord> Agenda<T> {
    fn push(&mut self, at: f64, item: T) {
        self.0.push(Reverse((at.to_bits(), item)));
    }

    fn first_at(&self) -> f64 {
        self.0.peek().map_or(f64::INFINITY, |Reverse((at, _))| f64::from_bits(*at))
    }

    fn pop(&mut self) -> T {
        self.0.pop().expect("an item that is due").0.1
    }
}

struct World<'a> {
    scenario: &'a Scenario,
    rng: Rng,
    now: f64,
    /// What the wall clock read at the start.
    epoch: f64,
    stage: usize,
    stage_began: f64,
    pools: Vec<Pool>,
    tasks: Slab<Task>,
    events: Agenda<Event>,
    /// The calls that have capacity to themselves, and those that wait for some.
    serving: usize,
    waiting: VecDeque<usize>,
    /// The calls that share the capacity, by the `progress` at which each is done.
    sharing: Agenda<usize>,
    progress: f64,
    /// The bucket of starts, and when it was last filled.
    bucket: (f64, f64),
    /// The logarithm of the drift in sizes, and when it next moves.
    drift: (f64, f64),
    tallies: Vec<Tally>,
    near_best_since: Option<f64>,
    score: Score,
}

pub fn run(scenario: &Scenario, make_rule: MakeRule, seed: u64) -> Score {
    let mut rng = Rng::with_seed(seed);
    let pools = (1..=scenario.pools).map(|number| {
        let rival = scenario.rival.filter(|_| number == scenario.pools);
        let rule =
            rival.map_or_else(|| make_rule(scenario.ceiling), |limit| Box::new(Fixed(limit)));
        let held_until = (number - 1) as f64 * scenario.stagger;
        Pool { rule, running: 0, held_until, look_at: f64::INFINITY, arrivals: VecDeque::new() }
    });
    let stages = scenario.stages.len();
    let mut world = World {
        scenario,
        epoch: 1e6 * (1.0 + rng.f64()),
        rng,
        now: 0.0,
        stage: 0,
        stage_began: 0.0,
        pools: pools.collect(),
        tasks: Slab::new(),
        events: Agenda(BinaryHeap::new()),
        serving: 0,
        waiting: VecDeque::new(),
        sharing: Agenda(BinaryHeap::new()),
        progress: 0.0,
        bucket: (0.0, 0.0),
        drift: (0.0, 0.0),
        tallies: vec![Tally::default(); stages],
        near_best_since: None,
        score: Score { found_after: vec![None; stages], ..Score::default() },
    };
    for pool in &world.pools {
        world.events.push(pool.held_until, Event::Wake);
    }
    if scenario.load.is_some() {
        world.events.push(0.0, Event::Arrival);
    }
    while world.step() {}
    world.score()
}

impl World<'_> {
    fn stage(&self) -> Stage {
        self.scenario.stages[self.stage]
    }

    fn stage_length(&self) -> f64 {
        self.scenario.seconds / self.scenario.stages.len() as f64
    }

    /// Goes on to the next event, unless the run is over.
    fn step(&mut self) -> bool {
        let (crowd, capacity) = (self.sharing.0.len() as f64, self.stage().capacity.max(1) as f64);
        let share = (capacity / crowd).min(1.0);
        let collapses = self.scenario.excess == Excess::Collapses;
        let speed = share * if collapses { (share * share.sqrt()).max(0.05) } else { 1.0 };
        let shared_at = self.now + (self.sharing.first_at() - self.progress).max(0.0) / speed;
        let is_storm = self.tallies[self.stage].lost >= STORM;
        let stage_end = if is_storm { self.now } else { self.stage_began + self.stage_length() };
        let next = shared_at.min(self.events.first_at()).min(stage_end);
        (self.progress, self.now) = (self.progress + (next - self.now) * speed, next);
        if next == stage_end {
            self.tallies[self.stage].seconds = next - self.stage_began;
            (self.stage, self.stage_began, self.near_best_since) = (self.stage + 1, next, None);
            if self.scenario.turned_on == Some(self.stage) {
                let (pool, workers) = (&mut self.pools[0], self.scenario.ceiling);
                pool.rule = Box::new(Controller::new(1, workers, pool.running));
            }
            self.events.push(next, Event::Wake);
            return self.stage < self.scenario.stages.len();
        }
        if next == shared_at {
            let id = self.sharing.pop();
            self.events.push(next + self.tasks[id].delay, Event::Answered(id));
            return true;
        }
        match self.events.pop() {
            Event::Served(id) => {
                self.serving -= 1;
                self.events.push(next + self.tasks[id].delay, Event::Answered(id));
            }
            Event::Answered(id) => self.end(id, false),
            Event::TimedOut(id) => self.end(id, true),
            Event::Arrival => self.arrive(),
            Event::Look(pool) => self.look(pool),
            Event::Wake => (0..self.pools.len()).for_each(|pool| self.fill(pool)),
        }
        while self.serving < self.stage().capacity
            && let Some(id) = self.waiting.pop_front()
        {
            self.serving += 1;
            self.events.push(next + self.tasks[id].work, Event::Served(id));
        }
        true
    }

    fn arrive(&mut self) {
        let Scenario { load, stages, mean, .. } = self.scenario;
        let gap = mean / (load.unwrap_or(1.0) * stages[0].capacity as f64);
        self.events.push(self.now - gap * (1.0 - self.rng.f64()).ln(), Event::Arrival);
        self.tallies[self.stage].offered += mean;
        if self.pools[0].arrivals.len() < QUEUE {
            self.pools[0].arrivals.push_back(self.now);
        }
        self.fill(0);
    }

    /// Starts all that a pool may.
    fn fill(&mut self, index: usize) {
        let (now, patience) = (self.now, self.scenario.patience.unwrap_or(f64::INFINITY));
        while self.pools[index].arrivals.pop_front_if(|at| now - *at > patience).is_some() {
            self.score.expired_at.push(now);
        }
        loop {
            let (pool, id) = (&mut self.pools[index], self.tasks.vacant_key());
            if self.now < pool.held_until
                || self.scenario.load.is_some() && pool.arrivals.is_empty()
                || pool.running >= self.scenario.ceiling
                || !pool.rule.admits(id, self.epoch + self.now, pool.running)
            {
                let due = pool.rule.controller().map(|it| (it.look_due() - self.epoch).max(now));
                if let Some(due) = due.filter(|due| *due < pool.look_at) {
                    pool.look_at = due;
                    self.events.push(due + 1e-6, Event::Look(index));
                }
                return;
            }
            pool.running += 1;
            let arrived = pool.arrivals.pop_front().unwrap_or(self.now);
            self.start(index, arrived);
        }
    }

    /// Shows a pool's running calls to its controller, as a scheduler does.
    fn look(&mut self, index: usize) {
        let (pool, now) = (&mut self.pools[index], self.epoch + self.now);
        if pool.look_at <= self.now {
            pool.look_at = f64::INFINITY;
        }
        let is_wanted = self.scenario.load.is_none() || !pool.arrivals.is_empty();
        if let Some(controller) = pool.rule.controller()
            && now >= controller.look_due()
        {
            let running = self.tasks.iter().filter(|(_, task)| task.pool == index && !task.ended);
            let starts = running.map(|(id, task)| Running {
                id,
                began: self.epoch + task.started,
                is_idle: false,
            });
            controller.look(&Vec::from_iter(starts), is_wanted, now);
        }
        self.follow_limit();
        self.fill(index);
    }

    fn start(&mut self, pool: usize, arrived: f64) {
        let Scenario { excess, mean, timeout, size_step, .. } = *self.scenario;
        let work = mean * size_step.powi(pool as i32) * self.size();
        let (now, delay, refused) = (self.now, self.stage().delay, self.refuses());
        let events = 1 + u8::from(timeout.is_some());
        let task = Task { pool, arrived, started: now, work, delay, refused, ended: false, events };
        let id = self.tasks.insert(task);
        timeout.inspect(|timeout| self.events.push(now + timeout, Event::TimedOut(id)));
        let stuck = self.stage().stuck;
        if stuck > 0.0 && self.rng.f64() < stuck {
            self.events.push(now + self.scenario.seconds, Event::Answered(id));
        } else if refused {
            self.events.push(now + mean * (0.15 + 0.1 * self.rng.f64()), Event::Answered(id));
        } else if self.scenario.cached && work < mean {
            self.events.push(now + work, Event::Answered(id));
        } else if matches!(excess, Excess::Shares | Excess::Collapses) {
            self.sharing.push(self.progress + work, id);
        } else if excess == Excess::Waits {
            self.waiting.push_back(id);
        } else {
            self.serving += 1;
            self.events.push(now + work, Event::Served(id));
        }
    }

    fn refuses(&mut self) -> bool {
        let capacity = self.stage().capacity;
        match self.scenario.excess {
            Excess::Refused => self.serving >= capacity,
            Excess::RateLimited => {
                let (starts, filled) = self.bucket;
                let gained = (self.now - filled) / self.scenario.mean * capacity as f64;
                let starts = (starts + gained).min(20.0 * capacity as f64);
                self.bucket = (if starts < 1.0 { starts } else { starts - 1.0 }, self.now);
                starts < 1.0
            }
            _ => capacity == 0,
        }
    }

    /// A task's size, as a multiple of the mean.
    fn size(&mut self) -> f64 {
        let Scenario { drift, mean, sizes, .. } = *self.scenario;
        while drift > 0.0 && self.now >= self.drift.1 {
            let step = drift * (1.0 - 0.95f64.powi(2)).sqrt() * self.normal();
            self.drift = (0.95 * self.drift.0 + step, self.drift.1 + 10.0 * mean);
        }
        let size = match sizes {
            Sizes::LogNormal(spread) => self.log_normal(spread),
            Sizes::Kinds([tens, hundreds], spread) => {
                let size = match self.rng.f64() {
                    draw if draw < hundreds => 100.0,
                    draw if draw < hundreds + tens => 10.0,
                    _ => 1.0,
                };
                size * self.log_normal(spread) / (1.0 + 9.0 * tens + 99.0 * hundreds)
            }
            Sizes::Bimodal if self.rng.f64() < 0.1 => (0.9 + 0.2 * self.rng.f64()) * 100.0 / 10.9,
            Sizes::Bimodal => (0.9 + 0.2 * self.rng.f64()) / 10.9,
            Sizes::Uniform => (5.0 + 25.0 * self.rng.f64()) / 17.5,
        };
        size * self.drift.0.exp()
    }

    fn log_normal(&mut self, spread: f64) -> f64 {
        (spread * self.normal() - spread * spread / 2.0).exp()
    }

    fn normal(&mut self) -> f64 {
        let radius = (-2.0 * (1.0 - self.rng.f64()).ln()).sqrt();
        radius * (std::f64::consts::TAU * self.rng.f64()).cos()
    }

    fn end(&mut self, id: usize, timed_out: bool) {
        let task = &mut self.tasks[id];
        let Task { pool: index, arrived, started, work, delay, refused, ended, .. } = *task;
        (task.ended, task.events) = (true, task.events - 1);
        if task.events == 0 {
            self.tasks.remove(id);
        }
        if ended {
            return;
        }
        let (now, lost, scenario) = (self.now, refused || timed_out, self.scenario);
        // After an overload, the wait is that of the tasks which it left in the queue.
        let counts_wait = self.stage == 0;
        let tally = &mut self.tallies[self.stage];
        tally.calls += 1.0;
        if lost {
            tally.lost += 1.0;
            self.score.lost_at.push(now);
        } else {
            tally.work += work;
            tally.latency += now - if counts_wait { arrived } else { started };
            tally.idle_latency += work + delay;
        }
        let failed = lost || self.rng.f64() < scenario.errors;
        let pool = &mut self.pools[index];
        let call =
            Call { now: self.epoch + now, took: now - started, running: pool.running, failed };
        pool.rule.ended(id, &call);
        pool.running -= 1;
        if let Some(pause) = scenario.retry_after.filter(|_| refused) {
            pool.held_until = now + pause;
            self.events.push(pool.held_until, Event::Wake);
            if let Some(controller) = pool.rule.controller() {
                controller.held(call.now + pause, call.now);
            }
        }
        self.follow_limit();
        self.fill(index);
    }

    fn follow_limit(&mut self) {
        let (limit, stage) = (self.pools[0].rule.limit(), self.stage());
        while self.score.limits.len() as f64 <= self.now / self.scenario.seconds * 200.0 {
            self.score.limits.push(limit);
        }
        let (last, reason) = (self.score.reasons.last(), self.pools[0].rule.reason());
        let news = reason.filter(|reason| last.is_none_or(|(_, last)| last != reason));
        self.score.reasons.extend(news.map(|reason| (self.now, reason)));
        if !(1.0 / 1.5..=1.5).contains(&(limit as f64 / self.scenario.best_limit(stage))) {
            self.near_best_since = None;
            return;
        }
        let since = *self.near_best_since.get_or_insert(self.now);
        if self.now - since >= 10.0 * (self.scenario.mean + stage.delay) {
            self.score.found_after[self.stage].get_or_insert(since - self.stage_began);
        }
    }

    fn score(self) -> Score {
        let Self { scenario, tallies, mut score, .. } = self;
        let up = scenario.stages.iter().zip(tallies).filter(|(stage, _)| stage.capacity > 0);
        let weight = 1.0 / up.clone().count() as f64;
        for (stage, tally) in up.filter(|(_, tally)| tally.work > 0.0) {
            let possible = stage.capacity as f64 * tally.seconds;
            let possible = scenario.load.map_or(possible, |_| possible.min(tally.offered));
            let goodput = (tally.work / possible).min(1.0);
            let (latency, lost) = (tally.latency / tally.idle_latency, tally.lost / tally.calls);
            score.goodput += weight * goodput;
            score.latency += weight * latency;
            score.lost += weight * lost;
            score.power += weight * goodput / latency * (1.0 - lost);
        }
        score
    }
}
