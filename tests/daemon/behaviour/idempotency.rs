//! Idempotency keys, in single submits and in batches.

use std::collections::BTreeSet;
use std::thread;

use serde_json::json;

use super::backend::{Backend, CAT, gated, pool};
use crate::harness::{Daemon, Reply, wait_until};

on_both_backends! {
    a_key_gives_the_same_task_after_a_crash_and_refuses_another_payload,
    concurrent_submits_with_one_key_run_one_task,
    concurrent_submits_with_one_key_need_room_for_only_one,
    a_batch_sent_again_or_with_repeats_adds_no_task,
    a_key_outlives_its_task_so_the_work_is_not_done_twice,
    a_submit_that_is_refused_leaves_its_key_free,
}

fn submit(daemon: &Daemon, pool: &str, query: &str, payload: &str) -> Reply {
    let path = format!("/v1/pools/{pool}/tasks?{query}");
    daemon.request("POST", &path, &[("idempotency-key", "k")], payload)
}

/// The ids that 16 submits with one key get.
fn race(daemon: &Daemon, query: &str, status: u16) -> BTreeSet<String> {
    let one = || submit(daemon, "p", query, "a").expect(status).json()["id"].to_string();
    thread::scope(|scope| [(); 16].map(|()| scope.spawn(one)).map(|it| it.join().unwrap()).into())
}

fn a_key_gives_the_same_task_after_a_crash_and_refuses_another_payload(backend: Backend) {
    let paused = pool("workers = 0", CAT);
    let mut daemon = backend.start(&format!("{paused}{}", paused.replace(".p]", ".q]")));
    let first = submit(&daemon, "p", "", "a").expect(202).json();
    daemon.kill();
    daemon.serve();
    assert_eq!(submit(&daemon, "p", "key=other", "a").expect(202).json(), first);
    assert_eq!(submit(&daemon, "p", "", "b").expect(422).json()["code"], "idempotency_mismatch");
    assert_eq!(daemon.list("").len(), 1);
    assert_ne!(submit(&daemon, "q", "", "b").expect(202).json()["id"], first["id"]);
}

fn concurrent_submits_with_one_key_run_one_task(backend: Backend) {
    let daemon = backend.start(&gated("workers = 4"));
    daemon.write("gate", "");
    assert_eq!(race(&daemon, "wait=60s", 200).len(), 1);
    assert_eq!(daemon.get("/v1/pools/p?wait=60s").json()["totals"]["accepted"], 1);
    assert_eq!(daemon.wait_started(1), ["a"]);
}

fn concurrent_submits_with_one_key_need_room_for_only_one(backend: Backend) {
    let daemon = backend.start(&pool("workers = 0\nqueue = 1\nwhen_full = 'reject'", CAT));
    assert_eq!(race(&daemon, "", 202).len(), 1);
    assert_eq!(daemon.pool("p")["totals"]["accepted"], 1);
}

fn a_batch_sent_again_or_with_repeats_adds_no_task(backend: Backend) {
    let daemon = backend.start(&pool("workers = 0\nqueue = 300\nwhen_full = 'reject'", CAT));
    // Each key comes twice in a row, and twice more far enough away to be in another read.
    let lines =
        || (0..1200).map(|n| json!({"payload": "x", "idempotency_key": (n / 2 % 300).to_string()}));
    let ids = daemon.submit_all(lines());
    assert_eq!((ids.len(), BTreeSet::from_iter(&ids).len()), (1200, 300));
    assert_eq!(daemon.submit_all(lines().take(600)), ids[..600]);
    let other = daemon.batch([json!({"payload": "y", "idempotency_key": "7"})]);
    assert_eq!(other[0]["code"], "idempotency_mismatch");
    assert_eq!(daemon.pool("p")["totals"]["accepted"], 300);
}

fn a_key_outlives_its_task_so_the_work_is_not_done_twice(backend: Backend) {
    let daemon = backend.start(&format!("[service]\nretain = '1s'\n{}", pool("workers = 1", CAT)));
    let first = submit(&daemon, "p", "", "a").json();
    let id = first["id"].as_str().unwrap();
    wait_until("the task to go", || !daemon.is_kept(id));
    assert!(submit(&daemon, "p", "", "a").expect(409).text().contains(id));
}

fn a_submit_that_is_refused_leaves_its_key_free(backend: Backend) {
    let daemon = backend.start(&pool("workers = 0\nqueue = 1\nwhen_full = 'reject'", CAT));
    let other = daemon.submit("p", "");
    submit(&daemon, "p", "", "a").expect(429);
    submit(&daemon, "p", "class=unknown", "b").expect(422);
    daemon.cancel(&other).expect(200);
    submit(&daemon, "p", "", "c").expect(202);

    let line = |key, class| json!({"payload": "x", "idempotency_key": key, "class": class});
    daemon.reconfigure(&pool("workers = 0", CAT));
    let answers = daemon.batch([line("l", "unknown"), line("l", "default"), line("l", "default")]);
    assert_eq!(answers[0]["code"], "invalid_task");
    assert!(answers[1]["id"].is_string() && answers[1]["id"] == answers[2]["id"], "{answers:?}");
}
