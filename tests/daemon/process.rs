//! The `process` handler.

mod many;
mod protocol;
mod resize;

use std::collections::HashSet;

use tokio_util::sync::CancellationToken;

use crate::command::{STUBBORN, exists, output_of, pid_in};
use crate::harness::{Daemon, wait_until};

/// Runs each payload as shell code, and answers with `$out`.
const WORKER: &str = r#"
[ -e broken ] && { echo "no module named work" >&2; exit 1; }
echo "warming up"; echo '{"ready":true}'
while read -r line; do
  id=${line#*'"id":"'}; id=${id%%'"'*}
  code=${line#*'"payload":"'}; code=${code%'"}'}
  out=$$; error=null
  eval "$code"
  printf '{"id":"%s","output":"%s","error":%s}\n' "$id" "$out" "$error"
done
echo $$ >> exited"#;

fn config(settings: &str) -> String {
    format!("[pools.w]\nprocess = ['./worker']\nkill_grace = '1s'\n{settings}")
}

fn start(settings: &str) -> Daemon {
    let mut daemon = Daemon::new(&config(settings));
    daemon.script("worker", WORKER);
    daemon.write("gated", "echo $$ > busy; until [ -e gate ]; do sleep 0.02; done");
    daemon.serve();
    daemon
}

fn worker_pid(daemon: &Daemon) -> i32 {
    output_of(daemon, "w", ":").parse().unwrap()
}

#[test]
fn one_process_serves_many_tasks_and_its_chatter_is_logged() {
    let mut daemon = start("workers = 1");
    let pid = worker_pid(&daemon);
    assert_eq!(output_of(&daemon, "w", "echo said; echo sighed >&2; out=hi"), "hi");
    let failed = daemon.wait(&daemon.submit("w", "echo trace >&2; error=42"));
    assert_eq!(failed["error"], "42");
    assert!(failed["stderr"].as_str().unwrap().ends_with("trace\n"));
    assert_eq!(worker_pid(&daemon), pid);
    for text in ["warming up", "said", "sighed"] {
        daemon.wait_log(&format!("w: worker: {text}"));
    }
    assert!(daemon.stop().success());
    assert_eq!(daemon.read("exited"), format!("{pid}\n"), "it saw the end of its input");
}

#[test]
fn a_crash_fails_only_its_own_task_even_if_a_child_holds_the_pipes() {
    let daemon = start("workers = 1");
    daemon.write("litter", STUBBORN);
    let [crash, next] = [". ./litter; echo ouch >&2; exit 7", ":"].map(|it| daemon.submit("w", it));
    let task = daemon.wait(&crash);
    assert_eq!(task["error"], "the worker exited with status 7 with no reply");
    assert_eq!(task["stderr"], "ouch\n");
    assert!(!exists(pid_in(&daemon, "stubborn")));
    assert_eq!(daemon.wait(&next)["state"], "succeeded");
}

#[test]
fn workers_that_die_with_every_task_are_an_outage() {
    let daemon = start("workers = 4");
    let ids: Vec<_> = (0..50).map(|_| daemon.submit("w", "[ -e up ] || exit 1")).collect();
    daemon.wait_log("held: ");
    daemon.write("up", "");
    assert!(ids.iter().filter(|id| daemon.wait(id)["state"] == "failed").count() < 20);
}

#[test]
fn a_hung_process_is_replaced_and_a_slow_replacement_times_no_task_out() {
    let daemon = start("workers = 1\ntimeout = '2s'");
    let pid = worker_pid(&daemon);
    daemon.script("new", &format!("sleep 3\n{WORKER}"));
    std::fs::rename(daemon.path("new"), daemon.path("worker")).unwrap();
    let [hung, next] = ["sleep 300", ":"].map(|code| daemon.submit("w", code));
    assert_eq!(daemon.wait(&hung)["error"], "timed out after 2s");
    assert!(!exists(pid));
    assert_eq!(daemon.wait(&next)["state"], "succeeded");
}

#[test]
fn a_process_that_exits_between_tasks_costs_no_task() {
    let daemon = start("workers = 1");
    // It answers, then exits with the next task unread in its pipe.
    daemon.write("quit", r#"printf '{"id":"%s"}\n' "$id"; sleep 0.05; exit"#);
    let ids: Vec<_> = (0..5).map(|_| daemon.submit("w", ". ./quit")).collect();
    for id in ids {
        assert_eq!(daemon.wait(&id)["state"], "succeeded");
    }
}

#[test]
fn a_reply_that_cannot_be_read_fails_its_task_and_hangs_nothing() {
    let daemon = start("workers = 1\nmax_output = 100");
    let cut = daemon.submit("w", "out=$(seq -s, 100)");
    assert_eq!(daemon.wait(&cut)["output_cut"], true);
    for (code, why) in [("error=NaN", "not valid"), ("out=$(seq -s, 50000)", "max_output")] {
        let task = daemon.wait(&daemon.submit("w", code));
        assert!(task["error"].as_str().unwrap().contains(why), "{task}");
    }
    worker_pid(&daemon);
}

#[test]
fn max_tasks_recycles_a_process() {
    let daemon = start("workers = 1\nmax_tasks = 2");
    let pids: Vec<_> = (0..6).map(|_| worker_pid(&daemon)).collect();
    assert!(pids.chunks(2).all(|pair| pair[0] == pair[1]), "{pids:?}");
    assert_eq!(HashSet::<_>::from_iter(pids).len(), 3);
}

#[test]
fn a_swap_lets_the_old_process_finish_its_task_and_exit() {
    let daemon = start("workers = 1");
    let old_task = daemon.submit("w", ". ./gated");
    let old = pid_in(&daemon, "busy");
    daemon.reconfigure(&config("workers = 2\nenv.NEW = '1'")).expect(200);
    assert_ne!(worker_pid(&daemon), old);
    daemon.write("gate", "");
    assert_eq!(daemon.wait(&old_task)["state"], "succeeded");
    assert_eq!(pid_in(&daemon, "exited"), old);
}

#[test]
fn a_retired_workers_children_are_ended_as_soon_as_it_exits() {
    let settings = "[pools.w]\nworkers = 1\nprocess = ['./worker']\nkill_grace = '10m'";
    let mut daemon = start("workers = 0");
    daemon.reconfigure(settings).expect(200);
    let child = output_of(&daemon, "w", "sleep 300 & out=$!").parse().unwrap();
    assert!(daemon.stop().success());
    assert!(!exists(child));
}

#[test]
fn workers_that_do_not_get_ready_refuse_the_reload_and_the_old_ones_go_on() {
    let daemon = start("workers = 1");
    let pid = worker_pid(&daemon);
    daemon.write("broken", "");
    let refusal = daemon.reconfigure(&config("workers = 1\nenv.NEW = '1'")).expect(422).text();
    assert!(refusal.contains("no module named work"), "{refusal}");
    let silent = "[pools.w]\nworkers = 1\nprocess = ['cat']\nready_timeout = '100ms'";
    let refusal = daemon.reconfigure(silent).expect(422).text();
    assert!(refusal.contains("within 100ms"), "{refusal}");
    assert_eq!(worker_pid(&daemon), pid);
}

#[test]
fn while_no_replacement_starts_the_pool_is_held_and_says_why() {
    let daemon = start("workers = 1");
    let [_, next] = ["touch broken; exit", ":"].map(|code| daemon.submit("w", code));
    let pool = daemon.wait_pool("w", |pool| pool["hold"].is_object());
    assert!(pool["hold"]["reason"].as_str().unwrap().contains("before it reported ready"));
    std::fs::remove_file(daemon.path("broken")).unwrap();
    assert_eq!(daemon.wait(&next)["state"], "succeeded");
}

#[test]
#[ignore = "needs python3"]
fn under_load_a_python_pool_is_resized_broken_and_given_new_code_and_no_task_fails() {
    let code = include_str!("../../examples/worker.py");
    let config = |workers, script| {
        format!("[pools.py]\nworkers = {workers}\nprocess = ['python3', '{script}']")
    };
    let mut daemon = Daemon::new(&config(2, "worker.py"));
    daemon.write("worker.py", code);
    daemon.write("broken.py", "import no_such_module");
    daemon.serve();

    let done = CancellationToken::new();
    let load = || {
        let mut seen = HashSet::new();
        while !done.is_cancelled() {
            seen.insert(output_of(&daemon, "py", "Ab"));
        }
        seen
    };
    let more_tasks = || {
        let count = || daemon.pool("py")["totals"]["succeeded"].as_u64().unwrap();
        let before = count();
        wait_until("more tasks", || count() > before + 100);
    };
    let seen: HashSet<_> = std::thread::scope(|scope| {
        let end_load = done.drop_guard_ref();
        let loads: Vec<_> = (0..8).map(|_| scope.spawn(load)).collect();
        for workers in [6, 1, 3] {
            more_tasks();
            daemon.reconfigure(&config(workers, "worker.py")).expect(200);
        }
        let refusal = daemon.reconfigure(&config(3, "broken.py")).expect(422).text();
        assert!(refusal.contains("ModuleNotFoundError"), "{refusal}");
        more_tasks();
        daemon.reconfigure(&config(3, "worker.py")).expect(200);
        daemon.write("worker.py", code.replace("upper", "lower"));
        daemon.cli(&["reload", "--restart", "py"]).ok();
        more_tasks();
        drop(end_load);
        loads.into_iter().flat_map(|load| load.join().unwrap()).collect()
    });
    assert_eq!(seen, HashSet::from(["AB".into(), "ab".into()]));
    let totals = daemon.pool("py")["totals"].take();
    assert_eq!(totals["succeeded"], totals["accepted"]);
}

#[test]
fn workers_that_exit_before_they_read_hold_the_pool_and_say_why() {
    let mut daemon = Daemon::new(&config("workers = 1"));
    let quitter = r#"[ -e fixed ] || { echo '{"ready":true}'; sleep 0.1; exit 1; }"#;
    daemon.script("worker", &format!("{quitter}{WORKER}"));
    daemon.serve();
    let id = daemon.submit("w", ":");
    daemon.wait_log("held: no worker is running: workers keep ending before they answer");
    daemon.write("fixed", "");
    assert_eq!(daemon.wait(&id)["state"], "succeeded");
}
