//! Submitters at awkward moments: during a stop, and hanging up under `caller-runs`.

use std::io::Write;

use crate::harness::{Daemon, GATED, Signal, wait_until};

const TASKS: &str = "/v1/pools/p/tasks";

#[test]
fn a_follow_up_is_stored_during_a_stop_even_if_the_queue_is_full() {
    let pool = "[pools.p]\nworkers = 1\nqueue = 1\nmax_waiters = 4\n";
    let mut daemon = Daemon::start(&format!("{pool}{GATED}"));
    let mut ids = vec![daemon.submit("p", "running"), daemon.submit("p", "queued")];
    daemon.wait_started(1);
    daemon.signal(Signal::TERM);
    wait_until("the stop to begin", || daemon.status()["stopping"] == true);

    let batch = daemon.post("/v1/pools/p/batch", "{\"payload\":\"bulk\"}\n".repeat(9)).lines();
    ids.extend(batch.iter().filter_map(|line| line["id"].as_str().map(String::from)));
    assert_eq!((ids.len(), &batch[8]["code"]), (4, &"stopping".into()), "a batch leaves room");
    ids.extend([daemon.submit("p", "follow-up"), daemon.submit("p", "follow-up")]);
    assert_eq!(daemon.post(TASKS, "too many").expect(503).json()["code"], "stopping");

    daemon.write("gate", "");
    assert!(daemon.exit().success());
    assert_eq!(daemon.wait_started(1), ["running"]);
    daemon.serve();
    ids.iter().for_each(|id| assert_eq!(daemon.wait(id)["state"], "succeeded"));
}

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
