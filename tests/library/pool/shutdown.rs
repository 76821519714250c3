use hotpool::{Error, WhenFull};

use super::*;

#[tokio::test(start_paused = true)]
async fn a_pool_that_is_shut_down_refuses_under_every_policy() {
    for when_full in [WhenFull::Block, WhenFull::Reject, WhenFull::DropOldest, WhenFull::CallerRuns]
    {
        let pool = pool(Config::new(1).queue(0).when_full(when_full));
        assert!(pool.shutdown().await.is_clean());
        pool.reopen();
        assert_eq!(pool.run(async {}).await, Err(Error::Closed));
        assert_eq!(pool.submit(async {}).await.unwrap_err(), Error::Closed);
        assert_eq!(pool.submit_blocking(|| {}).await.unwrap_err(), Error::Closed);
        assert_eq!(pool.try_submit(async {}).unwrap_err().error, Error::Closed);
    }
}

#[tokio::test(start_paused = true)]
async fn shutdown_drains_what_was_accepted_and_refuses_waiting_submitters() {
    let (pool, gate) = (pool(Config::new(1).queue(2)), Gate::new());
    gate.submit(pool.task(), 0..3).await;
    gate.submit(pool.task().delay(60 * SECOND), [3]).await;
    let waiting = gate.submitter(&pool, "default", 4).await;
    gate.open();
    let report = pool.shutdown().await;
    assert_eq!((report.finished, report.is_clean()), (4, true));
    assert_eq!(waiting.await.unwrap().unwrap_err(), Error::Closed);
}

#[tokio::test(start_paused = true)]
async fn a_grace_period_reports_what_did_not_finish() {
    let (pool, gate) = (pool(Config::new(2)), Gate::new());
    pool.submit(tokio::time::sleep(SECOND)).await.unwrap();
    let tasks = gate.submit(pool.task(), 0..5).await;
    let report = pool.shutdown_within(5 * SECOND).await;
    assert_eq!((report.finished, report.interrupted, report.abandoned), (1, 2, 3));
    assert_eq!(futures_util::future::join_all(tasks).await, vec![Err(Error::Cancelled); 5]);
    assert_eq!((gate.started().len(), gate.running()), (2, 0));
}

#[tokio::test(start_paused = true)]
async fn shutting_down_a_paused_pool_reports_its_backlog_rather_than_hang() {
    let pool = pool(Config::new(0));
    let task = pool.submit(async {}).await.unwrap();
    assert_eq!(
        (within_bound(pool.shutdown()).await.abandoned, task.await),
        (1, Err(Error::Cancelled))
    );
}

#[tokio::test(start_paused = true)]
async fn dropping_the_last_handle_still_runs_the_backlog() {
    let gate = Gate::new();
    let mut tasks = gate.submit(pool(Config::new(1)).task(), 0..3).await;
    gate.open();
    assert_eq!(tasks.remove(2).await, Ok(2));
}

#[tokio::test(start_paused = true)]
async fn dropping_the_last_handle_of_a_pool_capped_at_zero_ends_its_backlog() {
    let pool = pool(Config::new(1));
    pool.cap(Some(0));
    let task = pool.submit(async {}).await.unwrap();
    drop(pool);
    assert_eq!(within_bound(task).await, Err(Error::Cancelled));
}

#[test]
fn the_end_of_the_runtime_ends_every_task() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let pool = Pool::builder(Config::new(2)).runtime(runtime.handle().clone()).build().unwrap();
    let unused = Pool::builder(Config::new(2)).runtime(runtime.handle().clone()).build().unwrap();
    let mut tasks = runtime.block_on(Gate::new().submit(pool.task(), 0..5));
    drop(runtime);
    tasks.push(unused.try_submit(async { 0 }).unwrap());
    let results = tasks.into_iter().map(futures_util::FutureExt::now_or_never);
    assert_eq!(Vec::from_iter(results), vec![Some(Err(Error::Cancelled)); 6]);
    assert_eq!(pool.try_submit(async {}).unwrap_err().error, Error::Closed);
}

#[tokio::test(start_paused = true)]
async fn a_dropped_pool_frees_its_resources_before_its_last_deadline() {
    for held in [false, true] {
        let resources = Arc::new(());
        let config = Config::new(1).queue_timeout(3600 * SECOND);
        let pool = Pool::builder(config).resources(resources.clone()).build().unwrap();
        let gate = Gate::new();
        gate.submit(pool.task(), [0, 1]).await;
        if held {
            gate.pass(2).await;
            pool.hold(3600 * SECOND);
        }
        drop(pool);
        gate.pass(2).await;
        assert_eq!(Arc::strong_count(&resources), 1, "held: {held}");
    }
}

/// Looks, as it ends, at whether its pool already passes for idle.
struct Onlooker(Pool, tokio::sync::oneshot::Sender<bool>);

impl hotpool::Job for Onlooker {
    async fn attempt(&mut self, _: &hotpool::Attempt) -> hotpool::Verdict {
        hotpool::Verdict::Succeeded
    }

    fn ended(self, _: Result<(), hotpool::Error>) {
        self.1.send(futures_util::FutureExt::now_or_never(self.0.idle()).is_some()).unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn a_pool_is_not_idle_until_the_last_outcome_is_delivered() {
    for workers in [0, 1] {
        let pool = pool(Config::new(workers).queue_timeout(SECOND));
        let (tell, was_idle) = tokio::sync::oneshot::channel();
        pool.task().try_reserve().unwrap().submit_job(Onlooker(pool.clone(), tell));
        within_bound(pool.idle()).await;
        assert_eq!(was_idle.await, Ok(false), "{workers} workers");
    }
}

#[tokio::test(start_paused = true)]
async fn a_shutdown_waits_out_a_short_hold_but_no_long_one_nor_a_cap_of_zero() {
    let stalls: [fn(&Pool); 3] =
        [|pool| pool.hold(5 * SECOND), |pool| pool.hold(3600 * SECOND), |pool| pool.cap(Some(0))];
    for (stall, abandoned) in stalls.into_iter().zip([0, 1, 1]) {
        for early in [true, false] {
            let pool = pool(Config::new(1));
            pool.task().delay(SECOND).submit(async {}).await.unwrap();
            let mut shutdown = std::pin::pin!(pool.shutdown());
            assert!(early || futures_util::FutureExt::now_or_never(&mut shutdown).is_none());
            stall(&pool);
            let report = within_bound(shutdown).await;
            assert_eq!((report.abandoned, report.finished), (abandoned, 1 - abandoned));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn the_end_of_a_grace_period_interrupts_a_run() {
    let (pool, gate) = (pool(Config::new(1)), Gate::new());
    let (inner, task) = (pool.clone(), gate.task(0));
    let caller = tokio::spawn(async move { inner.run(task).await });
    settle().await;
    assert_eq!(pool.shutdown_within(SECOND).await.interrupted, 1);
    assert_eq!((within_bound(caller).await.unwrap(), gate.running()), (Err(Error::Cancelled), 0));
}

#[tokio::test(start_paused = true)]
async fn a_dropped_pool_leaves_nothing_on_the_runtime() {
    let resources = Arc::new(());
    let pool = Pool::builder(Config::new(9)).resources(resources.clone()).build().unwrap();
    pool.map(0..99, |_| tokio::task::yield_now()).into_vec().await.unwrap();
    drop(pool);
    assert_eq!(Arc::strong_count(&resources), 1);
    settle().await;
    assert_eq!(tokio::runtime::Handle::current().metrics().num_alive_tasks(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_task_that_shuts_its_pool_down_waits_for_the_others() {
    for grace in [None, Some(60 * SECOND)] {
        let pool = pool(Config::new(2));
        let inner = pool.clone();
        let stop = pool.submit(async move {
            match grace {
                Some(grace) => inner.shutdown_within(grace).await,
                None => inner.shutdown().await,
            }
        });
        let stop = stop.await.unwrap();
        for _ in 0..3 {
            pool.submit(tokio::time::sleep(SECOND)).await.unwrap();
        }
        let report = within_bound(stop).await.unwrap();
        assert_eq!((report.finished, report.is_clean()), (3, true));
    }
}

#[tokio::test(start_paused = true)]
async fn a_task_that_shuts_its_pool_down_reports_the_backlog_that_it_blocks() {
    for config in [Config::new(1), Config::new(9).per_key(1)] {
        let pool = pool(config);
        let keyed = pool.task().key("a");
        let stop = keyed.run(async {
            let behind = keyed.submit(async {}).await.unwrap();
            (pool.shutdown().await.abandoned, behind.await)
        });
        assert_eq!(within_bound(stop).await, Ok((1, Err(Error::Cancelled))));
    }
}

#[tokio::test(start_paused = true)]
async fn a_grace_period_spares_the_task_that_set_it_and_those_around_it() {
    let (pool, gate) = (pool(Config::new(3)), Gate::new());
    gate.submit(pool.task(), [0]).await;
    let stop = pool.run(pool.run(async {
        let report = pool.shutdown_within(SECOND).await;
        settle().await;
        report.interrupted
    }));
    assert_eq!((stop.await, gate.running()), (Ok(Ok(1)), 0));
}

#[tokio::test(start_paused = true)]
async fn tasks_that_wait_for_their_pool_to_be_idle_do_not_wait_for_each_other() {
    let (pool, began) = (pool(Config::new(4)), tokio::time::Instant::now());
    pool.submit(tokio::time::sleep(5 * SECOND)).await.unwrap();
    let inside = async || {
        pool.idle().await;
        began.elapsed()
    };
    let all = async { tokio::join!(pool.run(inside()), pool.run(pool.run(inside())), pool.idle()) };
    assert_eq!(within_bound(all).await, (Ok(5 * SECOND), Ok(Ok(5 * SECOND)), ()));
}

#[tokio::test(start_paused = true)]
async fn the_futures_that_a_grace_period_interrupts_are_gone_when_it_returns() {
    let (pool, gate) = (pool(Config::new(4)), Gate::new());
    gate.submit(pool.task(), 0..3).await;
    let _permit = pool.acquire().await.unwrap();
    let report = within_bound(pool.shutdown_within(SECOND)).await;
    assert_eq!((report.interrupted, gate.running(), report.totals.cancelled), (4, 0, 3));
    assert_eq!((report.still_running, report.totals.accepted), (1, report.totals.ended() + 1));
}

#[tokio::test(start_paused = true)]
async fn a_shutdown_in_a_task_waits_for_a_parent_and_for_the_backlog_behind_it() {
    for (patience, abandoned) in [(Some(SECOND), 0), (None, 1)] {
        let (pool, gate) = (pool(Config::new(2)), Gate::new());
        let (stopping, turn) = (pool.clone(), gate.task(0));
        let stop = pool.try_submit(async move { (turn.await, stopping.shutdown().await).1 });
        let inner = pool.clone();
        let parent = pool.try_submit(async move {
            let child = inner.submit(async {}).await.unwrap();
            match patience {
                Some(patience) => drop(tokio::time::timeout(patience, child).await),
                None => assert_eq!(child.await, Err(Error::Cancelled)),
            }
            tokio::time::sleep(SECOND).await;
        });
        (0..9).for_each(|_| drop(pool.try_submit(async {}).unwrap()));
        settle().await;
        gate.open();
        let report = within_bound(stop.unwrap()).await.unwrap();
        assert_eq!((report.finished, report.abandoned), (11 - abandoned, abandoned));
        assert_eq!(parent.unwrap().await, Ok(()));
    }
}

#[tokio::test(start_paused = true)]
async fn a_shutdown_in_a_task_takes_up_none_of_an_adaptive_limit() {
    let pool = pool(Config::new(200).adaptive(true).queue(1000));
    while pool.stats().limit > 1 {
        let overloaded = async {
            tokio::time::sleep(SECOND).await;
            pool.report(hotpool::Feedback::Overloaded);
        };
        within_bound(pool.run(overloaded)).await.unwrap();
        assert!(pool.stats().totals.accepted < 10_000, "the limit never fell");
    }
    let stop = pool.run(async {
        (0..5).for_each(|_| drop(pool.try_submit(async {}).unwrap()));
        pool.shutdown().await
    });
    let report = within_bound(stop).await.unwrap();
    assert_eq!((report.finished, report.abandoned), (5, 0));
}

#[tokio::test(start_paused = true)]
async fn tasks_that_waited_for_the_others_together_go_on_together() {
    let (pool, both) = (pool(Config::new(4)), tokio::sync::Barrier::new(2));
    pool.submit(tokio::time::sleep(5 * SECOND)).await.unwrap();
    let inside = async |grace| {
        let report = pool.shutdown_within(grace).await;
        both.wait().await;
        report.interrupted
    };
    let (short, long) = (pool.acquire().await, pool.acquire().await);
    let (mut short, mut long) = (short.unwrap(), long.unwrap());
    let all = async { tokio::join!(short.run(inside(SECOND)), long.run(inside(60 * SECOND))) };
    assert_eq!(within_bound(all).await, (Ok(1), Ok(0)));
}

#[tokio::test(start_paused = true)]
async fn a_task_can_shut_its_pool_down_from_inside_a_task_of_another() {
    let (outer, inner) = (pool(Config::new(2)), pool(Config::new(1)));
    outer.submit(tokio::time::sleep(SECOND)).await.unwrap();
    let report = within_bound(outer.run(inner.run(outer.shutdown()))).await.unwrap().unwrap();
    assert_eq!((report.finished, report.is_clean()), (1, true));
}
