//! `paused`, and the commands that set it.

use super::backend::{Backend, CAT, gated, pool};

on_both_backends! {
    a_paused_pool_accepts_and_starts_nothing_even_after_a_restart,
    a_pause_keeps_the_worker_processes,
    a_pool_removed_while_paused_keeps_its_backlog_until_it_returns,
    queue_timeout_goes_on_counting_in_a_pause_and_status_says_so,
}

fn a_paused_pool_accepts_and_starts_nothing_even_after_a_restart(backend: Backend) {
    let mut daemon = backend.start(&gated("workers = 3"));
    let running = daemon.submit("p", "a");
    daemon.wait_started(1);
    let paused = daemon.cli(&["pause", "p"]);
    assert!(paused.stderr.contains("running tasks go on"), "{paused:?}");
    assert!(paused.ok().contains("paused false -> true"));
    let waiting = daemon.submit("p", "b");
    daemon.write("gate", "");
    assert_eq!(daemon.wait(&running)["state"], "succeeded");

    daemon.restart();
    assert_eq!(daemon.get(&format!("/v1/tasks/{waiting}?wait=300ms")).json()["state"], "queued");
    let shown = daemon.pool("p");
    assert!(shown["paused"] == true && shown["workers"] == 3 && shown["limit"] == 0, "{shown}");
    let status = daemon.cli(&["status"]).ok();
    assert!(status.contains("`hotpool resume p`") && !status.contains("LIMITED"), "{status}");
    assert!(daemon.get("/metrics").text().contains("worker_pool_limit{pool=\"p\"} 0"));

    daemon.cli(&["resume", "p"]).ok();
    assert_eq!(daemon.wait(&waiting)["attempts"], 1);
    assert_eq!(daemon.pool("p")["limit"], 3);
    let unknown = daemon.cli(&["resume", "q"]);
    assert!(unknown.code == Some(65) && unknown.stderr.contains("the pools are p"), "{unknown:?}");
}

fn a_pause_keeps_the_worker_processes(backend: Backend) {
    let mut daemon = backend.prepare(&pool("workers = 1", "process = ['./worker']"));
    let answer = r#"printf '{"id":"%s","output":"%s"}\n' "$(echo "$line" | cut -d'"' -f4)" $$"#;
    daemon.script(
        "worker",
        &format!("echo '{{\"ready\":true}}'; while read line; do {answer}; done"),
    );
    daemon.serve();
    let before = daemon.submit_with("p", "wait=60s", "");
    daemon.cli(&["pause", "p"]).ok();
    let after = daemon.submit("p", "");
    daemon.cli(&["resume", "p"]).ok();
    daemon.wait(&after);
    assert_eq!(daemon.output(&after), daemon.output(&before));
}

fn a_pool_removed_while_paused_keeps_its_backlog_until_it_returns(backend: Backend) {
    let other = format!("[pools.other]\nworkers = 1\n{CAT}\n");
    let daemon = backend.start(&(pool("workers = 1\npaused = true", CAT) + &other));
    let id = daemon.submit("p", "a");
    daemon.reconfigure(&other);
    assert_eq!(daemon.get(&format!("/v1/tasks/{id}?wait=300ms")).json()["state"], "queued");
    if backend == Backend::Journal {
        daemon.wait_log("kept until it returns, since it is paused");
        assert!(daemon.cli(&["status"]).ok().contains("removed from the file while paused"));
        assert!(daemon.cli(&["resume", "p"]).stderr.contains("put it back"));
    }
    daemon.reconfigure(&pool("workers = 1", CAT));
    assert_eq!(daemon.wait(&id)["state"], "succeeded");
}

fn queue_timeout_goes_on_counting_in_a_pause_and_status_says_so(backend: Backend) {
    let daemon = backend.start(&pool("workers = 1\npaused = true\nqueue_timeout = '50ms'", CAT));
    let id = daemon.submit_with("p", "wait=200ms", "a");
    assert!(daemon.cli(&["status"]).ok().contains("queue_timeout"));
    daemon.cli(&["resume", "p"]).ok();
    assert_eq!(daemon.wait(&id)["state"], "expired");
}
