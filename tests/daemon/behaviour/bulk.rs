//! Cancelling, retrying and waiting for all the tasks that match a filter.

use std::process::{Child, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use super::backend::{BROKEN, Backend, Fixture, gated, pool, stubborn};
use crate::harness::{Ran, wait_until};

on_both_backends! {
    a_retry_just_after_a_pause_fills_the_queue_exactly_and_counts_no_refusal,
    a_bulk_cancel_leaves_no_task_that_keeps_changing_its_state,
    a_bulk_cancel_takes_only_what_matches_and_outlives_a_kill,
    a_pool_that_has_left_the_file_can_be_cancelled,
    a_retry_of_more_than_the_queue_holds_takes_each_task_once,
    a_retry_that_may_not_wait_takes_what_fits,
    a_retry_that_finds_no_room_says_how_many_are_left,
    the_cli_alone_says_which_inputs_of_a_run_failed_and_reruns_only_those,
    a_run_that_is_repeated_after_a_cancel_says_how_to_run_its_lines,
}

fn labelled(label: &str, count: usize) -> Vec<Value> {
    Vec::from_iter(
        (0..count).map(|n| json!({ "payload": format!("{label}{n}"), "labels": [label] })),
    )
}

/// Runs the command that an earlier one has advised after these words.
#[track_caller]
fn follow_advice(daemon: &Fixture, earlier: &Ran, words: &str) -> Ran {
    let line = earlier.stderr.lines().find(|line| line.contains(words));
    let (_, command) = line.and_then(|line| line.split_once(": hotpool ")).expect(&earlier.stderr);
    daemon.cli(&Vec::from_iter(command.split(' ')))
}

fn a_bulk_cancel_leaves_no_task_that_keeps_changing_its_state(backend: Backend) {
    let settings = "workers = 4\nretries = 100000\nbackoff = { min = '1ms', max = '20ms' }";
    let daemon = backend.start(&pool(settings, BROKEN));
    daemon.submit_all(labelled("a", 300));
    daemon.wait_pool("p", |pool| pool["totals"]["retried"].as_u64() > Some(20));
    assert_eq!(daemon.cli(&["cancel", "--pool", "p"]).ok(), "300 tasks cancelled\n");
    assert_eq!((daemon.count("state=cancelled"), daemon.count("")), (300, 300));
}

fn a_bulk_cancel_takes_only_what_matches_and_outlives_a_kill(backend: Backend) {
    let mut daemon = backend.start(&stubborn());
    let running = daemon.submit_with("p", "label=a", "running");
    daemon.wait_started(1);
    daemon.wait_state(&running, "running");
    let others =
        [labelled("a", 20), labelled("b", 5)].map(|lines| daemon.submit_all(lines))[1].clone();
    let done = daemon.post("/v1/pools/p/cancel?label=a", "").expect(200).json();
    assert_eq!(done, json!({ "cancelled": 20, "stopping": 1 }));
    daemon.kill();
    daemon.write("gate", "");
    daemon.serve();
    assert_eq!(daemon.wait(&running)["state"], "cancelled");
    daemon.cli(&["wait", "--label", "b"]).ok();
    assert!(others.iter().all(|id| daemon.task(id)["state"] == "succeeded"));
    assert_eq!(daemon.wait_started(6), ["running", "b0", "b1", "b2", "b3", "b4"]);
    assert_eq!(daemon.cli(&["wait", "--label", "a"]).code, Some(1));
    assert_eq!(daemon.cli(&["wait", "--label", "mistyped"]).code, Some(65));
}

fn a_pool_that_has_left_the_file_can_be_cancelled(backend: Backend) {
    let mut daemon = backend.start(&gated("workers = 0"));
    daemon.submit_all([labelled("a", 3), labelled("b", 2)].concat());
    daemon.reconfigure(&gated("workers = 0").replace("pools.p", "pools.other"));
    // After a restart, a daemon knows only the shared pools that its file names.
    if backend == Backend::Journal {
        daemon.restart();
    } else {
        wait_until("the pool to be shown as left", || daemon.status()["orphaned"][0]["tasks"] == 5);
    }
    assert_eq!(daemon.cli(&["cancel", "--label", "a"]).ok(), "3 tasks cancelled\n");
    assert_eq!(daemon.cli(&["cancel", "--pool", "p"]).ok(), "2 tasks cancelled\n");
    assert_eq!(daemon.count("pool=p&state=cancelled"), 5);
    daemon.post("/v1/pools/never/cancel", "").expect(404);
}

fn a_retry_of_more_than_the_queue_holds_takes_each_task_once(backend: Backend) {
    let file = |queue| pool(&format!("workers = 2\nqueue = {queue}\nwhen_full = 'reject'"), BROKEN);
    let daemon = backend.start(&file(100));
    daemon.submit_all([labelled("a", 40), labelled("b", 3)].concat());
    wait_until("all to fail", || daemon.count("state=failed") == 43);
    daemon.reconfigure(&file(3));
    // They fail again while the rest wait their turn.
    let (mut retried, mut after) = (0, String::new());
    wait_until("the retry to end", || {
        let done = daemon.post(&format!("/v1/pools/p/retry?label=a&wait=1s{after}"), "");
        let done = done.expect(200).json();
        retried += done["retried"].as_u64().unwrap();
        assert_eq!(done["remaining"], 40 - retried);
        after = format!("&after={}", done["next"].as_str().unwrap_or_default());
        done["next"].is_null()
    });
    daemon.wait_pool("p", |pool| pool["totals"]["failed"] == 83);
    daemon.write("fixed", "");
    let outputs = daemon.cli(&["retry", "--failed", "p", "--label", "a", "--wait"]).ok();
    assert_eq!((outputs.lines().count(), daemon.count("state=failed")), (40, 3));
}

fn a_retry_just_after_a_pause_fills_the_queue_exactly_and_counts_no_refusal(backend: Backend) {
    let daemon = backend.start(&pool("workers = 1", BROKEN));
    daemon.submit_all(labelled("a", 6));
    wait_until("all to fail", || daemon.count("state=failed") == 6);
    daemon.reconfigure(&pool("workers = 0\nqueue = 2", BROKEN));
    let done = daemon.post("/v1/pools/p/retry?wait=3s", "").expect(200).json();
    assert_eq!([&done["retried"], &done["remaining"]], [2, 4]);
    assert_eq!(daemon.pool("p")["totals"]["rejected"], 0);
}

fn a_retry_that_may_not_wait_takes_what_fits(backend: Backend) {
    let daemon = backend.start(&gated("workers = 0"));
    daemon.submit_all(labelled("a", 8));
    daemon.cli(&["cancel", "--pool", "p"]).ok();
    daemon.reconfigure(&gated("workers = 0\nqueue = 5"));
    let done = daemon.post("/v1/pools/p/retry?state=cancelled&wait=0s", "").expect(200).json();
    assert_eq!([&done["retried"], &done["remaining"]], [5, 3]);
}

fn a_retry_that_finds_no_room_says_how_many_are_left(backend: Backend) {
    let daemon = backend.start(&gated("workers = 0"));
    daemon.submit_all(labelled("a", 8));
    daemon.cli(&["cancel", "--pool", "p"]).ok();
    daemon.reconfigure(&gated("workers = 0\nqueue = 3\nsubmit_timeout = '1h'"));
    let none = daemon.cli(&["retry", "--pool", "p"]);
    assert!(none.stderr.contains("--state cancelled,dropped,expired retries 8 tasks"), "{none:?}");
    let ran = daemon.cli(&["retry", "--pool", "p", "--state", "cancelled"]);
    assert_eq!((ran.code, &*ran.stdout), (Some(75), "3 tasks queued again\n"));
    assert!(ran.stderr.contains("no room for 5 more"), "{ran:?}");
}

fn the_cli_alone_says_which_inputs_of_a_run_failed_and_reruns_only_those(backend: Backend) {
    let script = r#"f=$(cat); echo "$f" >> runs; grep -q sound "$f" || { echo "$f: corrupt header" >&2; echo no images >&2; exit 1; }"#;
    let daemon =
        backend.start(&pool("workers = 2", &format!("command = ['sh', '-c', '{script}']")));
    let names = Vec::from_iter((0..30).map(|n| format!("image {n}.png")));
    for (n, name) in names.iter().enumerate() {
        daemon.write(name, if n % 10 == 7 { "noise" } else { "sound" });
    }
    daemon.write("other.png", "noise");
    assert_eq!(daemon.cli_with(&["submit", "p", "--lines", "--wait"], "other.png").code, Some(1));
    let run = daemon.cli_with(&["submit", "p", "--lines", "--wait"], names.join("\n"));
    assert_eq!(run.code, Some(1));

    // Nothing that the run printed is needed: the list has its label.
    let failed = daemon.cli(&["list", "--state", "failed"]).ok();
    let newest = failed.lines().nth(1).unwrap();
    let label = newest.split(' ').find(|word| word.starts_with("run-")).unwrap();
    let listed = daemon.cli(&["list", "--label", label, "--state", "failed"]).ok();
    assert_eq!(listed.lines().count(), 1 + 3);
    assert_eq!(follow_advice(&daemon, &run, "to list").ok().lines().count(), 1 + 3);
    let corrupt = ["image 17.png", "image 27.png", "image 7.png"];
    for name in corrupt {
        let row = listed.lines().find(|row| row.contains(&format!("  {name}  "))).expect(&listed);
        assert!(row.ends_with("corrupt header … no images"), "{row}");
        daemon.write(name, "sound");
    }
    daemon.write("runs", "");
    daemon.cli(&["retry", "--label", label, "--wait"]).ok();
    let runs = daemon.read("runs");
    assert_eq!(Vec::from_iter(std::collections::BTreeSet::from_iter(runs.lines())), corrupt);
    daemon.cli(&["wait", "--label", label]).ok();
    assert_eq!(daemon.count("state=failed"), 1);
}

fn a_run_that_is_repeated_after_a_cancel_says_how_to_run_its_lines(backend: Backend) {
    let daemon = backend.start(&gated("workers = 0"));
    let submit =
        || daemon.cli_with(&["submit", "p", "--lines", "--idempotency-key", "k"], "a\nb\n");
    let ids = submit().ok();
    assert_eq!(submit().ok(), ids);
    daemon.cli(&["cancel", "--pool", "p"]).ok();
    let again = submit();
    assert_eq!((again.code, &again.stdout), (Some(1), &ids));
    assert!(again.stderr.contains("2 lines had ended without success"), "{again:?}");
    daemon.write("gate", "");
    daemon.reconfigure(&gated("workers = 1"));
    let outputs = follow_advice(&daemon, &again, "to run those again").ok();
    assert_eq!(std::collections::BTreeSet::from_iter(outputs.lines()), ["a", "b"].into());
    assert_eq!(submit().ok(), ids);
}

#[test]
fn a_retry_in_every_pool_passes_over_one_that_is_being_removed() {
    let kept = pool("workers = 1", BROKEN);
    let leaving = gated("workers = 1").replace("pools.p", "pools.a");
    let daemon = Backend::Journal.start(&format!("{kept}\n{leaving}"));
    daemon.wait(&daemon.submit_with("p", "label=x", ""));
    daemon.wait_state(&daemon.submit("a", ""), "running");
    daemon.reconfigure(&kept);
    assert_eq!(daemon.cli(&["retry", "--label", "x"]).ok(), "1 task queued again\n");
}

#[test]
fn a_cancel_in_every_pool_does_not_wait_for_one_before_it_reaches_the_next() {
    let slow = stubborn().replace("pools.p", "pools.a");
    let daemon = Backend::Journal.start(&format!("{}\n{slow}", gated("workers = 0")));
    let running = daemon.submit_with("a", "label=x", "");
    daemon.wait_started(1);
    let queued = daemon.submit_with("p", "label=x", "");
    std::thread::scope(|scope| {
        let cancel = scope.spawn(|| daemon.cli(&["cancel", "--label", "x"]).ok());
        daemon.wait_state(&queued, "cancelled");
        assert_eq!(daemon.task(&running)["state"], "running");
        daemon.write("gate", "");
        assert!(!cancel.join().unwrap().contains("still within kill_grace"));
    });
}

#[test]
fn a_filter_in_the_body_does_not_retry_everything() {
    let daemon = Backend::Journal.start(&pool("workers = 1", BROKEN));
    daemon.wait(&daemon.submit("p", ""));
    daemon.post("/v1/pools/p/retry", "label=x").expect(400);
    assert_eq!(daemon.post("/v1/pools/p/retry", "{}").expect(200).json()["retried"], 1);
}

#[test]
fn a_filter_that_reaches_no_task_is_not_a_success() {
    let daemon = Backend::Journal.start(&pool("workers = 1", BROKEN));
    daemon.wait(&daemon.submit_with("p", "label=x", ""));
    for verb in ["cancel", "retry", "wait"] {
        for flag in ["--label", "--key"] {
            assert_eq!(daemon.cli(&[verb, flag, "typo"]).code, Some(65), "{verb} {flag}");
        }
    }
    assert_eq!(daemon.cli(&["cancel", "--label", "x"]).ok(), "0 tasks cancelled\n");
    daemon.reconfigure(&gated("workers = 1").replace("pools.p", "pools.q"));
    let ran = daemon.cli(&["retry", "--label", "x"]);
    assert!(ran.code == Some(65) && ran.stderr.contains("pool p match too"), "{ran:?}");
}

/// Starts `retry --wait` for six tasks that will succeed, of which the pool has room for two.
fn retry_that_waits_for_room() -> (Fixture, Child) {
    let daemon = Backend::Journal.start(&pool("workers = 1", BROKEN));
    daemon.submit_all(labelled("a", 6));
    wait_until("all to fail", || daemon.count("state=failed") == 6);
    daemon.write("fixed", "");
    daemon.reconfigure(&pool("workers = 0\nqueue = 2", BROKEN));
    let mut command = daemon.command(&["retry", "--label", "a", "--wait"]);
    let retry = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    daemon.wait_pool("p", |pool| pool["queued"] == 2);
    (daemon, retry)
}

#[test]
fn a_retry_goes_on_after_a_restart() {
    let (mut daemon, retry) = retry_that_waits_for_room();
    daemon.kill();
    daemon.save(&pool("workers = 1\nqueue = 2", BROKEN));
    daemon.serve();
    let ended = retry.wait_with_output().unwrap();
    assert!(ended.status.success(), "{ended:?}");
    assert_eq!(daemon.count("state=succeeded"), 6);
}

#[test]
fn a_retry_that_is_interrupted_says_how_far_it_came() {
    let (_daemon, retry) = retry_that_waits_for_room();
    kill_process(Pid::from_child(&retry), Signal::INT).unwrap();
    let ended = retry.wait_with_output().unwrap();
    let said = String::from_utf8_lossy(&ended.stderr);
    assert!(said.contains("2 tasks queued again") && said.contains("4 not yet"), "{said}");
    assert_eq!(ended.status.code(), Some(130));
}
