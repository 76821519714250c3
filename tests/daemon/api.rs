//! The HTTP API's answers, good and bad.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use serde_json::{Value, json};

use crate::harness::{Daemon, GATED, Reply, read_reply};

const ECHO: &str = "[pools.echo]\nworkers = 2\ncommand = ['cat']\n";

#[track_caller]
fn problem(reply: Reply, status: u16, code: &str) -> String {
    let reply = reply.expect(status);
    assert_eq!(reply.headers["content-type"], "application/problem+json");
    let problem = reply.json();
    assert_eq!((&problem["status"], &problem["code"]), (&json!(status), &json!(code)), "{problem}");
    problem["detail"].as_str().unwrap().into()
}

#[test]
fn every_error_is_a_problem_that_names_its_cause() {
    let daemon = Daemon::start(&format!("{ECHO}max_payload = 10"));
    for (method, path, body, status, code, cause) in [
        ("GET", "/v2/status", "", 404, "not_found", "/openapi.json"),
        ("GET", "/v1/pools/echo/tasks", "", 405, "method_not_allowed", "POST"),
        ("POST", "/v1/pools/nope/tasks", "", 404, "unknown_pool", "nope"),
        ("POST", "/v1/pools/nope/batch", "", 404, "unknown_pool", "nope"),
        ("GET", "/v1/tasks/nope", "", 404, "unknown_task", "task"),
        (
            "POST",
            "/v1/pools/echo/tasks?wait=5",
            "",
            400,
            "bad_request",
            "wait: expected a duration",
        ),
        ("POST", "/v1/pools/echo/tasks?delay=999y", "", 400, "bad_request", "at most 365d"),
        ("POST", "/v1/pools/echo/tasks?clas=a", "", 400, "bad_request", "clas"),
        ("POST", "/v1/pools/echo/tasks?class=gold", "", 422, "invalid_task", "gold"),
        ("POST", "/v1/pools/echo/tasks", "eleven byte", 413, "too_large", "max_payload, 10 bytes"),
        ("POST", "/v1/pools/echo/batch?key=a", "", 400, "bad_request", "fields of each line"),
        ("GET", "/v1/tasks?state=done", "", 400, "bad_request", "succeeded"),
        ("POST", "/v1/outcomes", "[]", 400, "bad_request", "JSON object"),
        ("POST", "/v1/reload", r#"{"restart":["nope"]}"#, 422, "invalid_config", "nope"),
        ("POST", "/v1/check", "[pools.a]\nworkers = -1", 422, "invalid_config", "workers"),
    ] {
        let detail = problem(daemon.request(method, path, &[], body), status, code);
        assert!(detail.contains(cause), "{method} {path}: {detail}");
    }
    assert_eq!(daemon.pool("echo")["totals"]["accepted"], 0);
}

#[test]
fn a_bad_line_is_reported_by_its_number_and_the_others_run() {
    let daemon = Daemon::start(&format!("{ECHO}max_payload = 10"));
    let lines = [
        "\u{feff}{\"payload\":\"one\"}",
        "",
        "{\"payload\":",
        "{\"payload\":\"eleven byte\"}",
        "{\"payload_base64\":\"/w==\"}",
    ];
    let results = daemon.post("/v1/pools/echo/batch", lines.join("\r\n")).expect(200).lines();
    let summary: Vec<_> = results.iter().map(|r| json!([r["line"], r["code"]])).collect();
    assert_eq!(json!(summary), json!([[1, null], [3, "bad_request"], [4, "too_large"], [5, null]]));

    let asked = json!({"ids": [results[3]["id"], "nope", results[0]["id"]], "output": true});
    let outcomes = daemon.post("/v1/outcomes", asked.to_string()).expect(200).lines();
    assert_eq!(outcomes[0]["output_base64"], "/w==");
    assert_eq!(outcomes[1]["task"], Value::Null);
    assert_eq!(outcomes[2]["output"], "one");
}

#[test]
fn a_batch_is_answered_line_by_line_while_it_is_still_being_sent() {
    let daemon = Daemon::start(ECHO);
    let mut stream = daemon.connect();
    let head = "POST /v1/pools/echo/batch HTTP/1.1\r\nhost: a\r\ntransfer-encoding: chunked\r\n";
    write!(stream, "{head}expect: 100-continue\r\n\r\n").unwrap();
    read_until(&mut stream, "100 Continue");
    for number in 1..=2 {
        stream.write_all(b"10\r\n{\"payload\":\"a\"}\n\r\n").unwrap();
        read_until(&mut stream, &format!("{{\"line\":{number},\"id\""));
    }
}

fn read_until(stream: &mut UnixStream, text: &str) {
    let (mut seen, mut byte) = (Vec::new(), [0]);
    while !seen.ends_with(text.as_bytes()) {
        stream.read_exact(&mut byte).unwrap();
        seen.push(byte[0]);
    }
}

#[test]
fn a_client_may_send_a_long_batch_before_it_reads_anything() {
    let daemon = Daemon::start("[pools.p]\nworkers = 0\nqueue = 30000\ncommand = ['cat']");
    let body = format!("{{\"payload\":\"{}\"}}\n", "x".repeat(50)).repeat(30_000);
    let mut stream = daemon.connect();
    let head = "POST /v1/pools/p/batch HTTP/1.0\r\ncontent-length:";
    write!(stream, "{head} {}\r\n\r\n{body}", body.len()).unwrap();
    assert_eq!(read_reply(&mut stream).matches("\"id\"").count(), 30_000);
}

#[test]
fn a_client_that_hangs_up_midway_leaves_no_part_of_a_task() {
    let daemon = Daemon::start(ECHO);
    let cut_off = |path: &str, body: &str| {
        let mut stream = daemon.connect();
        write!(stream, "POST {path} HTTP/1.1\r\nhost: a\r\ncontent-length: 99\r\n\r\n{body}")
            .unwrap();
        stream.shutdown(std::net::Shutdown::Write).unwrap();
        read_reply(&mut stream);
    };
    cut_off("/v1/pools/echo/tasks", "half");
    cut_off("/v1/pools/echo/batch", r#"{"payload":"half"}"#);
    let id = daemon.submit("echo", "whole");
    daemon.wait(&id);
    assert_eq!(daemon.get("/v1/tasks").json()["tasks"].as_array().unwrap().len(), 1);
}

#[test]
fn waiting_for_a_pool_ends_when_it_is_empty() {
    let daemon = Daemon::start(&format!("[pools.p]\nworkers = 1\n{GATED}"));
    daemon.submit("p", "a");
    daemon.wait_started(1);
    assert_eq!(daemon.get("/v1/pools/p?wait=20ms").expect(200).json()["running"], 1);
    daemon.write("gate", "");
    let pool = daemon.get("/v1/pools/p?wait=1m").expect(200).json();
    assert_eq!((&pool["running"], &pool["totals"]["succeeded"]), (&json!(0), &json!(1)));
    assert!(pool["recent"]["run"]["p50_seconds"].as_f64().unwrap() > 0.015, "{pool}");
}

#[test]
fn status_and_metrics_follow_reloads_and_a_check_changes_nothing() {
    let daemon = Daemon::start(ECHO);
    daemon.wait(&daemon.submit("echo", "a"));
    let grown = ECHO.replace("= 2", "= 5");
    let check = daemon.post("/v1/check", &grown).expect(200).json();
    assert_eq!(check["changes"][0]["summary"], "echo: workers 2 -> 5");
    assert_eq!(daemon.pool("echo")["workers"], 2);

    daemon.reconfigure(&grown).expect(200);
    daemon.reconfigure("[pools.echo").expect(422);
    let config = &daemon.status()["config"];
    assert_eq!(config["reloads"][0]["changes"][0]["generation"], 2);
    assert!(config["error"].as_str().unwrap().contains("pool.toml:1"), "{config}");
    assert!(config["reloads"][1]["error"].is_string(), "{config}");
    let metrics = daemon.get("/metrics").text();
    for line in [
        r#"worker_pool_generation{pool="echo"} 2"#,
        r#"worker_pool_end_total{pool="echo",outcome="succeeded"} 1"#,
        r#"worker_pool_run_seconds_count{pool="echo"} 1"#,
        "worker_pool_last_reload_successful 0",
    ] {
        assert!(metrics.lines().any(|found| found == line), "no {line} in {metrics}");
    }
}

#[test]
fn an_overloaded_pool_is_told_how_many_workers_it_needs() {
    let daemon = Daemon::start(
        "[pools.p]\nworkers = 1\nqueue = 2\nwhen_full = 'reject'\ncommand = ['sleep', '0.2']",
    );
    daemon.wait_pool("p", |pool| {
        daemon.post("/v1/pools/p/tasks", "");
        pool["recent"]["rejected_per_second"].as_f64().unwrap() > 0.0
            && pool["advice"][0].as_str().is_some_and(|text| text.ends_with("workers; you have 1"))
    });
}
