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
