//! Cancelling a task in each of its states.

use super::backend::{BROKEN, Backend, gated, pool, progress, stubborn};

on_both_backends! {
    a_waiting_task_that_is_cancelled_never_starts,
    a_running_task_is_stopped_and_not_retried,
    a_task_in_backoff_is_cancelled_and_keeps_its_payload,
    a_task_keeps_its_worker_until_it_has_stopped,
    a_cancel_holds_although_the_daemon_dies_while_the_task_stops,
}

fn a_waiting_task_that_is_cancelled_never_starts(backend: Backend) {
    let daemon = backend.start(&gated("workers = 1"));
    let first = daemon.submit("p", "a");
    daemon.wait_started(1);
    let (queued, delayed) = (daemon.submit("p", "b"), daemon.submit_with("p", "delay=1h", "c"));
    for id in [&queued, &delayed] {
        let task = daemon.cancel(id).expect(200).json();
        assert_eq!(progress(&task), ("cancelled", 0));
        assert!(task["started_at"].is_null() && task["due_at"].is_null(), "{task}");
        assert_eq!(daemon.cancel(id).expect(200).json(), task);
    }
    daemon.write("gate", "");
    daemon.submit_with("p", "wait=60s", "d");
    assert_eq!(daemon.wait_started(2), ["a", "d"]);
    let outcome = daemon.wait(&first);
    assert_eq!(daemon.cancel(&first).expect(200).json(), outcome, "a task has one outcome");

    daemon.retry(&delayed).expect(202);
    assert_eq!(progress(&daemon.wait(&delayed)), ("succeeded", 1), "a retry has no delay");
    assert_eq!(daemon.output(&delayed), "c");
}

fn a_running_task_is_stopped_and_not_retried(backend: Backend) {
    let daemon = backend.start(&gated("workers = 1\nretries = 3"));
    let id = daemon.submit("p", "a");
    daemon.wait_started(1);
    let task = daemon.delete(&format!("/v1/tasks/{id}?wait=60s")).expect(200).json();
    assert_eq!((progress(&task), &task["error"]), (("cancelled", 1), &"cancelled".into()));
    daemon.write("gate", "");
    let totals = daemon.get("/v1/pools/p?wait=60s").json()["totals"].take();
    assert_eq!([&totals["cancelled"], &totals["failed"], &totals["retried"]], [1, 0, 0]);
    assert_eq!(daemon.wait_started(1), ["a"]);
}

fn a_task_in_backoff_is_cancelled_and_keeps_its_payload(backend: Backend) {
    let settings = "workers = 1\nretries = 1\nbackoff = { min = '1h', max = '1h' }";
    let daemon = backend.start(&pool(settings, BROKEN));
    let id = daemon.submit("p", "payload");
    daemon.wait_state(&id, "scheduled");
    let task = daemon.cancel(&id).expect(200).json();
    assert_eq!(progress(&task), ("cancelled", 1));
    assert_eq!([&task["error"], &task["stderr"]], ["cancelled", "try 1\n"]);
    daemon.write("fixed", "");
    daemon.retry(&id).expect(202);
    daemon.wait(&id);
    assert_eq!(daemon.output(&id), "payload");
}

fn a_task_keeps_its_worker_until_it_has_stopped(backend: Backend) {
    let daemon = backend.start(&stubborn());
    let (id, next) = (daemon.submit("p", "a"), daemon.submit("p", "b"));
    daemon.wait_started(1);
    let task = daemon.delete(&format!("/v1/tasks/{id}?wait=200ms")).expect(202).json();
    assert_eq!(progress(&task), ("running", 1));
    assert_eq!(daemon.task(&next)["state"], "queued");
    daemon.write("gate", "");
    assert_eq!(progress(&daemon.wait(&id)), ("cancelled", 1));
    assert_eq!(daemon.wait(&next)["state"], "succeeded");
}

fn a_cancel_holds_although_the_daemon_dies_while_the_task_stops(backend: Backend) {
    let mut daemon = backend.start(&stubborn());
    let id = daemon.submit("p", "a");
    daemon.wait_started(1);
    daemon.cancel(&id).expect(202);
    daemon.kill();
    daemon.write("gate", "");
    daemon.serve();
    assert_eq!(daemon.wait(&id)["state"], "cancelled");
    assert_eq!(daemon.wait_started(1), ["a"]);
}
