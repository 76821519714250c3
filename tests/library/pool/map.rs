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
async fn the_first_error_stops_an_unordered_stream_or_a_vec_at_once() {
    let pool = pool(Config::new(2));
    let fail_the_quick = |seconds| async move {
        if after(seconds).await == 1 { Err(Error::Failed) } else { Ok(()) }
    };
    let results: Vec<_> =
        pool.try_map([900, 1, 900, 900, 900, 900], fail_the_quick).unordered().collect().await;
    within_bound(pool.idle()).await;
    assert_eq!((results, pool.stats().totals.accepted), (vec![Err(Error::Failed)], 4));
    assert_eq!(
        within_bound(pool.try_map([900, 1], fail_the_quick).into_vec()).await,
        Err(Error::Failed)
    );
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

async fn fail_if_odd(seconds: u32) -> Result<u32, Error> {
    if after(seconds).await % 2 == 1 {
        Err(Error::Panicked(seconds.to_string()))
    } else {
        Ok(seconds)
    }
}

#[tokio::test(start_paused = true)]
async fn an_ordered_map_gives_every_result_before_its_first_error() {
    let pool = pool(Config::new(4));
    for (items, values, failed) in
        [([50, 2, 4, 3, 900], &[50, 2, 4][..], 3), ([8, 5, 900, 1, 2], &[8], 5)]
    {
        let mut expected = Vec::from_iter(values.iter().copied().map(Ok));
        expected.push(Err(Error::Panicked(failed.to_string())));
        assert_eq!(
            within_bound(pool.try_map(items, fail_if_odd).collect::<Vec<_>>()).await,
            expected
        );
        let in_place = pool.map_borrowed(items, fail_if_odd).or_else(Err).stop_on_error();
        assert_eq!(within_bound(in_place.collect::<Vec<_>>()).await, expected);
        within_bound(pool.idle()).await;
    }
}

#[tokio::test(start_paused = true)]
async fn no_later_item_runs_while_an_ordered_map_waits_for_an_earlier_one() {
    let (pool, gate) = (pool(Config::new(3)), Gate::new());
    let item = |seconds| {
        let gate = gate.clone();
        async move {
            let _inside = gate.enter(seconds as usize);
            fail_if_odd(seconds).await
        }
    };
    let mut results = pool.try_map([50, 1, 900, 2, 4], item);
    assert!(tokio::time::timeout(9 * SECOND, results.next()).await.is_err());
    assert_eq!((gate.started(), gate.running()), (vec![50, 1, 900], 1));
}

#[tokio::test(start_paused = true)]
async fn an_items_own_error_counts_as_a_failure() {
    let pool = pool(Config::new(1).retries(3));
    pool.try_map([2, 1], fail_if_odd).count().await;
    pool.map([1, 2], fail_if_odd).or_else(Err).count().await;
    pool.map_borrowed([1, 2], fail_if_odd).or_else(Err).count().await;
    let totals = pool.stats().totals;
    assert_eq!((totals.succeeded, totals.failed, totals.retried), (3, 3, 0));
}

#[tokio::test(start_paused = true)]
async fn an_endless_map_ends_when_no_item_can_be_accepted() {
    let pool = pool(Config::new(2));
    let unknown: Vec<_> = pool.task().class("no").map(1.., after).take(99).collect().await;
    assert_eq!(unknown, [Err(Error::UnknownClass("no".into()))]);
    let mut results = pool.map(1.., after);
    assert_eq!(results.next().await, Some(Ok(1)));
    pool.close();
    assert_eq!(
        results.take(99).collect::<Vec<_>>().await,
        [Ok(2), Ok(3), Ok(4), Err(Error::Closed)]
    );
    let in_place: Vec<_> = pool.map_borrowed(1.., after).take(99).collect().await;
    assert!(in_place.len() <= 4 && in_place.contains(&Err(Error::Closed)));
}

#[tokio::test(start_paused = true)]
async fn the_reader_of_a_map_in_place_may_use_the_pool() {
    for (workers, ordered) in [(1, true), (2, true), (2, false)] {
        let pool = pool(Config::new(workers));
        let results = pool.map_borrowed(1..=9, after);
        let mut results = if ordered { results } else { results.unordered() };
        for number in 1..=9 {
            assert_eq!(results.next().await, Some(Ok(number)));
            assert_eq!(within_bound(pool.run(async {})).await, Ok(()));
        }
        assert_eq!(results.next().await, None);
    }
}

#[tokio::test(start_paused = true)]
async fn a_slow_reader_times_out_no_task_of_a_map_in_place() {
    let pool = pool(Config::new(2).timeout(20 * SECOND));
    let mut results = pool.map_borrowed(1..=6, async |seconds| after(after(seconds).await).await);
    for number in 1..=6 {
        assert_eq!(results.next().await, Some(Ok(number)));
        after(30).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_wide_map_in_place_polls_each_future_only_a_few_times() {
    let (pool, polls) = (pool(Config::new(4000)), std::cell::Cell::new(0));
    let end = tokio::time::Instant::now() + SECOND;
    let item = async |_| {
        let mut sleep = std::pin::pin!(tokio::time::sleep_until(end));
        std::future::poll_fn(|cx| {
            polls.set(polls.get() + 1);
            sleep.as_mut().poll(cx)
        })
        .await
    };
    pool.map_borrowed(0..4000, &item).into_vec().await.unwrap();
    assert!(polls.get() <= 3 * 4000, "{} polls", polls.get());
}

#[tokio::test(start_paused = true)]
async fn an_unordered_map_in_place_gives_what_had_succeeded_before_its_error() {
    let pool = pool(Config::new(4));
    let spawned: Vec<_> = pool.try_map([4, 2, 5, 8], fail_if_odd).unordered().collect().await;
    let in_place = pool.map_borrowed([4, 2, 5, 8], fail_if_odd).or_else(Err).unordered();
    assert_eq!(spawned.len(), 3);
    assert_eq!(in_place.stop_on_error().collect::<Vec<_>>().await, spawned);
}
