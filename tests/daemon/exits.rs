//! A command's exit code is true.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use hyper::StatusCode;
use parking_lot::Mutex;

use crate::cli::assert_fails;
use crate::harness::{Daemon, GATED, Mock, Signal, run, signal, wait_for, wait_until};

/// Passes requests on to the daemon, and loses the answer to the first POST.
#[derive(Clone, Default)]
struct Relay(Arc<Mutex<Vec<String>>>);

impl Relay {
    fn start(daemon: &Daemon, socket: &str) -> Self {
        let listener = UnixListener::bind(daemon.path(socket)).unwrap();
        let (relay, upstream) = (Self::default(), daemon.path(".hotpool/hotpool.sock"));
        let seen = relay.clone();
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let (seen, server) = (seen.clone(), UnixStream::connect(&upstream));
                std::thread::spawn(move || {
                    let _ = server.and_then(|server| seen.pass(&client, &server));
                    client.shutdown(Shutdown::Both)
                });
            }
        });
        relay
    }

    fn pass(&self, mut client: &UnixStream, mut server: &UnixStream) -> io::Result<()> {
        let mut head = [0; 4096];
        let length = client.read(&mut head)?;
        let request = String::from_utf8_lossy(&head[..length]).into_owned();
        let loses = request.starts_with("POST") && self.count("POST") == 0;
        self.0.lock().push(request);
        server.write_all(&head[..length])?;
        let (mut from, mut to) = (client.try_clone()?, server.try_clone()?);
        std::thread::spawn(move || (io::copy(&mut from, &mut to), to.shutdown(Shutdown::Both)));
        let mut answer = Vec::new();
        while loses && !answer.ends_with(br#""id"#) {
            server.read_exact(&mut head[..1])?;
            answer.push(head[0]);
        }
        if loses { Ok(()) } else { io::copy(&mut server, &mut client).map(drop) }
    }

    fn count(&self, text: &str) -> usize {
        self.0.lock().iter().filter(|request| request.contains(text)).count()
    }
}

#[test]
fn an_output_that_was_cut_fails_every_command_that_prints_it() {
    let daemon = Daemon::start("[pools.p]\nworkers = 1\nmax_output = 3\ncommand = ['cat']");
    let id = daemon.submit("p", "long");
    for args in [&["wait", &id][..], &["show", &id, "--output"], &["submit", "p", "long", "-w"]] {
        let ran = daemon.cli(args);
        assert_fails(&ran, 1, "max_output");
        assert_eq!(ran.stdout, "lon");
    }
    assert_eq!(daemon.cli(&["wait", &id, "--json"]).code, Some(1));
    assert_fails(&daemon.cli_with(&["submit", "p", "-lw"], "ok\nlong"), 1, "1 output cut");
}

#[test]
fn waiting_for_a_pool_fails_if_a_task_that_it_waited_for_did() {
    for restarts in [false, true] {
        let mut daemon = Daemon::start(&format!("[pools.p]\nworkers = 0\n{GATED}"));
        let ids = ["a", "b"].map(|payload| daemon.submit("p", payload));
        let relay = Relay::start(&daemon, "relay");
        let mut wait = daemon.command(&["wait", "--pool", "p", "--socket", "relay"]);
        let mut wait = wait.stderr(Stdio::null()).spawn().unwrap();
        wait_until("the command to wait", || relay.count("?wait=") > 0);
        daemon.delete(&format!("/v1/tasks/{}", ids[0])).expect(200);
        if restarts {
            daemon.restart();
        }
        daemon.write("gate", "");
        daemon.cli(&["set", "p.workers", "1"]).ok();
        assert_eq!(wait_for("the wait to end", || wait.try_wait().unwrap()).code(), Some(1));
        daemon.cli(&["wait", "--pool", "p"]).ok();
    }
}

#[test]
fn cancelling_a_task_that_has_succeeded_is_no_success() {
    let daemon = Daemon::start("[pools.p]\nworkers = 1\ncommand = ['cat']");
    let id = daemon.submit_with("p", "wait=1m", "");
    assert_fails(&daemon.cli(&["cancel", &id]), 65, "succeeded");
}

#[test]
fn a_duration_in_months_is_refused_everywhere() {
    let daemon = Daemon::start("[pools.p]\nworkers = 1\ncommand = ['cat']");
    assert_fails(&daemon.cli(&["submit", "p", "x", "--delay", "5M"]), 2, "m is minutes");
    assert_fails(&daemon.cli(&["set", "p.timeout", "5M"]), 78, "m is minutes");
    let refused = daemon.post("/v1/pools/p/tasks?delay=5M", "");
    assert!(refused.expect(400).text().contains("m is minutes"));
}

#[test]
fn an_answer_that_is_not_the_daemons_is_not_asked_for_again() {
    let folder = Daemon::new("");
    let codes =
        [(403, 77), (401, 77), (407, 77), (302, 69), (404, 69), (200, 69), (413, 65), (500, 70)];
    for (status, code) in codes {
        let asked = Arc::new(AtomicUsize::new(0));
        let count = asked.clone();
        let proxy = Mock::start(move |_, _| {
            count.fetch_add(1, Relaxed);
            (StatusCode::from_u16(status).unwrap(), axum::response::Html("<h1>No</h1>"))
        });
        for args in [&["wait", "id"][..], &["wait", "--pool", "p"], &["submit", "p", "x"]] {
            let mut command = folder.command(args);
            command.args(["--url", &proxy.url]).env("HOTPOOL_TOKEN", "t");
            assert_fails(&run(command, ""), code, &status.to_string());
        }
        assert_eq!(asked.load(Relaxed), 3);
    }
}

#[test]
fn a_submit_whose_answer_is_lost_is_accepted_once() {
    for payload in ["x", "--lines"] {
        let daemon = Daemon::start("[pools.p]\nworkers = 0\ncommand = ['cat']");
        let relay = Relay::start(&daemon, "relay");
        let ids = daemon.cli_with(&["submit", "p", payload, "--socket", "relay"], "x\n").ok();
        assert_eq!((ids.lines().count(), relay.count("POST")), (1, 2));
        assert_eq!(daemon.pool("p")["queued"], 1);
    }
}

#[test]
fn a_retry_that_has_lost_an_answer_can_still_be_interrupted() {
    let daemon = Daemon::start("[pools.p]\nworkers = 1\ncommand = ['false']");
    daemon.wait(&daemon.submit_with("p", "label=a", ""));
    daemon.cli(&["set", "p.workers", "0"]).ok();
    Relay::start(&daemon, "relay");
    let mut retry =
        daemon.command(&["retry", "--pool", "p", "--label", "a", "--wait", "--socket", "relay"]);
    let said = std::fs::File::create(daemon.path("said")).unwrap();
    let mut retry = retry.stderr(said).spawn().unwrap();
    wait_until("the second wait", || daemon.read("said").contains("waiting for all that match"));
    signal(&retry, Signal::TERM);
    assert_eq!(wait_for("the retry to end", || retry.try_wait().unwrap()).code(), Some(130));
}
