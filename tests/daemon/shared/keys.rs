//! The limits on keys, and `unique` names, across daemons.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use axum::response::IntoResponse;
use hyper::StatusCode;
use parking_lot::Mutex;
use serde_json::json;

use super::{Nats, QUICK, TASKS, batch, drain, file, join, wait_connected};
use crate::behaviour::keys::{keyed, retry_after};
use crate::harness::{Daemon, GATED, Mock, wait_until};

/// What a downstream has seen of each first word of a payload.
#[derive(Default)]
struct Seen {
    running: usize,
    peak: usize,
    calls: Vec<(String, Instant)>,
}

type Ledger = Arc<Mutex<HashMap<String, Seen>>>;

/// A downstream whose calls take 10 ms, and the line that makes it a pool's handler.
fn downstream() -> (Mock, Ledger, String) {
    let ledger = Ledger::default();
    let shared = ledger.clone();
    let mock = Mock::start(move |_, body| {
        let (word, rest) = str::from_utf8(&body).unwrap().split_once(' ').unwrap();
        let mut all = shared.lock();
        let seen = all.entry(word.into()).or_default();
        (seen.running, seen.peak) = (seen.running + 1, seen.peak.max(seen.running + 1));
        seen.calls.push((rest.into(), Instant::now()));
        drop(all);
        std::thread::sleep(Duration::from_millis(10));
        shared.lock().get_mut(word).unwrap().running -= 1;
    });
    let handler = format!("url = '{}'", mock.url);
    (mock, ledger, handler)
}

#[test]
#[ignore = "needs nats-server 2.10 or later"]
fn clustered_three_daemons_keep_each_key_to_its_cap_its_order_and_its_rate() {
    let (nats, (_mock, ledger, handler)) = (Nats::cluster(), downstream());
    let limits =
        "per_key = 1\nkeys.wide.per_key = 3\nkeys.slow = { per_key = 9, rate_per_key = '20/s' }";
    let daemons = [(); 3].map(|()| join(&nats, &format!("workers = 8\n{limits}\n{handler}")));
    let (keys, began) = (["a", "b", "wide", "slow"], Instant::now());
    for round in 0..3 {
        let line = |n, key| json!({ "payload": format!("{key} {}", 10 * round + n), "key": key });
        batch(&daemons[round % 3], (0..10).flat_map(|n| keys.map(|key| line(n, key))));
    }
    drain(&daemons[0]);
    let ledger = ledger.lock();
    for key in ["a", "b"] {
        let order = ledger[key].calls.iter().map(|(n, _)| n.parse::<usize>().unwrap());
        assert_eq!((ledger[key].peak, Vec::from_iter(order)), (1, Vec::from_iter(0..30)));
    }
    assert!(ledger["wide"].peak <= 3 && ledger.values().all(|seen| seen.calls.len() == 30));
    for (n, (_, at)) in ledger["slow"].calls.iter().enumerate() {
        assert!(*at - began >= Duration::from_millis(50) * n as u32, "start {n} came early");
    }
    assert!(daemons.iter().all(|daemon| daemon.pool("p")["totals"]["succeeded"] != 0));
    wait_until("the keys to be forgotten", || {
        nats.stream("hotpool~p~lines")["state"]["messages"].as_u64().is_some_and(|left| left <= 1)
    });
}

#[test]
#[ignore = "needs nats-server 2.10 or later"]
fn clustered_daemons_that_race_for_a_keys_room_fill_it_exactly() {
    let nats = Nats::cluster();
    let pool = format!("workers = 0\nqueue_per_key = 25\nwhen_full = 'reject'\n{GATED}");
    let (daemons, accepted) = ([(); 3].map(|()| join(&nats, &pool)), AtomicUsize::new(0));
    let flood = |daemon: &Daemon| {
        let answers = (0..20).map(|_| daemon.post(&format!("{TASKS}?key=a"), "").status);
        let stored = answers.inspect(|status| assert!([202, 429].contains(status)));
        accepted.fetch_add(stored.filter(|status| *status == 202).count(), SeqCst);
    };
    std::thread::scope(|scope| {
        daemons.iter().chain(&daemons).for_each(|daemon| _ = scope.spawn(|| flood(daemon)));
    });
    assert_eq!(accepted.into_inner(), 25);
}

#[test]
#[ignore = "needs nats-server"]
fn a_refusal_on_one_machine_holds_the_key_on_another() {
    let calls = Arc::new(AtomicUsize::new(0));
    let counted = calls.clone();
    let mock = Mock::start(move |_, body| match body.starts_with(b"a") {
        true if counted.fetch_add(1, SeqCst) == 0 => retry_after("3600"),
        _ => StatusCode::OK.into_response(),
    });
    let pool = |workers, by| format!("workers = {workers}\nhold_by = '{by}'\nurl = '{}'", mock.url);
    let nats = Nats::start(1);
    let first = join(&nats, &pool(1, "key"));
    batch(&first, keyed("a", 1));
    first.wait_pool("p", |pool| pool["keys"][0]["hold"].is_object());
    first.reconfigure(&file(&nats, &pool(0, "key"))).expect(200);
    let second = join(&nats, &pool(1, "key"));
    let ids = batch(&second, keyed("a", 2).chain(keyed("b", 5)));
    second.wait(&ids[6]);
    assert_eq!(calls.load(SeqCst), 1);
    second.reconfigure(&file(&nats, &pool(1, "pool"))).expect(200);
    drain(&second);
}

#[test]
#[ignore = "needs nats-server"]
fn a_key_goes_on_in_order_after_the_machine_that_held_its_place_dies() {
    let (nats, pool) = (Nats::start(1), format!("workers = 4\nper_key = 1\n{GATED}"));
    let mut first = join(&nats, &pool);
    batch(&first, keyed("a", 3));
    first.wait_started(1);
    let second = join(&nats, &pool);
    second.write("gate", "");
    first.kill();
    assert_eq!(second.wait_started(3), ["a0", "a1", "a2"]);
}

#[test]
#[ignore = "needs nats-server"]
fn a_line_is_mended_whose_task_was_chosen_and_never_passed_on() {
    let nats = Nats::start(1);
    let daemon = join(&nats, &format!("workers = 1\nper_key = 1\n{GATED}"));
    let ids = batch(&daemon, keyed("a", 3));
    daemon.wait_started(1);
    nats.connect(async |client| {
        let context = async_nats::jetstream::new(client);
        let (lines, tasks) = ("hotpool~p~lines", "hotpool~p~tasks");
        let lines = context.get_stream(lines).await.unwrap();
        let record = lines.get_last_raw_message_by_subject("hotpool.p.lines.>").await.unwrap();
        let tasks = context.get_stream(tasks).await.unwrap();
        let subject = record.subject.replace(".lines.", ".tasks.");
        let last = tasks.get_last_raw_message_by_subject(&subject).await.unwrap().sequence;
        let mut line: serde_json::Value = serde_json::from_slice(&record.payload).unwrap();
        // The record says that the last task has left the line, which skips the one before it too.
        (line["passed"], line["next"]) = (json!(last), json!({ "id": ids[2], "message": last }));
        context.publish(record.subject, line.to_string().into()).await.unwrap().await.unwrap();
    });
    daemon.write("gate", "");
    assert!(ids.iter().all(|id| daemon.wait(id)["state"] == "succeeded"));
    assert_eq!(daemon.wait_started(3).len(), 3);
}

#[test]
#[ignore = "needs nats-server"]
fn a_flood_of_one_key_takes_one_place_ahead_of_a_quiet_key() {
    let (nats, pool) = (Nats::start(1), |workers| {
        format!("workers = {workers}\nqueue = 5000\nfair_keys = true\n{QUICK}")
    });
    let daemon = join(&nats, &pool(0));
    batch(&daemon, keyed("flood", 3000));
    let quiet = daemon.submit_with("p", "key=quiet", "");
    daemon.wait_pool("p", |pool| pool["keys"][1]["queued"] == 1);
    let consumer = nats.call("CONSUMER.INFO.hotpool~p~tasks.default", &json!({}));
    assert_eq!(consumer["num_pending"], 2);
    daemon.reconfigure(&file(&nats, &pool(1))).expect(200);
    assert_eq!(daemon.wait(&quiet)["state"], "succeeded");
}

#[test]
#[ignore = "needs nats-server 2.10 or later"]
fn clustered_submits_to_three_daemons_run_no_name_twice_at_once_and_its_last_payload_last() {
    let (nats, (_mock, ledger, handler)) = (Nats::cluster(), downstream());
    let daemons = [(); 3].map(|()| join(&nats, &format!("workers = 8\nper_key = 2\n{handler}")));
    let names = ["a", "b", "keyed"];
    let send = |sender: usize, name: &str| {
        let query = format!("unique={name}{}", if name == "keyed" { "&key=k" } else { "" });
        for n in 0..20 {
            daemons[(sender + n) % 3].submit_with("p", &query, format!("{name} {sender} {n}"));
        }
    };
    std::thread::scope(|scope| {
        for (sender, name) in (0..3).flat_map(|sender| names.map(|name| (sender, name))) {
            scope.spawn(move || send(sender, name));
        }
    });
    drain(&daemons[0]);
    for name in names {
        let (seen, mut latest) = (&ledger.lock()[name], HashMap::new());
        for (sender, n) in seen.calls.iter().map(|(call, _)| call.split_once(' ').unwrap()) {
            let n: usize = n.parse().unwrap();
            assert!(latest.insert(sender, n).is_none_or(|before| before < n), "{:?}", seen.calls);
        }
        assert!(
            seen.peak == 1 && seen.calls.last().unwrap().0.ends_with(" 19"),
            "{:?}",
            seen.calls
        );
    }
}

#[test]
#[ignore = "needs nats-server and libfaketime"]
fn the_records_of_names_and_keys_go_once_nothing_needs_them() {
    let nats = Nats::start(1);
    let pool = "workers = 2\nrate_per_key = '5/s'\ncommand = ['grep', '-v', 'fail']";
    let mut daemon = Daemon::new(&file(&nats, pool));
    // To a clock that is ahead of NATS's, every record is old enough to go.
    let mut command = daemon.command(&["serve"]);
    command.env("LD_PRELOAD", "/usr/$LIB/faketime/libfaketimeMT.so.1");
    command.env("FAKETIME_DONT_FAKE_MONOTONIC", "1").env("FAKETIME", "+600");
    daemon.spawn(command);
    daemon.wait_ready();
    wait_connected(&daemon);
    let twice = |query| ["old", "new"].map(|payload| daemon.submit_with("p", query, payload));
    let ([waiting, _], [cancelled, _]) = (twice("unique=a&delay=1h"), twice("unique=b&delay=1h"));
    daemon.cancel(&cancelled).expect(200);
    daemon.wait(&daemon.submit_with("p", "unique=c&key=k", "done"));
    // The names `a` and `b` stay, and the draft of `a`.
    wait_until("the others to go", || nats.stream("hotpool~p~lines")["state"]["messages"] == 3);
    assert_eq!(daemon.task(&waiting)["input"], "new");
    daemon.retry(&cancelled).expect(202);
    daemon.wait(&cancelled);
    assert_eq!(daemon.output(&cancelled), "new\n");
}

#[test]
#[ignore = "needs nats-server"]
fn a_lower_per_key_binds_the_tasks_that_back_off_on_every_machine() {
    // Each first attempt fails at the gate, and each second one prints any overlap.
    let script = r#"p=$(cat); if mkdir "$0/$p"; then echo $p >> started
        until [ -e gate ] || [ ! -e started ]; do sleep 0.02; done; exit 1; fi
        mkdir "$0/lock" || echo overlap; sleep 0.5; rmdir "$0/lock"; true"#;
    let (nats, common) = (Nats::start(1), tempfile::tempdir().unwrap());
    let handler = format!("command = ['sh', '-c', {script:?}, {:?}]", common.path());
    let retries = "retries = 5\nbackoff.max = '100ms'";
    let pool = |per_key| format!("workers = 1\nper_key = {per_key}\n{retries}\n{handler}");
    let daemons = [(); 3].map(|()| join(&nats, &pool(3)));
    let ids = batch(&daemons[0], keyed("a", 3));
    for daemon in &daemons {
        daemon.wait_started(1);
        daemon.reconfigure(&file(&nats, &pool(1))).expect(200);
    }
    daemons.iter().for_each(|daemon| daemon.write("gate", ""));
    for id in &ids {
        assert_eq!(daemons[0].wait(id)["state"], "succeeded");
        assert_eq!(daemons[0].output(id), "");
    }
}

#[test]
#[ignore = "needs nats-server"]
fn submits_that_merge_are_not_refused_for_max_waiters() {
    let nats = Nats::start(1);
    let daemon = join(&nats, &format!("workers = 0\nqueue = 1\nmax_waiters = 0\n{GATED}"));
    let submit = || daemon.submit_with("p", "unique=n", "x");
    let id = submit();
    std::thread::scope(|scope| {
        (0..8).for_each(|_| _ = scope.spawn(|| (0..5).for_each(|_| assert_eq!(submit(), id))));
    });
}
