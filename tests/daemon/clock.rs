//! Steps of the wall clock.

use crate::harness::{Daemon, HOTPOOL, wait_until};

/// Starts the daemon under a wall clock that is off by the file `offset`.
fn serve_with_offset(daemon: &mut Daemon, offset: &str) {
    daemon.write("offset", offset);
    let mut command = daemon.program(HOTPOOL);
    command.arg("serve").env("LD_PRELOAD", "/usr/$LIB/faketime/libfaketimeMT.so.1");
    command.env("FAKETIME_TIMESTAMP_FILE", daemon.path("offset"));
    command.env("FAKETIME_NO_CACHE", "1").env("FAKETIME_DONT_FAKE_MONOTONIC", "1");
    daemon.spawn(command);
    daemon.wait_ready();
}

#[test]
#[ignore = "needs libfaketime"]
fn a_step_back_while_the_daemon_is_down_lengthens_no_delay() {
    let config = |workers| format!("[pools.p]\nworkers = {workers}\ncommand = ['true']");
    let mut daemon = Daemon::new(&config(0));
    serve_with_offset(&mut daemon, "+1h");
    let id = daemon.submit_with("p", "delay=200ms", "");
    assert!(daemon.stop().success());
    daemon.write("pool.toml", config(1));
    daemon.serve();
    assert_eq!(daemon.wait(&id)["state"], "succeeded");
}

#[test]
#[ignore = "needs libfaketime"]
fn a_leap_of_a_year_while_the_daemon_is_down_deletes_nothing() {
    let mut daemon = Daemon::start("[pools.p]\nworkers = 1\ncommand = ['cat']");
    let id = daemon.submit_with("p", "wait=60s", "a");
    assert!(daemon.stop().success());
    serve_with_offset(&mut daemon, "+365d");
    // Retention has its first turn before the journal's second commit.
    let later = daemon.task(&daemon.submit_with("p", "wait=60s", "b"));
    let year = |task: &serde_json::Value| task["ended_at"].as_str().unwrap()[..4].to_owned();
    assert!(year(&daemon.task(&id)) < year(&later));
}

#[test]
#[ignore = "needs libfaketime"]
fn a_step_back_of_an_hour_stretches_no_timeout_backoff_or_rate() {
    let mut daemon = Daemon::new(
        "[pools.p]\nworkers = 1\nrate = '1/s'\ntimeout = '500ms'\nretries = 2\n\
         backoff = { min = '500ms', max = '500ms' }\ncommand = ['sleep', '600']",
    );
    serve_with_offset(&mut daemon, "+0");
    let id = daemon.submit("p", "");
    wait_until("the first attempt", || daemon.task(&id)["attempts"] != 0);
    daemon.write("offset", "-1h");
    let task = daemon.wait(&id);
    assert!(task["error"] == "timed out after 500ms" && task["attempts"] == 3, "{task}");
    assert!(task["ended_at"].as_str() < task["accepted_at"].as_str(), "no step was made: {task}");
}
