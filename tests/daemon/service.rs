//! The daemon as a process: signals, logs, and what it tells the service manager.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{UnixDatagram, UnixListener, UnixStream};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use serde_json::Value;

use crate::harness::{Client, Daemon, GATED, HOTPOOL, PATIENCE, Signal, wait_for, wait_until};

const ECHO: &str = "[pools.echo]\nworkers = 1\ncommand = ['cat']\n";

#[test]
fn a_sighup_during_start_up_kills_nothing() {
    let mut daemon = Daemon::new("[pools.p]\nworkers = 1\nprocess = ['./worker']");
    let wait = "touch starting; until [ -e gate ]; do [ -e starting ] || exit; sleep 0.02; done";
    daemon.script("worker", &format!("{wait}; echo '{{\"ready\":true}}'; cat >/dev/null"));
    daemon.spawn(daemon.command(&["serve"]));
    wait_until("the worker to start", || daemon.path("starting").exists());
    daemon.write("pool.toml", "[pools.p]\nworkers = 2\nprocess = ['./worker']");
    (0..100).for_each(|_| daemon.signal(Signal::HUP));
    daemon.write("gate", "");
    daemon.wait_ready();
    daemon.wait_pool("p", |pool| pool["workers"] == 2);
}

#[test]
fn a_stopping_daemon_refuses_reloads_answers_reads_and_hurries_on_a_second_signal() {
    let mut daemon = Daemon::start(&format!("[pools.p]\nworkers = 1\n{GATED}"));
    let id = daemon.submit("p", "a");
    daemon.wait_started(1);
    daemon.signal(Signal::INT);
    wait_until("the stop to begin", || daemon.status()["stopping"] == true);
    assert_eq!(daemon.post("/v1/reload", "").expect(503).json()["code"], "stopping");
    daemon.get("/healthz").expect(503);
    assert_eq!(daemon.task(&id)["state"], "running");

    let idle = daemon.connect();
    assert!(daemon.stop().success());
    assert!(!daemon.path(".hotpool/hotpool.sock").exists());
    drop(idle);
}

#[test]
fn a_second_daemon_leaves_the_socket_of_the_first_alone() {
    let daemon = Daemon::start(ECHO);
    assert_ne!(daemon.cli(&["serve"]).code, Some(0));
    assert_eq!(daemon.status()["pid"], daemon.pid());
}

#[test]
fn the_service_manager_hears_of_readiness_reloads_progress_and_the_stop() {
    let config = format!("[service]\nstop_timeout = '2h'\n{ECHO}");
    let mut daemon = Daemon::new(&config);
    let manager = UnixDatagram::bind(daemon.path("notify")).unwrap();
    manager.set_read_timeout(Some(PATIENCE)).unwrap();
    let hear = |text: &str| {
        wait_for(text, || {
            let mut message = [0; 4096];
            let length = manager.recv(&mut message).unwrap();
            Some(String::from_utf8_lossy(&message[..length]).into_owned())
                .filter(|m| m.contains(text))
        })
    };
    let mut serve = daemon.program("sh");
    serve.args(["-c", r#"WATCHDOG_PID=$$ exec "$0" serve"#, HOTPOOL]);
    serve.env("NOTIFY_SOCKET", daemon.path("notify")).env("WATCHDOG_USEC", "2000000");
    daemon.spawn(serve);

    assert_eq!(hear("READY=1"), "READY=1\nSTATUS=echo: 0/1 running, 0 queued\n");
    daemon.get("/healthz").expect(200);
    hear("WATCHDOG=1");
    daemon.write("pool.toml", "[pools.echo");
    assert!(hear("RELOADING=1").contains("MONOTONIC_USEC="));
    hear("READY=1\nSTATUS=FILE REFUSED: ");
    daemon.signal(Signal::TERM);
    // Two hours, the tasks' grace of 5 s and a margin of 15 s.
    assert_eq!(hear("STOPPING=1"), "STOPPING=1\nEXTEND_TIMEOUT_USEC=7220000000\n");
    drop(manager);
    assert!(daemon.exit().success());
}

/// Starts the daemon as systemd would, with `socket` as descriptor 3.
fn activate(daemon: &mut Daemon, socket: &UnixListener) {
    let mut serve = daemon.program("sh");
    serve.args(["-c", r#"LISTEN_FDS=1 LISTEN_PID=$$ exec "$0" serve 3<&0 </dev/null"#, HOTPOOL]);
    serve.stdin(OwnedFd::from(socket.try_clone().unwrap()));
    daemon.spawn(serve);
    daemon.wait_ready();
}

#[test]
fn with_a_passed_socket_restarts_under_load_lose_no_connection() {
    let mut daemon = Daemon::new("[pools.p]\nworkers = 0\nqueue = 1000000\ncommand = ['cat']");
    let path = daemon.path("passed.sock");
    let (socket, client) = (UnixListener::bind(&path).unwrap(), Client::Unix(path.clone()));
    activate(&mut daemon, &socket);
    let (accepted, done) = (AtomicUsize::new(0), AtomicBool::new(false));
    let load = || {
        while !done.load(Relaxed) {
            let status = client.post("/v1/pools/p/tasks", "a").status;
            assert!(matches!(status, 202 | 503), "{status}");
            accepted.fetch_add(usize::from(status == 202), Relaxed);
        }
    };
    // It reconnects only when an answer tells it to.
    let kept_alive = || {
        while !done.load(Relaxed) {
            let mut stream = UnixStream::connect(&path).unwrap();
            stream.set_read_timeout(Some(PATIENCE)).unwrap();
            let mut lines = BufReader::new(stream.try_clone().unwrap()).lines();
            let mut answer = String::new();
            while !answer.contains("connection: close") && !done.load(Relaxed) {
                stream.write_all(b"POST /v1/pools/p/tasks HTTP/1.1\r\nhost: a\r\n\r\n").unwrap();
                answer.clear();
                while !answer.ends_with('}') {
                    answer += &lines.next().expect("the connection was dropped").unwrap();
                }
                accepted.fetch_add(usize::from(answer.starts_with("HTTP/1.1 202")), Relaxed);
            }
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(load);
            scope.spawn(kept_alive);
        }
        for _ in 0..3 {
            let before = accepted.load(Relaxed);
            wait_until("load", || accepted.load(Relaxed) > before + 20);
            assert!(daemon.stop().success());
            activate(&mut daemon, &socket);
        }
        done.store(true, Relaxed);
    });
    assert_eq!(client.pool("p")["queued"], accepted.into_inner());
}

#[test]
fn a_long_stop_answers_on_the_passed_socket_again() {
    let mut daemon = Daemon::new(&format!("[pools.p]\nworkers = 1\n{GATED}"));
    let socket = UnixListener::bind(daemon.path("passed.sock")).unwrap();
    activate(&mut daemon, &socket);
    daemon.submit("p", "a");
    daemon.wait_started(1);
    daemon.signal(Signal::TERM);
    let client = Client::Unix(daemon.path("passed.sock"));
    wait_until("an answer during the stop", || client.status()["stopping"] == true);
    daemon.write("gate", "");
    assert!(daemon.exit().success());
}

#[test]
fn the_limit_on_open_files_is_raised_for_the_daemon_alone() {
    let mut daemon = Daemon::new("[pools.p]\nworkers = 1\ncommand = ['sh']");
    let mut serve = daemon.program("sh");
    serve.args(["-c", r#"ulimit -Sn 100; ulimit -Hn 900; exec "$0" serve"#, HOTPOOL]);
    daemon.spawn(serve);
    daemon.wait_ready();
    let script = "ulimit -Sn; awk '/open files/ { print $4 }' /proc/$PPID/limits";
    assert_eq!(daemon.output(&daemon.submit_with("p", "wait=1m", script)), "100\n900\n");
}

#[test]
fn json_logs_have_fields_and_no_line_for_a_task() {
    let config = format!("[service]\nlog_format = 'json'\n{ECHO}");
    let daemon = Daemon::start(&config);
    let before = daemon.wait_log("is ready");
    daemon.submit_with("echo", "wait=1m", "a");
    assert_eq!(daemon.log().lines().last(), Some(&*before));
    daemon.reconfigure(&config.replace("= 1", "= 3")).expect(200);
    let line: Value = serde_json::from_str(&daemon.wait_log("workers 1 -> 3")).unwrap();
    assert_eq!((line["pool"].as_str(), line["generation"].as_u64()), (Some("echo"), Some(2)));
}

#[test]
fn a_workers_escapes_stay_text_in_the_log() {
    let mut daemon = Daemon::new("[pools.p]\nworkers = 1\nprocess = ['./worker']");
    daemon.script("worker", r#"printf 'red\033[31m\rforged\n{"ready":true}\n'; cat >/dev/null"#);
    daemon.serve();
    let line = daemon.wait_log("forged");
    assert!(line.contains("red") && !line.contains(char::is_control), "{line:?}");
}

#[test]
fn in_the_journal_a_line_has_a_priority_and_no_time() {
    let mut daemon = Daemon::new(ECHO);
    let log = File::create(daemon.path("daemon.log")).unwrap().metadata().unwrap();
    let mut serve = daemon.command(&["serve"]);
    serve.env("JOURNAL_STREAM", format!("{}:{}", log.dev(), log.ino()));
    daemon.spawn(serve);
    assert!(daemon.wait_log("is ready").starts_with("<6>hotpool "));
    daemon.write("pool.toml", "[pools.echo");
    assert!(daemon.wait_log("previous settings").starts_with("<3>"));
}
