//! Many tasks in one request, and many outcomes in one answer.

use serde_json::{Value, json};

use super::backend::{Backend, CAT, gated, pool};

on_both_backends! {
    a_batch_longer_than_the_queue_starts_in_its_order,
    a_bad_line_is_reported_by_its_number_and_the_others_run,
    once_a_line_finds_no_room_so_do_all_that_follow,
    outcomes_come_in_the_order_asked_once_their_tasks_end,
    the_cli_runs_lines_through_workers_and_prints_their_outputs_in_order,
}

fn a_batch_longer_than_the_queue_starts_in_its_order(backend: Backend) {
    let daemon = backend.start(&gated("workers = 1\nqueue = 5\nsubmit_timeout = '60s'"));
    daemon.write("gate", "");
    let payloads = Vec::from_iter((0..30).map(|n| n.to_string()));
    let ids = daemon.submit_all(payloads.iter().map(|payload| json!({ "payload": payload })));
    let outcomes = daemon.post("/v1/outcomes", json!({"ids": ids, "output": true}).to_string());
    let outputs = Vec::from_iter(outcomes.lines().iter().map(|line| line["output"].clone()));
    assert_eq!(outputs, payloads);
    assert_eq!(daemon.wait_started(30), payloads);
}

fn a_bad_line_is_reported_by_its_number_and_the_others_run(backend: Backend) {
    let daemon = backend.start(&pool("workers = 1\nmax_payload = 10", CAT));
    let answers = daemon.batch([
        json!({"payload": "one", "key": "tenant"}),
        json!({"payload": 7}),
        json!({"payload": "eleven byte"}),
        json!({"payload": "x", "class": "unknown"}),
        json!({"payload": "later", "delay": "1h"}),
    ]);
    let codes = Vec::from_iter(answers.iter().map(|line| json!([line["line"], line["code"]])));
    let expected =
        json!([[1, null], [2, "bad_request"], [3, "too_large"], [4, "invalid_task"], [5, null]]);
    assert_eq!(json!(codes), expected);
    assert_eq!(daemon.wait(answers[0]["id"].as_str().unwrap())["key"], "tenant");
    assert_eq!(daemon.task(answers[4]["id"].as_str().unwrap())["state"], "scheduled");
}

fn once_a_line_finds_no_room_so_do_all_that_follow(backend: Backend) {
    let daemon = backend.start(&pool("workers = 0\nqueue = 3\nwhen_full = 'reject'", CAT));
    let answers = daemon.batch((0..1000).map(|_| json!({ "payload": "x" })));
    assert_eq!(answers.len(), 1000);
    assert!(answers[3..].iter().all(|line| line["code"] == "full"));
    let accepted = answers[..3].iter().rev().map(|line| line["id"].as_str().unwrap());
    assert_eq!(daemon.list(""), Vec::from_iter(accepted));
}

fn outcomes_come_in_the_order_asked_once_their_tasks_end(backend: Backend) {
    let daemon = backend.start(&gated("workers = 1"));
    let [text, binary] = [&b"text"[..], b"\xff"].map(|payload| daemon.submit("p", payload));
    let asked = json!({"ids": [binary, format!("{text}0"), text, binary], "output": true});
    let outcomes = std::thread::scope(|scope| {
        let answer = scope.spawn(|| daemon.post("/v1/outcomes", asked.to_string()));
        daemon.wait_started(1);
        daemon.write("gate", "");
        answer.join().unwrap().expect(200).lines()
    });
    assert_eq!(outcomes[0]["task"], daemon.task(&binary));
    assert_eq!((&outcomes[0]["output_base64"], &outcomes[3]), (&json!("/w=="), &outcomes[0]));
    assert_eq!((&outcomes[1]["task"], &outcomes[2]["output"]), (&Value::Null, &json!("text")));
    let bare = daemon.post("/v1/outcomes", json!({ "ids": [text] }).to_string()).json();
    assert_eq!(bare, json!({"id": text, "task": daemon.task(&text)}));
}

fn the_cli_runs_lines_through_workers_and_prints_their_outputs_in_order(backend: Backend) {
    let worker =
        r#"echo {\"ready\":true}; exec sed -u 's/"payload"/"output"/; s/"attempt":[0-9]*,//'"#;
    let daemon =
        backend.start(&pool("workers = 4", &format!("process = ['sh', '-c', {worker:?}]")));
    let lines: String = (0..200).map(|n| format!("{n}\n")).collect();
    assert_eq!(daemon.cli_with(&["submit", "p", "--lines", "--wait"], &*lines).ok(), lines);
}
