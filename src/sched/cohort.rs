//! The running tasks, by the generation that each started in.

use super::list::{Id, Table};
use super::time::Time;

pub struct Cohort {
    pub generation: u64,
    /// Each task, and when it got its worker.
    pub tasks: Table<(Id, Time)>,
}

pub struct Cohorts {
    pub current: Cohort,
    /// Old generations that have running tasks, oldest first.
    pub draining: Vec<Cohort>,
    /// Old generations whose last task has stopped, until the scheduler's user has been told.
    pub drained: Vec<u64>,
}

impl Cohorts {
    pub fn new() -> Self {
        let current = Cohort { generation: 1, tasks: Table::default() };
        Self { current, draining: Vec::new(), drained: Vec::new() }
    }

    pub fn begin_generation(&mut self) {
        let next = Cohort { generation: self.current.generation + 1, tasks: Table::default() };
        let old = std::mem::replace(&mut self.current, next);
        match old.tasks.len() {
            0 => self.drained.push(old.generation),
            _ => self.draining.push(old),
        }
    }

    #[inline]
    pub fn leave(&mut self, generation: u64, place: Id) {
        if generation == self.current.generation {
            self.current.tasks.remove(place);
        } else {
            self.leave_old(generation, place);
        }
    }

    #[cold]
    fn leave_old(&mut self, generation: u64, place: Id) {
        let index = self.draining.partition_point(|cohort| cohort.generation < generation);
        self.draining[index].tasks.remove(place);
        if self.draining[index].tasks.len() == 0 {
            self.draining.remove(index);
            self.drained.push(generation);
        }
    }

    pub fn tasks(&self) -> impl Iterator<Item = Id> {
        self.starts().map(|(id, _)| id)
    }

    /// Each task, and when it got its worker.
    pub fn starts(&self) -> impl Iterator<Item = (Id, Time)> {
        let cohorts = self.draining.iter().chain([&self.current]);
        cohorts.flat_map(|cohort| cohort.tasks.iter().map(|(_, start)| *start))
    }
}
