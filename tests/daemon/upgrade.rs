//! What version 0.1.0 stored opens whole. tests/fixtures/README.md describes the fixtures.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Stdio;
use std::sync::Arc;

use async_nats::jetstream::{self, AckKind, consumer};
use base64::prelude::{BASE64_STANDARD, Engine as _};
use futures_util::TryStreamExt;
use hyper::HeaderMap;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::behaviour::backend::{Backend, Fixture};
use crate::harness::{HOTPOOL, Mock, wait_for, wait_until};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/0.1.0");

/// What 0.1.0 itself made of a fixture when it opened it again.
#[derive(Deserialize)]
struct Shown {
    tasks: Vec<Task>,
    /// Bodies, with their `webhook-id`.
    deliveries: Vec<(String, Value)>,
    listed: Vec<String>,
}

/// A task as it was submitted and shown. Bytes are in base64.
#[derive(Deserialize)]
struct Task {
    what: String,
    id: String,
    pool: String,
    payload: String,
    idempotency_key: Option<String>,
    content_type: Option<String>,
    traceparent: Option<String>,
    /// Null if it is no longer kept.
    shown: Value,
    output: Option<String>,
    /// The attempt that it makes once its pool has a worker.
    next_attempt: Option<u32>,
}

impl Task {
    /// What its handler is sent for an attempt, in the form of [`call`].
    fn call(&self, attempt: u32) -> Value {
        let content_type = self.content_type.as_deref().unwrap_or("application/octet-stream");
        json!([self.id, attempt.to_string(), content_type, self.traceparent, self.payload])
    }
}

fn call(headers: &HeaderMap, body: &[u8]) -> Value {
    let [id, attempt, content_type, traceparent] =
        ["hotpool-task-id", "hotpool-attempt", "content-type", "traceparent"]
            .map(|name| headers.get(name).map(|value| value.to_str().unwrap()));
    json!([id, attempt, content_type, traceparent, BASE64_STANDARD.encode(body)])
}

/// A task's JSON without the fields that later versions have added.
fn released_fields(task: &Value) -> BTreeMap<&'static str, Option<Value>> {
    let names = "id pool state attempts error accepted_at due_at started_at ended_at class key \
                 callback stderr output_cut";
    names.split(' ').map(|name| (name, task.get(name).cloned())).collect()
}

fn fixture(name: &str) -> String {
    std::fs::read_to_string(Path::new(FIXTURES).join(name)).unwrap()
}

/// A file with the fixtures' pools. Under no workers it lacks `parked`, as if that had left it.
fn file(workers: usize, handler: &str, callback: &str) -> String {
    let pools = ["p", "late", "web", "tight", "parked"];
    let pool = |name: &&str| {
        let classes = "schedule = 'priority'\nclasses = { urgent = 2 }";
        format!("[pools.{name}]\nworkers = {workers}\n{classes}\n{handler}\n")
    };
    let pools: String = pools[..if workers == 0 { 4 } else { 5 }].iter().map(pool).collect();
    format!("[service]\nretain_size = '32MiB'\n{pools}{callback}")
}

/// Starts the daemon on stored state, and checks all of that state against what 0.1.0 showed.
fn opens_whole(mut daemon: Fixture, shown: &str) {
    let Shown { tasks, deliveries, listed } = serde_json::from_str(&fixture(shown)).unwrap();
    let (calls, delivered) = <(Arc<Mutex<Vec<_>>>, Arc<Mutex<BTreeMap<_, Value>>>)>::default();
    let (called, received) = (calls.clone(), delivered.clone());
    let handler = Mock::start(move |headers, body| called.lock().push(call(&headers, &body)));
    let hook = Mock::start(move |headers, body| {
        let id = headers["webhook-id"].to_str().unwrap().to_owned();
        received.lock().insert(id, serde_json::from_slice(&body).unwrap());
    });
    let handler = format!("url = '{}'", handler.url);
    let hook = format!("[pools.p.callbacks.hook]\nurl = '{}'\nsecret.file = 'secret'", hook.url);
    daemon.save(&file(0, &handler, &hook));
    daemon.serve();

    for Task { what, id, shown, output, .. } in &tasks {
        if shown.is_null() {
            assert!(!daemon.is_kept(id), "{what}");
            continue;
        }
        let mut task = daemon.wait_state(id, shown["state"].as_str().unwrap());
        if what == "being cancelled at the kill" && task["ended_at"].is_string() {
            // This one ends as the state is opened.
            task["ended_at"] = shown["ended_at"].clone();
        }
        assert_eq!(released_fields(&task), released_fields(shown), "{what}");
        let reply = daemon.get(&format!("/v1/tasks/{id}/output"));
        let found = (reply.status == 200).then(|| BASE64_STANDARD.encode(reply.body));
        assert_eq!(&found, output, "{what}");
    }
    assert_eq!(daemon.list(""), listed);
    for (id, body) in &deliveries {
        let found = wait_for("a delivery", || delivered.lock().remove(id));
        assert_eq!(released_fields(&found["task"]), released_fields(&body["task"]));
        for name in ["id", "output", "output_base64"] {
            assert_eq!(found.get(name), body.get(name), "{id}");
        }
    }
    assert_eq!(*delivered.lock(), BTreeMap::new());

    // Each task that is due runs once. So does each other that can, when it is retried by hand.
    daemon.reconfigure(&file(1, &handler, &hook));
    let (mut expected, mut failed) = (Vec::new(), Vec::new());
    for task in tasks.iter().filter(|task| !task.shown.is_null()) {
        if task.shown["state"] == "scheduled" {
            daemon.cancel(&task.id).expect(200);
        }
        expected.extend(task.next_attempt.map(|attempt| task.call(attempt)));
        if daemon.wait(&task.id)["state"] != "succeeded" {
            failed.push(task);
        }
    }
    let check_calls = |mut expected: Vec<Value>| {
        let mut made = std::mem::take(&mut *calls.lock());
        [&mut made, &mut expected].into_iter().for_each(|all| all.sort_by_key(Value::to_string));
        assert_eq!(made, expected);
    };
    check_calls(expected);
    for Task { id, what, .. } in &failed {
        daemon.retry(id).expect(202);
        assert_eq!(daemon.wait(id)["state"], "succeeded", "{what}");
    }
    for Task { id, pool, payload, idempotency_key, shown, .. } in &tasks {
        let Some(key) = idempotency_key else { continue };
        let path = format!("/v1/pools/{pool}/tasks");
        let repeat = |payload| daemon.request("POST", &path, &[("idempotency-key", key)], payload);
        let same = repeat(BASE64_STANDARD.decode(payload).unwrap());
        assert!(same.expect(if shown.is_null() { 409 } else { 200 }).text().contains(id));
        repeat("another payload".into()).expect(422);
    }
    check_calls(failed.iter().map(|task| task.call(1)).collect());
    let new = daemon.submit("p", "");
    assert!(tasks.iter().all(|task| task.id != new));
}

/// A folder with the journal that 0.1.0 left when it was killed, its last commits still in the log.
fn old_journal() -> Fixture {
    let daemon = Backend::Journal.prepare(&file(0, "command = ['cat']", ""));
    let mut unpack = daemon.program("tar");
    unpack.arg("--no-same-owner").arg("-xzf").arg(Path::new(FIXTURES).join("journal.tar.gz"));
    assert!(unpack.status().unwrap().success());
    daemon
}

#[test]
fn a_journal_of_format_1_opens_whole() {
    opens_whole(old_journal(), "journal-shown.json");
}

/// Starts on the old journal with `fault` injected into the first of some system calls, then into
/// a later one, and so on until the upgrade is over before it. Each time the journal must open whole.
fn survives(calls: &str, fault: &str, step: usize, after_fault: impl Fn(&Fixture) + Sync) {
    let upgrade_fails_at = |number: usize| {
        let daemon = old_journal();
        let inject = format!("inject={calls}:{fault}:when={number}+");
        let mut command = daemon.program("strace");
        // With -D the daemon is the child of the test, and strace ends when it does.
        command.args(["-D", "-f", "-o", "trace", "-e", &format!("trace={calls}"), "-e", &inject]);
        command.args([HOTPOOL, "serve"]).stdout(Stdio::null());
        command.stderr(std::fs::File::create(daemon.path("daemon.log")).unwrap());
        let mut child = command.spawn().expect("strace is installed");
        let mut failed = false;
        wait_until("the daemon to answer or end", || {
            failed = child.try_wait().unwrap().is_some();
            failed || daemon.try_request("GET", "/healthz", &[], "").is_ok()
        });
        child.kill().unwrap();
        child.wait().unwrap();
        if failed {
            assert!(daemon.log().contains("upgrading the journal"), "{}", daemon.log());
            after_fault(&daemon);
        }
        opens_whole(daemon, "journal-shown.json");
        failed
    };
    let faults = (1..).step_by(step).take_while(|number| upgrade_fails_at(*number)).count();
    assert!(faults > 0, "the upgrade made no call of {calls}");
}

#[test]
#[ignore = "needs strace"]
fn a_kill_at_any_point_of_the_upgrade_loses_nothing() {
    let step = crate::ledger::size("HOTPOOL_UPGRADE_STEP", 7) as usize;
    let all = [("pwrite64", step), ("fsync", 1), ("/^unlink", 1), ("/^rename", 1)];
    std::thread::scope(|scope| {
        for (calls, step) in all {
            scope.spawn(move || survives(calls, "signal=KILL", step, |_| {}));
        }
    });
}

#[test]
#[ignore = "needs strace"]
fn a_disk_that_fills_during_the_upgrade_loses_nothing() {
    let step = crate::ledger::size("HOTPOOL_UPGRADE_STEP", 11) as usize;
    survives("pwrite64", "error=ENOSPC", step, |daemon| {
        assert!(daemon.log().contains("disk is full"), "{}", daemon.log());
        assert!(!daemon.path(".hotpool/journal.new").exists());
    });
}

/// A stream as JetStream described it.
#[derive(Deserialize)]
struct Stream {
    config: Value,
    /// A subject and a body in base64 for each number, unless that message is gone.
    messages: Vec<Option<(String, String)>>,
    consumers: Vec<Consumer>,
}

#[derive(Deserialize)]
struct Consumer {
    config: consumer::pull::Config,
    /// How many of its messages it had handed out.
    taken: usize,
}

/// Makes the stream again, with its messages under their old numbers.
async fn replay(context: &jetstream::Context, old: Stream) -> Result<(), async_nats::Error> {
    let name = old.config["name"].as_str().unwrap();
    let _: Value = context.request(format!("STREAM.CREATE.{name}"), &old.config).await?;
    let stream = context.get_stream(name).await?;
    for message in old.messages {
        let gap = old.config["subjects"][0].as_str().unwrap().replace('>', "gap");
        let (subject, body) = message.clone().unwrap_or((gap, String::new()));
        let stored = context.publish(subject, BASE64_STANDARD.decode(body)?.into()).await?.await?;
        if message.is_none() {
            stream.delete_message(stored.sequence).await?;
        }
    }
    for Consumer { config, taken } in old.consumers {
        let consumer = stream.create_consumer(config).await?;
        if taken > 0 {
            let messages = consumer.fetch().max_messages(taken).messages().await?;
            let messages: Vec<_> = messages.try_collect().await?;
            assert_eq!(messages.len(), taken);
            for message in messages {
                message.double_ack_with(AckKind::Nak(None)).await?;
            }
        }
    }
    Ok(())
}

#[test]
#[ignore = "needs nats-server"]
fn streams_of_format_1_open_whole() {
    let daemon = Backend::Nats.prepare("");
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let client = async_nats::connect(daemon.nats.as_ref().unwrap().urls()).await.unwrap();
        let context = jetstream::new(client);
        for line in fixture("streams.jsonl").lines() {
            replay(&context, serde_json::from_str(line).unwrap()).await.unwrap();
        }
    });
    opens_whole(daemon, "nats-shown.json");
}
