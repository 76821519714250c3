//! What clients see once the memory for requests is used up. `benches/daemon` measures how much.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use serde_json::{Value, json};

use crate::harness::{Daemon, read_reply};

const MIB: usize = 1 << 20;
/// So many payloads of 1 MiB are more than the whole budget.
const CROWD: usize = 90;
const CONFIG: &str = "
[service]
client_timeout = '1h'
[pools.echo]
workers = 2
command = ['cat']
[pools.full]
workers = 0
queue = 0
submit_timeout = '1h'
command = ['cksum']
";

/// Text that differs with `number`, and along its length.
fn text(number: usize, len: usize) -> String {
    let mut text = format!("{number}-{}", "abcdefghijklmnopqrstuvw".repeat(len / 23 + 1));
    text.truncate(len);
    text
}

/// Sends a request, but for its last `held_back` bytes.
fn send(daemon: &Daemon, target: &str, body: &str, held_back: usize) -> UnixStream {
    let mut stream = daemon.connect();
    write!(stream, "{target} HTTP/1.0\r\ncontent-length: {}\r\n\r\n", body.len()).unwrap();
    stream.write_all(&body.as_bytes()[..body.len() - held_back]).unwrap();
    stream
}

fn answer_lines(stream: &mut UnixStream) -> Vec<Value> {
    let reply = read_reply(stream);
    let (_, body) = reply.split_once("\r\n\r\n").unwrap();
    body.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// A large task, a batch, their outputs and a page all get through.
fn quick_client_is_served(daemon: &Daemon) {
    let payload = text(0, MIB);
    let id = daemon.submit("echo", &payload);
    assert!(daemon.get(&format!("/v1/tasks/{id}/output?wait=1m")).expect(200).body == payload);
    let payloads = [text(1, 10), text(2, MIB), text(3, 10_000), text(4, 10)];
    let lines = payloads.each_ref().map(|payload| json!({"payload": payload}).to_string());
    let results = daemon.post("/v1/pools/echo/batch", lines.join("\n")).expect(200).lines();
    let ids = Vec::from_iter(results.iter().map(|result| &result["id"]));
    let outcomes = daemon.post("/v1/outcomes", json!({"ids": ids, "output": true}).to_string());
    let outputs = Vec::from_iter(outcomes.lines().iter_mut().map(|line| line["output"].take()));
    assert!(outputs == payloads);
    daemon.get("/v1/tasks?pool=echo").expect(200);
    daemon.post("/v1/reload", "").expect(200);
}

#[test]
fn half_sent_bodies_delay_nobody_and_are_whole_once_they_arrive() {
    let daemon = Daemon::start(CONFIG);
    let stall = |number: usize| match number % 2 {
        0 => {
            let body = text(number, MIB - 1) + "}";
            (send(&daemon, "POST /v1/pools/echo/tasks", &body, 1), body)
        }
        _ => {
            let line = json!({"payload": text(number, MIB)}).to_string();
            (send(&daemon, "POST /v1/pools/echo/batch", &line, 1), text(number, MIB))
        }
    };
    let mut stalled = Vec::from_iter((0..CROWD).map(stall));
    quick_client_is_served(&daemon);
    stalled.iter_mut().for_each(|(stream, _)| stream.write_all(b"}").unwrap());
    for (mut stream, payload) in stalled {
        let id = answer_lines(&mut stream)[0]["id"].take();
        let output = daemon.get(&format!("/v1/tasks/{}/output?wait=1m", id.as_str().unwrap()));
        assert!(output.expect(200).body == payload);
    }
}

#[test]
fn large_submits_that_wait_at_a_full_pool_delay_no_other_pool_and_keep_their_order() {
    let daemon = Daemon::start(CONFIG);
    let wait = |number| {
        let stream = send(&daemon, "POST /v1/pools/full/tasks", &text(number, MIB), 0);
        daemon.wait_pool("full", |pool| pool["blocked"] == number + 1);
        stream
    };
    let mut waiting = Vec::from_iter((0..CROWD).map(wait));
    quick_client_is_served(&daemon);
    daemon.reconfigure(&CONFIG.replace("queue = 0", &format!("queue = {}", CROWD - 1))).expect(200);
    let _last = waiting.pop();
    for mut stream in waiting {
        assert_eq!(answer_lines(&mut stream)[0]["state"], "queued");
    }
    assert_eq!(daemon.pool("full")["blocked"], 1);
}

#[test]
fn unread_answers_delay_nobody_and_are_whole_once_they_are_read() {
    let daemon = Daemon::start(CONFIG);
    let payload = text(0, MIB);
    let id = daemon.submit_with("echo", "wait=1m", &payload);
    let ids = json!({"ids": [id, id], "output": true}).to_string();
    let stall = |number: usize| {
        let mut stream = match number % 8 {
            0 => send(&daemon, "POST /v1/outcomes", &ids, 0),
            _ => send(&daemon, &format!("GET /v1/tasks/{id}/output"), "", 0),
        };
        stream.read_exact(&mut [0]).unwrap();
        (stream, if number.is_multiple_of(8) { 2 } else { 1 })
    };
    let stalled = Vec::from_iter((0..CROWD).map(stall));
    quick_client_is_served(&daemon);
    for (mut stream, copies) in stalled {
        let reply = read_reply(&mut stream);
        let whole = |(at, _): &(usize, &str)| reply[*at..].starts_with(&payload);
        assert_eq!(reply.match_indices("0-a").filter(whole).count(), copies);
    }
}

#[test]
fn a_payload_larger_than_the_whole_budget_is_taken() {
    let pool = "[pools.big]\nworkers = 1\nmax_payload = '100MiB'\ncommand = ['wc', '-c']";
    let daemon = Daemon::start(pool);
    let id = daemon.submit_with("big", "wait=1m", vec![b'x'; CROWD * MIB]);
    assert_eq!(daemon.output(&id).trim(), (CROWD * MIB).to_string());
}

#[test]
fn a_client_that_sends_all_before_it_reads_learns_the_fate_of_every_line() {
    const LINES: usize = 120_000;
    let daemon = Daemon::start(
        "[pools.p]\nworkers = 0\nqueue = 900\nwhen_full = 'reject'\ncommand = ['cat']",
    );
    // A blank line and a bad one come among the refused.
    let half = "{\"payload\":\"x\"}\n".repeat(LINES / 2);
    let mut stream = daemon.connect();
    let body = format!("{half}\n{half}bad\n");
    let head = "POST /v1/pools/p/batch HTTP/1.1\r\nhost: a\r\nconnection: close";
    write!(stream, "{head}\r\ntransfer-encoding: chunked\r\n\r\n").unwrap();
    write!(stream, "{:x}\r\n{body}\r\n0\r\n\r\n", body.len()).unwrap();
    let reply = read_reply(&mut stream);
    let chunks = reply.split_once("\r\n\r\n").unwrap().1.split("\r\n").skip(1).step_by(2);
    let answers = String::from_iter(chunks);
    let mut answers = answers.lines();
    for line in (1..=LINES + 2).filter(|line| *line != LINES / 2 + 1) {
        let answer = answers.next().unwrap();
        assert!(answer.starts_with(&format!("{{\"line\":{line},")), "{line}: {answer}");
        assert_eq!(answer.ends_with(r#""code":"full"}"#), line > 900, "{answer}");
    }
    assert_eq!(answers.next(), None);
}
