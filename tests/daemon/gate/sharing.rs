//! A pool with a gate and a handler. They share the limit, and each downstream has its own health.

use hyper::StatusCode;

use super::rig::{OK, Rig, address, config};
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
    for _ in 0..5 {
        let (mut client, mut server) = rig.running("/");
        server.send("HTTP/1.1 500 Oops\r\nConnection: close\r\nContent-Length: 0\r\n\r\n");
        client.head();
    }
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
