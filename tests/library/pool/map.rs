use futures_util::StreamExt;
use hotpool::{Error, WhenFull};
use tokio::time::sleep;

use super::*;

async fn after(seconds: u32) -> u32 {
    sleep(seconds * SECOND).await;
    seconds
}

#[tokio::test(start_paused = true)]
async fn results_come_in_input_order_or_as_they_finish() {
    let pool = pool(Config::new(3));
    assert_eq!(pool.map([3, 1, 2], after).into_vec().await, Ok(vec![3, 1, 2]));
    assert_eq!(pool.map([3, 1, 2], after).unordered().into_vec().await, Ok(vec![1, 2, 3]));
}

#[tokio::test(start_paused = true)]
async fn an_endless_input_is_read_lazily_and_dropping_the_stream_cancels() {
    let (pool, gate, mut taken) = (pool(Config::new(2)), Gate::new(), 0);
    let mut stream = pool.map((0..).inspect(|_| taken += 1), |number| gate.task(number));
    assert_eq!(pool.stats().totals.accepted, 0);
    assert!(tokio::time::timeout(SECOND, stream.next()).await.is_err());
    drop(stream);
    within_bound(pool.idle()).await;
    assert_eq!((taken, gate.running(), pool.stats().totals.cancelled), (4, 0, 4));
}

#[tokio::test(start_paused = true)]
async fn map_waits_for_room_even_under_reject() {
    let pool = pool(Config::new(2).queue(0).when_full(WhenFull::Reject));
    assert_eq!(pool.map([1; 50], after).into_vec().await, Ok(vec![1; 50]));
}

#[tokio::test(start_paused = true)]
async fn the_first_error_stops_the_stream_at_once() {
    let pool = pool(Config::new(2));
    let fail_the_quick = |seconds| async move {
        if after(seconds).await == 1 { Err(Error::Failed) } else { Ok(()) }
    };
    let results: Vec<_> =
        pool.try_map([900, 1, 900, 900, 900, 900], fail_the_quick).collect().await;
    within_bound(pool.idle()).await;
    assert_eq!((results, pool.stats().totals.accepted), (vec![Err(Error::Failed)], 4));
}

#[tokio::test(start_paused = true)]
async fn a_refusal_is_its_items_result() {
    let pool = pool(Config::new(2));
    pool.close();
    assert_eq!(
        pool.map([1, 2], after).collect::<Vec<_>>().await,
        [Err(Error::Closed), Err(Error::Closed)]
    );
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_is_not_being_read_keeps_no_worker_idle() {
    let (pool, gate) = (pool(Config::new(1).queue(0)), Gate::new());
    let mut results = pool.map(0..3, |n| async move { n });
    assert_eq!(results.next().await, Some(Ok(0)));
    settle().await;
    gate.submit(pool.task(), [0]).await;
    assert_eq!(results.next().await, Some(Ok(1)));
    assert_eq!(pool.stats().blocked, 1);
    gate.open();
    assert_eq!(within_bound(pool.run(async { 7 })).await, Ok(7));
    assert_eq!(results.into_vec().await, Ok(vec![2]));
}

#[tokio::test(start_paused = true)]
async fn dropping_a_stream_withdraws_the_item_that_waits_for_room() {
    let (pool, gate) = (pool(Config::new(1).queue(0)), Gate::new());
    gate.submit(pool.task(), [0]).await;
    let mut results = pool.map(1.., |n| gate.task(n));
    assert!(tokio::time::timeout(SECOND, results.next()).await.is_err());
    drop(results);
    gate.pass(1).await;
    assert_eq!((gate.started(), pool.stats().blocked), (vec![0], 0));
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_waits_for_room_in_its_own_pool_gets_an_error() {
    let pool = pool(Config::new(1).queue(0));
    let nested = pool.run(pool.map(0..3, |n| async move { n }).into_vec());
    assert_eq!(within_bound(nested).await, Ok(Err(hotpool::Error::Deadlock)));
}
