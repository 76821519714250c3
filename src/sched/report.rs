//! The scheduler's figures, as [`Stats`].

use super::backlog::Class;
use super::cohort::Cohort;
use super::keys::{Key, Stands};
use super::state::Sched;
use super::stats::{ClassStats, Draining, KeyReport, KeyStats, Stats, Tally};

impl<T> Sched<T> {
    pub fn stats(&self) -> Stats {
        let hold = self.limits.hold(self.now);
        let cap = self.limits.cap().filter(|(cap, _)| *cap < self.config.workers);
        let classes = self.backlog.classes.iter();
        let mut all = self.backlog.classless.clone();
        classes.clone().for_each(|class| all.add(&class.tally));
        Stats {
            generation: self.cohorts.current.generation,
            workers: self.config.workers,
            limit: self.limit,
            limited_by: cap.map(|(_, owner)| owner),
            adaptive: self.tuner.as_ref().map(|tuner| tuner.stats(self.now)),
            running: self.running,
            queued: self.backlog.queued + self.passing_count(),
            scheduled: self.scheduled.len(),
            blocked: self.backlog.blocked,
            caller_running: self.caller_running,
            reserved: 0,
            held_for: hold.map(|(until, _)| until.since(self.now)),
            held_by: hold.map(|(_, owner)| owner),
            draining: self.cohorts.draining.iter().map(|old| self.describe(old)).collect(),
            totals: all.totals,
            wait: all.wait,
            run: all.run,
            classes: classes.filter(|class| class.is_in_use()).map(class_stats).collect(),
        }
    }

    /// Lists at most so many keys of each kind, and visits no others.
    pub fn keys(&mut self, most: usize) -> KeyReport {
        let busiest = self.backlog.busiest.top(&mut self.backlog.keys, most);
        let (backlog, holds) = (&self.backlog, &self.backlog.rules.holds);
        let held = holds.latest().take(most).filter(|(until, _)| *until > self.now);
        KeyReport {
            busiest: busiest.into_iter().map(|key| self.key(backlog.hash_of(key))).collect(),
            held: held.map(|(_, hash)| self.key(hash)).collect(),
            active_count: backlog.keys.len(),
            held_count: holds.len(),
            balance_count: backlog.rules.rates.remembered(),
        }
    }

    pub fn key(&self, hash: u64) -> KeyStats {
        let (rules, idle) = (&self.backlog.rules, Key::default());
        let key = self.backlog.key_of(hash).map_or(&idle, |key| &self.backlog.keys[key]);
        let (queued, blocked) = (key.line.queued_count, key.line.blocked_count);
        #[cfg(feature = "daemon")]
        let queued = {
            let keys = self.passing.waiting.iter().filter_map(|it| self.backlog.entries[it.0].key);
            queued + keys.filter(|key| self.backlog.hash_of(*key) == hash).count() as u32
        };
        let held_for =
            rules.holds.next_start(hash, self.now).map(|at| at.max(self.now).since(self.now));
        let obstacle = key.line.head().and_then(|_| rules.obstacle(hash, key.holders, self.now));
        let name = key.name.as_deref().or_else(|| rules.holds.get(hash)?.1.name.as_deref());
        KeyStats {
            name: name.map(String::from),
            running: (key.tasks - queued - blocked - key.scheduled) as usize,
            queued: queued as usize,
            scheduled: key.scheduled as usize,
            blocked: blocked as usize,
            queue: rules.limits(hash).queue_per_key,
            held_for,
            waits_for: obstacle.map(|obstacle| match obstacle {
                _ if held_for.is_some() => "hold",
                Stands::AtCap => "per_key",
                _ => "rate_per_key",
            }),
        }
    }

    fn describe(&self, cohort: &Cohort) -> Draining {
        let first = cohort.tasks.iter().map(|(_, (_, started))| *started).min();
        let oldest = self.now.since(first.unwrap_or(self.now));
        Draining { generation: cohort.generation, running: cohort.tasks.len(), oldest }
    }
}

fn class_stats(class: &Class) -> (String, ClassStats) {
    let Tally { totals, wait, run } = class.tally.clone();
    let (running, queued) = (class.running, class.queued_count);
    (class.name.clone(), ClassStats { running, queued, totals, wait, run })
}
