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

#[tokio::test(start_paused = true)]
async fn a_waiting_map_follows_a_grow() {
    let (pool, gate) = (pool(Config::new(1)), Gate::new());
    let items = gate.clone();
    tokio::spawn(pool.map(0..99, move |number| items.task(number)).into_vec());
    settle().await;
    pool.reconfigure(Config::new(20)).unwrap();
    settle().await;
    assert_eq!(gate.running(), 20);
}

#[tokio::test(start_paused = true)]
async fn no_task_begins_after_the_first_error_of_any_kind() {
    for (kind, error) in
        [Error::Failed, Error::TimedOut, Error::Panicked("no".into())].into_iter().enumerate()
    {
        let (pool, gate) = (pool(Config::new(1).timeout(SECOND)), Gate::new());
        let item = |number| {
            let gate = gate.clone();
            async move {
                gate.enter(number);
                match kind {
                    0 => Err(Error::Failed),
                    1 => Ok(after(9).await),
                    _ => panic!("no"),
                }
            }
        };
        assert_eq!(pool.try_map(0..9, item).into_vec().await, Err(error));
        within_bound(pool.idle()).await;
        assert_eq!(gate.started(), [0]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_map_can_keep_the_callers_own_error_type() {
    let pool = pool(Config::new(2).timeout(5 * SECOND));
    let item = |seconds| async move { if after(seconds).await == 2 { Err("bad") } else { Ok(()) } };
    let run = |items| pool.map(items, item).or_else(|_| Err("pool")).stop_on_error().into_vec();
    assert_eq!((run([1, 2]).await, run([1, 9]).await), (Err("bad"), Err("pool")));
}

#[tokio::test(start_paused = true)]
async fn a_map_takes_a_stream_and_options() {
    let pool = pool(Config::new(9).per_key(1).class("bulk", 1));
    let (items, began) =
        (futures_util::stream::iter([1, 9, 1]).then(after), tokio::time::Instant::now());
    let options = pool.task().class("bulk").key("a").timeout(5 * SECOND);
    let results: Vec<_> = options.map_stream(items, after).collect().await;
    assert_eq!((results, began.elapsed()), (vec![Ok(1), Err(Error::TimedOut), Ok(1)], 16 * SECOND));
    assert_eq!(pool.stats().classes["bulk"].totals.accepted, 3);
}

#[tokio::test(start_paused = true)]
async fn a_map_in_place_borrows_and_keeps_to_the_limit() {
    let (pool, gate) = (pool(Config::new(2).queue(0).when_full(WhenFull::Reject)), Gate::new());
    let words = ["ccc", "a", "bb", "dddd"].map(std::rc::Rc::<str>::from);
    let length = async |word: &std::rc::Rc<str>| {
        let _inside = gate.enter(0);
        after(word.len() as u32).await
    };
    assert_eq!(pool.map_borrowed(&words, &length).into_vec().await, Ok(vec![3, 1, 2, 4]));
    assert_eq!(gate.peak(), 2);
}
