//! The scheduler's figures, as [`Stats`].

use super::backlog::Class;
use super::cohort::Cohort;
use super::state::Sched;
use super::stats::{ClassStats, Draining, Stats, Tally, Totals};

impl<T> Sched<T> {
    pub fn totals(&self) -> Totals {
        let mut totals = self.backlog.classless.totals;
        self.backlog.classes.iter().for_each(|class| totals.add(&class.tally.totals));
        totals
    }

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
            running: self.running,
            queued: self.backlog.queued,
            scheduled: self.scheduled.len(),
            blocked: self.backlog.blocked,
            caller_running: self.caller_running,
            held_for: hold.map(|(until, _)| until.since(self.now)),
            held_by: hold.map(|(_, owner)| owner),
            draining: self.cohorts.draining.iter().map(|old| self.describe(old)).collect(),
            totals: all.totals,
            wait: all.wait,
            run: all.run,
            classes: classes.filter(|class| class.is_in_use()).map(class_stats).collect(),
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
