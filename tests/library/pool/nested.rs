use hotpool::Error;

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
