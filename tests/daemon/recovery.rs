//! Stops and crashes, and what the next start makes of them.

use std::thread;

use serde_json::json;

use crate::harness::{Daemon, GATED, Signal, wait_for, wait_until};

fn gated(settings: &str) -> String {
    format!("[pools.p]\n{settings}\n{GATED}\n")
}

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
fn a_backlog_above_a_smaller_queue_is_recovered_whole() {
    let mut daemon = Daemon::start(&gated("workers = 0\nclasses = { gone = 2 }"));
    let ids = Vec::from_iter((0..5).map(|_| daemon.submit_with("p", "class=gone", "x")));
    daemon.kill();
    daemon.write("pool.toml", gated("workers = 1\nqueue = 1\nwhen_full = 'drop-oldest'"));
    daemon.write("gate", "");
    daemon.serve();
    ids.iter().for_each(|id| assert_eq!(daemon.wait(id)["state"], "succeeded"));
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
fn delays_and_backoff_survive_a_kill() {
    let retry = "retries = 1\nbackoff = { min = '1h', max = '1h' }";
    let mut daemon =
        Daemon::start(&format!("[pools.p]\nworkers = 1\n{retry}\ncommand = ['false']"));
    let (backing_off, delayed) = (daemon.submit("p", ""), daemon.submit_with("p", "delay=1h", ""));
    wait_until("the backoff", || daemon.task(&backing_off)["due_at"].is_string());
    let before = [daemon.task(&backing_off), daemon.task(&delayed)];
    let soon = daemon.submit_with("p", "delay=500ms", "");
    let due = daemon.task(&soon)["due_at"].clone();
    daemon.kill();
    daemon.serve();
    assert_eq!([daemon.task(&backing_off), daemon.task(&delayed)], before);
    assert_eq!((&before[0]["state"], &before[0]["attempts"]), (&json!("scheduled"), &json!(1)));
    let started =
        wait_for("its start", || daemon.task(&soon)["started_at"].as_str().map(String::from));
    assert!(Some(&*started) >= due.as_str(), "started at {started}, due at {due}");
}

#[test]
fn a_stop_starts_nothing_lets_running_tasks_finish_and_keeps_the_rest() {
    let mut daemon = Daemon::start(&gated("workers = 1"));
    let (running, queued) = (daemon.submit("p", "a"), daemon.submit("p", "b"));
    daemon.wait_started(1);
    daemon.signal(Signal::TERM);
    wait_until("the stop to begin", || daemon.status()["stopping"] == true);
    daemon.write("gate", "");
    assert!(daemon.exit().success());
    assert_eq!(daemon.wait_started(1), ["a"]);
    daemon.serve();
    assert_eq!(daemon.task(&running)["state"], "succeeded");
    assert_eq!(daemon.wait(&queued)["state"], "succeeded");
    assert_eq!(daemon.wait_started(2), ["a", "b"]);
}

#[test]
fn a_task_that_stops_interrupt_loses_no_retry_and_is_no_suspect() {
    let mut daemon =
        Daemon::start(&format!("[service]\nstop_timeout = '1ms'\n{}", gated("workers = 1")));
    let id = daemon.submit("p", "a");
    for starts in 1..=6 {
        daemon.wait_started(starts);
        daemon.restart();
    }
    daemon.write("gate", "");
    let task = daemon.wait(&id);
    assert_eq!((&task["state"], &task["attempts"]), (&json!("succeeded"), &json!(1)));
}

#[test]
fn a_second_signal_ends_even_a_task_that_ignores_sigterm() {
    let stubborn =
        gated("workers = 1\nkill_grace = '1h'").replace("p=$(cat)", "trap \"\" TERM; p=$(cat)");
    let mut daemon = Daemon::start(&format!("[service]\nstop_timeout = '1h'\n{stubborn}"));
    let id = daemon.submit("p", "a");
    daemon.wait_started(1);
    daemon.signal(Signal::INT);
    wait_until("the stop to begin", || daemon.status()["stopping"] == true);
    daemon.signal(Signal::INT);
    assert!(daemon.exit().success());
    daemon.write("gate", "");
    daemon.serve();
    assert_eq!(daemon.wait(&id)["state"], "succeeded");
}

#[test]
fn a_stop_answers_a_submitter_that_is_waiting_for_room() {
    let mut daemon = Daemon::start(&gated("workers = 0\nqueue = 0\nsubmit_timeout = '1h'"));
    let client = daemon.clone();
    let blocked = thread::spawn(move || client.post("/v1/pools/p/tasks", "a"));
    daemon.wait_pool("p", |pool| pool["blocked"] == 1);
    assert!(daemon.stop().success());
    let reply = blocked.join().unwrap();
    daemon.serve();
    assert!(matches!(reply.status, 202 | 503), "{reply:?}");
    assert_eq!(daemon.pool("p")["queued"], u32::from(reply.status == 202));
}

#[test]
fn a_cancel_holds_although_the_daemon_dies_while_the_task_stops() {
    let stubborn =
        gated("workers = 1\nkill_grace = '1h'").replace("p=$(cat)", "trap \"\" TERM; p=$(cat)");
    let mut daemon = Daemon::start(&stubborn);
    let id = daemon.submit("p", "a");
    daemon.wait_started(1);
    daemon.delete(&format!("/v1/tasks/{id}")).expect(202);
    daemon.kill();
    daemon.write("gate", "");
    daemon.serve();
    assert_eq!(daemon.wait(&id)["state"], "cancelled");
    assert_eq!(daemon.wait_started(1), ["a"]);
}

#[test]
fn a_task_that_kills_the_daemon_fails_and_its_neighbour_does_not() {
    // The killer strikes only while the bystander runs, until the two must take turns.
    let mut daemon = Daemon::new("[pools.p]\nworkers = 2\ncommand = ['./task', '{payload}']");
    daemon.script(
        "task",
        r#"echo "$1" >> started
        count() { grep -c "$1" started; }
        until [ -e go ]; do sleep 0.02; done
        if [ "$1" = killer ]; then
            until [ "$(count killer)" -gt 4 ] || [ "$(count bystander)" -ge "$(count killer)" ]; do
                sleep 0.02
            done
            kill -9 $PPID
        elif [ "$(count bystander)" -le 4 ]; then
            sleep 60
        fi"#,
    );
    daemon.serve();
    let (killer, bystander) = (daemon.submit("p", "killer"), daemon.submit("p", "bystander"));
    daemon.write("go", "");
    // The death of the daemon that accepted them is not counted.
    for _ in 0..6 {
        assert_eq!(daemon.exit().code(), None);
        daemon.spawn(daemon.command(&["serve"]));
    }
    daemon.wait_ready();
    assert_eq!(
        daemon.wait(&killer)["error"],
        "the daemon died 5 times in a row while this task ran"
    );
    assert_eq!(daemon.wait(&bystander)["state"], "succeeded");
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
