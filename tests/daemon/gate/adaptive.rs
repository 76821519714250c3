//! What an adaptive pool learns from a gate's requests.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use super::rig::{Peer, Rig, address, config};
use crate::harness::{Daemon, Mock, PATIENCE, wait_until};

const ADAPTIVE: &str = "workers = 20\nadaptive = true";

fn limit(daemon: &Daemon) -> u64 {
    daemon.pool("api")["adaptive"]["limit"].as_u64().unwrap()
}

#[test]
fn an_upstream_that_sends_its_head_and_then_fails_lowers_the_limit() {
    let rig = Rig::start(ADAPTIVE, "");
    let first = limit(&rig.daemon);
    for _ in 0..8 {
        let (mut client, mut server) = rig.running("/");
        server.send("HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n");
        drop(server);
        client.rest();
    }
    assert!(limit(&rig.daemon) < first);
}

#[test]
fn one_broken_path_does_not_lower_the_limit() {
    let rig = Rig::start(ADAPTIVE, "");
    let first = limit(&rig.daemon);
    rig.break_one_path();
    assert_eq!(limit(&rig.daemon), first);
}

#[test]
fn event_streams_do_not_count_against_the_limit() {
    let rig = Rig::start(ADAPTIVE, "");
    let first = limit(&rig.daemon);
    let open = |_| {
        let (mut client, mut server) = rig.running("/events");
        server.send("HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\ndata: 1\n\n");
        assert_eq!(client.head().status(), 200);
        (client, server)
    };
    let _streams = Vec::from_iter((0..first).map(open));
    wait_until("room beside the streams", || limit(&rig.daemon) >= 2 * first);
}

#[test]
fn the_limit_rises_although_every_client_is_slow() {
    let mock = Mock::start(|_, _| "ok");
    let daemon = Daemon::start(&config(&mock.url, ADAPTIVE, ""));
    let (first, address, is_done) = (limit(&daemon), address(&daemon), AtomicBool::new(false));
    let deadline = Instant::now() + PATIENCE;
    let upload = || {
        while !is_done.load(SeqCst) && Instant::now() < deadline {
            let mut client = Peer::connect(address);
            client.send("PUT / HTTP/1.1\r\nHost: a\r\nExpect: 100-continue\r\n");
            client.send("Content-Length: 2\r\n\r\n");
            if client.head().status() == 100 {
                std::thread::sleep(Duration::from_millis(100));
                client.send("hi");
                client.expect_ok();
            }
        }
    };
    std::thread::scope(|threads| {
        for _ in 0..20 {
            threads.spawn(upload);
        }
        wait_until("the limit to rise", || limit(&daemon) > first);
        is_done.store(true, SeqCst);
    });
}
