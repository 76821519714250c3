use ::tower::{Layer, Service, ServiceExt, service_fn};
use axum_core::body::Body;
use hotpool::tower::PoolLayer;
use hotpool::{Error, WhenFull};
use http::Response;

use super::*;

#[tokio::test(start_paused = true)]
async fn clones_of_a_service_share_the_limit_and_follow_a_swap() {
    let config = Config::new(1).queue(1).when_full(WhenFull::Reject);
    let (pool, gate) = (pool(config.clone()), Gate::new());
    let inner = gate.clone();
    let service = PoolLayer::new(pool.clone()).layer(service_fn(move |number| {
        let task = inner.task(number);
        async { Ok::<_, Error>(task.await) }
    }));
    let calls = [0, 1].map(|number| tokio::spawn(service.clone().oneshot(number)));
    settle().await;
    assert_eq!((service.clone().oneshot(2).await, gate.running()), (Err(Error::Full), 1));
    pool.reconfigure(config.workers(2)).unwrap();
    settle().await;
    assert_eq!(gate.running(), 2);
    gate.open();
    for (number, call) in calls.into_iter().enumerate() {
        assert_eq!(call.await.unwrap(), Ok(number));
    }
}

#[tokio::test]
async fn a_refusal_can_become_a_response_without_calling_the_service() {
    let pool = pool(Config::new(0).queue(0).when_full(WhenFull::Reject));
    let layer =
        PoolLayer::new(pool).or_else(|error: Error| if error.is_overload() { 429 } else { 500 });
    let service =
        layer.layer(service_fn(|()| -> std::future::Ready<Result<u16, ()>> { panic!("called") }));
    assert_eq!(service.oneshot(()).await, Ok(429));
}

#[tokio::test(start_paused = true)]
async fn a_request_gives_its_call_a_key_and_an_error_counts_as_a_failure() {
    let (pool, gate) = (pool(Config::new(9).per_key(1)), Gate::new());
    let layer = PoolLayer::new(pool.clone()).classify(|number: &usize, task| task.key(number % 2));
    let inner = gate.clone();
    let service = layer.layer(service_fn(move |number| {
        let task = inner.task(number);
        async { (task.await > 0).then_some(()).ok_or(Error::Failed) }
    }));
    (0..4).for_each(|number| drop(tokio::spawn(service.clone().oneshot(number))));
    settle().await;
    assert_eq!(gate.started(), [0, 1]);
    gate.pass(4).await;
    assert_eq!((pool.stats().totals.succeeded, pool.stats().totals.failed), (3, 1));
}

#[tokio::test(start_paused = true)]
async fn under_backpressure_a_service_is_ready_only_with_a_worker() {
    let pool = pool(Config::new(1).timeout(2 * SECOND));
    let slow = service_fn(|()| async {
        tokio::time::sleep(SECOND).await;
        Ok::<_, Error>(())
    });
    let mut first = PoolLayer::new(pool).backpressure().layer(slow);
    first.ready().await.unwrap();
    let mut second = first.clone();
    assert!(tokio::time::timeout(9 * SECOND, second.ready()).await.is_err());
    assert_eq!(first.call(()).await, Ok(()));
    within_bound(second.ready()).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_response_keeps_its_worker_until_its_body_ends_or_is_dropped() {
    let pool = pool(Config::new(2));
    let body = service_fn(|()| async { Ok::<_, Error>(Response::new(String::from("text"))) });
    let any_body = PoolLayer::new(pool.clone()).hold_body().layer(body).oneshot(()).await.unwrap();
    let body = service_fn(|()| async { Ok::<_, Error>(Response::new(Body::from("text"))) });
    let mut axum_body = PoolLayer::new(pool.clone()).layer(body).oneshot(()).await.unwrap();
    assert_eq!(pool.stats().running, 2);
    drop(any_body);
    assert_eq!(pool.stats().running, 1);
    let mut frames = std::mem::take(axum_body.body_mut()).into_data_stream();
    assert_eq!(futures_util::StreamExt::next(&mut frames).await.unwrap().unwrap(), "text");
    assert_eq!(pool.stats().running, 0);
}

#[tokio::test(start_paused = true)]
async fn a_call_that_was_never_made_is_no_success() {
    let pool = pool(Config::new(1));
    let inner = service_fn(|()| async { Ok::<_, Error>(()) });
    let mut service = PoolLayer::new(pool.clone()).backpressure().layer(inner);
    service.ready().await.unwrap().call(()).await.unwrap();
    drop(service.ready().await.unwrap().call(()));
    service.ready().await.unwrap();
    drop(service);
    assert_eq!((pool.stats().totals.succeeded, pool.stats().totals.cancelled), (1, 1));
    assert_eq!(pool.stats().totals.accepted, 2);
}

#[tokio::test(start_paused = true)]
async fn a_service_that_waits_for_a_request_is_no_task_and_delays_no_shutdown() {
    let pool = pool(Config::new(1));
    let inner = service_fn(|()| async { Ok::<_, Error>(()) });
    let mut ready = PoolLayer::new(pool.clone()).backpressure().layer(inner);
    let mut queued = ready.clone();
    ready.ready().await.unwrap();
    assert!(tokio::time::timeout(SECOND, queued.ready()).await.is_err());
    within_bound(pool.idle()).await;
    let task = pool.submit(async {}).await.unwrap();
    let stats = pool.stats();
    assert_eq!((stats.totals.accepted, stats.running, stats.queued), (1, 0, 1));
    assert_eq!(stats.reserved, 1);
    let report = within_bound(pool.shutdown()).await;
    assert_eq!((report.is_clean(), task.await), (true, Ok(())));
    assert_eq!(ready.call(()).await, Err(Error::Closed));
    assert_eq!(within_bound(queued.oneshot(())).await, Err(Error::Closed));
    for totals in [report.totals, pool.stats().classes["default"].totals] {
        assert_eq!((totals.accepted, totals.cancelled), (1, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn a_handler_behind_the_layer_can_shut_the_pool_down() {
    let pool = pool(Config::new(1));
    let inner = pool.clone();
    let stop = service_fn(move |()| {
        let pool = inner.clone();
        async move { Ok::<_, Error>(pool.shutdown().await.is_clean()) }
    });
    let service = PoolLayer::new(pool).backpressure().layer(stop);
    assert_eq!(within_bound(service.oneshot(())).await, Ok(true));
}

#[tokio::test(start_paused = true)]
async fn a_task_that_readies_a_service_on_its_own_full_pool_gets_an_error() {
    let pool = pool(Config::new(1));
    let inner = service_fn(|()| async { Ok::<_, Error>(()) });
    let service = PoolLayer::new(pool.clone()).backpressure().layer(inner);
    assert_eq!(within_bound(pool.run(service.oneshot(()))).await, Ok(Err(Error::Deadlock)));
}

#[tokio::test(start_paused = true)]
async fn services_that_are_ready_already_keep_to_a_shrink_a_cap_and_a_hold() {
    let changes: [fn(&Pool); 3] = [
        |pool| _ = pool.reconfigure(Config::new(1)).unwrap(),
        |pool| pool.cap(Some(1)),
        |pool| pool.hold(60 * SECOND),
    ];
    for (change, allowed) in changes.into_iter().zip([1, 1, 0]) {
        let (pool, gate) = (pool(Config::new(4)), Gate::new());
        let inner = service_fn({
            let gate = gate.clone();
            move |number| futures_util::FutureExt::map(gate.task(number), Ok::<_, Error>)
        });
        let mut services = vec![PoolLayer::new(pool.clone()).backpressure().layer(inner); 4];
        for service in &mut services {
            service.ready().await.unwrap();
        }
        change(&pool);
        assert_eq!(pool.stats().draining, []);
        let calls = Vec::from_iter(services.iter_mut().map(|ready| tokio::spawn(ready.call(7))));
        settle().await;
        assert_eq!(gate.running(), allowed);
        gate.open();
        for call in calls {
            assert_eq!(within_bound(call).await.unwrap(), Ok(7));
        }
        assert_eq!((pool.stats().totals.accepted, pool.stats().totals.ended()), (4, 4));
    }
}

#[tokio::test(start_paused = true)]
async fn nothing_that_befell_a_service_before_its_request_counts_against_the_request() {
    let pool = pool(Config::new(1).queue_timeout(SECOND));
    let inner = service_fn(|()| async { Ok::<_, Error>(()) });
    let mut service = PoolLayer::new(pool.clone()).backpressure().layer(inner);
    pool.close();
    service.ready().await.unwrap();
    pool.reopen();
    assert_eq!(service.call(()).await, Ok(()));
    let busy = pool.acquire().await.unwrap();
    within_bound(service.ready()).await.unwrap();
    drop(busy);
    assert_eq!(service.call(()).await, Ok(()));
    service.ready().await.unwrap();
    tokio::time::sleep(600 * SECOND).await;
    assert_eq!(service.call(()).await, Ok(()));
    let stats = pool.stats();
    assert_eq!((stats.totals.accepted, stats.totals.expired), (4, 0));
    assert_eq!((stats.totals.rejected.total(), stats.wait.sum()), (0, Duration::ZERO));
}

#[tokio::test(start_paused = true)]
async fn a_call_that_lost_its_worker_does_not_wait_behind_services_with_no_request() {
    let changes: [fn(&Pool); 3] = [
        |pool| _ = pool.reconfigure(Config::new(1).queue(7)).unwrap(),
        |pool| pool.hold(SECOND),
        |pool| [Some(0), None].into_iter().for_each(|cap| pool.cap(cap)),
    ];
    for change in changes {
        let pool = pool(Config::new(1));
        let inner = service_fn(|()| async { Ok::<_, Error>(()) });
        let mut service = PoolLayer::new(pool.clone()).backpressure().layer(inner);
        service.ready().await.unwrap();
        let idle = [(); 2].map(|()| tokio::spawn(service.clone().ready_oneshot()));
        settle().await;
        change(&pool);
        settle().await;
        assert_eq!(within_bound(service.call(())).await, Ok(()));
        let calls = idle.map(|idle| async { idle.await.unwrap()?.call(()).await });
        let called = within_bound(futures_util::future::join_all(calls)).await;
        assert_eq!(called, [Ok(()), Ok(())]);
        let stats = pool.stats();
        assert_eq!((stats.totals.accepted, stats.totals.succeeded, stats.reserved), (3, 3, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn a_request_to_a_pool_with_too_many_delayed_tasks_counts_as_one_refusal() {
    let pool = pool(Config::new(1).max_scheduled(1));
    pool.task().delay(SECOND).submit(async {}).await.unwrap();
    let inner = service_fn(|()| async { Ok::<_, Error>(()) });
    let service = PoolLayer::new(pool.clone()).backpressure().layer(inner);
    assert_eq!(service.oneshot(()).await, Err(Error::Full));
    assert_eq!(pool.stats().totals.rejected.total(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_service_that_was_refused_a_place_takes_none_from_those_before_it() {
    let pool = pool(Config::new(1).queue(1).max_waiters(1));
    let permit = pool.acquire().await.unwrap();
    let inner = service_fn(|()| async { Ok::<_, Error>(()) });
    let service = PoolLayer::new(pool.clone()).backpressure().layer(inner);
    let calls = [(); 3].map(|()| tokio::spawn(service.clone().oneshot(())));
    settle().await;
    drop(permit);
    let outcomes = within_bound(futures_util::future::try_join_all(calls)).await.unwrap();
    assert_eq!(outcomes, [Ok(()), Ok(()), Err(Error::Full)]);
}

#[tokio::test(start_paused = true)]
async fn a_service_that_was_ready_in_a_closed_pool_stays_ready_and_passes_an_idle_one() {
    let pool = pool(Config::new(1));
    let inner = service_fn(|()| async { Ok::<_, Error>(()) });
    let mut early = PoolLayer::new(pool.clone()).backpressure().layer(inner);
    let mut idle = early.clone();
    pool.close();
    early.ready().await.unwrap();
    pool.reopen();
    idle.ready().await.unwrap();
    within_bound(early.ready()).await.unwrap();
    assert_eq!(within_bound(early.call(())).await, Ok(()));
}

#[tokio::test(start_paused = true)]
async fn services_that_have_long_been_ready_keep_to_the_rate() {
    let pool = pool(Config::new(20).rate(hotpool::Rate::per_second(10)).burst(1));
    let inner = service_fn(|()| async { Ok::<_, Error>(tokio::time::Instant::now()) });
    let mut services = vec![PoolLayer::new(pool.clone()).backpressure().layer(inner); 20];
    for service in &mut services {
        service.ready().await.unwrap();
    }
    tokio::time::sleep(SECOND).await;
    let calls = services.iter_mut().map(|service| service.call(()));
    let starts = within_bound(futures_util::future::try_join_all(calls)).await.unwrap();
    let spread = *starts.iter().max().unwrap() - *starts.iter().min().unwrap();
    assert!(spread > SECOND * 18 / 10, "20 calls at 10 a second began within {spread:?}");
    assert_eq!(pool.stats().totals.accepted, 20);
}

#[tokio::test(start_paused = true)]
async fn a_call_that_is_a_moment_late_under_a_high_rate_keeps_its_start() {
    let pool = pool(Config::new(1).rate(hotpool::Rate::per_second(1000)).burst(1));
    let inner = service_fn(|()| async { Ok::<_, Error>(()) });
    let mut service = PoolLayer::new(pool.clone()).backpressure().layer(inner);
    service.ready().await.unwrap();
    let later = pool.submit(std::future::pending::<()>()).await.unwrap();
    tokio::time::sleep(SECOND / 100).await;
    assert_eq!(within_bound(service.call(())).await, Ok(()));
    later.cancel();
}
