//! A downstream in trouble, through the real daemon. The policy's simulator has the long runs.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread::sleep;
use std::time::Duration;

use hyper::StatusCode;
use serde_json::Value;

use crate::harness::{Daemon, Mock, PATIENCE, Signal, wait_until};

/// A pool `p` with these settings, which starts on a whole backlog.
fn start(settings: &str, workers: usize, payloads: &[(&str, usize)]) -> Daemon {
    let config = |workers| format!("[pools.p]\nworkers = {workers}\n{settings}");
    let daemon = Daemon::start(&config(0));
    let line = |(payload, count): &(&str, usize)| {
        format!("{{\"payload\":\"{payload}\"}}\n").repeat(*count)
    };
    daemon.post("/v1/pools/p/batch", payloads.iter().map(line).collect::<String>()).expect(200);
    daemon.reconfigure(&config(workers)).expect(200);
    daemon
}

/// The totals, once every task has ended.
fn drained(daemon: &Daemon) -> Value {
    daemon.get(&format!("/v1/pools/p?wait={}s", PATIENCE.as_secs())).json()["totals"].take()
}

/// Answers with `status` until the flag is set.
fn down_with(status: StatusCode) -> (Mock, Arc<AtomicBool>) {
    let up = Arc::new(AtomicBool::new(false));
    let is_up = up.clone();
    (Mock::start(move |_, _| if is_up.load(SeqCst) { StatusCode::OK } else { status }), up)
}

#[test]
fn refusals_hold_the_pool_fail_nothing_and_show_in_the_log_and_the_status() {
    for status in [StatusCode::TOO_MANY_REQUESTS, StatusCode::REQUEST_TIMEOUT] {
        let (mock, up) = down_with(status);
        let daemon = start(&format!("url = '{}'", mock.url), 8, &[("x", 200)]);
        daemon.wait_log(&format!("p: held: HTTP {status}"));
        let shown = daemon.cli(&["status"]).ok();
        assert!(shown.contains("p: HELD") && shown.contains("the backlog is kept"), "{shown}");
        up.store(true, SeqCst);
        assert_eq!(drained(&daemon)["succeeded"], 200);
        daemon.wait_log("p: no longer held");
    }
}

#[test]
fn the_limit_follows_a_downstream_that_takes_only_a_few_at_once() {
    let (busy, open) = (AtomicUsize::new(0), Arc::new(AtomicBool::new(false)));
    let is_open = open.clone();
    let mock = Mock::start(move |_, _| {
        if !is_open.load(SeqCst) && busy.fetch_add(1, SeqCst) >= 3 {
            return StatusCode::TOO_MANY_REQUESTS;
        }
        wait_until("the test to look", || is_open.load(SeqCst));
        StatusCode::OK
    });
    let daemon = start(&format!("url = '{}'", mock.url), 16, &[("x", 100)]);
    let pool = daemon.wait_pool("p", |pool| pool["limit"] == 3);
    assert_eq!(pool["limited_by"]["owner"], "downstream");
    let shown = daemon.cli(&["status"]).ok();
    assert!(shown.contains("LIMITED to 3 of 16 workers by the downstream: HTTP 429"), "{shown}");
    daemon.wait_log("p: limit lowered to");
    open.store(true, SeqCst);
    assert_eq!(drained(&daemon)["succeeded"], 100);
}

#[test]
fn timeouts_and_a_commands_tempfail_are_an_outage() {
    for (script, cause) in
        [("sleep 300", "timed out after 1s"), ("exit 75", "exited with status 75")]
    {
        let settings = format!("timeout = '1s'\ncommand = ['sh', '-c', '[ -e up ] || {script}']");
        let daemon = start(&settings, 8, &[("x", 100)]);
        daemon.wait_log(&format!("p: held: {cause}"));
        daemon.wait_log(&format!("failed: {cause}"));
        daemon.wait_pool("p", |pool| pool["advice"].to_string().contains(cause));
        daemon.write("up", "");
        let totals = drained(&daemon);
        assert!(totals["succeeded"].as_u64() > Some(80), "{totals}");
    }
}

#[test]
fn with_health_an_outage_costs_no_task_after_the_first_wave() {
    let (mock, up) = down_with(StatusCode::INTERNAL_SERVER_ERROR);
    let (checks, is_up) = (Arc::new(AtomicUsize::new(0)), up.clone());
    let checked = checks.clone();
    let health = Mock::start(move |headers, _| {
        checked.fetch_add(usize::from(!headers.contains_key("authorization")), SeqCst);
        if is_up.load(SeqCst) { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }
    });
    let settings =
        format!("url = '{}'\nhealth = '{}'\nheaders.authorization = 'hush'", mock.url, health.url);
    let daemon = start(&settings, 1, &[("x", 50)]);
    wait_until("checks that carry no secret of the pool's", || checks.load(SeqCst) >= 3);
    let reason = daemon.pool("p")["hold"]["reason"].to_string();
    assert!(reason.contains("health check, which gives: HTTP 503"), "{reason}");
    up.store(true, SeqCst);
    let totals = drained(&daemon);
    assert!(totals["failed"] == 5 && totals["succeeded"] == 45, "{totals}");
}

#[test]
fn a_script_that_ran_and_then_missed_a_program_is_not_run_again() {
    let daemon = Daemon::start("[pools.p]\nworkers = 0\ncommand = ['true']");
    daemon.write("draft", "#!/usr/bin/env sh\necho ran >> runs\nenv nosuchsh\n");
    assert!(daemon.program("install").args(["draft", "job"]).status().unwrap().success());
    let ids = [daemon.submit("p", ""), daemon.submit("p", "")];
    daemon.reconfigure("[pools.p]\nworkers = 1\ncommand = ['./job']").expect(200);
    ids.iter().for_each(|id| assert_eq!(daemon.wait(id)["state"], "failed"));
    assert_eq!(daemon.read("runs"), "ran\nran\n");
}

#[test]
fn an_interpreter_that_goes_missing_holds_the_pool_and_fails_nothing() {
    let mut daemon = Daemon::new("");
    std::fs::create_dir(daemon.path("bin")).unwrap();
    let install = |daemon: &Daemon| std::os::unix::fs::symlink("/bin/sh", daemon.path("bin/node"));
    install(&daemon).unwrap();
    daemon.script("job", "");
    assert!(
        daemon
            .program("sed")
            .args(["-i", "1c#!/usr/bin/env node", "job"])
            .status()
            .unwrap()
            .success()
    );
    let path = daemon.path("bin");
    daemon.write(
        "pool.toml",
        format!("[pools.p]\nworkers = 4\ncommand = ['./job']\nenv.PATH = {path:?}"),
    );
    daemon.serve();
    assert_eq!(daemon.wait(&daemon.submit("p", ""))["state"], "succeeded");
    std::fs::remove_file(daemon.path("bin/node")).unwrap();
    daemon.post("/v1/pools/p/batch", "{\"payload\":\"\"}\n".repeat(50)).expect(200);
    daemon.wait_log("held: cannot start ./job: its #! line needs node, which is not on PATH");
    install(&daemon).unwrap();
    assert_eq!(drained(&daemon)["succeeded"], 51);
}

#[test]
fn a_task_that_ends_while_the_daemon_is_frozen_has_not_timed_out() {
    let wait = "echo >> started; until [ -e gate ]; do sleep 0.02; done";
    let mut daemon = Daemon::new("");
    let (started, gate) = (daemon.path("called"), daemon.path("gate"));
    let mock = Mock::start(move |_, _| {
        std::fs::write(&started, "").unwrap();
        wait_until("the gate", || gate.exists());
    });
    let reply = r#"id=${line#*'"id":"'}; echo "{\"id\":\"${id%%'"'*}\"}""#;
    daemon.script(
        "worker",
        &format!("echo '{{\"ready\":true}}'; read -r line; {wait}; {reply}; cat"),
    );
    let pools = [
        ("command", format!("['sh', '-c', '{wait}']")),
        ("process", "['./worker']".into()),
        ("url", format!("'{}'", mock.url)),
    ];
    let table = |(kind, value): &(&str, String)| {
        format!("[pools.{kind}]\nworkers = 1\ntimeout = '3s'\n{kind} = {value}\n")
    };
    daemon.write("pool.toml", pools.iter().map(table).collect::<String>());
    daemon.serve();
    let ids = pools.map(|(kind, _)| daemon.submit(kind, ""));
    daemon.wait_started(2);
    wait_until("the call", || daemon.path("called").exists());
    daemon.signal(Signal::STOP);
    daemon.write("gate", "");
    // The freeze must outlast the timeout.
    sleep(Duration::from_millis(3500));
    daemon.signal(Signal::CONT);
    for id in ids {
        assert_eq!(daemon.wait(&id)["state"], "succeeded");
    }
}

#[test]
fn a_workers_own_error_reaches_the_task_and_neither_the_log_nor_the_status() {
    let mut daemon = Daemon::new("[pools.p]\nworkers = 1\nprocess = ['./worker']");
    let reply = r#"id=${line#*'"id":"'}; echo "{\"id\":\"${id%%'"'*}\",\"error\":\"card 4242\"}""#;
    daemon.script(
        "worker",
        &format!("echo '{{\"ready\":true}}'; while read -r line; do {reply}; done"),
    );
    daemon.serve();
    assert_eq!(daemon.wait(&daemon.submit("p", ""))["error"], "card 4242");
    daemon.wait_log("failed: the worker reported an error");
    daemon.wait_pool("p", |pool| pool["advice"].to_string().contains("the worker reported"));
    assert!(!format!("{}{}", daemon.log(), daemon.status()).contains("card"));
}

#[test]
fn a_tasks_own_timeout_counts_towards_an_outage_only_if_it_is_at_least_the_pools() {
    let pool =
        |name, rest| format!("[pools.{name}]\nworkers = 1\ncommand = ['sleep', '300']\n{rest}\n");
    let pools = [("none", ""), ("longer", "timeout = '1h'"), ("same", "timeout = '20ms'")];
    let daemon = Daemon::start(&pools.map(|(name, rest)| pool(name, rest)).concat());
    let ids = pools.map(|(name, _)| [(); 8].map(|()| daemon.submit_with(name, "timeout=20ms", "")));
    daemon.wait_log("same: held: timed out");
    assert!(ids[..2].concat().iter().all(|id| daemon.wait(id)["error"] == "timed out after 20ms"));
    assert!(!daemon.log().contains("none: held") && !daemon.log().contains("longer: held"));
}

#[test]
fn a_restart_in_an_outage_keeps_the_hold() {
    let (mock, up) = down_with(StatusCode::INTERNAL_SERVER_ERROR);
    let daemon = start(&format!("url = '{}'", mock.url), 1, &[("x", 50)]);
    let failed = |pool: &Value| pool["totals"]["failed"].as_u64().unwrap();
    // After five failures and three probes, the next is 4 s away.
    let before = failed(&daemon.wait_pool("p", |pool| failed(pool) >= 8));
    daemon.cli(&["reload", "--restart", "p"]).ok();
    let pool = daemon.wait_pool("p", |pool| failed(pool) > before && !pool["hold"].is_null());
    assert!(failed(&pool) <= before + 2 && !daemon.log().contains("no longer held"), "{pool}");
    up.store(true, SeqCst);
    daemon.cli(&["reload", "--restart", "p"]).ok();
    assert!(drained(&daemon)["succeeded"].as_u64() >= Some(48 - before));
}

#[test]
fn a_restart_keeps_the_hold_on_a_key_that_fails() {
    let (mock, up) = down_with(StatusCode::INTERNAL_SERVER_ERROR);
    let daemon = start(&format!("url = '{}'\nhold_by = 'key'", mock.url), 1, &[]);
    daemon.post("/v1/pools/p/batch", "{\"payload\":\"x\",\"key\":\"a\"}\n".repeat(50)).expect(200);
    let failed = |pool: &Value| pool["totals"]["failed"].as_u64().unwrap();
    let before = failed(&daemon.wait_pool("p", |pool| failed(pool) >= 8));
    daemon.cli(&["reload", "--restart", "p"]).ok();
    let pool = daemon.wait_pool("p", |pool| failed(pool) > before && pool["held_key_count"] == 1);
    assert!(failed(&pool) <= before + 2, "{pool}");
    up.store(true, SeqCst);
    daemon.cli(&["reload", "--restart", "p"]).ok();
    assert!(drained(&daemon)["succeeded"].as_u64() >= Some(48 - before));
}
