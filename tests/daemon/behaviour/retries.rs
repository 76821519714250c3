//! Retries, by the pool's settings and by hand.

use std::time::Duration;

use serde_json::{Value, json};

use super::backend::{BROKEN, Backend, between, gated, pool, progress};
use crate::harness::Daemon;

on_both_backends! {
    a_failed_task_keeps_its_stderr_and_can_be_retried_after_a_restart,
    a_task_backs_off_without_a_worker_and_shows_why,
    retries_raised_while_a_failing_task_runs_apply_to_it,
    retries_lowered_while_a_failing_task_runs_apply_to_it,
    of_concurrent_retries_one_queues_the_task,
    retrying_all_failed_tasks_takes_each_once_until_the_pool_is_full,
}

const QUICKLY: &str = "backoff = { min = '1ms', max = '5ms' }";

fn a_failed_task_keeps_its_stderr_and_can_be_retried_after_a_restart(backend: Backend) {
    let mut daemon = backend.start(&pool(&format!("workers = 1\nretries = 2\n{QUICKLY}"), BROKEN));
    let id = daemon.submit_with("p", "key=tenant", "payload");
    let failed = daemon.wait(&id);
    assert_eq!(progress(&failed), ("failed", 3));
    assert_eq!([&failed["error"], &failed["stderr"]], ["exited with status 3", "try 3\n"]);

    daemon.restart();
    assert_eq!(daemon.task(&id), failed);
    let queued = daemon.retry(&id).expect(202).json();
    assert_eq!(progress(&queued), ("queued", 0));
    assert_eq!([&queued["error"], &queued["stderr"], &queued["ended_at"]], [&Value::Null; 3]);
    assert_eq!(progress(&daemon.wait(&id)), ("failed", 3), "it has all its retries again");

    daemon.write("fixed", "");
    daemon.retry(&id).expect(202);
    let task = daemon.wait(&id);
    assert_eq!((progress(&task), &task["error"]), (("succeeded", 1), &Value::Null));
    assert_eq!([&task["accepted_at"], &task["key"]], [&failed["accepted_at"], &failed["key"]]);
    assert_eq!(daemon.output(&id), "payload");
    daemon.retry(&id).expect(409);
    assert_eq!(daemon.list(""), [id]);
}

fn a_task_backs_off_without_a_worker_and_shows_why(backend: Backend) {
    let settings = "workers = 1\nretries = 1\nbackoff = { min = '1h', max = '1h' }";
    let daemon = backend.start(&pool(settings, BROKEN));
    let id = daemon.submit("p", "");
    let task = daemon.wait_state(&id, "scheduled");
    assert_eq!((&task["attempts"], &task["ended_at"]), (&json!(1), &Value::Null));
    assert_eq!([&task["error"], &task["stderr"]], ["exited with status 3", "try 1\n"]);
    assert!(between(&task["started_at"], &task["due_at"]) >= Duration::from_secs(1800));
    daemon.write("fixed", "");
    assert_eq!(daemon.wait(&daemon.submit("p", ""))["state"], "succeeded");
    assert_eq!(daemon.task(&id), task);
}

/// The attempts that a failing task gets if `retries` changes during the first.
fn attempts_with_retries(backend: Backend, before: u32, after: u32) -> Value {
    let file = |retries| {
        let file = gated(&format!("workers = 1\nretries = {retries}\n{QUICKLY}"));
        file.replace(r#"printf %s "$p""#, "exit 1")
    };
    let daemon = backend.start(&file(before));
    let id = daemon.submit("p", "a");
    daemon.wait_started(1);
    daemon.reconfigure(&file(after));
    daemon.write("gate", "");
    let attempts = daemon.wait(&id)["attempts"].take();
    assert_eq!(attempts, daemon.wait_started(1).len());
    attempts
}

fn retries_raised_while_a_failing_task_runs_apply_to_it(backend: Backend) {
    assert_eq!(attempts_with_retries(backend, 0, 3), 4);
}

fn retries_lowered_while_a_failing_task_runs_apply_to_it(backend: Backend) {
    assert_eq!(attempts_with_retries(backend, 3, 0), 1);
}

fn of_concurrent_retries_one_queues_the_task(backend: Backend) {
    let daemon = backend.start(&gated("workers = 1"));
    let id = daemon.submit_with("p", "delay=1h", "a");
    daemon.cancel(&id).expect(200);
    let mut statuses = std::thread::scope(|scope| {
        [(); 8].map(|()| scope.spawn(|| daemon.retry(&id).status)).map(|it| it.join().unwrap())
    });
    statuses.sort_unstable();
    assert_eq!(statuses, [202, 409, 409, 409, 409, 409, 409, 409]);
    daemon.write("gate", "");
    let pool = daemon.get("/v1/pools/p?wait=60s").json();
    assert_eq!([&pool["totals"]["accepted"], &pool["totals"]["succeeded"]], [2, 1]);
    assert_eq!(daemon.wait_started(1), ["a"]);
}

fn retrying_all_failed_tasks_takes_each_once_until_the_pool_is_full(backend: Backend) {
    let mut daemon = backend.start(&pool("workers = 2", BROKEN));
    let mut ids = Vec::from_iter((0..5).map(|_| daemon.submit_with("p", "wait=60s", "x")));
    daemon.cancel(&daemon.submit_with("p", "delay=1h", "")).expect(200);
    let retry = |daemon: &Daemon| daemon.post("/v1/pools/p/retry", "").expect(200).json();
    daemon.get("/v1/pools/p?wait=60s").expect(200);
    assert_eq!(retry(&daemon), json!({"retried": 5, "remaining": 0}));
    daemon.get("/v1/pools/p?wait=60s").expect(200);
    let mut failed = daemon.list("state=failed");
    [&mut ids, &mut failed].into_iter().for_each(|ids| ids.sort());
    assert_eq!(failed, ids);

    daemon.save(&pool("workers = 0\nqueue = 2\nwhen_full = 'reject'", BROKEN));
    daemon.restart();
    let done = retry(&daemon);
    assert_eq!([&done["retried"], &done["remaining"]], [2, 3]);
    let failed = daemon.list("state=failed");
    assert_eq!((failed.len(), daemon.list("state=queued").len()), (3, 2));
    assert_eq!(daemon.retry(&failed[0]).expect(429).json()["code"], "full");
    assert_eq!(daemon.task(&failed[0])["state"], "failed");
}
