use futures_util::StreamExt;
use hotpool::{Feedback, LimitReason, Rate};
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

/// Callers of a downstream that serves as many at once as there are permits, and queues the rest.
fn queueing(pool: &Pool, count: usize, capacity: &Arc<Semaphore>) -> JoinSet<()> {
    let capacity = capacity.clone();
    callers(pool, count, move |pool, _| {
        let capacity = capacity.clone();
        let call = async move {
            let _served = capacity.acquire().await;
            sleep(CALL.mul_f64(0.9 + 0.2 * fastrand::f64())).await;
        };
        async move { pool.run(call).await }
    })
}

fn roomy(pool: &Pool, count: usize) -> JoinSet<()> {
    queueing(pool, count, &Arc::new(Semaphore::new(10_000)))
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
    sleep(80 * SECOND).await;
    let stats = pool.stats();
    assert_eq!((stats.running, stats.adaptive.unwrap().uncounted), (40, 30));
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
