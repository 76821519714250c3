//! HTTP as real clients and proxies speak it.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::os::fd::OwnedFd;

use serde_json::json;

use crate::harness::{Client, Daemon, GATED, Mock, PATIENCE, read_reply, wait_until};

const CONFIG: &str = "
[service]
listen = '127.0.0.1:0'
max_connections = 16
[pools.echo]
workers = 1
command = ['cat']
[pools.full]
workers = 0
queue = 0
submit_timeout = '1h'
command = ['cat']
";

/// A connection of either kind, on which one request has been sent.
struct Sent(std::fs::File);

impl Sent {
    fn new(daemon: &Daemon, client: &Client, target: &str, body: &str) -> Self {
        let (socket, token): (OwnedFd, _) = match client {
            Client::Unix(_) => (daemon.connect().into(), String::new()),
            Client::Tcp { address, token } => {
                let stream = TcpStream::connect(address).unwrap();
                stream.set_read_timeout(Some(PATIENCE)).unwrap();
                (stream.into(), token.clone().unwrap())
            }
        };
        let (mut socket, length) = (std::fs::File::from(socket), body.len());
        let head = format!("host: a\r\nauthorization: Bearer {token}\r\ncontent-length: {length}");
        socket.write_all(format!("{target} HTTP/1.1\r\n{head}\r\n\r\n{body}").as_bytes()).unwrap();
        Self(socket)
    }

    fn half_close(self) -> Self {
        rustix::net::shutdown(&self.0, rustix::net::Shutdown::Write).unwrap();
        self
    }

    fn read_until(&mut self, text: &str) {
        let (mut seen, mut byte) = (Vec::new(), [0]);
        while !seen.ends_with(text.as_bytes()) {
            self.0.read_exact(&mut byte).unwrap();
            seen.push(byte[0]);
        }
    }

    fn rest(mut self) -> String {
        std::io::read_to_string(&mut self.0).unwrap()
    }
}

fn exchange(daemon: &Daemon, request: &str) -> String {
    let mut stream = daemon.connect();
    stream.write_all(request.as_bytes()).unwrap();
    stream.shutdown(Shutdown::Write).unwrap();
    read_reply(&mut stream)
}

#[test]
fn a_client_that_half_closes_gets_its_answer() {
    let daemon = Daemon::start(CONFIG);
    for client in [Client::clone(&daemon), daemon.tcp()] {
        let ask = |target, body| Sent::new(&daemon, &client, target, body).half_close().rest();
        // The delay outlasts several checks on the client.
        let task = ask("POST /v1/pools/echo/tasks?wait=1m&delay=500ms", "a");
        assert!(task.starts_with("HTTP/1.1 200 OK\r\n") && task.contains("succeeded"), "{task}");
        let batch = ask("POST /v1/pools/echo/batch", "{\"payload\":\"a\"}\n{\"payload\":\"b\"}");
        assert!(batch.contains(r#"{"line":2,"id""#) && batch.ends_with("0\r\n\r\n"), "{batch}");
        let ids = json!({"ids": [daemon.submit_with("echo", "delay=500ms", "a")]}).to_string();
        let outcomes = ask("POST /v1/outcomes", &ids);
        assert!(outcomes.contains("succeeded") && outcomes.ends_with("0\r\n\r\n"), "{outcomes}");
    }
}

#[test]
fn a_submitter_that_has_gone_gives_up_its_place_in_line() {
    let daemon = Daemon::start(CONFIG);
    for client in [Client::clone(&daemon), daemon.tcp()] {
        for (route, half_closed) in [("tasks", false), ("tasks", true), ("batch", false)] {
            let target = format!("POST /v1/pools/full/{route}");
            let mut sent = Sent::new(&daemon, &client, &target, r#"{"payload":"a"}"#);
            if half_closed {
                sent = sent.half_close();
            }
            daemon.wait_pool("full", |pool| pool["blocked"] == 1);
            if route == "batch" {
                // Unread bytes would make the close a reset, which is the easy case.
                sent.read_until("\r\n\r\n");
            }
            drop(sent);
            daemon.wait_pool("full", |pool| pool["blocked"] == 0);
        }
    }
}

#[test]
fn a_waiter_that_has_gone_frees_its_seat() {
    let daemon = Daemon::start(CONFIG);
    let id = daemon.submit_with("echo", "delay=1h", "a");
    let (ids, brief) = (json!({"ids": [id]}).to_string(), format!("/v1/tasks/{id}?wait=1ms"));
    for client in [Client::clone(&daemon), daemon.tcp()] {
        let wait = |number: usize| {
            if number.is_multiple_of(2) {
                return Sent::new(&daemon, &client, &format!("GET /v1/tasks/{id}?wait=1h"), "");
            }
            let mut sent = Sent::new(&daemon, &client, "POST /v1/outcomes", &ids);
            sent.read_until("\r\n\r\n");
            sent
        };
        let mut waiters = Vec::new();
        wait_until("the waiters to run out", || {
            waiters.push(wait(waiters.len()));
            daemon.get(&brief).status != 200
        });
        drop(waiters);
        wait_until("every seat to be free", || {
            let mut all = [(); 16].map(|()| Sent::new(&daemon, &daemon, "GET /v1/tasks", ""));
            all.iter_mut().all(|sent| {
                let mut status = [0; 12];
                sent.0.read_exact(&mut status).is_ok() && status.ends_with(b"200")
            })
        });
        // Those 16 connections give up their seats a moment after they are closed.
        wait_until("room to wait", || daemon.get(&brief).status == 200);
    }
}

#[test]
fn a_quoted_idempotency_key_is_the_same_key_as_the_bare_one() {
    let daemon = Daemon::start(CONFIG);
    let submit = |keys: &[&str]| {
        let headers = Vec::from_iter(keys.iter().map(|key| ("idempotency-key", *key)));
        daemon.request("POST", "/v1/pools/echo/tasks", &headers, "a").json()
    };
    for (bare, quoted) in [("k-1", r#""k-1""#), (r#"a"b\c"#, r#""a\"b\\c""#), ("7", r#""7""#)] {
        let id = submit(&[bare])["id"].take();
        assert!(id.is_string());
        assert_eq!(submit(&[quoted])["id"], id);
        assert_eq!(submit(&[quoted, bare])["id"], id);
    }
    assert_eq!(submit(&[r#""""#])["code"], "invalid_task");
    assert_eq!(submit(&["a", "b"])["code"], "bad_request");
    assert_eq!(daemon.pool("echo")["totals"]["accepted"], 3);
}

#[test]
fn every_way_to_frame_a_request_gives_the_same_task() {
    let daemon = Daemon::start(CONFIG);
    let (path, sized) = ("/v1/pools/echo/tasks?wait=1m", "content-length: 5\r\n\r\nhello");
    let chunks = "2;ext=1\r\nhe\r\n3\r\nllo\r\n0\r\nx-trailer: 1\r\n\r\n";
    for request in [
        format!("POST {path} HTTP/1.0\r\n{sized}"),
        format!(
            "POST {path} HTTP/1.0\r\nconnection: keep-alive\r\nexpect: 100-continue\r\n{sized}"
        ),
        format!("POST {path} HTTP/1.1\r\nhost: a\r\nExpect: 100-Continue\r\n{sized}"),
        format!("POST http://a:80{path} HTTP/1.1\r\nhost: a\r\n{sized}"),
        format!("POST /v1/pools/%65cho/tasks?%77ait=1m HTTP/1.1\r\nhost: a\r\n{sized}"),
        format!(
            "POST {path} HTTP/1.1\r\nhost: a\r\nconnection: upgrade\r\nupgrade: h2c\r\n{sized}"
        ),
        format!("POST {path} HTTP/1.1\r\nhost: a\r\nTransfer-Encoding: Chunked\r\n\r\n{chunks}"),
        format!("\r\nPOST {path}& HTTP/1.1\nhost: a\ncontent-encoding: identity\n{sized}\r\n"),
    ] {
        let reply = exchange(&daemon, &request);
        let id = reply.split_once(r#"{"id":""#).and_then(|(_, rest)| rest.split_once('"'));
        let (id, _) = id.unwrap_or_else(|| panic!("{request}: {reply}"));
        assert_eq!(daemon.output(id), "hello", "{request}");
    }
    let pipelined = format!("POST {path} HTTP/1.1\r\nhost: a\r\n{sized}").repeat(3);
    assert_eq!(exchange(&daemon, &pipelined).matches("succeeded").count(), 3);
}

#[test]
fn a_request_that_could_be_misread_is_refused_with_the_cause() {
    let daemon = Daemon::start(CONFIG);
    let chunks = "\r\n\r\n1\r\na\r\n0\r\n\r\n";
    for (target, rest, cause) in [
        ("/v1/pools/echo/tasks", "content-encoding: gzip\r\n\r\n", "content-encoding"),
        ("/v1/pools/echo/batch", "content-encoding: gzip\r\n\r\n", "content-encoding"),
        ("/v1/pools/echo/tasks", &format!("transfer-encoding: gzip, chunked{chunks}"), "chunked"),
        ("/v1/pools/echo/tasks?key=caf%E9", "\r\n", "query is not UTF-8"),
        ("/v1/pools/caf%E9/tasks", "\r\n", "path is not UTF-8"),
        ("/v1/pools/echo/tasks/", "\r\n", "a slash too many"),
        ("//v1/pools/echo/tasks", "\r\n", "a slash too many"),
        ("/v1/pools/echo/undelivered/retry?key=a", "\r\n", "takes no query"),
        (
            "/v1/pools/echo/tasks",
            "expect: 100-continue\r\ncontent-length: 9999999\r\n\r\n",
            "max_p",
        ),
    ] {
        let reply = exchange(&daemon, &format!("POST {target} HTTP/1.1\r\nhost: a\r\n{rest}"));
        assert!(reply.starts_with("HTTP/1.1 4") && reply.contains(cause), "{target}: {reply}");
    }
    assert_eq!(daemon.pool("echo")["totals"]["accepted"], 0);
}

#[test]
fn head_is_answered_like_get_and_a_wrong_method_is_told_the_right_ones() {
    let daemon = Daemon::start(CONFIG);
    let head = daemon.request("HEAD", "/v1/tasks", &[], "").expect(200);
    assert_eq!(head.headers["content-length"], daemon.get("/v1/tasks").headers["content-length"]);
    assert!(head.body.is_empty());
    let refused = daemon.request("PUT", "/v1/tasks/a", &[], "").expect(405);
    assert_eq!(refused.headers["allow"], "GET, HEAD, DELETE");
}

#[test]
fn a_batch_of_known_length_is_whole_for_a_proxy_that_stops_sending_at_the_answer() {
    let daemon = Daemon::start("[pools.p]\nworkers = 0\nqueue = 2000\ncommand = ['cat']");
    let body = format!("{{\"payload\":\"{}\"}}\n", "x".repeat(400)).repeat(2000);
    let mut stream = daemon.connect();
    let head = "POST /v1/pools/p/batch HTTP/1.0\r\ncontent-length:";
    write!(stream, "{head} {}\r\n\r\n", body.len()).unwrap();
    for part in body.as_bytes().chunks(64 * 1024) {
        let flags = rustix::net::RecvFlags::PEEK | rustix::net::RecvFlags::DONTWAIT;
        assert!(rustix::net::recv(&stream, &mut [0], flags).is_err(), "the answer has begun");
        stream.write_all(part).unwrap();
    }
    assert_eq!(read_reply(&mut stream).matches("\"id\"").count(), 2000);
}

#[test]
fn wait_bounds_the_wait_for_room_and_for_a_key_and_for_a_task_that_the_caller_runs() {
    let caller = "[pools.own]\nworkers = 1\nqueue = 0\nwhen_full = 'caller-runs'";
    let daemon = Daemon::start(&format!("{CONFIG}{caller}\n{GATED}"));
    // With `submit_timeout` at an hour, only `wait` can end these.
    for wait in ["0s", "20ms"] {
        daemon.post(&format!("/v1/pools/full/tasks?wait={wait}"), "a").expect(429);
    }
    assert_eq!(daemon.pool("full")["totals"]["rejected"], 2);
    let mut first = daemon.connect();
    first.write_all(b"POST /v1/pools/full/tasks HTTP/1.0\r\nidempotency-key: k\r\n\r\n").unwrap();
    daemon.wait_pool("full", |pool| pool["blocked"] == 1);
    let key = [("idempotency-key", "k")];
    daemon.request("POST", "/v1/pools/full/tasks?wait=20ms", &key, "").expect(429);

    daemon.submit("own", "a");
    daemon.post("/v1/pools/own/tasks?wait=20ms", "b").expect(202);
    daemon.submit_with("echo", "wait=0s", "a");
}

#[test]
fn an_output_says_how_its_task_ended_and_whether_it_is_whole() {
    let pool = "[pools.p]\nworkers = 1\nmax_output = 4\ncommand = ['sh', '-c', 'grep .']";
    let daemon = Daemon::start(pool);
    for (payload, state, cut) in
        [("a", "succeeded", "false"), ("abcde", "succeeded", "true"), ("", "failed", "false")]
    {
        let output =
            daemon.get(&format!("/v1/tasks/{}/output?wait=1m", daemon.submit("p", payload)));
        assert_eq!(output.headers["hotpool-state"], state);
        assert_eq!(output.headers["hotpool-output-cut"], cut);
    }
}

#[test]
fn tracestate_reaches_the_downstream_beside_its_traceparent_and_never_fails_a_task() {
    let mock = Mock::start(|headers, _| {
        headers.get("tracestate").map_or("none", |state| state.to_str().unwrap()).to_owned()
    });
    let daemon = Daemon::start(&format!("[pools.p]\nworkers = 1\nurl = '{}'", mock.url));
    let parent = ("traceparent", "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01");
    let long = format!("a=1,b={},c=3", "x".repeat(600));
    for (headers, passed_on) in [
        (&[parent, ("tracestate", "a=1, b=2"), ("tracestate", "c=3")][..], "a=1,b=2,c=3"),
        (&[parent, ("tracestate", &long)], "a=1,c=3"),
        (&[("tracestate", "a=1")], "none"),
    ] {
        let task = daemon.request("POST", "/v1/pools/p/tasks?wait=1m", headers, "a").expect(200);
        assert_eq!(daemon.output(task.json()["id"].as_str().unwrap()), passed_on);
    }
    let line = json!({"payload": "a", "traceparent": parent.1, "tracestate": "a=1"});
    let id = daemon.post("/v1/pools/p/batch", line.to_string()).json()["id"].take();
    daemon.wait(id.as_str().unwrap());
    assert_eq!(daemon.output(id.as_str().unwrap()), "a=1");
}
