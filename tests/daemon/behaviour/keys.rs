//! The limits on keys, and keys that flood or are refused.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use axum::response::{IntoResponse, Response};
use hyper::StatusCode;
use serde_json::{Value, json};

use super::backend::{BROKEN, Backend, CAT, TASKS, gated, pool};
use crate::harness::Mock;

on_both_backends! {
    a_refusal_holds_only_its_key_until_hold_by_is_changed,
    a_downstream_that_refuses_every_key_holds_the_pool_and_loses_nothing,
    a_key_whose_calls_fail_is_held_and_probed_alone_and_keeps_its_backlog,
    a_downstream_that_fails_for_every_key_holds_the_pool,
    a_full_key_in_a_batch_refuses_only_its_own_later_lines,
    a_key_at_its_cap_waits_in_order_while_others_go_on_and_a_save_raises_it,
    a_cap_that_is_saved_later_holds_for_the_tasks_that_wait,
    a_task_that_backs_off_keeps_its_keys_place_until_it_ends,
    a_key_that_has_spent_its_burst_waits_alone_until_its_rate_is_raised,
    keys_take_turns_and_each_keeps_its_order,
    a_submitter_that_waits_for_its_keys_room_holds_up_no_other,
}

pub fn lines(keys: impl IntoIterator<Item = String>, payload: &str) -> String {
    keys.into_iter().map(|key| format!("{}\n", json!({ "payload": payload, "key": key }))).collect()
}

pub fn quiet_keys(count: usize) -> String {
    lines((0..count).map(|number| format!("quiet {number}")), "good")
}

pub fn retry_after(seconds: &str) -> Response {
    (StatusCode::TOO_MANY_REQUESTS, [("retry-after", seconds)]).into_response()
}

/// Tasks whose payloads are their key and their number.
pub fn keyed(key: &str, count: usize) -> impl Iterator<Item = Value> {
    (0..count).map(move |n| json!({ "payload": format!("{key}{n}"), "key": key }))
}

fn sorted(mut all: Vec<String>) -> Vec<String> {
    all.sort();
    all
}

fn a_key_at_its_cap_waits_in_order_while_others_go_on_and_a_save_raises_it(backend: Backend) {
    let daemon = backend.start(&gated("workers = 8\nper_key = 1\nkeys.big.per_key = 2"));
    let ids = daemon.submit_all(keyed("a", 20));
    daemon.wait_started(1);
    daemon.submit_all(keyed("big", 3));
    daemon.wait_started(3);
    daemon.submit("p", "plain");
    assert_eq!(sorted(daemon.wait_started(4)), ["a0", "big0", "big1", "plain"]);
    let pool =
        daemon.wait_pool("p", |pool| pool["keys"][0]["queued"] == 19 && pool["queued"] == 20);
    assert_eq!([&pool["keys"][0]["key"], &pool["keys"][0]["waits_for"]], ["a", "per_key"]);

    daemon.cancel(&ids[1]).expect(200);
    daemon.cancel(&ids[0]);
    assert_eq!(daemon.wait_started(5)[4], "a2");
    daemon.reconfigure(&gated("workers = 8\nper_key = 2"));
    assert_eq!(daemon.wait_started(6)[5], "a3");
    daemon.reconfigure(&gated("workers = 8"));
    daemon.write("gate", "");
    assert_eq!(daemon.wait(&ids[19])["state"], "succeeded");
}

fn a_cap_that_is_saved_later_holds_for_the_tasks_that_wait(backend: Backend) {
    let daemon = backend.start(&gated("workers = 0"));
    daemon.submit_all(keyed("a", 20).chain(keyed("b", 1)));
    daemon.reconfigure(&gated("workers = 4\nper_key = 1"));
    let started = sorted(daemon.wait_started(2));
    assert!(started.len() == 2 && started[1] == "b0", "{started:?}");
    daemon.write("gate", "");
    daemon.wait_pool("p", |pool| pool["totals"]["succeeded"] == 21);
}

fn a_task_that_backs_off_keeps_its_keys_place_until_it_ends(backend: Backend) {
    let settings = "workers = 4\nper_key = 1\nretries = 1\nbackoff = { min = '1h', max = '1h' }";
    let daemon = backend.start(&pool(settings, BROKEN));
    let ids = daemon.submit_all(keyed("a", 2));
    daemon.wait_state(&ids[0], "scheduled");
    daemon.write("fixed", "");
    daemon.wait(&daemon.submit_with("p", "key=b", ""));
    assert_eq!(daemon.task(&ids[1])["state"], "queued");
    daemon.cancel(&ids[0]).expect(200);
    daemon.retry(&ids[0]).expect(202);
    assert!(ids.iter().all(|id| daemon.wait(id)["state"] == "succeeded"));
}

fn a_key_that_has_spent_its_burst_waits_alone_until_its_rate_is_raised(backend: Backend) {
    let file =
        |rate| pool(&format!("workers = 1\nrate_per_key = '{rate}'\nburst_per_key = 2"), CAT);
    let daemon = backend.start(&file("1/h"));
    let ids = daemon.submit_all(keyed("a", 4));
    daemon.wait(&ids[1]);
    daemon.wait_pool("p", |pool| pool["keys"][0]["waits_for"] == "rate_per_key");
    daemon.wait(&daemon.submit_with("p", "key=b", ""));
    assert_eq!(daemon.task(&ids[2])["state"], "queued");
    daemon.reconfigure(&file("50/s"));
    assert_eq!(daemon.wait(&ids[3])["state"], "succeeded");
}

fn keys_take_turns_and_each_keeps_its_order(backend: Backend) {
    let daemon = backend.start(&gated("workers = 0\nfair_keys = true"));
    daemon.submit_all(keyed("a", 30).chain(keyed("b", 2)));
    daemon.wait_pool("p", |pool| pool["keys"][1]["queued"] == 2);
    daemon.write("gate", "");
    daemon.reconfigure(&gated("workers = 1\nfair_keys = true"));
    let mut started = daemon.wait_started(32);
    assert!(started[..10].contains(&"b1".into()), "{started:?}");
    started.retain(|payload| payload.starts_with('a'));
    assert_eq!(started, Vec::from_iter((0..30).map(|n| format!("a{n}"))));
}

fn a_submitter_that_waits_for_its_keys_room_holds_up_no_other(backend: Backend) {
    let daemon = backend.start(&gated("workers = 0\nqueue_per_key = 2\nsubmit_timeout = '1h'"));
    let ids = daemon.submit_all(keyed("a", 2));
    let refusal = daemon.post(&format!("{TASKS}?key=a&submit_timeout=10ms"), "").expect(429).text();
    assert!(refusal.contains("its queued tasks are at queue_per_key"), "{refusal}");
    std::thread::scope(|scope| {
        scope.spawn(|| daemon.submit_with("p", "key=a", ""));
        daemon.wait_pool("p", |pool| pool["blocked"] == 1);
        daemon.submit_with("p", "key=b", "");
        daemon.submit("p", "");
        daemon.cancel(&ids[0]).expect(200);
    });
}

fn a_refusal_holds_only_its_key_until_hold_by_is_changed(backend: Backend) {
    let refusals = Arc::new(AtomicUsize::new(0));
    let refused = refusals.clone();
    let mock =
        Mock::start(move |_, body| match body == "bad" && refused.fetch_add(1, SeqCst) == 0 {
            true => retry_after("3600"),
            false => StatusCode::OK.into_response(),
        });
    let config = |by| format!("[pools.p]\nworkers = 16\nhold_by = '{by}'\nurl = '{}'", mock.url);
    let (daemon, key) = (backend.start(&config("key")), "<b>\u{1b}[31m");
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
    // In a shared pool, a task that has been put back keeps its key's place.
    let waits = format!("{escaped}: 0 running, 1 queued; waits for hold");
    assert!(backend == Backend::Nats || shown.contains(&waits), "{shown}");
    daemon.wait_log(&format!("{escaped} held for"));
    assert!(!daemon.get("/metrics").text().contains("<b>"));

    daemon.reconfigure(&config("pool"));
    daemon.wait_pool("p", |pool| pool["totals"]["succeeded"] == 101 && pool["held_key_count"] == 0);
}

fn a_downstream_that_refuses_every_key_holds_the_pool_and_loses_nothing(backend: Backend) {
    let up = Arc::new(AtomicBool::new(false));
    let is_up = up.clone();
    let mock = Mock::start(move |_, _| match is_up.load(SeqCst) {
        true => StatusCode::OK.into_response(),
        false => retry_after("1"),
    });
    let config = format!("[pools.p]\nworkers = 8\nhold_by = 'key'\nurl = '{}'", mock.url);
    let daemon = backend.start(&config);
    daemon.post("/v1/pools/p/batch", quiet_keys(300)).expect(200);
    let pool = daemon.wait_pool("p", |pool| pool["hold"]["reason"].to_string().contains("probing"));
    assert!(pool["totals"]["retried"].as_u64() < Some(100), "{pool}");
    up.store(true, SeqCst);
    daemon.wait_pool("p", |pool| pool["totals"]["succeeded"] == 300);
}

fn a_key_whose_calls_fail_is_held_and_probed_alone_and_keeps_its_backlog(backend: Backend) {
    let up = Arc::new(AtomicBool::new(false));
    let is_up = up.clone();
    let mock = Mock::start(move |_, body| match body != "bad" || is_up.load(SeqCst) {
        true => StatusCode::OK,
        false => StatusCode::SERVICE_UNAVAILABLE,
    });
    let config = format!("[pools.p]\nworkers = 8\nhold_by = 'key'\nurl = '{}'", mock.url);
    let daemon = backend.start(&config);
    daemon.post("/v1/pools/p/batch", lines(vec!["broken".into(); 60], "bad")).expect(200);
    let failed = |pool: &serde_json::Value| pool["totals"]["failed"].as_u64().unwrap();
    let pool = daemon.wait_pool("p", |pool| failed(pool) >= 5 && pool["running"] == 0);
    assert!(pool["hold"].is_null() && pool["limit"] == 8, "{pool}");
    assert!(pool["held_keys"][0]["hold"]["reason"].to_string().contains("503"), "{pool}");

    daemon.post("/v1/pools/p/batch", quiet_keys(100)).expect(200);
    let before = failed(&pool);
    daemon.wait_pool("p", |pool| pool["totals"]["succeeded"] == 100 && failed(pool) > before);
    up.store(true, SeqCst);
    let pool = daemon.wait_pool("p", |pool| {
        pool["totals"]["succeeded"].as_u64() == Some(160 - failed(pool)) && pool["key_count"] == 0
    });
    // Five make the hold, seven more were running, and the rest were probes.
    assert!(failed(&pool) <= 18 && pool["held_key_count"] == 0, "{pool}");
}

fn a_downstream_that_fails_for_every_key_holds_the_pool(backend: Backend) {
    let mock = Mock::start(|_, _| StatusCode::SERVICE_UNAVAILABLE);
    let config = format!("[pools.p]\nworkers = 8\nhold_by = 'key'\nurl = '{}'", mock.url);
    let daemon = backend.start(&config);
    daemon.post("/v1/pools/p/batch", quiet_keys(300)).expect(200);
    let pool = daemon.wait_pool("p", |pool| pool["hold"]["reason"].to_string().contains("probing"));
    assert!(pool["totals"]["failed"].as_u64() < Some(30), "{pool}");
}

fn a_full_key_in_a_batch_refuses_only_its_own_later_lines(backend: Backend) {
    let daemon = backend.start(
        "[pools.p]\nworkers = 0\nqueue = 4\nqueue_per_key = 2\nwhen_full = 'reject'\ncommand = ['true']",
    );
    let keys = ["a", "a", "a", "b", "a", "c", "d", "a"].map(String::from);
    let answers = daemon.post("/v1/pools/p/batch", lines(keys, "x")).lines();
    let codes = Vec::from_iter(answers.iter().map(|line| line["code"].as_str().unwrap_or("id")));
    assert_eq!(codes, ["id", "id", "key_full", "id", "key_full", "id", "full", "full"]);
}
