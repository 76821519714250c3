//! Reloads, stops and systemd's sockets.

use std::net::{TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use super::rig::{OK, Peer, Rig, Upstream, address, config};
use crate::harness::{Client, Daemon, GATED, HOTPOOL, Mock, Signal, wait_until};

#[test]
fn a_gate_that_moves_or_leaves_finishes_its_requests() {
    for removes in [false, true] {
        let rig = Rig::start("workers = 1", "");
        let (old, (mut running, mut server)) = (address(&rig.daemon), rig.running("/"));
        let mut waiting = rig.get("/");
        rig.wait_queued(1);
        let moved = config(&rig.upstream.url, "workers = 1", "listen = 'api.sock'");
        rig.daemon.reconfigure(if removes { "[pools]" } else { &moved }).expect(200);
        wait_until("the old port to close", || TcpStream::connect(old).is_err());
        assert_eq!(rig.daemon.path("api.sock").exists(), !removes);
        server.send(OK);
        assert_eq!(running.expect_ok().all("connection"), ["close"]);
        server.head();
        server.send(OK);
        waiting.expect_ok();
    }
}

#[test]
fn a_waiting_request_goes_to_the_new_upstream() {
    for listen in ["", "listen = 'moved.sock'"] {
        let (rig, new) = (Rig::start("workers = 1", ""), Upstream::new());
        let _running = rig.running("/");
        let _waiting =
            rig.send("PUT /a HTTP/1.1\r\nHost: localhost\r\nContent-Length: 2\r\n\r\nhi");
        rig.wait_queued(1);
        rig.daemon
            .reconfigure(&config(&format!("{}/v2", new.url), "workers = 2", listen))
            .expect(200);
        let (head, body) = new.accept().message();
        assert_eq!((head.path(), body.as_str()), ("/v2/a", "hi"));
    }
}

#[test]
fn no_request_fails_while_a_gate_is_retuned_renamed_and_widened() {
    let mock = Mock::start(|_, _| "ok");
    let daemon = Daemon::start(&config(&mock.url, "workers = 1", ""));
    let (address, is_done) = (address(&daemon), AtomicBool::new(false));
    let file = |round: usize| {
        let listen =
            format!("listen = '{}:{}'", ["127.0.0.1", "0.0.0.0"][round / 20], address.port());
        let file = config(&mock.url, &format!("workers = {}", 1 + round % 3), &listen);
        file.replace("pools.api", ["pools.api", "pools.renamed"][usize::from(round % 4 == 2)])
    };
    std::thread::scope(|threads| {
        for _ in 0..3 {
            threads.spawn(|| {
                while !is_done.load(SeqCst) {
                    Client::Tcp { address, token: None }.get("/").expect(200);
                }
            });
        }
        let statuses = Vec::from_iter((0..24).map(|round| daemon.reconfigure(&file(round)).status));
        is_done.store(true, SeqCst);
        assert_eq!(statuses, [200; 24]);
    });
}

#[test]
fn a_port_that_cannot_be_bound_changes_nothing() {
    let (rig, taken) = (Rig::start("workers = 1", ""), TcpListener::bind("127.0.0.1:0").unwrap());
    let listen = format!("listen = '{}'", taken.local_addr().unwrap());
    let refused = rig.daemon.reconfigure(&config(&rig.upstream.url, "workers = 7", &listen));
    assert!(refused.expect(422).text().contains("cannot listen on"));
    let onto_a_file = config(&rig.upstream.url, "workers = 7", "listen = './daemon.log'");
    rig.daemon.reconfigure(&onto_a_file).expect(422);
    assert_eq!(rig.daemon.pool("api")["workers"], 1);
    rig.running("/");
}

#[test]
fn a_pool_with_only_a_gate_takes_no_tasks_and_loses_none() {
    let upstream = Upstream::new();
    let only_gate = config(&upstream.url, "workers = 1", "");
    let mut daemon = Daemon::start(&format!("[pools.api]\nworkers = 0\n{GATED}"));
    let task = daemon.submit("api", "kept");
    assert!(daemon.reconfigure(&only_gate).expect(422).text().contains("1 unfinished"));
    daemon.restart();
    assert!(daemon.post("/v1/pools/api/tasks", "").expect(422).text().contains("only a gate"));
    assert_eq!(daemon.task(&task)["state"], "queued");
    daemon.write("gate", "");
    daemon.reconfigure(&config(&upstream.url, &format!("workers = 1\n{GATED}"), "")).expect(200);
    assert_eq!(daemon.wait(&task)["state"], "succeeded");
}

#[test]
fn a_stop_lets_running_and_waiting_requests_finish() {
    let mut rig = Rig::start("workers = 1", "");
    let (old, (mut running, mut server)) = (address(&rig.daemon), rig.running("/"));
    let (_idle, mut waiting) = (Peer::connect(old), rig.get("/"));
    rig.wait_queued(1);
    rig.daemon.signal(Signal::TERM);
    wait_until("the port to close", || TcpStream::connect(old).is_err());
    server.send(OK);
    running.expect_ok();
    server.head();
    server.send(OK);
    waiting.expect_ok();
    assert!(rig.daemon.exit().success());
}

#[test]
fn a_stop_waits_for_a_request_no_longer_than_stop_timeout() {
    let upstream = Upstream::new();
    let pool = config(&upstream.url, "workers = 1\ntimeout = '1h'", "");
    let daemon = Daemon::start(&format!("[service]\nstop_timeout = '100ms'\n{pool}"));
    let mut rig = Rig { daemon, upstream };
    let (mut client, _server) = rig.running("/");
    let mut waiting = rig.get("/");
    rig.wait_queued(1);
    assert!(rig.daemon.stop().success());
    assert_eq!(client.rest(), "");
    waiting.expect_refusal(503, "stopping");
}

#[test]
fn a_task_that_a_stop_interrupts_leaves_its_worker_to_no_request() {
    let upstream = Upstream::new();
    let pool = config(&upstream.url, &format!("workers = 1\nurl = '{}'", upstream.url), "");
    let daemon = Daemon::start(&format!("[service]\nstop_timeout = '100ms'\n{pool}"));
    let mut rig = Rig { daemon, upstream };
    rig.daemon.submit("api", "");
    // The upstream goes on with the call, although the daemon hangs up.
    let _call = rig.upstream.accept();
    let mut waiting = rig.get("/");
    rig.wait_queued(1);
    assert!(rig.daemon.stop().success());
    assert!(rig.upstream.try_accept().is_none());
    waiting.expect_refusal(503, "stopping");
}

#[test]
fn a_socket_from_systemd_keeps_requests_across_a_restart_and_never_serves_the_api() {
    let (socket, mock) = (TcpListener::bind("127.0.0.1:0").unwrap(), Mock::start(|_, _| "ok"));
    let address = socket.local_addr().unwrap();
    let with_gate = config(&mock.url, "workers = 1", &format!("listen = '{address}'"));
    let mut daemon = Daemon::new(&with_gate);
    for (name, has_gate_at_start) in [("hotpool.socket", true), ("gate", false)] {
        daemon.write("pool.toml", if has_gate_at_start { &with_gate } else { "[pools]" });
        let mut client = Peer::connect(address);
        client.send("GET /v1/status HTTP/1.1\r\nHost: a\r\n\r\n");
        let mut serve = daemon.program("sh");
        let script = "LISTEN_PID=$$ LISTEN_FDS=1 exec \"$0\" serve 3<&0 </dev/null";
        serve.args(["-c", script, HOTPOOL]).env("LISTEN_FDNAMES", name);
        serve.stdin(OwnedFd::from(socket.try_clone().unwrap()));
        daemon.spawn(serve);
        daemon.wait_ready();
        daemon.reconfigure(&with_gate).expect(200);
        client.expect_ok();
        assert!(daemon.stop().success());
    }
}

#[test]
fn a_renamed_pool_takes_only_the_workers_that_the_old_one_has_left() {
    let rig = Rig::start("workers = 2", "");
    let (mut first, second) = (rig.running("/1"), rig.running("/2"));
    let renamed = config(&rig.upstream.url, "workers = 2", "").replace("pools.api", "pools.new");
    rig.daemon.reconfigure(&renamed).expect(200);
    let address = rig.daemon.pool("new")["gate"].as_str().unwrap().parse().unwrap();
    let _clients = [(); 2].map(|()| Peer::get(address, ""));
    let pool = rig.daemon.wait_pool("new", |pool| pool["totals"]["accepted"] == 2);
    assert_eq!(pool["running"], 0);
    first.1.send(OK);
    let pool = rig.daemon.wait_pool("new", |pool| pool["running"] != 0);
    assert_eq!(pool["running"], 1);
    drop(second);
    rig.daemon.wait_pool("new", |pool| pool["running"] == 2 && pool["limited_by"].is_null());
}

#[test]
fn a_renamed_pool_counts_the_old_ones_requests_against_per_key() {
    let (pool, gate) = ("workers = 9\nper_key = 1", "key_header = 'x-key'");
    let rig = Rig::start(pool, gate);
    let (_client, mut server) = (rig.get_with("/", "x-key: a\r\n"), rig.upstream.accept());
    let renamed = config(&rig.upstream.url, pool, gate).replace("pools.api", "pools.new");
    rig.daemon.reconfigure(&renamed).expect(200);
    let address = rig.daemon.pool("new")["gate"].as_str().unwrap().parse().unwrap();
    let _clients = ["a", "b"].map(|key| Peer::get(address, &format!("x-key: {key}\r\n")));
    let pool = rig.daemon.wait_pool("new", |pool| pool["totals"]["accepted"] == 2);
    assert!(pool["running"] == 1 && pool["queued"] == 1, "{pool}");
    server.send(OK);
    rig.daemon.wait_pool("new", |pool| pool["running"] == 2);
}

#[test]
fn the_log_and_the_status_of_a_gate_speak_of_requests() {
    let upstream = Upstream::new();
    let file = |queue| {
        let pool = config(&upstream.url, &format!("workers = 1\nqueue = {queue}"), "");
        format!("[service]\nstop_timeout = '100ms'\n{pool}")
    };
    let (daemon, longer) = (Daemon::start(&file(1)), file(2));
    let mut rig = Rig { daemon, upstream };
    let ((_first, mut server), _waiting) = (rig.running("/"), rig.get("/"));
    rig.wait_queued(1);
    rig.get("/").expect_refusal(429, "full");
    rig.daemon.wait_log("refused: 1");
    rig.daemon.reconfigure(&longer).expect(200);
    server.send(OK);
    server.head();
    server.send("HTTP/1.1 503 Away\r\nRetry-After: 100\r\nContent-Length: 9\r\n\r\n");
    rig.daemon.wait_log("held");
    let status = rig.daemon.cli(&["status"]).ok();
    assert!(status.contains(&format!("gate on {}", address(&rig.daemon))), "{status}");
    rig.daemon.stop();
    let said = status + &rig.daemon.log();
    assert!(["task", "submit", "run again"].iter().all(|word| !said.contains(word)), "{said}");
}

#[test]
fn a_gates_new_pool_starts_nothing_beside_requests_that_wait_for_a_rate_a_key_or_room() {
    let blocked = format!("workers = 1\nqueue = 1\n{GATED}");
    for pool in ["workers = 9\nrate = '1/h'", "workers = 9\nper_key = 1", &blocked] {
        let rig = Rig::start(&format!("queue_timeout = '60s'\n{pool}"), "key_header = 'k'");
        let _first =
            (pool != blocked).then(|| (rig.get_with("/", "K: a\r\n"), rig.upstream.accept()));
        if pool == blocked {
            rig.daemon.submit("api", "runs");
            rig.daemon.wait_started(1);
            rig.daemon.submit("api", "fills the queue");
        }
        let waiting = rig.get_with("/", "K: a\r\n");
        rig.daemon
            .wait_pool("api", |it| it[if pool == blocked { "blocked" } else { "queued" }] == 1);
        let renamed = config(&rig.upstream.url, pool, "").replace("pools.api", "pools.new");
        // Only a pool that stays in the file keeps the requests that wait for room.
        let kept = if pool == blocked { format!("[pools.api]\n{pool}") } else { String::new() };
        rig.daemon.reconfigure(&(renamed + &kept)).expect(200);
        let new = rig.daemon.pool("new");
        assert!(new["limit"] == 0, "{pool}: {new}");
        waiting.abort();
        rig.daemon.wait_pool("new", |it| it["limit"] != 0);
        rig.daemon.write("gate", "");
    }
}
