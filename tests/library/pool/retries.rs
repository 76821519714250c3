use hotpool::Error;
use tokio::time::Instant;

use super::*;

/// A task that fails so many times, and records its attempts in the gate.
fn flaky(
    gate: &Gate,
    number: usize,
    mut failures: u32,
) -> impl FnMut() -> std::future::Ready<Result<usize, u32>> + use<> {
    let gate = gate.clone();
    move || {
        gate.enter(number);
        let result = if failures == 0 { Ok(number) } else { Err(failures) };
        failures = failures.saturating_sub(1);
        std::future::ready(result)
    }
}

#[tokio::test(start_paused = true)]
async fn a_retry_backs_off_within_its_cap_and_holds_no_worker() {
    let (pool, gate) = (pool(Config::new(1).retries(6).backoff(SECOND, 4 * SECOND)), Gate::new());
    let began = Instant::now();
    let task = pool.task().submit_retrying(flaky(&gate, 0, 6)).await.unwrap();
    assert_eq!(pool.run(async { began.elapsed() }).await, Ok(Duration::ZERO));
    assert_eq!(task.await, Ok(Ok(0)));
    // 1-2 s, then five times 2-4 s.
    assert!((11 * SECOND..=23 * SECOND).contains(&began.elapsed()), "{:?}", began.elapsed());
    assert_eq!(pool.stats().totals.retried, 6);
}

#[tokio::test(start_paused = true)]
async fn the_last_error_is_the_result_once_retries_run_out_or_are_not_worth_it() {
    let (pool, gate) = (pool(Config::new(1).retries(2)), Gate::new());
    assert_eq!(pool.task().submit_retrying(flaky(&gate, 0, 9)).await.unwrap().await, Ok(Err(7)));
    let picky =
        pool.task().submit_retrying_if(flaky(&gate, 1, 9), |error| *error == 9).await.unwrap();
    assert_eq!(picky.await, Ok(Err(8)));
    assert_eq!((gate.started(), pool.stats().totals.failed), (vec![0, 0, 0, 1, 1], 2));
}

#[tokio::test(start_paused = true)]
async fn a_timeout_is_retried_and_a_cancel_is_not() {
    let pool = pool(Config::new(1).retries(1).timeout(SECOND));
    let stuck = std::future::pending::<Result<(), ()>>;
    assert_eq!(pool.task().submit_retrying(stuck).await.unwrap().await, Err(Error::TimedOut));
    let task = pool.task().submit_retrying(stuck).await.unwrap();
    settle().await;
    task.cancel();
    assert_eq!((task.await, pool.stats().totals.retried), (Err(Error::Cancelled), 1));
}

#[tokio::test(start_paused = true)]
async fn a_task_that_backs_off_is_not_overtaken_within_its_key() {
    let (pool, gate) = (pool(Config::new(4).retries(2).per_key(1)), Gate::new());
    for (number, key, failures) in [(0, "a", 2), (1, "a", 0), (2, "b", 0)] {
        pool.task().key(key).submit_retrying(flaky(&gate, number, failures)).await.unwrap();
    }
    pool.shutdown().await;
    assert_eq!(gate.started(), [0, 2, 0, 0, 1]);
}
