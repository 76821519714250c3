//! A pool with a gate and a handler. They share the limit, and each downstream has its own health.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use hyper::StatusCode;
use serde_json::Value;

use super::rig::{OK, Peer, Rig, address, closing, config};
use crate::harness::{Client, Daemon, GATED, Mock, wait_until};

/// A `url` that asks for a long pause at every call.
fn refusing() -> Mock {
    Mock::start(|_, _| (StatusCode::TOO_MANY_REQUESTS, [("retry-after", "200")]))
}

#[test]
fn a_held_handler_with_a_full_queue_leaves_the_gate_all_of_the_workers_and_no_more() {
    let refusing = refusing();
    let rig = Rig::start(&format!("workers = 2\nqueue = 1\nurl = '{}'", refusing.url), "");
    rig.daemon.submit("api", "");
    rig.daemon.wait_pool("api", |pool| !pool["hold"].is_null() && pool["queued"] == 1);
    let ((mut first, mut server), _second) = (rig.running("/1"), rig.running("/2"));
    let _third = rig.get("/3");
    rig.wait_queued(2);
    let status = rig.daemon.cli(&["status"]).ok();
    assert!(status.contains(" 1/1 ") && status.contains("1 in the gate's own queue"), "{status}");
    assert!(rig.upstream.try_accept().is_none());
    server.send(OK);
    first.expect_ok();
    assert_eq!(server.head().path(), "/3");
    assert!(!rig.daemon.pool("api")["hold"].is_null(), "a request ended the handler's hold");
}

#[test]
fn a_held_handler_probes_beside_requests_that_never_end() {
    let command = "command = ['sh', '-c', '[ -e fixed ] || exit 75']";
    let rig = Rig::start(&format!("workers = 3\nretries = 100\n{command}"), "");
    let tasks = [(); 8].map(|()| rig.daemon.submit("api", ""));
    rig.daemon.wait_pool("api", |pool| !pool["hold"].is_null());
    let _running = [rig.running("/1"), rig.running("/2")];
    rig.daemon.write("fixed", "");
    tasks.iter().for_each(|id| assert_eq!(rig.daemon.wait(id)["state"], "succeeded"));
}

#[test]
fn requests_keep_to_the_rate_while_the_handler_is_held() {
    let refusing = refusing();
    let pool = "workers = 5\nrate = '1/h'\nburst = 2\nqueue_timeout = '2s'";
    let rig = Rig::start(&format!("{pool}\nurl = '{}'", refusing.url), "");
    rig.daemon.submit("api", "");
    rig.daemon.wait_pool("api", |pool| !pool["hold"].is_null());
    let _running = rig.running("/");
    rig.get("/").expect_refusal(429, "expired");
}

#[test]
fn a_key_that_the_handler_refuses_still_passes_the_gate() {
    let refusing = refusing();
    let pool = format!("workers = 1\nhold_by = 'key'\nurl = '{}'", refusing.url);
    let rig = Rig::start(&pool, "key_header = 'x-tenant'");
    rig.daemon.submit_with("api", "key=a", "");
    rig.daemon.wait_pool("api", |pool| pool["held_key_count"] == 1);
    let (mut client, mut server) = (rig.get_with("/", "x-tenant: a\r\n"), rig.upstream.accept());
    server.head();
    server.send(OK);
    client.expect_ok();
}

#[test]
fn a_held_gate_holds_no_task() {
    let refusing = refusing();
    let daemon = Daemon::start(&config(&refusing.url, "workers = 2\ncommand = ['true']", ""));
    let gate = Client::Tcp { address: address(&daemon), token: None };
    gate.get("/").expect(429);
    assert_eq!(daemon.wait(&daemon.submit("api", ""))["state"], "succeeded");
    gate.get("/").expect(503);
    let status = daemon.cli(&["status"]).ok();
    assert!(status.contains("the gate is held") && !status.contains("HELD"), "{status}");
}

#[test]
fn a_held_gate_gets_its_probe_through_a_backlog_of_tasks() {
    let rig = Rig::start(&format!("workers = 1\n{GATED}"), "");
    (0..5).for_each(|_| rig.exchange("/", 500));
    rig.daemon.submit("api", "a");
    rig.daemon.wait_started(1);
    let mut probe = rig.get("/untried");
    rig.wait_queued(1);
    rig.daemon.submit("api", "b");
    rig.get("/").expect_refusal(503, "held");
    rig.daemon.write("gate.a", "");
    let mut server = rig.upstream.accept();
    server.head();
    server.send(OK);
    probe.expect_ok();
    wait_until("the hold to end", || !rig.daemon.cli(&["status"]).ok().contains("is held"));
}

#[test]
fn requests_return_to_the_pools_queue_together_once_the_handler_is_well() {
    let refusing = refusing();
    let rig = Rig::start(&format!("workers = 1\nurl = '{}'", refusing.url), "");
    rig.daemon.submit("api", "a");
    rig.daemon.wait_pool("api", |pool| !pool["hold"].is_null());
    let ((_first, mut server), _waiting) = (rig.running("/"), [rig.get("/"), rig.get("/")]);
    rig.wait_queued(3);
    let well = config(&rig.upstream.url, &format!("workers = 1\n{GATED}"), "");
    rig.daemon.reconfigure(&well).expect(200);
    server.send(OK);
    rig.daemon.wait_started(1);
    rig.daemon.submit("api", "never ends");
    rig.daemon.write("gate.a", "");
    for _ in 0..2 {
        server.head();
        server.send(OK);
    }
}

/// The sum or the count of one of the pool's histograms.
fn histogram(rig: &Rig, name: &str) -> f64 {
    let metrics = rig.daemon.get("/metrics").text();
    let line = metrics.lines().find(|line| line.contains(name)).unwrap();
    line.rsplit(' ').next().unwrap().parse().unwrap()
}

#[test]
fn requests_that_waited_as_the_upstream_failed_count_as_no_runs() {
    let rig = Rig::start(&format!("workers = 1\n{GATED}"), "");
    let (_first, mut server) = rig.running("/");
    let mut waiting = Vec::from_iter((0..20).map(|_| rig.get("/")));
    rig.wait_queued(20);
    server.send(closing(429, "Retry-After: 200\r\n"));
    waiting.iter_mut().for_each(|client| _ = client.expect_refusal(503, "held"));
    assert_eq!(histogram(&rig, "run_seconds_count{"), 1.0);
}

#[test]
fn requests_and_the_backlog_of_a_limited_handler_take_turns_at_the_rate() {
    // After one refusal the limit rises by one for each answer, so the handler stays limited.
    let calls = AtomicUsize::new(0);
    let mock = Mock::start(move |_, _| match calls.fetch_add(1, SeqCst) {
        0 => StatusCode::TOO_MANY_REQUESTS,
        _ => StatusCode::OK,
    });
    let pool = format!("workers = 900\nrate = '10/s'\nburst = 1\nurl = '{}'", mock.url);
    let rig = Rig::start(&pool, "");
    rig.daemon.post("/v1/pools/api/batch", "{\"payload\":\"\"}\n".repeat(800)).expect(200);
    let succeeded = |pool: &Value| pool["totals"]["succeeded"].as_u64().unwrap();
    rig.daemon.wait_pool("api", |pool| succeeded(pool) >= 12);
    let (address, before) = (address(&rig.daemon), succeeded(&rig.daemon.pool("api")));
    let _clients = [(); 20].map(|()| Peer::get(address, ""));
    let _servers = [(); 20].map(|()| rig.upstream.accept());
    let pool = rig.daemon.pool("api");
    assert!(succeeded(&pool) >= before + 3 && !pool["limited_by"].is_null(), "{pool}");
}

#[test]
fn a_key_that_waits_for_its_rate_keeps_no_other_keys_request_waiting() {
    let pool = "workers = 2\nrate_per_key = '1/h'\nburst_per_key = 2\nqueue_timeout = '1h'";
    let rig = Rig::start(&format!("{pool}\ncommand = ['true']"), "key_header = 'x-key'");
    (0..2).for_each(|_| _ = rig.daemon.wait(&rig.daemon.submit_with("api", "key=a", "")));
    let _waiting = [(); 2].map(|()| rig.get_with("/a", "x-key: a\r\n"));
    rig.wait_queued(2);
    let _other = rig.get_with("/b", "x-key: b\r\n");
    assert_eq!(rig.upstream.accept().head().path(), "/b");
}

#[test]
fn a_queue_that_is_full_of_tasks_gives_429() {
    let pool = "workers = 1\nqueue = 1\nwhen_full = 'reject'\nrate_per_key = '9/s'";
    let rig = Rig::start(&format!("{pool}\n{GATED}"), "");
    rig.daemon.submit("api", "a");
    rig.daemon.wait_started(1);
    rig.daemon.submit("api", "b");
    rig.get("/").expect_refusal(429, "full");
    assert_eq!(rig.daemon.pool("api")["totals"]["rejected"], 1);
}

#[test]
fn a_request_that_waited_while_a_handler_was_added_holds_the_gate_and_no_task() {
    let rig = Rig::start("workers = 1", "");
    let ((_first, mut server), mut waiting) = (rig.running("/"), rig.get("/"));
    rig.wait_queued(1);
    let with_handler = config(&rig.upstream.url, "workers = 1\ncommand = ['true']", "");
    rig.daemon.reconfigure(&with_handler).expect(200);
    server.send(OK);
    server.head();
    server.send(closing(429, "Retry-After: 200\r\n"));
    waiting.head();
    assert_eq!(rig.daemon.wait(&rig.daemon.submit("api", ""))["state"], "succeeded");
    rig.get("/").expect_refusal(503, "held");
}

#[test]
fn status_shows_a_key_that_the_gate_holds() {
    let rig =
        Rig::start("workers = 1\nhold_by = 'key'\ncommand = ['true']", "key_header = 'x-key'");
    let (mut client, mut server) = (rig.get_with("/", "x-key: a\r\n"), rig.upstream.accept());
    server.head();
    server.send(closing(429, "Retry-After: 200\r\n"));
    client.head();
    let pool = rig.daemon.pool("api");
    assert!(pool["held_key_count"] == 1 && pool["held_keys"][0]["key"] == "a", "{pool}");
}

#[test]
fn a_wait_in_the_gates_own_queue_is_measured() {
    let refusing = refusing();
    let rig = Rig::start(&format!("workers = 1\nurl = '{}'", refusing.url), "");
    rig.daemon.submit("api", "");
    rig.daemon.wait_pool("api", |pool| !pool["hold"].is_null());
    let ((_first, mut server), _second) = (rig.running("/"), rig.get("/"));
    rig.wait_queued(2);
    let (before, queued) = (histogram(&rig, "wait_seconds_sum{"), Instant::now());
    wait_until("a real wait", || queued.elapsed().as_millis() > 300);
    server.send(OK);
    server.head();
    assert!(histogram(&rig, "wait_seconds_sum{") >= before + 0.29);
}

#[test]
fn a_held_gates_probe_passes_an_adaptive_limit_that_tasks_fill() {
    let rig = Rig::start(&format!("workers = 50\nadaptive = true\n{GATED}"), "");
    (0..5).for_each(|_| rig.exchange("/", 500));
    (0..50).for_each(|_| _ = rig.daemon.submit("api", "never ends"));
    rig.daemon.wait_started(1);
    // The limit rises while no task ends, but by less than this.
    let _probes = ["/a", "/b", "/c", "/d", "/e", "/f", "/g", "/h"].map(|path| rig.running(path));
    let pool = rig.daemon.pool("api");
    assert!(pool["running"].as_u64() > pool["adaptive"]["limit"].as_u64(), "{pool}");
}

#[test]
fn requests_that_never_end_do_not_fill_an_adaptive_limit_for_good_while_the_handler_is_held() {
    let down = Mock::start(|_, _| StatusCode::INTERNAL_SERVER_ERROR);
    let handler = format!("url = '{0}'\nhealth = '{0}'", down.url);
    let pool = format!("workers = 50\nadaptive = true\nqueue_timeout = '1h'\n{handler}");
    let rig = Rig::start(&pool, "");
    (0..8).for_each(|_| _ = rig.daemon.submit("api", ""));
    let pool = rig.daemon.wait_pool("api", |pool| !pool["hold"].is_null());
    let limit = pool["adaptive"]["limit"].as_u64().unwrap();
    let _running = Vec::from_iter((0..=limit).map(|_| rig.running("/")));
}

#[test]
fn keys_take_turns_at_the_rate_while_the_handler_is_held() {
    let (refusing, gate) = (refusing(), "key_header = 'x-key'");
    let pool = |rate| {
        let url = &refusing.url;
        let rest = "workers = 50\nfair_keys = true\nburst = 1\nqueue_timeout = '1h'";
        format!("{rest}\nrate = '{rate}'\nurl = '{url}'")
    };
    let rig = Rig::start(&pool("1/h"), gate);
    rig.daemon.submit("api", "");
    rig.daemon.wait_pool("api", |pool| !pool["hold"].is_null());
    let _crowd = [(); 20].map(|()| rig.get_with("/a", "x-key: a\r\n"));
    rig.wait_queued(21);
    let _other = rig.get_with("/b", "x-key: b\r\n");
    rig.wait_queued(22);
    rig.daemon.reconfigure(&config(&rig.upstream.url, &pool("10/s"), gate)).expect(200);
    let mut first = [(); 6].map(|()| rig.upstream.accept());
    assert!(first.iter_mut().any(|server| server.head().path() == "/b"));
}

#[test]
fn with_no_queue_a_burst_gets_the_workers_that_a_held_handler_leaves() {
    let refusing = refusing();
    let pool = format!("workers = 40\nqueue = 0\nwhen_full = 'reject'\nurl = '{}'", refusing.url);
    let rig = Rig::start(&pool, "");
    rig.daemon.submit("api", "");
    rig.daemon.wait_pool("api", |pool| !pool["hold"].is_null());
    let address = address(&rig.daemon);
    let mut clients = [(); 40].map(|()| Peer::connect(address));
    clients.iter_mut().for_each(|client| client.send("GET / HTTP/1.1\r\nHost: a\r\n\r\n"));
    let _servers = [(); 40].map(|()| rig.upstream.accept());
    rig.get("/").expect_refusal(429, "full");
}

#[test]
fn a_request_from_a_time_of_trouble_still_counts_against_per_key_after_it() {
    let (refusing, gate) = (refusing(), "key_header = 'x-key'");
    let rig = Rig::start(&format!("workers = 4\nper_key = 1\nurl = '{}'", refusing.url), gate);
    let task = rig.daemon.submit("api", "");
    rig.daemon.wait_pool("api", |pool| !pool["hold"].is_null());
    let (_first, mut server) = (rig.get_with("/1", "x-key: a\r\n"), rig.upstream.accept());
    server.head();
    let well = config(&rig.upstream.url, "workers = 4\nper_key = 1\ncommand = ['true']", gate);
    rig.daemon.reconfigure(&well).expect(200);
    rig.daemon.wait(&task);
    let _second = rig.get_with("/2", "x-key: a\r\n");
    rig.wait_queued(1);
    assert!(rig.upstream.try_accept().is_none());
    server.send(OK);
    assert_eq!(server.head().path(), "/2");
}

#[test]
fn a_request_that_waits_beside_a_held_handler_is_not_sent_once_the_gate_or_its_key_is_held() {
    for hold_by in ["pool", "key"] {
        let (rig, key) = (Rig::start("workers = 2", ""), "x-key: a\r\n");
        let pool = format!("workers = 2\nhold_by = '{hold_by}'\nurl = '{}'", rig.upstream.url);
        let file = config(&rig.upstream.url, &pool, "key_header = 'x-key'");
        rig.daemon.reconfigure(&file).expect(200);
        let [_endless, mut refused] = [(); 2].map(|()| {
            rig.daemon.submit_with("api", "key=a", "");
            rig.upstream.accept()
        });
        refused.head();
        refused.send(closing(429, "Retry-After: 200\r\n"));
        rig.wait_queued(1);
        let (_first, mut server) = (rig.get_with("/1", key), rig.upstream.accept());
        server.head();
        let mut second = rig.get_with("/2", key);
        rig.wait_queued(2);
        server.send(closing(429, "Retry-After: 200\r\n"));
        second.expect_refusal(503, "held");
        assert!(rig.upstream.try_accept().is_none());
    }
}

#[test]
fn tasks_that_outlast_a_hold_and_are_cancelled_are_not_replaced() {
    let rig = Rig::start("workers = 20", "");
    let pool = format!("workers = 20\nurl = '{}'", rig.upstream.url);
    rig.daemon.reconfigure(&config(&rig.upstream.url, &pool, "")).expect(200);
    let start = || (rig.daemon.submit("api", ""), rig.upstream.accept());
    let hung = [(); 12].map(|()| start());
    for status in [500, 500, 500, 500, 500, 200] {
        let (task, mut server) = start();
        server.head();
        server.send(closing(status, ""));
        rig.daemon.wait(&task);
    }
    hung.iter().for_each(|(task, _)| _ = rig.daemon.cli(&["cancel", task]).ok());
    let pool = rig.daemon.wait_pool("api", |pool| pool["running"] == 0);
    // It is 1, and rises slowly while no call ends.
    assert!(pool["limit"].as_u64().unwrap() < 8, "{pool}");
}

#[test]
fn a_request_that_waited_for_the_rate_as_a_hold_began_makes_no_room_for_a_second_probe() {
    let refusing = refusing();
    let pool = format!("workers = 4\nqueue_timeout = '1h'\nurl = '{}'", refusing.url);
    let rig = Rig::start(&format!("{pool}\nrate = '1/h'\nburst = 6"), "");
    rig.daemon.submit("api", "");
    rig.daemon.wait_pool("api", |pool| !pool["hold"].is_null());
    (0..4).for_each(|_| rig.exchange("/", 500));
    let ((_fifth, mut server), mut waiting) = (rig.running("/"), rig.get("/"));
    rig.wait_queued(2);
    server.send(closing(500, ""));
    waiting.expect_refusal(503, "held");
    rig.daemon.reconfigure(&config(&rig.upstream.url, &pool, "")).expect(200);
    let _probe = rig.running("/untried");
    rig.get("/").expect_refusal(503, "held");
}

#[test]
fn a_keys_probe_that_never_gets_a_worker_is_followed_by_another() {
    let pool = format!("workers = 1\nhold_by = 'key'\n{GATED}");
    let (rig, key) = (Rig::start(&pool, "key_header = 'x-key'"), "x-key: a\r\n");
    rig.fail_until_probe_is_due(key);
    let task = rig.daemon.submit("api", "");
    rig.daemon.wait_started(1);
    let probe = rig.get_with("/", key);
    rig.wait_queued(1);
    probe.abort();
    rig.wait_queued(0);
    rig.daemon.write("gate", "");
    rig.daemon.wait(&task);
    let _next = (rig.get_with("/", key), rig.upstream.accept());
}

#[test]
fn a_keys_probe_is_not_sent_in_a_pause_that_was_asked_for_while_it_waited() {
    let pool = format!("workers = 2\nhold_by = 'key'\n{GATED}");
    let (rig, key) = (Rig::start(&pool, "key_header = 'x-key'"), "x-key: a\r\n");
    let (_older, mut server) = (rig.get_with("/", key), rig.upstream.accept());
    server.head();
    rig.fail_until_probe_is_due(key);
    rig.daemon.submit("api", "never ends");
    rig.daemon.wait_started(1);
    let mut probe = rig.get_with("/", key);
    rig.wait_queued(1);
    server.send(closing(429, "Retry-After: 200\r\n"));
    probe.expect_refusal(503, "held");
    assert!(rig.upstream.try_accept().is_none());
}

#[test]
fn a_request_that_waited_as_a_hold_began_is_not_sent_when_a_probe_is_due() {
    let rig = Rig::start("workers = 2", "");
    let pool = format!("workers = 2\nurl = '{}'", rig.upstream.url);
    rig.daemon.reconfigure(&config(&rig.upstream.url, &pool, "")).expect(200);
    let [_endless, mut refused] = [(); 2].map(|()| {
        rig.daemon.submit("api", "");
        rig.upstream.accept()
    });
    refused.head();
    refused.send(closing(429, "Retry-After: 200\r\n"));
    rig.wait_queued(1);
    (0..4).for_each(|_| rig.exchange("/", 500));
    let ((mut fifth, mut server), mut waiting) = (rig.running("/"), rig.get("/"));
    rig.wait_queued(2);
    // The reply keeps its worker until an untried path has made the probe due.
    server.send("HTTP/1.1 500 Oops\r\nConnection: close\r\nContent-Length: 2\r\n\r\nn");
    fifth.head();
    let _untried = rig.get("/untried");
    rig.daemon
        .wait_pool("api", |pool| pool["totals"]["rejected"] == 1 || pool["totals"]["dropped"] == 1);
    server.send("o");
    waiting.expect_refusal(503, "held");
}
