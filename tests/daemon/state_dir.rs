//! The state directory and its files are deleted, moved or replaced under a running daemon.

use std::fs;

use crate::harness::{Daemon, wait_until};

fn config(workers: u32) -> String {
    format!("[service]\nlisten = '127.0.0.1:0'\n[pools.p]\nworkers = {workers}\ncommand = ['cat']")
}

/// After a kill, the next daemon runs exactly these tasks.
fn all_run(mut daemon: Daemon, ids: &[String]) {
    daemon.kill();
    daemon.write("pool.toml", config(1));
    daemon.serve();
    ids.iter().for_each(|id| assert_eq!(daemon.wait(id)["state"], "succeeded"));
    assert_eq!(daemon.get("/v1/tasks").json()["tasks"].as_array().unwrap().len(), ids.len());
}

fn assert_second_is_refused(daemon: &Daemon) {
    let second = daemon.cli(&["serve"]);
    assert!(second.code != Some(0) && second.stderr.contains("already running"), "{second:?}");
}

#[test]
fn a_deleted_state_dir_gets_its_backlog_back_and_status_says_what_to_do() {
    let daemon = Daemon::start(&config(0));
    let (ids, tcp) =
        ([daemon.submit("p", "a"), daemon.submit("p", "b".repeat(9000))], daemon.tcp());
    fs::remove_dir_all(daemon.path(".hotpool")).unwrap();
    tcp.post("/v1/pools/p/tasks", "c").expect(503);
    wait_until("the advice", || daemon.cli(&["status"]).stdout.contains("restart hotpool"));
    tcp.get("/healthz").expect(503);
    daemon.wait_log("new ones are still refused");
    assert!(!daemon.log().contains("can be written again"));
    assert_second_is_refused(&daemon);
    all_run(daemon, &ids);
}

#[test]
fn a_stop_right_after_the_deletion_still_saves_the_backlog() {
    let mut daemon = Daemon::start(&config(0));
    let id = daemon.submit("p", "a");
    fs::remove_dir_all(daemon.path(".hotpool")).unwrap();
    daemon.restart();
    all_run(daemon, &[id]);
}

#[test]
fn any_one_file_that_is_deleted_or_replaced_is_made_again() {
    for name in ["journal.db", "journal.db-wal", "lock"] {
        for replaced in [false, true] {
            let daemon = Daemon::start(&config(0));
            let (mut ids, name) = (vec![daemon.submit("p", "a")], format!(".hotpool/{name}"));
            match replaced {
                true => daemon.write(&name, "something else"),
                false => fs::remove_file(daemon.path(&name)).unwrap(),
            }
            wait_until("a submit to be accepted", || {
                let reply = daemon.post("/v1/pools/p/tasks", "b");
                ids.extend(reply.json()["id"].as_str().map(String::from));
                reply.status == 202
            });
            assert_second_is_refused(&daemon);
            all_run(daemon, &ids);
        }
    }
}

#[test]
fn a_state_dir_that_is_moved_takes_no_task_until_it_is_back() {
    let daemon = Daemon::start(&config(0));
    let (first, tcp) = (daemon.submit("p", "a"), daemon.tcp());
    fs::rename(daemon.path(".hotpool"), daemon.path("elsewhere")).unwrap();
    let refusal = tcp.post("/v1/pools/p/tasks", "b").expect(503).text();
    assert!(refusal.contains("elsewhere") && refusal.contains("move it back"), "{refusal}");
    fs::rename(daemon.path("elsewhere"), daemon.path(".hotpool")).unwrap();
    wait_until("health", || tcp.get("/healthz").status == 200);
    let second = daemon.submit("p", "c");
    all_run(daemon, &[first, second]);
}
