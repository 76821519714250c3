//! `hotpool submit --lines`.

use std::fs::File;
use std::io::Write;
use std::process::{Child, Stdio};

use crate::cli::assert_fails;
use crate::harness::{Daemon, GATED, Signal, signal, wait_for, wait_until};

const LINES: &[&str] = &["submit", "p", "--lines", "--wait"];

/// A `process` handler that answers with its payload, for many quick tasks.
const ECHO: &str =
    r#"process = ['sh', '-c', '''echo '{"ready":true}'; exec sed -u 's/"payload"/"output"/' ''']"#;

fn numbers(count: u64) -> String {
    (1..=count).map(|number| format!("{number}\n")).collect()
}

fn spawn(daemon: &Daemon, args: &[&str], input: &str) -> Child {
    let file = |name| File::create(daemon.path(name)).unwrap();
    let mut command = daemon.command(args);
    let child = command.stdin(Stdio::piped()).stdout(file("out")).stderr(file("err"));
    let child = child.spawn().unwrap();
    child.stdin.as_ref().unwrap().write_all(input.as_bytes()).unwrap();
    child
}

fn exit(mut child: Child) -> Option<i32> {
    wait_for("the command to end", || child.try_wait().unwrap()).code()
}

fn assert_complete_and_in_order(count: u64) {
    let daemon = Daemon::start(&format!("[pools.p]\nworkers = 4\n{ECHO}"));
    assert!(daemon.cli_with(LINES, numbers(count)).ok() == numbers(count));
    assert_eq!(daemon.pool("p")["totals"]["accepted"], count);
}

#[test]
fn more_lines_than_the_queue_holds_come_back_complete_and_in_order() {
    assert_complete_and_in_order(5000);
}

#[test]
#[ignore = "needs half a minute"]
fn a_hundred_thousand_lines_come_back_complete_and_in_order() {
    assert_complete_and_in_order(100_000);
}

#[test]
fn no_policy_for_a_full_queue_loses_a_line() {
    for policy in ["block", "reject", "drop-oldest", "caller-runs"] {
        for queue in [0, 3] {
            let keys = format!(
                "workers = 2\nqueue = {queue}\nwhen_full = '{policy}'\nsubmit_timeout = '1ms'"
            );
            let daemon = Daemon::start(&format!("[pools.p]\n{keys}\ncommand = ['cat']"));
            assert_eq!(daemon.cli_with(LINES, numbers(40)).ok(), numbers(40), "{keys}");
            assert_eq!(daemon.pool("p")["totals"]["accepted"], 40, "{keys}");
        }
    }
}

#[test]
fn no_line_is_dropped_where_fewer_tasks_may_start_than_there_are_workers() {
    let keys = "workers = 16\nqueue = 3\nwhen_full = 'drop-oldest'\nper_key = 1";
    let daemon = Daemon::start(&format!("[pools.p]\n{keys}\ncommand = ['cat']"));
    let args = [LINES, &["--key", "k"]].concat();
    assert_eq!(daemon.cli_with(&args, numbers(40)).ok(), numbers(40));
}

#[test]
fn a_bad_line_is_reported_by_number_and_the_others_are_not_lost() {
    let command = "command = ['sh', '-c', 'test $0 != bad && echo $0', '{payload}']";
    let daemon = Daemon::start(&format!("[pools.p]\nworkers = 2\nmax_payload = 8\n{command}"));
    let input = format!("one\n\nbad\n-option\n{}\n123456789\n12345678", "x".repeat(100_000));
    let ran = daemon.cli_with(LINES, input);
    assert_eq!(ran.stdout, "one\n12345678\n");
    for line in 3..=6 {
        assert_fails(&ran, 1, &format!("line {line}: "));
    }
    assert_fails(&ran, 1, "3 lines accepted: 2 succeeded, 1 did not; 3 lines refused");
}

#[test]
fn the_report_of_a_failed_line_says_which_of_the_output_is_its_own() {
    let daemon = Daemon::start("[pools.p]\nworkers = 2\ncommand = ['sh']");
    let ran = daemon.cli_with(LINES, "seq 2\nseq 3; false\necho ok\nprintf half; false\nfalse");
    assert_eq!(ran.stdout, "1\n2\n1\n2\n3\nok\nhalf\n");
    assert_fails(&ran, 1, "printed is lines 3 to 5 of the output\nhotpool: line 4: ");
    assert_fails(&ran, 1, "printed is line 7 of the output\nhotpool: line 5: ");
    assert_eq!(ran.stderr.matches("what it printed").count(), 2, "{ran:?}");
}

#[test]
fn input_is_read_as_people_save_it() {
    let daemon = Daemon::start("[pools.p]\nworkers = 2\ncommand = ['cat']");
    assert_eq!(daemon.cli_with(LINES, "\u{feff}a b\r\n \r\nc").ok(), "a b\nc\n");
    assert_eq!(daemon.cli_with(LINES, "").ok(), "");
    assert_eq!(daemon.cli_with(&["submit", "p", "-0", "-w"], "a\nb\0c\0").ok(), "a\nb\nc\n");
    let json = daemon.cli_with(&["submit", "p", "-lw", "--json"], *b"\n\xff\n").json();
    assert_eq!((&json["line"], &json["output_base64"]), (&2.into(), &"/w==".into()));
    assert_fails(&daemon.cli_with(LINES, *b"\xff\xfea\0\n\0"), 70, "UTF-16");
    assert_fails(&daemon.cli_with(LINES, "a\rb\r"), 70, "CR alone");
    let stopped = daemon.cli_with(LINES, "a\nb\0\nc");
    assert_fails(&stopped, 70, "the input from line 2 on was not submitted");
    assert_eq!(stopped.stdout, "a\n");
}

#[test]
fn ctrl_c_says_what_became_of_every_line() {
    let keys = "workers = 1\nqueue = 3\nsubmit_timeout = '100ms'";
    let daemon = Daemon::start(&format!("[pools.p]\n{keys}\n{GATED}"));
    daemon.write("gate.1", "");
    let child = spawn(&daemon, LINES, &numbers(1000));
    daemon.wait_pool("p", |pool| pool["totals"]["accepted"] == 5);
    wait_until("the first output", || daemon.read("out") == "1\n");
    signal(&child, Signal::INT);
    assert_eq!(exit(child), Some(130));
    let report = "hotpool: interrupted\n5 lines accepted: 1 succeeded, 0 did not, 4 left with the daemon\n\
        the input from line 6 on was not submitted\n";
    assert!(daemon.read("err").starts_with(report), "{}", daemon.read("err"));
    daemon.write("gate", "");
    daemon.cli(&["wait", "--pool", "p"]).ok();
    assert_eq!(daemon.read("started"), numbers(5));
}

#[test]
fn ctrl_c_counts_the_lines_that_ended_behind_an_unfinished_one() {
    let daemon = Daemon::start(&format!("[pools.p]\nworkers = 2\n{GATED}"));
    for line in 2..=4 {
        daemon.write(&format!("gate.{line}"), "");
    }
    let child = spawn(&daemon, LINES, &numbers(4));
    daemon.wait_pool("p", |pool| pool["totals"]["succeeded"] == 3);
    signal(&child, Signal::INT);
    assert_eq!(exit(child), Some(130));
    let report = "4 lines accepted: 3 succeeded, 0 did not, 1 left with the daemon\n\
        not printed, since output keeps the input's order: 3 lines that ended\n";
    assert!(daemon.read("err").contains(report), "{}", daemon.read("err"));
    daemon.write("gate", "");
}

#[test]
fn it_rides_out_a_crash_and_with_a_key_submits_no_line_twice() {
    let mut daemon = Daemon::start(&format!("[pools.p]\nworkers = 2\nqueue = 4\n{GATED}"));
    // With a limit of its own a line waits in the daemon, so the crash cuts a request short.
    let args = [LINES, &["--idempotency-key", "run", "--submit-timeout", "1m"]].concat();
    let mut child = spawn(&daemon, &args, &numbers(30));
    drop(child.stdin.take());
    daemon.wait_pool("p", |pool| pool["blocked"] == 1);
    daemon.kill();
    daemon.write("gate", "");
    daemon.serve();
    assert_eq!((exit(child), daemon.read("out")), (Some(0), numbers(30)));
    assert_eq!(daemon.cli_with(&args, numbers(30)).ok(), numbers(30));
    assert_eq!(daemon.cli(&["list", "--json"]).ok().lines().count(), 30);
}

/// Each output is 100,000 bytes, and the daemon keeps about ten. Line 1 waits for a file `gate`.
fn forgetful() -> Daemon {
    let wait = "until [ $0 != 1 ] || [ -e gate ] || [ ! -e pool.toml ]; do sleep 0.02; done";
    let command = format!("command = ['sh', '-c', '{wait}; printf %-99999s $0', '{{payload}}']");
    let pool = format!("[pools.p]\nworkers = 2\nmax_output = 100000\n{command}");
    Daemon::start(&format!("service.retain_size = '2MiB'\n{pool}"))
}

fn unpadded(output: &str) -> String {
    assert!(output.lines().all(|line| line.len() == 99_999));
    output.replace(' ', "")
}

#[test]
fn no_output_is_lost_to_retention_behind_a_slow_line() {
    let daemon = forgetful();
    let mut child = spawn(&daemon, LINES, &numbers(200));
    drop(child.stdin.take());
    daemon.wait_pool("p", |pool| pool["totals"]["succeeded"] == 199);
    daemon.write("gate", "");
    assert_eq!((exit(child), unpadded(&daemon.read("out"))), (Some(0), numbers(200)));
}

#[test]
fn no_output_is_lost_to_retention_behind_a_slow_reader() {
    let daemon = forgetful();
    daemon.write("gate", "");
    daemon.write("in", numbers(40));
    let mut command = daemon.command(LINES);
    command.stdin(File::open(daemon.path("in")).unwrap()).stdout(Stdio::piped());
    let child = command.spawn().unwrap();
    daemon.wait_pool("p", |pool| pool["totals"]["succeeded"] == 40);
    let ran = child.wait_with_output().unwrap();
    assert!(ran.status.success() && unpadded(str::from_utf8(&ran.stdout).unwrap()) == numbers(40));
}

#[test]
fn a_run_that_waits_for_room_leaves_no_refusal_behind() {
    let pool = "[pools.p]\nworkers = 1\nqueue = 2\nsubmit_timeout = '20ms'";
    let daemon = Daemon::start(&format!("{pool}\n{GATED}"));
    daemon.write("input", "a\nb\nc\nd\ne\n");
    let mut submit = daemon.command(&["submit", "p", "--lines", "--wait"]);
    submit.stdin(File::open(daemon.path("input")).unwrap());
    let mut submit = submit.stderr(Stdio::null()).spawn().unwrap();
    daemon.wait_pool("p", |pool| pool["queued"] == 2);
    daemon.get("/v1/pools/p?wait=300ms");
    signal(&submit, Signal::INT);
    assert_eq!(submit.wait().unwrap().code(), Some(130));
    assert_eq!(daemon.pool("p")["totals"]["rejected"], 0);
}
