//! What a task prints, while it runs and afterwards.

use std::fs::File;
use std::io::{Read, Write};
use std::process::Child;

use super::backend::{Backend, Fixture, pool};
use crate::harness::{Daemon, wait_for, wait_until};

on_both_backends! {
    a_task_is_followed_from_its_wait_through_a_retry_to_its_end,
    a_workers_stderr_goes_to_the_task_that_it_was_running,
    a_reader_that_stalls_slows_no_task_and_learns_what_it_missed,
    escapes_and_binary_data_stay_text,
    following_outlasts_a_restart,
    the_log_of_a_command_that_passed_max_output_ends_as_the_command_did,
}

const GATE: &str = "gate() { until [ -e $1 ]; do [ -e pool.toml ] || exit 1; sleep 0.02; done; }";
const READY: &str = r#"echo '{"ready":true}'"#;
const EACH_TASK: &str = r#"while read line; do id=$(echo "$line" | cut -d'"' -f4)"#;
const ANSWER: &str = r#"printf '{"id":"%s","output":"answer"}\n' $id"#;

fn start(backend: Backend, settings: &str, kind: &str, script: &str) -> Fixture {
    let mut daemon = backend.prepare(&pool(settings, &format!("{kind} = ['./run']")));
    daemon.script("run", &format!("{GATE}\n{script}"));
    daemon.serve();
    daemon
}

/// `hotpool logs -f`, writing to the files `followed` and `notices`.
struct Follower(Child);

impl Follower {
    fn start(daemon: &Daemon, id: &str) -> Self {
        let file = |name| File::create(daemon.path(name)).unwrap();
        let mut command = daemon.command(&["logs", "-f", id]);
        Self(command.stdout(file("followed")).stderr(file("notices")).spawn().unwrap())
    }

    fn ends_well(&mut self) -> bool {
        wait_for("logs -f to end", || self.0.try_wait().unwrap()).success()
    }
}

impl Drop for Follower {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn wait_followed(daemon: &Daemon, text: &str) {
    wait_until(text, || daemon.read("followed") == text);
}

fn a_task_is_followed_from_its_wait_through_a_retry_to_its_end(backend: Backend) {
    let settings = "workers = 1\npaused = true\nretries = 1\nbackoff.max = '10ms'";
    let script = "n=$HOTPOOL_ATTEMPT; echo out $n; gate a$n; echo err $n >&2; [ $n = 2 ]";
    let daemon = start(backend, settings, "command", script);
    let id = daemon.submit("p", "");
    let waiting = daemon.cli(&["logs", &id]);
    assert!(waiting.stdout.is_empty() && waiting.stderr.contains("is queued"), "{waiting:?}");
    let mut follower = Follower::start(&daemon, &id);
    daemon.cli(&["resume", "p"]).ok();
    wait_followed(&daemon, "out 1\n");
    assert_eq!(daemon.cli(&["logs", &id]).ok(), "out 1\n");
    daemon.write("a1", "");
    wait_followed(&daemon, "out 1\nerr 1\nout 2\n");
    daemon.write("a2", "");
    assert!(follower.ends_well());
    assert_eq!(daemon.read("followed"), "out 1\nerr 1\nout 2\nerr 2\n");
    assert_eq!(daemon.read("notices"), "hotpool: attempt 2\n");

    assert_eq!(daemon.cli(&["logs", "-f", &id]).ok(), "out 2\nerr 2\n");
    let lines = daemon.get(&format!("/v1/tasks/{id}/logs")).expect(200).lines();
    assert_eq!([&lines[0]["stream"], &lines[1]["stream"]], ["stdout", "stderr"]);
    assert_eq!(lines[2]["task"]["state"], "succeeded");
    daemon.get("/v1/tasks/none/logs?follow=true").expect(404);
}

fn a_workers_stderr_goes_to_the_task_that_it_was_running(backend: Backend) {
    let script = format!(
        r#"echo loading >&2; {READY}; {EACH_TASK}
        printf '{{"task":"%s","log":"began","progress":0.5}}\n' $id; gate go
        echo "for $id" >&2; {ANSWER}; done"#
    );
    let daemon = start(backend, "workers = 1", "process", &script);
    let ids = Vec::from_iter((0..30).map(|_| daemon.submit("p", "")));
    let mut follower = Follower::start(&daemon, &ids[0]);
    wait_followed(&daemon, "began\n");
    wait_until("progress", || daemon.cli(&["list"]).ok().contains("running 50%"));
    daemon.write("go", "");
    assert!(follower.ends_well());
    assert_eq!(daemon.read("followed"), format!("began\nfor {}\n", ids[0]));
    for id in &ids {
        daemon.wait(id);
        // The two lines come through two pipes, in either order.
        let log = daemon.cli(&["logs", id]).ok();
        assert_eq!(log.replacen("began\n", "", 1), format!("for {id}\n"));
        assert!(log.contains("began"));
    }
}

#[test]
fn stderr_that_could_be_any_of_a_workers_tasks_goes_to_none() {
    let log = r#"printf '{"task":"%s","log":"mine"}\n' $id"#;
    let script = format!("{READY}; {EACH_TASK}; echo whose >&2; {log}; {ANSWER}; done");
    let daemon = start(Backend::Journal, "workers = 2\nper_process = 2", "process", &script);
    let id = daemon.submit_with("p", "wait=60s", "");
    assert_eq!(daemon.cli(&["logs", &id]).ok(), "mine\n");
    daemon.wait_log("whose");
}

fn a_reader_that_stalls_slows_no_task_and_learns_what_it_missed(backend: Backend) {
    let script = "echo first >&2; gate go; yes | head -c 30000000 >&2; echo last >&2";
    let daemon = start(backend, "workers = 1", "command", script);
    let (id, mut stream) = (daemon.submit("p", ""), daemon.connect());
    write!(stream, "GET /v1/tasks/{id}/logs?follow=true HTTP/1.0\r\n\r\n").unwrap();
    let mut answer = Vec::new();
    while !String::from_utf8_lossy(&answer).contains("first") {
        let mut more = [0; 1024];
        let count = stream.read(&mut more).unwrap();
        assert!(count > 0);
        answer.extend(&more[..count]);
    }
    daemon.write("go", "");
    assert_eq!(daemon.wait(&id)["state"], "succeeded");

    stream.read_to_end(&mut answer).unwrap();
    let answer = String::from_utf8(answer).unwrap();
    let lines = answer.split_once("\r\n\r\n").unwrap().1.lines();
    let lines = Vec::from_iter(lines.map(|line| line.parse::<serde_json::Value>().unwrap()));
    let text = String::from_iter(lines.iter().filter_map(|line| line["text"].as_str()));
    let skipped: u64 = lines.iter().filter_map(|line| line["skipped"].as_u64()).sum();
    assert!(text.ends_with("y\nlast\n") && skipped > 20_000_000, "{skipped}");
    assert_eq!(skipped + text.len() as u64, 30_000_011);
}

fn escapes_and_binary_data_stay_text(backend: Backend) {
    let daemon = start(backend, "workers = 1", "command", "cat >&2; gate go; exit 3");
    let id = daemon.submit("p", b"\x1b]0;title\x07\xff\0\xc2\x9b2J\rend\n");
    let shown = "\\u{1b}]0;title\\u{7}\u{fffd}\\u{0}\\u{9b}2J\\rend\n";
    let mut follower = Follower::start(&daemon, &id);
    wait_followed(&daemon, shown);
    daemon.write("go", "");
    assert!(follower.ends_well());
    assert!(daemon.read("notices").contains("the task failed: "));
    assert_eq!(daemon.cli(&["logs", &id]).ok(), shown);
    let json = daemon.cli(&["logs", &id, "--json"]).ok();
    assert!(!json.contains(|c: char| c.is_control() && c != '\n'), "{json}");
}

fn following_outlasts_a_restart(backend: Backend) {
    let mut daemon = start(backend, "workers = 1", "command", "echo began; gate go; echo ended");
    let id = daemon.submit("p", "");
    let mut follower = Follower::start(&daemon, &id);
    wait_followed(&daemon, "began\n");
    daemon.kill();
    daemon.serve();
    wait_followed(&daemon, "began\nbegan\n");
    daemon.write("go", "");
    assert!(follower.ends_well());
    assert_eq!(daemon.read("followed"), "began\nbegan\nended\n");
    assert!(daemon.read("notices").contains("the log begins again"));
}

#[test]
#[ignore = "needs nats-server"]
fn another_daemon_shows_a_shared_tasks_log_and_progress() {
    let script = format!(
        r#"{READY}; {EACH_TASK}; echo began >&2
        printf '{{"task":"%s","progress":0.5}}\n' $id; gate go; echo ended >&2; {ANSWER}; done"#
    );
    let runs = start(Backend::Nats, "workers = 1", "process", &script);
    let file = runs.read("pool.toml").replace("workers = 1", "workers = 0");
    let looks = Daemon::start(&file.replace("./run", "cat"));
    let id = runs.submit("p", "");
    looks.wait_pool("p", |pool| pool["shared"]["connected"] == true);
    let mut follower = Follower::start(&looks, &id);
    wait_followed(&looks, "began\n");
    wait_until("progress", || looks.task(&id)["progress"]["fraction"] == 0.5);
    assert_eq!(looks.cli(&["logs", &id]).ok(), "began\n");
    runs.write("go", "");
    assert!(follower.ends_well());
    assert_eq!(looks.read("followed"), "began\nended\n");
    assert_eq!(looks.cli(&["logs", &id]).ok(), "began\nended\n");
}

#[test]
fn a_stderr_that_was_cut_says_so_where_its_start_was() {
    let daemon = start(Backend::Journal, "workers = 1", "command", "seq 30000 >&2; exit 3");
    let id = daemon.submit_with("p", "wait=60s", "");
    let log = daemon.cli(&["logs", &id]).ok();
    assert!(log.starts_with("[earlier stderr was cut]\n") && log.ends_with("\n30000\n"));
    let list = daemon.cli(&["list"]).ok();
    assert!(list.trim_end().ends_with("status 3: 30000"), "{list}");
}

fn the_log_of_a_command_that_passed_max_output_ends_as_the_command_did(backend: Backend) {
    for (most, last) in [(0, 20), (10, 20), (10, 300_000), (100_000, 300_000)] {
        let settings = format!("workers = 1\nmax_output = {most}");
        let mut daemon = start(backend, &settings, "command", "seq $(cat)");
        let id = daemon.submit("p", last.to_string());
        daemon.wait(&id);
        daemon.restart();
        let all = String::from_iter((1..=last).map(|number| format!("{number}\n")));
        let (skipped, ran) = (all.len() - most.min(64 << 10), daemon.cli(&["logs", &id]));
        assert_eq!(ran.stderr.contains(&format!("{skipped} bytes skipped")), most > 0);
        assert!(ran.ok() == all[skipped..]);
        assert_eq!(daemon.output(&id), all[..most]);
    }
}
