//! Time limits that leave out the daemon's own delays.
//!
//! A daemon that was frozen, swapped out or starved wakes to find both that a limit has passed and
//! that the answer came long ago. So a limit is slept in short steps, and the time by which a step
//! overruns is not counted.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::outcome::Outcome;

/// A step that overruns by more than this was delayed.
const SLACK: Duration = Duration::from_millis(20);
const MIN_STEP: Duration = Duration::from_millis(50);
const MAX_STEP: Duration = Duration::from_millis(500);

/// How often a limit is extended after a delay. A daemon that is always late must still enforce it.
const EXTENSIONS: u32 = 10;

/// Waits until the daemon has been awake for `limit`.
pub async fn awake_for(limit: Duration) {
    let step = (limit / 20).clamp(MIN_STEP, MAX_STEP);
    let (mut left, mut extensions) = (limit, 0);
    while !left.is_zero() {
        let (planned, began) = (left.min(step), Instant::now());
        sleep(planned).await;
        let slept = began.elapsed();
        let delayed = slept > planned + SLACK;
        left = left.saturating_sub(if delayed { planned } else { slept });
        // What arrived during the delay has yet to be read.
        if delayed && left < step && extensions < EXTENSIONS {
            (left, extensions) = (step, extensions + 1);
        }
    }
}

/// The result of `work`, unless the daemon has been awake for `limit` first.
pub async fn within<T>(limit: Duration, work: impl Future<Output = T>) -> Option<T> {
    tokio::select! {
        biased;
        done = work => Some(done),
        () = awake_for(limit) => None,
    }
}

/// Resolves once a task has used up its `timeout`.
pub async fn timed_out(timeout: Option<Duration>) -> Outcome {
    let Some(limit) = timeout else { return std::future::pending().await };
    awake_for(limit).await;
    timed_out_after(limit)
}

pub fn timed_out_after(limit: Duration) -> Outcome {
    Outcome::TimedOut(format!("timed out after {}", humantime::format_duration(limit)))
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    /// How long a limit of 4 s lasts, if the clock jumps by `frozen` after `before`.
    async fn lasts(before: Duration, frozen: Duration) -> Duration {
        let began = Instant::now();
        let timer = tokio::spawn(awake_for(4 * SECOND));
        sleep(before).await;
        advance(frozen).await;
        timer.await.unwrap();
        began.elapsed()
    }

    #[tokio::test(start_paused = true)]
    async fn a_limit_is_exact_and_a_freeze_is_not_counted() {
        assert_eq!(lasts(SECOND, Duration::ZERO).await.as_millis() / 50, 80);
        for before in [100, 1050, 3950].map(Duration::from_millis) {
            let awake = lasts(before, 60 * SECOND).await - 60 * SECOND;
            assert!(awake > before && awake.abs_diff(4 * SECOND) <= SECOND / 4, "{awake:?}");
        }
    }
}
