//! The pool's policies, as the daemon's clients meet them.

use std::thread;

use serde_json::{Value, json};

use crate::harness::{Daemon, GATED, wait_for, wait_until};

fn gated(settings: &str) -> String {
    format!("[pools.p]\n{settings}\n{GATED}")
}

/// Fails until a file `fixed` exists.
const BROKEN: &str = r#"command = ["sh", "-c", '[ -e fixed ] && exec cat; echo "try $HOTPOOL_ATTEMPT" >&2; exit 3']"#;

/// The ids on every page of a list.
fn list(daemon: &Daemon, query: &str) -> Vec<String> {
    let (mut ids, mut after) = (Vec::new(), String::new());
    loop {
        let page = daemon.get(&format!("/v1/tasks?limit=2&{query}{after}")).expect(200).json();
        let tasks = page["tasks"].as_array().unwrap();
        assert!(tasks.len() <= 2);
        ids.extend(tasks.iter().map(|task| task["id"].as_str().unwrap().to_owned()));
        let Some(next) = page["next"].as_str() else { return ids };
        after = format!("&after={next}");
    }
}

#[test]
fn drop_oldest_ends_the_evicted_task_as_dropped() {
    let daemon = Daemon::start(&gated("workers = 0\nqueue = 2\nwhen_full = 'drop-oldest'"));
    let ids = ["a", "b", "c"].map(|payload| daemon.submit("p", payload));
    assert_eq!(daemon.wait(&ids[0])["state"], "dropped");
    assert_eq!(list(&daemon, "state=queued"), [&*ids[2], &ids[1]]);
}

#[test]
fn a_caller_run_holds_its_request_until_the_task_ends() {
    let daemon = Daemon::start(&gated("workers = 1\nqueue = 0\nwhen_full = 'caller-runs'"));
    daemon.submit("p", "a");
    thread::scope(|scope| {
        let caller = scope.spawn(|| daemon.post("/v1/pools/p/tasks", "b"));
        daemon.wait_started(2);
        assert_eq!(daemon.pool("p")["caller_running"], 1);
        daemon.write("gate", "");
        assert_eq!(caller.join().unwrap().expect(200).json()["state"], "succeeded");
    });
}

#[test]
fn a_task_that_gets_no_worker_expires_and_one_that_overruns_fails() {
    let daemon = Daemon::start(&format!(
        "{}\n[pools.paused]\nworkers = 0\nqueue_timeout = '50ms'\n{GATED}",
        gated("workers = 1\ntimeout = '50ms'\nretries = 1\nbackoff = { min = '1ms', max = '1ms' }")
    ));
    let expired = daemon.wait(&daemon.submit("paused", "a"));
    assert_eq!((&expired["state"], &expired["attempts"]), (&json!("expired"), &json!(0)));
    let overran = daemon.wait(&daemon.submit("p", "b"));
    assert_eq!((&overran["state"], &overran["attempts"]), (&json!("failed"), &json!(2)));
    assert_eq!(overran["error"], "timed out after 50ms");
}

#[test]
fn a_busy_key_blocks_only_itself() {
    let daemon = Daemon::start(&gated("workers = 3\nper_key = 1"));
    daemon.submit_with("p", "key=x", "x1");
    daemon.wait_started(1);
    let second = daemon.submit_with("p", "key=x", "x2");
    daemon.submit_with("p", "key=y", "y1");
    assert_eq!(daemon.wait_started(2), ["x1", "y1"]);
    assert_eq!(daemon.task(&second)["state"], "queued");
    daemon.write("gate.x1", "");
    assert_eq!(daemon.wait_started(3)[2], "x2");
}

#[test]
fn a_task_can_be_cancelled_in_each_state_and_an_ended_one_stays_as_it_is() {
    let daemon = Daemon::start(&gated("workers = 1\nretries = 3"));
    let running = daemon.submit("p", "a");
    let waiting = [daemon.submit("p", "b"), daemon.submit_with("p", "delay=1h", "c")];
    daemon.wait_started(1);
    for id in waiting {
        let task = daemon.delete(&format!("/v1/tasks/{id}")).expect(200).json();
        assert_eq!((&task["state"], &task["attempts"]), (&json!("cancelled"), &json!(0)));
    }
    let task = daemon.delete(&format!("/v1/tasks/{running}?wait=60s")).expect(200).json();
    assert_eq!((&task["state"], &task["attempts"]), (&json!("cancelled"), &json!(1)));

    daemon.write("gate", "");
    let done = daemon.submit_with("p", "wait=60s", "d");
    assert_eq!(daemon.delete(&format!("/v1/tasks/{done}")).json()["state"], "succeeded");
    assert_eq!(daemon.wait_started(2), ["a", "d"]);
}

#[test]
fn a_failed_task_keeps_its_stderr_and_can_be_retried_after_a_restart() {
    let backoff = "retries = 2\nbackoff = { min = '1ms', max = '5ms' }";
    let mut daemon = Daemon::start(&format!("[pools.p]\nworkers = 1\n{backoff}\n{BROKEN}"));
    let id = daemon.submit("p", "payload");
    let failed = daemon.wait(&id);
    assert_eq!((&failed["state"], &failed["attempts"]), (&json!("failed"), &json!(3)));
    assert_eq!(failed["stderr"], "try 3\n");

    daemon.restart();
    assert_eq!(daemon.task(&id), failed);
    daemon.write("fixed", "");
    daemon.post(&format!("/v1/tasks/{id}/retry"), "").expect(202);
    let retried = daemon.wait(&id);
    assert_eq!((&retried["state"], &retried["error"]), (&json!("succeeded"), &Value::Null));
    assert_eq!(daemon.output(&id), "payload");
    daemon.post(&format!("/v1/tasks/{id}/retry"), "").expect(409);
}

#[test]
fn retrying_all_failed_tasks_takes_each_once_and_evicts_nothing() {
    let config = |settings: &str| format!("[pools.p]\n{settings}\n{BROKEN}");
    let daemon = Daemon::start(&config("workers = 2"));
    let ids = Vec::from_iter((0..5).map(|_| daemon.submit_with("p", "wait=60s", "x")));
    let retry = || daemon.post("/v1/pools/p/retry", "").expect(200).json();
    assert_eq!(retry(), json!({"retried": 5, "remaining": 0}));
    ids.iter().for_each(|id| assert_eq!(daemon.wait(id)["state"], "failed"));

    daemon.reconfigure(&config("workers = 0\nqueue = 2\nwhen_full = 'drop-oldest'")).expect(200);
    assert_eq!(retry(), json!({"retried": 2, "remaining": 3}));
    assert_eq!(list(&daemon, "state=failed").len(), 3);
    assert_eq!(daemon.pool("p")["totals"]["dropped"], 0);
}

#[test]
fn pages_hold_each_matching_task_once_unfinished_first() {
    let other = "[pools.q]\nworkers = 1\ncommand = ['cat']";
    let daemon = Daemon::start(&format!("{}\n{other}", gated("workers = 1")));
    let submit = |pool, query, count| {
        let mut ids = Vec::from_iter((0..count).map(|_| daemon.submit_with(pool, query, "x")));
        ids.reverse();
        ids
    };
    let (running, done) = (submit("p", "", 1), submit("q", "wait=60s", 5));
    let (queued, scheduled) = (submit("p", "", 4), submit("p", "delay=1h", 3));
    daemon.wait_started(1);
    assert_eq!(list(&daemon, "state=running"), running);
    assert_eq!(list(&daemon, "state=queued"), queued);
    assert_eq!(list(&daemon, "state=scheduled&pool=p"), scheduled);
    assert_eq!(list(&daemon, "pool=q"), done);
    assert_eq!(list(&daemon, "state=succeeded&pool=p"), [""; 0]);
    assert_eq!(list(&daemon, "")[..], [scheduled, queued, running, done].concat());
    daemon.get("/v1/tasks?pool=typo").expect(404);
    daemon.get("/v1/tasks?after=x").expect(400);
}

#[test]
fn a_backlog_too_large_for_memory_runs_with_the_right_payloads() {
    let config = |workers| {
        let settings = "schedule = 'priority'\nclasses = { urgent = 2 }\ncommand = ['cat']";
        format!("[pools.p]\nworkers = {workers}\n{settings}")
    };
    let daemon = Daemon::start(&config(0));
    let payload = |n: usize| format!("{n:08}").repeat(20_000);
    let class = |n: usize| if n.is_multiple_of(3) { "class=urgent" } else { "" };
    let ids = Vec::from_iter((0..60).map(|n| daemon.submit_with("p", class(n), payload(n))));
    daemon.reconfigure(&config(4)).expect(200);
    for (n, id) in ids.iter().enumerate() {
        daemon.wait(id);
        assert!(daemon.output(id) == payload(n), "task {n} has another's output");
    }
}

#[test]
fn waiting_requests_are_bounded_and_leave_room_for_others() {
    let daemon =
        Daemon::start(&format!("[service]\nmax_connections = 32\n{}", gated("workers = 1")));
    let id = daemon.submit("p", "a");
    let wait = |time: &str| daemon.get(&format!("/v1/tasks/{id}?wait={time}"));
    thread::scope(|scope| {
        let patient =
            || wait_for("a place to wait", || Some(wait("60s")).filter(|r| r.status == 200));
        let waiters = Vec::from_iter((0..24).map(|_| scope.spawn(patient)));
        wait_until("the waiters to be full", || wait("1ms").status == 429);
        assert_eq!(daemon.status()["pools"]["p"]["running"], 1);
        daemon.write("gate", "");
        for waiter in waiters {
            assert_eq!(waiter.join().unwrap().json()["state"], "succeeded");
        }
    });
}
