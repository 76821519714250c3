//! Drives the scheduler at random, over all policies, and checks its rules after each step against
//! a ledger that knows only what a user would.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use fastrand::Rng;

use super::admit::{Patience, Request};
use super::entry::{End, Phase, Ticket};
use super::limits::OwnerId;
use super::order::OVERDUE_SHARE;
use super::rate::TIMER_SLACK;
use super::settings::{Config, Rate, Schedule, WhenFull};
use super::state::Sched;
use super::stats::Totals;
use super::time::Time;

const CLASSES: [&str; 4] = ["default", "urgent", "bulk", "rare"];
const OWNERS: [&str; 2] = ["program", "other"];
const LONGEST_HOLD: Duration = Duration::from_millis(400);
const TICK: Duration = Duration::from_millis(100);

struct Known {
    ticket: Ticket,
    phase: Phase,
    class: &'static str,
    key: Option<u64>,
    patience: Patience,
    /// It has been scheduled, or got in ahead of blocked submitters by evicting or going beyond the queue, so its place is
    /// not that of its submit.
    rejoined: bool,
    holds_key: bool,
    arrived: Time,
    /// When its timeout began to count; while scheduled, when it is due.
    since: Time,
    generation: u64,
}

impl Known {
    fn waits(&self) -> bool {
        matches!(self.phase, Phase::Blocked | Phase::Queued)
    }

    fn runs(&self) -> bool {
        matches!(self.phase, Phase::Running | Phase::CallerRunning)
    }
}

struct World {
    random: Rng,
    sched: Sched<usize>,
    now: Time,
    config: Config,
    generation: u64,
    /// Each owner, its cap and the end of its hold.
    owners: [(OwnerId, Option<usize>, Time); 2],
    probing: bool,
    /// Starts by rank since an overdue task last went ahead of a higher class.
    since_promotion: u32,
    /// Starts in a row that passed over an overdue task that could have started.
    passed_over: u32,
    closed: bool,
    shut_down: bool,
    /// The last rank that each class had.
    ranks: BTreeMap<&'static str, u32>,
    /// Unfinished tasks, by order of submit.
    tasks: BTreeMap<usize, Known>,
    submitted: usize,
    totals: Totals,
    /// The most starts that the rate can have saved up.
    allowance: f64,
    /// When a task last started, or the settings changed.
    last_start: Time,
    seen: BTreeSet<String>,
}

fn random_config(random: &mut Rng) -> Config {
    let mut config =
        Config::new(random.usize(0..5)).queue(random.usize(0..8)).burst(random.u32(1..4));
    config.when_full = random
        .choice([WhenFull::Block, WhenFull::Reject, WhenFull::DropOldest, WhenFull::CallerRuns])
        .unwrap();
    config.schedule =
        random.choice([Schedule::Fifo, Schedule::Priority, Schedule::Weighted]).unwrap();
    let named = if random.u8(..4) == 0 { 0 } else { random.usize(2..=4) };
    config.classes =
        CLASSES[..named].iter().map(|name| (name.to_string(), random.u32(1..5))).collect();
    let mut sometimes = |most: u32| (random.u8(..3) == 0).then(|| random.u32(1..most));
    config.per_key = sometimes(3).map(|cap| cap as usize);
    config.rate = sometimes(20).map(Rate::per_second);
    config.queue_timeout = sometimes(30).map(|ticks| TICK * ticks);
    config.submit_timeout = sometimes(30).map(|ticks| TICK * ticks);
    config
        .promote_after(TICK * random.u32(1..20))
        .max_waiters(random.usize(0..6))
        .max_scheduled(random.usize(1..12))
}

impl World {
    fn new(seed: u64) -> Self {
        let mut sched = Sched::new(Config::new(0), 0);
        let other = sched.add_owner(OWNERS[1]);
        let mut world = Self {
            random: Rng::with_seed(seed),
            sched,
            now: Time(0),
            config: Config::new(0),
            generation: 1,
            owners: [OwnerId::BUILT_IN, other].map(|id| (id, None, Time(0))),
            probing: false,
            since_promotion: OVERDUE_SHARE,
            passed_over: 0,
            closed: false,
            shut_down: false,
            ranks: BTreeMap::new(),
            tasks: BTreeMap::new(),
            submitted: 0,
            totals: Totals::default(),
            allowance: 0.0,
            last_start: Time(0),
            seen: BTreeSet::new(),
        };
        let config = random_config(&mut world.random);
        world.reconfigure(config);
        world
    }

    fn step(&mut self) {
        match self.random.u32(..1000) {
            0..400 => self.submit(),
            400..660 => self.finish(),
            660..720 => self.cancel(),
            720..900 => {
                let until = self.now + TICK * self.random.u32(1..5);
                self.advance(until);
            }
            900..965 => {
                let config = random_config(&mut self.random);
                self.reconfigure(config);
            }
            965..975 => {
                let hold = TICK * self.random.u32(..8);
                let (owner, _, until) = &mut self.owners[self.random.usize(..2)];
                *until = self.now + hold;
                self.sched.hold(*owner, hold);
            }
            975..982 => {
                let (owner, cap, _) = &mut self.owners[self.random.usize(..2)];
                *cap = self.random.choice([None, None, None, Some(0), Some(1), Some(2)]).unwrap();
                self.sched.cap(*owner, *cap);
            }
            982 => {
                self.probing = true;
                self.sched.probe_at(self.owners[1].0, Some(1.0 - self.random.f64()));
            }
            983..985 => {
                let (old, ..) = self.owners[1];
                (self.owners[1], self.probing) =
                    ((self.sched.add_owner(OWNERS[1]), None, Time(0)), false);
                self.sched.remove_owner(old);
            }
            985..988 => {
                self.closed = true;
                self.sched.close();
            }
            988..999 => {
                self.closed = self.shut_down;
                self.sched.reopen();
            }
            _ => self.shut_down(),
        }
        self.observe(None);
    }

    fn shut_down(&mut self) {
        (self.closed, self.shut_down) = (true, true);
        self.sched.shut_down(LONGEST_HOLD);
    }

    fn reconfigure(&mut self, config: Config) {
        if self.config.rate.is_none() {
            self.allowance = config.burst.into();
        }
        self.ranks
            .extend(CLASSES.iter().filter_map(|name| Some((*name, *config.classes.get(*name)?))));
        self.ranks.insert("default", config.classes.get("default").copied().unwrap_or(1));
        (self.config, self.generation, self.last_start) =
            (config.clone(), self.generation + 1, self.now);
        self.sched.reconfigure(config);
    }

    /// Ticks only when asked to, as the pool's timer does.
    fn advance(&mut self, until: Time) {
        loop {
            let due = self.sched.deadline().filter(|due| *due <= until);
            let then = due.unwrap_or(until).max(self.now);
            let earned = self.per_second() * then.since(self.now).as_secs_f64();
            let slack = self.per_second() * TIMER_SLACK.as_secs_f64();
            self.allowance = (self.allowance + earned).min(f64::from(self.config.burst) + slack);
            self.now = then;
            self.sched.set_time(then);
            if due.is_none() {
                return;
            }
            self.sched.tick();
            self.observe(None);
        }
    }

    fn per_second(&self) -> f64 {
        self.config.rate.map_or(0.0, |rate| rate.starts)
    }

    fn submit(&mut self) {
        let class = self.random.choice(CLASSES).filter(|_| self.random.bool()).unwrap_or("default");
        let key = self.random.bool().then(|| self.random.u64(..3));
        let delay = (self.random.u8(..10) == 0).then(|| TICK * self.random.u32(1..10));
        let patience = self
            .random
            .choice([
                Patience::AsConfigured,
                Patience::AsConfigured,
                Patience::NoQueue,
                Patience::NoWait,
                Patience::Wait,
                Patience::BeyondQueue,
            ])
            .unwrap();
        self.submitted += 1;
        let number = self.submitted;
        match self.sched.submit(&Request { class: Some(class), key, delay, patience }, number) {
            Ok(ticket) => {
                assert!(
                    !self.closed && (class == "default" || self.config.classes.contains_key(class))
                );
                let (arrived, since) = (self.now, self.now + delay.unwrap_or_default());
                let (phase, rejoined) = (Phase::Blocked, delay.is_some());
                self.tasks.insert(
                    number,
                    Known {
                        ticket,
                        phase,
                        class,
                        key,
                        patience,
                        rejoined,
                        holds_key: false,
                        arrived,
                        since,
                        generation: 0,
                    },
                );
                self.observe(Some(number));
                let phase = self.tasks.get(&number).map(|task| task.phase);
                match patience {
                    Patience::NoQueue => assert!(matches!(phase, None | Some(Phase::Running))),
                    Patience::NoWait => assert_ne!(phase, Some(Phase::Blocked)),
                    Patience::BeyondQueue => {
                        assert!(phase.is_some_and(|phase| phase != Phase::Blocked))
                    }
                    Patience::AsConfigured | Patience::Wait => {}
                }
            }
            Err(end) => {
                match end {
                    End::Closed => assert!(self.closed),
                    End::UnknownClass => assert!(!self.config.classes.contains_key(class)),
                    _ if patience == Patience::NoQueue && delay.is_some() => {}
                    _ => assert!(
                        self.count(Phase::Scheduled) + self.count(Phase::Queued)
                            >= self.config.max_scheduled
                    ),
                }
                self.totals.count(end, false);
            }
        }
    }

    fn pick(&mut self, which: fn(&Known) -> bool) -> Option<usize> {
        self.random.choice(Vec::from_iter(
            self.tasks.iter().filter(|(_, task)| which(task)).map(|(number, _)| *number),
        ))
    }

    fn finish(&mut self) {
        let Some(number) = self.pick(Known::runs) else { return };
        let task = self.tasks.get_mut(&number).unwrap();
        self.sched.begin(task.ticket);
        if self.random.u8(..10) == 0 {
            (task.phase, task.rejoined, task.holds_key) = (Phase::Queued, true, false);
            task.arrived = self.now;
            self.totals.retried += 1;
            self.sched.retry(task.ticket, None);
        } else if self.random.u8(..5) == 0 {
            let backoff = TICK * self.random.u32(1..10);
            (task.phase, task.rejoined, task.since) = (Phase::Scheduled, true, self.now + backoff);
            self.totals.retried += 1;
            self.sched.retry(task.ticket, Some(backoff));
        } else {
            assert_eq!(self.sched.finish(task.ticket, End::Succeeded), number);
            self.tasks.remove(&number);
            self.totals.succeeded += 1;
        }
    }

    fn cancel(&mut self) {
        let Some(number) = self.pick(|task| !task.runs()) else { return };
        let task = self.tasks.remove(&number).unwrap();
        self.sched.cancel(task.ticket);
        assert_eq!(self.sched.release(task.ticket), number);
        self.totals.cancelled += u64::from(task.phase != Phase::Blocked);
    }

    fn count(&self, phase: Phase) -> usize {
        self.tasks.values().filter(|task| task.phase == phase).count()
    }

    fn limit(&self) -> usize {
        self.owners.iter().filter_map(|(_, cap, _)| *cap).fold(self.config.workers, usize::min)
    }

    fn held_until(&self) -> Time {
        self.owners[0].2.max(self.owners[1].2)
    }

    fn key_has_room(&self, task: &Known) -> bool {
        let holders = self.tasks.values().filter(|other| other.holds_key && other.key == task.key);
        task.key.is_none() || self.config.per_key.is_none_or(|cap| holders.count() < cap)
    }

    /// Brings the ledger up to date from the reported changes alone, and judges each.
    fn observe(&mut self, newcomer: Option<usize>) {
        let phase_of = |sched: &Sched<usize>, ticket| sched.entry(ticket).unwrap().phase();
        for task in self
            .tasks
            .values_mut()
            .filter(|task| task.phase == Phase::Scheduled && task.since <= self.now)
        {
            (task.phase, task.holds_key, task.arrived) = (Phase::Queued, false, task.since);
        }
        let mut changed = Vec::new();
        while let Some(ticket) = self.sched.next_change() {
            changed.extend(self.sched.entry(ticket).map(|entry| entry.load));
        }
        for number in changed.into_iter().chain(newcomer) {
            let Some(task) = self.tasks.get(&number) else { continue };
            let (from, to) = (task.phase, phase_of(&self.sched, task.ticket));
            self.seen.insert(format!("{to:?}"));
            match to {
                _ if from == to => {}
                Phase::Ended(end) => self.judge_end(number, end, newcomer),
                Phase::Running | Phase::CallerRunning => self.judge_start(number, to),
                Phase::Queued | Phase::Scheduled | Phase::Blocked => {
                    assert_eq!(from, Phase::Blocked);
                    let evicted = newcomer == Some(number)
                        && (self.config.when_full == WhenFull::DropOldest
                            || task.patience == Patience::BeyondQueue);
                    let beyond = newcomer
                        .and_then(|new| self.tasks.get(&new))
                        .is_some_and(|new| new.patience == Patience::BeyondQueue);
                    let task = self.tasks.get_mut(&number).unwrap();
                    task.rejoined |= evicted && self.sched.backlog.blocked > 0;
                    (task.phase, task.since) = (to, task.since.max(self.now));
                    self.totals.accepted += 1;
                    assert!(
                        to != Phase::Queued
                            || evicted
                            || beyond
                            || self.sched.backlog.queued <= self.config.queue
                    );
                }
            }
        }
        for task in self.tasks.values() {
            assert_eq!(task.phase, phase_of(&self.sched, task.ticket), "a change went unreported");
        }
        self.check_rest();
    }

    fn judge_end(&mut self, number: usize, end: End, newcomer: Option<usize>) {
        let task = self.tasks.remove(&number).unwrap();
        assert_eq!(self.sched.release(task.ticket), number);
        let waited =
            |limit: Option<Duration>| limit.is_some_and(|limit| task.since + limit <= self.now);
        let right = match (task.phase, end) {
            (Phase::Blocked, End::Full) => {
                newcomer == Some(number)
                    && (self.sched.backlog.queued >= self.config.queue
                        || task.patience == Patience::NoQueue)
            }
            (Phase::Blocked, End::SubmitTimeout) => waited(self.config.submit_timeout),
            (Phase::Blocked, End::Closed) => self.closed,
            (Phase::Queued, End::Expired) => waited(self.config.queue_timeout),
            (Phase::Queued, End::Dropped) => {
                let rank = self.ranks[task.class];
                let lowest = self
                    .tasks
                    .values()
                    .all(|other| other.phase != Phase::Queued || self.ranks[other.class] >= rank);
                lowest
                    && newcomer
                        .is_some_and(|newcomer| self.ranks[self.tasks[&newcomer].class] >= rank)
            }
            (Phase::Queued | Phase::Scheduled, End::Cancelled) => {
                self.shut_down && (self.limit() == 0 || self.held_until() > self.now + LONGEST_HOLD)
            }
            _ => false,
        };
        assert!(right, "{:?} ended as {end:?}", task.phase);
        self.totals.count(end, task.phase != Phase::Blocked);
    }

    fn judge_start(&mut self, number: usize, phase: Phase) {
        let task = &self.tasks[&number];
        assert!(task.waits() && self.held_until() <= self.now && self.key_has_room(task));
        assert!(
            task.phase != Phase::Queued
                || self.config.queue_timeout.is_none_or(|limit| task.since + limit > self.now)
        );
        if phase == Phase::Running {
            assert!(self.count(Phase::Running) < self.limit(), "rule 2");
            self.judge_order(number);
            self.judge_promotion(number);
        } else {
            assert!(self.config.when_full == WhenFull::CallerRuns && self.config.workers > 0);
            self.totals.caller_runs += 1;
        }
        self.allowance -= 1.0;
        assert!(self.config.rate.is_none() || self.allowance > -1e-6, "over the rate");
        let task = self.tasks.get_mut(&number).unwrap();
        if task.phase == Phase::Blocked {
            self.totals.accepted += 1;
            task.since = self.now;
        }
        (task.phase, task.holds_key, task.generation, self.last_start) =
            (phase, true, self.generation, self.now);
    }

    /// Rule 4, and the schedule.
    fn judge_order(&self, number: usize) {
        let task = &self.tasks[&number];
        let keyed = self.config.per_key.is_some();
        for (other_number, other) in
            self.tasks.iter().filter(|(other, known)| **other != number && known.waits())
        {
            let older = *other_number < number && !task.rejoined && !other.rejoined;
            let same_line = if keyed {
                task.key == other.key && (task.key.is_some() || task.class == other.class)
            } else {
                task.class == other.class
            };
            let bound = !self.probing || (keyed && task.key.is_some());
            assert!(!(older && same_line && bound), "rule 4");
            // A task with a key may stand behind another of that key.
            if self.probing || (keyed && other.key.is_some()) {
                continue;
            }
            let (rank, other_rank) = (self.ranks[task.class], self.ranks[other.class]);
            let plain = !keyed && self.tasks.values().all(|task| !task.rejoined);
            match self.config.schedule {
                Schedule::Fifo => assert!(!(older && plain), "not first in"),
                Schedule::Priority => {
                    let overdue =
                        |task: &Known| task.arrived + self.config.promote_after <= self.now;
                    assert!(rank >= other_rank || overdue(task), "outranked");
                }
                Schedule::Weighted => {
                    let running = self
                        .tasks
                        .values()
                        .filter(|known| known.phase == Phase::Running && known.class == task.class);
                    let weights = if task.class == other.class { rank } else { rank + other_rank };
                    assert!(
                        running.count() * (weights as usize) < self.limit() * rank as usize,
                        "over its share"
                    );
                }
            }
        }
    }

    /// Overdue tasks get their share of the starts under `priority`, and no more.
    fn judge_promotion(&mut self, number: usize) {
        let task = &self.tasks[&number];
        let plain = self.config.schedule == Schedule::Priority
            && self.config.per_key.is_none()
            && !self.probing
            && self.tasks.values().all(|task| !task.rejoined);
        if !plain {
            (self.since_promotion, self.passed_over) = (OVERDUE_SHARE, 0);
            return;
        }
        let mut others =
            self.tasks.values().filter(|other| other.waits() && other.class != task.class);
        let promoted = others.clone().any(|other| self.ranks[other.class] > self.ranks[task.class]);
        let passes_over = others.any(|other| {
            other.arrived + self.config.promote_after <= self.now && other.arrived < task.arrived
        });
        assert!(!promoted || self.since_promotion >= OVERDUE_SHARE - 1, "overdue beyond its share");
        self.since_promotion = if promoted { 0 } else { self.since_promotion + 1 };
        self.passed_over = if passes_over { self.passed_over + 1 } else { 0 };
        assert!(self.passed_over < OVERDUE_SHARE, "not promoted");
    }

    /// Rule 3, the deadlines and the books.
    fn check_rest(&mut self) {
        let rate_allows = self.config.rate.is_none()
            || self.now.since(self.last_start).as_secs_f64() * self.per_second() > 1.001;
        if self.count(Phase::Running) < self.limit() && self.held_until() <= self.now && rate_allows
        {
            assert!(
                !self.tasks.values().any(|task| task.waits() && self.key_has_room(task)),
                "rule 3"
            );
        }
        assert!(
            self.count(Phase::Blocked) == 0
                || (self.count(Phase::Queued) >= self.config.queue && !self.closed)
        );
        for task in self.tasks.values().filter(|task| task.waits()) {
            let limit = if task.phase == Phase::Queued {
                self.config.queue_timeout
            } else {
                self.config.submit_timeout
            };
            let late = limit.is_some_and(|limit| task.since + limit <= self.now);
            assert!(
                !late || self.sched.deadline().is_some_and(|due| due <= self.now),
                "overstayed"
            );
        }
        let stats = self.sched.stats();
        assert_eq!((stats.totals, stats.generation), (self.totals, self.generation));
        assert_eq!(
            (stats.limit, stats.held_by.is_some()),
            (self.limit(), self.held_until() > self.now)
        );
        for (name, class) in &stats.classes {
            let count = |phase| {
                self.tasks.values().filter(|task| task.class == name && task.phase == phase).count()
            };
            assert_eq!(
                (class.running, class.queued),
                (count(Phase::Running), count(Phase::Queued))
            );
        }
        let gauges =
            [stats.blocked, stats.scheduled, stats.queued, stats.running, stats.caller_running];
        assert_eq!(
            gauges,
            [Phase::Blocked, Phase::Scheduled, Phase::Queued, Phase::Running, Phase::CallerRunning]
                .map(|phase| self.count(phase))
        );
        assert_eq!(
            stats.totals.accepted,
            stats.totals.ended() + gauges[1..].iter().sum::<usize>() as u64,
            "rule 1"
        );
        let old = self
            .tasks
            .values()
            .filter(|task| task.runs() && task.generation != self.generation)
            .map(|task| task.generation);
        assert!(stats.draining.iter().map(|old| old.generation).eq(BTreeSet::from_iter(old)));
        assert_eq!(
            self.sched.backlog.live_keys(),
            BTreeSet::from_iter(self.tasks.values().filter_map(|task| task.key)).len()
        );
    }
}

/// `HOTPOOL_SEEDS=100000` makes a long run of it.
#[test]
fn the_rules_hold_after_every_step() {
    let seeds = std::env::var("HOTPOOL_SEEDS").map_or(300, |seeds| seeds.parse().unwrap());
    let mut seen = BTreeSet::new();
    for seed in 0..seeds {
        println!("seed {seed}");
        let mut world = World::new(seed);
        (0..400).for_each(|_| world.step());

        world.shut_down();
        world.observe(None);
        for _ in 0..1000 {
            world.observe(None);
            world.finish();
            world.observe(None);
            world.advance(world.now + TICK * 10);
            if world.tasks.is_empty() {
                break;
            }
        }
        assert!(world.sched.is_idle() && world.sched.backlog.entries.iter().next().is_none());
        seen.extend(world.seen);
    }
    // The five phases, and the six ends that a waiting task can meet.
    assert_eq!(seen.len(), 11, "{seen:?}");
}
