//! Idempotency keys, in single submits and in batches.

use std::collections::BTreeSet;
use std::thread;

use serde_json::{Value, json};

use crate::harness::{Daemon, Reply, wait_until};

const PAUSED: &str = "[pools.p]\nworkers = 0\ncommand = ['cat']\n";

fn submit(daemon: &Daemon, pool: &str, key: &str, payload: &str) -> Reply {
    daemon.request("POST", &format!("/v1/pools/{pool}/tasks"), &[("idempotency-key", key)], payload)
}

fn batch(daemon: &Daemon, lines: impl IntoIterator<Item = Value>) -> Vec<Value> {
    let body: String = lines.into_iter().map(|line| format!("{line}\n")).collect();
    daemon.post("/v1/pools/p/batch", body).expect(200).lines()
}

#[test]
fn a_key_gives_the_same_task_after_a_crash_and_refuses_another_payload() {
    let mut daemon = Daemon::start(&format!("{PAUSED}{}", PAUSED.replace(".p]", ".q]")));
    let first = submit(&daemon, "p", "k", "a").expect(202).json();
    daemon.kill();
    daemon.serve();
    assert_eq!(submit(&daemon, "p", "k", "a").expect(202).json(), first);
    submit(&daemon, "p", "k", "b").expect(422);
    assert_eq!(daemon.pool("p")["queued"], 1);
    assert_ne!(submit(&daemon, "q", "k", "b").expect(202).json()["id"], first["id"]);
}

#[test]
fn concurrent_submits_with_one_key_make_one_task_even_with_room_for_only_one() {
    for when_full in ["reject", "drop-oldest"] {
        let daemon = Daemon::start(&format!("{PAUSED}queue = 1\nwhen_full = '{when_full}'"));
        let ids: BTreeSet<_> = thread::scope(|scope| {
            let one = || submit(&daemon, "p", "k", "a").expect(202).json()["id"].to_string();
            let threads = Vec::from_iter((0..16).map(|_| scope.spawn(one)));
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        });
        assert_eq!(ids.len(), 1);
        assert_eq!(daemon.pool("p")["totals"]["accepted"], 1);
    }
}

#[test]
fn a_batch_sent_again_or_with_repeats_adds_no_task() {
    let daemon = Daemon::start(&format!("{PAUSED}queue = 400\nwhen_full = 'reject'"));
    // Each key comes twice in a row, and twice more far enough away to be in another read.
    let lines =
        || (0..1600).map(|n| json!({"payload": "x", "idempotency_key": (n / 2 % 400).to_string()}));
    let first = batch(&daemon, lines());
    let ids: BTreeSet<_> = first.iter().map(|line| line["id"].as_str().unwrap()).collect();
    assert_eq!((first.len(), ids.len()), (1600, 400));
    assert_eq!(batch(&daemon, lines()), first);
    let other = batch(&daemon, [json!({"payload": "y", "idempotency_key": "7"})]);
    assert_eq!(other[0]["code"], "idempotency_mismatch");
    assert_eq!(daemon.pool("p")["totals"]["accepted"], 400);
}

#[test]
fn a_key_outlives_its_task_so_the_work_is_not_done_twice() {
    let daemon = Daemon::start(&format!("[service]\nretain = '1s'\n{}", PAUSED.replace('0', "1")));
    let first = submit(&daemon, "p", "k", "a").json();
    let id = first["id"].as_str().unwrap();
    wait_until("the task to go", || daemon.get(&format!("/v1/tasks/{id}")).status == 404);
    assert!(submit(&daemon, "p", "k", "a").expect(409).text().contains(id));
}
