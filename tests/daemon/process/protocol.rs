//! What passes between the daemon and a worker, beside a task and its reply.

use serde_json::json;

use super::{start, worker_pid};
use crate::command::output_of;
use crate::harness::{wait_for, wait_until};

#[test]
fn a_tasks_line_has_its_key_and_class() {
    let daemon = start("workers = 1\nclasses = { bulk = 1 }");
    daemon.wait(&daemon.submit_with("w", "key=acme&class=bulk", "echo $line > line"));
    assert!(daemon.read("line").contains(r#""key":"acme","class":"bulk""#));
    let socket = daemon.path(".hotpool/hotpool.sock");
    let out = output_of(&daemon, "w", "out=$HOTPOOL_PER_PROCESS$HOTPOOL_DAEMON_SOCKET");
    assert_eq!(out, format!("1{}", socket.display()));
}

#[test]
fn progress_shows_while_a_task_runs_and_its_log_is_kept_within_a_bound() {
    let daemon = start("workers = 1");
    let notes = r#"seq 30000 | sed "s/.*/{\"task\":\"$id\",\"log\":\"&\"}/"
printf '{"task":"%s","progress":0.4,"message":"page 2"}\n' "$id"; . ./gated"#;
    daemon.write("notes", notes);
    let id = daemon.submit("w", ". ./notes");
    let progress = wait_for("progress", || daemon.task(&id).get("progress").cloned());
    assert_eq!(progress, json!({ "fraction": 0.4, "message": "page 2" }));
    assert_eq!(daemon.get("/v1/tasks").json()["tasks"][0]["progress"], progress);
    assert!(daemon.cli(&["show", &id]).ok().contains("progress  40% page 2"));
    daemon.write("gate", "");
    let task = daemon.wait(&id);
    let stderr = task["stderr"].as_str().unwrap();
    assert!(stderr.len() < 66_000 && stderr.ends_with("29999\n30000\n"));
    assert!(stderr.starts_with("[earlier stderr was cut]\n"));
    assert_eq!(task.get("progress"), None);
}

#[test]
fn retry_after_pauses_the_pool_and_costs_no_attempt() {
    let daemon = start("workers = 1");
    let busy = r#"[ -e up ] || error='"busy","retry_after":"200ms"'"#;
    daemon.write("busy", busy);
    let id = daemon.submit("w", ". ./busy");
    daemon.wait_log("the worker asked for a pause");
    daemon.write("up", "");
    let task = daemon.wait(&id);
    assert_eq!((&task["state"], &task["attempts"]), (&json!("succeeded"), &json!(1)));
}

#[test]
fn a_reply_is_heard_after_text_with_no_line_break_and_over_several_lines() {
    let daemon = start("workers = 1");
    assert_eq!(output_of(&daemon, "w", "printf loading; out=hi"), "hi");
    daemon.wait_log("w: worker: loading");
    daemon.write("pretty", r#"printf '{\n  "id": "%s",\n  "output": 7\n}\n' "$id"; continue"#);
    assert_eq!(output_of(&daemon, "w", "eval $(cat pretty)"), "7");
}

#[test]
fn an_idle_worker_is_heard_however_much_it_prints() {
    let daemon = start("workers = 1");
    daemon.write(
        "chatty",
        "(until [ -e gate ]; do sleep 0.02; done; printf '%300000s\\nawake\\n' x; touch said) &",
    );
    output_of(&daemon, "w", ". ./chatty");
    daemon.write("gate", "");
    wait_until("the worker to finish printing", || daemon.path("said").exists());
    daemon.wait_log("w: worker: awake");
}

#[test]
fn a_worker_past_max_memory_is_replaced_between_tasks_and_a_runaway_fails_its_task() {
    let daemon = start("workers = 1\nmax_memory = '32MiB'");
    let pid = worker_pid(&daemon);
    // `tail` keeps all of a line that never ends.
    daemon.write("hog", "{ head -c $size /dev/zero; sleep 300; } | tail -n 1");
    output_of(&daemon, "w", "size=34M; . ./hog &");
    daemon.wait_log("a worker used more than max_memory");
    assert_ne!(worker_pid(&daemon), pid);
    let task = daemon.wait(&daemon.submit("w", "size=64M; . ./hog"));
    assert_eq!(task["error"], "the worker used more than max_memory");
    worker_pid(&daemon);
}
