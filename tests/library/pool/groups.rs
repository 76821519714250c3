use hotpool::Error;

use super::*;

#[tokio::test(start_paused = true)]
async fn a_group_gives_results_as_they_finish() {
    let mut group = pool(Config::new(3)).group();
    for seconds in [3, 1, 2] {
        let task = async move { (tokio::time::sleep(seconds * SECOND).await, seconds).1 };
        group.submit(task).await.unwrap();
    }
    assert_eq!((group.join_next().await, group.len()), (Some(Ok(1)), 2));
    group.cancel_all();
    for expected in [Some(Err(Error::Cancelled)), Some(Err(Error::Cancelled)), None] {
        assert_eq!(group.join_next().await, expected);
    }
}

#[tokio::test(start_paused = true)]
async fn dropping_a_group_cancels_its_own_tasks_only() {
    let (pool, gate) = (pool(Config::new(4).per_key(1)), Gate::new());
    let mut group = pool.task().key("a").group();
    for number in 0..3 {
        group.submit(gate.task(number)).await.unwrap();
    }
    gate.submit(pool.task(), [9]).await;
    drop(group);
    settle().await;
    assert_eq!((gate.started(), gate.running(), pool.stats().totals.cancelled), (vec![0, 9], 1, 3));
}

#[tokio::test(start_paused = true)]
async fn a_handle_can_cancel_on_drop() {
    let (pool, gate) = (pool(Config::new(1)), Gate::new());
    drop(gate.submit(pool.task(), [0]).await.remove(0).cancel_on_drop());
    within_bound(pool.idle()).await;
    assert_eq!(pool.stats().totals.cancelled, 1);
}

#[tokio::test(start_paused = true)]
async fn a_long_chain_of_tasks_that_own_each_other_is_cancelled_whole() {
    const LENGTH: u64 = 50_000;
    let pool = pool(Config::new(0).queue(LENGTH as usize));
    let mut last = pool.submit(async {}).await.unwrap().cancel_on_drop();
    for _ in 1..LENGTH {
        last = pool.submit(async move { _ = last.await }).await.unwrap().cancel_on_drop();
    }
    drop(last);
    assert_eq!(pool.stats().totals.cancelled, LENGTH);
    within_bound(pool.idle()).await;
}

/// A handle that is polled with no cooperative budget left loses its place, so the order shows that
/// none was polled in vain.
#[tokio::test(start_paused = true)]
async fn a_large_group_or_map_is_drained_in_one_pass() {
    let pool = pool(Config::new(1000));
    let mut group = pool.group();
    for number in 0..1000 {
        group.submit(async move { number }).await.unwrap();
    }
    pool.idle().await;
    for number in 0..1000 {
        assert_eq!(group.join_next().await, Some(Ok(number)));
    }
    let gate = Gate::new();
    let mut map = pool.map(0..1000, |number| gate.task(number)).unordered();
    assert!(tokio::time::timeout(SECOND, map.next()).await.is_err());
    gate.pass(1000).await;
    assert_eq!(map.into_vec().await, Ok(Vec::from_iter(0..1000)));
}
