//! Where a request can get to, and who may borrow a gate's `headers`.

use std::os::unix::fs::PermissionsExt;

use super::rig::{Rig, Upstream, config};
use crate::harness::{Client, Daemon, Mock};

const LENDS: &str = "headers = { X-Api-Key = 'hush' }";

#[test]
fn a_request_reaches_only_the_upstream_below_its_path() {
    let rig = Rig::below("/v1", "workers = 9", "");
    for path in
        ["/..", "/a/../../b", "/%2e%2E/b", "/..%2fb", "/..;/b", "/..\\b", "b", "http://a/../b"]
    {
        rig.get(path).expect_refusal(400, "bad_request");
    }
    rig.send("OPTIONS * HTTP/1.1\r\nHost: a\r\n\r\n").expect_refusal(400, "bad_request");
    for line in ["CONNECT other.example:443", "TRACE /"] {
        rig.send(&format!("{line} HTTP/1.1\r\nHost: a\r\n\r\n"))
            .expect_refusal(501, "not_implemented");
    }
    assert!(rig.upstream.try_accept().is_none());
    let mut open = Vec::new();
    for (asked, sent) in [
        ("http://other.example/a?b", "/v1/a?b"),
        ("http://other.example?b", "/v1/?b"),
        ("//other.example/a", "/v1//other.example/a"),
    ] {
        let _client = rig.get_with(asked, "X-Original-URL: /admin\r\nX_Rewrite_URL: /admin\r\n");
        let mut server = rig.upstream.accept();
        let head = server.head();
        assert!(head.path() == sent && !head.0.contains("/admin"), "{head:?}");
        open.push(server);
    }
}

#[test]
fn on_loopback_headers_are_lent_to_programs_and_not_to_other_sites() {
    let rig = Rig::start("workers = 1", LENDS);
    for fields in ["Origin: http://other.example\r\n", "Sec-Fetch-Site: cross-site\r\n"] {
        rig.get_with("/", fields).expect_refusal(403, "forbidden");
    }
    rig.send("GET / HTTP/1.1\r\nHost: rebound.example\r\n\r\n").expect_refusal(403, "forbidden");
    let own = "Origin: http://localhost\r\nx-api-key: mine\r\nX_API_KEY: mine\r\n";
    let _client = rig.get_with("/", &format!("{own}Connection: x-api-key\r\n"));
    let head = rig.upstream.accept().head();
    assert!(head.all("x-api-key") == ["hush"] && !head.0.contains("mine"), "{head:?}");
}

#[test]
fn a_gate_that_lends_nothing_leaves_other_sites_to_the_upstream() {
    let rig = Rig::start("workers = 1", "");
    let _client = rig.get_with("/", "Origin: http://other.example\r\n");
    assert_eq!(rig.upstream.accept().head().all("origin"), ["http://other.example"]);
}

#[test]
fn beyond_loopback_headers_are_lent_only_for_a_token_that_may_submit_to_the_pool() {
    let upstream = Upstream::new();
    let mut file = config(&upstream.url, "workers = 1", &format!("listen = '0.0.0.0:0'\n{LENDS}"));
    file += "[pools.other]\nworkers = 1\ncommand = ['true']\n";
    let tokens = [
        ("shop", "submit", "api"),
        ("twin", "submit", "api"),
        ("reader", "read", "api"),
        ("next", "submit", "other"),
    ];
    for (name, right, pool) in tokens {
        file += &format!("[tokens.{name}]\nsecret.file = '{name}'\nallow = ['{right}']\n");
        file += &format!("pools = ['{pool}']\n");
    }
    let (mut daemon, secret) = (Daemon::new(&file), |name| format!("{name}-0123456789abcdef"));
    tokens.iter().for_each(|(name, ..)| daemon.write(name, secret(*name)));
    daemon.serve();
    let rig = Rig { daemon, upstream };
    let with = |name| rig.get_with("/", &format!("Authorization: Bearer {}\r\n", secret(name)));
    rig.get("/").expect_refusal(401, "unauthorized");
    with("nobody").expect_refusal(401, "unauthorized");
    with("reader").expect_refusal(403, "forbidden");
    with("next").expect_refusal(403, "forbidden");
    let (mut client, mut server) = (with("shop"), rig.upstream.accept());
    let head = server.head();
    assert_eq!((head.all("x-api-key"), head.all("authorization")), (vec!["hush"], vec![]));

    server.send("HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n");
    client.head();
    rig.daemon.write("shop", secret("rotated"));
    rig.daemon.post("/v1/reload", "").expect(200);
    assert_eq!(client.rest(), "", "a token that is revoked loses its stream");

    let (_running, _server) = (with("twin"), rig.upstream.accept());
    let mut waiting = with("rotated");
    rig.wait_queued(1);
    rig.daemon.write("shop", secret("again"));
    rig.daemon.post("/v1/reload", "").expect(200);
    assert_eq!(waiting.rest(), "");
    assert_eq!(rig.daemon.pool("api")["totals"]["cancelled"], 1, "a dropped wait never ended");
}

#[test]
fn a_unix_socket_is_its_owners_and_outlives_no_daemon() {
    let mock = Mock::start(|headers, _| headers["x-api-key"].as_bytes().to_vec());
    let gate = format!("listen = '.hotpool/api.sock'\n{LENDS}");
    let mut daemon = Daemon::start(&config(&mock.url, "workers = 1", &gate));
    let path = daemon.path(".hotpool/api.sock");
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    daemon.kill();
    daemon.serve();
    assert_eq!(Client::Unix(path.clone()).get("/").text(), "hush");
    assert!(daemon.stop().success() && !path.exists());
}

#[test]
fn a_gate_whose_secret_is_missing_sends_nothing_until_that_is_put_right() {
    let rig = Rig::start("workers = 1", "headers = { X-Api-Key = { file = 'key' } }");
    rig.get("/").expect_refusal(503, "held");
    rig.daemon.write("key", "hush\n");
    rig.daemon.post("/v1/reload", "").expect(200);
    rig.daemon.wait_pool("api", |pool| pool["hold"].is_null());
    let _client = rig.get("/");
    assert_eq!(rig.upstream.accept().head().all("x-api-key"), ["hush"]);
}

#[test]
fn a_mistake_in_the_table_is_named() {
    let url = "http://127.0.0.1:1";
    let second = format!(
        "listen = 'a.sock'\n[pools.b]\nworkers = 1\ngate = {{ listen = 'a.sock', upstream = '{url}' }}"
    );
    for (file, words) in [
        (config("127.0.0.1:1", "workers = 1", ""), "gate.upstream must start with http"),
        (config(&format!("{url}/?key=hush"), "workers = 1", ""), "gate.upstream holds a ?"),
        (config(url, "workers = 1", "listen = '9001'"), "gate.listen is \"9001\", expected an IP"),
        (config(url, "workers = 1", "key_header = 'a b'"), "is not a header's name"),
        (config(url, "workers = 1", "key_header = 'Authorization'"), "holds secrets"),
        (config(url, "workers = 1", "headers.Upgrade = 'h2c'"), "is set by hotpool"),
        (config(url, &format!("workers = 1\n{LENDS}"), ""), "the gate's own table"),
        (config(url, "workers = 1\nwhen_full = 'caller-runs'", ""), "past the gate's limit"),
        (config(url, "workers = 1", "listen = '127.0.0.1:1'"), "is the gate's own address"),
        (config("http://localhost/a", "workers = 1", "listen = '0.0.0.0:80'"), "own address"),
        (config(url, "workers = 1", &second), "is the same as pools.api.gate.listen"),
    ] {
        let checked = Daemon::new(&file).cli(&["check"]);
        assert!(checked.stderr.contains(words) && !checked.stderr.contains("hush"), "{checked:?}");
    }
}
