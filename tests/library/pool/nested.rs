use std::pin::pin;

use futures_util::future::{BoxFuture, Either, FutureExt, select};
use futures_util::stream::{FuturesUnordered, StreamExt};
use hotpool::Error;
use tokio::task::yield_now;
use tokio::time::{Instant, sleep, timeout};

use super::*;

#[tokio::test(start_paused = true)]
async fn a_task_that_awaits_its_own_full_pool_gets_an_error() {
    for queue in [0, 10] {
        let pool = pool(Config::new(1).queue(queue));
        let inner = pool.clone();
        let outer = pool.submit(async move { inner.submit(async {}).await?.await }).await.unwrap();
        assert_eq!(within_bound(outer).await, Ok(Err(Error::Deadlock)));
        assert_eq!(within_bound(pool.run(pool.run(async {}))).await, Ok(Err(Error::Deadlock)));
    }
}

#[tokio::test(start_paused = true)]
async fn nested_waits_succeed_while_another_task_can_make_room() {
    let (pool, gate) = (pool(Config::new(2).queue(1)), Gate::new());
    gate.submit(pool.task(), [0]).await;
    let inner = pool.clone();
    let outer = pool
        .submit(async move { inner.map(0..20, |n| async move { n }).into_vec().await })
        .await
        .unwrap();
    gate.pass(1).await;
    assert_eq!(within_bound(outer).await, Ok(Ok(Vec::from_iter(0..20))));
}

#[tokio::test(start_paused = true)]
async fn a_task_may_submit_to_its_own_pool_without_awaiting() {
    let pool = pool(Config::new(1));
    let inner = pool.run(pool.submit(async { 7 })).await.unwrap().unwrap();
    assert_eq!(inner.await, Ok(7));
}

#[tokio::test(start_paused = true)]
async fn a_shrink_that_strands_a_nested_wait_ends_it() {
    let (pool, gate) = (pool(Config::new(2)), Gate::new());
    gate.submit(pool.task(), [0]).await;
    let inner = pool.clone();
    let outer = pool.submit(async move { inner.run(async {}).await }).await.unwrap();
    settle().await;
    pool.reconfigure(Config::new(1)).unwrap();
    gate.pass(1).await;
    assert_eq!(within_bound(outer).await, Ok(Err(Error::Deadlock)));
}

#[tokio::test(start_paused = true)]
async fn a_task_that_awaits_its_own_key_gets_an_error() {
    let (pool, gate) = (pool(Config::new(8).per_key(1)), Gate::new());
    gate.submit(pool.task(), [0]).await;
    let keyed = pool.task().key("a");
    assert_eq!(within_bound(keyed.run(keyed.run(async {}))).await, Ok(Err(Error::Deadlock)));
}

#[tokio::test]
async fn a_closure_that_waits_for_its_own_pool_gets_an_error() {
    let pool = pool(Config::new(1));
    let inner = pool.clone();
    let outer = pool
        .submit_blocking(move || inner.task().submit_from_thread(async {})?.wait())
        .await
        .unwrap();
    assert_eq!(within_bound(outer).await, Ok(Err(Error::Deadlock)));
}

#[tokio::test(start_paused = true)]
async fn a_wait_for_a_key_that_is_backing_off_is_no_deadlock() {
    let pool = pool(Config::new(4).per_key(1).retries(1));
    let keyed = pool.task().key("a");
    keyed.submit_retrying(|| async { Err::<(), _>("busy") }).await.unwrap();
    settle().await;
    assert_eq!(within_bound(pool.run(keyed.run(async { 7 }))).await, Ok(Ok(7)));
}

#[tokio::test(start_paused = true)]
async fn a_wait_for_a_key_whose_holder_awaits_a_delayed_task_is_no_deadlock() {
    let pool = pool(Config::new(4).per_key(1));
    let keyed = pool.task().key("a");
    let holder = keyed.run(pool.task().delay(SECOND).run(async { 1 }));
    let waiter = pool.run(keyed.run(async { 2 }));
    assert_eq!(within_bound(async { tokio::join!(holder, waiter) }).await, (Ok(Ok(1)), Ok(Ok(2))));
}

#[tokio::test(start_paused = true)]
async fn a_key_is_stuck_only_if_all_its_holders_wait_for_that_key() {
    let pool = pool(Config::new(8).per_key(2));
    let keyed = pool.task().key("a");
    let holder = keyed.run(pool.run(tokio::time::sleep(SECOND)));
    let waiter = keyed.run(keyed.run(async { 2 }));
    assert_eq!(within_bound(async { tokio::join!(holder, waiter) }).await, (Ok(Ok(())), Ok(Ok(2))));

    let gate = Gate::new();
    gate.submit(pool.task(), [0]).await;
    let chain = keyed.run(keyed.run(keyed.run(async {})));
    assert_eq!(within_bound(chain).await, Ok(Ok(Err(Error::Deadlock))));
}

#[tokio::test(start_paused = true)]
async fn a_pause_ends_no_nested_wait() {
    let pool = pool(Config::new(2));
    let inner = pool.clone();
    let outer = pool.submit(async move { inner.run(async { 7 }).await }).await.unwrap();
    pool.reconfigure(Config::new(0)).unwrap();
    settle().await;
    pool.reconfigure(Config::new(2)).unwrap();
    assert_eq!(within_bound(outer).await, Ok(Ok(7)));
}

#[tokio::test(start_paused = true)]
async fn a_task_that_has_passed_a_handle_on_no_longer_waits_for_it() {
    let (pool, gate) = (pool(Config::new(2)), Gate::new());
    gate.submit(pool.task(), [0]).await;
    let outer = pool.run(async {
        let mut inner = pool.submit(async { 7 }).await.unwrap();
        assert!(tokio::time::timeout(SECOND, &mut inner).await.is_err());
        let inner = tokio::spawn(inner);
        settle().await;
        pool.reconfigure(Config::new(1)).unwrap();
        gate.pass(1).await;
        Some(inner)
    });
    assert_eq!(within_bound(outer.await.unwrap().unwrap()).await.unwrap(), Ok(7));
}

/// A pool's only worker awaits a child in this way, and then the child must still run.
async fn child_survives<F>(wait: impl FnOnce(Task<u32>) -> F + Send + 'static)
where
    F: Future<Output = Task<u32>> + Send,
{
    let pool = pool(Config::new(1).per_key(1));
    let inner = pool.clone();
    let parent = async move {
        let child = wait(inner.task().key("a").submit(async { 7 }).await.unwrap()).await;
        sleep(60 * SECOND).await;
        [child]
    };
    let [child] = pool.task().key("a").submit(parent).await.unwrap().await.unwrap();
    assert_eq!(within_bound(child).await, Ok(7));
}

#[tokio::test(start_paused = true)]
#[expect(clippy::async_yields_async, reason = "each wait hands its child back")]
async fn a_wait_with_a_way_out_is_no_deadlock() {
    for limit in [SECOND / 100, 3600 * SECOND] {
        child_survives(move |mut child| async move {
            timeout(limit, &mut child).await.unwrap_err();
            child
        })
        .await;
        child_survives(move |child| async move {
            let mut set = FuturesUnordered::from_iter([child]);
            timeout(limit, set.next()).await.unwrap_err();
            set.into_iter().next().unwrap()
        })
        .await;
    }
    child_survives(|mut child| async move {
        assert!((&mut child).now_or_never().is_none());
        child
    })
    .await;
    child_survives(|mut child| async move {
        FuturesUnordered::from_iter([timeout(SECOND, &mut child)])
            .next()
            .await
            .unwrap()
            .unwrap_err();
        child
    })
    .await;
}

#[tokio::test(start_paused = true)]
#[expect(clippy::async_yields_async, reason = "each wait hands its child back")]
async fn a_task_that_goes_from_one_wait_to_the_next_is_not_stuck() {
    child_survives(|mut child| async move {
        select(&mut child, pin!(yield_now())).await;
        timeout(3600 * SECOND, &mut child).await.unwrap_err();
        child
    })
    .await;
    child_survives(|mut child| async move {
        let (sender, mut messages) = tokio::sync::mpsc::unbounded_channel();
        (0..1000).for_each(|number| sender.send(number).unwrap());
        drop(sender);
        while let Either::Right((Some(_), _)) = select(&mut child, pin!(messages.recv())).await {}
        child
    })
    .await;

    let pool = pool(Config::new(1));
    let parent = pool.run(async {
        select(pin!(pool.run(async {})), pin!(yield_now())).await;
        timeout(SECOND, pool.run(async {})).await.ok()
    });
    assert_eq!(within_bound(parent).await, Ok(None));
}

#[tokio::test(start_paused = true)]
async fn another_pools_task_in_a_group_is_a_way_out() {
    let (pool, other) = (pool(Config::new(1)), pool(Config::new(1)));
    let parent = pool.run(async {
        let mut group = pool.group();
        group.submit(async {}).await.unwrap();
        group.push(other.submit(sleep(60 * SECOND)).await.unwrap());
        [group.join_next().await, group.join_next().await]
    });
    assert_eq!(within_bound(parent).await, Ok([Some(Ok(())), Some(Err(Error::Deadlock))]));
}

#[tokio::test(start_paused = true)]
async fn a_keys_holder_is_stuck_only_once_its_other_children_have_ended() {
    for directly in [true, false] {
        let (pool, gate) = (pool(Config::new(8).per_key(1)), Gate::new());
        // This one runs throughout, so the pool as a whole is never stuck.
        gate.submit(pool.task(), [0]).await;
        let (keyed, inner) = (pool.task().key("a"), pool.clone());
        let holder = keyed.run(async {
            let mut group = pool.group();
            group.submit(sleep(SECOND).map(Ok)).await.unwrap();
            group.push(match directly {
                true => keyed.submit(async { Ok(()) }).await.unwrap(),
                false => {
                    let between = async move { inner.task().key("a").run(async {}).await };
                    pool.submit(between).await.unwrap()
                }
            });
            group.map(|result| result?).collect::<Vec<_>>().await
        });
        assert_eq!(within_bound(holder).await, Ok(vec![Ok(()), Err(Error::Deadlock)]));
    }
}

#[tokio::test(start_paused = true)]
async fn a_keys_deadlock_harms_no_task_that_only_waits_behind_it() {
    for bystander_first in [true, false] {
        let pool = pool(Config::new(8).per_key(1));
        let keyed = pool.task().key("a");
        let holder = keyed.run(sleep(2 * SECOND).then(|()| keyed.run(async {})));
        let bystander = pool.run(sleep(SECOND).then(|()| keyed.run(async { 7 })));
        let ends = match bystander_first {
            true => within_bound(async { tokio::join!(bystander, holder) }).await,
            false => {
                let (holder, bystander) =
                    within_bound(async { tokio::join!(holder, bystander) }).await;
                (bystander, holder)
            }
        };
        assert_eq!(ends, (Ok(Ok(7)), Ok(Err(Error::Deadlock))));
    }
}

#[tokio::test(start_paused = true)]
async fn a_deadlock_is_found_once_the_way_out_has_passed() {
    let (pool, began) = (pool(Config::new(1)), Instant::now());
    let parent = pool.run(async {
        let mut child = pool.submit(async {}).await.unwrap();
        timeout(SECOND, &mut child).await.unwrap_err();
        child.await
    });
    assert_eq!((within_bound(parent).await, began.elapsed()), (Ok(Err(Error::Deadlock)), SECOND));
}

#[tokio::test(start_paused = true)]
async fn a_deadlock_is_found_at_once_through_a_group_a_map_or_a_retry() {
    let (pool, began) = (pool(Config::new(1)), Instant::now());
    let through_group = pool.run(async {
        let mut group = pool.group();
        group.submit(async {}).await.unwrap();
        group.join_next().await
    });
    assert_eq!(within_bound(through_group).await, Ok(Some(Err(Error::Deadlock))));
    let through_map = pool.run(pool.map(0..9, |_| async {}).into_vec());
    assert_eq!(within_bound(through_map).await, Ok(Err(Error::Deadlock)));
    let inner = pool.clone();
    let attempt = move || {
        let inner = inner.clone();
        async move { inner.run(async {}).await }
    };
    let retrying = pool.task().submit_retrying(attempt).await.unwrap();
    assert_eq!(within_bound(retrying).await, Ok(Err(Error::Deadlock)));
    assert_eq!(began.elapsed(), Duration::ZERO);
}

#[tokio::test(start_paused = true)]
async fn a_deadlock_is_found_through_another_crates_combinator() {
    let pool = pool(Config::new(1));
    let parent = pool.run(async {
        let children = (0..40).map(|_| pool.try_submit(async {}).unwrap());
        futures_util::future::join_all(children).await
    });
    assert_eq!(timeout(600 * SECOND, parent).await.unwrap(), Ok(vec![Err(Error::Deadlock); 40]));
}

fn crawl(pool: Pool, depth: u32) -> BoxFuture<'static, ()> {
    Box::pin(async move {
        for _ in 0..if depth < 4 { 10 } else { 0 } {
            pool.task().beyond_queue().submit(crawl(pool.clone(), depth + 1)).await.unwrap();
        }
    })
}

#[tokio::test(start_paused = true)]
async fn children_beyond_the_queue_all_run() {
    let pool = pool(Config::new(4).queue(8));
    pool.submit(crawl(pool.clone(), 0)).await.unwrap();
    within_bound(pool.idle()).await;
    assert_eq!(pool.stats().totals.succeeded, 11_111);
    assert!(Error::Deadlock.to_string().contains("beyond_queue"));
}

#[tokio::test(start_paused = true)]
async fn tasks_beyond_the_queue_have_a_bound() {
    let pool = pool(Config::new(0).queue(2).max_scheduled(3));
    let accepted = (0..9).filter(|_| pool.task().beyond_queue().try_submit(async {}).is_ok());
    assert_eq!(accepted.count(), 5);
}
