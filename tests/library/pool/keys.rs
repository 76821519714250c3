use futures_util::FutureExt;
use hotpool::{Error, KeyLimit, KeyLimits, Rate, WhenFull};
use tokio::task::coop::unconstrained;
use tokio::time::{Instant, sleep};

use super::*;

#[tokio::test(start_paused = true)]
async fn keys_take_turns_and_each_keeps_its_order() {
    let (pool, gate) = (pool(Config::new(0).per_key(1)), Gate::new());
    gate.submit(pool.task().key("a"), 10..14).await;
    gate.submit(pool.task().key(String::from("b")), 20..22).await;
    gate.submit(pool.task().key("c"), 30..32).await;
    pool.reconfigure(Config::new(1).per_key(1)).unwrap();
    gate.pass(8).await;
    assert_eq!(gate.started(), [10, 20, 30, 11, 21, 31, 12, 13]);
}

#[tokio::test(start_paused = true)]
async fn a_busy_key_blocks_only_itself_even_when_it_fills_the_queue() {
    let (pool, gate) = (pool(Config::new(4).queue(2).per_key(1)), Gate::new());
    gate.submit(pool.task().key("busy"), 0..3).await;
    assert!(pool.task().key("busy").try_submit(async {}).is_err());
    gate.submit(pool.task().key("other"), [3]).await;
    gate.submit(pool.task(), [4]).await;
    assert_eq!(gate.started(), [0, 3, 4]);
}

#[tokio::test(start_paused = true)]
async fn per_key_can_be_set_raised_and_removed_with_a_backlog() {
    let (pool, gate) = (pool(Config::new(2)), Gate::new());
    gate.submit(pool.task().key("a"), 0..10).await;
    for (config, running) in
        [(Config::new(8).per_key(1), 2), (Config::new(8).per_key(3), 3), (Config::new(8), 8)]
    {
        pool.reconfigure(config).unwrap();
        settle().await;
        assert_eq!(gate.started(), Vec::from_iter(0..running));
    }
}

#[tokio::test(start_paused = true)]
async fn a_raised_per_key_keeps_the_order_of_the_keys() {
    let (pool, gate) = (pool(Config::new(4).per_key(1)), Gate::new());
    for key in 1..=3 {
        gate.submit(pool.task().key(key), [10 * key, 10 * key + 1]).await;
    }
    pool.reconfigure(Config::new(4).per_key(2)).unwrap();
    settle().await;
    assert_eq!(gate.started(), [10, 20, 30, 11]);
}

const TASK_TIME: Duration = Duration::from_millis(100);

/// Submits one task of [`TASK_TIME`], and gives its wait for a worker.
async fn timed(pool: Pool, key: String) -> Result<Duration, Error> {
    let submitted = Instant::now();
    let task = async move {
        let waited = submitted.elapsed();
        sleep(TASK_TIME).await;
        waited
    };
    pool.task().named_key(&key).submit(task).await?.await
}

/// The p99 wait of 1,000 quiet keys that take half of a pool which serves 160 tasks a second, and how
/// many tasks the flooding key ran.
async fn quiet_p99(when_full: WhenFull, flood_per_ms: usize) -> (Duration, u64) {
    let config = Config::new(16).queue(256).per_key(4).queue_per_key(100).max_waiters(500);
    let pool = pool(config.when_full(when_full));
    let (mut random, mut quiet) = (fastrand::Rng::with_seed(16), Vec::new());
    while quiet.len() < 1000 {
        for _ in 0..flood_per_ms {
            // Most are refused at once, and need no tokio task.
            let mut submit = Box::pin(unconstrained(timed(pool.clone(), "flood".into())));
            if (&mut submit).now_or_never().is_none() {
                tokio::spawn(submit);
            }
        }
        if random.u8(..100) < 8 {
            quiet.push(tokio::spawn(timed(pool.clone(), format!("quiet {}", quiet.len()))));
        }
        sleep(Duration::from_millis(1)).await;
    }
    let mut waits = Vec::new();
    for task in quiet {
        waits.push(task.await.unwrap().expect("a quiet task is neither refused nor dropped"));
    }
    waits.sort();
    (waits[989], pool.stats().totals.succeeded - 1000)
}

#[tokio::test(start_paused = true)]
async fn a_key_that_floods_a_hundredfold_costs_quiet_keys_at_most_two_task_times() {
    let (calm, _) = quiet_p99(WhenFull::Block, 0).await;
    for when_full in [WhenFull::Block, WhenFull::Reject, WhenFull::DropOldest] {
        let (flooded, flood_ran) = quiet_p99(when_full, 16).await;
        println!("{when_full:?}: p99 {flooded:?}, and {calm:?} with no flood");
        assert!(flooded <= calm + 2 * TASK_TIME && flood_ran > 400, "{flooded:?}, {flood_ran}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_refusal_names_the_limit_of_the_key_and_other_keys_get_in() {
    let pool = pool(Config::new(0).queue_per_key(1).max_waiters(2).max_scheduled(2));
    let submit = |key, delay| pool.task().key(key).delay(delay).try_submit(async {});
    submit("a", Duration::ZERO).unwrap();
    assert_eq!(submit("a", Duration::ZERO).unwrap_err().error, Error::KeyFull(KeyLimit::Queue));
    tokio::spawn(timed(pool.clone(), "a".into()));
    settle().await;
    assert_eq!(timed(pool.clone(), "a".into()).await, Err(Error::KeyFull(KeyLimit::Waiters)));
    submit("b", SECOND).unwrap();
    assert_eq!(submit("b", SECOND).unwrap_err().error, Error::KeyFull(KeyLimit::Scheduled));
    submit("c", SECOND).unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_backlog_beyond_queue_per_key_takes_no_room_from_other_keys() {
    let config = Config::new(0).queue(10).when_full(WhenFull::Reject);
    let (pool, gate) = (pool(config.clone()), Gate::new());
    gate.submit(pool.task().key("flood"), 0..10).await;
    pool.reconfigure(config.queue_per_key(2)).unwrap();
    for key in 0..4 {
        gate.submit(pool.task().key(key), 0..2).await;
    }
    assert_eq!(pool.task().key(4).try_submit(async {}).unwrap_err().error, Error::Full);
}

#[tokio::test(start_paused = true)]
async fn keys_that_flood_together_leave_places_for_quiet_ones_under_reject() {
    let pool = pool(Config::new(0).queue(1000).queue_per_key(100).when_full(WhenFull::Reject));
    let submit = |key: u32| pool.task().key(key).try_submit(async {}).map_err(|full| full.error);
    (0..2000).for_each(|turn| drop(submit(turn % 20)));
    assert_eq!(submit(0).unwrap_err(), Error::KeyFull(KeyLimit::QueueShare));
    (100..140).for_each(|quiet| drop(submit(quiet).unwrap()));
}

#[tokio::test(start_paused = true)]
async fn a_balance_survives_its_last_task_and_a_reload_and_a_named_key_has_its_own_rate() {
    let config = Config::new(8).rate_per_key(Rate::per_minute(1));
    let pool = pool(config.clone());
    let wait = async |key: &str| timed(pool.clone(), key.into()).await.unwrap().as_millis();
    assert_eq!([wait("a").await, wait("a").await, wait("b").await], [0, 59_900, 0]);

    let own = KeyLimits::default().rate_per_key(Rate::per_second(1));
    pool.reconfigure(config.key("b", own)).unwrap();
    assert_eq!([wait("b").await, wait("b").await], [999, 900]);

    let waiting = tokio::spawn(timed(pool.clone(), "a".into()));
    sleep(SECOND).await;
    pool.reconfigure(Config::new(8)).unwrap();
    assert_eq!(waiting.await.unwrap(), Ok(SECOND));
}

#[tokio::test(start_paused = true)]
async fn a_high_rate_per_key_is_reached_although_timers_are_coarse() {
    let pool = pool(Config::new(8).rate_per_key(Rate::per_second(10_000)));
    let began = Instant::now();
    (0..1000).for_each(|_| drop(pool.task().key("a").try_submit(async {}).unwrap()));
    pool.shutdown().await;
    assert!((98..=101).contains(&began.elapsed().as_millis()), "{:?}", began.elapsed());
}

#[tokio::test(start_paused = true)]
async fn keys_that_pass_through_are_forgotten_once_their_balance_is_full() {
    let pool = pool(Config::new(8).rate_per_key(Rate::per_second(1)));
    for key in 0..50_000 {
        pool.task().key(key).run(async {}).await.unwrap();
        if key % 10_000 == 9_999 {
            let keys = pool.keys(0);
            assert_eq!((keys.active_count, keys.balance_count), (0, 10_000));
            sleep(2 * SECOND).await;
            assert_eq!(pool.keys(0).balance_count, 0);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_held_key_waits_alone_and_shows_in_the_report_with_or_without_tasks() {
    let (pool, gate) = (pool(Config::new(4)), Gate::new());
    pool.hold_named_key("a", 10 * SECOND);
    assert_eq!(pool.keys(1).held[0].name.as_deref(), Some("a"));
    gate.submit(pool.task().named_key("a"), 0..2).await;
    gate.submit(pool.task().key("b"), [2]).await;
    pool.reconfigure(Config::new(5)).unwrap();
    assert_eq!(gate.started(), [2]);
    let keys = pool.keys(1);
    assert_eq!((keys.active_count, keys.held_count), (2, 1));
    assert_eq!((keys.busiest[0].queued, keys.busiest[0].waits_for), (2, Some("hold")));
    sleep(10 * SECOND).await;
    assert_eq!((gate.started(), pool.keys(1).held_count), (vec![2, 0, 1], 0));
}

#[tokio::test(start_paused = true)]
async fn fair_keys_take_turns_and_a_lone_key_has_every_worker() {
    let (pool, gate) = (pool(Config::new(2).fair_keys(true)), Gate::new());
    gate.submit(pool.task().key("a"), 0..5).await;
    gate.submit(pool.task().key("b"), 10..12).await;
    gate.pass(5).await;
    assert_eq!(gate.started(), [0, 1, 2, 10, 3, 11, 4]);
}

#[tokio::test(start_paused = true)]
async fn a_parent_that_fills_the_queue_of_its_own_key_is_told_of_the_deadlock() {
    let pool = pool(Config::new(8).per_key(1).queue_per_key(1));
    let inner = pool.clone();
    let parent = async move {
        inner.task().key("a").submit(async {}).await.unwrap();
        inner.task().key("a").submit(async {}).await.map(drop)
    };
    let parent = pool.task().key("a").submit(parent).await.unwrap();
    assert_eq!(within_bound(parent).await, Ok(Err(Error::Deadlock)));
}
