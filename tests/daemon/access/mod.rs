//! Who gets in, and the limits on clients.

mod rights;
pub mod support;
mod tls;
mod tokens;

use std::io::Write;
use std::os::unix::fs::PermissionsExt;

use crate::harness::{Client, Daemon, HOTPOOL, read_reply, wait_until};

fn config(service: &str) -> String {
    format!("[service]\n{service}\n[pools.echo]\nworkers = 1\ncommand = ['cat']\n")
}

const LISTEN: &str = "listen = '127.0.0.1:0'";

#[test]
fn tcp_needs_the_token_for_all_but_health_and_the_empty_page() {
    let mut daemon = Daemon::start(&config(LISTEN));
    let token = daemon.read(".hotpool/token");
    let token = token.trim();
    for wrong in [None, Some(""), Some(&token[1..]), Some(&format!("{token}x"))] {
        let client = daemon.with_token(wrong);
        for path in ["/v1/status", "/v1/tasks", "/metrics", "/openapi.json", "/nope"] {
            assert_eq!(client.get(path).expect(401).headers["www-authenticate"], "Bearer");
        }
        client.post("/v1/pools/echo/tasks", "a").expect(401);
        client.get("/healthz").expect(200);
        client.get("/").expect(200);
    }
    assert_eq!(daemon.tcp().pool("echo")["totals"]["accepted"], 0);
    daemon.restart();
    daemon.with_token(Some(token)).submit("echo", "a");
    assert!(!daemon.log().contains(token) && !daemon.status().to_string().contains(token));
}

#[test]
fn a_token_file_is_read_as_editors_save_it_and_a_weak_one_is_refused() {
    let mut daemon = Daemon::new(&config(&format!("{LISTEN}\ntoken_file = 'secret'")));
    daemon.write("secret", "\n");
    let refused = daemon.cli(&["serve"]);
    assert!(refused.code != Some(0) && refused.stderr.contains("16 or more"), "{refused:?}");
    daemon.write("secret", "\u{feff}0123456789abcdef\r\n");
    daemon.serve();
    daemon.with_token(Some("0123456789abcdef")).status();
}

#[test]
fn a_web_page_cannot_post_to_the_port_even_with_the_token() {
    let daemon = Daemon::start(&config(LISTEN));
    let post = |client: &Client, headers: &[(&str, &str)]| {
        client.request("POST", "/v1/pools/echo/tasks", headers, "a").status
    };
    let page = ("origin", "http://elsewhere.test");
    assert_eq!(post(&daemon.with_token(None), &[page]), 403);
    assert_eq!(post(&daemon.tcp(), &[page, ("sec-fetch-site", "cross-site")]), 403);
    assert_eq!(post(&daemon, &[("origin", "null")]), 403);
    assert_eq!(daemon.pool("echo")["totals"]["accepted"], 0);
    assert_eq!(post(&daemon.tcp(), &[("origin", "http://localhost")]), 202);
}

#[test]
fn state_token_and_socket_are_closed_to_other_users_and_tcp_is_off() {
    let mut daemon = Daemon::new(&config(""));
    let mut serve = daemon.program("sh");
    serve.args(["-c", r#"umask 0; exec "$0" serve"#, HOTPOOL]);
    daemon.spawn(serve);
    daemon.wait_ready();
    for name in [".hotpool", ".hotpool/token", ".hotpool/hotpool.sock"] {
        let mode = daemon.path(name).metadata().unwrap().permissions().mode();
        assert_eq!(mode & 0o077, 0, "{name} has mode {mode:o}");
    }
    assert!(daemon.status()["listen"].is_null());
}

#[test]
fn status_reload_and_health_answer_while_every_connection_is_taken() {
    let daemon = Daemon::start(&config("max_connections = 16\nclient_timeout = '1h'"));
    let mut seated = Vec::new();
    wait_until("the connections to run out", || {
        let mut stream = daemon.connect();
        stream.write_all(b"GET /v1/tasks HTTP/1.1\r\nhost: a\r\n\r\n").unwrap();
        seated.push(stream);
        daemon.get("/v1/tasks").status == 503 && seated.len() > 20
    });
    // More silent clients than there is room for.
    let silent: Vec<_> = (0..300).map(|_| daemon.connect()).collect();

    let refused = daemon.post("/v1/pools/echo/tasks", "a").expect(503);
    assert_eq!(refused.json()["code"], "overloaded");
    daemon.get("/healthz").expect(200);
    daemon.get("/metrics").expect(200);
    daemon.post("/v1/reload", "").expect(200);
    daemon.cli(&["status", "echo"]).ok();

    drop((seated, silent));
    wait_until("room again", || daemon.post("/v1/pools/echo/tasks", "a").status == 202);
}

#[test]
fn a_flood_at_one_full_pool_leaves_connections_for_the_others() {
    let full = "[pools.full]\nworkers = 0\nqueue = 0\nsubmit_timeout = '1h'\ncommand = ['cat']";
    let daemon = Daemon::start(&(config("max_connections = 16\nclient_timeout = '1h'") + full));
    let mut flood = Vec::new();
    for sent in 1..=40 {
        let mut stream = daemon.connect();
        stream.write_all(b"POST /v1/pools/full/tasks HTTP/1.1\r\nhost: a\r\n\r\n").unwrap();
        flood.push(stream);
        wait_until("the pool to see the submit", || {
            let pool = &daemon.status()["pools"]["full"];
            pool["blocked"].as_u64().unwrap() + pool["totals"]["rejected"].as_u64().unwrap() == sent
        });
    }
    daemon.submit("echo", "a");
}

#[test]
fn slow_and_idle_clients_are_cut_off_but_waiting_ones_are_not() {
    let daemon = Daemon::start(&config("client_timeout = '1s'"));
    let id = daemon.submit_with("echo", "delay=1h", "a");
    let send = |text: &str| {
        let mut stream = daemon.connect();
        stream.write_all(text.as_bytes()).unwrap();
        stream
    };
    let ids = format!(r#"{{"ids":["{id}"]}}"#);
    let length = ids.len();
    let waiting = [
        send(&format!("GET /v1/tasks/{id}?wait=1m HTTP/1.0\r\n\r\n")),
        send(&format!("POST /v1/outcomes HTTP/1.0\r\ncontent-length: {length}\r\n\r\n{ids}")),
    ];
    let partial = "POST /v1/pools/echo/tasks HTTP/1.1\r\nhost: a\r\ncontent-length: 9\r\n\r\nhalf";
    let [idle, slow_head, slow_body] = ["", "GET /healthz HT", partial].map(send);
    assert_eq!(read_reply(&mut { idle }), "");
    assert_eq!(read_reply(&mut { slow_head }), "");
    assert!(read_reply(&mut { slow_body }).contains("slow_client"));
    // One more timeout passes, which the waiting clients outlive too.
    assert_eq!(read_reply(&mut send("")), "");

    daemon.delete(&format!("/v1/tasks/{id}")).expect(200);
    for mut stream in waiting {
        assert!(read_reply(&mut stream).contains(r#""state":"cancelled""#));
    }
}

#[test]
fn oversized_input_is_refused_under_a_memory_cap() {
    const CAP_MIB: usize = 128;
    let mut daemon = Daemon::new(&config(""));
    let mut serve = daemon.program("sh");
    // The cap counts thread stacks, so their number must not follow the machine's cores.
    serve.env("TOKIO_WORKER_THREADS", "2");
    serve.args(["-c", &format!(r#"ulimit -d {}; exec "$0" serve"#, CAP_MIB * 1024), HOTPOOL]);
    daemon.spawn(serve);
    daemon.wait_ready();

    let mebibyte = format!("100000\r\n{}\r\n", "[".repeat(1 << 20));
    let flood = |path: &str, last: &str| {
        let mut stream = daemon.connect();
        let head = "HTTP/1.1\r\nhost: a\r\nconnection: close\r\ntransfer-encoding: chunked";
        write!(stream, "POST {path} {head}\r\n\r\n").unwrap();
        // The daemon may hang up once it has refused.
        let _ = (0..CAP_MIB + 32).try_for_each(|_| stream.write_all(mebibyte.as_bytes()));
        let _ = write!(stream, "{:x}\r\n{last}\r\n0\r\n\r\n", last.len());
        read_reply(&mut stream)
    };
    for path in ["/v1/pools/echo/tasks", "/v1/outcomes", "/v1/reload", "/v1/check"] {
        assert!(flood(path, "x").starts_with("HTTP/1.1 413"), "{path}");
    }
    let batch = flood("/v1/pools/echo/batch", "\n{\"payload\":\"a\"}");
    assert!(batch.contains("too_large") && batch.contains(r#"{"line":2,"id""#), "{batch}");

    let long = "x".repeat(40_000);
    daemon.request("GET", "/v1/status", &[("x-long", &long)], "").expect(431);
    let key = daemon.post(&format!("/v1/pools/echo/tasks?key={}", &long[..257]), "");
    assert!(key.status >= 400 && key.text().contains("256"), "{key:?}");
    daemon.get("/healthz").expect(200);
}
