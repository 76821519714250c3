//! The limit, the queue, the rate and the order, and reloads that change them.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use hyper::StatusCode;
use serde_json::json;

use super::backend::{Backend, CAT, TASKS, between, gated, pool, progress};
use crate::harness::{Mock, wait_until};

on_both_backends! {
    a_grow_starts_tasks_and_after_a_shrink_none_starts_above_the_limit,
    an_attempt_runs_once_however_long_it_takes_and_across_reloads,
    queued_tasks_keep_their_order_and_run_under_the_new_handler,
    a_full_pool_refuses_or_blocks_and_a_smaller_queue_discards_nothing,
    starts_keep_to_the_rate,
    classes_follow_the_schedule,
    a_removed_pool_accepts_no_more_and_its_tasks_run_when_it_returns,
    submitters_that_wait_for_room_are_bounded_by_max_waiters,
    submitters_of_many_full_keys_are_bounded_by_max_waiters_together,
    good_tasks_get_past_a_long_run_of_bad_ones,
}

fn a_grow_starts_tasks_and_after_a_shrink_none_starts_above_the_limit(backend: Backend) {
    let daemon = backend.start(&gated("workers = 1"));
    let ids = ["a", "b", "c", "d", "e"].map(|payload| daemon.submit("p", payload));
    daemon.wait_started(1);
    daemon.reconfigure(&gated("workers = 3"));
    daemon.wait_started(3);
    daemon.reconfigure(&gated("workers = 1"));
    for (id, gate) in ids.iter().zip(["gate.a", "gate.b"]) {
        daemon.write(gate, "");
        assert_eq!(progress(&daemon.wait(id)), ("succeeded", 1));
    }
    assert_eq!(daemon.get("/v1/pools/p?wait=200ms").json()["running"], 1);
    assert_eq!(daemon.wait_started(3).len(), 3);
    daemon.write("gate.c", "");
    assert_eq!(daemon.wait_started(4)[3..], ["d"]);
    daemon.wait_pool("p", |pool| pool["running"] == 1 && pool["queued"] == 1);
}

fn an_attempt_runs_once_however_long_it_takes_and_across_reloads(backend: Backend) {
    let daemon = backend.start(&gated("workers = 2"));
    let id = daemon.submit("p", "a");
    daemon.wait_started(1);
    [0, 5, 3]
        .iter()
        .for_each(|workers| daemon.reconfigure(&gated(&format!("workers = {workers}"))));
    // This is well past the `ack_wait` of a shared pool.
    daemon.wait_pool("p", |pool| pool["old_generations"][0]["oldest_seconds"].as_f64() > Some(3.0));
    daemon.write("gate", "");
    assert_eq!(progress(&daemon.wait(&id)), ("succeeded", 1));
    daemon.get("/v1/pools/p?wait=60s").expect(200);
    assert_eq!(daemon.wait_started(1), ["a"]);
}

fn queued_tasks_keep_their_order_and_run_under_the_new_handler(backend: Backend) {
    let daemon = backend.start(&pool("workers = 1", "command = ['false']"));
    daemon.submit_with("p", "wait=60s", "");
    daemon.reconfigure(&pool("workers = 0", "command = ['false']"));
    let payloads = ["a", "b", "c", "d"];
    let ids = daemon.submit_all(payloads.map(|payload| json!({ "payload": payload })));
    daemon.write("gate", "");
    daemon.reconfigure(&gated("workers = 1"));
    ids.iter().for_each(|id| assert_eq!(progress(&daemon.wait(id)), ("succeeded", 1)));
    assert_eq!(daemon.wait_started(4), payloads);
}

fn a_full_pool_refuses_or_blocks_and_a_smaller_queue_discards_nothing(backend: Backend) {
    let daemon = backend.start(&pool("workers = 0\nqueue = 3\nwhen_full = 'reject'", CAT));
    let mut ids = Vec::from_iter((0..3).map(|_| daemon.submit("p", "x")));
    let refused = daemon.post(TASKS, "x").expect(429);
    assert!(refused.headers.contains_key("retry-after") && refused.json()["code"] == "full");

    daemon.reconfigure(&pool("workers = 0\nqueue = 1\nsubmit_timeout = '50ms'", CAT));
    daemon.post(TASKS, "x").expect(429);
    let metrics = daemon.get("/metrics").text();
    for reason in ["full", "submit_timeout"] {
        assert!(metrics.contains(&format!("{{pool=\"p\",reason=\"{reason}\"}} 1\n")), "{metrics}");
    }

    let patient = |workers| format!("workers = {workers}\nqueue = 1\nsubmit_timeout = '60s'");
    daemon.reconfigure(&pool(&patient(0), CAT));
    thread::scope(|scope| {
        let blocked = scope.spawn(|| daemon.submit("p", "x"));
        daemon.wait_pool("p", |pool| pool["blocked"] == 1);
        daemon.reconfigure(&pool(&patient(1), CAT));
        ids.push(blocked.join().unwrap());
    });
    ids.iter().for_each(|id| assert_eq!(daemon.wait(id)["state"], "succeeded"));
}

fn starts_keep_to_the_rate(backend: Backend) {
    let daemon = backend.start(&pool("workers = 8\nrate = '1/h'\nburst = 2", CAT));
    let ids = daemon.submit_all((0..8).map(|_| json!({ "payload": "x" })));
    ids[..2].iter().for_each(|id| _ = daemon.wait(id));
    daemon.reconfigure(&pool("workers = 9\nrate = '1/h'\nburst = 2", CAT));
    let third = daemon.get(&format!("/v1/tasks/{}?wait=200ms", ids[2])).json();
    assert_eq!(third["state"], "queued", "a reload does not refill the balance");

    let before = json!(humantime::format_rfc3339_millis(std::time::SystemTime::now()).to_string());
    daemon.reconfigure(&pool("workers = 9\nrate = '10/s'\nburst = 1", CAT));
    let starts = ids[2..].iter().map(|id| between(&before, &daemon.wait(id)["started_at"]));
    assert!(starts.max() >= Some(Duration::from_millis(490)));
}

fn classes_follow_the_schedule(backend: Backend) {
    // The order in which tasks start once a paused pool resumes. Each payload names its class.
    let order = |policy: &str, workers: usize, classes: &str, starts: usize| {
        let file = |workers| {
            gated(&format!("workers = {workers}\nclasses = {{ a = 3, b = 1 }}\n{policy}"))
        };
        let daemon = backend.start(&file(0));
        daemon.submit_all(classes.chars().map(|class| json!({"payload": class, "class": class})));
        if workers == 1 {
            daemon.write("gate", "");
        }
        daemon.reconfigure(&file(workers));
        daemon.wait_started(starts)[..starts].concat()
    };
    assert_eq!(order("schedule = 'fifo'", 1, "babba", 5), "babba");
    assert_eq!(order("schedule = 'priority'", 1, "babba", 5), "aabbb");
    let promoted = order("schedule = 'priority'\npromote_after = '1ms'", 1, "baaaaaaa", 8);
    assert!(promoted[..5].contains('b'), "{promoted}");
    let mixed = "b".repeat(12) + &"a".repeat(12);
    assert_eq!(order("schedule = 'weighted'", 8, &mixed, 8).matches('a').count(), 6);
    let turns = order("schedule = 'weighted'", 1, &mixed, 12);
    assert!((7..=11).contains(&turns.matches('a').count()), "{turns}");
    assert_eq!(order("schedule = 'weighted'", 4, "bbbb", 4), "bbbb");
}

fn a_removed_pool_accepts_no_more_and_its_tasks_run_when_it_returns(backend: Backend) {
    let other = format!("[pools.other]\nworkers = 1\n{CAT}\n");
    let daemon = backend.start(&gated("workers = 1"));
    let running = daemon.submit("p", "a");
    daemon.wait_started(1);
    daemon.reconfigure(&gated("workers = 0"));
    let ids = ["b", "c", "d"].map(|payload| daemon.submit("p", payload));
    daemon.reconfigure(&other);
    assert_eq!(daemon.post(TASKS, "x").expect(404).json()["code"], "unknown_pool");
    daemon.write("gate", "");
    assert_eq!(progress(&daemon.wait(&running)), ("succeeded", 1));
    // A pool on the journal stays until its backlog is finished, and a shared one leaves at once.
    wait_until("the backlog to be shown", || match (backend, daemon.status()) {
        (Backend::Journal, status) => status["pools"]["p"]["queued"] == 3,
        (Backend::Nats, status) => status["orphaned"] == json!([{"pool": "p", "tasks": 3}]),
    });
    assert_eq!(daemon.list("pool=p&state=queued").len(), 3);
    assert_eq!(daemon.cancel(&ids[1]).expect(200).json()["state"], "cancelled");
    daemon.retry(&ids[1]).expect(404);

    daemon.reconfigure(&format!("{other}{}", gated("workers = 1")));
    daemon.submit("p", "e");
    assert_eq!(daemon.wait_started(4), ["a", "b", "d", "e"]);
    assert_eq!(daemon.status()["orphaned"], json!([]));
}

fn submitters_that_wait_for_room_are_bounded_by_max_waiters(backend: Backend) {
    let file = |workers| {
        pool(
            &format!("workers = {workers}\nqueue = 1\nmax_waiters = 2\nsubmit_timeout = '60s'"),
            CAT,
        )
    };
    let daemon = backend.start(&file(0));
    daemon.submit("p", "x");
    thread::scope(|scope| {
        (0..2).for_each(|_| _ = scope.spawn(|| daemon.submit("p", "x")));
        daemon.wait_pool("p", |pool| pool["blocked"] == 2);
        daemon.post(TASKS, "x").expect(429);
        daemon.reconfigure(&file(1));
    });
    assert_eq!(daemon.get("/v1/pools/p?wait=60s").json()["totals"]["succeeded"], 3);
}

fn submitters_of_many_full_keys_are_bounded_by_max_waiters_together(backend: Backend) {
    let limits = "queue_per_key = 1\nmax_waiters = 2\nsubmit_timeout = '50s'";
    let file = |workers| pool(&format!("workers = {workers}\n{limits}"), CAT);
    let daemon = backend.start(&file(0));
    let submit = |key| daemon.post(&format!("{TASKS}?key={key}"), "x");
    (0..3).for_each(|key| _ = submit(key).expect(202));
    thread::scope(|scope| {
        for key in 0..2 {
            scope.spawn(move || submit(key).expect(202));
            daemon.wait_pool("p", |pool| pool["blocked"] == key + 1);
        }
        // Had it waited for its timeout, so would the other two have.
        submit(2).expect(429);
        daemon.reconfigure(&file(1));
    });
}

fn good_tasks_get_past_a_long_run_of_bad_ones(backend: Backend) {
    let calls = Arc::new(AtomicUsize::new(0));
    let called = calls.clone();
    let mock = Mock::start(move |_, body| {
        called.fetch_add(1, SeqCst);
        StatusCode::from_bytes(&body).unwrap()
    });
    let file = |workers| pool(&format!("workers = {workers}"), &format!("url = '{}'", mock.url));
    let daemon = backend.start(&file(0));
    // A shared pool reaches its newest task by moving each of the others, which takes far longer.
    let (bad, good) = if backend == Backend::Journal { (500, 100) } else { (100, 20) };
    let status = |n| if n < bad { "500" } else { "200" };
    daemon.submit_all((0..bad + good).map(|n| json!({ "payload": status(n) })));
    daemon.reconfigure(&file(16));
    if backend == Backend::Nats {
        // It does that for each probe, so only the first good task is waited for.
        let pool = daemon.wait_pool("p", |pool| pool["totals"]["succeeded"] != 0);
        assert!(pool["totals"]["failed"].as_u64().unwrap() < bad as u64, "{pool}");
        return;
    }
    let totals = daemon.get("/v1/pools/p?wait=60s").json()["totals"].take();
    assert!(totals["succeeded"] == good && totals["failed"] == bad, "{totals}");
    assert_eq!(calls.load(SeqCst), bad + good);
}
