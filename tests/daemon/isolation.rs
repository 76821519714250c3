//! One pool's trouble is its own, and a slow start or reload keeps nobody else waiting.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};

use crate::cli::assert_fails;
use crate::harness::{Daemon, Signal, signal, wait_for, wait_until};

/// Logs its argument to `loads`. It fails once `fail.ARG` exists, and is ready once `gate.ARG` does.
const WORKER: &str = r#"echo $1 >> loads
until [ -e gate.$1 ]; do
    [ -e fail.$1 ] || [ ! -e loads ] && { echo "no model $1" >&2; exit 1; }
    sleep 0.02
done
echo '{"ready":true}'; exec sed -u "s/\"payload\":\"/\"output\":\"$1 /""#;

fn model(name: &str, version: &str) -> String {
    format!("[pools.{name}]\nworkers = 1\nprocess = ['./worker', '{version}']\n")
}

fn cat(name: &str, workers: usize) -> String {
    format!("[pools.{name}]\nworkers = {workers}\ncommand = ['cat']\n")
}

/// Starts a daemon whose workers of version `old` are ready at once, and waits only for its API.
fn start(config: &str) -> Daemon {
    let mut daemon = Daemon::new(config);
    daemon.script("worker", WORKER);
    daemon.write("gate.old", "");
    daemon.spawn(daemon.command(&["serve"]));
    daemon.wait_log("is ready");
    daemon
}

fn loads(daemon: &Daemon, version: &str) -> usize {
    daemon.read("loads").lines().filter(|line| *line == version).count()
}

fn save_slowly(daemon: &Daemon, config: &str) {
    daemon.write("pool.toml", config);
    wait_until("the new worker", || loads(daemon, "new") > 0);
}

fn ask(daemon: &Daemon, pool: &str) -> String {
    daemon.cli(&["submit", pool, "hi", "--wait"]).ok()
}

fn exit(mut child: Child) -> Option<i32> {
    wait_for("the command to end", || child.try_wait().unwrap()).code()
}

#[test]
fn a_save_that_reverts_a_hanging_one_applies_at_once() {
    let daemon = start(&(model("m", "old") + &cat("p", 64)));
    save_slowly(&daemon, &(model("m", "new") + "ready_timeout = '1h'\n" + &cat("p", 64)));
    daemon.reconfigure(&(model("m", "old") + &cat("p", 1))).expect(200);
    assert!(daemon.pool("p")["workers"] == 1 && daemon.pool("m")["generation"] == 1);
    assert_eq!(daemon.status()["config"]["pending"], serde_json::json!([]));
}

#[test]
fn a_slow_save_stays_whole_and_later_ones_pass_it_without_restarting_its_workers() {
    let daemon = start(&(model("m", "old") + &cat("p", 4) + &cat("q", 1)));
    save_slowly(&daemon, &(model("m", "new") + "retries = 1\n" + &cat("p", 4) + &cat("q", 2)));
    daemon.wait_log("for the workers of m");
    assert!(daemon.cli(&["status"]).ok().contains("for the workers of m"));

    assert!(daemon.cli(&["set", "p.workers", "0"]).ok().starts_with("p: workers 4 -> 0"));
    assert_eq!(daemon.cli(&["set", "m.queue", "7"]).ok(), "m: queue 1024 -> 7, generation 2\n");
    assert_eq!(daemon.cli(&["set", "p.workers", "0x"]).ok(), "no change\n");
    assert_eq!((ask(&daemon, "m"), &daemon.pool("q")["workers"]), ("old hi".into(), &1.into()));

    let mut reload = daemon.command(&["reload"]).stdout(Stdio::null()).spawn().unwrap();
    daemon.cli(&["reload", "--restart", "p"]).ok();
    assert_eq!(reload.try_wait().unwrap(), None);
    daemon.write("gate.new", "");
    assert_eq!(exit(reload), Some(0));
    assert_eq!((ask(&daemon, "m"), &daemon.pool("q")["workers"]), ("new hi".into(), &2.into()));
    assert_eq!((loads(&daemon, "new"), &daemon.pool("m")["queue"]), (1, &7.into()));
}

#[test]
fn new_workers_do_not_wait_for_another_pools() {
    let daemon = start(&model("m", "old"));
    save_slowly(&daemon, &model("m", "new"));
    daemon.write("pool.toml", model("m", "new") + &model("n", "old"));
    daemon.wait_log("n: added");
    assert_eq!((ask(&daemon, "n"), ask(&daemon, "m")), ("old hi".into(), "old hi".into()));
}

#[test]
fn a_save_whose_workers_fail_is_refused_whole_and_holds_back_no_later_one() {
    let daemon = start(&(model("m", "old") + &cat("p", 4) + &cat("q", 1)));
    daemon.write("fail.new", "");
    daemon.reconfigure(&(model("m", "new") + &cat("p", 4) + &cat("q", 2))).expect(422);
    daemon.cli(&["set", "p.workers", "0"]).ok();
    assert_fails(&daemon.cli(&["reload"]), 78, "no model new");
    assert!(daemon.pool("p")["workers"] == 0 && daemon.pool("q")["workers"] == 1);
    assert!(daemon.status()["config"]["error"].is_string());
    daemon.reconfigure(&(model("m", "old") + &cat("p", 0) + &cat("q", 2))).expect(200);
    assert!(daemon.status()["config"]["error"].is_null() && daemon.pool("q")["workers"] == 2);
}

#[test]
fn a_slow_set_that_fails_takes_back_only_its_own_change() {
    let daemon = start(&(model("m", "old") + &cat("p", 4)));
    let mut set = daemon.command(&["set", "m.process", "['./worker', 'new']"]);
    let set = set.stderr(Stdio::null()).spawn().unwrap();
    wait_until("the new worker", || loads(&daemon, "new") > 0);
    daemon.cli(&["set", "p.workers", "0"]).ok();
    daemon.write("fail.new", "");
    assert_eq!(exit(set), Some(78));
    assert_eq!(daemon.read("pool.toml").replace('"', "'"), model("m", "old") + &cat("p", 0));
}

#[test]
fn a_secret_that_was_rotated_for_one_pool_holds_back_no_save_for_another() {
    for fails in [false, true] {
        let mut daemon = Daemon::new(&(model("m", "old") + "env.S.file = 's'\n" + &cat("p", 4)));
        daemon.script("worker", WORKER);
        ["gate.old", "s"].iter().for_each(|file| daemon.write(file, "first"));
        daemon.serve();
        fs::remove_file(daemon.path("gate.old")).unwrap();
        daemon.write("s", "second");
        if fails {
            daemon.write("fail.old", "");
        }
        let set = daemon.cli(&["set", "p.workers", "0"]).ok();
        assert_eq!(set, "p: workers 4 -> 0, generation 2\n");
        assert_eq!(daemon.pool("m")["generation"], 1);
        daemon.write("gate.old", "");
        daemon.cli(&["reload"]).ok();
        assert_eq!(daemon.pool("m")["generation"], 2);
    }
}

#[test]
fn a_pool_that_is_slow_to_start_says_so_and_keeps_its_tasks() {
    let daemon = start(&(model("m", "new") + &cat("p", 1)));
    daemon.wait_log("m: starting");
    let id = daemon.submit("m", "hi");
    assert_eq!(ask(&daemon, "p"), "hi");
    assert!(daemon.cli(&["status"]).ok().contains("starting: its workers"));
    daemon.cli(&["set", "m.queue", "7"]).ok();
    assert_eq!(daemon.task(&id)["state"], "queued");
    daemon.write("gate.new", "");
    assert_eq!((&daemon.wait(&id)["attempts"], loads(&daemon, "new")), (&1.into(), 1));
    assert!(daemon.pool("m")["hold"].is_null());
}

#[test]
fn a_daemon_stops_while_a_pool_is_starting() {
    assert!(start(&(model("m", "new") + "ready_timeout = '1h'")).stop().success());
}

#[test]
fn a_worker_that_exits_at_start_up_holds_only_its_pool_until_it_mends() {
    let daemon = start(&(model("m", "new") + &cat("p", 1)));
    daemon.write("fail.new", "");
    daemon.wait_pool("m", |pool| pool["hold"]["reason"].to_string().contains("no model new"));
    let id = daemon.submit("m", "hi");
    assert_eq!(ask(&daemon, "p"), "hi");
    daemon.write("gate.new", "");
    assert_eq!(daemon.wait(&id)["state"], "succeeded");
}

#[test]
fn a_program_or_secret_that_is_missing_at_start_up_holds_only_its_pool_until_it_comes() {
    let job = "[pools.job]\nworkers = 1\ncommand = ['./job']\n";
    let secret = "[pools.s]\nworkers = 1\ncommand = ['printenv', 'S']\nenv.S.file = 's'\n";
    let daemon = start(&format!("{job}{secret}{}", cat("p", 1)));
    assert!(daemon.pool("job")["hold"]["reason"].to_string().contains("cannot be found"));
    let ids = ["job", "s"].map(|pool| daemon.submit(pool, ""));
    daemon.cli(&["set", "job.workers", "2", "p.workers", "2"]).ok();
    assert_fails(&daemon.cli(&["reload", "--restart", "job"]), 78, "cannot be found");
    assert!(ask(&daemon, "p") == "hi" && daemon.task(&ids[1])["state"] == "queued");
    daemon.script("job", "echo found");
    daemon.write("s", "hunter2");
    ids.iter().for_each(|id| drop(daemon.wait(id)));
    assert_eq!(ids.map(|id| daemon.output(&id)), ["found\n", "hunter2\n"]);
}

#[test]
fn a_worker_that_was_missing_and_then_fails_is_tried_until_it_starts() {
    let daemon = start(&model("m", "new").replace("./worker", "./late"));
    let id = daemon.submit("m", "hi");
    daemon.write("fail.new", "");
    daemon.script("late", WORKER);
    daemon.wait_log("no model new");
    daemon.write("gate.new", "");
    assert_eq!(daemon.wait(&id)["state"], "succeeded");
}

#[test]
fn only_a_save_that_brings_in_something_missing_is_refused() {
    let file = "[pools.job]\nworkers = 1\ncommand = ['./job']\ndir = 'work'\nenv.S.file = 's'\n";
    let mut daemon = Daemon::new(&format!("{file}{}[service]\ntoken_file = 't'\n", cat("p", 1)));
    daemon.write("t", "token".repeat(8));
    daemon.script("job", "true");
    daemon.write("s", "hunter2");
    fs::create_dir(daemon.path("work")).unwrap();
    daemon.serve();
    fs::remove_dir(daemon.path("work")).unwrap();
    ["job", "s", "t"].iter().for_each(|name| fs::remove_file(daemon.path(name)).unwrap());

    assert_eq!(daemon.cli(&["set", "p.workers", "2"]).ok(), "p: workers 1 -> 2, generation 2\n");
    assert_eq!(
        daemon.cli(&["set", "job.workers", "0"]).ok(),
        "job: workers 1 -> 0, generation 2\n"
    );
    for command in ["reload", "check"] {
        assert_fails(&daemon.cli(&[command]), 0, "pool.toml:5: pools.job.env.S names");
    }
    assert!(daemon.cli(&["status"]).ok().contains("pools.job.command runs \"./job\""));
    assert_fails(&daemon.cli(&["set", "p.command", "['./job']"]), 78, "cannot be found");
    assert_fails(&daemon.cli(&["check", "--offline"]), 78, "cannot be read");
}

#[test]
fn a_log_that_nobody_reads_is_dropped_and_counted_and_stops_nothing() {
    // Each refusal is logged, with the name that it was given.
    let restart = serde_json::json!({ "restart": ["x".repeat(100_000)] }).to_string();
    for reads_later in [false, true] {
        let daemon = Daemon::new(&cat("p", 1));
        let mut child = daemon.command(&["serve"]).stderr(Stdio::piped()).spawn().unwrap();
        wait_until("the daemon", || daemon.try_request("GET", "/healthz", &[], "").is_ok());
        wait_until("dropped lines", || {
            daemon.post("/v1/reload", &restart).expect(422);
            daemon.status()["log_lines_dropped"] != 0
        });
        assert_eq!(ask(&daemon, "p"), "hi");
        if reads_later {
            let mut lines = BufReader::new(child.stderr.as_mut().unwrap()).lines();
            assert!(lines.any(|line| line.unwrap().contains("log lines were dropped")));
        }
        signal(&child, Signal::TERM);
        assert_eq!(exit(child), Some(0));
    }
}

#[test]
fn a_port_that_is_held_for_a_moment_is_waited_for() {
    let holder = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = holder.local_addr().unwrap();
    let mut daemon = Daemon::new(&format!("service.listen = '{address}'\n{}", cat("p", 1)));
    daemon.spawn(daemon.command(&["serve"]));
    daemon.wait_log("is in use");
    drop(holder);
    daemon.wait_ready();
    daemon.tcp().get("/v1/status").expect(200);
}

#[test]
fn a_gates_socket_that_is_held_for_a_moment_is_waited_for() {
    let upstream = crate::harness::Mock::start(|_, _| "ok");
    let gate = crate::gate::rig::config(&upstream.url, "workers = 1", "listen = 'gate.sock'");
    let mut daemon = Daemon::new(&gate);
    let holder = std::os::unix::net::UnixListener::bind(daemon.path("gate.sock")).unwrap();
    daemon.spawn(daemon.command(&["serve"]));
    daemon.wait_log("is in use");
    drop(holder);
    daemon.wait_ready();
    crate::harness::Client::Unix(daemon.path("gate.sock")).get("/").expect(200);
}
