//! Reloads of the running daemon.

use std::fs::{self, File};
use std::io::Write;

use crate::harness::{Daemon, HOTPOOL, Signal, wait_until};

fn file(workers: usize) -> String {
    format!("[pools.p]\ncommand = ['cat']\nworkers = {workers}")
}

#[test]
fn a_hundred_sighups_among_saves_end_on_the_newest_file() {
    let daemon = Daemon::start(&file(0));
    for workers in 1..=100 {
        fs::write(daemon.path("pool.toml"), file(workers)).unwrap();
        daemon.signal(Signal::HUP);
    }
    daemon.wait_pool("p", |pool| pool["workers"] == 100);
    assert_eq!(daemon.post("/v1/reload", "").expect(200).json()["changes"], serde_json::json!([]));
}

#[test]
fn neither_sighup_nor_a_request_applies_half_a_save() {
    let daemon = Daemon::start(&file(4));
    let mut writer = File::create(daemon.path("pool.toml")).unwrap();
    writer.write_all(file(1).as_bytes()).unwrap();
    daemon.signal(Signal::HUP);
    daemon.wait_log("pool.toml: is still being written");
    let refused = daemon.cli(&["reload"]);
    assert_eq!((refused.code, &daemon.pool("p")["workers"]), (Some(78), &4.into()), "{refused:?}");
    writer.write_all(b"6").unwrap();
    drop(writer);
    daemon.wait_log("p: workers 4 -> 16, generation 2");
    wait_until("the error to clear", || daemon.status()["config"]["error"].is_null());
}

#[test]
fn sighup_reads_a_secret_again() {
    let mut daemon =
        Daemon::new("[pools.p]\nworkers = 1\ncommand = ['printenv', 'S']\nenv.S.file = 's'");
    daemon.write("s", "hunter2\n");
    daemon.serve();
    daemon.write("s", "hunter3\n");
    daemon.signal(Signal::HUP);
    daemon.wait_log("p: env changed, generation 2");
    assert_eq!(daemon.cli(&["submit", "p", "", "--wait"]).ok(), "hunter3\n");
    assert!(!format!("{}{}", daemon.log(), daemon.status()).contains("hunter"));
}

#[test]
fn a_change_that_needs_a_restart_is_refused_by_name() {
    let daemon = Daemon::start(&file(1));
    let with = |line: &str| daemon.reconfigure(&format!("[service]\n{line}\n{}", file(2)));
    let refused = with("state_dir = 'elsewhere'").expect(422).json();
    assert_eq!(refused["detail"], "pool.toml:2: service.state_dir changed, which needs a restart");
    assert!(daemon.cli(&["status"]).ok().contains("0/1 "));
    with("stop_timeout = '5s'").expect(200);
    daemon.wait_log("service: stop_timeout 1m -> 5s");
}

#[test]
#[ignore = "needs user namespaces"]
fn without_inotify_it_warns_and_polls() {
    let mut daemon = Daemon::new(&file(1));
    let mut command = daemon.program("unshare");
    // The limit is that of the new namespace alone.
    let script = r#"echo 0 > /proc/sys/user/max_inotify_watches && exec "$0" serve"#;
    command.args(["--user", "--map-root-user", "sh", "-c", script, HOTPOOL]);
    daemon.spawn(command);
    daemon.wait_ready();
    daemon.wait_log("cannot be watched");
    daemon.write("pool.toml", file(2));
    daemon.wait_pool("p", |pool| pool["workers"] == 2);
    assert_eq!(daemon.log().matches("cannot be watched").count(), 1);
}

#[test]
fn a_save_whose_writer_died_in_the_middle_of_a_line_changes_nothing() {
    let whole = format!("{}\n[pools.q]\ncommand = ['cat']\nworkers = 1\n", file(16));
    let daemon = Daemon::start(&whole);
    fs::write(daemon.path("pool.toml"), file(1)).unwrap();
    daemon.wait_log("pool.toml:3: stops partway through this line");
    assert_eq!(daemon.pool("p")["workers"], 16);
    daemon.reconfigure(&(file(1) + "\n")).expect(200);
}

#[test]
fn a_reload_gives_sizes_in_units_and_logs_nothing_of_a_callbacks_own_pool() {
    let mut daemon = Daemon::new(
        "[pools.p]\nworkers = 1\ncommand = ['cat']\n\
         [pools.p.callbacks.shop]\nurl = 'http://127.0.0.1:1'\nsecret.file = 'secret'\n",
    );
    daemon.write("secret", "whsec_c2l4dGVlbiBieXRlcyBhbmQgdGhlbiBzb21lIG1vcmU=");
    daemon.serve();
    for (key, value, change) in [
        ("service.backlog_size", "20GiB", "backlog_size 10GiB -> 20GiB"),
        ("p.max_output", "1025", "max_output 1MiB -> 1025"),
        ("p.max_memory", "500MB", "max_memory none -> 500MB"),
    ] {
        let said = daemon.cli(&["set", key, value]).ok();
        assert!(said.contains(change), "{said}");
    }
    daemon.stop();
    assert!(!daemon.log().contains("callbacks.shop: generation"), "{}", daemon.log());
}
