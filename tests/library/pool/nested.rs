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
