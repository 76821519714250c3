//! Workers that have several tasks at once.

use std::collections::HashSet;

use super::config;
use crate::command::{exists, output_of};
use crate::harness::{Daemon, wait_until};

/// Runs each payload as shell code in the background. It notes a cancel in `cancel.ID`, and leaves
/// it to that code to act on it.
const WORKER: &str = r#"
echo '{"ready":true}'
await() { echo $$ >> started; until [ -e "$1" ]; do [ -e started ] || exit; sleep 0.02; done; }
while read -r line; do
  case $line in '{"cancel":"'*) id=${line#*:\"}; touch "cancel.${id%\"*}"; continue;; esac
  id=${line#*'"id":"'}; id=${id%%'"'*}
  code=${line#*'"payload":"'}; code=${code%'"}'}
  { eval "$code"; printf '{"id":"%s","output":"%s"}\n' "$id" $$; } &
done"#;

fn start(file: &str) -> Daemon {
    let mut daemon = Daemon::new(file);
    daemon.script("worker", WORKER);
    daemon.serve();
    daemon.wait_pool("w", |pool| pool["limit"] == pool["workers"]);
    daemon
}

#[test]
fn workers_counts_tasks_which_are_spread_and_answered_in_any_order() {
    let daemon = start(&config("workers = 5\nper_process = 3"));
    let ids: Vec<_> = (0..6).map(|n| daemon.submit("w", format!("await gate.{n}"))).collect();
    assert_eq!(HashSet::<_>::from_iter(daemon.wait_started(5)).len(), 2);
    assert_eq!(daemon.task(&ids[5])["state"], "queued");
    daemon.reconfigure(&config("workers = 2\nper_process = 3")).expect(200);
    for n in [4, 3, 2, 1, 5, 0] {
        daemon.write(&format!("gate.{n}"), "");
        assert_eq!(daemon.wait(&ids[n])["state"], "succeeded");
    }
    let pids =
        HashSet::<i32>::from_iter(daemon.wait_started(6).iter().map(|it| it.parse().unwrap()));
    assert_eq!(pids.len(), 2);
    wait_until("one process to exit", || pids.iter().filter(|pid| exists(**pid)).count() == 1);
}

#[test]
fn a_cancelled_task_keeps_its_slot_until_the_worker_has_dropped_it() {
    let daemon =
        start("[pools.w]\nprocess = ['./worker']\nworkers = 1\nper_process = 2\nkill_grace = '1m'");
    let [first, next] = ["await gate", ":"].map(|code| daemon.submit("w", code));
    let pid = daemon.wait_started(1).remove(0);
    daemon.delete(&format!("/v1/tasks/{first}")).expect(202);
    wait_until("the cancel line", || daemon.path(&format!("cancel.{first}")).exists());
    assert_eq!(daemon.task(&next)["state"], "queued");
    daemon.write("gate", "");
    assert_eq!(daemon.wait(&first)["state"], "cancelled");
    daemon.wait(&next);
    assert_eq!(daemon.output(&next), pid);
}

#[test]
fn a_timeout_asks_the_worker_to_drop_the_task() {
    let daemon =
        start("[pools.w]\nprocess = ['./worker']\nworkers = 2\nper_process = 2\ntimeout = '300ms'");
    let task = daemon.wait(&daemon.submit("w", "await cancel.$id"));
    assert_eq!(task["error"], "timed out after 300ms");
    assert!(exists(daemon.wait_started(1)[0].parse().unwrap()));
}

#[test]
fn a_worker_that_will_not_drop_a_task_is_retired_without_failing_the_others() {
    let daemon = start(&config("workers = 3\nper_process = 3"));
    let [stuck, other] = ["await never", "await gate"].map(|code| daemon.submit("w", code));
    let old = daemon.wait_started(2).remove(0);
    daemon.delete(&format!("/v1/tasks/{stuck}")).expect(202);
    daemon.wait_log("did not drop a task");
    assert_ne!(output_of(&daemon, "w", ":"), old);
    assert_eq!(daemon.task(&stuck)["state"], "running");
    daemon.write("gate", "");
    assert_eq!(daemon.wait(&other)["state"], "succeeded");
    assert_eq!(daemon.wait(&stuck)["state"], "cancelled");
    assert!(!exists(old.parse().unwrap()));
}

#[test]
fn a_reply_that_cannot_be_read_fails_only_its_own_task() {
    let daemon = start(&config("workers = 2\nper_process = 2"));
    daemon.write("nan", r#"printf '{"id":"%s","output":NaN}\n' "$id"; exit"#);
    let [other, bad] = ["await gate", ". ./nan"].map(|code| daemon.submit("w", code));
    assert!(daemon.wait(&bad)["error"].as_str().unwrap().contains("NaN"));
    daemon.write("gate", "");
    assert_eq!(daemon.wait(&other)["state"], "succeeded");
}

#[test]
fn a_task_of_a_batch_need_not_be_dropped_while_the_others_are_wanted() {
    let daemon = start(
        "[pools.w]\nprocess = ['./worker']\nworkers = 4\nper_process = 4\nkill_grace = '300ms'",
    );
    daemon.write("join", r#"printf '{"batch":["%s","%s"]}\n' "$(cat first)" "$id""#);
    let batch = |gate: &str, started| {
        let first = daemon.submit("w", format!("await {gate}"));
        daemon.write("first", &first);
        let second = daemon.submit("w", format!(". ./join; await {gate}"));
        daemon.wait_started(started);
        daemon.delete(&format!("/v1/tasks/{first}")).expect(202);
        (first, second)
    };
    let (cancelled, wanted) = batch("gate", 2);
    // This task outlasts the grace.
    let pid = output_of(&daemon, "w", "sleep 1");
    daemon.write("gate", "");
    assert_eq!(daemon.wait(&cancelled)["state"], "cancelled");
    assert_eq!(daemon.wait(&wanted)["state"], "succeeded");
    assert_eq!(output_of(&daemon, "w", ":"), pid);

    let (first, second) = batch("never", 4);
    daemon.delete(&format!("/v1/tasks/{second}")).expect(202);
    assert!([first, second].iter().all(|id| daemon.wait(id)["state"] == "cancelled"));
    assert!(!exists(pid.parse().unwrap()));
}
