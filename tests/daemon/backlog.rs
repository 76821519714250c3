//! `backlog_size`.

use crate::harness::Daemon;

fn config(backlog_size: &str, workers: u32) -> String {
    let pool = |name| format!("[pools.{name}]\nworkers = {workers}\ncommand = ['false']\n");
    format!("[service]\nbacklog_size = '{backlog_size}'\n{}{}", pool("p"), pool("q"))
}

/// Submits until it is refused, and counts the tasks that were accepted.
fn fill(daemon: &Daemon, pool: &str, bytes: usize) -> usize {
    let submit = || daemon.post(&format!("/v1/pools/{pool}/tasks"), "x".repeat(bytes));
    let accepted = (0..100).take_while(|_| submit().status == 202).count();
    assert!(submit().expect(429).text().contains("backlog_size"));
    accepted
}

#[test]
fn the_limit_refuses_applies_live_leaves_each_pool_a_share_and_outlives_a_restart() {
    let mut daemon = Daemon::start(&config("1MiB", 0));
    assert_eq!((fill(&daemon, "p", 100_000), fill(&daemon, "q", 20_000)), (9, 4));
    let bytes = daemon.status()["backlog_bytes"].clone();
    assert!((980_000..990_000).contains(&bytes.as_u64().unwrap()), "{bytes}");
    daemon.restart();
    assert!(
        daemon.get("/metrics").text().contains(&format!("worker_pool_backlog_bytes {bytes}\n"))
    );
    assert!(daemon.cli(&["status"]).ok().contains("backlog_size"));
    daemon.reconfigure(&config("2MiB", 0)).expect(200);
    assert_eq!(fill(&daemon, "p", 100_000), 9);
    daemon.reconfigure(&config("2MiB", 4)).expect(200);
    crate::harness::wait_until("the backlog to empty", || daemon.status()["backlog_bytes"] == 0);
}

#[test]
fn a_retry_counts_and_a_tiny_limit_lets_one_task_through_at_a_time() {
    let daemon = Daemon::start(&config("1KiB", 1));
    let ids = [(); 2].map(|()| daemon.submit_with("p", "wait=60s", "x".repeat(50_000)));
    daemon.reconfigure(&config("1KiB", 0)).expect(200);
    daemon.post(&format!("/v1/tasks/{}/retry", ids[0]), "").expect(202);
    let refusal = daemon.post(&format!("/v1/tasks/{}/retry", ids[1]), "").expect(429);
    assert!(refusal.text().contains("backlog_size"));
}

#[test]
fn outcomes_that_wait_for_a_callback_count_and_hold_their_pool_once_they_fill_it() {
    let mut daemon = Daemon::new(
        "[service]\nbacklog_size = '1MiB'\n[pools.p]\nworkers = 0\n\
         command = ['head', '-c', '1048576', '/dev/zero']\n\
         callbacks.c = { url = 'http://127.0.0.1:1/', secret.file = 'secret' }",
    );
    daemon.write("secret", format!("whsec_{}", "A".repeat(32)));
    daemon.serve();
    (0..90).for_each(|_| drop(daemon.submit_with("p", "callback=c", "")));
    daemon.reconfigure(&daemon.read("pool.toml").replace("workers = 0", "workers = 1")).expect(200);
    daemon.wait_log("have filled backlog_size");
    daemon.wait_pool("p", |pool| pool["hold"]["reason"].to_string().contains("backlog_size"));
    daemon.post("/v1/pools/p/tasks", "").expect(429);
    assert!(daemon.pool("p")["totals"]["succeeded"].as_u64().unwrap() < 90);
}
