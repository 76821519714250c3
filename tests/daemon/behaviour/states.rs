//! A task's states and fields, and how they are shown, listed and counted.

use std::time::Duration;

use serde_json::{Value, json};

use super::backend::{BROKEN, Backend, CAT, TASKS, between, gated, pool, progress};
use crate::harness::{Mock, wait_until};

on_both_backends! {
    each_state_shows_its_own_fields,
    output_returns_byte_for_byte_up_to_max_output,
    a_url_handler_gets_the_headers_of_the_submit,
    a_delayed_task_holds_no_worker_and_starts_no_sooner_than_asked,
    a_task_that_overruns_fails_and_uses_its_retries,
    a_task_that_waits_too_long_expires_but_its_delay_is_not_waiting,
    pages_hold_each_matching_task_once_unfinished_first,
    totals_and_metrics_count_each_task_once,
    a_finished_task_goes_after_retain_and_an_unfinished_one_stays,
    each_refusal_has_its_code_and_accepts_nothing,
}

fn each_state_shows_its_own_fields(backend: Backend) {
    let file = |workers| gated(&format!("workers = {workers}\nclasses = {{ urgent = 2 }}"));
    let daemon = backend.start(&file(0));
    let queued =
        daemon.post(&format!("{TASKS}?class=urgent&key=a+%3Cb%3E"), "a").expect(202).json();
    let id = queued["id"].as_str().unwrap();
    let fields = |task: &Value| {
        let times = ["due_at", "started_at", "ended_at"].map(|name| task[name].is_string());
        let same = ["id", "accepted_at"].map(|name| task[name] == queued[name]);
        assert_eq!(same, [true; 2], "{task}");
        assert_eq!([&task["pool"], &task["class"], &task["key"]], ["p", "urgent", "a <b>"]);
        json!([task["state"], task["attempts"], task["error"], times])
    };
    assert_eq!(daemon.task(id), queued);
    assert_eq!(fields(&queued), json!(["queued", 0, null, [false, false, false]]));

    daemon.reconfigure(&file(1));
    let running = daemon.wait_state(id, "running");
    assert_eq!(fields(&running), json!(["running", 1, null, [false, true, false]]));
    assert_eq!(daemon.get(&format!("/v1/tasks/{id}?wait=1ms")).expect(200).json(), running);

    daemon.write("gate", "");
    let ended = daemon.wait(id);
    assert_eq!(fields(&ended), json!(["succeeded", 1, null, [false, true, true]]));
    assert_eq!((&daemon.task(id), &ended["started_at"]), (&ended, &running["started_at"]));
}

fn output_returns_byte_for_byte_up_to_max_output(backend: Backend) {
    let daemon = backend.start(&pool("workers = 1\nmax_output = 300000", CAT));
    for size in [0, 300_000, 300_001] {
        let payload: Vec<u8> = (0..=255).cycle().take(size).collect();
        let task = daemon.post(&format!("{TASKS}?wait=60s"), &payload).expect(200).json();
        assert_eq!(task["output_cut"] == true, size > 300_000);
        let output = daemon.get(&format!("/v1/tasks/{}/output", task["id"].as_str().unwrap()));
        assert!(output.expect(200).body == payload[..size.min(300_000)]);
    }
}

fn a_url_handler_gets_the_headers_of_the_submit(backend: Backend) {
    let names = ["content-type", "traceparent", "hotpool-task-id", "hotpool-attempt"];
    let echo = Mock::start(move |all, _| names.map(|name| all[name].to_str().unwrap()).join(" "));
    let daemon = backend.start(&pool("workers = 1", &format!("url = '{}'", echo.url)));
    let trace = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
    let headers = [("content-type", "image/png"), ("traceparent", trace)];
    let task = daemon.request("POST", &format!("{TASKS}?wait=60s"), &headers, "x").json();
    let id = task["id"].as_str().unwrap();
    assert_eq!(daemon.output(id), format!("image/png {trace} {id} 1"));
}

fn a_delayed_task_holds_no_worker_and_starts_no_sooner_than_asked(backend: Backend) {
    let daemon = backend.start(&pool("workers = 1", CAT));
    let later = daemon.post(&format!("{TASKS}?delay=1h"), "").expect(202).json();
    assert_eq!(progress(&later), ("scheduled", 0));
    assert_eq!(between(&later["accepted_at"], &later["due_at"]), Duration::from_secs(3600));
    let soon = daemon.wait(&daemon.submit_with("p", "delay=300ms", ""));
    assert_eq!((progress(&soon), &soon["due_at"]), (("succeeded", 1), &Value::Null));
    assert!(between(&soon["accepted_at"], &soon["started_at"]) >= Duration::from_millis(300));
    assert_eq!(daemon.task(later["id"].as_str().unwrap()), later);

    daemon.reconfigure(&pool("workers = 0", CAT));
    let due = daemon.wait_state(&daemon.submit_with("p", "delay=10ms", ""), "queued");
    assert_eq!(due["due_at"], Value::Null);
}

fn a_task_that_overruns_fails_and_uses_its_retries(backend: Backend) {
    let retry = "retries = 1\nbackoff = { min = '1ms', max = '1ms' }";
    let daemon = backend.start(&gated(&format!("workers = 1\ntimeout = '50ms'\n{retry}")));
    let task = daemon.wait(&daemon.submit("p", "a"));
    assert_eq!((progress(&task), &task["error"]), (("failed", 2), &json!("timed out after 50ms")));
}

fn a_task_that_waits_too_long_expires_but_its_delay_is_not_waiting(backend: Backend) {
    let file = |workers| gated(&format!("workers = {workers}\nqueue_timeout = '1s'"));
    let daemon = backend.start(&file(0));
    daemon.write("gate", "");
    let stale = daemon.submit("p", "stale");
    let delayed = daemon.submit_with("p", "delay=1100ms", "delayed");
    daemon.wait_state(&delayed, "queued");
    daemon.reconfigure(&file(1));
    let task = daemon.wait(&stale);
    assert_eq!((progress(&task), &task["started_at"]), (("expired", 0), &Value::Null));
    assert_eq!(task["error"], "waited longer than queue_timeout");
    assert_eq!(daemon.wait(&delayed)["state"], "succeeded");
    daemon.retry(&stale).expect(202);
    assert_eq!(daemon.wait(&stale)["state"], "succeeded", "a retry waits afresh");
    assert_eq!(daemon.wait_started(2), ["delayed", "stale"]);
    daemon.wait_pool("p", |pool| pool["totals"]["expired"] == 1);
}

fn pages_hold_each_matching_task_once_unfinished_first(backend: Backend) {
    let daemon = backend.start(&format!("{}[pools.q]\nworkers = 1\n{CAT}", gated("workers = 1")));
    let submit = |pool, query, count| {
        let mut ids = Vec::from_iter((0..count).map(|_| daemon.submit_with(pool, query, "x")));
        ids.reverse();
        ids
    };
    let (running, done) = (submit("p", "", 1), submit("q", "wait=60s", 5));
    let (queued, scheduled) = (submit("p", "", 4), submit("p", "delay=1h", 3));
    daemon.wait_state(&running[0], "running");
    assert_eq!(daemon.list("state=running"), running);
    assert_eq!(daemon.list("state=queued"), queued);
    assert_eq!(daemon.list("state=scheduled&pool=p"), scheduled);
    assert_eq!(daemon.list("pool=q"), done);
    assert_eq!(daemon.list("state=succeeded&pool=p"), [""; 0]);
    assert_eq!(daemon.list("")[..], [&scheduled[..], &queued, &running, &done].concat());

    daemon.cancel(&scheduled[0]).expect(200);
    assert_eq!(daemon.list("state=cancelled"), scheduled[..1]);
    let all = [&scheduled[1..], &queued, &running, &scheduled[..1]].concat();
    assert_eq!(daemon.list("pool=p"), all);
    let first = &daemon.get("/v1/tasks?pool=p").json()["tasks"][0];
    assert_eq!(first, &daemon.task(&all[0]));
}

fn totals_and_metrics_count_each_task_once(backend: Backend) {
    let settings = "workers = 2\nretries = 2\nbackoff = { min = '1ms', max = '1ms' }";
    let daemon = backend.start(&pool(settings, BROKEN));
    daemon.submit_with("p", "wait=60s", "fails");
    daemon.write("fixed", "");
    daemon.submit_all((0..3).map(|_| json!({ "payload": "succeeds" })));
    let cancelled = daemon.submit_with("p", "delay=1h", "");
    (0..2).for_each(|_| _ = daemon.cancel(&cancelled).expect(200));
    daemon.post(&format!("{TASKS}?class=unknown"), "").expect(422);
    daemon.reconfigure(&pool(&settings.replace("workers = 2", "workers = 3"), BROKEN));

    let totals = daemon.get("/v1/pools/p?wait=60s").expect(200).json()["totals"].take();
    let names = ["accepted", "rejected", "succeeded", "failed", "cancelled", "expired", "retried"];
    assert_eq!(names.map(|name| &totals[name]), [5, 1, 3, 1, 1, 0, 2]);
    let metrics = daemon.get("/metrics").expect(200).text();
    for line in [
        r#"worker_pool_accept_total{pool="p"} 5"#,
        r#"worker_pool_reject_total{pool="p",reason="unknown_class"} 1"#,
        r#"worker_pool_end_total{pool="p",outcome="succeeded"} 3"#,
        r#"worker_pool_end_total{pool="p",outcome="failed"} 1"#,
        r#"worker_pool_end_total{pool="p",outcome="cancelled"} 1"#,
        r#"worker_pool_retry_total{pool="p"} 2"#,
        r#"worker_pool_run_seconds_count{pool="p"} 6"#,
        r#"worker_pool_running{pool="p"} 0"#,
        r#"worker_pool_queued{pool="p"} 0"#,
        r#"worker_pool_workers{pool="p"} 3"#,
    ] {
        assert!(metrics.lines().any(|found| found == line), "no {line} in {metrics}");
    }
}

fn a_finished_task_goes_after_retain_and_an_unfinished_one_stays(backend: Backend) {
    let file = pool("workers = 1", BROKEN);
    let daemon = backend.start(&file);
    let waiting = daemon.submit_with("p", "delay=1h", "");
    let failed = daemon.submit_with("p", "wait=60s", "");
    daemon.reconfigure(&format!("[service]\nretain = '1s'\n{file}"));
    wait_until("the task to go", || !daemon.is_kept(&failed));
    daemon.get(&format!("/v1/tasks/{failed}/output")).expect(404);
    daemon.retry(&failed).expect(404);
    daemon.cancel(&failed).expect(404);
    assert_eq!(daemon.post("/v1/pools/p/retry", "").json()["retried"], 0);
    assert_eq!(daemon.list("pool=p"), [waiting]);
}

fn each_refusal_has_its_code_and_accepts_nothing(backend: Backend) {
    let handler = "command = ['echo', '{payload}']";
    let daemon = backend.start(&pool("workers = 0\nmax_payload = 10", handler));
    let id = daemon.submit("p", "a");
    let (task, unknown) = (format!("/v1/tasks/{id}"), format!("/v1/tasks/{id}0"));
    for (method, path, body, status, code) in [
        ("POST", "/v1/pools/nope/tasks".into(), "", 404, "unknown_pool"),
        ("POST", "/v1/pools/nope/retry".into(), "", 404, "unknown_pool"),
        ("GET", "/v1/tasks?pool=nope".into(), "", 404, "unknown_pool"),
        ("GET", unknown.clone(), "", 404, "unknown_task"),
        ("DELETE", unknown.clone(), "", 404, "unknown_task"),
        ("POST", format!("{unknown}/retry"), "", 404, "unknown_task"),
        ("GET", format!("{task}/output"), "", 409, "wrong_state"),
        ("POST", format!("{task}/retry"), "", 409, "wrong_state"),
        ("GET", "/v1/tasks?after=x".into(), "", 400, "bad_request"),
        ("POST", format!("{TASKS}?class=gold"), "", 422, "invalid_task"),
        ("POST", format!("{TASKS}?callback=nope"), "", 422, "invalid_task"),
        ("POST", TASKS.into(), "-n", 422, "invalid_task"),
        ("POST", TASKS.into(), "eleven byte", 413, "too_large"),
        ("POST", format!("{TASKS}?key={}", "k".repeat(257)), "", 413, "too_large"),
    ] {
        let reply = daemon.request(method, &path, &[], body);
        assert_eq!(
            (reply.status, &reply.json()["code"]),
            (status, &json!(code)),
            "{method} {path}"
        );
    }
    assert_eq!(daemon.list(""), [id]);
}
