use hotpool::{Error, Rate, WhenFull};
use tokio::time::sleep;

use super::*;

#[tokio::test(start_paused = true)]
async fn a_permit_holds_its_worker_and_key_wherever_it_goes() {
    let (pool, gate) = (pool(Config::new(2).per_key(1)), Gate::new());
    let permit = pool.task().key("a").acquire().await.unwrap();
    gate.submit(pool.task().key("a"), [0]).await;
    gate.submit(pool.task(), [1]).await;
    assert_eq!(gate.started(), [1]);
    std::thread::spawn(move || drop(permit)).join().unwrap();
    settle().await;
    assert_eq!((gate.started(), pool.stats().totals.succeeded), (vec![1, 0], 1));
}

#[tokio::test(start_paused = true)]
async fn a_try_never_queues_evicts_or_passes_the_limit() {
    for when_full in [WhenFull::Block, WhenFull::DropOldest, WhenFull::CallerRuns] {
        for queue in [1, 9] {
            let pool = pool(Config::new(1).queue(queue).when_full(when_full));
            assert_eq!(pool.try_run(async { 7 }).await, Ok(7));
            let permit = pool.try_acquire().unwrap();
            let queued = pool.submit(async {}).await.unwrap();
            assert_eq!(pool.try_acquire().unwrap_err(), Error::Full);
            assert_eq!(pool.try_run(async {}).await, Err(Error::Full));
            drop(permit);
            assert_eq!((queued.await, pool.stats().totals.rejected.full), (Ok(()), 2));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_try_obeys_the_rate_and_a_hold() {
    let pool = pool(Config::new(9).rate(Rate::per_second(1)));
    assert!(pool.try_acquire().is_ok() && pool.try_acquire().is_err());
    pool.hold(5 * SECOND);
    sleep(2 * SECOND).await;
    assert!(pool.try_acquire().is_err());
    sleep(3 * SECOND).await;
    assert!(pool.try_acquire().is_ok());
}

#[tokio::test(start_paused = true)]
async fn a_permit_counts_as_failed_if_marked_timed_out_or_dropped_by_a_panic() {
    let pool = pool(Config::new(1).timeout(SECOND));
    pool.acquire().await.unwrap().fail();
    let mut permit = pool.acquire().await.unwrap();
    assert_eq!(permit.run(sleep(2 * SECOND)).await, Err(Error::TimedOut));
    assert_eq!(pool.stats().running, 1);
    drop(permit);
    let permit = pool.acquire().await.unwrap();
    let panics = async move {
        let _permit = permit;
        panic!("no luck")
    };
    assert!(tokio::spawn(panics).await.is_err());
    assert_eq!((pool.stats().totals.failed, pool.stats().running), (3, 0));
}

#[tokio::test(start_paused = true)]
async fn a_cancel_reaches_what_a_permit_runs() {
    let pool = pool(Config::new(1));
    let mut permit = pool.acquire().await.unwrap();
    let ticket = permit.ticket();
    let running = tokio::spawn(async move { permit.run(std::future::pending::<()>()).await });
    settle().await;
    assert!(pool.cancel(ticket));
    assert_eq!(within_bound(running).await.unwrap(), Err(Error::Cancelled));
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_permit_runs_nothing_more() {
    let pool = pool(Config::new(1));
    let mut permit = pool.acquire().await.unwrap();
    assert!(pool.cancel(permit.ticket()));
    for _ in 0..2 {
        assert_eq!(permit.run(async {}).await, Err(Error::Cancelled));
    }
}
