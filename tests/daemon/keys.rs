//! Keys that flood or are refused, through the real daemon.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use axum::response::{IntoResponse, Response};
use hyper::StatusCode;
use serde_json::json;

use crate::harness::{Daemon, Mock};

fn lines(keys: impl IntoIterator<Item = String>, payload: &str) -> String {
    keys.into_iter().map(|key| format!("{}\n", json!({ "payload": payload, "key": key }))).collect()
}

fn quiet_keys(count: usize) -> String {
    lines((0..count).map(|number| format!("quiet {number}")), "good")
}

fn retry_after(seconds: &str) -> Response {
    (StatusCode::TOO_MANY_REQUESTS, [("retry-after", seconds)]).into_response()
}

#[test]
fn a_refusal_holds_only_its_key_until_hold_by_is_changed() {
    let refusals = Arc::new(AtomicUsize::new(0));
    let refused = refusals.clone();
    let mock =
        Mock::start(move |_, body| match body == "bad" && refused.fetch_add(1, SeqCst) == 0 {
            true => retry_after("3600"),
            false => StatusCode::OK.into_response(),
        });
    let config = |by| format!("[pools.p]\nworkers = 16\nhold_by = '{by}'\nurl = '{}'", mock.url);
    let (daemon, key) = (Daemon::start(&config("key")), "<b>\u{1b}[31m");
    daemon.post("/v1/pools/p/batch", lines([key.into()], "bad")).expect(200);
    daemon.wait_pool("p", |pool| pool["held_key_count"] == 1);
    daemon.post("/v1/pools/p/batch", quiet_keys(100)).expect(200);
    let pool = daemon.wait_pool("p", |pool| pool["totals"]["succeeded"] == 100);
    assert!(pool["hold"].is_null() && pool["limit"] == 16, "{pool}");
    assert_eq!((&pool["held_keys"][0]["key"], refusals.load(SeqCst)), (&json!(key), 1));

    let (shown, escaped) = (daemon.cli(&["status"]).ok(), format!("p: key {key:?}"));
    assert!(
        shown.contains(&format!("{escaped} HELD for")) && shown.contains("Retry-After"),
        "{shown}"
    );
    assert!(shown.contains(&format!("{escaped}: 0 running, 1 queued; waits for hold")), "{shown}");
    daemon.wait_log(&format!("{escaped} held for"));
    assert!(!daemon.get("/metrics").text().contains("<b>"));

    daemon.reconfigure(&config("pool")).expect(200);
    daemon.wait_pool("p", |pool| pool["totals"]["succeeded"] == 101 && pool["held_key_count"] == 0);
}

#[test]
fn a_downstream_that_refuses_every_key_holds_the_pool_and_loses_nothing() {
    let up = Arc::new(AtomicBool::new(false));
    let is_up = up.clone();
    let mock = Mock::start(move |_, _| match is_up.load(SeqCst) {
        true => StatusCode::OK.into_response(),
        false => retry_after("1"),
    });
    let config = format!("[pools.p]\nworkers = 8\nhold_by = 'key'\nurl = '{}'", mock.url);
    let daemon = Daemon::start(&config);
    daemon.post("/v1/pools/p/batch", quiet_keys(300)).expect(200);
    let pool = daemon.wait_pool("p", |pool| pool["hold"]["reason"].to_string().contains("probing"));
    assert!(pool["totals"]["retried"].as_u64() < Some(100), "{pool}");
    up.store(true, SeqCst);
    daemon.wait_pool("p", |pool| pool["totals"]["succeeded"] == 300);
}

#[test]
fn a_key_whose_calls_fail_is_held_and_probed_alone_and_keeps_its_backlog() {
    let up = Arc::new(AtomicBool::new(false));
    let is_up = up.clone();
    let mock = Mock::start(move |_, body| match body != "bad" || is_up.load(SeqCst) {
        true => StatusCode::OK,
        false => StatusCode::SERVICE_UNAVAILABLE,
    });
    let config = format!("[pools.p]\nworkers = 8\nhold_by = 'key'\nurl = '{}'", mock.url);
    let daemon = Daemon::start(&config);
    daemon.post("/v1/pools/p/batch", lines(vec!["broken".into(); 200], "bad")).expect(200);
    let failed = |pool: &serde_json::Value| pool["totals"]["failed"].as_u64().unwrap();
    let pool = daemon.wait_pool("p", |pool| failed(pool) >= 5 && pool["running"] == 0);
    assert!(pool["hold"].is_null() && pool["limit"] == 8, "{pool}");
    assert!(pool["held_keys"][0]["hold"]["reason"].to_string().contains("503"), "{pool}");

    daemon.post("/v1/pools/p/batch", quiet_keys(100)).expect(200);
    let before = failed(&pool);
    daemon.wait_pool("p", |pool| pool["totals"]["succeeded"] == 100 && failed(pool) > before);
    up.store(true, SeqCst);
    let pool = daemon.wait_pool("p", |pool| pool["key_count"] == 0);
    // Five make the hold, seven more were running, and the rest were probes.
    assert!(failed(&pool) <= 18 && pool["held_key_count"] == 0, "{pool}");
}

#[test]
fn a_downstream_that_fails_for_every_key_holds_the_pool() {
    let mock = Mock::start(|_, _| StatusCode::SERVICE_UNAVAILABLE);
    let config = format!("[pools.p]\nworkers = 8\nhold_by = 'key'\nurl = '{}'", mock.url);
    let daemon = Daemon::start(&config);
    daemon.post("/v1/pools/p/batch", quiet_keys(300)).expect(200);
    let pool = daemon.wait_pool("p", |pool| pool["hold"]["reason"].to_string().contains("probing"));
    assert!(pool["totals"]["failed"].as_u64() < Some(30), "{pool}");
}

#[test]
fn lines_of_one_key_keep_to_its_queue_and_evict_none_of_their_own() {
    let daemon = Daemon::start(
        "[pools.p]\nworkers = 1\nqueue_per_key = 3\nwhen_full = 'drop-oldest'\ncommand = ['cat']",
    );
    let input = "a\n".repeat(40);
    assert_eq!(
        daemon.cli_with(&["submit", "p", "--lines", "--wait", "--key=k"], &*input).ok(),
        input
    );
}

#[test]
fn a_full_key_in_a_batch_refuses_only_its_own_later_lines() {
    let daemon = Daemon::start(
        "[pools.p]\nworkers = 0\nqueue = 4\nqueue_per_key = 2\nwhen_full = 'reject'\ncommand = ['true']",
    );
    let keys = ["a", "a", "a", "b", "a", "c", "d", "a"].map(String::from);
    let answers = daemon.post("/v1/pools/p/batch", lines(keys, "x")).lines();
    let codes = Vec::from_iter(answers.iter().map(|line| line["code"].as_str().unwrap_or("id")));
    assert_eq!(codes, ["id", "id", "key_full", "id", "key_full", "id", "full", "full"]);
}

#[test]
fn lines_get_past_a_queue_that_a_stalled_key_has_filled() {
    for (when_full, key) in [("reject", "--key=k"), ("drop-oldest", "--key=k"), ("reject", "--")] {
        let daemon = Daemon::start(&format!(
            "[pools.p]\nworkers = 2\nqueue = 5\nwhen_full = '{when_full}'\ncommand = ['cat']"
        ));
        daemon.cli(&["set", r#"p.keys."a.b".rate_per_key"#, "1/h"]).ok();
        daemon.post("/v1/pools/p/batch", lines(vec!["a.b".into(); 6], "x")).expect(200);
        daemon.wait_pool("p", |pool| pool["queued"] == 5 && pool["running"] == 0);
        let ran = daemon.cli_with(&["submit", "p", "--lines", "--wait", key], "a\nb\nc\n");
        assert_eq!(ran.ok(), "a\nb\nc\n");
    }
}

#[test]
fn quiet_keys_get_in_beside_a_flood_under_each_policy_and_after_a_restart() {
    for (when_full, status) in [("block", 429), ("reject", 429), ("drop-oldest", 202)] {
        let config = |more| {
            format!(
                "[pools.p]\nworkers = 0\nqueue = 50\nwhen_full = '{when_full}'\n\
                 submit_timeout = '20ms'\ncommand = ['true']\n{more}"
            )
        };
        let mut daemon = Daemon::start(&config(""));
        daemon.post("/v1/pools/p/batch", lines(vec!["flood".into(); 50], "x")).expect(200);
        daemon.reconfigure(&config("queue_per_key = 10")).expect(200);
        daemon.restart();
        let answer = daemon.post("/v1/pools/p/tasks?key=flood", "x").expect(status).text();
        let cause = r#"key \"flood\" is full: its queued tasks are at queue_per_key"#;
        assert!(status == 202 || answer.contains(cause), "{answer}");

        let answers = daemon.post("/v1/pools/p/batch", quiet_keys(40)).lines();
        assert!(answers.iter().all(|answer| answer["id"].is_string()), "{answers:?}");
        let pool = daemon.pool("p");
        assert_eq!((&pool["queued"], &pool["key_count"]), (&json!(90), &json!(41)));
        assert_eq!(
            (&pool["keys"][0]["key"], &pool["keys"][0]["queued"]),
            (&json!("flood"), &json!(50))
        );
    }
}

#[test]
fn one_key_cannot_take_all_of_backlog_size() {
    let daemon = Daemon::start(
        "[service]\nbacklog_size = '2MiB'\n[pools.p]\nworkers = 0\nfair_keys = true\ncommand = ['true']",
    );
    let payload = "x".repeat(100_000);
    let mut answers = (0..30).map(|_| daemon.post("/v1/pools/p/tasks?key=flood", &payload));
    let refusal = answers.find(|answer| answer.json()["code"] == "full").unwrap().text();
    assert!(refusal.contains("their share of backlog_size"), "{refusal}");
    (0..4).for_each(|_| drop(daemon.submit_with("p", "key=quiet", &payload)));
}

#[test]
fn a_shared_pool_is_refused_each_setting_for_keys_with_the_reason() {
    for setting in [
        "queue_per_key = 1",
        "rate_per_key = '1/s'",
        "keys.a.per_key = 1",
        "fair_keys = true",
        "hold_by = 'key'",
    ] {
        let daemon = Daemon::new(&format!(
            "[nats]\nurl = 'nats://127.0.0.1:1'\n[pools.p]\nworkers = 1\nshared = true\n\
             command = ['true']\n{setting}"
        ));
        let (said, name) =
            (daemon.cli(&["check"]).stderr, setting.split([' ', '.']).next().unwrap());
        assert!(said.contains(&format!("pools.p.{name} ")) && said.contains("a shared"), "{said}");
    }
}
