//! Tasks that pass from one message to another, as they do on their way through a key's line.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::{Nats, batch, drain, file, join};
use crate::behaviour::keys::keyed;
use crate::harness::{GATED, wait_until};

pub fn pool(workers: usize) -> String {
    format!("workers = {workers}\nper_key = 1\n{GATED}")
}

/// Waits until a task has left its line, and its message there has gone.
pub fn wait_moved(nats: &Nats, message: u64) {
    wait_until("the task to move", || {
        nats.call("STREAM.MSG.GET.hotpool~p~tasks", &json!({ "seq": message }))["error"].is_object()
    });
}

fn evict_notes(nats: &Nats) {
    assert_eq!(nats.call("STREAM.PURGE.hotpool~p~notes", &json!({}))["success"], true);
}

#[test]
#[ignore = "needs nats-server"]
fn a_task_that_has_moved_keeps_its_name_once_its_note_is_pushed_out() {
    let nats = Nats::start(1);
    let daemon = join(&nats, &pool(0));
    let submit = |payload| daemon.submit_with("p", "key=k&unique=n", payload);
    let id = submit("first");
    wait_moved(&nats, 1);
    assert_eq!(submit("second"), id);
    evict_notes(&nats);
    assert_eq!(submit("third"), id);
    daemon.write("gate", "");
    daemon.reconfigure(&file(&nats, &pool(1))).expect(200);
    drain(&daemon);
    assert_eq!(daemon.read("started"), "third\n");
}

#[test]
#[ignore = "needs nats-server"]
fn a_task_that_has_moved_keeps_its_turn_once_its_note_is_pushed_out() {
    let nats = Nats::start(1);
    let daemon = join(&nats, &pool(0));
    let ids = batch(&daemon, keyed("a", 4));
    wait_moved(&nats, 1);
    evict_notes(&nats);
    // A cancel has the line checked for tasks that have ended.
    daemon.cancel(&ids[3]).expect(200);
    daemon.write("gate", "");
    daemon.reconfigure(&file(&nats, &pool(1))).expect(200);
    assert_eq!(daemon.wait_started(3), ["a0", "a1", "a2"]);
}

#[test]
#[ignore = "needs nats-server"]
fn a_list_finds_a_task_that_moves_between_its_pages_and_none_that_is_new() {
    let nats = Nats::start(1);
    let daemon = join(&nats, &pool(0));
    let ids = batch(&daemon, keyed("a", 3));
    wait_moved(&nats, 1);
    let page = |after: &str| {
        daemon.get(&format!("/v1/tasks?state=queued&limit=1{after}")).expect(200).json()
    };
    let mut pages = vec![page("")];
    assert_eq!(pages[0]["tasks"][0]["id"], ids[0]);
    daemon.cancel(&ids[0]).expect(200);
    wait_moved(&nats, 2);
    daemon.submit("p", "new");
    while let Some(next) = pages.last().unwrap()["next"].as_str() {
        pages.push(page(&format!("&after={next}")));
    }
    let tasks = pages.iter().flat_map(|page| page["tasks"].as_array().unwrap());
    let listed = Vec::from_iter(tasks.map(|task| task["id"].as_str().unwrap()));
    assert_eq!(listed, [&ids[0], &ids[2], &ids[1]]);
}

#[test]
#[ignore = "needs nats-server"]
fn an_exact_count_has_each_task_once_while_tasks_move_and_end() {
    let nats = Nats::start(1);
    let daemon = join(&nats, &pool(4));
    batch(&daemon, ["a", "b", "c", "d"].into_iter().flat_map(|key| keyed(key, 75)));
    daemon.write("gate", "");
    let mut totals = HashSet::new();
    wait_until("all to end", || {
        let count = daemon.get("/v1/tasks?limit=1&count=true").expect(200).json()["count"].take();
        totals.extend(count["total"].as_u64().filter(|_| count["exact"] == true));
        count["states"]["succeeded"] == 300
    });
    assert_eq!(totals, HashSet::from([300]));
}

#[test]
#[ignore = "needs nats-server"]
fn a_wait_for_a_label_outlasts_an_absence_of_nats() {
    let mut nats = Nats::start(1);
    let local = "[pools.local]\nworkers = 1\ncommand = ['cat']";
    let daemon = join(&nats, &format!("{}\n{local}", pool(1)));
    daemon.wait(&daemon.submit_with("local", "label=run", "x"));
    daemon.submit_with("p", "label=run", "x");
    daemon.wait_started(1);
    nats.kill(0);
    let list = || daemon.get("/v1/tasks?label=run&count=true").json();
    wait_until("the list to be partial", || list()["partial"] == true);
    assert_eq!(list()["count"]["exact"], false);
    let listed = daemon.cli(&["list"]);
    assert!(listed.stderr.contains("not whole") && listed.stdout.contains("local"), "{listed:?}");
    let said = daemon.cli(&["wait", "--label", "run", "--timeout", "1s"]).stderr;
    assert!(said.contains("NATS is away") && said.contains("still unfinished"), "{said}");
    std::thread::scope(|scope| {
        let waiting = scope.spawn(|| daemon.cli(&["wait", "--label", "run"]).ok());
        nats.serve(0, &[]);
        daemon.write("gate", "");
        waiting.join().unwrap();
    });
    let page = list();
    assert_eq!(
        [&page["partial"], &page["count"]["states"]["succeeded"]],
        [&Value::Null, &json!(2)]
    );
}
