//! The random things that are done to the scheduler.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::BuildHasher;

use fastrand::Rng;

use super::ledger::{CLASSES, KEYS, Known, KnownKey, LONGEST_HOLD, OWNERS, TICK, World};
use crate::sched::order::OVERDUE_SHARE;
use crate::sched::rate::TIMER_SLACK;
use crate::sched::{
    Config, End, KeyLimit, KeyLimits, OwnerId, Patience, Phase, Rate, Request, Sched, Schedule,
    Time, Totals, WhenFull,
};

fn random_key_limits(random: &mut Rng) -> KeyLimits {
    let mut sometimes = |range| (random.u8(..3) == 0).then(|| random.u32(range));
    KeyLimits {
        per_key: sometimes(1..3).map(|cap| cap as usize),
        queue_per_key: sometimes(0..4).map(|cap| cap as usize),
        rate_per_key: sometimes(1..20).map(Rate::per_second),
        burst_per_key: sometimes(1..4),
    }
}

fn random_config(random: &mut Rng) -> Config {
    let mut config =
        Config::new(random.usize(0..5)).queue(random.usize(0..8)).burst(random.u32(1..4));
    config.when_full = random
        .choice([WhenFull::Block, WhenFull::Reject, WhenFull::DropOldest, WhenFull::CallerRuns])
        .unwrap();
    if random.u8(..6) == 0 {
        return config.burst(1).max_waiters(random.usize(0..6));
    }
    config.schedule =
        random.choice([Schedule::Fifo, Schedule::Priority, Schedule::Weighted]).unwrap();
    let named = if random.u8(..4) == 0 { 0 } else { random.usize(2..=4) };
    config.classes =
        CLASSES[..named].iter().map(|name| (name.to_string(), random.u32(1..5))).collect();
    let mut sometimes = |most: u32| (random.u8(..3) == 0).then(|| random.u32(1..most));
    config.rate = sometimes(20).map(Rate::per_second);
    config.queue_timeout = sometimes(30).map(|ticks| TICK * ticks);
    config.submit_timeout = sometimes(30).map(|ticks| TICK * ticks);
    if random.bool() {
        let KeyLimits { per_key, queue_per_key, rate_per_key, burst_per_key } =
            random_key_limits(random);
        (config.per_key, config.queue_per_key) = (per_key, queue_per_key);
        (config.rate_per_key, config.burst_per_key) = (rate_per_key, burst_per_key.unwrap_or(1));
        config.fair_keys = random.bool();
        for key in KEYS {
            if random.u8(..4) == 0 {
                config = config.key(key, random_key_limits(random));
            }
        }
    }
    config
        .promote_after(TICK * random.u32(1..20))
        .max_waiters(random.usize(0..6))
        .max_scheduled(random.usize(1..12))
}

impl World {
    pub fn new(seed: u64) -> Self {
        let mut sched = Sched::new(Config::new(0), 0);
        let other = sched.add_owner(OWNERS[1]);
        let mut world = Self {
            random: Rng::with_seed(seed),
            sched,
            now: Time(0),
            config: Config::new(0),
            generation: 1,
            owners: [OwnerId::BUILT_IN, other].map(|id| (id, None, Time(0))),
            uses_classes: !seed.is_multiple_of(4),
            probing: false,
            since_promotion: OVERDUE_SHARE,
            passed_over: 0,
            closed: false,
            shut_down: false,
            ranks: BTreeMap::new(),
            tasks: BTreeMap::new(),
            keys: KEYS.map(|key| (key, KnownKey::default())).into(),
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

    pub fn step(&mut self) {
        match self.random.u32(..1000) {
            0..400 => self.submit(),
            400..660 => self.finish(),
            660..720 => self.cancel(),
            720..750 => {
                // A hold that is replaced is the harder case.
                let held = KEYS.into_iter().find(|key| self.keys[key].held_until > self.now);
                let key =
                    held.filter(|_| self.random.u8(..4) > 0).or(self.random.choice(KEYS)).unwrap();
                let hold = TICK * self.random.u32(..16).saturating_sub(4);
                let state = self.keys.get_mut(key).unwrap();
                state.held_until = self.now + hold;
                state.passed_by.clear();
                self.sched.hold_key(self.sched.key_hasher().hash_one(key), Some(key), hold, None);
            }
            750..900 => {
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

    pub fn shut_down(&mut self) {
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
        for key in KEYS {
            let has_rate = self.limits(Some(key)).rate_per_key.is_some();
            let state = self.keys.get_mut(key).unwrap();
            state.passed_by.clear();
            if !has_rate {
                state.owed = f64::NEG_INFINITY;
            }
        }
        self.sched.reconfigure(config);
    }

    /// Ticks only when asked to, as the pool's timer does.
    pub fn advance(&mut self, until: Time) {
        loop {
            let due = self.sched.deadline().filter(|due| *due <= until);
            let then = due.unwrap_or(until).max(self.now);
            let earned = self.per_second() * then.since(self.now).as_secs_f64();
            let slack = self.per_second() * TIMER_SLACK.as_secs_f64();
            self.allowance = (self.allowance + earned).min(f64::from(self.config.burst) + slack);
            for key in KEYS {
                let rate = self.limits(Some(key)).rate_per_key.map_or(0.0, |rate| rate.starts);
                self.keys.get_mut(key).unwrap().owed -= rate * then.since(self.now).as_secs_f64();
            }
            self.now = then;
            self.sched.set_time(then);
            if due.is_none() {
                return;
            }
            self.sched.tick();
            self.observe(None);
        }
    }

    fn submit(&mut self) {
        let class = self
            .random
            .choice(CLASSES)
            .filter(|_| self.uses_classes && self.random.bool())
            .unwrap_or("default");
        let key = self.random.choice(KEYS).filter(|_| self.random.u8(..3) > 0);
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
        let hash = key.map(|key| self.sched.key_hasher().hash_one(key));
        let named = Some(class).filter(|class| *class != "default" || self.random.bool());
        let request = Request { class: named, key: hash, key_name: key, delay, patience };
        let (only_waits, tasks_before) = (self.sched.would_only_wait(&request), self.tasks.len());
        let has_share = self.has_scheduled_share(key, delay.is_some(), patience);
        let in_advance = request.is_plain() && self.sched.plain_room() > 0 && self.random.bool();
        let submitted = if in_advance {
            let [unused, ticket] = [0, number].map(|load| self.sched.issue_ticket(load));
            self.sched.release(unused);
            self.sched.submit_with(ticket, self.now);
            assert_eq!(self.sched.entry(ticket).unwrap().phase(), Phase::Queued);
            self.seen.insert("ticket in advance".into());
            Ok(ticket)
        } else {
            self.sched.submit(&request, number)
        };
        match submitted {
            Ok(ticket) => {
                assert!(!has_share, "over its share of max_scheduled");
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
                assert!(
                    phase != Some(Phase::Blocked) || !self.has_waiters_share(key, 1),
                    "over its share of max_waiters"
                );
                match patience {
                    Patience::NoQueue => assert!(matches!(phase, None | Some(Phase::Running))),
                    Patience::NoWait => assert_ne!(phase, Some(Phase::Blocked)),
                    Patience::BeyondQueue => {
                        assert!(phase.is_some_and(|phase| phase != Phase::Blocked))
                    }
                    _ => {}
                }
            }
            Err(end) => {
                match end {
                    End::Closed => assert!(self.closed),
                    End::UnknownClass => assert!(!self.config.classes.contains_key(class)),
                    End::KeyFull(limit) => assert!(limit == KeyLimit::Scheduled && has_share),
                    _ if patience == Patience::NoQueue && delay.is_some() => {}
                    _ => assert!(
                        self.count(Phase::Scheduled) + self.count(Phase::Queued)
                            >= self.config.max_scheduled
                    ),
                }
                self.totals.count(end, false);
            }
        }
        if only_waits {
            assert!(self.tasks[&number].waits() && self.tasks.len() == tasks_before + 1);
            self.seen.insert("only waits".into());
        }
    }

    fn pick(&mut self, which: fn(&Known) -> bool) -> Option<usize> {
        self.random.choice(Vec::from_iter(
            self.tasks.iter().filter(|(_, task)| which(task)).map(|(number, _)| *number),
        ))
    }

    pub fn finish(&mut self) {
        let Some(number) = self.pick(Known::runs) else { return };
        if self.sched.has_plain_backlog() && self.random.bool() {
            return self.finish_late(number);
        }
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

    /// Tells of a task's beginning and end afterwards, as a batch does.
    fn finish_late(&mut self, number: usize) {
        let (ticket, before) = (self.tasks.remove(&number).unwrap().ticket, self.sched.stats());
        let (began, ended) = (self.now - TICK * 3, self.now - TICK);
        (0..2).for_each(|_| self.sched.begin_at(ticket, began));
        assert_eq!(self.sched.finish_at(ticket, End::Succeeded, ended), number);
        self.totals.succeeded += 1;
        let after = self.sched.stats();
        assert_eq!(after.wait.since(&before.wait).count(), 1);
        assert_eq!(after.run.since(&before.run).sum(), TICK * 2);
        assert!(after.running <= before.running, "one end started more than one task");
        self.seen.insert("finished late".into());
    }

    fn cancel(&mut self) {
        let Some(number) = self.pick(|task| !task.runs()) else { return };
        let task = self.tasks.remove(&number).unwrap();
        self.sched.cancel(task.ticket);
        assert_eq!(self.sched.release(task.ticket), number);
        self.totals.cancelled += u64::from(task.phase != Phase::Blocked);
    }
}
