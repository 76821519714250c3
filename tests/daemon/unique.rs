//! `unique` names, where only the journal has the rule. The rest are in `behaviour/unique.rs`.

use serde_json::json;

use crate::behaviour::backend::{gated, pool};
use crate::behaviour::unique::ONE_PLACE;
use crate::harness::{Daemon, wait_until};

#[test]
fn a_failure_cannot_be_retried_once_the_success_that_replaced_it_is_deleted() {
    let command = "command = ['sh', '-c', 'read p; [ $p != fail ] && head -c 900000 /dev/zero']";
    let file = format!("[service]\nretain_size = '16MiB'\n{}", pool("workers = 1", command));
    let daemon = Daemon::start(&file);
    let run =
        |query: &str, payload: &str| daemon.submit_with("p", &format!("wait=60s&{query}"), payload);
    let (old, other) = (run("unique=a", "fail"), run("unique=b", "fail"));
    let new = format!("/v1/tasks/{}", run("unique=a", "new"));
    wait_until("the success to be deleted", || {
        run("", "filler");
        daemon.get(&new).status == 404
    });
    daemon.retry(&old).expect(404);
    daemon.retry(&other).expect(202);
}

#[test]
fn a_submit_that_is_overtaken_does_not_replace_the_newer_payload() {
    let daemon = Daemon::start(&gated(ONE_PLACE));
    let other = daemon.submit("p", "");
    std::thread::scope(|scope| {
        // The second line is held up by the first, and not by its own name.
        let lines = ["a", "b"].map(|name| json!({ "payload": "old", "unique": name }));
        let old = scope.spawn(|| daemon.submit_all(lines));
        daemon.wait_pool("p", |pool| pool["blocked"] == 1);
        let b = daemon.submit_with("p", "unique=b&delay=1h", "new");
        let a = daemon.submit_with("p", "unique=a&delay=1h", "new");
        assert_eq!(old.join().unwrap(), [&*a, &*b]);
        assert_eq!([&daemon.task(&a)["input"], &daemon.task(&b)["input"]], ["new", "new"]);
    });
    assert_eq!(daemon.list("state=queued"), [&*other]);
}

#[test]
fn an_overtaken_submit_does_not_run_after_the_newer_one_has_ended() {
    let daemon = Daemon::start(&gated(ONE_PLACE));
    daemon.submit("p", "");
    std::thread::scope(|scope| {
        let lines = ["a", "b"].map(|name| json!({ "payload": "old", "unique": name }));
        let old = scope.spawn(|| daemon.submit_all(lines));
        daemon.wait_pool("p", |pool| pool["blocked"] == 1);
        let b = daemon.submit_with("p", "unique=b&delay=1h", "new");
        daemon.cancel(&b).expect(200);
        daemon.reconfigure(&gated("workers = 0")).expect(200);
        assert_eq!(old.join().unwrap()[1], b);
    });
}

#[test]
fn a_task_behind_a_running_one_is_counted_and_runs_in_a_pool_that_is_removed() {
    let daemon = Daemon::start(&gated("workers = 4"));
    for (name, started) in [("a", 1), ("b", 2)] {
        daemon.submit_with("p", &format!("unique={name}"), name);
        daemon.wait_started(started);
    }
    let behind = daemon.submit_with("p", "unique=a", "behind");
    let delayed = daemon.submit_with("p", "unique=b&delay=1h", "");
    let pool = daemon.get("/v1/pools/p").expect(200).json();
    assert_eq!([&pool["queued"], &pool["scheduled"]], [1, 1]);
    daemon.cancel(&delayed).expect(200);
    daemon.reconfigure(&gated("workers = 4").replace("pools.p", "pools.q")).expect(200);
    daemon.write("gate", "");
    assert_eq!(daemon.wait(&behind)["state"], "succeeded");
    daemon.wait_log("the removed pool has finished its backlog");
}
