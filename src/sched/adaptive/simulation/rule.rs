//! The ways to choose a limit that a simulation can run.

use super::super::controller::Controller;
use super::super::measure::Call;
use super::super::reason::LimitReason;

/// The highest `workers` of any pool.
pub const CEILING: usize = 1000;

/// A way to choose a pool's limit.
pub trait Rule {
    fn limit(&self) -> usize;

    /// Whether the call with this number may start.
    fn admits(&mut self, _id: usize, _now: f64, running: usize) -> bool {
        running < self.limit().clamp(1, CEILING)
    }

    fn ended(&mut self, id: usize, call: &Call);

    /// The controller, if that is the rule. It is also told of holds, and of the calls that run.
    fn controller(&mut self) -> Option<&mut Controller> {
        None
    }

    fn reason(&mut self) -> Option<LimitReason> {
        Some(self.controller()?.last_move().0)
    }
}

/// Makes the rule of a pool that has so many `workers`.
pub type MakeRule<'a> = &'a dyn Fn(usize) -> Box<dyn Rule>;

impl Rule for Controller {
    fn limit(&self) -> usize {
        self.limit()
    }

    fn ended(&mut self, id: usize, call: &Call) {
        self.observe(call);
        self.forget(id);
    }

    fn controller(&mut self) -> Option<&mut Controller> {
        Some(self)
    }
}

pub fn adaptive(workers: usize) -> Box<dyn Rule> {
    Box::new(Controller::new(1, workers, 0))
}

pub struct Fixed(pub usize);

impl Rule for Fixed {
    fn limit(&self) -> usize {
        self.0
    }

    fn ended(&mut self, _: usize, _: &Call) {}
}
