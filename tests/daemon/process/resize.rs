//! What a reload does to worker processes.

use std::collections::BTreeMap;

use super::{WORKER, config, worker_pid};
use crate::command::{exists, output_of, pid_in};
use crate::harness::{Daemon, wait_for, wait_until};

/// Each worker notes its slot, process and first argument in `starts`. It does not get ready while
/// `hold.SLOT` exists, and fails if `fail.VERSION.SLOT` does or a live process has its slot.
const PREAMBLE: &str = r#"
[ -e "slot.$HOTPOOL_SLOT" ] && kill -0 "$(cat "slot.$HOTPOOL_SLOT")" 2>/dev/null && { touch clash; exit 1; }
echo $$ > "slot.$HOTPOOL_SLOT"
echo "$HOTPOOL_SLOT $$ $1" >> starts
[ -e "fail.$1.$HOTPOOL_SLOT" ] && { echo "no such device" >&2; exit 1; }
while [ -e "hold.$HOTPOOL_SLOT" ]; do sleep 0.02; done"#;

fn prepare(file: &str) -> Daemon {
    let daemon = Daemon::new(file);
    daemon.script("worker", &format!("{PREAMBLE}{WORKER}"));
    daemon.write("gated", "echo $$ >> started; until [ -e gate ]; do sleep 0.02; done");
    daemon
}

fn start(file: &str) -> Daemon {
    let mut daemon = prepare(file);
    daemon.serve();
    daemon.wait_pool("w", |pool| pool["limit"] == pool["workers"]);
    daemon
}

fn starts(daemon: &Daemon) -> usize {
    daemon.read("starts").lines().count()
}

/// By slot, each live worker's process and version, once they have these versions.
#[track_caller]
fn wait_live(daemon: &Daemon, versions: &[&str]) -> BTreeMap<usize, (i32, String)> {
    wait_for(&format!("workers {versions:?}"), || {
        let starts = daemon.read("starts");
        let all = starts.lines().filter_map(|line| {
            let mut words = line.split(' ');
            Some((words.next()?.parse().ok()?, (words.next()?.parse().ok()?, words.next()?.into())))
        });
        let live: BTreeMap<usize, (i32, String)> =
            all.filter(|(_, (pid, _))| exists(*pid)).collect();
        live.values().map(|(_, version)| version).eq(versions).then_some(live)
    })
}

fn versioned(version: &str, rollout: &str) -> String {
    format!("[pools.w]\nworkers = 3\nprocess = ['./worker', '{version}']\nrollout = '{rollout}'")
}

#[test]
fn a_shrink_starts_nothing_and_a_grow_only_the_difference() {
    let daemon = start(&config("workers = 4"));
    let before = wait_live(&daemon, &[""; 4]);
    let tuned = "max_tasks = 99\nmax_output = 99\nready_timeout = '9s'\nmax_memory = '1GiB'";
    daemon.reconfigure(&config(&format!("workers = 2\n{tuned}"))).expect(200);
    assert!(wait_live(&daemon, &[""; 2]).iter().eq(before.iter().take(2)));
    daemon.reconfigure(&config("workers = 3")).expect(200);
    let after = wait_live(&daemon, &[""; 3]);
    assert!(after.iter().take(2).eq(before.iter().take(2)) && after.contains_key(&2));
    assert_eq!(starts(&daemon), 5);
}

#[test]
fn a_grow_takes_back_the_workers_that_a_shrink_left_busy() {
    let daemon = start(&config("workers = 3"));
    let ids = [(); 3].map(|()| daemon.submit("w", ". ./gated"));
    daemon.wait_started(3);
    for workers in [1, 3] {
        daemon.reconfigure(&config(&format!("workers = {workers}"))).expect(200);
    }
    daemon.write("gate", "");
    assert!(ids.iter().all(|id| daemon.wait(id)["state"] == "succeeded"));
    assert_eq!(starts(&daemon), 3);
}

#[test]
fn each_worker_serves_as_soon_as_it_is_ready_and_tasks_wait_in_the_queue() {
    let mut daemon = prepare(&config("workers = 2"));
    ["hold.1", "hold.2"].into_iter().for_each(|file| daemon.write(file, ""));
    daemon.serve();
    worker_pid(&daemon);
    daemon.reconfigure(&config("workers = 4")).expect(200);
    let ids = [(); 4].map(|()| daemon.submit("w", ". ./gated"));
    daemon.wait_started(2);
    let pool = daemon.pool("w");
    assert_eq!([&pool["limit"], &pool["running"], &pool["queued"]], [2, 2, 2]);
    std::fs::remove_file(daemon.path("hold.2")).unwrap();
    daemon.wait_started(3);
    daemon.write("gate", "");
    assert!(ids.iter().all(|id| daemon.wait(id)["state"] == "succeeded"));
}

#[test]
fn a_grow_whose_workers_cannot_start_says_so_and_keeps_trying() {
    let daemon = start(&config("workers = 1"));
    daemon.write("fail..1", "");
    daemon.reconfigure(&config("workers = 2")).expect(200);
    daemon.wait_log("no such device");
    daemon
        .wait_pool("w", |pool| pool["limited_by"].to_string().contains("before it reported ready"));
    worker_pid(&daemon);
    std::fs::remove_file(daemon.path("fail..1")).unwrap();
    daemon.wait_pool("w", |pool| pool["limit"] == 2);
}

#[test]
fn old_and_new_workers_never_share_a_slot() {
    let daemon = start(&versioned("a", "overlap"));
    daemon.reconfigure(&versioned("b", "overlap")).expect(200);
    assert!(wait_live(&daemon, &["b"; 3]).into_keys().eq(3..6));
    assert!(!daemon.path("clash").exists());
}

#[test]
fn replace_gives_each_slot_to_a_successor_in_turn_and_interrupts_no_task() {
    let daemon = start(&versioned("a", "replace"));
    let busy = daemon.submit("w", ". ./gated");
    let old = pid_in(&daemon, "started");
    daemon.write("hold.1", "");
    std::thread::scope(|scope| {
        let reload = scope.spawn(|| daemon.reconfigure(&versioned("b", "replace")).expect(200));
        wait_live(&daemon, &["a", "b", "a"]);
        assert_eq!(output_of(&daemon, "w", "out=$1"), "a");
        std::fs::remove_file(daemon.path("hold.1")).unwrap();
        assert_eq!(wait_live(&daemon, &["a", "b", "b"])[&0].0, old);
        assert_eq!(output_of(&daemon, "w", "out=$1"), "b");
        daemon.write("gate", "");
        reload.join().unwrap();
    });
    assert_eq!(daemon.wait(&busy)["state"], "succeeded");
    assert!(wait_live(&daemon, &["b"; 3]).into_keys().eq(0..3));
    daemon.cli(&["reload", "--restart", "w"]).ok();
    assert_eq!((starts(&daemon), daemon.path("clash").exists()), (9, false));
}

#[test]
fn replace_stops_at_the_first_failure_says_what_is_left_and_goes_back() {
    let daemon = start(&versioned("a", "replace"));
    let before = wait_live(&daemon, &["a"; 3]);
    daemon.write("fail.b.1", "");
    let refusal = daemon.reconfigure(&versioned("b", "replace")).expect(422).text();
    assert!(refusal.contains("1 old and 1 new") && refusal.contains("no such device"), "{refusal}");
    daemon.reconfigure(&versioned("a", "replace")).expect(200);
    assert_eq!(wait_live(&daemon, &["a"; 3]).len(), before.len());
    wait_until("a task on the old settings", || output_of(&daemon, "w", "out=$1") == "a");
}

#[test]
fn a_failed_replace_of_the_only_worker_says_that_none_is_left_and_brings_the_old_one_back() {
    let file = |version| versioned(version, "replace").replace("workers = 3", "workers = 1");
    let daemon = start(&file("a"));
    daemon.write("broken", "");
    daemon.write("pool.toml", file("b"));
    let (refusal, status) = (daemon.cli(&["reload"]).stderr, daemon.cli(&["status"]).ok());
    for said in [refusal, status, daemon.log()] {
        assert!(said.contains("left no worker") && !said.contains("still running"), "{said}");
    }
    let waiting = daemon.submit("w", "out=$1");
    std::fs::remove_file(daemon.path("broken")).unwrap();
    daemon.wait(&waiting);
    assert_eq!(daemon.output(&waiting), "a");
}

#[test]
fn a_restart_into_broken_code_costs_one_worker_however_often_it_is_tried() {
    let daemon = start(&versioned("a", "replace"));
    let before = wait_live(&daemon, &["a"; 3]);
    daemon.write("broken", "");
    for _ in 0..3 {
        let stderr = daemon.cli(&["reload", "--restart", "w"]).stderr;
        assert!(stderr.contains("2 old and 0 new"), "{stderr}");
    }
    let status = daemon.cli(&["status"]).ok();
    assert!(status.contains("LIMITED to 2 of 3 workers by the handler: "), "{status}");
    assert!(exists(before[&1].0) && exists(before[&2].0));
    worker_pid(&daemon);
}

#[test]
fn a_shrink_after_a_failed_replace_frees_the_highest_slot() {
    let daemon = start(&versioned("a", "replace"));
    let before = wait_live(&daemon, &["a"; 3]);
    daemon.write("broken", "");
    assert!(daemon.cli(&["reload", "--restart", "w"]).stderr.contains("2 old and 0 new"));
    daemon.cli(&["set", "w.workers", "2"]).ok();
    std::fs::remove_file(daemon.path("broken")).unwrap();
    wait_until("slot 2 to be free", || !exists(before[&2].0));
    daemon.wait_pool("w", |pool| pool["limit"] == 2);
    assert!(wait_live(&daemon, &["a"; 2]).into_keys().eq(0..2));
}

#[test]
fn broken_code_shows_in_a_restart_with_no_workers_and_in_a_grow_with_no_tasks() {
    for rollout in ["overlap", "replace"] {
        let daemon = start(&config(&format!("workers = 0\nrollout = '{rollout}'")));
        daemon.cli(&["reload", "--restart", "w"]).ok();
        wait_live(&daemon, &[]);
        daemon.write("broken", "");
        let refusal = daemon.cli(&["reload", "--restart", "w"]).stderr;
        assert!(refusal.contains("no module named work"), "{refusal}");
        daemon.cli(&["set", "w.workers", "1"]).ok();
        daemon.wait_pool("w", |pool| pool["hold"].to_string().contains("no worker is running"));
        daemon.cli(&["set", "w.workers", "0"]).ok();
        daemon.wait_pool("w", |pool| pool["hold"].is_null());
    }
}

#[test]
fn a_replace_that_waits_for_an_old_workers_task_says_so() {
    let daemon = start(&config("workers = 1\nrollout = 'replace'"));
    daemon.submit("w", ". ./gated");
    daemon.wait_started(1);
    std::thread::scope(|scope| {
        scope.spawn(|| daemon.cli(&["reload", "--restart", "w"]).ok());
        daemon.wait_pool("w", |pool| pool["advice"].to_string().contains("old worker in slot 0"));
        daemon.write("gate", "");
    });
}

#[test]
fn a_worker_that_idles_past_max_memory_is_kept_and_the_status_says_so() {
    let mut daemon = Daemon::new(&config("workers = 1\nmax_memory = '64MiB'"));
    // `tail` keeps all of a line that never ends.
    let hog = "{ head -c 66M /dev/zero; sleep 300; } | tail -n 1 &";
    daemon.script(
        "worker",
        &format!("{PREAMBLE}{}", WORKER.replace("while", &format!("{hog} while"))),
    );
    daemon.serve();
    let is_blamed = |pool: &serde_json::Value| pool["advice"].to_string().contains("max_memory");
    daemon.wait_pool("w", is_blamed);
    assert_eq!(starts(&daemon), 1);
    daemon.cli(&["set", "w.max_memory", "1GiB"]).ok();
    daemon.wait_pool("w", |pool| !is_blamed(pool));
    worker_pid(&daemon);
    assert_eq!(starts(&daemon), 1);
}

#[test]
fn a_clean_up_that_is_cut_short_is_logged() {
    let mut daemon = Daemon::new(&config("workers = 1"));
    daemon.script("worker", &format!("{WORKER}\nsleep 300"));
    daemon.serve();
    worker_pid(&daemon);
    daemon.cli(&["set", "w.workers", "0"]).ok();
    daemon.wait_log("had not exited 1s after its input ended");
}
