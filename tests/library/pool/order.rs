use hotpool::{Error, Schedule};
use tokio::time::{Instant, sleep};

use super::*;

/// Keeps a class's queue stocked with tasks of one length.
fn flood(pool: &Pool, class: &'static str, length: Duration, gate: &Gate) {
    for _ in 0..50 {
        let (pool, gate) = (pool.clone(), gate.clone());
        let task = move || {
            let gate = gate.clone();
            async move {
                let _inside = gate.enter(0);
                sleep(length).await;
            }
        };
        tokio::spawn(async move { while pool.task().class(class).run(task()).await.is_ok() {} });
    }
}

#[tokio::test(start_paused = true)]
async fn a_change_of_schedule_applies_to_the_backlog() {
    let config = Config::new(1).class("urgent", 5);
    let (pool, gate) = (pool(config.clone()), Gate::new());
    gate.submit(pool.task(), 0..3).await;
    gate.submit(pool.task().class("urgent"), 3..6).await;
    gate.pass(1).await;
    pool.reconfigure(config.clone().schedule(Schedule::Priority)).unwrap();
    gate.pass(2).await;
    pool.reconfigure(config).unwrap();
    gate.pass(3).await;
    assert_eq!(gate.started(), [0, 1, 3, 4, 2, 5]);
}

#[tokio::test(start_paused = true)]
async fn endless_urgent_work_delays_a_bulk_task_only_until_promote_after() {
    let pool =
        pool(Config::new(2).schedule(Schedule::Priority).class("urgent", 8).class("bulk", 1));
    flood(&pool, "urgent", SECOND / 10, &Gate::new());
    settle().await;
    let submitted = Instant::now();
    let waited =
        within_bound(pool.task().class("bulk").run(async { submitted.elapsed() })).await.unwrap();
    assert!((30 * SECOND..=30 * SECOND + SECOND / 10).contains(&waited), "{waited:?}");
}

#[tokio::test(start_paused = true)]
async fn a_slow_class_gets_its_share_of_the_workers_and_borrows_only_what_is_unused() {
    let pool = pool(Config::new(8).schedule(Schedule::Weighted).class("fast", 3).class("slow", 1));
    let (fast, slow) = (Gate::new(), Gate::new());
    flood(&pool, "slow", 10 * SECOND, &slow);
    settle().await;
    assert_eq!(slow.running(), 8);
    flood(&pool, "fast", SECOND / 10, &fast);
    for _ in 0..5 {
        sleep(11 * SECOND + SECOND / 20).await;
        settle().await;
        assert_eq!((fast.running(), slow.running()), (6, 2));
    }
}

#[tokio::test(start_paused = true)]
async fn one_worker_is_shared_by_time_not_by_starts() {
    let pool = pool(Config::new(1).schedule(Schedule::Weighted).class("short", 3).class("long", 1));
    let (short, long) = (Gate::new(), Gate::new());
    flood(&pool, "short", SECOND, &short);
    flood(&pool, "long", 5 * SECOND, &long);
    sleep(400 * SECOND).await;
    let seconds = (short.started().len(), long.started().len() * 5);
    assert!((294..=306).contains(&seconds.0) && (95..=105).contains(&seconds.1), "{seconds:?}");
}

#[tokio::test(start_paused = true)]
async fn a_removed_class_refuses_new_tasks_and_keeps_its_old_ones() {
    let (pool, gate) =
        (pool(Config::new(0).schedule(Schedule::Weighted).class("old", 2)), Gate::new());
    let mut kept = gate.submit(pool.task().class("old"), [7]).await;
    pool.reconfigure(Config::new(1).schedule(Schedule::Weighted).class("new", 2)).unwrap();
    assert_eq!(
        pool.task().class("old").run(async {}).await,
        Err(Error::UnknownClass("old".into()))
    );
    gate.open();
    assert_eq!(kept.remove(0).await, Ok(7));
}

#[tokio::test(start_paused = true)]
async fn an_overdue_backlog_gets_one_start_in_four_and_urgent_tasks_the_rest() {
    let config = Config::new(1).schedule(Schedule::Priority).class("urgent", 8);
    let (pool, gate) = (pool(config), Gate::new());
    gate.submit(pool.task(), 0..50).await;
    sleep(60 * SECOND).await;
    gate.pass(1).await;
    gate.submit(pool.task().class("urgent"), 100..106).await;
    gate.pass(9).await;
    assert_eq!(gate.started(), [0, 1, 100, 101, 102, 2, 103, 104, 105, 3, 4]);
}

#[tokio::test(start_paused = true)]
async fn each_class_has_its_own_figures_and_they_add_up_after_it_is_gone() {
    let (pool, gate) = (pool(Config::new(1).class("bulk", 1)), Gate::new());
    gate.submit(pool.task().class("bulk"), 0..3).await;
    gate.submit(pool.task(), [3]).await;
    gate.pass(1).await;
    let classes = pool.stats().classes;
    let bulk = &classes["bulk"];
    assert_eq!((bulk.running, bulk.queued, bulk.totals.succeeded, bulk.wait.count()), (1, 1, 1, 2));
    assert_eq!((classes["default"].running, classes["default"].queued), (0, 1));
    gate.pass(3).await;
    pool.reconfigure(Config::new(1).class("new", 1)).unwrap();
    let stats = pool.stats();
    assert!(stats.classes.keys().eq(["default", "new"]));
    assert_eq!((stats.totals.succeeded, stats.run.count()), (4, 4));
}
