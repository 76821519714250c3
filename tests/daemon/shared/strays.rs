//! Messages and outcomes that a crash, or a write that was cut short, leaves in between.

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::channel;

use async_nats::jetstream::consumer::{DeliverPolicy, pull};
use async_nats::jetstream::stream::Config;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use hyper::StatusCode;
use serde_json::{Value, json};

use super::{Nats, QUICK, TASKS, batch, drain, file, join, wait_connected};
use crate::harness::{Daemon, Mock, PATIENCE, wait_until};

#[test]
#[ignore = "needs nats-server"]
fn the_backlog_empties_after_its_lone_server_is_killed_under_load() {
    let mut nats = Nats::start(1);
    let daemon = join(&nats, &format!("workers = 8\nsubmit_timeout = '60s'\n{QUICK}"));
    // An unfinished task at the head makes NATS remember each later removal by itself.
    let delayed = daemon.submit_with("p", "delay=1h", "x");
    for _ in 0..2 {
        batch(&daemon, (0..1500).map(|_| json!({ "payload": "x" })));
        nats.kill(0);
        daemon.wait_pool("p", |pool| pool["shared"]["connected"] == false);
        nats.serve(0, &[]);
        wait_connected(&daemon);
    }
    daemon.wait_pool("p", |pool| pool["shared"]["backlog"] == 1 && pool["queued"] == 0);
    let awaited = || nats.call("CONSUMER.INFO.hotpool~p~tasks.default", &json!({}));
    wait_until("NATS to await only that task", || awaited()["num_ack_pending"] == 1);
    assert_eq!(daemon.task(&delayed)["state"], "scheduled");
    assert_eq!(daemon.wait(&daemon.submit("p", "x"))["state"], "succeeded");
}

#[test]
#[ignore = "needs nats-server"]
fn a_task_that_its_consumer_has_skipped_runs_all_the_same() {
    let nats = Nats::start(1);
    let pool = |workers| format!("workers = {workers}\ncommand = ['cat']");
    let mut daemon = join(&nats, &pool(0));
    let ids = batch(&daemon, (0..5).map(|n| json!({ "payload": n.to_string() })));
    assert!(daemon.stop().success());
    // Only a stream that is no work queue lets a consumer start past some of its messages.
    let mut stream = nats.stream("hotpool~p~tasks")["config"].take();
    let read = |seq| nats.call("STREAM.MSG.GET.hotpool~p~tasks", &json!({ "seq": seq }));
    let messages = Vec::from_iter((1..=5).map(read));
    nats.connect(async |client| {
        let context = async_nats::jetstream::new(client);
        context.delete_stream("hotpool~p~tasks").await.unwrap();
        stream["retention"] = "limits".into();
        let stream = context.create_stream(serde_json::from_value::<Config>(stream).unwrap());
        let stream = stream.await.unwrap();
        for message in &messages {
            let body = STANDARD.decode(message["message"]["data"].as_str().unwrap()).unwrap();
            context.publish("hotpool.p.tasks.default", body.into()).await.unwrap().await.unwrap();
        }
        let consumer = pull::Config {
            durable_name: Some("default".into()),
            filter_subject: "hotpool.p.tasks.default".into(),
            deliver_policy: DeliverPolicy::ByStartSequence { start_sequence: 4 },
            ..Default::default()
        };
        stream.create_consumer(consumer).await.unwrap();
    });
    daemon.write("pool.toml", file(&nats, &pool(1)));
    daemon.serve();
    for (number, id) in ids.iter().enumerate() {
        assert_eq!(daemon.wait(id)["state"], "succeeded");
        assert_eq!(daemon.output(id), number.to_string());
    }
    assert_eq!(drain(&daemon)["totals"]["succeeded"], 5);
}

#[test]
#[ignore = "needs nats-server"]
fn a_retry_does_not_lose_the_callback_of_a_cancel_that_was_cut_short() {
    let nats = Nats::start(1);
    let (deliver, deliveries) = channel();
    let hook = Mock::start(move |_, body| {
        let _ =
            deliver.send(serde_json::from_slice::<Value>(&body).unwrap()["task"]["state"].take());
        StatusCode::OK
    });
    let callback =
        format!("[pools.p.callbacks.hook]\nurl = '{}'\nsecret.file = 'secret'", hook.url);
    let mut daemon =
        Daemon::new(&file(&nats, &format!("workers = 0\ncommand = ['cat']\n{callback}")));
    daemon.write("secret", "a secret that is long enough to sign with");
    daemon.serve();
    let id = daemon.submit_with("p", "callback=hook", "x");
    // While the callbacks' stream takes nothing, a cancel stores the outcome and gets no further.
    nats.refusing("hotpool~p~callbacks", || _ = daemon.cancel(&id).expect(503));
    daemon.post(&format!("/v1/tasks/{id}/retry"), "").expect(202);
    assert_eq!(deliveries.recv_timeout(PATIENCE).unwrap(), "cancelled");
}

#[test]
#[ignore = "needs nats-server"]
fn a_short_task_that_ran_is_never_shown_as_cancelled_before_it_started() {
    let nats = Nats::start(1);
    let worker = r#"echo '{"ready":true}'; while read -r line; do echo "$line" >> ran; sleep 0.03; echo "$line" | sed 's/"payload"/"output"/; s/"attempt":[0-9]*,//'; done"#;
    let back = join(&nats, &format!("workers = 2\nprocess = ['sh', '-c', {worker:?}]"));
    let front = join(&nats, "workers = 0\ncommand = ['cat']");
    let done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        // A daemon starts tasks without a note only while others have just been short.
        scope.spawn(|| {
            for _ in (0..2000).take_while(|_| !done.load(SeqCst)) {
                front.post(&format!("{TASKS}?wait=60s"), "other");
            }
        });
        let mut ends = HashSet::new();
        for _ in 0..20 {
            let id = front.submit("p", "x");
            wait_until("it to run", || back.read("ran").contains(&format!("{id}\"")));
            let task = front.delete(&format!("/v1/tasks/{id}?wait=60s")).expect(200).json();
            ends.insert(task["attempts"].as_u64());
        }
        done.store(true, SeqCst);
        assert_eq!(ends, HashSet::from([Some(1)]));
    });
}

#[test]
#[ignore = "needs nats-server"]
fn the_repeat_of_a_merge_that_was_cut_short_brings_no_payload_back() {
    let (nats, pool) =
        (Nats::start(1), |workers| format!("workers = {workers}\ncommand = ['cat']"));
    let daemon = join(&nats, &pool(0));
    let submit = |name: &str| {
        daemon.request(
            "POST",
            &format!("{TASKS}?unique={name}"),
            &[("idempotency-key", name)],
            "cut",
        )
    };
    let [replaced, runs] = ["unique=a", "unique=b"].map(|it| daemon.submit_with("p", it, "first"));
    nats.refusing("hotpool~p~keys", || {
        for name in ["a", "b", "c"] {
            submit(name).expect(503);
        }
    });
    // The submit under `c` made a task of its own.
    for name in ["a", "c"] {
        let id = daemon.submit_with("p", &format!("unique={name}"), "newer");
        assert_eq!(submit(name).json()["id"], id);
        assert_eq!(daemon.task(&id)["input"], "newer");
    }
    daemon.reconfigure(&file(&nats, &pool(1))).expect(200);
    drain(&daemon);
    assert_eq!(submit("b").json()["id"], runs);
    assert_eq!([daemon.output(&replaced), daemon.output(&runs)], ["newer", "cut"]);
}
