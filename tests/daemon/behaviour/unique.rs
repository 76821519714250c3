//! Tasks with a `unique` name: repeats merge, no two run together, and the last payload runs last.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use serde_json::json;

use super::backend::{BROKEN, Backend, TASKS, gated, pool};
use crate::harness::{Client, wait_for, wait_until};

on_both_backends! {
    a_repeat_gives_its_payload_to_the_waiting_task_which_keeps_its_place_and_due_time,
    one_more_task_waits_behind_a_running_one_even_with_workers_idle,
    a_task_that_backs_off_takes_a_newer_payload,
    a_submit_that_is_sent_again_does_not_bring_back_its_payload,
    a_retry_never_runs_an_older_payload_after_a_newer_one,
    submits_that_wait_for_room_merge_in_order_of_arrival,
    a_merge_that_would_lose_a_key_or_a_callback_is_refused,
    the_newest_labels_find_a_merged_task,
    many_submits_and_a_kill_lose_no_last_payload_and_run_no_name_twice_at_once,
}

pub const ONE_PLACE: &str = "workers = 0\nqueue = 1\nsubmit_timeout = '1h'";

fn a_repeat_gives_its_payload_to_the_waiting_task_which_keeps_its_place_and_due_time(
    backend: Backend,
) {
    // In a shared pool, a delayed task takes room until a daemon with a free worker has seen it.
    let queue = 2 + usize::from(backend == Backend::Nats);
    let mut daemon =
        backend.start(&gated(&format!("workers = 0\nqueue = {queue}\nwhen_full = 'reject'")));
    let later = daemon.submit_with("p", "unique=later&delay=1h", "old");
    let due = daemon.task(&later)["due_at"].clone();
    let first = daemon.submit_with("p", "unique=a&label=x", "x".repeat(10_000));
    let other = daemon.submit("p", "other");
    daemon.post(&format!("{TASKS}?unique=b"), "").expect(429);
    daemon.post(&format!("{TASKS}?unique="), "").expect(422);
    assert_eq!(
        daemon.cli(&["submit", "p", "new", "--unique", "a", "--label", "y"]).ok().trim(),
        first
    );
    assert_eq!(daemon.submit_with("p", "unique=later", "new"), later);
    assert_eq!(daemon.list("label=y"), [&*first]);
    daemon.kill();
    daemon.serve();
    assert_eq!(
        (&daemon.task(&later)["due_at"], &daemon.task(&later)["input"]),
        (&due, &json!("new"))
    );
    assert_eq!(daemon.submit_with("p", "unique=a", "newest"), first);
    daemon.write("gate", "");
    daemon.reconfigure(&gated("workers = 1"));
    daemon.wait(&other);
    assert_eq!(daemon.wait_started(2), ["newest", "other"]);
}

fn one_more_task_waits_behind_a_running_one_even_with_workers_idle(backend: Backend) {
    let mut daemon = backend.start(&gated("workers = 4"));
    let running = daemon.submit_with("p", "unique=a", "1");
    daemon.wait_started(1);
    let ids = daemon.submit_all(["2", "3"].map(|n| json!({ "payload": n, "unique": "a" })));
    assert!(ids[0] == ids[1] && ids[0] != running);
    // A task that came later has started, so the one behind has had its chance.
    daemon.submit("p", "later");
    assert_eq!(daemon.wait_started(2), ["1", "later"]);
    daemon.cancel(&ids[0]).expect(200);
    let behind = daemon.submit_with("p", "unique=a", "4");
    assert_ne!(behind, ids[0]);
    daemon.retry(&ids[0]).expect(409);

    daemon.kill();
    daemon.write("started", "");
    daemon.serve();
    assert_eq!(BTreeSet::from_iter(daemon.wait_started(2)), ["1".into(), "later".into()].into());
    assert_eq!(daemon.task(&behind)["state"], "queued");
    daemon.cancel(&running);
    assert_eq!(daemon.wait_started(3)[2], "4");
    assert_eq!(daemon.task(&running)["state"], "cancelled");
}

fn a_task_that_backs_off_takes_a_newer_payload(backend: Backend) {
    let daemon = backend
        .start(&pool("workers = 1\nretries = 1\nbackoff = { min = '1h', max = '1h' }", BROKEN));
    let id = daemon.submit_with("p", "unique=a", "old");
    daemon.wait_state(&id, "scheduled");
    assert_eq!(daemon.submit_with("p", "unique=a", "new"), id);
    let task = daemon.task(&id);
    assert_eq!([&task["state"], &task["input"]], ["scheduled", "new"]);
}

fn a_submit_that_is_sent_again_does_not_bring_back_its_payload(backend: Backend) {
    let daemon = backend.start(&gated("workers = 0"));
    let submit = |key: &str| {
        let line = json!({ "payload": key, "unique": "a", "idempotency_key": key });
        daemon.submit_all([line]).remove(0)
    };
    let ids = ["1", "2", "3", "2", "1"].map(submit);
    assert!(ids.iter().all(|id| *id == ids[0]));
    assert_eq!(daemon.task(&ids[0])["input"], "3");
}

fn a_retry_never_runs_an_older_payload_after_a_newer_one(backend: Backend) {
    let daemon = backend.start(&pool("workers = 2", BROKEN));
    let fail = |name: &str, payload: &str| {
        let id = daemon.submit_with("p", &format!("unique={name}"), payload);
        assert_eq!(daemon.wait(&id)["state"], "failed");
        id
    };
    let ids = [fail("a", "1"), fail("a", "2"), fail("b", "1"), fail("c", "1")];
    daemon.write("fixed", "");
    daemon.wait(&daemon.submit_with("p", "unique=b", "2"));
    daemon.submit_with("p", "unique=c&delay=1h", "2");
    daemon.reconfigure(&pool("workers = 0", BROKEN));
    let done = daemon.post("/v1/pools/p/retry", "").expect(200).json();
    assert_eq!(done, json!({ "retried": 1, "remaining": 0, "skipped": 3 }));
    assert_eq!(daemon.list("state=queued"), [&*ids[1]]);
    assert_eq!(daemon.submit_with("p", "unique=a", "3"), ids[1]);
}

fn submits_that_wait_for_room_merge_in_order_of_arrival(backend: Backend) {
    let daemon = &backend.start(&gated(ONE_PLACE));
    let other = daemon.submit("p", "");
    let ids = std::thread::scope(|scope| {
        let submits = [0, 1, 2, 3, 4, 5, 6, 7].map(|n| {
            let query = format!("unique=a&label={n}");
            let submit = scope.spawn(move || daemon.submit_with("p", &query, n.to_string()));
            daemon.wait_pool("p", |pool| pool["blocked"] == n + 1);
            submit
        });
        daemon.cancel(&other).expect(200);
        submits.map(|submit| submit.join().unwrap())
    });
    let task = daemon.task(&ids[0]);
    assert_eq!(BTreeSet::from(ids).len(), 1);
    assert_eq!(task["input"], "7");
    assert_eq!(task["labels"].as_array().unwrap().len(), 8);
}

fn a_merge_that_would_lose_a_key_or_a_callback_is_refused(backend: Backend) {
    // No task ends, so neither is ever called.
    let receiver = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/", receiver.local_addr().unwrap());
    let callback =
        |name| format!("[pools.p.callbacks.{name}]\nurl = '{url}'\nsecret.file = 'secret'\n");
    let daemon = backend.start(&(gated("workers = 0") + &callback("x") + &callback("y")));
    let id = daemon.submit_with("p", "unique=a&key=alice&callback=x", "first");
    for (query, cause) in [("key=bob", "key"), ("", "key"), ("key=alice&callback=y", "callback")] {
        let refusal = daemon.post(&format!("{TASKS}?unique=a&{query}"), "lost").expect(409).text();
        assert!(refusal.contains(&format!("another {cause}")), "{refusal}");
    }
    assert_eq!(daemon.task(&id)["input"], "first");
    assert_eq!(daemon.submit_with("p", "unique=a&key=alice", "second"), id);
}

fn the_newest_labels_find_a_merged_task(backend: Backend) {
    let daemon = backend.start(&gated("workers = 0"));
    let ids = Vec::from_iter(
        (0..10).map(|n| daemon.submit_with("p", &format!("unique=a&label={n}"), "")),
    );
    assert_eq!(daemon.list("label=9"), [&*ids[0]]);
    assert_eq!(daemon.post("/v1/pools/p/cancel?label=0", "").expect(200).json()["cancelled"], 0);
}

/// Twenty senders each send fifty payloads to each of ten names, or four on NATS.
fn many_submits_and_a_kill_lose_no_last_payload_and_run_no_name_twice_at_once(backend: Backend) {
    const NAMES: usize = 10;
    let rounds = if backend == Backend::Nats { 4 } else { 50 };
    // The kernel holds the lock for as long as the task's processes live, through a kill too.
    let script = r#"read name n; exec 9>> "lock.$name"; flock -n 9 || echo "$name" >> overlaps; echo "$n" >> "ran.$name"; sleep 0.005"#;
    let mut daemon =
        backend.start(&pool("workers = 16", &format!("command = ['sh', '-c', '{script}']")));
    let (client, acknowledged) = (Client::clone(&daemon), AtomicUsize::new(0));
    let send = |lines: Vec<(usize, String)>| {
        let line = |(name, n): &(usize, String)| {
            let payload = format!("{name} {n}\n");
            json!({ "payload": payload, "unique": name.to_string(), "idempotency_key": payload })
                .to_string()
                + "\n"
        };
        let body = String::from_iter(lines.iter().map(line));
        wait_for("a batch to be taken", || {
            let answers = client.try_request("POST", "/v1/pools/p/batch", &[], &body).ok()?.lines();
            (answers.iter().filter(|answer| answer["id"].is_string()).count() == lines.len())
                .then_some(())
        });
        acknowledged.fetch_add(lines.len(), Relaxed);
    };
    std::thread::scope(|scope| {
        for sender in 0..20 {
            let send = &send;
            scope.spawn(move || {
                for round in 0..rounds {
                    send(Vec::from_iter(
                        (0..NAMES).map(|name| (name, format!("{sender}.{round}"))),
                    ));
                }
            });
        }
        wait_until("half to be acknowledged", || acknowledged.load(Relaxed) >= 100 * rounds);
        daemon.kill();
        daemon.serve();
    });
    daemon.cli(&["wait", "--pool", "p"]).ok();
    assert_eq!(daemon.read("overlaps"), "");
    for name in 0..NAMES {
        // Each sender's payloads were in order, so none may run after a later one of its own, and
        // the last to run must be some sender's last.
        let (ran, mut latest) = (daemon.read(&format!("ran.{name}")), BTreeMap::new());
        for (sender, round) in ran.lines().map(|line| line.split_once('.').unwrap()) {
            let round: u32 = round.parse().unwrap();
            assert!(latest.insert(sender, round).is_none_or(|before| before <= round), "{ran}");
        }
        assert!(ran.ends_with(&format!(".{}\n", rounds - 1)), "{ran}");
        // On NATS a task can be quicker than a submit, which leaves nothing to merge.
        assert!(backend == Backend::Nats || ran.lines().count() < 20 * rounds, "{ran}");
    }
}
