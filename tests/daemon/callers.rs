//! Submitters that hang up under `caller-runs`.

use std::io::Write;

use crate::harness::{Daemon, GATED, wait_until};

const TASKS: &str = "/v1/pools/p/tasks";

#[test]
fn a_caller_that_leaves_its_task_running_cannot_add_more() {
    let pool = "[pools.p]\nworkers = 1\nqueue = 0\nwhen_full = 'caller-runs'\n";
    let daemon = Daemon::start(&format!("{pool}submit_timeout = '50ms'\n{GATED}"));
    daemon.submit("p", "inside");
    let outside = daemon.submit_with("p", "wait=10ms", "outside");
    daemon.post(TASKS, "more").expect(429);
    daemon.write("gate.outside", "");
    daemon.wait(&outside);

    let mut caller = daemon.connect();
    write!(caller, "POST {TASKS} HTTP/1.1\r\nhost: x\r\ncontent-length: 4\r\n\r\ngone").unwrap();
    daemon.wait_started(3);
    drop(caller);
    daemon.write("gate.quick", "");
    wait_until("a refusal", || daemon.post(TASKS, "quick").status == 429);
    assert_eq!(daemon.pool("p")["caller_running"], 1);
    daemon.write("gate.gone", "");
    wait_until("callers to run again", || daemon.post(TASKS, "quick").status == 200);
}

#[test]
fn a_caller_whose_wait_runs_out_is_told_that_its_task_is_running() {
    let pool = "[pools.p]\nworkers = 1\nqueue = 0\nwhen_full = 'caller-runs'\n";
    let daemon = Daemon::start(&format!("{pool}{GATED}"));
    daemon.submit("p", "inside");
    let mut payloads = (0..).map(|n: u32| n.to_string());
    // On a slow machine, a wait can run out before its task has begun.
    wait_until("an answer that says so", || {
        let payload = payloads.next().unwrap();
        let task = daemon.post(&format!("{TASKS}?wait=200ms"), &*payload).expect(202).json();
        daemon.write(&format!("gate.{payload}"), "");
        daemon.wait(task["id"].as_str().unwrap());
        task["state"] == "running"
    });
}

#[test]
fn a_retry_never_runs_outside_the_limit_since_its_caller_does_not_wait() {
    let pool = "[pools.p]\nworkers = 1\nqueue = 0\nwhen_full = 'caller-runs'\n";
    let daemon = Daemon::start(&format!("{pool}submit_timeout = '50ms'\n{GATED}"));
    let id = daemon.submit_with("p", "delay=1h", "again");
    daemon.cancel(&id).expect(200);
    let inside = daemon.submit("p", "inside");
    daemon.retry(&id).expect(429);
    daemon.write("gate.inside", "");
    daemon.wait(&inside);
    daemon.retry(&id).expect(202);
}
