//! The pool's limits, and clients that leave or stall.

use std::io::Write;
use std::net::Shutdown;
use std::time::{Duration, Instant};

use super::rig::{OK, Peer, Rig, Upstream, config};
use crate::harness::{Daemon, GATED, Mock, wait_until};
use crate::shared::nats::Nats;

#[test]
fn requests_wait_in_order_and_a_full_queue_gives_429() {
    let rig = Rig::start("workers = 1\nqueue = 2", "");
    let (first, mut server) = rig.running("/1");
    let mut clients = vec![first];
    for number in [2, 3] {
        clients.push(rig.get(&format!("/{number}")));
        rig.wait_queued(number - 1);
    }
    let mut refused = rig.get("/4");
    assert_eq!(refused.expect_refusal(429, "full").all("retry-after"), ["1"]);
    assert_eq!(rig.daemon.pool("api")["totals"]["accepted"], 3);
    for (client, next) in clients.iter_mut().zip(["/2", "/3", "/4"]) {
        server.send(OK);
        client.expect_ok();
        if next == "/4" {
            refused.send("GET /4 HTTP/1.1\r\nHost: a\r\n\r\n");
        }
        assert_eq!(server.head().path(), next);
    }
    server.send(OK);
    refused.expect_ok();
    assert_eq!((rig.total("succeeded"), rig.total("rejected")), (4, 1));
    let metrics = rig.daemon.get("/metrics").text();
    assert!(metrics.lines().any(|line| line.contains("reason=\"full\"") && line.ends_with(" 1")));
}

#[test]
fn headers_give_the_key_and_the_class() {
    let pool = "workers = 2\nper_key = 1\nclasses = { urgent = 9 }";
    let rig = Rig::start(pool, "key_header = 'X-Tenant'\nclass_header = 'x-class'");
    let (_first, mut of_a) = (rig.get_with("/", "x-tenant: a\r\n"), rig.upstream.accept());
    assert_eq!(of_a.head().all("x-tenant"), ["a"]);
    let _second = rig.get_with("/same-key", "X-TENANT: a\r\n");
    rig.wait_queued(1);
    let _running = rig.running("/no-key");
    let _urgent = rig.get_with("/urgent", "x-class: urgent\r\n");
    rig.wait_queued(2);
    for next in ["/urgent", "/same-key"] {
        of_a.send(OK);
        assert_eq!(of_a.head().path(), next);
    }
    rig.get_with("/", "x-class: unheard-of\r\n").expect_refusal(400, "bad_request");
    rig.get_with("/", "x-tenant: a\r\nx-tenant: b\r\n").expect_refusal(400, "bad_request");
}

#[test]
fn a_wait_for_the_rate_ends_at_queue_timeout() {
    let rig = Rig::start("workers = 5\nrate = '1/h'\nqueue_timeout = '50ms'", "");
    let _running = rig.running("/");
    rig.get("/").expect_refusal(429, "expired");
    assert_eq!(rig.daemon.pool("api")["totals"]["expired"], 1);
}

#[test]
fn a_gate_shares_the_limit_with_a_handler_and_its_wait_has_a_bound_that_tasks_lack() {
    let rig = Rig::start(&format!("workers = 1\n{GATED}"), "");
    let tasks = ["a", "b"].map(|payload| rig.daemon.submit("api", payload));
    rig.daemon.wait_started(1);
    rig.get("/").expect_refusal(429, "expired");
    rig.daemon.write("gate", "");
    tasks.iter().for_each(|id| assert_eq!(rig.daemon.wait(id)["state"], "succeeded"));

    let (mut client, mut server) = rig.running("/");
    let task = rig.daemon.submit("api", "c");
    assert_eq!(rig.daemon.task(&task)["state"], "queued");
    server.send(OK);
    client.expect_ok();
    rig.daemon.wait(&task);
    assert_eq!(["accepted", "succeeded", "expired"].map(|name| rig.total(name)), [5, 4, 1]);
}

#[test]
fn a_waiting_client_that_hangs_up_leaves_the_queue_and_one_that_only_stops_sending_stays() {
    let rig = Rig::start("workers = 1", "");
    let (_client, mut server) = rig.running("/");
    let with_body =
        format!("PUT / HTTP/1.1\r\nHost: a\r\nContent-Length: 99999\r\n\r\n{:20000}", "");
    let leaving = [rig.get("/gone"), rig.send(&with_body)];
    let mut staying = rig.get("/stays");
    staying.stream().shutdown(Shutdown::Write).unwrap();
    rig.wait_queued(3);
    drop(leaving);
    rig.wait_queued(1);
    server.send(OK);
    assert_eq!(server.head().path(), "/stays");
    server.send(OK);
    staying.expect_ok();
    assert_eq!(rig.total("cancelled"), 2);
}

#[test]
fn a_large_upload_that_waited_is_sent_only_if_its_client_is_still_there() {
    const SIZE: usize = 400_000;
    let rig = Rig::start("workers = 1", "");
    let (_client, mut server) = rig.running("/");
    let upload = |path| {
        let mut client = rig.send(&format!("PUT {path} HTTP/1.1\r\nHost: a\r\n"));
        client.send(format!("Content-Length: {SIZE}\r\n\r\n{}", "x".repeat(SIZE)));
        client
    };
    let leaving = upload("/gone");
    rig.wait_queued(1);
    let mut staying = upload("/stays");
    rig.wait_queued(2);
    let queued = Instant::now();
    wait_until("a real wait", || queued.elapsed().as_millis() > 60);
    drop(leaving);
    server.send(OK);
    assert_eq!(server.head().path(), "/stays");
    server.bytes(SIZE);
    server.send(OK);
    staying.expect_ok();
    assert_eq!(rig.total("cancelled"), 1);
}

#[test]
fn a_request_that_was_sent_keeps_its_worker_until_the_upstream_has_answered() {
    let rig = Rig::start("workers = 1\nqueue_timeout = '700ms'", "");
    let (client, mut server) = rig.running("/");
    client.abort();
    rig.get("/").expect_refusal(429, "expired");
    server.send("HTTP/1.1 102 Processing\r\n\r\n");
    rig.get("/").expect_refusal(429, "expired");
    server.send(OK);
    assert_eq!(rig.total("succeeded"), 1);
}

#[test]
fn the_wait_is_shortened_once_replies_find_their_clients_gone() {
    let rig = Rig::start("workers = 20\nper_key = 1", "key_header = 'x-key'");
    let get = |key| rig.get_with("/", &format!("x-key: {key}\r\n"));
    let mut first = Vec::from_iter((0..8).map(|key| (get(key), rig.upstream.accept())));
    let waiting = Vec::from_iter((0..8).map(get));
    rig.wait_queued(8);
    // A wait counts once it has lasted 50 ms.
    let queued = Instant::now();
    wait_until("a real wait", || queued.elapsed().as_millis() > 60);
    for (_, server) in &mut first {
        server.head();
        server.send(OK);
        server.head();
    }
    drop(waiting);
    first.iter_mut().for_each(|(_, server)| server.send(OK));
    rig.daemon.wait_log("clients hang up before their replies");
}

#[test]
#[ignore = "needs nats-server"]
fn on_a_shared_pool_requests_and_tasks_share_this_machines_limit() {
    let (nats, upstream) = (Nats::start(1), Upstream::new());
    let pool = config(&upstream.url, &format!("workers = 1\nshared = true\n{GATED}"), "");
    let rig = Rig { daemon: Daemon::start(&format!("{}{pool}", nats.table())), upstream };
    rig.daemon.wait_pool("api", |pool| pool["shared"]["connected"] == true);
    let (mut client, mut server) = rig.running("/");
    let task = rig.daemon.submit("api", "a");
    rig.daemon.wait_pool("api", |pool| pool["shared"]["backlog"] == 1);
    assert_eq!(rig.daemon.read("started"), "");
    server.send(OK);
    client.expect_ok();
    rig.daemon.wait_started(1);
    let _waiting = rig.get("/second");
    rig.daemon.wait_pool("api", |pool| pool["totals"]["accepted"] == 3 && pool["running"] == 1);
    rig.daemon.write("gate", "");
    assert_eq!(rig.daemon.wait(&task)["state"], "succeeded");
    rig.daemon.wait_pool("api", |pool| pool["queued"] == 0 && pool["running"] == 1);
}

#[test]
fn silence_gives_504_but_a_quiet_event_stream_lasts_until_its_client_leaves() {
    let rig = Rig::start("workers = 2\ntimeout = '1s'", "");
    let (mut listener, mut events) = rig.running("/events");
    events.send("HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n");
    listener.head();
    let (mut client, mut server) = rig.running("/");
    assert!(client.expect_refusal(504, "timed_out").all("retry-after").is_empty());
    assert_eq!(server.rest(), "");
    events.send("data: 1\n\n");
    assert_eq!(listener.chunk(), "data: 1\n\n");
    drop(listener);
    assert_eq!(events.rest(), "");
    assert_eq!((rig.total("succeeded"), rig.total("failed")), (1, 1));
}

#[test]
fn a_stalled_upload_gives_way_to_a_request_that_waits() {
    let rig = Rig::start("workers = 1\nqueue_timeout = '30s'", "");
    let mut stalled = rig.send("PUT / HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n1");
    let mut abandoned = rig.upstream.accept();
    let _running = rig.running("/next");
    stalled.expect_refusal(408, "slow_client");
    assert!(abandoned.rest().ends_with("\r\n\r\n1"));
}

#[test]
fn a_client_that_stalls_in_its_head_or_stops_reading_is_cut_off() {
    let upstream = Upstream::new();
    let pool = config(&upstream.url, "workers = 1", "");
    let daemon = Daemon::start(&format!("[service]\nclient_timeout = '1s'\n{pool}"));
    let rig = Rig { daemon, upstream };
    let mut unfinished = rig.send("GET / HTTP/1.1\r\nHo");
    let (_deaf, mut server) = rig.running("/");
    server.send("HTTP/1.1 200 OK\r\nContent-Length: 1000000000\r\n\r\n");
    let block = vec![0; 1_000_000];
    let sent = (0..1000).take_while(|_| server.stream().write_all(&block).is_ok()).count();
    assert!(sent < 100, "the gate took {sent} MB that its client did not read");
    assert_eq!(unfinished.rest(), "");
    assert_eq!(rig.total("failed"), 0);
}

#[test]
fn silent_connections_give_way_when_there_are_too_many() {
    let upstream = Upstream::new();
    let pool = config(&upstream.url, "workers = 1", "");
    let daemon =
        Daemon::start(&format!("[service]\nmax_connections = 4\nclient_timeout = '1h'\n{pool}"));
    let (address, rig) = (super::rig::address(&daemon), Rig { daemon, upstream });
    let _silent = Vec::from_iter((0..300).map(|_| Peer::connect(address)));
    rig.running("/");
}

/// Sends an endless reply until the gate closes the connection.
fn flood(mut server: Peer) {
    server.send("HTTP/1.1 200 OK\r\nContent-Length: 1000000000000\r\n\r\n");
    std::thread::spawn(move || while server.stream().write_all(&[0; 65536]).is_ok() {});
}

#[test]
fn a_client_that_stops_reading_gives_way_to_a_request_that_waits_and_a_slow_one_does_not() {
    let rig = Rig::start("workers = 2\nqueue_timeout = '30s'", "");
    let ((_deaf, first), (mut slow, second)) = (rig.running("/"), rig.running("/"));
    [first, second].into_iter().for_each(flood);
    let (mut next, mut last) = (rig.get("/"), rig.get("/"));
    slow.head();
    // 150 KB a second, at which the gate's socket takes nothing new for longer than 5 s.
    let (began, mut read) = (Instant::now(), 0);
    let mut read_until = |what, done: &mut dyn FnMut() -> bool| {
        wait_until(what, || {
            read += slow.bytes(150 * began.elapsed().as_millis() as usize - read).len();
            done()
        });
    };
    let mut servers = Vec::new();
    read_until("a worker", &mut || {
        servers.extend(rig.upstream.try_accept());
        !servers.is_empty() || rig.daemon.pool("api")["totals"]["expired"] != 0
    });
    let freed = Instant::now();
    read_until("another look at the slow client", &mut || freed.elapsed().as_secs() >= 2);
    assert!(servers.len() == 1 && rig.upstream.try_accept().is_none());
    for _ in 0..2 {
        servers[0].head();
        servers[0].send(OK);
    }
    [&mut next, &mut last].into_iter().for_each(|client| drop(client.expect_ok()));
}

#[test]
fn neither_a_stalled_client_nor_an_open_stream_counts_as_a_slow_upstream() {
    let rig = Rig::start("workers = 4", "");
    let (mut client, mut server) = rig.running("/");
    for _ in 0..40 {
        server.send(OK);
        client.expect_ok();
        client.send("GET / HTTP/1.1\r\nHost: a\r\n\r\n");
        server.head();
    }
    server.send("HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n");
    let (deaf, flooding) = rig.running("/");
    flood(flooding);
    let seconds = || {
        let history = rig.daemon.get("/v1/pools/api/history").json();
        history["points"].as_array().unwrap().len()
    };
    let first = seconds();
    wait_until("some samples", || seconds() >= first + 4);
    assert_eq!(rig.daemon.pool("api")["advice"], serde_json::json!([]));
    drop((client, deaf));
    let pool = rig.daemon.wait_pool("api", |pool| pool["running"] == 0);
    assert!(pool["recent"]["run"]["p99_seconds"].as_f64().unwrap() < 2.5, "{pool}");
}

#[test]
fn a_stalled_client_gives_way_only_to_those_that_wait_for_a_limit_which_it_fills() {
    let pool = "workers = 50\nper_key = 1\nqueue_timeout = '60s'";
    let rig = Rig::start(pool, "key_header = 'x-key'");
    let stall = |key: &str| {
        let head = format!("PUT / HTTP/1.1\r\nHost: a\r\nX-Key: {key}\r\nContent-Length: 2");
        let (client, mut server) = (rig.send(&(head + "\r\n\r\n1")), rig.upstream.accept());
        server.head();
        (client, server)
    };
    let ((mut harmless, mut server), _busy) = (stall("a"), rig.get_with("/", "X-Key: b\r\n"));
    let (_working, _waiting) = (rig.upstream.accept(), rig.get_with("/", "X-Key: b\r\n"));
    // Each of these is cut off after 5 s, so the first has stalled for well over that.
    for key in ["c", "d"] {
        let (mut stalled, _server) = stall(key);
        let _next = rig.get_with("/", &format!("X-Key: {key}\r\n"));
        stalled.expect_refusal(408, "slow_client");
        let mut next = rig.upstream.accept();
        next.head();
        next.send("HTTP/1.1 204 Done\r\nConnection: close\r\n\r\n");
    }
    harmless.send("2");
    assert_eq!(server.bytes(2), "12");
    server.send(OK);
    harmless.expect_ok();
}

#[test]
fn a_stalled_client_is_not_in_the_way_of_tasks_behind_a_held_handler() {
    let handler = Mock::start(|_, _| hyper::StatusCode::TOO_MANY_REQUESTS);
    let rig = Rig::start(
        &format!("workers = 50\nper_key = 1\nurl = '{}'", handler.url),
        "key_header = 'k'",
    );
    rig.daemon.post("/v1/pools/api/batch", "{\"payload\":\"x\"}\n".repeat(20)).expect(200);
    rig.daemon.wait_log("api: held");
    let put = |key| format!("PUT / HTTP/1.1\r\nHost: a\r\nK: {key}\r\nContent-Length: 2\r\n\r\n1");
    let (mut harmless, mut server) = (rig.send(&put("a")), rig.upstream.accept());
    server.head();
    let (mut stalled, _server) = (rig.send(&put("b")), rig.upstream.accept());
    let _next = rig.send(&put("b"));
    stalled.expect_refusal(408, "slow_client");
    harmless.send("2");
    assert_eq!(server.bytes(2), "12");
}

#[test]
fn a_steady_reader_gets_the_end_of_a_reply_that_meets_a_full_buffer() {
    const REPLIES: usize = 1800;
    let mock = Mock::start(|_, _| "x".repeat(4000));
    let pool = config(&mock.url, "workers = 1", "");
    let daemon = Daemon::start(&format!("[service]\nclient_timeout = '2s'\n{pool}"));
    let mut client = Peer::connect(super::rig::address(&daemon));
    rustix::net::sockopt::set_socket_recv_buffer_size(client.stream(), 64 << 10).unwrap();
    client.send("GET / HTTP/1.1\r\nHost: a\r\n\r\n".repeat(REPLIES));
    for number in 0..REPLIES {
        assert_eq!(client.message().1.len(), 4000);
        // At this pace the kernel takes nothing from the gate for longer than `client_timeout`.
        if number < 400 {
            std::thread::sleep(Duration::from_millis(15));
        }
    }
}
