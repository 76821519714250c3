//! The policies that only a pool on the journal has, and the bounds of one daemon.

use std::thread;

use crate::behaviour::backend::{BROKEN, gated, pool};
use crate::harness::{Daemon, wait_for, wait_until};

#[test]
fn drop_oldest_ends_the_evicted_task_as_dropped() {
    let daemon = Daemon::start(&gated("workers = 0\nqueue = 2\nwhen_full = 'drop-oldest'"));
    let ids = ["a", "b", "c"].map(|payload| daemon.submit("p", payload));
    assert_eq!(daemon.wait(&ids[0])["state"], "dropped");
    assert_eq!(daemon.list("state=queued"), [&*ids[2], &ids[1]]);
}

#[test]
fn neither_a_repeated_submit_nor_a_retry_of_all_failed_tasks_evicts_a_task() {
    let daemon = Daemon::start(&pool("workers = 1", BROKEN));
    (0..2).for_each(|_| _ = daemon.submit_with("p", "wait=60s", "x"));
    let small = "workers = 0\nqueue = 2\nwhen_full = 'drop-oldest'";
    daemon.reconfigure(&pool(small, BROKEN)).expect(200);
    let submit = || daemon.request("POST", "/v1/pools/p/tasks", &[("idempotency-key", "k")], "");
    thread::scope(|scope| (0..16).for_each(|_| _ = scope.spawn(|| submit().expect(202))));
    let answer = daemon.post("/v1/pools/p/retry", "").json();
    assert_eq!([&answer["retried"], &answer["remaining"]], [1, 1]);
    assert_eq!(daemon.pool("p")["totals"]["dropped"], 0);
}

#[test]
fn a_retry_of_all_failed_tasks_evicts_none_while_workers_are_free_but_cannot_start_them() {
    let daemon = Daemon::start(&pool("workers = 1", BROKEN));
    (0..4).for_each(|_| _ = daemon.submit_with("p", "key=a&wait=60s", "x"));
    let small = "workers = 4\nper_key = 1\nqueue = 2\nwhen_full = 'drop-oldest'";
    daemon.reconfigure(&gated(small)).expect(200);
    (0..2).for_each(|_| _ = daemon.submit_with("p", "key=a", "new"));
    let answer = daemon.post("/v1/pools/p/retry", "").json();
    assert_eq!([&answer["retried"], &answer["remaining"]], [1, 3]);
    assert_eq!(daemon.list("state=dropped"), [""; 0]);
}

#[test]
fn a_task_expires_on_time_although_its_pool_has_no_worker() {
    let daemon = Daemon::start(&gated("workers = 0\nqueue_timeout = '50ms'"));
    assert_eq!(daemon.wait(&daemon.submit("p", "a"))["state"], "expired");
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
