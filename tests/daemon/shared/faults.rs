//! Daemons and servers that die, stall or stay away.

use std::collections::HashMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use futures_util::StreamExt;
use serde_json::json;

use super::{Nats, TASKS, drain, file, join, wait_connected};
use crate::harness::{Client, Daemon, GATED, PATIENCE, Signal, wait_for, wait_until};
use crate::ledger::{self, Ledger};

/// A refusal sent here ends the first task's lease, as an absence of NATS for `ack_wait` would.
const FIRST_LEASE: &str = "$JS.ACK.hotpool~p~tasks.default.1.1.1.0.0";

/// Takes the next task's message, as a daemon would.
async fn pull(client: &async_nats::Client) {
    let (next, inbox) = ("$JS.API.CONSUMER.MSG.NEXT.hotpool~p~tasks.default", client.new_inbox());
    let mut messages = client.subscribe(inbox.clone()).await.unwrap();
    client.publish_with_reply(next, inbox, "1".into()).await.unwrap();
    tokio::time::timeout(PATIENCE, messages.next()).await.expect("a task");
}

#[test]
#[ignore = "needs nats-server"]
fn nats_may_be_away_at_the_start_and_while_a_task_runs() {
    let mut nats = Nats::new(1);
    let daemon = Daemon::start(&file(
        &nats,
        &format!("workers = 2\n{GATED}\n[pools.local]\nworkers = 1\ncommand = ['cat']"),
    ));
    let is_away = || {
        daemon.wait_pool("p", |pool| pool["shared"]["connected"] == false);
        daemon.post(TASKS, "refused").expect(503);
        assert_eq!(daemon.wait(&daemon.submit("local", "x"))["state"], "succeeded");
        daemon.get("/v1/tasks").expect(200);
    };
    is_away();
    nats.serve(0, &[]);
    wait_connected(&daemon);
    let id = daemon.submit("p", "a");
    daemon.wait_started(1);
    nats.kill(0);
    is_away();
    daemon.write("gate", "");
    daemon.wait_pool("p", |pool| pool["running"] == 0);
    nats.serve(0, &[]);
    wait_connected(&daemon);
    assert_eq!(daemon.wait(&id)["state"], "succeeded");
    drain(&daemon);
    assert_eq!(daemon.read("started"), "a\n");

    nats.kill(0);
    is_away();
    std::fs::remove_dir_all(nats.dir.path().join("n0")).unwrap();
    nats.serve(0, &[]);
    wait_connected(&daemon);
    assert_eq!(daemon.wait(&daemon.submit("p", "b"))["state"], "succeeded");
    daemon.get(&format!("/v1/tasks/{id}")).expect(404);
}

#[test]
#[ignore = "needs nats-server"]
fn a_stop_hands_its_unfinished_task_on_at_no_cost() {
    let nats = Nats::start(1);
    let pool = file(&nats, &format!("workers = 1\n{GATED}")).replace("'2s'", "'1h'");
    let mut first = Daemon::start(&format!("[service]\nstop_timeout = '50ms'\n{pool}"));
    let id = first.submit("p", "a");
    first.wait_started(1);
    let second = Daemon::start(&pool);
    second.write("gate", "");
    assert!(first.stop().success());
    let task = second.wait(&id);
    assert!(task["state"] == "succeeded" && task["attempts"] == 1, "{task}");
}

#[test]
#[ignore = "needs nats-server"]
fn a_restart_after_a_kill_hands_back_its_own_tasks_and_no_others() {
    let nats = Nats::start(1);
    let pool = |workers: usize| {
        file(&nats, &format!("workers = {workers}\nper_key = 1\n{GATED}")).replace("'2s'", "'1h'")
    };
    let other = Daemon::start(&pool(1));
    let theirs = other.submit("p", "theirs");
    other.wait_started(1);
    let mut daemon = Daemon::start(&pool(4));
    let ids = ["", "key=k&unique=n", "", "key=l"].map(|query| daemon.submit_with("p", query, "x"));
    daemon.wait_started(4);
    ids.iter().for_each(|id| _ = daemon.wait_state(id, "running"));
    daemon.kill();
    other.cancel(&ids[2]).expect(202);

    daemon.write("pool.toml", pool(0));
    daemon.serve();
    wait_connected(&daemon);
    daemon.wait_state(&ids[2], "cancelled");
    daemon.wait_state(&ids[3], "queued");
    assert_eq!(daemon.cancel(&ids[3]).expect(200).json()["state"], "cancelled");
    daemon.write("gate", "");
    daemon.reconfigure(&pool(4)).expect(200);
    for id in ids[..2].iter().chain([&daemon.submit_with("p", "key=l", "x")]) {
        assert_eq!(daemon.wait(id)["state"], "succeeded");
    }
    assert_eq!(daemon.task(&theirs)["state"], "running");
    assert_eq!(daemon.read("started"), "x\n".repeat(7));
}

#[test]
#[ignore = "needs nats-server"]
fn a_stalled_daemon_cannot_change_an_outcome() {
    let nats = Nats::start(1);
    let stalled = join(&nats, &format!("workers = 1\n{GATED}"));
    let id = stalled.submit("p", "a");
    stalled.wait_started(1);
    stalled.signal(Signal::STOP);
    stalled.write("gate", "");
    let other = join(&nats, "workers = 1\ncommand = ['false']");
    let outcome = other.wait(&id);
    stalled.signal(Signal::CONT);
    let mut stalled = stalled;
    assert!(stalled.stop().success());
    assert_eq!((&outcome["state"], &other.task(&id)), (&json!("failed"), &outcome));
}

#[test]
#[ignore = "needs nats-server and libfaketime"]
fn a_task_with_no_delay_does_not_wait_for_its_submitters_clock() {
    let nats = Nats::start(1);
    let mut ahead = Daemon::new(&file(&nats, "workers = 0\ncommand = ['cat']"));
    let mut command = ahead.command(&["serve"]);
    command.env("LD_PRELOAD", "/usr/$LIB/faketime/libfaketimeMT.so.1");
    command.env("FAKETIME", "+1h").env("FAKETIME_DONT_FAKE_MONOTONIC", "1");
    ahead.spawn(command);
    ahead.wait_ready();
    let id = ahead.submit("p", "x");
    let task = join(&nats, "workers = 1\ncommand = ['cat']").wait(&id);
    assert!(task["ended_at"].as_str() < task["accepted_at"].as_str(), "the clocks agree: {task}");
}

#[test]
#[ignore = "needs nats-server"]
fn under_load_resizes_a_killed_daemon_and_a_killed_leader_lose_no_task() {
    let mut nats = Nats::cluster();
    let table = nats.table();
    let resize = |daemon: &Daemon, version: usize, workers: usize| {
        let run = format!(
            "echo start $HOTPOOL_TASK_ID $LIFE {version} >> ledger; sleep 0.02; cat; echo end $HOTPOOL_TASK_ID $LIFE >> ledger"
        );
        Ledger(daemon.path("ledger")).note(format!("limit {version} {workers}"));
        let pool = format!(
            "shared = true\nworkers = {workers}\nqueue = 60\ncommand = ['sh', '-c', '{run}']"
        );
        daemon.write("pool.toml", format!("{table}ack_wait = '3s'\n[pools.p]\n{pool}"));
    };
    let mut daemons = [(); 3].map(|()| Daemon::new(""));
    for daemon in &mut daemons {
        resize(daemon, 0, 3);
        ledger::serve(daemon, 0);
    }
    daemons.iter().for_each(wait_connected);
    assert_eq!(nats.stream("hotpool~p~tasks")["config"]["num_replicas"], 3);

    let (accepted, done) = (Mutex::new(HashMap::new()), AtomicBool::new(false));
    let load = |client: Client, name: usize| {
        for number in (0..20_000).take_while(|_| !done.load(SeqCst)) {
            let payload = format!("{name}-{number}");
            match client.try_request("POST", TASKS, &[], &payload) {
                Ok(reply) if reply.status == 202 => {
                    let id = reply.json()["id"].as_str().unwrap().to_owned();
                    assert_eq!(accepted.lock().unwrap().insert(id, payload), None);
                }
                _ => std::thread::sleep(Duration::from_millis(20)),
            }
        }
    };
    std::thread::scope(|scope| {
        for (name, daemon) in daemons.iter().enumerate() {
            let client = Client::clone(daemon);
            scope.spawn(move || load(client, name));
        }
        for version in 1..=8 {
            let before = accepted.lock().unwrap().len();
            wait_until("more tasks", || accepted.lock().unwrap().len() >= before + 80);
            for (number, daemon) in daemons.iter().enumerate() {
                resize(daemon, version, [1, 6, 0, 4, 2][(version + number) % 5]);
                daemon.post("/v1/reload", "").expect(200);
            }
            if version == 3 {
                wait_until("a task to run", || daemons[0].pool("p")["running"] != 0);
                daemons[0].kill();
                ledger::serve(&mut daemons[0], 1);
            } else if version == 5 {
                let leader = wait_for("a leader", || {
                    nats.stream("hotpool~p~tasks")["cluster"]["leader"].as_str()?[1..].parse().ok()
                });
                nats.kill(leader);
            }
        }
        done.store(true, SeqCst);
    });
    drain(&daemons[0]);
    let audits = daemons.each_ref().map(|daemon| Ledger(daemon.path("ledger")).audit());
    for (id, payload) in accepted.into_inner().unwrap() {
        assert_eq!(daemons[1].wait(&id)["state"], "succeeded");
        assert_eq!(daemons[2].output(&id), payload);
        assert!(audits.iter().any(|audit| audit.runs.contains_key(&id)));
    }
    assert!(audits.iter().all(|audit| audit.peak > 1));
}

#[test]
#[ignore = "needs nats-server and openssl"]
fn a_daemon_signs_in_over_tls_and_says_why_it_cannot() {
    let (mut nats, mut daemon) = (Nats::new(1), Daemon::new(""));
    let request = format!(
        "req -x509 -newkey ed25519 -nodes -keyout key -out cert -subj /CN=test \
         -addext subjectAltName=IP:{} -addext basicConstraints=CA:false",
        nats.host
    );
    assert!(daemon.program("openssl").args(request.split(' ')).output().unwrap().status.success());
    let [cert, key] = ["cert", "key"].map(|name| daemon.path(name).display().to_string());
    let flags = format!(
        "--tlsverify --tlscert={cert} --tlskey={key} --tlscacert={cert} --user=me --pass=right"
    );
    nats.serve(0, &Vec::from_iter(flags.split(' ')));
    let access = "user = 'me'\npassword.file = 'password'\n\
                  tls = { ca_file = 'cert', cert_file = 'cert', key_file = 'key' }\nack_wait";
    daemon.write(
        "pool.toml",
        file(&nats, "workers = 1\ncommand = ['cat']").replace("ack_wait", access),
    );

    daemon.write("password", "mistaken");
    daemon.serve();
    assert!(daemon.wait_log("cannot connect to NATS").contains("authorization violation"));
    daemon.post(TASKS, "x").expect(503);
    daemon.write("password", "right");
    daemon.restart();
    assert_eq!(daemon.wait(&daemon.submit("p", "x"))["state"], "succeeded");
    assert!(!daemon.log().contains("mistaken"));
}

#[test]
#[ignore = "needs nats-server"]
fn a_task_whose_cancel_was_cut_short_never_runs() {
    let nats = Nats::start(1);
    let pool = |workers| format!("workers = {workers}\ncommand = ['tee', '-a', 'ran']");
    let mut daemon = join(&nats, &pool(0));
    let ids = super::batch(&daemon, (0..20).map(|n| json!({ "payload": format!("{n}\n") })));
    // With deletes refused, a cancel stores the outcome and leaves the task's message.
    let mut config = nats.stream("hotpool~p~tasks")["config"].take();
    config["deny_delete"] = true.into();
    nats.call("STREAM.UPDATE.hotpool~p~tasks", &config);
    ids[10..].iter().for_each(|id| _ = daemon.delete(&format!("/v1/tasks/{id}")).expect(503));
    daemon.kill();
    daemon.write("pool.toml", file(&nats, &pool(1)));
    daemon.serve();
    wait_connected(&daemon);
    drain(&daemon);
    assert_eq!(daemon.task(&ids[10])["state"], "cancelled");
    assert_eq!(daemon.read("ran").lines().count(), 10);
}

#[test]
#[ignore = "needs nats-server"]
fn a_task_that_nats_hands_out_again_is_left_to_the_daemon_that_still_runs_it() {
    let (nats, pool) = (Nats::start(1), format!("workers = 1\n{GATED}"));
    let first = join(&nats, &pool);
    let id = first.submit("p", "x");
    first.wait_state(&id, "running");
    let second = join(&nats, &pool);
    // For its first `ack_wait`, a daemon leaves such a task even if nobody answers for it.
    std::thread::sleep(Duration::from_secs(2));
    wait_until("it to be handed out three more times", || {
        nats.connect(async |client| client.request(FIRST_LEASE, "-NAK".into()).await.unwrap());
        assert_eq!(second.read("started"), "");
        let consumer = nats.call("CONSUMER.INFO.hotpool~p~tasks.default", &serde_json::json!({}));
        consumer["delivered"]["consumer_seq"].as_u64() > Some(3)
    });
    first.write("gate", "");
    assert_eq!(second.wait(&id)["state"], "succeeded");
    assert_eq!(second.read("started"), "");
}

#[test]
#[ignore = "needs nats-server"]
fn a_daemon_that_is_slow_to_find_nats_again_keeps_the_task_that_it_runs() {
    let mut nats = Nats::start(1);
    let pool = file(&nats, &format!("workers = 1\n{GATED}")).replace("'2s'", "'1h'");
    let slow = Daemon::start(&pool);
    let id = slow.submit("p", "x");
    slow.wait_state(&id, "running");
    let quick = Daemon::start(&pool);
    wait_connected(&quick);
    slow.signal(Signal::STOP);
    nats.kill(0);
    quick.wait_pool("p", |pool| pool["shared"]["connected"] == false);
    nats.serve(0, &[]);
    wait_connected(&quick);
    nats.wait_message("$JS.ACK.>", "delay", async |client| {
        client.request(FIRST_LEASE, "-NAK".into()).await.unwrap();
    });
    slow.signal(Signal::CONT);
    slow.write("gate", "");
    assert_eq!(quick.wait(&id)["state"], "succeeded");
    assert_eq!(quick.read("started"), "");
}

#[test]
#[ignore = "needs nats-server"]
fn only_a_daemon_that_has_just_connected_asks_who_has_a_task_without_a_note() {
    let nats = Nats::start(1);
    let front = join(&nats, "workers = 0\ncommand = ['cat']");
    let id = front.submit("p", "x");
    let mut fresh = Daemon::new(&file(&nats, "workers = 1\ncommand = ['cat']"));
    nats.wait_message("hotpool.p.holder", "", async |client| {
        pull(client).await;
        fresh.spawn(fresh.command(&["serve"]));
    });
    assert_eq!(front.wait(&id)["state"], "succeeded");
    assert!(fresh.stop().success());

    let id = front.submit("p", "x");
    nats.connect(async |client| {
        let mut questions = client.subscribe("hotpool.p.holder").await.unwrap();
        pull(&client).await;
        // After this long, a connection no longer counts as new.
        tokio::time::sleep(Duration::from_secs(10)).await;
        front.cli(&["set", "p.workers", "1"]).ok();
        front.cli(&["wait", &id]).ok();
        client.publish("hotpool.p.holder", "the end".into()).await.unwrap();
        assert_eq!(questions.next().await.unwrap().payload, "the end");
    });
}

#[test]
#[ignore = "needs nats-server"]
fn a_task_that_was_handed_straight_back_starts_at_its_next_delivery() {
    let nats = Nats::start(1);
    let pool = |workers| {
        file(&nats, &format!("workers = {workers}\ncommand = ['cat']")).replace("'2s'", "'1h'")
    };
    let daemon = Daemon::start(&pool(0));
    let id = daemon.submit("p", "x");
    nats.connect(async |client| {
        pull(&client).await;
        client.request(FIRST_LEASE, "-NAK".into()).await.unwrap();
    });
    daemon.reconfigure(&pool(1)).expect(200);
    assert_eq!(daemon.wait(&id)["state"], "succeeded");
    let consumer = nats.call("CONSUMER.INFO.hotpool~p~tasks.default", &json!({}));
    assert_eq!(consumer["delivered"]["consumer_seq"], 2);
}
