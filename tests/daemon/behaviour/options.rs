//! A task's own `timeout`, `retries` and `submit_timeout`.

use serde_json::json;

use super::backend::{BROKEN, Backend, gated, pool, progress};

on_both_backends! {
    a_tasks_own_timeout_replaces_the_pools_and_outlives_a_restart,
    a_tasks_own_retries_replace_the_pools,
    a_submit_timeout_of_zero_takes_what_room_there_is_and_never_waits,
    a_submit_timeout_can_be_longer_than_the_pools,
}

fn a_tasks_own_timeout_replaces_the_pools_and_outlives_a_restart(backend: Backend) {
    let mut daemon = backend.start(&gated("workers = 0\ntimeout = '50ms'"));
    let long = daemon.submit_with("p", "timeout=1h", "long");
    let short = daemon.cli(&["submit", "p", "short", "--timeout", "300ms"]).ok();
    daemon.post("/v1/pools/p/tasks?timeout=0s", "").expect(422);
    daemon.restart();
    daemon.reconfigure(&gated("workers = 2\ntimeout = '50ms'"));
    assert_eq!(daemon.wait(short.trim())["error"], "timed out after 300ms");
    daemon.write("gate", "");
    assert_eq!(daemon.wait(&long)["state"], "succeeded");
}

fn a_tasks_own_retries_replace_the_pools(backend: Backend) {
    let settings = "workers = 1\nretries = 1\nbackoff = { min = '1ms', max = '5ms' }";
    let daemon = backend.start(&pool(settings, BROKEN));
    let lines = [json!(0), json!(null), json!(3)].map(|n| json!({ "payload": "", "retries": n }));
    for (id, attempts) in daemon.submit_all(lines).iter().zip([1, 2, 4]) {
        assert_eq!(progress(&daemon.wait(id)), ("failed", attempts));
    }
}

fn a_submit_timeout_of_zero_takes_what_room_there_is_and_never_waits(backend: Backend) {
    let daemon = backend.start(&gated("workers = 0\nqueue = 300\nsubmit_timeout = '1h'"));
    let answers = daemon.batch(vec![json!({ "payload": "", "submit_timeout": "0s" }); 301]);
    assert_eq!(answers.iter().position(|answer| answer["code"] == "full"), Some(300));
    daemon.post("/v1/pools/p/tasks?submit_timeout=0s", "").expect(429);
    let lines = daemon.cli_with(&["submit", "p", "--lines", "--submit-timeout", "0s"], "a\n");
    assert_eq!(lines.code, Some(75), "{lines:?}");
}

fn a_submit_timeout_can_be_longer_than_the_pools(backend: Backend) {
    let file = |queue| gated(&format!("workers = 0\nqueue = {queue}\nsubmit_timeout = '100ms'"));
    let daemon = backend.start(&file(1));
    daemon.submit("p", "");
    std::thread::scope(|scope| {
        let patient = scope.spawn(|| daemon.submit_with("p", "submit_timeout=1h", ""));
        daemon.wait_pool("p", |pool| pool["blocked"] == 1);
        // This one has waited out the pool's limit, and so has the one before it.
        daemon.post("/v1/pools/p/tasks?submit_timeout=300ms", "").expect(429);
        daemon.reconfigure(&file(2));
        patient.join().unwrap();
    });
}
