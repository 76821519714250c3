//! Submits that running tasks make.

use super::backend::{Backend, Fixture, TASKS};
use crate::harness::HOTPOOL;

on_both_backends! {
    a_task_passes_its_own_full_queue_within_max_scheduled_and_only_while_it_runs,
    pools_that_submit_to_each_other_do_not_stall_and_a_pipeline_keeps_its_bound,
}

/// Each pool runs a payload as shell code, and has one worker and one place in its queue.
fn start(backend: Backend, pools: &[&str], settings: &str) -> Fixture {
    let pool =
        |name| format!("[pools.{name}]\ncommand = ['sh']\nworkers = 1\nqueue = 1\n{settings}\n");
    backend.start(&pools.iter().map(pool).collect::<String>())
}

/// Submits code that notes its name as a parent, and runs once the file `gate` exists.
fn gated(daemon: &Fixture, pool: &str, gate: &str, code: &str) -> String {
    let wait = format!("until [ -e {gate} ]; do sleep 0.02; done");
    daemon.submit(pool, format!("h='{HOTPOOL}'; echo $HOTPOOL_PARENT >> started; {wait}; {code}"))
}

fn a_task_passes_its_own_full_queue_within_max_scheduled_and_only_while_it_runs(backend: Backend) {
    let daemon = start(backend, &["p"], "when_full = 'reject'\nmax_scheduled = 4");
    let code = "cd /; $h submit p : && printf ':\\n:\\n' | $h submit p --lines; cd -";
    let rest = "until [ -e end ]; do sleep 0.02; done";
    let id = gated(&daemon, "p", "gate", &format!("{code}; {rest}"));
    let parent = daemon.wait_started(1).remove(0);
    gated(&daemon, "p", "never", "");
    let submit = |name| daemon.request("POST", TASKS, &[("Hotpool-Parent", name)], ":");
    submit(&id).expect(429);
    daemon.write("gate", "");
    daemon.wait_pool("p", |pool| pool["totals"]["accepted"] == 5);
    submit(&parent).expect(202);
    submit(&parent).expect(429);
    daemon.write("end", "");
    assert_eq!(daemon.wait(&id)["state"], "succeeded");
    daemon.wait_pool("p", |pool| pool["running"] == 1);
    submit(&parent).expect(429);
    daemon.write("never", "");
}

fn pools_that_submit_to_each_other_do_not_stall_and_a_pipeline_keeps_its_bound(backend: Backend) {
    let daemon = start(backend, &["a", "b"], "submit_timeout = '1h'");
    let first = gated(&daemon, "a", "gate.a", "$h submit b :");
    let second = gated(&daemon, "b", "gate.b", "$h submit a :");
    daemon.wait_started(2);
    for pool in ["a", "b"] {
        daemon.submit(pool, ":");
    }
    daemon.write("gate.a", "");
    daemon.wait_pool("b", |pool| pool["blocked"] == 1);
    daemon.write("gate.b", "");
    assert!([first, second].iter().all(|id| daemon.wait(id)["state"] == "succeeded"));
}
