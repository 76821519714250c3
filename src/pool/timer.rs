//! The one tokio task that serves all of a pool's deadlines. It exists only while there are some.

use std::sync::Arc;

use super::shared::{Effect, Shared, Turn};
use crate::sched::Time;

pub enum Timer {
    Stopped,
    /// It will look at the scheduler again by then.
    Due(Time),
}

impl Timer {
    #[inline]
    pub fn bring_forward(&mut self, deadline: Time, turn: &mut Turn) {
        match *self {
            Timer::Due(due) if due <= deadline => return,
            Timer::Due(_) => turn.later(Effect::WakeTimer),
            Timer::Stopped => turn.later(Effect::StartTimer),
        }
        *self = Timer::Due(deadline);
    }

    /// Makes a sleeping timer look now, so that it does not keep a finished pool alive.
    #[cold]
    pub fn dismiss(&mut self, turn: &mut Turn) {
        if let Timer::Due(_) = self {
            self.bring_forward(Time::default(), turn);
        }
    }
}

/// Strands the pool if the runtime drops the timer before it has finished.
struct Guard(Option<Arc<Shared>>);

impl Drop for Guard {
    fn drop(&mut self) {
        self.0.iter().for_each(Shared::strand);
    }
}

pub fn start(shared: &Arc<Shared>) {
    let mut guard = Guard(Some(shared.clone()));
    let pool = shared.clone();
    shared.executor.spawn(async move {
        while let Some(due) = tick(&pool) {
            let _ = tokio::time::timeout_at(
                pool.epoch + due.since(Time::default()),
                pool.timer.notified(),
            )
            .await;
        }
        guard.0.take();
    });
}

fn tick(shared: &Arc<Shared>) -> Option<Time> {
    shared.with(|state, turn| {
        state.sched.tick(&mut turn.now);
        let due = state.sched.deadline().filter(|_| !state.stranded && !state.sched.is_over());
        state.timer = due.map_or(Timer::Stopped, Timer::Due);
        due
    })
}
