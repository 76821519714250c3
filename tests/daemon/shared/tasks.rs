//! The API, on a daemon other than the one that runs the task.

use std::collections::HashSet;
use std::sync::Mutex;
use std::sync::mpsc::channel;

use hyper::StatusCode;
use serde_json::{Value, json};

use super::{Nats, TASKS, batch, drain, file, join};
use crate::harness::{Daemon, GATED, Mock, PATIENCE, wait_until};

const IDLE: &str = "workers = 0\ncommand = ['cat']\n";

#[test]
#[ignore = "needs nats-server"]
fn any_daemon_shows_waits_for_cancels_and_retries_a_task() {
    let nats = Nats::start(1);
    let (front, back) = (join(&nats, IDLE), join(&nats, &format!("workers = 1\n{GATED}")));
    let [a, b, c] = ["a", "b", "c"].map(|payload| front.submit("p", payload));
    back.wait_started(1);
    assert_eq!([&front.task(&a)["state"], &front.task(&b)["state"]], ["running", "queued"]);
    front.get(&format!("/v1/tasks/{a}/output")).expect(409);
    front.wait_pool("p", |pool| pool["shared"]["backlog"] == 3 && pool["queued"] == 2);
    assert!(
        front
            .cli(&["status"])
            .ok()
            .contains("shared backlog of 3 tasks; workers and rate are per machine")
    );

    assert_eq!(front.delete(&format!("/v1/tasks/{b}")).expect(200).json()["state"], "cancelled");
    let stopped = front.delete(&format!("/v1/tasks/{a}?wait=60s")).expect(200).json();
    assert_eq!((&stopped["state"], &stopped["attempts"]), (&json!("cancelled"), &json!(1)));
    back.write("gate", "");
    assert_eq!(front.wait(&c)["state"], "succeeded");
    assert_eq!(back.wait_started(2), ["a", "c"]);

    front.post(&format!("/v1/tasks/{c}/retry"), "").expect(409);
    for (id, payload) in [(&a, "a"), (&b, "b")] {
        front.post(&format!("/v1/tasks/{id}/retry"), "").expect(202);
        assert_eq!(front.wait(id)["state"], "succeeded");
        assert_eq!(front.output(id), payload);
    }
    assert_eq!(front.cli_with(&["submit", "p", "--lines", "--wait"], "x\ny\n").code, Some(0));
    for unknown in ["p.0.1", "p.*.1", "other.0.1"] {
        front.get(&format!("/v1/tasks/{unknown}")).expect(404);
    }
    let (front, back) = (drain(&front)["totals"].take(), drain(&back)["totals"].take());
    assert_eq!([&front["accepted"], &front["cancelled"], &front["succeeded"]], [7, 1, 0]);
    assert_eq!([&back["accepted"], &back["cancelled"], &back["succeeded"]], [0, 1, 5]);
}

#[test]
#[ignore = "needs nats-server"]
fn queue_bounds_the_backlog_exactly_and_a_smaller_one_discards_nothing() {
    let nats = Nats::start(1);
    let pool = |queue, more| format!("queue = {queue}\ncommand = ['cat']\n{more}");
    let daemons = [(); 3].map(|()| join(&nats, &pool(40, "workers = 0\nwhen_full = 'reject'")));
    let ids = Mutex::new(Vec::new());
    let fill = |daemon: &Daemon| loop {
        let reply = daemon.post(TASKS, "x");
        if reply.status == 429 {
            return;
        }
        ids.lock().unwrap().push(reply.expect(202).json()["id"].as_str().unwrap().to_owned());
    };
    std::thread::scope(|scope| {
        daemons.iter().cycle().take(12).for_each(|daemon| _ = scope.spawn(|| fill(daemon)))
    });
    let [first, ..] = &daemons;
    fill(first);
    assert_eq!(ids.lock().unwrap().len(), 40);

    first.reconfigure(&file(&nats, &pool(2, "workers = 0\nsubmit_timeout = '100ms'"))).expect(200);
    first.post(TASKS, "x").expect(429);
    first.reconfigure(&file(&nats, &pool(2, "workers = 0\nsubmit_timeout = '60s'"))).expect(200);
    std::thread::scope(|scope| {
        scope.spawn(|| batch(first, (0..20).map(|_| json!({ "payload": "x" }))));
        first.wait_pool("p", |pool| pool["blocked"] == 1);
        first
            .reconfigure(&file(&nats, &pool(2, "workers = 2\nsubmit_timeout = '60s'")))
            .expect(200);
    });
    ids.lock().unwrap().iter().for_each(|id| assert_eq!(first.wait(id)["state"], "succeeded"));
    assert_eq!(drain(first)["totals"]["succeeded"], 60);
}

#[test]
#[ignore = "needs nats-server"]
fn an_idempotency_key_makes_one_task_on_all_daemons() {
    let nats = Nats::start(1);
    let daemons = [(); 2].map(|()| join(&nats, &format!("workers = 4\n{GATED}")));
    daemons.iter().for_each(|daemon| daemon.write("gate", ""));
    let submit = |daemon: &Daemon, payload| {
        daemon.request("POST", &format!("{TASKS}?wait=60s"), &[("idempotency-key", "k")], payload)
    };
    let ids: HashSet<_> = std::thread::scope(|scope| {
        let all = daemons
            .iter()
            .cycle()
            .take(12)
            .map(|daemon| scope.spawn(|| submit(daemon, "x").expect(200)));
        Vec::from_iter(all)
            .into_iter()
            .map(|reply| reply.join().unwrap().json()["id"].to_string())
            .collect()
    });
    assert_eq!(ids.len(), 1);
    submit(&daemons[1], "y").expect(422);
    let lines = batch(
        &daemons[0],
        ["l", "k", "l"].iter().map(|key| json!({ "payload": "x", "idempotency_key": key })),
    );
    assert!(lines[0] == lines[2] && ids.contains(&format!("{:?}", lines[1])));
    drain(&daemons[0]);
    assert_eq!(daemons[0].read("started") + &daemons[1].read("started"), "x\nx\n");
}

#[test]
#[ignore = "needs nats-server"]
fn what_does_not_fit_in_a_nats_message_is_refused_or_cut() {
    let nats = Nats::start(1);
    let daemon = join(
        &nats,
        "workers = 1\ncommand = ['sh', '-c', 'cat - /dev/zero | head -c 1048576; test -e ok']",
    );
    let refusal = daemon.post(TASKS, vec![b'x'; 1 << 20]).expect(413).text();
    assert!(refusal.contains("NATS's max_payload leaves room for 1032192"), "{refusal}");
    let payload = "x".repeat(1_032_192);
    let id = daemon.submit("p", &payload);
    assert_eq!(daemon.wait(&id)["state"], "failed");
    daemon.write("ok", "");
    daemon.post(&format!("/v1/tasks/{id}/retry"), "").expect(202);
    assert_eq!(daemon.wait(&id)["output_cut"], true);
    assert!(daemon.output(&id).starts_with(&payload));
}

#[test]
#[ignore = "needs nats-server"]
fn an_outcome_reaches_its_callback_even_if_the_daemon_that_had_it_dies() {
    let nats = Nats::start(1);
    let ((deliver, deliveries), (answer, answers)) = (channel(), channel());
    let answers = Mutex::new(answers);
    let hook = Mock::start(move |headers, body| {
        let _ = deliver
            .send((headers["webhook-id"].clone(), serde_json::from_slice::<Value>(&body).unwrap()));
        StatusCode::from_u16(answers.lock().unwrap().recv().unwrap_or(500)).unwrap()
    });
    let start = || {
        let callback =
            format!("[pools.p.callbacks.hook]\nurl = '{}'\nsecret.file = 'secret'", hook.url);
        let mut daemon =
            Daemon::new(&file(&nats, &format!("workers = 1\ncommand = ['cat']\n{callback}")));
        daemon.write("secret", "a secret that is long enough to sign with");
        daemon.serve();
        daemon
    };
    let mut first = start();
    let id = first.submit_with("p", "callback=hook", "hello");
    let delivery = deliveries.recv_timeout(PATIENCE).unwrap();
    assert_eq!((&delivery.1["task"], &delivery.1["output"]), (&first.task(&id), &json!("hello")));
    first.kill();
    answer.send(500).unwrap();
    let _second = start();
    for status in [500, 200] {
        assert_eq!(deliveries.recv_timeout(PATIENCE).unwrap(), delivery);
        answer.send(status).unwrap();
    }
    wait_until("the delivery to be done", || {
        nats.stream("hotpool~p~callbacks")["state"]["messages"] == 0
    });
}

#[test]
#[ignore = "needs nats-server"]
fn turning_shared_on_and_off_strands_no_task() {
    let nats = Nats::start(1);
    let file = |shared, workers| {
        format!(
            "{}[pools.p]\nshared = {shared}\nworkers = {workers}\ncommand = ['cat']",
            nats.table()
        )
    };
    let mut daemon = Daemon::start(&file(false, 0));
    let mut ids = vec![daemon.submit("p", "0")];
    for (shared, payload) in [(true, "1"), (false, "2")] {
        daemon.reconfigure(&file(shared, 0)).expect(200);
        ids.push(daemon.submit("p", payload));
    }
    daemon.write("pool.toml", file(false, 1));
    daemon.restart();
    let outcomes =
        daemon.post("/v1/outcomes", json!({ "ids": ids, "output": true }).to_string()).lines();
    assert_eq!(Vec::from_iter(outcomes.iter().map(|outcome| &outcome["output"])), ["0", "1", "2"]);
    daemon.wait_pool("p", |pool| pool["shared"].is_null() && pool["totals"]["succeeded"] == 3);

    daemon.reconfigure(&file(true, 0)).expect(200);
    let id = daemon.submit("p", "3");
    daemon.reconfigure(&file(true, 0).replace("pools.p", "pools.other")).expect(200);
    wait_until("the backlog to be shown", || {
        daemon.status()["orphaned"] == json!([{ "pool": "p", "tasks": 1 }])
    });
    daemon.reconfigure(&file(true, 1)).expect(200);
    assert_eq!(daemon.wait(&id)["state"], "succeeded");
}

#[test]
#[ignore = "needs nats-server"]
fn retain_size_bounds_the_notes() {
    let nats = Nats::start(1);
    let daemon = join(&nats, IDLE);
    daemon.reconfigure(&format!("[service]\nretain_size = '32MiB'\n{}", file(&nats, IDLE)));
    wait_until("the limit", || nats.stream("hotpool~p~notes")["config"]["max_bytes"] == 32 << 20);
}
