use hotpool::{Error, Schedule, WhenFull};

use super::*;

#[tokio::test(start_paused = true)]
async fn blocked_submitters_get_in_first_come_first_served_up_to_max_waiters() {
    let (pool, gate) = (pool(Config::new(1).queue(1).max_waiters(3)), Gate::new());
    for number in 0..5 {
        gate.submitter(&pool, "default", number).await;
    }
    assert_eq!(pool.submit(async {}).await.unwrap_err(), Error::Full);
    gate.pass(5).await;
    assert_eq!(gate.started(), [0, 1, 2, 3, 4]);
}

#[tokio::test(start_paused = true)]
async fn reject_refuses_and_counts_and_try_submit_hands_the_future_back() {
    let (pool, gate) = (pool(Config::new(2).queue(1).when_full(WhenFull::Reject)), Gate::new());
    gate.submit(pool.task(), 0..3).await;
    assert_eq!(pool.run(async {}).await, Err(Error::Full));
    let refused = pool.try_submit(async { "still mine" }).unwrap_err();
    assert_eq!((refused.error, refused.future.await), (Error::Full, "still mine"));
    let totals = pool.stats().totals;
    assert_eq!((totals.accepted, totals.rejected.total()), (3, 2));
}

#[tokio::test]
async fn a_burst_that_fits_is_never_refused() {
    let pool = pool(Config::new(4).queue(20_000).when_full(WhenFull::Reject));
    for _ in 0..10_000 {
        pool.try_submit(async {}).unwrap();
    }
    assert_eq!(pool.shutdown().await.finished, 10_000);
}

#[tokio::test(start_paused = true)]
async fn drop_oldest_evicts_the_lowest_class_first_and_never_a_higher_one() {
    let config = Config::new(0)
        .queue(3)
        .when_full(WhenFull::DropOldest)
        .class("urgent", 9)
        .class("default", 2)
        .class("bulk", 1);
    let (pool, gate) = (pool(config.clone()), Gate::new());
    let mut tasks = Vec::new();
    for (number, class) in
        ["default", "bulk", "urgent", "default", "default"].into_iter().enumerate()
    {
        tasks.extend(gate.submit(pool.task().class(class), [number]).await);
    }
    assert_eq!(pool.task().class("bulk").submit(async {}).await.unwrap_err(), Error::Full);
    pool.reconfigure(config.workers(1)).unwrap();
    gate.open();
    let results = futures_util::future::join_all(tasks).await;
    assert_eq!(results, [Err(Error::Dropped), Err(Error::Dropped), Ok(2), Ok(3), Ok(4)]);
    assert_eq!(pool.stats().totals.dropped, 2);
}

#[tokio::test(start_paused = true)]
async fn caller_runs_holds_the_submitter_and_is_counted_apart() {
    let config = Config::new(1).queue(0).when_full(WhenFull::CallerRuns).max_waiters(1);
    let (pool, gate) = (pool(config), Gate::new());
    gate.submit(pool.task(), [0]).await;
    let caller = gate.submitter(&pool, "default", 1).await;
    let stats = pool.stats();
    assert_eq!((gate.running(), stats.running, stats.caller_running), (2, 1, 1));
    assert!(!caller.is_finished());
    assert_eq!(pool.run(async {}).await, Err(Error::Full));
    gate.open();
    let task = caller.await.unwrap().unwrap();
    assert!(task.is_finished());
    assert_eq!((task.await, pool.stats().totals.caller_runs), (Ok(1), 1));
}

#[tokio::test(start_paused = true)]
async fn caller_runs_does_not_get_round_a_pause_or_a_key() {
    let config =
        Config::new(0).queue(0).when_full(WhenFull::CallerRuns).per_key(1).submit_timeout(SECOND);
    let (pool, gate) = (pool(config.clone()), Gate::new());
    assert_eq!(pool.run(async {}).await, Err(Error::SubmitTimeout));
    pool.reconfigure(config.workers(1)).unwrap();
    gate.submit(pool.task().key("a"), [0]).await;
    assert_eq!(pool.task().key("a").run(async {}).await, Err(Error::SubmitTimeout));
    assert_eq!(pool.task().key("b").run(async {}).await, Ok(()));
}

#[tokio::test(start_paused = true)]
async fn priority_orders_blocked_submitters_too() {
    let config = Config::new(1).queue(0).schedule(Schedule::Priority).class("urgent", 2);
    let (pool, gate) = (pool(config), Gate::new());
    for (number, class) in
        ["default", "default", "urgent", "default", "urgent"].into_iter().enumerate()
    {
        gate.submitter(&pool, class, number).await;
    }
    gate.pass(5).await;
    assert_eq!(gate.started(), [0, 2, 4, 1, 3]);
}
