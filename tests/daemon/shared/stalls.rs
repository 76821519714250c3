//! Keys and names go on after what a failover leaves: lost replies, stale reads and lost messages.

use std::time::{Duration, Instant};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};

use super::moves::{pool, wait_moved};
use super::{HOOK, Nats, batch, drain, file, join, start_with_secret, wait_connected};
use crate::behaviour::keys::keyed;
use crate::harness::{Daemon, Signal, wait_for, wait_until};

fn last(nats: &Nats, stream: &str, rest: &str) -> Value {
    let which = json!({ "last_by_subj": format!("hotpool.p.{stream}.{rest}") });
    nats.call(&format!("STREAM.MSG.GET.hotpool~p~{stream}"), &which)["message"].take()
}

fn delete(nats: &Nats, stream: &str, message: &Value) {
    let which = json!({ "seq": message["seq"] });
    let answer = nats.call(&format!("STREAM.MSG.DELETE.hotpool~p~{stream}"), &which);
    assert_eq!(answer["success"], true);
}

/// Gives a place of the key that was last used to this task, and tells no daemon.
fn give_place(nats: &Nats, id: &str, message: u64) {
    let found = last(nats, "lines", "line.*");
    let body = STANDARD.decode(found["data"].as_str().unwrap()).unwrap();
    let mut line: Value = serde_json::from_slice(&body).unwrap();
    line["holders"] = json!([{ "id": id, "message": message }]);
    let subject = found["subject"].as_str().unwrap().to_owned();
    nats.connect(async |client| client.request(subject, line.to_string().into()).await.unwrap());
}

/// A daemon with no workers, and two tasks of one key, of which the first has left the line.
fn with_two_waiting(nats: &Nats) -> (Daemon, Vec<String>) {
    let daemon = join(nats, &pool(0));
    let ids = batch(&daemon, keyed("a", 2));
    wait_moved(nats, 1);
    (daemon, ids)
}

/// So many of a stream's reads find nothing, like those of a leader that was replaced long ago.
fn restart_with_stale_reads(nats: &mut Nats, stream: &str, percent: u8) {
    let get = "$JS.API.STREAM.MSG.GET";
    let to = format!("{{ destination: '{get}.none', weight: {percent}% }}");
    let config = format!("mappings {{ '{get}.hotpool~p~{stream}': [{to}] }}");
    std::fs::write(nats.dir.path().join("config"), config).unwrap();
    nats.kill(0);
    nats.serve(0, &["-c", "config"]);
}

fn let_run(daemon: &Daemon, nats: &Nats) {
    daemon.write("gate", "");
    daemon.reconfigure(&file(nats, &pool(1))).expect(200);
}

#[test]
#[ignore = "needs nats-server"]
fn a_place_that_was_not_given_up_is_freed_soon_after_nats_has_been_silent() {
    let nats = Nats::start(1);
    let (daemon, _) = with_two_waiting(&nats);
    daemon.wait_pool("p", |pool| pool["shared"]["machines"][0].is_object());
    nats.signal(0, Signal::STOP);
    daemon.wait_log("lost NATS");
    nats.signal(0, Signal::CONT);
    wait_connected(&daemon);
    let back = Instant::now();
    give_place(&nats, "ended.1", 1);
    let_run(&daemon, &nats);
    assert_eq!(daemon.wait_started(2), ["a0", "a1"]);
    // A pause in proportion to a round that has timed out would last for nearly a minute.
    assert!(back.elapsed() < Duration::from_secs(25));
}

#[test]
#[ignore = "needs nats-server"]
fn a_task_that_holds_its_keys_place_is_not_left_in_the_line() {
    let nats = Nats::start(1);
    let (daemon, ids) = with_two_waiting(&nats);
    give_place(&nats, &ids[1], 2);
    let_run(&daemon, &nats);
    assert_eq!(daemon.wait_started(2), ["a1", "a0"]);
}

#[test]
#[ignore = "needs nats-server"]
fn a_task_whose_message_is_lost_fails_and_its_key_goes_on() {
    let nats = Nats::start(1);
    let (daemon, ids) = with_two_waiting(&nats);
    delete(&nats, "tasks", &last(&nats, "tasks", "default"));
    let_run(&daemon, &nats);
    assert_eq!(daemon.wait_started(1), ["a1"]);
    assert_eq!(daemon.task(&ids[0])["state"], "failed");
    assert_eq!(daemon.list("state=failed"), ids[..1]);
    assert_eq!(daemon.pool("p")["totals"]["failed"], 1);
    // It would run with an empty payload.
    daemon.retry(&ids[0]).expect(409);
}

#[test]
#[ignore = "needs nats-server"]
fn no_submit_merges_into_a_task_whose_message_is_lost() {
    let nats = Nats::start(1);
    let daemon = join(&nats, &pool(0));
    let submit = |payload| daemon.submit_with("p", "key=k&unique=n", payload);
    let [lost, _] = ["first", "second"].map(submit);
    wait_moved(&nats, 1);
    delete(&nats, "tasks", &last(&nats, "tasks", "default"));
    assert_ne!(submit("third"), lost);
    let_run(&daemon, &nats);
    assert_eq!(daemon.wait_started(1), ["third"]);
}

#[test]
#[ignore = "needs nats-server"]
fn a_note_from_before_a_tasks_message_does_not_drop_the_task() {
    let nats = Nats::start(1);
    let daemon = join(&nats, &pool(0));
    let id = daemon.submit("p", "x");
    let [_, newest] = [(); 2].map(|()| {
        daemon.cancel(&id).expect(200);
        let cancelled = last(&nats, "notes", &id);
        daemon.retry(&id).expect(202);
        [cancelled, last(&nats, "notes", &id)]
    });
    newest.iter().for_each(|note| delete(&nats, "notes", note));
    let_run(&daemon, &nats);
    assert_eq!(daemon.wait(&id)["state"], "succeeded");
}

#[test]
#[ignore = "needs nats-server"]
fn a_line_that_cannot_be_mended_holds_up_no_other() {
    let nats = Nats::start(1);
    let file = |workers| file(&nats, &format!("{}\n{HOOK}", pool(workers)));
    let daemon = start_with_secret(&file(0));
    let stuck = [(); 2].map(|()| daemon.submit_with("p", "key=stuck&callback=hook", "stuck"));
    wait_for("it to leave its line", || last(&nats, "notes", &stuck[0])["seq"].as_u64());
    nats.refusing("hotpool~p~callbacks", || {
        stuck.iter().rev().for_each(|id| _ = daemon.cancel(id).expect(503));
        daemon.wait_pool("p", |pool| pool["keys"][0]["queued"] == 1);
        let ids = batch(&daemon, keyed("a", 2));
        wait_for("it to leave its line", || last(&nats, "notes", &ids[0])["seq"].as_u64());
        wait_moved(&nats, 4);
        give_place(&nats, "ended.1", 4);
        daemon.write("gate", "");
        daemon.reconfigure(&file(2)).expect(200);
        assert_eq!(daemon.wait_started(2), ["a0", "a1"]);
    });
}

#[test]
#[ignore = "needs nats-server"]
fn stale_reads_of_keys_and_names_drop_no_task_and_change_no_order() {
    let mut nats = Nats::start(1);
    let daemon = join(&nats, &pool(0));
    let mut payloads = Vec::from_iter((0..12).map(|n| format!("a{n}")));
    batch(&daemon, keyed("a", 12));
    for name in 0..12 {
        let submit = |payload: &str| daemon.submit_with("p", &format!("unique={name}"), payload);
        daemon.cancel(&submit("cancelled")).expect(200);
        payloads.push(format!("n{name}"));
        submit(&format!("n{name}"));
    }
    restart_with_stale_reads(&mut nats, "lines", 50);
    daemon.write("gate", "");
    daemon.reconfigure(&file(&nats, &pool(4))).expect(200);
    daemon.wait_started(1);
    drain(&daemon);
    let mut started = daemon.wait_started(1);
    // The sort is stable, so it keeps the order of the key's tasks.
    started.sort_by_key(|it| it.strip_prefix('n').map(|name| name.parse::<u8>().unwrap()));
    assert_eq!(started, payloads);
}

/// After a cancel at the end of a line and a change of leader, some replicas of NATS 2.10.27 would
/// store such a write and others would not. Which they do depends on a race, so this sees to the cause.
#[test]
#[ignore = "needs nats-server"]
fn no_write_to_a_bounded_line_has_a_condition_that_replicas_could_judge_differently() {
    let nats = Nats::start(1);
    let daemon = join(&nats, &format!("queue_per_key = 9\n{}", pool(0)));
    batch(&daemon, keyed("a", 3));
    let stored = last(&nats, "tasks", "line.*");
    assert!(stored["data"].is_string() && stored["hdrs"].is_null(), "{stored}");
}

#[test]
#[ignore = "needs nats-server"]
fn a_key_takes_submits_after_a_daemon_has_died_with_the_lock_on_its_line() {
    let nats = Nats::start(1);
    let daemon = join(&nats, &format!("queue_per_key = 9\n{}", pool(0)));
    batch(&daemon, keyed("a", 1));
    wait_moved(&nats, 1);
    wait_until("the lock to be free", || last(&nats, "lines", "lock.>").is_null());
    let subject = last(&nats, "lines", "line.*")["subject"].take();
    let lock = subject.as_str().unwrap().replace(".line.", ".lock.line.");
    let leave_lock =
        || nats.connect(async |it| it.request(lock.clone(), "1".into()).await.unwrap());
    leave_lock();
    batch(&daemon, keyed("a", 1));
    wait_until("the lock to be free", || last(&nats, "lines", "lock.>").is_null());
    leave_lock();
    wait_until("a submitter that may not wait to be accepted", || {
        let status = daemon.post("/v1/pools/p/tasks?key=a&submit_timeout=0s", "x").status;
        assert!([202, 503].contains(&status), "{status}");
        status == 202
    });
}

#[test]
#[ignore = "needs nats-server"]
fn stale_reads_of_the_backlog_make_no_task_count_as_lost() {
    let mut nats = Nats::start(1);
    let daemon = join(&nats, &pool(0));
    let id = daemon.submit_with("p", "key=k&unique=n", "first");
    wait_moved(&nats, 1);
    restart_with_stale_reads(&mut nats, "tasks", 80);
    for _ in 0..20 {
        // Each of these looks for the task's message.
        let merged = wait_for("NATS", || {
            daemon.post("/v1/pools/p/tasks?key=k&unique=n", "x").json()["id"]
                .as_str()
                .map(String::from)
        });
        assert_eq!(merged, id);
    }
}

#[test]
#[ignore = "needs nats-server"]
fn a_task_that_runs_while_its_message_is_lost_ends_as_usual() {
    let nats = Nats::start(1);
    let daemon = join(&nats, &pool(1));
    let id = daemon.submit_with("p", "key=k&unique=n", "first");
    daemon.wait_started(1);
    delete(&nats, "tasks", &last(&nats, "tasks", "default"));
    daemon.post("/v1/pools/p/tasks?key=k&unique=n", "x").expect(503);
    daemon.write("gate", "");
    assert_eq!(daemon.wait(&id)["state"], "succeeded");
}
