use super::*;

#[tokio::test(start_paused = true)]
async fn the_lowest_cap_wins_and_dropping_its_limiter_lifts_it() {
    let (pool, gate) = (pool(Config::new(4)), Gate::new());
    let (probe, cluster) = (pool.limiter("probe"), pool.limiter("cluster"));
    let limit = || (pool.stats().limit, pool.stats().limited_by, gate.running());
    probe.cap(Some(1));
    cluster.cap(Some(3));
    pool.cap(None);
    gate.submit(pool.task(), 0..9).await;
    assert_eq!(limit(), (1, Some("probe"), 1));
    drop(probe);
    settle().await;
    assert_eq!(limit(), (3, Some("cluster"), 3));
    cluster.cap(Some(4));
    settle().await;
    assert_eq!(limit(), (4, None, 4));
}

#[tokio::test(start_paused = true)]
async fn the_latest_hold_wins_and_no_owner_lifts_anothers() {
    let pool = pool(Config::new(4));
    let (disk, outage) = (pool.limiter("disk"), pool.limiter("outage"));
    let hold = || (pool.stats().held_for, pool.stats().held_by);
    disk.hold(5 * SECOND);
    outage.hold(9 * SECOND);
    pool.hold(Duration::ZERO);
    assert_eq!(hold(), (Some(9 * SECOND), Some("outage")));
    outage.hold(SECOND);
    assert_eq!(hold(), (Some(5 * SECOND), Some("disk")));
    drop(disk);
    let began = tokio::time::Instant::now();
    assert_eq!(pool.run(async { began.elapsed() }).await, Ok(SECOND));
    assert_eq!(hold(), (None, None));
}

#[tokio::test(start_paused = true)]
async fn a_limiter_does_not_keep_its_pool() {
    let resources = Arc::new(());
    let pool = Pool::builder(Config::new(1)).resources(resources.clone()).build().unwrap();
    let limiter = pool.limiter("outage");
    limiter.hold(9 * SECOND);
    drop(pool);
    settle().await;
    limiter.cap(Some(1));
    assert_eq!(Arc::strong_count(&resources), 1);
}
