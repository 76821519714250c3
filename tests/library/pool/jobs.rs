use hotpool::{Attempt, Error, Job, Verdict};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep};

use super::*;

/// A job whose attempts each take a second, and that has no use for the pool's `timeout`.
struct Scripted<F>(F, oneshot::Sender<Result<(), Error>>);

impl<F: FnMut(&Attempt) -> Verdict + Send + 'static> Job for Scripted<F> {
    async fn attempt(&mut self, attempt: &Attempt) -> Verdict {
        tokio::select! {
            _ = attempt.stopped() => Verdict::Failed,
            () = sleep(SECOND) => (self.0)(attempt),
        }
    }

    fn timeout(&self, _: Option<Duration>) -> Option<Duration> {
        None
    }

    fn ended(self, outcome: Result<(), Error>) {
        let _ = self.1.send(outcome);
    }
}

fn submit(
    pool: &Pool,
    script: impl FnMut(&Attempt) -> Verdict + Send + 'static,
) -> oneshot::Receiver<Result<(), Error>> {
    let (sender, outcome) = oneshot::channel();
    pool.task().try_reserve().unwrap().submit_job(Scripted(script, sender));
    outcome
}

#[tokio::test(start_paused = true)]
async fn a_job_may_set_the_pools_timeout_aside() {
    let pool = pool(Config::new(1).timeout(SECOND / 2));
    assert_eq!(submit(&pool, |_| Verdict::Succeeded).await, Ok(Ok(())));
}

#[tokio::test(start_paused = true)]
async fn a_job_may_choose_its_own_retry_whatever_the_settings() {
    let (pool, began) = (pool(Config::new(1).retries(0)), Instant::now());
    let outcome = submit(&pool, |attempt| match attempt.number() {
        1 => Verdict::RetryAfter(7 * SECOND),
        _ => Verdict::Succeeded,
    });
    assert_eq!((outcome.await, began.elapsed()), (Ok(Ok(())), 9 * SECOND));
}

#[tokio::test(start_paused = true)]
async fn a_task_that_is_put_back_for_ever_expires() {
    for hold in [Duration::ZERO, SECOND] {
        let pool = pool(Config::new(1).queue_timeout(5 * SECOND));
        let (limiter, began) = (pool.limiter("outage"), Instant::now());
        let outcome = submit(&pool, move |_| {
            limiter.hold(hold);
            Verdict::Requeue
        });
        assert_eq!(within_bound(outcome).await, Ok(Err(Error::Expired)));
        assert_eq!(began.elapsed(), 5 * SECOND);
    }
}

#[tokio::test(start_paused = true)]
async fn a_task_that_was_put_back_expires_on_time_behind_younger_ones() {
    let (pool, began) = (pool(Config::new(1).queue_timeout(5 * SECOND)), Instant::now());
    let outcome = submit(&pool, |_| Verdict::Requeue);
    sleep(SECOND / 2).await;
    Gate::new().submit(pool.task(), 0..2).await;
    assert_eq!((outcome.await, began.elapsed()), (Ok(Err(Error::Expired)), 5 * SECOND));
}

#[tokio::test(start_paused = true)]
async fn an_attempt_that_counts_restarts_the_wait() {
    let pool = pool(Config::new(1).queue_timeout(SECOND));
    let outcome = submit(&pool, |attempt| match attempt.number() {
        ..5 => Verdict::RetryAfter(SECOND),
        _ => Verdict::Succeeded,
    });
    assert_eq!(outcome.await, Ok(Ok(())));
}
