//! Bits that flip in the journal.

use std::fs;

use rusqlite::Connection;

use crate::harness::{Daemon, wait_until};

const JOURNAL: &str = ".hotpool/journal.db";

fn config(workers: u32) -> String {
    format!("[pools.p]\nworkers = {workers}\ncommand = ['cat']\n")
}

/// Stops the daemon, damages its journal, and starts it with a worker.
fn damage(daemon: &mut Daemon, harm: impl FnOnce(&Daemon)) {
    assert!(daemon.stop().success());
    harm(daemon);
    daemon.write("pool.toml", config(1));
    daemon.serve();
}

/// Flips a bit this far from each place where the journal has a text.
fn flip(daemon: &Daemon, text: &str, offset: isize) {
    let mut file = fs::read(daemon.path(JOURNAL)).unwrap();
    let places = Vec::from_iter(memchr::memmem::find_iter(&file, text));
    assert!(!places.is_empty(), "{text} is not in the journal");
    places.into_iter().for_each(|at| file[at.strict_add_signed(offset)] ^= 8);
    daemon.write(JOURNAL, file);
}

fn update(daemon: &Daemon, sql: &str) {
    assert_eq!(Connection::open(daemon.path(JOURNAL)).unwrap().execute(sql, []), Ok(1), "{sql}");
}

fn assert_failed_as_damaged(daemon: &Daemon, id: &str) {
    let task = daemon.wait(id);
    assert!(
        task["state"] == "failed" && task["error"].as_str().unwrap().contains("damaged"),
        "{task}"
    );
}

#[test]
fn a_damaged_payload_fails_its_task_alone_and_a_retry_does_not_run_it() {
    let mut daemon = Daemon::start(&config(0));
    let payloads = ["pay 100".into(), format!("pay 100{}", " ".repeat(50_000)), "sound".into()];
    let [small, large, sound] = payloads.map(|payload: String| daemon.submit("p", payload));
    damage(&mut daemon, |daemon| flip(daemon, "pay 100", 4));
    assert_eq!(daemon.wait(&sound)["state"], "succeeded");
    for id in [small, large] {
        assert_failed_as_damaged(&daemon, &id);
        daemon.wait_log(&format!("task {id} cannot be read"));
        daemon.post(&format!("/v1/tasks/{id}/retry"), "");
        assert_failed_as_damaged(&daemon, &id);
    }
}

#[test]
fn damage_to_any_column_of_a_waiting_task_fails_that_task_alone() {
    let columns = "pool accepted attempts started options error stderr since due crashes \
        cancelling payload_size payload_checksum checksum payload";
    let mut daemon = Daemon::start(&config(0));
    let ids = Vec::from_iter(columns.split(' ').map(|_| daemon.submit_with("p", "key=k", "a")));
    let sound = daemon.submit("p", "b");
    damage(&mut daemon, |daemon| {
        for (seq, column) in (1..).zip(columns.split(' ')) {
            update(
                daemon,
                &format!("UPDATE live SET {column} = ifnull({column}, 0) + 1 WHERE seq = {seq}"),
            );
        }
        update(daemon, "UPDATE meta SET prefix = 'other' WHERE copy = 1");
    });
    ids.iter().for_each(|id| assert_failed_as_damaged(&daemon, id));
    assert_eq!(daemon.wait(&sound)["state"], "succeeded");
}

#[test]
fn damage_to_the_structure_of_a_row_costs_that_task_alone() {
    let mut daemon = Daemon::start(&config(0));
    let [before, hit, after] = ["a", "b", "c"].map(|payload| daemon.submit("p", payload));
    damage(&mut daemon, |daemon| {
        // The row's header ends with the payload's length, and the pool's name follows it.
        let sql = "SELECT accepted FROM live WHERE seq = 2";
        let db = Connection::open(daemon.path(JOURNAL)).unwrap();
        let accepted: i64 = db.query_one(sql, [], |row| row.get(0)).unwrap();
        drop(db);
        let mut file = fs::read(daemon.path(JOURNAL)).unwrap();
        let start = [b"p", &accepted.to_be_bytes()[2..]].concat();
        let is_hit = |at: &usize| file[at - 18] == 2;
        let at = memchr::memmem::find_iter(&file, &start).find(is_hit).unwrap();
        file[at - 1] ^= 0x40;
        daemon.write(JOURNAL, file);
    });
    daemon.wait_log("has been rebuilt");
    assert_failed_as_damaged(&daemon, &hit);
    for id in [before, after] {
        assert_eq!(daemon.wait(&id)["state"], "succeeded");
    }
}

#[test]
fn a_lost_page_of_finished_tasks_is_found_later_and_spares_the_others() {
    let mut daemon = Daemon::start(&config(1));
    let run = |n| daemon.submit_with("p", "wait=60s", format!("output {n}.{}", " ".repeat(2500)));
    let ids = Vec::from_iter((0..8).map(run));
    damage(&mut daemon, |daemon| {
        let mut file = fs::read(daemon.path(JOURNAL)).unwrap();
        let pages = file.chunks_mut(4096);
        let is_hit =
            |page: &&mut [u8]| page[0] == 13 && memchr::memmem::find(page, b"output 4.").is_some();
        pages.filter(is_hit).for_each(|page| page.fill(0));
        daemon.write(JOURNAL, file);
    });
    wait_until("the rebuild", || daemon.get(&format!("/v1/tasks/{}", ids[4])).status == 404);
    for n in [0, 3, 5, 7] {
        assert!(daemon.output(&ids[n]).starts_with(&format!("output {n}.")));
    }
    wait_until("health", || daemon.get("/healthz").status == 200);
}

#[test]
fn a_damaged_output_outcome_or_key_is_an_error_and_never_a_wrong_answer() {
    let mut daemon = Daemon::start(&config(1));
    let keyed = |daemon: &Daemon| {
        daemon.request("POST", "/v1/pools/p/tasks?wait=60s", &[("idempotency-key", "k")], "c")
    };
    let [output, outcome] = ["paid 100", "b"].map(|text| daemon.submit_with("p", "wait=60s", text));
    keyed(&daemon);
    damage(&mut daemon, |daemon| {
        update(daemon, "UPDATE finished SET ending = 1 WHERE seq = 2");
        update(daemon, "UPDATE keys SET seq = 1");
        flip(daemon, "paid 100", 5);
    });
    assert_eq!(daemon.task(&output)["state"], "succeeded");
    let asked = [format!("/v1/tasks/{output}/output"), format!("/v1/tasks/{outcome}")];
    for reply in asked.iter().map(|path| daemon.get(path)).chain([keyed(&daemon)]) {
        assert!(reply.expect(500).text().contains("damaged"));
    }
    assert_eq!(daemon.get("/v1/tasks").json()["tasks"].as_array().unwrap().len(), 2);
}

#[test]
fn a_damaged_delivery_is_dropped_with_a_line_that_names_its_task() {
    let callback = "callbacks.c = { url = 'http://127.0.0.1:1/', secret.file = 'secret' }";
    let mut daemon = Daemon::new(&(config(1) + callback));
    daemon.write("secret", format!("whsec_{}", "A".repeat(32)));
    daemon.serve();
    let id = daemon.submit_with("p", "wait=60s&callback=c", "a");
    damage(&mut daemon, |daemon| flip(daemon, "\"accepted_at\"", 16));
    assert!(daemon.wait_log("a callback is not told").contains(&id));
    assert_eq!(daemon.output(&id), "a");
}

#[test]
fn the_loss_of_unfinished_tasks_is_logged_and_stays_in_the_status_until_it_is_cleared() {
    let mut daemon = Daemon::start(&config(0));
    for n in 0..30 {
        daemon.submit("p", format!("task {n}.{}", " ".repeat(400)));
    }
    damage(&mut daemon, |daemon| {
        let mut file = fs::read(daemon.path(JOURNAL)).unwrap();
        let is_hit =
            |page: &&mut [u8]| page[0] == 13 && memchr::memmem::find(page, b"task 15.").is_some();
        file.chunks_mut(4096).filter(is_hit).for_each(|page| page.fill(0));
        daemon.write(JOURNAL, file);
    });
    assert!(daemon.wait_log("unfinished tasks were lost").contains("journal.damaged.db"));
    damage(&mut daemon, |_| {});
    let status = daemon.cli(&["status"]).ok().to_string();
    assert!(
        status.contains("TASKS WERE LOST") && status.contains("journal.damaged.db"),
        "{status}"
    );
    fs::remove_file(daemon.path(".hotpool/journal.lost.txt")).unwrap();
    assert!(!daemon.cli(&["status"]).ok().contains("LOST"));
}
