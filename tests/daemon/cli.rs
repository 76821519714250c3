//! The command line, against the real daemon.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::process::Stdio;

use crate::harness::{Daemon, GATED, Ran, Signal, run, signal, wait_until};

const ECHO: &str = "[pools.p]\nworkers = 2\ncommand = ['cat']\n";
/// Fails with its payload on stderr, until a file `fixed` exists.
const FLAKY: &str =
    "[pools.p]\nworkers = 1\ncommand = ['sh', '-c', 'test -e fixed || { cat >&2; exit 3; }']";

#[track_caller]
pub fn assert_fails(ran: &Ran, code: i32, message: &str) {
    assert!(ran.code == Some(code) && ran.stderr.contains(message), "{ran:?}");
}

#[test]
fn the_shipped_file_checksums_a_file() {
    let daemon = Daemon::start(include_str!("../../pool.toml"));
    let expected = daemon.program("sha256sum").arg("pool.toml").output().unwrap().stdout;
    assert_eq!(
        daemon.cli(&["submit", "checksum", "pool.toml", "--wait"]).ok().as_bytes(),
        expected
    );
}

#[test]
fn a_task_is_submitted_awaited_and_shown() {
    let daemon = Daemon::start(ECHO);
    let id = daemon.cli_with(&["submit", "p", "--key", "a&b =c"], "one\r\n\x1b").ok();
    let id = id.trim();
    assert_eq!(daemon.cli(&["wait", id]).ok(), "one\r\n\x1b");
    assert_eq!(daemon.cli(&["show", id, "--output"]).ok(), "one\r\n\x1b");
    assert_eq!(daemon.cli(&["show", id, "--json"]).json()["key"], "a&b =c");
    assert_eq!(daemon.cli(&["submit", "p", "two", "--wait", "--json"]).json()["output"], "two");
    let once = || daemon.cli(&["submit", "p", "x", "--idempotency-key", "k"]).ok();
    assert_eq!(once(), once());
    assert_eq!(daemon.cli(&["list", "p", "--json"]).ok().lines().count(), 3);
    let newest = daemon.cli(&["list", "-n", "2"]);
    assert!(newest.stdout.lines().count() == 3 && newest.stderr.contains("--all"), "{newest:?}");
}

#[test]
fn a_failed_task_fails_the_command_stays_text_and_can_be_retried() {
    let daemon = Daemon::start(FLAKY);
    let nasty = "\x1b[2J\u{9b}$(id)\u{202e}";
    let failed = daemon.cli(&["submit", "p", nasty, "--key", nasty, "--wait"]);
    assert_fails(&failed, 1, r"\u{1b}[2J");
    let id = daemon.cli(&["list", "--state", "failed", "--json"]).json()["id"].clone();
    let id = id.as_str().unwrap();
    let shown =
        [&["show", id][..], &["show", id, "--json"], &["list"]].map(|args| daemon.cli(args).ok());
    assert!(!(shown.concat() + &failed.stderr).contains(['\x1b', '\u{9b}', '\u{202e}']));

    daemon.cli(&["retry", id]).ok();
    assert_eq!(daemon.cli(&["wait", id]).code, Some(1));
    daemon.write("fixed", "");
    assert_eq!(daemon.cli(&["retry", "--failed", "p"]).ok(), "1 task queued again\n");
    daemon.cli(&["wait", "--pool", "p"]).ok();
    assert_eq!(daemon.task(id)["state"], "succeeded");
}

#[test]
fn cancel_ends_one_task_or_a_whole_pool() {
    let daemon = Daemon::start(&format!("[pools.p]\nworkers = 1\n{GATED}"));
    let ids = ["a", "b", "c"].map(|payload| daemon.submit("p", payload));
    daemon.wait_started(1);
    assert_fails(
        &daemon.cli(&["wait", "--pool", "p", "--timeout", "10ms"]),
        124,
        "still unfinished",
    );
    let one = daemon.cli(&["cancel", "nonsense", &ids[1]]);
    assert_eq!((one.code, one.stdout), (Some(65), format!("{} cancelled\n", ids[1])));
    assert_eq!(daemon.cli(&["cancel", "--pool", "p"]).ok(), "2 tasks cancelled\n");
    assert_eq!(daemon.read("started"), "a\n");
}

#[test]
fn each_kind_of_failure_has_its_exit_code() {
    let mut daemon = Daemon::new(
        "[pools.p]\nworkers = 0\nqueue = 0\nwhen_full = 'reject'\nmax_payload = 2\ncommand = ['cat']",
    );
    assert_fails(&daemon.cli(&["status"]), 69, "start one with `hotpool serve`");
    assert_fails(&daemon.cli(&["serve", "--config", "none.toml"]), 78, "none.toml: cannot be read");
    daemon.serve();
    assert_fails(&daemon.cli(&["submit"]), 2, "<POOL>");
    assert_fails(&daemon.cli(&["submit", "q/../p", "x"]), 65, "there is no pool");
    assert_fails(&daemon.cli(&["wait", "nonsense"]), 65, "unknown");
    assert_fails(&daemon.cli_with(&["submit", "p"], "xyz"), 65, "max_payload");
    assert_fails(&daemon.cli(&["submit", "p", "x", "--json"]), 75, r#""code":"full""#);

    let mut closed = daemon.command(&["status", "--watch"]);
    let mut closed = closed.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    drop(closed.stdout.take());
    let ended = closed.wait_with_output().unwrap();
    assert_eq!((ended.status.code(), ended.stderr), (Some(141), Vec::new()));
}

#[test]
fn the_daemon_is_found_while_its_file_is_broken() {
    let mut daemon = Daemon::new(&format!("[service]\nstate_dir = 'state'\n{ECHO}"));
    daemon.spawn(daemon.command(&["serve"]));
    crate::harness::wait_until("the daemon", || daemon.cli(&["status"]).code == Some(0));
    for broken in
        ["[service\nstate_dir = 'state'", "a = '''\n[service]\nstate_dir = 'state' # x\n["]
    {
        daemon.write("pool.toml", broken);
        assert_fails(&daemon.cli(&["reload"]), 78, "is not valid TOML");
        let status = daemon.cli(&["status"]).ok();
        assert!(
            status.starts_with("THE FILE WAS REFUSED") && status.contains("pool.toml:"),
            "{status}"
        );
    }
}

#[test]
fn over_tcp_the_token_is_needed() {
    let daemon = Daemon::start(&format!("service.listen = '127.0.0.1:0'\n{ECHO}"));
    let url = format!("http://{}", daemon.status()["listen"].as_str().unwrap());
    let submit = ["submit", "p", "hi", "--wait", "--url", &url, "--token-file", ".hotpool/token"];
    assert_eq!(daemon.cli(&submit).ok(), "hi");
    let mut wrong = daemon.command(&["status", "--url", &url]);
    wrong.env("HOTPOOL_TOKEN", "wrong");
    assert_fails(&run(wrong, ""), 77, "token");
}

#[test]
fn status_shows_the_limit_the_backlog_and_draining_generations() {
    let daemon = Daemon::start(&format!("[pools.p]\nworkers = 2\nqueue = 9\n{GATED}"));
    daemon.cli_with(&["submit", "p", "--lines"], "a\nb\nc").ok();
    daemon.wait_started(2);
    let set = daemon.cli(&["set", "p.workers", "1"]).ok();
    assert_eq!(set, "p: workers 2 -> 1, generation 2, 1 queued task carried over\n");
    let status = daemon.cli(&["status"]).ok();
    let row: Vec<_> = status.lines().nth(1).unwrap().split_whitespace().take(3).collect();
    assert_eq!(row, ["p", "2/1", "1/9"]);
    assert!(status.contains("p: generation 1 is draining 2 tasks"), "{status}");
    let pool = daemon.pool("p");
    assert!(pool["draining"] == 1 && pool["old_generations"][0]["running"] == 2, "{pool}");
    assert!(
        daemon.cli(&["reload", "--restart", "p"]).ok().starts_with("p: restarted, generation 3")
    );
}

#[test]
fn a_pool_removed_while_paused_says_that_its_backlog_is_kept() {
    let daemon = Daemon::start(&format!("{ECHO}[pools.q]\nworkers = 0\ncommand = ['cat']"));
    let id = daemon.submit("q", "kept");
    daemon.reconfigure(ECHO).expect(200);
    daemon.wait_log("q: removed, 1 queued task kept until it returns, since it is paused");
    let status = daemon.cli(&["status"]).ok();
    assert!(status.contains("cancel --pool q") && !status.contains("finishing"), "{status}");
    daemon.reconfigure(&format!("{ECHO}[pools.q]\nworkers = 1\ncommand = ['cat']")).expect(200);
    assert_eq!(daemon.wait(&id)["state"], "succeeded");
    daemon.wait_log("q: generation 1 drained, with nothing running");
}

#[test]
fn check_gives_the_verdict_alone_and_the_changes_with_a_daemon() {
    let mut daemon = Daemon::new(ECHO);
    assert_eq!(daemon.cli(&["check"]).ok(), "pool.toml: ok, 1 pool\n");
    daemon.write("bad.toml", ECHO.replace("cat", "./none"));
    assert_fails(&daemon.cli(&["check", "bad.toml"]), 78, "bad.toml:3: pools.p.command runs");
    daemon.cli(&["check", "bad.toml", "--library"]).ok();
    daemon.serve();
    assert_fails(&daemon.cli(&["check", "bad.toml"]), 78, "bad.toml:3: pools.p.command runs");
    daemon.write("new.toml", ECHO.replace('2', "3") + &ECHO.replace(".p", ".q"));
    let changes = "new.toml: ok, 2 pools\na reload would change:\np: workers 2 -> 3\nq: added\n";
    assert_eq!(daemon.cli(&["check", "new.toml"]).ok(), changes);
    assert_eq!(daemon.pool("p")["workers"], 2);
}

#[test]
fn set_keeps_comments_line_ends_owner_mode_and_symlinks() {
    let before = "\u{feff}# ours\r\n[pools.p]\r\n# why\r\nworkers = 2  # few\r\nqueue = 1\r\ncommand = ['cat']\r\n";
    let mut daemon = Daemon::new(before);
    let real = daemon.path("real.toml");
    fs::rename(daemon.path("pool.toml"), &real).unwrap();
    symlink("real.toml", daemon.path("pool.toml")).unwrap();
    fs::set_permissions(&real, PermissionsExt::from_mode(0o640)).unwrap();
    // Only root may give a file away.
    let _ = std::os::unix::fs::chown(&real, Some(12), Some(34));
    let owner = || real.metadata().map(|file| (file.uid(), file.gid(), file.mode())).unwrap();
    let first = owner();
    assert!(daemon.cli(&["set", "p.workers=3"]).ok().contains("no daemon is running"));
    daemon.serve();
    daemon.cli(&["set", "p.workers", "16", "p.backoff.max", "1m", "--unset", "p.queue"]).ok();
    assert_eq!(daemon.pool("p")["workers"], 16);
    let after = before.replace("2  #", "16  #").replace("queue = 1\r\n", "")
        + "backoff = { max = \"1m\" }\r\n";
    assert_eq!(daemon.read("real.toml"), after);
    assert!(daemon.path("pool.toml").is_symlink() && owner() == first);
}

#[test]
fn a_refused_set_leaves_the_file_as_it_was() {
    let file = "[pools.p]\nworkers = 1\nprocess = ['sh', '-c', 'echo {\\\"ready\\\":true}; cat']\n";
    let daemon = Daemon::start(file);
    for (key, value, error) in [
        ("p.workers", "-1", "expected 0 or more"),
        ("p.wrokers", "1", "the nearest is `workers`"),
        ("service.log_format", "json", "needs a restart"),
        ("p.process", "['sh', '-c', 'echo broken >&2']", "broken"),
    ] {
        assert_fails(&daemon.cli(&["set", key, value]), 78, error);
        assert_eq!(daemon.read("pool.toml"), file);
    }
    assert_fails(&daemon.cli(&["set", "q.workers", "1"]), 65, "the pools are p");
    assert!(daemon.status()["config"]["error"].is_null());
}

#[test]
fn a_fault_elsewhere_in_the_file_is_told_from_one_in_the_change() {
    let daemon = Daemon::start(ECHO);
    let own = daemon.cli(&["set", "p.workers", "-1"]).stderr;
    assert!(own.contains("expected 0 or more") && !own.contains("already"), "{own}");
    for (fault, line) in
        [("wrokers = 1", 7), ("queue = [", 7), ("[service]\nlisten = '127.0.0.1:0'", 8)]
    {
        let file = format!("{ECHO}[pools.q]\nworkers = 1\ncommand = ['cat']\n{fault}\n");
        daemon.write("pool.toml", &file);
        let ran = daemon.cli(&["pause", "p"]);
        for said in
            [&format!("pool.toml:{line}: "), "in the file already", "run this command again"]
        {
            assert_fails(&ran, 78, said);
        }
        assert_eq!(daemon.read("pool.toml"), file);
    }
}

#[test]
fn other_words_for_list_lead_to_it() {
    let ran = Daemon::new(ECHO).cli(&["search", "x"]);
    assert_fails(&ran, 2, "'list'");
    assert!(!ran.stderr.contains("serve"), "{ran:?}");
}

/// Holds the lock, as a daemon does that is slow to read its journal.
fn seem_to_start(daemon: &Daemon) -> fs::File {
    fs::create_dir(daemon.path(".hotpool")).unwrap();
    let lock = fs::File::create(daemon.path(".hotpool/lock")).unwrap();
    rustix::fs::fcntl_lock(&lock, rustix::fs::FlockOperation::LockExclusive).unwrap();
    lock
}

#[test]
fn a_pause_does_not_take_a_daemon_that_is_slow_to_start_for_none() {
    let daemon = Daemon::new(ECHO);
    let _lock = seem_to_start(&daemon);
    assert_fails(&daemon.cli(&["pause", "p"]), 69, "is not listening after");
    assert_eq!(daemon.read("pool.toml"), ECHO);
}

#[test]
fn a_command_waits_for_a_daemon_that_is_starting() {
    let mut daemon = Daemon::new(ECHO);
    let lock = seem_to_start(&daemon);
    let mut submit = daemon.command(&["submit", "p", "early", "--wait"]);
    submit.stdout(Stdio::piped()).stderr(fs::File::create(daemon.path("said")).unwrap());
    let submit = submit.spawn().unwrap();
    wait_until("the command to wait", || daemon.read("said").contains("waiting for the daemon"));
    signal(&submit, Signal::STOP);
    drop(lock);
    daemon.serve();
    signal(&submit, Signal::CONT);
    assert_eq!(submit.wait_with_output().unwrap().stdout, b"early");
}

#[test]
fn sets_at_the_same_time_all_apply() {
    let daemon = Daemon::start(ECHO);
    let set =
        |n| daemon.command(&["set", &format!("p.classes.c{n}=1")]).stdout(Stdio::null()).spawn();
    for mut child in Vec::from_iter((0..8).map(|n| set(n).unwrap())) {
        assert!(child.wait().unwrap().success());
    }
    assert_eq!(daemon.read("pool.toml").matches(" = 1").count(), 8);
}

#[test]
fn completions_man_pages_and_the_schema_are_printed() {
    let folder = Daemon::new(ECHO);
    assert!(folder.cli(&["completions", "bash"]).ok().contains("--idempotency-key"));
    assert!(folder.cli(&["man"]).ok().contains("Exit codes"));
    folder.cli(&["man", "pages"]).ok();
    assert!(folder.read("pages/hotpool-submit.1").contains("lines"));
    assert_eq!(folder.cli(&["schema"]).json()["title"], "pool.toml");
}

#[test]
fn check_leads_to_a_callback_secret_that_the_official_libraries_take() {
    let folder =
        Daemon::new(&format!("{ECHO}callbacks.c = {{ url = 'http://h', secret.file = 's' }}"));
    for (secret, code, message) in
        [("hunter2", 0, "does not start with whsec_"), ("whsec_hunter-2", 78, "base64")]
    {
        folder.write("s", secret);
        let ran = folder.cli(&["check"]);
        assert_fails(&ran, code, message);
        assert!(ran.stderr.contains("openssl rand") && !ran.stderr.contains("hunter"), "{ran:?}");
    }
    folder.write("s", "whsec_aHVudGVyMg==");
    assert_eq!(folder.cli(&["check"]).stderr, "");
}

#[test]
fn wait_follows_a_pool_that_has_left_the_file_until_its_backlog_ends() {
    let file = |name, workers| format!("[pools.{name}]\nworkers = {workers}\ncommand = ['cat']");
    let mut daemon = Daemon::start(&file("p", 0));
    daemon.submit("p", "");
    daemon.reconfigure(&file("other", 1)).expect(200);
    daemon.restart();
    let late = daemon.cli(&["wait", "--pool", "p", "--timeout", "2s"]);
    assert!(late.code == Some(124) && late.stderr.contains("not in the file"), "{late:?}");
    assert_eq!(daemon.cli(&["wait", "--pool", "typo"]).code, Some(65));

    let mut wait = daemon.command(&["wait", "--pool", "p"]);
    let notices = fs::File::create(daemon.path("notices")).unwrap();
    let mut wait = wait.stderr(notices).spawn().unwrap();
    wait_until("its notice", || !daemon.read("notices").is_empty());
    daemon.reconfigure(&file("p", 1)).expect(200);
    assert!(wait.wait().unwrap().success());
}

#[test]
fn retry_names_a_failure_by_its_input_and_waits_no_longer_than_its_timeout() {
    let daemon = Daemon::start("[pools.p]\nworkers = 1\ncommand = ['false']");
    let id = daemon.submit("p", "photo.png");
    daemon.wait(&id);
    let failed = daemon.cli(&["retry", "--failed", "p", "--wait"]);
    assert!(failed.stderr.contains(&format!("photo.png: task {id} failed")), "{failed:?}");
    daemon.cli(&["pause", "p"]).ok();
    for tasks in [&["--pool", "p", "--state", "failed,cancelled"][..], &[&id]] {
        let late = daemon.cli(&[&["retry", "--wait", "--timeout", "1s"], tasks].concat());
        assert_eq!(late.code, Some(124), "{late:?}");
        daemon.cli(&["cancel", &id]).ok();
    }
}

#[test]
fn a_state_alone_is_told_what_it_lacks() {
    let daemon = Daemon::new("");
    for verb in ["cancel", "retry", "wait"] {
        let ran = daemon.cli(&[verb, "--state", "queued"]);
        assert!(ran.code == Some(2) && ran.stderr.contains("--pool, --label or --key"), "{ran:?}");
    }
}

#[test]
fn a_list_fits_its_terminal_and_still_gives_inputs_and_causes() {
    let command = "command = ['sh', '-c', 'echo improper image header $(seq 99) >&2; exit 1']";
    let daemon = Daemon::start(&format!("[pools.thumbnails]\nworkers = 1\n{command}"));
    let input = format!("/photos/{}/0212.png", "写真".repeat(30));
    let id = daemon.submit_with("thumbnails", "label=run-1f0c9a7be3d2&wait=60s", input);
    for width in [60, 80, 120, 200] {
        let mut list = daemon.command(&["list"]);
        list.env("COLUMNS", width.to_string());
        let list = run(list, "").ok();
        assert!(list.lines().all(|line| console::measure_text_width(line) <= width), "{list}");
        assert!([&id, "0212.png", "improper image header"].iter().all(|it| list.contains(it)));
        assert_eq!(list.contains("run-1f0c9a7be3d2"), width >= 80, "{list}");
    }
}
