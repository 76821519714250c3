//! The rules that each change, and the state after each step, must keep.

use std::collections::BTreeSet;
use std::time::Duration;

use super::ledger::{Known, LONGEST_HOLD, World};
use crate::sched::order::OVERDUE_SHARE;
use crate::sched::{End, Patience, Phase, Sched, Schedule, Time, WhenFull};

impl World {
    /// Brings the ledger up to date from the reported changes alone, and judges each.
    pub fn observe(&mut self, newcomer: Option<usize>) {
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
        let mut has_evicted = false;
        for number in changed.into_iter().chain(newcomer) {
            let Some(task) = self.tasks.get(&number) else { continue };
            let (from, to) = (task.phase, phase_of(&self.sched, task.ticket));
            self.seen.insert(format!("{to:?}"));
            match to {
                _ if from == to => {}
                Phase::Ended(end) => {
                    has_evicted |= end == End::Dropped;
                    self.judge_end(number, end, newcomer);
                }
                Phase::Running | Phase::CallerRunning => self.judge_start(number, to),
                Phase::Queued | Phase::Scheduled | Phase::Blocked => {
                    assert_eq!(from, Phase::Blocked);
                    let needs_no_room = newcomer == Some(number)
                        && (has_evicted || task.patience == Patience::BeyondQueue);
                    if to == Phase::Queued && !needs_no_room {
                        self.judge_admission(number);
                        let has_share = self.has_queue_share(task.key, task.patience);
                        assert!(newcomer != Some(number) || !has_share, "over its share");
                    }
                    let mut older = self.tasks.range(..number).map(|(_, other)| other);
                    let overtakes = !self.is_first_blocked(number)
                        || older.any(|other| {
                            other.phase == Phase::Blocked && other.class == task.class
                        })
                        || needs_no_room && self.sched.backlog.blocked > 0;
                    let task = self.tasks.get_mut(&number).unwrap();
                    task.rejoined |= overtakes;
                    (task.phase, task.since) = (to, task.since.max(self.now));
                    self.totals.accepted += 1;
                }
            }
        }
        for task in self.tasks.values() {
            assert_eq!(task.phase, phase_of(&self.sched, task.ticket), "a change went unreported");
        }
        self.check_rest();
        self.check_keys();
    }

    fn judge_end(&mut self, number: usize, end: End, newcomer: Option<usize>) {
        let task = self.tasks.remove(&number).unwrap();
        assert_eq!(self.sched.release(task.ticket), number);
        let waited =
            |limit: Option<Duration>| limit.is_some_and(|limit| task.since + limit <= self.now);
        let right = match (task.phase, end) {
            (Phase::Blocked, End::Full) => {
                newcomer == Some(number)
                    && (self.is_queue_full() && !self.is_key_full(task.key)
                        || task.patience == Patience::NoQueue)
            }
            (Phase::Blocked, End::KeyFull(limit)) => {
                newcomer == Some(number) && self.is_at(task.key, limit)
            }
            (Phase::Blocked, End::SubmitTimeout) => waited(self.config.submit_timeout),
            (Phase::Blocked, End::Closed) => self.closed,
            (Phase::Queued, End::Expired) => waited(self.config.queue_timeout),
            (Phase::Queued, End::Dropped) => {
                let rank = self.ranks[task.class];
                if self.is_fair() {
                    self.judge_eviction(number, &task, &self.tasks[&newcomer.unwrap()]);
                }
                let lowest = self
                    .tasks
                    .values()
                    .all(|other| other.phase != Phase::Queued || self.ranks[other.class] >= rank);
                (lowest || self.is_fair())
                    && newcomer
                        .is_some_and(|newcomer| self.ranks[self.tasks[&newcomer].class] >= rank)
            }
            (Phase::Queued | Phase::Scheduled, End::Cancelled) => {
                let key_hold = task.key.map(|key| self.keys[key].held_until);
                let held_until = key_hold.into_iter().fold(self.held_until(), Time::max);
                self.shut_down && (self.limit() == 0 || held_until > self.now + LONGEST_HOLD)
            }
            _ => false,
        };
        assert!(right, "{:?} ended as {end:?}", task.phase);
        self.totals.count(end, task.phase != Phase::Blocked);
    }

    fn judge_start(&mut self, number: usize, phase: Phase) {
        self.judge_key_start(number, phase);
        let task = &self.tasks[&number];
        assert!(task.waits() && self.held_until() <= self.now);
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
        let keyed = self.keys_take_turns();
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
            && !self.keys_take_turns()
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
                !self.tasks.values().any(|task| task.waits() && self.key_must_allow(task)),
                "rule 3"
            );
        }
        for task in self.tasks.values().filter(|task| task.phase == Phase::Blocked) {
            assert!(!self.closed && (self.is_queue_full() || self.is_key_full(task.key)), "rule 3");
        }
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
    }
}
