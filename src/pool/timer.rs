//! The one tokio task that serves all of a pool's deadlines. It exists only while there are some.

use std::pin::pin;
use std::sync::{Arc, mpsc};

use futures_util::future::select;

use super::dispatcher::Dispatcher;
use crate::sched::Time;

/// Tells the pool if the runtime drops the timer before it has finished.
struct Unfinished(Option<Arc<Dispatcher>>);

impl Drop for Unfinished {
    fn drop(&mut self) {
        self.0.iter().for_each(Dispatcher::lose_runtime);
    }
}

pub fn spawn(pool: &Arc<Dispatcher>) {
    let mut unfinished = Unfinished(Some(pool.clone()));
    pool.executor.spawn(async move {
        while let Some(pool) = &unfinished.0 {
            match tick(pool) {
                Some(due) => _ = select(pin!(sleep(pool, due)), pin!(pool.timer.notified())).await,
                None => drop(unfinished.0.take()),
            }
        }
    });
}

fn tick(pool: &Arc<Dispatcher>) -> Option<Time> {
    pool.turn(|state, _| {
        state.sched.tick();
        state.timer_due = state.sched.deadline().filter(|_| !state.is_over());
        state.timer_due
    })
}

/// A hold or a delay can come to a pool whose runtime has no time driver, and must still end.
async fn sleep(pool: &Dispatcher, due: Time) {
    if pool.executor.has_timers() {
        return tokio::time::sleep_until(pool.executor.instant(due)).await;
    }
    let (_until_dropped, dropped) = mpsc::channel::<()>();
    let left = due.since(pool.executor.now());
    let _ = tokio::task::spawn_blocking(move || dropped.recv_timeout(left)).await;
}
