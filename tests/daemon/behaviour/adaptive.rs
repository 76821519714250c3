//! A pool that finds its own limit.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use hyper::StatusCode;
use serde_json::json;

use super::backend::{Backend, pool};
use crate::harness::Mock;

on_both_backends! {
    the_limit_settles_where_failures_begin_and_the_status_says_why,
    the_limit_rises_to_workers_while_there_is_room,
}

fn the_limit_settles_where_failures_begin_and_the_status_says_why(backend: Backend) {
    let inside = AtomicUsize::new(0);
    let downstream = Mock::start(move |_, _| {
        let has_room = inside.fetch_add(1, SeqCst) < 4;
        if has_room {
            thread::sleep(Duration::from_millis(100));
        }
        inside.fetch_sub(1, SeqCst);
        if has_room { StatusCode::OK } else { StatusCode::INTERNAL_SERVER_ERROR }
    });
    let settings = "workers = 64\nadaptive = true\nretries = 20\nbackoff.max = '100ms'";
    let daemon = backend.start(&pool(settings, &format!("url = '{}'", downstream.url)));
    daemon.submit_all((0..600).map(|_| json!({ "payload": "" })));
    let pool = daemon.wait_pool("p", |pool| {
        pool["totals"]["succeeded"].as_u64() > Some(100)
            && pool["limit"] == 4
            && pool["limited_by"]["owner"] == "adaptive"
            // A step that measures can pass through the same limit.
            && pool["adaptive"]["reason"].as_str().unwrap().contains("at once")
    });
    assert!(pool["totals"]["retried"].as_u64() < Some(50), "{pool}");
    assert!(daemon.cli(&["status"]).ok().contains("p: adaptive limit "));
}

fn the_limit_rises_to_workers_while_there_is_room(backend: Backend) {
    let file = |workers| {
        pool(&format!("workers = {workers}\nadaptive = true"), "command = ['sleep', '0.3']")
    };
    let daemon = backend.start(&file(10));
    assert_eq!(daemon.pool("p")["limit"], 6);
    daemon.submit_all((0..1000).map(|_| json!({ "payload": "" })));
    daemon.wait_pool("p", |pool| pool["running"] == 10);
    daemon.reconfigure(&file(2));
    assert_eq!(daemon.pool("p")["adaptive"]["limit"], 2);
}
