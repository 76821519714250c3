//! What only the journal promises about stops, crashes and pools that leave the file.

use serde_json::json;

use crate::behaviour::backend::gated;
use crate::harness::{Daemon, wait_until};

#[test]
fn after_a_kill_the_backlog_runs_in_its_order_and_ended_tasks_do_not() {
    let config =
        gated("workers = 1\nschedule = 'priority'\npromote_after = '1h'\nclasses = { urgent = 2 }");
    let mut daemon = Daemon::start(&config);
    daemon.write("gate.done", "");
    let done = daemon.submit_with("p", "wait=60s", "done");
    let ids = ["a", "b", "c"].map(|payload| daemon.submit("p", payload));
    daemon.wait_started(2);
    daemon.submit_with("p", "class=urgent", "urgent");
    daemon.kill();
    daemon.write("gate", "");
    daemon.serve();
    assert_eq!(daemon.wait(&ids[2])["state"], "succeeded");
    assert_eq!(daemon.wait_started(6), ["done", "a", "urgent", "a", "b", "c"]);
    assert_eq!(daemon.task(&ids[0])["attempts"], 1);
    assert_eq!(daemon.output(&done), "done");
}

#[test]
fn starts_that_fail_leave_the_backlog_as_it_was() {
    let mut daemon = Daemon::start(&gated("workers = 0"));
    let ids = ["a", "b"].map(|payload| daemon.submit("p", payload));
    assert!(daemon.stop().success());
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let listen = format!("[service]\nlisten = '{}'\n", taken.local_addr().unwrap());
    daemon.write("pool.toml", listen + &gated("workers = 1"));
    (0..6).for_each(|_| assert_ne!(daemon.cli(&["serve"]).code, Some(0)));
    drop(taken);
    daemon.write("pool.toml", gated("workers = 1"));
    daemon.write("gate", "");
    daemon.serve();
    ids.iter().for_each(|id| assert_eq!(daemon.wait(id)["state"], "succeeded"));
}

#[test]
fn tasks_of_a_pool_that_the_file_lacks_are_shown_and_run_when_it_returns() {
    let other = "[pools.other]\nworkers = 1\ncommand = ['cat']\n";
    let mut daemon = Daemon::start(&gated("workers = 0"));
    let ids = ["a", "b", "c"].map(|payload| daemon.submit("p", payload));
    daemon.kill();
    daemon.write("pool.toml", other);
    daemon.write("gate", "");
    daemon.serve();
    assert_eq!(daemon.status()["orphaned"], json!([{"pool": "p", "tasks": 3}]));
    assert_eq!(daemon.get("/v1/tasks?pool=p").json()["tasks"][2], daemon.task(&ids[0]));
    assert_eq!(daemon.delete(&format!("/v1/tasks/{}", ids[1])).json()["state"], "cancelled");
    daemon.post("/v1/pools/p/tasks", "x").expect(404);

    daemon.reconfigure(&format!("{other}{}", gated("workers = 1"))).expect(200);
    daemon.submit("p", "d");
    assert_eq!(daemon.wait_started(3), ["a", "c", "d"]);
    assert_eq!(daemon.status()["orphaned"], json!([]));
}

#[test]
fn a_removed_pool_finishes_its_backlog_and_can_come_back() {
    let other = "[pools.other]\nworkers = 1\ncommand = ['cat']\n";
    let daemon = Daemon::start(&gated("workers = 1"));
    let ids = ["a", "b"].map(|payload| daemon.submit("p", payload));
    daemon.reconfigure(other).expect(200);
    daemon.post("/v1/pools/p/tasks", "x").expect(404);
    daemon.write("gate", "");
    assert_eq!(daemon.wait(&ids[1])["state"], "succeeded");
    wait_until("the pool to go", || daemon.get("/v1/pools/p").status == 404);
    daemon.reconfigure(&gated("workers = 1")).expect(200);
    assert_eq!(daemon.wait(&daemon.submit("p", "c"))["state"], "succeeded");
}
