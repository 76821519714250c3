use hotpool::{Error, Rate, State};
use tokio::time::{Instant, sleep};

use super::*;

async fn start_times(pool: &Pool, tasks: usize) -> Vec<u128> {
    let began = Instant::now();
    let runs = (0..tasks).map(|_| pool.run(async { began.elapsed().as_millis() }));
    futures_util::future::try_join_all(runs).await.unwrap()
}

#[tokio::test(start_paused = true)]
async fn the_three_clocks_are_separate() {
    let config = Config::new(1)
        .queue(1)
        .submit_timeout(2 * SECOND)
        .queue_timeout(3 * SECOND)
        .timeout(9 * SECOND);
    let (pool, gate, began) = (pool(config), Gate::new(), Instant::now());
    let running = pool.submit(gate.task(0)).await.unwrap();
    let queued = pool.submit(gate.task(1)).await.unwrap();
    assert_eq!(pool.submit(gate.task(2)).await.unwrap_err(), Error::SubmitTimeout);
    assert_eq!(began.elapsed(), 2 * SECOND);
    let admitted_late = pool.submit(gate.task(3)).await.unwrap();
    assert_eq!((queued.await, began.elapsed()), (Err(Error::Expired), 3 * SECOND));
    assert_eq!((admitted_late.await, began.elapsed()), (Err(Error::Expired), 6 * SECOND));
    assert_eq!((running.await, began.elapsed()), (Err(Error::TimedOut), 9 * SECOND));
    let totals = pool.stats().totals;
    assert_eq!(
        (totals.expired, totals.failed, totals.rejected.submit_timeout, gate.running()),
        (2, 1, 1, 0)
    );
}

#[tokio::test(start_paused = true)]
async fn a_tasks_own_timeout_replaces_the_pools() {
    let pool = pool(Config::new(1).timeout(SECOND));
    assert_eq!(pool.task().timeout(9 * SECOND).run(sleep(5 * SECOND)).await, Ok(()));
    assert_eq!(pool.run(sleep(5 * SECOND)).await, Err(Error::TimedOut));
}

#[tokio::test]
async fn a_task_that_always_spends_its_budget_still_times_out() {
    let pool = pool(Config::new(1).timeout(SECOND / 100));
    let busy = async {
        loop {
            tokio::task::coop::consume_budget().await;
        }
    };
    assert_eq!(within_bound(pool.submit(busy).await.unwrap()).await.unwrap_err(), Error::TimedOut);
}

#[tokio::test(start_paused = true)]
async fn a_new_queue_timeout_sheds_the_old_backlog_and_spares_the_young() {
    let pool = pool(Config::new(0).queue(10_000));
    (0..5001).for_each(|_| drop(pool.try_submit(async {}).unwrap()));
    sleep(60 * SECOND).await;
    let young = pool.try_submit(async {}).unwrap();
    pool.reconfigure(Config::new(0).queue_timeout(30 * SECOND)).unwrap();
    assert_eq!(pool.stats().totals.expired, 5001);
    assert_eq!(pool.state(young.ticket()), Some(State::Queued));
}

#[tokio::test(start_paused = true)]
async fn rate_spaces_starts_after_a_burst() {
    let pool = pool(Config::new(8).rate(Rate::per_second(10)).burst(3));
    assert_eq!(start_times(&pool, 6).await, [0, 0, 0, 100, 200, 300]);
}

#[tokio::test(start_paused = true)]
async fn a_rate_above_the_timers_resolution_is_reached() {
    let pool = pool(Config::new(8).rate(Rate::per_second(5000)));
    let last = start_times(&pool, 1001).await.into_iter().max().unwrap();
    assert!((200..=202).contains(&last), "{last}");
}

#[tokio::test(start_paused = true)]
async fn a_swap_grants_no_fresh_burst() {
    let config = Config::new(8).rate(Rate::per_minute(60)).burst(2);
    let pool = pool(config.clone());
    assert_eq!(start_times(&pool, 2).await, [0, 0]);
    pool.reconfigure(config.workers(9)).unwrap();
    assert_eq!(start_times(&pool, 2).await, [1000, 2000]);
}

#[tokio::test(start_paused = true)]
async fn a_hold_and_a_cap_outlive_a_swap() {
    let (pool, gate) = (pool(Config::new(4)), Gate::new());
    pool.hold(5 * SECOND);
    pool.cap(Some(1));
    pool.reconfigure(Config::new(3)).unwrap();
    assert_eq!(pool.stats().held_for, Some(5 * SECOND));
    assert_eq!(start_times(&pool, 1).await, [5000]);
    gate.submit(pool.task(), 0..5).await;
    assert_eq!(gate.running(), 1);
    pool.cap(None);
    settle().await;
    assert_eq!(gate.running(), 3);
}

#[tokio::test(start_paused = true)]
async fn delayed_tasks_hold_no_worker_and_have_their_own_bound() {
    let (pool, began) = (pool(Config::new(1).queue(0).max_scheduled(2)), Instant::now());
    let later = pool.task().delay(5 * SECOND).submit(async move { began.elapsed() }).await.unwrap();
    assert_eq!(
        (pool.state(later.ticket()), pool.run(async {}).await),
        (Some(State::Scheduled), Ok(()))
    );
    let never = pool.task().delay(Duration::MAX).submit(async {}).await.unwrap();
    assert_eq!(pool.task().delay(SECOND).submit(async {}).await.unwrap_err(), Error::Full);
    assert_eq!(later.await, Ok(5 * SECOND));
    settle().await;
    assert!(never.cancel());
}

#[tokio::test(start_paused = true)]
async fn stats_give_wait_and_run_times() {
    let pool = pool(Config::new(1));
    for _ in 0..3 {
        pool.submit(async { sleep(SECOND).await }).await.unwrap();
    }
    pool.idle().await;
    let stats = pool.stats();
    assert_eq!(
        (stats.run.count(), stats.run.mean(), stats.wait.sum()),
        (3, Some(SECOND), 3 * SECOND)
    );
}
