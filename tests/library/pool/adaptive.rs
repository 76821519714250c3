use futures_util::StreamExt;
use hotpool::{Feedback, LimitReason, Rate, WhenFull};
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::*;

const CALL: Duration = Duration::from_millis(50);

fn adaptive(workers: usize) -> Config {
    Config::new(workers).adaptive(true)
}

fn found(pool: &Pool) -> usize {
    pool.stats().adaptive.unwrap().limit
}

/// Keeps so many callers at work until the result is dropped. Each has its number.
fn callers<F: Future<Output: Send> + Send + 'static>(
    pool: &Pool,
    count: usize,
    call: impl Fn(Pool, usize) -> F + Clone + Send + 'static,
) -> JoinSet<()> {
    fastrand::seed(1);
    JoinSet::from_iter((0..count).map(|number| {
        let (pool, call) = (pool.clone(), call.clone());
        async move {
            loop {
                call(pool.clone(), number).await;
            }
        }
    }))
}

/// A call to a downstream that serves as many at once as there are permits, and queues the rest.
async fn call(capacity: Arc<Semaphore>) {
    let _served = capacity.acquire().await;
    sleep(CALL.mul_f64(0.9 + 0.2 * fastrand::f64())).await;
}

fn queueing(pool: &Pool, count: usize, capacity: &Arc<Semaphore>) -> JoinSet<()> {
    let capacity = capacity.clone();
    callers(pool, count, move |pool, _| {
        let call = call(capacity.clone());
        async move { pool.run(call).await }
    })
}

fn ample() -> Arc<Semaphore> {
    Arc::new(Semaphore::new(10_000))
}

fn roomy(pool: &Pool, count: usize) -> JoinSet<()> {
    queueing(pool, count, &ample())
}

/// Offers 40 calls at once each second, and gives how many of each burst were served.
async fn bursts<F: Future<Output = bool>>(
    count: usize,
    mut offer: impl FnMut() -> F,
) -> Vec<usize> {
    let mut served = Vec::new();
    for _ in 0..count {
        let burst = futures_util::future::join_all((0..40).map(|_| offer()));
        let (ends, ()) = tokio::join!(burst, sleep(SECOND));
        served.push(ends.into_iter().filter(|is_served| *is_served).count());
    }
    served
}

#[tokio::test(start_paused = true)]
async fn the_limit_follows_a_capacity_that_falls_and_returns() {
    let (pool, capacity) = (pool(adaptive(200)), Arc::new(Semaphore::new(40)));
    let _callers = queueing(&pool, 300, &capacity);
    sleep(15 * SECOND).await;
    assert!((30..=50).contains(&found(&pool)), "{:?}", pool.stats().adaptive);
    assert_eq!(pool.stats().limited_by, Some("adaptive"));
    let taken = capacity.acquire_many(36).await;
    sleep(15 * SECOND).await;
    assert!((3..=6).contains(&found(&pool)), "{:?}", pool.stats().adaptive);
    drop(taken);
    sleep(20 * SECOND).await;
    assert!((30..=50).contains(&found(&pool)), "{:?}", pool.stats().adaptive);
}

#[tokio::test(start_paused = true)]
async fn an_edit_of_either_bound_applies_at_once() {
    let pool = pool(adaptive(30));
    let _callers = roomy(&pool, 100);
    sleep(20 * SECOND).await;
    assert!(found(&pool) == 30 && pool.stats().adaptive.unwrap().wants_more);
    pool.reconfigure(adaptive(3).min_workers(10)).unwrap();
    assert_eq!(
        (pool.stats().limit, pool.stats().adaptive.unwrap().reason),
        (3, LimitReason::Edited)
    );
    pool.reconfigure(adaptive(80).min_workers(10)).unwrap();
    assert_eq!(pool.stats().limit, 10);
    sleep(3 * SECOND).await;
    let before = found(&pool);
    assert!(before > 70, "{before}");
    pool.reconfigure(adaptive(0)).unwrap();
    assert_eq!((pool.stats().limit, found(&pool)), (0, before));
    pool.reconfigure(Config::new(90)).unwrap();
    assert_eq!((pool.stats().limit, pool.stats().adaptive), (90, None));
    pool.reconfigure(adaptive(200)).unwrap();
    assert_eq!(pool.stats().limit, 90, "it starts from the tasks that are running");
}

#[tokio::test(start_paused = true)]
async fn the_limit_grows_only_as_far_as_callers_or_the_rate_use_it() {
    for (config, count) in [(adaptive(500), 10), (adaptive(500).rate(Rate::per_second(200)), 100)] {
        let pool = pool(config);
        let _callers = roomy(&pool, count);
        sleep(60 * SECOND).await;
        assert!((10..=24).contains(&found(&pool)), "{:?}", pool.stats().adaptive);
    }
}

#[tokio::test(start_paused = true)]
async fn permits_that_report_refusals_find_where_they_begin() {
    let (pool, capacity) = (pool(adaptive(200)), Arc::new(Semaphore::new(20)));
    let _callers = callers(&pool, 100, move |pool, _| {
        let capacity = capacity.clone();
        async move {
            let permit = pool.acquire().await.unwrap();
            match capacity.try_acquire() {
                Ok(_served) => sleep(CALL.mul_f64(0.9 + 0.2 * fastrand::f64())).await,
                Err(_) => permit.report(Feedback::Overloaded),
            }
        }
    });
    sleep(30 * SECOND).await;
    assert!((18..=21).contains(&found(&pool)), "{:?}", pool.stats().adaptive);
}

#[tokio::test(start_paused = true)]
async fn bad_keys_do_not_lower_the_limit_for_the_others() {
    let pool = pool(adaptive(40));
    let _callers = callers(&pool, 100, |pool, number| async move {
        // Four callers in five belong to one of two keys that are always refused.
        let key = if number % 5 == 0 { number } else { 1 + number % 2 };
        let permit = pool.task().key(key).acquire().await.unwrap();
        sleep(CALL).await;
        permit.report(if key % 5 == 0 { Feedback::Answered } else { Feedback::Overloaded });
    });
    sleep(20 * SECOND).await;
    assert_eq!(found(&pool), 40);
}

#[tokio::test(start_paused = true)]
async fn an_outage_keeps_the_lowest_limit_but_tasks_that_fail_by_themselves_do_not() {
    for (feedback, limit) in [(Feedback::Overloaded, 2), (Feedback::Failed, 40)] {
        let pool = pool(adaptive(40).min_workers(2));
        let _callers = callers(&pool, 100, move |pool, _| async move {
            let call = async {
                sleep(CALL).await;
                pool.report(feedback);
            };
            pool.run(call).await
        });
        sleep(20 * SECOND).await;
        assert_eq!(found(&pool), limit);
    }
}

#[tokio::test(start_paused = true)]
async fn stuck_tasks_do_not_keep_the_others_waiting_for_ever() {
    let (pool, gate) = (pool(adaptive(100)), Gate::new());
    gate.submit(pool.task(), 0..found(&pool)).await;
    within_bound(pool.run(async {})).await.unwrap();
    assert_eq!(pool.stats().adaptive.unwrap().reason, LimitReason::Stalled);
}

#[tokio::test(start_paused = true)]
async fn tasks_that_run_on_after_their_answer_do_not_count() {
    let pool = pool(adaptive(100));
    let _streams = callers(&pool, 30, |pool, _| async move {
        let permit = pool.acquire().await.unwrap();
        sleep(CALL).await;
        permit.report(Feedback::Answered);
        std::future::pending::<()>().await;
    });
    sleep(9 * SECOND).await;
    assert_eq!((pool.stats().running, pool.stats().adaptive.unwrap().uncounted), (30, 30));
    let tasks = tokio::runtime::Handle::current().metrics().num_alive_tasks();
    assert_eq!(tasks, 30, "the pool keeps no timer for them");
}

#[tokio::test(start_paused = true)]
async fn tasks_that_hang_until_their_callers_give_up_leave_the_others_their_workers() {
    let pool = pool(adaptive(100));
    let _callers = callers(&pool, 40, |pool, number| async move {
        let permit = pool.acquire().await.unwrap();
        if number % 4 == 0 {
            sleep(CALL).await;
        } else {
            sleep(30 * SECOND).await;
            permit.report(Feedback::Unrelated);
        }
    });
    sleep(70 * SECOND).await;
    // A call counts until it is overdue, so the number dips whenever one has just begun.
    let mut uncounted = 0;
    for _ in 0..10 {
        sleep(SECOND).await;
        assert_eq!(pool.stats().running, 40);
        uncounted = uncounted.max(pool.stats().adaptive.unwrap().uncounted);
    }
    assert_eq!(uncounted, 30);
}

#[tokio::test(start_paused = true)]
async fn a_refusal_that_holds_the_pool_lowers_the_limit_for_good_at_once() {
    let (pool, capacity) = (pool(adaptive(100)), Arc::new(Semaphore::new(10)));
    let refusals = Arc::new(Semaphore::new(0));
    let counter = refusals.clone();
    let _callers = callers(&pool, 100, move |pool, _| {
        let (capacity, refusals) = (capacity.clone(), counter.clone());
        async move {
            let permit = pool.acquire().await.unwrap();
            match capacity.try_acquire() {
                Ok(_served) => sleep(CALL.mul_f64(0.9 + 0.2 * fastrand::f64())).await,
                Err(_) => {
                    refusals.add_permits(1);
                    permit.report(Feedback::Overloaded);
                    pool.hold(30 * SECOND);
                }
            }
        }
    });
    sleep(10 * SECOND).await;
    assert_eq!(found(&pool), 10);
    sleep(120 * SECOND).await;
    assert_eq!((found(&pool), refusals.available_permits()), (10, 1));
}

#[tokio::test(start_paused = true)]
async fn parents_that_wait_for_children_leave_them_room() {
    let (pool, began) = (pool(adaptive(100)), tokio::time::Instant::now());
    let parents = (0..20).map(|_| pool.run(async { pool.run(sleep(CALL)).await }));
    let ended = futures_util::future::join_all(parents).await;
    assert!(ended.iter().all(|end| *end == Ok(Ok(()))) && began.elapsed() < SECOND);
}

#[tokio::test(start_paused = true)]
async fn the_errors_of_a_maps_items_are_no_sign_of_overload() {
    let item = |_| async {
        sleep(CALL).await;
        Err::<(), _>("not found")
    };
    let limit_after = async |way| {
        fastrand::seed(1);
        let pool = pool(adaptive(50));
        match way {
            0 => drop(pool.map(0..3000, item).into_vec().await),
            1 => drop(pool.map(0..3000, item).or_else(|_| Err("pool")).count().await),
            _ => drop(pool.map_borrowed(0..3000, item).or_else(|_| Err("pool")).count().await),
        }
        found(&pool)
    };
    let unjudged = limit_after(0).await;
    assert!(unjudged > 10, "{unjudged}");
    for way in [1, 2] {
        assert!(limit_after(way).await >= unjudged / 2);
    }
}

#[tokio::test(start_paused = true)]
async fn bursts_that_are_refused_for_want_of_a_worker_raise_the_limit() {
    for way in 0..4 {
        fastrand::seed(1);
        let pool = pool(adaptive(200).queue(0).when_full(WhenFull::Reject));
        let offer = || async {
            match way {
                0 => pool.run(call(ample())).await.is_ok(),
                1 => pool.try_run(call(ample())).await.is_ok(),
                2 => match pool.try_acquire() {
                    Ok(mut permit) => permit.run(call(ample())).await.is_ok(),
                    Err(_) => false,
                },
                _ => match pool.submit(call(ample())).await {
                    Ok(task) => task.await.is_ok(),
                    Err(_) => false,
                },
            }
        };
        let served = bursts(60, offer).await;
        assert!(served[10..].iter().all(|served| *served == 40), "{way}: {served:?}");
        assert!(found(&pool) <= 80, "{way}: {}", found(&pool));
    }
}

#[cfg(feature = "tower")]
#[tokio::test(start_paused = true)]
async fn bursts_that_are_shed_in_front_of_the_layer_raise_the_limit() {
    use ::tower::{Layer, Service, ServiceExt, service_fn};
    use futures_util::FutureExt;

    for is_cloned in [false, true] {
        fastrand::seed(1);
        let layer = hotpool::tower::PoolLayer::new(pool(adaptive(200))).backpressure();
        let mut service = layer.layer(service_fn(|()| call(ample()).map(Ok::<_, hotpool::Error>)));
        // As `LoadShed` does, it calls only a service that is ready at once.
        let offer = || {
            let mut clone = service.clone();
            let service = if is_cloned { &mut clone } else { &mut service };
            let call = service.ready().now_or_never().map(|ready| ready.unwrap().call(()));
            async { futures_util::future::OptionFuture::from(call).await.is_some() }
        };
        let served = bursts(30, offer).await;
        assert!(served[10..].iter().all(|served| *served == 40), "{is_cloned}: {served:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_pool_that_sheds_bursts_follows_a_capacity_that_is_low_and_returns() {
    for seed in 0..10 {
        fastrand::seed(seed);
        let (pool, capacity) = (pool(adaptive(200)), Arc::new(Semaphore::new(50)));
        let offer = || async { pool.try_run(call(capacity.clone())).await.is_ok() };
        let taken = capacity.acquire_many(42).await;
        let served = bursts(120, offer).await;
        let mean = served[20..].iter().sum::<usize>() / 100;
        assert!((6..=16).contains(&mean), "{seed}: {served:?}");
        drop(taken);
        let served = bursts(60, offer).await;
        assert!(served[40..].iter().all(|served| *served == 40), "{seed}: {served:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn calls_that_come_at_random_are_soon_no_longer_refused() {
    for at_once in [3.0, 20.0] {
        fastrand::seed(1);
        let (pool, mut refused) = (pool(adaptive(200)), Vec::new());
        let mut next = tokio::time::Instant::now();
        for number in 0..6000 {
            next += CALL.mul_f64(-(1.0 - fastrand::f64()).ln() / at_once);
            tokio::time::sleep_until(next).await;
            match pool.try_acquire() {
                Ok(mut permit) => _ = tokio::spawn(async move { permit.run(call(ample())).await }),
                Err(_) => refused.push(number),
            }
        }
        let late = refused.iter().filter(|number| **number >= 2000).count();
        assert!(late <= 4, "{at_once}: {late}, {:?}", pool.stats().adaptive);
    }
}

#[tokio::test(start_paused = true)]
async fn refusals_by_the_rate_or_another_cap_do_not_raise_the_limit() {
    let capped = pool(adaptive(200));
    capped.cap(Some(4));
    for pool in [capped, pool(adaptive(200).rate(Rate::per_second(3)))] {
        bursts(30, || async { pool.try_run(call(ample())).await.is_ok() }).await;
        assert_eq!(found(&pool), 6);
    }
}

#[tokio::test(start_paused = true)]
async fn stuck_tasks_do_not_have_the_others_refused_for_ever() {
    let (pool, gate) = (pool(adaptive(100)), Gate::new());
    gate.submit(pool.task(), 0..found(&pool)).await;
    assert!(pool.try_acquire().is_err());
    // Calls are rare, so a place that is opened must wait for one.
    within_bound(async {
        while pool.try_acquire().is_err() {
            sleep(7 * SECOND / 3).await;
        }
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn streams_that_end_leave_no_places_at_a_downstream_that_is_stuck() {
    let (pool, mut streams) = (pool(adaptive(100)), Vec::new());
    for _ in 0..30 {
        streams.push(pool.acquire().await.unwrap());
        sleep(CALL).await;
        streams[streams.len() - 1].report(Feedback::Answered);
    }
    sleep(2 * SECOND).await;
    let stuck = Vec::from_iter(std::iter::from_fn(|| pool.try_acquire().ok()));
    while pool.stats().limit == pool.stats().running {
        assert!(pool.try_acquire().is_err());
        sleep(SECOND).await;
    }
    drop(streams);
    assert!(pool.stats().limit <= stuck.len() + 1, "{}", pool.stats().limit);
}

#[tokio::test(start_paused = true)]
async fn a_hold_that_is_lifted_early_does_not_keep_the_limit_low() {
    let pool = pool(adaptive(100));
    let permits = Vec::from_iter((0..6).map(|_| pool.try_acquire().unwrap()));
    sleep(CALL).await;
    permits[0].report(Feedback::Overloaded);
    pool.hold(3600 * SECOND);
    drop(permits);
    sleep(SECOND).await;
    assert_eq!(found(&pool), 5);
    pool.hold(Duration::ZERO);
    let _callers = roomy(&pool, 100);
    sleep(60 * SECOND).await;
    assert_eq!(found(&pool), 100);
}

#[cfg(feature = "tower")]
#[tokio::test(start_paused = true)]
async fn services_that_are_ready_and_idle_are_not_taken_for_slow_calls() {
    use ::tower::{Layer, ServiceExt, service_fn};

    let pool = pool(adaptive(40));
    let callers = roomy(&pool, 100);
    sleep(20 * SECOND).await;
    drop(callers);
    let layer = hotpool::tower::PoolLayer::new(pool.clone()).backpressure();
    let service = layer.layer(service_fn(async |()| Ok::<_, hotpool::Error>(())));
    let ready = futures_util::future::join_all((0..8).map(|_| service.clone().ready_oneshot()));
    let _ready = ready.await;
    sleep(10 * SECOND).await;
    assert_eq!(found(&pool), 40, "{:?}", pool.stats().adaptive);
}

#[cfg(feature = "tower")]
#[tokio::test(start_paused = true)]
async fn a_burst_of_calls_to_services_that_have_long_been_ready_keeps_to_the_limit() {
    use ::tower::{Layer, Service, ServiceExt, service_fn};

    let pool = pool(adaptive(100));
    let layer = hotpool::tower::PoolLayer::new(pool.clone()).backpressure();
    let gate = Gate::new();
    let inner = gate.clone();
    let service = layer.layer(service_fn(move |number| {
        let task = inner.task(number);
        async { Ok::<_, hotpool::Error>(task.await) }
    }));
    let ready =
        futures_util::future::try_join_all((0..40).map(|_| service.clone().ready_oneshot()));
    let mut ready = within_bound(ready).await.unwrap();
    let calls = ready.iter_mut().enumerate().map(|(number, ready)| ready.call(number));
    let calls = tokio::spawn(futures_util::future::try_join_all(calls));
    settle().await;
    assert_eq!(gate.running(), found(&pool));
    gate.open();
    assert_eq!(within_bound(calls).await.unwrap().unwrap().len(), 40);
}

#[cfg(feature = "tower")]
#[tokio::test(start_paused = true)]
async fn a_call_does_not_wait_for_ever_behind_idle_services_that_have_all_the_workers() {
    use ::tower::{Layer, Service, ServiceExt, service_fn};

    let pool = pool(adaptive(12));
    let layer = hotpool::tower::PoolLayer::new(pool.clone()).backpressure();
    let service = layer.layer(service_fn(|()| async { Ok::<_, hotpool::Error>(()) }));
    for _ in 0..50 {
        pool.run(call(ample())).await.unwrap();
    }
    let mut first = service.clone().ready_oneshot().await.unwrap();
    // The hold takes its worker back.
    pool.hold(SECOND);
    let idle = futures_util::future::try_join_all((0..12).map(|_| service.clone().ready_oneshot()));
    let _idle = within_bound(idle).await.unwrap();
    sleep(600 * SECOND).await;
    assert_eq!(within_bound(first.call(())).await, Ok(()));
}

#[tokio::test(start_paused = true)]
async fn steady_shedding_near_the_capacity_keeps_the_limit_near_it() {
    for seed in 0..3 {
        fastrand::seed(seed);
        let (pool, capacity) = (pool(adaptive(200)), Arc::new(Semaphore::new(8)));
        let (mut next, mut limits) = (tokio::time::Instant::now(), Vec::new());
        for _ in 0..10_000 {
            next += CALL.mul_f64(-(1.0 - fastrand::f64()).ln() / 9.0);
            tokio::time::sleep_until(next).await;
            if let Ok(mut permit) = pool.try_acquire() {
                let call = call(capacity.clone());
                tokio::spawn(async move { permit.run(call).await });
            }
            limits.push(pool.stats().limit);
        }
        let mean = limits[3000..].iter().sum::<usize>() / 7000;
        assert!((8..12).contains(&mean), "seed {seed}: {mean}");
    }
}
