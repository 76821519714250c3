//! An upstream in trouble.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use hyper::StatusCode;

use super::rig::{OK, Rig, address, closing, config};
use crate::harness::{Client, Daemon, Mock, wait_until};

fn client(daemon: &Daemon) -> Client {
    Client::Tcp { address: address(daemon), token: None }
}

/// It answers 500 until the flag is set, and counts its calls.
fn failing() -> (Mock, Arc<AtomicBool>, Arc<AtomicUsize>) {
    let (is_up, calls) = (Arc::new(AtomicBool::new(false)), Arc::new(AtomicUsize::new(0)));
    let seen = (is_up.clone(), calls.clone());
    let mock = Mock::start(move |_, _| {
        seen.1.fetch_add(1, SeqCst);
        if seen.0.load(SeqCst) { StatusCode::OK } else { StatusCode::INTERNAL_SERVER_ERROR }
    });
    (mock, is_up, calls)
}

#[test]
fn retry_after_holds_the_pool_and_those_that_waited_are_told() {
    let rig = Rig::start("workers = 1\nmax_hold = '100s'", "");
    let (mut first, mut server) = rig.running("/");
    let mut waiting = rig.get("/");
    rig.wait_queued(1);
    server.send("HTTP/1.1 429 Slow Down\r\nRetry-After: 900\r\nContent-Length: 0\r\n\r\n");
    let head = first.head();
    assert_eq!((head.all("retry-after"), head.all("hotpool-error")), (vec!["900"], vec![]));
    waiting.expect_refusal(503, "held");
    let seconds: u32 =
        rig.get("/").expect_refusal(503, "held").all("retry-after")[0].parse().unwrap();
    assert!((30..=100).contains(&seconds), "{seconds}");
    assert_eq!(["failed", "dropped", "rejected"].map(|name| rig.total(name)), [1, 1, 1]);
    assert!(rig.daemon.pool("api")["hold"]["reason"].as_str().unwrap().contains("429"));
}

#[test]
fn with_hold_by_key_a_refusal_holds_only_its_key() {
    let rig = Rig::start("workers = 1\nhold_by = 'key'", "key_header = 'x-tenant'");
    let (mut client, mut server) = (rig.get_with("/", "x-tenant: a\r\n"), rig.upstream.accept());
    server.head();
    server.send("HTTP/1.1 429 Slow Down\r\nRetry-After: 200\r\nContent-Length: 0\r\n\r\n");
    assert_eq!(client.head().status(), 429);
    let held = rig.get_with("/", "x-tenant: a\r\n").expect_refusal(503, "held");
    assert!(held.all("retry-after")[0].parse::<u32>().unwrap() > 100);
    let mut other = rig.get_with("/", "x-tenant: b\r\n");
    server.head();
    server.send(OK);
    other.expect_ok();
    assert_eq!(rig.daemon.pool("api")["held_keys"][0]["key"], "a");
}

#[test]
fn a_pool_with_only_a_gate_holds_in_an_outage_and_finds_its_way_out() {
    let (mock, is_up, calls) = failing();
    let daemon = Daemon::start(&config(&mock.url, "workers = 4", ""));
    let gate = client(&daemon);
    let statuses = Vec::from_iter((0..100).map(|_| gate.get("/").status));
    assert_eq!(statuses[..5], [500; 5]);
    assert!(calls.load(SeqCst) < 25 && statuses.contains(&503), "{statuses:?}");
    is_up.store(true, SeqCst);
    wait_until("a probe to be answered", || gate.get("/").status == 200);
    assert!((0..20).all(|_| gate.get("/").status == 200));
    let pool = daemon.pool("api");
    assert!(pool["hold"].is_null() && pool["limit"] == 4, "{pool}");
}

#[test]
fn a_health_address_keeps_requests_from_probing() {
    let ((mock, is_up, calls), (health, is_healthy, checks)) = (failing(), failing());
    let pool = format!("workers = 4\nhealth = '{}'", health.url);
    let daemon = Daemon::start(&config(&mock.url, &pool, ""));
    let gate = client(&daemon);
    wait_until("two checks", || gate.get("/").status == 503 && checks.load(SeqCst) >= 2);
    assert_eq!(calls.load(SeqCst), 5);
    [is_up, is_healthy].iter().for_each(|flag| flag.store(true, SeqCst));
    wait_until("the hold to end", || gate.get("/").status == 200);
}

#[test]
fn one_broken_path_does_not_shut_out_the_others() {
    let rig = Rig::start("workers = 1", "");
    rig.break_one_path();
    assert!(rig.daemon.pool("api")["hold"].is_null());
}

#[test]
fn an_upstream_that_is_away_gives_502_and_then_a_hold_that_a_new_address_lifts() {
    let unlistening = tokio::net::TcpSocket::new_v4().unwrap();
    unlistening.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let url = format!("http://{}", unlistening.local_addr().unwrap());
    let daemon = Daemon::start(&config(&url, "workers = 4", ""));
    let gate = client(&daemon);
    assert_eq!(gate.get("/").expect(502).headers["hotpool-error"], "unreachable");
    wait_until("a hold", || gate.get("/").status == 503);
    let mock = Mock::start(|_, _| "ok");
    daemon.reconfigure(&config(&mock.url, "workers = 4", "")).expect(200);
    gate.get("/").expect(200);
}

#[test]
fn a_paused_pool_gives_503_at_once() {
    let rig = Rig::start("workers = 1\npaused = true", "");
    rig.get("/").expect_refusal(503, "held");
    let mut client = rig.send("HEAD / HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n");
    assert_eq!((client.head().status(), client.rest()), (503, "".into()));
}

#[test]
fn a_hold_that_a_broken_route_began_never_turns_away_a_path_that_has_not_failed() {
    for paths in [["/broken"; 5], ["/a/1", "/a/2", "/a/3", "/a/4", "/a/5"]] {
        let rig = Rig::start("workers = 4", "");
        paths.iter().for_each(|path| rig.exchange(path, 500));
        rig.daemon.wait_pool("api", |pool| pool["running"] == 0 && !pool["hold"].is_null());
        let (mut client, mut server) = rig.running("/good");
        server.send(OK);
        client.expect_ok();
        assert!(rig.daemon.pool("api")["hold"].is_null());
    }
}

#[test]
fn a_method_that_the_upstream_lacks_is_no_outage() {
    let mock = Mock::start(|_, _| StatusCode::NOT_IMPLEMENTED);
    let daemon = Daemon::start(&config(&mock.url, "workers = 4", ""));
    let gate = client(&daemon);
    assert_eq!(Vec::from_iter((0..20).map(|_| gate.get("/").status)), [501; 20]);
}

#[test]
fn while_a_keys_probe_runs_its_clients_are_told_to_come_back_soon() {
    let rig = Rig::start("workers = 4\nhold_by = 'key'", "key_header = 'x-tenant'");
    let get = || rig.get_with("/", "x-tenant: a\r\n");
    rig.fail_until_probe_is_due("x-tenant: a\r\n");
    let _probe = (get(), rig.upstream.accept());
    assert_eq!(get().expect_refusal(503, "held").all("retry-after"), ["1"]);
}

#[test]
fn one_route_that_hangs_neither_holds_nor_limits_the_gate() {
    for adaptive in ["", "adaptive = true"] {
        let file = |more| format!("workers = 20\ntimeout = '3s'\n{adaptive}\n{more}");
        // The limit starts with room for the calls that hang, and is then free to fall.
        let rig = Rig::start(&file(if adaptive.is_empty() { "" } else { "min_workers = 9" }), "");
        rig.daemon.reconfigure(&config(&rig.upstream.url, &file(""), "")).expect(200);
        let mut hung = Vec::from_iter((0..6).map(|id| rig.running(&format!("/report/{id}"))));
        (0..8).for_each(|_| rig.exchange("/good", 200));
        let before = rig.daemon.pool("api")["limit"].as_u64().unwrap();
        hung.iter_mut().for_each(|(client, _)| _ = client.expect_refusal(504, "timed_out"));
        let pool = rig.daemon.pool("api");
        assert!(pool["hold"].is_null() && pool["limited_by"]["owner"] != "downstream", "{pool}");
        assert!(before > 6 && pool["limit"].as_u64().unwrap() >= before, "{before}: {pool}");
    }
}

#[test]
fn a_probe_that_hangs_does_not_keep_the_gate_held() {
    let rig = Rig::start("workers = 4", "");
    (0..5).for_each(|_| rig.exchange("/broken", 500));
    let _hung = rig.running("/hangs");
    rig.get("/hangs").expect_refusal(503, "held");
    (0..3).for_each(|_| rig.exchange("/good", 200));
}

#[test]
fn no_request_that_waited_as_a_hold_began_takes_a_probes_place() {
    for handler in ["", "command = ['true']"] {
        let rig = Rig::start(&format!("workers = 1\n{handler}"), "");
        let mut clients = Vec::from_iter((0..25).map(|_| rig.get("/")));
        rig.wait_queued(24);
        for _ in 0..5 {
            let mut server = rig.upstream.accept();
            server.head();
            server.send(closing(500, ""));
            server.rest();
        }
        rig.daemon.wait_pool("api", |pool| pool["totals"]["failed"] == 5);
        let statuses = clients.iter_mut().map(|client| client.head().status());
        assert_eq!(statuses.filter(|status| *status == 503).count(), 20);
    }
}

#[test]
fn streams_that_outlast_the_start_or_the_end_of_a_hold_are_not_replaced() {
    for ends_hold in [false, true] {
        let rig = Rig::start("workers = 20", "");
        let streams = [(); 12].map(|()| {
            let (mut client, mut server) = rig.running("/stream");
            server.send("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n");
            client.head();
            (client, server)
        });
        ["/a", "/b", "/c", "/d", "/e"].iter().for_each(|path| rig.exchange(path, 500));
        rig.daemon.wait_pool("api", |pool| pool["running"] == 12 && !pool["hold"].is_null());
        if ends_hold {
            rig.exchange("/good", 200);
        }
        drop(streams);
        let pool = rig.daemon.wait_pool("api", |pool| pool["running"] == 0);
        // It is 1, and rises slowly while no call ends.
        assert!(pool["limit"].as_u64().unwrap() < 8, "{pool}");
    }
}

#[test]
fn a_keys_probe_whose_reply_shows_nothing_is_followed_by_another() {
    let rig = Rig::start("workers = 4\nhold_by = 'key'", "key_header = 'x-key'");
    rig.fail_until_probe_is_due("x-key: a\r\n");
    let (_probe, mut server) = (rig.get_with("/", "x-key: a\r\n"), rig.upstream.accept());
    server.head();
    server.send(closing(501, ""));
    assert_eq!(rig.total("failed"), 6);
    let _next = (rig.get_with("/", "x-key: a\r\n"), rig.upstream.accept());
    rig.get_with("/", "x-key: a\r\n").expect_refusal(503, "held");
}
