//! The choice between classes that have a task ready, for any kind of backlog.

use std::cmp::Reverse;
use std::time::Duration;

use super::settings::{Config, Schedule};
use super::time::Time;

/// While higher classes wait, overdue tasks get one start in so many.
pub const OVERDUE_SHARE: u32 = 4;

/// A class that has a task ready, and that task.
#[derive(Debug, Clone, Copy)]
pub struct ClassHead {
    /// Any small number that names the class from one call to the next.
    pub class: usize,
    /// Its rank or share.
    pub weight: u32,
    /// Its tasks that hold a worker.
    pub running: usize,
    /// When the task began to wait.
    pub arrived: Time,
    /// The task's place in the order of arrival.
    pub order: u64,
}

/// The class that goes next. Pass it to [`ClassOrder::started`] if its task does start.
#[derive(Debug, Clone, Copy)]
pub struct Choice {
    pub class: usize,
    /// The start counts towards the share of the overdue tasks.
    overdue: bool,
}

/// What the choice between classes must remember.
#[derive(Debug, Default)]
pub struct ClassOrder {
    /// Starts that go by rank before an overdue task may go ahead again.
    by_rank_first: u32,
    /// Each class's worker time over its weight. It decides who gets the workers that do not divide
    /// evenly.
    served: Vec<f64>,
    /// The `served` of the class that last started a task.
    level: f64,
}

impl ClassOrder {
    /// Which of these classes takes a free worker under `config.schedule`. `workers` is the limit,
    /// less the workers held by classes that are not among `heads`.
    pub fn choose(
        &self,
        config: &Config,
        now: Time,
        workers: usize,
        heads: impl Iterator<Item = ClassHead> + Clone,
    ) -> Option<Choice> {
        match config.schedule {
            Schedule::Fifo => Self::first_in(heads),
            Schedule::Priority => self.by_rank(config.promote_after, now, heads),
            Schedule::Weighted => self.most_owed(workers, heads),
        }
    }

    /// Records that the chosen class has started a task.
    pub fn started(&mut self, choice: Choice) {
        self.by_rank_first = match choice.overdue {
            true => OVERDUE_SHARE - 1,
            false => self.by_rank_first.saturating_sub(1),
        };
        // A class that was idle joins at the present level: it has saved nothing up.
        self.level = self.served(choice.class);
        *self.served_mut(choice.class) = self.level;
    }

    /// Records that a task of this class held a worker for so long, under `weighted`.
    pub fn charge(&mut self, class: usize, weight: u32, ran: Duration) {
        // A microsecond on top, so that tasks too short to measure are shared by weight too.
        *self.served_mut(class) += (ran.as_secs_f64() * 1e6 + 1.0) / f64::from(weight);
    }

    fn served(&self, class: usize) -> f64 {
        self.served.get(class).map_or(self.level, |served| served.max(self.level))
    }

    fn served_mut(&mut self, class: usize) -> &mut f64 {
        if self.served.len() <= class {
            self.served.resize(class + 1, self.level);
        }
        &mut self.served[class]
    }

    pub(super) fn first_in(heads: impl Iterator<Item = ClassHead>) -> Option<Choice> {
        heads.min_by_key(|head| head.order).map(|head| Choice { class: head.class, overdue: false })
    }

    /// The highest class, unless the oldest task is overdue and has not just had its share.
    fn by_rank(
        &self,
        promote_after: Duration,
        now: Time,
        heads: impl Iterator<Item = ClassHead> + Clone,
    ) -> Option<Choice> {
        let highest = heads.clone().min_by_key(|head| (Reverse(head.weight), head.order))?;
        let oldest = heads.clone().min_by_key(|head| (head.arrived, head.order))?;
        // An overdue backlog that has the pool to itself uses up its share too, so that an urgent
        // task which arrives behind it goes next.
        let overdue = oldest.arrived + promote_after <= now
            && ((oldest.class != highest.class && self.by_rank_first == 0) || heads.count() == 1);
        Some(Choice { class: if overdue { oldest.class } else { highest.class }, overdue })
    }

    /// Of the classes below their share of the workers, the one that has had the least time.
    fn most_owed(
        &self,
        workers: usize,
        heads: impl Iterator<Item = ClassHead> + Clone,
    ) -> Option<Choice> {
        let weights: u64 = heads.clone().map(|head| u64::from(head.weight)).sum();
        let served = |head: &ClassHead| self.served(head.class);
        heads
            .filter(|head| head.running as u64 * weights < workers as u64 * u64::from(head.weight))
            .min_by(|a, b| served(a).total_cmp(&served(b)).then(a.order.cmp(&b.order)))
            .map(|head| Choice { class: head.class, overdue: false })
    }
}
